//! Results as a table, a matrix, CSV or JSON. They are written as they come, since a sweep may be long.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};

use serde::Serialize;
use topobind_gpu::sweep::{
    BackendKind, ExecutorKind, Measurement, Memory, Mismatch, Outcome, Size, Timing, Transfer,
};

use super::args::{Args, Preset};
use crate::output::Table;

/// Why a sweep ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum End {
    Done,
    Failure,
    TestLimit,
    TimeLimit,
    Interrupted,
    /// A round did not fit in memory, or the replay file could not be written.
    Refused,
}

#[derive(Serialize)]
pub struct Summary {
    pub end: End,
    pub rounds: u64,
    pub verified: u64,
    pub failed: u64,
    pub notes: Vec<String>,
}

/// A transfer in JSON.
#[derive(Serialize)]
pub struct Route {
    src: String,
    exe: String,
    dst: String,
    workers: u32,
    bytes: u64,
}

impl Route {
    pub fn of(transfer: &Transfer) -> Self {
        let Transfer { executor, workers, bytes, .. } = *transfer;
        Self {
            src: transfer.source_text(),
            exe: executor.to_string(),
            dst: transfer.destination_text(),
            workers,
            bytes,
        }
    }
}

#[derive(Serialize)]
struct Row<'a> {
    round: u64,
    #[serde(flatten)]
    route: Route,
    status: &'static str,
    gbps: Option<f64>,
    ms: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    mismatch: Option<&'a Mismatch>,
    #[serde(skip_serializing_if = "Option::is_none")]
    iterations_ms: Option<Vec<f64>>,
}

const CSV_HEADER: [&str; 13] = [
    "round",
    "src",
    "exe",
    "dst",
    "workers",
    "bytes",
    "status",
    "gbps",
    "ms",
    "error",
    "iterations_ms",
    "backend",
    "simulated",
];

enum Format {
    Table,
    /// The cells so far, by source and destination.
    Matrix(BTreeMap<(Memory, Memory), String>),
    Csv,
    /// Whether a row has been written.
    Json(bool),
}

pub struct Printer {
    format: Format,
    backend: BackendKind,
    show_iterations: bool,
}

fn status(outcome: &Outcome) -> &'static str {
    match outcome {
        Outcome::Verified(_) => "ok",
        Outcome::Corrupt(_) => "corrupt",
        Outcome::Failed(_) => "error",
        Outcome::Hung(_) => "hung",
        Outcome::Unfinished => "unfinished",
    }
}

/// Seconds as milliseconds, to the nanosecond.
fn milliseconds(seconds: f64) -> f64 {
    (seconds * 1e9).round() / 1e6
}

fn columns(
    out: &mut dyn Write,
    [round, transfer, workers, size, gbps, ms, result]: [&str; 7],
) -> io::Result<()> {
    let line =
        format!("{round:>5}  {transfer:18} {workers:>7} {size:>9} {gbps:>9} {ms:>9}  {result}");
    writeln!(out, "{}", line.trim_end())
}

impl Printer {
    pub fn new(args: &Args, backend: BackendKind) -> Self {
        let format = match args.chosen_preset() {
            _ if args.json => Format::Json(false),
            _ if args.csv => Format::Csv,
            Some(Preset::P2p | Preset::A2a) if !args.show_iterations => {
                Format::Matrix(BTreeMap::new())
            }
            _ => Format::Table,
        };
        Self { format, backend, show_iterations: args.show_iterations }
    }

    fn simulated(&self) -> bool {
        self.backend == BackendKind::Sim
    }

    /// `seed` is given if anything is random.
    pub fn begin(&self, out: &mut dyn Write, seed: Option<u64>) -> io::Result<()> {
        let (backend, simulated) = (self.backend, self.simulated());
        match self.format {
            Format::Csv => writeln!(out, "{}", CSV_HEADER.join(",")),
            Format::Json(_) => {
                let seed = serde_json::json!(seed);
                write!(
                    out,
                    r#"{{"version": 1, "backend": "{backend}", "simulated": {simulated}, "seed": {seed}, "transfers": ["#
                )
            }
            Format::Table | Format::Matrix(_) => {
                let caveat = if simulated { " (simulated: no rate here is measured)" } else { "" };
                let seed = seed.map_or(String::new(), |seed| format!(", seed {seed}"));
                writeln!(out, "back end {backend}{caveat}{seed}")?;
                if matches!(self.format, Format::Table) {
                    columns(out, ["round", "transfer", "workers", "size", "GB/s", "ms", "result"])?;
                }
                Ok(())
            }
        }
    }

    pub fn echo(&self, out: &mut dyn Write, comment: &str) -> io::Result<()> {
        if matches!(self.format, Format::Table) { writeln!(out, "## {comment}") } else { Ok(()) }
    }

    fn row<'a>(&self, round: u64, Measurement { transfer, outcome }: &'a Measurement) -> Row<'a> {
        let each = |timing: &Timing| timing.seen().map(milliseconds).collect();
        Row {
            round,
            route: Route::of(transfer),
            status: status(outcome),
            gbps: outcome.gbps().map(|gbps| (gbps * 1e6).round() / 1e6),
            ms: outcome.timing().and_then(Timing::median).map(milliseconds),
            error: outcome.is_failure().then(|| outcome.to_string()),
            mismatch: if let Outcome::Corrupt(mismatch) = outcome { Some(mismatch) } else { None },
            iterations_ms: outcome.timing().filter(|_| self.show_iterations).map(each),
        }
    }

    pub fn round(
        &mut self,
        out: &mut dyn Write,
        round: u64,
        results: &[Measurement],
    ) -> io::Result<()> {
        for result in results {
            let row = self.row(round, result);
            match &mut self.format {
                Format::Table => table_row(out, &result.transfer, &row)?,
                Format::Csv => self.csv_row(out, row)?,
                Format::Json(started) => {
                    writeln!(out, "{}", if std::mem::replace(started, true) { "," } else { "" })?;
                    serde_json::to_writer(&mut *out, &row)?;
                }
                Format::Matrix(cells) => {
                    let cell = row.gbps.map_or(row.status.to_owned(), |gbps| format!("{gbps:.1}"));
                    cells.insert(
                        (result.transfer.sources[0], result.transfer.destinations[0]),
                        cell,
                    );
                }
            }
        }
        let timings: Option<Vec<(u64, f64)>> = (results.iter())
            .map(|result| result.outcome.timing().and_then(|it| Some((it.bytes, it.median_end()?))))
            .collect();
        if let (Format::Table, Some(timings @ [_, _, ..])) = (&self.format, timings.as_deref()) {
            let bytes: u64 = timings.iter().map(|(bytes, _)| bytes).sum();
            let slowest = timings.iter().map(|(_, seconds)| *seconds).fold(0.0, f64::max);
            let (gbps, ms) =
                (format!("{:.2}", bytes as f64 / slowest / 1e9), format!("{:.3}", slowest * 1e3));
            columns(
                out,
                [&round.to_string(), "together", "", &Size(bytes).to_string(), &gbps, &ms, ""],
            )?;
        }
        Ok(())
    }

    fn csv_row(&self, out: &mut dyn Write, row: Row<'_>) -> io::Result<()> {
        let Row {
            round,
            route: Route { src, exe, dst, workers, bytes },
            status,
            gbps,
            ms,
            error,
            ..
        } = row;
        let times: Vec<String> = row.iterations_ms.iter().flatten().map(f64::to_string).collect();
        let (times, backend, simulated) = (times.join(" "), self.backend.name(), self.simulated());
        let mut line = csv::WriterBuilder::new().has_headers(false).from_writer(Vec::new());
        line.serialize((
            round, src, exe, dst, workers, bytes, status, gbps, ms, error, times, backend,
            simulated,
        ))?;
        line.flush()?;
        out.write_all(line.get_ref())
    }

    pub fn end(&self, out: &mut dyn Write, summary: &Summary) -> io::Result<()> {
        match &self.format {
            Format::Csv => return Ok(()),
            // The summary's fields continue the object that `begin` opened.
            Format::Json(_) => {
                return writeln!(out, "],\n{}", &serde_json::to_string(summary)?[1..]);
            }
            Format::Matrix(cells) => writeln!(out, "{}", matrix(cells))?,
            Format::Table => {}
        }
        let Summary { end, rounds, verified, failed, .. } = summary;
        let why = match end {
            End::Done => "",
            End::Failure => "; stopped at the failure",
            End::TestLimit => "; stopped at the test limit",
            End::TimeLimit => "; stopped at the time limit",
            End::Interrupted => "; interrupted",
            End::Refused => "; could not go on",
        };
        let s = if *rounds == 1 { "" } else { "s" };
        writeln!(out, "{rounds} round{s}: {verified} verified, {failed} failed{why}")
    }
}

fn table_row(out: &mut dyn Write, transfer: &Transfer, row: &Row<'_>) -> io::Result<()> {
    let workers = match transfer.workers {
        _ if transfer.executor.kind == ExecutorKind::Dma => "-".to_owned(),
        0 => "auto".to_owned(),
        workers => workers.to_string(),
    };
    let gbps = row.gbps.map_or("-".to_owned(), |gbps| format!("{gbps:.2}"));
    let ms = row.ms.map_or("-".to_owned(), |ms| format!("{ms:.3}"));
    let (round, size) = (row.round.to_string(), Size(transfer.bytes).to_string());
    let result = row
        .error
        .as_ref()
        .map_or(row.status.to_owned(), |error| format!("{}: {error}", row.status));
    columns(out, [&round, &transfer.to_string(), &workers, &size, &gbps, &ms, &result])?;
    for (number, ms) in row.iterations_ms.iter().flatten().enumerate() {
        let (gbps, ms) = (format!("{:.2}", transfer.bytes as f64 / ms / 1e6), format!("{ms:.3}"));
        columns(out, ["", &format!("  iteration {number}"), "", "", &gbps, &ms, ""])?;
    }
    Ok(())
}

/// A row for each source, and a column for each destination.
fn matrix(cells: &BTreeMap<(Memory, Memory), String>) -> Table {
    let ends: BTreeSet<Memory> = cells.keys().flat_map(|&(from, to)| [from, to]).collect();
    let mut table =
        Table::new(["GB/s to".to_owned()].into_iter().chain(ends.iter().map(Memory::to_string)));
    for &from in &ends {
        let row = ends.iter().map(|&to| cells.get(&(from, to)).map_or("-", String::as_str));
        table.row([format!("from {from}").as_str()].into_iter().chain(row));
    }
    table
}
