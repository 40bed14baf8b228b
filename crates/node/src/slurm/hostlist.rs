//! Slurm's host lists, such as `n[1-3,7],m[01-04]x[1-2]`. `gres.conf` lists files the same way.

use nom::Parser;
use nom::bytes::complete::take_till;
use nom::character::complete::{char, digit1, space0};
use nom::combinator::opt;
use nom::sequence::{delimited, preceded};

use crate::syntax::SyntaxError;

/// The most names that a list may stand for.
pub const MAX_NAMES: usize = 1 << 21;
/// The most bytes in a list, and in all of its names together.
pub const MAX_BYTES: usize = 64 << 20;
/// The most pairs of brackets in one name.
const MAX_BRACKETS: usize = 8;

/// The names of a list, in Slurm's order and with repeats kept. Commas and blanks separate them.
pub fn expand(text: &str) -> Result<Vec<String>, SyntaxError> {
    let mut names = Vec::with_capacity(count(text)?);
    each_pattern(text, |pattern| pattern.expand_into(&mut names))?;
    Ok(names)
}

/// A list that stands for these names in this order, such as `n[1-3,7]`.
pub fn compress(names: &[&str]) -> String {
    /// The name before its last digits, those, and their value.
    fn split<'a>(name: &&'a str) -> (&'a str, &'a str, Option<u32>) {
        let (stem, digits) =
            name.split_at(name.trim_end_matches(|c: char| c.is_ascii_digit()).len());
        (stem, digits, digits.parse().ok())
    }
    let parts = Vec::from_iter(names.iter().map(split));
    let families = parts.chunk_by(|a, b| a.0 == b.0 && a.2.and(b.2).is_some());
    let texts = families.map(|family| {
        let runs = family.chunk_by(|a, b| {
            a.2.is_some_and(|number| format!("{:01$}", u64::from(number) + 1, a.1.len()) == b.1)
        });
        let ranges = runs.map(|run| match run {
            [first, .., last] => format!("{}-{}", first.1, last.1),
            _ => run[0].1.to_owned(),
        });
        match family {
            [(stem, digits, _)] => format!("{stem}{digits}"),
            _ => format!("{}[{}]", family[0].0, Vec::from_iter(ranges).join(",")),
        }
    });
    Vec::from_iter(texts).join(",")
}

/// How many names a list stands for, without making them.
pub fn count(text: &str) -> Result<usize, SyntaxError> {
    each_pattern(text, |_| {})
}

/// Gives each entry of a list to `take`, and counts their names.
fn each_pattern(text: &str, mut take: impl FnMut(&Pattern<'_>)) -> Result<usize, SyntaxError> {
    if text.len() > MAX_BYTES {
        return Err(SyntaxError::new(text, MAX_BYTES, too_large()));
    }
    let (mut names, mut bytes) = (0, 0);
    let mut rest = text.trim_start_matches(is_separator);
    while !rest.is_empty() {
        let (after, pattern) = Pattern::read(text, rest)?;
        let count = pattern.count();
        bytes = count.saturating_mul(pattern.longest()).saturating_add(bytes);
        if count > MAX_NAMES - names || bytes > MAX_BYTES {
            return Err(SyntaxError::at(text, rest, too_large()));
        }
        names += count;
        take(&pattern);
        rest = after.trim_start_matches(is_separator);
    }
    Ok(names)
}

fn too_large() -> String {
    format!("the list is beyond the limit of {MAX_NAMES} names or {} MiB", MAX_BYTES >> 20)
}

fn is_separator(c: char) -> bool {
    c == ',' || c.is_whitespace()
}

/// `01-04`. The digits of the first number set the width of all.
struct Range {
    first: u64,
    last: u64,
    width: usize,
}

/// Some text, and the ranges in the brackets that follow it.
struct Part<'a> {
    prefix: &'a str,
    ranges: Vec<Range>,
}

/// One entry of a list.
struct Pattern<'a> {
    parts: Vec<Part<'a>>,
    suffix: &'a str,
}

fn literal(input: &str) -> nom::IResult<&str, &str> {
    take_till(|c| is_separator(c) || c == '[' || c == ']').parse(input)
}

fn range(input: &str) -> nom::IResult<&str, (&str, Option<&str>)> {
    let number = || delimited(space0, digit1, space0);
    (number(), opt(preceded(char('-'), number()))).parse(input)
}

/// The ranges from after a `[` up to its `]`.
fn ranges<'a>(text: &str, mut rest: &'a str) -> Result<(&'a str, Vec<Range>), SyntaxError> {
    let error = |place, message: &str| SyntaxError::at(text, place, message);
    let number =
        |digits: &'a str| digits.parse().map_err(|_| error(digits, "the number is too large"));
    let mut ranges = Vec::new();
    loop {
        let (after, (from, to)) = range(rest).map_err(|_| error(rest, "expected a number"))?;
        let (first, last) = (number(from)?, number(to.unwrap_or(from))?);
        if first > last {
            return Err(error(from, "the range runs backwards"));
        }
        if ranges.len() == MAX_NAMES {
            return Err(error(from, &too_large()));
        }
        ranges.push(Range { first, last, width: from.len() });
        match after.split_at_checked(1) {
            Some((",", next)) => rest = next,
            Some(("]", next)) => return Ok((next, ranges)),
            _ => return Err(error(after, "expected \",\" or \"]\"")),
        }
    }
}

impl Part<'_> {
    fn count(&self) -> usize {
        let len = |range: &Range| usize::try_from(range.last - range.first).unwrap_or(usize::MAX);
        self.ranges.iter().fold(0, |sum, range| len(range).saturating_add(1).saturating_add(sum))
    }

    fn longest(&self) -> usize {
        let digits = |range: &Range| range.last.checked_ilog10().unwrap_or(0) as usize + 1;
        let widths = self.ranges.iter().map(|range| range.width.max(digits(range)));
        self.prefix.len() + widths.max().unwrap_or(0)
    }

    fn texts(&self) -> impl Iterator<Item = String> {
        self.ranges.iter().flat_map(move |range| {
            (range.first..=range.last).map(move |number| {
                let digits = number.to_string();
                let zeros = "0".repeat(range.width.saturating_sub(digits.len()));
                [self.prefix, &zeros, &digits].concat()
            })
        })
    }
}

impl<'a> Pattern<'a> {
    fn read(text: &str, start: &'a str) -> Result<(&'a str, Self), SyntaxError> {
        let mut pattern = Self { parts: Vec::new(), suffix: "" };
        let mut rest = start;
        loop {
            let (after, prefix) = literal(rest).unwrap_or((rest, ""));
            if after.starts_with(']') {
                return Err(SyntaxError::at(text, after, "this \"]\" has no \"[\""));
            }
            let Some(inside) = after.strip_prefix('[') else {
                return Ok((after, Self { suffix: prefix, ..pattern }));
            };
            if pattern.parts.len() == MAX_BRACKETS {
                let message = format!("a name has at most {MAX_BRACKETS} pairs of brackets");
                return Err(SyntaxError::at(text, after, message));
            }
            let (after, ranges) = ranges(text, inside)?;
            pattern.parts.push(Part { prefix, ranges });
            if pattern.count() > MAX_NAMES {
                return Err(SyntaxError::at(text, start, too_large()));
            }
            rest = after;
        }
    }

    fn count(&self) -> usize {
        self.parts.iter().fold(1, |product, part| part.count().saturating_mul(product))
    }

    fn longest(&self) -> usize {
        self.parts.iter().map(Part::longest).sum::<usize>() + self.suffix.len()
    }

    /// In Slurm the last brackets count fastest, then the first, the second and so on.
    fn expand_into(&self, names: &mut Vec<String>) {
        let Some((last, others)) = self.parts.split_last() else {
            return names.push(self.suffix.to_owned());
        };
        let mut heads = vec![String::new()];
        for part in others {
            let after_each = |text: String| heads.iter().map(move |head| head.clone() + &text);
            heads = part.texts().flat_map(after_each).collect();
        }
        for head in &heads {
            names.extend(last.texts().map(|text| [head, &text, self.suffix].concat()));
        }
    }
}
