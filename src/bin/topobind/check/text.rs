//! A report as people read it.

use std::io::{self, Write};

use topobind_gpu::check::report::{Report, rate};

use crate::output::Table;

pub fn show(report: &Report, verbose: bool, out: &mut dyn Write) -> io::Result<()> {
    if verbose && !report.transfers.is_empty() {
        let mut table = Table::new(["Round", "Transfer", "GB/s", "Expected", "Runs"]);
        let figure = |gbps: Option<f64>| gbps.map_or("-".to_owned(), rate);
        for x in &report.transfers {
            let transfer = format!("({}->{}->{})", x.src, x.exe, x.dst);
            table.row([
                x.round.to_string(),
                transfer,
                figure(x.gbps),
                figure(x.expected),
                x.runs.to_string(),
            ]);
        }
        writeln!(out, "{table}\n")?;
    }
    for line in report.loopback.iter().filter(|_| verbose).filter_map(|it| it.verified()) {
        writeln!(out, "{line}")?;
    }
    writeln!(out, "{}: {}", report.summary.verdict, report.summary.reason)?;
    if report.findings.len() + report.untested.len() > 1 {
        for finding in &report.findings {
            writeln!(out, "  {}: {}", finding.verdict, finding.text)?;
        }
        report.untested.iter().try_for_each(|cause| writeln!(out, "  untested: {cause}"))?;
    }
    report.notes.iter().try_for_each(|note| writeln!(out, "  note: {note}"))
}
