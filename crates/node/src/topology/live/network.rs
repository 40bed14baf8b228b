//! Network adapters and their ports in sysfs.

use std::path::Path;

use crate::sys::tree::Entry;
use crate::topology::adapters::{self, Adapter, AdapterKind, CRAY, LinkLayer, Port, PortState};
use crate::topology::{Topology, limits};

/// The adapters of the PCI function in `device`: its RDMA devices, or else its first interface.
pub(super) fn adapters(device: &Entry<'_>) -> Vec<Adapter> {
    let rdma = device.join("infiniband");
    let mut found = Vec::new();
    for name in rdma.names().into_iter().take(limits::PORTS) {
        let directory = rdma.join(&name);
        found.push(Adapter {
            node_guid: directory.value("node_guid"),
            sys_image_guid: directory.value("sys_image_guid"),
            ports: rdma_ports(&directory),
            ..Adapter::new(&name, AdapterKind::Rdma)
        });
    }
    if found.is_empty() {
        found.extend(interface(device));
    }
    found
}

/// Whether the PCI function in `device`, which has this adapter, says that it manages NVSwitches.
/// Only root can read that, and slowly, so no other kind of adapter is asked.
pub(super) fn manages_switches(device: &Entry<'_>, adapter: &Adapter) -> bool {
    const MELLANOX: u32 = 0x15b3;
    const MARK: &[u8] = b"SMDL=SW_MNG";
    let has_mark = |data: Vec<u8>| data.windows(MARK.len()).any(|part| part == MARK);
    adapter.kind == AdapterKind::Rdma
        && adapter.ports.iter().all(|port| port.link_layer != Some(LinkLayer::Ethernet))
        && device.hex("vendor") == Some(MELLANOX)
        && device.join("vpd").bytes().is_ok_and(has_mark)
}

fn rdma_ports(device: &Entry<'_>) -> Vec<Port> {
    let read = |(number, port): (u32, Entry<'_>)| {
        let text = |name| port.value::<String>(name).unwrap_or_default();
        // The rate reads as "200 Gb/sec (4X HDR)".
        let gbits = text("rate").split(' ').next().and_then(|gbits| gbits.parse::<f64>().ok());
        Port {
            number,
            state: PortState::from_infiniband(&text("state")),
            mbits: gbits.map(|gbits| (gbits * 1000.0) as u32).filter(|mbits| *mbits > 0),
            link_layer: match text("link_layer").as_str() {
                "InfiniBand" => Some(LinkLayer::Infiniband),
                "Ethernet" => Some(LinkLayer::Ethernet),
                _ => None,
            },
        }
    };
    let mut ports = device.join("ports").numbered("");
    ports.dedup_by_key(|(number, _)| *number);
    ports.into_iter().take(limits::PORTS).map(read).collect()
}

fn interface(device: &Entry<'_>) -> Option<Adapter> {
    let first = |directory| device.join(directory).names().into_iter().next();
    let cxi = first("cxi");
    let name = first("net").or(cxi.clone())?;
    let is_slingshot = cxi.is_some() || device.hex("vendor") == Some(CRAY);
    let mut adapter =
        Adapter::new(&name, if is_slingshot { AdapterKind::Slingshot } else { AdapterKind::Other });
    adapter.cxi = cxi.or(adapter.cxi);

    let directory = device.join("net").join(&name);
    (adapter.mac, adapter.ports) = (directory.value("address"), interface_ports(&directory));
    Some(adapter)
}

fn interface_ports(directory: &Entry<'_>) -> Vec<Port> {
    let state = match directory.value::<String>("operstate").as_deref() {
        Some("up") => Some(PortState::Active),
        Some("down" | "lowerlayerdown" | "notpresent") => Some(PortState::Down),
        _ => None,
    };
    // An interface without a carrier has the speed -1.
    let mbits = directory.value("speed").filter(|mbits| *mbits > 0);
    let is_known = state.is_some() || mbits.is_some();
    Vec::from_iter(is_known.then_some(Port { number: 1, state, mbits, link_layer: None }))
}

/// Reads the ports of a stored node's adapters again, since they go up and down while a snapshot
/// is kept. An adapter that the node at `root` does not have at the same address is left alone.
pub fn refresh_ports(node: &mut Topology, root: &Path) {
    let devices = Entry::root(&root).join("sys/bus/pci/devices");
    let mut before = None;
    for at in 0..node.adapters.len() {
        let Adapter { name, kind, pci: Some(address), ports, .. } = &node.adapters[at] else {
            continue;
        };
        let now = match kind {
            AdapterKind::Management => continue,
            AdapterKind::Rdma => rdma_ports(&devices.join(&format!("{address}/infiniband/{name}"))),
            _ => interface_ports(&devices.join(&format!("{address}/net/{name}"))),
        };
        if !now.is_empty() && now != *ports {
            before.get_or_insert_with(|| node.adapters.clone());
            node.adapters[at].ports = now;
        }
    }
    let Some(before) = before else { return };
    for gpu in &mut node.gpus {
        gpu.nic.take_if(|name| adapters::follows_from_rule(&before, gpu.index, name));
    }
    adapters::assign(&node.adapters, &mut node.gpus);
}
