//! The variables of a plan, as the GPU runtimes would read them.

use serde_json::json;
use topobind::gpu_bind::{Step, TaskPlan};
use topobind_node::topology::GpuIndex;

use crate::machines::{
    blocks, builtin, groups, indices, machine, plan, plan_step, unbound, with_tasks,
};
use crate::published::polaris;

const ROCR: &str = "ROCR_VISIBLE_DEVICES";
const HIP: &str = "HIP_VISIBLE_DEVICES";
const CUDA: &str = "CUDA_VISIBLE_DEVICES";

#[track_caller]
fn variable<'a>(task: &'a TaskPlan, name: &str) -> Option<&'a str> {
    task.env[name].as_deref()
}

fn numbers(list: &str) -> Vec<usize> {
    list.split(',').map(|number| number.parse().unwrap()).collect()
}

/// What HIP shows of these GPUs: ROCr filters first, then HIP's list or else CUDA's, each counting
/// within what is left. A variable that the plan does not mention has a stale value.
fn seen_by_hip(task: &TaskPlan, gpus: &[usize]) -> Vec<usize> {
    let value = |name| task.env.get(name).map_or(Some("1"), Option::as_deref);
    let filter = |gpus: Vec<usize>, list: Option<&str>| match list {
        Some(list) => list
            .split(',')
            .map_while(|item| gpus.get(item.parse::<usize>().ok()?).copied())
            .collect(),
        None => gpus,
    };
    let by_rocr = filter(gpus.to_vec(), value(ROCR));
    filter(filter(by_rocr, value(HIP).or(value(CUDA))), value("GPU_DEVICE_ORDINAL"))
}

/// https://github.com/Parsl/parsl/issues/3858
#[test]
fn after_all_filters_a_task_has_just_its_gpus() {
    for env in ["auto", "rocr", "hip", "cuda"] {
        let plan = plan(&builtin("mi250x"), &format!("topo:env={env}"), blocks(8, 8));
        assert_eq!(seen_by_hip(&plan.tasks[1], &Vec::from_iter(0..8)), [5], "{env}");
    }
}

/// https://github.com/lumi-ai-factory/laifs-container-recipes/issues/6
#[test]
fn the_hip_variable_can_carry_the_list_alone() {
    let node = builtin("mi250x");
    let step = with_tasks(Step::with_gpus(&node, indices(&[0, 3, 4, 7])), unbound(1));
    let task = &plan_step(&node, "topo:env=hip", &step).tasks[0];
    assert_eq!([HIP, ROCR, CUDA].map(|name| variable(task, name)), [Some("0,3,4,7"), None, None]);
}

/// https://github.com/verl-project/verl/pull/1465
#[test]
fn nvidia_keeps_only_the_cuda_variable_in_bus_order() {
    let task = &plan(&builtin("dgx1"), "topo", blocks(4, 10)).tasks[0];
    let expected = json!({
        "CUDA_VISIBLE_DEVICES": "0,3", "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
        "ROCR_VISIBLE_DEVICES": null, "HIP_VISIBLE_DEVICES": null, "GPU_DEVICE_ORDINAL": null,
        "TOPOBIND_GPUS": "0,3", "TOPOBIND_DEVICES": "0,1",
        "TOPOBIND_PCI": "0000:06:00.0,0000:0b:00.0", "TOPOBIND_NIC": "mlx5_0,mlx5_1",
        "TOPOBIND_CPUS": "0-9", "TOPOBIND_CORES": "10", "TOPOBIND_NUMA": "0",
    });
    assert_eq!(json!(task.env), expected);
}

#[test]
fn a_card_names_its_adapter_once_and_unknown_facts_are_unset() {
    let task = &plan(&builtin("mi250x"), "topo", blocks(4, 16)).tasks[0];
    assert_eq!(variable(task, "TOPOBIND_NIC"), Some("hsn2"));
    assert!(!task.env.contains_key("CUDA_DEVICE_ORDER"));
    let task = &plan(&polaris(), "topo", unbound(1)).tasks[0];
    assert_eq!((variable(task, "TOPOBIND_NIC"), variable(task, "TOPOBIND_PCI")), (None, None));
}

/// https://github.com/NVIDIA/nccl/issues/1948, https://github.com/ACEsuit/mace/issues/435 and
/// https://github.com/vllm-project/vllm/pull/46895
#[test]
fn with_view_all_every_rank_has_one_list_and_finds_its_gpu_at_its_local_rank() {
    for (node, tasks, name, list) in [
        (polaris(), 4, CUDA, "3,2,1,0"),
        (polaris(), 2, CUDA, "3,2,0,1"),
        (builtin("mi250x"), 8, ROCR, "4,5,2,3,6,7,0,1"),
    ] {
        for (rank, task) in
            plan(&node, "topo:view=all:gpus=1", blocks(tasks, 8)).tasks.iter().enumerate()
        {
            assert_eq!(variable(task, name), Some(list));
            assert_eq!(task.gpus, [GpuIndex(numbers(list)[rank])]);
            assert_eq!(variable(task, "TOPOBIND_DEVICES"), Some(&*rank.to_string()));
        }
    }
}

/// https://github.com/jax-ml/jax/issues/16788
#[test]
fn the_ordinals_name_a_tasks_own_gpus_in_what_it_sees() {
    for (tasks, view) in
        [1, 2, 3, 5, 11].into_iter().flat_map(|tasks| [(tasks, "own"), (tasks, "all")])
    {
        let plan = plan(&builtin("mi250x"), &format!("topo:view={view}"), blocks(tasks, 5));
        let mut all_ordinals = Vec::new();
        for (task, own) in plan.tasks.iter().zip(groups(&plan)) {
            let seen = seen_by_hip(task, &Vec::from_iter(0..8));
            let ordinals = numbers(variable(task, "TOPOBIND_DEVICES").unwrap());
            assert_eq!(Vec::from_iter(ordinals.iter().map(|at| seen[*at])), own);
            assert_eq!(seen.len(), if view == "all" { 8 } else { own.len() });
            all_ordinals.extend(ordinals);
        }
        if view == "all" {
            assert!(all_ordinals.iter().copied().eq((0..8).cycle().take(8.max(tasks as usize))));
        }
    }
}

#[test]
fn gpus_go_by_the_names_that_the_step_gives_them() {
    let node = builtin("mi250x");
    let step = Step::named(
        [(7, "3"), (4, "0"), (5, "1"), (6, "2")].map(|(gpu, name)| (GpuIndex(gpu), name)),
    );
    let plan = plan_step(&node, "topo", &with_tasks(step, blocks(2, 32)));
    assert_eq!(variable(&plan.tasks[1], ROCR), Some("2,3"));
    assert_eq!(variable(&plan.tasks[1], "TOPOBIND_GPUS"), Some("6,7"));
    assert_eq!(seen_by_hip(&plan.tasks[1], &[4, 5, 6, 7]), [6, 7]);
}

/// https://github.com/vllm-project/vllm/issues/41848
#[test]
fn mig_instances_go_by_uuid_and_whole_gpus_by_number() {
    let lists = |uuids: [&str; 3], bus: [u8; 3]| {
        let gpu = |at: usize| json!({"vendor": "nvidia", "uuid": uuids[at], "pci": format!("0000:0{}:00.0", bus[at])});
        let plan = plan(&machine(json!([]), (0..3).map(gpu), Vec::new()), "topo", unbound(3));
        plan.tasks.iter().map(|task| variable(task, CUDA).unwrap().to_owned()).collect::<Vec<_>>()
    };
    assert_eq!(lists(["MIG-a", "MIG-b", "MIG-c"], [1, 1, 1]), ["MIG-a", "MIG-b", "MIG-c"]);
    assert_eq!(lists(["MIG-a", "MIG-b", "GPU-c"], [1, 1, 2]), ["MIG-a", "MIG-b", "GPU-c"]);
    assert_eq!(lists(["GPU-a", "GPU-b", "GPU-c"], [1, 2, 3]), ["0", "1", "2"]);
}

#[test]
fn on_a_node_of_two_vendors_each_runtime_shows_only_the_tasks_own() {
    let gpus = ["nvidia", "amd", "amd"].map(|vendor| json!({"vendor": vendor}));
    let plan = plan(&machine(json!([]), gpus, Vec::new()), "topo", unbound(3));
    let seen: Vec<_> = plan
        .tasks
        .iter()
        .map(|task| (variable(task, CUDA).unwrap(), seen_by_hip(task, &[1, 2])))
        .collect();
    assert_eq!(seen, [("0", vec![]), ("-1", vec![1]), ("-1", vec![2])]);
}

#[test]
fn on_mig_each_task_sees_its_own_instance_first_even_under_view_all() {
    let gpu = |name: &str| json!({"vendor": "nvidia", "uuid": name, "pci": "0000:01:00.0"});
    let node = machine(json!([]), ["MIG-a", "MIG-b"].map(gpu), Vec::new());
    for request in ["topo:view=all", "topo:for=torch", "topo:for=jax"] {
        let plan = plan(&node, request, unbound(2));
        let lists = Vec::from_iter(plan.tasks.iter().map(|task| variable(task, CUDA).unwrap()));
        assert_eq!(lists, ["MIG-a", "MIG-b"], "{request}");
    }
}
