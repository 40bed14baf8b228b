//! What the looks have found, for `status` and the metrics. A finding stays until a look that could
//! show it does not.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde::{Deserialize, Serialize};
use topobind_node::state;
use topobind_node::sys::store::Record;
use topobind_node::topology::identity::Identity;
use topobind_node::topology::{GpuIndex, Topology};
use topobind_node::verdict::{Kind, Verdict};

use crate::check::report::{Finding, Origin, Report};
use crate::check::subject::{Route, Subject};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Results {
    /// By index.
    pub gpus: Vec<GpuResult>,
    /// That of the last check, whichever GPUs it had.
    pub last: Option<DatedVerdict>,
    pub untested_checks: u64,
    /// All that stands, the gravest first.
    #[serde(default)]
    pub findings: Vec<Recorded>,
    /// What was expected of the transfers that were slow when last judged. A look at few GPUs may
    /// have nothing else to hold them against.
    #[serde(default)]
    slow: Vec<SlowTransfer>,
    /// How many checks in a row could not even tell which GPUs to test.
    #[serde(default)]
    pub blind_in_a_row: u32,
    /// The boot of the last look. `None` if an earlier release made it, which kept no findings.
    boot: Option<String>,
}

impl Record for Results {
    const FILE: &'static str = "results.json";
    const VERSION: u32 = 1;
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct SlowTransfer {
    route: Route<Identity>,
    executor: char,
    expected: f64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GpuResult {
    #[serde(flatten)]
    pub gpu: Identity,
    /// Its gravest finding, or else its last pass. It is never `untested`.
    pub last: Option<DatedVerdict>,
    /// How many checks were to test it and could not, in all and since its last test.
    pub untested_checks: u64,
    #[serde(default)]
    pub untested_in_a_row: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DatedVerdict {
    pub verdict: Verdict,
    pub reason: String,
    /// In seconds since 1970.
    pub time: u64,
}

/// A finding, with the time at which a look first made it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Recorded {
    pub kind: Kind,
    /// Such as `link GPU 0-1`.
    pub part: String,
    /// Empty for a port or the whole node.
    gpus: Vec<Identity>,
    origin: Origin,
    #[serde(flatten)]
    pub found: DatedVerdict,
}

/// What one look has seen.
pub struct Look<'a> {
    pub topology: &'a Topology,
    /// Its own findings, and those of the node's record on any part.
    pub findings: Vec<Finding>,
    /// The GPUs whose counters it read, if all sources answered.
    pub read: Option<Vec<GpuIndex>>,
    /// The GPUs that it was to test, each with whether all of its transfers ran.
    pub due: Vec<(GpuIndex, bool)>,
    /// Whether it was to move data, and could not tell on which GPUs.
    pub is_blind: bool,
    /// The parts whose links it could not judge, although their transfers ran.
    pub unsettled: BTreeSet<Subject>,
    /// Each transfer whose speed it judged, with its executor, and if it is slower than like
    /// links their rate.
    pub judged: BTreeMap<(Route, char), Option<f64>>,
}

fn this_boot() -> String {
    state::boot_id(Path::new("/"))
}

impl SlowTransfer {
    fn key(&self, topology: &Topology) -> Option<(Route, char)> {
        Some((self.route.rename(|gpu| gpu.find(topology))?, self.executor))
    }
}

impl Results {
    /// The node's verdict. `None` if no look is recorded.
    pub fn verdict(&self) -> Option<Verdict> {
        let of_finding = |it: &Recorded| {
            if it.kind == Kind::Untested {
                it.found.verdict.max(Verdict::Untested)
            } else {
                it.found.verdict
            }
        };
        let of_gpus = self.gpus.iter().filter_map(|gpu| gpu.last.as_ref());
        let of_check = self.last.iter().map(|last| match last.verdict {
            verdict if self.boot.is_none() && verdict != Verdict::Untested => verdict,
            _ if self.gpus.iter().all(|gpu| gpu.last.is_none())
                && last.verdict == Verdict::Untested =>
            {
                Verdict::Untested
            }
            _ => Verdict::Pass,
        });
        self.findings
            .iter()
            .map(of_finding)
            .chain(of_gpus.map(|it| it.verdict))
            .chain(of_check)
            .max()
    }

    /// The expected rates of the slow transfers, by their routes between packages and their executors.
    pub fn slow_transfers(&self, topology: &Topology) -> BTreeMap<(Route, char), f64> {
        let known = |it: &SlowTransfer| Some((it.key(topology)?, it.expected));
        self.slow.iter().filter_map(known).collect()
    }

    fn record_speeds(&mut self, Look { topology, judged, .. }: &Look<'_>, is_whole: bool) {
        self.slow.retain(|it| it.key(topology).map_or(!is_whole, |key| !judged.contains_key(&key)));
        self.slow.extend(judged.iter().filter_map(|(&(route, executor), expected)| {
            let route = route.rename(|gpu| Some(Identity::of(topology, *gpu)))?;
            Some(SlowTransfer { route, executor, expected: (*expected)? })
        }));
    }

    /// Leaves out the errors that a reboot has ended, and those that an administrator has accepted.
    pub fn without(mut self, accepted: &BTreeSet<u32>) -> Self {
        let has_rebooted = self.boot != Some(this_boot());
        self.revise(Vec::new(), |finding| match finding.origin {
            Origin::Event(number) => has_rebooted || accepted.contains(&number),
            origin => has_rebooted && origin == Origin::Rate,
        });
        self
    }

    /// Takes out the findings that are over, adds others, and gives each GPU its gravest.
    fn revise(&mut self, new: Vec<Recorded>, is_over: impl Fn(&Recorded) -> bool) {
        let old: Vec<Recorded> = self.findings.extract_if(.., |finding| is_over(finding)).collect();
        for mut finding in new {
            let same = old.iter().find(|it| it.found.reason == finding.found.reason);
            finding.found.time = same.map_or(finding.found.time, |it| it.found.time);
            self.findings.retain(|it| {
                (it.kind, &it.part, it.origin) != (finding.kind, &finding.part, Origin::Transfer)
            });
            if !self.findings.iter().any(|it| it.found.reason == finding.found.reason) {
                self.findings.push(finding);
            }
        }
        self.findings.sort_by_key(|it| std::cmp::Reverse(it.found.verdict));
        for GpuResult { gpu, last, .. } in &mut self.gpus {
            let concerns =
                |finding: &&Recorded| finding.gpus.iter().any(|other| other.is_in_place_of(gpu));
            if let Some(gravest) = self.findings.iter().find(concerns) {
                *last = Some(gravest.found.clone());
            } else if old.iter().any(|it| concerns(&it))
                && last.as_ref().is_some_and(|it| it.verdict != Verdict::Pass)
            {
                *last = None;
            }
        }
    }

    pub fn record(&mut self, report: &Report, look: &Look<'_>) {
        let (topology, summary) = (look.topology, &report.summary);
        let dated = |verdict, reason: &str| DatedVerdict {
            verdict,
            reason: reason.into(),
            time: report.time,
        };
        // A look that moves no data and finds nothing leaves the last test's verdict.
        if !look.due.is_empty() || summary.verdict != Verdict::Pass {
            self.last = Some(dated(summary.verdict, &summary.reason));
        }
        self.boot = Some(this_boot());
        self.untested_checks += u64::from(summary.verdict == Verdict::Untested);

        for gpu in topology.gpus().iter().map(|gpu| Identity::of(topology, gpu.index)) {
            self.gpus
                .retain(|known| !known.gpu.is_in_place_of(&gpu) || !known.gpu.is_replaced_by(&gpu));
            if !self.gpus.iter().any(|known| known.gpu.is_in_place_of(&gpu)) {
                self.gpus.push(GpuResult {
                    gpu,
                    last: None,
                    untested_checks: 0,
                    untested_in_a_row: 0,
                });
            }
        }
        self.gpus.sort_by_key(|result| (result.gpu.index, result.gpu.pci));
        for (gpu, tested) in &look.due {
            let gpu = Identity::of(topology, *gpu);
            for result in self.gpus.iter_mut().filter(|result| result.gpu.is_in_place_of(&gpu)) {
                let has_failed =
                    |it: &Finding| it.verdict == Verdict::Fail && it.subject.touches(gpu.index);
                if *tested {
                    (result.last, result.untested_in_a_row) = (Some(dated(Verdict::Pass, "")), 0);
                } else if !look.findings.iter().any(has_failed) {
                    result.untested_checks += 1;
                    result.untested_in_a_row += 1;
                }
            }
        }

        let tested =
            Vec::from_iter(look.due.iter().filter(|(_, tested)| *tested).map(|(gpu, _)| *gpu));
        // A GPU that is no longer there has been replaced, or is missed by a finding of its own.
        let is_whole = !tested.is_empty()
            && topology
                .gpus()
                .iter()
                .all(|gpu| tested.iter().any(|it| topology.same_package(*it, gpu.index)));
        let covers = |gpus: &[GpuIndex], finding: &Recorded| {
            let is_among =
                |gpu: GpuIndex| gpus.iter().any(|other| topology.same_package(*other, gpu));
            finding.gpus.iter().all(|gpu| gpu.find(topology).map_or(is_whole, is_among))
        };
        let recorded = |finding: &Finding| Recorded {
            kind: finding.kind,
            part: finding.subject.name(|_| None),
            gpus: finding
                .subject
                .gpus()
                .into_iter()
                .map(|gpu| Identity::of(topology, gpu))
                .collect(),
            origin: finding.origin,
            found: dated(finding.verdict, &finding.text),
        };
        let is_unsettled = |finding: &Recorded| {
            matches!(finding.kind, Kind::Slow | Kind::Link)
                && look.unsettled.iter().any(|part| part.name(|_| None) == finding.part)
        };
        self.record_speeds(look, is_whole);
        self.blind_in_a_row =
            if tested.is_empty() { self.blind_in_a_row + u32::from(look.is_blind) } else { 0 };
        self.revise(look.findings.iter().map(recorded).collect(), |finding| match finding.origin {
            Origin::Event(_) | Origin::Rate => true,
            Origin::Reading => look.read.as_ref().is_some_and(|read| covers(read, finding)),
            Origin::Transfer => {
                !tested.is_empty() && covers(&tested, finding) && !is_unsettled(finding)
            }
        });
        self.gpus.retain(|result| !is_whole || result.gpu.find(topology).is_some());
    }
}
