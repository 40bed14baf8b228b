//! Jobs that hold some of a node's GPUs, with and without a device cgroup.

use topobind_node::idset::IdSet;

use crate::cluster::{self, Setup, Task, cgroups_or_skip, column, plugin_line, plugin_lines};
use crate::common::compile;
use crate::{CUDA, HIP, IN_ORDER, ROCR, gpu_sets, gpus, leave_free, mi250x, plain_gres};

/// The order that LUMI's GRES indices seem to have.
const SHUFFLED: [u32; 8] = [4, 5, 2, 3, 6, 7, 0, 1];

/// Each task's node-wide GPUs and what its runtime is told, sorted.
fn named(tasks: &[Task]) -> Vec<String> {
    let mut pairs: Vec<String> = tasks
        .iter()
        .map(|task| format!("{}={}", task.env["TOPOBIND_GPUS"], task.env[ROCR]))
        .collect();
    pairs.sort();
    pairs
}

#[test]
fn without_a_cgroup_slurms_indices_are_the_runtimes() {
    for order in [IN_ORDER, SHUFFLED] {
        let cluster = mi250x().gres(&plain_gres(order)).start();
        leave_free(&cluster, &[4, 5, 6, 7]);
        let tasks = cluster.srun("-n2 --gpus-per-task=2 --gpu-bind=topo");
        assert_eq!(named(&tasks), ["4,5=4,5", "6,7=6,7"]);
        assert_eq!(column(&tasks, "SLURM_STEP_GPUS"), "4,5,6,7 4,5,6,7");
        assert_eq!(column(&tasks, "SLURM_GPUS_ON_NODE"), "4 4");
    }
}

#[test]
fn under_a_cgroup_the_gpus_are_those_whose_files_open() {
    if !cgroups_or_skip() {
        return;
    }
    for (order, opens, expected) in
        [(IN_ORDER, "4-7", ["4,5=0,1", "6,7=2,3"]), (SHUFFLED, "0-1,6-7", ["0,1=0,1", "6,7=2,3"])]
    {
        let cluster = mi250x().gres(&plain_gres(order)).constrained().start();
        leave_free(&cluster, &[4, 5, 6, 7]);
        let tasks = cluster.srun("-n2 --gpus-per-task=2 --gpu-bind=topo");
        assert_eq!(named(&tasks), expected);
        assert!(tasks.iter().all(|task| task.opens.to_string() == opens), "{tasks:?}");

        let alone = cluster.srun("-n1 --gpus=4 --gpu-bind=topo:gpus=2");
        assert!(expected.contains(&named(&alone)[0].as_str()), "{alone:?}");
    }
}

/// Stock Slurm locks each task to its own GPUs, which breaks IPC between ranks:
/// <https://github.com/open-mpi/ompi/issues/11949>
#[test]
fn under_a_cgroup_every_task_can_open_its_peers() {
    if !cgroups_or_skip() {
        return;
    }
    let cluster = mi250x().gres(&plain_gres(IN_ORDER)).constrained().start();
    assert!(cluster.srun("-n4 --gpus-per-task=1").iter().all(|task| task.opens.len() == 1));
    for options in [
        "--gpus=4 --gpu-bind=topo",
        "--gpus-per-task=1 --gpu-bind=topo",
        "--gpus-per-task=1 --gpu-bind=none --gpu-topo",
    ] {
        let tasks = cluster.srun(&format!("-n4 {options}"));
        assert_eq!(gpu_sets(&tasks), "0 1 2 3", "{options}");
        assert!(tasks.iter().all(|task| task.opens.to_string() == "0-3"), "{options}: {tasks:?}");
    }
    let tasks = cluster.srun("--exclusive -n4 -c16 --gpus-per-task=2 --gpu-bind=topo");
    assert_eq!(gpus(&tasks), "4,5 2,3 6,7 0,1");
}

#[test]
fn a_renumbered_list_is_not_read_as_node_wide_indices() {
    if !cgroups_or_skip() {
        return;
    }
    // This machine's device files are not those that the cgroup governs.
    let cluster = mi250x().gres(&plain_gres(IN_ORDER)).constrained().start();
    cluster.set_plugstack(&plugin_line("topology=dgx1"));
    leave_free(&cluster, &[4, 5]);
    let run = cluster.sh("srun -n2 --gpus=2 --gpu-bind=topo ./probe").exits(0);
    assert_eq!(column(&Task::all(&run), CUDA), "0,1 0,1");
    assert_eq!(plugin_lines(&run).len(), 1);
    run.says("cannot tell which GPUs");
}

/// <https://github.com/Parsl/parsl/issues/3858>
#[test]
fn an_inherited_list_does_not_filter_twice() {
    let gres = plain_gres(IN_ORDER).replace('\n', " Flags=amd_gpu_env\n");
    let cluster = mi250x().gres(&gres).start();
    leave_free(&cluster, &[5]);
    let tasks = cluster.tasks(
        "CUDA_VISIBLE_DEVICES=0 HIP_VISIBLE_DEVICES=1 srun --gpus=1 --gpu-bind=topo ./probe",
    );
    assert_eq!([ROCR, HIP, CUDA].map(|name| tasks[0].var(name)), [Some("5"), None, None]);
}

/// What Ray and vLLM need.
#[test]
fn env_hip_puts_the_list_in_hips_variable_alone() {
    let cluster = mi250x().gres(&plain_gres(IN_ORDER)).start();
    leave_free(&cluster, &[0, 3, 4, 7]);
    let tasks = cluster.srun("-n1 --gpus=4 --gpu-bind=topo:env=hip");
    assert_eq!([ROCR, HIP, CUDA].map(|name| tasks[0].var(name)), [None, Some("0,3,4,7"), None]);
}

#[test]
fn a_task_of_an_ordinary_user_is_bound_under_a_slurmd_of_roots() {
    if !cgroups_or_skip() {
        return;
    }
    let cluster = mi250x().gres(&plain_gres(IN_ORDER)).constrained().start();
    // The build directory may be closed to other users.
    std::fs::copy(cluster::library(), cluster.dir().join("topobind.so")).unwrap();
    cluster.set_plugstack("required @DIR@/topobind.so topology=mi250x state=@DIR@/topobind");
    let user = "setpriv --reuid=1 --regid=1 --clear-groups";
    assert_eq!(cluster.sh(&format!("{user} srun id -u")).exits(0).stdout, "1\n");

    let job = "srun -n2 -c32 --gpus-per-task=2 --gpu-bind=topo:cpus=near ./probe";
    let tasks = cluster.tasks(&format!("{user} {job}"));
    assert_eq!(named(&tasks), ["0,1=0,1", "2,3=2,3"]);
    for task in &tasks {
        let near = if task.env[ROCR] == "0,1" { "48-63" } else { "16-31" };
        assert!(near.parse::<IdSet>().unwrap().is_subset(&task.cpus), "{task:?}");
        assert_eq!(task.opens.to_string(), "0-3");
    }
}

#[test]
fn a_container_that_lacks_the_other_gpus_files_changes_nothing_in_either_order() {
    if !cgroups_or_skip() {
        return;
    }
    let cluster = mi250x().gres(&plain_gres(SHUFFLED)).constrained().start();
    let container = cluster.dir().join("container.so");
    compile("tests/slurm/programs/container_plugin.c", &container, &["-shared", "-fPIC"]);
    leave_free(&cluster, &[4, 5, 6, 7]);
    let lines = [format!("required {}", container.display()), plugin_line("topology=mi250x")];
    for [first, second] in [[0, 1], [1, 0]] {
        cluster.set_plugstack(&format!("{}\n{}", lines[first], lines[second]));
        let step = "srun -n2 --gpus-per-task=2 --gpu-bind=topo";
        assert_eq!(named(&cluster.tasks(&format!("{step} ./probe"))), ["0,1=0,1", "6,7=2,3"]);
        assert_eq!(cluster.sh(&format!("{step} ls /dev/dri")).stdout.lines().count(), 2 * 4);
    }
}

/// As when a site with both vendors' nodes has set `env=hip`.
#[test]
fn on_nvidia_the_list_is_always_in_cudas_variable() {
    let gres = plain_gres(IN_ORDER).replace('\n', " Flags=nvidia_gpu_env\n");
    let cluster = Setup::plugin("topology=dgx1 env=hip").gres(&gres).start();
    leave_free(&cluster, &[5]);
    for keys in ["", ":env=rocr"] {
        let tasks = cluster.srun(&format!("--gpus=1 --gpu-bind=topo{keys}"));
        assert_eq!([ROCR, HIP, CUDA].map(|name| tasks[0].var(name)), [None, None, Some("5")]);
    }
}
