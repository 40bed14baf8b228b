//! Local search: pairwise exchanges and 2-opt reversals, each better by the criteria in their order.

use super::{Groups, Solution, start, tolerated};
use crate::gpu_bind::problem::{Cost, Problem};
use crate::gpu_bind::work::{Exhausted, Work};

/// A plan for a problem that was too much for the search.
pub(super) fn rescue(problem: &Problem, work: &Work) -> Solution {
    let mut solution = Solution { groups: start::greedy(problem), optimal: false };
    // With no mean tolerated, the worst tasks are improved first.
    let worst = improve(problem, &mut solution, 0, work);
    improve(problem, &mut solution, tolerated(worst), work);
    solution
}

/// Improves a plan until no change does, or the work runs out, and gives its worst mean.
/// Means up to `tolerated` tie by criterion 1.
pub(super) fn improve(
    problem: &Problem,
    solution: &mut Solution,
    tolerated: Cost,
    work: &Work,
) -> Cost {
    let mut load = vec![0; problem.gpus()];
    solution.groups.iter().flatten().for_each(|gpu| load[*gpu] += 1);
    let within = |group: &Vec<usize>| {
        group.iter().map(|gpu| attachment(problem, group, *gpu)).sum::<Cost>() / 2
    };
    let slots = 0..problem.slots.len();
    let mut search = LocalSearch {
        problem,
        work,
        tolerated,
        load,
        links: solution.groups.iter().map(within).collect(),
        factors: problem.slots.iter().map(|slot| problem.mean_factor(slot.size)).collect(),
        closers: slots.clone().filter(|slot| problem.slots[*slot].to_first > 0).collect(),
        groups: &mut solution.groups,
    };
    while matches!(search.pass(), Ok(true)) {}
    let worst = slots.map(|slot| search.links[slot] * search.factors[slot]).max();
    solution.groups.iter_mut().for_each(|group| group.sort());
    worst.unwrap_or(0)
}

/// The cost from a GPU to those of a group.
fn attachment(problem: &Problem, group: &[usize], gpu: usize) -> Cost {
    let costs = problem.cost.row(gpu);
    group.iter().map(|other| costs[*other]).sum()
}

struct LocalSearch<'a> {
    problem: &'a Problem,
    work: &'a Work,
    tolerated: Cost,
    groups: &'a mut Groups,
    /// The total pair cost of each slot, and the factor that makes it a mean.
    links: Vec<Cost>,
    factors: Vec<Cost>,
    /// How many slots each GPU serves.
    load: Vec<usize>,
    /// The slots that are joined to the first from afar.
    closers: Vec<usize>,
}

impl LocalSearch<'_> {
    /// Tries every change once, and says whether any was kept.
    fn pass(&mut self) -> Result<bool, Exhausted> {
        let slots = self.groups.len();
        // Among thousands of tasks on a few GPUs, only those at the end of a run can gain.
        let shared = self.problem.is_shared();
        let restless: Vec<bool> =
            (0..slots).map(|slot| !shared || self.ring(slot, slot) > 0).collect();
        let mut better = false;
        for a in (0..slots).filter(|slot| restless[*slot]) {
            let size = self.groups[a].len();
            self.work.spend((self.problem.gpus() + slots) * (2 + size * size))?;
            for at in 0..size {
                for gpu in 0..self.problem.gpus() {
                    better |= self.replace(a, at, gpu);
                }
            }
            for b in (0..slots).filter(|b| *b > a || !restless[*b]) {
                if size > 1 {
                    better |= self.swap_groups(a, b);
                }
                for at_a in 0..size {
                    for at_b in 0..self.groups[b].len() {
                        better |= self.exchange((a, at_a), (b, at_b));
                    }
                }
            }
            better |= self.reverse_from(a);
        }
        Ok(better)
    }

    fn distance(&self, slot: usize, gpu: usize) -> Cost {
        self.problem.distance[self.problem.slots[slot].row][gpu]
    }

    /// A slot's total pair cost with one GPU in the place of another.
    fn links_with(&self, slot: usize, out: usize, gpu: usize) -> Cost {
        let group = &self.groups[slot];
        let gained = attachment(self.problem, group, gpu) - self.problem.cost.at(out, gpu);
        self.links[slot] + gained - attachment(self.problem, group, out)
    }

    /// How criterion 1 sees a slot with this total.
    fn mean(&self, slot: usize, links: Cost) -> Cost {
        (links * self.factors[slot]).max(self.tolerated)
    }

    /// The cost of the best pair between two slots.
    fn between(&self, a: usize, b: usize) -> Cost {
        let mut least = Cost::MAX;
        for gpu in &self.groups[a] {
            let costs = self.problem.cost.row(*gpu);
            least = self.groups[b].iter().fold(least, |least, other| least.min(costs[*other]));
        }
        least
    }

    /// The cost by criterion 4 of the links that touch either of two slots.
    fn ring(&self, a: usize, b: usize) -> Cost {
        let (a, b) = (a.min(b), a.max(b));
        let link = |to: usize| match self.problem.slots.get(to) {
            Some(slot) if slot.to_previous > 0 => slot.to_previous * self.between(to - 1, to),
            _ => 0,
        };
        let mut sum = link(a) + link(a + 1);
        sum += if b > a + 1 { link(b) } else { 0 } + if b > a { link(b + 1) } else { 0 };
        for &slot in self.closers.iter().filter(|slot| a == 0 || **slot == a || **slot == b) {
            sum += self.problem.slots[slot].to_first * self.between(0, slot);
        }
        sum
    }

    /// Makes a change to two slots, and undoes it unless it is for the better. It adds `first` by
    /// criteria 1 to 3 and `last` by criterion 5. Making `change` again undoes it.
    fn attempt(
        &mut self,
        (a, b): (usize, usize),
        (first, last): ([Cost; 3], Cost),
        mut change: impl FnMut(&mut Groups),
    ) -> bool {
        if first > [0; 3] {
            return false;
        }
        let before = self.ring(a, b);
        change(self.groups);
        let better = first < [0; 3] || (self.ring(a, b) - before, last) < (0, 0);
        if !better {
            change(self.groups);
        }
        better
    }

    /// Gives a slot a GPU that has room, for one of its own.
    fn replace(&mut self, slot: usize, at: usize, gpu: usize) -> bool {
        let (problem, out) = (self.problem, self.groups[slot][at]);
        if gpu == out
            || self.load[gpu] >= problem.load(gpu).1
            || self.load[out] <= problem.load(out).0
        {
            return false;
        }
        let (old, new) = (self.links[slot], self.links_with(slot, out, gpu));
        let distance = self.distance(slot, gpu) - self.distance(slot, out);
        let first = [self.mean(slot, new) - self.mean(slot, old), new - old, distance];
        let mut held = gpu;
        let change = |groups: &mut Groups| std::mem::swap(&mut groups[slot][at], &mut held);
        let kept = self.attempt(
            (slot, slot),
            (first, problem.siblings[gpu] - problem.siblings[out]),
            change,
        );
        if kept {
            self.links[slot] = new;
            self.load[out] -= 1;
            self.load[gpu] += 1;
        }
        kept
    }

    /// Lets two slots exchange a GPU.
    fn exchange(&mut self, (a, at_a): (usize, usize), (b, at_b): (usize, usize)) -> bool {
        let (x, y) = (self.groups[a][at_a], self.groups[b][at_b]);
        if x == y {
            return false;
        }
        let (old_a, old_b) = (self.links[a], self.links[b]);
        let (new_a, new_b) = (self.links_with(a, x, y), self.links_with(b, y, x));
        let worse = |of_a, of_b| self.mean(a, of_a).max(self.mean(b, of_b));
        let first = [
            worse(new_a, new_b) - worse(old_a, old_b),
            new_a + new_b - old_a - old_b,
            self.distance(a, y) + self.distance(b, x) - self.distance(a, x) - self.distance(b, y),
        ];
        let kept = self.attempt((a, b), (first, 0), |groups| {
            (groups[a][at_a], groups[b][at_b]) = (groups[b][at_b], groups[a][at_a]);
        });
        if kept {
            (self.links[a], self.links[b]) = (new_a, new_b);
        }
        kept
    }

    /// Lets two slots exchange all their GPUs.
    fn swap_groups(&mut self, a: usize, b: usize) -> bool {
        if self.groups[a].len() != self.groups[b].len() {
            return false;
        }
        let moved = |from: usize, to: usize| -> Cost {
            self.groups[from]
                .iter()
                .map(|gpu| self.distance(to, *gpu) - self.distance(from, *gpu))
                .sum()
        };
        let kept = self
            .attempt((a, b), ([0, 0, moved(a, b) + moved(b, a)], 0), |groups| groups.swap(a, b));
        if kept {
            self.links.swap(a, b);
        }
        kept
    }

    /// Reverses runs of like slots that begin at `a`, which changes only the links at their ends.
    fn reverse_from(&mut self, a: usize) -> bool {
        let slots = &self.problem.slots;
        let mut better = false;
        for b in a + 1..slots.len() {
            let alike = (slots[b].size, slots[b].row) == (slots[a].size, slots[a].row);
            let even = slots[b].to_previous == slots[a + 1].to_previous;
            if !alike || !even || b > a + 1 && slots[b - 1].to_first > 0 {
                break;
            }
            let outer = |end: usize, other_end: usize| {
                let before =
                    if a > 0 { slots[a].to_previous * self.between(a - 1, end) } else { 0 };
                let after = slots
                    .get(b + 1)
                    .map_or(0, |next| next.to_previous * self.between(other_end, b + 1));
                let now = |slot| {
                    if slot == a {
                        end
                    } else if slot == b {
                        other_end
                    } else {
                        slot
                    }
                };
                let closing = self
                    .closers
                    .iter()
                    .map(|it| slots[*it].to_first * self.between(now(0), now(*it)));
                before + after + closing.sum::<Cost>()
            };
            if outer(b, a) < outer(a, b) {
                self.groups[a..=b].reverse();
                self.links[a..=b].reverse();
                better = true;
            }
        }
        better
    }
}
