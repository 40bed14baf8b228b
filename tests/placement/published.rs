//! Plans for real machines against what their sites publish, and against faults reported elsewhere.

use serde_json::{Value, json};
use topobind::gpu_bind::{Rank, Step, Weights};
use topobind_node::idset::IdSet;
use topobind_node::topology::{GpuIndex, Topology};

use crate::common::{corpus, topobind};
use crate::machines::{
    blocks, builtin, cpus, digits, groups, indices, machine, pairs, plan, plan_step, unbound,
    wired, with_tasks,
};
use crate::reference::pair_cost;

fn sorted_digits(plan: &topobind::gpu_bind::Plan) -> String {
    let text = digits(plan);
    let mut words: Vec<&str> = text.split(' ').collect();
    words.sort_unstable();
    words.join(" ")
}

/// The answers of OLCF and LUMI for eight tasks, and of LLNL's mpibind for four and two.
#[test]
fn frontier_tasks_get_the_gpus_of_their_cores() {
    let node = builtin("mi250x");
    assert_eq!(digits(&plan(&node, "topo", blocks(8, 8))), "4 5 2 3 6 7 0 1");
    assert_eq!(digits(&plan(&node, "topo:gpus=2", blocks(4, 16))), "45 23 67 01");
    assert_eq!(digits(&plan(&node, "topo:gpus=4", blocks(2, 32))), "2345 0167");
}

/// https://docs.lumi-supercomputer.eu/runjobs/scheduled-jobs/distribution-binding
#[test]
fn lumi_needs_no_wrapper() {
    let on = |cores: [u32; 8]| {
        digits(&plan(&builtin("mi250x"), "topo", cores.map(|cpu| IdSet::from_iter([cpu])).into()))
    };
    assert_eq!(on([1, 9, 17, 25, 33, 41, 49, 57]), "4 5 2 3 6 7 0 1");
    assert_eq!(on([49, 57, 17, 25, 1, 9, 33, 41]), "0 1 2 3 4 5 6 7");
}

#[test]
fn sixteen_tasks_share_the_gpus_of_their_cores_in_either_distribution() {
    let (node, block) = (builtin("mi250x"), blocks(16, 4));
    let cyclic: Vec<IdSet> = (0..16).map(|task| block[task % 8 * 2 + task / 8].clone()).collect();
    assert_eq!(digits(&plan(&node, "topo", block)), "4 4 5 5 2 2 3 3 6 6 7 7 0 0 1 1");
    for request in ["topo", "topo:gpus=1", "topo:view=all"] {
        assert_eq!(
            digits(&plan(&node, request, cyclic.clone())),
            "4 5 2 3 6 7 0 1 4 5 2 3 6 7 0 1"
        );
    }
}

/// https://github.com/ROCm/rocm-systems/issues/5763
#[test]
fn mi250x_cards_stay_whole_wherever_the_tasks_run() {
    let node = builtin("mi250x");
    // Slurm's default puts one task on each of the first four L3 caches.
    for masks in [unbound(4), blocks(4, 8), blocks(4, 1)] {
        assert_eq!(sorted_digits(&plan(&node, "topo:gpus=2", masks)), "01 23 45 67");
    }
    assert_eq!(digits(&plan(&node, "topo:gpus=2", blocks(1, 1))), "45");
    assert_eq!(sorted_digits(&plan(&node, "topo", blocks(2, 8))), "0167 2345");
}

#[test]
fn dgx1_pairs_all_get_double_nvlinks() {
    let node = builtin("dgx1");
    for masks in [unbound(4), blocks(4, 10), blocks(4, 1)] {
        for pair in digits(&plan(&node, "topo:gpus=2", masks)).split(' ') {
            assert!("03 04 12 15 23 47 56 67".contains(pair), "{pair}");
        }
    }
    assert_eq!(digits(&plan(&node, "topo", blocks(4, 10))), "03 12 56 47");
    assert_eq!(digits(&plan(&node, "topo", blocks(2, 20))), "0123 4567");
}

/// Four A100s with equal links, numbered against their NUMA nodes.
pub fn polaris() -> Topology {
    let numa = (0..4)
        .map(|id| json!({"id": id, "cpus": format!("{}-{}", 8 * id, 8 * id + 7), "socket": 0}));
    let gpus = (0..4).map(|gpu| json!({"vendor": "nvidia", "numa": 3 - gpu}));
    let link = |(a, b)| json!({"a": a, "b": b, "kind": "nvlink", "width": 4, "gbps": 100});
    machine(numa.collect(), gpus, pairs(4).map(link).collect())
}

#[test]
fn polaris_ranks_get_the_gpus_of_the_sites_wrapper() {
    assert_eq!(digits(&plan(&polaris(), "topo", blocks(4, 8))), "3 2 1 0");
}

/// https://github.com/NVIDIA/deepops/issues/1102
#[test]
fn tasks_far_from_all_gpus_get_one_each_and_are_told() {
    let node = builtin("mi250x");
    let step = with_tasks(Step::with_gpus(&node, indices(&[0, 1])), blocks(2, 4));
    let lines: Vec<String> =
        plan_step(&node, "topo", &step).tasks.iter().map(ToString::to_string).collect();
    assert_eq!(lines[0], "rank 0: GPU 0 (0000:c1:00.0), CPUs 0-3; GPU 0 is remote from these CPUs");
    assert_eq!(lines[1], "rank 1: GPU 1 (0000:c6:00.0), CPUs 4-7; GPU 1 is remote from these CPUs");
    assert_eq!(
        plan(&node, "topo", blocks(4, 16)).tasks[3].to_string(),
        "rank 3: GPUs 0,1 (0000:c1:00.0,0000:c6:00.0), CPUs 48-63, slowest link 200 GB/s"
    );
}

/// https://github.com/llnl/mpibind/issues/45
#[test]
fn mi300a_partitions_are_given_once_each() {
    let numa = (0..4)
        .map(|id| json!({"id": id, "cpus": format!("{}-{}", 24 * id, 24 * id + 23), "socket": id}));
    let gpus =
        (0..24).map(|gpu| json!({"pci": format!("000{}:02:00.0", gpu / 6), "numa": gpu / 6}));
    let node = machine(
        numa.collect(),
        gpus,
        crate::machines::links(24, |a, b| (a / 6 != b / 6).then_some(128.0)),
    );
    assert_eq!(groups(&plan(&node, "topo", blocks(24, 4))).concat(), Vec::from_iter(0..24));
    let packages: Vec<Vec<usize>> = (0..4).map(|apu| (6 * apu..6 * apu + 6).collect()).collect();
    assert_eq!(groups(&plan(&node, "topo", blocks(4, 24))), packages);
}

/// https://github.com/ROCm/k8s-device-plugin/issues/210
#[test]
fn a_pair_without_a_link_is_never_preferred() {
    let node = wired(6, |a, b| matches!((a, b), (2, 3) | (4, 5)).then_some(50.0));
    for request in ["topo:gpus=2", "topo:gpus=2:weights=link-type"] {
        assert_eq!(digits(&plan(&node, request, unbound(1))), "23");
        assert_eq!(digits(&plan(&node, request, unbound(2))), "23 45");
    }
}

/// https://github.com/NVIDIA/go-gpuallocator/pull/80
#[test]
fn three_of_five_gpus_include_the_only_linked_pair() {
    let node = wired(5, |a, b| ((a, b) == (2, 4)).then_some(50.0));
    assert_eq!(digits(&plan(&node, "topo:gpus=3", unbound(1))), "024");
}

/// https://github.com/NVIDIA/k8s-device-plugin/issues/448
#[test]
fn a_link_counts_as_its_worse_direction() {
    let link = |a, b, gbps| json!({"a": a, "b": b, "kind": "nvlink", "gbps": gbps});
    let node = machine(
        json!([]),
        vec![json!({}); 3],
        vec![link(0, 1, 300), link(1, 0, 25), link(1, 2, 50)],
    );
    assert_eq!(digits(&plan(&node, "topo:gpus=2", unbound(1))), "12");
    assert!(!node.notes().is_empty());
}

#[test]
fn the_worst_task_comes_first_unless_it_gains_at_most_15_percent() {
    // Either one fast and one slow pair, or two at 100 GB/s, which is the greater total.
    let with = |slow| {
        let gbps = |a, b| match (a, b) {
            (0, 1) => Some(1000.0),
            (2, 3) => Some(slow),
            (0, 2) | (1, 3) => Some(100.0),
            _ => None,
        };
        digits(&plan(&wired(4, gbps), "topo", unbound(2)))
    };
    assert_eq!(with(1e6 / 11_500.0), "01 23");
    assert_eq!(with(1e6 / 11_501.0), "02 13");
}

#[test]
fn only_consecutive_ranks_are_drawn_together() {
    // GPU 0 is well linked only to 3, and 3 to 2.
    let node = wired(4, |a, b| Some(if matches!((a, b), (0, 3) | (2, 3)) { 200.0 } else { 50.0 }));
    let on = |ranks: [u32; 2], job| {
        let step =
            Step::whole_node(&node).tasks(ranks.map(|rank| (Rank(rank), cpus("")))).job_tasks(job);
        digits(&plan_step(&node, "topo:gpus=1", &step))
    };
    assert_eq!(on([4, 5], 8), "0 3");
    assert_eq!(on([0, 4], 8), "0 1");
    assert_eq!(on([0, 7], 8), "0 3");
}

#[test]
fn a_broken_package_is_used_up_before_a_whole_one() {
    let node = builtin("mi300x-cpx");
    let available = (0..64).filter(|gpu| !(40..45).contains(gpu)).map(GpuIndex);
    let step = with_tasks(Step::with_gpus(&node, available), unbound(1));
    assert_eq!(groups(&plan_step(&node, "topo:gpus=2", &step)), [[45, 46]]);
    assert_eq!(groups(&plan_step(&node, "topo:gpus=4", &step)), [[0, 1, 2, 3]]);
}

pub fn recorded(file: &str) -> Option<Topology> {
    let path = corpus(&format!("machines/{file}"))?;
    let snapshot = topobind(["topo", "--json", "--topology", path.to_str().unwrap()]).exits(0);
    Some(serde_json::from_str(&snapshot.stdout).unwrap())
}

#[test]
fn link_type_weights_reach_the_least_on_every_case_of_amds_allocator() {
    let Some(path) = corpus("allocator.json") else { return };
    let file: Value = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    let cases = file["cases"].as_array().unwrap();
    assert!(cases.len() > 100);
    for alike in cases.chunk_by(|a, b| a["machine"] == b["machine"]) {
        let node =
            recorded(&format!("kfd/{}.tar.gz", alike[0]["machine"].as_str().unwrap())).unwrap();
        for case in alike {
            let list =
                |name: &str| serde_json::from_value::<Vec<GpuIndex>>(case[name].clone()).unwrap();
            let (available, required) = (list("available"), list("required"));
            let step = with_tasks(
                Step::with_gpus(&node, available.clone()).require(required.clone()),
                unbound(1),
            );
            let plan =
                plan_step(&node, &format!("topo:weights=link-type:gpus={}", case["size"]), &step);
            let gpus = &plan.tasks[0].gpus;
            let cost = |(a, b): (usize, usize)| {
                pair_cost(&node, Some(Weights::LinkType), gpus[a].0, gpus[b].0)
            };
            assert_eq!(pairs(gpus.len()).map(cost).sum::<i64>(), case["least_weight"], "{case}");
            assert!(plan.optimal && gpus.len() == case["size"] && case["tasks"] == 1);
            assert!(
                gpus.iter().all(|gpu| available.contains(gpu))
                    && required.iter().all(|gpu| gpus.contains(gpu))
            );
        }
    }
}

/// https://github.com/ROCm/k8s-device-plugin/issues/211
#[test]
fn any_number_of_63_partitions_comes_from_as_few_packages_as_can_be() {
    let built_in = builtin("mi300x-cpx");
    for node in recorded("kfd/mi300x-cpx-63.tar.gz").iter().chain([&built_in]) {
        let step = with_tasks(Step::with_gpus(node, (0..63).map(GpuIndex)), unbound(1));
        for (size, weights) in (1..=63).flat_map(|size| [(size, "bandwidth"), (size, "link-type")])
        {
            let plan = plan_step(node, &format!("topo:gpus={size}:weights={weights}"), &step);
            let gpus = groups(&plan).concat();
            let within = |span: usize| {
                pairs(size).filter(|(a, b)| gpus[*a] / span == gpus[*b] / span).count()
            };
            let filled = |span: usize| pairs(size).filter(|(a, b)| a / span == b / span).count();
            assert!(plan.optimal);
            assert_eq!(within(8), filled(8), "{size}");
            if weights == "link-type" {
                assert_eq!(within(32), filled(32), "{size}");
            }
        }
    }
}

/// Jülich's table for JEDI, and the `nvidia-smi` tables in reports on GB200 trays and the DGX B200.
#[test]
fn todays_machines_have_their_published_cores_links_and_adapters() {
    for (name, gbps, cores, ports) in [
        ("gh200-4", 150.0, "0-71 72-143 144-215 216-287", "0 1 2 3"),
        ("gb200-4", 900.0, "0-35 36-71 72-107 108-143", "0 1 2 3"),
        (
            "dgx-b200",
            900.0,
            "0-13,112-125 14-27,126-139 28-41,140-153 42-55,154-167 56-69,168-181",
            "4 7 8 9 10 13 14 15",
        ),
    ] {
        let node = builtin(name);
        assert_eq!(node.link(GpuIndex(0), GpuIndex(3)).gbps, gbps, "{name}");
        let all: IdSet = node.numa().iter().flat_map(|numa| numa.cpus.iter()).collect();
        let planned = plan(&node, "topo:for=mpi", vec![all; node.gpus().len()]);
        let column = |text: &dyn Fn(&topobind::gpu_bind::TaskPlan) -> String| {
            Vec::from_iter(planned.tasks.iter().map(text)).join(" ")
        };
        assert!(column(&|task| task.cpus.to_string()).starts_with(cores), "{name}: {planned:?}");
        assert_eq!(column(&|task| task.ports[0].replace("mlx5_", "").replace(":1", "")), ports);
        assert!(
            planned.tasks.iter().all(|task| task.numa.len() == 1 && task.remote_gpus.is_empty())
        );
    }
}
