//! Who gets which GPUs, and how the task is told.

use serde_json::json;

use crate::cluster::{self, Setup, Task, column, plugin_line, plugin_lines};
use crate::common::topobind;
use crate::{CUDA, HIP, IN_ORDER, ROCR, gpu_sets, gpus, mi250x, plain_gres};

/// What OLCF and LUMI tell their users to arrange by hand.
const PUBLISHED: &str = "4 5 2 3 6 7 0 1";
const CARDS: &str = "0,1 2,3 4,5 6,7";

#[test]
fn a_whole_mi250x_node_is_divided_as_its_sites_advise() {
    let cluster = mi250x().start();
    for (options, expected) in [
        ("-n8 -c8 --gpus=8", PUBLISHED),
        ("-n16 -c4 --gpus=8", "4 5 2 3 6 7 0 1 4 5 2 3 6 7 0 1"),
        ("-n16 -c4 --gpus=8 -m block:block", "4 4 5 5 2 2 3 3 6 6 7 7 0 0 1 1"),
        ("-n4 -c16 --gpus-per-task=2", "4,5 2,3 6,7 0,1"),
        ("-n2 -c32 --gpus-per-task=4", "2,3,4,5 0,1,6,7"),
        // LUMI's advice, which needs a wrapper script there.
        ("-n8 -c8 --gpus=8 --cpu-bind=map_cpu:1,9,17,25,33,41,49,57", PUBLISHED),
    ] {
        let tasks = cluster.srun(&format!("--exclusive {options} --gpu-bind=topo"));
        assert_eq!(column(&tasks, ROCR), expected, "{options}");
        assert_eq!(gpus(&tasks), expected, "{options}");
    }
}

#[test]
fn a_task_of_two_gpus_gets_one_card_wherever_its_cpus_are() {
    let cluster = mi250x().start();
    assert_eq!(gpu_sets(&cluster.srun("--exclusive -n4 --gpus-per-task=2 --gpu-bind=topo")), CARDS);

    let alone = gpus(&cluster.srun("--exclusive -n1 --gpus=8 --gpu-bind=topo:gpus=2"));
    assert!(CARDS.split(' ').any(|card| card == alone), "{alone}");
}

#[test]
fn gpus_per_task_holds_in_a_step_that_has_more() {
    let cluster = mi250x().start();
    let tasks = cluster.srun("--exclusive -n2 -c32 --gpus-per-task=2 --gpu-bind=topo");
    assert!(
        gpus(&tasks).split(' ').all(|pair| CARDS.split(' ').any(|card| card == pair)),
        "{tasks:?}"
    );
}

#[test]
fn uneven_shares_go_to_the_lowest_ranks() {
    let tasks = mi250x().start().srun("--exclusive -n3 --gpus=8 --gpu-bind=topo");
    let gpus = gpus(&tasks);
    assert_eq!(gpus.split(' ').map(|set| set.split(',').count()).collect::<Vec<_>>(), [3, 3, 2]);
    assert_eq!(gpus.replace(' ', ",").parse::<topobind_node::idset::IdSet>().unwrap().len(), 8);
}

#[test]
fn on_a_dgx1_every_pair_has_a_double_nvlink() {
    const DOUBLE: [&str; 8] = ["0,3", "0,4", "1,2", "1,5", "2,3", "4,7", "5,6", "6,7"];
    let cluster = Setup::plugin("topology=dgx1").start();
    // Slurm sets every vendor's variable here, which some frameworks refuse.
    let tasks = cluster.tasks(
        "HIP_VISIBLE_DEVICES=1 srun --exclusive -n4 --gpus-per-task=2 --gpu-bind=topo ./probe",
    );
    assert_eq!(tasks.len(), 4);
    for task in &tasks {
        assert!(DOUBLE.contains(&task.var(CUDA).unwrap()), "{task:?}");
        assert_eq!([ROCR, HIP, "GPU_DEVICE_ORDINAL"].map(|name| task.var(name)), [None; 3]);
        assert_eq!(task.var("CUDA_DEVICE_ORDER"), Some("PCI_BUS_ID"));
    }
}

#[test]
fn the_command_predicts_what_srun_does() {
    let cluster = mi250x().start();
    for (options, binding) in [
        ("-n8 -c8", "topo"),
        ("-n16 -c4", "topo:view=all"),
        ("-n4", "topo"),
        ("-n3 -c5", "topo:view=all:env=hip"),
        ("-n11 -c2", "topo"),
        ("-n2 -c7", "topo:gpus=3:weights=link-type"),
        ("-n4 --cpu-bind=none", "topo:cpus=near"),
        ("-n4 -c3", "topo:cpus=near"),
    ] {
        let stock = cluster.srun(&format!("--exclusive --gpus=8 {options}"));
        let mut args = ["plan", "--json", "--topology", "mi250x", "--bind", binding]
            .map(String::from)
            .to_vec();
        args.extend(["-n".to_owned(), stock.len().to_string()]);
        args.extend(stock.iter().map(|task| format!("--task-cpus={}", task.cpus)));
        let plan = topobind(&args).exits(0).json();

        let tasks = cluster.srun(&format!("--exclusive --gpus=8 {options} --gpu-bind={binding}"));
        assert_eq!(tasks.len(), stock.len());
        for task in &tasks {
            let planned = &plan["tasks"][task.rank];
            assert_eq!(planned["cpus"], task.cpus.to_string(), "{options} {binding}");
            for (name, value) in planned["env"].as_object().unwrap() {
                assert_eq!(
                    value.as_str(),
                    task.var(name),
                    "{name} of rank {} in {options} {binding}",
                    task.rank
                );
            }
        }
    }
}

#[test]
fn with_view_all_each_rank_sees_one_list_and_owns_its_ordinals() {
    let cluster = mi250x().start();
    let tasks = cluster.srun("--exclusive -n8 -c8 --gpus=8 --gpu-bind=topo:view=all");
    assert_eq!(column(&tasks, ROCR), ["4,5,2,3,6,7,0,1"; 8].join(" "));
    assert_eq!(column(&tasks, "TOPOBIND_DEVICES"), "0 1 2 3 4 5 6 7");
    assert_eq!(gpus(&tasks), PUBLISHED);

    // As JAX_LOCAL_DEVICE_IDS wants them.
    let tasks = cluster.srun("--exclusive -n2 -c32 --gpus-per-task=4 --gpu-bind=topo:view=all");
    assert_eq!(column(&tasks, ROCR), "2,3,4,5,0,1,6,7 2,3,4,5,0,1,6,7");
    assert_eq!(column(&tasks, "TOPOBIND_DEVICES"), "0,1,2,3 4,5,6,7");
    let tasks = cluster.srun("--exclusive -n2 -c32 --gpus-per-task=4 --gpu-bind=topo");
    assert_eq!(column(&tasks, "TOPOBIND_DEVICES"), "0,1,2,3 0,1,2,3");

    // NCCL's tests pick the ordinal of their local rank, which `--gpus-per-task=1` alone breaks.
    let tasks = cluster.srun("-n2 --gpus-per-task=1 --gpu-bind=topo:view=all");
    assert_eq!(tasks[0].var(ROCR), tasks[1].var(ROCR));
    assert_eq!(tasks[0].var(ROCR).unwrap(), gpus(&tasks).replace(' ', ","));
}

/// Polaris, whose GPUs 0 to 3 are nearest to NUMA nodes 3 to 0.
#[test]
fn a_node_numbered_backwards_gets_a_list_that_is_too() {
    let cluster = mi250x().gres(&plain_gres(IN_ORDER)).start();
    let numa = |id: u32| json!({"id": id, "cpus": format!("{}-{}", 8 * id, 8 * id + 7)});
    let gpu = |index: u32| json!({"index": index, "vendor": "nvidia", "numa": 3 - index});
    let node =
        json!({"version": 1, "numa": ([0, 1, 2, 3].map(numa)), "gpus": ([0, 1, 2, 3].map(gpu))});
    cluster.write("polaris.json", &node.to_string());
    cluster.set_plugstack(&plugin_line("topology=@DIR@/polaris.json view=all"));

    let step = "srun -n4 --gpus=4 --cpu-bind=map_cpu:0,8,16,24 --gpu-bind=topo ./probe";
    let tasks = cluster.tasks(&format!(
        "salloc -Q -n1 -c64 --gpus=4 env -u SLURM_CPUS_PER_TASK -u SLURM_TRES_PER_TASK {step}"
    ));
    assert_eq!(column(&tasks, CUDA), ["3,2,1,0"; 4].join(" "));
}

#[test]
fn a_sites_default_yields_to_the_users_key() {
    let cluster = Setup::plugin("topology=mi250x view=all env=hip").start();
    let run =
        |binding| cluster.srun(&format!("--exclusive -n2 -c32 --gpus=8 --gpu-bind={binding}"));
    assert_eq!(column(&run("topo"), HIP), "2,3,4,5,0,1,6,7 2,3,4,5,0,1,6,7");
    assert_eq!(column(&run("topo:view=own:env=auto"), ROCR), "2,3,4,5 0,1,6,7");
}

#[test]
fn remote_gpus_are_still_shared_out_and_verbose_says_so() {
    let cluster = mi250x().gres(&plain_gres(IN_ORDER)).start();
    // GPUs 0 and 1 are on NUMA node 3.
    let step = "srun -n2 -c32 --gpus=2 --cpu-bind=map_cpu:0,1 --gpu-bind=verbose,topo ./probe";
    let run = cluster.sh(&format!("salloc -Q -n2 -c32 --gpus=2 {step}")).exits(0);
    let tasks = Task::all(&run);
    assert!(tasks.iter().all(|task| task.cpus.iter().all(|cpu| cpu < 48)), "{tasks:?}");
    assert_eq!(gpu_sets(&tasks), "0 1");
    assert_eq!(plugin_lines(&run).len(), 2 + 1, "{}", run.stderr);
    assert!(
        run.stderr.lines().all(|line| line.contains("n1") && line.contains("remote")),
        "{}",
        run.stderr
    );
}

#[test]
fn with_cpus_near_each_task_gets_a_card_and_its_cpus() {
    let cluster = mi250x().start();
    let step = "srun -n4 --gpus-per-task=2 --gpu-bind=topo:cpus=near ./probe";
    let tasks = cluster.tasks(&format!("salloc -Q --exclusive --gpus=8 {step}"));
    let place = |task: &Task| {
        format!("{} {} {}", task.env["TOPOBIND_GPUS"], task.cpus, task.env["TOPOBIND_NIC"])
    };
    let mut places: Vec<String> = tasks.iter().map(place).collect();
    places.sort();
    assert_eq!(places, ["0,1 48-63 hsn0", "2,3 16-31 hsn1", "4,5 0-15 hsn2", "6,7 32-47 hsn3"]);
}

#[test]
fn cpus_near_stays_inside_the_steps_cpus() {
    let cluster = mi250x().start();
    let union = |tasks: &[Task]| {
        tasks.iter().flat_map(|task| task.cpus.iter()).collect::<topobind_node::idset::IdSet>()
    };
    let step = "srun -n3 -c5 --gpus=4";
    let script = format!(
        "salloc -Q -n3 -c5 --gpus=4 sh -c '{step} ./probe >stock; {step} --gpu-bind=topo:cpus=near ./probe'"
    );
    let near = cluster.tasks(&script);
    assert_eq!(union(&near), union(&cluster.tasks("cat stock")));
    assert!(near.iter().all(|task| task.cpus.len() == 5), "{near:?}");
}

#[test]
fn another_plugin_on_either_side_changes_nothing() {
    let cluster = mi250x().start();
    let other = cluster.dir().join("other.so");
    crate::common::compile("tests/slurm/programs/other_plugin.c", &other, &["-shared", "-fPIC"]);
    let (ours, other) =
        (cluster::plugin_line("topology=mi250x"), format!("required {}", other.display()));
    // Only a plugin that is listed before this one has its options in Slurm's table in time.
    for (stack, option) in [([&other, &ours], "--other image"), ([&ours, &other], "--other=image")]
    {
        cluster.set_plugstack(&format!("{}\n{}", stack[0], stack[1]));
        let tasks = cluster.srun(&format!("-n2 --gpus-per-task=1 {option} --gpu-bind=topo"));
        assert_eq!(column(&tasks, "OTHER_PLUGIN"), "image image");
        assert_eq!(column(&tasks, ROCR), gpus(&tasks));
        assert_ne!(tasks[0].var(ROCR), tasks[1].var(ROCR));
    }
}
