//! In `slurmstepd`, after the last fork: finds what the step holds, has the planner divide it, and
//! leaves the answer for the tasks.
//!
//! Now every task has its CPUs and its cgroup, and none has yet entered a container.

use topobind_node::idset::IdSet;
use topobind_node::sys::{interfaces, placement};
use topobind_node::topology::GpuIndex;
use topobind_node::topology::visibility::Visibility;
use topobind_node::verdict::one_line;

use super::answer::{Answer, Holdings, Placement, Scope, Warning};
use super::locality::{self, Placed};
use super::planner::{self, Problem};
use super::pool;
use super::ranks::{self, LocalRanks};
use super::settings::Settings;
use super::step::{Prepared, Saved};
use crate::config::PmixMode;
use crate::gpu_bind::{Nic, Rank, Step};
use crate::plugin::ffi::Call;
use crate::plugin::guard;
use crate::plugin::request_variable::{Component, Origin};

struct Node<'a> {
    call: &'a Call,
    saved: &'a Saved,
    prepared: &'a Prepared,
    masks: &'a [IdSet],
    last_task: libc::pid_t,
    /// In a het step the ranks count from the component's first, since only a task learns the offset.
    ranks: LocalRanks,
}

/// `masks` are Slurm's, by local rank.
pub(super) fn run(
    call: &Call,
    saved: &Saved,
    prepared: &Prepared,
    masks: &[IdSet],
    last_task: libc::pid_t,
) {
    let Some(ranks) = LocalRanks::of(call, 0) else { return };
    let node = Node { call, saved, prepared, masks, last_task, ranks };
    let answers = guard::catch(|| node.answers())
        .unwrap_or_else(|fault| vec![Answer::Unbound(fault); saved.components.len()]);
    for answer in &answers {
        if let Answer::Unbound(cause) | Answer::Unmet(cause) = answer {
            log::info!("not bound: {}", one_line(cause, 1000));
        }
    }
    if let Err(error) = prepared.shared_file.write(&answers, masks.len()) {
        return log::info!("cannot share the plan: {error}");
    }
    if let Err(cause) = node.publish(&answers) {
        log::info!("the ranks' locality is not published: {cause}");
    }
}

impl Node<'_> {
    /// One for each het component that this node may be running.
    fn answers(&self) -> Vec<Answer> {
        let problems: Vec<Result<Problem, Answer>> =
            self.saved.components.iter().map(|component| self.problem(component)).collect();
        let open: Vec<&Problem> = problems.iter().flatten().collect();
        let planned = match open.len() {
            0 => Vec::new(),
            count => planner::run(self.call, &self.prepared.node, &open)
                .unwrap_or_else(|cause| vec![Answer::Unbound(cause); count]),
        };
        let mut planned = planned.into_iter();
        let answer = |problem: Result<Problem, Answer>| match problem {
            Ok(problem) => Some(self.with_site_warnings(&problem, planned.next()?)),
            Err(answer) => Some(answer),
        };
        problems.into_iter().filter_map(answer).collect()
    }

    fn with_site_warnings(&self, problem: &Problem, mut answer: Answer) -> Answer {
        if let (Answer::Placed(placement), false) = (&mut answer, problem.is_default) {
            let Prepared { config_problems, node, .. } = self.prepared;
            let of_file = config_problems.iter().map(|problem| Warning {
                scope: Scope::Step,
                text: format!("plugstack.conf: {problem}"),
            });
            let of_node = node.fallback.clone().map(|text| Warning { scope: Scope::Node, text });
            placement.warnings.splice(..0, of_file.chain(of_node));
        }
        answer
    }

    /// What the planner is to solve for a component, or the answer if it needs no plan.
    fn problem(&self, component: &Component) -> Result<Problem, Answer> {
        let (Some(request), None) = (self.settings().request(component), &self.saved.obstacle)
        else {
            return Err(Answer::NotApplicable);
        };
        let is_default = component.origin == Origin::Default;
        let gpus = self.gpus(is_default)?;
        let pool = request.cores.and_then(|_| self.pool());
        let holdings = Holdings {
            tasks: self.masks.len(),
            gpus: gpus.clone(),
            cpus: self.masks.iter().chain(&pool).flat_map(IdSet::iter).collect(),
            numa: self.prepared.node.topology.numa().iter().map(|numa| numa.id).collect(),
            gpus_a_task: request.gpus.filter(|_| !is_default),
        };

        let tasks = self.ranks.ranks.iter().map(|rank| Rank(*rank)).zip(self.masks.iter().cloned());
        let mut step = self.settings().complete(Step::named(gpus).tasks(tasks), &request);
        if request.nic == Some(Nic::Near) {
            step = step.interfaces(interfaces::for_tcp());
        }
        if let Some(pool) = pool {
            step = step.cpus(pool);
        }
        Ok(Problem { request, is_default, step, holdings })
    }

    /// The step's GPUs, each with its name inside the step.
    fn gpus(&self, is_default: bool) -> Result<Vec<(GpuIndex, String)>, Answer> {
        let (node, unmanaged) = (&self.prepared.node.topology, &self.prepared.node.unmanaged);
        if node.gpus().is_empty() {
            let cause = "found no AMD or NVIDIA GPU; name a topology= in plugstack.conf";
            return Err(Answer::Unbound(cause.to_owned()));
        }
        let variables = &self.saved.variables;
        let mut seen = Visibility::here(node);
        if variables.may_hide_more(&seen, unmanaged) {
            let of_task = Visibility::of_process(node, self.last_task.cast_unsigned());
            let of_task = of_task.map_err(|error| {
                Answer::Unbound(format!("cannot look into the step's cgroup: {error}"))
            })?;
            seen = of_task.unwrap_or(seen);
        }
        if is_default && variables.is_narrowed(&seen) {
            return Err(Answer::NotApplicable);
        }
        variables.gpus(&seen, unmanaged).map_err(|error| Answer::Unbound(error.to_string()))
    }

    fn settings(&self) -> Settings<'_> {
        Settings { call: self.call, saved: self.saved, ranks: &self.ranks }
    }

    /// All of the step's CPUs, if they are known to be more than its tasks' masks show.
    fn pool(&self) -> Option<IdSet> {
        let numbers = self.call.step_cores()?.parse().ok()?;
        let threads = self.call.number("SLURM_THREADS_PER_CORE");
        let cpus = pool::of_cores(&self.prepared.node.topology, &numbers, threads, self.masks)?;
        placement::allowed_of(self.last_task, &cpus).ok()
    }

    /// Tells PMIx where the ranks will be, if the step uses it.
    fn publish(&self, answers: &[Answer]) -> Result<(), String> {
        let offset = self.saved.hints.pmix_offset(self.call, &self.ranks);
        let (Some(offset), Some(job), Some(step)) =
            (offset, self.settings().leading_job(), self.call.srun_step())
        else {
            return Ok(());
        };
        let component =
            ranks::own_component(self.call, &self.saved.components, || Some(offset), None);
        if component.is_none() && answers.iter().any(|it| matches!(it, Answer::Placed(_))) {
            return Err("this node's het component cannot be told".to_owned());
        }
        let tasks = match component.map(|at| &answers[at]) {
            Some(Answer::Placed(Placement { tasks, .. })) => &tasks[..],
            _ => &[],
        };
        let mode = self.prepared.config.pmix;
        if mode == PmixMode::Off || mode == PmixMode::Topo && tasks.is_empty() {
            return Ok(());
        }
        let placed = |(local, rank): (usize, &u32)| {
            let assignment = tasks.get(local).map(|task| &task.assignment);
            Placed {
                rank: rank + offset,
                cpus: assignment.and_then(|it| it.cpus.as_ref()).unwrap_or(&self.masks[local]),
                gpus: assignment.map_or(&[], |it| &it.gpus),
            }
        };
        let ranks: Vec<Placed<'_>> = self.ranks.ranks.iter().enumerate().map(placed).collect();
        locality::publish(&format!("slurm.pmix.{job}.{step}"), &self.prepared.node.topology, &ranks)
    }
}
