//! Adds the node's RDMA adapters to a back end, as executors that write from its memory to its memory.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

use topobind_node::topology::GpuIndex;

use super::{
    Allocation, Backend, BackendKind, Completion, Done, Error, Operation, require_adapters,
};
use crate::driver::verbs::{self, Adapter, Loop, Port, Region};
use crate::sweep::streams::Stream;
use crate::sweep::{Device, Memory, Transfer};

const USUAL_QUEUE_PAIRS: u32 = 4;
/// The runner calls work hung long before this. It only ends the thread.
const STALL: Duration = Duration::from_secs(3600);
/// How long the other executors wait for news while an adapter is at work.
const POLL_PAUSE: Duration = Duration::from_micros(200);

/// A connection serves one stream, to one far adapter, with so many queue pairs.
type Use = (Stream<Device>, u32, u32);
/// An operation's connection, its source and its destination.
type Prepared = (Use, [Arc<Region>; 2]);
/// An operation's id, and unless it failed its connection and its seconds.
type Finished = (usize, Result<(Use, Loop, f64), verbs::Error>);

pub(super) struct WithAdapters {
    // The adapters let go of the memory before its owner frees it.
    idle: BTreeMap<Use, Loop>,
    regions: BTreeMap<(Allocation, u32), Arc<Region>>,
    ports: BTreeMap<u32, Port>,
    inner: Box<dyn Backend>,
    running: usize,
    finished: (Sender<Finished>, Receiver<Finished>),
}

impl From<verbs::Error> for Error {
    fn from(error: verbs::Error) -> Self {
        match error {
            verbs::Error::Failed(cause) => Self::Runtime(cause),
            error => Self::Unsupported(error.to_string()),
        }
    }
}

impl WithAdapters {
    /// libibverbs is loaded only when a transfer needs it.
    pub(super) fn new(inner: Box<dyn Backend>) -> Self {
        let (idle, regions, ports) = Default::default();
        Self { idle, regions, ports, inner, running: 0, finished: channel() }
    }

    fn region(&mut self, allocation: Allocation, adapter: u32) -> Result<Arc<Region>, Error> {
        Ok(match self.regions.entry((allocation, adapter)) {
            Entry::Occupied(known) => known.get().clone(),
            Entry::Vacant(place) => {
                let memory =
                    self.inner.expose(allocation).expect("only real back ends get adapters");
                place.insert(Arc::new(self.ports[&adapter].adapter.register(memory)?)).clone()
            }
        })
    }

    /// `None` unless the operation is an adapter's.
    fn prepare(&mut self, operation: &Operation) -> Result<Option<Prepared>, Error> {
        let (Device::Adapter(from), Some(to)) = (operation.stream.device, operation.far_adapter)
        else {
            return Ok(None);
        };
        let count = if operation.workers == 0 { USUAL_QUEUE_PAIRS } else { operation.workers };
        let purpose = (operation.stream, to, count);
        if let Entry::Vacant(place) = self.idle.entry(purpose) {
            place.insert(Loop::new(&self.ports[&from], &self.ports[&to], count as usize)?);
        }
        Ok(Some((
            purpose,
            [self.region(operation.sources[0], from)?, self.region(operation.destinations[0], to)?],
        )))
    }
}

impl Backend for WithAdapters {
    fn kind(&self) -> BackendKind {
        self.inner.kind()
    }

    fn has_kernels(&self, gpu: GpuIndex) -> bool {
        self.inner.has_kernels(gpu)
    }

    fn free_memory(&self, device: Option<Device>) -> u64 {
        self.inner.free_memory(device)
    }

    fn adapters(&self) -> Result<Vec<String>, Error> {
        Ok(verbs::adapters()?)
    }

    fn admit(&mut self, transfer: &Transfer) -> Result<(), Error> {
        require_adapters(transfer, self)?;
        if let Device::Adapter(from) = transfer.executor.device() {
            for index in transfer.executor.part.into_iter().chain([from]) {
                if let Entry::Vacant(place) = self.ports.entry(index) {
                    place.insert(Adapter::open(&verbs::adapters()?[index as usize])?.first_port()?);
                }
            }
        }
        self.inner.admit(transfer)
    }

    fn allocate(&mut self, memory: Memory, bytes: u64) -> Result<Allocation, Error> {
        self.inner.allocate(memory, bytes)
    }

    fn release(&mut self, allocation: Allocation) {
        self.regions.retain(|(known, _), _| *known != allocation);
        self.inner.release(allocation);
    }

    fn begin(&mut self, round: &[Transfer]) {
        self.inner.begin(round);
    }

    fn reserve(&mut self, operations: &[Operation]) -> Result<(), (usize, Error)> {
        for operation in operations {
            self.prepare(operation).map_err(|error| (operation.id, error))?;
        }
        self.inner.reserve(operations)
    }

    fn issue(&mut self, operation: &Operation, waits: &[usize]) -> Result<(), Error> {
        let Some((purpose, [from, to])) = self.prepare(operation)? else {
            return self.inner.issue(operation, waits);
        };
        let link = self.idle.remove(&purpose).expect("it has just been prepared");
        let Operation { id, offset, bytes, repeats, .. } = *operation;
        let finished = self.finished.0.clone();
        let work = move || {
            let start = Instant::now();
            let link = link.copy((&from, offset..offset + bytes), &to, repeats.into(), STALL);
            let result = link.map(|link| (purpose, link, start.elapsed().as_secs_f64()));
            drop((from, to));
            finished.send((id, result)).ok();
        };
        let started = std::thread::Builder::new().spawn(work);
        started.map_err(|error| Error::Runtime(format!("cannot run a thread: {error}")))?;
        self.running += 1;
        Ok(())
    }

    fn poll(&mut self, patience: Duration) -> Vec<Completion> {
        if self.running == 0 {
            return self.inner.poll(patience);
        }
        let start = Instant::now();
        loop {
            let mut done = self.inner.poll(Duration::ZERO);
            let pause = if done.is_empty() { POLL_PAUSE } else { Duration::ZERO };
            if let Ok((id, result)) = self.finished.1.recv_timeout(pause) {
                self.running -= 1;
                let keep = |(purpose, link, seconds)| {
                    self.idle.insert(purpose, link);
                    Done { seconds, ..Done::default() }
                };
                done.push((id, result.map(keep).map_err(Into::into)));
            }
            if !done.is_empty() || start.elapsed() >= patience {
                return done;
            }
        }
    }

    fn abandon(&mut self) {
        std::mem::forget((std::mem::take(&mut self.idle), std::mem::take(&mut self.regions)));
        self.inner.abandon();
    }

    fn notes(&self) -> Vec<String> {
        self.inner.notes()
    }
}
