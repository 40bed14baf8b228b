//! `topobind status`: what the checks have recorded of this node. It touches no GPU.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::path::PathBuf;
use std::time::SystemTime;

use serde::Serialize;
use topobind_gpu::check::records::baseline::Baseline;
use topobind_gpu::check::records::results::{GpuResult, Results};
use topobind_gpu::check::subject::Subject;
use topobind_node::drain::{self, Fate, Standing};
use topobind_node::state;
use topobind_node::sys::store::{self, Record, Store};
use topobind_node::verdict::{Verdict, one_line};
use topobind_node::weak_links::{WeakLink, WeakLinks};

use crate::failure::{Exit, Failure};
use crate::output::{self, Table};
use crate::site;

#[derive(clap::Args)]
#[command(
    after_help = "Exit status: 0 nothing is wrong, 1 a fault stands or the node is drained, 2 bad usage, 3 no check is recorded or checks cannot test a GPU."
)]
pub struct Args {
    /// The checks' directory [default: that of plugstack.conf, or /var/lib/topobind]
    #[arg(long, value_name = "DIR")]
    state: Option<PathBuf>,
    /// Slurm's name for this node [default: $SLURMD_NODENAME, or the host's name]
    #[arg(long, value_name = "NAME")]
    node: Option<String>,
    /// Print it as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Status {
    version: u32,
    node: String,
    /// `None` if no check is recorded.
    verdict: Option<Verdict>,
    #[serde(flatten)]
    real: Records,
    /// What simulated checks have recorded, if anything.
    simulated: Option<Records>,
    /// `None` if Slurm cannot be asked.
    drained: Option<bool>,
    drain_reason: Option<String>,
    resumes: Option<String>,
}

#[derive(Serialize)]
struct Records {
    #[serde(flatten)]
    results: Results,
    /// When the baseline last changed, in seconds since 1970.
    baseline_time: Option<u64>,
    weak_links: Vec<WeakLink>,
}

impl Records {
    fn read(store: &Store, accepted: &BTreeSet<u32>) -> Self {
        let saved = || -> Option<u64> {
            store.load::<Baseline>()?;
            let time = store.dir().join(Baseline::FILE).metadata().ok()?.modified().ok()?;
            Some(time.duration_since(SystemTime::UNIX_EPOCH).ok()?.as_secs())
        };
        Self {
            results: store.load::<Results>().unwrap_or_default().without(accepted),
            baseline_time: saved(),
            weak_links: store.load::<WeakLinks>().unwrap_or_default().links,
        }
    }

    fn is_empty(&self) -> bool {
        self.results.verdict().is_none()
            && self.baseline_time.is_none()
            && self.weak_links.is_empty()
    }

    fn show(&self, out: &mut dyn Write) -> io::Result<()> {
        if !self.results.gpus.is_empty() {
            let mut table = Table::new(["GPU", "PCI", "Verdict", "Age", "Untested", "Finding"]);
            self.results.gpus.iter().for_each(|gpu| table.row(row(gpu)));
            writeln!(out, "{table}")?;
        }
        let is_shown = |reason: &str| {
            self.results.gpus.iter().flat_map(|gpu| &gpu.last).any(|last| last.reason == reason)
        };
        for found in
            self.results.findings.iter().map(|it| &it.found).filter(|it| !is_shown(&it.reason))
        {
            writeln!(
                out,
                "{} since {} ago: {}",
                found.verdict,
                age(found.time),
                line(&found.reason)
            )?;
        }
        match &self.results.last {
            Some(last) => {
                let (age, reason) = (age(last.time), line(&last.reason));
                writeln!(out, "last check: {age} ago, {}: {reason}", last.verdict)?;
            }
            None => writeln!(out, "last check: none is recorded")?,
        }
        match self.baseline_time {
            Some(time) => writeln!(out, "baseline: saved {} ago", age(time))?,
            None => writeln!(
                out,
                "baseline: none of its own; unless the site has baseline=, check --save-baseline records one"
            )?,
        }
        for WeakLink { gpus: [a, b], share, .. } in &self.weak_links {
            let pci = |gpu| if gpu == a.index { a.pci } else { b.pci };
            let name = Subject::Link(a.index, b.index).name(pci);
            writeln!(out, "weak: {name} at {:.0}% of its rate", share * 100.0)?;
        }
        Ok(())
    }
}

fn row(GpuResult { gpu, last, untested_checks, .. }: &GpuResult) -> [String; 6] {
    let pci = gpu.pci.map_or("-".to_owned(), |pci| pci.to_string());
    let (verdict, age, finding) = match last {
        Some(last) => (last.verdict.to_string(), age(last.time), line(&last.reason)),
        None => ("none".to_owned(), "-".to_owned(), String::new()),
    };
    [gpu.index.to_string(), pci, verdict, age, untested_checks.to_string(), finding]
}

fn line(text: &str) -> String {
    one_line(text, 400)
}

/// How long ago a time was, in the largest unit of which there are two.
fn age(time: u64) -> String {
    let seconds = state::now().as_secs().saturating_sub(time);
    let units = [(86_400, "d"), (3600, "h"), (60, "min")];
    let (size, unit) = units.into_iter().find(|(size, _)| seconds >= 2 * size).unwrap_or((1, "s"));
    format!("{} {unit}", seconds / size)
}

pub fn run(args: Args) -> Result<Exit, Failure> {
    let node = site::node_name(args.node.as_deref())?;
    let of_site = || site::config().map_or(store::DEFAULT_DIR.into(), |(config, _)| config.state);
    let store = Store::new(args.state.unwrap_or_else(of_site));
    let in_slurm = site::node_status(&node);
    let accepted = match drain::fate(&store, &node, || in_slurm.clone().ok()) {
        Some(Fate::Resumed(accepted)) => accepted,
        _ => BTreeSet::new(),
    };
    let drills = Records::read(&state::directory(&store, true)?, &accepted);
    let real = Records::read(&store, &accepted);
    let answer = in_slurm.map(|status| Standing::of(&status, &store, &node));
    let drain = answer.as_ref().ok().and_then(Option::as_ref);
    let by_check = || "a pass of all its GPUs under topobind check --drain resumes it".to_owned();
    let status = Status {
        version: 1,
        node,
        verdict: real.results.verdict().max(drills.results.verdict()),
        real,
        simulated: (!drills.is_empty()).then_some(drills),
        drained: answer.as_ref().ok().map(Option::is_some),
        drain_reason: drain.map(|drain| line(&drain.reason)),
        resumes: drain.map(|drain| drain.obstacle().unwrap_or_else(by_check)),
    };
    if args.json {
        output::json(&status)?;
    } else {
        output::stream(|out| show(&status, answer.as_ref().err(), out))?;
    }
    Ok(match status.verdict {
        _ if drain.is_some() => Exit::Bad,
        Some(Verdict::Fail) => Exit::Bad,
        Some(Verdict::Pass | Verdict::Warn) => Exit::Done,
        Some(Verdict::Untested) | None => Exit::Untested,
    })
}

fn show(status: &Status, unknown: Option<&String>, out: &mut dyn Write) -> io::Result<()> {
    let node = &status.node;
    match (unknown, status.drain_reason.as_ref().zip(status.resumes.as_ref())) {
        (Some(cause), _) => writeln!(out, "{node}: its state in Slurm is unknown, as {cause}")?,
        (None, Some((reason, resumes))) => {
            writeln!(out, "{node}: drained: {reason}\n  {resumes}")?;
        }
        (None, None) => writeln!(out, "{node}: not drained")?,
    }
    if status.simulated.is_none() || !status.real.is_empty() {
        status.real.show(out)?;
    }
    if let Some(drills) = &status.simulated {
        writeln!(out, "simulated:")?;
        drills.show(out)?;
    }
    Ok(())
}
