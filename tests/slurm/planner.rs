//! The planner runs in a child with no privileges, and nothing that it does can cost more than the
//! binding. The faults come from outside, so the library is the one that ships.

use std::collections::BTreeMap;

use tempfile::TempDir;

use crate::cluster::{self, Cluster, Task, column, plugin_lines};
use crate::common::{compile, root_or_skip};
use crate::{IN_ORDER, ROCR, gpus, leave_free, mi250x, plain_gres};

const STEP: &str = "srun -Q -n2 -c4 --gpus=4 --gpu-bind=topo:cores=auto ./probe";

/// A node whose planner does what the file `fault` says. Steps get GPUs 2 to 5.
fn start() -> (Cluster, TempDir) {
    let directory = tempfile::tempdir().unwrap();
    let faults = directory.path().join("faults.so");
    compile("tests/slurm/programs/planner_faults.c", &faults, &["-shared", "-fPIC"]);
    let cluster = mi250x().gres(&plain_gres(IN_ORDER)).env("PRELOAD", &faults).start();
    leave_free(&cluster, &[2, 3, 4, 5]);
    (cluster, directory)
}

#[test]
fn a_planner_that_aborts_loops_or_answers_nonsense_costs_one_warning() {
    let (cluster, _faults) = start();
    let cpus = |tasks: &[Task]| Vec::from_iter(tasks.iter().map(|task| task.cpus.clone()));
    let stock = cpus(&cluster.srun("-Q -n2 -c4 --gpus=4"));
    let replace = |old: &str, new: &str| format!("replace\n{old}\n{new}");
    for (fault, cause) in [
        ("abort".to_owned(), "SIGABRT"),
        ("loop".to_owned(), "did not end in time"),
        ("exit".to_owned(), "cannot be read"),
        ("flood".to_owned(), "its answer is longer than"),
        (replace("{", "%n"), "cannot be read"),
        (replace(r#""gpus":["#, r#""gpus":[7,"#), "gives a GPU that is not the step's"),
        (replace(r#"ROCR_VISIBLE_DEVICES":""#, r#"ROCR_VISIBLE_DEVICES":"0,"#), "shows a GPU"),
        (replace("ROCR_VISIBLE_DEVICES", "TOPOBIND_NIC"), "hides a task's own GPU"),
        (replace(r#""cpus":""#, r#""cpus":"63,"#), "gives a CPU that is not the step's"),
        (replace(r#""memory":null"#, r#""memory":{"Bind":"9"}"#), "names memory"),
        (replace("TOPOBIND_PCI", "LD_PRELOAD"), "sets a variable that is not ours"),
    ] {
        cluster.write("fault", &fault);
        let run = cluster.sh(STEP).exits(0).says(cause);
        assert_eq!((plugin_lines(&run).len(), run.stderr.lines().count()), (1, 1), "{run:?}");
        let tasks = Task::all(&run);
        assert_eq!((column(&tasks, ROCR), gpus(&tasks)), ("2,3,4,5 2,3,4,5".into(), "- -".into()));
        assert_eq!(cpus(&tasks), stock, "{fault}");
    }
    cluster.write("fault", "abort");
    cluster.sh(&format!("sbatch -Q -W -o job.out -n2 -c4 --gpus=4 --wrap '{STEP}'")).exits(0);
    assert_eq!(Task::all(&cluster.sh("cat job.out")).len(), 2);
    assert!(cluster.drained().is_empty());

    cluster.write("fault", "");
    assert_eq!(crate::gpu_sets(&cluster.tasks(STEP)), "2,3 4,5");
}

#[test]
fn the_planner_is_not_root_has_no_capabilities_and_cannot_be_traced_by_the_jobs_user() {
    if !root_or_skip() {
        return;
    }
    let (cluster, _faults) = start();
    // The build directory may be closed to other users.
    let library = cluster.dir().join("topobind.so");
    std::fs::copy(cluster::library(), &library).unwrap();
    cluster.set_plugstack(&cluster::line_for(&library, "topology=mi250x"));
    compile("tests/slurm/programs/tracer.c", &cluster.dir().join("tracer"), &[]);
    cluster.write("fault", "wait");
    for user in ["0", "1"] {
        let script = format!(
            r#"as() {{ setpriv --reuid=$1 --regid=$1 --clear-groups "${{@:2}}"; }}
               as {user} {STEP} >/dev/null &
               until read -r pid 2>/dev/null <masks/planner; do sleep 0.01; done
               cat /proc/$pid/status
               echo "Files: $(readlink /proc/$pid/fd/* | grep -v planner | cut -d: -f1 | xargs)"
               as 1 ./tracer $pid; echo "ByUser: $?"
               as $(awk '/^Uid/ {{ print $2 }}' /proc/$pid/status) ./tracer $pid; echo "ByPeer: $?"
               rm masks/planner; wait $!"#
        );
        let run = cluster.sh(&script).exits(0);
        let fields = run.stdout.lines().filter_map(|line| line.split_once(':'));
        let status: BTreeMap<_, _> = fields.map(|(name, value)| (name, value.trim())).collect();
        for ids in [status["Uid"], status["Gid"]] {
            assert!(ids.split('\t').all(|id| id != "0" && id != user), "{ids}");
        }
        for set in ["CapInh", "CapPrm", "CapEff", "CapBnd", "CapAmb"] {
            assert_eq!(u64::from_str_radix(status[set], 16), Ok(0), "{set}");
        }
        let rest = ["Groups", "NoNewPrivs", "Files", "ByUser", "ByPeer"].map(|name| status[name]);
        assert_eq!(rest, ["", "1", "pipe", "1", "1"]);
    }
}
