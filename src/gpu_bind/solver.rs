//! The search for the best plan.
//!
//! This is lexicographic optimisation. The criteria are settled one after another, each by a
//! depth-first branch and bound with a transposition table (`memo`), and each search follows only
//! the moves that the earlier ones confirm as still leading to their optimum:
//!
//! | Criteria | Module | State |
//! |---|---|---|
//! | 1, 2 | `links` | free GPUs and tasks left, in no order; GPUs differ only by their links |
//! | 3 | `matching::distance` | the same, but GPUs and tasks also differ by their CPUs |
//! | 4, 5 | `matching::ring` | tasks in rank order, and the GPUs of the previous and the first |
//!
//! So the hardest part runs where symmetry is greatest, and ties are never listed. Where the work
//! limit ends a search, and for criterion 4 with many tasks, `local` improves a plan by exchanges.
//! Up to eight GPUs, `small` goes through the same stages with tables. Under `grid=`, `traffic`
//! rearranges the result.
//!
//! # An example
//!
//! Four tasks take two GPUs each of a DGX-1. Tasks 0 and 1 run on socket 0, beside GPUs 0 to 3, and
//! tasks 2 and 3 on socket 1. A pair costs 20,000 over two NVLinks, 40,000 over one, and 125,000
//! over PCIe. The double links form one cycle, 0-3-2-1-5-6-7-4-0.
//!
//! | Stage | Finds | Plans left of 2,520 |
//! |---|---|---|
//! | Criterion 1 | The worst pair can cost 20,000, so up to 23,000 ties. That leaves the two ways to take alternate links of the cycle, {03, 12, 56, 47} and {04, 15, 23, 67}, each in 24 orders | 48 |
//! | Criterion 2 | Both total 80,000 | 48 |
//! | Criterion 3 | 04 and 15 lie across the sockets. The distance is 0 only if tasks 0 and 1 share 03 and 12 | 4 |
//! | Criterion 4 | In the ring 03, 12, 56, 47 every hop has a double link, and so it has in 12, 03, 47, 56 | 2 |
//! | Criterion 5 | The lowest indices come first: 03, 12, 56, 47 | 1 |

mod classes;
mod groups;
mod levels;
mod links;
mod local;
mod matching;
mod memo;
mod small;
mod start;
pub(super) mod traffic;

use classes::Classes;
use levels::Levels;
use links::Links;
use matching::{Goal, Matching};

use super::problem::{Cost, Matrix, Problem};
use super::work::{Exhausted, Work};

/// The steps allowed to each search. Enough for any 16 GPUs.
const SEARCH_STEPS: usize = 60_000_000;
/// The steps allowed to local improvement, and to that of a plan which only criteria 4 and 5 can
/// fault.
const LOCAL_STEPS: usize = 20_000_000;
const RING_STEPS: usize = 1_000_000;
/// With more slots than this, criterion 4 is only improved locally.
const EXACT_RING: usize = 8;

/// The GPUs of each slot, rising.
pub(super) type Groups = Vec<Vec<usize>>;

pub(super) struct Solution {
    pub groups: Groups,
    /// Whether no plan is better by criteria 1 to 3.
    pub optimal: bool,
}

impl Solution {
    /// The GPUs of each task. Under `view=all` there may be fewer slots, and then they go round.
    pub(super) fn by_task(&self, tasks: usize) -> Vec<&[usize]> {
        self.groups.iter().map(Vec::as_slice).cycle().take(tasks).collect()
    }
}

/// Criterion 1: the greatest mean that ties with the least.
fn tolerated(worst: Cost) -> Cost {
    worst + (i128::from(worst) * 15 / 100) as Cost
}

/// Solves a problem that has a slot, a GPU, and room for what is required.
pub(super) fn solve(problem: &Problem) -> Solution {
    let work = Work::new(SEARCH_STEPS);
    let many = problem.slots.len() > EXACT_RING;
    if many && problem.slots[0].size == 1 {
        let mut solution = start::nearest(problem, &work);
        local::improve(problem, &mut solution, 0, &Work::new(RING_STEPS));
        return solution;
    }
    if problem.is_shared() {
        return solve_shared(problem);
    }
    if problem.gpus() <= small::MOST_GPUS {
        return Solution { groups: small::solve(problem), optimal: true };
    }
    search(problem, &work)
        .unwrap_or_else(|Exhausted| local::rescue(problem, &Work::new(LOCAL_STEPS)))
}

/// Runs the searches in turn. Fails if the work runs out before any plan is known.
fn search(problem: &Problem, work: &Work) -> Result<Solution, Exhausted> {
    let by_links = Classes::new(problem, |gpu| usize::from(problem.required[gpu]));
    let mut levels = Levels::new(&by_links);
    let floors = levels.floors(&by_links, problem.slots[0].size);
    let links = Links::settle(problem, &by_links, (levels, &floors), work)?;
    let worst = links.tolerated;
    let columns = problem.columns();
    let classes = Classes::new(problem, |gpu| columns.of[gpu]);
    let mut matching = Matching::new(problem, &classes, &columns, links, work)?;

    let mut reached = Goal::Links;
    let goals = [Goal::Distance, Goal::Ring];
    for goal in &goals[..if problem.slots.len() > EXACT_RING { 1 } else { 2 }] {
        work.allow(SEARCH_STEPS);
        if matching.settle(*goal).is_err() {
            break;
        }
        reached = *goal;
    }
    work.allow(SEARCH_STEPS);
    let mut solution =
        Solution { groups: matching.walk(reached)?, optimal: reached != Goal::Links };
    if reached != Goal::Ring {
        let steps = if solution.optimal { RING_STEPS } else { LOCAL_STEPS };
        local::improve(problem, &mut solution, worst, &Work::new(steps));
    }
    Ok(solution)
}

/// Solves for a few slots on fewer GPUs, as if each GPU were as many as the slots it may serve.
fn solve_shared(problem: &Problem) -> Solution {
    let (least, most) = problem.load(0);
    let copies = 0..problem.gpus() * most;
    let spread = |row: &Vec<Cost>| copies.clone().map(|copy| row[copy / most]).collect();
    let mut solution = solve(&Problem {
        cost: Matrix::new(copies.len(), |a, b| problem.cost.at(a / most, b / most)),
        required: copies.clone().map(|copy| least < most && copy % most < least).collect(),
        siblings: spread(&problem.siblings),
        distance: problem.distance.iter().map(spread).collect(),
        slots: problem.slots.clone(),
    });
    solution.groups.iter_mut().flatten().for_each(|copy| *copy /= most);
    solution
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::sample::select;

    use super::*;
    use crate::gpu_bind::problem::Slot;
    use crate::gpu_bind::split::even_shares;

    prop_compose! {
        /// Eight GPUs of a few sorts, so that there are classes and orbits, and any ring.
        fn problems()(
            sorts in prop_oneof![vec(0..3usize, 8), vec(0..8usize, 8), Just(vec![0, 0, 1, 1, 2, 2, 3, 3])],
            costs in prop_oneof![vec(select(&[20, 22, 100][..]), 64), vec(select(&[5, 10, 11, 20, 22][..]), 64)],
            mesh in any::<bool>(),
            distances in vec(vec(0..3 as Cost, 8), 1..4),
            slots in vec((0..12usize, select(&[1, 1, 1, 1, 1, 1, 1, 0][..])), 1..=8),
            each in 0..4usize,
            required in vec(prop::bool::weighted(0.1), 8),
        ) -> Problem {
            let sizes = if each * slots.len() > 8 || each == 0 { even_shares(8, slots.len()) } else { vec![each; slots.len()] };
            let taken: usize = sizes.iter().sum();
            let cost = |a: usize, b: usize| match (sorts[a].min(sorts[b]), sorts[a].max(sorts[b])) {
                _ if a == b => 0,
                (x, y) if mesh => if x == y { 5 } else { 20 },
                (x, y) => costs[8 * x + y],
            };
            let slot = |at: usize| Slot {
                size: sizes[at],
                row: slots[at].0 % distances.len(),
                to_previous: if at > 0 { slots[at].1 } else { 0 },
                to_first: if at > 0 && at + 1 == slots.len() { slots[0].1 } else { 0 },
            };
            let spare = taken < 8;
            Problem {
                cost: Matrix::new(8, cost),
                required: (0..8).map(|gpu| spare && required[gpu] && required[..gpu].iter().filter(|it| **it).count() < taken).collect(),
                siblings: sorts.iter().map(|sort| Cost::from(spare && *sort == 0)).collect(),
                distance: distances.iter().map(|row| sorts.iter().map(|sort| row[sort / 2]).collect()).collect(),
                slots: (0..slots.len()).map(slot).collect(),
            }
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(1500))]

        /// The tables are held to brute force elsewhere, at sizes that never reach the search.
        #[test]
        fn the_search_and_the_tables_agree(problem in problems()) {
            let found = search(&problem, &Work::new(SEARCH_STEPS)).unwrap();
            prop_assert_eq!(found.groups, small::solve(&problem));
        }
    }
}
