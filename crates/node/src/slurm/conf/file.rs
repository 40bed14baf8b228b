//! The syntax that Slurm's files share: `Key=value` pairs, comments, continued lines and `Include`.

use std::fs;
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use nom::Parser;
use nom::branch::alt;
use nom::bytes::complete::{tag_no_case, take_till, take_till1, take_while1};
use nom::character::complete::{char, multispace0, multispace1, one_of};
use nom::combinator::opt;
use nom::sequence::{delimited, preceded};

use super::Error;
use crate::syntax::{SyntaxError, decode, quoted, read_limited};

/// The most text in a file and all that it includes.
const SIZE_LIMIT: usize = 8 << 20;
/// The most `Key=value` pairs in all of that text.
const PAIR_LIMIT: usize = 500_000;
/// The most files that one may include, directly or not.
const FILE_LIMIT: usize = 1024;
/// How deep includes may nest. It is what ends a cycle.
const DEPTH_LIMIT: usize = 16;

/// A line that starts with one of these describes that thing, and sets nothing cluster-wide.
const RECORDS: [&str; 6] =
    ["NodeName", "PartitionName", "NodeSet", "DownNodes", "FrontendName", "Name"];

/// The pairs of one line.
#[derive(Debug)]
pub(in crate::slurm) struct Line(Vec<(Box<str>, Box<str>)>);

impl Line {
    pub(in crate::slurm) fn get(&self, key: &str) -> Option<&str> {
        self.0.iter().rfind(|(name, _)| name.eq_ignore_ascii_case(key)).map(|(_, value)| &**value)
    }

    fn is_record(&self) -> bool {
        self.0.first().is_some_and(|(key, _)| RECORDS.iter().any(|x| x.eq_ignore_ascii_case(key)))
    }
}

enum Statement {
    Line(Line),
    Include(String),
}

/// One of Slurm's files, with each included one in its place.
#[derive(Debug, Default)]
pub struct ConfFile {
    lines: Vec<Line>,
    /// The file that was asked for.
    path: PathBuf,
    skipped: Vec<PathBuf>,
    cluster: Option<String>,
    bytes: usize,
    files: usize,
    pairs: usize,
}

impl ConfFile {
    /// Reads text, without following its `Include` lines.
    pub fn parse(text: &str) -> Result<Self, SyntaxError> {
        let lines = statements(text, &mut 0)?.into_iter().filter_map(|statement| match statement {
            Statement::Line(line) => Some(line),
            Statement::Include(_) => None,
        });
        Ok(Self { lines: lines.collect(), ..Self::default() })
    }

    pub fn load(path: &Path) -> Result<Self, Error> {
        let mut file = Self { path: path.to_owned(), ..Self::default() };
        file.include(path, 0)?;
        Ok(file)
    }

    /// The value of a key that stands outside any record. As in Slurm, the last one counts.
    pub fn get(&self, key: &str) -> Option<&str> {
        self.lines.iter().rev().filter(|line| !line.is_record()).find_map(|line| line.get(key))
    }

    pub(in crate::slurm) fn lines(&self) -> &[Line] {
        &self.lines
    }

    /// The patterns of its `Include` lines that have a `*`. Slurm reads no file for them.
    pub(super) fn skipped(&self) -> &[PathBuf] {
        &self.skipped
    }

    fn include(&mut self, path: &Path, depth: usize) -> Result<(), Error> {
        let bytes =
            self.read(path, depth).map_err(|cause| Error::Read { path: path.into(), cause })?;
        let parsed = statements(&decode(&bytes), &mut self.pairs);
        for statement in parsed.map_err(|cause| Error::Syntax { path: path.into(), cause })? {
            match statement {
                Statement::Line(line) => {
                    if let Some(name) = line.get("ClusterName") {
                        self.cluster = Some(name.chars().take(255).collect());
                    }
                    self.lines.push(line);
                }
                Statement::Include(name) => {
                    let cluster = self.cluster.as_deref().unwrap_or("%c").to_lowercase();
                    let name = name.replacen("%c", &cluster, 8);
                    // Newer releases look beside the first file, and older ones beside this one.
                    let included = self.path.with_file_name(&name);
                    if name.contains('*') {
                        self.skipped.push(included);
                    } else if included.exists() {
                        self.include(&included, depth + 1)?;
                    } else {
                        self.include(&path.with_file_name(&name), depth + 1)?;
                    }
                }
            }
        }
        Ok(())
    }

    fn read(&mut self, path: &Path, depth: usize) -> io::Result<Vec<u8>> {
        self.files += 1;
        if depth > DEPTH_LIMIT || self.files > FILE_LIMIT {
            return Err(io::Error::other(format!(
                "includes nest deeper than {DEPTH_LIMIT} or name more than {FILE_LIMIT} files"
            )));
        }
        // Without O_NONBLOCK a FIFO would hold the prolog for ever.
        let file = fs::OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
        let bytes = read_limited(file, SIZE_LIMIT)?;
        self.bytes += bytes.len();
        if self.bytes > SIZE_LIMIT {
            return Err(io::Error::other("with its includes, larger than the limit of 8 MiB"));
        }
        Ok(bytes)
    }
}

/// `pairs` counts them, an `Include` as one.
fn statements(text: &str, pairs: &mut usize) -> Result<Vec<Statement>, SyntaxError> {
    let mut statements = Vec::new();
    let mut lines = text.lines();
    let mut joined = String::new();
    while let Some(first) = lines.next() {
        joined.clear();
        let mut line = first;
        while append(line, &mut joined) {
            line = lines.next().unwrap_or_default();
        }
        if !joined.trim().is_empty() {
            *pairs += joined.matches('=').count().max(1);
            if *pairs > PAIR_LIMIT {
                return Err(SyntaxError::at(text, first, "more than the limit of 500000 settings"));
            }
            let fault = |rest: &str| {
                SyntaxError::at(text, first, format!("expected Key=value at {}", quoted(rest)))
            };
            statements.push(statement(joined.trim()).map_err(fault)?);
        }
    }
    Ok(statements)
}

/// Adds a line without its comment and escapes. Tells whether the next line continues it.
fn append(line: &str, joined: &mut String) -> bool {
    let mut rest = line.chars();
    while let Some(next) = rest.next() {
        match next {
            '#' => break,
            '\\' => {
                let after = rest.as_str();
                let blanks = after.trim_start();
                if blanks.is_empty() || blanks.len() < after.len() && blanks.starts_with('#') {
                    return true;
                }
                joined.extend(rest.next());
            }
            _ => joined.push(next),
        }
    }
    false
}

fn pair(input: &str) -> nom::IResult<&str, (&str, &str)> {
    let key = take_while1(|c: char| c.is_ascii_alphanumeric() || "_.".contains(c));
    let equals = (multispace0, opt(one_of("+-*/")), char('='), multispace0);
    let in_quotes = delimited(char('"'), take_till(|c| c == '"'), char('"'));
    (key, preceded(equals, alt((in_quotes, take_till(char::is_whitespace))))).parse(input)
}

fn included(input: &str) -> nom::IResult<&str, &str> {
    preceded((tag_no_case("include"), multispace1), take_till1(char::is_whitespace)).parse(input)
}

/// On a fault, the text from there on.
fn statement(mut rest: &str) -> Result<Statement, &str> {
    if let Ok((_, name)) = included(rest) {
        return Ok(Statement::Include(name.to_owned()));
    }
    let mut pairs = Vec::new();
    while !rest.is_empty() {
        let (after, (key, value)) = pair(rest).map_err(|_| rest)?;
        pairs.push((key.into(), value.into()));
        rest = after.trim_start();
    }
    pairs.shrink_to_fit();
    Ok(Statement::Line(Line(pairs)))
}
