//! Criterion 4 and the packages of criterion 5. Slots are filled in rank order.

use super::{Choice, Matching, Place, mark};
use crate::gpu_bind::problem::{Cost, Slot, pairs};
use crate::gpu_bind::solver::groups::Pick;
use crate::gpu_bind::solver::levels::Chain;
use crate::gpu_bind::solver::memo::{Query, Visit, least_from, zobrist};
use crate::gpu_bind::work::Exhausted;

/// The groups of the previous slot and of the first.
type Ends<'a> = [&'a [Pick]; 2];

/// The ends once the next slot has taken a group.
pub(super) fn ends_after<'a>(place: Place, [_, first]: Ends<'a>, group: &'a [Pick]) -> Ends<'a> {
    [group, if place.filled == 0 { group } else { first }]
}

impl Matching<'_> {
    pub(super) fn settle_ring(&mut self) -> Result<Cost, Exhausted> {
        let low = self.ring_bound(self.start, [&[]; 2]);
        least_from(low, |query| self.least_ring(self.start, [&[]; 2], query))
    }

    /// Those of the ends that an empty slot is a neighbour of.
    pub(super) fn neighbours<'e>(&self, place: Place, [previous, first]: Ends<'e>) -> Ends<'e> {
        let empty = &self.problem.slots[place.filled..];
        let follows = empty.first().is_some_and(|slot| slot.to_previous > 0);
        let closes = empty.iter().any(|slot| slot.to_first > 0);
        [if follows { previous } else { &[] }, if closes { first } else { &[] }]
    }

    /// The least cost of the empty slots, if they can keep to the best links and distance.
    pub(super) fn least_ring(
        &mut self,
        place: Place,
        ends: Ends<'_>,
        query: Query,
    ) -> Result<Option<Cost>, Exhausted> {
        self.work.spend(16 + self.free.len())?;
        // Most moves fail this, and it is the cheapest test.
        if !self.links.fits(place.demand, place.links)? {
            return Ok(None);
        }
        let ends = self.neighbours(place, ends);
        let marks = ends
            .into_iter()
            .flatten()
            .map(|pick| self.key_part(pick.class, mark(ends, pick.class)));
        let key = marks.fold(self.free_key() ^ zobrist([4, place.filled, 0]), u64::wrapping_add);
        let known = self.ring_memo.recall(key);
        let mut visit = Visit::new(key, known, query, || self.ring_bound(place, ends));
        // The memo speaks only of places that the earlier goals allow.
        if visit.is_hopeless() || !self.keeps_distance(place)? {
            return Ok(None);
        }
        match self.kind_of.get(place.filled) {
            None => visit.found(0),
            Some(&kind) if visit.is_open() => {
                let anchored = place.filled == 0 && self.turns_freely();
                let choice = Choice { kind, anchored, excess: place.distance, marked: ends };
                let later = self.plain_links(place.filled + 1) * self.ring_unit;
                self.each_move(place, choice, |matching, group, next| {
                    let cost = matching.ring_cost(place, ends, group);
                    if cost + later <= visit.query.most {
                        let ends = ends_after(place, ends, group);
                        let rest = matching.least_ring(next, ends, visit.query.after(cost))?;
                        rest.inspect(|rest| visit.found(cost + rest));
                    }
                    Ok(visit.is_open().then_some(place.distance))
                })?;
                if anchored
                    && visit.is_open()
                    && let Some((idle, excess)) = self.first_to_idle(place)
                {
                    let next = Place { distance: place.distance - excess, ..place };
                    self.take(idle);
                    self.least_ring(next, ends, visit.query)?.inspect(|cost| visit.found(*cost));
                    self.put_back(idle);
                }
            }
            Some(_) => {}
        }
        Ok(self.ring_memo.close(visit))
    }

    /// Whether the slots are a ring of equals, so that any one may be called the first.
    fn turns_freely(&self) -> bool {
        let slots = &self.problem.slots;
        let even = |(at, slot): (usize, &Slot)| {
            (slot.to_previous, slot.to_first)
                == (Cost::from(at > 0), Cost::from(at + 1 == slots.len()))
        };
        self.kinds.len() == 1 && slots.iter().enumerate().all(even)
    }

    /// What a group adds in the next slot.
    pub(super) fn ring_cost(
        &self,
        place: Place,
        [previous, first]: Ends<'_>,
        group: &[Pick],
    ) -> Cost {
        let best_pair = |end: &[Pick]| {
            let costs = end
                .iter()
                .flat_map(|a| group.iter().map(|b| self.classes.cost.at(a.class, b.class)));
            costs.min().unwrap_or(0)
        };
        let slot = self.problem.slots[place.filled];
        let ring = slot.to_previous * best_pair(previous) + slot.to_first * best_pair(first);
        let siblings = |pick: &Pick| {
            self.problem.siblings[self.classes.list[pick.class].members[0]] * pick.count as Cost
        };
        ring * self.ring_unit + group.iter().map(siblings).sum::<Cost>()
    }

    /// What the links of the slots from one on would cost if all were the cheapest pair.
    fn plain_links(&self, from: usize) -> Cost {
        let links = self.problem.slots[from..].iter().map(|slot| slot.to_previous + slot.to_first);
        links.sum::<Cost>() * self.levels.base
    }

    /// A cost that the empty slots cannot beat.
    fn ring_bound(&mut self, place: Place, ends: Ends<'_>) -> Cost {
        let slots = &self.problem.slots;
        let mut ring = self.plain_links(place.filled);
        let unbroken = slots[place.filled.max(1)..].iter().all(|slot| slot.to_previous > 0);
        if unbroken && let Some(last) = slots[place.filled..].last() {
            _ = self.work.spend(self.levels.steps());
            let [from, to] = ends.map(|end| end.first().map(|pick| pick.class));
            let closes = last.to_first > 0;
            let (to, spanned) = (if closes { to } else { None }, self.spanned());
            let chain = Chain { gpus: place.needed, from, closes, to, spanned };
            ring += self.levels.hops(self.classes, &self.free, &chain);
        }
        ring * self.ring_unit + self.cheapest(&self.by_siblings, place.needed)
    }

    /// The dearest level that criterion 1 lets a task span: one GPU is then across it from the
    /// rest.
    fn spanned(&self) -> Cost {
        let sizes =
            self.start.demand.0.into_iter().enumerate().filter(|(_, (_, count))| *count > 0);
        let dearest = sizes.map(|(which, (size, _))| {
            (self.links.cap(which) - pairs(size - 1) * self.levels.base) / (size as Cost - 1)
        });
        dearest.max().unwrap_or(0)
    }
}
