//! The node's record: the errors that stand in this boot, and the counts that they come from.
//!
//! Every look adds what it reads, and none takes anything away. An error stands until a reboot, or
//! until an administrator accepts it with `check --clear` or by resuming the node.

mod counters;
mod upgrade;

use std::collections::BTreeSet;
use std::time::Duration;

use counters::{Rates, listed};
use serde::{Deserialize, Serialize};
use topobind_node::sys::store::Record;
use topobind_node::topology::identity::Identity;
use topobind_node::topology::{GpuIndex, PciAddress, Topology};
use topobind_node::verdict::Kind;
pub use upgrade::EarlierCounters;

use crate::check::evidence::StandingError;
use crate::check::reading::{Counts, DOWNS, Fault, Logged, NVML_ECC, Reading, Readings, Severity};
use crate::check::subject::{PortId, Subject};

/// Sound hardware corrects an error now and then. This many in an hour warn.
const MANY_ERRORS: u64 = 50;
/// A port goes down once for a new cable or a switch's restart. This many times in an hour is flapping.
const MANY_DOWNS: u64 = 3;
/// The code of the line in which NVIDIA's driver says what a GPU needs. Each replaces the last.
const RECOVERY_LINE: &str = "xid:154";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Health {
    /// `None` before the first look.
    boot: Option<String>,
    /// When the latest reading ended.
    read: Duration,
    /// The first line of the kernel's log that has not been entered.
    log_from: u64,
    gpus: Vec<GpuEntry>,
    ports: Vec<PortEntry>,
    events: Vec<Event>,
    /// The number of the latest event. None is used twice.
    latest: u32,
}

impl Record for Health {
    const FILE: &'static str = "health.json";
    const VERSION: u32 = 1;
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct GpuEntry {
    #[serde(flatten)]
    slot: Slot,
    /// The counters as they were last read.
    uncorrectable: Counts,
    lifetime_ecc: Option<u64>,
    corrected: Rates,
    /// The last job that held it.
    job: Option<u32>,
    /// An earlier release has passed over the lines of the log before this one.
    #[serde(default)]
    passed_over: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct PortEntry {
    id: PortId,
    was_up: bool,
    /// Whether it has been up, in this boot or before, and was not at the last look.
    #[serde(default)]
    is_lost: bool,
    errors: Rates,
}

impl PortEntry {
    /// An adapter's firmware may carry its counts over a reboot, so they start at the first look.
    fn new(id: PortId) -> Self {
        Self { id, was_up: false, is_lost: false, errors: Rates::default() }
    }
}

/// A package, by its address or else by its index. Neither changes during a boot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Slot {
    Pci(PciAddress),
    Index(GpuIndex),
}

impl Slot {
    fn of(gpu: &Identity) -> Self {
        gpu.pci.map_or(Self::Index(gpu.index), Self::Pci)
    }

    fn find(self, topology: &Topology) -> Option<GpuIndex> {
        let is_it = |gpu: &GpuIndex| Self::of(&Identity::of(topology, *gpu)) == self;
        topology.gpus().iter().map(|gpu| gpu.index).find(is_it)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Part {
    Gpu(Slot),
    HostLink(Slot),
    Link(Slot, Slot),
    Node,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Event {
    /// It gets a new one each time that it happens.
    number: u32,
    part: Part,
    #[serde(flatten)]
    fault: Fault,
    /// For counted errors: how many have not been accepted.
    #[serde(default, skip_serializing_if = "Counts::is_empty")]
    counts: Counts,
    job: Option<u32>,
}

/// The seconds since the boot.
fn time(readings: &Readings) -> f64 {
    readings.uptime.unwrap_or(readings.taken.start.as_secs_f64())
}

fn new_rates(readings: &Readings) -> Rates {
    if readings.uptime.is_some() { Rates::since_boot() } else { Rates::default() }
}

fn uncorrectable(severity: Severity, counts: &Counts) -> Fault {
    let text = format!("has uncorrectable errors: {}", listed(counts));
    Fault::new(Kind::Errors, "uncorrectable", severity, text)
}

impl Health {
    /// Starts anew after a reboot. The first look of all takes over the `earlier` release's record.
    pub fn enter_boot(
        &mut self,
        readings: &Readings,
        earlier: impl FnOnce() -> Option<EarlierCounters>,
    ) {
        if self.boot.as_ref() != Some(&readings.boot) {
            let is_first = self.boot.is_none();
            let lost = self.ports.iter().filter(|port| port.is_lost);
            let ports =
                lost.map(|port| PortEntry { is_lost: true, ..PortEntry::new(port.id) }).collect();
            let (boot, latest) = (Some(readings.boot.clone()), self.latest);
            *self = Self { boot, latest, ports, ..Self::default() };
            if let Some(earlier) = is_first.then(earlier).flatten() {
                earlier.carry_into(self, readings);
            }
        }
    }

    fn entry(&mut self, slot: Slot, readings: &Readings) -> &mut GpuEntry {
        let place = self.gpus.iter().position(|entry| entry.slot == slot).unwrap_or_else(|| {
            let (uncorrectable, lifetime_ecc, job, passed_over) = Default::default();
            let corrected = new_rates(readings);
            self.gpus.push(GpuEntry {
                slot,
                uncorrectable,
                lifetime_ecc,
                corrected,
                job,
                passed_over,
            });
            self.gpus.len() - 1
        });
        &mut self.gpus[place]
    }

    /// Notes the job that holds the GPUs of a reading.
    pub fn hand_over(&mut self, topology: &Topology, readings: &Readings, job: u32) {
        for gpu in readings.gpus.keys() {
            self.entry(Slot::of(&Identity::of(topology, *gpu)), readings).job = Some(job);
        }
    }

    /// Enters what is new in a reading. `blames_job` says that it arose before the check began.
    pub fn enter(&mut self, topology: &Topology, readings: &Readings, blames_job: bool) {
        let is_stale = readings.taken.start < self.read;
        self.read = self.read.max(readings.taken.end);
        for (gpu, reading) in &readings.gpus {
            let entry = self.entry(Slot::of(&Identity::of(topology, *gpu)), readings);
            entry.corrected.advance(&reading.corrected, time(readings), is_stale);
            let (part, job) = (Part::Gpu(entry.slot), entry.job.filter(|_| blames_job));
            // Firmware can cause a PCIe error on every node as it boots, so that is no damage.
            let rises = entry.new_uncorrectable(reading, is_stale).into_iter();
            let (on_pcie, in_memory) = rises.partition(|(name, _)| name.starts_with("AER"));
            self.add_counted(part, Severity::Damage, in_memory, job);
            self.add_counted(part, Severity::Fail, on_pcie, job);
        }
        for port in &readings.ports {
            if self.ports.iter().all(|entry| entry.id != port.id) {
                self.ports.push(PortEntry::new(port.id));
            }
            for entry in self.ports.iter_mut().filter(|entry| entry.id == port.id) {
                entry.was_up |= port.up;
                entry.is_lost = !port.up && (entry.was_up || entry.is_lost);
                entry.errors.advance(&port.errors, time(readings), is_stale);
            }
        }
        for Logged { sequence, gpu, fault } in &readings.logged {
            if *sequence >= self.log_from {
                self.log_from = sequence.saturating_add(1);
                self.add_logged(*sequence, gpu.map(Slot::Pci), fault.clone(), blames_job);
            }
        }
    }

    fn add_logged(
        &mut self,
        sequence: u64,
        slot: Option<Slot>,
        mut fault: Fault,
        blames_job: bool,
    ) {
        let entry = self.gpus.iter().find(|entry| Some(entry.slot) == slot);
        let (part, job) = (slot.map_or(Part::Node, Part::Gpu), entry.and_then(|entry| entry.job));
        if entry.is_some_and(|entry| sequence < entry.passed_over) {
            if self.events.iter().any(|it| (it.part, &it.fault.code) == (part, &fault.code)) {
                return;
            }
            fault.severity = fault.severity.min(Severity::Warn);
        }
        if fault.code == RECOVERY_LINE {
            self.events
                .retain(|event| (event.part, event.fault.code.as_str()) != (part, RECOVERY_LINE));
            if fault.severity == Severity::Harmless {
                return;
            }
        }
        self.add(part, fault, Counts::new(), job.filter(|_| blames_job));
    }

    fn add_counted(&mut self, part: Part, severity: Severity, mut rises: Counts, job: Option<u32>) {
        if rises.is_empty() {
            return;
        }
        let is_earlier = |event: &mut Event| {
            (event.part, event.fault.severity) == (part, severity) && !event.counts.is_empty()
        };
        let earlier = self.events.extract_if(.., is_earlier).next();
        let job = job.or(earlier.as_ref().and_then(|earlier| earlier.job));
        counters::add(&mut rises, earlier.map(|earlier| earlier.counts).unwrap_or_default());
        self.add(part, uncorrectable(severity, &rises), rises, job);
    }

    fn add(&mut self, part: Part, fault: Fault, counts: Counts, job: Option<u32>) {
        // The place of wrong data differs from one time to the next.
        let is_same = |known: &Fault| {
            *known == fault || known.kind == Kind::Corrupt && fault.kind == Kind::Corrupt
        };
        self.events.retain(|event| event.part != part || !is_same(&event.fault));
        self.latest = self.latest.wrapping_add(1);
        self.events.push(Event { number: self.latest, part, fault, counts, job });
    }

    /// Enters an error that a transfer met.
    pub fn enter_found(&mut self, topology: &Topology, subject: Subject, fault: Fault) {
        let slot = |gpu| Slot::of(&Identity::of(topology, gpu));
        let part = match subject {
            Subject::Gpu(gpu) => Part::Gpu(slot(gpu)),
            Subject::HostLink(gpu) => Part::HostLink(slot(gpu)),
            Subject::Link(a, b) => Part::Link(slot(a), slot(b)),
            Subject::Port(_) | Subject::Node => Part::Node,
        };
        self.add(part, fault, Counts::new(), None);
    }

    /// Accepts the errors with these numbers.
    pub fn accept(&mut self, numbers: &BTreeSet<u32>) {
        self.events.retain(|event| !numbers.contains(&event.number));
    }

    /// Has the rates of the GPUs in a reading count anew, and on request those of the ports, which
    /// also accepts the ports that were lost before the boot.
    pub fn restart_rates(&mut self, topology: &Topology, readings: &Readings, with_ports: bool) {
        for gpu in readings.gpus.keys() {
            self.entry(Slot::of(&Identity::of(topology, *gpu)), readings)
                .corrected
                .restart(time(readings));
        }
        for port in self.ports.iter_mut().filter(|_| with_ports) {
            port.errors.restart(time(readings));
            port.is_lost &= port.was_up;
        }
    }

    /// Takes the ports that are down for ones that are meant to be.
    pub fn forget_lost_ports(&mut self) {
        self.ports.retain(|port| !port.is_lost);
    }

    /// The ports that went down in an earlier boot, and have not been up since.
    pub fn ports_lost_before(&self) -> BTreeSet<PortId> {
        self.ports.iter().filter(|it| it.is_lost && !it.was_up).map(|entry| entry.id).collect()
    }

    /// The ports that some look of this boot has found up.
    pub fn ports_once_up(&self) -> BTreeSet<PortId> {
        self.ports.iter().filter(|entry| entry.was_up).map(|entry| entry.id).collect()
    }

    /// All that stands. An error of a GPU that the topology lacks is the node's if the topology
    /// `is_whole`, and otherwise not this process's to judge.
    pub fn standing(
        &self,
        topology: &Topology,
        readings: &Readings,
        is_whole: bool,
    ) -> Vec<StandingError> {
        let event = |event: &Event| {
            let (find, mut fault) = (|slot: Slot| slot.find(topology), event.fault.clone());
            let subject = match event.part {
                Part::Node => Some(Subject::Node),
                Part::Gpu(slot) => find(slot).map(Subject::Gpu),
                Part::HostLink(slot) => find(slot).map(Subject::HostLink),
                Part::Link(a, b) => find(a).zip(find(b)).map(|(a, b)| Subject::Link(a, b)),
            };
            if let (None, Part::Gpu(Slot::Pci(pci))) = (subject, event.part) {
                fault.text = format!("has a GPU at {pci} that {}", fault.text);
            }
            let subject = subject.or(is_whole.then_some(Subject::Node))?;
            Some(StandingError { number: Some(event.number), subject, fault, job: event.job })
        };
        let mut standing: Vec<StandingError> = self.events.iter().filter_map(event).collect();

        let mut rate = |subject, (kind, code), what: &str, counts: Vec<(&String, &u64)>| {
            if !counts.is_empty() {
                let text = format!("{what} in the last hour: {}", listed(counts));
                let fault = Fault::new(kind, code, Severity::Warn, text);
                standing.push(StandingError { number: None, subject, fault, job: None });
            }
        };
        for (entry, gpu) in self.gpus.iter().filter_map(|it| Some((it, it.slot.find(topology)?))) {
            let rises = entry.corrected.last_hour(time(readings));
            let many = rises.iter().filter(|(_, rise)| **rise >= MANY_ERRORS).collect();
            rate(Subject::Gpu(gpu), (Kind::Errors, "corrected"), "corrected many errors", many);
        }
        for entry in &self.ports {
            let (subject, rises) =
                (Subject::Port(entry.id), entry.errors.last_hour(time(readings)));
            let (mut downs, mut errors): (Vec<_>, Vec<_>) =
                rises.iter().partition(|(name, _)| *name == DOWNS);
            downs.retain(|(_, rise)| **rise >= MANY_DOWNS);
            errors.retain(|(_, rise)| **rise >= MANY_ERRORS);
            rate(subject, (Kind::Network, "port-flaps"), "went down again and again", downs);
            rate(subject, (Kind::Network, "port-errors"), "counted many errors", errors);
        }
        standing
    }
}

impl GpuEntry {
    fn new_uncorrectable(&mut self, reading: &Reading, is_stale: bool) -> Counts {
        let mut rises =
            counters::advance(&mut self.uncorrectable, &reading.uncorrectable, is_stale);
        // The lifetime count keeps what a reload of the driver has wiped since the last look.
        let unseen = reading
            .lifetime_ecc
            .zip(self.lifetime_ecc)
            .and_then(|(now, last)| now.checked_sub(last));
        if let Some(rise) = unseen.filter(|rise| Some(rise) > rises.get(NVML_ECC).or(Some(&0))) {
            rises.insert(NVML_ECC.to_owned(), rise);
        }
        if !is_stale || reading.lifetime_ecc > self.lifetime_ecc {
            self.lifetime_ecc = reading.lifetime_ecc.or(self.lifetime_ecc);
        }
        rises
    }
}
