//! The variables from which a framework learns its place in the job, and OpenMP its threads.

use super::environment::Variables;
use super::inherited::{
    MASTER_ADDR, MASTER_PORT, PET_ADDR, PET_NODES, PET_PORT, PET_WORKERS, THREADS,
};
use super::{Omp, Preset, Request, Step};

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

/// Sets the variables of a request for a local task, which already has those of its GPUs and so many
/// cores, or 0 if they are unknown.
pub(super) fn apply(
    request: &Request,
    step: &Step,
    task: usize,
    cores: usize,
    env: &mut Variables,
) {
    let devices = env.get("TOPOBIND_DEVICES").cloned().flatten();
    let gpus = devices.as_ref().map(|list| list.split(',').count());
    let (rank, (local_rank, local_tasks)) =
        (step.tasks[task].0.0, step.one_of.unwrap_or((task, step.tasks.len())));
    let tasks = step.job_tasks.map_or(local_tasks, |count| count as usize);
    let text = |number: usize| Some(number.to_string());
    let given = |name: &str| step.inherited.get(name).map(str::to_owned);
    let host = given(MASTER_ADDR).or(step.rendezvous.0.clone().filter(|host| !host.is_empty()));
    let port = given(MASTER_PORT).or(step.rendezvous.1.map(|port| port.to_string()));

    // These are the user's to give.
    let (mut open, mut workers) = (Vec::new(), 1);
    match request.preset {
        None | Some(Preset::Mpi) => {}
        Some(Preset::Jax) => _ = env.insert("JAX_LOCAL_DEVICE_IDS", devices),
        Some(Preset::Torch) => {
            let has_rank_zero = step.tasks[0].0.0 == 0;
            let node_rank = step.node_rank.or(has_rank_zero.then_some(0));
            env.extend([
                ("RANK", text(rank as usize)),
                ("LOCAL_RANK", text(local_rank)),
                ("WORLD_SIZE", text(tasks)),
                ("LOCAL_WORLD_SIZE", text(local_tasks)),
            ]);
            // A script that starts a step on each node tells each its number in this variable.
            let is_users = tasks == local_tasks || request.resolved.is_default;
            if !(is_users && given("NODE_RANK").is_some()) {
                env.insert("NODE_RANK", node_rank.map(|it| it.to_string()));
            }
            open.extend([(MASTER_ADDR, host), (MASTER_PORT, port)]);
        }
        // To torchrun each task is a node, so it also works with several on one.
        Some(Preset::Torchrun) => {
            env.insert("PET_NODE_RANK", text(rank as usize));
            open.extend([(PET_NODES, text(tasks)), (PET_WORKERS, gpus.and_then(text))]);
            open.extend([(PET_ADDR, host), (PET_PORT, port)]);
            workers = given(PET_WORKERS).and_then(|it| it.parse().ok()).or(gpus).unwrap_or(1);
        }
    }
    if cores > 0 {
        env.insert("TOPOBIND_CORES", text(cores));
        // A task with several GPUs that asked for nothing may start a worker for each.
        if request.omp == Some(Omp::Threads) && !(request.resolved.is_default && gpus > Some(1)) {
            open.push((THREADS, text((cores / workers.max(1)).max(1))));
        }
    }
    env.extend(
        open.into_iter().filter_map(|(name, ours)| Some((name, Some(given(name).or(ours)?)))),
    );
}

/// Those variables for the only task of a step that has no plan. `devices` are the ordinals of its own
/// GPUs among those that it sees.
#[cfg(feature = "spank")]
pub(crate) fn variables_alone(
    request: &Request,
    step: &Step,
    devices: String,
    cores: usize,
) -> Variables {
    let mut env =
        Variables::from([("TOPOBIND_DEVICES", Some(devices).filter(|it| !it.is_empty()))]);
    apply(request, step, 0, cores, &mut env);
    step.inherited.mark_added(&mut env);
    env.remove("TOPOBIND_DEVICES");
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
    let is_given = |name, torchruns| {
        step.inherited.get(name).is_some()
            || preset == Preset::Torchrun && step.inherited.get(torchruns).is_some()
    };
    let known = [(MASTER_ADDR, PET_ADDR, host.is_some()), (MASTER_PORT, PET_PORT, port.is_some())];
    let missing =
        known.into_iter().filter(|(name, torchruns, ours)| !ours && !is_given(name, torchruns));
    let names: Vec<&str> = missing.map(|(name, ..)| name).collect();
    (preset.needs_rendezvous() && !names.is_empty()).then(|| {
        format!("where rank 0 runs is not known here, so set {} yourself", names.join(" and "))
    })
}
