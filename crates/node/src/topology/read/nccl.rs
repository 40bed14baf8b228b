//! The topology XML of NCCL and RCCL, as `NCCL_TOPO_DUMP_FILE` writes it and clouds ship it.

use super::xml::{Element, hex};
use crate::topology::adapters::{Adapter, AdapterKind, CRAY, LinkLayer, Port};
use crate::topology::facts::{Claim, Facts, GpuFacts, pairs};
use crate::topology::pcie::{self, Place};
use crate::topology::resolve::{NO_CLASSES, NO_GPUS};
use crate::topology::vendor::VendorInfo;
use crate::topology::{Error, LinkKind, PciAddress, Vendor, limits};

const SWITCH_CLASS: u32 = 0x06_8000;
const NETWORK_CLASS: u32 = 0x02;

/// What lies above a PCI device.
#[derive(Clone, Default)]
struct Above {
    numa: Option<u32>,
    place: Place,
    slot_gbps: Option<f64>,
}

struct Found<'a> {
    facts: GpuFacts,
    /// Its `gpu` element and the runtime's number for it. A file of hints has neither.
    element: Option<Element<'a>>,
    number: Option<usize>,
    /// Its number among the partitions that MPS has made of a GPU.
    partition: Option<u32>,
}

#[derive(Default)]
struct Devices<'a> {
    gpus: Vec<Found<'a>>,
    nics: Vec<(Adapter, Place)>,
    /// Whether there is a PCI device of which the file gives neither the class nor the content.
    unclassified: bool,
}

pub(super) fn read(system: Element<'_>) -> Result<Facts, Error> {
    let (mut devices, mut host) = (Devices::default(), Facts::default());
    // The dump of an NVLink domain has all its hosts.
    let first_host =
        system.all("cpu").map(|cpu| cpu.get("host_hash")).find(|hash| !hash.is_empty());
    let is_elsewhere =
        |cpu: &Element<'_>| !["", first_host.unwrap_or_default()].contains(&cpu.get("host_hash"));
    for cpu in system.all("cpu").filter(|cpu| !is_elsewhere(cpu)) {
        // It is -1 where the firmware names none.
        let numa = u32::try_from(cpu.parse::<i32>("numaid", "a number")?).ok();
        if let Some(id) = numa {
            host.numa_node(id).map_err(|error| cpu.error(error))?.cpus = cpu.mask("affinity")?;
        }
        devices.visit(cpu, &Above { numa, ..Above::default() })?;
    }
    let Devices { mut gpus, nics, unclassified } = devices;
    if gpus.is_empty() && host.numa.is_empty() {
        return Err(system.error("it holds no <cpu> with a NUMA node or a GPU"));
    }
    let whole = sort(&mut gpus)?;

    let mut facts = Facts::new(gpus.iter().map(|gpu| gpu.facts.clone()).collect())?;
    facts.numa = host.numa;
    if system.all("cpu").any(|cpu| is_elsewhere(&cpu)) {
        facts.note("the file describes several hosts, and only the first is read");
    }
    if !whole {
        facts.note("the file holds only some of the node's GPUs, which are numbered from 0 here");
    }
    match (gpus.is_empty(), unclassified) {
        (true, true) => facts.note(NO_CLASSES),
        (true, false) => facts.note(NO_GPUS),
        (false, true) => {
            facts.note("the file gives no class for some PCI devices, which may be GPUs")
        }
        (false, false) => {}
    }
    connect(&mut facts, &gpus)?;
    facts.settle_pci_tree(nics);
    let is_hint = |nic: &Adapter| nic.pci.is_some_and(|pci| pci.to_string() == nic.name);
    (facts.adapter_hints, facts.adapters) = facts.adapters.drain(..).partition(is_hint);
    Ok(facts)
}

/// Puts the GPUs in the runtime's order, and says whether its numbers leave none out.
fn sort(gpus: &mut [Found<'_>]) -> Result<bool, Error> {
    if gpus.iter().any(|gpu| gpu.number.is_none()) {
        gpus.sort_by_key(|gpu| (gpu.facts.gpu.pci, gpu.partition));
        return Ok(true);
    }
    gpus.sort_by_key(|gpu| (gpu.number, gpu.facts.gpu.pci, gpu.partition));
    // The partitions of a GPU may share its number.
    let mut whole = true;
    for (at, same) in gpus.chunk_by(|a, b| a.number == b.number).enumerate() {
        let other = same.iter().find(|gpu| gpu.facts.gpu.pci != same[0].facts.gpu.pci);
        if let Some(element) = other.and_then(|gpu| gpu.element) {
            let cause = "two GPUs have this dev number; is it a dump of several nodes?";
            return Err(element.error(cause));
        }
        whole &= same[0].number == Some(at);
    }
    Ok(whole)
}

impl<'a> Devices<'a> {
    fn visit(&mut self, parent: Element<'a>, above: &Above) -> Result<(), Error> {
        for net in parent.all("nic").flat_map(|nic| nic.all("net")) {
            net.room(self.nics.len(), "network adapters", limits::NICS)?;
            self.nics.extend(adapter(parent, net, above).map(|nic| (nic, above.place.clone())));
        }
        for pci in parent.all("pci") {
            let address: PciAddress = pci.parse("busid", "a PCI address")?;
            let mut below = above.clone();
            let own = pcie::gbps_of_text(pci.get("link_speed"), pci.get("link_width"));
            below.slot_gbps = pcie::slower(above.slot_gbps, own);
            if let Some(whole) = gpu(pci, address, &below)? {
                self.add_gpu(pci, whole)?;
            } else if pci.all("pci").next().is_some() {
                below.place.switches.push(address);
            } else if pci.all("nic").next().is_none() {
                self.unclassified |= pci.get("class").is_empty();
                if hex(pci.get("class")).is_some_and(|class| class >> 16 == NETWORK_CLASS) {
                    pci.room(self.nics.len(), "network adapters", limits::NICS)?;
                    let unnamed = Adapter::new(&address.to_string(), AdapterKind::Other);
                    let hint = Adapter { pci: Some(address), numa: below.numa, ..unnamed };
                    self.nics.push((hint, below.place.clone()));
                }
            }
            self.visit(pci, &below)?;
        }
        Ok(())
    }

    /// Adds the GPU that `pci` stands for, or its partitions if it has any.
    fn add_gpu(&mut self, pci: Element<'a>, whole: Found<'a>) -> Result<(), Error> {
        let address = whole.facts.gpu.pci;
        if self.gpus.iter().any(|known| known.facts.gpu.pci == address) {
            return Err(pci.error("a second GPU at this address; is it a dump of several nodes?"));
        }
        let first = self.gpus.len();
        for element in pci.all("gpu") {
            let Ok(partition) = element.get("mlopart").parse() else { continue };
            if self.gpus[first..].iter().all(|known| known.partition != Some(partition)) {
                element.room(self.gpus.len(), "GPUs", limits::GPUS)?;
                let (facts, number) = (whole.facts.clone(), number(element)?);
                self.gpus.push(Found {
                    facts,
                    element: Some(element),
                    number,
                    partition: Some(partition),
                });
            }
        }
        if self.gpus.len() == first {
            pci.room(self.gpus.len(), "GPUs", limits::GPUS)?;
            self.gpus.push(whole);
        }
        Ok(())
    }
}

/// The runtime's number for a `gpu` element.
fn number(gpu: Element<'_>) -> Result<Option<usize>, Error> {
    if gpu.get("dev").is_empty() { Ok(None) } else { gpu.parse("dev", "a number").map(Some) }
}

/// The port that a `net` element below `pci` stands for, as an adapter.
fn adapter(pci: Element<'_>, net: Element<'_>, above: &Above) -> Option<Adapter> {
    /// Some network plugins give their speed in a smaller unit than Mb/s.
    const MOST_MBITS: u32 = 10_000_000;
    let name = net.get("name");
    // NCCL also lists the devices that it makes by fusing ports, as mlx5_0+mlx5_1.
    if name.is_empty() || name.contains('+') {
        return None;
    }
    let layer = hex(pci.get("class")).and_then(|class| LinkLayer::of_pci_class(class >> 8));
    let is_rdma = net.get("gdr") == "1" || layer == Some(LinkLayer::Infiniband);
    let kind = if hex(pci.get("vendor")) == Some(CRAY) || name.starts_with("cxi") {
        AdapterKind::Slingshot
    } else if is_rdma {
        AdapterKind::Rdma
    } else {
        Adapter::named(name).kind
    };
    // A socket has the port 0.
    let number = net.get("port").parse().unwrap_or(1).max(1);
    let mbits = net.get("speed").parse().ok().filter(|mbits| (1..=MOST_MBITS).contains(mbits));
    let link_layer = layer.filter(|_| kind == AdapterKind::Rdma);
    Some(Adapter {
        pci: pci.get("busid").parse().ok(),
        numa: above.numa,
        slot_gbps: above.slot_gbps,
        ports: vec![Port { mbits, link_layer, ..Port::numbered(number) }],
        ..Adapter::new(name, kind)
    })
}

fn gpu<'a>(
    pci: Element<'a>,
    address: PciAddress,
    above: &Above,
) -> Result<Option<Found<'a>>, Error> {
    let element = pci.all("gpu").next();
    let is_gpu = element.is_some()
        || hex(pci.get("class")).is_some_and(|class| pcie::is_gpu_class(class >> 8));
    let arch = |info: &VendorInfo| element.map_or("", |gpu| gpu.get(info.nccl_arch_attribute));
    // RCCL adds its attribute to NCCL's, so a file that has neither is NCCL's own.
    let guess = Vendor::find(|info| !arch(info).is_empty()).unwrap_or(Vendor::Nvidia);
    let vendor = match hex(pci.get("vendor")) {
        Some(id) => Vendor::with_pci_id(id).or(element.map(|_| guess)),
        None => Some(guess),
    };
    let Some(vendor) = vendor else { return Ok(None) };
    let device_id = hex(pci.get("device")).unwrap_or(0);
    if !is_gpu || vendor.info().console_chips.contains(&device_id) {
        return Ok(None);
    }

    let mut facts = GpuFacts::of_product(vendor, device_id);
    (facts.gpu.pci, facts.gpu.numa) = (Some(address), above.numa);
    (facts.place, facts.slot_gbps) = (Some(above.place.clone()), above.slot_gbps);
    facts.gpu.arch = facts.gpu.arch.or_else(|| arch_name(vendor.info(), arch(vendor.info())));
    let number = element.map(number).transpose()?.flatten();
    Ok(Some(Found { facts, element, number, partition: None }))
}

/// The instruction set that an attribute such as `sm="90"` or `gcn="gfx942:xnack-"` names.
fn arch_name(vendor: &VendorInfo, value: &str) -> Option<String> {
    let (prefix, name) = (vendor.arch_prefix, value.split(':').next()?);
    match (prefix, name.trim_start_matches(prefix)) {
        (_, "") => None,
        // An older RCCL writes the number in decimal.
        ("gfx", "910") => Some("gfx90a".to_owned()),
        (_, number) => Some(format!("{prefix}{number}")),
    }
}

fn connect(facts: &mut Facts, gpus: &[Found<'_>]) -> Result<(), Error> {
    let mut uplinks = vec![None; gpus.len()];
    let mut wires = Vec::new();
    let mut to_itself = false;
    for (from, element) in gpus.iter().enumerate().filter_map(|(at, gpu)| Some((at, gpu.element?)))
    {
        let (mut to_gpus, mut to_switches) = (vec![0; gpus.len()], 0);
        for link in element.all("xgmi").chain(element.all("nvlink")) {
            let count: u32 = link.parse("count", "a number")?;
            let target = link.get("target").parse().ok();
            let total = if hex(link.get("tclass")) == Some(SWITCH_CLASS) {
                &mut to_switches
            } else if let Some(to) = gpus.iter().position(|gpu| gpu.facts.gpu.pci == target) {
                &mut to_gpus[to]
            } else {
                // A processor, or a GPU that the job did not have.
                link.parse::<PciAddress>("target", "a PCI address")?;
                continue;
            };
            *total = count.saturating_add(*total);
            if *total > limits::LINK_WIDTH {
                return Err(
                    link.error(Error::too_many("links side by side", limits::LINK_WIDTH as usize))
                );
            }
        }
        // A link to a GPU serves each of its partitions.
        let address = |gpu: usize| gpus[gpu].facts.gpu.pci;
        for to in 0..gpus.len() {
            if gpus[to].partition.is_some() {
                to_gpus[to] = to_gpus[(0..to).find(|at| address(*at) == address(to)).unwrap_or(to)];
            }
        }
        for own in (0..gpus.len()).filter(|gpu| address(*gpu) == address(from)) {
            to_itself |= std::mem::take(&mut to_gpus[own]) > 0;
        }
        uplinks[from] =
            (to_switches > 0).then_some(Claim::wired(LinkKind::Nvswitch, Some(to_switches)));
        let kind = gpus[from].facts.gpu.vendor.info().link;
        let wired = to_gpus.into_iter().enumerate().filter(|(_, width)| *width > 0);
        wires.extend(wired.map(|(to, width)| (from, to, Claim::wired(kind, Some(width)))));
    }
    facts.join_by_switches(&uplinks);
    wires.into_iter().for_each(|(from, to, claim)| facts.set(from, to, Some(claim)));
    facts.route_within_hives();

    if to_itself {
        facts.note("the file has links from a GPU to itself, which are ignored; its real links are unknown");
    }
    // A dump leaves out no link. A file of hints says nothing of them.
    let rest = if to_itself { Claim::PCIE_FOR_NOW } else { Claim::of(LinkKind::Pcie) };
    for (a, b) in
        pairs(gpus.len()).filter(|(a, b)| gpus[*a].element.and(gpus[*b].element).is_some())
    {
        facts.default_to(a, b, rest);
    }
    join_partitions(facts);
    Ok(())
}

/// RCCL gives each partition of an MI300 or later a PCI function of its package.
fn join_partitions(facts: &mut Facts) {
    for gpu in facts.gpus.iter_mut().map(|facts| &mut facts.gpu) {
        if gpu
            .arch
            .as_deref()
            .is_some_and(|arch| arch.starts_with("gfx94") || arch.starts_with("gfx95"))
        {
            gpu.pci = gpu.pci.map(|pci| PciAddress { function: 0, ..pci });
        }
    }
}
