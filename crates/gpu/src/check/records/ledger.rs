//! The error counts as the last check left them, so that each error is reported once.
//!
//! A check moves what is new into `pending` in the same write that advances the counts, and takes
//! it out only once it has reported it. If it is killed in between, the next check reports it.

use std::collections::BTreeSet;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use topobind_node::sys::store::Record;
use topobind_node::topology::identity::Identity;
use topobind_node::topology::{GpuIndex, Topology};

use crate::check::evidence::NewError;
use crate::check::process::Process;
use crate::check::reading::{
    Counts, Event, NVML_ECC, PortReading, Reading, Readings, Severity, rises,
};
use crate::check::subject::{PortId, Subject};

/// Sound hardware corrects an error now and then. This many between two looks warn.
const MANY_CORRECTED: u64 = 50;
/// A port goes down once for a new cable or a switch's restart. This many times is flapping.
const MANY_DOWNS: u64 = 3;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Ledger {
    boot: String,
    gpus: Vec<GpuEntry>,
    /// Only those that have been up.
    ports: Vec<PortEntry>,
    pending: Vec<Pending>,
}

impl Record for Ledger {
    const FILE: &'static str = "counters.json";
    const VERSION: u32 = 1;
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct GpuEntry {
    gpu: Identity,
    /// When the counts last changed. Another check may come later with an older reading.
    changed: Duration,
    uncorrectable: Counts,
    corrected: Counts,
    /// The first sequence number of the kernel's log that is news. `None` before the first look.
    log_from: Option<u64>,
    conditions: Vec<Event>,
    /// The last job that held it.
    job: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct PortEntry {
    id: PortId,
    changed: Duration,
    downs: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Part {
    Gpu(Identity),
    Port(PortId),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Pending {
    part: Part,
    event: Event,
    job: Option<u32>,
    /// The check that is to report it.
    reporter: Option<Process>,
}

/// When the errors in a reading arose.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Period {
    BetweenChecks,
    DuringCheck,
}

/// One check's part in the ledger.
pub struct Reporter<'a> {
    pub topology: &'a Topology,
    pub process: Option<Process>,
}

fn listed(rises: &[(&str, u64)]) -> String {
    rises.iter().map(|(name, rise)| format!("{name} +{rise}")).collect::<Vec<_>>().join(", ")
}

impl GpuEntry {
    fn new(gpu: Identity, log_from: Option<u64>) -> Self {
        let (changed, uncorrectable, corrected, conditions, job) = Default::default();
        Self { gpu, changed, uncorrectable, corrected, log_from, conditions, job }
    }

    /// What is new in a reading. A count seen for the first time is old, and one that fell was reset.
    fn advance(&mut self, reading: &Reading, taken: Duration, period: Period) -> Vec<Event> {
        let mut events = Vec::new();
        if taken < self.changed {
            return events;
        }
        let before = self.clone();
        let uncorrectable = rises(&self.uncorrectable, &reading.uncorrectable);
        if !uncorrectable.is_empty() {
            let text = format!("has new uncorrectable errors: {}", listed(&uncorrectable));
            events.push(Event { severity: Severity::Fail, text });
        }
        let corrected = rises(&self.corrected, &reading.corrected);
        if let Some(most) = corrected.iter().map(|(_, rise)| *rise).max() {
            let severity = if most >= MANY_CORRECTED { Severity::Warn } else { Severity::Note };
            let text = format!("has new corrected errors: {}", listed(&corrected));
            events.push(Event { severity, text });
        }
        // A counter that cannot be read just now, as during a reset, keeps its last value.
        self.uncorrectable.extend(reading.uncorrectable.clone());
        self.corrected.extend(reading.corrected.clone());

        if let Some(logged) = &reading.logged {
            let is_news = |sequence: u64| self.log_from.is_some_and(|from| sequence >= from);
            events.extend(logged.iter().filter(|it| is_news(it.0)).map(|(_, event)| event.clone()));
            let next = logged.iter().map(|(sequence, _)| sequence.saturating_add(1)).max();
            self.log_from = self.log_from.max(next).or(Some(0));
        }
        for condition in &reading.conditions {
            if !self.conditions.contains(condition) {
                events.push(condition.clone());
            } else if condition.severity == Severity::Fail && period == Period::BetweenChecks {
                // A warning lets an administrator's resume stand, and allows none of our own.
                events.push(Event { severity: Severity::Warn, ..condition.clone() });
            }
        }
        self.conditions.clone_from(&reading.conditions);
        if *self != before {
            self.changed = taken;
        }
        events
    }
}

impl Ledger {
    /// After a reboot the counters start again, and all of the kernel's log is news.
    fn enter_boot(&mut self, boot: &str) {
        if self.boot != boot {
            boot.clone_into(&mut self.boot);
            self.ports.clear();
            for entry in &mut self.gpus {
                // The others may count what happened while the machine started.
                let ecc = entry.uncorrectable.remove_entry(NVML_ECC).map(|(name, _)| (name, 0));
                *entry = GpuEntry::new(entry.gpu.clone(), Some(0));
                entry.uncorrectable.extend(ecc);
            }
            // The reboot was the cure.
            for Pending { event, .. } in &mut self.pending {
                if event.severity == Severity::Fail {
                    event.severity = Severity::Warn;
                    event.text += ", before the last boot";
                }
            }
        }
    }

    fn entry(&mut self, gpu: Identity) -> &mut GpuEntry {
        let place = self.gpus.iter().position(|entry| entry.gpu.is_in_place_of(&gpu));
        let place = place.unwrap_or_else(|| {
            self.gpus.push(GpuEntry::new(gpu.clone(), None));
            self.gpus.len() - 1
        });
        let entry = &mut self.gpus[place];
        if entry.gpu.is_replaced_by(&gpu) {
            *entry = GpuEntry::new(gpu, entry.log_from);
        }
        entry
    }

    fn advance_port(&mut self, port: &PortReading, taken: Duration) -> Option<Event> {
        let Some(entry) = self.ports.iter_mut().find(|entry| entry.id == port.id) else {
            if port.up {
                self.ports.push(PortEntry { id: port.id, changed: taken, downs: port.downs });
            }
            return None;
        };
        let downs = port.downs?;
        if taken < entry.changed || entry.downs == port.downs {
            return None;
        }
        entry.changed = taken;
        let rise = downs.checked_sub(entry.downs.replace(downs)?)?;
        let severity = if rise >= MANY_DOWNS { Severity::Fail } else { Severity::Note };
        let times = if rise == 1 { "once".to_owned() } else { format!("{rise} times") };
        Some(Event { severity, text: format!("went down {times} since the last check") })
    }

    pub(crate) fn ports_once_up(&self) -> BTreeSet<PortId> {
        self.ports.iter().map(|entry| entry.id).collect()
    }
}

impl Reporter<'_> {
    /// Notes the job that holds the GPUs of a reading.
    pub(crate) fn hand_over(&self, ledger: &mut Ledger, readings: &Readings, job: u32) {
        ledger.enter_boot(&readings.boot);
        for gpu in readings.gpus.keys() {
            ledger.entry(Identity::of(self.topology, *gpu)).job = Some(job);
        }
    }

    /// Advances the ledger to a reading, and takes on what is new or what a dead check has left.
    pub fn take(&self, ledger: &mut Ledger, readings: &Readings, period: Period) {
        ledger.enter_boot(&readings.boot);
        let mut new = Vec::new();
        for (gpu, reading) in &readings.gpus {
            let entry = ledger.entry(Identity::of(self.topology, *gpu));
            let job = if period == Period::BetweenChecks { entry.job } else { None };
            let events = entry.advance(reading, readings.taken, period).into_iter();
            new.extend(events.map(|event| (Part::Gpu(entry.gpu.clone()), event, job)));
        }
        for port in &readings.ports {
            let event = ledger.advance_port(port, readings.taken);
            new.extend(event.map(|event| (Part::Port(port.id), event, None)));
        }
        for pending in &mut ledger.pending {
            let is_orphan = !pending.reporter.as_ref().is_some_and(Process::lives);
            if is_orphan && self.subject(&pending.part, readings).is_some() {
                pending.reporter.clone_from(&self.process);
            }
        }
        let own = |(part, event, job)| Pending { part, event, job, reporter: self.process.clone() };
        ledger.pending.extend(new.into_iter().map(own));
    }

    /// A part, if the reading covers it.
    fn subject(&self, part: &Part, readings: &Readings) -> Option<Subject> {
        match part {
            Part::Port(id) => Some(Subject::Port(*id)),
            Part::Gpu(identity) => {
                let first = identity.find(self.topology)?;
                let is_it = |gpu: &&GpuIndex| self.topology.same_package(**gpu, first);
                readings.gpus.keys().find(is_it).map(|gpu| Subject::Gpu(*gpu))
            }
        }
    }

    /// What this check has to report.
    pub fn errors(&self, ledger: &Ledger, readings: &Readings) -> Vec<NewError> {
        let error = |Pending { part, event, job, .. }: &Pending| {
            Some(NewError {
                subject: self.subject(part, readings)?,
                event: event.clone(),
                job: *job,
            })
        };
        ledger.pending.iter().filter(|it| it.reporter == self.process).filter_map(error).collect()
    }

    /// Forgets what this check has now reported.
    pub fn settle(&self, ledger: &mut Ledger) {
        ledger.pending.retain(|pending| pending.reporter != self.process);
    }
}
