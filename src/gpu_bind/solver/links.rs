//! Criteria 1 and 2: the worst task and the total, which depend on links alone.

use super::classes::Classes;
use super::groups::{Enumerator, Sums, Wanted};
use super::levels::{Demand, Levels};
use super::memo::{Memo, Query, UNBOUNDED, Visit, least_from, zobrist};
use super::tolerated;
use crate::gpu_bind::problem::{Cost, Problem, pairs};
use crate::gpu_bind::work::{Exhausted, Work};

/// What is being minimised.
#[derive(Clone, Copy, PartialEq)]
enum Measure {
    Worst,
    Total,
}

/// The search. Once settled, it says whether a partial plan can still reach the optimum.
pub(super) struct Links<'a> {
    pub classes: &'a Classes,
    pub floors: &'a [Cost],
    levels: Levels,
    work: &'a Work,
    /// The free GPUs of each class.
    pub free: Vec<usize>,
    /// All the tasks. Those of one GPU have no pair, and count for nothing here.
    pub demand: Demand,
    /// For each size of [`Self::demand`], the factor from a cost to a mean.
    factors: [Cost; 2],
    measure: Measure,
    /// The greatest mean that a task may have.
    pub tolerated: Cost,
    /// The least total of the plans that keep to that.
    pub total: Cost,
    memo: Memo,
    listers: Vec<Enumerator<'a>>,
}

impl<'a> Links<'a> {
    /// Finds the least worst mean, and then the least total.
    pub(super) fn settle(
        problem: &Problem,
        classes: &'a Classes,
        (levels, floors): (Levels, &'a [Cost]),
        work: &'a Work,
    ) -> Result<Self, Exhausted> {
        let large = problem.slots[0].size;
        let tasks =
            |size| problem.slots.iter().filter(|slot| size > 1 && slot.size == size).count();
        let demand = Demand([large, large - 1].map(|size| (size, tasks(size))));
        let mut links = Self {
            classes,
            floors,
            levels,
            work,
            free: classes.sizes(),
            demand,
            factors: demand.0.map(|(size, _)| problem.mean_factor(size)),
            measure: Measure::Worst,
            tolerated: UNBOUNDED,
            total: 0,
            memo: Memo::default(),
            listers: Vec::new(),
        };
        // The worst of one task is also the total, and so needs no search of its own.
        let alone = demand.0[0].1 + demand.0[1].1 == 1;
        if !alone {
            if links.settle_by_total()? {
                return Ok(links);
            }
            links.tolerated = tolerated(links.optimum()?);
        }
        (links.measure, links.memo) = (Measure::Total, Memo::default());
        links.total = links.optimum()?;
        if alone {
            links.tolerated = tolerated(links.total * links.factors[0]);
        }
        Ok(links)
    }

    /// Settles both criteria by the total alone, if no plan of the least total can fail criterion 1.
    /// That is often so where all pairs cost much the same, and just there the least worst mean is
    /// hard to prove.
    fn settle_by_total(&mut self) -> Result<bool, Exhausted> {
        let (least_worst, least_total) = (self.bound(self.demand), self.total_bound(self.demand));
        if self.greatest_mean(least_total) > tolerated(least_worst)
            || self.least(self.demand, Query::within(least_worst))?.is_some()
        {
            return Ok(false);
        }
        let of_worst = std::mem::take(&mut self.memo);
        self.measure = Measure::Total;
        self.total = self.optimum()?;
        let greatest = self.greatest_mean(self.total);

        let of_total = std::mem::replace(&mut self.memo, of_worst);
        self.measure = Measure::Worst;
        let would_not_tolerate = (i128::from(greatest) * 100 / 115) as Cost + 1;
        if self.least(self.demand, Query::within(would_not_tolerate))?.is_some() {
            return Ok(false);
        }
        (self.measure, self.memo, self.tolerated) = (Measure::Total, of_total, greatest);
        Ok(true)
    }

    /// A mean that no task exceeds in a plan of this total.
    fn greatest_mean(&mut self, total: Cost) -> Cost {
        let demand = self.demand;
        let sizes = (0..2).filter(|which| demand.0[*which].1 > 0);
        let means =
            sizes.map(|which| (total - self.total_bound(demand.less(which))) * self.factors[which]);
        means.max().unwrap_or(0)
    }

    fn optimum(&mut self) -> Result<Cost, Exhausted> {
        let low = self.bound(self.demand);
        least_from(low, |query| self.least(self.demand, query))
    }

    /// Whether the demand can be met from the free GPUs for a total of at most `budget`.
    pub(super) fn fits(&mut self, demand: Demand, budget: Cost) -> Result<bool, Exhausted> {
        Ok(self.least(demand, Query::within(budget))?.is_some())
    }

    /// The most that a task of the larger (0) or smaller (1) size may cost by criterion 1.
    pub(super) fn cap(&self, which: usize) -> Cost {
        self.tolerated / self.factors[which]
    }

    /// A total that no way to meet the demand can beat.
    pub(super) fn total_bound(&mut self, demand: Demand) -> Cost {
        // Running out is noticed at the next step.
        _ = self.work.spend(self.levels.steps() + demand.gpus());
        let floors = demand.0.iter().map(|(size, count)| self.floors[*size] * *count as Cost);
        self.levels.total(&self.free, demand).max(floors.sum())
    }

    fn bound(&mut self, demand: Demand) -> Cost {
        let total = self.total_bound(demand);
        let sizes = || (0..2).filter(|which| demand.0[*which].1 > 0);
        match (self.measure, sizes().next()) {
            (Measure::Worst, Some(first)) => {
                let scale = pairs(demand.0[first].0) * self.factors[first];
                let mean = i128::from(total) * i128::from(scale) / i128::from(demand.pairs());
                let floors =
                    sizes().map(|which| self.floors[demand.0[which].0] * self.factors[which]);
                floors.fold(mean as Cost, Cost::max)
            }
            _ => {
                let caps =
                    sizes().map(|which| self.cap(which).saturating_mul(demand.0[which].1 as Cost));
                if total > caps.fold(0, Cost::saturating_add) { UNBOUNDED } else { total }
            }
        }
    }

    fn least(&mut self, demand: Demand, query: Query) -> Result<Option<Cost>, Exhausted> {
        if demand.gpus() == 0 {
            return Ok((query.most >= 0).then_some(0));
        }
        self.work.spend(8 + self.free.len())?;
        if let Some(cost) = self.forced(demand) {
            return Ok((cost <= query.most).then_some(cost));
        }
        let stock = self.classes.list.iter().zip(&self.free).filter(|(_, free)| **free > 0);
        let key = stock
            .map(|(class, free)| zobrist([0, class.orbit, *free]))
            .fold(zobrist([1, demand.0[0].1, demand.0[1].1]), u64::wrapping_add);
        let known = self.memo.recall(key);
        let mut visit = Visit::new(key, known, query, || self.bound(demand));

        // Tasks have no order here, so the next one is whichever takes from the first free class.
        for which in 0..2 {
            if visit.is_open() && demand.0[which].1 > 0 {
                self.take_first(demand, which, &mut visit)?;
            }
        }
        if visit.is_open() {
            self.leave_first(demand, &mut visit)?;
        }
        Ok(self.memo.close(visit))
    }

    /// The measure of a last task that has to take all that is free.
    fn forced(&self, demand: Demand) -> Option<Cost> {
        let which = usize::from(demand.0[0].1 == 0);
        if demand.0[0].1 + demand.0[1].1 > 1 || self.free.iter().sum::<usize>() > demand.gpus() {
            return None;
        }
        let mut cost = 0;
        for (class, &count) in self.free.iter().enumerate().filter(|(_, count)| **count > 0) {
            let costs = self.classes.cost.row(class);
            let earlier =
                costs.iter().zip(&self.free[..class]).map(|(cost, free)| cost * *free as Cost);
            cost += count as Cost * earlier.sum::<Cost>() + pairs(count) * costs[class];
        }
        Some(match self.measure {
            Measure::Worst => cost * self.factors[which],
            Measure::Total if cost > self.cap(which) => UNBOUNDED,
            Measure::Total => cost,
        })
    }

    fn take_first(
        &mut self,
        demand: Demand,
        which: usize,
        visit: &mut Visit,
    ) -> Result<(), Exhausted> {
        let (rest, measure, factor) = (demand.less(which), self.measure, self.factors[which]);
        let others = if measure == Measure::Total { self.total_bound(rest) } else { 0 };
        let cap = self.cap(which);
        let limits = |visit: &Visit| match measure {
            Measure::Worst => Sums { links: visit.query.most.div_euclid(factor), excess: 0 },
            Measure::Total => Sums { links: cap.min(visit.query.most - others), excess: 0 },
        };
        let size = demand.0[which].0;
        let wanted = Wanted { size, later: rest.gpus(), anchored: true, limits: limits(visit) };

        let spare = self.listers.pop();
        let mut enumerator =
            spare.unwrap_or_else(|| Enumerator::new(self.classes, self.floors, self.work));
        enumerator.stock(&self.free, |_| 0, |_| 0);
        enumerator.list(wanted, &mut |picks, Sums { links: cost, .. }| {
            picks.iter().for_each(|pick| self.free[pick.class] -= pick.count);
            let whole = match measure {
                Measure::Worst => {
                    let enough = visit.query.enough.max(cost * factor);
                    let others = self.least(rest, Query { enough, ..visit.query })?;
                    others.map(|others| others.max(cost * factor))
                }
                Measure::Total => self.least(rest, visit.query.after(cost))?.map(|it| it + cost),
            };
            picks.iter().for_each(|pick| self.free[pick.class] += pick.count);
            whole.inspect(|whole| visit.found(*whole));
            Ok(visit.is_open().then(|| limits(visit)))
        })?;
        self.listers.push(enumerator);
        Ok(())
    }

    /// Tries the plans that leave the rest of the first free class unused.
    fn leave_first(&mut self, demand: Demand, visit: &mut Visit) -> Result<(), Exhausted> {
        let Some(class) = self.free.iter().position(|free| *free > 0) else { return Ok(()) };
        let others: usize = self.free[class + 1..].iter().sum();
        if others >= demand.gpus() && !self.classes.list[class].required {
            let left = std::mem::take(&mut self.free[class]);
            self.least(demand, visit.query)?.inspect(|cost| visit.found(*cost));
            self.free[class] = left;
        }
        Ok(())
    }
}
