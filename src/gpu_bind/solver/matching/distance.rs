//! Criterion 3. Slots of one kind have no order here, so the first free GPU picks the next slot.

use super::{Choice, Matching, Place};
use crate::gpu_bind::problem::Cost;
use crate::gpu_bind::solver::memo::{Query, Visit, least_from, zobrist};
use crate::gpu_bind::work::Exhausted;

impl Matching<'_> {
    pub(super) fn settle_distance(&mut self) -> Result<Cost, Exhausted> {
        least_from(0, |query| self.least_distance(self.start, query))
    }

    /// Whether the empty slots can be filled so that the plan is best by criteria 1 to 3.
    pub(super) fn keeps_distance(&mut self, place: Place) -> Result<bool, Exhausted> {
        Ok(self.least_distance(place, Query::within(place.distance))?.is_some())
    }

    /// The least distance of the empty slots, if they can keep to the best links.
    fn least_distance(&mut self, place: Place, query: Query) -> Result<Option<Cost>, Exhausted> {
        if !self.links.fits(place.demand, place.links)? {
            return Ok(None);
        }
        self.work.spend(16 + self.free.len() + self.kinds.len())?;
        let slots = self.kinds.iter().enumerate().map(|(at, kind)| zobrist([4, at, kind.empty]));
        let key = slots.fold(self.free_key(), u64::wrapping_add);
        let known = self.distance_memo.recall(key);
        let mut visit = Visit::new(key, known, query, || self.distance_bound(place));
        let first = self.free.iter().position(|free| *free > 0);
        let (Some(first), 1..) = (first, place.needed) else {
            visit.found(self.distance_bound(place));
            return Ok(self.distance_memo.close(visit));
        };

        for kind in 0..self.kinds.len() {
            let excess = visit.query.most;
            if visit.is_open()
                && self.kinds[kind].empty > 0
                && self.kinds[kind].excess[first] <= excess
            {
                let choice = Choice { kind, anchored: true, excess, marked: [&[]; 2] };
                self.each_move(place, choice, |matching, _, next| {
                    let cost = place.distance - next.distance;
                    let rest = matching.least_distance(next, visit.query.after(cost))?;
                    rest.inspect(|rest| visit.found(cost + rest));
                    Ok(visit.is_open().then_some(visit.query.most))
                })?;
            }
        }
        if visit.is_open()
            && let Some((idle, cost)) = self.first_to_idle(place)
        {
            self.take(idle);
            self.least_distance(place, visit.query.after(cost))?
                .inspect(|rest| visit.found(cost + rest));
            self.put_back(idle);
        }
        Ok(self.distance_memo.close(visit))
    }

    /// A distance that the empty slots cannot beat. With none, it is exact.
    fn distance_bound(&self, place: Place) -> Cost {
        // Running out is noticed at the next step.
        _ = self.work.spend(self.free.len() * self.kinds.len());
        let nearest = self.kinds.iter().filter(|kind| kind.empty > 0).map(|kind| {
            let excess = kind.excess.iter().zip(&self.free).filter(|(_, free)| **free > 0);
            excess.map(|(excess, _)| *excess).min().unwrap_or(0) * (kind.size * kind.empty) as Cost
        });
        let idle = self.free.iter().sum::<usize>() - place.needed;
        nearest.sum::<Cost>() + self.cheapest(&self.by_idle_excess, idle)
    }
}
