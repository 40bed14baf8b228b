//! Where rank 0 will run and in which order the other nodes follow, which PyTorch needs on every node
//! before any task has started.
//!
//! A node cannot always tell: an arbitrary layout, a het step and, from Slurm 26.05, the order of the switches
//! all move rank 0 away from the first node. So `srun` asks the controller once for the step's
//! layout, and sends the answer to the nodes.

use std::net::IpAddr;
use std::sync::mpsc;
use std::time::Duration;

use topobind_node::topology::visibility::own_variable;

use crate::gpu_bind::Preset;
use crate::plugin::ffi::Call;
use crate::plugin::ffi::client::{self as host, Parsed};
use crate::plugin::ffi::layout;
use crate::plugin::guard;
use crate::plugin::request_variable::{Component, NodeOrder, RANK_ZERO};

/// The controller has just made the step, so it is up. This is twice its usual `MessageTimeout`.
const DEADLINE: Duration = Duration::from_secs(20);
const MASTER_ADDR: &str = "MASTER_ADDR";

/// The address of the user's own that the tasks of the component just parsed will get, if any.
pub(super) fn given(parsed: Option<&Parsed>, preset: Preset) -> Option<String> {
    let export = parsed.and_then(|parsed| parsed.get(c"export")).unwrap_or("ALL".to_owned());
    let items = || export.split(',');
    let value = |name: &str| {
        let is_passed = items().any(|item| item == name || item.eq_ignore_ascii_case("ALL"));
        let named = items().find_map(|item| item.strip_prefix(name)?.strip_prefix('='));
        let address = own_variable(name).filter(|_| is_passed).or(named.map(str::to_owned));
        address.filter(|address| !address.trim().is_empty())
    };
    value("PET_MASTER_ADDR").filter(|_| preset == Preset::Torchrun).or_else(|| value(MASTER_ADDR))
}

/// Warns if the user's address cannot be that of rank 0, so that the ranks would wait for ever. One
/// that is neither loopback nor a node's name is not judged: rank 0's node may have many.
fn check(given: &str, name: &str, address: &str) {
    let is_loopback =
        given == "localhost" || given.parse().is_ok_and(|it: IpAddr| it.is_loopback());
    if (is_loopback || layout::address(given).is_some()) && given != name && given != address {
        let fault = if is_loopback { "cannot serve several nodes" } else { "is another node" };
        log::warn!(
            "{MASTER_ADDR}={given} {fault}: rank 0 runs on {name}; unset it, or set it to {address}"
        );
    }
}

/// `srun` copies the environment of all het components but one before it launches any. A variable
/// that `--export` names is read at the launch itself, and so reaches them all.
pub(super) fn export_late(parsed: &Parsed) {
    let export = parsed.get(c"export").unwrap_or("ALL".to_owned());
    parsed.set(c"export", &format!("{RANK_ZERO},{export}"));
}

/// Sends the order to the nodes. Without it they go by the step's process map, unless the layout is
/// one that has none, and then `srun` says why there is no address. `given` has the user's own
/// address, if any, for each component that needs one.
pub(super) fn send(call: &Call, components: &[Component], given: &[Option<String>]) {
    let distribution = Parsed::find().and_then(|parsed| parsed.get(c"distribution"));
    let has_no_map =
        components.len() > 1 || distribution.is_some_and(|it| it.starts_with("arbitrary"));
    match find(call, components) {
        Ok((name, lowest_ranks)) => {
            let address = layout::address(&name).unwrap_or_else(|| name.clone());
            given.iter().flatten().take(1).for_each(|given| check(given, &name, &address));
            host::set_var(RANK_ZERO, Some(&NodeOrder { address, lowest_ranks }.to_string()));
        }
        Err(cause) if has_no_map && given.contains(&None) => {
            log::warn!("cannot tell where rank 0 runs, so set {MASTER_ADDR} yourself: {cause}");
            host::set_var(RANK_ZERO, Some(""));
        }
        Err(_) => {}
    }
}

/// The node of rank 0, and the lowest rank of each node, rising.
fn find(call: &Call, components: &[Component]) -> Result<(String, Vec<u32>), String> {
    let (job, step) = call.job_id().zip(call.srun_step()).ok_or("the step has no number")?;
    // The call may be about any component. In a het job each is a job of its own.
    let job_of = |group: &u32| {
        let name = |kind| format!("SLURM_JOB_ID_{kind}_GROUP_{group}");
        ["HET", "PACK"].into_iter().find_map(|kind| own_variable(&name(kind))?.parse::<u32>().ok())
    };
    let mut groups = Vec::from_iter(components.iter().map(|component| component.group));
    groups.sort_unstable();
    let parts: Vec<(u32, Option<u32>)> = match groups.iter().map(job_of).collect::<Option<Vec<_>>>()
    {
        _ if groups.len() == 1 => vec![(job, None)],
        Some(jobs) if jobs.contains(&job) => jobs.into_iter().map(|job| (job, None)).collect(),
        _ => (0..groups.len() as u32).map(|component| (job, Some(component))).collect(),
    };

    let ask_all = move || {
        let (mut nodes, mut before) = (Vec::new(), 0);
        for (job, component) in parts {
            let part = layout::of_step(job, step, component)?;
            nodes.extend(part.nodes.into_iter().map(|(name, lowest)| (before + lowest, name)));
            before += part.tasks;
        }
        nodes.sort();
        let first =
            nodes.first().filter(|it| it.0 == 0).ok_or("the step's layout has no rank 0")?;
        Ok((first.1.clone(), nodes.iter().map(|(lowest, _)| *lowest).collect()))
    };
    let (sender, receiver) = mpsc::channel();
    let ask = move || sender.send(guard::catch(ask_all));
    std::thread::Builder::new().spawn(ask).map_err(|error| error.to_string())?;
    receiver.recv_timeout(DEADLINE).map_err(|_| "Slurm's controller did not answer in time")??
}
