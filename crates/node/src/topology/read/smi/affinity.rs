//! The last columns of `nvidia-smi topo -m`: the CPUs and the NUMA nodes near each GPU.
//!
//! The tool leaves a cell empty if it does not know it, and a paste may lose a tab. So a row with
//! fewer values than columns has several readings. The gaps around the values, or else the other
//! rows, must rule out all but one.

use super::NO_COLUMN;
use super::grammar::{self, NOT_AVAILABLE, is_bar, is_plain_list};
use crate::idset::IdSet;
use crate::syntax::{SyntaxError, quoted};
use crate::topology::read::paste::{end_of, offset};
use crate::topology::resolve::{CUT_CPU_LISTS, NUMA_RANGE};
use crate::topology::{Error, Facts, limits};

/// No GPU is near more NUMA nodes than this.
const MOST_NODES: usize = 32;

/// The end of the header.
pub(super) struct Titles<'a> {
    pub last_device: &'a str,
    /// CPU Affinity, NUMA Affinity and GPU NUMA ID, as far as the table has them.
    pub titles: Vec<&'a str>,
}

/// The end of a GPU's row.
pub(super) struct Tail<'a> {
    last_link: &'a str,
    values: Vec<&'a str>,
    /// All that follows the last link.
    text: &'a str,
}

impl<'a> Tail<'a> {
    pub(super) fn read(
        text: &str,
        last_link: &'a str,
        rest: &'a str,
        columns: usize,
    ) -> Result<Self, Error> {
        let (values, after) = grammar::tokens(rest, columns, grammar::value);
        let extra = grammar::skip_gap(after);
        if extra.is_empty() {
            Ok(Self { last_link, values, text: rest })
        } else if values.len() == columns || grammar::link(extra).is_ok() {
            Err(Error::at(text, extra, NO_COLUMN))
        } else {
            let found = quoted(grammar::word(extra));
            Err(Error::at(text, extra, format!("expected a list such as 0-3,8, not {found}")))
        }
    }

    pub(super) fn values(&self) -> &[&'a str] {
        &self.values
    }

    /// The gap before a value, or after the last one.
    fn gap(&self, value: usize) -> &'a str {
        let end_of = |value: &str| offset(self.text, value) + value.len();
        let start = value.checked_sub(1).map_or(0, |before| end_of(self.values[before]));
        let end = self.values.get(value).map_or(self.text.len(), |next| offset(self.text, next));
        &self.text[start..end]
    }
}

/// A row's CPUs and NUMA nodes, as written. What is unknown is empty.
#[derive(Clone, Copy, Default, PartialEq)]
struct Reading<'a> {
    cpus: &'a str,
    nodes: &'a str,
}

impl<'a> Reading<'a> {
    fn new(cpus: &'a str, nodes: &'a str) -> Self {
        let known = |list| if list == NOT_AVAILABLE { "" } else { list };
        Self { cpus: known(cpus), nodes: known(nodes) }
    }
}

/// The numbers in a list. A malformed one has none.
fn members(list: &str) -> IdSet {
    list.parse().unwrap_or_default()
}

fn separators(gap: &str) -> Option<usize> {
    let (bars, tabs) = (gap.matches(is_bar).count(), gap.matches('\t').count());
    [bars, tabs].into_iter().find(|count| *count > 0)
}

impl<'a> Titles<'a> {
    /// The distance from the last device's name to a title.
    fn start(&self, title: usize) -> usize {
        offset(self.last_device, self.titles[title])
    }

    /// The blanks that stand for a tab between the titles. Zero if they are lost.
    fn step(&self) -> usize {
        let gaps = self.titles.windows(2).map(|pair| offset(pair[0], pair[1]) - pair[0].len());
        gaps.max().unwrap_or(0)
    }

    /// Whether the gap before a row's first value holds an empty cell. `None` if the header's
    /// spacing cannot tell.
    fn skips_cpus(&self, tail: &Tail<'_>) -> Option<bool> {
        let gap = tail.gap(0);
        if let Some(count) = separators(gap) {
            return Some(count > 1);
        }
        // An X has a blank on each side.
        let blanks = gap.len().saturating_sub(usize::from(tail.last_link == "X"));
        let lines_up = |title| (tail.last_link.len() + gap.len()).abs_diff(self.start(title)) <= 1;
        let two_steps = 2 * self.step();
        if self.step() == 0 {
            return None;
        } else if self.step() > 1 && lines_up(0) {
            return if blanks == two_steps { None } else { Some(false) };
        }
        Some(lines_up(1) || blanks >= two_steps)
    }

    /// Whether the gap after a row's first value holds an empty cell.
    fn skips_nodes(&self, tail: &Tail<'_>) -> bool {
        let gap = tail.gap(1);
        match (separators(gap), self.titles.len()) {
            (Some(bars), _) if gap.contains(is_bar) => bars > 1,
            (Some(_), 2) => true,
            // The tool puts two tabs before the last column.
            (Some(tabs), _) => tabs > 2,
            (None, _) if tail.values.len() == 1 => false,
            (None, _) => {
                let width = self.start(2) - self.start(1);
                let evenly_spaced = width == self.titles[1].len() + self.step();
                gap.len() > width
                    || evenly_spaced && !gap.is_empty() && gap.len() == 3 * self.step()
            }
        }
    }

    /// The reading of a row, if its own cells and gaps leave no doubt.
    fn certain(&self, tail: &Tail<'a>) -> Option<Reading<'a>> {
        let full = tail.values.len() == self.titles.len();
        match tail.values[..] {
            [] | [NOT_AVAILABLE] | [NOT_AVAILABLE, NOT_AVAILABLE] => Some(Reading::default()),
            [cpus] if full => Some(Reading::new(cpus, "")),
            [cpus, nodes, ..] if full => Some(Reading::new(cpus, nodes)),
            // The last of three cells is never empty, so it is cut off or has run into this one.
            [_] if self.titles.len() == 3 => None,
            [nodes, ..] if self.skips_cpus(tail) == Some(true) => Some(Reading::new("", nodes)),
            [cpus, ..] if self.skips_nodes(tail) => Some(Reading::new(cpus, "")),
            // The last column was left out. One digit cannot be two cells.
            [cpus, node] if node.len() == 1 && tail.gap(1) == "\t" && cpus.contains('-') => {
                Some(Reading::new(cpus, node))
            }
            _ => None,
        }
    }

    /// The one reading of a row's lone list that fits the `others`, which are certain. `all_alike`
    /// says that there are several rows and none is certain, so that no one lost tab is the cause.
    fn by_elimination(
        &self,
        tail: &Tail<'a>,
        others: &[Reading<'a>],
        all_alike: bool,
    ) -> Option<Reading<'a>> {
        const LONGEST: usize = 256;
        let ([list] | [list, NOT_AVAILABLE]) = tail.values[..] else { return None };
        if list.len() > LONGEST || tail.values.len() + 1 < self.titles.len() {
            return None;
        }
        let splits = (1..list.len()).map(|at| Reading::new(&list[..at], &list[at..]));
        let mut readings: Vec<Reading<'a>> = splits.collect();
        readings.retain(|split| is_plain_list(split.cpus) && is_plain_list(split.nodes));
        if let Some(same) = readings.iter().find(|split| others.contains(split)) {
            return Some(*same);
        }

        let others_have_nodes = others.iter().any(|other| !other.nodes.is_empty());
        readings.retain(|split| {
            let (cpus, nodes) = (members(split.cpus), members(split.nodes));
            let is_odd = cpus.len() == 1 && nodes.len() > 1;
            // Without a sign that the table has NUMA nodes, 0-31 is not CPUs 0-3 on node 1.
            !is_odd && (others_have_nodes || !cpus.contains(0) || nodes.contains(0))
        });
        let count = members(list).len();
        let keeps_gaps = separators(tail.gap(0)).is_some() || self.step() > 1;
        if count > 1 {
            readings.push(Reading::new(list, ""));
        }
        let in_first_column = all_alike && keeps_gaps && self.skips_cpus(tail) == Some(false);
        if count == 1 || count > 1 && !in_first_column {
            readings.push(Reading::new("", list));
        }

        // The CPUs of two GPUs are apart, or one's are among the other's.
        let other_cpus: Vec<IdSet> = others.iter().map(|other| members(other.cpus)).collect();
        readings.retain(|reading| {
            let (cpus, nodes) = (members(reading.cpus), members(reading.nodes));
            let fits = |other: &IdSet| [0, cpus.len(), other.len()].contains(&cpus.overlap(other));
            let in_range = nodes.iter().all(|id| (id as usize) < limits::NUMA_NODES);
            nodes.len() <= MOST_NODES && in_range && other_cpus.iter().all(fits)
        });
        if let [only] = readings[..] { Some(only) } else { None }
    }

    fn read(&self, text: &str, tails: &[Tail<'a>]) -> Result<Vec<Reading<'a>>, Error> {
        let certain: Vec<_> = tails.iter().map(|tail| self.certain(tail)).collect();
        let mut others: Vec<Reading<'a>> = certain.iter().flatten().copied().collect();
        others.dedup();
        let all_alike = tails.len() > 1 && others.is_empty();
        let settle = |(tail, certain): (&Tail<'a>, Option<Reading<'a>>)| {
            certain.or_else(|| self.by_elimination(tail, &others, all_alike)).ok_or_else(|| {
                let cause = format!(
                    "{} may be CPUs or NUMA nodes, or both run together, since the row lacks a \
                     cell; restore the table's tabs, or write N/A in the empty cell",
                    quoted(tail.values[0])
                );
                Error::at(text, tail.values[0], cause)
            })
        };
        tails.iter().zip(certain).map(settle).collect()
    }

    /// Gives each GPU its CPUs and its NUMA node, where the table really names them.
    pub(super) fn locate(
        &self,
        text: &str,
        tails: &[Tail<'a>],
        facts: &mut Facts,
    ) -> Result<(), Error> {
        for list in tails.iter().flat_map(|tail| &tail.values) {
            if list.ends_with([',', '-', '.']) {
                return Err(Error::at(text, end_of(list), "the list is cut off"));
            } else if list.len() > limits::LIST_BYTES {
                let cause = Error::too_many("bytes in a list", limits::LIST_BYTES);
                return Err(Error::at(text, list, cause.to_string()));
            }
        }
        let readings = self.read(text, tails)?;
        let parse = |list: &str| {
            list.parse::<IdSet>()
                .map_err(|error: SyntaxError| Error::at(text, list, error.message()))
        };
        let cut = readings.iter().any(|reading| may_be_cut(reading.cpus));
        facts.cpu_lists_are_numa_nodes = true;
        for (gpu, reading) in readings.iter().enumerate() {
            let (cpus, nodes) = (parse(reading.cpus)?, parse(reading.nodes)?);
            let cpus = if cut { IdSet::new() } else { cpus };
            if let Some(id) = nearest_node(&nodes) {
                facts.gpus[gpu].gpu.numa = Some(id);
                let node = facts.numa_node(id)?;
                node.cpus = node.cpus.union(&cpus);
            } else if !nodes.is_empty() {
                facts.cpu_lists_are_numa_nodes = false;
                facts.note(NUMA_RANGE);
            }
            facts.gpus[gpu].gpu.cpus = cpus;
        }
        if cut {
            facts.note(CUT_CPU_LISTS);
        }
        Ok(())
    }
}

/// Whether the tool may have cut a list short. Without a mark, it stops adding ranges once the
/// list is about as wide as the column's title, as in `0,2,4,6,8,10`. Two ranges are taken to be
/// the first and the second threads of some cores, and so to be whole.
fn may_be_cut(cpus: &str) -> bool {
    const WIDTH: usize = "CPU Affinity".len();
    let Some((earlier, _)) = cpus.rsplit_once(',') else { return false };
    earlier.contains(',') && earlier.len() < WIDTH && cpus.len() + ",9".len() >= WIDTH
}

/// The one NUMA node that a list names for a GPU. On Grace, as in `0,2-17`, the processor's node
/// is followed by eight nodes for the memory of each of its GPUs. Some drivers leave out the first
/// of each eight, which is the GPU NUMA ID, as in `0,3-9,11-17`.
fn nearest_node(nodes: &IdSet) -> Option<u32> {
    let first = nodes.first()?;
    let rest: Vec<u32> = nodes.iter().skip(1).collect();
    let mut runs = rest.chunk_by(|a, b| a + 1 == *b);
    let on_grace = runs.all(|run| run.len() == 7 || run.len().is_multiple_of(8));
    (on_grace && !nodes.contains(first + 1)).then_some(first)
}
