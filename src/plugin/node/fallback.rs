//! The way back: what a task gets when it cannot be placed. That is what Slurm would have given it,
//! and the variables of its preset, without which its program would not start.

use std::ops::Range;

use topobind_node::sys::placement;
use topobind_node::topology::{Vendor, visibility};

use super::ranks::LocalRanks;
use super::settings::Settings;
use super::step::Saved;
use crate::assignment::{Assignment, leftovers};
use crate::gpu_bind::{self, Rank, Request, Step, View};
use crate::plugin::ffi::Call;
use crate::plugin::request_variable::{Component, Origin};

pub(super) struct Fallback<'a> {
    call: &'a Call,
    saved: &'a Saved,
    is_default: bool,
    /// `None` if the task's component or its ranks cannot be told.
    task: Option<(Request, Step)>,
    /// The task's own GPUs, as places in Slurm's list.
    own: Range<usize>,
    /// Whether it sees only those, as under Slurm's `--gpus-per-task`.
    pub is_narrowed: bool,
}

impl<'a> Fallback<'a> {
    pub(super) fn new(
        call: &'a Call,
        saved: &'a Saved,
        component: Option<&Component>,
        ranks: Option<LocalRanks>,
    ) -> Self {
        let (count, local) = (saved.variables.count(), call.local_rank().unwrap_or(0) as usize);
        let tasks = call.local_tasks().unwrap_or(1).max(1) as usize;
        let task = component.zip(ranks).and_then(|(component, ranks)| {
            let settings = Settings { call, saved, ranks: &ranks };
            let request = settings.request(component)?;
            let step = Step::default().task(Rank(*ranks.ranks.get(local)?), <_>::default());
            Some((request.clone(), settings.complete(step.one_of(local, tasks), &request)))
        });
        let request = task.as_ref().map(|(request, _)| request);
        let is_default = component.is_some_and(|it| it.origin == Origin::Default);
        // The site's default has the count of the binding that Slurm implied as its `gpus`.
        let implied = component.and_then(|it| match is_default {
            true => it.request.as_ref()?.gpus,
            false => it.per_task,
        });
        let shows_all = request.is_some_and(|request| request.view == Some(View::All));
        let wanted = if shows_all { request.and_then(|request| request.gpus) } else { implied };
        let each = wanted.unwrap_or(count / tasks).max(1).min(count);
        let first = match each * tasks <= count {
            true => local * each,
            false => (local * count / tasks).min(count - each),
        };
        let is_narrowed = implied.is_some() && !shows_all && tasks > 1;
        Self { call, saved, is_default, task, own: first..first + each, is_narrowed }
    }

    /// Undoes what Slurm's `none`, or half of an assignment, did to the variables about GPUs.
    pub(super) fn restore_gpus(&self) {
        let variables = &self.saved.variables;
        if variables.count() == 0 {
            return;
        }
        let vendor = match &self.saved.prepared {
            Some(prepared) => variables.vendor(&prepared.node.topology),
            None => Vendor::with_control_device(),
        };
        let shown = if self.is_narrowed { self.own.clone() } else { 0..variables.count() };
        let stale = leftovers::ours(&|name| self.call.var(name));
        let lists = variables.part(shown, vendor.filter(|_| !self.is_default));
        self.apply(&Self::assignment(lists.into_iter().chain(stale)));
    }

    /// Gives the task the variables that its program may rely on, such as its place in the job.
    pub(super) fn add_preset(&self) {
        let Some((request, step)) = &self.task else { return };
        if self.is_default && request.preset.is_none() {
            return;
        }
        let ordinals = if self.is_narrowed { 0..self.own.len() } else { self.own.clone() };
        let devices = Vec::from_iter(ordinals.map(|it| it.to_string())).join(",");
        let cpus = placement::affinity(0).unwrap_or_default();
        let node = self.saved.prepared.as_ref().map(|prepared| &prepared.node.topology);
        let cores = node.map_or(cpus.len(), |node| gpu_bind::core_count(node, &cpus));
        let own = gpu_bind::variables_alone(request, step, devices, cores);
        // A container needs the lists of GPUs that the task has by now, too.
        let var = |name: &str| self.call.var(name);
        let lists = visibility::ours_to_set().into_iter().map(|name| (name, var(name)));
        let mut assignment = Self::assignment(lists.chain(own));
        assignment.fit_to_command(&self.call.command(), &var);
        self.apply(&assignment);
    }

    fn assignment(variables: impl Iterator<Item = (&'static str, Option<String>)>) -> Assignment {
        let variables = variables.map(|(name, value)| (name.to_owned(), value));
        Assignment { variables: variables.collect(), ..Assignment::default() }
    }

    fn apply(&self, assignment: &Assignment) {
        // With neither CPUs nor memory in it, the kernel has nothing to refuse.
        let _ = assignment.apply(&mut |name, value| self.call.set_var(name, value));
    }
}
