//! The runtime's own list of devices, held against the GPUs that were discovered.

use topobind_gpu::driver::gpu::{Cause, Listed};
use topobind_gpu::sweep::backend::identify::{identify, unknown_devices};
use topobind_node::topology::visibility::{Assignment, Device, is_mig};
use topobind_node::topology::{GpuIndex, Vendor};

use super::{Node, REPORT_IT, Report, Settings, names};
use crate::doctor::findings::{Findings, Topic};

/// Returns those of this process's GPUs that the runtime shows.
pub(super) fn examine(node: &Node<'_>, report: &mut Report) -> Vec<GpuIndex> {
    let unfiltered = node.visible.only(None);
    let listing = node.settings.ask(&unfiltered, |worker| {
        if let Ok(installed) = worker.runtime_version(node.vendor)? {
            (report.system.runtime, report.system.library) = (Some(installed.name), installed.file);
        }
        worker.list_devices(node.vendor)
    });
    let findings = &mut report.findings;
    if !has_access(node, findings) {
        return Vec::new();
    }
    match listing {
        Ok(Ok(listed)) => return compare(node, &listed, findings),
        Ok(Err(error)) if error.cause == Cause::NoLibrary => {
            let fix = "install the runtime where ldconfig finds it, or ROCm in /opt/rocm";
            findings.untested(Topic::Runtime, error, fix);
        }
        Ok(Err(error)) if error.cause == Cause::Busy => {
            findings.untested(Topic::Runtime, error, "run this on an idle node");
        }
        Ok(Err(error)) => findings.error(Topic::Runtime, error, REPORT_IT),
        Err(cause) => {
            findings.error(Topic::Runtime, format!("it does not start: {cause}"), REPORT_IT)
        }
    }
    Vec::new()
}

/// Whether this process may use any GPU. That it may not says nothing of the machine.
fn has_access(node: &Node<'_>, findings: &mut Findings) -> bool {
    let all = || node.topology.gpus().iter().map(|gpu| gpu.index);
    let forbidden: Vec<GpuIndex> =
        all().filter(|gpu| node.visible.device(*gpu) == Device::Forbidden).collect();
    if !forbidden.is_empty() {
        let message = format!("this user may not open the device file of {}", names(&forbidden));
        findings.untested(Topic::Runtime, message, "join the file's group, often render or video");
        return false;
    }
    let hidden: Vec<GpuIndex> = all().filter(|gpu| !node.gpus.contains(gpu)).collect();
    let message = format!("a cgroup, a container or a variable hides {}", names(&hidden));
    let fix = "to try all GPUs, run this outside any job, with no visible-device variable";
    if node.gpus.is_empty() {
        findings.untested(Topic::Runtime, message, fix);
    } else if !hidden.is_empty() {
        findings.warn(Topic::Runtime, message, fix);
    }
    !node.gpus.is_empty()
}

fn compare(node: &Node<'_>, listed: &[Listed], findings: &mut Findings) -> Vec<GpuIndex> {
    let topology = node.topology;
    let mut errors: Vec<String> = (unknown_devices(topology, listed).iter())
        .map(|pci| format!("it shows a GPU at {pci}, which topobind did not discover"))
        .collect();
    let mut usable = node.gpus.clone();
    let mut success = "it shows only GPUs that topobind discovered".to_owned();
    // Which MIG instances CUDA shows without a list is its own choice. The lists try each.
    if !topology.gpus().iter().any(is_mig) {
        let expected = node.visible.shown(node.vendor, |_| None);
        let is_missing = |gpu: &&GpuIndex| identify(topology, &expected, **gpu, listed).is_err();
        for missing in expected.iter().filter(is_missing) {
            errors.push(format!("it does not show {}", node.name(*missing)));
            usable.retain(|gpu| gpu != missing);
        }
        if errors.is_empty() {
            errors.extend(difference(node, &expected, listed));
        }
        success = format!("it shows {} in the order that topobind expects", names(&expected));
    }
    if errors.is_empty() {
        findings.ok(Topic::Runtime, success);
    }
    errors.into_iter().for_each(|message| findings.error(Topic::Runtime, message, REPORT_IT));
    usable
}

/// The devices that the runtime shows under these variables. To have none is no error.
pub(super) fn list(node: &Node<'_>, variables: &[Assignment]) -> Result<Vec<Listed>, String> {
    match node.settings.ask(variables, |worker| worker.list_devices(node.vendor))? {
        Err(error) if error.cause == Cause::NoDevice => Ok(Vec::new()),
        listed => listed.map_err(|error| error.to_string()),
    }
}

/// How the runtime's devices differ from these GPUs in this order, if they do.
pub(super) fn difference(node: &Node<'_>, gpus: &[GpuIndex], listed: &[Listed]) -> Option<String> {
    let is_in_place = |(gpu, device): (&GpuIndex, &Listed)| {
        identify(node.topology, gpus, *gpu, listed) == Ok(device.ordinal)
    };
    if gpus.len() != listed.len() || !gpus.iter().zip(listed).all(is_in_place) {
        let join = |all: Vec<String>| if all.is_empty() { "no GPU".into() } else { all.join(", ") };
        let shown = join(listed.iter().map(|device| device.pci.to_lowercase()).collect());
        let expected = join(gpus.iter().map(|gpu| node.name(*gpu)).collect());
        return Some(format!("the runtime shows {shown}, and topobind expects {expected}"));
    }
    gpus.iter().zip(listed).find_map(|(gpu, device)| {
        let uuid = node.topology.gpu(*gpu).uuid.as_ref()?;
        let digits = uuid.split_once('-')?.1.replace('-', "").to_ascii_lowercase();
        let given = device.uuid.as_deref()?;
        (given != digits).then(|| {
            format!("{} has the UUID {uuid}, and the runtime gives {given}", node.name(*gpu))
        })
    })
}

/// Tells a machine without GPUs from one whose GPUs discovery has missed.
pub(super) fn examine_without_gpus(settings: &Settings, report: &mut Report) {
    for vendor in Vendor::ALL {
        if let Ok(Ok(listed)) = settings.ask(&[], |worker| worker.list_devices(vendor)) {
            let addresses: Vec<&str> = listed.iter().map(|device| device.pci.as_str()).collect();
            let message =
                format!("found no GPU, but a runtime shows some at {}", addresses.join(", "));
            return report.findings.error(Topic::Topology, message, REPORT_IT);
        }
    }
    let fix = "run this on a GPU node, with the GPU driver loaded";
    report.findings.untested(Topic::Topology, "found no AMD or NVIDIA GPU", fix);
}
