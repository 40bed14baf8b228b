//! A grid under `for=torchrun`, where its ranks are the workers that the tasks start.

use topobind_node::idset::IdSet;
use topobind_node::topology::{Topology, visibility};

use super::environment::list;
use super::inherited::PET_WORKERS;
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
    let Some(first) = whole.tasks.first() else { return Ok(whole) };
    let chosen = step.inherited.get(PET_WORKERS).and_then(|it| it.trim().parse::<u16>().ok());
    let count = chosen.filter(|it| *it > 0).map_or(first.gpus.len() as u32, u32::from);
    let tasks = step.job_tasks.unwrap_or(step.tasks.len() as u32);
    let of_workers = Request {
        preset: Some(Preset::Torch),
        gpus: Some(1),
        view: Some(View::All),
        cpus: Some(Cpus::Keep),
        cores: None,
        ..request.clone()
    };
    let mut all = Vec::new();
    for task in &mut whole.tasks {
        let gpus = step.gpus.iter().filter(|(gpu, _)| task.gpus.contains(gpu)).cloned();
        let rank = |worker| Rank(task.rank.0.saturating_mul(count).saturating_add(worker));
        let workers = Step::named(gpus).tasks((0..count).map(|it| (rank(it), IdSet::new())));
        let workers =
            plan(topology, &of_workers, &workers.job_tasks(tasks.saturating_mul(count)))?.tasks;
        // A MIG instance is alone in its list.
        if workers.len() == task.gpus.len() && !visibility::is_mig(topology.gpu(task.gpus[0])) {
            task.env
                .extend(workers[0].env.clone().into_iter().filter(|it| visibility::is_list(it.0)));
            let order = || workers.iter().map(|worker| topology.gpu(worker.gpus[0]));
            let addresses: Option<Vec<_>> = order().map(|gpu| gpu.pci).collect();
            task.env.insert("TOPOBIND_GPUS", list(order().map(|gpu| gpu.index)));
            task.env.insert("TOPOBIND_PCI", addresses.and_then(list));
        }
        all.extend(workers);
    }
    let node = Step::default().beside_nodes(Vec::new(), step.in_blocks);
    whole
        .notes
        .extend(request.tp.and_then(|size| tensor_groups::note(topology, size, &node, &all)));
    Ok(whole)
}
