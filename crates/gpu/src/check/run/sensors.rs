//! Reading GPUs and network ports through sysfs, NVML and the kernel's log. Any of these can block
//! on a stuck driver, so they are read in a process of their own.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use procfs::{FromRead, Uptime};
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};
use topobind_node::state;
use topobind_node::sys::tree::Entry;
use topobind_node::topology::{
    Adapter, AdapterKind, GpuIndex, PciAddress, Port, PortState, Topology, live,
};

use super::kernel_log::KernelLog;
use super::recorder::{self, Recorder};
use super::sysfs::PciPath;
use crate::check::judge::list;
use crate::check::reading::{
    Answer, Event, NVML_ECC, PcieLink, PortReading, Reading, Readings, Severity, Source,
};
use crate::check::subject::PortId;
use crate::driver::nvml::{self, ComputeMode, Device, Ecc, Fabric, FarEnd, Nvml, Repairs};

/// For so long after a boot, the fabric manager and the subnet manager may still be at work.
const STARTING: Duration = Duration::from_secs(600);

/// What to read.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SensorConfig {
    /// It stands for `/`.
    pub root: PathBuf,
    pub gpus: Vec<(GpuIndex, Option<PciAddress>)>,
    pub with_nvml: bool,
}

struct GpuSensors {
    pci: PciAddress,
    path: PciPath,
    device: Option<nvml::Result<Device<'static>>>,
}

pub(super) struct Sensors {
    root: PathBuf,
    gpus: BTreeMap<GpuIndex, Option<GpuSensors>>,
    nvml_error: Option<nvml::Error>,
    log: io::Result<KernelLog>,
    /// The running node, for its adapters.
    node: Option<Topology>,
}

impl Sensors {
    /// `node` is the running node, if it has been read already.
    pub(super) fn new(
        config: SensorConfig,
        node: Option<Topology>,
        recorder: &mut Recorder,
    ) -> Self {
        let SensorConfig { root, gpus, with_nvml } = config;
        let start = || recorder.nvml("the library", Nvml::load, |_| Some("started".to_owned()));
        let nvml = with_nvml.then(start).transpose();
        let mut open = |gpu, pci: PciAddress| {
            recorder.gpu = Some(gpu);
            let device = nvml.clone().ok().flatten().map(|nvml| {
                let find = || nvml.device_at(&pci.to_string());
                recorder.nvml("the device", find, |_| Some("found".to_owned()))
            });
            GpuSensors { pci, path: PciPath::find(&root, pci), device }
        };
        Self {
            gpus: gpus.into_iter().map(|(gpu, pci)| (gpu, pci.map(|pci| open(gpu, pci)))).collect(),
            nvml_error: nvml.err(),
            log: KernelLog::open(&root),
            node: node.or_else(|| live::discover(&root).ok()),
            root,
        }
    }

    pub(super) fn read(&mut self, recorder: &mut Recorder) -> Readings {
        let now = clock_gettime(ClockId::Boottime);
        let uptime = Uptime::from_file(self.root.join("proc/uptime"));
        let mut readings = Readings {
            boot: state::boot_id(&self.root),
            taken: Duration::try_from(now).unwrap_or_default(),
            starting: uptime.is_ok_and(|it| it.uptime < STARTING.as_secs_f64()),
            ..Readings::default()
        };
        if let Ok(Err(error)) = self.log.as_mut().map(KernelLog::catch_up) {
            self.log = Err(error);
        }
        for (&gpu, source) in &self.gpus {
            recorder.gpu = Some(gpu);
            let reading = source.as_ref().map(|source| self.read_gpu(source, recorder));
            readings.gpus.insert(gpu, reading.unwrap_or_default());
            // The check itself reads the links only under load.
            if let Some(source) = source.as_ref().filter(|_| recorder.is_keeping()) {
                source.path.recorded_link(recorder);
                self.pcie(gpu, recorder);
            }
        }
        recorder.gpu = None;
        if let Some(node) = &mut self.node {
            live::refresh_ports(node, &self.root);
            let of_adapter = |adapter| ports(adapter, &self.root, recorder);
            readings.ports = node.adapters().iter().flat_map(of_adapter).collect();
            readings.management_ports = node.adapters().iter().flat_map(management_ports).collect();
        }
        let is_unknown = |adapter: &Adapter| {
            adapter.is_on_fabric() && adapter.ports.iter().any(|it| it.state.is_none())
        };
        readings.lacks_ports =
            self.node.as_ref().is_none_or(|node| node.adapters().iter().any(is_unknown));
        readings.unread = self.unread(&readings);
        readings
    }

    fn read_gpu(&self, source: &GpuSensors, recorder: &mut Recorder) -> Reading {
        let logged = self.log.as_ref().ok().map(|log| log.events(source.pci));
        let mut reading = Reading { logged, ..Reading::default() };
        recorder.keep(Source::Log, "/dev/kmsg", || match &self.log {
            Ok(_) => Answer::Value(format!("{} errors", reading.logged.iter().flatten().count())),
            Err(error) => recorder::of_io(error),
        });
        source.path.read(&mut reading, recorder);
        let with_peers = self.gpus.len() > 1;
        if let Some(device) = source.device.clone()
            && let Err(error) =
                device.and_then(|device| read_nvml(device, with_peers, &mut reading, recorder))
            && error.is_lost()
        {
            reading.lost = Some(error.to_string());
        }
        reading
    }

    fn unread(&self, readings: &Readings) -> Vec<String> {
        let mut unread = Vec::new();
        unread.extend(self.nvml_error.iter().map(|error| format!("all that NVML tells ({error})")));
        unread.extend(self.log.as_ref().err().map(|error| format!("the kernel's log ({error})")));
        if readings.lacks_ports {
            unread.push("the state of some network ports".to_owned());
        }
        for (what, prefixes) in [("memory", &["RAS", NVML_ECC][..]), ("PCIe", &["AER"])] {
            let is_one = |name: &String| prefixes.iter().any(|prefix| name.starts_with(prefix));
            let lacking =
                readings.gpus.iter().filter(|(_, it)| !it.uncorrectable.keys().any(is_one));
            let gpus = list(lacking.map(|(gpu, _)| gpu));
            if !gpus.is_empty() {
                unread.push(format!("{what} errors of GPU {gpus}, for want of counters"));
            }
        }
        unread
    }

    /// A GPU's PCIe link by NVML's word, for a virtual machine whose sysfs does not show it.
    pub(super) fn pcie(&self, gpu: GpuIndex, recorder: &mut Recorder) -> Option<PcieLink> {
        let device = self.gpus.get(&gpu)?.as_ref()?.device.as_ref()?.as_ref().ok()?;
        let show = |link: &nvml::PcieLink| Some(format!("Gen{} x{}", link.generation, link.width));
        let link = recorder.nvml("PCIe link", || device.pcie_link(), show).ok()?;
        PcieLink::of_generation(link.generation, link.width)
    }
}

/// Passes on only the error by which any call says that the GPU is lost.
fn unless_lost<T>(result: nvml::Result<T>) -> nvml::Result<Option<T>> {
    match result {
        Err(error) if error.is_lost() => Err(error),
        result => Ok(result.ok()),
    }
}

fn read_nvml(
    device: Device<'_>,
    with_peers: bool,
    reading: &mut Reading,
    recorder: &mut Recorder,
) -> nvml::Result<()> {
    let mut count = |name, call: &dyn Fn() -> nvml::Result<u64>| {
        unless_lost(recorder.nvml(name, call, |count| Some(count.to_string())))
    };
    let uncorrected = count("uncorrected ECC errors", &|| device.ecc_errors(Ecc::Uncorrected))?;
    reading.uncorrectable(NVML_ECC, uncorrected);
    reading
        .corrected(NVML_ECC, count("corrected ECC errors", &|| device.ecc_errors(Ecc::Corrected))?);
    reading.corrected("PCIe replay", count("PCIe replays", &|| device.pcie_replays())?);
    let processes = count("compute processes", &|| Ok(device.compute_processes()?.len() as u64))?;
    reading.in_use = processes > Some(0);
    let show = |mode: &ComputeMode| Some(format!("{mode:?}").to_lowercase());
    let mode = unless_lost(recorder.nvml("compute mode", || device.compute_mode(), show))?;
    reading.exclusive = mode == Some(ComputeMode::Exclusive);
    read_conditions(device, reading, recorder)?;
    read_nvlinks(device, with_peers, reading, recorder)
}

fn read_conditions(
    device: Device<'_>,
    reading: &mut Reading,
    recorder: &mut Recorder,
) -> nvml::Result<()> {
    let mut condition = |severity, text: String| reading.conditions.push(Event { severity, text });
    let show = |repairs: &Option<Repairs>| {
        let state = match (*repairs)? {
            Repairs { failed: true, .. } => "one has failed",
            Repairs { pending: true, .. } => "one is pending",
            _ => "none pending or failed",
        };
        Some(state.to_owned())
    };
    let repairs = recorder.nvml("memory repairs", || device.repairs(), show);
    if let Some(Repairs { failed, pending }) = unless_lost(repairs)?.flatten() {
        if failed {
            condition(Severity::Fail, "could not remap a row of bad memory".to_owned());
        }
        if pending {
            condition(Severity::Warn, "needs a reset to replace bad memory".to_owned());
        }
    }
    let show = |fabric: &Fabric| match fabric {
        Fabric::Ready => Some("ready, or not needed".to_owned()),
        Fabric::Waiting => Some("waiting for the fabric manager".to_owned()),
        Fabric::Failed(error) => Some(error.to_string()),
    };
    match unless_lost(recorder.nvml("NVSwitch fabric", || device.fabric(), show))? {
        Some(Fabric::Waiting) => {
            reading.fabric = Some("the fabric manager has not registered them".to_owned());
        }
        Some(Fabric::Failed(error)) => {
            condition(Severity::Warn, format!("is not in the NVSwitch fabric: {error}"));
            reading.fabric = Some(error.to_string());
        }
        Some(Fabric::Ready) | None => {}
    }
    Ok(())
}

fn read_nvlinks(
    device: Device<'_>,
    with_peers: bool,
    reading: &mut Reading,
    recorder: &mut Recorder,
) -> nvml::Result<()> {
    let links =
        recorder.nvml("NVLinks up", || device.nvlinks(), |it| Some(it.up.len().to_string()));
    let Some(links) = unless_lost(links)? else { return Ok(()) };
    reading.nvlinks = Some(links.up.len() as u32);
    let total = |counts: &Vec<(u32, u64)>| {
        Some(counts.iter().map(|(_, count)| *count).reduce(u64::saturating_add)?.to_string())
    };
    for (link, count) in recorder.nvml("NVLink errors", || device.nvlink_errors(&links), total)? {
        reading.corrected(format!("NVLink {link}"), Some(count));
    }
    if with_peers {
        let mut peers: BTreeMap<PciAddress, u32> = BTreeMap::new();
        let show = |ends: &Vec<FarEnd>| {
            let known = ends.iter().filter(|end| !matches!(end, FarEnd::Unknown(_))).count();
            (known > 0).then(|| format!("{known} of {} known", ends.len()))
        };
        for end in recorder.nvml("far ends of NVLinks", || Ok(device.far_ends(&links)), show)? {
            match end {
                FarEnd::Gpu(address) => {
                    let Ok(address) = address.parse() else { return Ok(()) };
                    *peers.entry(address).or_default() += 1;
                }
                FarEnd::Unknown(_) => return Ok(()),
                FarEnd::Switch | FarEnd::Cpu => {}
            }
        }
        reading.nvlinks_to = Some(peers.into_iter().collect());
    }
    Ok(())
}

fn management_ports(adapter: &Adapter) -> impl Iterator<Item = PortId> {
    let pci = adapter.pci.filter(|_| adapter.kind == AdapterKind::Management);
    adapter.ports.iter().filter_map(move |port| Some(PortId { pci: pci?, number: port.number }))
}

/// The ports of an adapter of the fast network, as far as their state is known.
fn ports(adapter: &Adapter, root: &Path, recorder: &mut Recorder) -> Vec<PortReading> {
    let (Some(pci), name) = (adapter.pci, &adapter.name) else { return Vec::new() };
    let directory = root.join(format!("sys/bus/pci/devices/{pci}"));
    let device_id = Entry::root(&directory.as_path()).hex("device");
    let read = |port: &Port| {
        let number = port.number;
        let downs = match adapter.fabric(port)? {
            topobind_node::topology::Fabric::Slingshot => format!("net/{name}/carrier_down_count"),
            _ => format!("infiniband/{name}/ports/{number}/counters/link_downed"),
        };
        Some(PortReading {
            id: PortId { pci, number },
            name: format!("{name}:{number}"),
            up: port.state? == PortState::Active,
            mbits: port.mbits,
            class: format!("{:?} {:?}", device_id, port.link_layer),
            downs: recorder.number((Source::Adapter, &downs), &directory.join(&downs)),
        })
    };
    adapter.ports.iter().filter_map(read).collect()
}
