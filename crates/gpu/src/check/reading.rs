//! What drivers and the kernel say of the node, beside what the transfers show.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use topobind_node::topology::vendor::Impact;
use topobind_node::topology::{GpuIndex, PciAddress, pcie};
use topobind_node::verdict::Kind;

use super::subject::PortId;

/// The state of a PCIe link.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct PcieLink {
    /// Gigatransfers a second.
    pub gts: f64,
    pub lanes: u32,
}

impl PcieLink {
    /// `None` for the values that virtual functions and sleeping devices show.
    pub fn new(gts: f64, lanes: u32) -> Option<Self> {
        ((2.5..=256.0).contains(&gts) && (1..=32).contains(&lanes)).then_some(Self { gts, lanes })
    }

    pub(crate) fn of_generation(generation: u32, lanes: u32) -> Option<Self> {
        Self::new(pcie::gigatransfers(generation)?, lanes)
    }

    /// Its nominal peak in GB/s one way.
    pub fn gbps(self) -> f64 {
        pcie::gbps(self.gts, self.lanes).unwrap_or(0.0)
    }

    pub fn faster(self, other: Self) -> Self {
        if other.gbps() > self.gbps() { other } else { self }
    }
}

impl std::str::FromStr for PcieLink {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let (gts, lanes) = text.split_once(" GT/s x").ok_or(())?;
        Self::new(gts.parse().map_err(drop)?, lanes.parse().map_err(drop)?).ok_or(())
    }
}

impl fmt::Display for PcieLink {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} GT/s x{}", self.gts, self.lanes)
    }
}

/// The name of NVML's count of memory errors, which starts at 0 when the driver is loaded.
pub const NVML_ECC: &str = "ECC";

/// The name of a port's count of the times that its link went down.
pub const DOWNS: &str = "link_downed";

/// Error counts by the counter's name.
pub type Counts = BTreeMap<String, u64>;

/// How much a fault counts unless the site says otherwise.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Harmless,
    Warn,
    Fail,
    /// Wrong data, an uncorrectable error, or a GPU off the bus.
    Damage,
}

impl From<Impact> for Severity {
    fn from(impact: Impact) -> Self {
        match impact {
            Impact::Harmless => Self::Harmless,
            Impact::Recoverable => Self::Warn,
            Impact::Fatal => Self::Fail,
            Impact::Damaging => Self::Damage,
        }
    }
}

/// Something that happened to a part, or a state that it is in.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fault {
    pub kind: Kind,
    /// Its finer name, or nothing.
    pub code: String,
    pub severity: Severity,
    /// It follows the part's name.
    pub text: String,
}

impl Fault {
    pub fn new(kind: Kind, code: &str, severity: Severity, text: impl Into<String>) -> Self {
        Self { kind, code: code.to_owned(), severity, text: text.into() }
    }
}

/// A line of the kernel's log.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Logged {
    pub sequence: u64,
    /// `None` for the whole node.
    pub gpu: Option<PciAddress>,
    pub fault: Fault,
}

/// A process that has a GPU open.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Holder {
    pub pid: u32,
    pub name: String,
    pub job: u32,
}

/// One GPU at one moment. What could not be read is absent, never zero.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Reading {
    pub uncorrectable: Counts,
    pub corrected: Counts,
    /// NVML's count of uncorrectable memory errors since the GPU was made.
    pub lifetime_ecc: Option<u64>,
    /// States that last until a reset or a repair.
    pub conditions: Vec<Fault>,
    /// The error by which the driver says that it has lost the GPU.
    pub lost: Option<String>,
    /// The best that both ends of each PCIe link above it support.
    pub pcie_capacity: Option<PcieLink>,
    /// Whether the PCI tree shows the other end.
    pub has_pcie_port: bool,
    /// How many of its NVLinks are up.
    pub nvlinks: Option<u32>,
    /// How many of them lead straight to each other GPU.
    pub nvlinks_to: Option<Vec<(PciAddress, u32)>>,
    /// Whether the fabric manager has yet to register it.
    pub awaits_fabric: bool,
    /// Whether another process works on it.
    pub in_use: bool,
    /// The processes of Slurm's jobs that have it open.
    pub holders: Vec<Holder>,
    /// Whether it takes one process at a time.
    pub exclusive: bool,
}

/// A port of an RDMA or Slingshot adapter at one moment.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PortReading {
    pub id: PortId,
    /// Such as `mlx5_0:1`.
    pub name: String,
    pub up: bool,
    pub mbits: Option<u32>,
    /// Ports are alike if this is equal.
    pub class: String,
    pub is_infiniband: bool,
    /// Its counts of errors, and under [`DOWNS`] how often its link has gone down.
    pub errors: Counts,
    /// Its adapter's PCIe link, and the best that both ends support.
    pub pcie: Option<(PcieLink, PcieLink)>,
}

/// What the PCI tree says of the node, whatever the drivers do.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Board {
    /// How many GPUs are on the bus.
    pub gpus: usize,
    /// Those that no driver has taken.
    pub driverless: Vec<PciAddress>,
    pub has_nvswitches: bool,
    /// Whether the site has switched NVLink off in the driver.
    pub nvlink_is_off: bool,
}

/// The node at one moment.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Readings {
    pub boot: String,
    /// When the reading began and ended, by a clock that all processes of this boot share.
    pub taken: Range<Duration>,
    /// The seconds since the boot.
    pub uptime: Option<f64>,
    /// The latest line of each kind in the kernel's log, in their order.
    pub logged: Vec<Logged>,
    pub gpus: BTreeMap<GpuIndex, Reading>,
    /// `None` if it could not be read.
    pub board: Option<Board>,
    pub ports: Vec<PortReading>,
    /// The ports that reach no other node. An older baseline may have them.
    pub management_ports: Vec<PortId>,
    /// Whether there is no other port, whose state could not be read.
    pub has_all_ports: bool,
    /// What could not be looked at.
    pub unread: Vec<String>,
}

impl Readings {
    /// Whether the node booted so lately that the fabric manager and the subnet manager may still be
    /// at work.
    pub fn is_starting(&self) -> bool {
        self.uptime.is_some_and(|seconds| seconds < 600.0)
    }

    /// Adds what a later source has read.
    pub fn add(&mut self, more: Self) {
        self.taken.end = more.taken.end;
        self.logged.extend(more.logged);
        self.board = self.board.take().or(more.board);
        self.ports.extend(more.ports);
        self.management_ports.extend(more.management_ports);
        self.has_all_ports |= more.has_all_ports;
        self.unread.extend(more.unread);
        for (gpu, mut more) in more.gpus {
            let known = self.gpus.remove(&gpu).unwrap_or_default();
            more.uncorrectable.extend(known.uncorrectable);
            more.corrected.extend(known.corrected);
            more.holders.extend(known.holders);
            more.in_use |= known.in_use;
            more.has_pcie_port |= known.has_pcie_port;
            more.pcie_capacity =
                known.pcie_capacity.or(more.pcie_capacity.filter(|_| more.has_pcie_port));
            self.gpus.insert(gpu, more);
        }
    }
}

/// Where a single reading comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Source {
    /// The files of a GPU and of the bridges above it.
    Sysfs,
    /// The kernel's log.
    Log,
    Nvml,
    /// The files of the network adapters, and the PCI tree.
    Adapter,
}

/// How a single reading went.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase", tag = "status", content = "text")]
pub enum Answer {
    Value(String),
    /// The device or its driver has no such thing.
    Unsupported,
    /// This user may not read it.
    Denied(String),
    Error(String),
}

/// A single reading.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Item {
    pub source: Source,
    pub name: String,
    pub gpu: Option<GpuIndex>,
    pub answer: Answer,
}

impl Reading {
    pub fn uncorrectable(&mut self, name: impl Into<String>, count: Option<u64>) {
        self.uncorrectable.extend(count.map(|count| (name.into(), count)));
    }

    pub fn corrected(&mut self, name: impl Into<String>, count: Option<u64>) {
        self.corrected.extend(count.map(|count| (name.into(), count)));
    }
}
