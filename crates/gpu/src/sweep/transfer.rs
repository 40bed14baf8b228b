//! What a transfer is, in TransferBench's terms and notation.

use std::fmt;

use serde::{Deserialize, Serialize};
use topobind_node::topology::{GpuIndex, Topology};

/// Something that does work, and but for an adapter holds memory. It displays as `C0`, `G0` or `I0`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Device {
    /// A NUMA node, by Linux's number.
    Numa(u32),
    Gpu(GpuIndex),
    /// An RDMA adapter, by its place among the back end's.
    Adapter(u32),
}

impl Device {
    pub fn gpu(self) -> Option<GpuIndex> {
        match self {
            Self::Gpu(gpu) => Some(gpu),
            Self::Numa(_) | Self::Adapter(_) => None,
        }
    }

    /// Its ordinary memory: pinned on the host, global on a GPU. An adapter uses the host's.
    pub fn memory(self) -> Memory {
        match self {
            Self::Numa(index) => Memory { kind: MemoryKind::Pinned, index },
            Self::Adapter(_) => Self::Numa(0).memory(),
            Self::Gpu(gpu) => Memory { kind: MemoryKind::Global, index: gpu.0 as u32 },
        }
    }

    /// Its own threads or kernels.
    pub fn executor(self) -> Executor {
        match self {
            Self::Numa(node) => Executor::new(ExecutorKind::Cpu, node),
            Self::Gpu(gpu) => Executor::new(ExecutorKind::Kernel, gpu.0 as u32),
            Self::Adapter(index) => {
                Executor { kind: ExecutorKind::Adapter, index, part: Some(index) }
            }
        }
    }

    /// The NUMA node nearest to a GPU; where that is unknown, the first.
    pub fn near(topology: &Topology, gpu: GpuIndex) -> Self {
        let known = topology.gpus().get(gpu.0).and_then(|gpu| gpu.numa);
        Self::Numa(known.or(topology.numa().first().map(|node| node.id)).unwrap_or(0))
    }

    /// The device in words: `GPU 3`, `NUMA node 0`.
    pub fn name(self) -> String {
        match self {
            Self::Numa(node) => format!("NUMA node {node}"),
            Self::Gpu(gpu) => format!("GPU {gpu}"),
            Self::Adapter(index) => format!("adapter {index}"),
        }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Executor { part: None, ..self.executor() }.fmt(f)
    }
}

/// A kind of memory. Its value is its letter in TransferBench's newer dialect.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[repr(u8)]
pub enum MemoryKind {
    Coherent = b'B',
    Pinned = b'C',
    NonCoherent = b'D',
    FineGrained = b'F',
    Global = b'G',
    Unpinned = b'H',
    UncachedHost = b'K',
    Managed = b'M',
    /// Pinned host memory, whose index is that of the GPU which it is near.
    NearGpu = b'P',
    UncachedDevice = b'U',
}

impl MemoryKind {
    pub const ALL: [Self; 10] = [
        Self::Pinned,
        Self::Coherent,
        Self::NonCoherent,
        Self::UncachedHost,
        Self::Unpinned,
        Self::NearGpu,
        Self::Global,
        Self::FineGrained,
        Self::UncachedDevice,
        Self::Managed,
    ];

    pub fn letter(self) -> char {
        self as u8 as char
    }

    /// Whether it is a GPU's own.
    fn on_gpu(self) -> bool {
        matches!(self, Self::Global | Self::FineGrained | Self::UncachedDevice | Self::Managed)
    }

    /// Whether its index counts GPUs, not NUMA nodes.
    pub(crate) fn counts_gpus(self) -> bool {
        self.on_gpu() || self == Self::NearGpu
    }
}

/// A place for data, such as `G0`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Memory {
    pub kind: MemoryKind,
    pub index: u32,
}

impl Memory {
    /// The GPU whose memory it is.
    pub fn gpu(self) -> Option<GpuIndex> {
        self.kind.on_gpu().then_some(GpuIndex(self.index as usize))
    }

    /// The device that holds it.
    pub fn home(self, topology: &Topology) -> Device {
        match self.kind {
            MemoryKind::NearGpu => Device::near(topology, GpuIndex(self.index as usize)),
            _ => self.gpu().map_or(Device::Numa(self.index), Device::Gpu),
        }
    }
}

impl fmt::Display for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.kind.letter(), self.index)
    }
}

/// What moves the data. Its value is its letter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[repr(u8)]
pub enum ExecutorKind {
    /// Threads on a NUMA node.
    Cpu = b'C',
    /// A GPU's copy engines.
    Dma = b'D',
    /// A kernel on a GPU.
    Kernel = b'G',
    /// An RDMA adapter, which writes to the adapter that its subindex names.
    Adapter = b'I',
    /// The same, with each adapter named by the GPU that it is nearest to.
    NearAdapter = b'N',
}

impl ExecutorKind {
    pub const ALL: [Self; 5] =
        [Self::Cpu, Self::Dma, Self::Kernel, Self::Adapter, Self::NearAdapter];

    /// Those that need no adapter.
    pub const LOCAL: [Self; 3] = [Self::Cpu, Self::Dma, Self::Kernel];

    pub fn is_adapter(self) -> bool {
        matches!(self, Self::Adapter | Self::NearAdapter)
    }

    pub fn letter(self) -> char {
        self as u8 as char
    }
}

/// An executor, such as `D0`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Executor {
    pub kind: ExecutorKind,
    pub index: u32,
    /// The `1` of `D0.1`: an engine or a chiplet. It is kept, but the runtime makes the choice.
    /// For an adapter it is the far end.
    pub part: Option<u32>,
}

impl Executor {
    /// A bare `N`: the adapters nearest to the source and to the destination.
    pub const NEAREST: Self = Self { kind: ExecutorKind::NearAdapter, index: u32::MAX, part: None };

    pub fn new(kind: ExecutorKind, index: u32) -> Self {
        Self { kind, index, part: None }
    }

    /// The adapter that receives what it writes.
    pub fn far_adapter(self) -> Option<u32> {
        self.part.filter(|_| self.kind.is_adapter())
    }

    pub fn device(self) -> Device {
        match self.kind {
            ExecutorKind::Cpu => Device::Numa(self.index),
            ExecutorKind::Adapter | ExecutorKind::NearAdapter => Device::Adapter(self.index),
            ExecutorKind::Dma | ExecutorKind::Kernel => Device::Gpu(GpuIndex(self.index as usize)),
        }
    }
}

impl fmt::Display for Executor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if *self == Self::NEAREST {
            return f.write_str("N");
        }
        write!(f, "{}{}", self.kind.letter(), self.index)?;
        self.part.map_or(Ok(()), |part| write!(f, ".{part}"))
    }
}

/// A count of bytes. It displays exactly, as a config file has it: `64M`, `1028`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Size(pub u64);

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let units = [(30, "G"), (20, "M"), (10, "K")];
        let whole = |(shift, _): &(u32, _)| self.0 > 0 && self.0.trailing_zeros() >= *shift;
        let (shift, unit) = units.into_iter().find(whole).unwrap_or((0, ""));
        write!(f, "{}{unit}", self.0 >> shift)
    }
}

/// An executor reads the sources, adds them, and writes the sum to each destination.
///
/// With no source it only writes, and with no destination it only reads. It displays as
/// `(G0->G0->G1)`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Transfer {
    pub sources: Vec<Memory>,
    pub executor: Executor,
    pub destinations: Vec<Memory>,
    /// Threads of a CPU, thread blocks of a GPU, or queue pairs of an adapter. 0 is as many as fill the device.
    pub workers: u32,
    /// A multiple of 4, above 0.
    pub bytes: u64,
}

impl Transfer {
    /// A plain copy at the executor's full strength.
    pub fn copy(source: Memory, executor: Executor, destination: Memory, bytes: u64) -> Self {
        Self { sources: vec![source], executor, destinations: vec![destination], workers: 0, bytes }
    }

    /// The sources as text: `G0`, `G0G1`, or `N0` for none.
    pub fn source_text(&self) -> String {
        text(&self.sources)
    }

    /// The destinations as text.
    pub fn destination_text(&self) -> String {
        text(&self.destinations)
    }

    pub fn memories(&self) -> impl Iterator<Item = Memory> + '_ {
        self.sources.iter().chain(&self.destinations).copied()
    }

    /// The GPUs that it needs, rising and each once.
    pub fn gpus(&self) -> Vec<GpuIndex> {
        let holders = self.memories().filter_map(Memory::gpu);
        let mut gpus: Vec<GpuIndex> = holders.chain(self.executor.device().gpu()).collect();
        gpus.sort_unstable();
        gpus.dedup();
        gpus
    }

    /// Why no machine can run it, if that is so.
    pub(crate) fn flaw(&self) -> Option<&'static str> {
        let unpinned = self.memories().any(|memory| memory.kind == MemoryKind::Unpinned);
        match (self.executor.kind, self.sources.len(), self.destinations.len()) {
            (_, 0, 0) => Some("a transfer needs a source or a destination"),
            (kind, sources, destinations)
                if kind.is_adapter() && (sources, destinations) != (1, 1) =>
            {
                Some("an adapter takes one source and one destination")
            }
            (kind, ..)
                if kind.is_adapter()
                    && self.memories().any(|it| it.kind == MemoryKind::Managed) =>
            {
                Some("an adapter cannot use managed memory (M)")
            }
            (ExecutorKind::Dma, 2.., _) => Some("a copy engine cannot add several sources"),
            (ExecutorKind::Dma, _, 0) => Some("a copy engine needs a destination"),
            (ExecutorKind::Kernel, ..) | (ExecutorKind::Dma, 0, _) if unpinned => {
                Some("only a CPU, or a copy by a copy engine, can reach unpinned memory (H)")
            }
            _ => None,
        }
    }
}

fn text(memories: &[Memory]) -> String {
    if memories.is_empty() { "N0".into() } else { memories.iter().map(Memory::to_string).collect() }
}

impl fmt::Display for Transfer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "({}->{}->{})", self.source_text(), self.executor, self.destination_text())
    }
}
