//! `for=torch` and `for=jax`: the variables from which a framework learns its place in the job.

use super::environment::Variables;
use super::inherited::{MASTER_ADDR, MASTER_PORT};
use super::{Preset, Step};

/// The ports for `for=torch`: below those that Linux deals out, and a prime number of them.
const PORTS: std::ops::Range<u64> = 20_000..32_007;

/// Where the ranks meet if they all run on one node.
#[doc(hidden)]
pub const LOOPBACK: &str = "127.0.0.1";

/// A port that is the same on every node, and differs between the steps of a job and between jobs
/// with near numbers.
#[doc(hidden)]
pub fn port_of_step(job: u32, step: u32) -> u16 {
    let seed = u64::from(job) * 1021 + u64::from(step);
    (PORTS.start + seed % (PORTS.end - PORTS.start)) as u16
}

/// The last of the ports that Slurm has reserved for a step, such as `12000-12003,12007`. Cray's PMI
/// takes the first.
#[doc(hidden)]
pub fn last_port(reserved: &str) -> Option<u16> {
    reserved.rsplit([',', '-']).next()?.parse().ok()
}

/// Sets the variables of a preset for a local task, which already has those of its GPUs.
pub(super) fn apply(preset: Preset, step: &Step, task: usize, env: &mut Variables) {
    match preset {
        Preset::Mpi => {}
        Preset::Jax => {
            env.insert("JAX_LOCAL_DEVICE_IDS", env.get("TOPOBIND_DEVICES").cloned().flatten());
        }
        Preset::Torch => {
            let (local_rank, local_tasks) = step.one_of.unwrap_or((task, step.tasks.len()));
            for (name, number) in [
                ("RANK", step.tasks[task].0.0 as usize),
                ("LOCAL_RANK", local_rank),
                ("WORLD_SIZE", step.job_tasks.map_or(local_tasks, |count| count as usize)),
                ("LOCAL_WORLD_SIZE", local_tasks),
            ] {
                env.insert(name, Some(number.to_string()));
            }
            let (host, port) = &step.rendezvous;
            for (name, ours) in [
                (MASTER_ADDR, host.clone().filter(|host| !host.is_empty())),
                (MASTER_PORT, port.map(|it| it.to_string())),
            ] {
                if let Some(value) = step.inherited.get(name).map(str::to_owned).or(ours) {
                    env.insert(name, Some(value));
                }
            }
        }
    }
}

/// A preset's variables for the only task of a step that has no plan. `devices` are the ordinals of
/// its own GPUs among those that it sees.
#[cfg(feature = "spank")]
pub(crate) fn variables_alone(preset: Preset, step: &Step, devices: Option<String>) -> Variables {
    let mut env = Variables::from([("TOPOBIND_DEVICES", devices)]);
    apply(preset, step, 0, &mut env);
    step.inherited.mark_added(&mut env);
    env
}

/// Programs select the device `LOCAL_RANK`, which need not be a task's own where GPUs are shared.
pub(super) fn misleading_local_rank(env: &Variables) -> Option<String> {
    let (rank, own) = (env.get("LOCAL_RANK")?.as_ref()?, env.get("TOPOBIND_DEVICES")?.as_ref()?);
    own.split(',').all(|device| device != rank).then(|| {
        "LOCAL_RANK is not every task's own device, so select the first of TOPOBIND_DEVICES"
            .to_owned()
    })
}

/// What the user has to do for the preset to work, if anything.
pub(super) fn note(preset: Preset, step: &Step) -> Option<String> {
    let (host, port) = &step.rendezvous;
    let known = [(MASTER_ADDR, host.is_some()), (MASTER_PORT, port.is_some())];
    let missing =
        known.into_iter().filter(|(name, ours)| !ours && step.inherited.get(name).is_none());
    let names: Vec<&str> = missing.map(|(name, _)| name).collect();
    (preset == Preset::Torch && !names.is_empty()).then(|| {
        format!("where rank 0 runs is not known here, so set {} yourself", names.join(" and "))
    })
}
