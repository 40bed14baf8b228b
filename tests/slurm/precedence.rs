//! What the user has said stays so, whatever a preset or the site would have chosen.

use topobind_node::idset::IdSet;

use crate::cluster::{Cluster, Setup, Task, column, fault_lines, plugin_line};
use crate::{gpu_sets, mi250x};

const JOB: &str = "salloc -Q --exclusive --gpus-per-node=8";
/// The kernel under the cluster may have only one of the node's four NUMA nodes.
const PRESETS: [&str; 3] = ["for=mpi:mem=keep", "for=torch:mem=keep", "for=jax:mem=keep"];

/// The tasks, and all that topobind said but its advice on remote tasks.
#[track_caller]
fn run(cluster: &Cluster, step: &str) -> (Vec<Task>, String) {
    let run = cluster.sh(&format!("{step} ./probe")).exits(0);
    (Task::all(&run), fault_lines(&run).join("\n"))
}

fn cpus(tasks: &[Task]) -> Vec<IdSet> {
    tasks.iter().map(|task| task.cpus.clone()).collect()
}

fn counts(tasks: &[Task]) -> Vec<usize> {
    tasks.iter().map(|task| task.cpus.len()).collect()
}

#[test]
fn beside_c_a_preset_or_a_site_default_keeps_the_number_of_cores() {
    let cluster = mi250x().start();
    for keys in PRESETS {
        cluster.set_plugstack(&plugin_line("topology=mi250x"));
        let asked = run(&cluster, &format!("{JOB} srun -n2 -c32 --gpu-bind=topo:{keys}")).0;
        cluster.set_plugstack(&plugin_line(&format!("topology=mi250x default=topo:{keys}")));
        let by_default = run(&cluster, &format!("{JOB} srun -n2 -c32")).0;
        assert_eq!([counts(&asked), counts(&by_default)], [[32, 32]; 2], "{keys}");
    }
    // Slurm 22.05 does not hand the job's -c on to its steps.
    let (tasks, _) = run(&cluster, &format!("{JOB} -n3 -c20 srun --gpu-bind=topo:{}", PRESETS[1]));
    assert!(counts(&tasks).iter().all(|count| *count >= 20), "{tasks:?}");

    let (tasks, said) = run(&cluster, &format!("{JOB} srun -n8 -c8 --gpu-bind=topo:cores=6"));
    assert!(counts(&tasks) == [8; 8] && said.contains("cores=6 is left out"), "{said}");
}

#[test]
fn beside_cpu_bind_the_gpus_are_chosen_for_those_cpus() {
    let cluster = mi250x().start();
    // LUMI's published map, which is for GPUs 0 to 7.
    let step = format!("{JOB} srun -n8 --cpu-bind=map_cpu:49,57,17,25,1,9,33,41");
    let stock = cpus(&run(&cluster, &step).0);
    for keys in PRESETS.into_iter().chain(["cores=auto"]) {
        let (tasks, said) = run(&cluster, &format!("{step} --gpu-bind=topo:{keys}"));
        assert_eq!((cpus(&tasks), crate::gpus(&tasks)), (stock.clone(), "0 1 2 3 4 5 6 7".into()));
        assert_eq!(said.contains("--cpu-bind decides"), keys == "cores=auto", "{said}");
    }
    let verbose = format!("{JOB} srun -n8 --cpu-bind=verbose --gpu-bind=topo:cores=2");
    assert_eq!(counts(&run(&cluster, &verbose).0), [2; 8]);
}

#[test]
fn mem_bind_goes_before_a_key_and_gpus_per_task_before_a_preset() {
    let cluster = mi250x().start();
    let step = format!("{JOB} srun -n1 -c8 --mem-bind=none");
    let (tasks, said) = run(&cluster, &format!("{step} --gpu-bind=topo:mem=bind"));
    assert_eq!(column(&tasks, "memory"), column(&run(&cluster, &step).0, "memory"));
    assert!(said.contains("--mem-bind decides"), "{said}");

    let step = format!("srun -Q -n4 -c16 --gpus-per-task=2 --gpu-bind=topo:{}", PRESETS[1]);
    assert_eq!(gpu_sets(&run(&cluster, &step).0), "0,1 2,3 4,5 6,7");
}

#[test]
fn a_task_that_starts_its_own_workers_keeps_its_cores_and_hears_of_the_idle_gpus() {
    let cluster = mi250x().start();
    let stock = run(&cluster, &format!("{JOB} srun -n1")).0;
    let (tasks, said) = run(&cluster, &format!("{JOB} srun -n1 --gpu-bind=topo:{}", PRESETS[1]));
    assert_eq!((counts(&stock), cpus(&tasks)), (vec![64], cpus(&stock)));
    assert!(said.lines().count() == 1 && said.contains("7 of the step's 8"), "{said}");
}

#[test]
fn one_core_a_rank_gets_a_line_whose_cure_works() {
    let cluster = mi250x().start();
    let step =
        format!("srun -Q --ntasks-per-node=8 --gpus-per-node=8 --gpu-bind=topo:{}", PRESETS[1]);
    let (tasks, said) = run(&cluster, &step);
    assert!(counts(&tasks) == [1; 8] && said.contains("such as -c8"), "{said}");
    let (tasks, said) = run(&cluster, &format!("{step} -c8"));
    assert_eq!((counts(&tasks), said.as_str()), (vec![8; 8], ""));
}

#[test]
fn two_ranks_with_a_gpu_each_get_one_card_unless_their_cpus_are_fixed_elsewhere() {
    let cluster = mi250x().start();
    let cards = |options: &str| {
        let step = format!("{JOB} srun -n2 {options} --gpu-bind=topo:for=mpi:gpus=1:mem=keep");
        let tasks = run(&cluster, &step).0;
        IdSet::from_iter(tasks.iter().map(|it| it.env["TOPOBIND_GPUS"].parse::<u32>().unwrap() / 2))
    };
    assert_eq!(cards("").len(), 1);
    assert_eq!(cards("--cpu-bind=map_cpu:0,63").to_string(), "0,2");
}

#[test]
fn a_site_default_gives_torchs_variables_only_where_local_rank_names_a_gpu_in_view() {
    let cluster = Setup::plugin("topology=mi250x default=topo:for=torch:mem=keep").start();
    for (options, local_ranks) in [
        ("-n2 --gpus-per-task=1", "- -"),
        ("-n3 --gpus-per-node=2", "- - -"),
        ("-n2 --gpus-per-node=2", "0 1"),
    ] {
        let (tasks, said) = run(&cluster, &format!("srun -Q {options}"));
        assert_eq!([column(&tasks, "LOCAL_RANK"), column(&tasks, "RANK")], [local_ranks; 2]);
        assert!(said.is_empty() && tasks[0].var("TOPOBIND_GPUS").is_some(), "{options}: {said}");
    }
}

#[test]
fn a_site_default_divides_all_the_cpus_that_tasks_would_have_shared() {
    let cluster = Setup::plugin("topology=mi250x default=topo:for=torch:mem=keep").nodes(2).start();
    for (tasks, each) in [(2, 32), (4, 16)] {
        assert_eq!(counts(&run(&cluster, &format!("{JOB} srun -n{tasks}")).0), vec![each; tasks]);
    }
    let (tasks, _) = run(&cluster, "srun -Q -N2 --ntasks-per-node=2 --gpus=16");
    assert_eq!(column(&tasks, "LOCAL_RANK"), "0 1 0 1");
}

#[test]
fn exec_keeps_the_users_masks_and_moves_those_of_slurms_own() {
    let cluster = mi250x().start();
    let exec = "topobind exec --topology mi250x --bind topo:for=mpi:mem=keep";
    let cpus = |options: &str| {
        let tasks = run(&cluster, &format!("{JOB} srun -n2 {options} {exec}")).0;
        Vec::from_iter(tasks.iter().map(|task| task.cpus.to_string()))
    };
    assert_eq!(cpus("--cpu-bind=mask_cpu:0xFE,0xfe00"), ["1-7", "9-15"]);
    assert_eq!(cpus(""), ["32-63", "0-31"]);
}

#[test]
fn cpus_per_gpu_counts_like_c() {
    let cluster = mi250x().start();
    let keys = "topo:for=mpi:mem=keep";
    for binding in
        [format!("--gpu-bind={keys}"), format!("topobind exec --topology mi250x --bind {keys}")]
    {
        let script = format!("salloc -Q --gpus=2 --cpus-per-gpu=24 srun -n2 {binding}");
        assert_eq!(counts(&run(&cluster, &script).0), [24, 24], "{binding}");
    }
}

#[test]
fn a_nested_step_does_not_inherit_the_masks_of_its_task() {
    let cluster = mi250x().start();
    cluster.write("first", "[ $SLURM_PROCID != 0 ] || exec \"$@\"");
    let outer = format!("{JOB} srun -n4 --gpu-bind=topo:for=mpi:mem=keep sh first");
    assert_eq!(counts(&run(&cluster, &format!("{outer} srun --overlap -n2 -c32")).0), [32, 32]);
}

#[test]
fn verbose_binds_nothing_and_shows_the_cpus_that_a_task_really_has() {
    let cluster = mi250x().start();
    let options = "--cpu-bind=verbose --mem-bind=verbose --gpu-bind=topo:cores=4:mem=bind";
    let run = cluster.sh(&format!("{JOB} srun -n1 {options} ./probe")).exits(0);
    let (tasks, said) = (Task::all(&run), &run.stderr);
    assert!(said.contains(&format!("CPUs {}, memory bind", tasks[0].cpus)), "{said}");
}
