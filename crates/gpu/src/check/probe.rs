//! What the check asks of the hardware. In the command a child process answers, and may never.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use topobind_node::topology::{GpuIndex, Topology};

use super::reading::PcieLink;
use super::subject::Route;

/// All that a probe needs to know.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ProbeConfig {
    pub topology: Topology,
    /// One partition of each GPU. No other is touched.
    pub gpus: Vec<GpuIndex>,
    /// Their other partitions, which the runtime only has to list.
    pub partitions: Vec<GpuIndex>,
    /// Never `auto`.
    pub backend: String,
    pub faults: Vec<String>,
    pub seed: u64,
    /// The size of each transfer.
    pub bytes: u64,
    /// The directory that holds `sys`. `None` reads no PCIe link.
    pub sysroot: Option<PathBuf>,
    pub locks: Option<Locks>,
}

/// What keeps two checks off one GPU.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Locks {
    pub directory: PathBuf,
    /// One for each GPU to be tested.
    pub names: Vec<String>,
    /// The longest wait for all of them.
    pub patience: Duration,
}

/// The GPUs that no other check holds.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Locked {
    pub gpus: Vec<GpuIndex>,
    /// Why the locks do not work.
    pub warning: Option<String>,
}

/// What became of the GPUs on opening them.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Opening {
    pub ready: Vec<GpuIndex>,
    /// The runtime works, shows only GPUs of the topology, and does not show these.
    pub absent: Vec<GpuIndex>,
    /// Those that cannot be tested, for a cause that says nothing of their health.
    pub skipped: Vec<(GpuIndex, String)>,
    /// Those for which the runtime reported an uncorrectable error.
    pub broken: Vec<(GpuIndex, String)>,
    /// Whether the runtime's numbering is in doubt, as it lacks a GPU or has none at all.
    pub in_doubt: bool,
    /// Why an installed runtime did not start, or showed no device.
    pub start_failure: Option<String>,
}

/// How one run of a transfer ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Sample {
    /// The right data arrived, at this many GB/s.
    Rate(f64),
    Corrupt(String),
    /// It made no progress, at this GPU if that can be told.
    Hung(Option<GpuIndex>),
    /// The runtime reported an uncorrectable error.
    Hardware(String),
    /// The runtime does not let the two GPUs use each other's memory.
    NoPeerAccess(String),
    /// It could not run, for a cause that says nothing of health.
    NotRun(String),
    /// Another's hang held it up.
    Unfinished,
}

/// Transfers that ran together.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Round {
    /// In the order asked for, each with the letter of the executor that ran it.
    pub samples: Vec<(Sample, char)>,
    /// The best state of each GPU's PCIe link while it moved data to or from the host.
    pub pcie: BTreeMap<GpuIndex, PcieLink>,
    /// Whether work was left hanging, so that nothing more can run.
    pub stuck: bool,
    pub notes: Vec<String>,
}

/// Why there is no answer, nor will be one.
#[derive(Clone, Debug, PartialEq)]
pub enum Stop {
    Deadline,
    /// Work was left hanging. The samples say where.
    Stalled,
    /// A call into the driver never returned while these GPUs had work.
    Blocked(Vec<GpuIndex>),
    /// The probe itself failed.
    Broken(String),
}

pub trait Probe {
    /// Comes first, and waits for other checks.
    fn lock(&mut self) -> Result<Locked, Stop>;

    /// Starts the runtime, and opens some of the locked GPUs.
    fn open(&mut self, gpus: &[GpuIndex]) -> Result<Opening, Stop>;

    /// Has each ready GPU copy within its own memory. A GPU that hangs or corrupts there is at
    /// fault itself, which no transfer between two could tell.
    fn self_test(&mut self) -> Result<Round, Stop>;

    fn run(&mut self, routes: &[Route]) -> Result<Round, Stop>;
}
