//! rocprofiler-sdk's `counter_defs.yaml`, in both of its layouts.
//!
//! ```text
//! TCC_HIT:                          rocprofiler-sdk:
//!   architectures:                    counters:
//!     gfx90a/gfx942:                  - name: TCC_HIT
//!       block: TCC                      definitions:
//!       event: 17                       - architectures: [gfx90a, gfx942]
//!   description: Hits.                    block: TCC
//!                                         event: 17
//! ```

use std::collections::BTreeMap;
use std::fmt;
use std::marker::PhantomData;
use std::rc::Rc;

use serde::de::{DeserializeOwned, IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_saphyr::budget::BudgetBreach;
use serde_saphyr::{DuplicateKeyPolicy, Location, Spanned, UserMessageFormatter};
use topobind_node::syntax::SyntaxError;

use super::{
    Definition, Document, Field, Invalid, MAX_BYTES, MAX_DEPTH, Section, check_name,
    check_sections, check_size,
};

/// The most values in a file, with each alias counted as what it stands for.
const MAX_VALUES: usize = 500_000;
/// The most characters in a line that holds a value in brackets.
const MAX_LINE: usize = 1_000_000;

/// What stands under a key of the file: one counter, or the list of all.
#[derive(Deserialize)]
struct Entry {
    description: Option<String>,
    /// Each key names architectures, between slashes.
    architectures: Option<Pairs<String, Fields>>,
    counters: Option<Vec<ListedCounter>>,
}

#[derive(Deserialize)]
struct ListedCounter {
    name: Spanned<String>,
    description: Option<String>,
    definitions: Vec<Spanned<Fields>>,
}

#[derive(Deserialize)]
struct Fields {
    /// Only in the list's layout.
    architectures: Option<Vec<String>>,
    expression: Option<String>,
    block: Option<String>,
    event: Option<String>,
}

/// A mapping in the order of the file.
struct Pairs<K, V>(Vec<(K, V)>);

impl<'de, K: Deserialize<'de>, V: Deserialize<'de>> Deserialize<'de> for Pairs<K, V> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct InOrder<K, V>(PhantomData<(K, V)>);

        impl<'de, K: Deserialize<'de>, V: Deserialize<'de>> Visitor<'de> for InOrder<K, V> {
            type Value = Pairs<K, V>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a mapping")
            }

            fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
                let pairs = std::iter::from_fn(|| map.next_entry().transpose());
                pairs.collect::<Result<_, _>>().map(Pairs)
            }
        }

        deserializer.deserialize_map(InOrder(PhantomData))
    }
}

/// Reads a file into one section for each architecture.
pub fn parse(text: &str) -> Result<Document, SyntaxError> {
    check_size(text)?;
    let text = text.trim_start_matches('\u{feff}');
    let is_too_long = |line: &&str| line.len() > MAX_LINE && line.contains(['[', '{']);
    if let Some(line) = text.split(['\n', '\r']).find(is_too_long) {
        let cause = format!("a line is longer than the limit of {MAX_LINE} characters");
        return Err(SyntaxError::at(text, line, cause));
    }
    let entries: Option<Pairs<Spanned<String>, Spanned<Entry>>> =
        deserialize(text).map_err(|error| explain(text, &error))?;
    let mut sections = Sections { text, ..Sections::default() };
    for (name, entry) in entries.iter().flat_map(|entries| &entries.0) {
        sections.add_entry(name, entry)?;
    }
    let section =
        |(name, definitions): (&str, _)| Section { name: name.to_owned(), base: None, definitions };
    let sections = sections.by_arch.into_iter().map(section).collect();
    Ok(Document { includes: Vec::new(), sections })
}

fn deserialize<T: DeserializeOwned>(text: &str) -> Result<T, Box<serde_saphyr::Error>> {
    let options = serde_saphyr::options! {
        budget: serde_saphyr::budget! {
            max_depth: MAX_DEPTH,
            max_nodes: MAX_VALUES,
            max_events: 2 * MAX_VALUES,
            max_aliases: MAX_VALUES,
            max_anchors: MAX_VALUES,
            max_total_scalar_bytes: MAX_BYTES,
            enforce_alias_anchor_ratio: false,
        },
        duplicate_keys: DuplicateKeyPolicy::LastWins,
        emit_comments: false,
        with_snippet: false,
    };
    serde_saphyr::from_str_with_options(text, options).map_err(Box::new)
}

/// The cause of a failure. Malformed or oversized YAML is named before a value of the wrong shape.
fn explain(text: &str, error: &serde_saphyr::Error) -> SyntaxError {
    use serde_saphyr::Error::{AliasError, AliasReplayLimitExceeded, Budget};
    let words = |error: &serde_saphyr::Error| {
        let message = error.render_with_formatter(&UserMessageFormatter);
        let cause = message.rsplit_once(" at line ").map_or(&*message, |(cause, _)| cause);
        cause.chars().take(200).collect::<String>()
    };
    let earlier = match error {
        Budget { .. } => None,
        _ => deserialize::<IgnoredAny>(text).err(),
    };
    let fault = earlier.as_deref().unwrap_or(error);
    let cause = match fault {
        Budget { breach: BudgetBreach::Depth { .. }, .. } => {
            format!("values nest deeper than the limit of {MAX_DEPTH}")
        }
        Budget { .. } | AliasReplayLimitExceeded { .. } => too_large(),
        // The library passes on what went wrong inside an alias as text.
        AliasError { msg, .. } if msg.contains("budget") || msg.contains("limit") => too_large(),
        _ if earlier.is_some() => words(fault),
        _ => format!("expected counter definitions: {}", words(fault)),
    };
    let place = fault.location().unwrap_or(Location::UNKNOWN);
    if cause.starts_with("unclosed") {
        let cause = format!("the text is cut off: {cause} in line {}", place.line());
        return SyntaxError::new(text, text.len(), cause);
    }
    at(text, place, cause)
}

fn too_large() -> String {
    let mebibytes = MAX_BYTES >> 20;
    format!("written out, this is beyond the limit of {MAX_VALUES} values or {mebibytes} MiB")
}

fn at(text: &str, place: Location, cause: impl ToString) -> SyntaxError {
    let characters = text.chars().take(place.span().offset() as usize);
    SyntaxError::new(text, characters.map(char::len_utf8).sum(), cause.to_string())
}

#[derive(Default)]
struct Sections<'a> {
    text: &'a str,
    by_arch: BTreeMap<&'a str, Vec<Rc<Definition>>>,
    /// The text copied so far. Each of a counter's definitions has its own copy of the description.
    bytes: usize,
    /// The architectures named so far. One key, a single value to YAML, can name many.
    listed: usize,
}

impl<'a> Sections<'a> {
    fn add_entry(
        &mut self,
        name: &Spanned<String>,
        entry: &'a Spanned<Entry>,
    ) -> Result<(), SyntaxError> {
        let text = self.text;
        let lacks = |place, key| at(text, place, format_args!("expected the key \"{key}\""));
        let Entry { description, architectures, counters } = &entry.value;
        if name.value == "rocprofiler-sdk" {
            for counter in counters.as_ref().ok_or_else(|| lacks(entry.referenced, "counters"))? {
                for Spanned { value: fields, referenced, .. } in &counter.definitions {
                    let archs = fields.architectures.as_ref();
                    let archs = archs.ok_or_else(|| lacks(*referenced, "architectures"))?;
                    let archs = archs.iter().map(String::as_str).collect();
                    self.add(&counter.name, &counter.description, fields, archs)?;
                }
            }
            return Ok(());
        }
        let pairs =
            architectures.as_ref().ok_or_else(|| lacks(entry.referenced, "architectures"))?;
        pairs.0.iter().try_for_each(|(archs, fields)| {
            self.add(name, description, fields, archs.split('/').collect())
        })
    }

    fn add(
        &mut self,
        name: &Spanned<String>,
        description: &Option<String>,
        fields: &Fields,
        archs: Vec<&'a str>,
    ) -> Result<(), SyntaxError> {
        let text = self.text;
        let refuse = |why: Invalid| at(text, name.referenced, why);
        let description = description.as_deref().unwrap_or_default();
        self.bytes += name.value.len() + description.len();
        self.listed += archs.len();
        if self.bytes > MAX_BYTES || self.listed > MAX_VALUES {
            return Err(at(text, name.referenced, too_large()));
        }
        let definition = Definition::new(&name.value, description, |field| match field {
            Field::Expression => fields.expression.as_deref(),
            Field::Block => fields.block.as_deref(),
            Field::Event => fields.event.as_deref(),
        });
        let definition = Rc::new(definition.map_err(refuse)?);
        for arch in archs.into_iter().map(str::trim) {
            self.by_arch.entry(arch).or_default().push(Rc::clone(&definition));
            check_name(arch, "an architecture").map_err(refuse)?;
            check_sections(self.by_arch.len()).map_err(refuse)?;
        }
        Ok(())
    }
}
