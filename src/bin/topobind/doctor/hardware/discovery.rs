//! The node as topobind discovers it, held against the PCI bus and what `nvidia-smi` prints.

use std::io;
use std::process::{Command, Stdio};

use topobind_gpu::check::run::worker::Worker;
use topobind_node::sys::child;
use topobind_node::sys::tree::Entry;
use topobind_node::topology::live::pci::Bus;
use topobind_node::topology::live::{kfd_directory, nvidia};
use topobind_node::topology::vendor::Sensors;
use topobind_node::topology::visibility::is_mig;
use topobind_node::topology::{Gpu, GpuIndex, Topology, Vendor};

use super::{REPORT_IT, Settings, names};
use crate::doctor::findings::{Findings, Topic};

/// Reads the node, and gives it with the worker that did so.
pub(super) fn examine(settings: &Settings, findings: &mut Findings) -> Option<(Topology, Worker)> {
    // If NVML takes the worker with it, sysfs still tells the other parts which GPUs there are.
    let (topology, worker) = [true, false].into_iter().find_map(|with_nvml| {
        let found = discover(settings, with_nvml, findings);
        let report = |cause| {
            let source = if with_nvml { "" } else { " from sysfs alone" };
            let message = format!("cannot read the node{source}: {cause}");
            findings.error(Topic::Topology, message, REPORT_IT);
        };
        found.map_err(report).ok()
    })?;
    against_the_bus(settings, &topology, findings);
    if topology.gpus().is_empty() {
        return Some((topology, worker));
    }
    for note in topology.notes() {
        findings.warn(Topic::Topology, note, "see whether topobind topo shows the node rightly");
    }
    gaps(&topology, findings);
    let all: Vec<GpuIndex> = topology.gpus().iter().map(|gpu| gpu.index).collect();
    findings.ok_if_silent(Topic::Topology, format!("found {}", names(&all)));
    if uses_nvml(&topology.gpus()[0]) {
        against_nvidia_smi(settings, &topology, findings);
    }
    Some((topology, worker))
}

fn uses_nvml(gpu: &Gpu) -> bool {
    gpu.vendor.info().management.sensors == Sensors::Nvml
}

fn discover(
    settings: &Settings,
    with_nvml: bool,
    findings: &mut Findings,
) -> Result<(Topology, Worker), String> {
    let mut worker = settings.start(&[])?;
    match worker.discover(&settings.root, with_nvml.then_some(settings.deadline)) {
        Ok((topology, fallback)) => {
            if let Some(cause) = fallback {
                let fix =
                    "load NVIDIA's driver, and install libnvidia-ml.so.1 where ldconfig finds it";
                findings.error(Topic::Topology, format!("NVML is of no use: {cause}"), fix);
            }
            Ok((topology, worker))
        }
        Err(stop) => Err(settings.give_up(worker, stop)),
    }
}

/// Reports the GPUs of known models that are on the PCI bus, and that discovery lacks.
fn against_the_bus(settings: &Settings, topology: &Topology, findings: &mut Findings) {
    let directory = settings.root.as_path();
    let root = Entry::root(&directory);
    // KFD gives no address for a GPU that a cgroup hides, so each may be any that the driver holds.
    let mut nameless = topology.gpus().iter().filter(|gpu| gpu.pci.is_none()).count();
    for device in Bus::scan(&root).devices {
        let (files, address) = (&device.directory, device.address);
        let Some(vendor) = files.hex("vendor").and_then(Vendor::with_pci_id) else { continue };
        let info = vendor.info();
        let Some(product) = files.hex("device").and_then(|id| info.product(id)) else { continue };
        let link = files.join("driver").target().unwrap_or_default();
        let driver = link.rsplit('/').next().unwrap_or_default();
        let is_for_guests = driver.contains("vfio") || files.join("physfn").target().is_some();
        let is_found = topology.gpus().iter().any(|gpu| gpu.pci == Some(address));
        if is_found || is_for_guests || nvidia::is_excluded(&root, address) {
            continue;
        }
        let gpu = format!("the {} at {address} is on the PCI bus", product.name);
        if driver == info.driver.name {
            // Discovery keeps the GPUs of one vendor, and has a note on the others.
            if topology.gpus().first().is_some_and(|first| first.vendor != vendor) {
                continue;
            }
            if nameless > 0 {
                nameless -= 1;
                continue;
            }
            // A container can shorten NVIDIA's list, but KFD's is whole if it is there at all.
            if info.management.sensors == Sensors::Nvml || kfd_directory(&root).is_none() {
                let message = format!("{gpu}, and its driver does not show it to this process");
                findings.warn(Topic::Topology, message, "run this outside any container");
                continue;
            }
        }
        let message = format!("{gpu}, but the {} driver has not brought it up", info.driver.name);
        findings.error(Topic::Topology, message, "see what the kernel's log says of that address");
    }
}

/// What placement and the check need to know of each GPU.
fn gaps(topology: &Topology, findings: &mut Findings) {
    let mut require = |what: &str, is_known: fn(&Gpu) -> bool| {
        let lacking = topology.gpus().iter().filter(|gpu| !gpu.hidden && !is_known(gpu));
        let lacking: Vec<GpuIndex> = lacking.map(|gpu| gpu.index).collect();
        if !lacking.is_empty() {
            let message = format!("found no {what} for {}", names(&lacking));
            findings.warn(Topic::Topology, message, "topology= can add what discovery lacks");
        }
    };
    require("PCI address", |gpu| gpu.pci.is_some());
    require("device file", |gpu| gpu.device.is_some());
    require("nearby CPUs", |gpu| !gpu.cpus.is_empty());
    // Many of AMD's cards have no serial number to make one from.
    require("UUID", |gpu| gpu.uuid.is_some() || !uses_nvml(gpu));
}

/// `None` if it is not installed, or failed. Only the latter is a finding.
fn nvidia_smi(settings: &Settings, arguments: &[&str], findings: &mut Findings) -> Option<String> {
    let mut command = Command::new("nvidia-smi");
    let cause = match child::run(command.args(arguments).stdin(Stdio::null()), settings.deadline) {
        Ok(outcome) if outcome.succeeded() => {
            return Some(String::from_utf8_lossy(&outcome.stdout).into_owned());
        }
        Ok(outcome) => outcome.describe(),
        Err(error) if error.kind() == io::ErrorKind::NotFound => return None,
        Err(error) => format!("cannot be run: {error}"),
    };
    let message = format!("nvidia-smi {} {cause}", arguments.join(" "));
    findings.warn(Topic::Topology, message, "run it by hand; topobind itself does not need it");
    None
}

fn against_nvidia_smi(settings: &Settings, topology: &Topology, findings: &mut Findings) {
    // It lists whole GPUs, and only those that this process may open.
    if topology.gpus().iter().any(is_mig) {
        return;
    }
    let open: Vec<&Gpu> = topology.gpus().iter().filter(|gpu| !gpu.hidden).collect();
    let query = ["--query-gpu=uuid", "--format=csv,noheader"];
    let Some(list) = nvidia_smi(settings, &query, findings) else { return };
    let theirs: Vec<&str> = list.split_whitespace().collect();
    let ours: Vec<&str> = open.iter().map(|gpu| gpu.uuid.as_deref().unwrap_or("?")).collect();
    if theirs != ours {
        let (theirs, ours) = (theirs.join(" "), ours.join(" "));
        let message = format!("nvidia-smi lists {theirs}, and topobind found {ours}");
        return findings.error(Topic::Topology, message, REPORT_IT);
    }
    findings.ok(Topic::Topology, "nvidia-smi lists the same GPUs");
    if open.len() > 1
        && let Some(table) = nvidia_smi(settings, &["topo", "-m"], findings)
    {
        match differing_link(topology, &open, &table) {
            Ok(None) => findings.ok(Topic::Topology, "nvidia-smi shows the same NVLinks"),
            Ok(Some(message)) => findings.error(Topic::Topology, message, REPORT_IT),
            Err(cause) => {
                let message = format!("cannot read the output of nvidia-smi topo -m: {cause}");
                findings.warn(Topic::Topology, message, "send that output as a bug report");
            }
        }
    }
}

/// The first pair of GPUs for which a table of `nvidia-smi topo -m` has another number of NVLinks.
fn differing_link(ours: &Topology, gpus: &[&Gpu], table: &str) -> Result<Option<String>, String> {
    let theirs = Topology::from_bytes(table.as_bytes()).map_err(|error| error.to_string())?;
    if theirs.gpus().len() != gpus.len() {
        return Err(format!("it has {} GPUs", theirs.gpus().len()));
    }
    let mut pairs = (0..gpus.len()).flat_map(|b| (0..b).map(move |a| (a, b)));
    Ok(pairs.find_map(|(a, b)| {
        let shown = theirs.link(GpuIndex(a), GpuIndex(b)).width.unwrap_or(0);
        let (a, b) = (gpus[a].index, gpus[b].index);
        let found = ours.link(a, b).width.unwrap_or(0);
        (shown != found).then(|| {
            format!(
                "nvidia-smi shows {shown} NVLinks between GPU {a} and {b}, and topobind {found}"
            )
        })
    }))
}
