//! Data that cannot pass by accident. `kernels/transfer.c` computes the same words on a GPU.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The distance between the keys of a transfer's sources.
const KEY_STEP: u64 = 0x9e37_79b9_7f4a_7c15;
/// Odd multipliers, so each step of the mix is a bijection and no word repeats within 16 GiB.
pub(super) const SPREAD: u32 = 0x9e37_79b1;
pub(super) const STIR: u32 = 0x85eb_ca6b;

/// What a buffer should hold: a 32-bit word for each index.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pattern {
    pub key: u64,
    /// How many sources' words are summed, modulo 2^32.
    pub terms: u32,
    /// Whether every word is that of index 0, which is all that a runtime's memset can write.
    pub constant: bool,
}

impl Pattern {
    pub fn new(key: u64) -> Self {
        Self { key, terms: 1, constant: false }
    }

    /// What source number `term` holds.
    pub fn term(self, term: u32) -> Self {
        Self { key: self.key.wrapping_add(KEY_STEP.wrapping_mul(term.into())), terms: 1, ..self }
    }

    #[inline]
    pub fn word(self, index: u64) -> u32 {
        let index = if self.constant { 0 } else { index };
        let mut sum = mix(seeds(self.key, index));
        for term in 1..self.terms {
            sum = sum.wrapping_add(mix(seeds(self.term(term).key, index)));
        }
        sum
    }
}

/// The two halves of a word's seed: one that counts, and one that holds for 2^32 words.
#[inline(always)]
pub(super) fn seeds(key: u64, index: u64) -> (u32, u32) {
    let counter = (index as u32).wrapping_add(key as u32).wrapping_mul(SPREAD);
    (counter, ((key >> 32) as u32).wrapping_add(((index >> 32) as u32).wrapping_mul(SPREAD)))
}

/// The word that comes of a seed.
#[inline(always)]
pub(super) fn mix((counter, salt): (u32, u32)) -> u32 {
    let stirred = (counter ^ (counter >> 15) ^ salt).wrapping_mul(STIR);
    stirred ^ (stirred >> 16)
}

/// How many words from this index on have the same salt.
pub(super) fn same_salt(index: u64) -> usize {
    usize::try_from((1 << 32) - index % (1 << 32)).unwrap_or(usize::MAX)
}

/// The first wrong word of a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Mismatch {
    /// In bytes.
    pub offset: u64,
    pub expected: u32,
    pub found: u32,
}

impl fmt::Display for Mismatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { offset, expected, found } = self;
        write!(f, "at byte {offset}: expected {expected:#010x}, found {found:#010x}")
    }
}
