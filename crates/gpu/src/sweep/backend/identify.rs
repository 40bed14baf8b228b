//! Finding the topology's GPUs among the devices that a runtime shows.

use topobind_node::topology::{Gpu, GpuIndex, PciAddress, Topology};

use crate::driver::gpu::{Listed, Ordinal};

/// Why no device of a runtime is a given GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NotFound {
    /// The runtime does not show it.
    Missing,
    /// It may be among those shown, but cannot be picked out, for this reason.
    Unsure(&'static str),
}

/// A MIG instance's UUID, as the digits that CUDA gives.
fn mig_digits(gpu: &Gpu) -> Option<String> {
    Some(gpu.uuid.as_ref()?.strip_prefix("MIG-")?.replace('-', "").to_ascii_lowercase())
}

fn address(device: &Listed) -> Option<PciAddress> {
    device.pci.parse().ok()
}

fn siblings(topology: &Topology, pci: PciAddress) -> Vec<GpuIndex> {
    topology.gpus().iter().filter(|gpu| gpu.pci == Some(pci)).map(|gpu| gpu.index).collect()
}

/// Whether a device is the GPU at an address, or one of its partitions. HIP gives a partition's
/// number as the PCI function, whatever else is hidden.
fn belongs(topology: &Topology, device: &Listed, gpu: PciAddress) -> bool {
    let Some(shown) = address(device) else { return false };
    let is_same_slot = PciAddress { function: gpu.function, ..shown } == gpu;
    shown == gpu || is_same_slot && siblings(topology, shown).is_empty()
}

/// The device that is this GPU. Where that is in doubt, the GPU is not called missing.
pub fn identify(
    topology: &Topology,
    wanted: &[GpuIndex],
    index: GpuIndex,
    listed: &[Listed],
) -> Result<Ordinal, NotFound> {
    let gpu = topology.gpu(index);
    let beside_mig =
        NotFound::Unsure("with MIG, CUDA shows a process one instance, and this GPU is not it");
    if let Some(digits) = mig_digits(gpu) {
        let found = listed.iter().find(|device| device.uuid.as_ref() == Some(&digits));
        return found.map(|device| device.ordinal).ok_or(beside_mig);
    }
    let Some(pci) = gpu.pci else {
        let all_shown = listed.len() == topology.gpus().len();
        let why = "the topology gives no PCI address by which to find it";
        return if all_shown { Ok(listed[index.0].ordinal) } else { Err(NotFound::Unsure(why)) };
    };

    let siblings = siblings(topology, pci);
    let mut shown: Vec<&Listed> =
        listed.iter().filter(|device| belongs(topology, device, pci)).collect();
    let function = |device: &Listed| address(device).map(|address| usize::from(address.function));
    shown.sort_by_key(|device| function(device));
    if shown.is_empty() {
        let has_mig = topology.gpus().iter().any(|gpu| mig_digits(gpu).is_some());
        return Err(if has_mig { beside_mig } else { NotFound::Missing });
    }
    let rank = siblings.partition_point(|&other| other < index);
    let ours: Vec<GpuIndex> =
        siblings.iter().copied().filter(|other| wanted.contains(other)).collect();
    // A partition that a cgroup hides has no address, so the rank is then not the number.
    let are_numbered = shown.iter().any(|device| function(device) != Some(pci.function.into()))
        && topology.gpus().iter().all(|gpu| gpu.pci.is_some());
    let found = if shown.len() == siblings.len() {
        shown.get(rank)
    } else if are_numbered {
        let numbered = shown.iter().find(|device| function(device) == Some(rank));
        Some(numbered.ok_or(NotFound::Missing)?)
    } else if shown.len() == ours.len() {
        shown.get(ours.partition_point(|&other| other < index))
    } else {
        None
    };
    found
        .map(|device| device.ordinal)
        .ok_or(NotFound::Unsure("it cannot be told from the other partitions of its GPU"))
}

/// The addresses of devices that are no GPU of the topology.
pub fn unknown_devices(topology: &Topology, listed: &[Listed]) -> Vec<String> {
    let known = |device: &Listed| {
        let is = |pci| belongs(topology, device, pci);
        topology.gpus().iter().any(|gpu| gpu.pci.is_none_or(is))
    };
    listed.iter().filter(|device| !known(device)).map(|device| device.pci.clone()).collect()
}
