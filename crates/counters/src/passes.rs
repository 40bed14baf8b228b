//! Resolving metrics to the counters that they occupy, and packing them.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::rc::Rc;

use topobind_node::rounds;

use super::expression::{self, Part, Reference, is_constant};
use super::{Blocks, Catalog, Error, Kind, MAX_DEPTH, MAX_METRICS, MAX_USES};

/// Metrics in groups that the GPU can each collect in one run.
#[derive(Debug)]
pub struct Passes<'a> {
    pub passes: Vec<Pass<'a>>,
    /// No grouping has fewer passes.
    pub lower_bound: usize,
    /// Counters with many instances that were named without one, which these definitions' rocprof refuses.
    pub unindexed: Vec<&'a str>,
}

#[derive(Debug, Default, serde::Serialize)]
pub struct Pass<'a> {
    pub metrics: Vec<&'a str>,
    /// The counters used in each block's busiest instance.
    pub counters: BTreeMap<&'a str, u32>,
}

/// Groups metrics as rocprofiler does. A repeated name counts once, and no name makes one empty pass.
///
/// A name is a metric, one instance of a counter as in `TCC_HIT[3]`, or a raw event as in `TCC[3]:17`.
pub fn plan<'a>(
    catalog: &'a Catalog,
    blocks: &Blocks,
    names: &'a [impl AsRef<str>],
) -> Result<Passes<'a>, Error> {
    let mut seen = HashSet::new();
    let distinct = names.iter().map(AsRef::as_ref).filter(|name| seen.insert(*name));
    let names: Vec<&str> = distinct.take(MAX_METRICS + 1).collect();
    if names.len() > MAX_METRICS {
        return Err(Error::TooMany);
    }
    let mut resolver =
        Resolver { catalog, blocks, resolved: HashMap::new(), path: Vec::new(), uses: 0 };
    let items: Vec<Uses<'a>> = names
        .iter()
        .map(|name| Ok(with_sum(name, resolver.requested(name)?)))
        .collect::<Result<_, Error>>()?;

    let capacity = |instance: &Instance<'_>| match *instance {
        SUM => Some(1),
        (block, _) => blocks.get(block).ok().and_then(|block| block.capacity),
    };
    let packing = rounds::pack(&items, |instance| capacity(instance).unwrap_or(0).into()).map_err(
        |error| {
            let (metric, block) = (names[error.item].to_owned(), error.resource.0.to_owned());
            match capacity(&error.resource) {
                Some(_) => Error::Oversized {
                    metric,
                    block,
                    needed: error.needed,
                    capacity: error.capacity,
                },
                None => Error::UnknownCapacity { metric, block },
            }
        },
    )?;
    let pass = |group: &Vec<usize>| Pass {
        metrics: group.iter().map(|&item| names[item]).collect(),
        counters: busiest(group.iter().flat_map(|&item| items[item].iter().copied()).collect()),
    };
    let mut passes: Vec<Pass<'a>> = packing.groups.iter().map(pass).collect();
    passes.resize_with(passes.len().max(1), Pass::default);

    let needs_index = |name: &&str| match catalog.get(name).map(|definition| &definition.kind) {
        Some(Kind::Basic { block, .. }) => blocks.get(block).is_ok_and(|block| block.counted),
        _ => false,
    };
    let unindexed = names.iter().copied().filter(needs_index).collect();
    Ok(Passes { passes, lower_bound: packing.lower_bound.max(1), unindexed })
}

/// The counters `SQ_ACCUM_PREV` and `SQ_ACCUM_PREV_HIRES` add up the one that is set just before
/// them. Two metrics in a pass would read the same sum, so each takes the only place of this block.
const SUM: Instance<'static> = ("", 0);

fn with_sum<'a>(metric: &'a str, uses: Uses<'a>) -> Uses<'a> {
    let sums = |(_, setting): &Use<'_>| matches!(setting, Setting::Plain(name) if name.starts_with("SQ_ACCUM_PREV"));
    let own = uses.iter().any(sums).then_some((SUM, Setting::Plain(metric)));
    uses.iter().copied().chain(own).collect()
}

fn busiest<'a>(mut uses: Vec<Use<'a>>) -> BTreeMap<&'a str, u32> {
    uses.retain(|(instance, _)| *instance != SUM);
    uses.sort_unstable();
    uses.dedup();
    let mut most = BTreeMap::new();
    for of_instance in uses.chunk_by(|a, b| a.0 == b.0) {
        let count: &mut u32 = most.entry(of_instance[0].0.0).or_default();
        *count = (*count).max(of_instance.len() as u32);
    }
    most
}

/// A block's name, and which of them.
type Instance<'a> = (&'a str, u32);

/// What a hardware counter is set to count.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Setting<'a> {
    Plain(&'a str),
    /// An event that is accumulated in some mode, and the counter after it, which does that.
    Level(&'a str, &'a str),
    Accumulator(&'a str, &'a str),
}

type Use<'a> = (Instance<'a>, Setting<'a>);
type Uses<'a> = Rc<[Use<'a>]>;

struct Resolver<'a, 'b> {
    catalog: &'a Catalog,
    blocks: &'b Blocks,
    /// The derived metrics done so far.
    resolved: HashMap<&'a str, Uses<'a>>,
    /// The derived metrics being resolved, outermost first.
    path: Vec<&'a str>,
    uses: usize,
}

impl<'a> Resolver<'a, '_> {
    fn requested(&mut self, text: &'a str) -> Result<Uses<'a>, Error> {
        let unknown = || self.catalog.unknown(text);
        match text.split_once(':') {
            Some((block, event)) => {
                let block = expression::single(block)
                    .filter(|_| event.parse::<u32>().is_ok())
                    .ok_or_else(unknown)?;
                self.counted(self.counter(block.name, Reference { name: event, ..block })?)
            }
            None => self.reference(expression::single(text).ok_or_else(unknown)?),
        }
    }

    fn reference(&mut self, reference: Reference<'a>) -> Result<Uses<'a>, Error> {
        let Reference { name, part } = reference;
        let uses =
            match (self.catalog.get(name).map(|definition| &definition.kind), self.path.last()) {
                (Some(Kind::Basic { block, .. }), _) => self.counter(block, reference)?,
                (Some(_), _) if matches!(part, Part::Instance(_)) => {
                    return Err(Error::DerivedInstance { name: name.to_owned() });
                }
                (Some(Kind::Derived { expression }), _) => self.derived(name, expression)?,
                (None, None) => return Err(self.catalog.unknown(name)),
                (None, Some(_)) if is_constant(name) => Uses::default(),
                (None, Some(&metric)) => {
                    let arch = self.catalog.arch.clone();
                    return Err(Error::Undefined {
                        metric: metric.to_owned(),
                        missing: name.to_owned(),
                        arch,
                    });
                }
            };
        self.counted(uses)
    }

    /// Bounds the work, since metrics that build on each other multiply their counters.
    fn counted(&mut self, uses: Uses<'a>) -> Result<Uses<'a>, Error> {
        self.uses += uses.len();
        if self.uses > MAX_USES { Err(Error::TooMany) } else { Ok(uses) }
    }

    fn counter(
        &self,
        block: &'a str,
        Reference { name, part }: Reference<'a>,
    ) -> Result<Uses<'a>, Error> {
        let count = self.blocks.get(block)?.instances;
        let instances = match part {
            Part::Instance(index) if index >= count => {
                return Err(Error::NoInstance { index, block: block.to_owned(), last: count - 1 });
            }
            Part::Instance(index) => index..index + 1,
            Part::First(first) => 0..first.min(count),
            Part::All | Part::Accumulated(_) => 0..count,
        };
        let settings = match part {
            Part::Accumulated(mode) => {
                vec![Setting::Level(name, mode), Setting::Accumulator(name, mode)]
            }
            _ => vec![Setting::Plain(name)],
        };
        Ok(instances
            .flat_map(|index| settings.iter().map(move |&setting| ((block, index), setting)))
            .collect())
    }

    fn derived(&mut self, name: &'a str, formula: &'a str) -> Result<Uses<'a>, Error> {
        if let Some(uses) = self.resolved.get(name) {
            return Ok(Rc::clone(uses));
        }
        if let Some(start) = self.path.iter().position(|outer| *outer == name) {
            let names = self.path[start..].iter().chain([&name]).map(|name| (*name).to_owned());
            return Err(Error::Cycle { what: "definitions", names: names.collect() });
        }
        if self.path.len() == MAX_DEPTH {
            return Err(Error::TooDeep { what: "derived metrics", from: self.path[0].to_owned() });
        }
        let references = expression::references(formula)
            .map_err(|error| Error::Expression { metric: name.to_owned(), error })?;
        self.path.push(name);
        let mut uses = Vec::new();
        for reference in references {
            uses.extend_from_slice(&self.reference(reference)?);
        }
        self.path.pop();
        uses.sort_unstable();
        uses.dedup();
        Ok(Rc::clone(self.resolved.entry(name).or_insert(uses.into())))
    }
}
