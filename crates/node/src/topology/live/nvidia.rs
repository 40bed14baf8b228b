//! NVIDIA GPUs as sysfs and the driver's files in `/proc` show them.

use std::path::PathBuf;

use super::pci::Bus;
use crate::sys::tree::Entry;
use crate::topology::facts::{Claim, GpuFacts, pairs};
use crate::topology::{Error, Facts, PciAddress, Vendor, limits, pcie};

pub const GPUS: &str = "proc/driver/nvidia/gpus";
pub const CAPABILITIES: &str = "proc/driver/nvidia/capabilities";

/// The ids of a MIG instance: its GPU instance, and its compute instance in that.
pub type InstanceIds = (u32, u32);

/// A physical GPU.
pub struct Card {
    pub whole: GpuFacts,
    /// If there are any, the runtime shows these instead.
    pub instances: Vec<Instance>,
}

pub struct Instance {
    pub ids: InstanceIds,
    pub device: Option<PathBuf>,
    pub uuid: Option<String>,
    pub hidden: bool,
}

/// The value of a line such as `Device Minor: 3`.
fn field<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    text.lines().find_map(|line| Some(line.strip_prefix(key)?.strip_prefix(':')?.trim()))
}

/// The MIG instances below a GPU's directory of capabilities, each with its own directory.
pub fn instances<'a>(gpu: &Entry<'a>) -> Vec<(InstanceIds, Entry<'a>)> {
    let within = |(outer, directory): (u32, Entry<'a>)| {
        directory
            .numbered("ci")
            .into_iter()
            .map(move |(inner, directory)| ((outer, inner), directory))
    };
    gpu.join("mig").numbered("gi").into_iter().flat_map(within).take(limits::GPUS + 1).collect()
}

impl Card {
    pub fn new(address: PciAddress, device_id: u32) -> Self {
        let mut whole = GpuFacts::of_product(Vendor::Nvidia, device_id);
        whole.gpu.pci = Some(address);
        Self { whole, instances: Vec::new() }
    }

    /// Adds the device files, which go by the minor number and not by the GPU's index.
    pub fn set_minor(&mut self, root: &Entry<'_>, minor: u32) {
        self.whole.gpu.device = Some(Vendor::Nvidia.info().driver.device_file(minor));
        let instance = |(ids, directory): (InstanceIds, Entry<'_>)| {
            let access = directory.join("access").read().unwrap_or_default();
            let minor =
                field(&access, "DeviceFileMinor").and_then(|minor| minor.parse::<u32>().ok());
            let device = minor.map(|minor| format!("/dev/nvidia-caps/nvidia-cap{minor}").into());
            Instance { ids, device, uuid: None, hidden: false }
        };
        let directory = root.join(CAPABILITIES).join(&format!("gpu{minor}"));
        self.instances = instances(&directory).into_iter().map(instance).collect();
    }

    fn devices(&self) -> Vec<GpuFacts> {
        let of_instance = |instance: &Instance| {
            let mut facts = self.whole.clone();
            (facts.gpu.device, facts.gpu.uuid) = (instance.device.clone(), instance.uuid.clone());
            facts.gpu.hidden |= instance.hidden;
            facts
        };
        if self.instances.is_empty() {
            vec![self.whole.clone()]
        } else {
            self.instances.iter().map(of_instance).collect()
        }
    }
}

/// Whether the driver was told to leave this GPU alone.
pub fn is_excluded(root: &Entry<'_>, address: PciAddress) -> bool {
    let information = root.join(GPUS).join(&address.to_string()).join("information").read();
    information.is_ok_and(|text| marks_excluded(&text))
}

fn marks_excluded(information: &str) -> bool {
    field(information, "GPU Excluded") == Some("Yes")
}

/// The GPUs that the driver holds or, without a driver, those on the bus. In PCI order.
pub fn cards(root: &Entry<'_>, bus: &Bus<'_>) -> Vec<Card> {
    let driver = root.join(GPUS);
    let open = |address: PciAddress| {
        let device_id = bus.device(address).and_then(|device| device.directory.hex("device"));
        Card::new(address, device_id.unwrap_or(0))
    };
    let mut cards = Vec::new();
    for name in driver.names().into_iter().take(limits::GPUS + 1) {
        let Ok(address) = name.parse() else { continue };
        let mut card = open(address);
        let text = driver.join(&name).join("information").read().unwrap_or_default();
        // Until a GPU is first opened, the driver has "Unknown" and question marks for these.
        let known =
            |key| field(&text, key).filter(|value| *value != "Unknown" && !value.contains('?'));
        card.whole.gpu.model = known("Model").map(str::to_owned).or(card.whole.gpu.model);
        card.whole.gpu.uuid = known("GPU UUID").map(str::to_owned);
        if let Some(minor) = known("Device Minor").and_then(|minor| minor.parse().ok()) {
            card.set_minor(root, minor);
        }
        if !marks_excluded(&text) {
            cards.push(card);
        }
    }
    if cards.is_empty() {
        let gpus = bus.devices.iter().filter(|device| {
            pcie::is_gpu_class(device.class)
                && device.directory.hex("vendor") == Some(Vendor::Nvidia.info().pci_id)
        });
        cards.extend(gpus.take(limits::GPUS + 1).map(|device| open(device.address)));
    }
    cards.sort_by_key(|card| card.whole.gpu.pci);
    cards
}

/// The devices of these cards, each pair joined as `link` says of their cards' positions.
pub fn facts_with(
    cards: &[Card],
    link: impl Fn(usize, usize) -> Option<Claim>,
) -> Result<Facts, Error> {
    let (mut owners, mut gpus) = (Vec::new(), Vec::new());
    for (at, card) in cards.iter().enumerate() {
        gpus.extend(card.devices());
        owners.resize(gpus.len(), at);
        Facts::check_count(gpus.len())?;
    }
    let mut facts = Facts::new(gpus)?;
    for (a, b) in pairs(owners.len()).filter(|(a, b)| owners[*a] != owners[*b]) {
        facts.set(a, b, link(owners[a], owners[b]));
        facts.set(b, a, link(owners[b], owners[a]));
    }
    Ok(facts)
}

pub fn facts(cards: &[Card]) -> Result<Facts, Error> {
    facts_with(cards, |_, _| None)
}

pub fn note_fallback(facts: &mut Facts, why: &str) {
    facts.note(format!(
        "NVLinks are unknown, so the GPUs are judged by the PCI tree and NUMA nodes: {why}"
    ));
    for (a, b) in pairs(facts.gpus.len()) {
        if facts.gpus[a].gpu.pci != facts.gpus[b].gpu.pci {
            facts.set_both(a, b, Some(Claim::PCIE_FOR_NOW));
        }
    }
}
