//! Links and lanes that are gone. Copies still arrive without them, by a slower way.

use std::collections::{BTreeMap, BTreeSet};

use topobind_node::topology::vendor::Sensors;
use topobind_node::topology::visibility::{is_mig, package};
use topobind_node::topology::{GpuIndex, LinkKind};

use super::{Judge, Shortfall};
use crate::check::evidence::{TRIES, median};
use crate::check::records::baseline::Rate;
use crate::check::report::{Kind, rate, rounded};
use crate::check::subject::{Route, Subject, blame};
use crate::sweep::links::packages;

/// How many links run side by side now, and how many did in the baseline.
#[derive(Clone, Copy)]
struct Widths(u32, u32);

impl Widths {
    fn share(self) -> f64 {
        f64::from(self.0) / f64::from(self.1)
    }
}

/// How well a GPU is linked.
#[derive(Clone, Copy, Default)]
struct Degree {
    to_switches: u32,
    to_gpus: u32,
    peers: u32,
}

impl Degree {
    fn links(self) -> u32 {
        self.to_switches + self.to_gpus
    }
}

impl Judge<'_> {
    /// A GPU's NVLinks by NVML's count.
    fn nvlinks(&self, gpu: GpuIndex) -> Option<Widths> {
        let recorded =
            self.criteria.baseline.packages.get(&package(self.criteria.topology, gpu))?;
        Some(Widths(
            self.evidence.before.gpus.get(&gpu)?.nvlinks?,
            recorded.nvlinks.filter(|count| *count > 0)?,
        ))
    }

    /// Whether a change of the topology at this GPU comes from the hardware. It also changes with
    /// another source, or when NVML does not load.
    fn confirms_a_loss(&self, gpu: GpuIndex) -> bool {
        let topology = self.criteria.topology;
        let recorded = self.criteria.baseline.packages.get(&package(topology, gpu));
        self.criteria.simulated
            || match topology.gpu(gpu).vendor.info().management.sensors {
                Sensors::Nvml => self.nvlinks(gpu).is_some_and(|count| count.share() < 1.0),
                Sensors::Sysfs => {
                    self.criteria.discovered && recorded.is_some_and(|gpu| gpu.discovered)
                }
            }
    }

    /// A link of the baseline whose ends are both under test, with its widths if they are known.
    fn widths(&self, recorded: &Rate) -> Option<(Subject, Widths)> {
        let topology = self.criteria.topology;
        let tested = |end: &GpuIndex| {
            self.evidence.ready.iter().copied().find(|gpu| topology.same_package(*gpu, *end))
        };
        let route @ Route::Peer(a, b) = recorded.route.rename(tested)? else { return None };
        let (link, then) = (topology.link(a, b), recorded.width.filter(|width| *width > 0));
        let widths = match link.kind {
            LinkKind::Unknown if !self.criteria.discovered => return None,
            _ if link.direct => Widths(link.width?, then?),
            _ => Widths(0, then.unwrap_or(1)),
        };
        let confirmed = widths.share() >= 1.0 || self.confirms_a_loss(a) || self.confirms_a_loss(b);
        confirmed.then_some((route.link(), widths))
    }

    pub(super) fn lost_links(&mut self) {
        let (mut lost, mut whole) = (BTreeMap::new(), BTreeSet::new());
        for recorded in self.criteria.baseline.rates.values() {
            match self.widths(recorded) {
                Some((link, widths)) if self.criteria.is_slow(widths.share()) => {
                    let (gbps, expected) = (recorded.gbps * widths.share(), recorded.gbps);
                    let fails = self.criteria.is_below_floor(widths.share());
                    self.result.weak.insert(link, Shortfall { gbps, expected, fails });
                    lost.insert(link, widths);
                }
                Some((link, _)) => _ = whole.insert(link),
                None => {}
            }
        }
        for (culprit, links) in blame(&lost.keys().copied().collect(), &whole) {
            let worst =
                links.iter().map(|link| lost[link]).min_by(|a, b| a.share().total_cmp(&b.share()));
            let each = if matches!(culprit, Subject::Gpu(_)) { " to a peer" } else { "" };
            worst
                .into_iter()
                .for_each(|widths| self.find_lost(culprit, widths, &format!("links{each}")));
        }
        // A topology from a file shows no loss, and the baseline has only a ring of NVSwitch pairs.
        for gpu in
            self.evidence.ready.iter().filter(|gpu| !lost.keys().any(|link| link.touches(**gpu)))
        {
            match self.nvlinks(*gpu).filter(|count| count.share() < 1.0) {
                Some(count)
                    if self.criteria.is_slow(count.share()) && self.needs_all_links(*gpu) =>
                {
                    self.find_lost(Subject::Gpu(*gpu), count, "NVLinks");
                }
                Some(Widths(now, then)) => {
                    let name = self.name(Subject::Gpu(*gpu));
                    self.result
                        .unsettled
                        .extend((!self.criteria.whole_node).then_some(Subject::Gpu(*gpu)));
                    self.result.notes.push(format!("{name} has {now} of its {then} NVLinks"));
                }
                None => {}
            }
        }
    }

    /// Otherwise what a GPU has lost may lead to another job's GPU.
    fn needs_all_links(&self, gpu: GpuIndex) -> bool {
        let mut recorded = self.criteria.baseline.rates.values();
        let switched = recorded
            .any(|rate| rate.kind == Some(LinkKind::Nvswitch) && rate.route.link().touches(gpu));
        self.criteria.whole_node || switched && self.evidence.ready.len() > 1
    }

    fn find_lost(&mut self, culprit: Subject, widths: Widths, unit: &str) {
        self.find_loss(culprit, widths, &format!("has {} of its {} {unit}", widths.0, widths.1));
    }

    fn has_link_finding(&self, link: Subject) -> bool {
        let mut findings = self.result.findings.iter().filter(|finding| finding.kind == Kind::Link);
        findings.any(|finding| match finding.subject {
            Subject::Gpu(gpu) => link.touches(gpu),
            other => other == link,
        })
    }

    /// How a GPU is linked to these others. `None` if the topology has no counts.
    fn degree(&self, gpu: GpuIndex, others: &[GpuIndex]) -> Option<Degree> {
        let mut degree = Degree::default();
        for link in others.iter().map(|other| self.criteria.topology.link(gpu, *other)) {
            match link.kind {
                LinkKind::Nvswitch => degree.to_switches = degree.to_switches.max(link.width?),
                LinkKind::Xgmi | LinkKind::Nvlink if link.direct => degree.to_gpus += link.width?,
                _ => continue,
            }
            degree.peers += 1;
        }
        Some(degree)
    }

    /// Without a baseline, the node's other GPUs tell how many links one should have. A bridge
    /// between two cards does not count, since a third card may have none by design.
    pub(super) fn fewer_links_than_like_gpus(&mut self) {
        let (criteria, topology) = (self.criteria, self.criteria.topology);
        if topology.gpus().iter().any(|gpu| gpu.hidden) {
            return;
        }
        let whole = topology.gpus().iter().filter(|gpu| !is_mig(gpu)).map(|gpu| gpu.index);
        let all = packages(topology, &whole.collect::<Vec<_>>());
        let degrees: BTreeMap<GpuIndex, Degree> =
            all.iter().filter_map(|gpu| Some((*gpu, self.degree(*gpu, &all)?))).collect();
        for &gpu in &self.evidence.ready {
            let first = package(topology, gpu);
            let Some(own) = degrees.get(&first) else { continue };
            let like = || {
                let is_like = |other: GpuIndex| {
                    other != first && topology.gpu(other).model == topology.gpu(gpu).model
                };
                degrees.iter().filter(move |(other, _)| is_like(**other)).map(|(_, degree)| *degree)
            };
            let usual = |of: fn(Degree) -> u32| {
                median(like().map(|degree| of(degree).into()).collect()).unwrap_or(0.0) as u32
            };
            // A topology from a file shows no loss, but NVML may.
            let counted = self.evidence.before.gpus.get(&gpu).and_then(|reading| reading.nvlinks);
            let count = match (criteria.discovered || criteria.simulated, counted) {
                // The width between two GPUs on switches is that of the narrower one.
                (true, Some(count)) if own.to_switches > 0 && !criteria.simulated => count,
                (true, _) => own.links(),
                (false, Some(count)) => count,
                (false, None) => continue,
            };
            // Switches give all GPUs the same, so one that has all its links is enough to tell.
            let is_switched = usual(|degree| degree.to_switches) > 0;
            let most = if is_switched { self.most_nvlinks() } else { 0 };
            let widths = Widths(count, usual(Degree::links).max(most));
            let is_mesh = is_switched || usual(|degree| degree.peers) >= 2;
            if !is_mesh
                || !criteria.is_slow(widths.share())
                || criteria.baseline.packages.contains_key(&first)
            {
                continue;
            }
            let what = format!("has {count} links to other GPUs, and like GPUs have {}", widths.1);
            // Otherwise what it has lost may lead to another job's GPU.
            if criteria.whole_node || self.evidence.ready.len() > 1 && (is_switched || count == 0) {
                self.find_loss(Subject::Gpu(gpu), widths, &what);
            } else {
                self.result.unsettled.insert(Subject::Gpu(gpu));
                self.result.notes.push(format!("{} {what}", self.name(Subject::Gpu(gpu))));
            }
        }
    }

    fn most_nvlinks(&self) -> u32 {
        self.evidence.before.gpus.values().filter_map(|reading| reading.nvlinks).max().unwrap_or(0)
    }

    /// On a board with NVSwitches every GPU has links. Elsewhere it may lack a bridge by design.
    pub(super) fn unlinked_gpus(&mut self) {
        let before = &self.evidence.before;
        if !before.board.as_ref().is_some_and(|board| board.has_nvswitches && board.gpus > 1) {
            return;
        }
        for (gpu, _) in before.gpus.iter().filter(|(_, reading)| reading.nvlinks == Some(0)) {
            if !self.has_link_finding(Subject::Gpu(*gpu)) {
                self.find_loss(
                    Subject::Gpu(*gpu),
                    Widths(0, 1),
                    "has no NVLink up, on a board with NVSwitches",
                );
            }
        }
    }

    /// NVLinks that are up by the word of one end only.
    pub(super) fn one_way_links(&mut self) {
        let (topology, readings) = (self.criteria.topology, &self.evidence.before.gpus);
        let count = |from: GpuIndex, to: GpuIndex| {
            let mut peers = readings[&from].nvlinks_to.as_ref()?.iter();
            Some(peers.find(|(pci, _)| Some(*pci) == topology.gpu(to).pci).map_or(0, |it| it.1))
        };
        for (&a, &b) in readings.keys().flat_map(|a| readings.range(a..).map(move |(b, _)| (a, b)))
        {
            if let Some((there, back)) = count(a, b).zip(count(b, a))
                && there != back
                && !self.has_link_finding(Subject::Link(a, b))
            {
                let what = format!("has {there} NVLinks up one way, and {back} the other");
                self.find_loss(
                    Subject::Link(a, b),
                    Widths(there.min(back), there.max(back)),
                    &what,
                );
            }
        }
    }

    fn find_loss(&mut self, culprit: Subject, widths: Widths, what: &str) {
        let starts_late =
            |gpu: &GpuIndex| self.criteria.topology.gpu(*gpu).vendor.info().links_start_late;
        let before = &self.evidence.before;
        let is_off = before.board.as_ref().is_some_and(|board| board.nvlink_is_off);
        if is_off || culprit.gpus().iter().any(|gpu| is_mig(self.criteria.topology.gpu(*gpu))) {
            return;
        }
        // The fabric manager brings NVLinks up some time after the boot.
        if before.is_starting() && culprit.gpus().iter().any(starts_late) {
            return self.too_early(culprit, what);
        }
        let fails = self.criteria.is_below_floor(widths.share());
        self.find(Kind::Link, culprit, fails, what).share = Some(rounded(widths.share()));
    }

    /// A PCIe link counts as downtrained if it never came up to speed in all the tries.
    pub(super) fn lost_lanes(&mut self) {
        for (gpu, expected) in self.criteria.downtrained(self.evidence) {
            let (link, state) = (Subject::HostLink(gpu), self.evidence.pcie[&gpu]);
            let mut trials = self.evidence.trials.iter().filter(|trial| trial.route.link() == link);
            if trials.all(|trial| trial.alone.len() >= TRIES) {
                let share = state.gbps() / expected.gbps;
                let (peak, usual) = (rate(state.gbps()), rate(expected.gbps));
                let what = format!("runs at {state} under load, {peak} GB/s, expected {usual}");
                let finding =
                    self.find(Kind::Link, link, self.criteria.is_below_floor(share), &what);
                (finding.code, finding.share) = ("pcie".to_owned(), Some(rounded(share)));
            }
        }
    }
}
