//! NUMA nodes, sockets, cores and L3 caches from sysfs.

use crate::idset::IdSet;
use crate::sys::tree::Entry;
use crate::topology::{Error, Facts, limits};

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
        node.memory_only = cpus.as_ref().is_some_and(IdSet::is_empty)
            && with_memory.as_ref().is_none_or(|nodes| nodes.contains(id));
        let cpus = cpus.unwrap_or_default();
        all = all.union(&cpus);
        node.socket = cpus.first().and_then(|cpu| directory(cpu).value("physical_package_id"));
        node.cpus = cpus;
    }
    if all.len() > limits::CORES {
        return Err(Error::too_many("CPUs", limits::CORES));
    }
    facts.cores = divide(&all, |cpu| directory(cpu).value("thread_siblings_list"));
    let caches = |cpu: u32| system.join(&format!("cpu/cpu{cpu}/cache"));
    let indices = all.first().map(|cpu| caches(cpu).numbered("index")).unwrap_or_default();
    if let Some((l3, _)) = indices.iter().rfind(|(_, cache)| cache.value("level") == Some(3)) {
        facts.l3_caches =
            divide(&all, |cpu| caches(cpu).value(&format!("index{l3}/shared_cpu_list")));
    }
    Ok(())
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
