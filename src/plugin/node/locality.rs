//! Tells PMIx where each local rank is, which Slurm does not.
//!
//! MPI libraries split communicators by it. Every value is a string or a number: a client that
//! meets a type newer than itself, as PMIx 3 does device distances, fails in `MPI_Init`.

use std::ffi::CStr;

use topobind_node::idset::IdSet;
use topobind_node::slurm::pmix;
use topobind_node::topology::{GpuIndex, Topology};

use crate::plugin::ffi::pmix::{Server, Value};

/// The rank's GPUs, as in `TOPOBIND_GPUS`.
const GPUS_KEY: &CStr = c"topobind.gpus";

/// A rank as it will run.
pub(super) struct Placed<'a> {
    pub rank: u32,
    pub cpus: &'a IdSet,
    pub gpus: &'a [GpuIndex],
}

/// Publishes the ranks of a namespace, or gives one line on why not.
pub(super) fn publish(
    namespace: &str,
    node: &Topology,
    ranks: &[Placed<'_>],
) -> Result<(), String> {
    let Some(server) = Server::find() else { return Ok(()) };
    let release = pmix::release(&server.version);
    if !pmix::takes_locality(release) {
        return Err(format!("PMIx {release} is older than {}", pmix::OLDEST));
    }
    for (placed, keys) in ranks.iter().zip(describe(node, ranks)) {
        for (key, value) in keys {
            let stored = server.store(namespace, placed.rank, key, &value);
            stored.map_err(|status| format!("PMIx refused {key:?} with status {status}"))?;
        }
    }
    Ok(())
}

/// The keys of each rank. What is unknown is left out, and a rank that may run anywhere has none
/// about CPUs: to MPI that means unbound.
fn describe(node: &Topology, ranks: &[Placed<'_>]) -> Vec<Vec<(&'static CStr, Value)>> {
    let all = node.numa().iter().fold(IdSet::new(), |all, numa| all.union(&numa.cpus));
    let mut sockets_so_far: Vec<Option<u32>> = Vec::new();
    let one = |placed: &Placed<'_>| {
        let mut keys = Vec::new();
        let ranges = Ranges::of(node, placed.cpus);
        if !ranges.numa.is_empty() && !all.is_subset(placed.cpus) {
            keys.push((c"pmix.cpuset", Value::Text(format!("hwloc:{}", placed.cpus))));
            keys.push((c"pmix.locstr", Value::Text(ranges.locality_string())));
            let socket = ranges.sockets.first();
            let before = sockets_so_far.iter().filter(|other| **other == socket).count();
            keys.push((c"pmix.pkgrank", Value::Number(before as u16)));
            sockets_so_far.push(socket);
        }
        if !placed.gpus.is_empty() {
            let gpus: Vec<String> = placed.gpus.iter().map(GpuIndex::to_string).collect();
            keys.push((GPUS_KEY, Value::Text(gpus.join(","))));
        }
        keys
    };
    ranks.iter().map(one).collect()
}

/// The parts of the node that a rank's CPUs touch.
struct Ranges<'a> {
    node: &'a Topology,
    cpus: &'a IdSet,
    numa: IdSet,
    sockets: IdSet,
}

impl<'a> Ranges<'a> {
    fn of(node: &'a Topology, cpus: &'a IdSet) -> Self {
        let touched = || node.numa().iter().filter(|numa| numa.cpus.overlap(cpus) > 0);
        let numa = touched().map(|numa| numa.id).collect();
        Self { node, cpus, numa, sockets: touched().filter_map(|numa| numa.socket).collect() }
    }

    /// Such as `SK0:L30-1:L20-15:L10-15:CR0-15:HT0-15:NM0`. Ranks compare these only with each
    /// other, so any numbering will do. A core stands for its own L1 and L2 caches.
    fn locality_string(&self) -> String {
        let touched = |parts: &[IdSet]| -> IdSet {
            (0..)
                .zip(parts)
                .filter(|(_, cpus)| cpus.overlap(self.cpus) > 0)
                .map(|it| it.0)
                .collect()
        };
        let (caches, cores) = (touched(self.node.l3_caches()), touched(self.node.cores()));
        let levels = [
            ("SK", &self.sockets),
            ("L3", &caches),
            ("L2", &cores),
            ("L1", &cores),
            ("CR", &cores),
            ("HT", self.cpus),
            ("NM", &self.numa),
        ];
        let known = levels.into_iter().filter(|(_, parts)| !parts.is_empty());
        known.map(|(level, parts)| format!("{level}{parts}")).collect::<Vec<_>>().join(":")
    }
}
