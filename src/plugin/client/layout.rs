//! `grid=` in `srun`: gives each rank its node.
//!
//! The layout becomes the step's list of hosts under Slurm's arbitrary distribution, as if the user
//! had given a host file. It changes which rank runs where and never how many run on a node, and it
//! is worse than Slurm's own at no level of the network. Where that is not certain, Slurm's stays.

mod slurms;

use std::collections::{BTreeMap, BTreeSet};
use std::error::Error;

use topobind_node::slurm::hostlist;
use topobind_node::topology::visibility::own_variable;

use crate::plugin::ffi::client::{self as host, Parsed};
use crate::pmix_map::ProcessMap;
use crate::pmix_map::grid::{Grid, Kept, even_counts};

/// The controller compares each task's host with each node while it holds its job lock. At this
/// product that takes some tenths of a second.
const MOST_TASKS_TIMES_NODES: usize = 300_000_000;

/// The step's task count, if the options settle it.
pub(super) fn tasks(parsed: &Parsed) -> Option<u32> {
    if parsed.is_set(c"ntasks") || parsed.is_set(c"ntasks-per-node") && job(parsed).is_some() {
        parsed.get(c"ntasks")?.parse().ok()
    } else {
        None
    }
}

/// The step's job, if it is the one that the environment describes.
fn job(parsed: &Parsed) -> Option<String> {
    own_variable("SLURM_JOB_ID").filter(|id| parsed.get(c"jobid").is_none_or(|given| given == *id))
}

/// Has Slurm take the grid's layout, and gives its map. `None` if Slurm's own is as good, or the
/// user has chosen one. The error is why the layout stays Slurm's, with the cure if there is one.
pub(super) fn choose(parsed: &Parsed, grid: &Grid) -> Result<Option<ProcessMap>, Box<dyn Error>> {
    let distribution = parsed.get(c"distribution").unwrap_or_default();
    if parsed.is_set(c"distribution") || distribution.starts_with("arbitrary") {
        return Ok(None);
    }
    let job = job(parsed).ok_or("that needs an allocation; run srun inside sbatch or salloc")?;
    let tasks = tasks(parsed).ok_or("the task count is not known in time; give -n")?;
    let names = nodes(parsed, tasks)?;
    if tasks as usize * names.len() > MOST_TASKS_TIMES_NODES {
        return Err("Slurm's controller would be too slow to lay out so many tasks".into());
    }
    let counts = even_counts(tasks, names.len() as u32);
    let has_pmi2 = parsed.get(c"mpi").is_some_and(|mpi| mpi == "pmi2");
    let best = |levels: &[Vec<u32>]| match grid.for_slurm(&counts, levels, has_pmi2) {
        Err(Kept::NoGain) => Ok(None),
        found => found.map(Some),
    };
    // The controller is asked nothing unless there is something to gain.
    let Some(map) = best(&[])? else { return Ok(None) };
    let slurms::Nodes { hosts, levels, table } = slurms::nodes(parsed, &job, &names)?;
    let Some(map) = (if levels.is_empty() { Some(map) } else { best(&levels)? }) else {
        return Ok(None);
    };

    // Under the arbitrary distribution Slurm numbers the nodes by their names, but still gives out
    // their CPUs by its table, so one node would get the CPUs for another's tasks.
    let by_name = host::sorted_hosts(&hosts).ok_or("Slurm cannot sort the list of hosts")?;
    if by_name != table && counts.first() != counts.last() {
        return Err("Slurm does not keep these nodes in the order of their names; give each the \
                    same number of tasks"
            .into());
    }
    let by_rank: Vec<&str> = map.iter().map(|node| hosts[node as usize].as_str()).collect();
    let numbers: BTreeMap<&str, u32> = by_name.iter().map(String::as_str).zip(0..).collect();
    let numbered: Option<Vec<u32>> = by_rank.iter().map(|it| numbers.get(it).copied()).collect();
    let map = ProcessMap::from_nodes(&numbered.ok_or("Slurm cannot sort the list of hosts")?)?;
    Kept::check_size(&map, has_pmi2)?;
    if parsed.set(c"nodelist", &by_rank.join(",")) && parsed.set(c"distribution", "arbitrary") {
        Ok(Some(map))
    } else {
        Err("Slurm refused the list of hosts".into())
    }
}

/// The step's nodes, if its options leave Slurm no choice of them.
fn nodes(parsed: &Parsed, tasks: u32) -> Result<BTreeSet<String>, &'static str> {
    let expand = |list: Option<String>| hostlist::expand(&list?).ok().map(BTreeSet::from_iter);
    let of_job = || expand(own_variable("SLURM_JOB_NODELIST"));
    let names = expand(parsed.get(c"nodelist")).or_else(of_job).unwrap_or_default();
    let number = |name| parsed.get(name).and_then(|count| count.parse::<usize>().ok());
    let most = number(c"ntasks-per-node").filter(|most| *most > 0);
    let leaves_choice = [c"exclude", c"relative"].iter().any(|it| parsed.is_set(it))
        // srun reads this one in a pass of its own, and forgets that it was given.
        || parsed.get(c"het-group").is_some()
        || most.is_some_and(|most| (tasks as usize).div_ceil(most) != names.len());
    if names.is_empty() || number(c"nodes") != Some(names.len()) || leaves_choice {
        return Err("Slurm has yet to choose the step's nodes; name them with -w and -N");
    }
    Ok(names)
}
