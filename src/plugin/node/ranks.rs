//! Where this node's tasks stand in the whole step, and the step's process map.

use std::path::Path;

use topobind_node::slurm::hostlist;
use topobind_node::slurm::release::Release;
use topobind_node::topology::visibility::own_variable;

use crate::gpu_bind::Request;
use crate::plugin::ffi::{self, Call};
use crate::plugin::request_variable::Component;
use crate::pmix_map::{ProcessMap, parse_task_counts};

/// Slurm cuts a longer variable, or refuses it.
const LONGEST_MAP: usize = 120 << 10;
/// From this release on, Slurm lays tasks out in the order of the network's switches or blocks.
pub const FIRST_TO_FOLLOW_NETWORK: Release = Release { year: 26, month: 5 };
/// From this release on, its lists of nodes are in that order too.
const FIRST_TO_LIST_BY_NETWORK: Release = Release { year: 26, month: 11 };

/// The map that Slurm's pmix plugin will publish.
pub const PMIX_MAP: &str = "SLURM_PMIX_MAPPING_SERV";
/// That of its pmi2 plugin, which removes the variable before the tasks start.
pub const PMI2_MAP: &str = "SLURM_PMI2_PROC_MAPPING";
/// The layout that `srun` has taken for `grid=`.
pub const GRID_MAP: &str = "SLURM_TOPOBIND_LAYOUT";

/// What a task knows for certain. Ranks and counts cover all het components.
#[derive(Clone, Debug)]
pub struct LocalRanks {
    /// The ranks of this node's tasks, by local rank.
    pub ranks: Vec<u32>,
    pub tasks: u32,
    /// This node's number in its het component.
    pub node: u32,
    pub het: bool,
}

impl LocalRanks {
    /// `offset` is how many ranks the het components before this one have.
    pub fn of(call: &Call, offset: u32) -> Option<Self> {
        let ranks =
            (0..call.local_tasks()?).map(|local| call.component_rank(local)?.checked_add(offset));
        let tasks = call.number("SLURM_STEP_NUM_TASKS")?;
        let het = tasks != call.component_tasks()?;
        Some(Self { ranks: ranks.collect::<Option<_>>()?, tasks, node: call.node_id()?, het })
    }
}

/// The place among `components` of the one that this node runs, where that can be told.
/// `applied` is the request that Slurm itself has carried to the task.
pub fn own_component(
    call: &Call,
    components: &[Component],
    rank_offset: impl FnOnce() -> Option<u32>,
    applied: Option<&Request>,
) -> Option<usize> {
    let last = components.len().checked_sub(1)?;
    let before = if last == 0 { 0 } else { rank_offset()? };
    if before == 0 {
        return Some(0);
    } else if before.checked_add(call.component_tasks()?) == call.number("SLURM_STEP_NUM_TASKS") {
        return Some(last);
    }
    let may_be = |at: &usize| applied.is_none() || components[*at].request.as_ref() == applied;
    let mut middle = (1..last).filter(may_be);
    let asks = |at: usize| (&components[at].request, components[at].per_task);
    middle.next().filter(|first| middle.all(|other| asks(other) == asks(*first)))
}

/// A map as the value of a variable, if it is short enough.
pub fn variable(map: &ProcessMap) -> Option<String> {
    Some(map.to_string()).filter(|text| text.len() <= LONGEST_MAP)
}

/// Once the hints are saved: takes the traces of a grid's layout out of the tasks' environment.
pub(crate) fn finish_grid(call: &Call) {
    let Some(map) = call.take_var(GRID_MAP) else { return };
    // A step started from a task would take Slurm's word on our layout for its user's wish.
    call.set_var("SLURM_DISTRIBUTION", None);
    // For an arbitrary layout, older releases tell PMI-2 that each rank is alone on its node.
    if call.var(PMI2_MAP).is_some() {
        call.set_var(PMI2_MAP, Some(&map));
    }
}

/// What may tell the layout of the other nodes: text from the job's environment.
#[derive(Clone, Debug, Default)]
pub struct LayoutHints {
    pmix: Option<String>,
    pmi2: Option<String>,
    grid: Option<String>,
    counts: Option<String>,
    distribution: Option<String>,
    plane_size: Option<String>,
    overcommit: bool,
    /// Whether the nodes may have got their ranks in another order than that of their names.
    may_follow_network: bool,
}

impl LayoutHints {
    /// In slurmstepd, which also knows the release and the configuration.
    pub(crate) fn of_step(var: impl Fn(&str) -> Option<String>) -> Self {
        let has_network = || {
            let conf = own_variable("SLURM_CONF").unwrap_or("/etc/slurm/slurm.conf".to_owned());
            var("SLURM_TOPOLOGY_ADDR_PATTERN").is_some_and(|pattern| pattern != "node")
                || Path::new(&conf).with_file_name("topology.yaml").exists()
        };
        let is_new = ffi::release().is_none_or(|release| release >= FIRST_TO_FOLLOW_NETWORK);
        Self { may_follow_network: is_new && has_network(), ..Self::save(&var) }
    }

    pub fn save(var: impl Fn(&str) -> Option<String>) -> Self {
        Self {
            pmix: var(PMIX_MAP),
            pmi2: var(PMI2_MAP),
            grid: var(GRID_MAP),
            counts: var("SLURM_STEP_TASKS_PER_NODE"),
            distribution: var("SLURM_DISTRIBUTION"),
            plane_size: var("SLURM_DIST_PLANESIZE"),
            overcommit: var("SLURM_OVERCOMMIT").is_some(),
            may_follow_network: false,
        }
    }

    /// The step's nodes in the order of its map, if that is certain.
    pub(crate) fn hosts(&self, call: &Call) -> Option<Vec<String>> {
        let is_new = ffi::release().is_none_or(|release| release >= FIRST_TO_LIST_BY_NETWORK);
        let list = call.var("SLURM_STEP_NODELIST").filter(|_| !(is_new && self.may_follow_network));
        hostlist::expand(&list?).ok()
    }

    /// How many ranks come before this het component's. `None` if the step does not use PMIx.
    pub(crate) fn pmix_offset(&self, call: &Call, place: &LocalRanks) -> Option<u32> {
        let map = ProcessMap::parse_exact(self.pmix.as_deref()?, place.tasks).ok()??;
        if !place.het {
            return Some(0);
        }
        let name = own_variable("SLURMD_NODENAME")?;
        let node = self.hosts(call)?.iter().position(|host| *host == name)? as u32;
        let offset = map.ranks_on(node).next()?.checked_sub(*place.ranks.first()?)?;
        map.ranks_on(node).eq(place.ranks.iter().map(|rank| rank + offset)).then_some(offset)
    }

    /// The step's map, if it is certain.
    pub fn map(&self, place: &LocalRanks) -> Option<ProcessMap> {
        let counts = parse_task_counts(self.counts.as_deref()?).ok()?;
        let read =
            |text: &Option<String>| ProcessMap::parse_exact(text.as_deref()?, place.tasks).ok()?;
        let checked = |map: Option<ProcessMap>| map.filter(|map| fits(map, &counts, place));

        // Only the pmix plugin works from the real ranks. The pmi2 plugin assumes a distribution,
        // which in a het step is that of the first component.
        let pmix = checked(read(&self.pmix)).or_else(|| checked(read(&self.grid)));
        if pmix.is_some() || place.het || self.may_follow_network && counts.len() > 1 {
            return pmix;
        }
        match (checked(self.derive(&counts)), checked(read(&self.pmi2))) {
            (Some(derived), Some(pmi2)) => (derived == pmi2).then_some(pmi2),
            (derived, pmi2) => derived.or(pmi2),
        }
    }

    /// The map where the counts and the distribution determine it.
    fn derive(&self, counts: &[u32]) -> Option<ProcessMap> {
        let over_nodes =
            self.distribution.as_deref().and_then(|text| text.split([':', ',']).next());
        let even = counts.iter().all(|count| *count == counts[0]);
        match over_nodes.unwrap_or("*") {
            _ if counts.len() == 1 => ProcessMap::block(counts),
            // The default is cyclic only with one task a node, which comes to the same.
            "*" | "block" => ProcessMap::block(counts),
            // With more tasks than CPUs, the order follows the nodes' CPUs, which we do not know.
            "cyclic" if even || !self.overcommit => ProcessMap::cyclic(counts),
            "plane" => ProcessMap::plane(counts, self.plane_size.as_deref()?.parse().ok()?),
            _ => return None,
        }
        .ok()
    }
}

/// Whether a map agrees with all that is certain.
fn fits(map: &ProcessMap, counts: &[u32], place: &LocalRanks) -> bool {
    // In a het step the map counts the nodes in the order of their names, and Slurm by component.
    let node = if place.het {
        place.ranks.first().and_then(|rank| map.node_of(*rank))
    } else {
        Some(place.node)
    };
    map.tasks() == place.tasks
        && node.is_some_and(|node| map.ranks_on(node).eq(place.ranks.iter().copied()))
        && (place.het || map.task_counts() == counts)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The map that node 0 of three, with ranks 0 and 1 of six, takes from these variables.
    fn map(variables: &[(&str, &str)]) -> Option<String> {
        let all = [&[("SLURM_STEP_TASKS_PER_NODE", "2(x3)")], variables].concat();
        let hints = LayoutHints::save(|name| {
            all.iter().find(|(known, _)| *known == name).map(|(_, value)| (*value).into())
        });
        hints
            .map(&LocalRanks { ranks: vec![0, 1], tasks: 6, node: 0, het: false })
            .map(|map| map.to_string())
    }

    #[test]
    fn a_map_that_contradicts_the_step_is_dropped() {
        let arbitrary = ("SLURM_DISTRIBUTION", "arbitrary");
        for stale in
            ["(vector,(0,3,1),(0,3,1))", "(vector,(0,2,2))", "(vector,(0,1,2),(1,1,4))", "%n"]
        {
            assert_eq!(map(&[arbitrary, (PMIX_MAP, stale)]), None, "{stale}");
        }
        assert_eq!(map(&[("SLURM_DISTRIBUTION", "cyclic")]), None);
    }

    #[test]
    fn two_witnesses_that_differ_give_no_map() {
        let other = "(vector,(0,1,2),(1,2,1),(1,2,1))";
        assert_eq!(map(&[]).unwrap(), "(vector,(0,3,2))");
        assert_eq!(map(&[(PMI2_MAP, other)]), None);
        assert_eq!(map(&[(PMIX_MAP, other)]).unwrap(), other);
    }
}
