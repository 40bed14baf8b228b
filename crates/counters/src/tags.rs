//! rocprofiler's `.xml` files, which are not XML.
//!
//! ```text
//! #include "gfx_metrics.xml"
//! # A comment.
//! <gfx90a base="gfx9">
//!   <metric name="TCC_HIT_sum" expr=sum(TCC_HIT,32) descr="Hits."></metric>
//! </gfx90a>
//! ```

use std::rc::Rc;

use nom::Parser;
use nom::branch::alt;
use nom::bytes::complete::{tag, take_till, take_till1, take_until, take_while1};
use nom::character::complete::{char, multispace0, space0};
use nom::combinator::opt;
use nom::sequence::{delimited, preceded, separated_pair};
use topobind_node::syntax::SyntaxError;

use super::{
    Definition, Document, Field, Invalid, Section, check_name, check_sections, check_size,
};

type Parsed<'a, T> = nom::IResult<&'a str, T>;

/// Whether the first thing in the text, comments aside, is a tag or an `#include`.
pub(super) fn is_tags(text: &str) -> bool {
    let mut lines = text.split(['\n', '\r']).map(str::trim_start).filter(|line| !line.is_empty());
    let first = lines.find(|line| !line.starts_with('#') || include(line).is_ok());
    first.is_some_and(|line| line.starts_with(['<', '#']))
}

/// Reads one file, without following its includes.
pub fn parse(text: &str) -> Result<Document, SyntaxError> {
    check_size(text)?;
    let mut document = Document::default();
    // The section being read, and where it started.
    let mut open: Option<(Section, &str)> = None;
    let mut rest = text.trim_start_matches('\u{feff}').trim_start();
    while !rest.is_empty() {
        let place = rest;
        let error = |message: &str| SyntaxError::at(text, place, message);
        if let Ok((after, file)) = include(rest) {
            check_name(file, "a file").map_err(|fault| error(&fault.to_string()))?;
            document.includes.push(file.to_owned());
            rest = after;
        } else if let Ok((after, _)) = comment(rest) {
            rest = after;
        } else if let Ok((after, name)) = closing_tag(rest) {
            match open.take_if(|(section, _)| section.name == name) {
                Some((section, _)) => document.sections.push(section),
                None if name == "metric" => {}
                None => return Err(error("this closes no open section")),
            }
            rest = after;
        } else {
            let tag;
            (rest, tag) = Tag::read(text, rest)?;
            match (&mut open, tag.name) {
                (Some((section, _)), "metric") => section
                    .definitions
                    .push(Rc::new(tag.definition().map_err(|fault| error(&fault.to_string()))?)),
                (None, "metric") => {
                    return Err(error("a metric belongs in a section such as <gfx90a>"));
                }
                (Some((section, _)), _) => {
                    return Err(error(&format!("expected <metric> or </{}>", section.name)));
                }
                (None, _) if tag.is_closed => document.sections.push(tag.section()),
                (None, _) => open = Some((tag.section(), place)),
            }
        }
        check_sections(document.sections.len()).map_err(|fault| error(&fault.to_string()))?;
        rest = rest.trim_start();
    }
    match open {
        Some((_, place)) => Err(SyntaxError::at(text, place, "this section is never closed")),
        None => Ok(document),
    }
}

fn word(input: &str) -> Parsed<'_, &str> {
    take_while1(|c: char| c.is_ascii_alphanumeric() || c == '_' || c == '-').parse(input)
}

fn in_quotes(input: &str) -> Parsed<'_, &str> {
    let between = |quote| delimited(char(quote), take_till(move |c| c == quote), char(quote));
    alt((between('"'), between('\''))).parse(input)
}

fn include(input: &str) -> Parsed<'_, &str> {
    preceded((tag("#include"), space0), in_quotes).parse(input)
}

fn comment(input: &str) -> Parsed<'_, &str> {
    let between = |start, end| delimited(tag(start), take_until(end), tag(end));
    alt((
        preceded(char('#'), take_till(|c| c == '\n' || c == '\r')),
        between("<!--", "-->"),
        between("<?", "?>"),
    ))
    .parse(input)
}

fn closing_tag(input: &str) -> Parsed<'_, &str> {
    delimited(tag("</"), word, (multispace0, char('>'))).parse(input)
}

/// A value without quotes runs to a blank or the end of the tag.
fn unquoted(input: &str) -> Parsed<'_, &str> {
    let (rest, value) =
        take_till1(|c: char| c.is_whitespace() || c == '>' || c == '"').parse(input)?;
    let len = value.len() - usize::from(value.ends_with('/') && rest.starts_with('>'));
    Ok((&input[len..], &input[..len]))
}

fn attribute(input: &str) -> Parsed<'_, (&str, &str)> {
    separated_pair(word, (space0, char('='), space0), alt((in_quotes, unquoted))).parse(input)
}

/// The end of an opening tag, and its slash if it closes itself.
fn tag_end(input: &str) -> Parsed<'_, (Option<char>, char)> {
    (opt(char('/')), char('>')).parse(input)
}

struct Tag<'a> {
    name: &'a str,
    attributes: Vec<(&'a str, &'a str)>,
    is_closed: bool,
}

impl<'a> Tag<'a> {
    fn read(text: &str, start: &'a str) -> Result<(&'a str, Self), SyntaxError> {
        let opened = preceded(char('<'), word).parse(start);
        let (mut rest, name) =
            opened.map_err(|_| SyntaxError::at(text, start, "expected a tag or a # comment"))?;
        let mut attributes = Vec::new();
        loop {
            rest = rest.trim_start();
            if let Ok((after, (slash, _))) = tag_end(rest) {
                return Ok((after, Self { name, attributes, is_closed: slash.is_some() }));
            }
            let fault = |_| SyntaxError::at(text, rest, "expected NAME=VALUE or \">\"");
            let (after, pair) = attribute(rest).map_err(fault)?;
            attributes.push(pair);
            rest = after;
        }
    }

    fn get(&self, key: &str) -> Option<&'a str> {
        self.attributes.iter().find(|(name, _)| *name == key).map(|(_, value)| *value)
    }

    fn section(&self) -> Section {
        Section {
            name: self.name.to_owned(),
            base: self.get("base").map(str::to_owned),
            definitions: Vec::new(),
        }
    }

    fn definition(&self) -> Result<Definition, Invalid> {
        let [name, description] = ["name", "descr"].map(|key| self.get(key).unwrap_or_default());
        Definition::new(name, description, |field| match field {
            Field::Expression => self.get("expr"),
            Field::Block => self.get("block"),
            Field::Event => self.get("event"),
        })
    }
}
