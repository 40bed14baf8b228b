//! Lower bounds from the node's hierarchy: partitions in packages, in cards, in hives.
//!
//! The levels are those of single-linkage clustering, read off a minimum spanning tree. At each
//! level the GPUs fall into clusters, such that no pair across two clusters is cheaper
//! than the level's cost. Counting the pairs that must cross gives bounds that are close on real
//! machines, whose costs follow such a hierarchy, and that hold on any.

use super::classes::Classes;
use crate::gpu_bind::problem::{Cost, pairs};

struct Level {
    /// The least cost of a pair across clusters.
    cost: Cost,
    /// How much more that is than at the level below.
    rise: Cost,
    /// The cluster of each class.
    cluster: Vec<usize>,
    clusters: usize,
}

/// Tasks that still need GPUs, as (GPUs each, how many), the larger first.
#[derive(Clone, Copy, Debug)]
pub(super) struct Demand(pub [(usize, usize); 2]);

impl Demand {
    pub(super) fn gpus(self) -> usize {
        self.0.iter().map(|(size, count)| size * count).sum()
    }

    pub(super) fn pairs(self) -> Cost {
        self.0.iter().map(|(size, count)| pairs(*size) * *count as Cost).sum()
    }

    /// The same without one task of the larger (0) or smaller (1) size.
    pub(super) fn less(mut self, which: usize) -> Self {
        self.0[which].1 -= 1;
        self
    }
}

/// The tasks that are left of a chain of neighbours.
pub(super) struct Chain {
    /// How many GPUs they take.
    pub gpus: usize,
    /// A class of the task before them.
    pub from: Option<usize>,
    /// Whether the last is a neighbour of the first of all.
    pub closes: bool,
    /// A class of that first task, once it has one.
    pub to: Option<usize>,
    /// No task spans the clusters of a level that costs more than this.
    pub spanned: Cost,
}

pub(super) struct Levels {
    /// The cost of the cheapest pair.
    pub base: Cost,
    levels: Vec<Level>,
    /// Room for counts by cluster, kept to save allocations.
    counts: Vec<usize>,
    pieces: Vec<usize>,
}

impl Levels {
    pub(super) fn new(classes: &Classes) -> Self {
        let count = classes.list.len();
        let edges = spanning_tree(classes);
        let inner = (0..count).filter(|class| classes.list[*class].members.len() > 1);
        let inner = inner.map(|class| classes.cost.at(class, class));
        let base = inner.chain(edges.first().map(|edge| edge.0)).min().unwrap_or(0);

        let mut levels = Vec::new();
        let mut cluster: Vec<usize> = (0..count).collect();
        let mut below = base;
        for (merged, (cost, a, b)) in edges.into_iter().enumerate() {
            let clusters = count - merged;
            if cost > below {
                levels.push(Level { cost, rise: cost - below, cluster: cluster.clone(), clusters });
                below = cost;
            }
            let (kept, gone) = (cluster[a].min(cluster[b]), cluster[a].max(cluster[b]));
            for id in &mut cluster {
                *id = if *id == gone { kept } else { *id - usize::from(*id > gone) };
            }
        }
        Self { base, levels, counts: Vec::with_capacity(count), pieces: Vec::with_capacity(count) }
    }

    /// About how many steps a bound takes.
    pub(super) fn steps(&self) -> usize {
        self.levels.iter().map(|level| level.cluster.len() + 4 * level.clusters).sum()
    }

    /// No way to meet the demand from the free GPUs has a lower total of pair costs.
    pub(super) fn total(&mut self, free: &[usize], demand: Demand) -> Cost {
        let all = demand.pairs();
        let mut total = all * self.base;
        for level in self.levels.iter().take_while(|_| all > 0) {
            level.count(free, &mut self.counts);
            let crossing = all - most_pairs_within(&self.counts, demand, &mut self.pieces);
            if crossing == 0 {
                break;
            }
            total += crossing * level.rise;
        }
        total
    }

    /// For each number of GPUs up to `most`, a cost that no group of so many can beat.
    pub(super) fn floors(&mut self, classes: &Classes, most: usize) -> Vec<Cost> {
        let free = &classes.sizes();
        let mut floors: Vec<Cost> = (0..=most).map(|size| pairs(size) * self.base).collect();
        for level in &self.levels {
            level.count(free, &mut self.counts);
            self.counts.sort();
            // Filling the largest cluster first, a GPU crosses to all those of earlier clusters.
            let (mut size, mut crossing) = (0, 0);
            for count in self.counts.iter().rev() {
                let earlier = size as Cost;
                for floor in floors[size + 1..].iter_mut().take(*count) {
                    (size, crossing) = (size + 1, crossing + earlier);
                    *floor += crossing * level.rise;
                }
            }
        }
        let by_neighbours = floors_by_neighbours(classes, most);
        floors.into_iter().zip(by_neighbours).map(|(a, b)| a.max(b)).collect()
    }

    /// What the links of a chain must cost beyond [`Self::base`] each, for the clusters that it
    /// has to pass through.
    pub(super) fn hops(&mut self, classes: &Classes, free: &[usize], chain: &Chain) -> Cost {
        let mut total = 0;
        for level in self.levels.iter().filter(|level| level.cost > chain.spanned) {
            level.count(free, &mut self.counts);
            let ends = [chain.from, chain.to].map(|end| end.map(|class| level.cluster[class]));
            let mut needed = chain.gpus;
            let mut enter = |cluster: usize| {
                let count = std::mem::take(&mut self.counts[cluster]);
                needed = needed.saturating_sub(count);
                count > 0
            };
            ends.into_iter().flatten().for_each(|cluster| _ = enter(cluster));
            let required = (0..free.len()).take_while(|class| classes.list[*class].required);
            let owed = required.filter(|class| free[*class] > 0);
            let mut others = owed.filter(|class| enter(level.cluster[*class])).count();
            self.counts.sort();
            for count in self.counts.iter().rev() {
                others += usize::from(needed > 0);
                needed = needed.saturating_sub(*count);
            }
            let entered = others.saturating_sub(usize::from(chain.from.is_none()));
            let back = chain.closes && (entered > 0 || ends[0] != ends[1]);
            total += (entered + usize::from(back)) as Cost * level.rise;
        }
        total
    }
}

impl Level {
    fn count(&self, free: &[usize], counts: &mut Vec<usize>) {
        counts.clear();
        counts.resize(self.clusters, 0);
        self.cluster.iter().zip(free).for_each(|(cluster, free)| counts[*cluster] += free);
    }
}

/// Floors for where the hierarchy is loose: each GPU of a group pays at least for its cheapest
/// peers.
fn floors_by_neighbours(classes: &Classes, most: usize) -> Vec<Cost> {
    let peers_of = |class: usize| {
        let gpu = classes.list[class].members[0];
        let others = classes.of.iter().enumerate().filter(|(other, _)| *other != gpu);
        let mut costs: Vec<Cost> =
            others.map(|(_, other)| classes.cost.at(class, *other)).collect();
        costs.sort();
        costs
    };
    let peers: Vec<Vec<Cost>> = (0..classes.list.len()).map(peers_of).collect();
    let mut paid: Vec<(Cost, usize)> = (0..peers.len()).map(|class| (0, class)).collect();
    let floor = |size: usize| {
        paid.iter_mut().for_each(|(sum, class)| *sum += peers[*class][size - 2]);
        paid.sort();
        let each = paid
            .iter()
            .flat_map(|(sum, class)| classes.list[*class].members.iter().map(move |_| sum));
        each.take(size).sum::<Cost>() / 2
    };
    [0, 0].into_iter().chain((2..=most).map(floor)).collect()
}

/// The edges of a minimum spanning tree of the classes, cheapest first (Prim).
fn spanning_tree(classes: &Classes) -> Vec<(Cost, usize, usize)> {
    let mut edges: Vec<_> =
        (1..classes.list.len()).map(|b| (classes.cost.at(0, b), 0, b)).collect();
    for done in 0..edges.len() {
        let cheapest = (done..edges.len()).min_by_key(|edge| edges[*edge].0).unwrap_or(done);
        edges.swap(done, cheapest);
        let joined = edges[done].2;
        for edge in &mut edges[done + 1..] {
            *edge = (*edge).min((classes.cost.at(joined, edge.2), joined, edge.2));
        }
    }
    edges.sort();
    edges
}

/// At most this many of the tasks' pairs can lie within clusters of these sizes.
///
/// What a task has of one cluster is a piece. The largest `n` pieces hold no more than if the
/// clusters were cut into whole tasks, nor than if the tasks were cut into whole clusters; and
/// the number of pairs only grows as GPUs move to the larger pieces.
fn most_pairs_within(clusters: &[usize], demand: Demand, rests: &mut Vec<usize>) -> Cost {
    let [(large, larges), (small, smalls)] = demand.0;
    let task = if larges > 0 { large } else { small };
    let (mut whole, mut widest) = (0, 1);
    rests.clear();
    for &count in clusters {
        widest = widest.max(count);
        let rest = if count < task { count } else { count % task };
        whole += count - rest;
        if rest > 0 {
            rests.push(rest);
        }
    }
    rests.sort();

    let mut task_rests = [(large % widest, larges), (small % widest, smalls)];
    task_rests.sort_by(|a, b| b.cmp(a));
    let mut by_task = [(widest, large / widest * larges + small / widest * smalls); 3];
    by_task[1..].copy_from_slice(&task_rests);

    let (needed, mut run) = (demand.gpus(), 0);
    let (mut from_clusters, mut from_tasks, mut placed, mut within) = (0, 0, 0, 0);
    while placed < needed {
        from_clusters += if from_clusters < whole { task } else { rests.pop().unwrap_or(1) };
        while run < by_task.len() && by_task[run].1 == 0 {
            run += 1;
        }
        if let Some((size, count)) = by_task.get_mut(run) {
            from_tasks += *size;
            *count -= 1;
        }
        let reach = from_clusters.min(from_tasks);
        within += pairs(reach - placed);
        placed = reach;
    }
    within
}
