//! Whether the check fits beside slurmd, whose memory cgroup a prolog shares.

use std::collections::BTreeSet;

use topobind_node::slurm::conf::SlurmConf;
use topobind_node::topology::Topology;

use crate::sweep::links::Links;

/// What a GPU runtime is allowed for each GPU that it opens, in MiB. It is an estimate.
const RUNTIME_MIB: u64 = 256;

/// A node's `MemSpecLimit` beside what the check needs of the host's memory, all in MiB.
#[derive(Clone, Copy, Debug)]
pub struct MemoryLimit {
    pub limit: u64,
    /// With less, the kernel would kill the check or slurmd.
    pub least: u64,
    /// What leaves room for the runtime on every GPU.
    pub ample: u64,
}

impl MemoryLimit {
    /// `None` if slurmd has no limit.
    pub fn of(conf: &SlurmConf, node: &str, topology: &Topology) -> Option<Self> {
        let limit = conf.slurmd_memory(node)?;
        // In a round, each NUMA node with a GPU sends from one buffer and receives into another.
        let homes: BTreeSet<_> = topology.gpus().iter().map(|gpu| gpu.numa).collect();
        let buffers = 2 * homes.len() as u64 * (Links::default().bytes >> 20);
        let ample = buffers + RUNTIME_MIB * topology.gpus().len() as u64;
        Some(Self { limit, least: buffers + RUNTIME_MIB, ample })
    }

    /// Why the check must not start.
    pub fn obstacle(self) -> Option<String> {
        let Self { limit, least, .. } = self;
        (limit < least).then(|| {
            format!("the check needs at least {least} MiB beside slurmd, and MemSpecLimit={limit}")
        })
    }
}
