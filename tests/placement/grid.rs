//! `grid=` within a node.

use serde_json::json;
use topobind::gpu_bind::{Rank, Step};
use topobind_node::topology::{BUILTIN_NAMES, GpuIndex, Topology};

use crate::command::{column, has_lines, run};
use crate::machines::{
    Dice, builtin, cpus, groups, indices, plan, plan_step, random_machine, unbound,
};
use crate::reference::{Case, pair_cost};

/// Every message between two of these ranks, as their places in the list and its bytes.
fn messages(sides: &[usize], traffic: &[i64], ranks: &[usize]) -> Vec<(usize, usize, i64)> {
    let coordinates = |mut rank: usize| {
        let digit = |side: &usize| (rank % side, rank /= side).0;
        let mut digits: Vec<usize> = sides.iter().rev().map(digit).collect();
        digits.reverse();
        digits
    };
    let mut messages = Vec::new();
    for a in 0..ranks.len() {
        for b in a + 1..ranks.len() {
            for (axis, side) in sides.iter().enumerate() {
                let leads_to_b = |step: &&usize| {
                    let mut moved = coordinates(ranks[a]);
                    moved[axis] = (moved[axis] + **step) % side;
                    moved == coordinates(ranks[b])
                };
                let count = [1, side - 1].iter().filter(leads_to_b).count() as i64;
                messages.extend((count > 0).then_some((a, b, count * traffic[axis])));
            }
        }
    }
    messages
}

/// The time on the slowest pair, and the total. Two tasks use the best pair of their GPUs.
fn times(
    costs: &[Vec<i64>],
    messages: &[(usize, usize, i64)],
    groups: &[Vec<usize>],
) -> (i64, i64) {
    let time = |&(a, b, bytes): &(usize, usize, i64)| {
        let pairs = groups[a].iter().flat_map(|x| groups[b].iter().map(|y| costs[*x][*y]));
        bytes * pairs.min().unwrap()
    };
    messages.iter().map(time).fold((0, 0), |(most, sum), time| (most.max(time), sum + time))
}

fn costs(node: &Topology) -> Vec<Vec<i64>> {
    let all = 0..node.gpus().len();
    all.clone().map(|a| all.clone().map(|b| pair_cost(node, None, a, b)).collect()).collect()
}

/// Shows every way to give `tasks` tasks `size` of the free GPUs each.
fn each_plan(
    free: &[usize],
    size: usize,
    tasks: usize,
    groups: &mut Vec<Vec<usize>>,
    visit: &mut dyn FnMut(&[Vec<usize>]),
) {
    if groups.len() == tasks {
        return visit(groups);
    }
    let choices = free.iter().flat_map(|a| match size {
        1 => vec![vec![*a]],
        _ => free.iter().filter(|b| *b > a).map(|b| vec![*a, *b]).collect(),
    });
    for group in choices {
        let rest: Vec<usize> = free.iter().copied().filter(|gpu| !group.contains(gpu)).collect();
        groups.push(group);
        each_plan(&rest, size, tasks, groups, visit);
        groups.pop();
    }
}

fn text(numbers: &[impl ToString]) -> String {
    numbers.iter().map(ToString::to_string).collect::<Vec<_>>().join("x")
}

#[track_caller]
fn equals_brute_force(
    node: &Topology,
    gpus: &[usize],
    size: usize,
    job: (&[usize], &[i64], &[usize]),
) {
    let (sides, traffic, ranks) = job;
    let request = format!("topo:gpus={size}:grid={}:traffic={}", text(sides), text(traffic));
    let step = Step::with_gpus(node, indices(gpus))
        .tasks(ranks.iter().map(|rank| (Rank(*rank as u32), cpus("0-15"))))
        .job_tasks(sides.iter().product::<usize>() as u32);
    let plan = plan_step(node, &request, &step);
    let (costs, messages) = (costs(node), messages(sides, traffic, ranks));

    // The links within tasks come first, and plain `topo` is held to brute force for those.
    let within =
        |groups: &[Vec<usize>]| Vec::from_iter(groups.iter().map(|it| costs[it[0]][it[size - 1]]));
    let plain = within(&groups(&plan_step(node, &format!("topo:gpus={size}"), &step)));
    let (mut least_worst, mut best) = (i64::MAX, (i64::MAX, 0));
    if size > 1 {
        each_plan(gpus, size, ranks.len(), &mut Vec::new(), &mut |groups| {
            least_worst = least_worst.min(within(groups).into_iter().max().unwrap());
        });
    }
    let ties = |groups: &[Vec<usize>]| {
        let within = within(groups);
        within.iter().sum::<i64>() == plain.iter().sum::<i64>()
            && within.iter().all(|cost| 100 * cost <= 115 * least_worst)
    };
    each_plan(gpus, size, ranks.len(), &mut Vec::new(), &mut |groups| {
        if size == 1 || ties(groups) {
            best = best.min(times(&costs, &messages, groups));
        }
    });
    let ours = groups(&plan);
    assert!(plan.optimal && (size == 1 || ties(&ours)), "{request}");
    assert_eq!(times(&costs, &messages, &ours), best, "{request}, ranks {ranks:?}: {ours:?}");
}

#[test]
fn the_order_within_every_built_in_machine_equals_brute_force() {
    let eight: Vec<usize> = (0..8).collect();
    for name in BUILTIN_NAMES {
        let node = builtin(name);
        // Of 64 partitions, eight from four GPUs.
        let gpus = if node.gpus().len() > 8 {
            vec![0, 1, 2, 8, 9, 32, 33, 40]
        } else {
            eight[..node.gpus().len()].to_vec()
        };
        for (size, job) in [
            (1, (&[2, 2, 2][..], &[1, 1, 1][..], &eight[..])),
            (1, (&[2, 4], &[20, 1], &eight)),
            (1, (&[8, 8, 8], &[1, 4, 20], &[0, 1, 8, 9, 64, 65, 72, 73])),
            (1, (&[7], &[1], &eight[..7])),
            (1, (&[2, 3], &[1, 3], &eight[..6])),
            (1, (&[3, 5], &[2, 1], &[0, 4, 5, 10, 14])),
            (1, (&[2, 2], &[1, 1], &eight[..4])),
            (1, (&[3], &[1], &eight[..3])),
            (1, (&[2], &[1], &eight[..2])),
            (2, (&[2, 2], &[5, 1], &eight[..4])),
            (2, (&[3], &[1], &eight[..3])),
        ] {
            if size * job.2.len() <= gpus.len() {
                equals_brute_force(&node, &gpus, size, job);
            }
        }
    }
}

#[test]
fn the_order_within_random_machines_equals_brute_force() {
    for seed in 0..150 {
        let dice = &mut Dice(seed);
        let count = 4 + dice.below(3);
        let (node, size) = (random_machine(dice, count), dice.pick(&[1, 1, 2]));
        let (sides, traffic) = ([2 + dice.below(2), 3 + dice.below(2)], [dice.pick(&[0, 1, 7]), 2]);
        let mut ranks: Vec<usize> = (0..sides[0] * sides[1]).collect();
        while ranks.len() > count / size || ranks.len() > 2 && dice.below(3) == 0 {
            ranks.remove(dice.below(ranks.len()));
        }
        equals_brute_force(&node, &Vec::from_iter(0..count), size, (&sides, &traffic, &ranks));
    }
}

#[test]
fn the_slowest_pair_that_the_traffic_uses_is_as_fast_as_the_wiring_allows() {
    for (machine, keys, gbps) in [
        ("dgx1", "grid=2x2x2", ": 25 GB/s"),
        ("dgx1", "grid=2x4:traffic=1x0", ": 50 GB/s"),
        ("mi250x", "grid=2x4:traffic=1x0", ": 200 GB/s"),
    ] {
        let table =
            run(&format!("plan --topology {machine} -n8 --bind topo:{keys}")).exits(0).stdout;
        let line = table.lines().find(|line| line.contains("neighbours in the grid")).unwrap();
        assert!(line.contains(gbps), "{table}");
    }
}

#[test]
fn cores_follow_the_gpus_that_the_traffic_chose() {
    let node = builtin("mi250x");
    let plan = plan(&node, "topo:grid=2x4:traffic=1x0", crate::machines::blocks(8, 8));
    for (task, partner) in plan.tasks.iter().zip(&plan.tasks[4..]) {
        assert_eq!(task.gpus[0].0 ^ 1, partner.gpus[0].0);
    }
    assert!(plan.tasks.iter().all(|task| task.cpus.is_subset(&node.gpu(task.gpus[0]).cpus)));
}

#[test]
fn many_ranks_keep_even_loads_and_put_their_busiest_neighbours_together() {
    for (name, tasks, keys) in [
        ("mi250x", 16, "grid=2x8:traffic=100x1"),
        ("mi250x", 48, "grid=2x24:traffic=100x1"),
        ("mi300x-cpx", 64, "grid=2x32:traffic=100x1"),
    ] {
        let case = Case::new(builtin(name), &format!("topo:{keys}"), unbound(tasks));
        let ours = groups(&case.plan());
        assert!(case.judge().allows(&ours));
        let together = |rank: usize| {
            case.node.same_package(GpuIndex(ours[rank][0]), GpuIndex(ours[rank + tasks / 2][0]))
        };
        assert!((0..tasks / 2).all(together), "{keys}: {ours:?}");
    }
}

#[test]
fn a_grid_must_have_a_rank_for_each_task() {
    let plan = "plan --topology mi250x --bind topo:grid=2x8:traffic=9x1";
    run(&format!("{plan} -n8")).exits(2).says("grid=2x8 has 16 ranks, but there are 8 tasks");
    // Ranks r and r+8 share a node only in the second map.
    has_lines(
        run(&format!("{plan} --map (vector,(0,2,8))")),
        &["Rank Node GPUs CPUs NUMA CPU distance"],
    );
    let gpus = column(run(&format!("{plan} --json --map (vector,(0,2,4),(0,2,4))")), "gpus");
    assert!((0..8).all(|rank| gpus[rank + 8] == json!([gpus[rank][0].as_u64().unwrap() ^ 1])));
}
