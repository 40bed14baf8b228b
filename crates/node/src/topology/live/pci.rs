//! The PCI tree in sysfs: switches, slot rates and network adapters.

use super::network;
use crate::sys::tree::Entry;
use crate::topology::pcie::{self, Place};
use crate::topology::{Adapter, AdapterKind, Facts, PciAddress, limits};

pub struct Device<'a> {
    pub address: PciAddress,
    /// Its class and subclass.
    pub class: u32,
    pub directory: Entry<'a>,
    host_bridge: Option<(u32, u8)>,
    /// The bridges above it, from the root down.
    bridges: Vec<(PciAddress, Entry<'a>)>,
}

pub struct Bus<'a> {
    pub devices: Vec<Device<'a>>,
}

/// The root bus that a directory such as `pci0000:c0` stands for.
fn root_bus(name: &str) -> Option<(u32, u8)> {
    let (domain, bus) = name.strip_prefix("pci")?.split_once(':')?;
    Some((u32::from_str_radix(domain, 16).ok()?, u8::from_str_radix(bus, 16).ok()?))
}

impl<'a> Device<'a> {
    fn open(root: &Entry<'a>, link: Entry<'a>, address: PciAddress) -> Self {
        let mut device =
            Self { address, class: 0, directory: link, host_bridge: None, bridges: Vec::new() };
        // A copy may have followed the link, and so lost the device's place.
        let target = device.directory.target().unwrap_or_default();
        if let Some((_, path)) = target.split_once("/devices/") {
            device.directory = root.join("sys/devices");
            for name in path.split('/').take(limits::DEPTH) {
                device.directory = device.directory.join(name);
                if let Some(bus) = root_bus(name) {
                    (device.host_bridge, device.bridges) = (Some(bus), Vec::new());
                } else if let Some(bridge) = name.parse().ok().filter(|bridge| *bridge != address) {
                    device.bridges.push((bridge, device.directory.clone()));
                }
            }
        }
        device.class = device.directory.hex("class").unwrap_or(0) >> 8;
        device
    }

    fn place(&self) -> Place {
        let bridges: Vec<PciAddress> = self.bridges.iter().map(|(address, _)| *address).collect();
        Place::below(self.host_bridge, &bridges)
    }

    /// The peak rate of the narrowest link above it. The current one drops when it is idle.
    pub fn slot_gbps(&self) -> Option<f64> {
        let peak = |directory: &Entry<'_>| {
            pcie::gbps_of_text(
                &directory.value::<String>("max_link_speed")?,
                &directory.value::<String>("max_link_width")?,
            )
        };
        let own = peak(&self.directory)?;
        let above = self.bridges.iter().filter_map(|(_, directory)| peak(directory));
        Some(above.fold(own, f64::min))
    }

    fn adapters(&self) -> Vec<(Adapter, Place)> {
        const NETWORK: u32 = 0x02;
        // A virtual function on a host belongs to some guest or container.
        if self.class >> 8 != NETWORK || self.directory.join("physfn").target().is_some() {
            return Vec::new();
        }
        let (pci, numa) = (Some(self.address), self.directory.value("numa_node"));
        let slot_gbps = self.slot_gbps();
        let placed = |adapter| (Adapter { pci, numa, slot_gbps, ..adapter }, self.place());
        network::adapters(&self.directory).into_iter().map(placed).collect()
    }
}

impl<'a> Bus<'a> {
    pub fn scan(root: &Entry<'a>) -> Self {
        let links = root.join("sys/bus/pci/devices");
        let open = |name: String| Some(Device::open(root, links.join(&name), name.parse().ok()?));
        Self { devices: links.names().into_iter().filter_map(open).collect() }
    }

    pub fn device(&self, address: PciAddress) -> Option<&Device<'a>> {
        self.devices.iter().find(|device| device.address == address)
    }

    /// The network adapters, each with its place in the tree.
    pub fn adapters(&self) -> Vec<(Adapter, Place)> {
        let mut nics: Vec<_> =
            self.devices.iter().flat_map(Device::adapters).take(limits::NICS).collect();
        // Only some functions of the NVSwitches' bridge say what it is.
        let card = |adapter: &Adapter| adapter.pci.map(|pci| PciAddress { function: 0, ..pci });
        let is_bridge = |adapter: &&Adapter| {
            let device = adapter.pci.and_then(|address| self.device(address));
            device.is_some_and(|device| network::manages_switches(&device.directory, adapter))
        };
        let bridges: Vec<_> = nics.iter().map(|nic| &nic.0).filter(is_bridge).map(card).collect();
        for (adapter, _) in nics.iter_mut().filter(|nic| bridges.contains(&card(&nic.0))) {
            adapter.kind = AdapterKind::Management;
        }
        nics
    }

    /// Adds each GPU's place, NUMA node, CPUs, and slot, and the network adapters.
    pub fn locate(&self, facts: &mut Facts) {
        for gpu in &mut facts.gpus {
            let Some(device) = gpu.gpu.pci.and_then(|address| self.device(address)) else {
                continue;
            };
            gpu.place = Some(device.place());
            gpu.slot_gbps = device.slot_gbps().or(gpu.slot_gbps);
            // Where the firmware names no NUMA node (-1), the list holds every CPU.
            let numa = device.directory.value("numa_node");
            gpu.gpu.numa = numa.or(gpu.gpu.numa);
            if numa.is_some() || gpu.gpu.numa.is_none() {
                gpu.gpu.cpus = device.directory.value("local_cpulist").unwrap_or_default();
            }
        }
        let mut nics = self.adapters();
        if let [only] = &facts.numa[..] {
            facts.gpus.iter_mut().for_each(|gpu| {
                gpu.gpu.numa = gpu.gpu.numa.or(gpu.place.as_ref().map(|_| only.id))
            });
            nics.iter_mut().for_each(|(adapter, _)| adapter.numa = Some(only.id));
        }
        facts.settle_pci_tree(nics);
    }
}
