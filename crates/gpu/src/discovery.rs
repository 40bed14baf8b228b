//! What NVML adds to the PCI tree: NVLinks, switches, and the names of MIG instances.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use rustix::fs::Access;
use topobind_node::sys::tree::Entry;
use topobind_node::topology::facts::{Claim, GpuFacts};
use topobind_node::topology::live::nvidia::{self, Card, Instance};
use topobind_node::topology::live::pci::Bus;
use topobind_node::topology::pcie::{self, Distance};
use topobind_node::topology::{Error, Facts, LinkKind, PciAddress, Topology, live};

use crate::driver::nvml::{self, Device, FarEnd, NvLinks, Nvml};

/// All that NVML says of one GPU.
struct Answer {
    address: PciAddress,
    facts: GpuFacts,
    minor: Option<u32>,
    instances: Option<Vec<nvml::Instance>>,
    /// Where its active NVLinks lead.
    far_ends: Vec<FarEnd>,
    levels: Vec<(PciAddress, Distance)>,
}

/// What sysfs tells of a GPU on its PCI tree, which NVML then need not be asked.
#[derive(Clone, Copy, Default)]
struct Located {
    numa: bool,
    slot: bool,
}

/// The GPUs that answered, and the errors of those that should have.
type Survey = (Vec<Answer>, Vec<String>);

/// Like [`super::discover`], but asks NVML. If that fails or is silent for `patience`, the PCI
/// tree has to do: a note says so, and the cause comes back beside the node.
pub fn discover_with_nvml(
    directory: &Path,
    patience: Duration,
) -> Result<(Topology, Option<String>), Error> {
    let root = Entry::root(&directory);
    let bus = Bus::scan(&root);
    let cards = nvidia::cards(&root, &bus);
    // Some containers show neither the bus nor the driver's files, and NVML works all the same.
    let answer = if cards.is_empty() && live::kfd_directory(&root).is_some() {
        Ok(Survey::default())
    } else {
        let located = |address| {
            bus.device(address).map(|device| Located {
                numa: device.directory.value::<u32>("numa_node").is_some(),
                slot: device.slot_gbps().is_some(),
            })
        };
        let addresses = cards.iter().filter_map(|card| card.whole.gpu.pci);
        let known = addresses.filter_map(|address| Some((address, located(address)?))).collect();
        survey_within(patience, known)
    };
    let (facts, failure) = match answer {
        Ok((reports, errors)) => (combine(directory, cards, &reports, &errors)?, None),
        Err(_) if cards.is_empty() => (Facts::default(), None),
        Err(cause) => {
            let mut facts = nvidia::facts(&cards)?;
            nvidia::note_fallback(&mut facts, &cause);
            (facts, Some(cause))
        }
    };
    Ok((live::assemble(&root, &bus, facts)?.resolve()?, failure))
}

fn survey_within(
    patience: Duration,
    known: BTreeMap<PciAddress, Located>,
) -> Result<Survey, String> {
    let (sender, receiver) = mpsc::channel();
    // A call into a stuck driver cannot be cancelled, so the thread may be left behind.
    let surveyor = thread::Builder::new().spawn(move || sender.send(survey(&known)).ok());
    surveyor.map_err(|error| format!("cannot start a thread for NVML: {error}"))?;
    let answer = receiver
        .recv_timeout(patience)
        .map_err(|_| format!("NVML did not answer in {patience:?}"))?;
    answer.map_err(|error| error.to_string())
}

fn survey(known: &BTreeMap<PciAddress, Located>) -> nvml::Result<Survey> {
    let nvml = Nvml::load()?;
    let (mut devices, mut errors) = (Vec::new(), Vec::new());
    for device in nvml.devices()? {
        match device.and_then(|device| Ok((device, device.pci()?))) {
            Ok((device, (text, device_id))) => match text.parse::<PciAddress>() {
                Ok(address) => devices.push((device, address, device_id)),
                Err(_) => errors.push(format!("it gives {text:?} as a PCI address")),
            },
            Err(error) if error.is_denied() => {}
            Err(error) => errors.push(error.to_string()),
        }
    }
    let report = |&(device, address, device_id): &(Device<'_>, PciAddress, u32)| {
        let is_on_tree = |other| known.contains_key(&address) && known.contains_key(other);
        let others = devices.iter().filter(|other| other.1 != address && !is_on_tree(&other.1));
        let instances = device.instances()?;
        // In MIG mode a GPU has no use of its NVLinks, and only root may ask about them.
        let links = if instances.is_some() { NvLinks::default() } else { device.nvlinks()? };
        let located = known.get(&address).copied().unwrap_or_default();
        Ok(Answer {
            address,
            facts: describe(&device, Card::new(address, device_id).whole, located),
            minor: device.minor().ok(),
            instances,
            far_ends: device.far_ends(&links),
            levels: others
                .filter_map(|other| Some((other.1, level(device.pcie_distance(&other.0).ok()?))))
                .collect(),
        })
    };
    Ok((devices.iter().map(report).collect::<nvml::Result<_>>()?, errors))
}

fn describe(device: &Device<'_>, mut facts: GpuFacts, located: Located) -> GpuFacts {
    let gpu = &mut facts.gpu;
    gpu.uuid = device.uuid().ok();
    gpu.model = device.name().ok().or(gpu.model.take());
    gpu.arch = device
        .capability()
        .ok()
        .map(|(major, minor)| format!("sm_{major}{minor}"))
        .or(gpu.arch.take());
    if !located.numa {
        gpu.cpus = device.cpus().unwrap_or_default();
        gpu.numa = device.numa_nodes().ok().and_then(|nodes| nodes.first());
    }
    if !located.slot
        && let Ok(link) = device.pcie_max_link()
    {
        facts.slot_gbps =
            pcie::gigatransfers(link.generation).and_then(|gts| pcie::gbps(gts, link.width));
    }
    facts
}

fn level(distance: u32) -> Distance {
    match distance {
        0..=10 => Distance::Switch,
        11..=20 => Distance::Switches,
        21..=30 => Distance::HostBridge,
        31..=40 => Distance::HostBridges,
        _ => Distance::NumaNodes,
    }
}

/// The driver's files list every GPU, and NVML only those that this process may open.
fn combine(
    directory: &Path,
    mut cards: Vec<Card>,
    reports: &[Answer],
    errors: &[String],
) -> Result<Facts, Error> {
    let root = &Entry::root(&directory);
    for report in reports {
        if !cards.iter().any(|card| card.whole.gpu.pci == Some(report.address)) {
            cards.push(Card::new(report.address, 0));
        }
    }
    cards.sort_by_key(|card| card.whole.gpu.pci);
    let addresses: Vec<Option<PciAddress>> = cards.iter().map(|card| card.whole.gpu.pci).collect();
    let answers: Vec<Option<&Answer>> = addresses
        .iter()
        .map(|pci| reports.iter().find(|report| Some(report.address) == *pci))
        .collect();
    // NVML omits a GPU that a cgroup hides, and also one whose driver did not start.
    let can_open = |card: &Card| {
        let file = card.whole.gpu.device.as_ref().and_then(|file| file.strip_prefix("/").ok());
        let access = Access::READ_OK | Access::WRITE_OK;
        file.is_some_and(|file| rustix::fs::access(directory.join(file), access).is_ok())
    };
    let mut silent = Vec::new();
    for (card, answer) in cards.iter_mut().zip(&answers) {
        match answer {
            Some(report) => update(root, card, report),
            None if can_open(card) => silent.extend(card.whole.gpu.pci),
            None => card.whole.gpu.hidden = errors.is_empty(),
        }
    }

    let wires: Vec<Option<Wires>> =
        answers.iter().map(|answer| answer.map(|report| Wires::of(report, &addresses))).collect();
    let mut facts = nvidia::facts_with(&cards, |from, to| {
        // A GPU that did not answer is taken at its peer's word.
        let (from, to) = if wires[from].is_some() { (from, to) } else { (to, from) };
        let (Some(ours), Some(report)) = (&wires[from], answers[from]) else {
            return Some(Claim::PCIE_FOR_NOW);
        };
        let switched =
            ours.to_switches.min(wires[to].as_ref().map_or(u32::MAX, |theirs| theirs.to_switches));
        let level = report.levels.iter().find(|(other, _)| Some(*other) == addresses[to]);
        let is_split = !cards[to].instances.is_empty();
        Some(match (if is_split { 0 } else { ours.to_gpus[to] }, switched) {
            (0, 0) => Claim { level: level.map(|(_, level)| *level), ..Claim::of(LinkKind::Pcie) },
            (0, width) => Claim::wired(LinkKind::Nvswitch, Some(width)),
            (width, _) => Claim::wired(LinkKind::Nvlink, Some(width)),
        })
    })?;
    for address in silent {
        facts.note(format!("NVML lacks the GPU at {address}, although nothing hides it"));
    }
    for error in errors {
        facts.note(format!(
            "NVML cannot open a GPU, which is judged by the PCI tree instead: {error}"
        ));
    }
    for report in
        reports.iter().filter(|report| report.instances.as_ref().is_some_and(Vec::is_empty))
    {
        facts.note(format!("the GPU at {} is in MIG mode and shows no instance", report.address));
    }
    facts.note_hidden();
    Ok(facts)
}

fn update(root: &Entry<'_>, card: &mut Card, report: &Answer) {
    let device = card.whole.gpu.device.take();
    card.whole = report.facts.clone();
    card.whole.gpu.device = device;
    if let Some(minor) = report.minor {
        card.set_minor(root, minor);
    }
    let mut unseen = std::mem::take(&mut card.instances);
    let Some(seen) = &report.instances else { return };
    for instance in seen {
        let ids = (instance.gpu_instance, instance.compute_instance);
        let device = unseen
            .iter()
            .position(|known| known.ids == ids)
            .and_then(|at| unseen.remove(at).device);
        card.instances.push(Instance {
            ids,
            device,
            uuid: Some(instance.uuid.clone()),
            hidden: false,
        });
    }
    if !unseen.is_empty() {
        card.instances
            .extend(unseen.into_iter().map(|instance| Instance { hidden: true, ..instance }));
        card.instances.sort_by_key(|instance| instance.ids);
    }
}

/// How many of a GPU's NVLinks lead where.
struct Wires {
    to_gpus: Vec<u32>,
    to_switches: u32,
}

impl Wires {
    fn of(report: &Answer, gpus: &[Option<PciAddress>]) -> Self {
        let mut wires = Self { to_gpus: vec![0; gpus.len()], to_switches: 0 };
        let position =
            |text: &str| gpus.iter().position(|pci| pci.is_some() && *pci == text.parse().ok());
        for end in &report.far_ends {
            let peer = match end {
                FarEnd::Gpu(address) | FarEnd::Unknown(Some(address)) => position(address),
                _ => None,
            };
            match (end, peer) {
                (_, Some(peer)) => wires.to_gpus[peer] += 1,
                (FarEnd::Switch, _) => wires.to_switches += 1,
                // A virtual machine hides the switches behind a placeholder, or gives no address.
                (FarEnd::Unknown(address), _)
                    if address
                        .as_ref()
                        .is_none_or(|text| text.to_lowercase().contains("ff:ff")) =>
                {
                    wires.to_switches += 1;
                }
                _ => {}
            }
        }
        wires
    }
}
