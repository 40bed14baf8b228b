//! What has been seen of some ends that send to each other: ports, or the uplinks of leaf switches.

use crate::preflight::messages::Sample;

/// The two directions of an end.
pub const SEND: usize = 0;
pub const RECEIVE: usize = 1;

/// What an end sent or received in one round.
#[derive(Clone, Debug)]
pub struct Seen {
    pub other: usize,
    pub sample: Sample,
    /// How many transfers it is the sum of.
    pub flows: usize,
    /// Whether it went from one leaf switch to another.
    pub is_across: bool,
}

impl Seen {
    pub fn gbps(&self) -> f64 {
        self.sample.gbps().unwrap_or(0.0)
    }
}

pub struct Tally(Vec<[Vec<Seen>; 2]>);

impl Tally {
    pub fn new(ends: usize) -> Self {
        Self(vec![Default::default(); ends])
    }

    /// Adds what `from` sent to `seen.other`.
    pub fn add(&mut self, from: usize, seen: Seen) {
        self.0[seen.other][RECEIVE].push(Seen { other: from, ..seen.clone() });
        self.0[from][SEND].push(seen);
    }

    pub fn of(&self, end: usize, way: usize) -> &[Seen] {
        &self.0[end][way]
    }

    /// A disturbance only slows a transfer, so the best one tells what an end can do.
    pub fn best(&self, end: usize, way: usize) -> Option<f64> {
        self.of(end, way).iter().map(Seen::gbps).reduce(f64::max)
    }

    pub fn tries(&self, end: usize) -> usize {
        self.of(end, SEND).len()
    }

    pub fn meetings(&self, a: usize, b: usize) -> usize {
        self.of(a, SEND).iter().filter(|seen| seen.other == b).count()
    }

    /// What the ends usually do. It is the upper quartile of a figure for each direction of each, so
    /// it holds while most are slow.
    pub fn usual(&self, figure: impl Fn(&[Seen]) -> Option<f64>) -> f64 {
        let mut figures = Vec::from_iter(self.0.iter().flatten().filter_map(|seen| figure(seen)));
        figures.sort_by(f64::total_cmp);
        figures.get((3 * figures.len().saturating_sub(1)).div_ceil(4)).copied().unwrap_or(0.0)
    }
}

/// The places up to `reach` away from one in a ring of `count`, the nearest first.
pub fn around(place: usize, count: usize, reach: usize) -> impl Iterator<Item = usize> + Clone {
    (1..=reach.min(count / 2))
        .flat_map(move |step| [(place + step) % count, (place + count - step) % count])
}
