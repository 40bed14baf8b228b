//! SplitMix64. It is spelled out here so that a seed means the same in every release.

#[derive(Clone, Debug)]
pub(super) struct Random(pub(super) u64);

impl Random {
    pub(super) fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let z = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        z ^ (z >> 31)
    }

    /// A number in `0..count`.
    pub(super) fn below(&mut self, count: u64) -> u64 {
        ((u128::from(self.next()) * u128::from(count)) >> 64) as u64
    }

    /// A number from 0 to 1.
    pub(super) fn unit(&mut self) -> f64 {
        self.signed_unit().abs()
    }

    /// A number from -1 to 1.
    pub(super) fn signed_unit(&mut self) -> f64 {
        (self.next() >> 11) as f64 / (1_u64 << 52) as f64 - 1.0
    }
}

/// One key from several numbers, each of which changes all of its bits.
pub(super) fn key(parts: [u64; 3]) -> u64 {
    parts.into_iter().fold(0, |key, part| Random(key ^ part).next())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The reference implementation's output, as Rosetta Code's SplitMix64 task lists it.
    #[test]
    fn the_generator_is_splitmix64() {
        let mut random = Random(1_234_567);
        assert_eq!([random.next(), random.next()], [6457827717110365317, 3203168211198807973]);
    }
}
