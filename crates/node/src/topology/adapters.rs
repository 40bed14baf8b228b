//! Network adapters, and the rule by which a GPU gets one.

use serde::{Deserialize, Serialize};
use strum::EnumCount;

use super::pcie::Distance;
use super::{Gpu, GpuIndex, PciAddress, Topology};

/// A port is much slower than another if it has less than this share of the other's rate.
const SLOW_SHARE: f64 = 0.75;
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

    /// Whether it has ports, and all of them are down.
    pub fn is_down(&self) -> bool {
        !self.ports.is_empty() && self.ports.iter().all(|port| port.state == Some(PortState::Down))
    }

    /// Fills what is unknown, distances apart, from another source's account of the same adapter.
    pub(super) fn fill(&mut self, more: Self) {
        if self.kind == AdapterKind::Other {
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

/// A port that a GPU may use.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Candidate {
    /// The adapter's place in [`Topology::adapters`].
    pub adapter: usize,
    /// Port 1, with nothing else known, if no source records the adapter's ports.
    pub port: Port,
    /// `None` if a snapshot names the adapter for the GPU and says no more.
    pub distance: Option<Distance>,
}

/// The allowed ports that are neither down nor much slower than an equally near one.
fn usable_ports(
    adapters: &[Adapter],
    gpu: GpuIndex,
    allowed: &impl Fn(&Adapter, &Port) -> bool,
) -> Vec<Candidate> {
    let unrecorded = [Port::numbered(1)];
    let mut usable = Vec::new();
    for (at, adapter) in adapters.iter().enumerate() {
        let ports = if adapter.ports.is_empty() { &unrecorded } else { &adapter.ports[..] };
        for port in ports {
            if port.state != Some(PortState::Down) && allowed(adapter, port) {
                usable.push(Candidate {
                    adapter: at,
                    port: *port,
                    distance: adapter.distance(gpu),
                });
            }
        }
    }
    // A plain interface, however fast, does not rule out the cluster's fast network.
    let group = |candidate: &Candidate| {
        let is_fabric = adapters[candidate.adapter].kind != AdapterKind::Other;
        Some((candidate.distance? as usize, usize::from(is_fabric)))
    };
    let mut fastest = [[0; 2]; Distance::COUNT];
    for candidate in &usable {
        if let Some(((distance, kind), mbits)) = group(candidate).zip(candidate.port.mbits) {
            fastest[distance][kind] = fastest[distance][kind].max(mbits);
        }
    }
    usable.retain(|candidate| match group(candidate).zip(candidate.port.mbits) {
        Some(((distance, kind), mbits)) => {
            f64::from(mbits) >= SLOW_SHARE * f64::from(fastest[distance][kind])
        }
        None => true,
    });
    usable
}

/// The nearest of the usable ports, leaving out those that only serve to manage the node.
fn nearest(
    adapters: &[Adapter],
    mut usable: Vec<Candidate>,
    allowed: &impl Fn(&Adapter, &Port) -> bool,
) -> Vec<Candidate> {
    usable.retain(|candidate| candidate.distance.is_some());
    let is_allowed = |adapter: &Adapter| match &adapter.ports[..] {
        [] => allowed(adapter, &Port::numbered(1)),
        ports => ports.iter().any(|port| allowed(adapter, port)),
    };
    let slot = |candidate: &Candidate| adapters[candidate.adapter].slot_gbps;
    if adapters.iter().any(|adapter| adapter.kind != AdapterKind::Other && is_allowed(adapter)) {
        usable.retain(|candidate| adapters[candidate.adapter].kind != AdapterKind::Other);
    } else if let Some(best) = usable.iter().filter_map(slot).reduce(f64::max) {
        usable.retain(|candidate| slot(candidate).is_some_and(|gbps| gbps >= best / 2.0));
    }
    let least = usable.iter().map(|candidate| candidate.distance).min();
    usable.retain(|candidate| Some(candidate.distance) == least);
    usable
}

/// Whether the rule would give a GPU the adapter that it names, which is then no fact of its own.
pub(super) fn follows_from_rule(adapters: &[Adapter], gpu: GpuIndex, name: &str) -> bool {
    let all = |_: &Adapter, _: &Port| true;
    let ports = nearest(adapters, usable_ports(adapters, gpu, &all), &all);
    ports.iter().any(|candidate| adapters[candidate.adapter].name == name)
}

/// Sets each [`Gpu::nic`] to the least used of the GPU's candidates. A name that a source gave
/// stays unless its adapter has no usable port. Partitions get their package's adapter.
pub(super) fn assign(adapters: &[Adapter], gpus: &mut [Gpu]) {
    let all = |_: &Adapter, _: &Port| true;
    let mut users = vec![0; adapters.len()];
    for at in 0..gpus.len() {
        let (earlier, rest) = gpus.split_at_mut(at);
        let gpu = &mut rest[0];
        let usable = usable_ports(adapters, gpu.index, &all);
        let find = |ports: &[Candidate], nic: &Option<String>| {
            let mut places = ports.iter().map(|candidate| candidate.adapter);
            places.find(|adapter| Some(&adapters[*adapter].name) == nic.as_ref())
        };
        let sibling = earlier.iter().find(|other| gpu.pci.is_some() && other.pci == gpu.pci);
        let chosen = find(&usable, &gpu.nic).or_else(|| {
            let ports = nearest(adapters, usable, &all);
            let least_used =
                ports.iter().map(|candidate| candidate.adapter).min_by_key(|at| users[*at]);
            sibling.and_then(|sibling| find(&ports, &sibling.nic)).or(least_used)
        });
        if let (Some(adapter), None) = (chosen, sibling) {
            users[adapter] += 1;
        }
        gpu.nic = chosen.map(|adapter| adapters[adapter].name.clone());
    }
}

#[doc(hidden)]
impl Topology {
    /// The network adapters, by name, with `mlx5_2` before `mlx5_10`.
    pub fn adapters(&self) -> &[Adapter] {
        &self.adapters
    }

    /// The ports among those `allowed` that serve a GPU equally well, in the adapters' order.
    ///
    /// A port that is down, or much slower than an equally near one, is never among them. Of the
    /// others they are the nearest, and they are RDMA or Slingshot ports if the node has any. If a
    /// snapshot names another adapter for the GPU, they are that adapter's ports.
    pub fn candidate_ports(
        &self,
        gpu: GpuIndex,
        allowed: impl Fn(&Adapter, &Port) -> bool,
    ) -> Vec<Candidate> {
        let nic = self.gpu(gpu).nic.as_ref();
        let is_named = |candidate: &Candidate| Some(&self.adapters[candidate.adapter].name) == nic;
        let usable = usable_ports(&self.adapters, gpu, &allowed);
        let named: Vec<Candidate> = usable.iter().copied().filter(is_named).collect();
        let ports = nearest(&self.adapters, usable, &allowed);
        if named.is_empty() || ports.iter().any(is_named) { ports } else { named }
    }
}
