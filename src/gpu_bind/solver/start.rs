//! Plans made without a search, for local improvement to start from.

use super::{Groups, Solution};
use crate::gpu_bind::problem::Problem;
use crate::gpu_bind::transport::{Column, Shipment};
use crate::gpu_bind::work::Work;

/// For slots of one GPU each: the least total distance, and of such plans the smallest packages.
pub(super) fn nearest(problem: &Problem, work: &Work) -> Solution {
    // Each sort of GPU is two columns: the load that its GPUs must take, and the load they may.
    let mut columns = Vec::new();
    let mut stocks: Vec<Vec<usize>> = Vec::new();
    let mut sample = Vec::new();
    for gpus in problem.columns().members() {
        let (least, most) = problem.load(gpus[0]);
        for (load, required) in [(least, true), (most - least, false)] {
            if load > 0 {
                columns.push(Column { room: gpus.len() * load, required });
                stocks.push(
                    gpus.iter().rev().flat_map(|gpu| std::iter::repeat_n(*gpu, load)).collect(),
                );
                sample.push(gpus[0]);
            }
        }
    }
    let mut supply = vec![0; problem.distance.len()];
    problem.slots.iter().for_each(|slot| supply[slot.row] += 1);
    let unit = problem.ring_unit();
    let cost = |row: usize, column: usize| {
        problem.distance[row][sample[column]] * unit + problem.siblings[sample[column]]
    };
    let shipment = Shipment::solve(&supply, &columns, cost, work);

    let due_to = |row| {
        let flows = (0..columns.len()).map(|column| (column, shipment.flow(row, column)));
        flows.filter(|(_, flow)| *flow > 0).collect()
    };
    let mut due: Vec<Vec<(usize, usize)>> = (0..supply.len()).map(due_to).collect();
    let mut lowest_due = |row: usize| {
        let open = due[row].iter_mut().filter(|(_, flow)| *flow > 0);
        let (column, flow) = open.min_by_key(|(column, _)| stocks[*column].last().copied())?;
        *flow -= 1;
        stocks[*column].pop()
    };
    let groups = problem.slots.iter().map(|slot| Vec::from_iter(lowest_due(slot.row))).collect();
    Solution { groups, optimal: shipment.exact }
}

/// Each slot in turn takes the nearest free GPU, and then those that are cheapest to add.
pub(super) fn greedy(problem: &Problem) -> Groups {
    let mut free: Vec<usize> = (0..problem.gpus()).collect();
    let mut needed: usize = problem.slots.iter().map(|slot| slot.size).sum();
    let mut owed = problem.required.iter().filter(|required| **required).count();
    let mut groups = Groups::new();
    for slot in &problem.slots {
        let mut attach = vec![0; problem.gpus()];
        let mut group = Vec::new();
        for _ in 0..slot.size {
            let allowed = free.iter().filter(|gpu| owed < needed || problem.required[**gpu]);
            let price = |gpu: &usize| {
                (attach[*gpu], !problem.required[*gpu], problem.distance[slot.row][*gpu])
            };
            let Some(gpu) = allowed.copied().min_by_key(price) else { break };
            free.retain(|other| *other != gpu);
            attach.iter_mut().zip(problem.cost.row(gpu)).for_each(|(sum, cost)| *sum += cost);
            (needed, owed) = (needed - 1, owed - usize::from(problem.required[gpu]));
            group.push(gpu);
        }
        groups.push(group);
    }
    groups
}
