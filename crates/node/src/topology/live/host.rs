//! NUMA nodes, sockets, cores with their kinds, and L3 caches from sysfs.

use crate::idset::IdSet;
use crate::sys::tree::Entry;
use crate::topology::{Error, Facts, NumaNode, limits};

pub(super) fn describe(root: &Entry<'_>, facts: &mut Facts) -> Result<(), Error> {
    let system = root.join("sys/devices/system");
    let listed = system.join("node").numbered("node");
    if listed.len() > limits::NUMA_NODES {
        return Err(Error::too_many("NUMA nodes", limits::NUMA_NODES));
    }
    let cpus_of = |(id, node): &(u32, Entry<'_>)| (*id, node.value("cpulist"));
    let mut nodes: Vec<(u32, Option<IdSet>)> = listed.iter().map(cpus_of).collect();
    if nodes.is_empty() {
        // A kernel built without NUMA.
        nodes.extend(system.value("cpu/online").map(|cpus| (0, Some(cpus))));
    }
    if nodes.is_empty() {
        return Ok(());
    }

    // KFD numbers its CPU nodes densely, and Linux need not.
    facts.numa.clear();
    let directory = |cpu: u32| system.join(&format!("cpu/cpu{cpu}/topology"));
    let mut all = IdSet::new();
    // A GH200 also has nodes with neither CPUs nor memory, which wait for MIG instances.
    let with_memory: Option<IdSet> = system.value("node/has_memory");
    for (id, cpus) in nodes {
        let node = facts.numa_node(id)?;
        let has_memory = with_memory.as_ref().is_none_or(|nodes| nodes.contains(id));
        node.memory_only = has_memory && cpus.as_ref().is_some_and(IdSet::is_empty);
        let cpus = cpus.unwrap_or_default();
        node.memoryless = !has_memory && !cpus.is_empty();
        all = all.union(&cpus);
        node.socket = cpus.first().and_then(|cpu| directory(cpu).value("physical_package_id"));
        node.cpus = cpus;
    }
    for at in 0..facts.numa.len() {
        if facts.numa[at].memoryless {
            facts.numa[at].nearest_memory = nearest_memory(&system, &facts.numa, facts.numa[at].id);
        }
    }
    if all.len() > limits::CORES {
        return Err(Error::too_many("CPUs", limits::CORES));
    }
    facts.cores = divide(&all, |cpu| directory(cpu).value("thread_siblings_list"));
    facts.slow_cpus = slow_cpus(root, &facts.cores);
    let caches = |cpu: u32| system.join(&format!("cpu/cpu{cpu}/cache"));
    let indices = all.first().map(|cpu| caches(cpu).numbered("index")).unwrap_or_default();
    if let Some((l3, _)) = indices.iter().rfind(|(_, cache)| cache.value("level") == Some(3)) {
        facts.l3_caches =
            divide(&all, |cpu| caches(cpu).value(&format!("index{l3}/shared_cpu_list")));
    }
    Ok(())
}

/// The node with CPUs and memory that is nearest to the node `id`, by the firmware's distances.
fn nearest_memory(system: &Entry<'_>, nodes: &[NumaNode], id: u32) -> Option<u32> {
    let row: String = system.value(&format!("node/node{id}/distance"))?;
    let distances = nodes.iter().zip(row.split_whitespace().map_while(|it| it.parse::<u32>().ok()));
    let with_both = distances.filter(|(node, _)| !node.memoryless && !node.cpus.is_empty());
    let nearest = with_both.min_by_key(|(node, distance)| (*distance, node.id.abs_diff(id)));
    nearest.map(|(node, _)| node.id)
}

/// Intel's efficiency cores, or else those that the scheduler rates well below the best. Cores of
/// one design differ by a few percent.
fn slow_cpus(root: &Entry<'_>, cores: &[IdSet]) -> IdSet {
    const SLOW_SHARE: f64 = 0.8;
    if let Some(fast) = root.value::<IdSet>("sys/devices/cpu_core/cpus") {
        return cores.iter().flat_map(IdSet::iter).filter(|cpu| !fast.contains(*cpu)).collect();
    }
    let capacity = |core: &IdSet| -> Option<u32> {
        root.value(&format!("sys/devices/system/cpu/cpu{}/cpu_capacity", core.first()?))
    };
    let capacities: Vec<u32> =
        cores.iter().map(capacity).collect::<Option<_>>().unwrap_or_default();
    let least = SLOW_SHARE * f64::from(capacities.iter().copied().max().unwrap_or(0));
    let slow = cores.iter().zip(capacities).filter(|(_, capacity)| f64::from(*capacity) < least);
    slow.flat_map(|(core, _)| core.iter()).collect()
}

/// Divides `cpus` into the groups that `group_of` gives for one CPU of each. The result is empty
/// if the group of some CPU is unknown.
fn divide(cpus: &IdSet, group_of: impl Fn(u32) -> Option<IdSet>) -> Vec<IdSet> {
    let (mut groups, mut rest) = (Vec::new(), cpus.clone());
    while let Some(cpu) = rest.first() {
        let Some(group) = group_of(cpu).filter(|group| group.contains(cpu)) else {
            return Vec::new();
        };
        groups.push(group.intersection(&rest));
        rest = rest.difference(&group);
    }
    groups
}
