//! Taking over `counters.json`, in which earlier releases kept the errors that they had yet to report.
//!
//! Such an error stands. One that they had passed over only warns, since the node may have been mended.

use serde::{Deserialize, Serialize};
use topobind_node::sys::store::Record;
use topobind_node::topology::identity::Identity;
use topobind_node::topology::vendor;
use topobind_node::verdict::Kind;

use super::{Health, Part, PortEntry, Rates, Slot, time};
use crate::check::reading::{Counts, DOWNS, Fault, Readings, Severity};
use crate::check::subject::PortId;

/// It is only ever read, so that the earlier release finds it again after a way back.
#[derive(Serialize, Deserialize)]
pub struct EarlierCounters {
    boot: String,
    gpus: Vec<Gpu>,
    /// Those that have been up.
    ports: Vec<Port>,
    pending: Vec<Unreported>,
}

impl Record for EarlierCounters {
    const FILE: &'static str = "counters.json";
    const VERSION: u32 = 1;
}

#[derive(Serialize, Deserialize)]
struct Gpu {
    gpu: Identity,
    uncorrectable: Counts,
    corrected: Counts,
    log_from: Option<u64>,
    job: Option<u32>,
}

#[derive(Serialize, Deserialize)]
struct Port {
    id: PortId,
    downs: Option<u64>,
}

#[derive(Serialize, Deserialize)]
struct Unreported {
    part: Place,
    event: Event,
    job: Option<u32>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Place {
    Gpu(Identity),
    Port(PortId),
}

#[derive(Serialize, Deserialize)]
struct Event {
    severity: String,
    text: String,
}

impl EarlierCounters {
    pub(super) fn carry_into(self, health: &mut Health, readings: &Readings) {
        if self.boot != readings.boot {
            return;
        }
        for Gpu { gpu, mut uncorrectable, corrected, log_from, job } in self.gpus {
            let entry = health.entry(Slot::of(&gpu), readings);
            (entry.passed_over, entry.job) = (log_from.unwrap_or(0), job);
            entry.corrected = Rates::starting_at(&corrected, time(readings));
            entry.uncorrectable.clone_from(&uncorrectable);
            uncorrectable.retain(|_, count| *count > 0);
            health.add_counted(Part::Gpu(Slot::of(&gpu)), Severity::Warn, uncorrectable, None);
        }
        let port = |Port { id, downs }| {
            let downs = Counts::from_iter(downs.map(|count| (DOWNS.to_owned(), count)));
            let errors = Rates::starting_at(&downs, time(readings));
            PortEntry { was_up: true, errors, ..PortEntry::new(id) }
        };
        health.ports = self.ports.into_iter().map(port).collect();
        // What only warned is a rate, or is read again from the log or the driver.
        for Unreported { part, event: Event { severity, text }, job } in self.pending {
            if let (Place::Gpu(gpu), "fail") = (part, severity.as_str()) {
                let fault = match text.strip_prefix("logged Xid ").and_then(|it| it.split_once(' '))
                {
                    Some((number, _)) => {
                        let known = number.parse().ok().and_then(vendor::xid_impact);
                        let severity =
                            known.map_or(Severity::Fail, |it| Severity::Fail.max(it.0.into()));
                        Fault::new(Kind::Errors, &format!("xid:{number}"), severity, &text)
                    }
                    None => Fault::new(Kind::Errors, "uncorrectable", Severity::Damage, text),
                };
                health.add(Part::Gpu(Slot::of(&gpu)), fault, Counts::new(), job);
            }
        }
    }
}
