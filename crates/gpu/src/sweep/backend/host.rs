//! The host back end: a thread for each stream, pinned to its NUMA node, on memory bound to it.
//!
//! The GPU back ends use it for their share of host work.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::RwLock;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};
use std::{io, thread};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use topobind_node::topology::Topology;

use super::{Allocation, Backend, BackendKind, Completion, Done, Error, Operation, require_gpus};
use crate::driver::host::{self, HostBuffer, SharedBuffer, Words};
use crate::driver::verbs::Exposed;
use crate::sweep::streams::Stream;
use crate::sweep::{Device, Memory, Mismatch, Transfer};

/// Threads for work that leaves the number to us. A few fill a NUMA node's memory channels.
const USUAL_THREADS: usize = 8;
/// Such work is not cut into parts of fewer words, which would take less than starting a thread.
const LEAST_PART: usize = 1 << 20;
/// Parts start at multiples of this many words, so that no two threads write one page.
const PAGE_WORDS: usize = 1024;

struct Job {
    operation: Operation,
    sources: Vec<SharedBuffer>,
    destinations: Vec<SharedBuffer>,
}

pub struct Host {
    topology: Topology,
    free: BTreeMap<Option<Device>, u64>,
    buffers: BTreeMap<Allocation, SharedBuffer>,
    allocated: usize,
    streams: BTreeMap<Stream<Device>, Sender<Job>>,
    completions: (Sender<Completion>, Receiver<Completion>),
    notes: Vec<String>,
}

impl Host {
    pub fn new(topology: &Topology) -> Self {
        let nodes = topology.numa().iter().map(|node| Some(node.id)).chain([None]);
        let free =
            nodes.map(|node| (node.map(Device::Numa), host::free_bytes(Path::new("/"), node)));
        Self {
            topology: topology.clone(),
            free: free.collect(),
            buffers: BTreeMap::new(),
            allocated: 0,
            streams: BTreeMap::new(),
            completions: channel(),
            notes: Vec::new(),
        }
    }

    pub(super) fn note(&mut self, note: String) {
        if !self.notes.contains(&note) {
            self.notes.push(note);
        }
    }

    /// Runs `allocate` so that the pages which it touches lie on the device, if that is a NUMA node.
    pub(super) fn bound<T>(&mut self, device: Device, allocate: impl FnOnce() -> T) -> T {
        let Device::Numa(node) = device else { return allocate() };
        let (result, binding) = host::with_memory_on(node, allocate);
        // With one node there is nowhere else for the memory to be.
        if let (Err(error), 2..) = (binding, self.topology.numa().len()) {
            self.note(format!(
                "memory cannot be bound to NUMA node {node}, and may lie elsewhere: {error}"
            ));
        }
        result
    }

    /// Names a new allocation, which host threads can use if it comes with a buffer.
    pub(super) fn adopt(&mut self, buffer: Option<SharedBuffer>) -> Allocation {
        self.allocated += 1;
        let allocation = Allocation(self.allocated);
        self.buffers.extend(buffer.map(|buffer| (allocation, buffer)));
        allocation
    }

    /// The CPUs of a NUMA node that this process may use; failing that, all that it may use.
    fn cpus(&mut self, device: Device) -> io::Result<CpuSet> {
        let allowed = sched_getaffinity(None)?;
        let node = self.topology.numa().iter().find(|node| Device::Numa(node.id) == device);
        let mut cpus = CpuSet::new();
        let listed = node.into_iter().flat_map(|node| node.cpus.iter()).map(|cpu| cpu as usize);
        listed
            .filter(|&cpu| cpu < CpuSet::MAX_CPU && allowed.is_set(cpu))
            .for_each(|cpu| cpus.set(cpu));
        if cpus.count() == 0 && self.topology.numa().len() > 1 {
            self.note(format!(
                "no CPU of {} is available, so its threads run elsewhere",
                device.name()
            ));
        }
        Ok(if cpus.count() == 0 { allowed } else { cpus })
    }

    fn start(&mut self, stream: Stream<Device>) -> io::Result<()> {
        let cpus = self.cpus(stream.device)?;
        let (sender, jobs) = channel::<Job>();
        let completions = self.completions.0.clone();
        thread::Builder::new().name(format!("stream {stream}")).spawn(move || {
            // The threads that this one starts inherit its CPUs.
            let pinned = sched_setaffinity(None, &cpus);
            for job in jobs {
                let done =
                    pinned.map_err(io::Error::from).and_then(|()| job.run(cpus.count() as usize));
                let id = job.operation.id;
                // Whoever hears that it is done may free the buffers.
                drop(job);
                let _ = completions.send((id, done.map_err(thread_error)));
            }
        })?;
        self.streams.insert(stream, sender);
        Ok(())
    }
}

fn thread_error(error: io::Error) -> Error {
    Error::Runtime(format!("cannot run a thread: {error}"))
}

/// What one thread does of a job.
struct Part<'a> {
    sources: Vec<&'a [u32]>,
    destinations: Vec<&'a mut [u32]>,
    first: u64,
}

impl Part<'_> {
    fn run(mut self, operation: &Operation) -> (Instant, Instant, Option<Mismatch>) {
        let start = Instant::now();
        let once =
            |_| host::execute(&self.sources, &mut self.destinations, operation.pattern, self.first);
        let mismatch = (0..operation.repeats).filter_map(once).min();
        (start, Instant::now(), mismatch)
    }
}

/// The schedule gives each buffer one user at a time, so this neither waits nor fails.
fn lock(buffers: &[SharedBuffer]) -> io::Result<Vec<Words<'_>>> {
    let words: Option<_> = buffers.iter().map(SharedBuffer::lock).collect();
    words.ok_or_else(|| io::Error::other("a GPU is using its memory"))
}

impl Job {
    fn run(&self, cpus: usize) -> io::Result<Done> {
        let operation = &self.operation;
        let (skip, words) = ((operation.offset / 4) as usize, (operation.bytes / 4) as usize);
        let threads = match operation.workers {
            0 => cpus.min(USUAL_THREADS).min(words / LEAST_PART).max(1),
            workers => workers as usize,
        };
        let each = words.div_ceil(threads).next_multiple_of(PAGE_WORDS).max(PAGE_WORDS);
        let (sources, mut destinations) = (lock(&self.sources)?, lock(&self.destinations)?);
        let mut chunks: Vec<_> =
            destinations.iter_mut().map(|to| to[skip..][..words].chunks_mut(each)).collect();
        let mut parts = (0..words).step_by(each).map(|first| Part {
            sources: sources
                .iter()
                .map(|from| &from[skip..][first..words.min(first + each)])
                .collect(),
            destinations: chunks.iter_mut().filter_map(Iterator::next).collect(),
            first: first as u64,
        });

        // The gate keeps the cost of starting threads out of the time.
        let gate = RwLock::new(());
        let own = parts.next();
        let runs = thread::scope(|scope| {
            let closed = gate.write();
            let start = |part: Part<'_>| {
                drop(gate.read());
                part.run(operation)
            };
            let spawn = |part| thread::Builder::new().spawn_scoped(scope, move || start(part));
            let others = parts.map(spawn).collect::<io::Result<Vec<_>>>()?;
            drop(closed);
            let own = own.map(|part| Ok(part.run(operation)));
            let others = others
                .into_iter()
                .map(|other| other.join().map_err(|_| io::Error::other("it panicked")));
            own.into_iter().chain(others).collect::<io::Result<Vec<_>>>()
        })?;
        let (start, end) = (runs.iter().map(|run| run.0).min(), runs.iter().map(|run| run.1).max());
        let seconds = start.zip(end).map_or(0.0, |(start, end)| (end - start).as_secs_f64());
        Ok(Done { seconds, delay: 0.0, mismatch: runs.iter().filter_map(|run| run.2).min() })
    }
}

impl Backend for Host {
    fn kind(&self) -> BackendKind {
        BackendKind::Host
    }

    fn free_memory(&self, device: Option<Device>) -> u64 {
        self.free.get(&device).copied().unwrap_or(u64::MAX)
    }

    fn admit(&mut self, transfer: &Transfer) -> Result<(), Error> {
        require_gpus(transfer, |_| false)
    }

    /// Without a GPU runtime, all kinds of host memory are the same.
    fn allocate(&mut self, memory: Memory, bytes: u64) -> Result<Allocation, Error> {
        let buffer = self.bound(memory.home(&self.topology), || HostBuffer::new(bytes));
        let refused =
            |error| Error::Busy(format!("cannot allocate {bytes} bytes of {memory}: {error}"));
        Ok(self.adopt(Some(SharedBuffer::new(buffer.map_err(refused)?))))
    }

    fn release(&mut self, allocation: Allocation) {
        self.buffers.remove(&allocation);
    }

    fn expose(&self, allocation: Allocation) -> Option<Exposed> {
        self.buffers.get(&allocation).cloned().map(Into::into)
    }

    fn issue(&mut self, operation: &Operation, _waits: &[usize]) -> Result<(), Error> {
        let buffers = |allocations: &[Allocation]| {
            let found: Option<Vec<SharedBuffer>> =
                allocations.iter().map(|at| self.buffers.get(at).cloned()).collect();
            found.ok_or_else(|| {
                Error::Unsupported("a CPU cannot reach this GPU's memory".to_owned())
            })
        };
        let (sources, destinations) =
            (buffers(&operation.sources)?, buffers(&operation.destinations)?);
        if !self.streams.contains_key(&operation.stream) {
            self.start(operation.stream).map_err(thread_error)?;
        }
        let job = Job { operation: operation.clone(), sources, destinations };
        self.streams[&operation.stream]
            .send(job)
            .map_err(|_| thread_error(io::Error::other("it has ended")))
    }

    fn poll(&mut self, patience: Duration) -> Vec<Completion> {
        let receiver = &self.completions.1;
        receiver.recv_timeout(patience).into_iter().chain(receiver.try_iter()).collect()
    }

    fn abandon(&mut self) {
        std::mem::forget(std::mem::take(&mut self.buffers));
    }

    fn notes(&self) -> Vec<String> {
        self.notes.clone()
    }
}
