//! What to tell a user whose tasks keep Slurm's CPUs and are remote from their GPUs.

use topobind_node::idset::IdSet;
use topobind_node::topology::Topology;

use crate::gpu_bind::{self, Plan, Request, Step, TaskPlan};

/// How many tasks have none of their GPUs near their CPUs.
fn remote_tasks(plan: &Plan) -> usize {
    let is_remote = |task: &&TaskPlan| task.remote_gpus.len() == task.gpus.len();
    plan.tasks.iter().filter(is_remote).count()
}

/// One line with the cause and the cure. The step has `held` of the node's `total` GPUs.
pub(super) fn for_remote_tasks(
    request: &Request,
    plan: &Plan,
    held: &IdSet,
    total: usize,
) -> Option<String> {
    let state = match (remote_tasks(plan), plan.tasks.len()) {
        (0, _) => return None,
        (1, 1) => "the task is remote from its GPUs".to_owned(),
        (1, all) => format!("1 of {all} tasks is remote from its GPUs"),
        (remote, all) => format!("{remote} of {all} tasks are remote from their GPUs"),
    };
    let move_cores = "use --gpu-bind=topo:cores=auto in place of -c, inside sbatch or salloc";
    Some(if request.yields_to_cpu_bind() {
        format!("{state}: --cpu-bind puts the tasks elsewhere; leave it out, and use cores=auto")
    } else if held.len() < total {
        let each = plan.tasks[0].gpus.len();
        format!(
            "{state}: Slurm gave the step GPU{} {held} and CPUs elsewhere; on a whole node, ask for \
             --gpus-per-node={total} with --gpu-bind=topo:gpus={each}, or {move_cores}",
            if held.len() == 1 { "" } else { "s" }
        )
    } else {
        format!("{state}: Slurm's CPUs for the tasks lie elsewhere; {move_cores}")
    })
}

/// A site's default speaks only if it leaves more tasks remote than the GPUs' plain order would.
pub(super) fn for_site_default(
    node: &Topology,
    request: &Request,
    step: &Step,
    plan: &Plan,
) -> Option<String> {
    let remote = remote_tasks(plan);
    let is_worse = remote > 0
        && plan.tasks.iter().any(|task| task.gpus != plan.tasks[0].gpus)
        && gpu_bind::index_order(node, request, step).is_ok_and(|it| remote_tasks(&it) < remote);
    is_worse.then(|| {
        format!(
            "the site's default binding leaves {remote} of {} tasks remote from their GPUs, to keep \
             well-linked GPUs together; --gpu-bind=closest puts CPUs first",
            plan.tasks.len()
        )
    })
}
