//! Choosing each task's NUMA nodes: bin packing with fragmentation, by branch and bound.
//!
//! The nearest allocation with no regard to spread comes first. It is usually as tight as any can
//! be, and then it is the answer. Otherwise a first search, blind to distance, finds the least
//! spread, and a second the least distance at that spread, bounded by the reduced costs of the
//! nearest allocation.
//!
//! For example, eight tasks of 7 cores on nodes of 16, 16, 16 and 8: seven tasks fit whole, but the
//! last would span four nodes. The first search finds that two nodes a task will do if three tasks
//! span, and the second picks those three and their nodes.

use super::allocation::{ANY_NODE, Allocation, Allocator, Nodes, Spread, members};
use super::fit::{first_fit, next_fit};
use crate::gpu_bind::problem::Cost;
use crate::gpu_bind::transport::Shipment;
use crate::gpu_bind::work::{Exhausted, Work};

/// The steps allowed to an allocation, after which the rest is allocated greedily.
const ALLOCATION_STEPS: usize = 20_000_000;
/// The steps allowed to each search.
const SEARCH_STEPS: usize = 1_000_000;
/// The most sets of nodes that are tried for a task.
const MOST_SETS: usize = 1024;
/// The searches recurse once for each task, so more than this are not searched.
const MOST_TASKS: usize = 512;

/// The best allocation found, and whether it is proven best. It is no worse than any within
/// `known`, the nodes that the tasks had.
pub(super) fn best(allocator: &Allocator<'_>, known: &[Nodes]) -> Option<(Allocation, bool)> {
    let allocate = |allowed: &[Nodes]| allocator.allocate(allowed, &Work::new(ALLOCATION_STEPS));
    let (nearest, prices) = allocate(&vec![ANY_NODE; allocator.needs.len()])?;
    let least = least_spread(allocator);
    if nearest.spread == least {
        return Some((nearest, prices.exact));
    }

    let floor = nearest.distance;
    let work = Work::new(SEARCH_STEPS);
    let mut search = Search::new(allocator, nearest, &prices, &work);
    for allowed in [&first_fit(allocator), known, &next_fit(allocator)] {
        if let Some((other, _)) = allocate(allowed) {
            search.offer(other);
        }
        if search.best.score() == (least, floor) {
            return Some((search.best, prices.exact));
        }
    }
    if allocator.needs.len() > MOST_TASKS || !prices.exact {
        return Some((search.best, false));
    }
    let tightest = search.tighten(least).is_ok();
    work.allow(SEARCH_STEPS);
    let nearest = search.bring_near().is_ok();
    Some((search.best, tightest && nearest && search.all_sets))
}

/// A spread that no allocation can beat.
fn least_spread(allocator: &Allocator<'_>) -> Spread {
    let mut rooms = allocator.pool.rooms();
    rooms.sort();
    let quotas = || allocator.needs.iter().map(|need| need.quota);
    let (mut missing, mut widest) = (quotas().max().unwrap_or(1), 0);
    for room in rooms.iter().rev() {
        widest += usize::from(missing > 0);
        missing = missing.saturating_sub(*room);
    }
    let small_enough = quotas().filter(|quota| Some(quota) <= rooms.last()).count();
    let smallest = quotas().min().unwrap_or(1);
    let whole = small_enough.min(rooms.iter().map(|room| room / smallest).sum());
    let spanning = allocator.needs.len() - whole;
    Spread { widest: widest.max(1 + usize::from(spanning > 0)), spanning }
}

/// What a search is after.
#[derive(Clone, Copy, PartialEq)]
enum Goal {
    /// Any allocation within the limit.
    Spread,
    /// The nearest allocation within the limit.
    Distance,
}

struct Search<'a> {
    allocator: &'a Allocator<'a>,
    prices: &'a Shipment,
    work: &'a Work,
    best: Allocation,
    /// The distance of the nearest allocation of all.
    floor: Cost,
    /// Whether no set of nodes was left untried for their number.
    all_sets: bool,

    goal: Goal,
    limit: Spread,
    /// For each kind of task, the sets of nodes that can hold it, each with the least that it adds
    /// to the floor, the cheapest first. The sets are places in `sets`.
    options: Vec<Vec<(Cost, usize)>>,
    sets: Vec<Nodes>,
    /// The tasks in the order of the search, those that are interchangeable side by side.
    order: Vec<usize>,
    /// For each depth, the least that the tasks from there on add to the floor, if each may span
    /// and if none may.
    onward: Vec<[Cost; 2]>,
    /// The nodes of each task so far, and the room left, where a task that spans is counted as
    /// taking one unit of each of its nodes.
    chosen: Vec<Nodes>,
    rooms: Vec<usize>,
    smallest: usize,
}

impl<'a> Search<'a> {
    fn new(
        allocator: &'a Allocator<'a>,
        nearest: Allocation,
        prices: &'a Shipment,
        work: &'a Work,
    ) -> Self {
        Self {
            allocator,
            prices,
            work,
            floor: nearest.distance,
            all_sets: true,
            goal: Goal::Spread,
            limit: nearest.spread,
            best: nearest,
            options: Vec::new(),
            sets: Vec::new(),
            order: Vec::new(),
            onward: Vec::new(),
            chosen: vec![0; allocator.needs.len()],
            rooms: Vec::new(),
            smallest: allocator.needs.iter().map(|need| need.quota).min().unwrap_or(1),
        }
    }

    fn offer(&mut self, allocation: Allocation) {
        if allocation.score() < self.best.score() {
            self.best = allocation;
        }
    }

    /// Tries each spread from `least` up to that of the best allocation. Fails if one was left
    /// undecided.
    fn tighten(&mut self, least: Spread) -> Result<(), Exhausted> {
        // An allocation can always be rearranged, with no wider task, so that fewer tasks span than
        // there are nodes: a cycle of tasks and nodes can be shifted until one of its amounts is
        // zero.
        let most_spanning = self.allocator.needs.len().min(self.allocator.pool.nodes.len() - 1);
        for widest in least.widest..=self.best.spread.widest {
            let fewest = least.spanning.max(usize::from(widest > 1));
            for spanning in fewest..=if widest > 1 { most_spanning } else { 0 } {
                let limit = Spread { widest, spanning };
                if limit >= self.best.spread {
                    return Ok(());
                }
                self.prepare(Goal::Spread, limit)?;
                self.choose(0, 0, spanning, 0)?;
            }
        }
        Ok(())
    }

    fn bring_near(&mut self) -> Result<(), Exhausted> {
        self.prepare(Goal::Distance, self.best.spread)?;
        self.exchange()?;
        self.choose(0, 0, self.limit.spanning, 0)
    }

    /// Lets tasks of one size exchange their nodes while that looks nearer, for a good first bound.
    fn exchange(&mut self) -> Result<(), Exhausted> {
        let (needs, mut nodes) = (self.allocator.needs, self.best.nodes.clone());
        let mut changed = true;
        while std::mem::take(&mut changed) {
            for a in 0..needs.len() {
                for b in (0..a).filter(|b| needs[*b].quota == needs[a].quota) {
                    let kinds = [a, b].map(|task| self.allocator.kinds.of[task]);
                    if nodes[a] == nodes[b] || kinds[0] == kinds[1] {
                        continue;
                    }
                    self.work.spend(8 * self.allocator.pool.groups.len())?;
                    let sum = |x, y| Some(self.excess(kinds[0], x)? + self.excess(kinds[1], y)?);
                    if sum(nodes[b], nodes[a]) < sum(nodes[a], nodes[b]) {
                        nodes.swap(a, b);
                        changed = true;
                    }
                }
            }
        }
        if let Some((allocation, _)) = self.allocator.allocate(&nodes, self.work) {
            self.offer(allocation);
        }
        Ok(())
    }

    /// The least that a task of a kind adds to the floor with a unit or more in each of some nodes,
    /// if they can hold it.
    fn excess(&self, kind: usize, nodes: Nodes) -> Option<Cost> {
        let pool = self.allocator.pool;
        let quota = self.allocator.needs[self.allocator.kinds.first[kind]].quota;
        let mut due = quota.checked_sub(nodes.count_ones() as usize)?;
        let (mut sum, mut offers) = (0, Vec::with_capacity(pool.groups.len()));
        for node in members(nodes) {
            let first = offers.len();
            let offer =
                |group: usize| (self.prices.excess(kind, group), pool.groups[group].units.len());
            offers.extend(pool.nodes[node].groups.clone().map(offer));
            let (price, units) = offers[first..].iter_mut().min()?;
            sum += *price;
            *units -= 1;
        }
        offers.sort();
        for (price, units) in offers {
            sum += price * units.min(due) as Cost;
            due -= units.min(due);
        }
        (due == 0).then_some(sum)
    }

    fn prepare(&mut self, goal: Goal, limit: Spread) -> Result<(), Exhausted> {
        let Allocator { pool, needs, kinds } = self.allocator;
        (self.goal, self.limit, self.rooms) = (goal, limit, self.allocator.pool.rooms());
        self.list_sets(limit.widest);
        self.work.spend(kinds.first.len() * self.sets.len() * (8 + pool.groups.len()))?;

        let options_of = |kind: usize| {
            let quota = needs[kinds.first[kind]].quota;
            let price = |nodes: Nodes| match goal {
                Goal::Spread => {
                    let room = members(nodes).map(|node| self.rooms[node]).sum();
                    (nodes.count_ones() as usize..=room).contains(&quota).then_some(0)
                }
                Goal::Distance => self.excess(kind, nodes),
            };
            let priced =
                self.sets.iter().enumerate().filter_map(|(at, set)| Some((price(*set)?, at)));
            let mut options: Vec<(Cost, usize)> = priced.collect();
            options.sort();
            options
        };
        self.options = (0..kinds.first.len()).map(options_of).collect();
        let mut order: Vec<(Cost, usize)> =
            (0..needs.len()).map(|task| (-(self.class(task) as Cost), task)).collect();
        order.sort();
        self.order = order.into_iter().map(|(_, task)| task).collect();

        self.onward = vec![[0; 2]; needs.len() + 1];
        for depth in (0..needs.len()).rev() {
            let options = &self.options[kinds.of[self.order[depth]]];
            let whole = options.iter().find(|(_, set)| self.sets[*set].is_power_of_two());
            let least =
                [options.first(), whole].map(|option| option.map_or(0, |(price, _)| *price));
            self.onward[depth] = [0, 1].map(|which| self.onward[depth + 1][which] + least[which]);
        }
        Ok(())
    }

    /// Lists the sets of up to so many nodes, the smaller first.
    fn list_sets(&mut self, widest: usize) {
        let count = self.allocator.pool.nodes.len();
        self.sets = (0..count).map(|node| 1 << node).collect();
        let mut next = 0;
        while let Some(&set) = self.sets.get(next)
            && (set.count_ones() as usize) < widest
        {
            if self.sets.len() > MOST_SETS {
                self.all_sets = false;
                return;
            }
            self.sets.extend((set.ilog2() as usize + 1..count).map(|node| set | 1 << node));
            next += 1;
        }
    }

    /// A number that is the same for tasks that the search cannot tell apart.
    fn class(&self, task: usize) -> usize {
        match self.goal {
            Goal::Spread => self.allocator.needs[task].quota,
            Goal::Distance => self.allocator.kinds.of[task],
        }
    }

    fn is_worthwhile(&self, excess: Cost) -> bool {
        match self.goal {
            Goal::Spread => self.best.spread > self.limit,
            Goal::Distance => self.floor + excess < self.best.distance,
        }
    }

    /// Chooses nodes for the tasks from `depth` on, of which `may_span` may span. `previous` is the
    /// option of the task before, and `excess` what the tasks so far add to the floor.
    fn choose(
        &mut self,
        depth: usize,
        previous: usize,
        may_span: usize,
        excess: Cost,
    ) -> Result<(), Exhausted> {
        let Some(&task) = self.order.get(depth) else { return self.finish() };
        self.work.spend(8 + 2 * self.rooms.len())?;
        let places: usize = self.rooms.iter().map(|room| room / self.smallest).sum();
        if places + may_span < self.order.len() - depth {
            return Ok(());
        }
        let (kind, quota) = (self.allocator.kinds.of[task], self.allocator.needs[task].quota);
        // Interchangeable tasks take their options in rising order.
        let follows = depth > 0 && self.class(self.order[depth - 1]) == self.class(task);
        for option in if follows { previous } else { 0 }..self.options[kind].len() {
            let (price, set) = self.options[kind][option];
            if !self.is_worthwhile(excess + price + self.onward[depth + 1][0]) {
                break;
            }
            self.work.spend(2)?;
            let nodes = self.sets[set];
            let spans = !nodes.is_power_of_two();
            let Some(may_span) = may_span.checked_sub(usize::from(spans)) else { continue };
            let (each, rest) = (if spans { 1 } else { quota }, usize::from(may_span == 0));
            let fits = members(nodes).all(|node| self.rooms[node] >= each)
                && members(nodes).map(|node| self.rooms[node]).sum::<usize>() >= quota;
            if fits && self.is_worthwhile(excess + price + self.onward[depth + 1][rest]) {
                self.chosen[task] = nodes;
                members(nodes).for_each(|node| self.rooms[node] -= each);
                self.choose(depth + 1, option, may_span, excess + price)?;
                members(nodes).for_each(|node| self.rooms[node] += each);
            }
        }
        Ok(())
    }

    /// Allocates within the chosen nodes, unless they plainly cannot hold the tasks that span.
    fn finish(&mut self) -> Result<(), Exhausted> {
        let tasks = self.chosen.iter().zip(self.allocator.needs);
        let spanning = || tasks.clone().filter(|(nodes, _)| !nodes.is_power_of_two());
        self.work.spend(self.chosen.len() * (1 + 2 * self.limit.spanning))?;
        // Hall's condition, for each task's nodes and then for those joined to them by other tasks.
        for (start, _) in spanning() {
            let (mut joined, mut before) = (*start, 0);
            while joined != before {
                before = joined;
                let mut due = 0;
                for (nodes, need) in spanning().filter(|(nodes, _)| **nodes & before != 0) {
                    joined |= nodes;
                    if nodes & !before == 0 {
                        due += need.quota - nodes.count_ones() as usize;
                    }
                }
                if due > members(before).map(|node| self.rooms[node]).sum() {
                    return Ok(());
                }
            }
        }
        self.work.spend(200 + 4 * self.chosen.len() * self.allocator.pool.groups.len())?;
        if let Some((allocation, _)) = self.allocator.allocate(&self.chosen, self.work) {
            self.offer(allocation);
        }
        self.work.spend(1)
    }
}
