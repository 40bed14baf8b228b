//! Ranks that form a grid, and the layout that keeps most of their traffic within nodes and switches.
//!
//! The last dimension varies fastest, as in `MPI_Cart_create`. Each rank exchanges with its two
//! neighbours along each dimension, wrapping round.

mod degrees;
mod exact;
mod graph;
mod grouping;
mod order;
mod shape;
mod strips;

pub use degrees::Degrees;
pub use order::{Crossing, Kept, Order};
pub use shape::Shape;

use super::LayoutError;

/// The most dimensions of a grid.
pub const MAX_DIMENSIONS: usize = 8;
/// The most ranks in a grid.
pub const MAX_RANKS: u32 = 1 << 24;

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
    #[error("{keys} needs a multiple of {multiple} ranks, but the job has {ranks}")]
    Degrees { keys: String, multiple: u64, ranks: u64 },
    #[error("the job has {0} ranks, and a grid at most {MAX_RANKS}")]
    TooManyRanks(u64),
    #[error(transparent)]
    Layout(#[from] LayoutError),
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

impl Axis {
    fn place(&self, rank: usize) -> usize {
        rank / self.stride % self.side
    }

    /// A rank's two neighbours: the one before it, and the next.
    fn neighbours(&self, rank: usize) -> [usize; 2] {
        let (place, span) = (self.place(rank), (self.side - 1) * self.stride);
        [
            if place == 0 { rank + span } else { rank - self.stride },
            if place == self.side - 1 { rank - span } else { rank + self.stride },
        ]
    }
}

/// A grid with its traffic.
#[derive(Clone, Debug)]
pub struct Grid {
    sides: Shape,
    ranks: u32,
    /// Its dimensions, and with expert parallelism one more that runs across them.
    axes: Vec<Axis>,
    /// Whether the ranks of a node must follow each other, as training programs expect.
    is_consecutive: bool,
}

impl Grid {
    /// Without `traffic`, all dimensions carry the same.
    pub fn new(sides: Shape, traffic: Option<Shape>) -> Result<Self, GridError> {
        let ranks = sides.ranks().ok_or(GridError::Size(sides))?;
        let traffic = traffic.unwrap_or(Shape::of(&vec![1; sides.numbers().len()]));
        if traffic.numbers().len() != sides.numbers().len() {
            return Err(GridError::Traffic { sides, traffic });
        }
        let (mut axes, mut stride) = (Vec::new(), ranks as usize);
        for (&side, &bytes) in sides.numbers().iter().zip(traffic.numbers()) {
            stride /= side as usize;
            if side > 1 {
                axes.push(Axis { side: side as usize, stride, bytes: bytes.into() });
            }
        }
        Ok(Self { sides, ranks, axes, is_consecutive: false })
    }

    /// The same grid for a launcher that numbers the ranks of each node consecutively.
    #[must_use]
    pub fn consecutive(self) -> Self {
        Self { is_consecutive: true, ..self }
    }

    pub fn sides(&self) -> Shape {
        self.sides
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
            for axis @ &Axis { side, bytes, .. } in self.axes.iter().filter(|axis| axis.bytes > 0) {
                let [_, next] = axis.neighbours(rank);
                let Ok(other) = ranks.binary_search(&(next as u32)) else { continue };
                // Along a side of 2, a rank's two neighbours are one.
                if side > 2 {
                    pairs.push((at.min(other), at.max(other), bytes));
                } else if next > rank {
                    pairs.push((at, other, 2 * bytes));
                }
            }
        }
        pairs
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
