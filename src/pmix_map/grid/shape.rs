//! The sides of a grid, or its traffic, as users write them.

use std::fmt;

use super::{MAX_DIMENSIONS, MAX_RANKS};

/// A number for each dimension of a grid, written as `8x8x4`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    numbers: [u32; MAX_DIMENSIONS],
    count: usize,
}

impl Shape {
    fn read(text: &str) -> Option<Self> {
        let mut shape = Self { numbers: [0; MAX_DIMENSIONS], count: 0 };
        for number in text.split(['x', 'X', '×']) {
            *shape.numbers.get_mut(shape.count)? = number.trim().parse().ok()?;
            shape.count += 1;
        }
        Some(shape)
    }

    /// Reads the sides of a grid. The error says what is legal.
    pub fn sides(text: &str) -> Result<Self, String> {
        match Self::read(text) {
            Some(shape) if shape.ranks().is_some() => Ok(shape),
            _ => Err(format!(
                "such as 8x8x4, with up to {MAX_DIMENSIONS} sides and 1 to {MAX_RANKS} ranks"
            )),
        }
    }

    /// Reads the relative bytes along each dimension. The error says what is legal.
    pub fn traffic(text: &str) -> Result<Self, String> {
        match Self::read(text) {
            Some(shape) if shape.numbers != [0; MAX_DIMENSIONS] => Ok(shape),
            _ => Err(format!(
                "such as 1x4x20, with up to {MAX_DIMENSIONS} whole numbers below 2^32, not all 0"
            )),
        }
    }

    /// At most [`MAX_DIMENSIONS`] numbers.
    pub(super) fn of(given: &[u32]) -> Self {
        let mut numbers = [0; MAX_DIMENSIONS];
        numbers[..given.len()].copy_from_slice(given);
        Self { numbers, count: given.len() }
    }

    /// The numbers, the slowest dimension first.
    pub fn numbers(&self) -> &[u32] {
        &self.numbers[..self.count]
    }

    /// For a grid of these sides, the traffic under which no saving along the dimensions before one
    /// is worth another cut of it. Training frameworks number their ranks that way.
    pub(crate) fn rising_traffic(&self) -> Self {
        let (mut traffic, mut before) = (*self, 0u32);
        for bytes in &mut traffic.numbers[..self.count] {
            // A cut parts as few as one pair of neighbours in each side's length of them.
            *bytes = before.saturating_mul(*bytes).max(1);
            before = before.saturating_add(*bytes);
        }
        traffic
    }

    pub(crate) fn ranks(&self) -> Option<u32> {
        let product = self.numbers().iter().try_fold(1u32, |all, side| all.checked_mul(*side))?;
        (1..=MAX_RANKS).contains(&product).then_some(product)
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (at, number) in self.numbers().iter().enumerate() {
            write!(f, "{}{number}", if at > 0 { "x" } else { "" })?;
        }
        Ok(())
    }
}
