//! Ranks that form a grid, and the layout that keeps most of their traffic within nodes.
//!
//! The last dimension varies fastest, as in `MPI_Cart_create`. Each rank exchanges with its two
//! neighbours along each dimension, wrapping round.

mod strips;

use std::fmt;

use strips::Strips;

use super::{LayoutError, ProcessMap};

/// The most dimensions of a grid.
pub const MAX_DIMENSIONS: usize = 8;
/// The most ranks in a grid.
pub const MAX_RANKS: u32 = 1 << 24;
/// The bytes that PMI-2 allows a map, without its closing NUL.
const PMI_BYTES: usize = 1023;
/// Slurm hands its map to the nodes in a variable, which Linux limits to 128 KiB.
const VARIABLE_BYTES: usize = 120 << 10;
/// Slurm's packer looks at every node for each block, which at this product takes half a second.
const MOST_BLOCKS_TIMES_NODES: u64 = 300_000_000;

/// A number for each dimension of a grid, written as `8x8x4`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    numbers: [u32; MAX_DIMENSIONS],
    count: usize,
}

impl Shape {
    fn read(text: &str) -> Option<Self> {
        let mut shape = Self { numbers: [0; MAX_DIMENSIONS], count: 0 };
        for number in text.split(['x', 'X', '×']) {
            *shape.numbers.get_mut(shape.count)? = number.trim().parse().ok()?;
            shape.count += 1;
        }
        Some(shape)
    }

    /// Reads the sides of a grid. The error says what is legal.
    pub fn sides(text: &str) -> Result<Self, String> {
        match Self::read(text) {
            Some(shape) if shape.ranks().is_some() => Ok(shape),
            _ => Err(format!(
                "such as 8x8x4, with up to {MAX_DIMENSIONS} sides and 1 to {MAX_RANKS} ranks"
            )),
        }
    }

    /// Reads the relative bytes along each dimension. The error says what is legal.
    pub fn traffic(text: &str) -> Result<Self, String> {
        match Self::read(text) {
            Some(shape) if shape.numbers != [0; MAX_DIMENSIONS] => Ok(shape),
            _ => Err(format!(
                "such as 1x4x20, with up to {MAX_DIMENSIONS} whole numbers below 2^32, not all 0"
            )),
        }
    }

    /// The numbers, the slowest dimension first.
    pub fn numbers(&self) -> &[u32] {
        &self.numbers[..self.count]
    }

    /// For a grid of these sides, the traffic under which no saving along the dimensions before one
    /// is worth another cut of it. Training frameworks number their ranks that way.
    pub(crate) fn rising_traffic(&self) -> Self {
        let (mut traffic, mut before) = (*self, 0u32);
        for bytes in &mut traffic.numbers[..self.count] {
            // A cut parts as few as one pair of neighbours in each side's length of them.
            *bytes = before.saturating_mul(*bytes).max(1);
            before = before.saturating_add(*bytes);
        }
        traffic
    }

    fn ranks(&self) -> Option<u32> {
        let product = self.numbers().iter().try_fold(1u32, |all, side| all.checked_mul(*side))?;
        (1..=MAX_RANKS).contains(&product).then_some(product)
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (at, number) in self.numbers().iter().enumerate() {
            write!(f, "{}{number}", if at > 0 { "x" } else { "" })?;
        }
        Ok(())
    }
}

/// Why a grid cannot be used. It displays as one line.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's message says what it is")]
pub enum GridError {
    #[error("grid={0} must have 1 to {MAX_RANKS} ranks")]
    Size(Shape),
    #[error("traffic={traffic} needs a number for each side of grid={sides}")]
    Traffic { sides: Shape, traffic: Shape },
    #[error("grid={sides} has {ranks} ranks, but there are {tasks} tasks")]
    Tasks { sides: Shape, ranks: u32, tasks: u64 },
    #[error(transparent)]
    Layout(#[from] LayoutError),
}

/// Why a step keeps the layout that Slurm would give it. It displays as one line.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Kept {
    #[error("no other layout sends less off the nodes")]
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

/// One dimension of a grid, with more than one rank along it.
#[derive(Clone, Copy, Debug)]
struct Axis {
    side: usize,
    /// How far apart the ranks of two neighbours are.
    stride: usize,
    /// What a rank sends to each of its two neighbours.
    bytes: u64,
}

/// A grid with its traffic.
#[derive(Clone, Debug)]
pub struct Grid {
    sides: Shape,
    ranks: u32,
    axes: Vec<Axis>,
}

/// A layout for a grid.
#[derive(Clone, Debug)]
pub struct Order {
    /// The block layout, unless another sends less off the nodes.
    pub map: ProcessMap,
    /// The share of all traffic that leaves its node.
    pub off_node: f64,
    /// The same for the block layout.
    pub block_off_node: f64,
}

impl Grid {
    /// Without `traffic`, all dimensions carry the same.
    pub fn new(sides: Shape, traffic: Option<Shape>) -> Result<Self, GridError> {
        let ranks = sides.ranks().ok_or(GridError::Size(sides))?;
        let traffic = traffic.unwrap_or(Shape { numbers: [1; MAX_DIMENSIONS], ..sides });
        if traffic.count != sides.count {
            return Err(GridError::Traffic { sides, traffic });
        }
        let (mut axes, mut stride) = (Vec::new(), ranks as usize);
        for (&side, &bytes) in sides.numbers().iter().zip(traffic.numbers()) {
            stride /= side as usize;
            if side > 1 {
                axes.push(Axis { side: side as usize, stride, bytes: bytes.into() });
            }
        }
        Ok(Self { sides, ranks, axes })
    }

    pub fn ranks(&self) -> u32 {
        self.ranks
    }

    /// Fails unless the grid has a rank for each of so many tasks.
    pub fn check(&self, tasks: impl Into<u64>) -> Result<(), GridError> {
        let (ranks, tasks) = (self.ranks, tasks.into());
        if tasks == u64::from(ranks) {
            return Ok(());
        }
        Err(GridError::Tasks { sides: self.sides, ranks, tasks })
    }

    /// The neighbours among some ranks, which rise: two places in that list, and what each of the
    /// two sends to the other.
    pub fn traffic_among(&self, ranks: &[u32]) -> Vec<(usize, usize, u64)> {
        let mut pairs = Vec::new();
        for (at, rank) in ranks.iter().map(|rank| *rank as usize).enumerate() {
            for &Axis { side, stride, bytes } in self.axes.iter().filter(|axis| axis.bytes > 0) {
                let is_last = rank / stride % side == side - 1;
                let next = if is_last { rank - (side - 1) * stride } else { rank + stride };
                let Ok(other) = ranks.binary_search(&(next as u32)) else { continue };
                // Along a side of 2, a rank's two neighbours are one.
                if side > 2 {
                    pairs.push((at.min(other), at.max(other), bytes));
                } else if !is_last {
                    pairs.push((at, other, 2 * bytes));
                }
            }
        }
        pairs
    }

    /// The best layout found for nodes with so many ranks each. No node of it sends more than the
    /// busiest node of the block layout.
    pub fn order(&self, counts: &[u32]) -> Result<Order, GridError> {
        self.best_order(counts, &|_| true)
    }

    /// The same among the layouts, each rank's node, that `allows` accepts.
    fn best_order(
        &self,
        counts: &[u32],
        allows: &dyn Fn(&[u32]) -> bool,
    ) -> Result<Order, GridError> {
        self.check(counts.iter().copied().map(u64::from).sum::<u64>())?;
        let block = ProcessMap::block(counts)?;
        let mut nodes = block.to_nodes();
        let (block_cut, busiest) = (self.cut(&nodes), self.busiest(&nodes, counts.len()));

        let (mut best, mut least) = (None, block_cut);
        let fullest_first = fullest_first(counts);
        let typical = counts[fullest_first[fullest_first.len() / 2] as usize];
        for strips in Strips::promising(self, typical as usize) {
            strips.fill(counts, &fullest_first, &mut nodes);
            let cut = self.cut(&nodes);
            if cut < least && self.busiest(&nodes, counts.len()) <= busiest {
                let layout = renumbered(nodes.clone(), counts, &fullest_first);
                if allows(&layout) {
                    (best, least) = (Some(layout), cut);
                }
            }
        }
        let map = match best {
            Some(nodes) => ProcessMap::from_nodes(&nodes)?,
            None => block,
        };
        let all = self.axes.iter().map(|axis| axis.bytes).sum::<u64>() * u64::from(self.ranks);
        let share = |cut: u64| cut as f64 / all.max(1) as f64;
        Ok(Order { map, off_node: share(least), block_off_node: share(block_cut) })
    }

    /// The layout for a step, unless Slurm's block layout is as good or Slurm could not carry it.
    ///
    /// `levels` has, for each level of the network, the switch of each node. No level carries more
    /// than under the block layout, in all or at its busiest switch. Rank 0 stays on the first node,
    /// where job scripts expect it.
    pub fn for_slurm(
        &self,
        counts: &[u32],
        levels: &[Vec<u32>],
        pmi_limit: bool,
    ) -> Result<ProcessMap, Kept> {
        let load = |nodes: &[u32], level: &[u32]| {
            let switches: Vec<u32> = nodes.iter().map(|node| level[*node as usize]).collect();
            let count = level.iter().max().map_or(0, |last| *last as usize + 1);
            (self.cut(&switches), self.busiest(&switches, count))
        };
        self.check(counts.iter().copied().map(u64::from).sum::<u64>())?;
        let block = ProcessMap::block(counts).map_err(GridError::from)?.to_nodes();
        let limits: Vec<(u64, u64)> = levels.iter().map(|level| load(&block, level)).collect();
        let allows = |nodes: &[u32]| {
            let mut loads = levels.iter().map(|level| load(nodes, level)).zip(&limits);
            nodes[0] == block[0] && loads.all(|(ours, most)| ours.0 <= most.0 && ours.1 <= most.1)
        };
        let Order { map, off_node, block_off_node } = self.best_order(counts, &allows)?;
        if off_node >= block_off_node {
            return Err(Kept::NoGain);
        }
        Kept::check_size(&map, pmi_limit).map(|()| map)
    }

    /// Calls `visit` with runs of ranks' nodes, those of their next neighbours, and their bytes.
    fn each_run(&self, nodes: &[u32], mut visit: impl FnMut(&[u32], &[u32], u64)) {
        for &Axis { side, stride, bytes } in &self.axes {
            for slab in nodes.chunks(side * stride) {
                let last = slab.len() - stride;
                visit(&slab[..last], &slab[stride..], bytes);
                visit(&slab[last..], &slab[..stride], bytes);
            }
        }
    }

    /// What goes from each rank to its next neighbours on other nodes: half of what leaves nodes.
    fn cut(&self, nodes: &[u32]) -> u64 {
        let mut cut = 0;
        self.each_run(nodes, |ours, theirs, bytes| {
            let apart: u32 = ours.iter().zip(theirs).map(|(a, b)| u32::from(a != b)).sum();
            cut += u64::from(apart) * bytes;
        });
        cut
    }

    /// The most that any node sends to others.
    fn busiest(&self, nodes: &[u32], count: usize) -> u64 {
        let mut sent = vec![0; count];
        self.each_run(nodes, |ours, theirs, bytes| {
            for (a, b) in ours.iter().zip(theirs).filter(|(a, b)| a != b) {
                sent[*a as usize] += bytes;
                sent[*b as usize] += bytes;
            }
        });
        sent.into_iter().max().unwrap_or(0)
    }
}

/// The counts of nodes that share some ranks evenly. The first take what is left over.
pub fn even_counts(ranks: u32, nodes: u32) -> Vec<u32> {
    (0..nodes).map(|node| ranks / nodes + u32::from(node < ranks % nodes)).collect()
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
