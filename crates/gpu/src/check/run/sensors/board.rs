//! What the PCI tree holds: GPUs, NVSwitches, and network adapters with their ports.

use std::path::Path;

use topobind_node::sys::tree::Entry;
use topobind_node::topology::live::pci::{Bus, Device};
use topobind_node::topology::{Adapter, AdapterKind, Fabric, Port, PortState, Vendor, live};

use crate::check::reading::{Board, DOWNS, PortReading, Readings, Source};
use crate::check::run::recorder::Recorder;
use crate::check::run::sysfs::{PciPath, counter};
use crate::check::subject::PortId;

const NVSWITCH_CLASS: u32 = 0x0680;
/// The counters of an RDMA port that point to its cable or its transceivers.
const RDMA_ERRORS: [&str; 5] = [
    DOWNS,
    "symbol_error",
    "port_rcv_errors",
    "link_error_recovery",
    "local_link_integrity_errors",
];

pub(super) fn read(root: &Path, readings: &mut Readings, recorder: &mut Recorder) {
    let tree = Entry::root(&root);
    let bus = Bus::scan(&tree);
    let adapters: Vec<Adapter> = bus.adapters().into_iter().map(|(adapter, _)| adapter).collect();
    readings.ports = adapters.iter().flat_map(|adapter| ports(adapter, root, recorder)).collect();
    readings.management_ports = adapters.iter().flat_map(management_ports).collect();
    let is_known =
        |it: &Adapter| !it.is_on_fabric() || it.ports.iter().all(|port| port.state.is_some());
    readings.has_all_ports = adapters.iter().all(is_known);
    readings
        .unread
        .extend((!readings.has_all_ports).then(|| "the state of some network ports".to_owned()));

    let vendor = |device: &Device<'_>| Vendor::with_pci_id(device.directory.hex("vendor")?);
    let is_gpu = |device: &&Device<'_>| {
        let product = || vendor(device)?.info().product(device.directory.hex("device")?);
        matches!(device.class >> 8, 0x03 | 0x12)
            && device.address.function == 0
            && product().is_some()
    };
    let has_no_driver = |device: &&Device<'_>| {
        let of_nvidia = tree.join(&format!("{}/{}", live::nvidia::GPUS, device.address));
        device.directory.join("driver").target().is_none() && of_nvidia.names().is_empty()
    };
    let is_nvswitch =
        |it: &Device<'_>| it.class == NVSWITCH_CLASS && vendor(it) == Some(Vendor::Nvidia);
    // From B200 on, the host sees only the bridge through which the switches are managed.
    let is_bridge =
        |it: &Adapter| it.kind == AdapterKind::Management && !it.name.starts_with("smi");
    let parameters = tree.join("proc/driver/nvidia/params").read().unwrap_or_default();
    readings.board = (!bus.devices.is_empty()).then(|| Board {
        gpus: bus.devices.iter().filter(is_gpu).count(),
        driverless: bus
            .devices
            .iter()
            .filter(is_gpu)
            .filter(has_no_driver)
            .map(|it| it.address)
            .collect(),
        has_nvswitches: bus.devices.iter().any(is_nvswitch) || adapters.iter().any(is_bridge),
        nvlink_is_off: is_nvlink_off(&parameters),
    });
}

/// `NvLinkDisable` only stands for the lowest bit of a registry key, which a site may set itself.
fn is_nvlink_off(parameters: &str) -> bool {
    let value = parameters.split_once("RMNvLinkControl=").map_or("", |it| it.1);
    let last_digit = value.chars().take_while(char::is_ascii_alphanumeric).last();
    counter(parameters, "NvLinkDisable") > Some(0)
        || last_digit.and_then(|digit| digit.to_digit(16)).is_some_and(|digit| digit % 2 == 1)
}

fn management_ports(adapter: &Adapter) -> impl Iterator<Item = PortId> {
    let pci = adapter.pci.filter(|_| adapter.kind == AdapterKind::Management);
    adapter.ports.iter().filter_map(move |port| Some(PortId { pci: pci?, number: port.number }))
}

/// The ports of an adapter of the fast network, as far as their state is known.
fn ports(adapter: &Adapter, root: &Path, recorder: &mut Recorder) -> Vec<PortReading> {
    let (Some(pci), name, true) = (adapter.pci, &adapter.name, adapter.is_on_fabric()) else {
        return Vec::new();
    };
    let directory = root.join(format!("sys/bus/pci/devices/{pci}"));
    let device_id = Entry::root(&directory.as_path()).hex("device");
    let path = PciPath::find(root, pci);
    let pcie = path.link().zip(path.capacity());
    let read = |port: &Port| {
        let (number, fabric) = (port.number, adapter.fabric(port)?);
        let files = match fabric {
            Fabric::Slingshot => vec![(DOWNS, format!("net/{name}/carrier_down_count"))],
            _ => RDMA_ERRORS
                .map(|it| (it, format!("infiniband/{name}/ports/{number}/counters/{it}")))
                .into(),
        };
        let count = |(counter, file): (&str, String)| {
            Some((
                counter.to_owned(),
                recorder.number((Source::Adapter, &file), &directory.join(&file))?,
            ))
        };
        Some(PortReading {
            id: PortId { pci, number },
            name: format!("{name}:{number}"),
            up: port.state? == PortState::Active,
            mbits: port.mbits,
            class: format!("{:?} {:?}", device_id, port.link_layer),
            is_infiniband: fabric == Fabric::Infiniband,
            errors: files.into_iter().filter_map(count).collect(),
            pcie,
        })
    };
    adapter.ports.iter().filter_map(read).collect()
}
