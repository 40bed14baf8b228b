//! What can be wrong with definitions, or with a request.

use std::path::PathBuf;

use topobind_node::syntax::{SyntaxError, quoted};

use super::{MAX_BYTES, MAX_DEPTH, MAX_FILES, MAX_METRICS, MAX_SECTIONS, MAX_USES};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read {}: {error}", path.display())]
    Read { path: PathBuf, error: std::io::Error },
    #[error("{}: {error}", path.display())]
    Syntax { path: PathBuf, error: SyntaxError },
    #[error("{} holds no counter definitions", .0.display())]
    NoDefinitions(PathBuf),
    #[error("the definitions are beyond the limit of {MAX_FILES} files or {} MiB", MAX_BYTES >> 20)]
    TooLarge,
    #[error("a cycle among {what}: {}", names.join(" -> "))]
    Cycle { what: &'static str, names: Vec<String> },
    #[error("{what} nest deeper than the limit of {MAX_DEPTH}, from {from}")]
    TooDeep { what: &'static str, from: String },
    #[error("section {section} has the base {}, which is not defined", quoted(base))]
    UnknownBase { section: String, base: String },
    #[error("no definitions for the architecture {} (there are: {})", quoted(arch), list(known))]
    UnknownArch { arch: String, known: Vec<String> },
    #[error("{arch} has no metric {}; {}", quoted(name), suggest(nearest))]
    UnknownMetric { name: String, arch: String, nearest: Vec<String> },
    #[error("{metric} needs {missing}, which {arch} does not define")]
    Undefined { metric: String, missing: String, arch: String },
    #[error("the expression of {metric}: {error}")]
    Expression { metric: String, error: SyntaxError },
    #[error("{name} is a derived metric, which has no instances")]
    DerivedInstance { name: String },
    #[error(
        "{block} has no instance {index}: its last is {last} (--instances {block}=N changes that)"
    )]
    NoInstance { index: u32, block: String, last: u32 },
    #[error("{arch} has no block {} (there are: {})", quoted(block), list(known))]
    UnknownBlock { block: String, arch: String, known: Vec<String> },
    #[error(
        "{metric} uses the block {block}, whose number of counters is unknown: give --capacity {block}=N"
    )]
    UnknownCapacity { metric: String, block: String },
    #[error(
        "{metric} fits no pass: it needs {needed} counters of the block {block}, which has {capacity}"
    )]
    Oversized { metric: String, block: String, needed: u64, capacity: u64 },
    #[error(
        "the request is beyond the limit of {MAX_METRICS} metrics or {MAX_USES} uses of counters"
    )]
    TooMany,
}

/// What is wrong at one place in a file of definitions. The file's reader adds the place.
#[derive(Debug, thiserror::Error)]
pub(super) enum Invalid {
    #[error("{} is no name for {of}", quoted(name))]
    Name { name: String, of: &'static str },
    #[error("the event of {0} is no number")]
    Event(String),
    #[error("{0} needs an expression, or a block and an event")]
    Incomplete(String),
    #[error("more than the limit of {MAX_SECTIONS} sections or architectures")]
    TooManySections,
}

fn list(names: &[String]) -> String {
    const MOST: usize = 40;
    match names.len() {
        0 => "none".to_owned(),
        1..=MOST => names.join(", "),
        _ => names[..MOST].join(", ") + ", ...",
    }
}

fn suggest(nearest: &[String]) -> String {
    if nearest.is_empty() {
        "--list shows them all".to_owned()
    } else {
        format!("the nearest: {}", list(nearest))
    }
}
