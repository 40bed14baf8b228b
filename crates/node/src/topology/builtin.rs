//! Well-known machines, for planning and for trying the plugin without GPUs.
//!
//! The links are those that the vendors and sites publish. `docs/topology.md` says which other
//! parts are only typical.

use std::ops::Range;

use super::adapters::{Adapter, Port};
use super::facts::{Claim, Facts, GpuFacts, pairs};
use super::pcie::Distance;
use super::{Error, LinkKind, PciAddress, Topology, Vendor, vendor};
use crate::idset::IdSet;

/// The names that [`Topology::builtin`] knows.
pub const BUILTIN_NAMES: &[&str] =
    &["mi250x", "mi300x", "mi300x-cpx", "dgx1", "dgx-h100", "dgx-b200", "gh200-4", "gb200-4"];

impl Topology {
    /// One of the machines in [`BUILTIN_NAMES`].
    pub fn builtin(name: &str) -> Option<Self> {
        facts(name)?.resolve().ok()
    }
}

pub(super) fn facts(name: &str) -> Option<Facts> {
    let facts = match name {
        "mi250x" => mi250x(),
        "mi300x" => mi300x(1),
        "mi300x-cpx" => mi300x(8),
        "dgx1" => dgx1(),
        "dgx-h100" => dgx(vendor::H100, [0, 3, 4, 5, 6, 9, 10, 11]),
        "dgx-b200" => dgx(vendor::B200, [4, 7, 8, 9, 10, 13, 14, 15]),
        "gh200-4" => gh200(),
        "gb200-4" => gb200(),
        _ => return None,
    };
    facts.ok()
}

/// CPUs as Linux numbers them on x86: every core's first thread, then every core's second.
struct Host {
    sockets: u32,
    numa_nodes: u32,
    l3_caches: u32,
    cores: u32,
    threads: u32,
}

impl Host {
    fn threads(&self, cores: Range<u32>) -> IdSet {
        cores.flat_map(|core| (0..self.threads).map(move |it| core + it * self.cores)).collect()
    }

    fn with(&self, gpus: impl Iterator<Item = GpuFacts>) -> Result<Facts, Error> {
        let mut facts = Facts::new(gpus.collect())?;
        let size = self.cores / self.numa_nodes;
        for id in 0..self.numa_nodes {
            let node = facts.numa_node(id)?;
            node.cpus = self.threads(id * size..(id + 1) * size);
            node.socket = Some(id * self.sockets / self.numa_nodes);
        }
        facts.cores = (0..self.cores).map(|core| self.threads(core..core + 1)).collect();
        let size = self.cores / self.l3_caches;
        facts.l3_caches =
            (0..self.l3_caches).map(|l3| self.threads(l3 * size..(l3 + 1) * size)).collect();
        for (index, facts) in facts.gpus.iter_mut().enumerate() {
            let driver = &facts.gpu.vendor.info().driver;
            facts.gpu.device = Some(driver.device_file(driver.first_minor + index as u32));
        }
        Ok(facts)
    }
}

fn gpu(product: (Vendor, u32), bus: u8, numa: usize, slot_gbps: f64) -> GpuFacts {
    let mut facts = GpuFacts::of_product(product.0, product.1);
    facts.gpu.pci = Some(PciAddress { domain: 0, bus, device: 0, function: 0 });
    facts.gpu.numa = Some(numa as u32);
    facts.slot_gbps = Some(slot_gbps);
    facts
}

/// Adds an adapter of so many Gb/s at the distance `near` from the GPUs `beside`, whose NUMA node
/// it shares.
fn add_adapter(facts: &mut Facts, name: &str, gbits: u32, near: Distance, beside: Range<usize>) {
    let numa = facts.gpus[beside.start].gpu.numa;
    let distances = facts.gpus.iter().enumerate().map(|(index, facts)| {
        let by_numa = Distance::between((None, facts.gpu.numa), (None, numa));
        Some(if beside.contains(&index) { near } else { by_numa })
    });
    facts.adapters.push(Adapter {
        numa,
        ports: vec![Port { mbits: Some(1000 * gbits), ..Port::numbered(1) }],
        distances: distances.collect(),
        ..Adapter::named(name)
    });
}

fn wire(facts: &mut Facts, kind: LinkKind, width: u32, pairs: &[(usize, usize)]) {
    for &(a, b) in pairs {
        facts.set_both(a, b, Some(Claim::wired(kind, Some(width))));
    }
}

/// The HPE Cray EX235a node of Frontier and LUMI: four cards of two GCDs.
fn mi250x() -> Result<Facts, Error> {
    /// Each GCD's bus, and the L3 cache of eight cores that it is wired to.
    const GCDS: [(u8, u32); 8] =
        [(0xc1, 6), (0xc6, 7), (0xc9, 2), (0xce, 3), (0xd1, 0), (0xd6, 1), (0xd9, 4), (0xde, 5)];
    let host = Host { sockets: 1, numa_nodes: 4, l3_caches: 8, cores: 64, threads: 2 };
    let mut facts = host.with(GCDS.iter().map(|&(bus, l3)| {
        let mut gcd = gpu((Vendor::Amd, vendor::MI250X), bus, l3 as usize / 2, 32.0);
        gcd.gpu.cpus = host.threads(8 * l3..8 * (l3 + 1));
        gcd
    }))?;
    for card in 0..4 {
        // The adapter hangs on the card's second GCD.
        let gcd = 2 * card + 1;
        add_adapter(&mut facts, &format!("hsn{card}"), 200, Distance::HostBridge, gcd..gcd + 1);
    }
    wire(&mut facts, LinkKind::Xgmi, 4, &[(0, 1), (2, 3), (4, 5), (6, 7)]);
    wire(&mut facts, LinkKind::Xgmi, 2, &[(0, 6), (2, 4)]);
    wire(&mut facts, LinkKind::Xgmi, 1, &[(0, 2), (1, 3), (1, 5), (3, 7), (4, 6), (5, 7)]);
    facts.route_within_hives();
    Ok(facts)
}

/// Eight packages in a full mesh, each in so many partitions.
fn mi300x(partitions: usize) -> Result<Facts, Error> {
    const BUSES: [u8; 8] = [0x0c, 0x22, 0x38, 0x5c, 0x9f, 0xaf, 0xbf, 0xdf];
    let count = BUSES.len() * partitions;
    let mut facts = Host { sockets: 2, numa_nodes: 2, l3_caches: 2, cores: 112, threads: 2 }.with(
        (0..count).map(|index| {
            let package = index / partitions;
            gpu((Vendor::Amd, vendor::MI300X), BUSES[package], package / 4, 64.0)
        }),
    )?;
    for package in 0..BUSES.len() {
        let beside = package * partitions..(package + 1) * partitions;
        add_adapter(&mut facts, &format!("mlx5_{package}"), 400, Distance::Switch, beside);
    }
    let mesh: Vec<_> = pairs(count).filter(|(a, b)| a / partitions != b / partitions).collect();
    wire(&mut facts, LinkKind::Xgmi, 1, &mesh);
    Ok(facts)
}

/// The DGX-1 with V100s: a cube with two of its faces filled in.
fn dgx1() -> Result<Facts, Error> {
    const BUSES: [u8; 8] = [0x06, 0x07, 0x0a, 0x0b, 0x85, 0x86, 0x89, 0x8a];
    let mut facts = Host { sockets: 2, numa_nodes: 2, l3_caches: 2, cores: 40, threads: 2 }.with(
        (0..8).map(|index| gpu((Vendor::Nvidia, vendor::V100), BUSES[index], index / 4, 16.0)),
    )?;
    for nic in 0..4 {
        add_adapter(
            &mut facts,
            &format!("mlx5_{nic}"),
            100,
            Distance::Switch,
            2 * nic..2 * nic + 2,
        );
    }
    // Only pairs on different sockets go without an NVLink.
    pairs(8).for_each(|(a, b)| facts.set_both(a, b, Some(Claim::pcie(Distance::NumaNodes))));
    let double = [(0, 3), (0, 4), (1, 2), (1, 5), (2, 3), (4, 7), (5, 6), (6, 7)];
    let single = [(0, 1), (0, 2), (1, 3), (2, 6), (3, 7), (4, 5), (4, 6), (5, 7)];
    wire(&mut facts, LinkKind::Nvlink, 2, &double);
    wire(&mut facts, LinkKind::Nvlink, 1, &single);
    Ok(facts)
}

/// The DGX H100 and B200: eight GPUs with 18 NVLinks each to switches. `nics` are the numbers of the
/// adapters on their PCIe switches.
fn dgx(product: u32, nics: [u32; 8]) -> Result<Facts, Error> {
    const BUSES: [u8; 8] = [0x1b, 0x43, 0x52, 0x61, 0x9d, 0xc3, 0xd1, 0xdf];
    let gpus = (0..8).map(|index| gpu((Vendor::Nvidia, product), BUSES[index], index / 4, 64.0));
    let mut facts =
        Host { sockets: 2, numa_nodes: 2, l3_caches: 2, cores: 112, threads: 2 }.with(gpus)?;
    for (gpu, nic) in nics.into_iter().enumerate() {
        add_adapter(&mut facts, &format!("mlx5_{nic}"), 400, Distance::Switch, gpu..gpu + 1);
    }
    facts.join_by_switches(&[Some(Claim::wired(LinkKind::Nvswitch, Some(18))); 8]);
    Ok(facts)
}

/// Four GPUs in these PCI domains, on Grace processors of 72 cores. Each GPU's memory is a NUMA node,
/// and seven empty ones for MIG follow it. Each has an adapter of so many Gb/s.
fn grace(product: u32, sockets: u32, domains: [u32; 4], gbits: u32) -> Result<Facts, Error> {
    let host =
        Host { sockets, numa_nodes: sockets, l3_caches: sockets, cores: 72 * sockets, threads: 1 };
    let mut facts = host.with((0..4).map(|index| {
        let mut own = gpu((Vendor::Nvidia, product), 1, index * sockets as usize / 4, 64.0);
        own.gpu.pci = Some(PciAddress { domain: domains[index], bus: 1, device: 0, function: 0 });
        own
    }))?;
    for index in 0..4 {
        facts.numa_node(sockets + 8 * index as u32)?.memory_only = true;
        add_adapter(
            &mut facts,
            &format!("mlx5_{index}"),
            gbits,
            Distance::HostBridge,
            index..index + 1,
        );
    }
    Ok(facts)
}

/// Four GH200 superchips, as in JUPITER and Alps: six NVLinks between each two.
fn gh200() -> Result<Facts, Error> {
    let mut facts = grace(vendor::GH200, 4, [0x09, 0x19, 0x29, 0x39], 200)?;
    wire(&mut facts, LinkKind::Nvlink, 6, &Vec::from_iter(pairs(4)));
    Ok(facts)
}

/// A compute tray of a GB200 NVL72: two processors with two GPUs each, and 18 NVLinks from each GPU to
/// the rack's switches.
fn gb200() -> Result<Facts, Error> {
    let mut facts = grace(vendor::GB200, 2, [0x08, 0x09, 0x18, 0x19], 400)?;
    facts.join_by_switches(&[Some(Claim::wired(LinkKind::Nvswitch, Some(18))); 4]);
    Ok(facts)
}
