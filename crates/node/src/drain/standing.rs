//! Why a node is drained, and whether a pass ends that.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use super::{Change, Drain, Drains, HELD_OTHERWISE, PREFIX, lock, record, this_boot};
use crate::slurm::controller::{Controller, ControllerError, NodeStatus};
use crate::state;
use crate::sys::store::Store;
use crate::verdict::Summary;

/// A drained node.
#[derive(Clone, Debug, PartialEq)]
pub struct Standing {
    /// As Slurm shows it.
    pub reason: String,
    /// Our record, if topobind drained it and nobody has had a hand in it since.
    ours: Option<Drain>,
}

impl Standing {
    /// `None` if the node is not drained.
    pub fn of(status: &NodeStatus, store: &Store, node: &str) -> Option<Self> {
        if !status.is("DRAIN") {
            return None;
        }
        let reason = status.reason.clone().unwrap_or_default();
        let untouched = !HELD_OTHERWISE.iter().any(|state| status.is(state));
        let recorded = store.load::<Drains>().and_then(|mut all| all.nodes.remove(node));
        Some(Self { ours: recorded.filter(|drain| untouched && drain.reason == reason), reason })
    }

    /// Why a pass of the whole node would not resume it, and what would.
    pub fn obstacle(&self) -> Option<String> {
        let by_hand = "only an administrator can resume it";
        match &self.ours {
            Some(Drain { hold: Some(hold), .. }) if hold.boot == this_boot() => Some(format!(
                "{}, so it takes a reboot and then a pass, or an administrator",
                hold.cause
            )),
            Some(_) => None,
            None if self.reason.starts_with(PREFIX) => Some(format!(
                "drains.json does not record this reason, or the node has been set down since, so \
                 {by_hand}"
            )),
            None => Some(format!("topobind did not drain it, so {by_hand}")),
        }
    }
}

/// By this time a request to drain has been obeyed or lost.
const SETTLED: Duration = Duration::from_secs(60);

/// What has become of topobind's last drain of a node.
#[derive(Clone, Debug, PartialEq)]
pub enum Fate {
    Stands,
    /// An administrator has resumed the node, and so accepted the errors with these numbers.
    Resumed(BTreeSet<u32>),
}

/// `None` if topobind has not drained the node, or Slurm cannot tell. `status` asks the controller.
pub fn fate(
    store: &Store,
    node: &str,
    status: impl FnOnce() -> Option<NodeStatus>,
) -> Option<Fate> {
    let ours = store.load::<Drains>()?.nodes.remove(node)?;
    let status = status()?;
    if status.is("DRAIN") || HELD_OTHERWISE.iter().any(|state| status.is(state)) {
        return (status.reason == Some(ours.reason)).then_some(Fate::Stands);
    }
    let is_settled =
        ours.events.is_some() || ours.time + SETTLED.as_secs_f64() < state::now().as_secs_f64();
    let events = ours.events.filter(|events| events.boot == this_boot()).unwrap_or_default();
    is_settled.then_some(Fate::Resumed(events.numbers))
}

/// Forgets a drain that was found resumed at the time `found`, once its errors have been accepted.
pub fn forget(store: &Store, node: &str, found: Duration) {
    record(store, |drains| {
        drains.nodes.retain(|name, drain| name != node || drain.time > found.as_secs_f64())
    });
}

/// Resumes the node after all of it passed a check that began at `began`, since 1970. `None` if
/// it is not drained.
pub fn resume(
    controller: &Controller,
    store: &Store,
    passed: &Summary,
    began: Duration,
    until: Instant,
) -> Result<Option<Change>, ControllerError> {
    let turn = lock(store, controller.node(), until);
    let Some(standing) = Standing::of(&controller.status(until)?, store, controller.node()) else {
        return Ok(None);
    };
    let stays = |cause: &str| Ok(Some(Change::Stays(cause.to_owned())));
    if let Some(obstacle) = standing.obstacle() {
        return stays(&obstacle);
    }
    match standing.ours {
        Some(drain) if passed.simulated && !drain.simulated => {
            return stays("a simulated pass says nothing of a real fault");
        }
        Some(drain) if drain.time > began.as_secs_f64() => {
            return stays("another check has failed since this one began");
        }
        _ if turn.is_none() => return stays("another check is changing its state"),
        _ => {}
    }
    controller.update(&["State=UNDRAIN"], until)?;
    let forget = |drains: &mut Drains| drop(drains.nodes.remove(controller.node()));
    state::update(store, forget).unwrap_or_else(|error| log::warn!("{error}"));
    Ok(Some(Change::Resumed))
}
