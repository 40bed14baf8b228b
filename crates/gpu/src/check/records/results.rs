//! The last result of each GPU, which a later check of other GPUs leaves standing.

use serde::{Deserialize, Serialize};
use topobind_node::sys::store::Record;
use topobind_node::topology::identity::Identity;
use topobind_node::verdict::Verdict;

use crate::check::report::Report;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Results {
    /// By index.
    pub gpus: Vec<GpuResult>,
    /// That of the last check, whichever GPUs it had.
    pub last: Option<DatedVerdict>,
    pub untested_checks: u64,
}

impl Record for Results {
    const FILE: &'static str = "results.json";
    const VERSION: u32 = 1;
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GpuResult {
    #[serde(flatten)]
    pub gpu: Identity,
    /// From the last check that tested it or found a fault in it. It is never `untested`.
    pub last: Option<DatedVerdict>,
    /// How many checks were to test it and could not.
    pub untested_checks: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DatedVerdict {
    pub verdict: Verdict,
    pub reason: String,
    /// In seconds since 1970.
    pub time: u64,
}

/// What one check made of one GPU.
#[derive(Clone, Debug)]
pub struct GpuOutcome {
    pub gpu: Identity,
    /// The gravest finding that concerns it.
    pub finding: Option<(Verdict, String)>,
    /// Whether all of its transfers ran. `None` if none were to.
    pub tested: Option<bool>,
}

impl Results {
    pub fn record(&mut self, report: &Report, outcomes: &[GpuOutcome]) {
        let dated = |verdict, reason: &str| DatedVerdict {
            verdict,
            reason: reason.into(),
            time: report.time,
        };
        self.last = Some(dated(report.summary.verdict, &report.summary.reason));
        self.untested_checks += u64::from(report.summary.verdict == Verdict::Untested);
        for GpuOutcome { gpu, finding, tested } in outcomes {
            let place = self.gpus.iter().position(|known| known.gpu.is_in_place_of(gpu));
            let known = place.map(|at| self.gpus.remove(at));
            let known = known.filter(|known| !known.gpu.is_replaced_by(gpu));
            let (mut last, count) = known.map_or((None, 0), |it| (it.last, it.untested_checks));
            // Only a full test can make a GPU's result better.
            let floor =
                if *tested == Some(true) { None } else { last.as_ref().map(|it| it.verdict) };
            match finding {
                Some((verdict, text)) if Some(*verdict) >= floor => {
                    last = Some(dated(*verdict, text))
                }
                None if *tested == Some(true) => last = Some(dated(Verdict::Pass, "")),
                _ => {}
            }
            let untested_checks = count + u64::from(*tested == Some(false) && finding.is_none());
            self.gpus.push(GpuResult { gpu: gpu.clone(), last, untested_checks });
        }
        self.gpus.sort_by_key(|result| (result.gpu.index, result.gpu.pci));
    }
}
