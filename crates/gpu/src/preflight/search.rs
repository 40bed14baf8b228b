//! The search on one rail: who sends to whom in each round, and what is to blame in the end.
//!
//! A direction of a port is cleared by one transfer at the usual rate. It is blamed only when it has
//! been slow again and again with partners that are cleared. Ports meet within their leaf switch where
//! they can, so that no uplink has a part in it.

mod tally;
mod uplinks;

use std::collections::BTreeSet;

pub(super) use tally::{RECEIVE, SEND};
use tally::{Seen, Tally, around};
use uplinks::Uplinks;

use super::messages::Sample;

/// Below this share of the usual rate a port is slow.
const SLOW: f64 = 0.7;
/// So many slow transfers blame a port. Among very many ports, chance alone could bring that about.
const STRIKES: usize = 4;
const MANY_PORTS: usize = 500;
const MOST_ROUNDS: usize = 16;
/// How far along its leaf, or among the leaves, a partner is looked for.
const REACH: usize = 16;
/// Among so few ports, each neighbour of a sound one may be bad.
const FEW_PORTS: usize = 6;

/// The switches above a port: its leaf, and the one above that.
#[derive(Clone, Copy, Debug)]
pub(super) struct Place {
    pub leaf: usize,
    pub parent: usize,
}

/// What falls short, in GB/s. `trouble` is how its last transfer ended, if none brought the right data.
#[derive(Clone, Debug)]
pub(super) struct Shortfall {
    pub gbps: f64,
    pub usual: f64,
    pub trouble: Option<Sample>,
}

#[derive(Clone, Debug)]
pub(super) enum Blame {
    /// `is_alone` says that no other port of its leaf could show that it is not the uplink.
    Port {
        port: usize,
        ways: [bool; 2],
        is_alone: bool,
        shortfall: Shortfall,
    },
    Uplink {
        leaf: usize,
        ways: [bool; 2],
        shortfall: Shortfall,
    },
    /// Either the first sends badly, or the second receives badly.
    EitherPort([usize; 2], Shortfall),
    EitherUplink([usize; 2], Shortfall),
    /// It is alone on its leaf and slow both ways, and no other shows that all uplinks are so thin.
    PortOrThinUplinks(usize, Shortfall),
    /// It has had no partner that worked.
    Untested(usize),
    /// No transfer brought anything. This is how one of them ended.
    Everything(Sample),
}

pub(super) struct Search {
    places: Vec<Place>,
    /// The ports of each leaf whose nodes still answer, rising.
    leaves: Vec<Vec<usize>>,
    tally: Tally,
    uplinks: Uplinks,
    round: usize,
    /// The first rounds pair all ports with their neighbours.
    surveys: usize,
    /// What a port usually does, and the most that was seen to cross between leaves.
    usual: f64,
    across: f64,
    /// The last round that showed the usual rate to be far too low.
    raised: usize,
    /// How many pairs have crossed.
    crossings: usize,
    /// The pairs of this round, and the ranges of them that load two uplinks.
    pairs: Vec<[usize; 2]>,
    loads: Vec<std::ops::Range<usize>>,
}

impl Search {
    /// Leaves are numbered from 0, with those of one parent next to each other.
    pub(super) fn new(places: Vec<Place>) -> Self {
        let count = places.iter().map(|place| place.leaf + 1).max().unwrap_or(0);
        let (mut leaves, mut parents) = (vec![Vec::new(); count], vec![0; count]);
        for (port, place) in places.iter().enumerate() {
            leaves[place.leaf].push(port);
            parents[place.leaf] = place.parent;
        }
        let uplinks = Uplinks::new(parents);
        let lone = leaves.iter().filter(|ports| ports.len() == 1).count();
        let surveys = match places.len() {
            3..=FEW_PORTS if lone > 2 && uplinks.can_be_loaded() => 2,
            _ if uplinks.can_be_loaded() => 1,
            3..=FEW_PORTS => 3,
            _ => 2,
        };
        let (tally, (pairs, loads)) = (Tally::new(places.len()), Default::default());
        Self {
            places,
            leaves,
            tally,
            uplinks,
            round: 0,
            surveys,
            usual: 0.0,
            across: 0.0,
            raised: 0,
            crossings: 0,
            pairs,
            loads,
        }
    }

    pub(super) fn usual(&self) -> f64 {
        self.usual
    }

    /// What the leaves usually send to each other, if that is less than one port does.
    pub(super) fn thin_uplinks(&self) -> Option<f64> {
        Some(self.across).filter(|across| *across > 0.0 && *across < SLOW * self.usual)
    }

    /// The leaves whose uplinks no round has loaded, if there are several leaves.
    pub(super) fn unloaded_leaves(&self) -> impl Iterator<Item = usize> {
        (0..self.leaves.len())
            .filter(|leaf| self.leaves.len() > 1 && !self.uplinks.is_tested(*leaf))
    }

    /// Takes out the ports whose nodes no longer answer.
    pub(super) fn drop_ports(&mut self, is_gone: impl Fn(usize) -> bool) {
        self.leaves.iter_mut().for_each(|ports| ports.retain(|port| !is_gone(*port)));
    }

    fn is_clear(&self, port: usize, way: usize) -> bool {
        self.tally.best(port, way).is_some_and(|gbps| gbps > 0.0 && gbps >= SLOW * self.usual)
    }

    fn is_good(&self, port: usize) -> bool {
        self.is_clear(port, SEND) && self.is_clear(port, RECEIVE)
    }

    /// Those of its transfers that were not their other end's fault.
    fn own_faults(&self, port: usize, way: usize) -> impl Iterator<Item = &Seen> {
        self.tally.of(port, way).iter().filter(move |seen| self.is_clear(seen.other, 1 - way))
    }

    /// Whether it has done all that the uplinks allow, if not what a port can. Until several pairs have
    /// shown how much that is, only a transfer with a cleared partner counts.
    fn is_excused(&self, port: usize, way: usize) -> bool {
        (self.tally.of(port, way).iter())
            .filter(|seen| self.crossings >= STRIKES || self.is_clear(seen.other, 1 - way))
            .any(|seen| seen.is_across && seen.gbps() > 0.0 && seen.gbps() >= SLOW * self.across)
    }

    fn strikes(&self) -> usize {
        STRIKES + usize::from(self.places.len() > MANY_PORTS)
    }

    /// A transfer that fails counts twice, as it takes long and is seldom chance.
    fn is_blamed(&self, port: usize, way: usize) -> bool {
        let strikes =
            self.own_faults(port, way).map(|seen| 1 + usize::from(seen.sample.gbps().is_none()));
        self.tally.tries(port) > self.surveys
            && !self.is_clear(port, way)
            && !self.is_excused(port, way)
            && strikes.sum::<usize>() >= self.strikes()
    }

    fn is_open(&self, port: usize, way: usize) -> bool {
        !self.is_clear(port, way) && !self.is_excused(port, way) && !self.is_blamed(port, way)
    }

    fn is_suspect(&self, port: usize) -> bool {
        let is_open = |way| self.is_open(port, way);
        // Where there is no good partner, more tries only tell a fault from chance.
        let has_hope = || {
            self.tally.tries(port) < self.strikes() + self.raised
                || [SEND, RECEIVE]
                    .iter()
                    .any(|way| is_open(*way) && self.own_faults(port, *way).next().is_some())
                || self.leaves[self.places[port].leaf].iter().any(|mate| self.is_good(*mate))
        };
        (is_open(SEND) || is_open(RECEIVE)) && has_hope()
    }

    /// The pairs that are to send to each other next, each way. With none, the search is over.
    pub(super) fn next_round(&mut self) -> &[[usize; 2]] {
        self.round += 1;
        self.pairs.clear();
        self.loads.clear();
        if self.round <= self.surveys {
            self.pair_neighbours();
        } else if self.round <= MOST_ROUNDS && (self.usual > 0.0 || self.round == 2) {
            let (mut busy, mut crossed) =
                (vec![false; self.places.len()], vec![false; self.leaves.len()]);
            self.pair_suspects(&mut busy, &mut crossed);
            let is_free = |port: &usize| !busy[*port] && self.is_good(*port);
            let free = |(ports, crossed): (&Vec<usize>, bool)| {
                Vec::from_iter(ports.iter().copied().filter(|it| !crossed && is_free(it)))
            };
            let mut free = Vec::from_iter(self.leaves.iter().zip(crossed).map(free));
            let is_small = self.places.len() <= 2 * FEW_PORTS;
            let good = |ports: &Vec<usize>| ports.iter().filter(|it| self.is_good(**it)).count();
            let good = Vec::from_iter(self.leaves.iter().map(good));
            let counts = Vec::from_iter(free.iter().map(Vec::len));
            for [a, b] in self.uplinks.pair(self.round, is_small, &good, &counts) {
                // So that other ports meet each time.
                let longer = if free[a].len() > free[b].len() { a } else { b };
                let turn = self.round % free[longer].len();
                free[longer].rotate_left(turn);
                let first = self.pairs.len();
                self.pairs.extend(free[a].iter().zip(&free[b]).map(|(x, y)| [*x, *y]));
                self.loads.push(first..self.pairs.len());
            }
            if self.pairs.is_empty() {
                self.pairs.extend(self.pair_without_the_busiest());
            }
        }
        &self.pairs
    }

    /// A port that has had a part in every transfer may be what has set the usual rate.
    fn pair_without_the_busiest(&self) -> Option<[usize; 2]> {
        let ports = || self.leaves.iter().flatten().copied();
        let ends: usize = (0..self.places.len()).map(|port| self.tally.tries(port)).sum();
        let busiest = ports().find(|port| 2 * self.tally.tries(*port) == ends)?;
        let mut others = ports().filter(|port| *port != busiest);
        Some([others.next()?, others.next()?])
    }

    /// Ports that are alone on their leaves meet each other.
    fn pair_neighbours(&mut self) {
        let lone = Vec::from_iter(
            self.leaves.iter().filter(|ports| ports.len() == 1).map(|ports| ports[0]),
        );
        for mut ports in self.leaves.iter().filter(|ports| ports.len() > 1).cloned().chain([lone]) {
            match self.round {
                2 if !ports.is_empty() => ports.rotate_left(1),
                3 if ports.len() > 2 => ports.swap(1, 2),
                _ => {}
            }
            self.pairs.extend(ports.chunks_exact(2).map(|pair| [pair[0], pair[1]]));
        }
    }

    /// A leaf takes part in one crossing at most, so that they do not slow each other.
    fn pair_suspects(&mut self, busy: &mut [bool], crossed: &mut [bool]) {
        let mut pairs = Vec::new();
        for (leaf, ports) in self.leaves.iter().enumerate() {
            // Another port has the first choice in each round.
            for place in (0..ports.len()).map(|turn| (turn + self.round) % ports.len()) {
                let port = ports[place];
                if busy[port] || !self.is_suspect(port) {
                    continue;
                }
                let mates = around(place, ports.len(), REACH).map(|at| ports[at]);
                let best = |others: &mut dyn Iterator<Item = usize>| {
                    others
                        .filter(|other| !busy[*other])
                        .min_by_key(|other| self.tally.meetings(port, *other))
                };
                let partner = if mates.clone().any(|mate| self.is_good(mate)) {
                    // Several suspects may share one good mate, but half a mate tests one direction.
                    let can_judge = |mate: &usize| {
                        [SEND, RECEIVE]
                            .iter()
                            .any(|way| self.is_open(port, *way) && self.is_clear(*mate, 1 - way))
                    };
                    best(&mut mates.clone().filter(|mate| self.is_good(*mate)))
                        .or_else(|| best(&mut mates.filter(can_judge)))
                } else if ports.len() > 1 && self.tally.tries(port) <= 2 {
                    // Across thin uplinks, chance could never be ruled out.
                    best(&mut mates.clone())
                } else {
                    let near = around(leaf, self.leaves.len(), REACH)
                        .filter(|other| !crossed[leaf] && !crossed[*other]);
                    let strangers =
                        near.flat_map(|other| self.leaves[other].iter().copied().take(REACH));
                    best(&mut strangers.clone().filter(|other| self.is_good(*other))).or_else(
                        || {
                            let is_open = |other: &usize| {
                                self.is_open(*other, SEND) || self.is_open(*other, RECEIVE)
                            };
                            best(&mut mates.chain(strangers).filter(is_open))
                        },
                    )
                };
                let Some(partner) = partner else { continue };
                let other_leaf = self.places[partner].leaf;
                (busy[port], busy[partner]) = (true, true);
                if other_leaf != leaf {
                    (crossed[leaf], crossed[other_leaf]) = (true, true);
                }
                pairs.push([port, partner]);
            }
        }
        self.pairs = pairs;
    }

    /// Takes in what each pair of the round sent, there and back. `None` is for a node that fell silent.
    pub(super) fn record(&mut self, samples: &[Option<[Sample; 2]>]) {
        for (&[a, b], samples) in self.pairs.iter().zip(samples) {
            let is_across = self.places[a].leaf != self.places[b].leaf;
            self.crossings += usize::from(is_across && samples.is_some());
            for ((from, other), sample) in
                [(a, b), (b, a)].into_iter().zip(samples.iter().flatten().cloned())
            {
                let seen = Seen { other, sample, flows: 1, is_across };
                self.across = self.across.max(if is_across { seen.gbps() } else { 0.0 });
                self.tally.add(from, seen);
            }
        }
        // Later rounds have fewer transfers, and may be faster for that.
        if self.round <= self.surveys.max(2) && self.raised == 0 {
            self.usual = self.tally.usual(|seen| {
                seen.iter().map(Seen::gbps).filter(|gbps| *gbps > 0.0).reduce(f64::max)
            });
        }
        self.raise_usual(samples);
        for load in &self.loads {
            let leaves = self.pairs[load.start].map(|port| self.places[port].leaf);
            self.uplinks.record(leaves, Vec::from_iter(samples[load.clone()].iter().flatten()));
        }
        self.across = self.across.max(self.uplinks.settle(self.usual));
    }

    /// Where most pairs have had a bad port, one that is far faster shows it. A fault makes nothing fast,
    /// but a round with few transfers may, if they share the CPUs.
    fn raise_usual(&mut self, samples: &[Option<[Sample; 2]>]) {
        let best = samples.iter().flatten().flatten().filter_map(Sample::gbps).fold(0.0, f64::max);
        let is_like_the_first = 4 * self.pairs.len() + 4 >= self.places.len();
        if is_like_the_first && best > 2.5 * self.usual {
            (self.usual, self.raised) = (best, self.round);
            self.uplinks.forget();
            self.loads.clear();
        }
    }

    fn shortfall(&self, port: usize, way: usize) -> Shortfall {
        let gbps = self.tally.best(port, way).unwrap_or(0.0);
        let last = self.tally.of(port, way).last().filter(|_| gbps == 0.0);
        Shortfall { gbps, usual: self.usual, trouble: last.map(|seen| seen.sample.clone()) }
    }

    fn alone_has_crossed(&self, port: usize) -> bool {
        self.tally.of(port, SEND).iter().filter(|seen| seen.is_across).count() == self.crossings
    }

    pub(super) fn blames(&self) -> Vec<Blame> {
        let ports = || self.leaves.iter().flatten().copied();
        if self.usual == 0.0
            && let Some(seen) = ports().find_map(|port| self.tally.of(port, SEND).last())
        {
            return vec![Blame::Everything(seen.sample.clone())];
        }
        let (mut blames, mut named) = (self.uplinks.blames(), BTreeSet::new());
        for port in ports() {
            let ways = [SEND, RECEIVE].map(|way| self.is_blamed(port, way));
            if let Some(way) = ways.iter().position(|is_blamed| *is_blamed) {
                let is_alone = self.tally.of(port, way).iter().all(|seen| seen.is_across);
                blames.push(Blame::Port {
                    port,
                    ways,
                    is_alone,
                    shortfall: self.shortfall(port, way),
                });
                continue;
            }
            let mut is_tested = true;
            for way in [SEND, RECEIVE] {
                let (is_clear, is_excused) = (self.is_clear(port, way), self.is_excused(port, way));
                // Wrong data is never put down to chance.
                let is_unexplained = |seen: &&Seen| {
                    let is_open = !(is_clear || is_excused && seen.is_across);
                    (is_open || matches!(seen.sample, Sample::Corrupt(_)))
                        && !self.is_blamed(seen.other, 1 - way)
                };
                match self.tally.of(port, way).iter().rfind(is_unexplained) {
                    Some(seen) => {
                        let ends =
                            if way == SEND { [port, seen.other] } else { [seen.other, port] };
                        let trouble = seen.sample.gbps().is_none().then(|| seen.sample.clone());
                        let shortfall = Shortfall { gbps: seen.gbps(), usual: self.usual, trouble };
                        blames.extend(
                            named.insert(ends).then_some(Blame::EitherPort(ends, shortfall)),
                        );
                    }
                    None => is_tested &= is_clear || is_excused,
                }
            }
            if !is_tested {
                blames.push(Blame::Untested(port));
            } else if self.is_excused(port, SEND)
                && !self.is_good(port)
                && self.alone_has_crossed(port)
            {
                blames.push(Blame::PortOrThinUplinks(port, self.shortfall(port, SEND)));
            }
        }
        blames
    }
}
