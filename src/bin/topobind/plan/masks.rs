//! The options that give the tasks their CPUs.

use topobind::gpu_bind::LauncherOptions;
use topobind_node::idset::IdSet;
use topobind_node::syntax::SyntaxError;
use topobind_node::topology::Topology;

use super::Setting;
use crate::failure::Failure;
use crate::topo::cores;

#[derive(clap::Args)]
#[group(id = "masks", multiple = false)]
pub struct Args {
    /// Give each task N consecutive cores
    #[arg(short = 'c', long = "cpus-per-task", value_name = "N")]
    #[arg(value_parser = clap::value_parser!(u16).range(1..))]
    cores: Option<u16>,

    /// The CPUs of a task, as a list such as 0-7,64-71 or a mask such as 0xfe; once for each task
    #[arg(long, value_name = "LIST", num_args = 1.., value_parser = list_or_mask)]
    task_cpus: Vec<IdSet>,
}

pub fn list_or_mask(text: &str) -> Result<IdSet, SyntaxError> {
    if text.trim_start().starts_with("0x") { IdSet::from_mask(text) } else { text.parse() }
}

impl Args {
    /// The masks that were given one by one.
    pub fn given(&self) -> &[IdSet] {
        &self.task_cpus
    }

    /// The same as srun's options. These cores come with all their threads, so they are never fewer
    /// CPUs than srun's `-c` would ask for.
    pub fn options(&self) -> LauncherOptions {
        LauncherOptions { cpus_per_task: self.cores.map(usize::from), ..LauncherOptions::default() }
    }

    /// The CPUs of each task of a node. Without a count of tasks, there is one for each mask given.
    pub fn for_tasks(
        &self,
        setting: &Setting,
        tasks: Option<usize>,
    ) -> Result<Vec<IdSet>, Failure> {
        let given = self.task_cpus.len();
        let tasks = tasks.unwrap_or(given);
        let (node, moves) = (&setting.node, setting.request.moves_cpus());
        let all = setting.cpus.clone().unwrap_or_else(|| cpus_of(node));
        if all.is_empty() && (moves || given > 0 || self.cores.is_some()) {
            log::warn!("the topology has no CPU lists, so CPUs play no part in this plan");
        }
        match self.cores {
            Some(each) if !all.is_empty() => consecutive(node, &all, tasks, each.into()),
            // Tasks that Slurm does not bind have all of the step's CPUs.
            _ if given == 0 && (moves || setting.cpus.is_some()) => Ok(vec![all; tasks]),
            _ if given == 0 => Ok(vec![IdSet::new(); tasks]),
            _ if given != tasks => Err(Failure::usage(format!(
                "--task-cpus is needed once for each task: there are {tasks} tasks and {given} lists"
            ))),
            _ => {
                let named =
                    self.task_cpus.iter().fold(IdSet::new(), |named, cpus| named.union(cpus));
                if setting.cpus.is_some() && !named.is_subset(&all) {
                    let outside = named.difference(&all);
                    return Err(Failure::usage(format!("CPUs {outside} are not among --cpus")));
                }
                if !all.is_empty() && !named.is_subset(&all) {
                    log::warn!("the topology does not list CPUs {}", named.difference(&all));
                }
                Ok(self.task_cpus.clone())
            }
        }
    }
}

fn cpus_of(node: &Topology) -> IdSet {
    let lists = node.numa().iter().map(|numa| &numa.cpus);
    lists.chain(node.gpus().iter().map(|gpu| &gpu.cpus)).fold(IdSet::new(), |all, it| all.union(it))
}

/// Refuses a `--cpus` that is empty, or names CPUs that the node is known to lack.
pub fn check_pool(node: &Topology, pool: &IdSet) -> Result<(), Failure> {
    let all = cpus_of(node);
    if pool.is_empty() {
        return Err(Failure::usage("--cpus names no CPU"));
    }
    if !all.is_empty() && !pool.is_subset(&all) {
        let unknown = pool.difference(&all);
        return Err(Failure::usage(format!("--cpus names {unknown}, but the node has CPUs {all}")));
    }
    Ok(())
}

/// Where the source does not say which CPUs share a core, each counts as one.
fn consecutive(
    node: &Topology,
    all: &IdSet,
    tasks: usize,
    each: usize,
) -> Result<Vec<IdSet>, Failure> {
    let usable = cores::in_slurm_order(node).into_iter().map(|core| core.intersection(all));
    let mut cores: Vec<IdSet> = usable.filter(|core| !core.is_empty()).collect();
    if cores.is_empty() {
        cores = all.iter().map(|cpu| IdSet::from_iter([cpu])).collect();
    }
    if tasks * each > cores.len() {
        return Err(Failure::usage(format!(
            "{} cores are needed ({tasks} x {each} a task), but the node has {}",
            tasks * each,
            cores.len()
        )));
    }
    Ok(cores
        .chunks(each)
        .take(tasks)
        .map(|own| own.iter().flat_map(IdSet::iter).collect())
        .collect())
}
