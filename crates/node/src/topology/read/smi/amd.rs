//! The output of `rocm-smi` (`--showtopo`, `--shownodesbw`, `--showbus`) and `amd-smi topology`.
//!
//! Each table is optional, and they may come in any order. That of hops is ignored: it says 1 of
//! every XGMI pair, wired or not.

use super::grammar::{self, NOT_AVAILABLE, is_gap, plain_number, skip_gap};
use super::{NO_COLUMN, NO_HEADER, Row, check_gpu_columns, rows};
use crate::syntax::quoted;
use crate::topology::facts::{Claim, GpuFacts, pairs};
use crate::topology::pcie::Distance;
use crate::topology::read::kfd;
use crate::topology::read::paste::{self, offset};
use crate::topology::{Error, Facts, LinkKind, Vendor, limits};

/// KFD's weight for a PCIe pair within a NUMA node. Between nodes it adds their distance.
const PCIE_WEIGHT: u64 = 40;

/// The most XGMI links of one pair that a glued cell is taken to mean.
const MOST_LINKS: u64 = 16;

/// `50000-200000`: the MB/s of one link, and of all.
fn rates(cell: &str) -> Option<(u64, u64)> {
    let (least, most) = cell.split_once('-')?;
    least.parse().ok().zip(most.parse().ok())
}

/// Parts ranges that ran together, as amd-smi prints those that fill its columns:
/// `819200-8192000-0`. A range ends at a small multiple of its start. `None` if that leaves no
/// reading, or several.
fn part_ranges(mut ranges: &str) -> Option<Vec<&str>> {
    let mut parts = Vec::new();
    while let Some((least, rest)) = ranges.split_once('-')
        && let Some((joined, _)) = rest.split_once('-')
        && parts.len() <= limits::GPUS
    {
        let one = plain_number(least)?;
        let is_total = |most| (1..=MOST_LINKS).any(|links| one.checked_mul(links) == Some(most));
        let mut ends = (1..joined.len().min(20)).filter(|at| {
            plain_number(&joined[..*at]).is_some_and(is_total)
                && plain_number(&joined[*at..]).is_some()
        });
        let (Some(end), None) = (ends.next(), ends.next()) else { return None };
        let (range, later) = ranges.split_at(least.len() + 1 + end);
        parts.push(range);
        ranges = later;
    }
    parts.push(ranges);
    Some(parts)
}

/// Parts the weights in the row of a GPU: its own is 0, and any other has two digits.
fn part_weights<'a>(words: &[&'a str], gpu: usize) -> Option<Vec<&'a str>> {
    let mut parts = Vec::new();
    for mut word in words.iter().copied() {
        while !word.is_empty() && parts.len() <= limits::GPUS {
            let own = parts.len() == gpu;
            let length = if word == NOT_AVAILABLE { word.len() } else { 2 - usize::from(own) };
            let (weight, rest) = word.split_at_checked(length)?;
            if weight != NOT_AVAILABLE && weight.starts_with('0') != own {
                return None;
            }
            parts.push(weight);
            word = rest;
        }
    }
    Some(parts)
}

#[derive(Clone, Copy, PartialEq)]
enum Subject {
    Weight,
    Type,
    Bandwidth,
}

impl Subject {
    /// What these rows are about, if it is of use. `before` is the text that holds their title.
    fn of(rows: &[Row<'_>], before: &str) -> Option<Self> {
        let any = |test: fn(&str) -> bool| rows.iter().any(|row| test(row.cells));
        let has_range = |cells: &str| {
            cells.as_bytes().windows(3).any(|at| matches!(at, [b'0'..=b'9', b'-', b'0'..=b'9']))
        };
        // Hops have one digit each.
        let digits = rows.iter().flat_map(|row| row.cells.bytes()).filter(u8::is_ascii_digit);
        if any(has_range) {
            Some(Self::Bandwidth)
        } else if any(|cells| cells.contains("XGMI") || cells.contains("PCIE")) {
            Some(Self::Type)
        } else if digits.count() > rows.len() * rows.len()
            && !any(|cells| cells.contains("SELF") || cells.contains(','))
            && ["Weight", "WEIGHT", "weight"].iter().any(|title| before.contains(title))
        {
            Some(Self::Weight)
        } else {
            None
        }
    }

    fn expected(self, text: &str, found: &str) -> Error {
        let wanted = match self {
            Self::Weight => "a weight",
            Self::Type => "XGMI or PCIE",
            Self::Bandwidth => "a range such as 50000-200000",
        };
        Error::at(text, found, format!("expected {wanted}, not {}", quoted(grammar::word(found))))
    }

    fn allows(self, cell: &str) -> bool {
        match self {
            _ if cell == NOT_AVAILABLE => true,
            Self::Weight => cell.parse::<u64>().is_ok(),
            Self::Type => cell == "XGMI" || cell == "PCIE",
            Self::Bandwidth => rates(cell).is_some_and(|(least, most)| least <= most),
        }
    }

    /// The `count` cells in the row of a GPU.
    fn cells<'a>(
        self,
        text: &str,
        (gpu, row): (usize, Row<'a>),
        count: usize,
    ) -> Result<Vec<&'a str>, Error> {
        let (mut cells, rest) = grammar::tokens(row.cells, count + 1, grammar::amd_cell);
        if cells.len() <= count && !skip_gap(rest).is_empty() {
            return Err(self.expected(text, skip_gap(rest)));
        }
        if cells.len() < count && self == Self::Bandwidth {
            let parted = cells.iter().map(|cell| part_ranges(cell).ok_or(*cell));
            let parted = parted.collect::<Result<Vec<_>, _>>().map_err(|cell| {
                let cause = format!("cannot tell where the ranges in {} end", quoted(cell));
                Error::at(text, cell, cause)
            })?;
            cells = parted.concat();
        } else if cells.len() < count && self == Self::Weight {
            cells = part_weights(&cells, gpu).unwrap_or(cells);
        }
        if let Some(extra) = cells.get(count) {
            return Err(Error::at(text, extra, NO_COLUMN));
        } else if cells.len() < count {
            return Err(row.cut_off(text, cells.len(), count));
        }
        match cells.iter().enumerate().find(|(to, cell)| *to != gpu && !self.allows(cell)) {
            Some((_, cell)) => Err(self.expected(text, cell)),
            None => Ok(cells),
        }
    }
}

#[derive(Default)]
struct Output<'a> {
    /// The names of the tables' columns.
    names: Vec<&'a str>,
    tables: [Option<Vec<Vec<&'a str>>>; 3],
    /// The GPUs that lines of properties describe, each with the last such line.
    gpus: Vec<(GpuFacts, &'a str)>,
    /// How many tables were met, and where the last one starts.
    tables_met: usize,
    last_table: usize,
}

fn name(input: &str) -> grammar::Parsed<'_> {
    grammar::gpu(input).or_else(|_| grammar::address(input))
}

/// Whether a line, from a row's name on, has two cells or more and nothing else.
fn is_row(start: &str) -> bool {
    let Ok((cells, _)) = name(start) else { return false };
    let (cells, rest) = grammar::tokens(cells, limits::GPUS, grammar::amd_cell);
    cells.len() > 1 && skip_gap(rest).is_empty()
}

/// `None` if the text has no row of these tools' output.
pub(super) fn read(text: &str) -> Result<Option<Facts>, Error> {
    let mut output = Output::default();
    let mut lines = paste::lines(text);
    // The last line that named a GPU, from its first column on, if it may be a header.
    let mut header: Option<&str> = None;
    while let Some(line) = lines.next() {
        if let Some((value, (gpu, key))) = grammar::find_property(line) {
            output.add_property(text, line, (gpu, key, value.trim_matches(is_gap)))?;
            continue;
        }
        let Some(start) = grammar::from_row_name(line) else { continue };
        if let Some(header) = header.take()
            && let Some(names) = column_names(header, line)
        {
            output.add_table(text, names, &mut std::iter::once(line).chain(&mut lines))?;
        } else if is_row(start) {
            return Err(Error::at(text, start, NO_HEADER));
        } else {
            header = grammar::from_first_column(line);
        }
    }
    if output.names.is_empty() && output.gpus.is_empty() {
        return Ok(None);
    }
    output.into_facts(text).map(Some)
}

/// The names in `header`, if it holds nothing else and `line` is the row of the first.
fn column_names<'a>(header: &'a str, line: &str) -> Option<Vec<&'a str>> {
    let (_, first) = name(skip_gap(header)).ok()?;
    let cells = skip_gap(Row::named(first, line)?.cells);
    let is_cell = grammar::amd_cell(cells).is_ok()
        || ["ENABLED", "DISABLED", "True", "False"].iter().any(|cell| cells.starts_with(cell));
    if !is_cell {
        return None;
    }
    let token = if first.starts_with("GPU") { grammar::gpu } else { grammar::address };
    let (names, rest) = grammar::tokens(header, limits::GPUS + 1, token);
    // Two lines of talk about one GPU are no table.
    if names.len() == 1 && !skip_gap(grammar::amd_cell(cells).ok()?.0).is_empty() {
        return None;
    }
    (names.len() > limits::GPUS || skip_gap(rest).is_empty()).then_some(names)
}

impl<'a> Output<'a> {
    fn add_property(
        &mut self,
        text: &str,
        line: &'a str,
        (gpu, key, value): (usize, &str, &str),
    ) -> Result<(), Error> {
        if gpu >= limits::GPUS {
            return Err(Error::at(text, line, Error::too_many("GPUs", limits::GPUS).to_string()));
        } else if gpu > self.gpus.len() {
            return Err(Error::at(
                text,
                line,
                format!("the lines of GPU[{}] are missing", self.gpus.len()),
            ));
        } else if gpu == self.gpus.len() {
            self.gpus.push((GpuFacts::new(Vendor::Amd), line));
        }
        self.gpus[gpu].1 = line;
        let gpu = &mut self.gpus[gpu].0.gpu;
        let expected =
            |what| Error::at(text, value, format!("expected {what}, not {}", quoted(value)));
        if key.starts_with("PCI") {
            gpu.pci = Some(value.parse().map_err(|_| expected("a PCI address"))?);
        } else if value != "-1" && value != NOT_AVAILABLE {
            // The affinity comes second, and is Linux's own number.
            gpu.numa = Some(value.parse().map_err(|_| expected("a NUMA node"))?);
        }
        Ok(())
    }

    fn add_table(
        &mut self,
        text: &str,
        names: Vec<&'a str>,
        lines: &mut impl Iterator<Item = &'a str>,
    ) -> Result<(), Error> {
        let header = names[0];
        let refuse = |error: Error| Error::at(text, header, error.to_string());
        Facts::check_count(names.len()).map_err(refuse)?;
        self.tables_met += 1;
        if self.tables_met > limits::TABLES {
            return Err(refuse(Error::too_many("tables", limits::TABLES)));
        } else if header.starts_with("GPU") {
            check_gpu_columns(text, &names)?;
        }
        if !self.names.is_empty() && self.names != names {
            let cause =
                "this table has other GPUs than the one before; is it cut off, or another node's?";
            return Err(Error::at(text, header, cause));
        }
        let rows = rows(text, names[names.len() - 1], lines, &names)?;
        self.names = names;
        let before = &text[self.last_table..offset(text, header)];
        self.last_table += before.len();
        let Some(subject) = Subject::of(&rows, before) else { return Ok(()) };
        let cells =
            rows.iter().copied().enumerate().map(|row| subject.cells(text, row, rows.len()));
        let cells = cells.collect::<Result<Vec<_>, _>>()?;
        match self.tables[subject as usize].replace(cells) {
            Some(earlier) if Some(&earlier) != self.tables[subject as usize].as_ref() => {
                Err(Error::at(
                    text,
                    header,
                    "this table is given twice, with different values; give one node's",
                ))
            }
            _ => Ok(()),
        }
    }

    fn into_facts(self, text: &str) -> Result<Facts, Error> {
        let (listed, columns) = (self.gpus.len(), self.names.len());
        if let Some((_, line)) = self.gpus.last()
            && columns > 0
            && listed != columns
        {
            return Err(Error::at(
                text,
                line,
                format!(
                    "the tables have {columns} GPUs, and these lines {listed}; are they cut off?"
                ),
            ));
        }
        let mut gpus: Vec<GpuFacts> = self.gpus.iter().map(|(facts, _)| facts.clone()).collect();
        gpus.resize(listed.max(columns), GpuFacts::new(Vendor::Amd));
        for (facts, name) in gpus.iter_mut().zip(&self.names) {
            facts.gpu.pci = name.parse().ok().or(facts.gpu.pci);
        }
        let mut facts = Facts::new(gpus)?;
        let ordered = || pairs(columns).flat_map(|(a, b)| [(a, b), (b, a)]);
        let rated = ordered().any(|(a, b)| self.rates(a, b).is_some_and(|(_, most)| most > 0));
        for (a, b) in ordered() {
            let located = facts.gpus[a].gpu.numa.and(facts.gpus[b].gpu.numa).is_some();
            facts.set(a, b, self.claim(a, b, rated, located));
        }
        if rated {
            facts.route_within_hives();
            pairs(columns).for_each(|(a, b)| facts.default_to(a, b, Claim::of(LinkKind::Pcie)));
        }
        kfd::join_partitions(&mut facts);
        Ok(facts)
    }

    fn cell(&self, subject: Subject, from: usize, to: usize) -> Option<&'a str> {
        self.tables[subject as usize]
            .as_ref()
            .map(|cells| cells[from][to])
            .filter(|cell| *cell != NOT_AVAILABLE)
    }

    fn rates(&self, from: usize, to: usize) -> Option<(u64, u64)> {
        self.cell(Subject::Bandwidth, from, to).and_then(rates)
    }

    /// `rated`: the driver gives some pair a rate. `located`: both GPUs' NUMA nodes are known.
    fn claim(&self, from: usize, to: usize, rated: bool, located: bool) -> Option<Claim> {
        let weight = self.cell(Subject::Weight, from, to).and_then(|cell| cell.parse::<u64>().ok());
        let rates = if rated || weight.is_some() { self.rates(from, to) } else { None };
        let is_xgmi = match (self.cell(Subject::Type, from, to), weight) {
            (Some(kind), _) => kind == "XGMI",
            (None, Some(weight)) => matches!(weight, 13 | 15 | 30 | 41 | 45),
            // Whether a pair without a rate is routed shows only when all wires are known.
            (None, None) if rates?.1 > 0 => true,
            (None, None) => return None,
        };
        Some(match weight {
            _ if is_xgmi => kfd::xgmi(weight, rates),
            Some(weight) if weight > PCIE_WEIGHT && !located => Claim::pcie(Distance::NumaNodes),
            _ => Claim::of(LinkKind::Pcie),
        })
    }
}
