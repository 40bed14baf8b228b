//! How a task warns its user without repeating what other tasks say.

use std::os::fd::OwnedFd;

use rustix::event::EventfdFlags;

use super::answer::Scope;
use crate::plugin::ffi::{self, Call};
use crate::pmix_map::parse_task_counts;

/// For what all tasks of a node find.
pub(super) fn warn(call: &Call, scope: Scope, text: &str) {
    let is_first = |number: Option<u32>| number.unwrap_or(0) == 0;
    let node_speaks = || match scope {
        Scope::Step => is_first(call.node_id()),
        Scope::Share => is_first(call.node_id()) || has_other_share(call).unwrap_or(true),
        Scope::Node => true,
    };
    if is_first(call.local_rank()) && node_speaks() {
        print(call, "warning: ", text);
    }
}

/// Whether this node may have other numbers of tasks, CPUs or GPUs than every node before it.
fn has_other_share(call: &Call) -> Option<bool> {
    let counts = |name| parse_task_counts(&call.var(name)?).ok();
    let (nodes, tasks) = (call.nodes()?, call.local_tasks()?);
    let all_tasks = counts("SLURM_STEP_TASKS_PER_NODE")?;
    let has_other_tasks = match all_tasks.len() == nodes as usize {
        true => !all_tasks.get(..call.node_id()? as usize)?.contains(&tasks),
        // In a het step the list covers all components.
        false => Some(tasks.checked_mul(nodes)?) != call.component_tasks(),
    };
    let has_other_cpus = counts("SLURM_JOB_CPUS_PER_NODE").is_some_and(|cpus| {
        cpus.iter().any(|count| *count != cpus[0]) && all_tasks.iter().all(|it| *it == tasks)
    });
    let saved = super::step::saved()?;
    let own_gpus = saved.variables.count() as u64;
    let has_other_gpus =
        saved.gpu_total.is_some_and(|all| u64::from(all) != own_gpus * u64::from(nodes));
    Some(has_other_tasks || has_other_cpus || has_other_gpus)
}

/// A line that names the node.
pub(super) fn print(call: &Call, level: &str, text: &str) {
    ffi::tell(&format!("{level}{}: {text}", call.var("SLURMD_NODENAME").unwrap_or_default()));
}

/// For what only some of a node's tasks may find: the first of them takes a token that all inherit.
pub(crate) struct OncePerNode(Option<OwnedFd>);

impl OncePerNode {
    pub(super) fn new() -> Self {
        Self(rustix::event::eventfd(1, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).ok())
    }

    pub(super) fn warn(&self, call: &Call, text: &str) {
        if self.0.as_ref().is_none_or(|token| rustix::io::read(token, &mut [0; 8]).is_ok()) {
            print(call, "warning: ", text);
        }
    }
}
