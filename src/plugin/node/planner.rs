//! The planner: a child of `slurmstepd` that has no privileges and a deadline. A crash or an endless
//! search in it costs the binding, and not the step.

use std::time::Duration;

use topobind_node::idset::IdSet;
use topobind_node::sys::{fork, privileges};

use super::advice;
use super::answer::{Answer, Holdings, PlacedTask, Placement, Scope, Warning};
use crate::assignment::{self, Assignment};
use crate::gpu_bind::{self, Plan, PlanError, Request, Step};
use crate::inventory::Inventory;
use crate::plugin::ffi::Call;
use crate::plugin::guard;

/// The search counts its steps, and the longest takes a twentieth of this on an idle core.
const DEADLINE: Duration = Duration::from_secs(5);
/// The bytes of an answer, for all tasks and for each. A task may name 1,024 GPUs by their UUIDs.
const SHARED_BYTES: usize = 1 << 20;
const TASK_BYTES: usize = 128 << 10;
const MOST_BYTES: usize = 64 << 20;

/// One het component's request, with all that the step has on this node.
pub(super) struct Problem {
    pub request: Request,
    /// Whether the request is the site's default, which nobody asked for.
    pub is_default: bool,
    pub step: Step,
    pub holdings: Holdings,
}

/// The checked answer to each problem, or one line on why there is none.
pub(super) fn run(
    call: &Call,
    node: &Inventory,
    problems: &[&Problem],
) -> Result<Vec<Answer>, String> {
    let user = call.user().ok_or("Slurm did not name the job's user")?;
    let work = || {
        let answers = match privileges::drop_all(c"topobind-plan", user) {
            Ok(()) => guard::catch(|| problems.iter().map(|it| solve(call, node, it)).collect()),
            Err(error) => Err(format!("the planner cannot give up its privileges: {error}")),
        };
        let unbound = |cause| vec![Answer::Unbound(cause); problems.len()];
        serde_json::to_vec(&answers.unwrap_or_else(unbound)).unwrap_or_default()
    };
    let most: usize = problems.iter().map(|it| SHARED_BYTES + it.holdings.tasks * TASK_BYTES).sum();
    let bytes = fork::compute(most.min(MOST_BYTES), DEADLINE, work)
        .map_err(|error| format!("the planner failed: {error}"))?;

    let answers = serde_json::from_slice::<Vec<Answer>>(&bytes).ok();
    let answers = answers.filter(|answers| answers.len() == problems.len());
    let answers = answers.ok_or("the planner's answer cannot be read")?;
    let mut pairs = problems.iter().zip(&answers);
    let checked = pairs.try_for_each(|(problem, answer)| problem.holdings.check(answer));
    checked.map(|()| answers).map_err(|fault| format!("the planner's answer {fault}"))
}

fn solve(call: &Call, node: &Inventory, problem: &Problem) -> Answer {
    call.panic_if_planted("plan");
    let plan = match gpu_bind::plan(&node.topology, &problem.request, &problem.step) {
        Ok(plan) => plan,
        Err(error @ PlanError::TooFewGpus { .. }) if !problem.is_default => {
            return Answer::Unmet(error.to_string());
        }
        Err(error) => return Answer::Unbound(error.to_string()),
    };
    let var = |name: &str| call.var(name);
    let task = |local_rank: usize| PlacedTask {
        assignment: Assignment::new(&plan, local_rank, &var),
        summary: problem.request.verbose.then(|| plan.tasks[local_rank].summary()),
    };
    Answer::Placed(Placement {
        tasks: (0..plan.tasks.len()).map(task).collect(),
        shared: assignment::slurm_cpu_variables(&plan),
        warnings: warnings(node, problem, &plan),
    })
}

fn warnings(node: &Inventory, problem: &Problem, plan: &Plan) -> Vec<Warning> {
    let Problem { request, is_default, step, holdings } = problem;
    let texts: Vec<String> = if *is_default {
        advice::for_site_default(&node.topology, request, step, plan).into_iter().collect()
    } else {
        let held: IdSet = holdings.gpus.iter().map(|(gpu, _)| gpu.0 as u32).collect();
        let managed = node.topology.gpus().len() - node.unmanaged.len();
        let advice = match request.moves_cpus() {
            true => plan.advice.clone(),
            false => advice::for_remote_tasks(request, plan, &held, managed),
        };
        plan.notes.iter().cloned().chain(advice).collect()
    };
    let scope = |text| match (plan.node_notes.contains(text), plan.notes.contains(text)) {
        (true, _) => Scope::Node,
        (false, true) => Scope::Share,
        (false, false) => Scope::Step,
    };
    texts.iter().map(|text| Warning { scope: scope(text), text: text.clone() }).collect()
}
