//! All that a check saw, before any judgement.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use topobind_node::topology::GpuIndex;

use super::probe::{Sample, Stop};
use super::reading::{Fault, PcieLink, Readings};
use super::subject::{PortId, Route, Subject};
use crate::sweep::Transfer;
pub use crate::sweep::median;

/// How often a transfer that looks slow is tried alone before it counts as slow.
pub const TRIES: usize = 3;

/// One transfer and all its runs.
#[derive(Clone, Debug)]
pub struct Trial {
    pub route: Route,
    pub transfer: Transfer,
    /// The letter of the executor that ran it.
    pub executor: char,
    pub round: usize,
    /// Its rates in its round, in GB/s.
    pub together: Vec<f64>,
    /// Its rates with nothing else running.
    pub alone: Vec<f64>,
    /// How it ended, if a run gave no rate.
    pub trouble: Option<Sample>,
}

impl Trial {
    /// Noise only ever slows a copy down, so the best run is the one to judge.
    pub fn best(&self) -> Option<f64> {
        self.runs().reduce(f64::max)
    }

    pub(crate) fn runs(&self) -> impl Iterator<Item = f64> {
        self.together.iter().chain(&self.alone).copied()
    }

    /// What an ordinary run in its round gives.
    pub(crate) fn typical(&self) -> Option<f64> {
        median(self.together.clone())
    }
}

/// An adapter that has written to itself.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Looped {
    pub name: String,
    /// The GPU whose memory it used.
    pub gpu: Option<GpuIndex>,
    /// Why it could not use that of its GPU.
    pub without_gpu: Option<String>,
    /// Adapters are alike if this is equal.
    pub class: String,
    pub end: LoopEnd,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum LoopEnd {
    /// The right data arrived, at so many GB/s in the slower direction.
    Rate(f64),
    Corrupt(String),
    Failed(String),
    /// It could not run, for a cause that says nothing of its health.
    NotRun(String),
}

impl Looped {
    pub fn gbps(&self) -> Option<f64> {
        if let LoopEnd::Rate(gbps) = self.end { Some(gbps) } else { None }
    }

    /// The usual rate of the others that are like it.
    pub(crate) fn of_like(&self, all: &[Self]) -> Option<f64> {
        let like = all.iter().filter(|other| other.name != self.name && other.class == self.class);
        median(like.filter_map(Self::gbps).collect())
    }
}

/// An error in the node's record that has not been accepted.
#[derive(Clone, Debug, PartialEq)]
pub struct StandingError {
    /// Its number in the record. `None` for a rate.
    pub number: Option<u32>,
    pub subject: Subject,
    pub fault: Fault,
    /// The last job that held the GPU before it was seen.
    pub job: Option<u32>,
}

/// All that was seen, before any judgement.
#[derive(Clone, Debug, Default)]
pub struct Evidence {
    pub ready: Vec<GpuIndex>,
    pub absent: Vec<GpuIndex>,
    pub skipped: Vec<(GpuIndex, String)>,
    /// The GPUs that could not be opened for an error, or could not copy within their own memory.
    pub failed_self_test: Vec<(GpuIndex, Sample)>,
    pub trials: Vec<Trial>,
    pub loopback: Vec<Looped>,
    /// Why the adapters' loopback gave no answer at all.
    pub loopback_stop: Option<Stop>,
    pub before: Readings,
    pub after: Readings,
    /// Those of the GPUs that were read, of the ports, and of the node.
    pub errors: Vec<StandingError>,
    /// The ports that some check of this boot has found up.
    pub ports_once_up: BTreeSet<PortId>,
    /// Those that had gone down before the boot, and have not been up since.
    pub ports_lost_before: BTreeSet<PortId>,
    /// Why the runtime did not start, although it could reach every GPU.
    pub start_failure: Option<String>,
    /// The pairs on PCIe that the runtime gives no peer access.
    pub without_peer_access: BTreeSet<Subject>,
    /// The best state of each PCIe link under load.
    pub pcie: BTreeMap<GpuIndex, PcieLink>,
    pub notes: BTreeSet<String>,
    /// For each GPU that is due: how many checks in a row could not test it before this one.
    pub untested_before: BTreeMap<GpuIndex, u32>,
    /// If this check cannot tell which GPUs to test: how many in a row could not before it.
    pub blind_before: Option<u32>,
    /// What could not be begun or read, and why.
    pub unread: Vec<String>,
    /// Why it ended early.
    pub stop: Option<Stop>,
}

impl Evidence {
    /// Whether all of a GPU's transfers ran, but for those that are `left`.
    pub(crate) fn has_tested(&self, gpu: GpuIndex, left: &[Route]) -> bool {
        let troubled =
            self.trials.iter().filter(|trial| trial.trouble.is_some()).map(|trial| &trial.route);
        self.ready.contains(&gpu)
            && self.failed_self_test.iter().all(|(other, _)| *other != gpu)
            && !troubled.chain(left).any(|route| route.link().touches(gpu))
    }

    /// Whether a link is left out because of a GPU at its end.
    pub(crate) fn is_excused(&self, link: Subject) -> bool {
        self.failed_self_test.iter().any(|(gpu, _)| link.touches(*gpu))
    }
}
