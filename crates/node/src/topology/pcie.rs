//! Distances in the PCI tree: between GPUs, and from a GPU to the network adapters.

use serde::{Deserialize, Serialize};

use super::PciAddress;

/// How far apart two PCI devices are, nearest first. NVIDIA's names are in brackets.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::EnumCount,
)]
pub enum Distance {
    /// On one switch (PIX).
    #[serde(rename = "pix")]
    Switch,
    /// Over several switches (PXB).
    #[serde(rename = "pxb")]
    Switches,
    /// Through a host bridge (PHB).
    #[serde(rename = "phb")]
    HostBridge,
    /// Between the host bridges of a NUMA node (NODE).
    #[serde(rename = "node")]
    HostBridges,
    /// Between NUMA nodes (SYS).
    #[serde(rename = "sys")]
    NumaNodes,
}

impl Distance {
    /// The share of the slot's rate that a pair gets.
    pub fn share(self) -> f64 {
        match self {
            Self::Switch => 1.0,
            Self::Switches => 0.9,
            Self::HostBridge => 0.8,
            Self::HostBridges => 0.7,
            Self::NumaNodes => 0.5,
        }
    }

    /// The distance of two devices, each given by its place and NUMA node. What is unknown is far.
    pub fn between(a: (Option<&Place>, Option<u32>), b: (Option<&Place>, Option<u32>)) -> Self {
        if let (Some(x), Some(y)) = (a.0, b.0) {
            if !x.switches.is_empty() && x.switches.first() == y.switches.first() {
                return if x.switches == y.switches { Self::Switch } else { Self::Switches };
            }
            if x.host_bridge.is_some() && x.host_bridge == y.host_bridge && a.1 == b.1 {
                return Self::HostBridge;
            }
        }
        if a.1 == b.1 { Self::HostBridges } else { Self::NumaNodes }
    }
}

/// Whether a PCI class and subclass is a GPU's: a display controller or an accelerator.
pub(super) fn is_gpu_class(class: u32) -> bool {
    matches!(class >> 8, 0x03 | 0x12)
}

/// Where a device hangs in the PCI tree.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Place {
    /// The domain and number of its root bus.
    pub host_bridge: Option<(u32, u8)>,
    /// The upstream port of each switch above it, from the root down.
    pub switches: Vec<PciAddress>,
}

impl Place {
    /// The place below a chain of bridges: a root port, then two ports for each switch.
    pub fn below(host_bridge: Option<(u32, u8)>, bridges: &[PciAddress]) -> Self {
        Self { host_bridge, switches: bridges.iter().skip(1).step_by(2).copied().collect() }
    }
}

/// The gigatransfers a second of a PCIe generation.
#[cfg(feature = "cli")]
pub fn gigatransfers(generation: u32) -> Option<f64> {
    [2.5, 5.0, 8.0, 16.0, 32.0, 64.0, 128.0].get(generation.checked_sub(1)? as usize).copied()
}

/// The nominal GB/s one way of a PCIe link: 16 for sixteen lanes at 8 GT/s.
pub fn gbps(gigatransfers: f64, lanes: u32) -> Option<f64> {
    // The first two generations spend a fifth of their bits on the line code.
    let payload = if gigatransfers < 8.0 { 0.8 } else { 1.0 };
    let sane = (1.0..=1024.0).contains(&gigatransfers) && (1..=64).contains(&lanes);
    sane.then(|| gigatransfers * payload * f64::from(lanes) / 8.0)
}

/// The same from Linux's words, such as `16.0 GT/s PCIe` and `16`.
pub fn gbps_of_text(speed: &str, lanes: &str) -> Option<f64> {
    gbps(speed.split_whitespace().next()?.parse().ok()?, lanes.trim().parse().ok()?)
}

/// The same from hwloc's figure, which from 8 GT/s on is less the line code's 2 bits in 130.
pub fn gbps_of_payload(payload: f64) -> Option<f64> {
    if !(0.1..1e4).contains(&payload) {
        return None;
    }
    let nominal = payload * 130.0 / 128.0;
    Some(if (nominal - nominal.round()).abs() < 0.001 { nominal.round() } else { payload })
}

/// The lesser of two rates, of which either may be unknown.
pub fn slower(a: Option<f64>, b: Option<f64>) -> Option<f64> {
    a.into_iter().chain(b).reduce(f64::min)
}
