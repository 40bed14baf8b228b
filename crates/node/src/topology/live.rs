//! The running node, or a copy of its `/sys` and `/proc`. Nothing here loads a GPU library.

mod host;
mod network;
pub mod nvidia;
pub mod pci;

use std::fmt::Write;
use std::path::Path;

pub use network::refresh_ports;
use pci::Bus;

use super::facts::{Claim, Facts, pairs};
use super::read::kfd;
use super::{Error, LinkKind, Topology, builtin};
use crate::sys::tree::Entry;

const KFD_DIRECTORIES: [&str; 2] =
    ["sys/devices/virtual/kfd/kfd/topology", "sys/class/kfd/kfd/topology"];

/// The node whose root is `root`: its AMD GPUs from KFD, or its NVIDIA GPUs from the PCI tree.
/// A node without GPUs still has its NUMA nodes.
pub fn discover(root: &Path) -> Result<Topology, Error> {
    read(&Entry::root(&root))?.resolve()
}

/// Whether NVIDIA's driver has GPUs, so that NVML would tell more than [`discover`].
pub fn has_nvidia(root: &Path) -> bool {
    !Entry::root(&root).join(nvidia::GPUS).names().is_empty()
}

/// Whether a driver of either vendor has GPUs.
pub fn has_gpus(root: &Path) -> bool {
    has_nvidia(root) || kfd_directory(&Entry::root(&root)).is_some()
}

/// A text that changes when a snapshot of the node goes stale: with a reboot, a reloaded driver,
/// other partitions or MIG instances, or other CPUs. No cgroup has a bearing on it.
pub fn fingerprint(root: &Path) -> String {
    let root = Entry::root(&root);
    let word = |directory: &Entry<'_>, name| directory.value::<String>(name).unwrap_or_default();
    let boot = word(&root, "proc/sys/kernel/random/boot_id");
    let mut print = format!("boot={boot} cpus={}", word(&root, "sys/devices/system/cpu/online"));
    if let Some((directory, nodes)) = kfd_directory(&root) {
        write!(print, " kfd={}/{nodes}", word(&directory, "generation_id")).ok();
    }
    for address in root.join(nvidia::GPUS).names() {
        write!(print, " {address}").ok();
    }
    for (minor, gpu) in root.join(nvidia::CAPABILITIES).numbered("gpu") {
        for ((gpu_instance, compute_instance), _) in nvidia::instances(&gpu) {
            write!(print, " mig={minor}/{gpu_instance}/{compute_instance}").ok();
        }
    }
    print
}

/// The KFD tree, and how many nodes it has.
pub fn kfd_directory<'a>(root: &Entry<'a>) -> Option<(Entry<'a>, usize)> {
    KFD_DIRECTORIES.into_iter().find_map(|path| {
        let directory = root.join(path);
        let nodes = directory.join("nodes").names().len();
        (nodes > 0).then_some((directory, nodes))
    })
}

pub(super) fn read(root: &Entry<'_>) -> Result<Facts, Error> {
    let bus = Bus::scan(root);
    let mut nvidia = nvidia::facts(&nvidia::cards(root, &bus))?;
    if !nvidia.gpus.is_empty() {
        nvidia::note_fallback(&mut nvidia, "NVML was not used");
    }
    assemble(root, &bus, nvidia)
}

/// The node with its NVIDIA GPUs, which may be none, or else with its AMD GPUs.
pub fn assemble(root: &Entry<'_>, bus: &Bus<'_>, nvidia: Facts) -> Result<Facts, Error> {
    let amd = kfd_directory(root)
        .map(|(directory, _)| kfd::read(&directory))
        .transpose()?
        .unwrap_or_default();
    // A step has one runtime. The usual mix is a processor's own graphics beside real cards.
    let instinct = amd.gpus.iter().any(|facts| facts.gpu.model.is_some());
    let from_kfd = instinct || amd.gpus.len() > nvidia.gpus.len();
    let (mut facts, other) = if from_kfd { (amd, nvidia) } else { (nvidia, amd) };
    if let Some(left_out) = other.gpus.first() {
        let maker = left_out.gpu.vendor.info().name;
        facts.note(format!("the node has GPUs of two vendors; those of {maker} are left out"));
    }
    host::describe(root, &mut facts)?;
    bus.locate(&mut facts);
    // KFD lists a PCIe pair only where peer access is on, but it misses no XGMI.
    for (a, b) in pairs(facts.gpus.len()) {
        let (x, y) = (&facts.gpus[a], &facts.gpus[b]);
        let placed = x.place.is_some() && y.place.is_some() && x.gpu.pci != y.gpu.pci;
        if placed && from_kfd {
            facts.default_to(a, b, Claim::of(LinkKind::Pcie));
        }
    }
    if root.value::<String>("sys/class/dmi/id/board_name").as_deref() == Some("HPE CRAY EX235A") {
        narrow_to_caches(&mut facts);
    }
    Ok(facts)
}

/// On Frontier's board each GCD is wired to one L3 cache, and the firmware names only its NUMA node.
fn narrow_to_caches(facts: &mut Facts) {
    let board = builtin::facts("mi250x").unwrap_or_default();
    for ours in &mut facts.gpus {
        let same = board
            .gpus
            .iter()
            .find(|known| (known.gpu.pci, known.gpu.numa) == (ours.gpu.pci, ours.gpu.numa));
        let near = same.map(|known| known.gpu.cpus.intersection(&ours.gpu.cpus));
        if let Some(near) = near.filter(|near| !near.is_empty()) {
            ours.gpu.cpus = near;
        }
    }
}
