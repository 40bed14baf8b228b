//! Machines and steps for the tests.

use proptest::prelude::*;
use serde_json::{Value, json};
use topobind::gpu_bind::{self, Plan, Rank, Step};
use topobind_node::idset::IdSet;
use topobind_node::topology::{GpuIndex, Topology};

pub fn builtin(name: &str) -> Topology {
    Topology::builtin(name).unwrap()
}

/// A machine from the parts of a snapshot. The GPUs are numbered here, and are AMD's by default.
pub fn machine(numa: Value, gpus: impl IntoIterator<Item = Value>, links: Vec<Value>) -> Topology {
    let complete = |(index, mut gpu): (usize, Value)| {
        gpu["index"] = json!(index);
        gpu.as_object_mut().unwrap().entry("vendor").or_insert(json!("amd"));
        gpu
    };
    let gpus: Vec<Value> = gpus.into_iter().enumerate().map(complete).collect();
    serde_json::from_value(json!({"version": 1, "numa": numa, "gpus": gpus, "links": links}))
        .unwrap()
}

/// `count` GPUs of which nothing is known but the bandwidth of the pairs that `gbps` gives one.
pub fn wired(count: usize, gbps: impl Fn(usize, usize) -> Option<f64>) -> Topology {
    machine(json!([]), vec![json!({}); count], links(count, gbps))
}

pub fn links(count: usize, gbps: impl Fn(usize, usize) -> Option<f64>) -> Vec<Value> {
    let link = |(a, b)| Some(json!({"a": a, "b": b, "kind": "xgmi", "gbps": gbps(a, b)?}));
    pairs(count).filter_map(link).collect()
}

pub fn pairs(count: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..count).flat_map(move |a| (a + 1..count).map(move |b| (a, b)))
}

pub fn cpus(list: &str) -> IdSet {
    list.parse().unwrap()
}

/// `tasks` masks of `each` consecutive CPUs.
pub fn blocks(tasks: u32, each: u32) -> Vec<IdSet> {
    (0..tasks).map(|task| (task * each..(task + 1) * each).collect()).collect()
}

pub fn unbound(tasks: usize) -> Vec<IdSet> {
    vec![IdSet::new(); tasks]
}

pub fn indices(gpus: &[usize]) -> Vec<GpuIndex> {
    gpus.iter().copied().map(GpuIndex).collect()
}

/// The step with one task for each mask, ranked from 0.
pub fn with_tasks(step: Step, masks: Vec<IdSet>) -> Step {
    step.tasks((0..).map(Rank).zip(masks))
}

#[track_caller]
pub fn plan_step(node: &Topology, request: &str, step: &Step) -> Plan {
    gpu_bind::plan(node, &request.parse().unwrap(), step).unwrap()
}

/// The plan for a whole node.
#[track_caller]
pub fn plan(node: &Topology, request: &str, masks: Vec<IdSet>) -> Plan {
    plan_step(node, request, &with_tasks(Step::whole_node(node), masks))
}

pub fn groups(plan: &Plan) -> Vec<Vec<usize>> {
    plan.tasks.iter().map(|task| task.gpus.iter().map(|gpu| gpu.0).collect()).collect()
}

/// Each task's GPUs as digits: `45 23 67 01`.
pub fn digits(plan: &Plan) -> String {
    let word = |group: &Vec<usize>| group.iter().map(usize::to_string).collect::<String>();
    groups(plan).iter().map(word).collect::<Vec<_>>().join(" ")
}

/// A seeded stream of numbers (xorshift), for machines too large for a strategy.
pub struct Dice(pub u64);

impl Dice {
    pub fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mut bits = self.0;
        for shift in [31, 29] {
            bits = (bits ^ bits >> shift).wrapping_mul(0xd6e8_feb8_6659_fd93);
        }
        (bits >> 33) as usize % bound
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }
}

pub fn dice() -> impl Strategy<Value = u64> {
    any::<u64>().no_shrink()
}

/// A machine of 16 CPUs, in 4 NUMA nodes on 2 sockets, and `count` GPUs.
///
/// Its packages may have partitions, in a row or scattered. Its links come from a short list, so
/// that ties and near ties are common; some are missing, and some differ by direction.
pub fn random_machine(dice: &mut Dice, count: usize) -> Topology {
    let packages =
        dice.pick(&[count, count, count.div_ceil(2), count.div_ceil(3), count.div_ceil(4)]);
    let mut package_of: Vec<usize> =
        (0..count).map(|gpu| if gpu < packages { gpu } else { dice.below(packages) }).collect();
    if dice.below(4) > 0 {
        package_of.sort_unstable();
    }
    let nodes = dice.pick(&[1, 2, 4]);
    let homes: Vec<Value> = (0..packages)
        .map(|package| {
            let node = dice.below(nodes) * 4 / nodes;
            let first = 4 * node + 2 * dice.below(2);
            let own = if nodes == 4 { format!("{first}-{}", first + 1) } else { String::new() };
            json!({"pci": format!("0000:{package:02x}:00.0"), "numa": node, "cpus": own})
        })
        .collect();

    let rates = [50.0, 200.0, 45.0, 100.0, 90.0, 16.0, 0.0];
    let rates = &rates[..dice.pick(&[1, 2, 3, 5, 7, 7])];
    let table: Vec<Vec<f64>> =
        (0..packages).map(|_| (0..packages).map(|_| dice.pick(rates)).collect()).collect();
    let two_way = dice.below(3) > 0;
    let mut links = Vec::new();
    for (a, b) in pairs(count).flat_map(|(a, b)| [(a, b), (b, a)]) {
        let (p, q) = (package_of[a], package_of[b]);
        let gbps = if two_way { table[p.min(q)][p.max(q)] } else { table[p][q] };
        if p != q && gbps > 0.0 {
            links.push(json!({"a": a, "b": b, "kind": if gbps > 20.0 { "xgmi" } else { "pcie" }, "gbps": gbps}));
        }
    }
    let known = dice.below(3) > 0;
    let node = |id: usize| json!({"id": id, "cpus": format!("{}-{}", 4 * id, 4 * id + 3), "socket": known.then_some(id / 2)});
    machine(
        (0..4).map(node).collect(),
        package_of.iter().map(|package| homes[*package].clone()),
        links,
    )
}

/// Masks on such a machine: unknown, all alike, in blocks, or of any shape.
pub fn random_masks(dice: &mut Dice, tasks: usize) -> Vec<IdSet> {
    let style = dice.below(5);
    let mask = |task: usize| -> IdSet {
        let (first, count) = match style {
            0 => (0, 0),
            1 => (0, 3),
            2 => (task * (16 / tasks).max(1), (16 / tasks).max(1)),
            3 => (4 * task, 1),
            _ => (dice.below(16), dice.below(7)),
        };
        (first..first + count).map(|cpu| cpu as u32 % 16).collect()
    };
    (0..tasks).map(mask).collect()
}
