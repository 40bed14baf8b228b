//! Draining a node and taking that back, without ever touching what an administrator did.

mod limit;
#[cfg(feature = "cli")]
mod standing;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::path::Path;
use std::time::{Duration, Instant};

pub use limit::Limit;
use serde::{Deserialize, Serialize};
#[cfg(feature = "cli")]
pub use standing::{Fate, Standing, fate, forget, resume};

use super::state;
use super::verdict::{Summary, one_line};
use crate::slurm::controller::{Controller, ControllerError, NodeStatus};
use crate::syntax::quoted;
use crate::sys::store::{Lock, Record, Store};

const PREFIX: &str = "topobind: ";
const REASON_LIMIT: usize = 240;
/// The states besides `DRAIN` in which a node is kept from jobs for a reason.
const HELD_OTHERWISE: [&str; 5] =
    ["DOWN", "FAIL", "REBOOT_REQUESTED", "REBOOT_ISSUED", "INVALID_REG"];
/// The one reason that Slurm gives by itself and also takes back by itself.
const NOT_RESPONDING: &str = "Not responding";
/// How often a node tries for a place under the limit, and the longest wait in between.
const TRIES: usize = 3;
const LONGEST_WAIT: Duration = Duration::from_millis(400);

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
    /// The errors that it is drained for. `None` until the controller has confirmed the drain.
    events: Option<Events>,
}

/// Standing errors, by their numbers in the node's record.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Events {
    boot: String,
    numbers: BTreeSet<u32>,
    /// The parts that had failed when the node was drained.
    #[serde(default)]
    parts: BTreeSet<String>,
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
    /// It failed and stays in service, for this cause.
    Spared(String),
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Drained => write!(f, "the node is drained"),
            Self::KeptReason(reason) => write!(f, "the node keeps its reason {}", quoted(reason)),
            Self::Resumed => write!(f, "the node is resumed"),
            Self::Stays(cause) => write!(f, "the node stays drained: {cause}"),
            Self::Spared(cause) => write!(f, "the node stays in service, as {cause}"),
        }
    }
}

/// One lock covers reading the node's state, changing it and recording that.
fn lock(store: &Store, node: &str, until: Instant) -> Option<Lock> {
    let patience = until.saturating_duration_since(Instant::now()) / 2;
    store.lock(&format!("drain-{node}"), patience).ok().flatten()
}

fn this_boot() -> String {
    state::boot_id(Path::new("/"))
}

fn record(store: &Store, change: impl FnOnce(&mut Drains)) {
    if let Err(error) = state::update(store, change) {
        log::warn!("{error}; the node will have to be resumed by hand");
    }
}

impl Drain {
    /// A resume accepts these errors, so later ones join only if they repeat what the reason is about.
    fn add_events(&mut self, failed: &Summary) {
        let parts = BTreeSet::from_iter(failed.failed_parts.iter().cloned());
        match &mut self.events {
            None => {
                let numbers = failed.events.iter().copied().collect();
                self.events = Some(Events { boot: this_boot(), numbers, parts });
            }
            Some(known) if !known.numbers.is_empty() && parts.is_subset(&known.parts) => {
                known.numbers.extend(&failed.events);
            }
            Some(_) => {}
        }
    }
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

/// Where a site keeps its records, and how many nodes it lets topobind drain.
pub struct Site<'a> {
    pub store: &'a Store,
    pub limit: Limit,
}

impl Site<'_> {
    /// Drains the node for a failed check, within the limit unless it has damage. A reason that it
    /// has already stays, whoever gave it: the first fault is the one to look into. The user of the
    /// job that is `refused` for it is told why.
    ///
    /// An error means that the node has damage and could not be drained.
    pub fn drain(
        &self,
        controller: Result<&Controller, &ControllerError>,
        failed: &Summary,
        refused: Option<u32>,
        until: Instant,
    ) -> Result<Change, ControllerError> {
        let change = controller.map_err(Clone::clone).and_then(|controller| {
            // To drain matters more than to record it, so this goes on without the lock.
            let _turn = lock(self.store, controller.node(), until);
            let attempt = Attempt { controller, store: self.store, failed, until };
            let change = match attempt.keep_reason(&controller.status(until)?)? {
                Some(reason) => Change::KeptReason(reason),
                None if failed.damage => attempt.request().map(|()| attempt.confirm())?,
                None => attempt.within(self.limit)?,
            };
            if let Some(job) = refused.filter(|_| !matches!(change, Change::Spared(_))) {
                let text = attempt.reason().replacen(
                    PREFIX,
                    &format!("{PREFIX}{} failed its check: ", failed.node),
                    1,
                );
                controller
                    .comment(job, &text, until)
                    .unwrap_or_else(|error| log::warn!("cannot tell job {job}'s user: {error}"));
            }
            Ok(change)
        });
        match change {
            Err(error) if !failed.damage => {
                Ok(Change::Spared(format!("the drained nodes cannot be counted: {error}")))
            }
            change => change,
        }
    }
}

struct Attempt<'a> {
    controller: &'a Controller,
    store: &'a Store,
    failed: &'a Summary,
    until: Instant,
}

impl Attempt<'_> {
    fn change_ours(&self, change: impl FnOnce(&mut Drain)) {
        record(self.store, |drains| {
            drains.nodes.get_mut(self.controller.node()).map_or((), change)
        });
    }

    /// The reason of a node that is already out of service.
    fn keep_reason(&self, status: &NodeStatus) -> Result<Option<String>, ControllerError> {
        // Slurm 24.11 goes on showing the last reason of a node that is back in service.
        let held = status.is("DRAIN") || HELD_OTHERWISE.iter().any(|state| status.is(state));
        let reason = status.reason.clone().filter(|reason| held && reason != NOT_RESPONDING);
        let Some(reason) = reason else { return Ok(None) };
        self.change_ours(|ours| {
            ours.time = state::now().as_secs_f64();
            ours.simulated &= self.failed.simulated;
            if ours.reason == reason {
                ours.add_events(self.failed);
            }
        });
        // A node that is only down may come back by itself.
        if !status.is("DRAIN") && !status.is("FAIL") {
            self.controller.update(&["State=DRAIN", &format!("Reason={reason}")], self.until)?;
        }
        Ok(Some(reason))
    }

    fn reason(&self) -> String {
        // scontrol drops a closing quote, and then the reason would not be found to be ours.
        one_line(&format!("{PREFIX}{}", self.failed.reason), REASON_LIMIT).replace('"', "'")
    }

    fn request(&self) -> Result<(), ControllerError> {
        let (node, Summary { simulated, .. }) = (self.controller.node(), self.failed);
        // A request may be obeyed although it times out or we are killed, so the record comes first.
        record(self.store, |drains| {
            let (time, hold) =
                (state::now().as_secs_f64(), drains.hold_for_repeat(node, self.failed));
            let drain =
                Drain { reason: self.reason(), simulated: *simulated, time, hold, events: None };
            drains.nodes.insert(node.to_owned(), drain);
        });
        self.controller.update(&["State=DRAIN", &format!("Reason={}", self.reason())], self.until)
    }

    fn confirm(&self) -> Change {
        self.change_ours(|ours| ours.add_events(self.failed));
        record(self.store, |drains| drains.remember(self.controller.node(), self.failed));
        Change::Drained
    }

    /// Nodes that fail together all find room. So each counts again after its own drain, and takes it
    /// back if there are too many. The last one that keeps its drain has seen all others that do.
    fn within(&self, limit: Limit) -> Result<Change, ControllerError> {
        let node = self.controller.node();
        for attempt in 0..TRIES {
            if attempt > 0 {
                let share = RandomState::new().hash_one(node) as f64 / u64::MAX as f64;
                let left = self.until.saturating_duration_since(Instant::now());
                std::thread::sleep(LONGEST_WAIT.min(left / 4).mul_f64(share));
            }
            let asked = Instant::now();
            if let Some(cause) = limit.reached(&self.controller.all_nodes(self.until)?, node) {
                return Ok(Change::Spared(cause));
            }
            // A drain that there is no time to count and take back would escape the limit.
            let (needed, now) = (asked.elapsed(), Instant::now());
            if now + 4 * needed > self.until {
                return Ok(Change::Spared(
                    "Slurm's controller is too slow to count the drained nodes".to_owned(),
                ));
            }
            let halfway = self.until - (self.until - now) / 3;
            let counted = Attempt { until: halfway, ..*self }
                .request()
                .and_then(|()| self.controller.all_nodes(halfway));
            let own = counted.iter().flatten().find(|(name, _)| name == node);
            let is_anothers =
                own.is_some_and(|(_, own)| own.is("DRAIN") && own.reason != Some(self.reason()));
            if is_anothers
                || counted.as_ref().is_ok_and(|nodes| limit.reached(nodes, node).is_none())
            {
                return Ok(self.confirm());
            }
            self.controller.update(&["State=UNDRAIN"], self.until)?;
            record(self.store, |drains| drop(drains.nodes.remove(node)));
            counted?;
        }
        Ok(Change::Spared(format!("many nodes are failing at once, and max-drained={limit}")))
    }
}
