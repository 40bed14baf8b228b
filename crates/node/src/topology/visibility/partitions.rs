//! Devices that are parts of one GPU: AMD's compute partitions and NVIDIA's MIG instances.

use crate::topology::{Gpu, GpuIndex, Topology};

/// Whether a device is a MIG instance. It has no peer access, and goes by its UUID alone.
pub fn is_mig(gpu: &Gpu) -> bool {
    gpu.uuid.as_ref().is_some_and(|uuid| uuid.starts_with("MIG-"))
}

/// The partitions of a GPU's package, or the GPU itself if it is whole.
pub fn partitions(topology: &Topology, gpu: GpuIndex) -> impl Iterator<Item = GpuIndex> + '_ {
    let all = topology.gpus().iter().map(|other| other.index);
    all.filter(move |other| topology.same_package(gpu, *other))
}

/// The first partition of a GPU's package, which stands for it.
pub fn package(topology: &Topology, gpu: GpuIndex) -> GpuIndex {
    partitions(topology, gpu).next().unwrap_or(gpu)
}
