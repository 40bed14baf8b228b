//! `topobind doctor --hardware`: tries all that topobind does with this machine's GPUs and adapters.
//!
//! This process calls no driver. Each part has workers of its own, those of the health check, so a
//! part that hangs or crashes costs no other.

mod adapters;
mod check;
mod discovery;
mod kinds;
mod rates;
mod readings;
mod report;
mod runtime;
mod session;
mod system;
mod transfers;
mod variables;

use std::io::IsTerminal;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use topobind_gpu::check::probe::Stop;
use topobind_gpu::check::run::worker::{Launcher, Worker};
use topobind_gpu::check::subject::Subject;
use topobind_gpu::driver::gpu::Kernels;
use topobind_node::deadlines::STALL;
use topobind_node::idset::IdSet;
use topobind_node::topology::visibility::{Assignment, Visibility};
use topobind_node::topology::{GpuIndex, Topology, Vendor};

use super::findings::{Findings, Topic};
pub use report::Report;

/// What to do about a fault that may be the machine's, or topobind's.
const REPORT_IT: &str =
    "if other programs work on these GPUs, send this whole output as a bug report";

pub struct Settings {
    /// It stands for `/`.
    pub root: PathBuf,
    /// The size of the health check's transfers. The other sizes follow from it.
    pub bytes: u64,
    /// How long each worker may live.
    pub deadline: Duration,
    pub launcher: Launcher,
}

/// A node with GPUs.
struct Node<'a> {
    settings: &'a Settings,
    topology: &'a Topology,
    visible: Visibility<'a>,
    /// Discovery keeps the GPUs of one vendor.
    vendor: Vendor,
    /// The GPUs that this process's cgroup and variables leave it. No other is given work.
    gpus: Vec<GpuIndex>,
}

pub fn examine(settings: &Settings) -> Report {
    let mut report = Report::new(system::describe(&settings.root));
    progress(Topic::Topology);
    let Some((topology, discoverer)) = discovery::examine(settings, &mut report.findings) else {
        return report;
    };
    report.list_gpus(&topology);
    match topology.gpus().first() {
        Some(first) => {
            let visible = Visibility::here(&topology);
            let (vendor, gpus) = (first.vendor, visible.granted_here());
            let node = Node { settings, topology: &topology, visible, vendor, gpus };
            examine_gpus(&node, &mut report);
        }
        None => {
            runtime::examine_without_gpus(settings, &mut report);
            adapters::loop_back_without_gpus(settings, &mut report.findings);
        }
    }
    progress(Topic::Adapters);
    adapters::examine(settings, &topology, &mut report);
    // Until now it has kept a driver without persistence mode loaded, which saves seconds a worker.
    discoverer.finish();
    report
}

fn examine_gpus(node: &Node<'_>, report: &mut Report) {
    report.system.driver = system::driver(&node.settings.root, node.vendor);
    progress(Topic::Runtime);
    let shown = runtime::examine(node, report);
    progress(Topic::Readings);
    let readings = readings::examine(node, report);
    if shown.is_empty() {
        for topic in [Topic::Variables, Topic::Check, Topic::Transfers, Topic::Rates] {
            let message = "not tried, as the runtime shows this process no GPU";
            report.findings.untested(topic, message, "see the findings on the runtime");
        }
        return;
    }
    progress(Topic::Variables);
    let lists_work = variables::examine(node, &mut report.findings);
    progress(Topic::Check);
    check::examine(node, readings.answered, report);
    progress(Topic::Transfers);
    let idle = without_busy(node, shown, &readings.in_use, &mut report.findings);
    transfers::examine(node, &idle, lists_work, report);
}

fn without_busy(
    node: &Node<'_>,
    mut gpus: Vec<GpuIndex>,
    in_use: &[GpuIndex],
    findings: &mut Findings,
) -> Vec<GpuIndex> {
    let is_busy =
        |gpu: &mut GpuIndex| in_use.iter().any(|it| node.topology.same_package(*it, *gpu));
    let busy: Vec<GpuIndex> = gpus.extract_if(.., is_busy).collect();
    if !busy.is_empty() {
        let message = format!("another process works on {}", names(&busy));
        findings.untested(Topic::Transfers, message, "run this on an idle node");
    }
    gpus
}

/// The whole run can take a minute, so a user who watches is told how far it is.
fn progress(topic: Topic) {
    if std::io::stderr().is_terminal() {
        log::info!("trying: {topic}");
    }
}

impl Settings {
    /// Starts a worker with these changes to the environment. An error is a line for a finding.
    fn start(&self, variables: &[Assignment]) -> Result<Worker, String> {
        let started = self.launcher.start(variables, Instant::now() + self.deadline);
        started.map_err(|stop| self.explain(stop))
    }

    /// Ends a worker that gave no answer, and tells why in a line.
    fn give_up(&self, worker: Worker, stop: Stop) -> String {
        let place = worker.reading().map(|name| format!("while reading {name}, "));
        format!("{}{}{}", place.unwrap_or_default(), self.explain(stop), end(worker))
    }

    fn explain(&self, stop: Stop) -> String {
        match stop {
            Stop::Broken(cause) => cause,
            Stop::Deadline => format!("the driver did not answer within {:?}", self.deadline),
            Stop::Stalled => format!("work made no progress for {STALL:?}"),
            Stop::Blocked(gpus) => {
                format!("a call for {} did not return within {STALL:?}", names(&gpus))
            }
        }
    }

    /// Puts questions to a new worker, and ends it.
    fn ask<T>(
        &self,
        variables: &[Assignment],
        questions: impl FnOnce(&mut Worker) -> Result<T, Stop>,
    ) -> Result<T, String> {
        let mut worker = self.start(variables)?;
        match questions(&mut worker) {
            Ok(answer) => {
                worker.finish();
                Ok(answer)
            }
            Err(stop) => Err(self.give_up(worker, stop)),
        }
    }
}

impl Node<'_> {
    /// The GPU's instruction set, if no kernels are built for it.
    fn arch_without_kernels(&self, gpu: GpuIndex) -> Option<&str> {
        self.topology.gpu(gpu).arch.as_deref().filter(|arch| !Kernels::are_built_for(arch))
    }

    /// A GPU by its address and index.
    fn name(&self, gpu: GpuIndex) -> String {
        Subject::Gpu(gpu).name(|gpu| self.topology.gpu(gpu).pci)
    }
}

/// Ends a worker after a failure. Gives words to add if it had to be left behind.
fn end(worker: Worker) -> String {
    worker
        .finish()
        .map(|left| format!("; process {} was killed, and has not yet ended", left.pid))
        .unwrap_or_default()
}

fn indices(gpus: &[GpuIndex]) -> IdSet {
    gpus.iter().map(|gpu| gpu.0 as u32).collect()
}

/// GPUs as in `GPU 0-3,6`.
fn names(gpus: &[GpuIndex]) -> String {
    format!("GPU {}", indices(gpus))
}
