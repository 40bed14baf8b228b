//! Network ports that are down, slow or flapping. A port fails only if the baseline has it and a
//! floor is set, since which ports matter is the site's to say.

use super::Judge;
use crate::check::evidence::median;
use crate::check::reading::{PortReading, Severity};
use crate::check::report::{Kind, rounded};
use crate::check::subject::{PortId, Subject};

impl Judge<'_> {
    pub(super) fn network(&mut self) {
        let (evidence, baseline) = (self.evidence, &self.criteria.baseline);
        if evidence.before.gpus.is_empty() {
            return;
        }
        let ports = &evidence.before.ports;
        // An smi device has the address, and so the id, of its adapter's port.
        let counts = |id: PortId| {
            ports.iter().any(|port| port.id == id)
                || !evidence.before.management_ports.contains(&id)
        };
        let recorded: Vec<_> = baseline.ports.iter().filter(|known| counts(known.id)).collect();
        if evidence.before.starting {
            let is_up = |id| ports.iter().any(|port| port.id == id && port.up);
            for port in recorded.iter().filter(|known| !is_up(known.id)) {
                let cause = format!("port {} is not up, and the node has just booted", port.name);
                self.result.untested.push(cause);
            }
            return;
        }
        let is_gone = |id| !evidence.before.lacks_ports && ports.iter().all(|port| port.id != id);
        for gone in recorded.iter().filter(|known| is_gone(known.id)) {
            self.find_port(gone.id, &gone.name, 0.0, "is gone");
        }
        for port in ports {
            let known = recorded.iter().find(|known| known.id == port.id);
            let expected = match known {
                Some(known) => known.mbits.map(f64::from),
                None => rate_of_like(port, ports),
            };
            if !port.up {
                // A port that was never up has no cable.
                if known.is_some() || evidence.ports_once_up.contains(&port.id) {
                    self.find_port(port.id, &port.name, 0.0, "is down");
                }
            } else if let Some((mbits, expected)) = port.mbits.map(f64::from).zip(expected)
                && self.criteria.is_slow(mbits / expected)
            {
                let what = format!("runs at {} Gb/s, expected {}", mbits / 1e3, expected / 1e3);
                self.find_port(port.id, &port.name, mbits / expected, &what);
            }
            for error in evidence.errors.iter().filter(|it| it.subject == Subject::Port(port.id)) {
                if error.event.severity == Severity::Note {
                    self.result.notes.push(format!("port {} {}", port.name, error.event.text));
                } else {
                    self.find_port(port.id, &port.name, 0.0, &error.event.text);
                }
            }
        }
    }

    fn find_port(&mut self, id: PortId, name: &str, share: f64, what: &str) {
        let is_recorded = self.criteria.baseline.ports.iter().any(|known| known.id == id);
        let fails = is_recorded && self.criteria.is_below_floor(share);
        let finding =
            self.find(Kind::Network, Subject::Port(id), fails, &format!("({name}) {what}"));
        finding.share = Some(rounded(share));
    }
}

/// The median, since a node may have a few slower ports for its storage.
fn rate_of_like(port: &PortReading, ports: &[PortReading]) -> Option<f64> {
    let like =
        ports.iter().filter(|other| other.up && other.id != port.id && other.class == port.class);
    median(like.filter_map(|other| other.mbits.map(f64::from)).collect())
}
