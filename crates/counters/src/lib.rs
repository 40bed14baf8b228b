//! From the names of profiler metrics to the passes in which rocprof can collect them.
//!
//! Each hardware block of an AMD GPU has a few counters, so a program is run once for each set of
//! metrics that fits. A [`Library`] holds the site's definitions, a [`Catalog`] those of one
//! architecture, and [`plan`] packs the wanted metrics with [`topobind_node::rounds`].

mod blocks;
mod catalog;
mod error;
pub mod expression;
mod library;
mod passes;
pub mod presets;
pub mod rocprof_input;
pub mod tags;
pub mod yaml;

use std::rc::Rc;

pub use blocks::Blocks;
pub use catalog::Catalog;
pub use error::Error;
use error::Invalid;
pub use library::{Library, installed};
pub use passes::{Passes, plan};

/// The most bytes in one file, and in all definition files together.
pub const MAX_BYTES: usize = 8 << 20;
/// The most definition files, included ones too.
pub const MAX_FILES: usize = 64;
/// The most sections, or architectures, in one file.
pub const MAX_SECTIONS: usize = 10_000;
/// How deep bases, derived metrics, brackets and YAML may each nest.
pub const MAX_DEPTH: usize = 32;
/// The most metrics in one request.
pub const MAX_METRICS: usize = 10_000;
/// The most instances of a block.
pub const MAX_INSTANCES: u32 = 1024;
/// The most uses of counters in all the metrics that a request reaches. Real ones have thousands.
pub const MAX_USES: usize = 1_000_000;

/// A name that rocprof can collect.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Definition {
    pub name: String,
    pub description: String,
    pub kind: Kind,
}

/// Where a metric's value comes from.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(untagged)]
pub enum Kind {
    /// One counter in each instance of a hardware block.
    Basic { block: String, event: u32 },
    /// A formula over other metrics.
    Derived { expression: String },
}

/// The definitions under one name: an architecture, or a set that architectures build on.
#[derive(Debug, Default)]
pub struct Section {
    pub name: String,
    /// The section whose definitions this one starts from.
    pub base: Option<String>,
    pub definitions: Vec<Rc<Definition>>,
}

/// What one file of definitions holds.
#[derive(Debug, Default)]
pub struct Document {
    /// Other files, relative to this one, whose sections come first.
    pub includes: Vec<String>,
    pub sections: Vec<Section>,
}

impl Definition {
    /// A definition from the fields that every format has, or what is wrong with them.
    fn new<'a>(
        name: &str,
        description: &str,
        field: impl Fn(Field) -> Option<&'a str>,
    ) -> Result<Self, Invalid> {
        if name.is_empty() || !name.chars().all(expression::is_name_char) {
            return Err(Invalid::Name { name: name.to_owned(), of: "a metric" });
        }
        let field = |which| field(which).map(str::trim).filter(|value| !value.is_empty());
        let kind = match (field(Field::Expression), field(Field::Block), field(Field::Event)) {
            (Some(expression), ..) => Kind::Derived { expression: expression.to_owned() },
            (None, Some(block), Some(event)) => {
                check_name(block, "a block")?;
                let number = event
                    .strip_prefix("0x")
                    .map_or(event.parse(), |hex| u32::from_str_radix(hex, 16));
                let event = number.map_err(|_| Invalid::Event(name.to_owned()))?;
                Kind::Basic { block: block.to_ascii_uppercase(), event }
            }
            _ => return Err(Invalid::Incomplete(name.to_owned())),
        };
        let description = Vec::from_iter(description.split_whitespace()).join(" ");
        Ok(Self { name: name.to_owned(), description, kind })
    }
}

#[derive(Clone, Copy)]
enum Field {
    Expression,
    Block,
    Event,
}

/// Refuses a name that messages could not show as it is.
fn check_name(name: &str, of: &'static str) -> Result<(), Invalid> {
    if name.contains(char::is_control) {
        return Err(Invalid::Name { name: name.to_owned(), of });
    }
    Ok(())
}

/// Refuses more sections than [`MAX_SECTIONS`].
fn check_sections(count: usize) -> Result<(), Invalid> {
    if count > MAX_SECTIONS {
        return Err(Invalid::TooManySections);
    }
    Ok(())
}

/// Refuses text that is past [`MAX_BYTES`].
fn check_size(text: &str) -> Result<(), topobind_node::syntax::SyntaxError> {
    let message = || format!("the text is longer than the limit of {} MiB", MAX_BYTES >> 20);
    if text.len() <= MAX_BYTES {
        Ok(())
    } else {
        Err(topobind_node::syntax::SyntaxError::new(text, 0, message()))
    }
}
