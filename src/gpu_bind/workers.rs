//! A grid under `for=torchrun`, where its ranks are the workers that the tasks start.

use topobind_node::idset::IdSet;
use topobind_node::topology::{Topology, visibility};

use super::environment::list;
use super::{Cpus, Plan, PlanError, Preset, Rank, Request, Step, View, plan, tensor_groups};

/// Each worker takes the GPU at its local rank in its task's list, so that list gets the order of a
/// plan for the workers.
pub(super) fn plan_for(
    topology: &Topology,
    request: &Request,
    step: &Step,
) -> Result<Plan, PlanError> {
    let mut of_tasks = request.clone();
    of_tasks.remove_grid();
    let mut whole = plan(topology, &of_tasks, step)?;
    let tasks = step.job_tasks.unwrap_or(step.tasks.len() as u32);
    let of_workers = Request {
        preset: Some(Preset::Torch),
        gpus: Some(1),
        view: Some(View::All),
        cpus: Some(Cpus::Keep),
        cores: None,
        ..request.clone()
    };
    for (at, task) in whole.tasks.iter_mut().enumerate() {
        let count = task.gpus.len() as u32;
        let gpus = step.gpus.iter().filter(|(gpu, _)| task.gpus.contains(gpu)).cloned();
        let ranks =
            (0..count).map(|it| (Rank(task.rank.0.saturating_mul(count) + it), IdSet::new()));
        let workers = Step::named(gpus).tasks(ranks).job_tasks(tasks.saturating_mul(count));
        let workers = workers.beside_nodes(Vec::new(), step.in_blocks);
        let planned = plan(topology, &of_workers, &workers)?;
        // Under `view=all` the list is that of all tasks, and a MIG instance is alone in its own.
        let first = &planned.tasks[0].env;
        if request.view != Some(View::All) && !visibility::is_mig(topology.gpu(task.gpus[0])) {
            task.env
                .extend(first.clone().into_iter().filter(|(name, _)| visibility::is_list(name)));
            let order = || planned.tasks.iter().map(|worker| topology.gpu(worker.gpus[0]));
            let addresses: Option<Vec<_>> = order().map(|gpu| gpu.pci).collect();
            task.env.insert("TOPOBIND_GPUS", list(order().map(|gpu| gpu.index)));
            task.env.insert("TOPOBIND_PCI", addresses.and_then(list));
        }
        let size = request.tp.filter(|_| at == 0);
        whole.notes.extend(
            size.and_then(|it| tensor_groups::note(topology, it, &workers, &planned.tasks)),
        );
    }
    Ok(whole)
}
