//! The prolog tests all of the job's GPUs and no others, also where `SLURM_JOB_GPUS` is wrong.

use std::fs;

use topobind_node::idset::IdSet;

use crate::cluster::{Setup, cgroups_or_skip};
use crate::drill::Drill;

const TWO_TYPES: &str =
    "Name=gpu Type=a File=@DEV@/renderD[128-131]\nName=gpu Type=b File=@DEV@/renderD[132-135]";
/// A job of two nodes whose first step runs on the second alone.
const SECOND_NODE_FIRST: &str = "salloc -Q -N2 --gpus-per-node=2 srun -N1 -n1 -r1";

/// Has the prolog's command leave its arguments in the file `seen`.
fn spy(drill: &Drill, before: &str) {
    let dir = drill.cluster.dir().display();
    drill.script("spy", &format!("cd {dir}; echo \"$@\" >seen; {before} exec ./check \"$@\""));
    drill.configure("program=@DIR@/spy");
}

/// `SLURM_JOB_GPUS` as the last prolog got it.
fn told(drill: &Drill) -> IdSet {
    let seen = fs::read_to_string(drill.cluster.dir().join("seen")).unwrap();
    seen.split(' ').find_map(|word| word.strip_prefix("--gres=")).unwrap().parse().unwrap()
}

/// The command then finds an `scontrol` that cannot reach the controller.
fn without_controller(drill: &Drill) {
    drill.cluster.sh("mkdir bin").exits(0);
    drill.script("bin/scontrol", "echo Unable to contact slurm controller >&2; exit 1");
    spy(drill, "PATH=$PWD/bin");
}

/// Two nodes. Another job holds GPUs of the second, which are broken.
fn with_a_neighbour(setup: Setup) -> (Drill, IdSet) {
    let mut drill = Drill::of(setup.nodes(2));
    drill.node = drill.cluster.nodes().remove(1);
    let theirs: IdSet = drill.occupy(2).parse().unwrap();
    drill.faults(&theirs.iter().map(|gpu| format!("missing:{gpu}\n")).collect::<String>());
    (drill, theirs)
}

#[track_caller]
fn assert_tests_its_own(drill: &Drill, theirs: &IdSet) {
    let task = drill.cluster.tasks(&format!("{SECOND_NODE_FIRST} ./probe")).remove(0);
    let own: IdSet = task.var("SLURM_STEP_GPUS").unwrap().parse().unwrap();
    assert_eq!((own.len(), own.overlap(theirs)), (2, 0));
    let lines = drill.logged();
    assert!(lines.last().unwrap().ends_with(&format!("verified on GPU {own}")), "{lines:?}");
}

#[test]
fn a_first_step_on_some_of_the_nodes_does_not_lead_to_another_jobs_gpus() {
    let (drill, theirs) = with_a_neighbour(Setup::plugin(""));
    spy(&drill, "");
    assert_tests_its_own(&drill, &theirs);
    assert_eq!(told(&drill), theirs, "this Slurm gives the right indices");

    drill.cluster.await_jobs(1);
    without_controller(&drill);
    drill.cluster.sh(&format!("{SECOND_NODE_FIRST} true")).exits(0);
    let line = drill.logged().pop().unwrap();
    assert!(line.contains("untested: ") && line.contains("without PrologFlags=Alloc"), "{line}");
    // A job of one node needs no controller.
    drill.cluster.await_jobs(1);
    assert!(drill.admits(&format!("-w {} --gpus=2", drill.node)).contains(": pass: "));
}

#[test]
fn the_jobs_own_gpus_are_tested_under_each_prolog_flag() {
    for flags in ["Alloc", "Alloc,NoHold", "Serial", "DeferBatch", "Alloc,Serial,DeferBatch"] {
        let (drill, theirs) =
            with_a_neighbour(Setup::plugin("").conf(&format!("PrologFlags={flags}")));
        assert_tests_its_own(&drill, &theirs);
    }
}

#[test]
fn the_jobs_own_gpus_are_tested_under_the_flags_that_contain_it() {
    if !cgroups_or_skip() {
        return;
    }
    for flags in ["Contain", "X11"] {
        let (drill, theirs) =
            with_a_neighbour(Setup::plugin("").constrained().conf(&format!("PrologFlags={flags}")));
        assert_tests_its_own(&drill, &theirs);
    }
}

#[test]
fn a_job_with_two_types_of_gpu_has_both_tested() {
    let setup = Setup::plugin("").conf("PrologFlags=Alloc").gres(TWO_TYPES);
    let drill = Drill::of(setup.env("NODE_GRES", "gpu:a:4,gpu:b:4"));
    let job = "--gres=gpu:a:2,gpu:b:2";
    spy(&drill, "");
    assert!(drill.admits(job).ends_with("verified on GPU 0-1,4-5"));
    let last_type = told(&drill);
    assert_eq!(last_type.len(), 2, "this Slurm gives all indices");

    // Its user cannot send the check to other GPUs with a line that looks like scontrol's.
    drill.faults("missing:7");
    let forged = format!("--comment=$'x\\n     Nodes=n1 CPU_IDs=0 GRES=gpu:3(IDX:{last_type},7)'");
    let line = drill.admits(&format!("{job} {forged}"));
    assert!(!line.contains("fail"), "{line}");

    let other = "0-1,4-5".parse::<IdSet>().unwrap().difference(&last_type);
    drill.faults(&format!("corrupt:{other}"));
    assert!(drill.refuses(job).contains(&format!("(GPU {other}) delivered wrong data")));

    drill.resume();
    without_controller(&drill);
    let line = drill.admits(job);
    assert!(line.contains("untested: ") && line.contains("GPUs of other types"), "{line}");
}
