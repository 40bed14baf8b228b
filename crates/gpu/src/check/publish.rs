//! Verdicts for monitoring: syslog, and a text file for Prometheus's node exporter.

use std::collections::HashSet;
use std::os::unix::net::UnixDatagram;
use std::path::Path;

use syslog::{Facility, Formatter3164, Logger, LoggerBackend};
use topobind_node::verdict::SYSLOG_VARIABLE;
use topobind_node::verdict::Verdict;

use super::records::results::{GpuResult, Recorded, Results};
use super::report::{Report, TransferEntry};

/// Logs the verdict, and each finding beyond the one in its reason. No syslog is no error.
pub fn syslog(report: &Report, job: Option<u32>) {
    let path = std::env::var_os(SYSLOG_VARIABLE).unwrap_or("/dev/log".into());
    let Some(socket) = (path != "off").then(|| connect(Path::new(&path))).flatten() else { return };
    let formatter = Formatter3164 {
        facility: Facility::LOG_DAEMON,
        hostname: None,
        process: "topobind".to_owned(),
        pid: std::process::id(),
    };
    let mut logger = Logger::new(LoggerBackend::Unix(socket), formatter);
    let summary = &report.summary;
    let job = job.map(|id| format!(", job {id}")).unwrap_or_default();
    let mark = if summary.simulated { "simulated: " } else { "" };
    let further = report.findings.iter().filter(|finding| !summary.reason.contains(&finding.text));
    let further = further.map(|finding| (finding.verdict, format!("{mark}{}", finding.text)));
    for (verdict, text) in std::iter::once((summary.verdict, summary.reason.clone())).chain(further)
    {
        let message = format!("node {}{job}: {verdict}: {text}", summary.node);
        let _ = match verdict {
            Verdict::Pass => logger.info(message),
            Verdict::Untested => logger.notice(message),
            Verdict::Warn => logger.warning(message),
            Verdict::Fail => logger.err(message),
        };
    }
}

/// The crate's own socket blocks when the daemon stalls, and a check must always end.
fn connect(path: &Path) -> Option<UnixDatagram> {
    let socket = UnixDatagram::unbound().ok()?;
    socket.set_nonblocking(true).and_then(|()| socket.connect(path)).ok()?;
    Some(socket)
}

/// What the metrics say beyond a report.
#[derive(Clone, Copy)]
pub struct Circumstances {
    /// Whether a drain of topobind's stands.
    pub is_drained: bool,
    /// Whether the check was one between jobs.
    pub is_periodic: bool,
    /// The node's GPUs, if it could be read.
    pub gpus: Option<usize>,
}

/// The node's state and the last check's figures, in Prometheus's text format.
pub fn prometheus(report: &Report, results: &Results, node: Circumstances) -> String {
    let mut text = String::new();
    let simulated = report.summary.simulated;
    let mut series = |name: &str, help: &str, mut samples: Vec<(String, f64)>| {
        // The collector drops a whole file for one repeated sample.
        let mut seen = HashSet::new();
        samples.retain(|(labels, _)| seen.insert(labels.clone()));
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        text.push_str(&format!("# HELP topobind_{name} {help}\n# TYPE topobind_{name} {kind}\n"));
        for (labels, value) in samples {
            text.push_str(&format!(
                "topobind_{name}{{{labels}simulated=\"{simulated}\"}} {value}\n"
            ));
        }
    };
    let state = if node.is_drained {
        Verdict::Fail
    } else {
        results.verdict().unwrap_or(report.summary.verdict)
    };
    let verdicts = [Verdict::Pass, Verdict::Warn, Verdict::Untested, Verdict::Fail]
        .map(|verdict| (format!("verdict=\"{verdict}\","), f64::from(verdict == state)));
    series(
        "check_verdict",
        "1 for the node's verdict, as topobind status shows it.",
        verdicts.into(),
    );
    let plain = |value| vec![(String::new(), value)];
    series("check_timestamp_seconds", "When the last check ended.", plain(report.time as f64));
    series("check_duration_seconds", "How long the last check took.", plain(report.seconds));
    series(
        "check_periodic",
        "1 if the last check was one between jobs.",
        plain(node.is_periodic.into()),
    );
    series("gpus", "The node's GPUs.", node.gpus.map_or(Vec::new(), |count| plain(count as f64)));
    let untested = plain(results.untested_checks as f64);
    series("untested_checks_total", "The checks whose verdict was untested.", untested);

    let gpu = |result: &GpuResult| {
        let pci = result.gpu.pci.map(|pci| pci.to_string()).unwrap_or_default();
        format!("gpu=\"{}\",pci=\"{pci}\",", result.gpu.index)
    };
    let tested = || results.gpus.iter().filter_map(|it| Some((gpu(it), it.last.as_ref()?)));
    let verdicts = tested().flat_map(|(gpu, last)| {
        [Verdict::Pass, Verdict::Warn, Verdict::Fail].map(|verdict| {
            (format!("{gpu}verdict=\"{verdict}\","), f64::from(verdict == last.verdict))
        })
    });
    series("gpu_verdict", "1 for the verdict of a GPU's last test.", verdicts.collect());
    let times = tested().map(|(gpu, last)| (gpu, last.time as f64));
    series("gpu_last_test_timestamp_seconds", "When a GPU got that verdict.", times.collect());
    let counts = results.gpus.iter().map(|it| (gpu(it), it.untested_checks as f64));
    series("gpu_untested_checks_total", "The checks that could not test a GPU.", counts.collect());

    let findings = results.findings.iter().map(|Recorded { kind, part, found, .. }| {
        (format!("kind=\"{kind}\",part=\"{part}\",verdict=\"{}\",", found.verdict), 1.0)
    });
    series("finding", "1 for each finding that stands.", findings.collect());

    let rates = |expected: bool| {
        let sample = |x: &TransferEntry| {
            let labels = format!("src=\"{}\",exe=\"{}\",dst=\"{}\",", x.src, x.exe, x.dst);
            Some((labels, (if expected { x.expected? } else { x.gbps? } * 1e9).round()))
        };
        report.transfers.iter().filter_map(sample).collect()
    };
    series("transfer_bytes_per_second", "The measured rate of a transfer.", rates(false));
    series("transfer_expected_bytes_per_second", "The rate that it is judged by.", rates(true));
    text
}
