//! The hardware blocks: how many of each a GPU has, and how many counters each of them.

use std::collections::BTreeMap;

use super::expression::{Part, references};
use super::{Catalog, Error, Kind, MAX_INSTANCES};

/// Each block's counters and instances, as AMD's aqlprofile has them. The definition files do not
/// give the counters, and show the instances only where a formula sums over them.
const KNOWN: [(&str, u32, u32); 12] = [
    ("CPC", 2, 1),
    ("CPF", 2, 1),
    ("GDS", 4, 1),
    ("GL2C", 4, 16),
    ("GRBM", 2, 1),
    ("SPI", 6, 1),
    ("SQ", 8, 1),
    ("TA", 2, 16),
    ("TCA", 4, 2),
    ("TCC", 4, 16),
    ("TCP", 4, 16),
    ("TD", 2, 16),
];

#[derive(Clone, Copy, Debug)]
pub(super) struct Block {
    /// The counters of one instance, if known.
    pub capacity: Option<u32>,
    pub instances: u32,
    /// Whether formulas count its instances, as those for the first rocprof must.
    pub counted: bool,
}

/// The blocks of an architecture.
#[derive(Clone, Debug)]
pub struct Blocks {
    arch: String,
    by_name: BTreeMap<String, Block>,
}

impl Blocks {
    pub fn of(catalog: &Catalog) -> Self {
        let known = |(name, capacity, instances): (&str, u32, u32)| {
            let doubled = name == "TCC" && matches!(catalog.arch.as_str(), "gfx908" | "gfx90a");
            let instances = if doubled { 2 * instances } else { instances };
            (name.to_owned(), Block { capacity: Some(capacity), instances, counted: false })
        };
        let mut blocks = Self { arch: catalog.arch.clone(), by_name: KNOWN.map(known).into() };
        for definition in catalog.definitions() {
            match &definition.kind {
                Kind::Basic { block, .. } => drop(blocks.entry(block)),
                // A formula that cannot be read is reported when a request needs it.
                Kind::Derived { expression } => {
                    for reference in references(expression).unwrap_or_default() {
                        let count = match reference.part {
                            Part::First(count) => count,
                            Part::Instance(index) => index.saturating_add(1),
                            _ => continue,
                        };
                        if let Some(Kind::Basic { block, .. }) =
                            catalog.get(reference.name).map(|used| &used.kind)
                        {
                            let block = blocks.entry(block);
                            block.instances = block.instances.max(count.min(MAX_INSTANCES));
                            block.counted = true;
                        }
                    }
                }
            }
        }
        blocks
    }

    fn entry(&mut self, name: &str) -> &mut Block {
        self.by_name.entry(name.to_owned()).or_insert(Block {
            capacity: None,
            instances: 1,
            counted: false,
        })
    }

    /// Overrides how many counters each instance of a block has.
    pub fn set_capacity(&mut self, block: &str, counters: u32) -> Result<(), Error> {
        self.get(block)?;
        self.entry(block).capacity = Some(counters);
        Ok(())
    }

    /// Overrides how many instances of a block there are.
    pub fn set_instances(&mut self, block: &str, instances: u32) -> Result<(), Error> {
        self.get(block)?;
        self.entry(block).instances = instances.clamp(1, MAX_INSTANCES);
        Ok(())
    }

    pub(super) fn get(&self, block: &str) -> Result<Block, Error> {
        self.by_name.get(block).copied().ok_or_else(|| Error::UnknownBlock {
            block: block.to_owned(),
            arch: self.arch.clone(),
            known: self.by_name.keys().cloned().collect(),
        })
    }
}
