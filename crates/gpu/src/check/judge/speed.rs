//! Links that stay slow when tried alone.

use std::collections::{BTreeMap, BTreeSet};

use topobind_node::topology::GpuIndex;
use topobind_node::verdict::Verdict;

use super::{Judge, Shortfall, list};
use crate::check::evidence::TRIES;
use crate::check::report::{Kind, rate, rounded};
use crate::check::subject::{Subject, blame};

impl Judge<'_> {
    pub(super) fn speed(&mut self) {
        let mut slow: BTreeMap<Subject, Shortfall> = BTreeMap::new();
        let (mut in_doubt, mut unjudged) = (BTreeSet::new(), BTreeSet::new());
        for (trial, expected) in self.evidence.trials.iter().zip(&self.result.expected) {
            let link = trial.route.link();
            let Some((gbps, expected)) = self.criteria.rate(trial).zip(*expected) else {
                in_doubt.insert(link);
                unjudged.extend(self.criteria.rate(trial).map(|_| link));
                continue;
            };
            let share = gbps / expected.gbps;
            if !self.criteria.is_slow(share) {
                self.result.well.insert(link);
            } else if trial.alone.len() < TRIES {
                in_doubt.insert(link);
            } else {
                let fails = self.criteria.fails(link, share, expected);
                let found = Shortfall { gbps, expected: expected.gbps, fails };
                slow.entry(link).and_modify(|known| *known = known.worse(found)).or_insert(found);
            }
        }
        self.result.well.retain(|link| !slow.contains_key(link) && !in_doubt.contains(link));

        for (culprit, links) in blame(&slow.keys().copied().collect(), &self.result.well) {
            if let Some(worst) = links.iter().map(|link| slow[link]).reduce(Shortfall::worse) {
                self.find_slow(culprit, worst);
            }
        }
        self.note_unsettled();
        self.result.weak.extend(slow);
        self.note_unjudged(&unjudged);
        self.result.unjudged = unjudged;
    }

    /// Links that others may use show nothing, and a GPU that is tested alone nothing of its links.
    fn note_unsettled(&mut self) {
        let (criteria, evidence) = (self.criteria, self.evidence);
        let links = evidence.trials.iter().map(|trial| trial.route.link());
        self.result.unsettled.extend(links.clone().filter(|link| criteria.is_contended(*link)));
        let has_peer = |gpu: GpuIndex| {
            let mut peers = links.clone().filter(|link| matches!(link, Subject::Link(..)));
            peers.any(|link| link.touches(gpu) && !criteria.is_contended(link))
        };
        let alone = evidence.ready.iter().filter(|gpu| !criteria.whole_node && !has_peer(**gpu));
        self.result.unsettled.extend(alone.map(|gpu| Subject::Gpu(*gpu)));
    }

    fn find_slow(&mut self, culprit: Subject, worst: Shortfall) {
        // Lost links or lanes are the cause, and this only their effect.
        let explained = self.result.findings.iter().any(|other| {
            (other.kind, other.subject) == (Kind::Link, culprit)
                && (other.verdict == Verdict::Fail || !worst.fails)
        });
        if !explained {
            let all = if matches!(culprit, Subject::Gpu(_)) {
                "is slow on all its links, worst "
            } else {
                ""
            };
            let what = format!("{all}{} GB/s, expected {}", rate(worst.gbps), rate(worst.expected));
            self.find(Kind::Slow, culprit, worst.fails, &what).share = Some(rounded(worst.share()));
        }
    }

    fn note_unjudged(&mut self, links: &BTreeSet<Subject>) {
        let notes = &mut self.result.notes;
        if !links.is_empty() {
            let names: Vec<String> = links.iter().map(|link| link.name(|_| None)).collect();
            notes.push(format!(
                "speed not judged, with no baseline and no like link: {}",
                names.join(", ")
            ));
        }
        let shared = self.evidence.ready.iter().filter(|gpu| self.criteria.contended.contains(gpu));
        let shared = list(shared);
        if !shared.is_empty() {
            notes.push(format!("speed not judged, as others may use the same links: GPU {shared}"));
        }
    }
}
