//! Finding the odd nodes among the reports of a cluster.
//!
//! A node's own check cannot see that all of its links are slow, or that all are gone. Other nodes
//! of its kind can.

mod medians;
mod outliers;
mod stream;

use std::borrow::Cow;
use std::collections::HashMap;
use std::io::{self, BufRead};

pub use outliers::{Comparison, OddNode};
use serde::Deserialize;
use topobind_node::topology::{GpuIndex, PciAddress};
use topobind_node::verdict::{Summary, Verdict, one_line};

use super::reading::PcieLink;
use super::report::PortEntry;
use super::subject::Route;

/// The most reports in one comparison.
const REPORT_LIMIT: usize = 100_000;
/// The most transfers that differ in their kind of node, ends or executor.
const SERIES_LIMIT: usize = 200_000;
const GPU_LIMIT: usize = 1024;

/// Why reports could not be read.
#[derive(Debug, thiserror::Error)]
pub enum CompareError {
    #[error("{0}")]
    Read(#[from] io::Error),
    #[error("line {line}: {cause}")]
    Report { line: usize, cause: String },
}

impl CompareError {
    fn at(line: usize, cause: &str) -> Self {
        Self::Report { line, cause: one_line(cause, 300) }
    }
}

/// What `compare` needs of a report.
#[derive(Deserialize)]
struct ParsedReport<'a> {
    version: u32,
    node: String,
    verdict: Verdict,
    #[serde(default)]
    simulated: bool,
    reason: Option<String>,
    #[serde(default)]
    time: u64,
    backend: Option<String>,
    node_gpus: Option<usize>,
    #[serde(default)]
    gpus: Vec<ParsedGpu>,
    ports: Option<Vec<PortEntry>>,
    #[serde(borrow, default)]
    transfers: Vec<ParsedTransfer<'a>>,
}

#[derive(Deserialize)]
struct ParsedGpu {
    index: GpuIndex,
    pci: Option<PciAddress>,
    model: Option<String>,
    pcie: Option<String>,
    nvlinks: Option<u32>,
}

#[derive(Deserialize)]
struct ParsedTransfer<'a> {
    #[serde(borrow)]
    src: Cow<'a, str>,
    #[serde(borrow)]
    exe: Cow<'a, str>,
    #[serde(borrow)]
    dst: Cow<'a, str>,
    gbps: Option<f64>,
    #[serde(default)]
    over_pcie: bool,
}

impl ParsedTransfer<'_> {
    /// Without the number of the host's NUMA node, which a BIOS setting changes.
    fn route(&self) -> Option<Route> {
        let gpu = |memory: &str| {
            let index = memory.strip_prefix('G')?.parse().ok();
            index.filter(|index| *index < GPU_LIMIT).map(GpuIndex)
        };
        Route::between(gpu(&self.src), gpu(&self.dst))
    }
}

/// Nodes are alike if all of this is equal.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Hardware {
    simulated: bool,
    backend: Option<String>,
    model: Option<String>,
    gpu_count: Option<usize>,
}

/// One transfer on all nodes of a kind.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Series {
    hardware: usize,
    route: Route,
    executor: Option<char>,
    over_pcie: bool,
}

/// A report, cut down to what is compared.
struct Node {
    name: String,
    time: u64,
    verdict: Verdict,
    reason: String,
    hardware: usize,
    /// By index.
    gpus: Vec<NodeGpu>,
    /// Those that are up, by the numbers of their names. `None` in an earlier release's report.
    ports: Option<Vec<(u32, Option<u32>)>>,
    /// By the number of the series, rising. `None` for a transfer that was planned and not measured.
    rates: Vec<(u32, Option<f32>)>,
}

struct NodeGpu {
    index: GpuIndex,
    pci: Option<PciAddress>,
    pcie: Option<PcieLink>,
    nvlinks: Option<u32>,
}

/// Numbers values in the order of their first sight.
struct Numbering<T> {
    numbers: HashMap<T, usize>,
    values: Vec<T>,
}

impl<T> Default for Numbering<T> {
    fn default() -> Self {
        Self { numbers: HashMap::new(), values: Vec::new() }
    }
}

impl<T: Clone + Eq + std::hash::Hash> Numbering<T> {
    fn number(&mut self, value: T) -> usize {
        *self.numbers.entry(value).or_insert_with_key(|value| {
            self.values.push(value.clone());
            self.values.len() - 1
        })
    }
}

/// The reports read so far.
#[derive(Default)]
pub struct Fleet {
    /// The newest report of each node.
    nodes: Vec<Node>,
    /// Each node's place among them.
    places: HashMap<String, usize>,
    reports_read: usize,
    hardware: Numbering<Hardware>,
    series: Numbering<Series>,
    port_names: Numbering<String>,
}

/// What a file or stream held.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Contents {
    pub whole: usize,
    /// The reports that are cut off: each one's first line, and its node if it got that far.
    pub cut: Vec<(usize, Option<String>)>,
}

impl Fleet {
    /// Takes out the reports that ended before `time`, and gives their nodes.
    pub fn remove_older(&mut self, time: u64) -> Vec<String> {
        let old = self.nodes.extract_if(.., |node| node.time < time).map(|node| node.name);
        let old = old.collect();
        self.places = self.nodes.iter().map(|node| node.name.clone()).zip(0..).collect();
        old
    }

    pub fn has(&self, node: &str) -> bool {
        self.places.contains_key(node)
    }

    /// Adds all whole reports of a file or stream in UTF-8.
    pub fn read(&mut self, reader: impl BufRead) -> Result<Contents, CompareError> {
        let before = self.reports_read;
        let cut = stream::split(reader, |text, line| {
            self.add(text).map_err(|cause| CompareError::at(line, &cause))
        })?;
        Ok(Contents { whole: self.reports_read - before, cut })
    }

    fn add(&mut self, text: &[u8]) -> Result<(), String> {
        let report: ParsedReport<'_> = serde_json::from_slice(text).map_err(|error| {
            format!("not a report of `topobind check --json`: {error} of that report")
        })?;
        if report.version != Summary::VERSION {
            return Err(format!("the report has version {}; this release reads 1", report.version));
        } else if self.reports_read == REPORT_LIMIT {
            return Err(format!("more than the limit of {REPORT_LIMIT} reports"));
        } else if report.gpus.len() > GPU_LIMIT {
            return Err(format!("more than the limit of {GPU_LIMIT} GPUs"));
        }
        let short = |text: &String| one_line(text, 128);
        let hardware = self.hardware.number(Hardware {
            simulated: report.simulated,
            backend: report.backend.as_ref().map(short),
            model: report.gpus.first().and_then(|gpu| gpu.model.as_ref()).map(short),
            gpu_count: report.node_gpus,
        });
        let mut rates = Vec::with_capacity(report.transfers.len());
        for transfer in &report.transfers {
            let Some(route) = transfer.route() else { continue };
            if transfer.gbps.is_some_and(|gbps| !(0.0..1e9).contains(&gbps)) {
                return Err(format!(
                    "the rate from {} to {} is no rate",
                    transfer.src, transfer.dst
                ));
            }
            let series = Series {
                hardware,
                route,
                executor: transfer.exe.chars().next(),
                over_pcie: transfer.over_pcie,
            };
            rates.push((self.series.number(series) as u32, transfer.gbps.map(|gbps| gbps as f32)));
        }
        if self.series.values.len() > SERIES_LIMIT {
            return Err(format!("more than the limit of {SERIES_LIMIT} different transfers"));
        }
        // Of a transfer that is listed twice, the better run counts.
        rates.sort_by(|a, b| {
            a.0.cmp(&b.0).then(b.1.unwrap_or(-1.0).total_cmp(&a.1.unwrap_or(-1.0)))
        });
        rates.dedup_by_key(|(series, _)| *series);
        let gpu = |&ParsedGpu { index, pci, ref pcie, nvlinks, .. }| NodeGpu {
            index,
            pci,
            pcie: pcie.as_ref().and_then(|link| link.parse().ok()),
            nvlinks,
        };
        let mut gpus: Vec<_> = report.gpus.iter().map(gpu).collect();
        gpus.sort_by_key(|gpu| (gpu.index, gpu.pci));
        let mut port =
            |port: &PortEntry| (self.port_names.number(short(&port.name)) as u32, port.mbits);
        let ports = report.ports.as_ref().map(|ports| ports.iter().map(&mut port).collect());
        if self.port_names.values.len() > SERIES_LIMIT {
            return Err(format!("more than the limit of {SERIES_LIMIT} different ports"));
        }
        let reason = if report.verdict == Verdict::Pass { None } else { report.reason };
        let node = Node {
            name: short(&report.node),
            time: report.time,
            verdict: report.verdict,
            reason: one_line(&reason.unwrap_or_default(), super::report::TEXT_LIMIT),
            hardware,
            gpus,
            ports,
            rates,
        };
        self.reports_read += 1;
        // Repeats of one node would outvote the others.
        let place = *self.places.entry(report.node).or_insert(self.nodes.len());
        match self.nodes.get_mut(place) {
            None => self.nodes.push(node),
            Some(known) if known.time <= node.time => *known = node,
            Some(_) => {}
        }
        Ok(())
    }
}
