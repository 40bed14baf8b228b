//! A grid in `srun`: gives each rank its node.
//!
//! The layout becomes the step's list of hosts under Slurm's arbitrary distribution, as if the user
//! had given a host file. It changes which rank runs where and never how many run on a node, and it
//! is worse than Slurm's own at no level of the network. Where that is not certain, Slurm's stays.

mod slurms;

use std::collections::{BTreeMap, BTreeSet};
use std::error::Error;

use topobind_node::slurm::hostlist;
use topobind_node::slurm::resources;
use topobind_node::slurm::switches::Levels;
use topobind_node::topology::visibility::own_variable;

use crate::plugin::binding::{self, Form};
use crate::plugin::ffi::client::{self as host, Parsed};
use crate::pmix_map::grid::{Grid, Kept, even_counts};
use crate::pmix_map::{ProcessMap, parse_task_counts};

/// The controller compares each task's host with each node while it holds its job lock. At this
/// product that takes some tenths of a second.
const MOST_TASKS_TIMES_NODES: usize = 300_000_000;

/// The step's task count, if the options settle it.
pub(super) fn tasks(parsed: &Parsed) -> Option<u32> {
    if parsed.is_set(c"ntasks") || parsed.is_set(c"ntasks-per-node") && job(parsed).is_some() {
        return parsed.get(c"ntasks")?.parse().ok();
    }
    // Slurm's default is one task a node. But some releases start as many as `-c` leaves room for.
    let others = [c"gpus-per-task", c"ntasks-per-gpu", c"ntasks-per-socket", c"ntasks-per-core"];
    let has_room = || {
        let each: u32 = parsed.get(c"cpus-per-task")?.parse().ok()?;
        let cpus = parse_task_counts(&own_variable("SLURM_JOB_CPUS_PER_NODE")?).ok()?;
        Some(cpus.iter().any(|cpus| cpus / 2 >= each))
    };
    let is_open = others.iter().any(|it| parsed.is_set(it))
        || parsed.is_set(c"cpus-per-task") && has_room() != Some(false);
    // With a list of its own, a step need not have as many nodes as its job has told it.
    let is_listed = |count: &u32| {
        let listed = parsed.get(c"nodelist").and_then(|list| hostlist::expand(&list).ok());
        listed.is_none_or(|names| names.len() == *count as usize)
    };
    job(parsed).filter(|_| !is_open)?;
    parsed.get(c"nodes")?.parse().ok().filter(is_listed)
}

/// The GPUs that each task gets of its node's, if all get as many.
pub(super) fn gpus_a_task(parsed: &Parsed, tasks: u32) -> Option<u32> {
    let nodes: u32 = parsed.get(c"nodes")?.parse().ok()?;
    let count = |name| binding::gpus_per_task(Form::Gpu, &parsed.get(name)?);
    let of_gres = || {
        Some(resources::gpu_count(&parsed.get(c"gres")?.replace("gres/", "").replace("gres:", "")))
    };
    let of_node = count(c"gpus-per-node").or_else(|| of_gres().filter(|gpus| *gpus > 0));
    let all = match (of_node, count(c"gpus")) {
        (Some(each), _) => each.checked_mul(nodes as usize)?,
        (None, Some(all)) => all,
        (None, None) => slurms::gpus_a_node(&job(parsed)?)? * nodes as usize,
    };
    let all = u32::try_from(all).ok()?;
    (all > 0 && tasks.is_multiple_of(nodes) && all.is_multiple_of(tasks)).then(|| all / tasks)
}

/// Whether Slurm knows of no switch or block.
pub(super) fn is_flat() -> bool {
    slurms::network().is_ok_and(|network| network.is_flat())
}

/// The step's job, if it is the one that the environment describes.
fn job(parsed: &Parsed) -> Option<String> {
    own_variable("SLURM_JOB_ID").filter(|id| parsed.get(c"jobid").is_none_or(|given| given == *id))
}

/// A step that is to be laid out. Its grid has the same number of ranks for each task.
pub(super) struct Step<'a> {
    pub parsed: &'a Parsed,
    pub grid: Option<&'a Grid>,
    pub tasks: Option<u32>,
    /// The size of its tensor groups.
    pub tensor: Option<u32>,
}

#[derive(Default)]
pub(super) struct Chosen {
    /// `None` if Slurm's own layout is as good, or the user has chosen one.
    pub map: Option<ProcessMap>,
    /// Whether each tensor group lies within one of Slurm's blocks.
    pub in_blocks: bool,
    /// Why the switches are unknown, so that the layout goes by the nodes alone.
    pub no_switches: Option<String>,
}

impl Step<'_> {
    /// Has Slurm take the grid's layout. The error is why the layout stays Slurm's, with the cure if
    /// there is one.
    pub(super) fn choose(&self) -> Result<Chosen, Box<dyn Error>> {
        let parsed = self.parsed;
        let distribution = parsed.get(c"distribution").unwrap_or_default();
        if parsed.is_set(c"distribution") || distribution.starts_with("arbitrary") {
            return Ok(Chosen::default());
        }
        let job =
            job(parsed).ok_or("that needs an allocation; run srun inside sbatch or salloc")?;
        let tasks = self.tasks.ok_or("the task count is not known in time; give -n")?;
        let grid = self
            .grid
            .ok_or("the tasks may get different numbers of GPUs; start one on each node")?;
        let names = nodes(parsed, tasks)?;
        if tasks as usize * names.len() > MOST_TASKS_TIMES_NODES {
            return Err("Slurm's controller would be too slow to lay out so many tasks".into());
        } else if names.len() == 1 {
            return Ok(Chosen::default());
        }
        let workers = grid.ranks() / tasks;
        let counts =
            Vec::from_iter(even_counts(tasks, names.len() as u32).iter().map(|it| it * workers));
        let best = |levels: &Levels| match grid.for_slurm(&counts, &levels.groups) {
            Err(Kept::NoGain) => Ok(None),
            found => found.map(Some),
        };
        let learnt = slurms::network().and_then(|network| Ok(network.levels(&names)?));
        let no_switches = learnt.as_ref().err().map(ToString::to_string);
        let levels = learnt.unwrap_or_default();

        // The controller is asked no more unless there is something to gain.
        let by_nodes = (!levels.matter()).then(|| best(&Levels::default())).transpose()?;
        if by_nodes == Some(None) {
            let in_blocks =
                levels.are_blocks && levels.groups[0].windows(2).all(|it| it[0] == it[1]);
            return Ok(Chosen { map: None, in_blocks, no_switches });
        }
        let nodes = slurms::nodes(parsed, &job, &names, levels, tasks)?;
        let is_even = counts.first() == counts.last();
        if let Some(cause) = no_switches.as_deref().filter(|_| !is_even) {
            // The switches may decide which nodes Slurm gives one task more.
            return Err(cause.into());
        }
        let map = by_nodes.map_or_else(|| best(&nodes.levels), Ok)?;
        let of_ranks = map.clone().map_or_else(|| ProcessMap::block(&counts), Ok)?.to_nodes();
        let block = |node: &u32| nodes.levels.groups[0][*node as usize];
        let is_whole = |group: &[u32]| group.iter().all(|node| block(node) == block(&group[0]));
        let in_blocks = nodes.levels.are_blocks
            && self.tensor.is_some_and(|size| of_ranks.chunks(size as usize).all(is_whole));
        let of_tasks = Vec::from_iter(of_ranks.into_iter().step_by(workers as usize));
        let map = map.map(|_| impose(parsed, &nodes, &of_tasks, is_even)).transpose()?;
        Ok(Chosen { map, in_blocks, no_switches })
    }
}

/// Gives Slurm each task's node, as a place among `nodes`. Gives the map in Slurm's numbers.
fn impose(
    parsed: &Parsed,
    slurms::Nodes { hosts, table, .. }: &slurms::Nodes,
    of_tasks: &[u32],
    is_even: bool,
) -> Result<ProcessMap, Box<dyn Error>> {
    // Under the arbitrary distribution Slurm numbers the nodes by their names, but still gives out
    // their CPUs by its table, so one node would get the CPUs for another's tasks.
    let by_name = host::sorted_hosts(hosts).ok_or("Slurm cannot sort the list of hosts")?;
    if by_name != *table && !is_even {
        return Err("Slurm does not keep these nodes in the order of their names; give each the \
                    same number of tasks"
            .into());
    }
    let by_rank: Vec<&str> = of_tasks.iter().map(|node| hosts[*node as usize].as_str()).collect();
    let numbers: BTreeMap<&str, u32> = by_name.iter().map(String::as_str).zip(0..).collect();
    let numbered: Option<Vec<u32>> = by_rank.iter().map(|it| numbers.get(it).copied()).collect();
    let map = ProcessMap::from_nodes(&numbered.ok_or("Slurm cannot sort the list of hosts")?)?;
    Kept::check_size(&map, parsed.get(c"mpi").is_some_and(|mpi| mpi == "pmi2"))?;
    let has_count = parsed.is_set(c"ntasks") || parsed.set(c"ntasks", &by_rank.len().to_string());
    if has_count
        && parsed.set(c"nodelist", &by_rank.join(","))
        && parsed.set(c"distribution", "arbitrary")
    {
        Ok(map)
    } else {
        Err("Slurm refused the list of hosts".into())
    }
}

/// The step's nodes, sorted, if its options leave Slurm no choice of them.
fn nodes(parsed: &Parsed, tasks: u32) -> Result<Vec<String>, &'static str> {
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
    Ok(names.into_iter().collect())
}
