//! What a link is expected to do. No figure is built in: it is this node's past, or its other links.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use topobind_node::topology::visibility::{is_mig, package};
use topobind_node::topology::{GpuIndex, LinkKind, Topology};

use crate::check::evidence::{Evidence, Trial};
use crate::check::records::baseline::ApplicableBaseline;
use crate::check::records::unfinished::between_packages;
use crate::check::subject::{Route, Subject};

/// Below this share of its expected rate a link is slow.
pub const SLOW: f64 = 0.75;

/// What evidence is held against.
#[derive(Clone, Debug)]
pub struct Criteria<'a> {
    pub topology: &'a Topology,
    pub baseline: ApplicableBaseline,
    /// The share of the expected rate below which a link fails. With none, speed only warns.
    pub floor: Option<f64>,
    /// GPUs whose links others may be using, so that their speed says nothing.
    pub contended: BTreeSet<GpuIndex>,
    /// Whether no other job is on the node, to compete for the host's memory.
    pub alone: bool,
    /// Whether steps of other jobs run on the node. They can hold up a call into the driver.
    pub other_jobs: bool,
    /// Whether every GPU of the node was to be tested.
    pub whole_node: bool,
    /// Whether the node was read from its driver, not from files.
    pub discovered: bool,
    pub simulated: bool,
}

/// A rate in GB/s to judge by.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Expected {
    pub gbps: f64,
    pub basis: Basis,
}

/// Where an expected rate comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Basis {
    Baseline,
    /// The best of them. A fault can make a link too slow, but never too fast.
    LikeLinks,
    /// The link keeps up with its baseline, and not with like links. The baseline may have been
    /// saved while it was faulty.
    LikeLinksBesideBaseline,
}

/// Links are alike if all of this is equal.
#[derive(PartialEq, Eq, Hash)]
struct Class<'a> {
    direction: std::mem::Discriminant<Route>,
    executor: char,
    model: Option<&'a str>,
    wiring: Option<(LinkKind, Option<u32>)>,
    peak: Option<u64>,
    /// MIG instances have different shares of the copy engines, so each is in a class of its own.
    instance: Option<GpuIndex>,
}

impl<'a> Criteria<'a> {
    /// For a whole idle node without a baseline or a floor.
    pub fn new(topology: &'a Topology) -> Self {
        Self {
            topology,
            baseline: ApplicableBaseline::default(),
            floor: None,
            contended: BTreeSet::new(),
            alone: true,
            other_jobs: false,
            whole_node: true,
            discovered: false,
            simulated: false,
        }
    }

    pub(crate) fn is_slow(&self, share: f64) -> bool {
        share < SLOW || self.is_below_floor(share)
    }

    pub(crate) fn is_below_floor(&self, share: f64) -> bool {
        self.floor.is_some_and(|floor| share < floor)
    }

    pub(crate) fn is_contended(&self, link: Subject) -> bool {
        self.contended.iter().any(|gpu| link.touches(*gpu))
    }

    /// Whether a link that keeps this share of what is expected fails, or only warns.
    pub fn fails(&self, link: Subject, share: f64, expected: Expected) -> bool {
        let sure = match (link, expected.basis) {
            (_, Basis::LikeLinksBesideBaseline) => false,
            (Subject::HostLink(_), basis) => basis == Basis::Baseline && self.alone,
            _ => true,
        };
        sure && self.is_below_floor(share)
    }

    fn class(&self, trial: &Trial) -> Class<'a> {
        let (gpu, link) = match trial.route {
            Route::Peer(from, to) => (from, Some(self.topology.link(from, to))),
            Route::ToHost(gpu) | Route::FromHost(gpu) => (gpu, None),
        };
        let gpu = self.topology.gpu(gpu);
        Class {
            direction: std::mem::discriminant(&trial.route),
            executor: trial.executor,
            model: gpu.model.as_deref(),
            wiring: link.map(|link| (link.kind, link.width)),
            peak: link.map_or(gpu.host_gbps, |link| Some(link.gbps)).map(f64::to_bits),
            instance: is_mig(gpu).then_some(gpu.index),
        }
    }

    /// The best rate of a trial whose speed can be judged. Peers on PCIe share their paths.
    pub fn rate(&self, trial: &Trial) -> Option<f64> {
        let is_shared =
            self.is_contended(trial.route.link()) || trial.route.is_over_pcie(self.topology);
        if trial.trouble.is_some() || is_shared { None } else { trial.best() }
    }

    /// The two fastest links of each class. A link counts with its slower direction, so that one
    /// reading that is too high sets no standard.
    fn fastest(&self, trials: &[Trial]) -> HashMap<Class<'a>, Vec<(Subject, f64)>> {
        let mut classes: HashMap<Class<'a>, BTreeMap<Subject, f64>> = HashMap::new();
        for trial in trials {
            let Some(gbps) = self.rate(trial) else { continue };
            let links = classes.entry(self.class(trial)).or_default();
            let slower = links.entry(trial.route.link()).or_insert(gbps);
            *slower = slower.min(gbps);
        }
        let best_two = |links: BTreeMap<Subject, f64>| {
            let mut links = Vec::from_iter(links);
            links.sort_by(|a, b| b.1.total_cmp(&a.1));
            links.truncate(2);
            links
        };
        classes.into_iter().map(|(class, links)| (class, best_two(links))).collect()
    }

    /// For each trial: its baseline, else the best of the other links like it, else nothing.
    pub(crate) fn expectations(&self, trials: &[Trial]) -> Vec<Option<Expected>> {
        let fastest = self.fastest(trials);
        let expect = |trial: &Trial| {
            let own = self.rate(trial)?;
            let mut others = fastest[&self.class(trial)].iter();
            let like = others.find(|(link, _)| *link != trial.route.link()).map(|(_, gbps)| *gbps);
            let route = between_packages(self.topology, trial.route);
            let Some(recorded) = self.baseline.rate(self.topology, route, trial.executor) else {
                return Some(Expected { gbps: like?, basis: Basis::LikeLinks });
            };
            let is_doubtful = |like: f64| {
                own / like < SLOW
                    && !self.is_slow(own / recorded)
                    && !self.baseline.is_accepted(self.topology, route, trial.executor)
            };
            Some(match like {
                Some(gbps) if is_doubtful(gbps) => {
                    Expected { gbps, basis: Basis::LikeLinksBesideBaseline }
                }
                _ => Expected { gbps: recorded, basis: Basis::Baseline },
            })
        };
        trials.iter().map(expect).collect()
    }

    /// The GPUs whose PCIe link is narrow or slow under load, with the peak that is expected of it.
    pub(crate) fn downtrained(&self, evidence: &Evidence) -> BTreeMap<GpuIndex, Expected> {
        let kind = |gpu: &GpuIndex| {
            let gpu = self.topology.gpu(*gpu);
            (&gpu.model, gpu.host_gbps)
        };
        let expect = |gpu: &GpuIndex| {
            let recorded = self.baseline.packages.get(&package(self.topology, *gpu));
            if let Some(link) = recorded.and_then(|package| package.pcie) {
                return Some(Expected { gbps: link.gbps(), basis: Basis::Baseline });
            }
            let others =
                evidence.pcie.iter().filter(|(other, _)| *other != gpu && kind(other) == kind(gpu));
            let gbps = others.map(|(_, link)| link.gbps()).reduce(f64::max)?;
            Some(Expected { gbps, basis: Basis::LikeLinks })
        };
        let low = evidence.pcie.iter().filter_map(|(gpu, link)| {
            Some((*gpu, expect(gpu).filter(|expected| self.is_slow(link.gbps() / expected.gbps))?))
        });
        low.collect()
    }

    /// The trials that look slow so far, or run over a PCIe link that does.
    pub(crate) fn suspects(&self, evidence: &Evidence) -> Vec<usize> {
        let downtrained = self.downtrained(evidence);
        let looks_bad = |trial: &Trial, expected: Option<Expected>| {
            let share = self.rate(trial).zip(expected).map(|(gbps, expected)| gbps / expected.gbps);
            share.is_some_and(|share| self.is_slow(share))
                || matches!(trial.route.link(), Subject::HostLink(gpu) if downtrained.contains_key(&gpu))
        };
        let trials = evidence.trials.iter().zip(self.expectations(&evidence.trials)).enumerate();
        trials
            .filter(|(_, (trial, expected))| looks_bad(trial, *expected))
            .map(|(at, _)| at)
            .collect()
    }
}
