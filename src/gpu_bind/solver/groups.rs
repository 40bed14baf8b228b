//! Listing the groups of GPUs that one task could take.

use super::classes::Classes;
use crate::gpu_bind::problem::{Cost, pairs};
use crate::gpu_bind::work::{Exhausted, Work};

/// So many members of a class.
#[derive(Clone, Copy, Debug)]
pub(super) struct Pick {
    pub class: usize,
    pub count: usize,
}

/// The two sums of a group, or the most that they may be.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Sums {
    /// Of the costs of its pairs.
    pub links: Cost,
    /// Of its GPUs' excess distances, which are reduced costs.
    pub excess: Cost,
}

/// What to do with a group. The answer is the limits from then on, or `None` to stop.
pub(super) type Visitor<'a> = dyn FnMut(&[Pick], Sums) -> Result<Option<Sums>, Exhausted> + 'a;

/// Which groups are wanted.
#[derive(Clone, Copy)]
pub(super) struct Wanted {
    pub size: usize,
    /// How many GPUs later tasks will take, and so how many required ones may be left.
    pub later: usize,
    /// Whether the group must take from the first class that has a free GPU.
    pub anchored: bool,
    pub limits: Sums,
}

/// A class that has free GPUs.
#[derive(Clone, Copy)]
struct FreeClass {
    class: usize,
    free: usize,
    excess: Cost,
    /// An earlier slot just like it. Taking more here than there would only mirror another group.
    mirror: Option<usize>,
    taken: usize,
    /// The cost from one of its GPUs to those picked so far.
    attach: Cost,
    /// Over this slot and the later ones: free GPUs, required ones, and the least excess.
    room: usize,
    required: usize,
    least_excess: Cost,
}

/// A group that is partly picked.
#[derive(Clone, Copy)]
struct Partial {
    /// The first slot that may still be picked from.
    from: usize,
    missing: usize,
    /// How many of the missing GPUs must be required ones.
    owed: usize,
    sums: Sums,
}

/// Lists groups, those with the lowest classes first. It can be used again, to save allocations.
pub(super) struct Enumerator<'a> {
    classes: &'a Classes,
    /// For each size, a cost that no group of that size can beat.
    floors: &'a [Cost],
    work: &'a Work,
    slots: Vec<FreeClass>,
    picks: Vec<Pick>,
    anchored: bool,
    /// `None` once the visitor has had enough.
    limits: Option<Sums>,
}

impl<'a> Enumerator<'a> {
    pub(super) fn new(classes: &'a Classes, floors: &'a [Cost], work: &'a Work) -> Self {
        let slots = Vec::with_capacity(classes.list.len());
        Self { classes, floors, work, slots, picks: Vec::new(), anchored: false, limits: None }
    }

    /// Sets the GPUs to pick from. Classes of one orbit mirror each other if they have as many
    /// free GPUs and the same mark.
    pub(super) fn stock(
        &mut self,
        free: &[usize],
        mark: impl Fn(usize) -> usize,
        excess: impl Fn(usize) -> Cost,
    ) {
        let list = &self.classes.list;
        self.slots.clear();
        self.picks.clear();
        for class in (0..free.len()).filter(|class| free[*class] > 0) {
            let mut before = std::iter::successors(list[class].follows, |it| list[*it].follows);
            let alike = before.find(|it| free[*it] == free[class] && mark(*it) == mark(class));
            let mirror = alike.and_then(|it| self.slots.iter().rposition(|slot| slot.class == it));
            let (free, excess) = (free[class], excess(class));
            let (room, required, least_excess) = (0, 0, 0);
            let (taken, attach) = (0, 0);
            self.slots.push(FreeClass {
                class,
                free,
                excess,
                mirror,
                taken,
                attach,
                room,
                required,
                least_excess,
            });
        }
        let (mut room, mut required, mut least_excess) = (0, 0, Cost::MAX);
        for slot in self.slots.iter_mut().rev() {
            room += slot.free;
            required += if list[slot.class].required { slot.free } else { 0 };
            least_excess = least_excess.min(slot.excess);
            (slot.room, slot.required, slot.least_excess) = (room, required, least_excess);
        }
    }

    /// Shows the visitor each wanted group that is within the limits.
    pub(super) fn list(
        &mut self,
        wanted: Wanted,
        visitor: &mut Visitor<'_>,
    ) -> Result<(), Exhausted> {
        self.work.spend(4 * self.slots.len())?;
        (self.anchored, self.limits) = (wanted.anchored, Some(wanted.limits));
        let owed = self.slots.first().map_or(0, |slot| slot.required.saturating_sub(wanted.later));
        self.extend(Partial { from: 0, missing: wanted.size, owed, sums: Sums::default() }, visitor)
    }

    fn extend(&mut self, partial: Partial, visitor: &mut Visitor<'_>) -> Result<(), Exhausted> {
        let Partial { from, missing, owed, sums } = partial;
        self.work.spend(4 + 3 * (self.slots.len() - from))?;
        let (least_attach, all_attach) = self.cheapest_attachments(from, missing);
        let floor = sums.links + all_attach + self.floors[missing];
        let end = if self.anchored && from == 0 { 1 } else { self.slots.len() };

        for at in from..end {
            let slot = self.slots[at];
            if slot.room < missing || slot.required < owed {
                break;
            }
            let most =
                slot.mirror.map_or(slot.free, |mirror| self.slots[mirror].taken).min(missing);
            let fewest = (missing + slot.free).saturating_sub(slot.room);
            let fewest = fewest.max((owed + slot.free).saturating_sub(slot.required).min(owed));
            for count in (fewest.max(1)..=most).rev() {
                let Some(limits) = self.limits.filter(|limits| floor <= limits.links) else {
                    return Ok(());
                };
                let (times, rest) = (count as Cost, missing - count);
                let inner = self.classes.cost.at(slot.class, slot.class);
                let sums = Sums {
                    links: sums.links + times * slot.attach + pairs(count) * inner,
                    excess: sums.excess + times * slot.excess,
                };
                let cheapest_pair = self.floors.get(2).copied().unwrap_or(0);
                let links =
                    self.floors[rest] + rest as Cost * (least_attach + times * cheapest_pair);
                let excess =
                    rest as Cost * self.slots.get(at + 1).map_or(0, |next| next.least_excess);
                if sums.links + links <= limits.links && sums.excess + excess <= limits.excess {
                    let owed = owed.saturating_sub(count);
                    self.pick(count, Partial { from: at + 1, missing: rest, owed, sums }, visitor)?;
                }
            }
        }
        Ok(())
    }

    /// Goes on with `count` GPUs of the slot just before `next.from`.
    fn pick(
        &mut self,
        count: usize,
        next: Partial,
        visitor: &mut Visitor<'_>,
    ) -> Result<(), Exhausted> {
        let at = next.from - 1;
        self.picks.push(Pick { class: self.slots[at].class, count });
        if next.missing == 0 {
            self.limits = visitor(&self.picks, next.sums)?;
        } else {
            self.slots[at].taken = count;
            self.attach(at, count as Cost);
            self.extend(next, visitor)?;
            self.attach(at, -(count as Cost));
            self.slots[at].taken = 0;
        }
        self.picks.pop();
        Ok(())
    }

    fn attach(&mut self, at: usize, times: Cost) {
        let costs = self.classes.cost.row(self.slots[at].class);
        self.slots[at + 1..].iter_mut().for_each(|slot| slot.attach += times * costs[slot.class]);
    }

    /// The least that one more GPU costs to attach, and a bound for `count` more.
    fn cheapest_attachments(&self, from: usize, count: usize) -> (Cost, Cost) {
        let (mut least, mut at_least, mut second) = (Cost::MAX, 0, Cost::MAX);
        for slot in &self.slots[from..] {
            if slot.attach < least {
                (second, least, at_least) = (least, slot.attach, slot.free);
            } else if slot.attach == least {
                at_least += slot.free;
            } else {
                second = second.min(slot.attach);
            }
        }
        let times = |cost, count: usize| if cost == Cost::MAX { 0 } else { cost * count as Cost };
        let cheap = at_least.min(count);
        (times(least, 1), times(least, cheap) + times(second, count - cheap))
    }
}
