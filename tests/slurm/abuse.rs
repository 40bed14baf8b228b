//! A busy cluster, and jobs whose text would do harm if it were taken for more than text.

use std::collections::BTreeSet;

use topobind_node::idset::IdSet;

use crate::cluster::{Cluster, Setup, Task, await_that, column, fault_lines};
use crate::{ROCR, gpus};

const JOBS: usize = 8;
const STEPS_A_JOB: usize = 63;

/// Every seventh step is ended within its first 60 ms, by a signal or by scancel.
const JOB: &str = r#"
for step in $(seq $1); do
    tasks=$((1 + step % 2))
    command=(srun -n$tasks --overlap --gpus=2 --gpu-bind=topo:gpus=1 ./probe)
    if ((step % 7)); then
        "${command[@]}" >steps/$SLURM_JOB_ID.$step || echo "step $step failed" >&2
    else
        "${command[@]}" >steps/$SLURM_JOB_ID.$step.cancelled 2>/dev/null &
        sleep 0.0$((step / 7 % 7))
        if ((step % 2)); then kill -TERM $!; else scancel $(squeue -hs -j $SLURM_JOB_ID -o %i); fi 2>/dev/null
        wait
    fi
done"#;

fn files(cluster: &Cluster) -> String {
    cluster.sh("find topobind tmp spool -not -name 'cred_state*' -not -name '*.lock' | sort").stdout
}

/// Whether any slurmstepd, or anything of ours, runs for this cluster.
fn has_processes(cluster: &Cluster) -> bool {
    let script = r#"
        for pid in $(pgrep 'slurmstepd|topobind|probe'); do
            ls -l /proc/$pid/{cwd,fd/}; tr '\0' ' ' </proc/$pid/cmdline
        done 2>/dev/null | grep -qF "$PWD""#;
    cluster.sh(script).code == Some(0)
}

#[test]
fn five_hundred_steps_on_shared_nodes_are_bound_rightly_and_leave_nothing() {
    let cluster = Setup::plugin("topology=mi250x prolog=drain backend=sim")
        .nodes(3)
        .conf("PrologFlags=Alloc")
        .start();
    cluster.srun("-N3 --gpus-per-node=8 --gpu-bind=topo");
    cluster.await_idle();
    await_that("the first job's processes have ended", || !has_processes(&cluster));
    let before = files(&cluster);

    // Eight jobs share the three nodes, each with one step at a time.
    cluster.write("job.sh", JOB);
    cluster.sh("mkdir steps").exits(0);
    std::thread::scope(|scope| {
        for _ in 0..JOBS {
            scope.spawn(|| {
                let script = format!("salloc -Q -N1 -n2 -c4 --gpus=2 bash job.sh {STEPS_A_JOB}");
                let run = cluster.sh(&script).exits(0);
                let ours = fault_lines(&run);
                assert!(ours.is_empty() && !run.stderr.contains("\nstep "), "{}", run.stderr);
                assert!(!run.stderr.starts_with("step "), "{}", run.stderr);
            });
        }
    });

    let mut bound = BTreeSet::new();
    for entry in std::fs::read_dir(cluster.dir().join("steps")).unwrap() {
        let path = entry.unwrap().path();
        let stdout = std::fs::read_to_string(&path).unwrap();
        let tasks = Task::all(&crate::common::Run { code: None, stdout, stderr: String::new() });
        let mut taken = IdSet::new();
        for task in &tasks {
            let [own, held] =
                [ROCR, "SLURM_STEP_GPUS"].map(|name| task.env[name].parse::<IdSet>().unwrap());
            assert!(
                own.len() == 1 && own.is_subset(&held) && own.overlap(&taken) == 0,
                "{path:?}: {tasks:?}"
            );
            assert_eq!(task.env["TOPOBIND_GPUS"], task.env[ROCR]);
            taken = taken.union(&own);
        }
        assert!(!tasks.is_empty() || path.extension().unwrap() == "cancelled", "{path:?}");
        bound.insert(path);
    }
    assert!(bound.len() >= 500);

    cluster.await_idle();
    assert!(cluster.drained().is_empty());
    await_that("no process is left", || !has_processes(&cluster));
    assert_eq!(files(&cluster), before);
}

/// Shell words for text that must stay text. `$PWD/bait` is a FIFO: to open it is to hang.
const HOSTILE: [&str; 6] = [
    r#""$PWD/bait""#,
    "%n%n%n%s%s",
    r"$'1\nReason=forged\n'",
    r"$'\xff\xfe\x80'",
    r#""$(head -c 100000 /dev/zero | tr '\0' 7)""#,
    r#"'$(touch pwned)`touch pwned`;touch pwned'"#,
];

fn baited() -> Cluster {
    let cluster =
        Setup::plugin("topology=mi250x prolog=drain backend=sim faults=@DIR@/faults").start();
    cluster.sh("mkfifo bait").exits(0);
    cluster
}

#[test]
fn hostile_variables_stay_text() {
    const NAMES: &str = "SLURM_TOPOBIND SLURM_TOPOBIND_RANK0 TOPOBIND_GPUS TOPOBIND_VISIBLE SLURMD_TRES_BIND SLURM_STEP_GPUS SLURM_JOB_GPUS ROCR_VISIBLE_DEVICES \
        HIP_VISIBLE_DEVICES SLURM_PMIX_MAPPING_SERV SLURM_PMI2_PROC_MAPPING SLURM_JOB_ID_HET_GROUP_0 \
        TOPOBIND_SYSLOG SLURM_SPANK_SLURM_CONF SLURM_SPANK_SLURM_JOB_GPUS SLURM_SPANK_SLURMD_NODENAME";
    let cluster = baited();
    for text in HOSTILE {
        for names in NAMES.split_whitespace().collect::<Vec<_>>().chunks(5) {
            let set = format!("for name in {}; do export $name={text}; done", names.join(" "));
            // Through files, since srun mixes the tasks' lines where they are over 1,024 bytes long.
            let probe = "sh -c './probe >out.$SLURM_PROCID' && cat out.0 out.1";
            let tasks = cluster.tasks(&format!(
                "{set}; srun --exclusive -n2 -c32 --gpus=8 --gpu-bind=topo {probe}"
            ));
            assert_eq!(gpus(&tasks), "2,3,4,5 0,1,6,7", "{names:?}={text}");
        }
        // This one gets past the client, which would otherwise write the variable itself.
        let run = cluster
            .sh(&format!("srun --export=ALL,SLURM_TOPOBIND={text} -n1 --gpus=8 ./probe"))
            .exits(0);
        assert_eq!(column(&Task::all(&run), ROCR), "0,1,2,3,4,5,6,7", "{text}");
    }
    assert!(cluster.drained().is_empty() && !cluster.dir().join("pwned").exists());
    let log = cluster.log("n1");
    assert!(log.contains(": pass") && !log.contains("untested"), "{log}");
}

#[test]
fn hostile_options_are_refused_in_one_short_line() {
    let cluster = baited();
    for text in HOSTILE {
        for option in [
            "--gpu-bind=topo:",
            "--gpu-bind=topo:view=",
            "--gpu-bind=topo:topology=",
            "--gpu-topo=",
        ] {
            let run = cluster
                .sh(&format!("srun --gpus=1 {option}{text} true"))
                .exits(1)
                .says("topobind: ");
            assert!(run.stderr.lines().count() == 1 && run.stderr.len() < 400, "{}", run.stderr);
        }
    }
    cluster.sh("srun --gpus=1 --gpu-bind=topo:%n%s true").says("%n%s");
    assert!(!cluster.dir().join("pwned").exists());
}

#[test]
fn no_text_of_the_job_reaches_a_drain_reason() {
    let cluster = baited();
    cluster.write("faults", "missing:3\n");
    let mut reasons = BTreeSet::new();
    for text in ["plain"].iter().chain(&HOSTILE[..4]) {
        let job = format!(
            "SLURM_SPANK_SLURMD_NODENAME={text} srun -J {text} --comment {text} --gpus=8 true"
        );
        assert_ne!(cluster.sh(&job).code, Some(0));
        cluster.await_idle();
        // The reason may name the job by its number.
        let last_job = cluster.sh("squeue -h -t all -o %A | sort -n | tail -1").stdout;
        reasons.insert(cluster.drained()["n1"].replace(&format!("job {}", last_job.trim()), "job"));
        cluster.sh("scontrol update nodename=n1 state=resume").exits(0);
    }
    assert!(reasons.len() == 1 && reasons.first().unwrap().starts_with("topobind:"), "{reasons:?}");
}
