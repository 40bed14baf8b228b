//! What drivers and the kernel say of the node, beside what the transfers show.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use topobind_node::topology::{GpuIndex, PciAddress, pcie};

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

impl fmt::Display for PcieLink {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} GT/s x{}", self.gts, self.lanes)
    }
}

/// The name of NVML's count of memory errors, which starts at 0 when the driver is loaded.
pub const NVML_ECC: &str = "ECC";

/// Error counts by the counter's name.
pub type Counts = BTreeMap<String, u64>;

/// How much an error counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Note,
    Warn,
    Fail,
}

/// Something that happened to a GPU, or a state that it is in.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Event {
    pub severity: Severity,
    /// It follows the GPU's name.
    pub text: String,
}

/// One GPU at one moment. What could not be read is absent, never zero.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Reading {
    pub uncorrectable: Counts,
    pub corrected: Counts,
    /// From the kernel's log: the latest event of each kind, with its sequence number.
    pub logged: Option<Vec<(u64, Event)>>,
    /// States that last until a reset or a repair.
    pub conditions: Vec<Event>,
    /// The error by which the driver says that it has lost the GPU.
    pub lost: Option<String>,
    /// How many of its NVLinks are up.
    pub nvlinks: Option<u32>,
    /// How many of them lead straight to each other GPU.
    pub nvlinks_to: Option<Vec<(PciAddress, u32)>>,
    /// Why it is not part of the NVSwitch fabric.
    pub fabric: Option<String>,
    /// Whether another process works on it.
    pub in_use: bool,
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
    /// How often its link has gone down.
    pub downs: Option<u64>,
}

/// The node at one moment.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Readings {
    pub boot: String,
    /// When the reading began, by a clock that all processes of this boot share.
    pub taken: Duration,
    /// Whether the node booted so lately that its daemons and ports may not be up yet.
    pub starting: bool,
    pub gpus: BTreeMap<GpuIndex, Reading>,
    pub ports: Vec<PortReading>,
    /// The ports that reach no other node. An older baseline may have them.
    pub management_ports: Vec<PortId>,
    /// Whether there may be more ports, whose state could not be read.
    pub lacks_ports: bool,
    /// What could not be looked at.
    pub unread: Vec<String>,
}

/// Where a single reading comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Source {
    /// The files of a GPU and of the bridges above it.
    Sysfs,
    /// The kernel's log.
    Log,
    Nvml,
    /// The files of a network adapter.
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

/// The counters that were read both times and rose, each with its rise.
pub fn rises<'a>(before: &Counts, after: &'a Counts) -> Vec<(&'a str, u64)> {
    let rise = |(name, now): (&'a String, &u64)| {
        Some((name.as_str(), now.checked_sub(*before.get(name)?).filter(|rise| *rise > 0)?))
    };
    after.iter().filter_map(rise).collect()
}
