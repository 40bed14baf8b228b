//! From evidence to findings and a verdict. What is in doubt is untested, and never fails.

pub mod criteria;
mod errors;
mod faults;
mod network;
mod speed;
mod wiring;

use std::collections::{BTreeMap, BTreeSet};

use criteria::{Criteria, Expected};
pub(super) use errors::{findings_of, met_by_transfers};
use topobind_node::idset::IdSet;
use topobind_node::topology::GpuIndex;
use topobind_node::verdict::{Verdict, one_line};

use super::evidence::{Evidence, TRIES};
use super::probe::{Sample, Stop};
use super::reading::{Fault, NVML_ECC, Severity};
use super::report::{Finding, Kind, Origin, TEXT_LIMIT};
use super::subject::{Route, Subject};

/// So many checks in a row that could not test a GPU are a finding.
const UNTESTED_IN_A_ROW: u32 = 3;

/// A link's state in its worse direction.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Shortfall {
    pub gbps: f64,
    pub expected: f64,
    pub fails: bool,
}

impl Shortfall {
    pub fn share(self) -> f64 {
        self.gbps / self.expected
    }

    /// The one that fails, or else the one that keeps less.
    fn worse(self, other: Self) -> Self {
        let other_is_worse = (!other.fails, other.share()) < (!self.fails, self.share());
        if other_is_worse { other } else { self }
    }
}

/// What a check makes of its evidence.
#[derive(Clone, Debug, Default)]
pub struct Judgement {
    pub findings: Vec<Finding>,
    /// What was not tested, and why.
    pub untested: Vec<String>,
    pub notes: Vec<String>,
    /// For each trial.
    pub expected: Vec<Option<Expected>>,
    /// The links found slow or lost, before any is put down to a GPU.
    pub weak: BTreeMap<Subject, Shortfall>,
    /// The links found up to speed in both directions.
    pub well: BTreeSet<Subject>,
    /// The links whose speed there was nothing to hold against.
    pub unjudged: BTreeSet<Subject>,
    /// The parts of which it cannot tell whether an earlier finding on their links still holds.
    pub unsettled: BTreeSet<Subject>,
    /// The transfers that there was no time for.
    pub left: Vec<Route>,
}

struct Judge<'a> {
    criteria: &'a Criteria<'a>,
    evidence: &'a Evidence,
    result: Judgement,
}

impl Judgement {
    pub fn of(criteria: &Criteria<'_>, evidence: &Evidence) -> Self {
        let expected = criteria.expectations(&evidence.trials);
        let mut judge = Judge { criteria, evidence, result: Self { expected, ..Self::default() } };
        judge.leftovers();
        judge.hangs();
        judge.absences();
        judge.lost_gpus();
        judge.errors();
        judge.conditions();
        judge.leftover_processes();
        judge.start_failure();
        judge.lost_links();
        judge.fewer_links_than_like_gpus();
        judge.unlinked_gpus();
        judge.one_way_links();
        judge.lost_lanes();
        judge.speed();
        judge.network();
        judge.loopback();
        judge.gaps();
        judge.never_tested();
        judge.blind_spots();
        judge.result.notes.extend(evidence.notes.iter().cloned());
        judge.result.findings.retain_mut(|finding| judge.criteria.follow_site(finding));
        judge.result.sort();
        judge.result
    }

    /// Puts the gravest finding first.
    pub fn sort(&mut self) {
        self.findings
            .sort_by_key(|x| (std::cmp::Reverse((x.verdict, x.is_damage)), x.kind, x.subject));
    }

    pub fn verdict(&self) -> Verdict {
        let gaps = (!self.untested.is_empty()).then_some(Verdict::Untested);
        self.findings
            .iter()
            .map(|finding| finding.verdict)
            .chain(gaps)
            .max()
            .unwrap_or(Verdict::Pass)
    }

    /// One line: the chief cause of the verdict, and how many more there are.
    pub fn reason(&self, evidence: &Evidence, simulated: bool) -> String {
        let findings = self.findings.iter().map(|finding| &finding.text);
        let causes: Vec<&String> = match self.verdict() {
            Verdict::Untested => self.untested.iter().chain(findings).collect(),
            _ => findings.collect(),
        };
        let text = match causes[..] {
            [] if evidence.trials.is_empty() => {
                format!("no error on GPU {}", list(evidence.before.gpus.keys()))
            }
            [] => format!(
                "{} transfers verified on GPU {}",
                evidence.trials.len(),
                list(&evidence.ready)
            ),
            [only] => only.clone(),
            [first, ..] => format!("{first} (and {} more)", causes.len() - 1),
        };
        one_line(&format!("{}{text}", if simulated { "simulated: " } else { "" }), TEXT_LIMIT)
    }
}

/// GPUs as in `0-3,6`.
pub(super) fn list<'a>(gpus: impl IntoIterator<Item = &'a GpuIndex>) -> IdSet {
    gpus.into_iter().map(|gpu| gpu.0 as u32).collect()
}

impl Criteria<'_> {
    /// Gives a finding the site's verdict, and tells whether it still is one.
    pub(crate) fn follow_site(&self, finding: &mut Finding) -> bool {
        finding.verdict =
            self.policy.verdict(finding.kind, &finding.code).unwrap_or(finding.verdict);
        finding.verdict != Verdict::Pass
    }
}

impl Judge<'_> {
    fn name(&self, subject: Subject) -> String {
        subject.name(|gpu| self.criteria.topology.gpu(gpu).pci)
    }

    /// Adds a finding, whose text is the subject's name and then `what`.
    fn find(&mut self, kind: Kind, subject: Subject, fails: bool, what: &str) -> &mut Finding {
        let finding = Finding::new(kind, subject, fails, &format!("{} {what}", self.name(subject)));
        let place = self.result.findings.len();
        self.result.findings.push(finding);
        &mut self.result.findings[place]
    }

    /// Adds a finding that any look at its part would make.
    fn find_fault(&mut self, subject: Subject, fault: &Fault) -> &mut Finding {
        let finding = self.find(fault.kind, subject, fault.severity >= Severity::Fail, &fault.text);
        (finding.origin, finding.is_damage) = (Origin::Reading, fault.severity == Severity::Damage);
        finding.code.clone_from(&fault.code);
        finding
    }

    /// A GPU that no check gets to test may as well be broken.
    fn never_tested(&mut self) {
        let Some(cause) = self.result.untested.first().cloned() else { return };
        if let Some(before) = self.evidence.blind_before.filter(|it| it + 1 >= UNTESTED_IN_A_ROW) {
            let what = format!("was untested in the last {} checks: {cause}", before + 1);
            self.find(Kind::Untested, Subject::Node, false, &what);
        }
        for (gpu, before) in &self.evidence.untested_before {
            let has_failed = self
                .result
                .findings
                .iter()
                .any(|it| it.verdict == Verdict::Fail && it.subject.touches(*gpu));
            if before + 1 >= UNTESTED_IN_A_ROW
                && !has_failed
                && !self.evidence.has_tested(*gpu, &self.result.left)
            {
                let own = self
                    .evidence
                    .skipped
                    .iter()
                    .find(|(other, _)| other == gpu)
                    .map(|(_, cause)| cause);
                let what = format!(
                    "was untested in the last {} checks: {}",
                    before + 1,
                    own.unwrap_or(&cause)
                );
                self.find(Kind::Untested, Subject::Gpu(*gpu), false, &what);
            }
        }
    }

    fn leftovers(&mut self) {
        let suspects: BTreeSet<usize> = self.criteria.suspects(self.evidence).into_iter().collect();
        for (at, trial) in self.evidence.trials.iter().enumerate() {
            let unsettled =
                trial.best().is_none() || suspects.contains(&at) && trial.alone.len() < TRIES;
            let left = match &trial.trouble {
                None => unsettled && !self.evidence.is_excused(trial.route.link()),
                Some(trouble) => *trouble == Sample::Unfinished,
            };
            self.result.left.extend(left.then_some(trial.route));
        }
    }

    /// What a pass does not vouch for.
    fn blind_spots(&mut self) {
        let Evidence { before, without_peer_access, .. } = self.evidence;
        let mut unread = before.unread.clone();
        for (what, prefixes) in [("memory", &["RAS", NVML_ECC][..]), ("PCIe", &["AER"])] {
            let is_one = |name: &String| prefixes.iter().any(|prefix| name.starts_with(prefix));
            let lacking = before.gpus.iter().filter(|(_, it)| !it.uncorrectable.keys().any(is_one));
            let gpus = list(lacking.map(|(gpu, _)| gpu));
            if !gpus.is_empty() && !before.taken.end.is_zero() {
                unread.push(format!("{what} errors of GPU {gpus}, for want of counters"));
            }
        }
        if !without_peer_access.is_empty() {
            let count = without_peer_access.len();
            unread.push(format!(
                "copies over PCIe without peer access, between {count} pairs of GPUs"
            ));
        }
        self.result.notes.extend(unread.iter().map(|what| format!("not looked at: {what}")));
    }

    fn gaps(&mut self) {
        let Evidence { skipped, failed_self_test, trials, stop, ready, .. } = self.evidence;
        let not_run = |sample: &Sample| match sample {
            Sample::NotRun(cause) | Sample::NoPeerAccess(cause) => Some(cause.clone()),
            _ => None,
        };
        let mut causes: BTreeMap<String, BTreeSet<GpuIndex>> = BTreeMap::new();
        let gpus =
            failed_self_test.iter().filter_map(|(gpu, sample)| Some((*gpu, not_run(sample)?)));
        for (gpu, cause) in skipped.iter().cloned().chain(gpus) {
            causes.entry(cause).or_default().insert(gpu);
        }
        for trial in trials {
            if let Some(cause) = trial.trouble.as_ref().and_then(not_run) {
                causes.entry(cause).or_default().extend(trial.route.link().gpus());
            }
        }
        self.result.untested.extend(self.evidence.unread.iter().cloned());
        for (cause, gpus) in causes {
            let who = match gpus.first() {
                Some(gpu) if gpus.len() == 1 => self.name(Subject::Gpu(*gpu)),
                _ => format!("GPU {}", list(&gpus)),
            };
            self.result.untested.push(format!("{who}: {cause}"));
        }

        let left = format!(
            "{} of {} transfers are left for next time",
            self.result.left.len(),
            trials.len()
        );
        self.result.untested.extend(match stop {
            Some(Stop::Broken(cause)) => Some(cause.clone()),
            Some(Stop::Blocked(_)) if self.criteria.other_jobs => {
                Some(format!("the driver did not answer, which another job can cause, and {left}"))
            }
            Some(Stop::Deadline) if ready.is_empty() => {
                Some("the GPUs did not open before the deadline".to_owned())
            }
            Some(Stop::Deadline) if self.result.left.is_empty() => {
                Some("the deadline came before all GPUs were tested".to_owned())
            }
            Some(Stop::Deadline) => Some(format!("the deadline came, and {left}")),
            _ if stop.is_some() || !self.result.left.is_empty() => {
                Some(format!("work stalled, and {left}"))
            }
            _ => None,
        });
    }
}
