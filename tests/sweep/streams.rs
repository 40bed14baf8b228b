//! The stream scheduler, judged by a checker that shares no code with it.

mod checker;
mod recorded;

use std::collections::BTreeSet;

use checker::{Check, Node};
use proptest::prelude::*;
use topobind_gpu::sweep::links::Links;
use topobind_gpu::sweep::presets::{Letters, Scope, Subsets};
use topobind_gpu::sweep::streams::{Buffer, Graph, NodeId, Schedule, schedule};
use topobind_gpu::sweep::{ExecutorKind, MemoryKind, Program, Role};

use crate::{all_gpus, machine};

fn plan(nodes: &[Node], limit: usize) -> Schedule<u8> {
    let mut graph = Graph::default();
    for node in nodes {
        let inputs: Vec<NodeId> = node.inputs.iter().copied().map(NodeId).collect();
        match node.weight {
            0 => graph.join(&inputs),
            weight => graph.work(node.device, weight, &inputs),
        };
    }
    schedule(&graph, limit)
}

fn stream_number(plan: &Schedule<u8>, node: usize) -> Option<usize> {
    plan.step_of(NodeId(node)).map(|step| plan.streams[plan.steps[step].stream].number)
}

fn one_device(nodes: &[(u64, &[usize])]) -> Vec<Node> {
    nodes
        .iter()
        .map(|&(weight, inputs)| Node { device: 0, weight, inputs: inputs.to_vec() })
        .collect()
}

fn graphs(devices: u8) -> impl Strategy<Value = Vec<Node>> {
    let weight = prop::sample::select(&[0, 1, 2, 4, 4, 9][..]);
    let node = (0..devices, weight, prop::collection::vec(any::<prop::sample::Index>(), 0..4));
    prop::collection::vec(node, 1..36).prop_map(|nodes| {
        let node = |(id, (device, weight, picks)): (usize, (u8, u64, Vec<prop::sample::Index>))| {
            let inputs = picks.iter().filter(|_| id > 0).map(|pick| pick.index(id)).collect();
            Node { device, weight, inputs }
        };
        nodes.into_iter().enumerate().map(node).collect()
    })
}

proptest! {
    #[test]
    fn random_graphs_pass_the_checker_and_fail_it_without_any_one_wait(nodes in graphs(3), limit in 1..5_usize) {
        let schedule = plan(&nodes, limit);
        prop_assert_eq!(checker::check(&nodes, &schedule, limit), Ok(()));
        prop_assert_eq!(&schedule, &plan(&nodes, limit));
        for step in 0..schedule.steps.len() {
            for wait in 0..schedule.steps[step].waits.len() {
                let mut broken = schedule.clone();
                broken.steps[step].waits.remove(wait);
                let verdict = checker::check(&nodes, &broken, limit);
                prop_assert!(verdict.is_err_and(|why| why.contains("before its producer")));
            }
        }
    }

    #[test]
    fn stream_0_holds_a_longest_path(nodes in graphs(1)) {
        let schedule = plan(&nodes, 4);
        let longest = |counts: &dyn Fn(usize) -> bool| {
            let mut lengths: Vec<u64> = Vec::new();
            for (id, node) in nodes.iter().enumerate() {
                let before = node.inputs.iter().map(|&input| lengths[input]).max().unwrap_or(0);
                lengths.push(before + if counts(id) { node.weight } else { 0 });
            }
            lengths.into_iter().max()
        };
        prop_assert_eq!(longest(&|id| stream_number(&schedule, id) == Some(0)), longest(&|_| true));
    }

    #[test]
    fn buffers_share_memory_only_if_all_their_uses_are_ordered(nodes in graphs(2)) {
        let schedule = plan(&nodes, 3);
        let buffers = outputs(&nodes);
        let layout = schedule.share(&buffers);
        let order = Check::new(&schedule).unwrap();
        let before = |a: &Buffer<u8>, b: &Buffer<u8>| a.uses.iter().all(|&x| b.uses.iter().all(|&y| order.node_before(x, y)));
        for (at, a) in buffers.iter().enumerate() {
            let slot = layout.slots[layout.slot_of[at]];
            prop_assert!(slot.pool == a.pool && slot.bytes >= a.bytes);
            for (other, b) in buffers[..at].iter().enumerate() {
                prop_assert!(layout.slot_of[at] != layout.slot_of[other] || before(a, b) || before(b, a));
            }
        }
    }
}

/// Each node's output, which it and its consumers use.
fn outputs(nodes: &[Node]) -> Vec<Buffer<u8>> {
    let output = |(id, node): (usize, &Node)| {
        let users = (0..nodes.len()).filter(|&user| user == id || nodes[user].inputs.contains(&id));
        let uses = users.filter(|&user| nodes[user].weight > 0).map(NodeId).collect();
        Buffer { pool: node.device, bytes: 1 + id as u64, uses }
    };
    nodes.iter().enumerate().map(output).collect()
}

#[test]
fn a_chain_of_any_length_needs_two_buffers() {
    let nodes: Vec<Node> = (0..50_usize)
        .map(|id| Node { device: 0, weight: 4, inputs: Vec::from_iter(id.checked_sub(1)) })
        .collect();
    assert_eq!(plan(&nodes, 4).share(&outputs(&nodes)).slots.len(), 2);
}

#[test]
fn side_branches_go_heaviest_first_to_the_least_loaded_stream_and_light_ones_stay() {
    let nodes =
        one_device(&[(5, &[]), (20, &[]), (2, &[]), (9, &[]), (3, &[]), (1, &[0, 1, 2, 3, 4])]);
    let schedule = plan(&nodes, 3);
    assert_eq!(
        [0, 1, 2, 3, 4, 5].map(|node| stream_number(&schedule, node).unwrap()),
        [2, 0, 0, 1, 2, 0]
    );
    assert_eq!(schedule.steps[0].node, NodeId(1), "the heaviest work is issued first");
}

/// Weights summed over all paths, instead of along the longest, would reach 8^40 here.
#[test]
fn many_rounds_between_barriers_do_not_overflow() {
    let mut nodes = one_device(&[(0, &[])]);
    for _ in 0..40 {
        let barrier = nodes.len() - 1;
        nodes.extend((0..8).map(|_| Node { device: 0, weight: 4, inputs: vec![barrier] }));
        nodes.push(Node { device: 0, weight: 0, inputs: (barrier + 1..=barrier + 8).collect() });
    }
    assert_eq!(checker::check(&nodes, &plan(&nodes, 4), 4), Ok(()));
}

/// Rounds of the `links` preset, and random ones that crowd two GPUs.
fn programs(has_kernels: bool) -> Vec<Program> {
    let (topology, numa) = (&machine("mi300x"), &[0, 1]);
    let gpus = all_gpus(topology);
    let scope =
        Scope { topology, numa, gpus: &gpus[..2], bytes: 64, cpu_workers: None, gpu_workers: None };
    let kinds = vec![Some(MemoryKind::Pinned), Some(MemoryKind::Global), None];
    let executors = ExecutorKind::LOCAL.to_vec();
    let letters = Letters {
        sources: kinds.clone(),
        executors,
        destinations: kinds,
        least_hops: 0,
        most_hops: None,
    };
    let random = Subsets::random(scope.candidates(&letters).collect(), 1..=24, 1).take(40);
    let rounds = Links::default().rounds(topology, &gpus).into_iter().chain(random);
    rounds.map(|round| Program::new(topology, round, &|_| has_kernels)).collect()
}

#[test]
fn timed_copies_run_together_and_nothing_else_runs_beside_them() {
    for program in [programs(true), programs(false)].concat() {
        let order = Check::new(&program.schedule).unwrap();
        let steps = || program.tasks.iter().enumerate();
        for (step, task) in steps() {
            assert_eq!(
                program.schedule.streams[program.schedule.steps[step].stream].device,
                task.executor.device()
            );
        }
        for (copy, _) in steps().filter(|(_, task)| task.role == Role::Copy) {
            for (other, task) in steps().filter(|(other, _)| *other != copy) {
                let expected = match task.role {
                    Role::Fill(_) | Role::Upload => (true, false),
                    Role::Copy => (false, false),
                    Role::ReadBack | Role::Verify => (false, true),
                };
                assert_eq!(
                    (order.before(other, copy), order.before(copy, other)),
                    expected,
                    "{program}"
                );
            }
        }
    }
}

#[test]
fn read_backs_use_the_memory_of_uploads_and_no_two_tasks_race_for_a_slot() {
    let programs = programs(false);
    // Each of the first round's 8 buffers to upload is over before its 8 to read back start.
    assert_eq!(programs[0].buffers.len() - programs[0].layout.slots.len(), 8);
    for program in programs {
        let order = Check::new(&program.schedule).unwrap();
        let slots = |step: usize| -> BTreeSet<usize> {
            let task = &program.tasks[step];
            task.reads
                .iter()
                .chain(&task.writes)
                .map(|&buffer| program.layout.slot_of[buffer])
                .collect()
        };
        let slots: Vec<_> = (0..program.tasks.len()).map(slots).collect();
        for (later, earlier) in
            (0..slots.len()).flat_map(|later| (0..later).map(move |earlier| (later, earlier)))
        {
            assert!(
                slots[earlier].is_disjoint(&slots[later]) || order.before(earlier, later),
                "{program}"
            );
        }
    }
}
