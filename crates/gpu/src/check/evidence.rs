//! All that a check saw, before any judgement.

use std::collections::{BTreeMap, BTreeSet};

use topobind_node::topology::GpuIndex;

use super::probe::{Sample, Stop};
use super::reading::{Event, PcieLink, Readings};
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
        self.together.iter().chain(&self.alone).copied().reduce(f64::max)
    }

    /// What an ordinary run in its round gives.
    pub(crate) fn typical(&self) -> Option<f64> {
        median(self.together.clone())
    }
}

/// An error that no check has reported yet.
#[derive(Clone, Debug, PartialEq)]
pub struct NewError {
    /// A GPU or a port.
    pub subject: Subject,
    pub event: Event,
    /// If it arose before this check, the last job that held the GPU.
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
    pub before: Readings,
    pub after: Readings,
    pub errors: Vec<NewError>,
    /// The ports that some check of this boot has found up.
    pub ports_once_up: BTreeSet<PortId>,
    /// Why the runtime did not start, although it could reach every GPU.
    pub start_failure: Option<String>,
    /// The pairs on PCIe that the runtime gives no peer access.
    pub without_peer_access: BTreeSet<Subject>,
    /// The best state of each PCIe link under load.
    pub pcie: BTreeMap<GpuIndex, PcieLink>,
    pub notes: BTreeSet<String>,
    /// Why it ended early.
    pub stop: Option<Stop>,
}

impl Evidence {
    /// Whether a link is left out because of a GPU at its end.
    pub(crate) fn is_excused(&self, link: Subject) -> bool {
        self.failed_self_test.iter().any(|(gpu, _)| link.touches(*gpu))
    }
}
