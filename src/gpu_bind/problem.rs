//! A placement as bare numbers. Here and in the solver, a GPU is its place among the step's.

use std::collections::BTreeMap;

use topobind_node::topology::{GpuIndex, LinkKind, Topology};

use super::locality::Localities;
use super::split::{Kinds, classify};
use super::{Request, Step, View, Weights};

/// Any of the sums that the criteria compare.
pub(super) type Cost = i64;

/// The cost of a pair at 0.01 GB/s. Slower pairs cost no more, so that no sum overflows.
const DEAREST: f64 = 1e8;
/// Mean distances are exact fractions while their common denominator is at most this.
const FINEST: usize = 1 << 24;

/// The place of one task in a plan or, where `view=all` makes tasks share a GPU, of all of those.
#[derive(Clone, Copy, Debug)]
pub(super) struct Slot {
    /// How many GPUs it takes. Sizes differ by one at most, and the larger come first.
    pub size: usize,
    /// Its row in [`Problem::distance`].
    pub row: usize,
    /// How many pairs of consecutive ranks join it to the slot before.
    pub to_previous: Cost,
    /// How many more join it to the first slot.
    pub to_first: Cost,
}

/// A symmetric table of costs.
#[derive(Clone, Debug)]
pub(super) struct Matrix {
    size: usize,
    cells: Vec<Cost>,
}

impl Matrix {
    /// `cost` is asked once for each pair, the lower index first.
    pub(super) fn new(size: usize, cost: impl Fn(usize, usize) -> Cost) -> Self {
        let mut cells = vec![0; size * size];
        for a in 0..size {
            for b in a..size {
                cells[a * size + b] = cost(a, b);
                cells[b * size + a] = cells[a * size + b];
            }
        }
        Self { size, cells }
    }

    pub(super) fn len(&self) -> usize {
        self.size
    }

    pub(super) fn row(&self, a: usize) -> &[Cost] {
        &self.cells[a * self.size..][..self.size]
    }

    pub(super) fn at(&self, a: usize, b: usize) -> Cost {
        self.cells[a * self.size + b]
    }
}

#[derive(Clone, Debug)]
pub(super) struct Problem {
    /// The cost of each pair of GPUs, and 0 of a GPU with itself.
    pub cost: Matrix,
    /// Whether each GPU must be taken. Never so if all are taken anyway.
    pub required: Vec<bool>,
    /// For each GPU, how many partitions of its package the step has. 0 if all GPUs are taken.
    pub siblings: Vec<Cost>,
    /// The distinct rows of distances from a slot to each GPU.
    pub distance: Vec<Vec<Cost>>,
    pub slots: Vec<Slot>,
}

impl Problem {
    /// `sizes` holds the number of GPUs of each task.
    pub(super) fn new(
        topology: &Topology,
        request: &Request,
        step: &Step,
        (gpus, localities): (&[GpuIndex], &Localities),
        sizes: &[usize],
    ) -> Self {
        let weights = request.weights.unwrap_or_default();
        let cost = Matrix::new(gpus.len(), |a, b| pair_cost(topology, weights, gpus[a], gpus[b]));
        let spare = sizes.iter().sum::<usize>() < gpus.len();
        let required = gpus.iter().map(|gpu| spare && step.required.contains(gpu)).collect();
        let siblings =
            |gpu| gpus.iter().filter(|other| topology.same_package(gpu, **other)).count();
        let siblings = gpus.iter().map(|gpu| if spare { siblings(*gpu) as Cost } else { 0 });

        let count = match request.view.unwrap_or_default() {
            View::All => sizes.len().min(gpus.len()),
            View::Own => sizes.len(),
        };
        let (distance, rows) = distances(step, localities, count);
        let slot = |(&size, row)| Slot { size, row, to_previous: 0, to_first: 0 };
        let mut slots: Vec<Slot> = sizes.iter().zip(rows).map(slot).collect();
        for (from, to) in step.neighbours().map(|(from, to)| (from % count, to % count)) {
            if to > 0 {
                slots[to].to_previous += 1;
            } else if from > 0 {
                slots[from].to_first += 1;
            }
        }
        Self { cost, required, siblings: siblings.collect(), distance, slots }
    }

    pub(super) fn gpus(&self) -> usize {
        self.cost.len()
    }

    /// Whether there are more slots than GPUs.
    pub(super) fn is_shared(&self) -> bool {
        self.slots.len() > self.gpus()
    }

    /// The fewest and the most slots that a GPU may serve.
    pub(super) fn load(&self, gpu: usize) -> (usize, usize) {
        match self.is_shared() {
            true => (self.slots.len() / self.gpus(), self.slots.len().div_ceil(self.gpus())),
            false => (usize::from(self.required[gpu]), 1),
        }
    }

    /// What a slot's cost is multiplied by to give its mean, on a scale common to both sizes.
    pub(super) fn mean_factor(&self, size: usize) -> Cost {
        let ends = [self.slots.first(), self.slots.last()];
        let other = ends.into_iter().flatten().find(|slot| slot.size != size);
        other.map_or(1, |slot| pairs(slot.size).max(1))
    }

    /// A weight that outweighs any sum of [`Self::siblings`], for the criterion above it.
    pub(super) fn ring_unit(&self) -> Cost {
        self.siblings.iter().sum::<Cost>() + 1
    }

    /// Kinds the GPUs by how they look to the slots, links aside.
    pub(super) fn columns(&self) -> Kinds {
        classify(self.gpus(), |a, b| {
            (self.required[a], self.siblings[a]) == (self.required[b], self.siblings[b])
                && self.distance.iter().all(|row| row[a] == row[b])
        })
    }
}

/// How many pairs there are among `count` things.
pub(super) fn pairs(count: usize) -> Cost {
    (count * count.saturating_sub(1) / 2) as Cost
}

fn pair_cost(topology: &Topology, weights: Weights, a: GpuIndex, b: GpuIndex) -> Cost {
    let link = topology.link(a, b);
    match weights {
        _ if a == b => 0,
        Weights::Bandwidth => ((1e6 / link.gbps).min(DEAREST) + 0.5).max(1.0) as Cost,
        Weights::LinkType => {
            let same = |same| if same { 10 } else { 20 };
            let kind = match link.kind {
                LinkKind::Package | LinkKind::Xgmi | LinkKind::Nvlink | LinkKind::Nvswitch => 10,
                LinkKind::Pcie => 40,
                _ => 50,
            };
            same(link.kind == LinkKind::Package)
                + kind
                + same(topology.gpu(a).numa == topology.gpu(b).numa)
        }
    }
}

/// The distinct rows of distances, and the row of each slot. Task `t` sits in slot `t % slots`.
fn distances(step: &Step, localities: &Localities, slots: usize) -> (Vec<Vec<Cost>>, Vec<usize>) {
    let common = |scale: usize, count: usize| match scale {
        FINEST => FINEST,
        _ => (scale / gcd(scale, count) * count).min(FINEST),
    };
    let scale = step.tasks.iter().map(|(_, cpus)| cpus.len().max(1)).fold(1, common);

    let mut known = BTreeMap::new();
    let mut distinct = Vec::new();
    let mut row = vec![0; localities.distinct.len()];
    let mut row_of = |slot: usize| {
        row.fill(0);
        for (_, cpus) in step.tasks[slot..].iter().step_by(slots) {
            let count = cpus.len().max(1);
            for (cell, locality) in row.iter_mut().zip(&localities.distinct) {
                *cell += (locality.total(cpus) * scale / count) as Cost;
            }
        }
        known.get(&row).copied().unwrap_or_else(|| {
            distinct.push(localities.place.iter().map(|place| row[*place]).collect());
            known.insert(row.clone(), distinct.len() - 1);
            distinct.len() - 1
        })
    };
    let rows = (0..slots).map(&mut row_of).collect();
    (distinct, rows)
}

fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}
