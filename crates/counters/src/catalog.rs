//! The metrics of one architecture.

use std::collections::HashMap;
use std::rc::Rc;

use super::{Definition, Error};

/// An architecture's metrics, each name once.
#[derive(Debug)]
pub struct Catalog {
    pub arch: String,
    definitions: Vec<Rc<Definition>>,
    places: HashMap<String, usize>,
}

impl Catalog {
    /// A later definition of a name replaces an earlier one in its place.
    pub(super) fn new(arch: String, all: Vec<Rc<Definition>>) -> Self {
        let mut catalog = Self { arch, definitions: Vec::new(), places: HashMap::new() };
        for definition in all {
            match catalog.places.get(&definition.name) {
                Some(&place) => catalog.definitions[place] = definition,
                None => {
                    catalog.places.insert(definition.name.clone(), catalog.definitions.len());
                    catalog.definitions.push(definition);
                }
            }
        }
        catalog
    }

    /// All metrics, in the order of their files.
    pub fn definitions(&self) -> impl Iterator<Item = &Definition> {
        self.definitions.iter().map(Rc::as_ref)
    }

    pub fn get(&self, name: &str) -> Option<&Definition> {
        self.places.get(name).map(|&place| &*self.definitions[place])
    }

    /// The error for a name that is not here, with the names most like it.
    pub(super) fn unknown(&self, name: &str) -> Error {
        const SHOWN: usize = 3;
        const LEAST_LIKENESS: f64 = 0.4;
        // The comparison takes the product of the lengths, and no real name is this long.
        let plain = |name: &str| String::from_iter(name.chars().take(64)).to_ascii_uppercase();
        let wanted = plain(name);
        let likeness = |name: &str| {
            let name = plain(name);
            let part = if name.contains(&wanted) { LEAST_LIKENESS } else { 0.0 };
            strsim::normalized_levenshtein(&wanted, &name).max(part)
        };
        let scored = self
            .definitions()
            .take(super::MAX_METRICS)
            .map(|metric| (likeness(&metric.name), &metric.name));
        let mut near: Vec<_> = scored.filter(|(likeness, _)| *likeness >= LEAST_LIKENESS).collect();
        near.sort_by(|a, b| b.0.total_cmp(&a.0));
        let nearest = near.into_iter().take(SHOWN).map(|(_, name)| name.clone()).collect();
        Error::UnknownMetric { name: name.to_owned(), arch: self.arch.clone(), nearest }
    }
}
