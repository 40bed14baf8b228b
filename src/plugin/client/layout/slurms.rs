//! The layout that Slurm would give a step, where that is certain.
//!
//! Slurm deals the tasks to the nodes in turn, passing over those that are full, and then numbers
//! them node by node. What fills a node depends on many options and differs between releases. But
//! nodes that have the same to give get the same, and the first take what is left over.

use std::error::Error;
use std::time::{Duration, Instant};

use topobind_node::slurm::controller::PATIENCE;
use topobind_node::slurm::job::{self, Job, Selection, Share};
use topobind_node::slurm::scontrol::Scontrol;
use topobind_node::slurm::switches::{Levels, Network};
use topobind_node::topology::visibility::own_variable;

use crate::plugin::ffi::{self, client::Parsed};
use crate::plugin::node::ranks::FIRST_TO_FOLLOW_NETWORK;

/// The controller learns that a step has ended a little after that step's `srun` has.
const LOOKS_AT_STEPS: u32 = 5;
const PAUSE: Duration = Duration::from_millis(250);

/// A layout by nodes alone is better than a longer wait.
const PATIENCE_FOR_SWITCHES: Duration = Duration::from_secs(2);

/// The topology of the job's partition.
pub(super) fn network() -> Result<Network, Box<dyn Error>> {
    let release = ffi::release().ok_or("this release of Slurm is unknown")?;
    let (partition, until) =
        (own_variable("SLURM_JOB_PARTITION"), Instant::now() + PATIENCE_FOR_SWITCHES);
    Ok(Network::ask(&Scontrol::of_client()?, release, partition.as_deref(), until)?)
}

/// The GPUs that a job holds on each node, if that is the same on all.
pub(super) fn gpus_a_node(job_id: &str) -> Option<usize> {
    let job = Job::ask(&Scontrol::of_client().ok()?, job_id, Instant::now() + PATIENCE).ok()?;
    let gpus = job.shares.first()?.gpus;
    job.shares.iter().all(|share| share.gpus == gpus).then_some(gpus)
}

/// A step's nodes, each of which gets an even share of consecutive ranks.
pub(super) struct Nodes {
    /// In the order of their ranks.
    pub hosts: Vec<String>,
    /// By the same order.
    pub levels: Levels,
    /// The same nodes in the order of Slurm's table.
    pub table: Vec<String>,
}

/// Asks the controller about these nodes of a job, which are sorted and have these levels. The error is why the shares may be uneven.
pub(super) fn nodes(
    parsed: &Parsed,
    job_id: &str,
    wanted: &[String],
    levels: Levels,
    tasks: u32,
) -> Result<Nodes, Box<dyn Error>> {
    let (scontrol, until) = (Scontrol::of_client()?, Instant::now() + PATIENCE);
    let release = ffi::release().ok_or("this release of Slurm is unknown")?;
    let Job { mut shares } = Job::ask(&scontrol, job_id, until)?;
    shares.retain(|share| wanted.binary_search(&share.node).is_ok());
    let needs_memory = parsed.is_set(c"mem-per-cpu") || parsed.is_set(c"mem-per-gpu");
    let room = |share: &Share| (share.cpus, share.gpus, needs_memory.then_some(share.memory));
    if shares.len() != wanted.len() {
        return Err("the job does not hold all of the step's nodes".into());
    } else if shares.iter().any(|share| room(share) != room(&shares[0])) {
        return Err("the job holds more of some nodes than of others, so their task counts are \
                    Slurm's to choose; allocate with --ntasks-per-node"
            .into());
    }
    let selection = Selection::ask(&scontrol, until)?;
    if selection.packs_nodes {
        return Err("under CR_Pack_Nodes the nodes' task counts are Slurm's to choose".into());
    }
    if !parsed.is_set(c"overlap") {
        await_other_steps(&scontrol, job_id, wanted, until)?;
    }

    let table: Vec<String> = shares.into_iter().map(|share| share.node).collect();
    let mut order = Vec::from_iter(table.iter().filter_map(|node| wanted.binary_search(node).ok()));
    if let Some(leaves) = levels.groups.first()
        && selection.follows_switches
        // With one task a node the distribution is cyclic, which follows no switch.
        && tasks as usize > table.len()
        && release >= FIRST_TO_FOLLOW_NETWORK
    {
        order.sort_by_key(|node| leaves[*node]);
    }
    let hosts = order.iter().map(|node| wanted[*node].clone()).collect();
    Ok(Nodes { hosts, levels: levels.of(&order), table })
}

fn await_other_steps(
    scontrol: &Scontrol,
    job_id: &str,
    nodes: &[String],
    until: Instant,
) -> Result<(), Box<dyn Error>> {
    for look in 0..LOOKS_AT_STEPS {
        if look > 0 {
            std::thread::sleep(PAUSE);
        }
        if !job::nodes_with_steps(scontrol, job_id, until)?
            .iter()
            .any(|it| nodes.binary_search(it).is_ok())
        {
            return Ok(());
        }
    }
    Err("another step runs on these nodes, so their task counts are Slurm's to choose; give \
         --overlap to share its CPUs"
        .into())
}
