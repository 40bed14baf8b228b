//! The loops in AVX2. Stores are non-temporal: they bypass the cache, so no line is read only to
//! be overwritten, and the data really is in memory when a device fetches it.
//!
//! The loops use no closures or iterator adapters. Those are compiled without AVX2, and where one
//! is not inlined the loop is several times slower.

use std::arch::x86_64::*;
use std::ops::Range;

use super::pattern::{Mismatch, Pattern, SPREAD, STIR, same_salt, seeds};
use super::portable::{execute_range, length};

/// Words in a vector.
const LANES: usize = 8;
/// Words in a turn of a loop: two cache lines.
const TURN: usize = 4 * LANES;
type Turn = [__m256i; 4];
/// How many words ahead verifying prefetches. Its arithmetic would otherwise fill the processor's
/// window, and leave too few loads in flight. Copying is faster without.
const READ_AHEAD: usize = 256;

/// As [`super::execute`].
#[target_feature(enable = "avx2")]
pub(super) fn execute(
    sources: &[&[u32]],
    destinations: &mut [&mut [u32]],
    pattern: Pattern,
    first: u64,
) -> Option<Mismatch> {
    let words = length(sources, destinations);
    // Streaming stores need alignment, and whole cache lines to be fast.
    let lead = |slice: &[u32]| (slice.as_ptr().addr().wrapping_neg() % 64 / 4).min(words);
    let head = destinations.first().map_or(0, |destination| lead(destination));
    let aligned = destinations.iter().all(|destination| lead(destination) == head);
    let plain = pattern.terms == 1 && !pattern.constant;
    let summing = !sources.is_empty() && !destinations.is_empty();
    if !aligned || !(summing || plain && sources.len() <= 1) {
        return execute_range(sources, destinations, pattern, first, 0..words);
    }

    let mut start = head;
    execute_range(sources, destinations, pattern, first, 0..head);
    while start < words {
        // The pattern's salt changes every 2^32 words, which no vector loop may cross.
        let index = first + start as u64;

        let body = start..start + (words - start).min(same_salt(index)) / TURN * TURN;
        let generator = Generator::new(pattern.key, index);
        let reached = match (sources, &mut *destinations) {
            ([source], []) => verify(source, body, generator),
            ([], destinations) => fill(destinations, body, generator),
            ([source], [destination]) => copy(source, destination, body),
            (sources, destinations) => sum(sources, destinations, body),
        };
        // The odd end, or the turn in which a word was wrong.
        start = words.min(reached + TURN);
        let mismatch = execute_range(sources, destinations, pattern, first, reached..start);
        if mismatch.is_some() {
            return mismatch;
        }
    }
    None
}

/// The pattern's words, eight at a time.
struct Generator {
    counters: __m256i,
    salt: __m256i,
}

impl Generator {
    #[target_feature(enable = "avx2")]
    fn new(key: u64, index: u64) -> Self {
        let (counter, salt) = seeds(key, index);
        let lanes = _mm256_mullo_epi32(_mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7), splat(SPREAD));
        Self { counters: _mm256_add_epi32(splat(counter), lanes), salt: splat(salt) }
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    fn next(&mut self) -> __m256i {
        let folded = _mm256_xor_si256(self.counters, _mm256_srli_epi32::<15>(self.counters));
        let stirred = _mm256_mullo_epi32(_mm256_xor_si256(folded, self.salt), splat(STIR));
        self.counters = _mm256_add_epi32(self.counters, splat(SPREAD.wrapping_mul(LANES as u32)));
        _mm256_xor_si256(stirred, _mm256_srli_epi32::<16>(stirred))
    }

    /// The bits in which a vector differs from the next words.
    #[inline]
    #[target_feature(enable = "avx2")]
    fn differences(&mut self, found: __m256i) -> __m256i {
        _mm256_xor_si256(found, self.next())
    }
}

#[inline]
#[target_feature(enable = "avx2")]
fn splat(word: u32) -> __m256i {
    _mm256_set1_epi32(word as i32)
}

#[inline]
#[target_feature(enable = "avx2")]
fn load(words: &[u32], start: usize) -> Turn {
    let from = words[start..start + TURN].as_ptr().cast::<Turn>();
    // SAFETY: the slice holds four vectors, and this read needs no alignment.
    unsafe { from.read_unaligned() }
}

/// The caller must run `_mm_sfence` before the memory is used again.
#[inline]
#[target_feature(enable = "avx2")]
fn stream(words: &mut [u32], start: usize, [a, b, c, d]: Turn) {
    let to = words[start..start + TURN].as_mut_ptr().cast::<__m256i>();
    assert!(to.is_aligned());
    // SAFETY: the slice holds four vectors, and is aligned.
    unsafe {
        _mm256_stream_si256(to, a);
        _mm256_stream_si256(to.add(1), b);
        _mm256_stream_si256(to.add(2), c);
        _mm256_stream_si256(to.add(3), d);
    }
}

#[target_feature(enable = "avx2")]
fn fill(destinations: &mut [&mut [u32]], mut body: Range<usize>, mut words: Generator) -> usize {
    while body.start < body.end {
        let turn = [words.next(), words.next(), words.next(), words.next()];
        for destination in &mut *destinations {
            stream(destination, body.start, turn);
        }
        body.start += TURN;
    }
    fence();
    body.end
}

#[target_feature(enable = "avx2")]
fn copy(source: &[u32], destination: &mut [u32], mut body: Range<usize>) -> usize {
    while body.start < body.end {
        stream(destination, body.start, load(source, body.start));
        body.start += TURN;
    }
    fence();
    body.end
}

#[target_feature(enable = "avx2")]
fn sum(sources: &[&[u32]], destinations: &mut [&mut [u32]], mut body: Range<usize>) -> usize {
    while body.start < body.end {
        let mut sums = [_mm256_setzero_si256(); 4];
        for source in sources {
            let [a, b, c, d] = load(source, body.start);
            sums = [
                _mm256_add_epi32(sums[0], a),
                _mm256_add_epi32(sums[1], b),
                _mm256_add_epi32(sums[2], c),
                _mm256_add_epi32(sums[3], d),
            ];
        }
        for destination in &mut *destinations {
            stream(destination, body.start, sums);
        }
        body.start += TURN;
    }
    fence();
    body.end
}

/// Stops at the first turn with a wrong word, and tells how far it got.
#[target_feature(enable = "avx2")]
fn verify(source: &[u32], mut body: Range<usize>, mut words: Generator) -> usize {
    while body.start < body.end {
        // A prefetch never faults, so it may point past the end.
        let ahead = source.as_ptr().wrapping_add(body.start + READ_AHEAD);
        prefetch(ahead.cast());
        prefetch(ahead.wrapping_add(TURN / 2).cast());
        let [a, b, c, d] = load(source, body.start);
        let early = _mm256_or_si256(words.differences(a), words.differences(b));
        let late = _mm256_or_si256(words.differences(c), words.differences(d));
        let wrong = _mm256_or_si256(early, late);
        if _mm256_testz_si256(wrong, wrong) == 0 {
            break;
        }
        body.start += TURN;
    }
    body.start
}

#[inline(always)]
#[allow(unused_unsafe, reason = "Rust 1.88 still has it as unsafe")]
fn fence() {
    // SAFETY: every x86-64 processor has SSE.
    unsafe { _mm_sfence() }
}

#[inline(always)]
#[allow(unused_unsafe, reason = "Rust 1.88 still has it as unsafe")]
fn prefetch(address: *const i8) {
    // SAFETY: every x86-64 processor has SSE, and a prefetch never faults.
    unsafe { _mm_prefetch::<_MM_HINT_T0>(address) }
}
