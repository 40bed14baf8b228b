//! A transposition table: bounds on the least cost to finish from each state of a search.

use std::collections::HashMap;
use std::hash::{BuildHasherDefault, Hasher};

use crate::gpu_bind::problem::Cost;
use crate::gpu_bind::work::Exhausted;

/// More than any plan costs, with room to add to it.
pub(super) const UNBOUNDED: Cost = Cost::MAX / 4;
/// Further states are not remembered. This fills a table of 2^16 entries, 1.6 MB.
const MOST_STATES: usize = 57_000;

/// The key of one part of a state, for Zobrist hashing. SplitMix64's finalizer stands in for the
/// usual table of random numbers.
///
/// A state's key is the sum of this over its parts, so states that differ only in the order of
/// interchangeable parts share a key without any sorting. Two other states do so by a chance of
/// 2^-64, and then the plan may be worse but is still valid.
pub(super) fn zobrist(parts: [usize; 3]) -> u64 {
    let packed = (parts[0] as u64) << 40 | (parts[1] as u64) << 20 | parts[2] as u64;
    let mut bits = packed.wrapping_add(0x9e37_79b9_7f4a_7c15);
    bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ bits >> 31
}

/// The keys are hashes already.
#[derive(Default)]
struct IdentityHasher(u64);

impl Hasher for IdentityHasher {
    fn write(&mut self, bytes: &[u8]) {
        self.0 = bytes.iter().fold(self.0, |key, byte| key.rotate_left(8) ^ u64::from(*byte));
    }

    fn write_u64(&mut self, key: u64) {
        self.0 = key;
    }

    fn finish(&self) -> u64 {
        self.0
    }
}

/// What a caller wants to know of a state: its least cost if that is at most `most`. Any cost
/// that can be reached and is at most `enough` will do as well.
#[derive(Clone, Copy, Debug)]
pub(super) struct Query {
    pub enough: Cost,
    pub most: Cost,
}

impl Query {
    /// Can the state be finished for this much?
    pub(super) fn within(most: Cost) -> Self {
        Self { enough: most, most }
    }

    /// What is left of the query once `cost` is paid.
    pub(super) fn after(self, cost: Cost) -> Self {
        Self { enough: self.enough - cost, most: self.most - cost }
    }
}

/// The search of one state, while it runs.
pub(super) struct Visit {
    key: u64,
    /// The state's least cost is known to lie in this range.
    low: Cost,
    high: Cost,
    asked: Cost,
    /// Whether this visit may learn something, so that the memo has to be updated.
    is_new: bool,
    /// What is still worth finding.
    pub query: Query,
}

impl Visit {
    /// `known` is what the memo recalls. `bound` gives a cost that a new state cannot beat.
    pub(super) fn new(
        key: u64,
        known: Option<(Cost, Cost)>,
        Query { enough, most }: Query,
        bound: impl FnOnce() -> Cost,
    ) -> Self {
        let (low, high) = known.unwrap_or_else(|| (bound(), Cost::MAX));
        let query = Query { enough: enough.min(most).max(low), most: most.min(high - 1) };
        let mut visit = Self { key, low, high, asked: most, is_new: false, query };
        visit.is_new = known.is_none() || visit.is_open();
        visit
    }

    /// Whether more searching could change the answer.
    pub(super) fn is_open(&self) -> bool {
        self.high > self.query.enough && self.low <= self.query.most
    }

    /// Whether the answer is already known to be no.
    pub(super) fn is_hopeless(&self) -> bool {
        self.low > self.asked
    }

    pub(super) fn found(&mut self, cost: Cost) {
        self.high = self.high.min(cost);
        self.query.most = self.query.most.min(cost - 1);
    }
}

#[derive(Default)]
pub(super) struct Memo(HashMap<u64, (Cost, Cost), BuildHasherDefault<IdentityHasher>>);

impl Memo {
    /// The range in which a state's least cost is known to lie.
    pub(super) fn recall(&self, key: u64) -> Option<(Cost, Cost)> {
        self.0.get(&key).copied()
    }

    /// Ends a visit that is no longer open, or has tried every move, and gives the answer.
    pub(super) fn close(&mut self, mut visit: Visit) -> Option<Cost> {
        if visit.is_open() {
            visit.low = visit.query.most + 1;
        }
        if visit.is_new && (self.0.len() < MOST_STATES || self.0.contains_key(&visit.key)) {
            self.0.insert(visit.key, (visit.low, visit.high));
        }
        (visit.high <= visit.asked).then_some(visit.high)
    }
}

/// The least cost, which is `low` or more. The bound is often reached, and asking for just that
/// prunes the most, so a null-window search goes first.
pub(super) fn least_from(
    low: Cost,
    mut ask: impl FnMut(Query) -> Result<Option<Cost>, Exhausted>,
) -> Result<Cost, Exhausted> {
    match ask(Query::within(low))? {
        Some(cost) => Ok(cost),
        None => ask(Query { enough: low + 1, most: UNBOUNDED - 1 })?.ok_or(Exhausted),
    }
}
