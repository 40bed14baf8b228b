//! Network adapters, and which of their ports can carry a job's traffic.

mod network;

use serde::{Deserialize, Serialize};

pub use self::network::{Candidate, JobNetwork};
pub(super) use self::network::{assign, follows_from_rule};
use super::pcie::Distance;
use super::{GpuIndex, PciAddress, Topology};

/// The PCI vendor of Slingshot adapters, which show no RDMA device.
pub(super) const CRAY: u32 = 0x17db;

/// Which libraries can drive an adapter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum AdapterKind {
    /// It has a device in `/sys/class/infiniband`: InfiniBand, RoCE, Omni-Path or EFA.
    Rdma,
    /// HPE's Cassini, which libfabric's `cxi` provider drives.
    Slingshot,
    /// It looks like an RDMA adapter and reaches no other node: the bridge through which an HGX
    /// board's NVSwitches are managed, or the `smi` device of a ConnectX-8.
    Management,
    /// A plain network interface, or an adapter of unknown kind.
    Other,
}

/// Whether a port carries traffic. One that waits for a subnet manager is down.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum PortState {
    /// It carries traffic.
    Active,
    /// It has no link, or is not yet set up.
    Down,
}

impl PortState {
    /// From InfiniBand's number for the state. 4 is ACTIVE, and 5 is ACTIVE_DEFER.
    pub(super) fn from_infiniband(state: &str) -> Option<Self> {
        match state.split(':').next()?.trim() {
            "4" | "5" => Some(Self::Active),
            "1" | "2" | "3" => Some(Self::Down),
            _ => None,
        }
    }
}

/// The network that an RDMA port belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LinkLayer {
    /// InfiniBand, or Omni-Path.
    Infiniband,
    /// Ethernet, with RoCE or iWARP.
    Ethernet,
}

impl LinkLayer {
    /// That of an RDMA device's ports, from the class and subclass of its PCI function.
    #[cfg(feature = "readers")]
    pub(super) fn of_pci_class(class: u32) -> Option<Self> {
        match class {
            0x0200 => Some(Self::Ethernet),
            0x0207 => Some(Self::Infiniband),
            _ => None,
        }
    }
}

/// A network that joins nodes. Ports on different ones cannot reach each other. Of two with the
/// same bandwidth, a job gets the one that comes first here.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fabric {
    /// InfiniBand, or Omni-Path.
    Infiniband,
    /// HPE's Slingshot.
    Slingshot,
    /// RoCE or iWARP.
    Ethernet,
    /// RDMA with no recorded link layer, as EFA has none.
    OtherRdma,
}

/// One port of an adapter. What no source records is `None`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Port {
    /// Its number, from 1, as in `mlx5_0:1`.
    pub number: u32,
    /// Whether it carries traffic.
    pub state: Option<PortState>,
    /// Its rate in megabits a second.
    pub mbits: Option<u32>,
    /// What it speaks, if it is an RDMA port.
    pub link_layer: Option<LinkLayer>,
}

impl Port {
    pub(super) fn numbered(number: u32) -> Self {
        Self { number, state: None, mbits: None, link_layer: None }
    }
}

/// A network adapter: one RDMA device, or one network interface.
#[derive(Clone, Debug, PartialEq)]
pub struct Adapter {
    /// The name that [`Gpu::nic`] uses: `mlx5_0`, `hsn2`.
    pub name: String,
    /// Which libraries can drive it.
    pub kind: AdapterKind,
    /// libfabric's name for a Slingshot adapter: `cxi2`.
    pub cxi: Option<String>,
    /// Its PCI function's address.
    pub pci: Option<PciAddress>,
    /// The nearest NUMA node's id.
    pub numa: Option<u32>,
    /// As sysfs writes it: `0c42:a103:0065:1a2b`.
    pub node_guid: Option<String>,
    /// The GUID that all functions of its card share.
    pub sys_image_guid: Option<String>,
    /// The address of its network interface, if it has no RDMA device.
    pub mac: Option<String>,
    /// The peak rate of its PCIe slot in GB/s one way.
    pub slot_gbps: Option<f64>,
    /// By rising number. Empty if unknown.
    pub ports: Vec<Port>,
    /// The distance to each GPU, by the GPU's index.
    pub(super) distances: Vec<Option<Distance>>,
}

impl Adapter {
    /// An adapter of which only the name and the kind are known.
    pub(super) fn new(name: &str, kind: AdapterKind) -> Self {
        let is_smi = kind == AdapterKind::Rdma && name.starts_with("smi");
        let kind = if is_smi { AdapterKind::Management } else { kind };
        // Slingshot's driver gives hsn2, or hsi2, to the card that is cxi2.
        let number = ["cxi", "hsn", "hsi"].iter().find_map(|prefix| name.strip_prefix(prefix));
        let cxi = match (kind, number.map(str::parse::<u32>)) {
            (AdapterKind::Slingshot, Some(Ok(number))) => Some(format!("cxi{number}")),
            _ => None,
        };
        Self {
            name: name.to_owned(),
            kind,
            cxi,
            pci: None,
            numa: None,
            node_guid: None,
            sys_image_guid: None,
            mac: None,
            slot_gbps: None,
            ports: Vec::new(),
            distances: Vec::new(),
        }
    }

    /// An adapter whose kind only its name can tell.
    pub(super) fn named(name: &str) -> Self {
        const RDMA_DRIVERS: [&str; 11] = [
            "mlx4_", "mlx5_", "ibp", "rocep", "rdmap", "hfi1_", "bnxt_re", "irdma", "ionic_",
            "efa_", "qedr",
        ];
        let starts = |prefixes: &[&str]| prefixes.iter().any(|prefix| name.starts_with(prefix));
        let kind = if starts(&RDMA_DRIVERS) {
            AdapterKind::Rdma
        } else if starts(&["cxi", "hsn", "hsi"]) {
            AdapterKind::Slingshot
        } else {
            AdapterKind::Other
        };
        Self::new(name, kind)
    }

    /// How far it is from a GPU in the PCI tree, if a source says.
    pub fn distance(&self, gpu: GpuIndex) -> Option<Distance> {
        self.distances.get(gpu.0).copied().flatten()
    }

    /// Whether its ports lie on a fabric. Only such ports are given to ranks, or judged by the
    /// health check.
    pub fn is_on_fabric(&self) -> bool {
        matches!(self.kind, AdapterKind::Rdma | AdapterKind::Slingshot)
    }

    /// The fabric of one of its ports.
    pub fn fabric(&self, port: &Port) -> Option<Fabric> {
        // udev names an RDMA device after its link layer.
        let by_name = || match &self.name {
            name if name.starts_with("ib") => Some(LinkLayer::Infiniband),
            name if name.starts_with("roce") => Some(LinkLayer::Ethernet),
            _ => None,
        };
        self.is_on_fabric().then(|| match port.link_layer.or_else(by_name) {
            _ if self.kind == AdapterKind::Slingshot => Fabric::Slingshot,
            Some(LinkLayer::Infiniband) => Fabric::Infiniband,
            Some(LinkLayer::Ethernet) => Fabric::Ethernet,
            None => Fabric::OtherRdma,
        })
    }

    /// Whether it has ports, and all of them are down.
    pub fn is_down(&self) -> bool {
        !self.ports.is_empty() && self.ports.iter().all(|port| port.state == Some(PortState::Down))
    }

    /// Fills what is unknown, distances apart, from another source's account of the same adapter.
    pub(super) fn fill(&mut self, more: Self) {
        // Only sysfs can tell the NVSwitches' bridge from an adapter.
        if self.kind == AdapterKind::Other || more.kind == AdapterKind::Management {
            self.kind = more.kind;
        }
        self.cxi = self.cxi.take().or(more.cxi);
        self.pci = self.pci.or(more.pci);
        self.numa = self.numa.or(more.numa);
        self.node_guid = self.node_guid.take().or(more.node_guid);
        self.sys_image_guid = self.sys_image_guid.take().or(more.sys_image_guid);
        self.mac = self.mac.take().or(more.mac);
        self.slot_gbps = self.slot_gbps.or(more.slot_gbps);
        for port in more.ports {
            match self.ports.binary_search_by_key(&port.number, |known| known.number) {
                Ok(at) => {
                    let known = &mut self.ports[at];
                    known.state = known.state.or(port.state);
                    known.mbits = known.mbits.or(port.mbits);
                    known.link_layer = known.link_layer.or(port.link_layer);
                }
                Err(at) if self.ports.len() < super::limits::PORTS => self.ports.insert(at, port),
                Err(_) => {}
            }
        }
    }
}

#[doc(hidden)]
impl Topology {
    /// The network adapters, by name, with `mlx5_2` before `mlx5_10`.
    pub fn adapters(&self) -> &[Adapter] {
        &self.adapters
    }

    /// The ports among those `allowed` that can carry a job's traffic.
    pub fn job_network(&self, allowed: impl Fn(&Adapter, &Port) -> bool) -> JobNetwork<'_> {
        JobNetwork::new(&self.adapters, allowed)
    }

    /// Those of them that serve a GPU equally well: see [`JobNetwork::candidates`].
    pub fn candidate_ports(
        &self,
        gpu: GpuIndex,
        allowed: impl Fn(&Adapter, &Port) -> bool,
    ) -> Vec<Candidate> {
        self.job_network(allowed).candidates(self.gpu(gpu))
    }
}
