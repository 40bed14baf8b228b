//! The uplinks of a rail's leaf switches. Two leaves under one parent send to each other on all their
//! good ports, and each is held against what the others carry: uplinks may be thin by design.

use super::tally::{RECEIVE, SEND, Seen, Tally, around};
use super::{Blame, REACH, Shortfall};
use crate::preflight::messages::Sample;

/// Routing spreads a few transfers unevenly over several uplinks, so this is less than for a port.
const SLOW: f64 = 0.6;
const STRIKES: usize = 3;
/// Ports that could send so many times what a leaf usually carries have filled its uplink.
const FULL: f64 = 1.2;
/// A partner with this share of a leaf's ports can clear it.
const ENOUGH: f64 = 0.75;
/// Up to this round, leaves that have met only one other meet a second.
const LAST_SURVEY: usize = 4;

pub(super) struct Uplinks {
    /// For each leaf, the range of those that have its parent.
    families: Vec<std::ops::Range<usize>>,
    tally: Tally,
    /// What a port and what a leaf usually carry.
    port: f64,
    usual: f64,
}

impl Uplinks {
    pub(super) fn new(parents: Vec<usize>) -> Self {
        let mut families = Vec::new();
        for family in parents.chunk_by(|a, b| a == b) {
            families.extend(std::iter::repeat_n(
                families.len()..families.len() + family.len(),
                family.len(),
            ));
        }
        Self { tally: Tally::new(parents.len()), families, port: 0.0, usual: 0.0 }
    }

    pub(super) fn forget(&mut self) {
        self.tally = Tally::new(self.families.len());
    }

    pub(super) fn is_tested(&self, leaf: usize) -> bool {
        self.tally.tries(leaf) > 0
    }

    pub(super) fn can_be_loaded(&self) -> bool {
        self.families.iter().any(|family| family.len() > 1)
    }

    fn expected(&self, seen: &Seen) -> f64 {
        self.usual.min(self.port * seen.flows as f64)
    }

    /// What it should have carried under the highest load that it has had.
    fn due(&self, leaf: usize, way: usize) -> f64 {
        self.tally.of(leaf, way).iter().map(|seen| self.expected(seen)).fold(0.0, f64::max)
    }

    fn is_clear(&self, leaf: usize, way: usize) -> bool {
        self.tally
            .best(leaf, way)
            .is_some_and(|gbps| gbps > 0.0 && gbps >= SLOW * self.due(leaf, way))
    }

    fn is_slow(&self, seen: &Seen) -> bool {
        seen.gbps() == 0.0 || seen.gbps() < SLOW * self.expected(seen)
    }

    fn strikes(&self, leaf: usize, way: usize) -> usize {
        let is_own = |seen: &&Seen| self.is_slow(seen) && self.is_clear(seen.other, 1 - way);
        if self.is_clear(leaf, way) {
            0
        } else {
            self.tally.of(leaf, way).iter().filter(is_own).count()
        }
    }

    fn is_suspect(&self, leaf: usize) -> bool {
        let slow = |way| self.tally.of(leaf, way).iter().filter(|seen| self.is_slow(seen)).count();
        [SEND, RECEIVE].into_iter().any(|way| match self.strikes(leaf, way) {
            0 => !self.is_clear(leaf, way) && slow(way) < STRIKES,
            strikes => strikes < STRIKES,
        })
    }

    fn siblings(&self, leaf: usize) -> impl Iterator<Item = usize> {
        let family = &self.families[leaf];
        around(leaf - family.start, family.len(), REACH).map(|at| family.start + at)
    }

    /// Whether so many transfers at once could show a slowness that its loads so far would hide.
    fn needs_load(&self, leaf: usize, flows: usize) -> bool {
        let had = self.tally.of(leaf, SEND).iter().map(|seen| seen.flows).max().unwrap_or(0);
        let is_open = |way| self.tally.best(leaf, way) < Some(SLOW * self.port * flows as f64);
        let was_full = had > 0 && self.port * had as f64 > FULL * self.usual;
        had < flows && !was_full && (is_open(SEND) || is_open(RECEIVE))
    }

    /// The leaves that are to meet in a round. Each has so many `good` ports, and so many of them
    /// `free`. On a rail that `is_small` all meet in each of the first rounds, which may yet show a
    /// pair of ports that is sound.
    pub(super) fn pair(
        &self,
        round: usize,
        is_small: bool,
        good: &[usize],
        free: &[usize],
    ) -> Vec<[usize; 2]> {
        // Later rounds only make up for ports that were busy, so that a sound cluster has none.
        let is_underloaded = |leaf: usize| {
            let partners = (self.siblings(leaf))
                .filter(|other| round <= LAST_SURVEY || self.tally.meetings(leaf, *other) > 0);
            let flows = partners.map(|other| good[other].min(good[leaf])).max();
            flows.is_some_and(|flows| self.needs_load(leaf, flows))
        };
        let underloaded = Vec::from_iter((0..self.families.len()).map(is_underloaded));
        let wants = |leaf: &usize| {
            let partners =
                if round <= LAST_SURVEY { self.families[*leaf].len().min(3) - 1 } else { 0 };
            self.is_suspect(*leaf)
                || underloaded[*leaf]
                || self.tally.tries(*leaf) < partners
                || is_small && partners > 0
        };
        let mut order = Vec::from_iter((0..self.families.len()).filter(wants));
        order.sort_by_key(|leaf| {
            (!self.is_suspect(*leaf), !underloaded[*leaf], self.tally.tries(*leaf))
        });
        let mut busy = Vec::from_iter(free.iter().map(|ports| *ports == 0));
        let mut pairs = Vec::new();
        for leaf in order {
            let others = self.siblings(leaf);
            let needs_good = self.tally.tries(leaf) > 0 && self.is_suspect(leaf);
            let merit = |other: &usize| {
                let is_good = self.is_clear(*other, SEND) && self.is_clear(*other, RECEIVE);
                // A partner with few ports loads it too little to show anything.
                let is_short = (free[*other] as f64) < ENOUGH * free[leaf] as f64;
                let lack = if is_short { free[leaf] - free[*other] } else { 0 };
                (needs_good && !is_good, lack, self.tally.meetings(leaf, *other), !wants(other))
            };
            if let Some(other) =
                others.filter(|other| !busy[leaf] && !busy[*other]).min_by_key(merit)
            {
                (busy[leaf], busy[other]) = (true, true);
                pairs.push([leaf, other]);
            }
        }
        pairs
    }

    /// Takes in what the ports of two leaves sent to each other, there and back.
    pub(super) fn record(&mut self, [a, b]: [usize; 2], samples: Vec<&[Sample; 2]>) {
        for (way, (from, other)) in
            [(a, b), (b, a)].into_iter().enumerate().filter(|_| !samples.is_empty())
        {
            // One of several uplinks may lose all that is routed over it, and a job then hangs.
            let own = || samples.iter().map(|pair| &pair[way]);
            let sample = match own().find(|sample| sample.gbps().is_none()) {
                Some(Sample::Failed(cause)) => {
                    let failed = own().filter(|sample| sample.gbps().is_none()).count();
                    Sample::Failed(format!("in {failed} of {} transfers: {cause}", samples.len()))
                }
                Some(corrupt) => corrupt.clone(),
                None => Sample::Rate(own().filter_map(Sample::gbps).sum()),
            };
            self.tally.add(from, Seen { other, sample, flows: samples.len(), is_across: true });
        }
    }

    /// Works out what a leaf usually carries, and gives it. Transfers that do not start together add
    /// up to too much, so a leaf's best sum is not its measure.
    pub(super) fn settle(&mut self, port: f64) -> f64 {
        let middle = |seen: &[Seen]| {
            let mut sums = Vec::from_iter(seen.iter().map(Seen::gbps));
            sums.sort_by(f64::total_cmp);
            sums.get(sums.len() / 2).copied()
        };
        (self.port, self.usual) = (port, self.tally.usual(middle));
        self.usual
    }

    pub(super) fn blames(&self) -> Vec<Blame> {
        let is_blamed = |leaf, way| self.strikes(leaf, way) >= STRIKES;
        let shortfall = |leaf, way| {
            let gbps = self.tally.best(leaf, way).unwrap_or(0.0);
            let last = self.tally.of(leaf, way).last().filter(|_| gbps == 0.0);
            Shortfall {
                gbps,
                usual: self.due(leaf, way),
                trouble: last.map(|seen| seen.sample.clone()),
            }
        };
        let blame = |leaf: usize| {
            let ways = [SEND, RECEIVE].map(|way| is_blamed(leaf, way));
            if let Some(way) = ways.iter().position(|is_blamed| *is_blamed) {
                return Some(Blame::Uplink { leaf, ways, shortfall: shortfall(leaf, way) });
            }
            let is_open = |seen: &&Seen| self.is_slow(seen) && !is_blamed(seen.other, RECEIVE);
            let seen = self
                .tally
                .of(leaf, SEND)
                .iter()
                .rfind(is_open)
                .filter(|_| !self.is_clear(leaf, SEND))?;
            Some(Blame::EitherUplink([leaf, seen.other], shortfall(leaf, SEND)))
        };
        (0..self.families.len()).filter_map(blame).collect()
    }
}
