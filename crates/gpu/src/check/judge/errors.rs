//! The errors that stand in the node's record, and the states that drivers report.

use std::collections::{BTreeMap, BTreeSet};

use topobind_node::topology::GpuIndex;

use super::Judge;
use super::criteria::Criteria;
use crate::check::evidence::{Evidence, LoopEnd, StandingError};
use crate::check::probe::Sample;
use crate::check::reading::{Fault, Holder, Readings, Severity};
use crate::check::report::{Finding, Kind, Origin};
use crate::check::subject::{Subject, blame};

/// The wrong data and uncorrectable errors that transfers met. A GPU stands for its links if they
/// all did.
pub(in crate::check) fn met_by_transfers(evidence: &Evidence) -> Vec<(Subject, Fault)> {
    let fault = |sample: &Sample| match sample {
        Sample::Corrupt(mismatch) => Some(Fault::new(
            Kind::Corrupt,
            "",
            Severity::Damage,
            format!("delivered wrong data {mismatch}"),
        )),
        Sample::Hardware(cause) => Some(Fault::new(
            Kind::Errors,
            "uncorrectable",
            Severity::Damage,
            format!("has an uncorrectable error: {cause}"),
        )),
        _ => None,
    };
    let mut found = Vec::new();
    for kind in [Kind::Corrupt, Kind::Errors] {
        let pick = |sample: &Sample| fault(sample).filter(|fault| fault.kind == kind);
        let (mut bad, mut well) = (BTreeMap::new(), BTreeSet::new());
        for trial in &evidence.trials {
            match &trial.trouble {
                Some(trouble) => bad.extend(pick(trouble).map(|fault| (trial.route.link(), fault))),
                None => well.extend(trial.best().map(|_| trial.route.link())),
            }
        }
        let blamed = blame(&bad.keys().copied().collect(), &well).into_iter();
        let links = blamed.map(|(culprit, links)| (culprit, bad[&links[0]].clone()));
        let gpus = evidence
            .failed_self_test
            .iter()
            .filter_map(|(gpu, it)| Some((Subject::Gpu(*gpu), pick(it)?)));
        found.extend(links.chain(gpus).collect::<BTreeMap<_, _>>());
    }
    // One setting, as of an IOMMU, can cause this on every node, so it is no damage.
    let wrong = evidence.loopback.iter().filter_map(|it| match &it.end {
        LoopEnd::Corrupt(mismatch) => Some(format!("{} {mismatch}", it.name)),
        _ => None,
    });
    let wrong = Vec::from_iter(wrong).join("; ");
    if !wrong.is_empty() {
        let text = format!("got wrong data in loopback through {wrong}");
        found.push((
            Subject::Node,
            Fault::new(Kind::Corrupt, "loopback-data", Severity::Fail, text),
        ));
    }
    found
}

/// A finding for each standing error that counts at this site.
pub(in crate::check) fn findings_of(
    criteria: &Criteria<'_>,
    errors: &[StandingError],
    readings: &Readings,
) -> Vec<Finding> {
    let finding = |StandingError { number, subject, fault, job }: &StandingError| {
        // `fail=errors` does not mean each fault of a user's program.
        if fault.severity == Severity::Harmless && criteria.policy.for_code(&fault.code).is_none() {
            return None;
        }
        let mut name = subject.name(|gpu| criteria.topology.gpu(gpu).pci);
        name.extend(
            readings
                .ports
                .iter()
                .find(|port| *subject == Subject::Port(port.id))
                .map(|it| format!(" ({})", it.name)),
        );
        name.extend(job.map(|job| format!(" after job {job}")));
        let mut finding = Finding {
            code: fault.code.clone(),
            job: *job,
            origin: number.map_or(Origin::Rate, Origin::Event),
            is_damage: fault.severity == Severity::Damage,
            ..Finding::new(
                fault.kind,
                *subject,
                fault.severity >= Severity::Fail,
                &format!("{name} {}", fault.text),
            )
        };
        criteria.follow_site(&mut finding).then_some(finding)
    };
    errors.iter().filter_map(finding).collect()
}

impl Judge<'_> {
    /// The record has what the transfers met, unless they were simulated.
    pub(super) fn errors(&mut self) {
        let Evidence { errors, before, .. } = self.evidence;
        self.result.findings.extend(findings_of(self.criteria, errors, before));
        for (subject, fault) in met_by_transfers(self.evidence) {
            if !errors.iter().any(|known| (known.subject, &known.fault) == (subject, &fault)) {
                self.find_fault(subject, &fault).origin = Origin::Transfer;
            }
        }
    }

    pub(super) fn conditions(&mut self) {
        let Evidence { before, after, .. } = self.evidence;
        let mut seen: Vec<(GpuIndex, &Fault)> = Vec::new();
        for (gpu, reading) in before.gpus.iter().chain(&after.gpus) {
            for fault in &reading.conditions {
                if !seen.contains(&(*gpu, fault)) {
                    seen.push((*gpu, fault));
                }
            }
        }
        for (gpu, fault) in seen {
            if fault.code == "fabric" && before.is_starting() {
                self.too_early(Subject::Gpu(gpu), &fault.text);
            } else {
                self.find_fault(Subject::Gpu(gpu), fault);
            }
        }
        // Where the runtime does not start for it, that is the finding.
        let waiting = before
            .gpus
            .iter()
            .filter(|(_, it)| it.awaits_fabric && self.evidence.start_failure.is_none());
        for (gpu, _) in waiting.filter(|_| {
            !before.is_starting() && !before.board.as_ref().is_some_and(|it| it.nvlink_is_off)
        }) {
            let fault = Fault::new(
                Kind::Unusable,
                "fabric",
                Severity::Warn,
                "still waits for the fabric manager",
            );
            self.find_fault(Subject::Gpu(*gpu), &fault);
        }
    }

    /// For what a daemon may yet put right.
    pub(super) fn too_early(&mut self, subject: Subject, what: &str) {
        self.result
            .untested
            .push(format!("{} {what}, and the node has just booted", self.name(subject)));
    }

    pub(super) fn leftover_processes(&mut self) {
        let Some(jobs) = &self.criteria.jobs else { return };
        for (gpu, reading) in &self.evidence.before.gpus {
            if let Some(Holder { pid, name, job }) =
                reading.holders.iter().find(|it| !jobs.contains(&it.job))
            {
                let text = format!(
                    "is still held by process {pid} ({name}) of job {job}, which has ended"
                );
                self.find_fault(
                    Subject::Gpu(*gpu),
                    &Fault::new(Kind::Leftover, "", Severity::Warn, text),
                )
                .job = Some(*job);
            }
        }
    }
}
