//! Cores as Slurm numbers them.

use topobind_node::idset::IdSet;
use topobind_node::topology::{NumaNode, Topology};

/// The node's cores in the order of Slurm's core indices, which is hwloc's: socket by socket, and
/// within one by NUMA node. Linux may well number the CPUs of two sockets alternately.
pub fn in_slurm_order(node: &Topology) -> Vec<&IdSet> {
    let start = |numa: &NumaNode| {
        (socket_cpus(node, numa).and_then(|cpus| cpus.first()), numa.cpus.first())
    };
    let starts: Vec<_> = node.numa().iter().map(start).collect();
    let mut cores: Vec<&IdSet> = node.cores().iter().collect();
    cores.sort_by_cached_key(|core| {
        let home = node.numa().iter().position(|numa| numa.cpus.overlap(core) > 0);
        (home.is_none(), home.map(|home| starts[home]))
    });
    cores
}

/// The CPUs of the socket that holds a NUMA node, if that is known.
pub fn socket_cpus(node: &Topology, home: &NumaNode) -> Option<IdSet> {
    let socket = home.socket?;
    let within = node.numa().iter().filter(|numa| numa.socket == Some(socket));
    Some(within.fold(IdSet::new(), |cpus, numa| cpus.union(&numa.cpus)))
}
