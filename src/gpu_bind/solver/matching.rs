//! Which task gets which group, among the plans that are best by their links.

mod distance;
mod ring;

use super::Groups;
use super::classes::Classes;
use super::groups::{Enumerator, Pick, Sums, Wanted};
use super::levels::{Demand, Levels};
use super::links::Links;
use super::memo::{Memo, Query, UNBOUNDED, zobrist};
use crate::gpu_bind::problem::{Cost, Problem};
use crate::gpu_bind::split::{Kinds, classify};
use crate::gpu_bind::transport::{Column, Shipment};
use crate::gpu_bind::work::{Exhausted, Work};

/// How far down the criteria a plan is the best. Each goal keeps to the optimum of those before it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Goal {
    /// Criteria 1 and 2.
    Links,
    /// Criterion 3.
    Distance,
    /// Criterion 4, and the packages of criterion 5.
    Ring,
}

/// The slots that are still empty, and what they must add up to by each settled goal.
#[derive(Clone, Copy)]
struct Place {
    /// How many slots are filled.
    filled: usize,
    /// How many GPUs the others take.
    needed: usize,
    demand: Demand,
    links: Cost,
    distance: Cost,
    ring: Cost,
}

/// Slots of one size and the same distances.
struct Kind {
    size: usize,
    /// 0 for the larger size, 1 for the smaller.
    which: usize,
    /// What a GPU of each class adds to the distance, as its reduced cost in the transportation
    /// problem that ignores links. That is 0 for most good moves, and so shows a bad one at once.
    excess: Vec<Cost>,
    /// How many are empty.
    empty: usize,
}

/// Which groups a slot may take.
struct Choice<'m> {
    kind: usize,
    /// Whether it must take from the first class that has a free GPU.
    anchored: bool,
    /// The most that it may add to the distance.
    excess: Cost,
    /// The groups that set their classes apart from the rest of their orbits.
    marked: [&'m [Pick]; 2],
}

pub(super) struct Matching<'a> {
    problem: &'a Problem,
    classes: &'a Classes,
    levels: Levels,
    links: Links<'a>,
    work: &'a Work,
    kinds: Vec<Kind>,
    /// The kind of each slot.
    kind_of: Vec<usize>,
    /// For each class: the class in [`Self::links`] that it is part of, and what a GPU left idle
    /// adds to the distance.
    link_class: Vec<usize>,
    idle_excess: Vec<Cost>,
    /// The classes that may stay idle, and all classes, with their prices by criteria 3 and 5; the
    /// cheapest first.
    by_idle_excess: Vec<(Cost, usize)>,
    by_siblings: Vec<(Cost, usize)>,
    ring_unit: Cost,
    start: Place,
    /// The free GPUs of each class, which are always its highest.
    free: Vec<usize>,
    distance_memo: Memo,
    ring_memo: Memo,
    listers: Vec<Enumerator<'a>>,
}

impl<'a> Matching<'a> {
    pub(super) fn new(
        problem: &'a Problem,
        classes: &'a Classes,
        columns: &Kinds,
        links: Links<'a>,
        work: &'a Work,
    ) -> Result<Self, Exhausted> {
        let (slots, ideal) = (&problem.slots, ideal_distances(problem, columns, work)?);
        let samples = || classes.list.iter().map(|class| class.members[0]);
        let sorts = classify(slots.len(), |a, b| {
            (slots[a].size, slots[a].row) == (slots[b].size, slots[b].row)
        });
        let kinds = sorts.first.iter().map(|slot| slots[*slot]).map(|slot| Kind {
            size: slot.size,
            which: usize::from(slot.size < slots[0].size),
            excess: samples().map(|gpu| ideal.excess(slot.row, columns.of[gpu])).collect(),
            empty: 0,
        });
        let idle_excess: Vec<Cost> =
            samples().map(|gpu| ideal.idle_excess(columns.of[gpu])).collect();
        let mut by_idle_excess: Vec<_> = idle_excess.iter().copied().zip(0..).collect();
        by_idle_excess.retain(|(_, class): &(Cost, usize)| !classes.list[*class].required);
        by_idle_excess.sort();
        let mut by_siblings: Vec<_> = samples().map(|gpu| problem.siblings[gpu]).zip(0..).collect();
        by_siblings.sort();
        let (needed, demand) = (slots.iter().map(|slot| slot.size).sum(), links.demand);
        Ok(Self {
            problem,
            classes,
            levels: Levels::new(classes),
            kinds: kinds.collect(),
            kind_of: sorts.of,
            link_class: samples().map(|gpu| links.classes.of[gpu]).collect(),
            idle_excess,
            by_idle_excess,
            by_siblings,
            ring_unit: problem.ring_unit(),
            start: Place { filled: 0, needed, demand, links: links.total, distance: 0, ring: 0 },
            links,
            work,
            free: Vec::new(),
            distance_memo: Memo::default(),
            ring_memo: Memo::default(),
            listers: Vec::new(),
        })
    }

    /// Empties every slot. A search that ran out of work has left some filled.
    fn reset(&mut self) {
        self.free = self.classes.sizes();
        self.links.free = self.links.classes.sizes();
        self.kinds.iter_mut().for_each(|kind| kind.empty = 0);
        self.kind_of.iter().for_each(|kind| self.kinds[*kind].empty += 1);
    }

    /// Finds the optimum of a goal, once those before it are settled.
    pub(super) fn settle(&mut self, goal: Goal) -> Result<(), Exhausted> {
        self.reset();
        match goal {
            Goal::Links => {}
            Goal::Distance => self.start.distance = self.settle_distance()?,
            Goal::Ring => self.start.ring = self.settle_ring()?,
        }
        Ok(())
    }

    /// Of the plans that reach a settled goal, the one with the lowest indices.
    pub(super) fn walk(&mut self, goal: Goal) -> Result<Groups, Exhausted> {
        self.reset();
        let in_order = self.classes.are_in_order();
        let (mut groups, mut taken) = (Groups::new(), Vec::<Vec<Pick>>::new());
        let mut place = self.start;
        while let Some(&kind) = self.kind_of.get(place.filled) {
            let ends = [taken.last(), taken.first()].map(|end| end.map_or(&[][..], Vec::as_slice));
            let ends = if goal == Goal::Ring { self.neighbours(place, ends) } else { [&[][..]; 2] };
            let excess = if goal == Goal::Links { UNBOUNDED } else { place.distance };
            let mut best: Option<(Vec<usize>, Vec<Pick>, Place)> = None;
            let choice = Choice { kind, anchored: false, excess, marked: ends };
            self.each_move(place, choice, |matching, picks, mut next| {
                let gpus = matching.gpus_just_taken(picks);
                let reaches = best.as_ref().is_none_or(|(lowest, ..)| gpus < *lowest)
                    && match goal {
                        Goal::Links => matching.links.fits(next.demand, next.links)?,
                        Goal::Distance => matching.keeps_distance(next)?,
                        Goal::Ring => {
                            next.ring -= matching.ring_cost(place, ends, picks);
                            let ends = ring::ends_after(place, ends, picks);
                            matching.least_ring(next, ends, Query::within(next.ring))?.is_some()
                        }
                    };
                if reaches {
                    best = Some((gpus, picks.to_vec(), next));
                }
                Ok((best.is_none() || !in_order).then_some(excess))
            })?;
            let (gpus, picks, next) = best.ok_or(Exhausted)?;
            self.fill(kind, &picks);
            groups.push(gpus);
            taken.push(picks);
            place = next;
        }
        Ok(groups)
    }

    fn gpus_just_taken(&self, picks: &[Pick]) -> Vec<usize> {
        let mut gpus = Vec::new();
        for pick in picks {
            let members = &self.classes.list[pick.class].members;
            let end = members.len() - self.free[pick.class];
            gpus.extend_from_slice(&members[end - pick.count..end]);
        }
        gpus.sort();
        gpus
    }

    /// Fills a slot in each way that may keep to the best links. `visitor` answers with the new
    /// limit on the excess, or `None` to stop.
    fn each_move(
        &mut self,
        place: Place,
        Choice { kind, anchored, excess, marked }: Choice<'_>,
        mut visitor: impl FnMut(&mut Self, &[Pick], Place) -> Result<Option<Cost>, Exhausted>,
    ) -> Result<(), Exhausted> {
        let Kind { size, which, .. } = self.kinds[kind];
        let demand = if size > 1 { place.demand.less(which) } else { place.demand };
        let links = self.links.cap(which).min(place.links - self.links.total_bound(demand));
        let needed = place.needed - size;

        let spare = self.listers.pop();
        let mut enumerator =
            spare.unwrap_or_else(|| Enumerator::new(self.classes, self.links.floors, self.work));
        enumerator.stock(
            &self.free,
            |class| mark(marked, class),
            |class| self.kinds[kind].excess[class],
        );
        let wanted = Wanted { size, later: needed, anchored, limits: Sums { links, excess } };
        enumerator.list(wanted, &mut |picks, sums| {
            let next = Place {
                filled: place.filled + 1,
                needed,
                demand,
                links: place.links - sums.links,
                distance: place.distance - sums.excess,
                ring: place.ring,
            };
            self.fill(kind, picks);
            let excess = visitor(self, picks, next)?;
            self.kinds[kind].empty += 1;
            picks.iter().for_each(|pick| self.put_back(*pick));
            Ok(excess.map(|excess| Sums { links, excess }))
        })?;
        self.listers.push(enumerator);
        Ok(())
    }

    /// What is free of the first class that has any, and its excess, if the empty slots can do
    /// without.
    fn first_to_idle(&self, place: Place) -> Option<(Pick, Cost)> {
        let class = self.free.iter().position(|free| *free > 0)?;
        let (count, others) = (self.free[class], self.free[class + 1..].iter().sum::<usize>());
        let spare = others >= place.needed && !self.classes.list[class].required;
        spare.then(|| (Pick { class, count }, count as Cost * self.idle_excess[class]))
    }

    fn fill(&mut self, kind: usize, picks: &[Pick]) {
        self.kinds[kind].empty -= 1;
        picks.iter().for_each(|pick| self.take(*pick));
    }

    fn take(&mut self, Pick { class, count }: Pick) {
        self.free[class] -= count;
        self.links.free[self.link_class[class]] -= count;
    }

    fn put_back(&mut self, Pick { class, count }: Pick) {
        self.free[class] += count;
        self.links.free[self.link_class[class]] += count;
    }

    /// A class's part in the key of a state.
    fn key_part(&self, class: usize, mark: usize) -> u64 {
        zobrist([mark, self.classes.list[class].orbit, self.free[class]])
    }

    fn free_key(&self) -> u64 {
        (0..self.free.len()).map(|class| self.key_part(class, 0)).fold(0, u64::wrapping_add)
    }

    /// The price of the first `count` free GPUs of some classes.
    fn cheapest(&self, prices: &[(Cost, usize)], mut count: usize) -> Cost {
        let mut sum = 0;
        for (price, class) in prices {
            if count == 0 {
                break;
            }
            let here = self.free[*class].min(count);
            sum += here as Cost * price;
            count -= here;
        }
        sum
    }
}

/// In which of two groups a class has a part, as two bits.
fn mark(groups: [&[Pick]; 2], class: usize) -> usize {
    let [low, high] = groups.map(|group| group.iter().any(|pick| pick.class == class));
    usize::from(low) + 2 * usize::from(high)
}

/// The least distances if links did not matter.
fn ideal_distances(problem: &Problem, columns: &Kinds, work: &Work) -> Result<Shipment, Exhausted> {
    let mut supply = vec![0; problem.distance.len()];
    problem.slots.iter().for_each(|slot| supply[slot.row] += slot.size);
    let empty = |gpu: &usize| Column { room: 0, required: problem.required[*gpu] };
    let mut rooms: Vec<Column> = columns.first.iter().map(empty).collect();
    columns.of.iter().for_each(|column| rooms[*column].room += 1);
    let distance = |row: usize, column: usize| problem.distance[row][columns.first[column]];
    Some(Shipment::solve(&supply, &rooms, distance, work))
        .filter(|ideal| ideal.exact)
        .ok_or(Exhausted)
}
