//! Passing on to placement what a check found of the links' speed.

use std::collections::BTreeMap;

use topobind_node::topology::identity::Identity;
use topobind_node::topology::visibility::package;
use topobind_node::topology::{GpuIndex, LinkKind};
use topobind_node::weak_links::{WeakLink, WeakLinks};

use crate::check::evidence::Evidence;
use crate::check::judge::criteria::{Basis, Criteria};
use crate::check::judge::{Judgement, Shortfall};
use crate::check::report::{Kind, rounded};
use crate::check::subject::Subject;

/// A link that is gone still leaves the way through the host.
const LEAST_SHARE: f64 = 0.01;

struct WeakLinkUpdate<'a> {
    criteria: &'a Criteria<'a>,
    evidence: &'a Evidence,
    judgement: &'a Judgement,
}

/// Stores the links found weak, and forgets those found well or whose GPUs were replaced.
pub fn revise(
    stored: &mut WeakLinks,
    criteria: &Criteria<'_>,
    evidence: &Evidence,
    judgement: &Judgement,
) {
    let (topology, update) = (criteria.topology, WeakLinkUpdate { criteria, evidence, judgement });
    let found = update.weak_pairs();
    // A check in a cgroup cannot tell a hidden GPU from a replaced one.
    stored.links.retain(|link| match link.ends(topology) {
        Some(ends) => !found.contains_key(&ends) && !update.clears(ends, link.expected),
        None => !criteria.whole_node || topology.gpus().iter().any(|gpu| gpu.hidden),
    });
    stored.links.extend(found.into_iter().map(|(ends, shortfall)| WeakLink {
        gpus: ends.map(|gpu| Identity::of(topology, gpu)),
        share: rounded(shortfall.share()).max(LEAST_SHARE),
        expected: rounded(shortfall.expected),
    }));
}

impl WeakLinkUpdate<'_> {
    fn ends(&self, a: GpuIndex, b: GpuIndex) -> [GpuIndex; 2] {
        let [a, b] = [a, b].map(|gpu| package(self.criteria.topology, gpu));
        [a.min(b), a.max(b)]
    }

    fn is_switched(&self, a: GpuIndex, b: GpuIndex) -> bool {
        self.criteria.topology.link(a, b).kind == LinkKind::Nvswitch
    }

    fn weak_pairs(&self) -> BTreeMap<[GpuIndex; 2], Shortfall> {
        let findings =
            self.judgement.findings.iter().filter(|x| matches!(x.kind, Kind::Slow | Kind::Link));
        let culprits: Vec<Subject> = findings.map(|finding| finding.subject).collect();
        let mut pairs = BTreeMap::new();
        for (link, shortfall) in &self.judgement.weak {
            let Subject::Link(a, b) = *link else { continue };
            pairs.insert(self.ends(a, b), *shortfall);
            // On NVSwitch a slow GPU is as slow to the peers that were not in the ring.
            for gpu in [a, b].into_iter().filter(|gpu| culprits.contains(&Subject::Gpu(*gpu))) {
                let peers = self.criteria.topology.gpus().iter().map(|peer| peer.index);
                for peer in peers.filter(|peer| self.is_switched(gpu, *peer)) {
                    pairs.entry(self.ends(gpu, peer)).or_insert(*shortfall);
                }
            }
        }
        pairs
    }

    /// Whether the transfers over a weak link have now kept up, with what this check expects of
    /// them or else with what was expected when it was found.
    fn clears(&self, [a, b]: [GpuIndex; 2], expected: f64) -> bool {
        let keep_up = |over: &dyn Fn([GpuIndex; 2]) -> bool| {
            let trials = self.evidence.trials.iter().zip(&self.judgement.expected);
            let mut trials = trials
                .filter(|(trial, _)| matches!(trial.route.link(), Subject::Link(x, y) if over(self.ends(x, y))))
                .peekable();
            trials.peek().is_some()
                && trials.all(|(trial, now)| {
                    // Like links may all be slow together, so only a baseline lowers the bar.
                    let expected = now
                        .filter(|now| now.basis == Basis::Baseline)
                        .map_or(expected, |now| now.gbps);
                    self.criteria
                        .rate(trial)
                        .is_some_and(|gbps| !self.criteria.is_slow(gbps / expected))
                })
        };
        let port_keeps_up = |gpu| keep_up(&|ends| ends.contains(&gpu));
        keep_up(&|ends| ends == [a, b])
            || self.is_switched(a, b) && port_keeps_up(a) && port_keeps_up(b)
    }
}
