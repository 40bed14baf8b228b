//! Sets of small numbers, written as Linux and Slurm write them: `0-3,8`.

use std::fmt;
use std::str::FromStr;

use nom::Parser;
use nom::character::complete::{char, digit1, multispace0};
use nom::combinator::opt;
use nom::sequence::{delimited, preceded};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::syntax::SyntaxError;

/// A set of CPU, NUMA node or GPU numbers.
///
/// ```
/// # use topobind_node as topobind;
/// use topobind::idset::IdSet;
///
/// let cpus: IdSet = "8,0-3".parse()?;
/// assert_eq!(cpus.len(), 5);
/// assert_eq!(cpus.to_string(), "0-3,8");
/// # Ok::<(), topobind::syntax::SyntaxError>(())
/// ```
#[derive(Clone, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct IdSet {
    /// Never ends in a zero word, so that equal sets compare equal.
    words: Vec<u64>,
}

impl IdSet {
    /// The largest number that the parsers accept. Linux supports 8,192 CPUs.
    pub const MAX: u32 = 65_535;

    /// The empty set.
    pub fn new() -> Self {
        Self::default()
    }

    /// The set whose member `64 * i + b` is bit `b` of word `i`.
    pub(crate) fn from_words(mut words: Vec<u64>) -> Self {
        while words.last() == Some(&0) {
            words.pop();
        }
        Self { words }
    }

    /// Reads a hexadecimal mask, high digits first: `0xff00`, or 32-bit words as in `ff,00000000`.
    pub fn from_mask(text: &str) -> Result<Self, SyntaxError> {
        let groups: Vec<&str> = text.trim().split(',').collect();
        let mut set = Self::new();
        let mut shift = 0;
        for group in groups.iter().rev() {
            let group = group.trim();
            let digits = group.strip_prefix("0x").unwrap_or(group);
            let error = |message| SyntaxError::at(text, group, message);
            // hwloc leaves out the digits of a word that is zero.
            if digits.is_empty() && groups.len() == 1 || groups.len() > 1 && digits.len() > 8 {
                return Err(error("expected a hexadecimal mask"));
            }
            for (place, digit) in digits.chars().rev().enumerate() {
                let value =
                    digit.to_digit(16).ok_or_else(|| error("expected a hexadecimal mask"))?;
                for bit in (0..4).filter(|bit| value >> bit & 1 == 1) {
                    let id =
                        u32::try_from(shift + 4 * place + bit).ok().filter(|id| *id <= Self::MAX);
                    set.insert(id.ok_or_else(|| error("the mask has more than 65536 bits"))?);
                }
            }
            shift += 32;
        }
        Ok(set)
    }

    /// The set as one hexadecimal number, as in Slurm's `mask_cpu`: `0xFF00`.
    #[doc(hidden)]
    pub fn to_mask(&self) -> String {
        let mut words = self.words.iter().rev();
        let highest = format!("0x{:X}", words.next().unwrap_or(&0));
        words.fold(highest, |mask, word| format!("{mask}{word:016X}"))
    }

    /// Adds a number.
    pub fn insert(&mut self, id: u32) {
        self.insert_range(id, id);
    }

    fn insert_range(&mut self, first: u32, last: u32) {
        let (low, high) = (first as usize / 64, last as usize / 64);
        if self.words.len() <= high {
            self.words.resize(high + 1, 0);
        }
        for word in low..=high {
            let from = if word == low { first % 64 } else { 0 };
            let to = if word == high { last % 64 } else { 63 };
            self.words[word] |= (u64::MAX << from) & (u64::MAX >> (63 - to));
        }
    }

    /// Whether the number is in the set.
    pub fn contains(&self, id: u32) -> bool {
        self.word(id as usize / 64) >> (id % 64) & 1 == 1
    }

    /// How many numbers the set holds.
    pub fn len(&self) -> usize {
        self.words.iter().map(|word| word.count_ones() as usize).sum()
    }

    /// Whether the set holds nothing.
    pub fn is_empty(&self) -> bool {
        self.words.is_empty()
    }

    /// The lowest number.
    pub fn first(&self) -> Option<u32> {
        self.iter().next()
    }

    /// The numbers, rising.
    pub fn iter(&self) -> impl Iterator<Item = u32> + '_ {
        self.words.iter().zip((0..).step_by(64)).flat_map(|(&word, base)| {
            let rest = |bits: u64| (bits != 0).then_some(bits);
            std::iter::successors(rest(word), move |bits| rest(bits & (bits - 1)))
                .map(move |bits| base + bits.trailing_zeros())
        })
    }

    /// The numbers in either set.
    pub fn union(&self, other: &Self) -> Self {
        self.combine(other, |a, b| a | b)
    }

    /// The numbers in both sets.
    pub fn intersection(&self, other: &Self) -> Self {
        self.combine(other, |a, b| a & b)
    }

    /// The numbers in this set and not in the other.
    pub fn difference(&self, other: &Self) -> Self {
        self.combine(other, |a, b| a & !b)
    }

    /// How many numbers are in both sets.
    pub fn overlap(&self, other: &Self) -> usize {
        let pairs = self.words.iter().zip(&other.words);
        pairs.map(|(a, b)| (a & b).count_ones() as usize).sum()
    }

    /// Whether the other set holds every number of this one.
    pub fn is_subset(&self, other: &Self) -> bool {
        self.overlap(other) == self.len()
    }

    fn word(&self, index: usize) -> u64 {
        self.words.get(index).copied().unwrap_or(0)
    }

    fn combine(&self, other: &Self, op: impl Fn(u64, u64) -> u64) -> Self {
        let len = self.words.len().max(other.words.len());
        Self::from_words((0..len).map(|i| op(self.word(i), other.word(i))).collect())
    }
}

impl FromIterator<u32> for IdSet {
    fn from_iter<I: IntoIterator<Item = u32>>(ids: I) -> Self {
        let mut set = Self::new();
        ids.into_iter().for_each(|id| set.insert(id));
        set
    }
}

/// `N` or `N-M`, as the digits of each.
fn range(input: &str) -> nom::IResult<&str, (&str, Option<&str>)> {
    let number = || delimited(multispace0, digit1, multispace0);
    (number(), opt(preceded(char('-'), number()))).parse(input)
}

impl FromStr for IdSet {
    type Err = SyntaxError;

    fn from_str(text: &str) -> Result<Self, SyntaxError> {
        let number = |digits: &str| {
            let id = digits.parse().ok().filter(|id| *id <= Self::MAX);
            id.ok_or_else(|| {
                SyntaxError::at(text, digits, format!("the largest number is {}", Self::MAX))
            })
        };
        let expected = |place| SyntaxError::at(text, place, "expected a list such as 0-3,8");
        let mut set = Self::new();
        let mut rest = text.trim_start();
        while !rest.is_empty() {
            let (after, (from, to)) = range(rest).map_err(|_| expected(rest))?;
            let (first, last) = (number(from)?, number(to.unwrap_or(from))?);
            if first > last {
                return Err(SyntaxError::at(text, from, "the range runs backwards"));
            }
            set.insert_range(first, last);
            rest = match after.strip_prefix(',') {
                Some(next) => next.trim_start(),
                None if after.is_empty() => after,
                None => return Err(expected(after)),
            };
        }
        Ok(set)
    }
}

impl fmt::Display for IdSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut runs = Vec::new();
        let mut ids = self.iter().peekable();
        while let Some(first) = ids.next() {
            let mut last = first;
            while let Some(next) = ids.next_if(|next| next - 1 == last) {
                last = next;
            }
            runs.push(if last == first { first.to_string() } else { format!("{first}-{last}") });
        }
        f.pad(&runs.join(","))
    }
}

impl fmt::Debug for IdSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{{{self}}}")
    }
}

impl Serialize for IdSet {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for IdSet {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        text.parse().map_err(|error: SyntaxError| serde::de::Error::custom(error.message()))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    fn ids(text: &str) -> Vec<u32> {
        text.parse::<IdSet>().unwrap().iter().collect()
    }

    #[test]
    fn lists_are_read_with_blanks_and_a_trailing_comma() {
        assert_eq!(ids(" 62-65, 1 ,\n"), [1, 62, 63, 64, 65]);
        assert_eq!(ids("\n"), [0u32; 0]);
    }

    #[test]
    fn a_bad_list_is_refused_at_the_place() {
        for (text, column, cause) in [
            ("0-3,x", 5, "expected a list"),
            ("0-", 2, "expected a list"),
            ("1 2", 3, "expected a list"),
            ("1,5-3", 3, "backwards"),
            ("0-4000000000", 3, "65535"),
        ] {
            let error = text.parse::<IdSet>().unwrap_err();
            assert_eq!(error.column(), column, "{text}");
            assert!(error.message().contains(cause), "{error}");
        }
    }

    #[test]
    fn masks_of_slurm_linux_and_hwloc_are_read() {
        let mask = |text| IdSet::from_mask(text).unwrap().to_string();
        assert_eq!(mask("0xfe000000000000"), "49-55");
        assert_eq!(mask("00000001,0000000f\n"), "0-3,32");
        assert_eq!(mask("0x000000ff,,0x0"), "64-71");
        assert!(IdSet::from_mask("0xfg").is_err());
        assert!(IdSet::from_mask(&"f".repeat(20_000)).is_err());
    }

    proptest! {
        #[test]
        fn operations_equal_those_of_the_standard_set(
            a in prop::collection::btree_set(0..200u32, 0..80),
            b in prop::collection::btree_set(0..300u32, 0..80),
        ) {
            let (x, y): (IdSet, IdSet) = (a.iter().copied().collect(), b.iter().copied().collect());
            let plain = |set: IdSet| set.iter().collect::<BTreeSet<_>>();
            prop_assert_eq!(plain(x.union(&y)), &a | &b);
            prop_assert_eq!(plain(x.intersection(&y)), &a & &b);
            prop_assert_eq!(plain(x.difference(&y)), &a - &b);
            prop_assert_eq!(x.is_subset(&y), a.is_subset(&b));
            prop_assert_eq!(x.to_string().parse::<IdSet>().unwrap(), x);
        }
    }
}
