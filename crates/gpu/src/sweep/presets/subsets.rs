//! The tests of `sweep` and `rsweep`: subsets of the candidates, made one at a time.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use crate::sweep::Transfer;
use crate::sweep::random::Random;

pub struct Subsets {
    candidates: Vec<Transfer>,
    /// Capped at the number of candidates.
    sizes: RangeInclusive<usize>,
    /// The next subset in order; `None` when they are drawn at random.
    next: Option<Vec<usize>>,
    random: Random,
    random_bytes: bool,
}

impl Subsets {
    /// Every subset of each size: the smallest first, and each size in dictionary order.
    pub fn all(candidates: Vec<Transfer>, sizes: RangeInclusive<usize>, seed: u64) -> Self {
        let subsets = Self::random(candidates, sizes, seed);
        let first = (0..*subsets.sizes.start().min(&(subsets.candidates.len() + 1))).collect();
        Self { next: Some(first), ..subsets }
    }

    /// A random size and then a random subset of that size, without end.
    pub fn random(candidates: Vec<Transfer>, sizes: RangeInclusive<usize>, seed: u64) -> Self {
        let sizes = *sizes.start().max(&1)..=*sizes.end().min(&candidates.len());
        Self { candidates, sizes, next: None, random: Random(seed), random_bytes: false }
    }

    /// Gives each transfer a random size, up to that of its candidate.
    pub fn with_random_bytes(self, random_bytes: bool) -> Self {
        Self { random_bytes, ..self }
    }

    /// How many tests there are, if that is a number which fits.
    pub fn total(&self) -> Option<u64> {
        let count = self.candidates.len() as u128;
        let choose = |size: usize| {
            let size = (size as u128).min(count - size as u128);
            let ways = (0..size)
                .try_fold(1_u128, |ways, at| Some(ways.checked_mul(count - at)? / (at + 1)));
            u64::try_from(ways?).ok()
        };
        let endless = self.next.is_none() && !self.sizes.is_empty();
        self.sizes
            .clone()
            .try_fold(0_u64, |sum, size| sum.checked_add(choose(size)?))
            .filter(|_| !endless)
    }

    /// Floyd's sampling.
    fn draw(&mut self) -> Vec<usize> {
        let count = self.candidates.len();
        let choices = self.sizes.end() - self.sizes.start() + 1;
        let size = self.sizes.start() + self.random.below(choices as u64) as usize;
        let mut chosen = BTreeSet::new();
        for top in count - size..count {
            if !chosen.insert(self.random.below(top as u64 + 1) as usize) {
                chosen.insert(top);
            }
        }
        chosen.into_iter().collect()
    }
}

/// The subset that follows another of `0..count`.
fn successor(subset: &[usize], count: usize) -> Vec<usize> {
    let size = subset.len();
    match (0..size).rfind(|&at| subset[at] + (size - at) < count) {
        Some(at) => subset[..at].iter().copied().chain(subset[at] + 1..).take(size).collect(),
        None => (0..=size).collect(),
    }
}

impl Iterator for Subsets {
    type Item = Vec<Transfer>;

    fn next(&mut self) -> Option<Vec<Transfer>> {
        let subset = match &self.next {
            Some(subset) if self.sizes.contains(&subset.len()) => {
                self.next.replace(successor(subset, self.candidates.len()))?
            }
            None if !self.sizes.is_empty() => self.draw(),
            _ => return None,
        };
        let mut test: Vec<Transfer> =
            subset.iter().map(|&at| self.candidates[at].clone()).collect();
        for transfer in test.iter_mut().filter(|_| self.random_bytes) {
            transfer.bytes = 4 * (1 + self.random.below(transfer.bytes / 4));
        }
        Some(test)
    }
}
