//! The best allocation for given NUMA nodes: a transportation problem from the tasks to the groups.

use super::pool::Pool;
use crate::gpu_bind::problem::Cost;
use crate::gpu_bind::split::{Kinds, classify};
use crate::gpu_bind::transport::{Column, Shipment};
use crate::gpu_bind::work::Work;

/// A set of the pool's NUMA nodes, a bit for each.
pub(super) type Nodes = u64;
pub(super) const ANY_NODE: Nodes = Nodes::MAX;

/// The cost of a unit in a NUMA node that the task may not use. No allocation costs as much.
const FORBIDDEN: Cost = 1 << 40;

pub(super) fn members(nodes: Nodes) -> impl Iterator<Item = usize> {
    let rest = |set: Nodes| (set != 0).then_some(set);
    std::iter::successors(rest(nodes), move |set| rest(set & (set - 1)))
        .map(|set| set.trailing_zeros() as usize)
}

/// What a task needs.
#[derive(Clone, PartialEq)]
pub(super) struct Need {
    /// How many units.
    pub quota: usize,
    /// For each group, the sum of its distances from the task's GPUs.
    pub distance: Vec<Cost>,
}

/// How far the tasks are spread over NUMA nodes. Less is better, field by field.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Spread {
    /// The most nodes that any task spans.
    pub widest: usize,
    /// How many tasks span more than one.
    pub spanning: usize,
}

/// How many units each task gets of each group.
pub(super) struct Allocation {
    /// Task by task, and within a task group by group.
    pub amounts: Vec<usize>,
    /// The NUMA nodes that each task uses.
    pub nodes: Vec<Nodes>,
    pub spread: Spread,
    pub distance: Cost,
}

impl Allocation {
    pub(super) fn score(&self) -> (Spread, Cost) {
        (self.spread, self.distance)
    }
}

/// The tasks that are to get CPUs, and the pool that holds enough for all of them.
pub(super) struct Allocator<'a> {
    pub pool: &'a Pool,
    pub needs: &'a [Need],
    /// The tasks, sorted into kinds with equal needs.
    pub kinds: Kinds,
}

impl<'a> Allocator<'a> {
    pub(super) fn new(pool: &'a Pool, needs: &'a [Need]) -> Self {
        Self { pool, needs, kinds: classify(needs.len(), |a, b| needs[a] == needs[b]) }
    }

    /// The nearest allocation that keeps each task within the nodes allowed to it, if there is one,
    /// and the shipment behind it. That has a row for each kind if all tasks are allowed the same.
    pub(super) fn allocate(
        &self,
        allowed: &[Nodes],
        work: &Work,
    ) -> Option<(Allocation, Shipment)> {
        let (needs, groups) = (self.needs, &self.pool.groups);
        let rows = classify(needs.len(), |a, b| {
            (self.kinds.of[a], allowed[a]) == (self.kinds.of[b], allowed[b])
        });
        let mut supply = vec![0; rows.first.len()];
        rows.of.iter().zip(needs).for_each(|(row, need)| supply[*row] += need.quota);
        let columns: Vec<Column> =
            groups.iter().map(|group| Column { room: group.units.len(), required: true }).collect();
        let cost = |row: usize, group: usize| {
            let task = rows.first[row];
            if allowed[task] >> groups[group].node & 1 == 1 {
                needs[task].distance[group]
            } else {
                FORBIDDEN
            }
        };
        let shipment = Shipment::solve(&supply, &columns, cost, work);

        let mut left: Vec<usize> = Vec::with_capacity(supply.len() * groups.len());
        for row in 0..supply.len() {
            left.extend((0..groups.len()).map(|group| shipment.flow(row, group)));
        }
        let mut allocation = Allocation {
            amounts: vec![0; needs.len() * groups.len()],
            nodes: Vec::with_capacity(needs.len()),
            spread: Spread { widest: 1, spanning: 0 },
            distance: 0,
        };
        for (task, amounts) in allocation.amounts.chunks_mut(groups.len()).enumerate() {
            let left = &mut left[rows.of[task] * groups.len()..][..groups.len()];
            let nodes = self.take(needs[task].quota, left, amounts);
            if nodes & !allowed[task] != 0 {
                return None;
            }
            let distances = amounts.iter().zip(&needs[task].distance);
            allocation.distance +=
                distances.map(|(units, each)| *units as Cost * each).sum::<Cost>();
            allocation.spread.widest = allocation.spread.widest.max(nodes.count_ones() as usize);
            allocation.spread.spanning += usize::from(nodes.count_ones() > 1);
            allocation.nodes.push(nodes);
        }
        Some((allocation, shipment))
    }

    /// Takes one task's units from what is left of its row, node after node. Within a node it takes
    /// from each group in proportion, so that no task gets all the near units and its equal none.
    fn take(&self, mut due: usize, left: &mut [usize], amounts: &mut [usize]) -> Nodes {
        let mut used = 0;
        for (at, node) in self.pool.nodes.iter().enumerate() {
            let mut stock: usize = left[node.groups.clone()].iter().sum();
            let mut wanted = due.min(stock);
            due -= wanted;
            used |= Nodes::from(wanted > 0) << at;
            for group in node.groups.clone() {
                if wanted > 0 && left[group] > 0 {
                    amounts[group] = (left[group] * wanted).div_ceil(stock);
                    stock -= left[group];
                    wanted -= amounts[group];
                    left[group] -= amounts[group];
                }
            }
        }
        used
    }
}
