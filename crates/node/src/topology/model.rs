//! The types that describe a node.

use std::fmt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::adapters::Adapter;
use super::{PciAddress, Vendor};
use crate::idset::IdSet;

/// A GPU's place in the runtime's order on the whole node, before any cgroup or variable hides some.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct GpuIndex(pub usize);

impl fmt::Display for GpuIndex {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// One device as the runtime counts them: a whole GPU, a compute partition or a MIG instance.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Gpu {
    /// Its place in [`Topology::gpus`].
    pub index: GpuIndex,
    /// Its maker.
    pub vendor: Vendor,
    /// The package's address, which its partitions share.
    pub pci: Option<PciAddress>,
    /// The nearest NUMA node's id.
    pub numa: Option<u32>,
    /// The nearest CPUs, which may be fewer than those of its NUMA node. Empty if unknown.
    pub cpus: IdSet,
    /// The device file by which a cgroup grants or hides it. For a MIG instance, its capability file.
    pub device: Option<PathBuf>,
    /// The runtime's name for it: `GPU-...` or `MIG-...`.
    pub uuid: Option<String>,
    /// The product's name.
    pub model: Option<String>,
    /// The instruction set: `gfx90a`, `sm_90`.
    pub arch: Option<String>,
    /// The name of the nearest network adapter, leaving out those whose ports are down or slow.
    pub nic: Option<String>,
    /// The peak rate of its link to the host, in GB/s one way.
    pub host_gbps: Option<f64>,
    /// Whether a device cgroup hid it from the process that read the node. It then holds its
    /// index, and little else is known of it.
    pub hidden: bool,
}

impl Gpu {
    /// A GPU of which only the maker is known. It gets its index when the node is complete.
    pub(super) fn unknown(vendor: Vendor) -> Self {
        Self {
            index: GpuIndex(0),
            vendor,
            pci: None,
            numa: None,
            cpus: IdSet::new(),
            device: None,
            uuid: None,
            model: None,
            arch: None,
            nic: None,
            host_gbps: None,
            hidden: false,
        }
    }
}

/// A NUMA node.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct NumaNode {
    /// Linux's number for it. Numbers may be skipped.
    pub id: u32,
    /// Its CPUs. Empty if it has none, or they are unknown.
    pub cpus: IdSet,
    /// The socket that holds it.
    pub socket: Option<u32>,
    /// Whether it is known to have memory and no CPUs, as a GH200's GPU memory does.
    #[doc(hidden)]
    pub memory_only: bool,
    /// Whether it is known to have CPUs and no memory.
    #[doc(hidden)]
    pub memoryless: bool,
    /// For such a node, the nearest that has memory, if a source has the distances.
    pub(super) nearest_memory: Option<u32>,
}

impl NumaNode {
    pub(super) fn numbered(id: u32) -> Self {
        Self {
            id,
            cpus: IdSet::new(),
            socket: None,
            memory_only: false,
            memoryless: false,
            nearest_memory: None,
        }
    }
}

/// What carries the data between two GPUs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum LinkKind {
    /// They are partitions of one package.
    Package,
    /// AMD's Infinity Fabric.
    Xgmi,
    /// NVLink from one to the other.
    Nvlink,
    /// NVLink through switches.
    Nvswitch,
    /// PCI Express.
    Pcie,
    /// Nothing is recorded.
    Unknown,
}

/// The connection of a pair of GPUs, the same in both directions.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Link {
    /// What carries it.
    pub kind: LinkKind,
    /// Whether the pair is wired together, or to one NVSwitch fabric. Not so for XGMI that is
    /// routed through other GPUs, for PCIe, or where nothing is recorded.
    pub direct: bool,
    /// The bandwidth in GB/s one way. Always above zero.
    pub gbps: f64,
    /// How many XGMI links or NVLinks run side by side, where that is known.
    pub width: Option<u32>,
}

/// A node.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Topology {
    pub(super) numa: Vec<NumaNode>,
    pub(super) cores: Vec<IdSet>,
    pub(super) l3_caches: Vec<IdSet>,
    pub(super) slow_cpus: IdSet,
    pub(super) gpus: Vec<Gpu>,
    pub(super) adapters: Vec<Adapter>,
    /// The full matrix, row by row.
    pub(super) links: Vec<Link>,
    pub(super) notes: Vec<String>,
}

impl Topology {
    /// The GPUs in the runtime's order.
    pub fn gpus(&self) -> &[Gpu] {
        &self.gpus
    }

    /// One GPU.
    ///
    /// # Panics
    /// If the node has no such GPU.
    pub fn gpu(&self, index: GpuIndex) -> &Gpu {
        &self.gpus[index.0]
    }

    /// The NUMA nodes, by rising id.
    pub fn numa(&self) -> &[NumaNode] {
        &self.numa
    }

    /// The NUMA node whose memory serves the CPUs of this one: itself, or else the nearest that has
    /// memory. One that has only memory may be a GPU's, and is the last choice.
    #[doc(hidden)]
    pub fn memory_node(&self, id: u32) -> Option<u32> {
        let home = self.numa.iter().find(|node| node.id == id)?;
        if !home.memoryless {
            return Some(id);
        }
        let has_memory =
            |node: &&NumaNode| node.memory_only || !node.memoryless && !node.cpus.is_empty();
        let distance = |node: &&NumaNode| {
            let is_recorded = home.nearest_memory == Some(node.id);
            (!is_recorded, node.memory_only, node.socket != home.socket, node.id.abs_diff(id))
        };
        self.numa.iter().filter(has_memory).min_by_key(distance).map(|node| node.id)
    }

    /// The CPUs of a hybrid processor's slow cores.
    #[doc(hidden)]
    pub fn slow_cpus(&self) -> &IdSet {
        &self.slow_cpus
    }

    /// The CPUs (threads) of each core, by rising first CPU. Empty if unknown.
    pub fn cores(&self) -> &[IdSet] {
        &self.cores
    }

    /// The CPUs of each L3 cache, by rising first CPU. Empty if unknown.
    #[doc(hidden)]
    pub fn l3_caches(&self) -> &[IdSet] {
        &self.l3_caches
    }

    /// The connection between two GPUs. That of a GPU to itself is of kind [`LinkKind::Package`].
    ///
    /// # Panics
    /// If the node has no such GPU.
    pub fn link(&self, a: GpuIndex, b: GpuIndex) -> &Link {
        let count = self.gpus.len();
        &self.links[a.0 * count..][..count][b.0]
    }

    /// Whether two GPUs are one, or partitions of one package.
    pub fn same_package(&self, a: GpuIndex, b: GpuIndex) -> bool {
        self.link(a, b).kind == LinkKind::Package
    }

    /// What the sources lacked or got wrong, a sentence each.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }
}
