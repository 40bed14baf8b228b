//! PMI process maps: which node each rank of a job runs on.
//!
//! A launcher publishes the map as a string, `PMIX_ANL_MAP` in PMIx and `PMI_process_mapping` in
//! PMI-1 and PMI-2. In `(vector,(node,count,depth),...)` each block gives the next `depth` ranks to
//! `node`, the next `depth` to `node + 1`, and so on for `count` nodes.
//!
//! ```
//! use topobind::pmix_map::{Dialect, ProcessMap};
//!
//! let map = ProcessMap::parse("(vector,(0,2,2),(0,2,2))", None)?.expect("not empty");
//! assert_eq!((map.node_of(6), map.local_rank(6)), (Some(1), Some(2)));
//! assert!(map.ranks_on(1).eq([2, 3, 6, 7]));
//! assert_eq!(map, ProcessMap::plane(&[4, 4], 2)?);
//! assert_eq!(map.display(Dialect::Flux).to_string(), "[[0,2,2,2]]");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Ranks and nodes are numbered from 0; a node is a place in the launcher's list of hosts.

mod block;
mod builder;
mod cursor;
mod distribution;
mod grammar;
#[doc(hidden)]
pub mod grid;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod listing;
mod paste;
mod rank_lists;
mod read;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod readers;
mod write;

use std::fmt;

use block::Placed;
use builder::Builder;
pub use distribution::parse_task_counts;

/// The most ranks in a map: 13 times those of Fugaku.
pub const MAX_TASKS: u32 = 100_000_000;
/// The most nodes in a map.
pub const MAX_NODES: u32 = 1 << 21;
/// The most blocks in a map, where equal blocks in a row count once. Each takes 20 bytes.
pub const MAX_BLOCKS: usize = 1 << 23;
/// The most bytes of text that a parser accepts.
pub const MAX_TEXT: usize = 128 << 20;
/// How deep MPICH's `[...]xN` may nest.
pub const MAX_NESTING: usize = 8;

/// A way to write a map.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::IntoStaticStr)]
#[non_exhaustive]
#[strum(serialize_all = "lowercase")]
pub enum Dialect {
    /// `(vector,(0,2,1),(0,2,1))`, byte for byte as Slurm's pmix plugin writes it. All MPI libraries read it.
    Classic,
    /// `(vector,[(0,2,1)]x2)`, with repeats and bare node numbers. MPICH reads it from 4.1 on.
    Mpich,
    /// `[[0,2,1,2]]`, the JSON task map of Flux's RFC 34.
    Flux,
}

/// Why some ranks and nodes make no map.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's message says what it is")]
pub enum LayoutError {
    #[error("a map needs at least one rank")]
    Empty,
    #[error("more than the limit of {MAX_TASKS} ranks")]
    TooManyTasks,
    #[error("more than the limit of {MAX_NODES} nodes")]
    TooManyNodes,
    #[error("more than the limit of {MAX_BLOCKS} blocks")]
    TooManyBlocks,
    #[error("a plane holds at least one rank")]
    EmptyPlane,
    #[error("the ranks of node {node} must rise, but {rank} follows a higher one")]
    Unordered { node: u32, rank: u32 },
    #[error("rank {rank} is listed twice")]
    Repeated { node: u32, rank: u32 },
    #[error("rank {rank} leaves a gap: {tasks} ranks are listed, so the last is {}", tasks - 1)]
    Gap { node: u32, rank: u32, tasks: u32 },
}

/// The node of every rank of a job, held as blocks: a regular layout of any size takes a few bytes.
///
/// Two maps are equal if their layouts are, however they were spelled. A map displays in the
/// [classic](Dialect::Classic) dialect.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct ProcessMap {
    /// In rank order, never empty, and the same for equal layouts: see [`Builder`].
    blocks: Vec<Placed>,
    tasks: u32,
    nodes: u32,
}

impl ProcessMap {
    /// The map that puts rank `r` on node `nodes[r]`.
    pub fn from_nodes(nodes: &[u32]) -> Result<Self, LayoutError> {
        let mut builder = Builder::default();
        builder.push_nodes(nodes)?;
        builder.finish()
    }

    /// How many ranks there are: at least one.
    pub fn tasks(&self) -> u32 {
        self.tasks
    }

    /// One more than the highest node that has a rank. A lower node may have none.
    pub fn nodes(&self) -> u32 {
        self.nodes
    }

    /// The node of a rank, in time logarithmic in the blocks.
    pub fn node_of(&self, rank: u32) -> Option<u32> {
        let placed = self.blocks[..self.blocks_up_to(rank)?].last()?;
        Some(placed.block.node_at(rank - placed.first_rank))
    }

    /// How many lower ranks share this rank's node, in time linear in the blocks.
    pub fn local_rank(&self, rank: u32) -> Option<u32> {
        let (own, earlier) = self.blocks[..self.blocks_up_to(rank)?].split_last()?;
        let offset = rank - own.first_rank;
        let node = own.block.node_at(offset);
        let before: u32 = earlier.iter().map(|placed| placed.block.tasks_on(node)).sum();
        Some(before + own.block.local_rank_at(offset))
    }

    /// The ranks of a node, rising.
    pub fn ranks_on(&self, node: u32) -> impl Iterator<Item = u32> + '_ {
        self.blocks.iter().flat_map(move |placed| placed.runs_on(node)).flatten()
    }

    /// The node of each rank in turn, without holding them all.
    pub fn iter(&self) -> impl Iterator<Item = u32> + '_ {
        self.runs().flat_map(|(node, len)| std::iter::repeat_n(node, len as usize))
    }

    /// The node of each rank, as [`from_nodes`](Self::from_nodes) takes them.
    pub fn to_nodes(&self) -> Vec<u32> {
        let mut nodes = Vec::with_capacity(self.tasks as usize);
        self.blocks.iter().for_each(|placed| placed.block.append_nodes(&mut nodes));
        nodes
    }

    /// How many ranks each node has.
    pub fn task_counts(&self) -> Vec<u32> {
        // Each block changes the count at two nodes only, so long blocks cost no more than short.
        let mut steps = vec![0u32; self.nodes as usize + 1];
        for Placed { block, .. } in &self.blocks {
            let (first, end) = (block.node as usize, (block.node + block.count) as usize);
            steps[first] = steps[first].wrapping_add(block.depth * block.repeat);
            steps[end] = steps[end].wrapping_sub(block.depth * block.repeat);
        }
        steps.pop();
        let mut count = 0u32;
        for step in &mut steps {
            count = count.wrapping_add(*step);
            *step = count;
        }
        steps
    }

    /// The lowest rank that the two maps put on different nodes, or that only one of them has.
    pub fn first_difference(&self, other: &Self) -> Option<u32> {
        if self == other {
            return None;
        }
        let mut rank = 0;
        for ((node, len), (other_node, other_len)) in self.runs().zip(other.runs()) {
            if node != other_node {
                return Some(rank);
            }
            rank += len.min(other_len);
            if len != other_len {
                return Some(rank);
            }
        }
        (self.tasks != other.tasks).then_some(rank)
    }

    /// The longest runs of ranks on one node, as the node and the length.
    fn runs(&self) -> impl Iterator<Item = (u32, u32)> + '_ {
        self.blocks.iter().flat_map(|placed| placed.block.runs())
    }

    /// How many blocks start at or before a rank, if the map has that rank.
    fn blocks_up_to(&self, rank: u32) -> Option<usize> {
        (rank < self.tasks).then(|| self.blocks.partition_point(|placed| placed.first_rank <= rank))
    }
}

impl fmt::Debug for ProcessMap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ProcessMap({})", self.display(Dialect::Flux))
    }
}
