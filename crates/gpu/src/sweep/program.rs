//! A round as a graph of fill, copy and verify, scheduled on streams with shared buffers.

use std::collections::BTreeMap;
use std::fmt;

use topobind_node::topology::{GpuIndex, Topology};

use super::streams::{Buffer, Graph, Layout, NodeId, Schedule, schedule};
use super::{Device, Executor, ExecutorKind, Memory, Size, Transfer};

/// HIP has four hardware queues a GPU; more streams than that only take turns.
pub(super) const STREAMS: usize = 4;
/// The weight of a fill or verify in a device's own memory.
const LOCAL_WEIGHT: u64 = 1;
/// The weight of a move between a GPU and the host that serves a fill or verify.
const STAGING_WEIGHT: u64 = 4;

/// What a task does for its transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "kebab-case")]
pub enum Role {
    /// Writes the pattern of the source with this number.
    Fill(u32),
    /// Moves a source's pattern to a GPU that cannot write it itself.
    Upload,
    /// The transfer proper, which is timed.
    Copy,
    /// Fetches a destination from a GPU that cannot check it itself.
    ReadBack,
    Verify,
}

/// A node of the graph.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Task {
    /// The transfer's index in the round.
    pub transfer: usize,
    pub role: Role,
    pub executor: Executor,
    /// Indices into the buffers.
    pub reads: Vec<usize>,
    pub writes: Vec<usize>,
}

/// A round, ready to run. It displays as `--explain` shows it.
#[derive(Clone, Debug)]
pub struct Program {
    pub transfers: Vec<Transfer>,
    pub schedule: Schedule<Device>,
    /// One for each step of the schedule.
    pub tasks: Vec<Task>,
    pub buffers: Vec<Buffer<Memory>>,
    pub layout: Layout<Memory>,
}

struct Builder<'a> {
    topology: &'a Topology,
    has_kernels: &'a dyn Fn(GpuIndex) -> bool,
    transfers: &'a [Transfer],
    graph: Graph<Device>,
    tasks: BTreeMap<NodeId, Task>,
    buffers: Vec<Buffer<Memory>>,
}

impl Program {
    /// Plans a round. All fills end before any copy starts, and all copies before any verify, so
    /// nothing else competes with the timed copies.
    pub fn new(
        topology: &Topology,
        transfers: Vec<Transfer>,
        has_kernels: &dyn Fn(GpuIndex) -> bool,
    ) -> Self {
        let (graph, tasks, buffers) = Default::default();
        let mut builder =
            Builder { topology, has_kernels, transfers: &transfers, graph, tasks, buffers };
        let (mut fills, mut copies) = (Vec::new(), Vec::new());
        for (number, transfer) in transfers.iter().enumerate() {
            let [reads, writes] = [&transfer.sources, &transfer.destinations]
                .map(|side| side.iter().map(|&at| builder.buffer(number, at)).collect::<Vec<_>>());
            fills.extend((0..).zip(&reads).map(|(term, &to)| builder.fill(number, term, to)));
            let executor = transfer.executor;
            copies.push(Task { transfer: number, role: Role::Copy, executor, reads, writes });
        }
        let filled = builder.graph.join(&fills);
        let timed: Vec<NodeId> =
            copies.iter().map(|copy| builder.add(copy.clone(), &[filled])).collect();
        let copied = builder.graph.join(&timed);
        for copy in &copies {
            copy.writes.iter().for_each(|&buffer| builder.verify(copy.transfer, buffer, copied));
        }

        let Builder { graph, mut tasks, buffers, .. } = builder;
        let schedule = schedule(&graph, STREAMS);
        let tasks = schedule.steps.iter().filter_map(|step| tasks.remove(&step.node)).collect();
        let layout = schedule.share(&buffers);
        Self { transfers, schedule, tasks, buffers, layout }
    }
}

impl Builder<'_> {
    fn buffer(&mut self, transfer: usize, pool: Memory) -> usize {
        self.buffers.push(Buffer { pool, bytes: self.transfers[transfer].bytes, uses: Vec::new() });
        self.buffers.len() - 1
    }

    fn add(&mut self, task: Task, inputs: &[NodeId]) -> NodeId {
        let device = task.executor.device();
        let node = match task.role {
            Role::Copy => self.graph.timed(device, inputs),
            Role::Upload | Role::ReadBack => self.graph.work(device, STAGING_WEIGHT, inputs),
            Role::Fill(_) | Role::Verify => self.graph.work(device, LOCAL_WEIGHT, inputs),
        };
        task.reads.iter().chain(&task.writes).for_each(|&at| self.buffers[at].uses.push(node));
        self.tasks.insert(node, task);
        node
    }

    /// The executor where a buffer is.
    fn local(&self, buffer: usize) -> Executor {
        self.buffers[buffer].pool.home(self.topology).executor()
    }

    /// For a buffer on a GPU without kernels: its copy engine, and a new buffer on the host.
    fn staging(&mut self, transfer: usize, buffer: usize) -> Option<(Executor, usize)> {
        let gpu = self.buffers[buffer].pool.gpu().filter(|&gpu| !(self.has_kernels)(gpu))?;
        let staging = self.buffer(transfer, Device::near(self.topology, gpu).memory());
        Some((Executor::new(ExecutorKind::Dma, gpu.0 as u32), staging))
    }

    fn fill(&mut self, transfer: usize, term: u32, buffer: usize) -> NodeId {
        let writes = vec![buffer];
        let Some((executor, staging)) = self.staging(transfer, buffer) else {
            let (role, executor) = (Role::Fill(term), self.local(buffer));
            return self.add(Task { transfer, role, executor, reads: Vec::new(), writes }, &[]);
        };
        let filled = self.fill(transfer, term, staging);
        let reads = vec![staging];
        self.add(Task { transfer, role: Role::Upload, executor, reads, writes }, &[filled])
    }

    fn verify(&mut self, transfer: usize, buffer: usize, after: NodeId) {
        let reads = vec![buffer];
        let Some((executor, staging)) = self.staging(transfer, buffer) else {
            let (role, executor) = (Role::Verify, self.local(buffer));
            self.add(Task { transfer, role, executor, reads, writes: Vec::new() }, &[after]);
            return;
        };
        let task = Task { transfer, role: Role::ReadBack, executor, reads, writes: vec![staging] };
        let fetched = self.add(task, &[after]);
        self.verify(transfer, staging, fetched);
    }
}

impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let list = |label: &str, mark: &str, numbers: Vec<usize>| {
            let items: Vec<String> = numbers.iter().map(|n| format!("{mark}{n}")).collect();
            if items.is_empty() { String::new() } else { format!("  {label} {}", items.join(",")) }
        };
        let slots = |buffers: &[usize]| buffers.iter().map(|&at| self.layout.slot_of[at]).collect();
        write!(f, "  buffers:")?;
        for (number, slot) in self.layout.slots.iter().enumerate() {
            write!(f, " b{number}={}:{}", slot.pool, Size(slot.bytes))?;
        }
        for (number, (step, task)) in self.schedule.steps.iter().zip(&self.tasks).enumerate() {
            let stream = self.schedule.streams[step.stream].to_string();
            let transfer = &self.transfers[task.transfer];
            write!(f, "\n  stream {stream:5} {:9} {transfer}", task.role)?;
            f.write_str(&list("reads", "b", slots(&task.reads)))?;
            f.write_str(&list("writes", "b", slots(&task.writes)))?;
            f.write_str(&list("waits", "e", step.waits.clone()))?;
            f.write_str(&list(
                "records",
                "e",
                step.records.then_some(number).into_iter().collect(),
            ))?;
        }
        Ok(())
    }
}
