//! `grid=` in `srun`: checks the grid against the step, and gives each rank its node.
//!
//! The layout becomes the step's list of hosts under Slurm's arbitrary distribution, as if the user
//! had given a host file. That takes the nodes and their task counts, so it needs an allocation.

use std::collections::BTreeSet;

use topobind_node::slurm::hostlist;
use topobind_node::topology::visibility::own_variable;

use crate::plugin::ffi::client::Parsed;
use crate::pmix_map::grid::{Grid, Kept};
use crate::pmix_map::{ProcessMap, parse_task_counts};

/// The controller compares each task's host with each node while it holds its job lock. At this
/// product that takes some tenths of a second.
const MOST_TASKS_TIMES_NODES: usize = 300_000_000;

/// The step's task count, if the options settle it.
pub(super) fn tasks(parsed: &Parsed) -> Option<u32> {
    if parsed.is_set(c"ntasks") || parsed.is_set(c"ntasks-per-node") && is_in_job() {
        parsed.get(c"ntasks")?.parse().ok()
    } else {
        None
    }
}

fn is_in_job() -> bool {
    own_variable("SLURM_JOB_ID").is_some()
}

/// Has Slurm take the grid's layout, and gives its map. `None` if Slurm's own is as good, or the
/// user has chosen one. The error is why the layout stays Slurm's, with the cure if there is one.
pub(super) fn choose(parsed: &Parsed, grid: &Grid) -> Result<Option<ProcessMap>, String> {
    let distribution = parsed.get(c"distribution").unwrap_or_default();
    if parsed.is_set(c"distribution") || distribution.starts_with("arbitrary") {
        return Ok(None);
    } else if !is_in_job() {
        return Err("that needs an allocation; run srun inside sbatch or salloc".to_owned());
    }
    let tasks = tasks(parsed).ok_or("the task count is not known in time; give -n")?;
    let (hosts, counts) = nodes(parsed, tasks)?;
    if tasks as usize * hosts.len() > MOST_TASKS_TIMES_NODES {
        return Err("Slurm's controller would be too slow to lay out so many tasks".to_owned());
    }
    let has_pmi2 = parsed.get(c"mpi").is_some_and(|mpi| mpi == "pmi2");
    let map = match grid.for_slurm(&counts, has_pmi2) {
        Ok(map) => map,
        Err(Kept::NoGain) => return Ok(None),
        Err(cause) => return Err(cause.to_string()),
    };
    let by_rank: Vec<&str> = map.iter().map(|node| hosts[node as usize].as_str()).collect();
    if parsed.set(c"nodelist", &by_rank.join(",")) && parsed.set(c"distribution", "arbitrary") {
        Ok(Some(map))
    } else {
        Err("Slurm refused the list of hosts".to_owned())
    }
}

/// The step's nodes, and how many tasks Slurm would put on each.
fn nodes(parsed: &Parsed, tasks: u32) -> Result<(Vec<String>, Vec<u32>), &'static str> {
    let expand = |list: Option<String>| hostlist::expand(&list?).ok();
    let mut hosts = expand(own_variable("SLURM_JOB_NODELIST")).unwrap_or_default();
    let all = hosts.len();
    let named = expand(parsed.get(c"nodelist")).map(BTreeSet::from_iter);
    if let Some(named) = &named {
        hosts.retain(|host| named.contains(host));
    }
    let wanted = parsed.get(c"nodes").and_then(|count| count.parse::<usize>().ok());
    let leaves_choice = [c"exclude", c"relative"].iter().any(|it| parsed.is_set(it))
        // srun reads this one in a pass of its own, and forgets that it was given.
        || parsed.get(c"het-group").is_some()
        || named.is_some_and(|named| named.len() != hosts.len());
    if hosts.is_empty() || wanted != Some(hosts.len()) || leaves_choice {
        return Err("Slurm has yet to choose the step's nodes; name them with -w and -N");
    }

    let counts_in =
        |name| parse_task_counts(&own_variable(name)?).ok().filter(|it| it.len() == all);
    let of_job = counts_in("SLURM_TASKS_PER_NODE")
        .filter(|counts| hosts.len() == all && counts.iter().sum::<u32>() == tasks);
    let is_uniform = counts_in("SLURM_JOB_CPUS_PER_NODE")
        .is_some_and(|cpus| cpus.iter().all(|count| *count == cpus[0]));
    let most = parsed.get(c"ntasks-per-node").and_then(|count| count.parse::<u32>().ok());
    let nodes = hosts.len() as u32;
    let even = || (0..nodes).map(|node| (tasks + nodes - 1 - node) / nodes).collect();
    match of_job {
        _ if most.and_then(|most| most.checked_mul(nodes)) == Some(tasks) => Ok((hosts, even())),
        Some(counts) => Ok((hosts, counts)),
        None if is_uniform => Ok((hosts, even())),
        None => Err("the nodes' task counts are not known in time; give --ntasks-per-node"),
    }
}
