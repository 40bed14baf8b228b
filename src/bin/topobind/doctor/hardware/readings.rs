//! Each thing that the health check reads of a GPU from sysfs, the kernel's log and NVML.

use serde::Serialize;
use topobind_gpu::check::reading::{Answer, Item, Readings, Source};
use topobind_gpu::check::run::sensors::SensorConfig;
use topobind_gpu::sweep::links::packages;
use topobind_node::topology::GpuIndex;
use topobind_node::topology::vendor::Sensors;

use super::{Node, REPORT_IT, Report, names};
use crate::doctor::findings::{Findings, Topic};

/// A reading, and the GPUs that gave the same answer to it.
#[derive(Serialize)]
pub struct Row {
    pub source: Source,
    pub name: String,
    /// Empty for a reading of the node or of an adapter.
    pub gpus: Vec<GpuIndex>,
    #[serde(flatten)]
    pub answer: Answer,
}

/// What the other parts need to know.
pub(super) struct Summary {
    /// Whether no source hung or crashed.
    pub answered: bool,
    /// The GPUs on which another process works.
    pub in_use: Vec<GpuIndex>,
}

pub(super) fn examine(node: &Node<'_>, report: &mut Report) -> Summary {
    let mut summary = Summary { answered: true, in_use: Vec::new() };
    let gpus = packages(node.topology, &node.gpus);
    let with_nvml = node.vendor.info().management.sensors == Sensors::Nvml;
    let sources =
        [(Source::Log, "the kernel's log"), (Source::Sysfs, "sysfs"), (Source::Nvml, "NVML")];
    let (mut rows, mut latest) = (Vec::new(), Readings::default());
    for (source, name) in
        sources.into_iter().filter(|(source, _)| with_nvml || *source != Source::Nvml)
    {
        let gpus = gpus.iter().map(|gpu| (*gpu, node.topology.gpu(*gpu).pci)).collect();
        let config = SensorConfig { root: node.settings.root.clone(), gpus, source };
        match node.settings.ask(&[], |worker| worker.itemize(config)) {
            Ok((readings, items)) => {
                items.into_iter().for_each(|item| add(&mut rows, item));
                latest.add(readings);
            }
            Err(cause) => {
                summary.answered = false;
                report.findings.error(Topic::Readings, format!("{name}: {cause}"), REPORT_IT);
            }
        }
    }
    judge(&rows, Topic::Readings, &mut report.findings);
    report.readings.extend(rows);
    summary.in_use.extend(latest.gpus.iter().filter(|(_, it)| it.in_use).map(|(gpu, _)| *gpu));
    summary
}

/// Joins an item to the row with the same answer, or puts it after the others of its name.
pub(super) fn add(rows: &mut Vec<Row>, Item { source, name, gpu, answer }: Item) {
    let is_named = |row: &Row| row.source == source && row.name == name;
    if let Some(row) = rows.iter_mut().find(|row| is_named(row) && row.answer == answer) {
        return row.gpus.extend(gpu);
    }
    let place = rows.iter().rposition(is_named).map_or(rows.len(), |last| last + 1);
    rows.insert(place, Row { source, name, gpus: Vec::from_iter(gpu), answer });
}

/// Reports the readings that failed or were refused, and counts the rest.
pub(super) fn judge(rows: &[Row], topic: Topic, findings: &mut Findings) {
    let (mut read, mut unsupported) = (0, 0);
    for row in rows {
        let of =
            if row.gpus.is_empty() { String::new() } else { format!(" of {}", names(&row.gpus)) };
        let message = |cause| format!("cannot read {}{of}: {cause}", row.name);
        match &row.answer {
            Answer::Value(_) => read += row.gpus.len().max(1),
            Answer::Unsupported => unsupported += row.gpus.len().max(1),
            Answer::Denied(cause) => {
                findings.warn(
                    topic,
                    message(cause),
                    "run this as root, as the prolog runs the check",
                );
            }
            Answer::Error(cause) => findings.error(topic, message(cause), REPORT_IT),
        }
    }
    if read + unsupported > 0 {
        findings
            .ok(topic, format!("{read} readings gave a value; {unsupported} are not supported"));
    }
}
