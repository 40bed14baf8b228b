//! Scheduling a graph of work on streams.
//!
//! A stream runs its steps in order and belongs to one device. [`schedule`] gives each node a
//! stream, and adds the waits by which every producer happens before its consumers.
//! [`Schedule::share`] then finds the buffers that can use the same memory.

mod chains;
mod sharing;

use std::cmp::Reverse;
use std::fmt;

pub use sharing::{Buffer, Layout, Slot};

/// The weight of a copy. Other work is weighed against it.
const COPY_WEIGHT: u64 = 4;
/// A side branch of at most this weight is not worth a stream and its events.
pub const LIGHT_WEIGHT: u64 = 2;

/// A node's place in its [`Graph`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct NodeId(pub usize);

#[derive(Clone, Debug)]
struct Node<D> {
    /// `None` for a weightless node, which only passes dependencies on.
    device: Option<D>,
    weight: u64,
    timed: bool,
    /// The nodes with weight that it needs, looking through weightless ones.
    producers: Vec<NodeId>,
}

/// Work on devices of type `D`. A node is added after its inputs, so there is no cycle.
#[derive(Clone, Debug)]
pub struct Graph<D> {
    nodes: Vec<Node<D>>,
}

impl<D> Default for Graph<D> {
    fn default() -> Self {
        Self { nodes: Vec::new() }
    }
}

impl<D> Graph<D> {
    /// Adds work of a weight of at least 1.
    pub fn work(&mut self, device: D, weight: u64, inputs: &[NodeId]) -> NodeId {
        self.add(Some(device), weight.max(1), false, inputs)
    }

    /// Adds a copy whose time is taken. It never queues behind another that it does not need.
    pub fn timed(&mut self, device: D, inputs: &[NodeId]) -> NodeId {
        self.add(Some(device), COPY_WEIGHT, true, inputs)
    }

    /// Adds a weightless node, such as a barrier. It gets no stream.
    pub fn join(&mut self, inputs: &[NodeId]) -> NodeId {
        self.add(None, 0, false, inputs)
    }

    fn add(&mut self, device: Option<D>, weight: u64, timed: bool, inputs: &[NodeId]) -> NodeId {
        let mut producers = Vec::new();
        for &input in inputs {
            match &self.nodes[input.0] {
                Node { device: None, producers: beyond, .. } => producers.extend(beyond),
                _ => producers.push(input),
            }
        }
        producers.sort_unstable();
        producers.dedup();
        self.nodes.push(Node { device, weight, timed, producers });
        NodeId(self.nodes.len() - 1)
    }

    /// The nodes with weight, those with the most work still behind them first.
    fn issue_order(&self) -> Vec<NodeId> {
        let mut heights = vec![0; self.nodes.len()];
        for (id, node) in self.nodes.iter().enumerate().rev() {
            heights[id] += node.weight;
            for producer in &node.producers {
                heights[producer.0] = heights[producer.0].max(heights[id]);
            }
        }
        let mut order = self.weighted();
        order.sort_by_key(|id| Reverse(heights[id.0]));
        order
    }

    fn weighted(&self) -> Vec<NodeId> {
        (0..self.nodes.len()).filter(|&id| self.nodes[id].weight > 0).map(NodeId).collect()
    }
}

/// One of a device's streams, numbered from 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Stream<D> {
    pub device: D,
    pub number: usize,
}

impl<D: fmt::Display> fmt::Display for Stream<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.device, self.number)
    }
}

/// A node, ready to be issued.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Step {
    pub node: NodeId,
    /// An index into [`Schedule::streams`].
    pub stream: usize,
    /// The earlier steps whose events the stream waits for first, as indices into the steps.
    pub waits: Vec<usize>,
    /// Whether an event is recorded after it, because some step waits.
    pub records: bool,
}

/// The steps of a graph in the order of issue. Whoever runs it drains every stream at the end.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Schedule<D> {
    pub streams: Vec<Stream<D>>,
    pub steps: Vec<Step>,
    /// Each node's step.
    positions: Vec<Option<usize>>,
    /// For each step and stream: the steps of that stream below this index are over when it is.
    clocks: Vec<Vec<usize>>,
}

/// Schedules a graph on at most `limit` streams a device, or as many as it has timed copies.
pub fn schedule<D: Copy + Ord>(graph: &Graph<D>, limit: usize) -> Schedule<D> {
    let (streams, stream_of) = chains::assign_streams(graph, limit.max(1));
    let mut latest = vec![vec![0; streams.len()]; streams.len()];
    let positions = vec![None; graph.nodes.len()];
    let mut plan = Schedule { streams, steps: Vec::new(), positions, clocks: Vec::new() };
    for node in graph.issue_order() {
        let (position, stream) = (plan.steps.len(), stream_of[node.0]);
        let producers = &graph.nodes[node.0].producers;
        let mut needed: Vec<usize> = producers.iter().filter_map(|&id| plan.step_of(id)).collect();
        // Latest first, since waiting for a later step may order this one behind earlier ones.
        needed.sort_unstable_by_key(|&step| Reverse(step));
        let clock = &mut latest[stream];
        needed.retain(|&step| {
            let unordered = clock[plan.steps[step].stream] <= step;
            if unordered {
                plan.steps[step].records = true;
                clock.iter_mut().zip(&plan.clocks[step]).for_each(|(a, b)| *a = *b.max(a));
            }
            unordered
        });
        needed.reverse();
        clock[stream] = position + 1;
        plan.clocks.push(clock.clone());
        plan.positions[node.0] = Some(position);
        plan.steps.push(Step { node, stream, waits: needed, records: false });
    }
    plan
}

impl<D> Schedule<D> {
    /// A node's index in the steps. A weightless node has none.
    pub fn step_of(&self, node: NodeId) -> Option<usize> {
        self.positions[node.0]
    }

    /// Whether step `earlier` is over before step `later` starts, by stream order and waits.
    pub(crate) fn happens_before(&self, earlier: usize, later: usize) -> bool {
        earlier != later && earlier < self.clocks[later][self.steps[earlier].stream]
    }
}
