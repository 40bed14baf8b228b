//! How stored state names a GPU, so that it is not taken for the one that replaced it.

use serde::{Deserialize, Serialize};

use crate::topology::visibility::package;
use crate::topology::{GpuIndex, PciAddress, Topology};

/// A package. Links belong to it, not to its partitions.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Identity {
    /// Its first partition. It counts only where an address is unknown.
    pub index: GpuIndex,
    pub pci: Option<PciAddress>,
    pub uuid: Option<String>,
}

impl Identity {
    /// That of the package which holds a GPU.
    pub fn of(topology: &Topology, gpu: GpuIndex) -> Self {
        let first = topology.gpu(package(topology, gpu));
        Self { index: first.index, pci: first.pci, uuid: first.uuid.clone() }
    }

    /// Whether two are in one slot.
    pub fn is_in_place_of(&self, other: &Self) -> bool {
        match (self.pci, other.pci) {
            (Some(a), Some(b)) => a == b,
            _ => self.index == other.index,
        }
    }

    /// Whether the GPU that is now in its slot is known to be another.
    pub fn is_replaced_by(&self, now: &Self) -> bool {
        matches!((&self.uuid, &now.uuid), (Some(a), Some(b)) if a != b)
    }

    /// The package's first partition, if the same device is still in the same place.
    pub fn find(&self, topology: &Topology) -> Option<GpuIndex> {
        let gpu = topology.gpus().iter().find(|gpu| match (gpu.pci, self.pci) {
            (Some(here), Some(stored)) => here == stored,
            _ => gpu.index == self.index,
        })?;
        let replaced = matches!((&gpu.uuid, &self.uuid), (Some(a), Some(b)) if a != b);
        (!replaced).then(|| package(topology, gpu.index))
    }
}
