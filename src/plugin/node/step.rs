//! In `slurmstepd`, as root: saves what planning will need, and has the node planned once its last
//! task is forked.
//!
//! Nothing here fails, since that would drain the node for a batch step. Nothing from the job
//! names a file or a program.

use std::sync::{Mutex, OnceLock, PoisonError};

use topobind_node::idset::IdSet;
use topobind_node::sys::placement;
use topobind_node::sys::store::Store;
use topobind_node::topology::visibility::StepVariables;
use topobind_node::weak_links;

use super::ranks::{self, LayoutHints, PMIX_MAP};
use super::shared_file::SharedFile;
use super::snapshot;
use super::warnings::OncePerNode;
use crate::assignment::leftovers;
use crate::config::{Config, PmixMode};
use crate::gpu_bind::Request;
use crate::inventory::Inventory;
use crate::plugin::binding::{Binding, Form};
use crate::plugin::ffi::Call;
use crate::plugin::request_variable::{
    self, Component, GPU_TOTAL, IN_BLOCKS, NodeOrder, RANK_ZERO,
};
use crate::plugin::{daemons, guard};

/// The binding that Slurm applied to a task.
pub(crate) const APPLIED_BINDING: &str = "SLURMD_TRES_BIND";

/// An `srun` step that has GPUs, asks for `topo`, or gets its locality published.
pub(crate) struct Saved {
    pub variables: StepVariables,
    /// The het components that this step may be, in the order of their ranks.
    pub components: Vec<Component>,
    /// Why no task is placed, if that is known before the tasks are.
    pub obstacle: Option<Obstacle>,
    pub prepared: Option<Prepared>,
    pub node_order: Option<NodeOrder>,
    /// Whether each tensor group lies within one of Slurm's blocks.
    pub in_blocks: bool,
    /// The GPUs of all nodes together, if the step asked for them in that way.
    pub gpu_total: Option<u32>,
    pub hints: LayoutHints,
    /// The keys of plugstack.conf for those that a request leaves out.
    pub site_keys: Request,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Obstacle {
    NoGpus,
    /// The step is a launcher's daemon, and no rank.
    Daemon,
    /// The step holds shards of GPUs or MPS, which Slurm deals out itself.
    Shards,
    /// The request's variable is missing or garbled.
    NoRequest,
    Fault(String),
}

pub(crate) struct Prepared {
    pub node: Inventory,
    pub config: Config,
    /// For the user, who cannot be reached before the tasks start.
    pub config_problems: Vec<String>,
    pub shared_file: SharedFile,
    pub refusals: OncePerNode,
    /// Those of the tasks that have been forked.
    masks: Mutex<Vec<IdSet>>,
}

static SAVED: OnceLock<Saved> = OnceLock::new();

pub(crate) fn saved() -> Option<&'static Saved> {
    SAVED.get()
}

/// Runs before Slurm's `none` garbles the variables, and before Slurm's PMI plugins remove theirs.
pub(crate) fn prepare(call: &Call) {
    let var = |name: &str| call.var(name);
    // The client has done this too, unless it lacks the plugin.
    if leftovers::are_in(&var) {
        for (name, value) in leftovers::ours(&var) {
            call.set_var(name, value.as_deref());
        }
    }
    if call.srun_step().is_none() {
        return;
    }
    // Where Slurm applies no binding, that of an outer step would be left standing.
    if let Some(text) = call.var(APPLIED_BINDING)
        && let Ok(Binding::Topo(_) | Binding::Lifted) = Form::Tres.read(&text)
    {
        call.set_var(APPLIED_BINDING, None);
    }
    let sent = call.take_var(request_variable::VARIABLE);
    let gpu_total = call.take_var(GPU_TOTAL).and_then(|total| total.parse().ok());
    let node_order = call.take_var(RANK_ZERO).map(|text| NodeOrder::read(&text));
    let in_blocks = call.take_var(IN_BLOCKS).is_some();
    let mut components = sent.and_then(|text| request_variable::decode(&text)).unwrap_or_default();
    if let Some(own) = components.iter().find(|component| is_this_job(call, component)) {
        components = vec![own.clone()];
    }

    let variables = StepVariables::save(var);
    let asks = components.iter().any(|component| component.request.is_some());
    let publishes = || {
        call.has_key("pmix")
            && call.var(PMIX_MAP).is_some()
            && call.config().0.pmix == PmixMode::All
    };
    let mut obstacle = obstacle(call, &variables, asks);
    let mut prepared = None;
    if obstacle.is_none() || publishes() {
        match guard::catch(|| gather(call)).and_then(|result| result) {
            Ok(ready) => prepared = Some(ready),
            Err(cause) => {
                log::info!("{cause}");
                obstacle.get_or_insert(Obstacle::Fault(cause));
            }
        }
    }
    let (hints, site_keys) = match asks || prepared.is_some() {
        true => (LayoutHints::of_step(var), call.config().0.defaults),
        false => Default::default(),
    };
    if asks {
        ranks::finish_grid(call);
    }
    if asks || variables.count() > 0 || prepared.is_some() {
        let _ = SAVED.set(Saved {
            variables,
            components,
            obstacle,
            prepared,
            node_order,
            in_blocks,
            gpu_total,
            hints,
            site_keys,
        });
    }
}

fn obstacle(call: &Call, variables: &StepVariables, asks: bool) -> Option<Obstacle> {
    if !asks {
        Some(if variables.count() == 0 { Obstacle::NoGpus } else { Obstacle::NoRequest })
    } else if call.command().first().is_some_and(|program| daemons::includes(program)) {
        Some(Obstacle::Daemon)
    } else if call.var("SLURM_SHARDS_ON_NODE").is_some()
        // Slurm gives MPS on one GPU of a node. With more, the variable is the user's own.
        || variables.count() <= 1 && call.var("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE").is_some()
    {
        Some(Obstacle::Shards)
    } else if variables.count() == 0 {
        Some(Obstacle::NoGpus)
    } else {
        None
    }
}

/// Each component of a het job is a job of its own. Those of a het step in one job are not.
fn is_this_job(call: &Call, component: &Component) -> bool {
    let id = |kind| call.number(&format!("SLURM_JOB_ID_{kind}_GROUP_{}", component.group));
    call.job_id().is_some_and(|job| ["HET", "PACK"].map(id).contains(&Some(job)))
}

fn gather(call: &Call) -> Result<Prepared, String> {
    call.panic_if_planted("step");
    let (config, config_problems) = call.config();
    let mut node = snapshot::current(&config)?;
    weak_links::apply(&Store::new(&config.state), &mut node.topology, config.simulated());
    Ok(Prepared {
        node,
        config,
        config_problems,
        refusals: OncePerNode::new(),
        shared_file: SharedFile::new()
            .map_err(|error| format!("cannot share the plan: {error}"))?,
        masks: Mutex::default(),
    })
}

/// Runs for each task in turn, once Slurm has bound it. No task goes on before all have been here.
pub(crate) fn after_fork(call: &Call) {
    let Some(saved @ Saved { prepared: Some(prepared), .. }) = saved() else { return };
    let Some(pid) = call.task_pid() else { return };
    let mut masks = prepared.masks.lock().unwrap_or_else(PoisonError::into_inner);
    // An empty mask stands for one that is unknown.
    masks.push(placement::affinity(pid).unwrap_or_default());
    if call.local_tasks() == Some(masks.len() as u32) {
        super::placement::run(call, saved, prepared, &masks, pid);
    }
}
