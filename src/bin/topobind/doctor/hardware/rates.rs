//! The rate of our copy kernel beside that of the runtime's own copy.

use serde::Serialize;
use topobind_gpu::check::judge::criteria::SLOW;
use topobind_gpu::check::report::rate;
use topobind_gpu::sweep::{Device, Executor, ExecutorKind, Options, Outcome, Transfer};
use topobind_node::deadlines::STALL;
use topobind_node::topology::GpuIndex;

use super::session::{Session, Trouble};
use super::{REPORT_IT, Report};
use crate::doctor::findings::Topic;

/// The copies are this many times as large as the check's, to outgrow a GPU's caches.
const SCALE: u64 = 4;
/// With less than this share of the runtime's rate, our kernel says little about a link.
const TOO_SLOW: f64 = 0.5;

/// One copy, made in both ways. The rates are in GB/s.
#[derive(Serialize)]
pub struct Row {
    pub from: String,
    pub to: String,
    pub kernel_gbps: f64,
    pub runtime_gbps: f64,
}

/// Within a GPU, and to and from the host.
pub(super) fn of_gpu(session: &mut Session<'_>, report: &mut Report) {
    let gpu = session.gpus[0];
    let (own, host) = (Device::Gpu(gpu), Device::near(session.node.topology, gpu));
    for (from, to) in [(own, own), (host, own), (own, host)] {
        if !compare(session, gpu, from, to, report) {
            break;
        }
    }
}

pub(super) fn of_link(
    session: &mut Session<'_>,
    from: GpuIndex,
    to: GpuIndex,
    report: &mut Report,
) {
    compare(session, from, Device::Gpu(from), Device::Gpu(to), report);
}

/// Tells whether both copies gave a rate.
fn compare(
    session: &mut Session<'_>,
    by: GpuIndex,
    from: Device,
    to: Device,
    report: &mut Report,
) -> bool {
    let subject = format!("from {} to {}", from.name(), to.name());
    if let Some(arch) = session.node.arch_without_kernels(by) {
        let message = format!("{subject}: not compared, as no kernels are built for {arch}");
        report.findings.untested(Topic::Rates, message, "see the findings on the transfers");
        return false;
    }
    let bytes = SCALE * session.node.settings.bytes;
    let mut time = |kind| {
        let executor = Executor::new(kind, by.0 as u32);
        best_gbps(session, Transfer::copy(from.memory(), executor, to.memory(), bytes))
    };
    let both = time(ExecutorKind::Kernel).and_then(|ours| Ok((ours, time(ExecutorKind::Dma)?)));
    let (ours, theirs) = match both {
        Ok(both) => both,
        Err(trouble) => {
            session.close();
            trouble.report(Topic::Rates, &subject, "", &mut report.findings);
            return false;
        }
    };
    report.rates.push(Row {
        from: from.name(),
        to: to.name(),
        kernel_gbps: ours,
        runtime_gbps: theirs,
    });
    // To and from the host, the check takes the runtime's copy.
    if from.gpu().and(to.gpu()).is_some() {
        let unit = if report.system.simulated { "simulated GB/s" } else { "GB/s" };
        let message = format!(
            "{subject}: our kernel copies {} {unit}, and the runtime {}",
            rate(ours),
            rate(theirs)
        );
        if ours < TOO_SLOW * theirs {
            report.findings.error(Topic::Rates, message, REPORT_IT);
        } else if ours < SLOW * theirs {
            report.findings.warn(
                Topic::Rates,
                message,
                "expect the check's rates to be lower than those of other tools",
            );
        }
    }
    true
}

fn best_gbps(session: &mut Session<'_>, transfer: Transfer) -> Result<f64, Trouble> {
    let options = Options { stall: STALL * SCALE as u32, ..Options::default() };
    let measured = session.run(std::slice::from_ref(&transfer), options)?;
    let cause = match &measured[0].outcome {
        Outcome::Verified(timing) => match timing.best_gbps() {
            Some(gbps) => return Ok(gbps),
            None => "the GPU's clock gave no time for it".to_owned(),
        },
        outcome => outcome.to_string(),
    };
    Err(Trouble::Failed(format!("{transfer}: {cause}")))
}

/// Adds the finding for rates that gave no cause for another.
pub(super) fn conclude(report: &mut Report) {
    if report.rates.is_empty() {
        if report.findings.is_silent(Topic::Rates) {
            let message = "not tried, as no GPU is fit for it";
            report.findings.untested(Topic::Rates, message, "see the findings on the transfers");
        }
    } else {
        let message = "our kernel keeps up with the runtime's copy within and between GPUs";
        report.findings.ok_if_silent(Topic::Rates, message);
    }
}
