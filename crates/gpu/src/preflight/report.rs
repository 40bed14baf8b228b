//! The result of a preflight.

use std::collections::BTreeSet;
use std::time::Duration;

use serde::Serialize;
use topobind_node::slurm::hostlist;
use topobind_node::verdict::Verdict;

use super::findings::rate;
use super::keep::Candidate;
use super::messages::{Host, Sample, Transport};
use super::rails::End;
use super::survey::Survey;
use crate::check::report::rounded;

#[derive(Serialize)]
pub struct Report {
    pub version: u32,
    pub verdict: Verdict,
    pub transport: Transport,
    pub rounds: usize,
    pub seconds: f64,
    /// The sound nodes, as a host list.
    pub good: String,
    /// The gravest first.
    pub findings: Vec<Finding>,
    pub notes: Vec<String>,
    pub transfers: Vec<Transfer>,
    /// What a port usually carries, in GB/s.
    #[serde(skip)]
    pub usual_rate: Option<String>,
    #[serde(skip)]
    pub sound: Vec<Candidate>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Kind {
    /// A node starts no task, hangs or dies.
    Silent,
    Corrupt,
    /// A node's health check did not pass.
    Gpu,
    Memlock,
    Down,
    Uplink,
    Slow,
    /// One of two ports or uplinks is at fault.
    Unclear,
    Untested,
}

#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    pub kind: Kind,
    pub verdict: Verdict,
    /// It starts with the node or switch, and the port.
    pub text: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub port: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub direction: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub switch: Option<String>,
    /// The sender and the receiver, where either may be at fault, or all nodes of a rail.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub nodes: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub switches: Vec<String>,
    /// Whether transfers through its switches fail, and are not just slow.
    #[serde(skip)]
    pub cuts_off: bool,
    /// The text without its place.
    #[serde(skip)]
    pub cause: String,
}

impl Finding {
    pub(super) fn new(kind: Kind, verdict: Verdict, cause: String) -> Self {
        let (text, node, port, direction, switch, nodes, switches) = Default::default();
        Self {
            kind,
            verdict,
            text,
            node,
            port,
            direction,
            switch,
            nodes,
            switches,
            cuts_off: false,
            cause,
        }
    }

    pub(super) fn on(self, node: &str) -> Self {
        Self { node: Some(node.to_owned()), ..self }
    }

    /// `ways` says whether it is about sending, and about receiving.
    pub(super) fn at(self, port: &str, ways: [bool; 2]) -> Self {
        let direction = match ways {
            [true, false] => "send",
            [false, true] => "receive",
            _ => "both",
        };
        Self { port: Some(port.to_owned()), direction: Some(direction), ..self }
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Transfer {
    pub from: String,
    pub to: String,
    /// The sender's.
    pub port: String,
    pub round: usize,
    /// `None` unless the right data arrived.
    pub gbps: Option<f64>,
}

impl Transfer {
    pub(super) fn new(hosts: &[Host], [from, to]: [End; 2], round: usize, sample: &Sample) -> Self {
        let (sender, gbps) =
            (&hosts[from.host], sample.gbps().map(|gbps| (gbps * 1e6).round() / 1e6));
        Self {
            from: sender.name.clone(),
            to: hosts[to.host].name.clone(),
            port: sender.ports[from.port].name.clone(),
            round,
            gbps,
        }
    }
}

impl Report {
    const VERSION: u32 = 1;

    pub fn new(hosts: &[Host], survey: Survey, time: Duration) -> Self {
        let Survey { transport, rounds, usual, mut findings, notes, transfers, reached } = survey;
        findings.sort_by_key(|finding| (std::cmp::Reverse(finding.verdict), finding.kind));
        for finding in &mut findings {
            let place = Vec::from_iter(
                [&finding.node, &finding.switch, &finding.port].into_iter().flatten().cloned(),
            );
            let colon = if place.is_empty() { "" } else { ": " };
            finding.text = format!("{}{colon}{}", place.join(" "), finding.cause);
        }
        let named = |least: Verdict| {
            let grave = findings.iter().filter(move |finding| finding.verdict >= least);
            BTreeSet::from_iter(grave.flat_map(|finding| finding.node.iter().chain(&finding.nodes)))
        };
        let (bad, doubtful) = (named(Verdict::Fail), named(Verdict::Warn));
        let leaves = |only_dead: bool| {
            let own = findings.iter().filter(|it| it.cuts_off || !only_dead);
            BTreeSet::from_iter(own.flat_map(|it| it.switch.iter().chain(&it.switches)))
        };
        let (slow, dead) = (leaves(false), leaves(true));
        let sound =
            hosts.iter().filter(|host| reached.contains(&host.name) && !bad.contains(&host.name));
        let sound = Vec::from_iter(sound.map(|host| Candidate {
            name: host.name.clone(),
            switches: host.switches.clone(),
            is_flawless: !doubtful.contains(&host.name),
            has_slow_uplink: host.switches.first().is_some_and(|leaf| slow.contains(leaf)),
            is_cut_off: host.switches.first().is_some_and(|leaf| dead.contains(leaf)),
        }));
        let good = hostlist::compress(&Vec::from_iter(sound.iter().map(|node| node.name.as_str())));
        let verdict = findings.iter().map(|finding| finding.verdict).max().unwrap_or(Verdict::Pass);
        let seconds = rounded(time.as_secs_f64());
        Self {
            version: Self::VERSION,
            verdict,
            transport,
            rounds,
            seconds,
            good,
            findings,
            notes,
            transfers,
            usual_rate: usual.map(rate),
            sound,
        }
    }
}
