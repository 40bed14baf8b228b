//! All that was found, as text to paste into a bug report and as JSON.

use std::fmt::{self, Display};

use serde::Serialize;
use topobind_gpu::check::reading::{Answer, Source};
use topobind_gpu::check::report::rate;
use topobind_node::topology::{GpuIndex, PciAddress, Topology};

use super::system::System;
use super::{indices, rates, readings, transfers};
use crate::doctor::findings::{Findings, Severity};
use crate::output::Table;

#[derive(Serialize)]
pub struct Report {
    pub(super) system: System,
    pub(super) gpus: Vec<GpuRow>,
    pub(super) readings: Vec<readings::Row>,
    pub(super) transfers: transfers::Totals,
    pub(super) rates: Vec<rates::Row>,
    pub findings: Findings,
}

#[derive(Serialize)]
pub(super) struct GpuRow {
    index: GpuIndex,
    pci: Option<PciAddress>,
    model: Option<String>,
    arch: Option<String>,
    uuid: Option<String>,
    numa: Option<u32>,
    nic: Option<String>,
    /// Its PCIe link under load.
    pub pcie: Option<String>,
}

impl Report {
    pub(super) fn new(system: System) -> Self {
        let (gpus, readings, transfers, rates, findings) = Default::default();
        Self { system, gpus, readings, transfers, rates, findings }
    }

    pub(super) fn list_gpus(&mut self, topology: &Topology) {
        self.gpus.extend(topology.gpus().iter().cloned().map(|gpu| GpuRow {
            index: gpu.index,
            pci: gpu.pci,
            model: gpu.model,
            arch: gpu.arch,
            uuid: gpu.uuid,
            numa: gpu.numa,
            nic: gpu.nic,
            pcie: None,
        }));
    }

    pub fn to_json(&self) -> impl Serialize {
        #[derive(Serialize)]
        struct Versioned<'a> {
            version: u32,
            ok: bool,
            verdict: &'a str,
            simulated: bool,
            #[serde(flatten)]
            report: &'a Report,
        }
        let (verdict, ok) = (self.verdict(), self.findings.worst() <= Severity::Warning);
        Versioned { version: 1, ok, verdict, simulated: self.system.simulated, report: self }
    }

    /// In the words of the health check.
    fn verdict(&self) -> &'static str {
        match self.findings.worst() {
            Severity::Ok => "pass",
            Severity::Warning => "warn",
            Severity::Untested => "untested",
            Severity::Error => "fail",
        }
    }

    fn versions(&self) -> Table {
        let System { topobind, os, kernel, machine, driver, runtime, library, .. } = &self.system;
        let library = library.as_ref().map(|file| format!(", from {}", file.display()));
        let mut table = Table::new(["topobind", topobind]);
        table.row(["system".to_owned(), format!("{}, on {machine}", cell(os))]);
        table.row(["kernel", kernel]);
        table.row(["driver".to_owned(), cell(driver)]);
        table.row(["runtime".to_owned(), cell(runtime) + &library.unwrap_or_default()]);
        table
    }

    fn gpu_table(&self) -> Table {
        let mut table =
            Table::new(["GPU", "PCI", "MODEL", "ARCH", "NUMA", "NIC", "PCIE UNDER LOAD"]);
        for GpuRow { index, pci, model, arch, numa, nic, pcie, .. } in &self.gpus {
            table.row([
                index.to_string(),
                cell(pci),
                cell(model),
                cell(arch),
                cell(numa),
                cell(nic),
                cell(pcie),
            ]);
        }
        table
    }

    fn reading_table(&self) -> Table {
        let mut table = Table::new(["SOURCE", "READING", "GPU", "RESULT"]);
        for row in &self.readings {
            let source = match row.source {
                Source::Sysfs => "sysfs",
                Source::Log => "log",
                Source::Nvml => "NVML",
                Source::Adapter => "adapter",
            };
            let result = match &row.answer {
                Answer::Value(value) => value.clone(),
                Answer::Unsupported => "not supported".to_owned(),
                Answer::Denied(_) => "not permitted".to_owned(),
                Answer::Error(cause) => format!("error: {cause}"),
            };
            let gpus = cell(&(!row.gpus.is_empty()).then(|| indices(&row.gpus)));
            table.row([source, &row.name, &gpus, &result]);
        }
        table
    }

    fn rate_table(&self) -> Table {
        let mut table = Table::new(["FROM", "TO", "OUR KERNEL", "THE RUNTIME'S COPY"]);
        let unit = if self.system.simulated { "simulated GB/s" } else { "GB/s" };
        for row in &self.rates {
            let [ours, theirs] =
                [row.kernel_gbps, row.runtime_gbps].map(|it| format!("{} {unit}", rate(it)));
            table.row([&row.from, &row.to, &ours, &theirs]);
        }
        table
    }
}

fn cell(value: &Option<impl Display>) -> String {
    value.as_ref().map_or("-".to_owned(), ToString::to_string)
}

impl Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.system.simulated {
            writeln!(
                f,
                "simulated: this /sys is not the kernel's, so nothing below is a measurement\n"
            )?;
        }
        writeln!(f, "{}\n", self.versions())?;
        for (rows, table) in [
            (self.gpus.len(), self.gpu_table()),
            (self.readings.len(), self.reading_table()),
            (self.rates.len(), self.rate_table()),
        ] {
            if rows > 0 {
                writeln!(f, "{table}\n")?;
            }
        }
        writeln!(f, "{}", self.findings)?;
        write!(f, "{}{}", self.verdict(), if self.system.simulated { ": simulated" } else { "" })?;
        let topics: Vec<String> =
            self.findings.worst_topics().iter().map(ToString::to_string).collect();
        if topics.is_empty() { Ok(()) } else { write!(f, ": {}", topics.join(", ")) }
    }
}
