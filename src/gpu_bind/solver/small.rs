//! All five criteria for at most eight GPUs, the usual node, by dynamic programming over subsets, as
//! in Held and Karp's algorithm. Each set of GPUs is a byte, and tables over all sets beat any
//! bound.

use super::memo::UNBOUNDED;
use super::{Groups, tolerated};
use crate::gpu_bind::problem::{Cost, Problem};

pub(super) const MOST_GPUS: usize = 8;
const SETS: usize = 1 << MOST_GPUS;

/// A cost for each GPU. The costs are whole numbers below 2^53, and so exact: they are floats
/// because every x86-64 takes the minimum of several floats at once, but not of integers.
type Lanes = [f64; MOST_GPUS];

/// A slot takes a group, after the earlier slots have used a set.
#[derive(Clone, Copy)]
struct Move {
    slot: u8,
    used: u8,
    group: u8,
}

impl Move {
    fn before(self) -> usize {
        self.used.into()
    }

    fn after(self) -> usize {
        (self.used | self.group).into()
    }
}

fn members(set: u8) -> impl Iterator<Item = usize> {
    let rest = |set: u8| (set != 0).then_some(set);
    std::iter::successors(rest(set), move |set| rest(set & (set - 1)))
        .map(|set| set.trailing_zeros() as usize)
}

/// For each set, the sum of its members' values.
fn sums(values: &[Cost]) -> [Cost; SETS] {
    let mut sums = [0; SETS];
    for (gpu, value) in values.iter().enumerate() {
        let (without, with) = sums.split_at_mut(1 << gpu);
        with.iter_mut().zip(without).for_each(|(with, without)| *with = *without + value);
    }
    sums
}

/// Solves a problem in which no GPU is shared.
pub(super) fn solve(problem: &Problem) -> Groups {
    let (mut moves, ends) = best_by_links(problem);
    let distances: Vec<_> = problem.distance.iter().map(|row| sums(row)).collect();
    keep_the_best(&mut moves, &ends, |step| {
        distances[problem.slots[usize::from(step.slot)].row][usize::from(step.group)]
    });
    Ring::new(problem, &moves).walk()
}

/// Every division of the GPUs that is best by criteria 1 and 2, in one order of its groups. Some
/// slot must take more than one GPU.
pub(super) fn best_divisions(problem: &Problem) -> Vec<Groups> {
    let mut partial: Vec<(u8, Vec<u8>)> = vec![(0, Vec::new())];
    let (moves, _) = best_by_links(problem);
    for slot_moves in moves.chunk_by(|a, b| a.slot == b.slot) {
        let mut longer = Vec::new();
        for (used, groups) in &partial {
            let in_order = |group: u8| {
                groups
                    .last()
                    .is_none_or(|last| last.count_ones() != group.count_ones() || *last < group)
            };
            for step in slot_moves.iter().filter(|step| step.used == *used && in_order(step.group))
            {
                longer.push((used | step.group, [groups, &[step.group][..]].concat()));
            }
        }
        partial = longer;
    }
    let listed = |groups: &[u8]| groups.iter().map(|group| members(*group).collect()).collect();
    partial.iter().map(|(_, groups)| listed(groups)).collect()
}

/// The moves that criteria 1 and 2 leave, and the sets in which a plan may end.
fn best_by_links(problem: &Problem) -> (Vec<Move>, Vec<u8>) {
    let mut links = [0; SETS];
    for gpu in 0..problem.gpus() {
        let attach = sums(&problem.cost.row(gpu)[..gpu]);
        (0..1 << gpu).for_each(|set| links[set | 1 << gpu] = links[set] + attach[set]);
    }
    let links = |step: Move| links[usize::from(step.group)];
    let (mut moves, ends) = all_moves(problem);

    if problem.slots[0].size > 1 {
        let factors: Vec<Cost> =
            problem.slots.iter().map(|slot| problem.mean_factor(slot.size)).collect();
        let mean = |step: Move| links(step) * factors[usize::from(step.slot)];
        let limit = tolerated(least_to_finish(&moves, &ends, |step, rest| rest.max(mean(step)))[0]);
        moves.retain(|step| mean(*step) <= limit);
        keep_the_best(&mut moves, &ends, links);
    }
    (moves, ends)
}

/// Every move, by slot, set used and lowest indices; and the sets in which a plan may end.
fn all_moves(problem: &Problem) -> (Vec<Move>, Vec<u8>) {
    let mut by_size = [const { Vec::new() }; MOST_GPUS + 1];
    for set in (0..=u8::MAX)
        .rev()
        .map(u8::reverse_bits)
        .filter(|set| usize::from(*set) >> problem.gpus() == 0)
    {
        by_size[set.count_ones() as usize].push(set);
    }
    let (mut moves, mut taken) = (Vec::with_capacity(1024), 0);
    for (slot, size) in (0..).zip(problem.slots.iter().map(|slot| slot.size)) {
        for &used in &by_size[taken] {
            let groups = by_size[size].iter().filter(|group| **group & used == 0);
            moves.extend(groups.map(|&group| Move { slot, used, group }));
        }
        taken += size;
    }
    let required =
        (0..problem.gpus()).fold(0, |set, gpu| set | u8::from(problem.required[gpu]) << gpu);
    (moves, by_size[taken].iter().copied().filter(|set| set & required == required).collect())
}

/// For each set used, the least value of finishing. `with` adds a move to the value of the rest.
fn least_to_finish(moves: &[Move], ends: &[u8], with: impl Fn(Move, Cost) -> Cost) -> [Cost; SETS] {
    let mut least = [UNBOUNDED; SETS];
    ends.iter().for_each(|end| least[usize::from(*end)] = 0);
    for step in moves.iter().rev() {
        least[step.before()] = least[step.before()].min(with(*step, least[step.after()]));
    }
    least
}

/// Drops the moves that are in no plan of the least total cost.
fn keep_the_best(moves: &mut Vec<Move>, ends: &[u8], cost: impl Fn(Move) -> Cost) {
    let least = least_to_finish(moves, ends, |step, rest| rest + cost(step));
    let mut reached = [false; SETS];
    reached[0] = true;
    moves.retain(|step| {
        let best =
            reached[step.before()] && least[step.before()] == cost(*step) + least[step.after()];
        reached[step.after()] |= best;
        best
    });
}

/// Criteria 4 and 5, over the moves that the others have left.
struct Ring<'a> {
    problem: &'a Problem,
    moves: &'a [Move],
    /// Where the moves from each set used start and end.
    from: [(usize, usize); SETS],
    /// For each move, the least cost of it and all later ones, but for its link to the previous
    /// slot. There is one for each GPU at which the first slot may close the ring.
    onward: Vec<Lanes>,
    /// The cost of the best pair from each set to each GPU, in a unit that outweighs criterion 5.
    nearest: [Lanes; SETS],
}

impl<'a> Ring<'a> {
    fn new(problem: &'a Problem, moves: &'a [Move]) -> Self {
        let onward = vec![Lanes::default(); moves.len()];
        let mut ring = Self {
            problem,
            moves,
            from: [(0, 0); SETS],
            onward,
            nearest: [[f64::INFINITY; MOST_GPUS]; SETS],
        };
        let (unit, siblings) = (problem.ring_unit(), sums(&problem.siblings));
        for gpu in 0..problem.gpus() {
            let costs = problem.cost.row(gpu);
            let lanes = std::array::from_fn(|other| {
                costs.get(other).map_or(0.0, |cost| (cost * unit) as f64)
            });
            (0..1 << gpu)
                .for_each(|set| ring.nearest[set | 1 << gpu] = least_of(ring.nearest[set], lanes));
        }
        for (at, step) in moves.iter().enumerate().rev() {
            let (start, end) = &mut ring.from[step.before()];
            (*start, *end) = (at, (at + 1).max(*end));

            let (slot, group) = (usize::from(step.slot), usize::from(step.group));
            let mut rest =
                [if slot + 1 == problem.slots.len() { 0.0 } else { f64::INFINITY }; MOST_GPUS];
            for (next, link) in ring.next(slot + 1, step.after(), step.group) {
                rest = least_of(rest, ring.onward[next].map(|cost| cost + link));
            }
            let (to_first, siblings) =
                (problem.slots[slot].to_first as f64, siblings[group] as f64);
            ring.onward[at] = std::array::from_fn(|gpu| {
                rest[gpu] + to_first * ring.nearest[group][gpu] + siblings
            });
        }
        ring
    }

    /// A slot's moves from a set used, each with the cost of its link to the previous group.
    fn next(&self, slot: usize, used: usize, previous: u8) -> impl Iterator<Item = (usize, f64)> {
        let (start, end) = self.from[used];
        let times = self.problem.slots.get(slot).map_or(0.0, |slot| slot.to_previous as f64);
        let link = move |group: u8| times * least_over(previous, &self.nearest[usize::from(group)]);
        (start..end).map(move |at| (at, if slot > 0 { link(self.moves[at].group) } else { 0.0 }))
    }

    fn walk(&self) -> Groups {
        let mut groups = Groups::with_capacity(self.problem.slots.len());
        let (mut used, mut first, mut previous) = (0, None, 0);
        loop {
            let whole = self.next(groups.len(), used, previous).map(|(at, link)| {
                let step = self.moves[at];
                (link + least_over(first.unwrap_or(step.group), &self.onward[at]), step)
            });
            let Some((_, step)) = whole.min_by(|a, b| a.0.total_cmp(&b.0)) else { return groups };
            groups.push(members(step.group).collect());
            (used, first, previous) = (step.after(), first.or(Some(step.group)), step.group);
        }
    }
}

/// Unlike [`f64::min`], this is one instruction.
fn lesser(a: f64, b: f64) -> f64 {
    if a < b { a } else { b }
}

fn least_of(a: Lanes, b: Lanes) -> Lanes {
    std::array::from_fn(|gpu| lesser(a[gpu], b[gpu]))
}

fn least_over(group: u8, lanes: &Lanes) -> f64 {
    members(group).fold(f64::INFINITY, |least, gpu| lesser(least, lanes[gpu]))
}
