//! What other programs make of a map's text.
//!
//! Each model follows the behaviour of a released parser. They judge only text that this crate
//! reads, and take it without quotes and `NAME=`, as a launcher would publish it.

use std::fmt::{self, Write};

use topobind_node::syntax::SyntaxError;

use super::block::Block;
use super::cursor::Cursor;
use super::grammar::{self, Item};
use super::read::Assembler;
use super::{Dialect, LayoutError, ProcessMap};

/// The bytes that PMI allows a value, with its closing NUL.
pub const PMI_VALUE_SIZE: usize = 1024;

/// A program that reads maps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, clap::ValueEnum)]
#[serde(into = "&str")]
pub enum Reader {
    /// MPICH up to 4.0
    #[value(name = "mpich-4.0")]
    Mpich40,
    /// MPICH from 4.1 on
    #[value(name = "mpich-4.1")]
    Mpich41,
    /// Open MPI 4.1 over PMI-2
    #[value(name = "openmpi-4.1")]
    OpenMpi41,
    /// Slurm's pmix plugin
    Slurm,
    /// Flux's libtaskmap
    Flux,
}

impl Reader {
    pub const ALL: [Self; 5] =
        [Self::Mpich40, Self::Mpich41, Self::OpenMpi41, Self::Slurm, Self::Flux];
}

impl From<Reader> for &str {
    fn from(reader: Reader) -> Self {
        match reader {
            Reader::Mpich40 => "mpich-4.0",
            Reader::Mpich41 => "mpich-4.1",
            Reader::OpenMpi41 => "openmpi-4.1",
            Reader::Slurm => "slurm",
            Reader::Flux => "flux",
        }
    }
}

/// What becomes of a map in a reader.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(tag = "result", rename_all = "lowercase")]
pub enum Outcome {
    Reads,
    /// It reports no error, and gets the layout wrong: first at `rank`, where that can be told.
    Misreads {
        rank: Option<u32>,
        reason: &'static str,
    },
    Refuses {
        reason: &'static str,
    },
}

/// A map's text with its meaning.
pub struct Spelling<'a> {
    start: Cursor<'a>,
    /// What the text means; `None` for "unknown".
    pub map: Option<ProcessMap>,
    pub dialect: Dialect,
    /// The ranks that the text stands for without being repeated or cut.
    pub written: u32,
    groups: usize,
    nested: bool,
}

impl<'a> Spelling<'a> {
    /// Reads text as [`ProcessMap::parse_within`] does.
    pub fn new(text: &'a str, tasks: Option<u32>, nodes: u32) -> Result<Self, SyntaxError> {
        let map = ProcessMap::parse_within(text, tasks, nodes)?;
        // It wants no rank, so it only counts.
        let mut counter = Assembler::new(Some(0));
        let (mut open, mut groups, mut nested, mut dialect) = (0, 0, false, Dialect::Classic);
        let start = super::paste::read(text, &mut |item, place: Cursor<'a>| {
            match item {
                Item::Open => open += 1,
                Item::Close { .. } => (open, groups) = (open - 1, groups + 1),
                _ => {}
            }
            if matches!(item, Item::Open | Item::Bare(_)) {
                dialect = Dialect::Mpich;
            }
            nested |= open > 1;
            counter.take(item).map_err(|error| place.error(error))
        })?;
        if start.rest.starts_with(['[', '{']) {
            dialect = Dialect::Flux;
        }
        Ok(Self { start, map, dialect, written: counter.written, groups, nested })
    }

    /// The map as a launcher would publish it.
    pub fn text(&self) -> &'a str {
        self.start.rest
    }

    pub fn fits_pmi(&self) -> bool {
        self.text().len() < PMI_VALUE_SIZE
    }

    /// What a reader makes of the text, if the text reaches it whole.
    pub fn outcome(&self, reader: Reader) -> Outcome {
        if let Some(reason) = self.refusal(reader) {
            return Outcome::Refuses { reason };
        }
        let Some(map) = self.map.as_ref().filter(|_| self.dialect != Dialect::Flux) else {
            return Outcome::Reads;
        };
        if let Some(reason) = self.confusion(reader, map) {
            return Outcome::Misreads { rank: None, reason };
        }
        let (seen, reason) = match reader {
            Reader::Mpich40 => return Outcome::Reads,
            Reader::Mpich41 => self.seen_by_mpich(map.tasks),
            _ => self.seen_in_triples(reader, map.tasks),
        };
        match seen.map(|seen| seen.first_difference(map)) {
            Err(LayoutError::Empty) => Outcome::Refuses { reason },
            Err(_) => Outcome::Misreads { rank: None, reason },
            Ok(rank @ Some(_)) => Outcome::Misreads { rank, reason },
            Ok(None) => self.with_extra_ranks(reader, map),
        }
    }

    /// Why a reader stops with an error.
    fn refusal(&self, reader: Reader) -> Option<&'static str> {
        let text = self.text();
        if self.map.is_none() {
            return (reader != Reader::Flux).then_some("has no way to say \"unknown\"");
        }
        if self.dialect == Dialect::Flux {
            let is_json = !self.has_trailing_comma() && !text.contains(char::is_uppercase);
            return match reader {
                Reader::Flux => {
                    (!is_json).then_some("takes only strict JSON with keys in lower case")
                }
                _ => Some("does not read JSON"),
            };
        }
        if !text.contains("vector") || reader == Reader::Mpich41 && text.contains('X') {
            Some("takes only lower case")
        } else if reader == Reader::Mpich40 && self.dialect == Dialect::Mpich {
            Some("knows neither bare nodes nor [...]xN")
        } else if reader == Reader::Mpich40 && self.has_trailing_comma() {
            Some("takes no trailing comma")
        } else {
            blanks(text)
                .any(|(before, after)| minds_blank(reader, before, after))
                .then_some("stops at a blank")
        }
    }

    /// Why a reader goes wrong in a way that is not worked out rank by rank.
    fn confusion(&self, reader: Reader, map: &ProcessMap) -> Option<&'static str> {
        let numbers = || self.text().split(|c: char| !c.is_ascii_digit());
        let octal =
            |digits: &str| digits.starts_with('0') && digits.parse().is_ok_and(|n: u32| n > 7);
        let sees_comma = || self.pairs().any(|pair| pair == (',', ']')) || self.written < map.tasks;
        match reader {
            Reader::Mpich40 | Reader::Mpich41 if numbers().any(octal) => {
                Some("takes a number with a leading 0 for octal")
            }
            Reader::Mpich41 if self.nested => Some("does not nest groups"),
            Reader::Mpich41 if self.has_trailing_comma() && sees_comma() => {
                Some("takes a trailing comma for a rank on node 0")
            }
            _ => None,
        }
    }

    /// MPICH 4.1 runs each group after the first once too often. It repeats a short map from its
    /// last group, which then also runs once too often, or else only from a block at node 0.
    fn seen_by_mpich(&self, tasks: u32) -> (Result<ProcessMap, LayoutError>, &'static str) {
        let mut seen = Assembler::new(Some(tasks));
        let mut closed = 0;
        let mut read = |seen: &mut Assembler, from_group: usize| {
            let mut opened = 0;
            self.each_item(|mut item, _| {
                opened += usize::from(matches!(item, Item::Open));
                if opened < from_group {
                    return Ok(());
                }
                if let Item::Close { times } = &mut item {
                    *times = times.saturating_add(u32::from(closed > 0));
                    closed += 1;
                }
                seen.take(item)
            })
        };
        let mut result = read(&mut seen, 0);
        if self.groups > 0 && seen.written < tasks {
            seen.restart = Some(seen.written);
            result = result.and_then(|()| read(&mut seen, self.groups));
        }
        let reason = match self.groups {
            0 => "repeats a short map only from a block at node 0",
            1 => "repeats a short map from its group, and runs that once too often",
            _ => "runs each group after the first once too often",
        };
        let finish =
            if seen.restart.is_some() { Assembler::finish } else { Assembler::finish_as_written };
        (result.and_then(|()| finish(seen)), reason)
    }

    /// The others look for triples, pass over all else, and repeat nothing.
    fn seen_in_triples(
        &self,
        reader: Reader,
        tasks: u32,
    ) -> (Result<ProcessMap, LayoutError>, &'static str) {
        let mut seen = Assembler::new(Some(tasks));
        let mut reason = "does not repeat a short map";
        let mut result = self.each_item(|item, before| match item {
            Item::Triple(_) if reader != Reader::OpenMpi41 || before == Some(b',') => {
                seen.take(item)
            }
            _ => {
                reason = "passes over a block that does not follow its comma at once";
                Ok(())
            }
        });
        if self.dialect == Dialect::Mpich {
            reason = "passes over bare nodes and [...]xN";
        }
        if reader == Reader::Slurm && seen.written < tasks {
            let rest = Item::Triple(Block::once(0, 1, tasks - seen.written));
            result = result.and_then(|()| seen.take(rest));
        }
        (result.and_then(|()| seen.finish_as_written()), reason)
    }

    /// The outcome for a reader that puts every rank of the job on its node.
    fn with_extra_ranks(&self, reader: Reader, map: &ProcessMap) -> Outcome {
        let more_peers = || {
            let whole = ProcessMap::parse(self.text(), None).ok().flatten();
            let counts =
                map.task_counts().into_iter().zip(whole.map_or(vec![], |map| map.task_counts()));
            counts.into_iter().any(|(wanted, written)| wanted > 0 && written > wanted)
        };
        let reason = match reader {
            _ if self.written <= map.tasks => return Outcome::Reads,
            Reader::OpenMpi41 if more_peers() => "counts ranks beyond the job as local peers",
            Reader::Slurm => "writes ranks beyond the job past the end of its array",
            Reader::Flux => "takes ranks beyond the job for real",
            _ => return Outcome::Reads,
        };
        Outcome::Misreads { rank: None, reason }
    }

    /// Gives each item, with the byte before it, to `take` until that fails.
    fn each_item(
        &self,
        mut take: impl FnMut(Item, Option<u8>) -> Result<(), LayoutError>,
    ) -> Result<(), LayoutError> {
        let mut result = Ok(());
        // The text has been read before, so it has no fault to report.
        let _ = grammar::items(self.start, &mut |item, place: Cursor<'_>| {
            let before =
                self.text().as_bytes()[..(place.offset() - self.start.offset()) as usize].last();
            result = result.clone().and_then(|()| take(item, before.copied()));
            Ok(())
        });
        result
    }

    /// Each character with the next, blanks aside.
    fn pairs(&self) -> impl Iterator<Item = (char, char)> {
        let marks = self.text().chars().filter(|c| !c.is_whitespace());
        marks.clone().zip(marks.skip(1))
    }

    fn has_trailing_comma(&self) -> bool {
        self.pairs().any(|pair| matches!(pair, (',', ')' | ']' | '}')))
    }
}

/// The characters on each side of each stretch of blanks.
fn blanks(text: &str) -> impl Iterator<Item = (char, char)> {
    let words = text.split_whitespace();
    words
        .clone()
        .filter_map(|word| word.chars().last())
        .zip(words.skip(1).filter_map(|word| word.chars().next()))
}

fn minds_blank(reader: Reader, before: char, after: char) -> bool {
    let after_number = before.is_ascii_digit();
    match reader {
        Reader::Mpich40 => after_number && after == ')',
        Reader::Mpich41 => before == 'x' || after == 'x',
        Reader::OpenMpi41 => after == 'v' || after_number && after == ',',
        Reader::Slurm => after == 'v' || before == 'r' || after_number && after == ',',
        Reader::Flux => before == 'r' || after_number,
    }
}

/// The map in a dialect, if that is short enough for PMI.
pub fn within_pmi(map: &ProcessMap, dialect: Dialect) -> Option<String> {
    struct Short(String);
    impl Write for Short {
        fn write_str(&mut self, text: &str) -> fmt::Result {
            self.0.push_str(text);
            if self.0.len() < PMI_VALUE_SIZE { Ok(()) } else { Err(fmt::Error) }
        }
    }
    let mut short = Short(String::new());
    write!(short, "{}", map.display(dialect)).ok().map(|()| short.0)
}

/// Ways to write a map within PMI's limit: the dialects, and one round for MPICH to repeat.
pub fn short_forms(map: &ProcessMap) -> Vec<String> {
    let mut forms = Vec::from_iter(within_pmi(map, Dialect::Classic));
    if forms.is_empty() {
        forms.extend(first_round(map));
        forms.extend(
            [Dialect::Mpich, Dialect::Flux]
                .into_iter()
                .filter_map(|dialect| within_pmi(map, dialect)),
        );
    }
    forms
}

/// The ranks up to the return to the first node, if repeating them makes the map.
fn first_round(map: &ProcessMap) -> Option<String> {
    let (first, later) = map.blocks.split_first()?;
    let tasks = match first.block.repeat {
        1 => later.iter().find(|placed| placed.block.node == first.block.node)?.first_rank,
        _ => first.block.count * first.block.depth,
    };
    let mut round = Assembler::new(Some(tasks));
    map.blocks.iter().try_for_each(|placed| round.take(Item::Row(placed.block))).ok()?;
    let text = within_pmi(&round.finish().ok()?, Dialect::Classic)?;
    (ProcessMap::parse(&text, Some(map.tasks)).ok()?.as_ref() == Some(map)).then_some(text)
}
