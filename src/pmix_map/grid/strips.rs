//! Layouts by nested cuts: the grid into slabs, each slab into strips, each strip into nodes.
//!
//! A strip runs the whole length of one axis. The nodes take their ranks from it layer by layer, and
//! a node that is left over at its end goes on in the next strip, which is walked backwards. Where a
//! box divides the grid, some choice of strips gives each node just that box.
//!
//! There are many ways to cut. Each gets an estimate, and only the most promising are laid out.

use super::{Axis, Grid};

/// How many ranks are laid out in all the tries together, within these counts of tries.
const RANKS_TRIED: usize = 2_000_000;
const TRIES: std::ops::RangeInclusive<usize> = 12..=1500;

/// One way to cut a grid.
#[derive(Clone)]
pub(super) struct Strips {
    along: Axis,
    /// The other axes, each with the number of parts that it is cut into. Within a layer, the first
    /// varies fastest.
    across: Vec<(Axis, usize)>,
    per_node: usize,
}

impl Strips {
    /// The ways that are worth a try, for nodes of about so many ranks.
    pub(super) fn promising(grid: &Grid, per_node: usize) -> Vec<Self> {
        let tries = (RANKS_TRIED / grid.ranks as usize).clamp(*TRIES.start(), *TRIES.end());
        let (mut best, mut best_box) = (Shortlist::new(tries), Shortlist::new(1));
        // The last axis goes first, because strips along it give the shortest maps.
        for (at, along) in grid.axes.iter().enumerate().rev() {
            let others = [&grid.axes[..at], &grid.axes[at + 1..]].concat();
            let mut strips = Self { along: *along, across: Vec::new(), per_node };
            strips.each_cut(&others, &mut |strips| {
                if strips.gives_boxes() { best_box.offer(strips) } else { best.offer(strips) }
            });
        }
        best_box.kept.into_iter().chain(best.kept).map(|(_, strips)| strips).collect()
    }

    /// Visits the ways to cut the remaining axes that leave a node at least half a layer.
    fn each_cut(&mut self, remaining: &[Axis], visit: &mut dyn FnMut(&Self)) {
        let Some((axis, remaining)) = remaining.split_first() else { return visit(self) };
        let widest = ((2.0 * self.per_node as f64 / self.layer()) as usize).clamp(1, axis.side);
        let mut previous = 0;
        for width in 1..=widest {
            for parts in [axis.side.div_ceil(width), axis.side / width] {
                if previous != 0 && parts >= previous {
                    continue;
                }
                previous = parts;
                // A layer that two nodes share is cut least with its short, busy axes first.
                let key = |(axis, parts): &(Axis, usize)| {
                    (axis.side as f64 / *parts as f64 - 1.0) / (axis.bytes as f64 + 1e-9)
                };
                let at = self.across.partition_point(|other| key(other) < key(&(*axis, parts)));
                self.across.insert(at, (*axis, parts));
                self.each_cut(remaining, visit);
                self.across.remove(at);
            }
        }
    }

    /// The mean number of ranks in a layer of a strip.
    fn layer(&self) -> f64 {
        self.across.iter().map(|(axis, parts)| axis.side as f64 / *parts as f64).product()
    }

    /// Whether every node gets whole layers.
    fn gives_layers(&self) -> bool {
        self.across.iter().all(|(axis, parts)| axis.side % parts == 0)
            && self.per_node.is_multiple_of(self.layer() as usize)
    }

    fn gives_boxes(&self) -> bool {
        self.gives_layers() && self.along.side.is_multiple_of(self.per_node / self.layer() as usize)
    }

    /// About what a rank sends to its next neighbours on other nodes. It is exact for boxes.
    fn estimate(&self) -> f64 {
        let (layer, per_node) = (self.layer(), self.per_node as f64);
        let is_cut = layer * self.along.side as f64 > per_node;
        let mut sent =
            if is_cut { self.along.bytes as f64 * (layer / per_node).min(1.0) } else { 0.0 };
        let (mut apart, shares_layers) = (1.0, !self.gives_layers());
        for &(axis, parts) in &self.across {
            let width = axis.side as f64 / parts as f64;
            let between_strips = if parts > 1 { 1.0 / width } else { 0.0 };
            let within_layers = if shares_layers { (apart / per_node).min(1.0) } else { 0.0 };
            sent += axis.bytes as f64 * (between_strips + (1.0 - 1.0 / width) * within_layers);
            apart *= width;
        }
        sent
    }

    /// Writes each rank's node. The nodes take their counts in the order given.
    pub(super) fn fill(&self, counts: &[u32], order: &[u32], nodes: &mut [u32]) {
        // A strip whose layers do not divide a node would put all later ones out of step.
        let (mut layer, mut queue) = (Vec::new(), Vec::new());
        for strip in 0..self.across.iter().map(|(_, parts)| parts).product() {
            let size: usize = self.extents(strip).map(|(_, extent)| extent.len()).product();
            let out_of_step = self.per_node / gcd(size, self.per_node);
            queue.push((out_of_step as u64) << 32 | strip as u64);
        }
        queue.sort();

        let (mut order, mut node, mut room) = (order.iter(), 0, 0);
        for (turn, strip) in queue.into_iter().enumerate() {
            self.first_layer(strip as u32 as usize, &mut layer);
            for step in 0..self.along.side {
                let depth = if turn % 2 == 0 { step } else { self.along.side - 1 - step };
                let nodes = &mut nodes[depth * self.along.stride..];
                for rank in &layer {
                    if room == 0 {
                        node = order.next().copied().unwrap_or(node);
                        room = counts[node as usize];
                    }
                    nodes[*rank] = node;
                    room -= 1;
                }
            }
        }
    }

    /// Where a strip lies along each other axis. The strips are numbered in a reflected Gray code, so
    /// that each touches the one before.
    fn extents(&self, mut strip: usize) -> impl Iterator<Item = (Axis, std::ops::Range<usize>)> {
        self.across.iter().map(move |&(axis, parts)| {
            let place = strip % parts;
            strip /= parts;
            let part = if strip.is_multiple_of(2) { place } else { parts - 1 - place };
            let start = |part: usize| part * (axis.side / parts) + part.min(axis.side % parts);
            (axis, start(part)..start(part + 1))
        })
    }

    fn first_layer(&self, strip: usize, layer: &mut Vec<usize>) {
        layer.clear();
        layer.push(self.extents(strip).map(|(axis, extent)| extent.start * axis.stride).sum());
        for (axis, extent) in self.extents(strip) {
            let row = layer.len();
            for at in 0..row * (extent.len() - 1) {
                layer.push(layer[at] + axis.stride);
            }
        }
    }
}

fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}

/// The few ways with the least estimates, the best first.
struct Shortlist {
    most: usize,
    kept: Vec<(f64, Strips)>,
}

impl Shortlist {
    fn new(most: usize) -> Self {
        Self { most, kept: Vec::new() }
    }

    fn offer(&mut self, strips: &Strips) {
        let estimate = strips.estimate();
        let at = self.kept.partition_point(|(other, _)| *other <= estimate);
        if at < self.most {
            self.kept.truncate(self.most - 1);
            self.kept.insert(at, (estimate, strips.clone()));
        }
    }
}
