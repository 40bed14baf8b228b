//! The CPUs to allocate, sorted by what tells them apart.

use std::borrow::Cow;
use std::ops::Range;

use topobind_node::idset::IdSet;
use topobind_node::topology::Topology;

use crate::gpu_bind::Cores;
use crate::gpu_bind::locality::Localities;

/// The most NUMA nodes that are told apart. Further ones count as one, with the CPUs of no node.
const MOST_NODES: usize = 63;

/// The CPUs that `cores=` deals out to so many tasks. Ranks wait for the slowest of them, so a
/// hybrid processor's slow cores stay out if the others are enough.
pub(super) fn to_deal(
    topology: &Topology,
    cpus: IdSet,
    (cores, least_cpus): (Cores, usize),
    tasks: usize,
) -> IdSet {
    if cpus.overlap(topology.slow_cpus()) == 0 {
        return cpus;
    }
    let fast = cpus.difference(topology.slow_cpus());
    let needed = match cores {
        Cores::Each(each) => each.saturating_mul(tasks),
        // A few fast cores do less than many slow ones.
        Cores::Auto => tasks.max(Units::cores(&cpus, topology).len().div_ceil(3)),
    };
    let is_enough =
        Units::cores(&fast, topology).len() >= needed && fast.len() / tasks >= least_cpus;
    if is_enough { fast } else { cpus }
}

/// The node's cores. Where a source has only lists such as `0-63,128-191`, they follow from Linux's
/// habit of numbering all second threads after the first ones.
fn cores_of(topology: &Topology) -> Cow<'_, [IdSet]> {
    if !topology.cores().is_empty() {
        return Cow::Borrowed(topology.cores());
    }
    let (mut pairs, mut has_gap) = (Vec::new(), false);
    for node in topology.numa().iter().filter(|node| !node.cpus.is_empty()) {
        let cpus: Vec<u32> = node.cpus.iter().collect();
        if !cpus.len().is_multiple_of(2) {
            return Cow::default();
        }
        let (first, second) = cpus.split_at(cpus.len() / 2);
        has_gap |= first[first.len() - 1] + 1 < second[0];
        pairs.extend(first.iter().copied().zip(second.iter().copied()));
    }
    let offset = pairs.first().map_or(0, |(first, second)| second - first);
    if !has_gap || pairs.iter().any(|(first, second)| *first >= offset || second - first != offset)
    {
        return Cow::default();
    }
    pairs.sort_unstable();
    pairs.into_iter().map(|(first, second)| IdSet::from_iter([first, second])).collect()
}

/// What is allocated as a whole: cores or, where the tasks' counts are not whole cores, threads.
#[derive(Default)]
pub(super) struct Units {
    cpus: Vec<u32>,
    /// Each unit's part of `cpus`.
    parts: Vec<Range<usize>>,
}

impl Units {
    /// The pool's CPUs core by core. A CPU of no known core is a core by itself.
    pub(super) fn cores(pool: &IdSet, topology: &Topology) -> Self {
        let (mut units, mut seen) = (Self::default(), IdSet::new());
        units.cpus.reserve(pool.len());
        units.parts.reserve(pool.len());
        for core in cores_of(topology).iter() {
            let start = units.cpus.len();
            for cpu in core.iter() {
                if pool.contains(cpu) && !seen.contains(cpu) {
                    seen.insert(cpu);
                    units.cpus.push(cpu);
                }
            }
            if units.cpus.len() > start {
                units.parts.push(start..units.cpus.len());
            }
        }
        for cpu in pool.difference(&seen).iter() {
            units.parts.push(units.cpus.len()..units.cpus.len() + 1);
            units.cpus.push(cpu);
        }
        units
    }

    /// Single threads, with those of a core side by side, and the cores that have only one last.
    pub(super) fn into_threads(self) -> Self {
        let (several, single): (Vec<_>, Vec<_>) =
            self.parts.into_iter().partition(|part| part.len() > 1);
        let parts = several.into_iter().chain(single).flatten().map(|at| at..at + 1).collect();
        Self { cpus: self.cpus, parts }
    }

    pub(super) fn len(&self) -> usize {
        self.parts.len()
    }

    /// How many CPUs each unit has, if all have as many.
    pub(super) fn width(&self) -> Option<usize> {
        let width = self.parts.first()?.len();
        self.parts.iter().all(|part| part.len() == width).then_some(width)
    }

    pub(super) fn cpus(&self, unit: usize) -> &[u32] {
        &self.cpus[self.parts[unit].clone()]
    }
}

/// Units in one NUMA node that are equally far from every GPU.
pub(super) struct CpuGroup {
    /// Its place in [`Pool::nodes`].
    pub node: usize,
    /// One of its CPUs.
    pub sample: u32,
    pub units: Vec<usize>,
}

/// The part of the pool that lies in one NUMA node.
pub(super) struct Node {
    pub id: Option<u32>,
    pub cpus: IdSet,
    /// How many units it has.
    pub room: usize,
    /// Its part of [`Pool::groups`].
    pub groups: Range<usize>,
}

pub(super) struct Pool {
    pub units: Units,
    /// Those that have a unit.
    pub nodes: Vec<Node>,
    pub groups: Vec<CpuGroup>,
}

impl Pool {
    pub(super) fn new(
        topology: &Topology,
        localities: &Localities,
        cpus: &IdSet,
        units: Units,
    ) -> Self {
        let (mut nodes, mut groups) = (Vec::new(), Vec::new());
        let mut rest = cpus.clone();
        let mut numa_nodes = topology.numa().iter().filter(|numa| numa.cpus.overlap(cpus) > 0);
        while !rest.is_empty() {
            let numa = if nodes.len() < MOST_NODES { numa_nodes.next() } else { None };
            let within = numa.map_or_else(|| rest.clone(), |numa| rest.intersection(&numa.cpus));
            rest = rest.difference(&within);

            let (first, sets) = (groups.len(), localities.divide(&within));
            let mut members = vec![Vec::new(); sets.len()];
            for unit in 0..units.len() {
                let cpu = units.cpus(unit)[0];
                if within.contains(cpu)
                    && let Some(set) = sets.iter().position(|set| set.contains(cpu))
                {
                    members[set].push(unit);
                }
            }
            let room = members.iter().map(Vec::len).sum();
            for members in members.into_iter().filter(|members| !members.is_empty()) {
                groups.push(CpuGroup {
                    node: nodes.len(),
                    sample: units.cpus(members[0])[0],
                    units: members,
                });
            }
            if room > 0 {
                let id = numa.map(|numa| numa.id);
                nodes.push(Node { id, cpus: within, room, groups: first..groups.len() });
            }
        }
        Self { units, nodes, groups }
    }

    /// How many units each node has.
    pub(super) fn rooms(&self) -> Vec<usize> {
        self.nodes.iter().map(|node| node.room).collect()
    }

    /// The CPUs of some units.
    pub(super) fn cpus_of(&self, units: impl Iterator<Item = usize>) -> IdSet {
        units.flat_map(|unit| self.units.cpus(unit)).copied().collect()
    }
}
