//! `cores=`, and the rule for dealing out CPUs that `cpus=near` shares with it.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use topobind::gpu_bind::{Plan, Step};
use topobind_node::idset::IdSet;
use topobind_node::topology::Topology;

use crate::command::{column, has_lines, run};
use crate::machines::{Dice, builtin, cpus, groups, links, plan, plan_step, with_tasks};
use crate::near::{masks, union};
use crate::reference::cpu_distance;

/// Up to 10 cores of one or two threads, in up to four NUMA nodes of uneven size, and some GPUs.
fn small_machine(dice: &mut Dice) -> Topology {
    let sizes: Vec<u32> = match dice.below(3) {
        0 => (0..2).map(|_| 2 + dice.below(4) as u32).collect(),
        1 => (0..3).map(|_| 1 + dice.below(3) as u32).collect(),
        _ => [3, 3, 2, 2].map(|most| 1 + dice.below(most) as u32).into(),
    };
    let (count, threads) = (sizes.iter().sum::<u32>(), dice.pick(&[1, 2]));
    let of = |cores: std::ops::Range<u32>| -> IdSet {
        cores.flat_map(|core| (0..threads).map(move |thread| core + thread * count)).collect()
    };
    let start = |node: usize| sizes[..node].iter().sum::<u32>();
    let node =
        |id: usize| json!({"id": id, "cpus": of(start(id)..start(id + 1)), "socket": id / 2});
    let gpus: Vec<Value> = (0..1 + dice.below(5))
        .map(|index| {
            let home = dice.below(sizes.len());
            let first = start(home) + dice.below(sizes[home] as usize) as u32;
            let own = of(first..start(home + 1).min(first + 2));
            json!({"index": index, "vendor": "amd", "numa": home, "cpus": own})
        })
        .collect();
    let salt = dice.below(1000);
    serde_json::from_value(json!({
        "version": 1,
        "numa": Vec::from_iter((0..sizes.len()).map(node)),
        "cores": Vec::from_iter((0..count).map(|core| of(core..core + 1))),
        "links": links(gpus.len(), |a, b| Some(Dice((salt + 8 * a + b) as u64).pick(&[50.0, 200.0]))),
        "gpus": gpus,
    }))
    .unwrap()
}

/// The manual's rule: the NUMA nodes of the widest task, the tasks that span, the total distance.
fn score(node: &Topology, gpus: &[Vec<usize>], masks: &[IdSet]) -> (usize, usize, i128) {
    let width = |mask: &IdSet| node.numa().iter().filter(|it| it.cpus.overlap(mask) > 0).count();
    let distance = |(gpus, mask): (&Vec<usize>, &IdSet)| -> i128 {
        gpus.iter().flat_map(|gpu| mask.iter().map(|cpu| cpu_distance(node, *gpu, cpu))).sum()
    };
    (
        masks.iter().map(width).max().unwrap(),
        masks.iter().filter(|mask| width(mask) > 1).count(),
        gpus.iter().zip(masks).map(distance).sum(),
    )
}

/// Shows every way to give each task so many of the cores.
fn each_deal(
    cores: &[IdSet],
    due: &mut [usize],
    masks: &mut [IdSet],
    visit: &mut dyn FnMut(&[IdSet]),
) {
    let missing: usize = due.iter().sum();
    let (Some((core, rest)), 1..) = (cores.split_first(), missing) else {
        return visit(masks);
    };
    if rest.len() >= missing {
        each_deal(rest, due, masks, visit);
    }
    for task in 0..due.len() {
        if due[task] > 0 {
            due[task] -= 1;
            masks[task] = masks[task].union(core);
            each_deal(rest, due, masks, visit);
            masks[task] = masks[task].difference(core);
            due[task] += 1;
        }
    }
}

fn cpus_of(plan: &Plan) -> Vec<IdSet> {
    plan.tasks.iter().map(|task| task.cpus.clone()).collect()
}

#[test]
fn cores_are_disjoint_whole_in_the_pool_best_by_the_rule_and_never_worse_than_slurms() {
    let mut spanning = 0;
    for seed in 0..1200 {
        let dice = &mut Dice(seed);
        let node = small_machine(dice);
        let mut cores = node.cores().to_vec();
        while cores.len() > 8 || cores.len() > 1 && dice.below(3) == 0 {
            cores.remove(dice.below(cores.len()));
        }
        let tasks = 1 + dice.below(cores.len().min(4));
        let each = (cores.len() / tasks - dice.pick(&[0, 0, 1])).max(1);
        // Slurm's masks are blocks of cores, or cores dealt in turn.
        let cyclic = dice.below(2) == 0;
        let place =
            |task: usize, at: usize| if cyclic { at * tasks + task } else { task * each + at };
        let slurms: Vec<IdSet> =
            (0..tasks).map(|task| union((0..each).map(|at| &cores[place(task, at)]))).collect();
        let key = dice.pick(&["cpus=near", "cores=auto", &format!("cores={each}")]).to_owned();
        if key == "cpus=near" {
            cores.truncate(tasks * each);
        }
        let gpus = dice.pick(&["", ":gpus=1"]);
        let step = with_tasks(Step::whole_node(&node), slurms.clone()).cpus(union(&cores));
        let plan = plan_step(&node, &format!("topo{gpus}:{key}"), &step);
        let (ours, own_gpus) = (cpus_of(&plan), groups(&plan));
        let case = format!("seed {seed}, {key}{gpus}: {slurms:?} became {ours:?} for {own_gpus:?}");

        let whole = |mask: &IdSet| Vec::from_iter(cores.iter().filter(|it| it.is_subset(mask)));
        assert!(ours.iter().all(|mask| !mask.is_empty() && union(whole(mask)) == *mask), "{case}");
        assert_eq!(union(&ours).len(), ours.iter().map(IdSet::len).sum::<usize>(), "{case}");
        let mut counts: Vec<usize> = ours.iter().map(|mask| whole(mask).len()).collect();
        if key == "cores=auto" {
            assert!(counts.iter().all(|count| *count <= cores.len() / tasks), "{case}");
        } else {
            assert_eq!(counts, vec![each; tasks], "{case}");
        }

        let mut best = (usize::MAX, 0, 0);
        each_deal(&cores, &mut counts, &mut vec![IdSet::new(); tasks], &mut |masks| {
            best = best.min(score(&node, &own_gpus, masks));
        });
        assert!(plan.optimal_cores, "{case}");
        assert_eq!(score(&node, &own_gpus, &ours), best, "{case}");
        spanning += usize::from(best.0 > 1);
        if counts == vec![each; tasks] {
            let plain = plan_step(&node, &format!("topo{gpus}"), &step);
            assert!(best <= score(&node, &groups(&plain), &slurms), "{case}");
        }
    }
    assert!(spanning > 200, "only {spanning} cases needed a task to span");
}

fn widths(options: &str) -> Vec<usize> {
    let numa = column(run(&format!("plan --topology mi250x --json {options}")), "numa");
    numa.as_array().unwrap().iter().map(|nodes| nodes.as_array().unwrap().len()).collect()
}

#[test]
fn no_task_is_scattered_to_bring_the_others_nearer() {
    // Nodes of 16, 16, 16 and 8 cores hold seven such tasks whole, but only with one over all four.
    let mut seven_each = widths("-n8 -c7 --bind topo:cpus=near");
    seven_each.sort_unstable();
    assert_eq!(seven_each, [1, 1, 1, 1, 1, 2, 2, 2]);
    assert_eq!(widths("-n4 -c16 --gpus 0-3 --bind topo:cpus=near"), [1; 4]);
}

/// LUMI holds back the first core of each L3 cache.
fn lumi() -> IdSet {
    (0..64).filter(|cpu| cpu % 8 > 0).collect()
}

#[test]
fn six_cores_a_rank_lie_within_lumis_published_masks() {
    let published =
        "fe000000000000,fe00000000000000,fe0000,fe000000,fe,fe00,fe00000000,fe0000000000";
    let published: Vec<IdSet> =
        published.split(',').map(|mask| IdSet::from_mask(mask).unwrap()).collect();
    let plan = plan(&builtin("mi250x"), "topo:cores=6", vec![lumi(); 8]);
    for task in &plan.tasks {
        assert!(task.cpus.len() == 6 && task.cpus.is_subset(&published[task.gpus[0].0]), "{task}");
    }
    assert_eq!((plan.notes.len(), plan.advice), (0, None));
}

#[test]
fn auto_is_an_even_share_but_no_more_than_the_gpus_numa_nodes_hold() {
    let node = builtin("dgx-h100");
    let cores = |request, tasks| {
        let plan = plan(&node, request, vec![cpus("0-223"); tasks]);
        assert_eq!(plan.advice, None);
        BTreeSet::from_iter(plan.tasks.iter().map(|task| (task.cpus.len() / 2, task.numa.len())))
    };
    assert_eq!(cores("topo:cores=auto", 8), [(14, 1)].into());
    assert_eq!(cores("topo:cores=auto", 1), [(112, 2)].into());
    assert_eq!(cores("topo:cores=auto:gpus=1", 1), [(56, 1)].into());
    assert_eq!(cores("topo:cores=auto:gpus=1", 2), [(56, 1)].into());
    assert_eq!(cores("topo:cores=auto:gpus=1", 3), [(28, 1), (37, 1)].into());
}

#[test]
fn what_the_node_cannot_give_is_one_line() {
    let node = builtin("mi250x");
    let short = plan(&node, "topo:cores=8", vec![lumi(); 8]);
    assert!(short.tasks.iter().all(|task| task.cpus.len() == 7));
    assert!(
        matches!(&short.notes[..], [note] if note.starts_with("each task gets 7 of the 8 cores"))
    );

    let too_few = plan(&node, "topo:cores=1", vec![cpus("0-2"); 4]);
    assert_eq!(masks(&too_few), ["0-2"; 4]);
    assert_eq!(too_few.notes, ["the tasks keep their CPUs: the step has 3 cores for 4 tasks"]);

    let remote = run("plan --topology mi250x -n4 --gpus 0-3 --bind topo:cores=16").exits(0).stdout;
    assert!(remote.contains("are remote from their GPUs: cores=8 would fit"), "{remote}");
}

#[test]
fn plan_takes_the_steps_cpus() {
    let plan = "plan --topology mi250x -n2 --gpus 4,5 --bind topo:for=mpi";
    has_lines(
        run(&format!("{plan} --cpus 1-7,9-15")),
        &[
            "Rank GPUs CPUs NUMA Memory Adapter CPU distance | Index order CPU distance",
            "1 5 9-15 0 preferred cxi2 0.0 | 5 0.5",
        ],
    );
    run(&format!("{plan} --cpus 120-129")).exits(2).says("names 128-129");
    run(&format!("{plan} --cpus=")).exits(2).says("names no CPU");
    run(&format!("{plan} --cpus 0-3 --task-cpus 0 4")).exits(2).says("CPUs 4 are not among");
}
