//! In each task, as its user, just before its program starts: applies its assignment.
//!
//! This is the child of a threaded process: it takes no lock, starts nothing, and uses neither
//! `log` nor `std::env`.

use super::answer::{Answer, PlacedTask, Placement, Scope};
use super::fallback::Fallback;
use super::ranks::{self, LocalRanks};
use super::settings::Settings;
use super::step::{self, APPLIED_BINDING, Obstacle, Prepared, Saved};
use super::warnings;
use crate::assignment::{containers, leftovers};
use crate::gpu_bind::Rank;
use crate::plugin::binding::{Binding, Form};
use crate::plugin::ffi::{self, Call};
use crate::plugin::guard;
use crate::plugin::request_variable::{Component, Origin, REFUSED};

const NO_REQUEST: &str =
    "srun sent no request that this node can read; is topobind installed where srun runs?";

pub(crate) fn apply(call: &Call) {
    let Some(saved) = step::saved() else { return };
    if call.var(REFUSED).is_some() {
        ffi::fail_task();
    }
    let text = call.var(APPLIED_BINDING).unwrap_or_default();
    let applied = Form::Tres.read(&text);
    let hint = if let Ok(Binding::Topo(request)) = &applied { Some(request) } else { None };
    let at = ranks::own_component(call, &saved.components, || rank_offset(call), hint);
    let component = at.map(|at| &saved.components[at]).filter(|it| it.request.is_some());
    let task = Task { call, saved, component };

    match (applied, component) {
        (Ok(Binding::PerTask(_) | Binding::Other), Some(_)) => {
            let text = "--gpu-topo needs --gpu-bind=none; the GPUs are as Slurm bound them";
            task.fallback().add_preset();
            return task.warn(Scope::Step, text);
        }
        (Ok(Binding::Topo(_) | Binding::Lifted), _) | (Ok(_), Some(_)) => {}
        (Ok(_), None) => return,
        (Err(error), _) => return task.give_up(Scope::Step, &error.to_string()),
    }
    match (&saved.obstacle, at.filter(|_| component.is_some())) {
        (None, Some(at)) => {
            if let Err(cause) = guard::catch(|| task.follow_answer(at)).and_then(|result| result) {
                task.give_up(Scope::Node, &cause);
            }
        }
        (None | Some(Obstacle::NoRequest), _) => task.give_up(Scope::Step, NO_REQUEST),
        (Some(Obstacle::Fault(cause)), _) => task.give_up(Scope::Node, cause),
        (Some(Obstacle::Daemon), _) => Fallback::new(call, saved, None, None).restore_gpus(),
        (Some(Obstacle::NoGpus), _) => task.explain_no_gpus(),
        (Some(Obstacle::Shards), _) => {
            // A binding of the shards themselves has set the variables after Slurm's `none`.
            if !text.contains("shard:") {
                task.fallback().restore_gpus();
            }
            task.fallback().add_preset();
            let text = "not bound: the step holds shards or MPS, which stay as Slurm dealt them; ask for \
                        whole GPUs to have them placed";
            task.warn(Scope::Step, text);
        }
    }
}

/// How many ranks the het components before this one have.
fn rank_offset(call: &Call) -> Option<u32> {
    call.number("SLURM_PROCID")?.checked_sub(call.component_rank(call.local_rank()?)?)
}

struct Task<'a> {
    call: &'a Call,
    saved: &'a Saved,
    /// Its component, if that can be told and has a request.
    component: Option<&'a Component>,
}

impl Task<'_> {
    fn origin(&self) -> Origin {
        self.component.map(|component| component.origin).unwrap_or_default()
    }

    /// Warns a user who asked for `topo`.
    fn warn(&self, scope: Scope, text: &str) {
        if self.origin() != Origin::Default {
            warnings::warn(self.call, scope, text);
        }
    }

    /// Does what slurmstepd has left for the candidate component at this place.
    fn follow_answer(&self, component: usize) -> Result<(), String> {
        let call = self.call;
        let prepared = self.saved.prepared.as_ref().ok_or("slurmstepd made no plan")?;
        let (tasks, local) =
            call.local_tasks().zip(call.local_rank()).ok_or("Slurm gave no ranks")?;
        let answer = prepared.shared_file.read(component, tasks as usize, local as usize);
        match answer.map_err(|error| format!("slurmstepd left no plan: {error}"))? {
            Answer::Placed(placement) => self.place(prepared, placement)?,
            Answer::Unbound(cause) => return Err(cause),
            Answer::Unmet(cause) => {
                warnings::print(call, "error: ", &cause);
                ffi::fail_task();
            }
            Answer::NotApplicable => self.fallback().restore_gpus(),
        }
        Ok(())
    }

    fn place(&self, prepared: &Prepared, mut placement: Placement) -> Result<(), String> {
        let call = self.call;
        let (task, rank) =
            placement.tasks.pop().zip(call.number("SLURM_PROCID")).ok_or("Slurm gave no rank")?;
        let PlacedTask { mut assignment, summary } = task;
        assignment.variables.extend(placement.shared);
        let ranks = self.ranks();
        let node_rank = || Settings { call, saved: self.saved, ranks: ranks.as_ref()? }.node_rank();
        assignment.renumber(Rank(rank), node_rank);
        let map = ranks.as_ref().and_then(|ranks| self.saved.hints.map(ranks));
        let map = map.as_ref().and_then(ranks::variable);
        assignment.variables.insert(leftovers::PROCESS_MAP.to_owned(), map);
        let is_default = (self.origin() == Origin::Default).then(|| "1".to_owned());
        assignment.variables.insert(leftovers::BY_DEFAULT.to_owned(), is_default);
        let (command, var) = (call.command(), |name: &str| call.var(name));
        assignment.fit_to_command(&command, &var);
        if call.local_tasks() > Some(1) {
            containers::isolation(&command, &var).inspect(|text| self.warn(Scope::Step, text));
        }
        if let Err(refusal) = assignment.apply(&mut |name, value| call.set_var(name, value))
            && self.origin() != Origin::Default
        {
            prepared.refusals.warn(call, &format!("rank {rank} {refusal}"));
        }

        // Slurm's `none` has garbled these.
        for (name, value) in self.saved.variables.counts() {
            call.set_var(name, value.as_deref());
        }
        call.panic_if_planted("task");

        if let Some(text) = assignment.taken_port() {
            warnings::print(call, "warning: ", &text);
        }
        if let Some(summary) = summary {
            warnings::print(call, "", &format!("rank {rank}: {summary}"));
        }
        placement.warnings.iter().for_each(|it| warnings::warn(call, it.scope, &it.text));
        Ok(())
    }

    fn ranks(&self) -> Option<LocalRanks> {
        LocalRanks::of(self.call, rank_offset(self.call)?)
    }

    fn fallback(&self) -> Fallback<'_> {
        Fallback::new(self.call, self.saved, self.component, self.ranks())
    }

    fn give_up(&self, scope: Scope, cause: &str) {
        let fallback = self.fallback();
        fallback.restore_gpus();
        fallback.add_preset();
        let cause = cause.lines().next().unwrap_or_default();
        let text = match (fallback.is_narrowed, self.origin()) {
            // Slurm's own pick may have been nearer, so here even the default has made things worse.
            (true, Origin::Default) => {
                "the site's default binding failed, so GPUs are dealt in order"
            }
            (true, _) => "not bound, so GPUs are dealt in order",
            (false, Origin::Default) => return,
            (false, _) => "not bound, so each task has all of the step's GPUs",
        };
        warnings::warn(self.call, scope, &format!("{text}: {cause}"));
    }

    fn explain_no_gpus(&self) {
        if self.origin() == Origin::Option {
            self.fallback().add_preset();
        }
        let job_has_gpus = || self.call.var("SLURM_JOB_GPUS").is_some();
        if self.component.is_some() && (self.origin() == Origin::Option || job_has_gpus()) {
            let text = "not bound: the step has no GPUs; ask for them, as with --gpus-per-node";
            self.warn(Scope::Step, text);
        }
    }
}
