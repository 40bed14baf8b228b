//! In `slurmstepd`, after the last fork: plans the node once, and writes each task's orders.
//!
//! Now every task has its CPUs and its cgroup, and none has yet entered a container.

use topobind_node::idset::IdSet;
use topobind_node::slurm::release::Release;
use topobind_node::sys::placement;
use topobind_node::topology::GpuIndex;
use topobind_node::topology::visibility::{self, Visibility};

use super::locality::{self, Placed};
use super::orders::{Order, Page};
use super::ranks::{self, Place};
use super::step::{Prepared, Saved};
use super::{advice, pool};
use crate::config::PmixMode;
use crate::gpu_bind::{self, Memory, Plan, PlanError, Preset, Rank, Request, Step, TaskPlan, View};
use crate::plugin::carrier::{Component, Origin};
use crate::plugin::ffi::{self, Call};
use crate::plugin::{guard, leftovers};
use crate::pmix_map::ProcessMap;

/// Up to this release Slurm drops any binding on a node with one task.
const LAST_TO_DROP_BINDING: Release = Release { year: 25, month: 5 };

/// Each candidate component has one page for all its tasks, and then one for each.
pub(super) fn page_numbers(component: usize, tasks: u32, local_rank: u32) -> [usize; 2] {
    let common = component * (tasks as usize + 1);
    [common, common + 1 + local_rank as usize]
}

/// Why a component is not placed.
enum Refusal {
    Unbound(String),
    Unmet(String),
    StandAside,
}

impl<T: Into<String>> From<T> for Refusal {
    fn from(cause: T) -> Self {
        Self::Unbound(cause.into())
    }
}

struct Planner<'a> {
    call: &'a Call,
    saved: &'a Saved,
    prepared: &'a Prepared,
    masks: &'a [IdSet],
    last_task: libc::pid_t,
    /// In a het step the ranks count from the component's first, since only a task learns the offset.
    place: Place,
    map: Option<ProcessMap>,
}

/// `masks` are Slurm's, by local rank.
pub(super) fn run(
    call: &Call,
    saved: &Saved,
    prepared: &Prepared,
    masks: &[IdSet],
    last_task: libc::pid_t,
) {
    let Some(place) = Place::of(call, 0) else { return };
    let map = if place.het { None } else { prepared.clues.map(&place) };
    let planner = Planner { call, saved, prepared, masks, last_task, place, map };

    let (mut pages, mut plans) = (Vec::new(), Vec::new());
    for component in &saved.components {
        let start = pages.len();
        let plan = match &component.request {
            Some(request) if saved.obstacle.is_none() => {
                planner.place_component(component, request, &mut pages)
            }
            _ => None,
        };
        pages.resize(start + 1 + masks.len(), Page::default());
        plans.push(plan);
    }
    if let Err(error) = prepared.orders.write(&pages) {
        return log::info!("cannot share the plan: {error}");
    }
    if let Err(cause) = planner.publish(&plans) {
        log::info!("the ranks' locality is not published: {cause}");
    }
}

impl Planner<'_> {
    /// Adds a component's pages, and gives its plan if there is one.
    fn place_component(
        &self,
        component: &Component,
        request: &Request,
        pages: &mut Vec<Page>,
    ) -> Option<Plan> {
        let attempt = guard::catch(|| self.plan(component, request));
        let refusal = match attempt.unwrap_or_else(|fault| Err(fault.into())) {
            Ok((plan, own_pages)) => {
                pages.extend(own_pages);
                return Some(plan);
            }
            Err(refusal) => refusal,
        };
        pages.push(Page::of(&match &refusal {
            Refusal::Unmet(cause) if component.origin != Origin::Default => Order::Unmet(cause),
            Refusal::Unbound(cause) | Refusal::Unmet(cause) => {
                log::info!("not bound: {cause}");
                Order::Unbound(cause)
            }
            Refusal::StandAside => Order::StandAside,
        }));
        None
    }

    fn plan(&self, component: &Component, request: &Request) -> Result<(Plan, Vec<Page>), Refusal> {
        self.call.panic_if_planted("plan");
        let node = &self.prepared.node.topology;
        let is_default = component.origin == Origin::Default;
        let gpus = self.gpus(is_default)?;
        let held: IdSet = gpus.iter().map(|(gpu, _)| gpu.0 as u32).collect();
        let request = self.complete(component, request, gpus.len());

        let tasks = self.place.ranks.iter().map(|rank| Rank(*rank)).zip(self.masks.iter().cloned());
        let mut step = Step::named(gpus).tasks(tasks).job_tasks(self.place.tasks);
        step = step.environment(|name| self.call.var(name));
        if let Some(pool) = request.cores.and_then(|_| self.pool()) {
            step = step.cpus(pool);
        }
        if request.preset == Some(Preset::Torch) {
            step = step.rendezvous(Some(self.first_host().unwrap_or_default()), self.port());
        }
        let plan = gpu_bind::plan(node, &request, &step).map_err(|error| match error {
            PlanError::TooFewGpus { .. } => Refusal::Unmet(error.to_string()),
            _ => Refusal::Unbound(error.to_string()),
        })?;

        // A site's default speaks only if it leaves more tasks remote than the GPUs' plain order.
        let remote = advice::remote_tasks(&plan);
        let is_worse = || {
            let plain = gpu_bind::index_order(node, &request, &step);
            remote > 0 && plain.is_ok_and(|plain| advice::remote_tasks(&plain) < remote)
        };
        let mut common = self.common_page(&plan);
        if !is_default {
            for text in self.prepared.warnings.iter().chain(&plan.notes) {
                common.push(&Order::Warn(topic_of(text), text));
            }
            let total = node.gpus().len() - self.prepared.node.unmanaged.len();
            let advice = match request.moves_cpus() {
                true => plan.advice.clone(),
                false => advice::for_remote_tasks(&plan, &held, total),
            };
            advice.inspect(|text| common.push(&Order::Warn("remote", text)));
        } else if is_worse() {
            let text = format!(
                "the site's default binding leaves {remote} of {} tasks remote from their GPUs, to \
                 keep well-linked GPUs together; --gpu-bind=closest puts CPUs first",
                plan.tasks.len()
            );
            common.push(&Order::Warn("remote", &text));
        }
        let own =
            plan.tasks.iter().zip(self.masks).map(|(task, mask)| self.page(task, mask, &request));
        let pages = std::iter::once(common).chain(own).collect();
        Ok((plan, pages))
    }

    /// The step's GPUs, each with its name inside the step.
    fn gpus(&self, is_default: bool) -> Result<Vec<(GpuIndex, String)>, Refusal> {
        let (node, unmanaged) = (&self.prepared.node.topology, &self.prepared.node.unmanaged);
        if node.gpus().is_empty() {
            return Err("found no AMD or NVIDIA GPU; name a topology= in plugstack.conf".into());
        }
        let variables = &self.saved.variables;
        let mut seen = Visibility::here(node);
        if variables.may_hide_more(&seen, unmanaged) {
            let of_task = Visibility::of_process(node, self.last_task.cast_unsigned())
                .map_err(|error| format!("cannot look into the step's cgroup: {error}"))?;
            seen = of_task.unwrap_or(seen);
        }
        if is_default && variables.is_narrowed(&seen) {
            return Err(Refusal::StandAside);
        }
        Ok(variables.gpus(&seen, unmanaged).map_err(|error| error.to_string())?)
    }

    /// The request with the site's keys, and with what the step's other options imply.
    fn complete(&self, component: &Component, asked: &Request, gpus: usize) -> Request {
        let mut request = asked.or(&self.prepared.config.defaults);
        let (tasks, is_default) = (self.masks.len(), component.origin == Origin::Default);
        // `--gpus-per-task` may be inherited from a job of another shape, so it is a wish, not a demand.
        let affordable = |count: &usize| count.saturating_mul(tasks) <= gpus;
        request.gpus = request.gpus.or(component.per_task.filter(affordable));
        if is_default && tasks == 1 && ffi::release().is_some_and(|it| it <= LAST_TO_DROP_BINDING) {
            request.view = Some(View::All);
        }
        let has_mem_bind = || self.call.var("SLURM_MEM_BIND_TYPE").is_some();
        if request.mem.is_some() && (is_default || asked.mem.is_none()) && has_mem_bind() {
            request.mem = Some(Memory::Keep);
        }
        request
    }

    /// All of the step's CPUs, if they are known to be more than its tasks' masks show.
    fn pool(&self) -> Option<IdSet> {
        let numbers = self.call.step_cores()?.parse().ok()?;
        let threads = self.call.number("SLURM_THREADS_PER_CORE");
        let cpus = pool::of_cores(&self.prepared.node.topology, &numbers, threads, self.masks)?;
        placement::allowed_of(self.last_task, &cpus).ok()
    }

    /// The node of rank 0, if it is certain.
    fn first_host(&self) -> Option<String> {
        let map = self.map.as_ref()?;
        if map.nodes() == 1 {
            return Some("127.0.0.1".to_owned());
        }
        ranks::hosts(self.call)?.into_iter().nth(map.node_of(0)? as usize)
    }

    /// The job that names the step. In a het job it is the first component's.
    fn leading_job(&self) -> Option<u32> {
        let first = || self.call.number("SLURM_JOB_ID");
        self.place.het.then(first).flatten().or(self.call.job_id())
    }

    fn port(&self) -> Option<u16> {
        Some(gpu_bind::port_of_step(self.leading_job()?, self.call.srun_step()?))
    }

    fn common_page(&self, plan: &Plan) -> Page {
        let mut page = Page::default();
        for (name, value) in self.saved.variables.counts() {
            page.assign(name, value.as_deref());
        }
        page.assign(leftovers::PROCESS_MAP, self.map.as_ref().and_then(ranks::variable).as_deref());
        if plan.tasks.iter().zip(self.masks).any(|(task, mask)| task.cpus != *mask) {
            for (name, value) in plan.slurm_cpu_variables(|name| self.call.var(name)) {
                page.push(&Order::Set(name, &value));
            }
        }
        page
    }

    fn page(&self, task: &TaskPlan, mask: &IdSet, request: &Request) -> Page {
        let mut page = Page::default();
        if task.cpus != *mask && !task.cpus.is_empty() {
            page.push(&Order::Cpus(task.cpus.clone()));
        }
        if let Some(policy) = task.memory_policy() {
            page.push(&Order::Memory(policy));
        }
        let mut record = Vec::new();
        for (name, value) in &task.env {
            match value.as_deref() {
                Some("") if *name == "MASTER_ADDR" => page.push(&Order::FindRankZero(name)),
                value => page.assign(name, value),
            }
            // The user may have given the variable that is no list the same value already.
            if let Some(value) = value
                && visibility::is_ours_to_set(name)
                && (visibility::is_list(name) || self.call.var(name).as_ref() != Some(value))
            {
                record.push(format!("{name}={value}"));
            }
        }
        page.push(&Order::Set(leftovers::RECORD, &record.join(" ")));
        if request.verbose {
            page.push(&Order::Report(task.to_string().split_once(": ").unwrap_or_default().1));
        }
        page
    }

    /// Tells PMIx where the ranks will be, if the step uses it. `plans` are by candidate component.
    fn publish(&self, plans: &[Option<Plan>]) -> Result<(), String> {
        let config = &self.prepared.config;
        let offset = self.prepared.clues.pmix_offset(self.call, &self.place);
        let (Some(offset), Some(job), Some(step)) =
            (offset, self.leading_job(), self.call.srun_step())
        else {
            return Ok(());
        };
        let component =
            ranks::own_component(self.call, &self.saved.components, || Some(offset), None);
        if component.is_none() && plans.iter().any(Option::is_some) {
            return Err("this node's het component cannot be told".to_owned());
        }
        let plan = component.and_then(|at| plans[at].as_ref());
        if config.pmix == PmixMode::Off || config.pmix == PmixMode::Topo && plan.is_none() {
            return Ok(());
        }
        let placed = |(local, rank): (usize, &u32)| {
            let task = plan.map(|plan| &plan.tasks[local]);
            Placed {
                rank: rank + offset,
                cpus: task.map_or(&self.masks[local], |task| &task.cpus),
                gpus: task.map_or(&[], |task| &task.gpus),
            }
        };
        let ranks: Vec<Placed<'_>> = self.place.ranks.iter().enumerate().map(placed).collect();
        let (namespace, node) = (format!("slurm.pmix.{job}.{step}"), &self.prepared.node.topology);
        locality::publish(&namespace, node, &ranks)
    }
}

/// What a warning is about, without the details that differ between nodes.
fn topic_of(text: &str) -> &str {
    text.split(|letter: char| letter == ':' || letter.is_ascii_digit()).next().unwrap_or(text)
}
