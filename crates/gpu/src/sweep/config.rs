//! TransferBench's config files: one test a line, whose transfers run together.

mod words;

use nom::Parser;
use nom::branch::alt;
use nom::bytes::complete::{tag, take_while1};
use nom::character::complete::{char, satisfy};
use nom::combinator::{not, opt, recognize};
use nom::multi::{many0_count, many1_count};
use nom::sequence::terminated;
use topobind_node::syntax::{SyntaxError, quoted};
use topobind_node::topology::{GpuIndex, Topology};
use words::Refusal;
pub use words::{executor_kind, memory_kind};

use super::{Device, Executor, ExecutorKind, Memory, Size, Transfer};

/// The most bytes in a file.
pub const MOST_BYTES: usize = 16 << 20;
/// The most transfers and echoed comments in a file.
pub const MOST_ITEMS: usize = 250_000;
/// The most bytes in a word, such as `G0G1`.
const LONGEST_WORD: usize = 100;
/// The most transfers in a test.
pub const MOST_AT_ONCE: usize = 256;
/// The most threads of a transfer on a CPU, and the most thread blocks on a GPU.
pub const MOST_THREADS: u32 = 1024;
pub const MOST_BLOCKS: u32 = 65_535;
const MOST_QUEUE_PAIRS: u32 = 256;

/// A line that is neither blank nor a plain comment.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Entry {
    /// The text of a `##` comment.
    Echo(String),
    Test(Vec<Transfer>),
}

/// Reads a config file. A transfer that gives no size gets `bytes`.
///
/// With a node, each index must be one of its NUMA nodes or GPUs, if it has any of those.
pub fn parse(text: &str, bytes: u64, node: Option<&Topology>) -> Result<Vec<Entry>, SyntaxError> {
    if text.len() > MOST_BYTES {
        return Err(SyntaxError::new(
            text,
            0,
            format!("larger than the limit of {} MiB", MOST_BYTES >> 20),
        ));
    }
    let mut entries = Vec::new();
    let mut items = 0;
    for line in text.split(['\n', '\r']).map(|line| line.trim_matches(is_space)) {
        let code = line.split('#').next().unwrap_or_default().trim_end_matches(is_space);
        if let Some(comment) = line.strip_prefix("##") {
            items += 1;
            entries.push(Entry::Echo(comment.trim().replace(char::is_control, " ")));
        } else if !code.is_empty() {
            let test = Line { rest: code, bytes, node }.test();
            let test = test.map_err(|(place, cause)| SyntaxError::at(text, place, cause))?;
            items += test.len();
            entries.push(Entry::Test(test));
        }
        if items > MOST_ITEMS {
            let cause =
                format!("more than the limit of {MOST_ITEMS} transfers and comments to echo");
            return Err(SyntaxError::at(text, line, cause));
        }
    }
    Ok(entries)
}

/// Byte-order marks and zero-width spaces come with files that were joined or pasted.
fn is_space(c: char) -> bool {
    c.is_whitespace() || matches!(c, '\u{feff}' | '\u{200b}')
}

fn is_blank(c: char) -> bool {
    is_space(c) || matches!(c, '(' | ')' | '→')
}

/// Blanks, brackets and arrows.
fn gap(input: &str) -> nom::IResult<&str, usize> {
    many0_count(alt((take_while1(is_blank), tag("->")))).parse(input)
}

fn word(input: &str) -> nom::IResult<&str, &str> {
    let plain = take_while1(|c| !is_blank(c) && c != '-');
    let minus = recognize(terminated(char('-'), not(char('>'))));
    recognize(many1_count(alt((plain, minus)))).parse(input)
}

/// What is left of a test's line.
struct Line<'a> {
    rest: &'a str,
    bytes: u64,
    node: Option<&'a Topology>,
}

impl<'a> Line<'a> {
    /// Skips to the next word, and tells whether there is none.
    fn is_over(&mut self) -> bool {
        self.rest = gap(self.rest).map_or(self.rest, |(rest, _)| rest);
        self.rest.is_empty()
    }

    fn next(&mut self, expected: &str) -> Result<&'a str, Refusal<'a>> {
        let found = if self.is_over() { None } else { word(self.rest).ok() };
        let (rest, word) = found.ok_or_else(|| (self.rest, format!("expected {expected}")))?;
        if word.len() > LONGEST_WORD {
            return Err((word, format!("a word is longer than the limit of {LONGEST_WORD} bytes")));
        }
        self.rest = rest;
        Ok(word)
    }

    fn test(mut self) -> Result<Vec<Transfer>, Refusal<'a>> {
        const COUNT: &str = "the number of transfers, as in `1 4 (G0->G0->G1)`";
        let first = self.next(COUNT)?;
        let minus = opt(satisfy::<_, _, ()>(|c| matches!(c, '-' | '−' | '–'))).parse(first);
        let (digits, minus) = minus.unwrap_or((first, None));
        let count = number(digits).ok_or_else(|| (first, format!("expected {COUNT}")))?;
        if !(1..=MOST_AT_ONCE as u32).contains(&count) {
            return Err((
                first,
                format!("a test has from 1 to the limit of {MOST_AT_ONCE} transfers"),
            ));
        }
        let shared = if minus.is_some() { None } else { Some(self.workers()?) };
        let mut transfers = Vec::with_capacity(count as usize);
        for done in 0..count {
            if self.is_over() {
                return Err((
                    self.rest,
                    format!("the line announces {count} transfers, and has {done}"),
                ));
            }
            transfers.push(self.transfer(shared)?);
        }
        if !self.is_over() {
            return Err((
                self.rest,
                format!("the line has more than the {count} transfers that it announces"),
            ));
        }
        Ok(transfers)
    }

    fn workers(&mut self) -> Result<(u32, &'a str), Refusal<'a>> {
        const WORKERS: &str = "a number of threads or thread blocks";
        let word = self.next(WORKERS)?;
        let workers = number(word)
            .ok_or_else(|| (word, format!("expected {WORKERS}, not {}", quoted(word))))?;
        Ok((workers, word))
    }

    /// In the simple form, all transfers share one number of workers.
    fn transfer(&mut self, shared: Option<(u32, &'a str)>) -> Result<Transfer, Refusal<'a>> {
        let first = self.next("a source, such as G0")?;
        let sources = self.memories(first)?;
        let word = self.next("an executor, such as G0")?;
        let executor = words::executor(word)?;
        self.require(executor.device(), word)?;
        if executor.kind == ExecutorKind::NearAdapter && executor != Executor::NEAREST {
            let mut gpus = executor.part.into_iter().chain([executor.index]);
            gpus.try_for_each(|gpu| self.require(Device::Gpu(GpuIndex(gpu as usize)), word))?;
        }
        let word = self.next("a destination, such as G1")?;
        let destinations = self.memories(word)?;

        let (workers, place) = shared.map_or_else(|| self.workers(), Ok)?;
        let most = match executor.kind {
            ExecutorKind::Cpu => MOST_THREADS,
            ExecutorKind::Dma | ExecutorKind::Kernel => MOST_BLOCKS,
            ExecutorKind::Adapter | ExecutorKind::NearAdapter => MOST_QUEUE_PAIRS,
        };
        if workers > most {
            return Err((place, format!("more than the limit of {most} workers for {executor}")));
        }
        let mut bytes = 0;
        if shared.is_none() {
            let word = self.next("a size, or 0 for the usual one")?;
            bytes = words::size(word).map_err(|cause| (word, cause))?;
        }
        let bytes = if bytes == 0 { self.bytes } else { bytes };
        let transfer = Transfer { sources, executor, destinations, workers, bytes };
        transfer.flaw().map_or(Ok(transfer), |flaw| Err((first, flaw.to_owned())))
    }

    fn memories(&self, word: &'a str) -> Result<Vec<Memory>, Refusal<'a>> {
        let found = words::memories(word)?;
        for &(Memory { kind, index }, place) in &found {
            let gpu = Device::Gpu(GpuIndex(index as usize));
            self.require(if kind.counts_gpus() { gpu } else { Device::Numa(index) }, place)?;
        }
        Ok(found.iter().map(|(memory, _)| *memory).collect())
    }

    fn require(&self, device: Device, place: &'a str) -> Result<(), Refusal<'a>> {
        let Some(node) = self.node else { return Ok(()) };
        let known = match device {
            Device::Gpu(gpu) => gpu.0 < node.gpus().len() || node.gpus().is_empty(),
            Device::Numa(id) => super::numa_nodes(node).contains(&id),
            // Only the back end knows its adapters.
            Device::Adapter(_) => true,
        };
        if known { Ok(()) } else { Err((place, format!("the node has no {}", device.name()))) }
    }
}

/// Digits alone. Too many of them count as the largest number, which is past every limit.
fn number(word: &str) -> Option<u32> {
    let digits = !word.is_empty() && word.bytes().all(|byte| byte.is_ascii_digit());
    digits.then(|| word.parse().unwrap_or(u32::MAX))
}

/// A test as a line of the advanced grammar, without a newline.
pub fn line(transfers: &[Transfer]) -> String {
    let quintuplet = |transfer: &Transfer| {
        let (from, to) = (transfer.source_text(), transfer.destination_text());
        let Transfer { executor, workers, bytes, .. } = transfer;
        format!(" ({from}->{executor}->{to} {workers} {})", Size(*bytes))
    };
    format!("-{}{}", transfers.len(), transfers.iter().map(quintuplet).collect::<String>())
}
