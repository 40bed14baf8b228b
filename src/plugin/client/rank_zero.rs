//! Where rank 0 will run, which `for=torch` needs on every node before any task has started.
//!
//! A node cannot always tell: an arbitrary layout, a het step and, from Slurm 26.05, the order of the switches
//! all move rank 0 away from the first node. So `srun` asks the controller once for the step's
//! layout, and sends the address to the nodes.

use std::net::IpAddr;
use std::sync::mpsc;
use std::time::Duration;

use topobind_node::topology::visibility::own_variable;

use crate::plugin::ffi::Call;
use crate::plugin::ffi::client::{self as host, Parsed};
use crate::plugin::ffi::layout::{self, Node};
use crate::plugin::guard;
use crate::plugin::request_variable::{Component, RANK_ZERO};

/// The controller has just made the step, so it is up. This is twice its usual `MessageTimeout`.
const DEADLINE: Duration = Duration::from_secs(20);
const MASTER_ADDR: &str = "MASTER_ADDR";

/// The address of the user's own that the tasks of the component just parsed will get, if any.
pub(super) fn given(parsed: Option<&Parsed>) -> Option<String> {
    let export = parsed.and_then(|parsed| parsed.get(c"export")).unwrap_or("ALL".to_owned());
    let items = || export.split(',');
    let is_passed = items().any(|item| item == MASTER_ADDR || item.eq_ignore_ascii_case("ALL"));
    let named = items().find_map(|item| item.strip_prefix(MASTER_ADDR)?.strip_prefix('='));
    let address = own_variable(MASTER_ADDR).filter(|_| is_passed).or(named.map(str::to_owned));
    address.filter(|address| !address.trim().is_empty())
}

/// Warns if the user's address cannot be that of rank 0, so that the ranks would wait for ever. One
/// that is neither loopback nor a node's name is not judged: rank 0's node may have many.
pub(super) fn check(call: &Call, components: &[Component], given: &str) {
    let is_loopback =
        given == "localhost" || given.parse().is_ok_and(|it: IpAddr| it.is_loopback());
    if (is_loopback || layout::address(given).is_some())
        && let Ok(Node { name, address }) = find(call, components)
        && given != name
        && given != address
    {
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

/// Sends the address to the nodes. Without one they go by the step's process map, unless the layout
/// is one that has none, and then `srun` says why there is no address.
pub(super) fn send(call: &Call, components: &[Component]) {
    let distribution = Parsed::find().and_then(|parsed| parsed.get(c"distribution"));
    match find(call, components) {
        Ok(node) => host::set_var(RANK_ZERO, Some(&node.address)),
        Err(cause)
            if components.len() > 1
                || distribution.is_some_and(|it| it.starts_with("arbitrary")) =>
        {
            log::warn!("cannot tell where rank 0 runs, so set {MASTER_ADDR} yourself: {cause}");
            host::set_var(RANK_ZERO, Some(""));
        }
        Err(_) => {}
    }
}

fn find(call: &Call, components: &[Component]) -> Result<Node, String> {
    let (job, step) = call.job_id().zip(call.srun_step()).ok_or("the step has no number")?;
    // The call may be about any component. In a het job each is a job of its own.
    let job_of = |component: &Component| {
        let name = |kind| format!("SLURM_JOB_ID_{kind}_GROUP_{}", component.group);
        ["HET", "PACK"].into_iter().find_map(|kind| own_variable(&name(kind))?.parse::<u32>().ok())
    };
    let first = components.iter().min_by_key(|component| component.group);
    let (job, component) = match first.and_then(job_of) {
        _ if components.len() == 1 => (job, None),
        Some(leader) if components.iter().any(|it| job_of(it) == Some(job)) => (leader, None),
        _ => (job, Some(0)),
    };

    let (sender, receiver) = mpsc::channel();
    let ask = move || sender.send(guard::catch(|| layout::rank_zero(job, step, component)));
    std::thread::Builder::new().spawn(ask).map_err(|error| error.to_string())?;
    receiver.recv_timeout(DEADLINE).map_err(|_| "Slurm's controller did not answer in time")??
}
