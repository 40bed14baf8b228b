//! `grid=`: which task gets which GPUs, by the traffic between the tasks.
//!
//! This is a bottleneck quadratic assignment problem. It starts from the plan that ignores the grid,
//! improves that by pairwise exchanges, and for a few tasks ends with a branch and bound.

use super::classes::twins;
use super::{EXACT_RING, Groups, Solution, small};
use crate::gpu_bind::problem::{Cost, Matrix, Problem};
use crate::gpu_bind::work::{Exhausted, Work};

/// The steps allowed to the exchanges.
const EXCHANGE_STEPS: usize = 1_500_000;
/// The steps allowed to the search: enough to try all orders of eight slots, and fewer where it
/// has little hope of ending.
const SEARCH_STEPS: usize = 2_500_000;
const LARGE_SEARCH_STEPS: usize = 500_000;
/// With more slots than this there is no search.
const MOST_SEARCHED: usize = 16;

/// Bytes times the cost of a pair, which is the inverse of its bandwidth.
type Time = i128;

/// Less is better, field by field.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Score {
    slowest: Time,
    total: Time,
    distance: Cost,
}

impl Score {
    fn with(self, time: Time) -> Self {
        Self { slowest: self.slowest.max(time), total: self.total + time, ..self }
    }
}

/// Rearranges a solution for the traffic between pairs of tasks.
pub(in crate::gpu_bind) fn follow(
    problem: &Problem,
    traffic: &[(usize, usize, u64)],
    solution: &mut Solution,
) {
    let slots = problem.slots.len();
    let mut peers: Vec<Vec<(usize, Time)>> = vec![Vec::new(); slots];
    for &(a, b, bytes) in traffic.iter().filter(|(a, b, _)| a % slots != b % slots) {
        for (from, to) in [(a % slots, b % slots), (b % slots, a % slots)] {
            match peers[from].iter_mut().find(|(peer, _)| *peer == to) {
                Some((_, sum)) => *sum += Time::from(bytes),
                None => peers[from].push((to, bytes.into())),
            }
        }
    }
    let single = problem.slots[0].size == 1;
    let targets: Groups = if single {
        (0..problem.gpus()).map(|gpu| vec![gpu]).collect()
    } else {
        solution.groups.clone()
    };
    let taken = |slot: usize| if single { solution.groups[slot][0] } else { slot };
    let mut search = Search::new(problem, &peers, targets, (0..slots).map(taken).collect());
    search.best = search.score();
    search.least_distance = if solution.optimal { search.best.distance } else { 0 };
    if search.is_beyond_improving(0, Score::default()) {
        return;
    }
    search.exchange(&Work::new(EXCHANGE_STEPS));
    search.record(&mut solution.groups);
    if slots > MOST_SEARCHED {
        solution.optimal &= search.is_beyond_improving(0, Score::default());
        return;
    }

    let work = Work::new(if slots <= EXACT_RING { SEARCH_STEPS } else { LARGE_SEARCH_STEPS });
    let mut finished = search.run(&work, &mut solution.groups).is_ok();
    // Other ways to group the GPUs may be as good within the tasks, and better between them.
    if !single && problem.gpus() <= small::MOST_GPUS {
        for targets in small::best_divisions(problem) {
            let Search { best, least_distance, .. } = search;
            search = Search {
                best,
                least_distance,
                ..Search::new(problem, &peers, targets, vec![0; slots])
            };
            finished &= search.run(&work, &mut solution.groups).is_ok();
        }
    }
    solution.optimal &= finished;
}

struct Search<'a> {
    problem: &'a Problem,
    /// For each slot, the slots that it exchanges with, and how much.
    peers: &'a [Vec<(usize, Time)>],
    /// The groups of GPUs to choose from, and the cost of the best pair between any two.
    targets: Groups,
    between: Matrix,
    /// For each target, an earlier one that differs from it in nothing.
    twin: Vec<Option<usize>>,
    /// Each slot's target, and how many slots each target has.
    taken: Vec<usize>,
    load: Vec<usize>,
    best: Score,
    /// No plan has less distance.
    least_distance: Cost,
    /// For each slot, a bound for its traffic with earlier slots, and for that of all later ones.
    onward: Vec<Score>,
}

impl<'a> Search<'a> {
    fn new(
        problem: &'a Problem,
        peers: &'a [Vec<(usize, Time)>],
        targets: Groups,
        taken: Vec<usize>,
    ) -> Self {
        let between = Matrix::new(targets.len(), |a, b| {
            let costs =
                targets[a].iter().flat_map(|x| targets[b].iter().map(|y| problem.cost.at(*x, *y)));
            costs.min().unwrap_or(0)
        });
        let others = (0..targets.len()).flat_map(|a| &between.row(a)[..a]).min();
        let cheapest: Time =
            if problem.is_shared() { 0 } else { others.copied().unwrap_or(0).into() };
        let mut onward = vec![Score::default(); peers.len() + 1];
        for slot in (0..peers.len()).rev() {
            let earlier = peers[slot].iter().filter(|(peer, _)| *peer < slot);
            onward[slot] =
                earlier.fold(onward[slot + 1], |sum, (_, bytes)| sum.with(bytes * cheapest));
        }
        let mut load = vec![0; targets.len()];
        taken.iter().for_each(|target| load[*target] += 1);
        let (twin, best) = (Vec::new(), Score::default());
        let least_distance = 0;
        Self { problem, peers, targets, between, twin, taken, load, best, least_distance, onward }
    }

    /// The fewest and the most slots that a target may have.
    fn limits(&self, target: usize) -> (usize, usize) {
        if self.problem.slots[0].size == 1 { self.problem.load(target) } else { (1, 1) }
    }

    fn distance(&self, row: usize, target: usize) -> Cost {
        self.targets[target].iter().map(|gpu| self.problem.distance[row][*gpu]).sum()
    }

    /// Adds a slot's distance, and its traffic with those of its peers that count.
    fn add(&self, mut score: Score, slot: usize, counts: impl Fn(usize) -> bool) -> Score {
        let costs = self.between.row(self.taken[slot]);
        score.distance += self.distance(self.problem.slots[slot].row, self.taken[slot]);
        let peers = self.peers[slot].iter().filter(|(peer, _)| counts(*peer));
        peers.fold(score, |sum, (peer, bytes)| {
            sum.with(bytes * Time::from(costs[self.taken[*peer]]))
        })
    }

    fn score(&self) -> Score {
        (0..self.taken.len())
            .fold(Score::default(), |sum, slot| self.add(sum, slot, |peer| peer < slot))
    }

    fn record(&self, groups: &mut Groups) {
        *groups = self.taken.iter().map(|target| self.targets[*target].clone()).collect();
    }

    /// Whether no plan beats the best, if the slots before `slot` come to this score.
    fn is_beyond_improving(&self, slot: usize, so_far: Score) -> bool {
        let rest = self.onward[slot];
        let bound = Score {
            slowest: so_far.slowest.max(rest.slowest),
            total: so_far.total + rest.total,
            distance: so_far.distance.max(self.least_distance),
        };
        bound >= self.best
    }

    /// First lets the slowest pairs gain at any price, and then all the others that can.
    fn exchange(&mut self, work: &Work) {
        let before = (self.taken.clone(), self.load.clone());
        while matches!(self.pass(0, work), Ok(true)) {}
        if self.score() > self.best {
            (self.taken, self.load) = before;
        }
        work.allow(EXCHANGE_STEPS);
        let slowest = self.score().slowest;
        while matches!(self.pass(slowest, work), Ok(true)) {}
        self.best = self.score();
    }

    /// Tries each exchange and each move to a target with room. Times up to `tolerated` tie as
    /// slowest.
    fn pass(&mut self, tolerated: Time, work: &Work) -> Result<bool, Exhausted> {
        let local = |search: &Self, a: usize, b: usize| {
            let first = search.add(Score { slowest: tolerated, ..Score::default() }, a, |_| true);
            if a == b { first } else { search.add(first, b, |peer| peer != a) }
        };
        let mut better = false;
        for a in 0..self.taken.len() {
            work.spend((a + self.targets.len()) * 4 * (1 + self.peers[a].len()))?;
            for b in 0..a {
                let (x, y) = (self.taken[a], self.taken[b]);
                if x != y && self.targets[x].len() == self.targets[y].len() {
                    let before = local(self, a, b);
                    self.taken.swap(a, b);
                    if local(self, a, b) < before { better = true } else { self.taken.swap(a, b) }
                }
            }
            for target in 0..self.targets.len() {
                let own = self.taken[a];
                if self.load[target] < self.limits(target).1 && self.load[own] > self.limits(own).0
                {
                    let before = local(self, a, a);
                    self.taken[a] = target;
                    if local(self, a, a) < before {
                        self.load[own] -= 1;
                        self.load[target] += 1;
                        better = true;
                    } else {
                        self.taken[a] = own;
                    }
                }
            }
        }
        Ok(better)
    }

    /// Records each plan that beats the best so far.
    fn run(&mut self, work: &Work, groups: &mut Groups) -> Result<(), Exhausted> {
        let rows = 0..self.problem.distance.len();
        let sorts = twins(&self.between, |a, b| {
            (self.targets[a].len(), self.limits(a)) == (self.targets[b].len(), self.limits(b))
                && rows.clone().all(|row| self.distance(row, a) == self.distance(row, b))
        });
        let earlier =
            |target: usize| sorts.of[..target].iter().rposition(|of| *of == sorts.of[target]);
        self.twin = (0..self.targets.len()).map(earlier).collect();
        self.load.fill(0);
        let owed = (0..self.targets.len()).map(|target| self.limits(target).0).sum();
        self.assign(0, Score::default(), owed, work, groups)
    }

    /// Fills the slots from `slot` on. `owed` is how many of them the targets' least loads still
    /// need.
    fn assign(
        &mut self,
        slot: usize,
        so_far: Score,
        owed: usize,
        work: &Work,
        groups: &mut Groups,
    ) -> Result<(), Exhausted> {
        if owed > self.taken.len() - slot || self.is_beyond_improving(slot, so_far) {
            return Ok(());
        }
        if slot == self.taken.len() {
            self.best = so_far;
            self.record(groups);
            return Ok(());
        }
        work.spend(self.targets.len())?;
        for target in 0..self.targets.len() {
            let (load, (least, most)) = (self.load[target], self.limits(target));
            let mirrors = self.twin[target].is_some_and(|twin| self.load[twin] == load);
            if load == most
                || mirrors
                || self.targets[target].len() != self.problem.slots[slot].size
            {
                continue;
            }
            work.spend(2 + self.peers[slot].len())?;
            self.taken[slot] = target;
            self.load[target] += 1;
            let score = self.add(so_far, slot, |peer| peer < slot);
            self.assign(slot + 1, score, owed - usize::from(load < least), work, groups)?;
            self.load[target] -= 1;
        }
        Ok(())
    }
}
