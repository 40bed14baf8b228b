//! Large machines, many tasks, and the work limit.

use std::collections::BTreeMap;

use serde_json::json;
use topobind::gpu_bind::{self, Step};
use topobind_node::idset::IdSet;
use topobind_node::topology::{GpuIndex, Topology};

use crate::machines::{
    Dice, blocks, builtin, groups, links, machine, pairs, plan, plan_step, random_machine,
    random_masks, unbound, wired, with_tasks,
};
use crate::published::recorded;
use crate::reference::{Case, ties_with};

/// Every pair has a rate of its own, so nothing is symmetric and the bounds are poor.
fn chaotic(count: usize) -> Topology {
    wired(count, |a, b| Some(20.0 + Dice((a * count + b) as u64).below(1800) as f64 / 10.0))
}

#[track_caller]
fn is_best_by_three_criteria(case: &Case) {
    let (plan, judge) = (case.plan(), case.judge());
    let (score, (worst, sums)) = (judge.score(&groups(&plan)), judge.by_subsets());
    assert!(plan.optimal && judge.allows(&groups(&plan)) && ties_with(score.worst, worst));
    assert_eq!((score.total, score.distance), sums, "{}", case.request);
}

#[test]
fn sixteen_gpus_are_solved_exactly() {
    let dice = &mut Dice(16);
    is_best_by_three_criteria(&Case::new(chaotic(16), "topo", unbound(8)));
    is_best_by_three_criteria(&Case::new(random_machine(dice, 16), "topo", random_masks(dice, 11)));
    if let Some(node) = recorded("nccl/mi250-16gcd.xml") {
        is_best_by_three_criteria(&Case::new(node, "topo", blocks(7, 18)));
    }
}

#[test]
fn no_share_of_sixteen_gpus_reaches_the_work_limit() {
    let node = chaotic(16);
    for tasks in 1..=17 {
        assert!(plan(&node, "topo", unbound(tasks)).optimal, "{tasks} tasks");
        for size in 1..=16 / tasks {
            assert!(
                plan(&node, &format!("topo:gpus={size}"), unbound(tasks)).optimal,
                "{tasks} x {size}"
            );
        }
    }
}

/// Of all ways to take equal tasks from packages, the most pairs within packages that every task
/// can have, and then the most that all can have together if each has `floor`.
fn most_pairs(
    free: &[usize],
    size: usize,
    tasks: usize,
    floor: Option<i64>,
    known: &mut BTreeMap<Vec<usize>, i64>,
) -> i64 {
    const NONE: i64 = -1_000_000;
    fn splits(free: &[usize], size: usize) -> Vec<Vec<usize>> {
        let Some((first, rest)) = free.split_first() else {
            return vec![Vec::new(); usize::from(size == 0)];
        };
        let with = |take: usize| {
            splits(rest, size - take).into_iter().map(move |rest| [vec![take], rest].concat())
        };
        (0..=size.min(*first)).flat_map(with).collect()
    }
    if tasks == 0 {
        return if floor.is_some() { 0 } else { i64::MAX };
    }
    if let Some(most) = known.get(free) {
        return *most;
    }
    let mut most = NONE;
    for split in splits(free, size) {
        let own: i64 = split.iter().map(|take| pairs(*take).count() as i64).sum();
        let mut left: Vec<usize> =
            free.iter().zip(&split).map(|(free, take)| free - take).collect();
        left.sort_unstable();
        if floor.map_or(own > most, |floor| own >= floor) {
            let rest = most_pairs(&left, size, tasks - 1, floor, known);
            most = most.max(if floor.is_some() { own + rest } else { own.min(rest) });
        }
    }
    known.insert(free.to_vec(), most);
    most
}

#[test]
fn partitions_are_split_as_a_search_over_their_counts_says() {
    let node = builtin("mi300x-cpx");
    let (inner, outer) = (500, (1e6 / node.link(GpuIndex(0), GpuIndex(8)).gbps).round() as i64);
    for (free, size, tasks) in [
        (&[8, 8, 8, 8, 8, 8, 8, 7][..], 3, 21),
        (&[8, 8, 8, 8, 7], 5, 7),
        (&[8, 8, 8, 7, 5], 6, 6),
        (&[8, 8, 7, 6], 9, 3),
    ] {
        let all = pairs(size).count() as i64;
        let cost = |within: i64| i128::from(within * inner + (all - within) * outer);
        let each = most_pairs(free, size, tasks, None, &mut BTreeMap::new());
        let floor = (0..=each).find(|within| ties_with(cost(*within), cost(each)));
        let together = most_pairs(free, size, tasks, floor, &mut BTreeMap::new());

        let gpus =
            free.iter().enumerate().flat_map(|(package, count)| (8 * package..).take(*count));
        let step = with_tasks(Step::with_gpus(&node, gpus.map(GpuIndex)), blocks(tasks as u32, 5));
        let plan = plan_step(&node, &format!("topo:gpus={size}"), &step);
        let within = |gpus: &Vec<usize>| {
            pairs(size).filter(|(a, b)| gpus[*a] / 8 == gpus[*b] / 8).count() as i64
        };
        assert!(plan.optimal && groups(&plan).iter().map(within).min() >= floor);
        assert_eq!(
            groups(&plan).iter().map(within).sum::<i64>(),
            together,
            "{tasks} x {size} of {free:?}"
        );
    }
}

#[test]
fn every_share_of_64_partitions_is_proven_best() {
    for tasks in 1..=65 {
        let case = Case::new(builtin("mi300x-cpx"), "topo", blocks(tasks, 112 / tasks));
        let plan = case.plan();
        assert!(plan.optimal && case.judge().allows(&groups(&plan)), "{tasks} tasks");
    }
}

/// The search must fit an eighth of the usual stack, even with the large frames of a debug build.
fn on_a_small_stack(test: impl FnOnce() + Send + 'static) {
    std::thread::Builder::new().stack_size(1 << 20).spawn(test).unwrap().join().unwrap();
}

#[test]
fn a_regular_machine_of_256_gpus_is_solved_exactly() {
    on_a_small_stack(|| {
        let gpus = (0..256).map(|gpu| json!({"pci": format!("0000:{:02x}:00.0", gpu / 8)}));
        let node = machine(json!([]), gpus, links(256, |a, b| (a / 8 != b / 8).then_some(64.0)));
        for tasks in [1, 32, 128, 255, 256] {
            let plan = plan(&node, "topo", unbound(tasks));
            assert!(plan.optimal, "{tasks} tasks");
            assert!(
                tasks == 1
                    || groups(&plan)
                        .iter()
                        .all(|gpus| gpus.iter().all(|gpu| gpu / 8 == gpus[0] / 8))
            );
        }
    });
}

#[test]
fn past_the_work_limit_the_plan_is_valid_good_and_says_so() {
    on_a_small_stack(|| {
        let mut case = Case::new(chaotic(256), "topo:gpus=4", unbound(60));
        case.required = vec![255, 17];
        let (plan, judge) = (case.plan(), case.judge());
        assert!(!plan.optimal && judge.allows(&groups(&plan)));
        let plain = gpu_bind::index_order(&case.node, &case.request, &case.step()).unwrap();
        let (ours, theirs) = (judge.score(&groups(&plan)), judge.score(&groups(&plain)));
        assert!(
            2 * ours.worst < theirs.worst && 3 * ours.total < 2 * theirs.total,
            "{ours:?} {theirs:?}"
        );
    });
}

#[test]
fn thousands_of_tasks_load_the_gpus_evenly_and_near() {
    let node = builtin("mi250x");
    let masks: Vec<IdSet> = (0..4099).map(|task| IdSet::from_iter([task % 64])).collect();
    let plan = plan(&node, "topo", masks);
    let mut loads = [0; 8];
    groups(&plan).concat().iter().for_each(|gpu| loads[*gpu] += 1);
    assert!(plan.optimal && loads.iter().all(|load| (512..=513).contains(load)), "{loads:?}");
    // CPUs 0 to 2 have a task more each. Their GPU takes one of those, its twin one, and one goes afar.
    assert_eq!(plan.tasks.iter().map(|task| task.cpu_distance.unwrap()).sum::<f64>(), 3.0);
}

#[test]
fn exchanges_bring_many_tasks_close_to_the_best_ring() {
    // Four cards, two double links between cards, and two single links between the halves.
    let best = 4 * 5_000 + 2 * 10_000 + 2 * 20_000;
    let case = Case::new(builtin("mi250x"), "topo", unbound(24));
    let ring = case.judge().score(&groups(&case.plan())).ring;
    assert!((best..best * 105 / 100).contains(&ring), "{ring}");
}

#[test]
fn odd_masks_and_extreme_rates_break_nothing() {
    let dice = &mut Dice(7);
    let extreme = wired(12, |a, b| Some(if (a + b) % 3 == 0 { 0.001 } else { 1e6 }));
    for node in [builtin("mi300x-cpx"), builtin("dgx1"), extreme] {
        for (tasks, keys) in [(5, ""), (40, ":cpus=near"), (300, ":cpus=near"), (300, ":view=all")]
        {
            let mut mask = |_| {
                (0..dice.below(90))
                    .map(|_| dice.pick(&[0, 0, 0, 8000]) + dice.below(224) as u32)
                    .collect()
            };
            let case = Case::new(
                node.clone(),
                &format!("topo{keys}"),
                (0..tasks).map(&mut mask).collect(),
            );
            let plan = case.plan();
            assert!(case.judge().allows(&groups(&plan)));
        }
    }
}
