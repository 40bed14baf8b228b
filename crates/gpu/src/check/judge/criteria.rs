//! What a link is expected to do. No figure is built in: it is a baseline, or the node's other links.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use topobind_node::topology::visibility::{is_mig, package};
use topobind_node::topology::{GpuIndex, LinkKind, Topology};

use topobind_node::verdict::{DEFAULT_FLOOR, Policy};

use crate::check::evidence::{Evidence, Trial};
use crate::check::reading::PcieLink;
use crate::check::records::baseline::ApplicableBaseline;
use crate::check::records::unfinished::between_packages;
use crate::check::subject::{Route, Subject};

/// Below this share of its expected rate a link is slow.
pub const SLOW: f64 = 0.75;
/// A second run confirms the best one if it reaches this share of it.
const CONFIRMS: f64 = 0.9;
/// The speed of PCIe's first generation, to which a link falls back when all else fails.
const SLOWEST_GTS: f64 = 2.5;

/// What evidence is held against.
#[derive(Clone, Debug)]
pub struct Criteria<'a> {
    pub topology: &'a Topology,
    pub baseline: ApplicableBaseline,
    /// What was expected of the transfers that an earlier look found slow.
    pub slow_before: BTreeMap<(Route, char), f64>,
    /// The share of the expected rate below which a link fails. With none, speed only warns.
    pub floor: Option<f64>,
    pub policy: Policy,
    /// How many GPUs Slurm hands out here.
    pub slurm_count: Option<usize>,
    /// The jobs that run on the node, if that is known.
    pub jobs: Option<Vec<u32>>,
    /// Whether a cgroup or a container may keep GPUs out of the topology.
    pub may_be_confined: bool,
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
    /// What they have shown twice. A fault can make a link too slow, but never too fast.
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
    /// For a whole idle node with the default settings and no baseline.
    pub fn new(topology: &'a Topology) -> Self {
        Self {
            topology,
            baseline: ApplicableBaseline::default(),
            slow_before: BTreeMap::new(),
            floor: Some(DEFAULT_FLOOR / 100.0),
            policy: Policy::default(),
            slurm_count: None,
            jobs: None,
            may_be_confined: false,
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
        let is_shared = matches!(link, Subject::HostLink(_)) && !self.alone;
        !is_shared && expected.basis != Basis::LikeLinksBesideBaseline && self.is_below_floor(share)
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

    /// The runs of each class, the fastest first. One that is too high must set no standard.
    fn fastest(&self, trials: &[Trial]) -> HashMap<Class<'a>, Vec<(Route, f64)>> {
        let mut classes: HashMap<Class<'a>, Vec<(Route, f64)>> = HashMap::new();
        for trial in trials.iter().filter(|trial| self.rate(trial).is_some()) {
            classes
                .entry(self.class(trial))
                .or_default()
                .extend(trial.runs().map(|gbps| (trial.route, gbps)));
        }
        classes.values_mut().for_each(|runs| runs.sort_by(|a, b| b.1.total_cmp(&a.1)));
        classes
    }

    /// The routes whose one fast run would make another of their class slow, if it were true.
    fn unconfirmed(&self, trials: &[Trial]) -> Vec<Route> {
        let mut routes = Vec::new();
        for (class, runs) in self.fastest(trials) {
            let [(route, best), (_, second), ..] = runs[..] else { continue };
            let mut rates =
                trials.iter().filter(|it| self.class(it) == class).filter_map(|it| self.rate(it));
            if second < CONFIRMS * best && rates.any(|gbps| self.is_slow(gbps / best)) {
                routes.push(route);
            }
        }
        routes
    }

    /// For each trial: its baseline, else the second best run of the others like it, else what was
    /// expected when it was last found slow, else nothing.
    pub(crate) fn expectations(&self, trials: &[Trial]) -> Vec<Option<Expected>> {
        let fastest = self.fastest(trials);
        let expect = |trial: &Trial| {
            let own = self.rate(trial)?;
            let others =
                fastest[&self.class(trial)].iter().filter(|(route, _)| *route != trial.route);
            // A link's other direction can show that it is slow, but not that it is well.
            let has_like = others.clone().any(|(route, _)| route.link() != trial.route.link());
            let like = others
                .take(2)
                .last()
                .map(|(_, gbps)| *gbps)
                .filter(|gbps| has_like || self.is_slow(own / gbps));
            let route = between_packages(self.topology, trial.route);
            let Some(recorded) = self.baseline.rate(self.topology, route, trial.executor) else {
                let before = self.slow_before.get(&(route, trial.executor)).copied();
                let gbps = if has_like { like } else { before.or(like) }?;
                return Some(Expected { gbps, basis: Basis::LikeLinks });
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

    fn uses_pcie(&self, gpu: GpuIndex) -> bool {
        let gpu = self.topology.gpu(gpu);
        // Some drivers leave the maker out of a GPU's name.
        let is_it = |name| gpu.model.as_ref().is_some_and(|model| model.contains(name));
        !gpu.vendor.info().products.iter().any(|product| {
            !product.uses_pcie
                && is_it(product.name.split_once(' ').map_or(product.name, |it| it.1))
        })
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
            let like = others.map(|(_, link)| link.gbps()).reduce(f64::max);
            let capacity = evidence.before.gpus.get(gpu).and_then(|reading| reading.pcie_capacity);
            let gbps = match capacity.filter(|_| self.uses_pcie(*gpu)) {
                // Firmware may hold all links to a lower speed than their ends support.
                Some(best) => {
                    let gts = Some(evidence.pcie[gpu].gts)
                        .filter(|gts| *gts > SLOWEST_GTS)
                        .unwrap_or(best.gts);
                    PcieLink { gts, ..best }.gbps().max(like.unwrap_or(0.0)).min(best.gbps())
                }
                None => like?,
            };
            Some(Expected { gbps, basis: Basis::LikeLinks })
        };
        let low = evidence.pcie.iter().filter_map(|(gpu, link)| {
            Some((*gpu, expect(gpu).filter(|expected| self.is_slow(link.gbps() / expected.gbps))?))
        });
        low.collect()
    }

    /// The trials that look slow or too fast so far, or run over a PCIe link that looks slow.
    pub(crate) fn suspects(&self, evidence: &Evidence) -> Vec<usize> {
        let (downtrained, unconfirmed) =
            (self.downtrained(evidence), self.unconfirmed(&evidence.trials));
        let looks_bad = |trial: &Trial, expected: Option<Expected>| {
            let share = self.rate(trial).zip(expected).map(|(gbps, expected)| gbps / expected.gbps);
            share.is_some_and(|share| self.is_slow(share))
                || unconfirmed.contains(&trial.route)
                || matches!(trial.route.link(), Subject::HostLink(gpu) if downtrained.contains_key(&gpu))
        };
        let trials = evidence.trials.iter().zip(self.expectations(&evidence.trials)).enumerate();
        trials
            .filter(|(_, (trial, expected))| looks_bad(trial, *expected))
            .map(|(at, _)| at)
            .collect()
    }
}
