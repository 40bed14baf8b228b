//! The HIP and CUDA back ends. Work on a NUMA node goes to the host back end within.

mod queues;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use queues::Queues;
use topobind_node::topology::{GpuIndex, Topology};

use super::identify::{self, NotFound};
use super::{
    Allocation, Backend, BackendKind, Completion, Error, Host, Operation, Setup, Started, Unusable,
    require_gpus,
};
use crate::driver::gpu::{self as driver, Block, Cause, Flavor, Placement, Runtime, Span};
use crate::driver::verbs::Exposed;
use crate::sweep::{Device, ExecutorKind, Memory, MemoryKind, Observer, Transfer};

const USUAL_BLOCK_SIZE: u32 = 256;
/// The pause between two looks at the events. The GPUs keep the time, so it costs no accuracy.
const POLL_PAUSE: Duration = Duration::from_micros(50);

struct Gpus {
    flavor: Flavor,
    topology: Topology,
    gpus: BTreeMap<GpuIndex, Queues>,
    blocks: BTreeMap<Allocation, Block>,
    /// Whether one GPU can use another's memory, for the pairs that have been set up.
    peers: BTreeMap<(GpuIndex, GpuIndex), bool>,
    host: Host,
}

impl From<driver::Error> for Error {
    fn from(error: driver::Error) -> Self {
        let message = error.to_string();
        match error.cause {
            Cause::Busy => Self::Busy(message),
            Cause::Hardware => Self::Hardware(message),
            Cause::Unsupported => Self::Unsupported(message),
            Cause::NoLibrary | Cause::NoDevice | Cause::Other => Self::Runtime(message),
        }
    }
}

/// Starts a runtime and opens these GPUs, or says why the runtime is of no use.
pub(super) fn start(
    flavor: Flavor,
    setup: &Setup,
    topology: &Topology,
    wanted: &[GpuIndex],
    observer: &mut dyn Observer,
) -> Result<Started, Unusable> {
    let (runtime, listed) = Runtime::start(flavor).map_err(|error| match error.cause {
        Cause::NoLibrary | Cause::Busy => Unusable::NoRuntime(error.to_string()),
        Cause::Hardware => Unusable::Hardware(error.to_string()),
        _ => Unusable::StartFailed(error.to_string()),
    })?;
    let expected = [wanted, &setup.also_listed].concat();
    let find = |index: GpuIndex| {
        if topology.gpu(index).vendor != flavor.vendor() {
            return Err(Unusable::NoRuntime(format!("it is no GPU for {flavor}")));
        }
        identify::identify(topology, &expected, index, &listed).map_err(|why| match why {
            NotFound::Missing => Unusable::Missing,
            NotFound::Unsure(why) => Unusable::NoRuntime(why.to_owned()),
        })
    };
    let mut host = Host::new(topology);
    let mut gpus = BTreeMap::new();
    let mut unusable: Vec<(GpuIndex, Unusable)> =
        setup.also_listed.iter().filter_map(|&gpu| Some((gpu, find(gpu).err()?))).collect();
    for &index in wanted {
        let mut open = || {
            let ordinal = find(index)?;
            observer.preparing(Device::Gpu(index));
            let block_size = setup.block_size.unwrap_or(USUAL_BLOCK_SIZE);
            let queues = runtime.open(ordinal).and_then(|context| {
                Queues::open(context, topology.gpu(index).arch.as_deref(), block_size, flavor)
                    .map_err(|error| context.explain(error))
            });
            queues.map_err(|error| match error.cause {
                Cause::Busy => Unusable::Busy(error.to_string()),
                Cause::Hardware => Unusable::Hardware(error.to_string()),
                _ => Unusable::Broken(error.to_string()),
            })
        };
        match open() {
            Ok(queues) => {
                if let Err(why) = &queues.kernels {
                    host.note(format!(
                        "GPU {index} cannot run our kernels ({why}), so it uses copy engines, \
                         and its data is read back to be verified"
                    ));
                }
                gpus.insert(index, queues);
            }
            Err(why) => unusable.push((index, why)),
        }
    }
    let unknown_devices = identify::unknown_devices(topology, &listed);
    if gpus.is_empty() {
        return Ok(Started { backend: Box::new(host), unusable, unknown_devices });
    }
    let (blocks, peers) = Default::default();
    let backend = Box::new(Gpus { flavor, topology: topology.clone(), gpus, blocks, peers, host });
    Ok(Started { backend, unusable, unknown_devices })
}

fn placement(kind: MemoryKind) -> Placement {
    match kind {
        MemoryKind::Pinned | MemoryKind::NearGpu => Placement::Pinned,
        MemoryKind::Coherent => Placement::Coherent,
        MemoryKind::NonCoherent => Placement::NonCoherent,
        MemoryKind::UncachedHost => Placement::UncachedHost,
        MemoryKind::Unpinned => Placement::Unpinned,
        MemoryKind::Global => Placement::Device,
        MemoryKind::FineGrained => Placement::FineGrainedDevice,
        MemoryKind::UncachedDevice => Placement::UncachedDevice,
        MemoryKind::Managed => Placement::Managed,
    }
}

impl Gpus {
    fn enable_peer(&mut self, from: GpuIndex, to: GpuIndex) -> Result<bool, Error> {
        if let Some(&known) = self.peers.get(&(from, to)) {
            return Ok(known);
        }
        let enabled = self.gpus[&from].context.enable_peer(self.gpus[&to].context)?;
        self.peers.insert((from, to), enabled);
        Ok(enabled)
    }
}

impl Backend for Gpus {
    fn kind(&self) -> BackendKind {
        BackendKind::of(self.flavor.vendor())
    }

    fn has_kernels(&self, gpu: GpuIndex) -> bool {
        self.gpus.get(&gpu).is_none_or(|queues| queues.kernels.is_ok())
    }

    fn free_memory(&self, device: Option<Device>) -> u64 {
        let gpu = device.and_then(Device::gpu).and_then(|gpu| self.gpus.get(&gpu));
        gpu.map_or_else(|| self.host.free_memory(device), |queues| queues.free_bytes)
    }

    fn admit(&mut self, transfer: &Transfer) -> Result<(), Error> {
        require_gpus(transfer, |gpu| self.gpus.contains_key(&gpu))?;
        let Some(executor) = transfer.executor.device().gpu() else { return Ok(()) };
        if transfer.executor.kind == ExecutorKind::Kernel && !self.has_kernels(executor) {
            return Err(Error::Unsupported(format!(
                "it needs a kernel, and GPU {executor} cannot run ours"
            )));
        }
        // A copy engine can do without peer access, and managed memory moves by itself.
        let copies = transfer.executor.kind == ExecutorKind::Dma && !transfer.sources.is_empty();
        let owners = transfer
            .memories()
            .filter(|memory| memory.kind != MemoryKind::Managed)
            .filter_map(Memory::gpu);
        for owner in owners.filter(|&owner| owner != executor) {
            let lack = format!("GPU {executor} has no peer access to GPU {owner}");
            match (self.enable_peer(executor, owner)?, copies) {
                // The runtime may drive the copy from either end.
                (true, true) => drop(self.enable_peer(owner, executor)?),
                (true, false) => {}
                (false, true) => {
                    self.host.note(format!("{lack}, so its copies go through the host"))
                }
                (false, false) => return Err(Error::NoPeerAccess(lack)),
            }
        }
        Ok(())
    }

    fn allocate(&mut self, memory: Memory, bytes: u64) -> Result<Allocation, Error> {
        // Host memory is pinned for all GPUs, through any one of them.
        let owner = memory.gpu().and_then(|gpu| self.gpus.get(&gpu)).or(self.gpus.values().next());
        let context = owner.expect("this back end has a GPU").context;
        let allocate = || context.allocate(placement(memory.kind), bytes);
        let allocated = self.host.bound(memory.home(&self.topology), allocate);
        let block = allocated.map_err(|error| error.during(format_args!("allocating {memory}")))?;
        let allocation = self.host.adopt(block.view());
        self.blocks.insert(allocation, block);
        Ok(allocation)
    }

    fn release(&mut self, allocation: Allocation) {
        self.host.release(allocation);
        self.blocks.remove(&allocation);
    }

    fn expose(&self, allocation: Allocation) -> Option<Exposed> {
        self.blocks.get(&allocation).map(Block::expose)
    }

    fn reserve(&mut self, operations: &[Operation]) -> Result<(), (usize, Error)> {
        let mut counts: BTreeMap<GpuIndex, usize> = BTreeMap::new();
        for operation in operations {
            let Device::Gpu(gpu) = operation.stream.device else { continue };
            let queues = self.gpus.get_mut(&gpu).expect("its transfer was admitted");
            let earlier = counts.entry(gpu).or_default();
            let reserved = queues.reserve(operation, *earlier);
            reserved.map_err(|error| (operation.id, queues.context.explain(error).into()))?;
            *earlier += 1;
        }
        Ok(())
    }

    fn issue(&mut self, operation: &Operation, waits: &[usize]) -> Result<(), Error> {
        let Device::Gpu(gpu) = operation.stream.device else {
            return self.host.issue(operation, waits);
        };
        for event in
            waits.iter().filter_map(|&id| self.gpus.values().find_map(|queues| queues.end_of(id)))
        {
            self.gpus[&gpu].wait(operation, event)?;
        }
        let spans = |allocations: &[Allocation]| -> Vec<Span<'_>> {
            allocations
                .iter()
                .map(|at| self.blocks[at].span(operation.offset, operation.bytes))
                .collect()
        };
        let (sources, destinations) = (spans(&operation.sources), spans(&operation.destinations));
        let queues = self.gpus.get_mut(&gpu).expect("its transfer was admitted");
        Ok(queues.issue(operation, &sources, &destinations)?)
    }

    fn poll(&mut self, patience: Duration) -> Vec<Completion> {
        let start = Instant::now();
        loop {
            let mut finished = Vec::new();
            self.gpus.values_mut().for_each(|queues| queues.collect(&mut finished));
            let left = patience.saturating_sub(start.elapsed());
            let pause = match (finished.is_empty(), self.gpus.values().all(Queues::is_idle)) {
                (false, _) => Duration::ZERO,
                (true, false) => left.min(POLL_PAUSE),
                (true, true) => left,
            };
            finished.extend(self.host.poll(pause));
            if !finished.is_empty() || left.is_zero() {
                return finished;
            }
        }
    }

    fn abandon(&mut self) {
        self.host.abandon();
        std::mem::forget((std::mem::take(&mut self.gpus), std::mem::take(&mut self.blocks)));
    }

    fn notes(&self) -> Vec<String> {
        self.host.notes()
    }
}
