//! Named sources, put in the order of the running node.
//!
//! amd-smi, rocm-smi and hwloc list GPUs by PCI address, and AMD's runtime in KFD's order. A source
//! may also lack a GPU that the runtime counts. So where the sources describe the running node, it
//! gives the order and the device files, they give all else that they know, and it fills their gaps.

use std::path::Path;

use crate::sys::tree::Entry;
use crate::topology::facts::GpuFacts;
use crate::topology::{Error, Facts, live};

impl Facts {
    /// These facts joined with the node at `root`, or unchanged if they describe another machine.
    pub fn joined_with_live(mut self, root: &Path) -> Result<Self, Error> {
        let Ok(mut live) = live::read(&Entry::root(&root)) else { return Ok(self) };
        // Sysfs lacks what only NVML shows, such as MIG instances.
        if live.gpus.len() < self.gpus.len() || self.gpus.is_empty() {
            return Ok(self);
        }
        live.notes.clear();

        if self.gpus.iter().any(|named| named.gpu.pci.is_none()) {
            if !live.gpus.is_sorted_by_key(|facts| facts.gpu.pci) {
                self.note(
                    "the source has no PCI addresses, and this node's runtime does not count in \
                     their order; its GPUs are taken to be in the runtime's",
                );
                return self.merge(live);
            }
            return Ok(self);
        }
        let is_live = |named: &GpuFacts| live.gpus.iter().any(|it| it.gpu.pci == named.gpu.pci);
        if !self.gpus.iter().all(is_live) {
            self.note("the source names GPUs that this node lacks, so its order is taken on trust");
            return Ok(self);
        }

        let identity = |facts: &GpuFacts| {
            let mut bare = GpuFacts::new(facts.gpu.vendor);
            bare.gpu.pci = facts.gpu.pci;
            bare.gpu.device.clone_from(&facts.gpu.device);
            bare.gpu.uuid.clone_from(&facts.gpu.uuid);
            bare
        };
        Self::new(live.gpus.iter().map(identity).collect())?.merge(self)?.merge(live)
    }
}
