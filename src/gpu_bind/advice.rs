//! Tasks that are remote from their GPUs or split over NUMA nodes, and what would help.

use topobind_node::idset::IdSet;
use topobind_node::topology::{GpuIndex, Topology};

use super::environment::list;
use super::locality::Locality;
use super::{Preset, Request, TaskPlan};

/// The NUMA nodes that hold some CPUs, rising.
#[doc(hidden)]
pub fn numa_nodes(topology: &Topology, cpus: &IdSet) -> Vec<u32> {
    let nodes = topology.numa().iter().filter(|node| node.cpus.overlap(cpus) > 0);
    nodes.map(|node| node.id).collect()
}

/// How many cores some CPUs are of. A CPU whose core is unknown counts as one.
#[doc(hidden)]
pub fn core_count(topology: &Topology, cpus: &IdSet) -> usize {
    cpus.len() - topology.cores().iter().map(|it| it.overlap(cpus).saturating_sub(1)).sum::<usize>()
}

/// Whether some CPUs are near a GPU, and none of these.
#[doc(hidden)]
pub fn is_remote(topology: &Topology, gpu: GpuIndex, cpus: &IdSet) -> bool {
    Locality::new(topology, gpu).is_remote(cpus)
}

/// Whether a task spans NUMA nodes beyond those of its GPUs. One that has all of the node's GPUs
/// may have all of its CPUs.
#[doc(hidden)]
pub fn is_split(topology: &Topology, gpus: &[GpuIndex], numa: &[u32]) -> bool {
    let is_home = |node: &u32| gpus.iter().any(|gpu| topology.gpu(*gpu).numa == Some(*node));
    numa.len() > 1 && !numa.iter().all(is_home) && gpus.len() < topology.gpus().len()
}

/// One line on the tasks that stay remote or split after their CPUs were dealt. `near_cores` is how
/// many cores every task could have in its GPUs' NUMA nodes.
pub(super) fn after_dealing(
    topology: &Topology,
    tasks: &[TaskPlan],
    near_cores: impl FnOnce() -> usize,
) -> Option<String> {
    let ranks = |test: &dyn Fn(&TaskPlan) -> bool, state: &str| {
        let ranks: Vec<u32> =
            tasks.iter().filter(|task| test(task)).map(|task| task.rank.0).collect();
        let shown = list(ranks.iter().take(8))?;
        Some(match ranks.len() {
            1 => format!("rank {shown} is {}", state.replace("their", "its")),
            2..=8 => format!("ranks {shown} are {state}"),
            count => format!("ranks {shown} and {} more are {state}", count - 8),
        })
    };
    let remote = ranks(&|task| task.remote_gpus.len() == task.gpus.len(), "remote from their GPUs");
    let split = ranks(&|task| is_split(topology, &task.gpus, &task.numa), "split over NUMA nodes");
    let states: Vec<String> = remote.into_iter().chain(split).collect();
    if states.is_empty() {
        return None;
    }
    let whole = "ask for whole nodes and all their GPUs, and use cores= in place of -c";
    let cure = match near_cores() {
        0 => format!("the step has too few CPUs near those GPUs; {whole}"),
        cores => format!("cores={cores} would fit beside the GPUs; for more, {whole}"),
    };
    Some(format!("{}: {cure}", states.join(", and ")))
}

/// One line if a preset leaves some of the step's GPUs without a task.
pub(super) fn idle_gpus(request: &Request, held: usize, taken: usize) -> Option<String> {
    (request.resolved.preset_limits_gpus && taken < held).then(|| {
        format!(
            "for=torch gives each task one GPU, so {} of the step's {held} on this node are idle; start \
             {held} tasks on each node, or use for=torchrun or no preset for a program that starts its own workers",
            held - taken
        )
    })
}

/// One line if a framework's tasks have one core each, which is Slurm's default and starves their
/// data loaders, although the node has more for their GPUs.
pub(super) fn single_cores(
    node: &Topology,
    request: &Request,
    tasks: &[TaskPlan],
) -> Option<String> {
    let is_framework = request.preset.is_some_and(Preset::is_for_training);
    let is_open = request.resolved.keeps_count && request.resolved.cpus_per_task.is_none();
    let threads = node.cores().first().map_or(1, IdSet::len);
    let is_starved = tasks.iter().all(|task| (1..=threads).contains(&task.cpus.len()));
    let all: usize = node.numa().iter().map(|numa| numa.cpus.len()).sum();
    let share = all * tasks.first()?.gpus.len() / node.gpus().len().max(tasks.len());
    (is_framework && is_open && request.moves_cpus() && is_starved && share > threads).then(|| {
        format!(
            "each task has only one core; ask for more with -c, such as -c{}, or run srun inside \
             sbatch or salloc with --exclusive",
            share / threads
        )
    })
}
