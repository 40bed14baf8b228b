//! The prolog tests the GPUs that the job will get, and no others.

use topobind_node::idset::IdSet;

use crate::cluster::{Setup, cgroups_or_skip};
use crate::drill::Drill;

/// <https://github.com/NVIDIA/go-dcgm/issues/52>
#[test]
fn a_fault_on_another_jobs_gpus_does_not_concern_this_one() {
    let drill = Drill::start();
    let theirs: IdSet = drill.occupy(4).parse().unwrap();
    let ours = "0-7".parse::<IdSet>().unwrap().difference(&theirs);
    drill.faults(
        &theirs.iter().map(|gpu| format!("missing:{gpu}\nhang:{gpu}\n")).collect::<String>(),
    );
    assert!(drill.admits("--gpus=4").ends_with(&format!("verified on GPU {ours}")));
}

#[test]
fn the_prologs_of_several_jobs_run_at_once() {
    let drill = Drill::start();
    drill.faults("noise:0.1");
    drill.configure("floor=60");
    drill
        .cluster
        .sh("for job in $(seq 8); do srun --gpus=2 echo ran & done | grep -c ran | grep -x 8")
        .exits(0);
    let lines = drill.logged();
    assert!(lines.len() == 8 && lines.iter().all(|line| line.contains(": pass: ")), "{lines:?}");
    assert_eq!(drill.reason(), None);
}

/// The GPUs that a job can open are the truth, which the prolog and `check` in the job must match.
#[test]
fn under_a_cgroup_the_tested_gpus_are_those_whose_files_open() {
    if !cgroups_or_skip() {
        return;
    }
    let gres = "Name=gpu File=@DEV@/renderD[134-135]\nName=gpu File=@DEV@/renderD131\nName=gpu File=@DEV@/renderD[128-130,132-133]";
    let drill = Drill::of(Setup::plugin("").constrained().gres(gres));
    let opens = drill.cluster.srun("--gpus=3").remove(0).opens;
    assert_eq!(opens.to_string(), "3,6-7");
    assert!(drill.logged()[0].ends_with("verified on GPU 3,6-7"), "{:?}", drill.logged());
    let inside = drill
        .cluster
        .sh("srun --gpus=3 ./check check --backend sim --topology mi250x --fault missing:0");
    assert!(inside.exits(0).stdout.contains("verified on GPU 3,6-7"));

    drill.faults("missing:0");
    drill.admits("--gpus=3");
    drill.faults("missing:3");
    assert!(drill.refuses("--gpus=3").contains("0000:ce:00.0 (GPU 3)"));
}

#[test]
fn slurm_numbers_gpus_of_several_types_as_we_do() {
    if !cgroups_or_skip() {
        return;
    }
    let gres = "Name=gpu Type=a File=@DEV@/renderD[128-129]\nName=gpu Type=b File=@DEV@/renderD[130-133]\nName=gpu Type=a File=@DEV@/renderD[134-135]";
    let drill =
        Drill::of(Setup::plugin("").constrained().gres(gres).env("NODE_GRES", "gpu:b:4,gpu:a:4"));
    for options in ["--gpus=a:3", "--gpus=b:3"] {
        let opens = drill.cluster.srun(options).remove(0).opens;
        assert!(
            drill.logged().last().unwrap().ends_with(&format!("verified on GPU {opens}")),
            "{opens}: {:?}",
            drill.logged()
        );
    }
}
