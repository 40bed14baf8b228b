//! One whole check: choose the GPUs, have a worker test them, judge, and store what was learnt.

mod check_run;
pub mod kernel_log;
mod loopback;
mod monitor;
pub mod procedure;
mod recorder;
pub mod scope;
pub mod sensors;
pub mod sysfs;
pub mod tester;
mod transfers;
pub mod worker;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::{Duration, Instant};

pub use check_run::{CheckRun, Described, SaveError};
pub use monitor::Monitor;
use topobind_node::state;
use topobind_node::sys::store::{Record, Store};
use topobind_node::topology::GpuIndex;
use topobind_node::verdict::{Policy, Summary, Verdict, one_line};

use self::scope::Trigger;
use self::worker::Launcher;
use super::evidence::Evidence;
use super::judge::Judgement;
use super::records::unfinished::{StuckWorker, StuckWorkers};
use super::report::{Finding, Origin, Report, TEXT_LIMIT, rounded};
use crate::sweep::{BackendKind, Setup};

/// The end of the deadline that is kept for reading the counters once more.
const LAST_READING: Duration = Duration::from_millis(500);
/// More would make the report's first line longer than `srun` keeps whole.
const MOST_FAILED_PARTS: usize = 8;
const MOST_EVENTS: usize = 48;

/// What a check does about the baseline.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum BaselineUse {
    #[default]
    Compare,
    /// Compare, and measure well enough to record the node if it passes.
    Extend,
    /// Ignore the stored one, and measure well enough to replace it.
    Replace,
}

/// The settings of a check.
#[derive(Clone, Debug)]
pub struct Check {
    pub node: String,
    pub job: Option<u32>,
    pub trigger: Trigger,
    /// Those of the GPUs that the trigger allows. `None` is all of them.
    pub gpus: Option<Vec<GpuIndex>>,
    pub setup: Setup,
    /// The size of each transfer.
    pub bytes: u64,
    /// The directory that holds `sys`. `None` reads no counters.
    pub sysroot: Option<PathBuf>,
    /// The directory for this kind of result, real or simulated. `None` keeps no state.
    pub store: Option<Store>,
    /// Whether this user may change it.
    pub writable: bool,
    pub baseline: BaselineUse,
    /// A share of the expected rate.
    pub floor: Option<f64>,
    /// What `compare --save-baseline` has written, for a node without a baseline of its own.
    pub fleet_baseline: Option<PathBuf>,
    pub policy: Policy,
    /// The numbers of the errors that an administrator has accepted by resuming the node.
    pub accepted: BTreeSet<u32>,
    /// Whether to accept all that stand, and move no data.
    pub clear: bool,
    pub start: Instant,
    pub deadline: Duration,
    pub launcher: Launcher,
}

impl Check {
    pub fn simulated(&self) -> bool {
        self.setup.kind == BackendKind::Sim
    }

    fn moves_data(&self) -> bool {
        self.trigger.moves_data() && !self.clear
    }

    fn end(&self) -> Instant {
        self.start + self.deadline
    }

    fn end_of_transfers(&self) -> Instant {
        self.end() - LAST_READING.min(self.deadline / 10)
    }

    fn load<T: Record + Default>(&self) -> T {
        self.store.as_ref().and_then(Store::load).unwrap_or_default()
    }

    fn writable_store(&self) -> Option<&Store> {
        if self.writable { self.store.as_ref() } else { None }
    }

    /// State is a help, so a failure to store it changes no verdict.
    fn update<T: Record + Clone + Default + PartialEq>(&self, change: impl FnOnce(&mut T)) {
        if let Some(store) = self.writable_store() {
            state::update(store, change).unwrap_or_else(|error| log::warn!("{error}"));
        }
    }

    /// Changes a record and returns it. Where it cannot be stored, the change is made all the same,
    /// to `known` or to what is on disk.
    pub fn revise<T>(&self, known: Option<T>, mut change: impl FnMut(&mut T)) -> T
    where
        T: Record + Clone + Default + PartialEq,
    {
        let mut revised = None;
        if let Some(store) = self.writable_store() {
            let stored = state::update(store, |record: &mut T| {
                change(record);
                revised = Some(record.clone());
            });
            if let Err(error) = stored {
                log::warn!("{error}");
                if known.is_some() {
                    revised = None;
                }
            }
        }
        revised.unwrap_or_else(|| {
            let mut record = known.unwrap_or_else(|| self.load());
            change(&mut record);
            record
        })
    }

    fn stuck_workers(&self) -> StuckWorkers {
        let mut stuck: StuckWorkers = self.load();
        let count = stuck.workers.len();
        stuck.forget_the_dead();
        if stuck.workers.len() < count {
            self.update(StuckWorkers::forget_the_dead);
        }
        stuck
    }

    fn abandon(&self, worker: StuckWorker) {
        log::warn!(
            "the worker, process {}, cannot be killed and is left behind",
            worker.process.pid
        );
        self.update(|stuck: &mut StuckWorkers| stuck.workers.push(worker));
    }

    /// A report without its GPUs and transfers.
    fn report(&self, judgement: &Judgement, evidence: &Evidence) -> Report {
        let lines =
            |texts: &[String]| texts.iter().map(|text| one_line(text, TEXT_LIMIT)).collect();
        let failures = || judgement.findings.iter().filter(|it| it.verdict == Verdict::Fail);
        let mut failed_parts = Vec::from_iter(failures().map(|it| it.subject.name(|_| None)));
        failed_parts.dedup();
        failed_parts.truncate(MOST_FAILED_PARTS);
        let event = |finding: &Finding| {
            if let Origin::Event(number) = finding.origin { Some(number) } else { None }
        };
        Report {
            summary: Summary {
                version: Summary::VERSION,
                node: self.node.clone(),
                verdict: judgement.verdict(),
                simulated: self.simulated(),
                reason: judgement.reason(evidence, self.simulated()),
                failed_parts,
                damage: failures().any(|finding| finding.is_damage),
                events: failures().filter_map(event).take(MOST_EVENTS).collect(),
            },
            time: state::now().as_secs(),
            seconds: rounded(self.start.elapsed().as_secs_f64()),
            backend: None,
            node_gpus: 0,
            gpus: Vec::new(),
            ports: Vec::new(),
            transfers: Vec::new(),
            loopback: Vec::new(),
            findings: judgement.findings.clone(),
            untested: lines(&judgement.untested),
            notes: lines(&judgement.notes),
            warnings: Vec::new(),
        }
    }
}
