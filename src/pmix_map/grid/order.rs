//! The choice of a layout: first the least traffic off the nodes, and then the least through all
//! levels of switches together.
//!
//! It is held against the block layout, which is Slurm's. Each node keeps its count of ranks and the
//! first keeps rank 0, where job scripts expect it. No level carries more, in all or at its busiest
//! member.

use super::graph::{Graph, Load};
use super::strips::Strips;
use super::{Grid, GridError, exact, grouping};
use crate::pmix_map::ProcessMap;

/// The bytes that PMI-2 allows a map, without its closing NUL.
const PMI_BYTES: usize = 1023;
/// Slurm hands its map to the nodes in a variable, which Linux limits to 128 KiB.
const VARIABLE_BYTES: usize = 120 << 10;
/// Slurm's packer looks at every node for each block, which at this product takes half a second.
const MOST_BLOCKS_TIMES_NODES: u64 = 300_000_000;
/// Ways to fill the nodes that send as much off them may still differ in how well they fit the
/// switches. So many ranks are grouped in all those tries together, within these counts of tries.
const RANKS_GROUPED: usize = 30_000;
const GROUPINGS: std::ops::RangeInclusive<usize> = 2..=24;

/// Why a step keeps the layout that Slurm would give it. It displays as one line.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Kept {
    #[error("no other layout sends less off the nodes or through the switches")]
    NoGain,
    #[error("the grid's process map would take {bytes} bytes, and the step's PMI allows {limit}")]
    TooLong { bytes: usize, limit: usize },
    #[error("Slurm would be too slow to pack the grid's map of {blocks} blocks on {nodes} nodes")]
    TooSlow { blocks: usize, nodes: usize },
    #[error(transparent)]
    Grid(#[from] GridError),
}

impl Kept {
    /// Fails if Slurm could not carry a step's map. `pmi_limit` says whether it has to fit PMI-2's
    /// 1,024 bytes.
    pub fn check_size(map: &ProcessMap, pmi_limit: bool) -> Result<(), Self> {
        let (text, nodes) = (map.to_string(), map.task_counts().len());
        let (bytes, blocks) = (text.len(), text.matches('(').count() - 1);
        let limit = if pmi_limit { PMI_BYTES } else { VARIABLE_BYTES };
        if blocks as u64 * nodes as u64 > MOST_BLOCKS_TIMES_NODES {
            Err(Self::TooSlow { blocks, nodes })
        } else if bytes > limit {
            Err(Self::TooLong { bytes, limit })
        } else {
            Ok(())
        }
    }
}

/// A layout for a grid.
#[derive(Clone, Debug)]
pub struct Order {
    /// The block layout, unless another is better.
    pub map: ProcessMap,
    /// What leaves its node, and then its switch at each level.
    pub crossings: Vec<Crossing>,
}

/// The share of all traffic that crosses a level.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Crossing {
    pub ours: f64,
    /// The same for the block layout.
    pub block: f64,
}

/// What leaves the nodes, and what leaves the switches of all levels.
pub(super) type Cost = (u64, u64);

/// The nodes of a job.
pub(super) struct Network<'a> {
    pub counts: &'a [u32],
    /// For each level, the lowest first, the switch of each node.
    pub levels: &'a [Vec<u32>],
    /// The loads of the block layout.
    limits: Vec<Load>,
}

impl Network<'_> {
    /// That of some parts on these hosts, unless a level would carry too much.
    pub(super) fn cost(&self, graph: &Graph, hosts: &[u32]) -> Option<Cost> {
        let loads = graph.loads(hosts, self.levels);
        let mut pairs = loads.iter().zip(&self.limits);
        pairs
            .all(|(own, most)| own.total <= most.total && own.busiest <= most.busiest)
            .then(|| cost(&loads))
    }
}

fn cost(loads: &[Load]) -> Cost {
    (loads[0].total, loads[1..].iter().map(|load| load.total).fold(0, u64::saturating_add))
}

impl Grid {
    /// The best layout found for nodes with so many ranks each. `levels` has, for each level of the
    /// network from the lowest, the switch of each node.
    pub fn order(&self, counts: &[u32], levels: &[Vec<u32>]) -> Result<Order, GridError> {
        self.check(counts.iter().copied().map(u64::from).sum::<u64>())?;
        let used = Vec::from_iter((0..counts.len()).filter(|node| counts[*node] > 0));
        let of_used = |all: &[u32]| Vec::from_iter(used.iter().map(|node| all[*node]));
        let (counts, levels) =
            (of_used(counts), Vec::from_iter(levels.iter().map(|it| of_used(it))));
        let block = runs(&counts, 0..counts.len() as u32);
        let limits = self.loads(&block, counts.len(), &levels);
        let network = Network { counts: &counts, levels: &levels, limits };
        let mut nodes = self.search(&network, block);

        let all = 2 * self.axes.iter().map(|axis| axis.bytes).sum::<u64>() * u64::from(self.ranks);
        let share = |load: &Load| load.total as f64 / all.max(1) as f64;
        let crossing = |(ours, block)| Crossing { ours: share(ours), block: share(block) };
        let loads = self.loads(&nodes, counts.len(), &levels);
        let crossings = loads.iter().zip(&network.limits).map(crossing).collect();
        nodes.iter_mut().for_each(|node| *node = used[*node as usize] as u32);
        Ok(Order { map: ProcessMap::from_nodes(&nodes)?, crossings })
    }

    /// The layout for a step, unless Slurm's block layout is as good.
    pub fn for_slurm(&self, counts: &[u32], levels: &[Vec<u32>]) -> Result<ProcessMap, Kept> {
        let Order { map, crossings } = self.order(counts, levels)?;
        if crossings.iter().any(|it| it.ours < it.block) { Ok(map) } else { Err(Kept::NoGain) }
    }

    fn loads(&self, nodes: &[u32], count: usize, levels: &[Vec<u32>]) -> Vec<Load> {
        let load = |groups: &[u32], count| Load {
            total: 2 * self.cut(groups),
            busiest: self.busiest(groups, count),
        };
        let above = |level: &Vec<u32>| {
            let switches = Vec::from_iter(nodes.iter().map(|node| level[*node as usize]));
            load(&switches, level.iter().max().map_or(0, |last| *last as usize + 1))
        };
        std::iter::once(load(nodes, count)).chain(levels.iter().map(above)).collect()
    }

    /// Each rank's node.
    fn search(&self, network: &Network<'_>, block: Vec<u32>) -> Vec<u32> {
        let Network { counts, levels, limits } = network;
        let has_switches = levels.iter().flat_map(|it| it.windows(2)).any(|two| two[0] != two[1]);
        let own = Vec::from_iter(0..counts.len() as u32);
        let (mut least, mut best) = (cost(limits), block.clone());
        let mut offer = |parts: &[u32], least: &mut Cost| {
            let graph = Graph::new(self, parts, counts.len());
            for hosts in [own.clone(), grouping::hosts(self, &graph, levels)] {
                if let Some(cost) = network.cost(&graph, &hosts).filter(|cost| cost < least) {
                    (*least, best) = (cost, parts.iter().map(|it| hosts[*it as usize]).collect());
                }
            }
        };

        let tries = (RANKS_GROUPED / block.len()).clamp(*GROUPINGS.start(), *GROUPINGS.end());
        let mut fillings = self.fillings(network);
        if has_switches {
            for (cut, parts) in fillings.take(tries) {
                if cut > least.0 {
                    break;
                }
                offer(&parts, &mut least);
            }
            let along = runs(counts, grouping::along_switches(levels, counts.len()).into_iter());
            for parts in [along, block] {
                if 2 * self.cut(&parts) <= least.0 {
                    offer(&parts, &mut least);
                }
            }
        } else if let Some((cut, nodes)) = fillings.next().filter(|(cut, _)| *cut < least.0) {
            (least, best) = ((cut, 0), nodes);
        }

        let by_rank = best.len() <= exact::MOST_PARTS && !self.is_consecutive;
        if by_rank || has_switches && counts.len() <= exact::MOST_PARTS {
            let parts = if by_rank { Vec::from_iter(0..self.ranks) } else { best.clone() };
            let graph = Graph::new(self, &parts, if by_rank { parts.len() } else { counts.len() });
            if let Some(hosts) = exact::hosts(&graph, network, by_rank, least) {
                return parts.iter().map(|part| hosts[*part as usize]).collect();
            }
        }
        best
    }

    /// Ways to fill the nodes that are no worse for them than the block layout, the best first. Each
    /// is what leaves the nodes, and each rank's node.
    fn fillings(&self, network: &Network<'_>) -> impl Iterator<Item = (u64, Vec<u32>)> {
        let (counts, most) = (network.counts, network.limits[0]);
        let order = fullest_first(counts);
        let typical = counts[order[order.len() / 2] as usize] as usize;
        let ways = if self.is_consecutive { Vec::new() } else { Strips::promising(self, typical) };
        let mut nodes = vec![0; self.ranks as usize];
        let with_cut = |strips: Strips| {
            strips.fill(counts, &order, &mut nodes);
            (2 * self.cut(&nodes), strips)
        };
        let mut ways = Vec::from_iter(ways.into_iter().map(with_cut));
        ways.retain(|(cut, _)| *cut <= most.total);
        ways.sort_by_key(|(cut, _)| *cut);
        ways.into_iter().filter_map(move |(cut, strips)| {
            strips.fill(counts, &order, &mut nodes);
            let layout = || renumbered(self.with_rank_zero_on(counts, &nodes), counts, &order);
            (self.busiest(&nodes, counts.len()) <= most.busiest).then(|| (cut, layout()))
        })
    }

    /// Turns a layout round the grid, which changes no load, until rank 0 is on a node like the first.
    fn with_rank_zero_on(&self, counts: &[u32], nodes: &[u32]) -> Vec<u32> {
        let origin = nodes.iter().position(|node| counts[*node as usize] == counts[0]).unwrap_or(0);
        let mut turned = nodes.to_vec();
        for axis in &self.axes {
            let slabs = turned.chunks_mut(axis.side * axis.stride);
            slabs.for_each(|slab| slab.rotate_left(axis.place(origin) * axis.stride));
        }
        turned
    }
}

/// Each rank's node, where some nodes take their counts of consecutive ranks in turn.
fn runs(counts: &[u32], nodes: impl Iterator<Item = u32>) -> Vec<u32> {
    nodes.flat_map(|node| std::iter::repeat_n(node, counts[node as usize] as usize)).collect()
}

/// The nodes that have ranks, by falling count and then by rising number.
fn fullest_first(counts: &[u32]) -> Vec<u32> {
    let used = counts.iter().zip(0..).filter(|(count, _)| **count > 0);
    let mut keys: Vec<u64> = used.map(|(count, node)| u64::from(!count) << 32 | node).collect();
    keys.sort_unstable();
    keys.into_iter().map(|key| key as u32).collect()
}

/// Numbers the nodes of each count in the order of their lowest ranks, which keeps the map short.
fn renumbered(mut nodes: Vec<u32>, counts: &[u32], fullest_first: &[u32]) -> Vec<u32> {
    const UNSEEN: u32 = u32::MAX;
    let mut names = vec![UNSEEN; counts.len()];
    // At the place where each count begins in `fullest_first`: how many of its nodes are named.
    let mut named = vec![0; fullest_first.len()];
    for node in &mut nodes {
        let name = &mut names[*node as usize];
        if *name == UNSEEN {
            let count = counts[*node as usize];
            let first = fullest_first.partition_point(|other| counts[*other as usize] > count);
            *name = fullest_first[first + named[first]];
            named[first] += 1;
        }
        *node = *name;
    }
    nodes
}
