//! What `doctor` says of a configuration, beside what a Slurm that was started with it does.

use std::process::Command;

use topobind_node::idset::IdSet;

use crate::cluster::{Setup, cgroups_or_skip, release};
use crate::common::{PROGRAM, Run, root_or_skip, source};
use crate::detection::from_release;
use crate::drill::Drill;

const REVERSED: &str = "Name=gpu File=@DEV@/renderD[134-135]\nName=gpu File=@DEV@/renderD[132-133]
Name=gpu File=@DEV@/renderD[130-131]\nName=gpu File=@DEV@/renderD[128-129]";

/// A node that has its GPUs' files where the topology has them.
fn node(flags: &str) -> Setup {
    Setup::plugin("prolog=report").env("DEVICES", "1").conf(&format!("PrologFlags={flags}"))
}

/// The errors and warnings in slurmd's view of the machine, but for that about the simulator.
fn findings(drill: &Drill) -> Vec<String> {
    let doctor = format!(
        "mkdir -p topobind; nsenter --mount --root --wd=$PWD --target {} {PROGRAM} doctor --json --node {}",
        drill.cluster.pid(&drill.node),
        drill.node
    );
    let report = drill.cluster.sh(&doctor).json();
    let all = report["findings"].as_array().unwrap().iter().filter(|it| it["severity"] != "ok");
    let line = |it: &serde_json::Value| {
        ["severity", "message"].map(|key| it[key].as_str().unwrap()).join(": ")
    };
    all.map(line).filter(|line| !line.contains("the check is simulated")).collect()
}

#[track_caller]
fn assert_error(drill: &Drill, text: &str) {
    let found = findings(drill);
    assert!(found.iter().any(|it| it.starts_with("error") && it.contains(text)), "{found:?}");
}

/// Asserts that `doctor` is content, and that a job on half of the node is bound and checked.
#[track_caller]
pub fn assert_sound(drill: &Drill) {
    drill.add_keys("prolog=report");
    assert_eq!(findings(drill), [""; 0]);
    drill.occupy(2);
    let tasks = drill.cluster.srun("-n2 --gpus=4 --gpu-bind=topo");
    let own = tasks.iter().map(|task| task.var("TOPOBIND_GPUS").unwrap().parse::<IdSet>().unwrap());
    let bound = own.fold(IdSet::new(), |all, own| all.union(&own));
    // Without a cgroup every file opens, and the runtime takes Slurm's indices for its own.
    let given = match tasks[0].opens.len() {
        8 => tasks[0].var("SLURM_STEP_GPUS").unwrap().parse().unwrap(),
        _ => tasks[0].opens.clone(),
    };
    assert_eq!((bound.len(), &bound), (4, &given));
    let verdict = drill.logged().into_iter().rfind(|line| line.starts_with("job ")).unwrap();
    assert!(verdict.ends_with(&format!("verified on GPU {given}")), "{verdict}");
}

#[test]
fn where_doctor_is_content_a_job_on_part_of_the_node_is_bound_and_checked() {
    if !cgroups_or_skip() {
        return;
    }
    let typed =
        "Name=gpu Type=a File=@DEV@/renderD[128-130]\nName=gpu Type=b File=@DEV@/renderD[131-135]";
    for setup in [
        node("Alloc"),
        node("Alloc").dynamic(),
        node("Contain").constrained(),
        node("Alloc").constrained().gres(REVERSED),
        node("Alloc").constrained().gres(typed).env("NODE_GRES", "gpu:b:5,gpu:a:3"),
    ] {
        assert_sound(&Drill::of(setup));
    }
}

/// Without a cgroup the job uses the GPUs with its indices, and those are the ones to test.
#[test]
fn files_out_of_the_runtimes_order_are_an_error_and_do_not_mislead_the_prolog() {
    if root_or_skip() {
        let drill = Drill::of(node("Alloc").gres(REVERSED));
        assert_error(&drill, "GPU 0 is /dev/dri/renderD134, which the runtime calls 6");
        assert!(drill.admits("--gpus=2").ends_with("verified on GPU 0-1"));
    }
}

#[test]
fn where_slurm_calls_no_prolog_doctor_and_slurmds_log_say_so() {
    if !cgroups_or_skip() {
        return;
    }
    let mut cases = vec![(node("Alloc").conf("PrEpPlugins=\"\""), "without prep/script")];
    if release() >= 2411 {
        cases.push((node("RunInJob").constrained(), "with PrologFlags=RunInJob"));
    }
    for (setup, cause) in cases {
        let drill = Drill::of(setup);
        assert_error(&drill, cause);
        drill.faults("corrupt:0-1");
        assert_eq!(drill.job("--gpus=8"), (vec![drill.node.clone()], vec![]));
        assert!(drill.logged().iter().any(|line| line.contains(cause)), "{:?}", drill.logged());
    }
}

#[test]
fn the_manuals_prolog_script_checks_the_jobs_gpus_under_run_in_job() {
    if !from_release(2411, "PrologFlags=RunInJob") {
        return;
    }
    let setup = node("RunInJob\nProlog=@DIR@/prolog").constrained().gres(REVERSED);
    let drill = Drill::of(setup.env("PREPARE", "install /bin/true prolog"));
    let manual = std::fs::read_to_string(source("docs/health.md")).unwrap();
    let section = manual.split_once("### With `PrologFlags=RunInJob`").unwrap().1;
    let script = section.split("```").nth(1).unwrap().strip_prefix("sh\n#!/bin/sh\n").unwrap();
    let dir = drill.cluster.dir().display();
    let options =
        format!("--backend sim --topology mi250x --deadline 60 --faults faults.{}", drill.node);
    let topobind = format!("topobind() {{ ./check \"$@\" --state topobind {options} >said; }}");
    drill.script("prolog", &format!("cd {dir}; {topobind}\n{script}"));

    drill.faults("missing:0");
    assert_eq!(drill.cluster.srun("--gpus=2")[0].opens.to_string(), "6-7");
    assert!(drill.cluster.sh("cat said").stdout.contains("verified on GPU 6-7"));
    drill.faults("missing:7");
    drill.cluster.await_idle();
    assert_eq!(drill.job("--gpus=2").0, [""; 0]);
    drill.await_drain();
}

/// Whether Slurm takes a node with these settings, and `doctor`'s errors on its `Gres=`.
fn verdicts(setup: Setup) -> (bool, String) {
    let cluster = setup.env("ANY_STATE", "1").start();
    let accepted = cluster.sh("sinfo -h -o %t").stdout.starts_with("idle");
    let mut doctor: Command = cluster.command("nsenter");
    doctor.args(["--mount", "--root", "--wd=/", "--target", &cluster.pid("n1").to_string()]);
    let said = Run::of(doctor.args([PROGRAM, "doctor", "--node", "n1"]), "").stdout;
    (accepted, said.lines().filter(|line| line.starts_with("error    gres")).collect())
}

#[test]
fn a_gres_conf_is_an_error_exactly_where_slurm_rejects_the_node() {
    if !root_or_skip() {
        return;
    }
    let all = "Name=gpu File=@DEV@/renderD[128-135]";
    for (gres, rejected_from, cause) in [
        ("Name=gpu File=@DEV@/renderD128".to_owned(), 0, "gres.conf names 1"),
        (format!("{all} Cores=0-3"), 2411, "splits one of the 8 sockets"),
        (format!("{all} Cores=0-15"), 2605, "is neither one nor all"),
        (format!("{all} Cores=8-15"), u32::MAX, ""),
        (format!("{all} Cores=0-63"), u32::MAX, ""),
    ] {
        let setup = Setup::plugin("topology=mi250x").env("DEVICES", "1").gres(&gres);
        let (accepted, errors) = verdicts(setup);
        assert_eq!(accepted, release() < rejected_from, "{gres}");
        assert_eq!(accepted, errors.is_empty(), "{gres}: {errors}");
        assert!(accepted || errors.contains(cause), "{errors}");
    }
}

/// The pattern would change the order of the GPUs, if its files were read.
#[test]
fn an_include_with_a_star_reads_no_file_as_in_slurm() {
    if !cgroups_or_skip() {
        return;
    }
    let drill = Drill::of(node("Alloc").constrained());
    let include = "mkdir d; echo 'Name=gpu File=/dev/dri/renderD[132-135]' >d/a.conf
                   sed -i '1i Include d/*.conf' gres.conf";
    drill.cluster.sh(include).exits(0);
    let opens = drill.cluster.srun("--gpus=2").remove(0).opens;
    assert!(drill.logged()[0].ends_with(&format!("on GPU {opens}")), "{:?}", drill.logged());
    assert_error(&drill, "Slurm reads no file for Include");

    // Slurm 22.05 takes the pattern for a name, and waits a minute for such a file.
    if release() >= 2411 {
        let other = "echo MessageTimeout=5 >d/a.conf; cp slurm.conf other.conf
                     echo 'Include d/*.conf' >>other.conf; SLURM_CONF=$PWD/other.conf sinfo";
        drill.cluster.sh(other).exits(1).says("will be skipped over");
    }
}
