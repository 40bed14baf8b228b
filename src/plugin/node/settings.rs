//! What holds for a node's tasks, with or without a plan: the request after all precedence, and
//! where the ranks meet.

use std::collections::BTreeSet;

use topobind_node::slurm::release::Release;

use super::ranks::LocalRanks;
use super::step::Saved;
use crate::gpu_bind::{self, LauncherOptions, Preset, Request, Step, View};
use crate::plugin::ffi::{self, Call};
use crate::plugin::request_variable::{Component, Origin};
use crate::pmix_map::parse_task_counts;

/// Up to this release Slurm drops any binding on a node with one task.
const LAST_TO_DROP_BINDING: Release = Release { year: 25, month: 5 };

pub(super) struct Settings<'a> {
    pub call: &'a Call,
    pub saved: &'a Saved,
    pub ranks: &'a LocalRanks,
}

impl Settings<'_> {
    /// A component's request with the site's keys, and with what the step's other options say.
    pub(super) fn request(&self, component: &Component) -> Option<Request> {
        let (call, mut asked) = (self.call, component.request.clone()?);
        let (tasks, gpus) = (self.ranks.ranks.len(), self.saved.variables.count());
        let is_default = component.origin == Origin::Default;
        if is_default && tasks == 1 && ffi::release().is_some_and(|it| it <= LAST_TO_DROP_BINDING) {
            asked.view = Some(View::All);
        }
        // Slurm reports its masks before they are moved.
        asked.verbose |= call.var("SLURM_CPU_BIND_VERBOSE").is_some_and(|word| word == "verbose");
        // Slurm may divide `--gpus` unevenly, and all nodes must come to the same result.
        let even_share =
            self.saved.gpu_total.zip(call.nodes()).map(|(all, nodes)| all / nodes.max(1));
        let options = LauncherOptions {
            cpus_per_task: call.number("SLURM_CPUS_PER_TASK").map(|count| count as usize),
            cpus_for_gpus: call
                .number("SLURM_CPUS_PER_GPU")
                .map(|each| each as usize * gpus / tasks.max(1)),
            gpus_per_task: component.per_task.filter(|each| each.saturating_mul(tasks) <= gpus),
            cpu_bind: component.cpu_bind,
            mem_bind: call.var("SLURM_MEM_BIND_TYPE").is_some_and(|kind| !kind.is_empty()),
            most_tasks: self.counts().into_iter().max().map_or(tasks, |most| most as usize),
            fewest_gpus: if self.saved.variables.names_mig() {
                1
            } else {
                even_share.map_or(gpus, |share| share as usize)
            },
        };
        let mut request = asked.resolve(is_default, &self.saved.site_keys, options);
        // Tasks with different numbers of GPUs have kept `srun` from counting torchrun's workers.
        if request.preset == Some(Preset::Torchrun) {
            let chosen = call.var("PET_NPROC_PER_NODE").and_then(|it| it.trim().parse().ok());
            let even = gpus.is_multiple_of(tasks).then(|| gpus / tasks.max(1));
            let ranks = chosen
                .or(request.gpus)
                .or(even)
                .map(|each| (each as u64).saturating_mul(self.ranks.tasks.into()));
            if !ranks.is_some_and(|ranks| matches!(request.grid(ranks), Some(Ok(_)))) {
                request.remove_grid();
            }
        }
        Some(request)
    }

    /// The tasks of each node.
    fn counts(&self) -> Vec<u32> {
        let text = self.call.var("SLURM_STEP_TASKS_PER_NODE");
        text.and_then(|it| parse_task_counts(&it).ok()).unwrap_or_default()
    }

    /// This node's place among those of the step, by their lowest ranks.
    pub(super) fn node_rank(&self) -> Option<u32> {
        let own = *self.ranks.ranks.first()?;
        let sent =
            self.saved.node_order.as_ref().and_then(|it| it.lowest_ranks.binary_search(&own).ok());
        let by_map = || {
            let map = self.saved.hints.map(self.ranks)?;
            Some(BTreeSet::from_iter(map.iter().take(own as usize)).len())
        };
        sent.or((own == 0).then_some(0)).or_else(by_map).map(|place| place as u32)
    }

    /// The step with what its preset needs to know of the whole job.
    pub(super) fn complete(&self, step: Step, request: &Request) -> Step {
        let step = step.job_tasks(self.ranks.tasks).environment(|name| self.call.var(name));
        let step = step.beside_nodes(self.counts(), self.saved.in_blocks);
        match request.preset.is_some_and(Preset::needs_rendezvous) {
            true => {
                step.rendezvous(self.rank_zero_address(), self.port()).node_rank(self.node_rank())
            }
            false => step,
        }
    }

    fn rank_zero_address(&self) -> Option<String> {
        if self.ranks.ranks.len() == self.ranks.tasks as usize {
            return Some(gpu_bind::LOOPBACK.to_owned());
        }
        // `srun --async` sends none, since it does not launch the step itself.
        self.saved.node_order.as_ref().map(|it| it.address.clone()).or_else(|| {
            let map = self.saved.hints.map(self.ranks).filter(|_| !self.ranks.het)?;
            self.saved.hints.hosts(self.call)?.into_iter().nth(map.node_of(0)? as usize)
        })
    }

    /// The job that names the step. In a het job it is the first component's.
    pub(super) fn leading_job(&self) -> Option<u32> {
        let first = || self.call.number("SLURM_JOB_ID");
        self.ranks.het.then(first).flatten().or(self.call.job_id())
    }

    /// The components of a het step each have reserved ports of their own, and so cannot use them.
    fn port(&self) -> Option<u16> {
        let reserved = self.call.var("SLURM_STEP_RESV_PORTS").filter(|_| !self.ranks.het);
        let derived = || Some(gpu_bind::port_of_step(self.leading_job()?, self.call.srun_step()?));
        reserved.and_then(|ports| gpu_bind::last_port(&ports)).or_else(derived)
    }
}
