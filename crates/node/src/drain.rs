//! Draining a node and taking that back, without ever touching what an administrator did.

#[cfg(feature = "cli")]
mod standing;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::Path;
use std::time::Instant;

use serde::{Deserialize, Serialize};
#[cfg(feature = "cli")]
pub use standing::{Standing, resume};

use super::state;
use super::verdict::{Summary, one_line};
use crate::slurm::controller::{Controller, ControllerError};
use crate::syntax::quoted;
use crate::sys::store::{Lock, Record, Store};

const PREFIX: &str = "topobind: ";
const REASON_LIMIT: usize = 240;
/// The states besides `DRAIN` in which a node is kept from jobs for a reason.
const HELD_OTHERWISE: [&str; 5] =
    ["DOWN", "FAIL", "REBOOT_REQUESTED", "REBOOT_ISSUED", "INVALID_REG"];
/// The one reason that Slurm gives by itself and also takes back by itself.
const NOT_RESPONDING: &str = "Not responding";

/// The reason that topobind last gave each node. A prefix would not tell its own reasons from an
/// administrator's "topobind: upgrade in progress".
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Drains {
    nodes: BTreeMap<String, Drain>,
    /// What each node has been drained for. It outlasts a resume.
    #[serde(default)]
    history: BTreeMap<String, History>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Drain {
    reason: String,
    simulated: bool,
    /// When a check last failed, in seconds since 1970.
    #[serde(default)]
    time: f64,
    hold: Option<Hold>,
}

/// Why a pass is not enough to resume the node during one boot.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Hold {
    boot: String,
    cause: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct History {
    boot: String,
    parts: BTreeSet<String>,
}

impl Record for Drains {
    const FILE: &'static str = "drains.json";
    const VERSION: u32 = 1;
}

/// What became of the node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change {
    Drained,
    /// It is drained, with the reason that it had.
    KeptReason(String),
    Resumed,
    /// It passed and stays drained, for this cause.
    Stays(String),
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Drained => write!(f, "the node is drained"),
            Self::KeptReason(reason) => write!(f, "the node keeps its reason {}", quoted(reason)),
            Self::Resumed => write!(f, "the node is resumed"),
            Self::Stays(cause) => write!(f, "the node stays drained: {cause}"),
        }
    }
}

/// One lock covers reading the node's state, changing it and recording that.
fn lock(store: &Store, until: Instant) -> Option<Lock> {
    let patience = until.saturating_duration_since(Instant::now()) / 2;
    store.lock("drain", patience).ok().flatten()
}

fn this_boot() -> String {
    state::boot_id(Path::new("/"))
}

fn record(store: &Store, change: impl FnOnce(&mut Drains)) {
    if let Err(error) = state::update(store, change) {
        log::warn!("{error}; the node will have to be resumed by hand");
    }
}

fn hold_for_damage(failed: &Summary) -> Option<Hold> {
    let cause = "it had corrupt data or an uncorrectable error";
    failed.damage.then(|| Hold { boot: this_boot(), cause: cause.to_owned() })
}

impl Drains {
    fn hold_for_repeat(&self, node: &str, failed: &Summary) -> Option<Hold> {
        let History { boot, parts } = self.history.get(node)?;
        let part = failed.failed_parts.iter().find(|part| parts.contains(*part))?;
        let cause = format!("{part} has failed for the second time");
        (!failed.simulated && *boot == this_boot()).then(|| Hold { boot: boot.clone(), cause })
    }

    fn remember(&mut self, node: &str, failed: &Summary) {
        let (history, boot) = (self.history.entry(node.to_owned()).or_default(), this_boot());
        if history.boot != boot {
            *history = History { boot, parts: BTreeSet::new() };
        }
        if !failed.simulated {
            history.parts.extend(failed.failed_parts.iter().cloned());
        }
    }
}

/// For a check that does not drain: keeps a drained node from being resumed if it found damage,
/// which the next check will no longer see.
#[cfg(feature = "cli")]
pub fn hold(store: &Store, node: &str, failed: &Summary, until: Instant) {
    let Some(hold) = hold_for_damage(failed).filter(|_| !failed.simulated) else { return };
    let _turn = lock(store, until);
    record(store, |drains| {
        if let Some(ours) = drains.nodes.get_mut(node) {
            (ours.hold, ours.simulated) = (Some(hold), false);
        }
    });
}

/// Drains the node for a failed check. A reason that it has already stays, whoever gave it: the
/// first fault is the one to look into.
pub fn drain(
    controller: &Controller,
    store: &Store,
    failed: &Summary,
    until: Instant,
) -> Result<Change, ControllerError> {
    // To drain matters more than to record it, so this goes on without the lock.
    let _turn = lock(store, until);
    let (node, time) = (controller.node(), state::now().as_secs_f64());
    let status = controller.status(until)?;
    // Slurm 24.11 goes on showing the last reason of a node that is back in service.
    let held = status.is("DRAIN") || HELD_OTHERWISE.iter().any(|state| status.is(state));
    if held && let Some(reason) = status.reason.clone().filter(|reason| reason != NOT_RESPONDING) {
        record(store, |drains| {
            if let Some(ours) = drains.nodes.get_mut(node) {
                ours.time = time;
                ours.simulated &= failed.simulated;
                ours.hold = hold_for_damage(failed).or(ours.hold.take());
            }
        });
        // A node that is only down may come back by itself.
        if !status.is("DRAIN") && !status.is("FAIL") {
            controller.update(&["State=DRAIN", &format!("Reason={reason}")], until)?;
        }
        return Ok(Change::KeptReason(reason));
    }
    // scontrol drops a closing quote, and then the reason would not be found to be ours.
    let reason = one_line(&format!("{PREFIX}{}", failed.reason), REASON_LIMIT).replace('"', "'");
    // A request may be obeyed although it times out or we are killed, so the record comes first.
    record(store, |drains| {
        let hold = hold_for_damage(failed).or_else(|| drains.hold_for_repeat(node, failed));
        let drain = Drain { reason: reason.clone(), simulated: failed.simulated, time, hold };
        drains.nodes.insert(node.to_owned(), drain);
        drains.remember(node, failed);
    });
    controller.update(&["State=DRAIN", &format!("Reason={reason}")], until)?;
    Ok(Change::Drained)
}
