//! Host memory and the loops that fill, copy and verify it.

#[cfg(target_arch = "x86_64")]
mod avx2;
mod memory;
mod pattern;
pub mod portable;
mod shared;

pub use memory::{HostBuffer, free_bytes, with_memory_on};
pub use pattern::{Mismatch, Pattern};
pub(super) use shared::Loan;
pub use shared::{SharedBuffer, Words};

#[cfg(target_arch = "x86_64")]
fn has_avx2() -> bool {
    std::arch::is_x86_feature_detected!("avx2")
}

/// Does a transfer's work on slices of one length, which start at word `first` of the pattern.
///
/// With no source it writes the pattern. With no destination it compares the sum of the sources
/// with the pattern. Otherwise each destination gets the sum.
pub fn execute(
    sources: &[&[u32]],
    destinations: &mut [&mut [u32]],
    pattern: Pattern,
    first: u64,
) -> Option<Mismatch> {
    #[cfg(target_arch = "x86_64")]
    if has_avx2() {
        // SAFETY: the processor has AVX2.
        return unsafe { avx2::execute(sources, destinations, pattern, first) };
    }
    portable::execute(sources, destinations, pattern, first)
}
