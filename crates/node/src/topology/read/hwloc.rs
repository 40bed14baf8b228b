//! The XML of hwloc 1, 2 and 3, as `lstopo --of xml` writes it.

mod matrices;

use super::xml::{Element, hex};
use crate::idset::IdSet;
use crate::topology::adapters::{Adapter, AdapterKind, CRAY, LinkLayer, Port, PortState};
use crate::topology::facts::{Facts, GpuFacts, pairs};
use crate::topology::pcie::{self, Place};
use crate::topology::resolve::IDLE_LINKS;
use crate::topology::{Error, PciAddress, Vendor, limits, vendor};

const VGA_CLASS: u32 = 0x0300;

/// What lies above an object.
#[derive(Clone, Default)]
struct Above<'a> {
    /// The nearest object that has CPUs.
    locality: Option<Element<'a>>,
    socket: Option<u32>,
    host_bridge: Option<(u32, u8)>,
    bridges: Vec<PciAddress>,
}

struct Found<'a> {
    facts: GpuFacts,
    locality: Option<Element<'a>>,
    /// The ids by which a matrix may name it.
    ids: Vec<&'a str>,
    hive: &'a str,
    /// That of its card.
    serial: &'a str,
    /// Its numbers as a render node, to the SMI library and to OpenCL.
    numbers: [Option<u32>; 3],
    /// A display adapter that no compute runtime claims.
    only_display: bool,
}

#[derive(Default)]
struct Objects<'a> {
    host: Facts,
    /// The packages below a NUMA node, where hwloc 1 may put them.
    inner_sockets: Vec<(u32, IdSet)>,
    gpus: Vec<Found<'a>>,
    nics: Vec<(Adapter, Place, Option<Element<'a>>)>,
}

pub(super) fn read(topology: Element<'_>) -> Result<Facts, Error> {
    let machine =
        topology.all("object").next().ok_or_else(|| topology.error("it holds no <object>"))?;
    let mut objects = Objects::default();
    objects.visit(machine, &Above::default())?;
    objects.finish_host(machine)?;
    let Objects { host, mut gpus, nics, .. } = objects;

    let with_displays = gpus.len();
    if gpus.iter().any(|gpu| !gpu.only_display) {
        gpus.retain(|gpu| !gpu.only_display);
    }
    sort(&mut gpus);
    for gpu in &mut gpus {
        (gpu.facts.gpu.cpus, gpu.facts.gpu.numa) = locate(&host, gpu.locality)?;
    }
    let located = |(adapter, place, locality)| {
        Ok((Adapter { numa: locate(&host, locality)?.1, ..adapter }, place))
    };
    let nics = nics.into_iter().map(located).collect::<Result<_, Error>>()?;

    let mut facts = Facts::new(gpus.iter().map(|gpu| gpu.facts.clone()).collect())?;
    (facts.numa, facts.cores, facts.l3_caches) = (host.numa, host.cores, host.l3_caches);
    for kind in topology.all("cpukind").filter(|kind| info(*kind, "CoreType") == Some("IntelAtom"))
    {
        facts.slow_cpus = facts.slow_cpus.union(&kind.mask("cpuset")?);
    }
    matrices::connect(&mut facts, topology, &gpus)?;
    join_cards(&mut facts, &gpus);
    forget_idle_rates(&mut facts);
    facts.drop_shared_uuids();
    if gpus.len() < with_displays {
        facts.note("graphics cards that no compute runtime claims in the file are left out");
    }
    facts.settle_pci_tree(nics);
    if gpus.windows(2).any(|pair| pair[0].facts.gpu.vendor != pair[1].facts.gpu.vendor) {
        facts.note("the node has GPUs of two vendors, and no runtime shows them all");
    }
    Ok(facts)
}

/// The two GCDs of an MI250 have one serial number.
fn join_cards(facts: &mut Facts, gpus: &[Found<'_>]) {
    for (a, b) in pairs(gpus.len()) {
        let serial = gpus[a].serial;
        if !serial.is_empty()
            && serial == gpus[b].serial
            && vendor::is_half_card(&gpus[a].facts.gpu)
            && gpus.iter().filter(|gpu| gpu.serial == serial).count() == 2
        {
            facts.join_card(a, b);
        }
    }
}

/// hwloc records a link's present rate, and an idle GPU lowers that to PCIe 1 or 2. So the rates
/// are taken for peaks only if they are all one rate, and above those.
fn forget_idle_rates(facts: &mut Facts) {
    const PCIE_2_X16_GBPS: f64 = 8.0;
    let rates: Vec<f64> = facts.gpus.iter().filter_map(|facts| facts.slot_gbps).collect();
    if rates.iter().any(|gbps| *gbps != rates[0] || *gbps <= PCIE_2_X16_GBPS) {
        facts.gpus.iter_mut().for_each(|facts| facts.slot_gbps = None);
        facts.note(IDLE_LINKS);
    }
}

/// CUDA is told to use PCI order. For ROCm the file has only numberings that tend to follow it.
fn sort(gpus: &mut [Found<'_>]) {
    let by_number = |gpu: &Found<'_>| gpu.facts.gpu.vendor.info().runtime.pci_order.is_none();
    let complete = (0..3).find(|kind| {
        gpus.iter().filter(|gpu| by_number(gpu)).all(|gpu| gpu.numbers[*kind].is_some())
    });
    gpus.sort_by_key(|gpu| {
        let number = complete.filter(|_| by_number(gpu)).and_then(|kind| gpu.numbers[kind]);
        (by_number(gpu), number, gpu.facts.gpu.pci, gpu.numbers[1])
    });
}

/// The CPUs and NUMA node of a device below `locality`.
fn locate(host: &Facts, locality: Option<Element<'_>>) -> Result<(IdSet, Option<u32>), Error> {
    let Some(locality) = locality else { return Ok(Default::default()) };
    let cpus = locality.mask("cpuset")?;
    let mut near = host.numa.iter().filter(|node| node.cpus.overlap(&cpus) > 0);
    let first = near.next().map(|node| node.id);
    let anywhere = locality.get("type") == "Machine" && near.next().is_some();
    Ok(if anywhere { Default::default() } else { (cpus, first) })
}

/// The value of an `info` child.
fn info<'a>(object: Element<'a>, name: &str) -> Option<&'a str> {
    object
        .all("info")
        .find(|info| info.get("name") == name)
        .map(|info| info.get("value"))
        .filter(|value| !value.is_empty())
}

/// The number in an OS device's name such as `rsmi3`, or `opencl0d3`.
fn number(device: Element<'_>, prefix: &str) -> Option<u32> {
    device.get("name").strip_prefix(prefix)?.rsplit('d').next()?.parse().ok()
}

/// The vendor and the number of a device that a management library has named, such as `nvml0`.
fn smi_device(device: Element<'_>) -> Option<(Vendor, u32)> {
    Vendor::ALL.into_iter().find_map(|vendor| {
        let mut prefixes = vendor.info().hwloc_devices.iter();
        Some((vendor, prefixes.find_map(|prefix| number(device, prefix))?))
    })
}

fn smi_number(device: Element<'_>) -> Option<u32> {
    smi_device(device).map(|(_, number)| number)
}

/// The class, vendor and device of `0380 [1002:7408] [1002:0b0c] 00`.
fn pci_type(object: Element<'_>) -> Result<(u32, u32, u32), Error> {
    let mut fields =
        object.get("pci_type").split([' ', '[', ':', ']']).filter(|field| !field.is_empty());
    let mut next = || {
        fields
            .next()
            .and_then(hex)
            .ok_or_else(|| object.error("expected a class, vendor and device in pci_type"))
    };
    Ok((next()?, next()?, next()?))
}

/// The adapter that the OS `devices` of one PCI function show.
fn adapter(class: u32, pci_vendor: u32, devices: &[Element<'_>]) -> Option<Adapter> {
    // The numbers for a device's type changed in hwloc 3; what it says of itself did not.
    let rdma = devices
        .iter()
        .filter(|device| info(**device, "NodeGUID").is_some() || device.get("osdev_type") == "3")
        .min_by_key(|device| !Adapter::new(device.get("name"), AdapterKind::Rdma).is_on_fabric());
    let device = *rdma.or(devices.first())?;
    let kind = match rdma {
        Some(_) => AdapterKind::Rdma,
        None if pci_vendor == CRAY => AdapterKind::Slingshot,
        None => AdapterKind::Other,
    };
    let port = |number: u32| {
        let state = PortState::from_infiniband(info(device, &format!("Port{number}State"))?);
        Some(Port { state, link_layer: LinkLayer::of_pci_class(class), ..Port::numbered(number) })
    };
    let said = |name| info(device, name).map(str::to_owned);
    Some(Adapter {
        node_guid: said("NodeGUID"),
        sys_image_guid: said("SysImageGUID"),
        mac: said("Address"),
        ports: (1..=limits::PORTS as u32).map_while(port).collect(),
        ..Adapter::new(device.get("name"), kind)
    })
}

impl<'a> Objects<'a> {
    fn visit(&mut self, object: Element<'a>, above: &Above<'a>) -> Result<(), Error> {
        let mut below = above.clone();
        if !object.get("cpuset").is_empty() {
            below.locality = Some(object);
        }
        match object.get("type") {
            "Package" | "Socket" => {
                object.room(self.inner_sockets.len(), "packages", limits::NUMA_NODES)?;
                let socket =
                    object.get("os_index").parse().unwrap_or(self.inner_sockets.len() as u32);
                self.inner_sockets.push((socket, object.mask("cpuset")?));
                below.socket = Some(socket);
            }
            "NUMANode" => {
                let (id, cpus) = (object.parse("os_index", "a number")?, object.mask("cpuset")?);
                let node = self.host.numa_node(id).map_err(|error| object.error(error))?;
                (node.cpus, node.socket) = (cpus, above.socket);
                // hwloc leaves out a size of zero.
                node.memoryless = matches!(object.get("local_memory"), "" | "0");
            }
            "Core" => {
                object.room(self.host.cores.len(), "cores", limits::CORES)?;
                self.host.cores.push(object.mask("cpuset")?);
            }
            kind if kind == "L3Cache" || kind == "Cache" && object.get("depth") == "3" => {
                object.room(self.host.l3_caches.len(), "L3 caches", limits::CORES)?;
                self.host.l3_caches.push(object.mask("cpuset")?);
            }
            "Bridge" if object.get("pci_busid").is_empty() => {
                let mut range = object.get("bridge_pci").split([':', '[', '-']).filter_map(hex);
                below.host_bridge =
                    range.next().zip(range.next().and_then(|bus| u8::try_from(bus).ok()));
            }
            "Bridge" => below.bridges.push(object.parse("pci_busid", "a PCI address")?),
            "PCIDev" => return self.pci_device(object, above),
            // PCI devices can be filtered out of a file while their OS devices stay.
            "OSDev" => {
                if let Some((vendor, _)) = smi_device(object) {
                    self.add_gpu(GpuFacts::new(vendor), object, &[object], above)?;
                }
            }
            _ => {}
        }
        object.all("object").try_for_each(|child| self.visit(child, &below))
    }

    fn pci_device(&mut self, object: Element<'a>, above: &Above<'a>) -> Result<(), Error> {
        let (class, vendor_id, device_id) = pci_type(object)?;
        let devices: Vec<Element<'a>> = object.all("object").collect();
        let place = Place::below(above.host_bridge, &above.bridges);
        // Its own, since the bridges above an idle device show a lowered rate.
        let slot_gbps = object.get("pci_link_speed").parse().ok().and_then(pcie::gbps_of_payload);

        if let Some(vendor) = Vendor::with_pci_id(vendor_id)
            && pcie::is_gpu_class(class)
            && !vendor.info().console_chips.contains(&device_id)
        {
            let mut facts = GpuFacts::of_product(vendor, device_id);
            facts.gpu.pci = Some(object.parse("pci_busid", "a PCI address")?);
            facts.place = Some(place);
            facts.slot_gbps = slot_gbps;
            let partitions: Vec<Element<'a>> =
                devices.iter().copied().filter(|device| smi_number(*device).is_some()).collect();
            if partitions.len() > 1 {
                return partitions
                    .iter()
                    .try_for_each(|own| self.add_gpu(facts.clone(), *own, &[*own], above));
            }
            self.add_gpu(facts, object, &devices, above)?;
            let computes = |device: &Element<'_>| {
                smi_number(*device)
                    .or(number(*device, "cuda"))
                    .or(number(*device, "opencl"))
                    .is_some()
            };
            if let Some(gpu) = self.gpus.last_mut() {
                let is_known = vendor.info().product(device_id).is_some();
                gpu.only_display = class == VGA_CLASS && !is_known && !devices.iter().any(computes);
            }
        } else if class >> 8 == 0x02 || class == 0x0c06 {
            let Some(adapter) = adapter(class, vendor_id, &devices) else { return Ok(()) };
            object.room(self.nics.len(), "network adapters", limits::NICS)?;
            let pci = object.get("pci_busid").parse().ok();
            self.nics.push((Adapter { pci, slot_gbps, ..adapter }, place, above.locality));
        }
        Ok(())
    }

    /// Adds the GPU that `object` stands for and that the OS `devices` show.
    fn add_gpu(
        &mut self,
        mut facts: GpuFacts,
        object: Element<'a>,
        devices: &[Element<'a>],
        above: &Above<'a>,
    ) -> Result<(), Error> {
        object.room(self.gpus.len(), "GPUs", limits::GPUS)?;
        let said = |name| devices.iter().find_map(|device| info(*device, name));
        let numbered = |prefix| devices.iter().find_map(|device| number(*device, prefix));
        let numbers =
            [numbered("renderD"), devices.iter().copied().find_map(smi_number), numbered("opencl")];
        let gpu = &mut facts.gpu;
        gpu.model = gpu.model.take().or(said("GPUModel").map(str::to_owned));
        let id = said("AMDUUID").and_then(|id| u64::from_str_radix(id, 16).ok());
        let from_id = id.filter(|id| *id != 0).map(|id| format!("GPU-{id:016x}"));
        gpu.uuid = from_id.or(said("NVIDIAUUID").map(str::to_owned));
        let driver = &gpu.vendor.info().driver;
        gpu.device = numbered(driver.device_prefix).map(|minor| driver.device_file(minor));
        let ids =
            devices.iter().take(16).chain([&object]).map(|object| object.get("gp_index")).collect();
        let hive = said("XGMIHiveID").filter(|hive| hex(hive) != Some(0)).unwrap_or_default();
        self.gpus.push(Found {
            facts,
            locality: above.locality,
            ids,
            hive,
            serial: said("AMDSerial").unwrap_or_default(),
            numbers,
            only_display: false,
        });
        Ok(())
    }

    fn finish_host(&mut self, machine: Element<'_>) -> Result<(), Error> {
        if self.host.numa.is_empty() {
            // hwloc 1 shows no NUMA node on a machine that has only one.
            self.host.numa_node(0)?.cpus = machine.mask("cpuset")?;
        }
        // A node of extra memory has the CPUs of the object that it hangs on, which are another's.
        let mut taken = IdSet::new();
        let has_sizes = self.host.numa.iter().any(|node| !node.memoryless);
        for node in &mut self.host.numa {
            node.cpus = node.cpus.difference(&taken);
            let has_memory = !(has_sizes && node.memoryless);
            node.memory_only = has_memory && node.cpus.is_empty();
            node.memoryless = !has_memory && !node.cpus.is_empty();
            taken = taken.union(&node.cpus);
            let holds = |cpus: &IdSet| node.cpus.first().is_some_and(|cpu| cpus.contains(cpu));
            node.socket = node.socket.or(self
                .inner_sockets
                .iter()
                .find(|(_, cpus)| holds(cpus))
                .map(|(socket, _)| *socket));
        }
        Ok(())
    }
}
