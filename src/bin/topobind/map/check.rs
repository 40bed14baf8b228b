//! `topobind map check`.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use serde::Serialize;
use topobind::pmix_map::readers::{Outcome, PMI_VALUE_SIZE, Reader, Spelling, short_forms};
use topobind::pmix_map::{Dialect, MAX_NODES, ProcessMap};

use super::{ListingArgs, MapArgs, Report};
use crate::failure::{Exit, Failure};
use crate::output::{self, Table};

#[derive(clap::Args)]
#[command(mut_arg("by_node", |arg| arg.requires("layout")), mut_arg("hosts", |arg| arg.requires("layout")))]
pub struct Args {
    #[command(flatten)]
    map: MapArgs,
    /// Where the ranks really are, in a file as `map pack` reads it. It gives the default of -n
    #[arg(long, value_name = "FILE")]
    layout: Option<PathBuf>,
    #[command(flatten)]
    listing: ListingArgs,
    /// Where the ranks really are, as another map. It gives the default of -n
    #[arg(long, value_name = "MAP", conflicts_with = "layout")]
    against: Option<String>,
    /// Judge by these readers only
    #[arg(long, value_enum, value_delimiter = ',')]
    reader: Vec<Reader>,
}

#[derive(Serialize)]
struct Findings {
    good: bool,
    dialect: &'static str,
    /// The ranks that the text stands for without being repeated or cut.
    written_tasks: u32,
    bytes: usize,
    fits_pmi: bool,
    /// Null unless the real layout was given.
    matches_layout: Option<bool>,
    first_difference: Option<Difference>,
    readers: Vec<Judged>,
    alternatives: Vec<Alternative>,
}

/// A rank's node by the map and in reality. Either may lack the rank.
#[derive(Serialize)]
struct Difference {
    rank: u32,
    map_node: Option<u32>,
    real_node: Option<u32>,
}

#[derive(Serialize)]
struct Judged {
    reader: Reader,
    #[serde(flatten)]
    outcome: Outcome,
}

/// The same layout within PMI's limit, and those that read it right.
#[derive(Serialize)]
struct Alternative {
    map: String,
    readers: Vec<Reader>,
}

impl Args {
    fn real_layout(&self) -> Result<Option<ProcessMap>, Failure> {
        if let Some(file) = &self.layout {
            if file == Path::new("-") && self.map.map == "-" {
                return Err(Failure::usage("the map and the layout cannot both be standard input"));
            }
            return Ok(Some(self.listing.read(file)?.map));
        }
        let Some(text) = &self.against else { return Ok(None) };
        let real = ProcessMap::parse(text, self.map.tasks)
            .map_err(|error| Failure::usage(format!("--against: {error}")))?;
        real.map(Some).ok_or_else(|| Failure::usage("--against needs a map that is known"))
    }
}

pub fn run(args: Args, json: bool) -> Result<Exit, Failure> {
    let real = args.real_layout()?;
    let text = args.map.text()?;
    let mut spelling = Spelling::new(&text, args.map.tasks, MAX_NODES)?;
    // Flux's maps are never repeated or cut: one of another size just differs from the layout.
    let real_tasks =
        real.as_ref().map(ProcessMap::tasks).filter(|_| spelling.dialect != Dialect::Flux);
    if real_tasks.is_some() || args.map.nodes.is_some() {
        spelling = Spelling::new(&text, args.map.tasks.or(real_tasks), args.map.node_limit())?;
    }
    let readers = if args.reader.is_empty() { &Reader::ALL[..] } else { &args.reader };
    let findings = examine(&spelling, real.as_ref(), readers)?;
    let exit = if findings.good { Exit::Done } else { Exit::Bad };
    let report = Report::new(spelling.map.as_ref(), findings);
    if json {
        output::json(&report)?
    } else {
        output::stream(|out| write_report(out, &report))?
    }
    Ok(exit)
}

fn examine(
    spelling: &Spelling<'_>,
    real: Option<&ProcessMap>,
    readers: &[Reader],
) -> Result<Findings, Failure> {
    let map = spelling.map.as_ref();
    let first_difference = real.and_then(|real| {
        let rank = map.map_or(Some(0), |map| map.first_difference(real))?;
        let map_node = map.and_then(|map| map.node_of(rank));
        Some(Difference { rank, map_node, real_node: real.node_of(rank) })
    });
    let judge = |&reader| Judged { reader, outcome: spelling.outcome(reader) };
    let judged: Vec<Judged> = readers.iter().map(judge).collect();
    let good = spelling.fits_pmi()
        && first_difference.is_none()
        && judged.iter().all(|judged| judged.outcome == Outcome::Reads);

    let mut alternatives = Vec::new();
    if let Some(right) = real.or(map).filter(|_| !good) {
        for form in short_forms(right) {
            let other = Spelling::new(&form, Some(right.tasks()), MAX_NODES)?;
            let reads = |reader: &Reader| other.outcome(*reader) == Outcome::Reads;
            let readers: Vec<Reader> = readers.iter().copied().filter(reads).collect();
            if !readers.is_empty() {
                alternatives.push(Alternative { map: form, readers });
            }
        }
    }
    Ok(Findings {
        good,
        dialect: spelling.dialect.into(),
        written_tasks: spelling.written,
        bytes: spelling.text().len(),
        fits_pmi: spelling.fits_pmi(),
        matches_layout: real.map(|_| first_difference.is_none()),
        first_difference,
        readers: judged,
        alternatives,
    })
}

fn write_report(out: &mut dyn Write, report: &Report<Findings>) -> io::Result<()> {
    let findings = &report.details;
    let counted =
        |count: u32, noun: &str| format!("{count} {noun}{}", if count == 1 { "" } else { "s" });
    match report.tasks.zip(report.nodes) {
        None => writeln!(out, "map:     unknown")?,
        Some((tasks, nodes)) => {
            write!(
                out,
                "map:     {}, {} on {}",
                findings.dialect,
                counted(tasks, "rank"),
                counted(nodes, "node")
            )?;
            if findings.written_tasks != tasks {
                write!(out, " (the text has {})", counted(findings.written_tasks, "rank"))?;
            }
            writeln!(out)?;
        }
    }
    let fit = if findings.fits_pmi { "within" } else { "too long for" };
    writeln!(out, "length:  {} bytes and a NUL, {fit} PMI's {PMI_VALUE_SIZE}", findings.bytes)?;
    if let Some(Difference { rank, map_node, real_node }) = findings.first_difference {
        let place =
            |node: Option<u32>| node.map_or("absent".to_owned(), |node| format!("on node {node}"));
        writeln!(
            out,
            "layout:  differs at rank {rank}: {} in the map, but really {}",
            place(map_node),
            place(real_node)
        )?;
    } else if findings.matches_layout.is_some() {
        writeln!(out, "layout:  the same")?;
    }

    let mut table = Table::new(["READER", "RESULT", "WHY"]);
    for Judged { reader, outcome } in &findings.readers {
        let (result, reason) = match *outcome {
            Outcome::Reads => ("reads it".to_owned(), ""),
            Outcome::Misreads { rank: Some(rank), reason } => {
                (format!("misreads rank {rank}"), reason)
            }
            Outcome::Misreads { rank: None, reason } => ("misreads it".to_owned(), reason),
            Outcome::Refuses { reason } => ("refuses it".to_owned(), reason),
        };
        table.row([(*reader).into(), result.as_str(), reason]);
    }
    writeln!(out, "\n{table}")?;

    if !findings.alternatives.is_empty() {
        let mut table = Table::new(["WRITE INSTEAD", "READ BY"]);
        for Alternative { map, readers } in &findings.alternatives {
            let names: Vec<&str> = readers.iter().map(|&reader| reader.into()).collect();
            table.row([map, &names.join(", ")]);
        }
        writeln!(out, "\n{table}")?;
    }
    Ok(())
}
