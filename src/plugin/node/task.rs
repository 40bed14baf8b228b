//! In each task, as its user, just before its program starts: carries out its orders.
//!
//! This is the child of a threaded process: it takes no lock, starts nothing, and uses neither
//! `log` nor `std::env`.

use topobind_node::sys::placement;
use topobind_node::topology::Vendor;

use super::orders::Order;
use super::ranks::{self, Place};
use super::step::{self, APPLIED_BINDING, Obstacle, Saved};
use super::{planner, voice};
use crate::gpu_bind::View;
use crate::plugin::binding::{Binding, Form};
use crate::plugin::carrier::{Component, Origin};
use crate::plugin::ffi::{self, Call};
use crate::plugin::{guard, leftovers};

const NO_REQUEST: &str =
    "srun sent no request that this node can read; is topobind installed where srun runs?";

pub(crate) fn apply(call: &Call) {
    let Some(saved) = step::saved() else { return };
    let text = call.var(APPLIED_BINDING).unwrap_or_default();
    let applied = Form::Tres.read(&text);
    let hint = if let Ok(Binding::Topo(request)) = &applied { Some(request) } else { None };
    let at = ranks::own_component(call, &saved.components, || rank_offset(call), hint);
    let component = at.map(|at| &saved.components[at]).filter(|it| it.request.is_some());
    let task = Task { call, saved, component };

    match (applied, component) {
        (Ok(Binding::PerTask(_) | Binding::Other), Some(_)) => {
            let text = "--gpu-topo needs --gpu-bind=none; the GPUs are as Slurm bound them";
            return task.warn("unbound", text);
        }
        (Ok(Binding::Topo(_) | Binding::Lifted), _) | (Ok(_), Some(_)) => {}
        (Ok(_), None) => return,
        (Err(error), _) => return task.give_up(&error.to_string()),
    }
    match (&saved.obstacle, at.filter(|_| component.is_some())) {
        (None, Some(at)) => {
            if let Err(cause) = guard::catch(|| task.obey(at)).and_then(|result| result) {
                task.give_up(&cause);
            }
        }
        (None | Some(Obstacle::NoRequest), _) => task.give_up(NO_REQUEST),
        (Some(Obstacle::Fault(cause)), _) => task.give_up(cause),
        (Some(Obstacle::Daemon), _) => task.restore(),
        (Some(Obstacle::NoGpus), _) => task.explain_no_gpus(),
        (Some(Obstacle::Shards), _) => {
            // A binding of the shards themselves has set the variables after Slurm's `none`.
            if !text.contains("shard:") {
                task.restore();
            }
            let text = "not bound: the step holds shards, which stay as Slurm dealt them; ask for \
                        whole GPUs to have them placed";
            task.warn("unbound", text);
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
    fn warn(&self, topic: &str, text: &str) {
        if self.origin() != Origin::Default {
            self.saved.voice.warn(self.call, topic, text);
        }
    }

    /// Carries out the orders for the candidate component at this place.
    fn obey(&self, component: usize) -> Result<(), String> {
        let (call, voice) = (self.call, &self.saved.voice);
        let prepared = self.saved.prepared.as_ref().ok_or("slurmstepd made no plan")?;
        let (tasks, local) =
            call.local_tasks().zip(call.local_rank()).ok_or("Slurm gave no ranks")?;
        let [common, own] = planner::page_numbers(component, tasks, local).map(|page| {
            prepared.orders.read(page).map_err(|error| format!("slurmstepd left no plan: {error}"))
        });
        let (common, own) = (common?, own?);
        let rank = || call.var("SLURM_PROCID").unwrap_or_default();
        let refused = |what: &str, error| {
            if self.origin() != Origin::Default {
                voice.warn_for_task(
                    call,
                    "refused",
                    &format!("rank {} keeps {what}: {error}", rank()),
                );
            }
        };

        let mut has_its_cpus = true;
        for order in own.orders().chain(common.orders()) {
            match order {
                Order::Cpus(cpus) => {
                    if let Err(error) = placement::set_affinity(&cpus) {
                        has_its_cpus = false;
                        refused("Slurm's CPUs", error);
                    }
                }
                Order::Memory(_) if !has_its_cpus => {}
                Order::Memory(policy) => {
                    if let Err(error) = placement::set_memory_policy(&policy) {
                        refused("its memory policy, since the kernel refuses the new one", error);
                    }
                }
                Order::Set(name, _) if !has_its_cpus && describes_cpus(name) => {}
                // The plan of a het component counts its ranks from 0.
                Order::Set("RANK", _) => call.set_var("RANK", Some(&rank())),
                // Slurm clears 256 KiB to set a variable, which takes ten times as long as to read it.
                Order::Set(name, value) if call.var(name).as_deref() == Some(value) => {}
                Order::Set(name, value) => call.set_var(name, Some(value)),
                Order::Unset(name) => call.set_var(name, None),
                Order::FindRankZero(name) => match voice.find_rank_zero(call) {
                    Some(host) => call.set_var(name, Some(&host)),
                    None => self
                        .warn("rank zero", &format!("cannot tell where rank 0 runs; set {name}")),
                },
                Order::Report(text) => {
                    ffi::tell(&format!("{}: rank {}: {text}", voice::node_name(call), rank()));
                }
                Order::Warn(topic, text) => voice.warn(call, topic, text),
                Order::Unbound(cause) => return Err(cause.to_owned()),
                Order::Unmet(cause) => {
                    ffi::tell(&format!("error: {}: {cause}", voice::node_name(call)));
                    ffi::fail_task();
                }
                Order::StandAside => self.restore(),
            }
        }
        call.panic_if_planted("task");
        if call.component_tasks() != call.number("SLURM_STEP_NUM_TASKS") {
            let place = rank_offset(call).and_then(|offset| Place::of(call, offset));
            let map = place.and_then(|place| prepared.clues.map(&place));
            call.set_var(leftovers::PROCESS_MAP, map.as_ref().and_then(ranks::variable).as_deref());
        }
        Ok(())
    }

    fn give_up(&self, cause: &str) {
        self.restore();
        let cause = cause.lines().next().unwrap_or_default();
        if self.implied_count().is_some() {
            // Slurm's own pick may have been nearer, so here the default has made things worse.
            let text =
                format!("the site's default binding failed, so GPUs are dealt in order: {cause}");
            self.saved.voice.warn(self.call, "unbound", &text);
        } else {
            self.warn(
                "unbound",
                &format!("not bound, so each task has all of the step's GPUs: {cause}"),
            );
        }
    }

    /// Under the site's default, how many GPUs the binding that Slurm implied would show a task.
    fn implied_count(&self) -> Option<usize> {
        let request = self.component?.request.as_ref()?;
        let replaced = self.origin() == Origin::Default && request.view == Some(View::Own);
        if replaced && self.call.local_tasks()? > 1 { request.gpus } else { None }
    }

    /// Undoes what Slurm's `none`, or half of our orders, did to the variables.
    fn restore(&self) {
        let (call, variables) = (self.call, &self.saved.variables);
        let count = variables.count();
        if count == 0 {
            return;
        }
        let places = match (self.implied_count(), call.local_tasks(), call.local_rank()) {
            (Some(each), Some(tasks), Some(local)) => {
                let (each, tasks, local) = (each.min(count), tasks as usize, local as usize);
                let shared = (local * count / tasks).min(count - each);
                let first = if each * tasks <= count { local * each } else { shared };
                first..first + each
            }
            _ => 0..count,
        };
        let vendor = match &self.saved.prepared {
            Some(prepared) => variables.vendor(&prepared.node.topology),
            None => Vendor::with_control_device(),
        };
        for (name, value) in
            variables.part(places, vendor.filter(|_| self.origin() != Origin::Default))
        {
            call.set_var(name, value.as_deref());
        }
        leftovers::ours(&|name| call.var(name)).iter().for_each(|name| call.set_var(name, None));
    }

    fn explain_no_gpus(&self) {
        let job_has_gpus = || self.call.var("SLURM_JOB_GPUS").is_some();
        if self.component.is_some() && (self.origin() == Origin::Option || job_has_gpus()) {
            let text = "not bound: the step has no GPUs; ask for them, as with --gpus-per-node";
            self.warn("unbound", text);
        }
    }
}

fn describes_cpus(name: &str) -> bool {
    name.starts_with("SLURM_CPU_BIND") || ["TOPOBIND_CPUS", "TOPOBIND_NUMA"].contains(&name)
}
