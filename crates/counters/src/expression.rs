//! The metrics that a derived metric's formula names. Its value is of no concern here.
//!
//! ```text
//! expression = term { ("+" | "-" | "*" | "/") term }
//! term       = { "-" } ( number | "(" expression ")" | name [ "[" index "]" ] | call )
//! call       = ("sum" | "avr" | "min" | "max") "(" name "," count ")"
//!            | "accumulate" "(" name "," mode ")"
//!            | ("reduce" | "select") "(" expression "," options ")"
//! ```

use nom::Parser;
use nom::branch::alt;
use nom::bytes::complete::{take_till, take_while1};
use nom::character::complete::{char, multispace0, one_of, u32 as integer};
use nom::combinator::{all_consuming, opt};
use nom::number::complete::recognize_float;
use nom::sequence::{delimited, preceded};
use topobind_node::syntax::SyntaxError;

use super::MAX_DEPTH;

type Parsed<'a, T> = nom::IResult<&'a str, T>;

/// A metric as a formula or a user names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reference<'a> {
    pub name: &'a str,
    pub part: Part<'a>,
}

/// How much of a counter is used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part<'a> {
    /// `NAME`: every instance.
    All,
    /// `NAME[3]`.
    Instance(u32),
    /// `sum(NAME,16)`: that many instances.
    First(u32),
    /// `accumulate(NAME,HIGH_RES)`: every instance, summed over time by a second counter.
    Accumulated(&'a str),
}

pub(super) fn is_name_char(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_'
}

/// What the profiler fills in from the GPU's properties. The SDK's are all in lower case.
pub(super) fn is_constant(name: &str) -> bool {
    matches!(name, "CU_NUM" | "SIMD_NUM" | "SE_NUM" | "XCC_NUM" | "MAX_WAVE_SIZE")
        || !name.contains(|c: char| c.is_ascii_uppercase())
}

fn name(input: &str) -> Parsed<'_, &str> {
    preceded(multispace0, take_while1(is_name_char)).parse(input)
}

fn mark<'a>(mark: char) -> impl Parser<&'a str, Output = char, Error = nom::error::Error<&'a str>> {
    preceded(multispace0, char(mark))
}

fn number(input: &str) -> Parsed<'_, u32> {
    preceded(multispace0, integer).parse(input)
}

fn indexed_name(input: &str) -> Parsed<'_, Reference<'_>> {
    let index = opt(delimited(mark('['), number, mark(']')));
    (name, index)
        .map(|(name, index)| Reference { name, part: index.map_or(Part::All, Part::Instance) })
        .parse(input)
}

/// `NAME` or `NAME[3]`, and nothing else.
pub(super) fn single(text: &str) -> Option<Reference<'_>> {
    all_consuming(indexed_name).parse(text).ok().map(|(_, reference)| reference)
}

/// The metrics that a formula names, in order.
pub fn references(text: &str) -> Result<Vec<Reference<'_>>, SyntaxError> {
    let mut reader = Reader { text, rest: text, found: Vec::new() };
    reader.expression(0)?;
    if reader.rest.trim_start().is_empty() {
        Ok(reader.found)
    } else {
        Err(reader.error("expected an operator"))
    }
}

struct Reader<'a> {
    text: &'a str,
    rest: &'a str,
    found: Vec<Reference<'a>>,
}

impl<'a> Reader<'a> {
    fn take<T>(
        &mut self,
        mut parser: impl Parser<&'a str, Output = T, Error = nom::error::Error<&'a str>>,
    ) -> Option<T> {
        let (rest, value) = parser.parse(self.rest).ok()?;
        self.rest = rest;
        Some(value)
    }

    fn error(&self, message: impl Into<String>) -> SyntaxError {
        SyntaxError::at(self.text, self.rest.trim_start(), message)
    }

    fn expression(&mut self, depth: usize) -> Result<(), SyntaxError> {
        if depth > MAX_DEPTH {
            return Err(self.error(format!("brackets nest deeper than the limit of {MAX_DEPTH}")));
        }
        loop {
            self.term(depth)?;
            if self.take(preceded(multispace0, one_of("+-*/"))).is_none() {
                return Ok(());
            }
        }
    }

    fn term(&mut self, depth: usize) -> Result<(), SyntaxError> {
        while self.take(mark('-')).is_some() {}
        if self.take(preceded(multispace0, recognize_float)).is_some() {
            return Ok(());
        }
        let start = self.rest;
        let Some((function, _)) = self.take((opt(name), mark('('))) else {
            let reference =
                self.take(indexed_name).ok_or_else(|| self.error("expected a name or a number"))?;
            self.found.push(reference);
            return Ok(());
        };
        match function {
            None => self.expression(depth + 1)?,
            Some("reduce" | "select") => {
                self.expression(depth + 1)?;
                // The options choose among the values collected, and spare no counter.
                self.take((mark(','), take_till(|c| c == ')')));
            }
            Some("sum" | "avr" | "min" | "max" | "accumulate") => {
                let part = alt((number.map(Part::First), name.map(Part::Accumulated)));
                let arguments = self.take((name, mark(','), part));
                let fitting = arguments.filter(|(.., part)| {
                    matches!(part, Part::Accumulated(_)) == (function == Some("accumulate"))
                });
                let (name, _, part) = fitting.ok_or_else(|| {
                    SyntaxError::at(
                        self.text,
                        start,
                        "expected sum(NAME,COUNT) or accumulate(NAME,MODE)",
                    )
                })?;
                self.found.push(Reference { name, part });
            }
            Some(_) => {
                let known =
                    "unknown function (functions: sum, avr, min, max, reduce, select, accumulate)";
                return Err(SyntaxError::at(self.text, start.trim_start(), known));
            }
        }
        self.take(mark(')')).map(drop).ok_or_else(|| self.error("expected an operator or \")\""))
    }
}
