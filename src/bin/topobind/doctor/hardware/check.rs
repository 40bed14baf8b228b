//! The whole health check, as `topobind check` runs it, but with no state directory.

use std::time::Instant;

use topobind_gpu::check::report::{self, TransferEntry, rate};
use topobind_gpu::check::run::scope::{Trigger, host_name};
use topobind_gpu::check::run::{BaselineUse, Check, CheckRun, Described, Monitor};
use topobind_gpu::check::subject::Subject;
use topobind_gpu::sweep::Setup;
use topobind_node::deadlines::DEFAULT_DEADLINE;
use topobind_node::topology::Topology;
use topobind_node::verdict::{DEFAULT_FLOOR, Policy, Verdict};

use super::{Node, REPORT_IT, Report, Settings};
use crate::doctor::findings::{Findings, Topic};

/// Of two runs over a link, the slower keeps at least this share of the faster.
const STEADY: f64 = 0.6;
/// No link of a GPU carries more or less, in GB/s. Beyond these it is the timing that is wrong.
const POSSIBLE_GBPS: std::ops::Range<f64> = 0.1..2000.0;

/// `readings_work` says that the check's first step will not hang or crash.
pub(super) fn examine(node: &Node<'_>, readings_work: bool, report: &mut Report) {
    let findings = &mut report.findings;
    if !readings_work {
        let message = "not tried, as it cannot do without its readings";
        return findings.untested(Topic::Check, message, "see the findings on the readings");
    }
    let result = run(node.settings);
    judge(node, &result, report.system.simulated, findings);
    for note in &result.notes {
        findings.ok(Topic::Check, format!("note: {note}"));
    }
    super::adapters::note_loopback(&result, findings);
    if result.summary.verdict == Verdict::Pass {
        repeat(node, &result, report.system.simulated, findings);
    }
    for entry in result.gpus {
        if let Some(gpu) = report.gpus.get_mut(entry.index.0) {
            gpu.pcie = entry.pcie;
        }
    }
}

pub(super) fn run(settings: &Settings) -> report::Report {
    let check = Check {
        node: host_name(),
        job: std::env::var("SLURM_JOB_ID").ok().and_then(|job| job.parse().ok()),
        trigger: Trigger::Command,
        gpus: None,
        setup: Setup::default(),
        bytes: settings.bytes,
        sysroot: Some(settings.root.clone()),
        store: None,
        writable: false,
        baseline: BaselineUse::Compare,
        floor: Some(DEFAULT_FLOOR / 100.0),
        fleet_baseline: None,
        policy: Policy::default(),
        accepted: Default::default(),
        clear: false,
        start: Instant::now(),
        deadline: settings.deadline,
        launcher: settings.launcher.clone(),
    };
    let mut monitor = Monitor::new(&check);
    let (topology, described) = match monitor.discover() {
        Ok(topology) => (topology, Described::ByDriver),
        Err(cause) => (Topology::default(), Described::Not(cause)),
    };
    CheckRun::run(monitor, &check, &topology, described).report()
}

/// A baseline is of use only if the next check measures much the same.
fn repeat(node: &Node<'_>, first: &report::Report, simulated: bool, findings: &mut Findings) {
    let second = run(node.settings);
    if second.summary.verdict != Verdict::Pass {
        return judge(node, &second, simulated, findings);
    }
    let share = |earlier: &TransferEntry| {
        let later = second.transfers.iter().find(|it| it.replay == earlier.replay)?;
        let (a, b) = earlier.gbps.zip(later.gbps)?;
        Some((earlier.link, a.min(b) / a.max(b)))
    };
    let shares = first.transfers.iter().filter(|it| !it.over_pcie).filter_map(share);
    // A link between GPUs that varies goes before any host link.
    let is_grave =
        |(link, share): &(Subject, f64)| *share < STEADY && matches!(link, Subject::Link(..));
    let graver = |a: &(Subject, f64), b: &(Subject, f64)| {
        is_grave(b).cmp(&is_grave(a)).then(a.1.total_cmp(&b.1))
    };
    let Some((link, share)) = shares.min_by(graver) else { return };
    let message = format!(
        "{} had in one check {:.0}% of its rate in the other",
        link_name(node, link),
        share * 100.0
    );
    let fix = "try an idle node; while rates vary so, a floor would drain sound nodes";
    match link {
        _ if share >= STEADY => findings.ok(Topic::Check, "a second check measured much the same"),
        // Any program on the host can slow these down.
        Subject::HostLink(_) => findings.warn(Topic::Check, message, fix),
        _ => findings.error(Topic::Check, message, fix),
    }
}

fn link_name(node: &Node<'_>, link: Subject) -> String {
    link.name(|gpu| node.topology.gpus().get(gpu.0)?.pci)
}

fn judge(node: &Node<'_>, result: &report::Report, simulated: bool, findings: &mut Findings) {
    for finding in &result.findings {
        let fix = "topobind check --verbose shows more; if the hardware is sound, report a bug";
        match finding.verdict {
            Verdict::Fail => findings.error(Topic::Check, &finding.text, fix),
            _ => findings.warn(Topic::Check, &finding.text, fix),
        }
    }
    for cause in &result.untested {
        findings.untested(Topic::Check, cause, "see the other findings, or try an idle node");
    }
    let is_impossible =
        |it: &&TransferEntry| it.gbps.is_some_and(|gbps| !POSSIBLE_GBPS.contains(&gbps));
    if let Some(TransferEntry { link, gbps: Some(gbps), .. }) =
        result.transfers.iter().find(is_impossible)
    {
        let link = link_name(node, *link);
        let message = format!("{link} was timed at {} GB/s, which cannot be right", rate(*gbps));
        findings.error(Topic::Check, message, REPORT_IT);
    }
    if result.summary.verdict == Verdict::Pass {
        let spans =
            [(true, "to and from the host"), (false, "between GPUs")].map(|(of_host, what)| {
                let own = (result.transfers.iter())
                    .filter(|it| matches!(it.link, Subject::HostLink(_)) == of_host)
                    .filter_map(|it| it.gbps);
                let (least, most) = (own.clone().reduce(f64::min)?, own.reduce(f64::max)?);
                let unit = if simulated { "simulated GB/s" } else { "GB/s" };
                Some(format!("; {} to {} {unit} {what}", rate(least), rate(most)))
            });
        let spans: String = spans.into_iter().flatten().collect();
        findings.ok_if_silent(Topic::Check, format!("{}{spans}", result.summary.reason));
    }
    // One that met trouble has waited for it.
    if result.summary.verdict == Verdict::Pass && result.seconds > DEFAULT_DEADLINE.as_secs_f64() {
        let message =
            format!("it took {:.1} s, and has {DEFAULT_DEADLINE:?} by default", result.seconds);
        findings.warn(Topic::Check, message, "turn on persistence mode, or raise deadline=");
    }
}
