//! What fails a node whatever its speed: hangs, missing GPUs, wrong data, new errors, and a
//! runtime that no longer starts.

use std::collections::{BTreeMap, BTreeSet};

use topobind_node::deadlines::STALL;

use super::{Judge, list};
use crate::check::evidence::NewError;
use crate::check::probe::{Sample, Stop};
use crate::check::reading::{Event, Severity};
use crate::check::report::Kind;
use crate::check::subject::{Subject, blame};

impl Judge<'_> {
    /// The GPUs and links whose work ended in a way that `pick` describes, a GPU standing for its
    /// links if they all did.
    fn culprits(&self, pick: impl Fn(&Sample) -> Option<String>) -> BTreeMap<Subject, String> {
        let (mut bad, mut well) = (BTreeMap::new(), BTreeSet::new());
        for trial in &self.evidence.trials {
            match &trial.trouble {
                Some(trouble) => bad.extend(pick(trouble).map(|text| (trial.route.link(), text))),
                None => well.extend(trial.best().map(|_| trial.route.link())),
            }
        }
        let blamed = blame(&bad.keys().copied().collect(), &well).into_iter();
        let links = blamed.map(|(culprit, links)| (culprit, bad[&links[0]].clone()));
        let failed_self_test = self.evidence.failed_self_test.iter();
        links
            .chain(
                failed_self_test
                    .filter_map(|(gpu, sample)| Some((Subject::Gpu(*gpu), pick(sample)?))),
            )
            .collect()
    }

    pub(super) fn hangs(&mut self) {
        let troubles = self.evidence.trials.iter().filter_map(|trial| trial.trouble.as_ref());
        let mut gpus = BTreeSet::new();
        for sample in
            troubles.chain(self.evidence.failed_self_test.iter().map(|(_, sample)| sample))
        {
            if let Sample::Hung(gpu) = sample {
                gpus.extend(*gpu);
            }
        }
        let mut what = format!("hung: no progress for {} s", STALL.as_secs());
        if let Some(Stop::Blocked(driven)) = &self.evidence.stop
            && !self.criteria.other_jobs
        {
            gpus.extend(driven);
            if gpus.len() > 1 {
                what += &format!(", on it or another of GPU {}", list(&gpus));
            }
        }
        // Where the stall is the sender's, the links that stalled with it tell who is at fault.
        let stalled =
            self.evidence.trials.iter().filter(|trial| trial.trouble == Some(Sample::Hung(None)));
        let unexplained = stalled
            .map(|trial| trial.route.link())
            .filter(|link| !gpus.iter().any(|gpu| link.touches(*gpu)));
        let blamed =
            blame(&unexplained.collect(), &BTreeSet::new()).into_iter().map(|(culprit, _)| culprit);
        for culprit in gpus.into_iter().map(Subject::Gpu).chain(blamed) {
            // Another job on the same GPU can keep our work from running.
            if !(self.criteria.other_jobs && self.criteria.is_contended(culprit)) {
                self.find(Kind::Hung, culprit, true, &what);
            }
        }
    }

    pub(super) fn absences(&mut self) {
        let unlisted = "is missing: the runtime does not show it";
        let mut missing: BTreeMap<_, _> =
            self.evidence.absent.iter().map(|gpu| (*gpu, unlisted.to_owned())).collect();
        for (gpu, reading) in self.evidence.after.gpus.iter().chain(&self.evidence.before.gpus) {
            missing
                .extend(reading.lost.as_ref().map(|error| (*gpu, format!("is missing: {error}"))));
        }
        for (gpu, what) in missing {
            self.find(Kind::Missing, Subject::Gpu(gpu), true, &what);
        }
    }

    /// Only a baseline shows that the runtime can start here at all.
    pub(super) fn start_failure(&mut self) {
        let Some(cause) = &self.evidence.start_failure else { return };
        let before = &self.evidence.before;
        if before.starting {
            self.result.notes.push("the node has only just booted".to_owned());
        } else if !self.criteria.baseline.packages.is_empty() {
            let fabric = before.gpus.values().find_map(|reading| reading.fabric.as_ref());
            let fabric = fabric.map(|state| format!("; {state}")).unwrap_or_default();
            let what = format!("can no longer use its GPUs: {cause}{fabric}");
            self.find(Kind::Unusable, Subject::Node, true, &what);
        }
    }

    pub(super) fn corruption(&mut self) {
        let corrupt = |sample: &Sample| match sample {
            Sample::Corrupt(mismatch) => Some(format!("delivered wrong data {mismatch}")),
            _ => None,
        };
        for (culprit, what) in self.culprits(corrupt) {
            self.find(Kind::Corrupt, culprit, true, &what);
        }
    }

    /// One finding for each part, with its gravest errors first.
    pub(super) fn errors(&mut self) {
        let by_code = self.culprits(|sample| match sample {
            Sample::Hardware(cause) => Some(format!("has an uncorrectable error: {cause}")),
            _ => None,
        });
        let by_code = by_code.into_iter().map(|(subject, text)| NewError {
            subject,
            event: Event { severity: Severity::Fail, text },
            job: None,
        });
        let mut parts: BTreeMap<Subject, Vec<NewError>> = BTreeMap::new();
        for error in self.evidence.errors.iter().cloned().chain(by_code) {
            if !matches!(error.subject, Subject::Port(_)) {
                parts.entry(error.subject).or_default().push(error);
            }
        }
        for (subject, mut errors) in parts {
            errors.sort_by_key(|error| std::cmp::Reverse(error.event.severity));
            let texts: Vec<&str> = errors.iter().map(|error| error.event.text.as_str()).collect();
            let (job, severity) = (errors[0].job, errors[0].event.severity);
            let after = job.map(|job| format!("after job {job} ")).unwrap_or_default();
            let what = format!("{after}{}", texts.join("; "));
            if severity == Severity::Note {
                self.result.notes.push(format!("{} {what}", self.name(subject)));
            } else {
                self.find(Kind::Errors, subject, severity == Severity::Fail, &what).job = job;
            }
        }
    }
}
