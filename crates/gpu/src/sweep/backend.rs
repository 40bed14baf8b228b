//! What runs a schedule: host threads, HIP, the CUDA driver, or the simulator.

mod adapters;
mod fault;
mod gpu;
mod host;
pub mod identify;
mod sim;

use std::str::FromStr;
use std::time::{Duration, Instant};

pub use fault::Fault;
pub use host::Host;
use serde::{Deserialize, Serialize};
use strum::VariantArray;
use topobind_node::syntax::{SyntaxError, quoted};
use topobind_node::topology::{GpuIndex, Topology, Vendor};

use super::streams::Stream;
use super::{Device, ExecutorKind, Memory, Mismatch, Observer, Pattern, Runner, Transfer};
use crate::driver::gpu::Flavor;
use crate::driver::verbs::Exposed;

/// The value of `--backend`.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, strum::Display, strum::IntoStaticStr, VariantArray,
)]
#[strum(serialize_all = "lowercase")]
pub enum BackendKind {
    /// That of the GPUs' vendor, or `host` where there is no GPU.
    #[default]
    Auto,
    Host,
    Hip,
    Cuda,
    Sim,
}

impl BackendKind {
    pub fn name(self) -> &'static str {
        self.into()
    }

    /// The back end that uses a vendor's runtime.
    pub fn of(vendor: Vendor) -> Self {
        Self::VARIANTS
            .iter()
            .copied()
            .find(|kind| kind.vendor() == Some(vendor))
            .unwrap_or(Self::Host)
    }

    /// The vendor whose runtime it uses, if it uses one.
    pub fn vendor(self) -> Option<Vendor> {
        Vendor::find(|info| info.runtime.backend == self.name())
    }

    /// What `auto` means for these GPUs.
    pub fn resolve(self, topology: &Topology, gpus: &[GpuIndex]) -> Self {
        match (self, gpus.first()) {
            (Self::Auto, Some(&gpu)) => Self::of(topology.gpu(gpu).vendor),
            (Self::Auto, None) => Self::Host,
            (named, _) => named,
        }
    }
}

impl FromStr for BackendKind {
    type Err = SyntaxError;

    fn from_str(text: &str) -> Result<Self, SyntaxError> {
        let known = Self::VARIANTS
            .iter()
            .copied()
            .find(|kind| kind.name().eq_ignore_ascii_case(text.trim()));
        known.ok_or_else(|| {
            let names = Vec::from_iter(Self::VARIANTS.iter().map(|kind| kind.name())).join(", ");
            SyntaxError::new(
                text,
                0,
                format!("unknown back end {} (back ends: {names})", quoted(text)),
            )
        })
    }
}

/// Why a transfer could not run.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
pub enum Error {
    /// This machine or runtime cannot do it. That says nothing of its health.
    #[error("{0}")]
    Unsupported(String),
    /// The runtime does not let one GPU use another's memory.
    #[error("{0}")]
    NoPeerAccess(String),
    /// Another process has the GPU or its memory.
    #[error("{0}")]
    Busy(String),
    /// The runtime reported an uncorrectable error in the hardware.
    #[error("{0}")]
    Hardware(String),
    /// The runtime reported some other error.
    #[error("{0}")]
    Runtime(String),
}

/// Why a GPU could not be opened.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
pub enum Unusable {
    /// The runtime works, and does not show this GPU.
    #[error("the runtime does not show it")]
    Missing,
    /// Another process has the GPU or its memory.
    #[error("it is busy: {0}")]
    Busy(String),
    /// No runtime for it is installed, or it cannot be picked out among the runtime's devices.
    #[error("{0}")]
    NoRuntime(String),
    /// The runtime is installed, and does not start or shows no device at all.
    #[error("{0}")]
    StartFailed(String),
    /// The runtime reported an uncorrectable error in the hardware.
    #[error("{0}")]
    Hardware(String),
    /// The runtime shows it, and gave some other error on opening it.
    #[error("{0}")]
    Broken(String),
}

/// Memory of a back end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Allocation(pub usize);

/// A step's work. With no source it writes the pattern; with no destination it compares the sum of
/// the sources with the pattern; otherwise each destination gets that sum.
#[derive(Clone, Debug)]
pub struct Operation {
    /// The step's index, by which it is waited for and reported.
    pub id: usize,
    pub stream: Stream<Device>,
    pub executor: ExecutorKind,
    /// The adapter that receives, if one sends.
    pub far_adapter: Option<u32>,
    pub sources: Vec<Allocation>,
    pub destinations: Vec<Allocation>,
    /// Where the data starts in each allocation, in bytes.
    pub offset: u64,
    pub bytes: u64,
    /// Threads, thread blocks or queue pairs; 0 leaves that to the back end.
    pub workers: u32,
    pub repeats: u32,
    pub timed: bool,
    pub pattern: Pattern,
}

/// A finished operation.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Done {
    /// How long all its repeats took, if it was timed.
    pub seconds: f64,
    /// How long it waited for its turn, after the first timed operation of its device began.
    pub delay: f64,
    pub mismatch: Option<Mismatch>,
}

/// An operation's id, and how it ended.
pub type Completion = (usize, Result<Done, Error>);

/// Streams and memory. Dropping a back end frees what it has allocated.
pub trait Backend {
    fn kind(&self) -> BackendKind;

    /// Whether the GPU can run our kernels.
    fn has_kernels(&self, _gpu: GpuIndex) -> bool {
        true
    }

    /// The bytes that were free on opening. `None` stands for all NUMA nodes together.
    fn free_memory(&self, device: Option<Device>) -> u64;

    /// Sets up what a transfer needs besides memory, such as peer access, or refuses it.
    fn admit(&mut self, transfer: &Transfer) -> Result<(), Error>;

    fn allocate(&mut self, memory: Memory, bytes: u64) -> Result<Allocation, Error>;

    fn release(&mut self, allocation: Allocation);

    /// The names of its adapters, or why it has none.
    fn adapters(&self) -> Result<Vec<String>, Error> {
        Err(Error::Unsupported("this back end has no adapters".to_owned()))
    }

    /// An allocation as an adapter needs it, if it is real memory.
    fn expose(&self, _allocation: Allocation) -> Option<Exposed> {
        None
    }

    /// Announces the transfers that will run together.
    fn begin(&mut self, _round: &[Transfer]) {}

    /// Makes the streams and events for one iteration, so that issuing it creates nothing. Creating
    /// can wait long for another process. An error comes with the operation's id.
    fn reserve(&mut self, _operations: &[Operation]) -> Result<(), (usize, Error)> {
        Ok(())
    }

    /// The clock by which a hang is timed.
    fn now(&self) -> Instant {
        Instant::now()
    }

    /// Puts an operation on its stream, behind the unfinished ones that `waits` names.
    /// Only an operation on a GPU has waits, and only for others on GPUs.
    fn issue(&mut self, operation: &Operation, waits: &[usize]) -> Result<(), Error>;

    /// The operations that have ended since the last call. It waits for one, at most `patience`.
    fn poll(&mut self, patience: Duration) -> Vec<Completion>;

    /// Forgets all that it holds, since freeing a hung GPU's memory would wait for that GPU.
    fn abandon(&mut self) {}

    /// What the user should know about how it works here.
    fn notes(&self) -> Vec<String> {
        Vec::new()
    }
}

/// The choice of a back end, with the simulator's settings.
#[derive(Clone, Debug, Default)]
pub struct Setup {
    pub kind: BackendKind,
    pub faults: Vec<Fault>,
    /// Fixes the simulator's noise.
    pub seed: u64,
    /// Threads in a kernel's block, if not the usual 256.
    pub block_size: Option<u32>,
    /// GPUs that are not opened, and are unusable if the runtime does not list them.
    pub also_listed: Vec<GpuIndex>,
}

/// An open back end, and what became of each GPU.
pub struct Opened {
    pub runner: Runner,
    pub ready: Vec<GpuIndex>,
    pub unusable: Vec<(GpuIndex, Unusable)>,
    /// The PCI addresses of devices that the runtime shows and the topology lacks.
    pub unknown_devices: Vec<String>,
    /// Why no GPU runtime is in use, if none is.
    pub no_runtime: Option<String>,
}

struct Started {
    backend: Box<dyn Backend>,
    unusable: Vec<(GpuIndex, Unusable)>,
    unknown_devices: Vec<String>,
}

/// Opens a back end for these GPUs of the topology. No other gets a context, memory or work.
///
/// Host transfers can run whatever becomes of the GPUs.
pub fn open(
    setup: &Setup,
    topology: &Topology,
    gpus: &[GpuIndex],
    observer: &mut dyn Observer,
) -> Opened {
    let started = match setup.kind.resolve(topology, gpus) {
        BackendKind::Sim => Ok(sim::start(setup, topology, gpus, observer)),
        BackendKind::Hip => gpu::start(Flavor::Hip, setup, topology, gpus, observer),
        BackendKind::Cuda => gpu::start(Flavor::Cuda, setup, topology, gpus, observer),
        BackendKind::Host | BackendKind::Auto => {
            Err(Unusable::NoRuntime("the host back end uses no GPU".to_owned()))
        }
    };
    let no_runtime = started.as_ref().err().map(ToString::to_string);
    let Started { backend, unusable, unknown_devices } = started.unwrap_or_else(|why| Started {
        backend: Box::new(Host::new(topology)),
        unusable: gpus.iter().map(|&gpu| (gpu, why.clone())).collect(),
        unknown_devices: Vec::new(),
    });
    let backend = match backend.kind() {
        BackendKind::Sim => backend,
        _ => Box::new(adapters::WithAdapters::new(backend)),
    };
    let usable = |gpu: &GpuIndex| unusable.iter().all(|(other, _)| other != gpu);
    let ready = gpus.iter().copied().filter(usable).collect();
    Opened { runner: Runner::new(backend, topology), ready, unusable, unknown_devices, no_runtime }
}

/// Refuses a transfer that needs an adapter which a back end lacks.
fn require_adapters(transfer: &Transfer, backend: &dyn Backend) -> Result<(), Error> {
    let Device::Adapter(index) = transfer.executor.device() else { return Ok(()) };
    let (names, last) = (backend.adapters()?, index.max(transfer.executor.part.unwrap_or(0)));
    if transfer.executor.kind == ExecutorKind::NearAdapter {
        return Err(Error::Unsupported("no adapter is known to be near its GPU".to_owned()));
    } else if last as usize >= names.len() {
        return Err(Error::Unsupported(format!(
            "the node has no adapter {last}, only {}",
            names.join(", ")
        )));
    }
    Ok(())
}

/// Refuses a transfer that needs a GPU which is not open.
fn require_gpus(transfer: &Transfer, is_open: impl Fn(GpuIndex) -> bool) -> Result<(), Error> {
    match transfer.gpus().into_iter().find(|&gpu| !is_open(gpu)) {
        Some(gpu) => Err(Error::Unsupported(format!("GPU {gpu} is not open"))),
        None => Ok(()),
    }
}
