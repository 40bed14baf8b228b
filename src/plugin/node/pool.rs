//! The CPUs that Slurm gave a step on this node, from which `cores=` takes.

use topobind_node::idset::IdSet;
use topobind_node::topology::Topology;

/// The CPUs of the cores that Slurm numbers so, or `None` if its numbers do not fit the node.
///
/// `masks` are the tasks'. They lie within the step's cores, unless the tasks are not bound at all.
pub(super) fn of_cores(
    node: &Topology,
    numbers: &IdSet,
    threads_a_core: Option<u32>,
    masks: &[IdSet],
) -> Option<IdSet> {
    // Slurm numbers the cores as hwloc does: depth first, and each level by its lowest CPU.
    let mut cores: Vec<&IdSet> = node.cores().iter().collect();
    cores.sort_by_key(|core| {
        let numa = node.numa().iter().find(|numa| numa.cpus.overlap(core) > 0);
        let socket = numa.and_then(|numa| numa.socket);
        let of_socket = node.numa().iter().filter(|other| other.socket == socket);
        let cache = node.l3_caches().iter().find(|cache| cache.overlap(core) > 0);
        [
            of_socket.filter_map(|other| other.cpus.first()).min(),
            numa.and_then(|numa| numa.cpus.first()),
            cache.and_then(IdSet::first),
            core.first(),
        ]
    });
    let own: Vec<&IdSet> =
        numbers.iter().map(|at| cores.get(at as usize).copied()).collect::<Option<_>>()?;
    let whole: IdSet = own.iter().flat_map(|core| core.iter()).collect();
    let covers_all = |mask: &IdSet| own.iter().all(|core| core.overlap(mask) > 0);
    if own.is_empty() || !masks.iter().all(|mask| mask.is_subset(&whole) || covers_all(mask)) {
        return None;
    }
    let threads = threads_a_core.map_or(usize::MAX, |threads| threads.max(1) as usize);
    Some(own.iter().flat_map(|core| core.iter().take(threads)).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Two sockets of two cores, with the even CPUs on the first, as Dell's firmware numbers them.
    fn pool(numbers: &str, threads: Option<u32>, mask: &str) -> Option<String> {
        let node = serde_json::json!({"version": 1, "gpus": [], "cores": ["0,4", "1,5", "2,6", "3,7"],
            "numa": [{"id": 0, "socket": 0, "cpus": "0,2,4,6"}, {"id": 1, "socket": 1, "cpus": "1,3,5,7"}]});
        let node = serde_json::from_value(node).unwrap();
        let pool = of_cores(&node, &numbers.parse().unwrap(), threads, &[mask.parse().unwrap()]);
        pool.map(|cpus| cpus.to_string())
    }

    #[test]
    fn slurms_cores_are_counted_socket_by_socket() {
        assert_eq!(pool("0-1", None, "0").unwrap(), "0,2,4,6");
        assert_eq!(pool("2-3", Some(1), "1").unwrap(), "1,3");
        assert_eq!(pool("1", None, "0-7").unwrap(), "2,6");
    }

    #[test]
    fn numbers_that_contradict_the_node_or_the_masks_are_not_used() {
        assert_eq!(pool("3-4", None, "3"), None);
        assert_eq!(pool("0-1", None, "1"), None);
    }
}
