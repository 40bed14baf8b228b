//! The loops in plain Rust, shaped so that the compiler vectorises them for any processor.

use std::ops::Range;

use super::pattern::{Mismatch, Pattern, SPREAD, mix, same_salt, seeds};

/// Words handled at a time: few enough to stay in the first-level cache.
const BLOCK: usize = 256;

/// As [`super::execute`], on any processor.
pub fn execute(
    sources: &[&[u32]],
    destinations: &mut [&mut [u32]],
    pattern: Pattern,
    first: u64,
) -> Option<Mismatch> {
    let words = length(sources, destinations);
    execute_range(sources, destinations, pattern, first, 0..words)
}

/// The one length of all the slices.
pub(super) fn length(sources: &[&[u32]], destinations: &[&mut [u32]]) -> usize {
    let mut lengths = sources.iter().map(|s| s.len()).chain(destinations.iter().map(|d| d.len()));
    let words = lengths.next().unwrap_or(0);
    assert!(lengths.all(|other| other == words), "a transfer's buffers differ in length");
    words
}

#[inline(always)]
pub(super) fn execute_range(
    sources: &[&[u32]],
    destinations: &mut [&mut [u32]],
    pattern: Pattern,
    first: u64,
    range: Range<usize>,
) -> Option<Mismatch> {
    if let ([source], [destination]) = (sources, &mut *destinations) {
        destination[range.clone()].copy_from_slice(&source[range]);
        return None;
    }
    let (mut sum, mut expected) = ([0; BLOCK], [0; BLOCK]);
    for start in range.clone().step_by(BLOCK) {
        let block = start..range.end.min(start + BLOCK);
        let (sum, expected) = (&mut sum[..block.len()], &mut expected[..block.len()]);
        let index = first + start as u64;
        match sources.split_first() {
            None => generate(sum, pattern, index),
            Some((head, rest)) => {
                sum.copy_from_slice(&head[block.clone()]);
                for source in rest {
                    let pairs = sum.iter_mut().zip(&source[block.clone()]);
                    pairs.for_each(|(sum, word)| *sum = sum.wrapping_add(*word));
                }
            }
        }
        for destination in destinations.iter_mut() {
            destination[block.clone()].copy_from_slice(sum);
        }
        if destinations.is_empty() {
            generate(expected, pattern, index);
            if sum != expected {
                let at = sum.iter().zip(&*expected).position(|(a, b)| a != b)?;
                let offset = (index + at as u64) * 4;
                return Some(Mismatch { offset, expected: expected[at], found: sum[at] });
            }
        }
    }
    None
}

#[inline(always)]
fn generate(words: &mut [u32], pattern: Pattern, first: u64) {
    if pattern.constant {
        return words.fill(pattern.word(0));
    }
    words.fill(0);
    let (early, late) = words.split_at_mut(words.len().min(same_salt(first)));
    for (first, words) in [(first + early.len() as u64, late), (first, early)] {
        for term in 0..pattern.terms {
            let (mut counter, salt) = seeds(pattern.term(term).key, first);
            for word in words.iter_mut() {
                *word = word.wrapping_add(mix((counter, salt)));
                counter = counter.wrapping_add(SPREAD);
            }
        }
    }
}
