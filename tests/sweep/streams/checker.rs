//! A vector-clock checker. It sees only what a device would: streams, records and waits.

use std::collections::{BTreeMap, BTreeSet};

use topobind_gpu::sweep::streams::{NodeId, Schedule};

#[derive(Clone, Debug)]
pub struct Node {
    pub device: u8,
    pub weight: u64,
    pub inputs: Vec<usize>,
}

/// For each stream, how many of its steps are over.
type Clock = BTreeMap<usize, usize>;

pub struct Check {
    /// Each step's stream, and the clock when it ends.
    ends: Vec<(usize, Clock)>,
    steps: BTreeMap<NodeId, usize>,
}

fn require(holds: bool, otherwise: impl FnOnce() -> String) -> Result<(), String> {
    if holds { Ok(()) } else { Err(otherwise()) }
}

impl Check {
    /// Replays the steps in the order of issue.
    pub fn new<D>(schedule: &Schedule<D>) -> Result<Self, String> {
        let mut check = Self { ends: Vec::new(), steps: BTreeMap::new() };
        let mut streams: BTreeMap<usize, Clock> = BTreeMap::new();
        let mut events: BTreeMap<usize, (usize, Clock)> = BTreeMap::new();
        let mut waited = BTreeSet::new();
        for (number, step) in schedule.steps.iter().enumerate() {
            let clock = streams.entry(step.stream).or_default();
            for event in &step.waits {
                let (source, then) =
                    events.get(event).ok_or(format!("event {event} is not recorded yet"))?;
                require(*source != step.stream, || {
                    format!("step {number} waits for its own stream")
                })?;
                require(waited.insert((step.stream, event)), || {
                    format!("a stream waits twice for {event}")
                })?;
                for (&stream, &count) in then {
                    let known = clock.entry(stream).or_default();
                    *known = count.max(*known);
                }
            }
            *clock.entry(step.stream).or_default() += 1;
            if step.records {
                events.insert(number, (step.stream, clock.clone()));
            }
            check.ends.push((step.stream, clock.clone()));
            require(check.steps.insert(step.node, number).is_none(), || {
                format!("{:?} is issued twice", step.node)
            })?;
        }
        Ok(check)
    }

    pub fn before(&self, earlier: usize, later: usize) -> bool {
        let (stream, clock) = &self.ends[earlier];
        earlier != later && self.ends[later].1.get(stream) >= clock.get(stream)
    }

    pub fn node_before(&self, earlier: NodeId, later: NodeId) -> bool {
        self.before(self.steps[&earlier], self.steps[&later])
    }
}

/// The nodes with weight whose results a node takes.
fn producers(nodes: &[Node], id: usize) -> BTreeSet<usize> {
    let through = |&input: &usize| {
        if nodes[input].weight > 0 { [input].into() } else { producers(nodes, input) }
    };
    nodes[id].inputs.iter().flat_map(through).collect()
}

/// Whether a schedule is right for a graph.
pub fn check(nodes: &[Node], schedule: &Schedule<u8>, limit: usize) -> Result<(), String> {
    let order = Check::new(schedule)?;
    for (id, node) in nodes.iter().enumerate() {
        let step = order.steps.get(&NodeId(id));
        require(step.is_some() == (node.weight > 0), || {
            format!("node {id} has a stream only if it has weight")
        })?;
        let Some(&step) = step else { continue };
        let stream = schedule.streams[schedule.steps[step].stream];
        require(stream.device == node.device && stream.number < limit, || {
            format!("node {id} is on {stream}")
        })?;
        for producer in producers(nodes, id) {
            let ordered =
                order.steps.get(&NodeId(producer)).is_some_and(|&other| order.before(other, step));
            require(ordered, || format!("node {id} may run before its producer {producer}"))?;
        }
    }
    let awaited = |event: usize| schedule.steps.iter().any(|step| step.waits.contains(&event));
    let idle =
        (0..schedule.steps.len()).find(|&step| schedule.steps[step].records && !awaited(step));
    require(idle.is_none(), || format!("nothing waits for event {idle:?}"))
}
