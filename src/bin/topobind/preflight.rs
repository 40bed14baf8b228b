//! `topobind preflight`.

use std::collections::BTreeMap;
use std::io::IsTerminal;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use indicatif::ProgressBar;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use topobind_gpu::preflight::messages::Transport;
use topobind_gpu::preflight::report::{Finding, Report};
use topobind_gpu::preflight::{self, Settings, agent, keep};
use topobind_node::slurm::hostlist;
use topobind_node::verdict::Verdict;

use crate::failure::{Exit, Failure};
use crate::output::{self, Table};

/// The table shows no more findings than this.
const MOST_ROWS: usize = 20;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Choice {
    /// RDMA where the nodes have it, and else TCP
    Auto,
    Rdma,
    Tcp,
}

#[derive(clap::Args)]
#[command(after_help = "Run it once, inside sbatch or salloc.\n\
    Exit status: 0 pass or warn, 1 fail, 2 bad usage, 3 untested. With --keep: 0 if there are enough sound nodes, else 1.")]
pub struct Args {
    /// Print only a host list of the N best sound nodes, close together, for srun -w
    #[arg(long, value_name = "N")]
    keep: Option<NonZeroUsize>,
    /// Leave the GPUs out
    #[arg(long)]
    network_only: bool,
    /// What carries the data
    #[arg(long, value_name = "NAME", default_value = "auto")]
    transport: Choice,
    /// The RDMA ports or the network interfaces to test, such as mlx5_0:1 or hsn0 [default: the fastest]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    ports: Vec<String>,
    /// How long each transfer lasts
    #[arg(long, value_name = "SECONDS", default_value = "0.15", value_parser = duration)]
    duration: Duration,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
    /// Be the task on one node
    #[arg(long, hide = true)]
    agent: bool,
}

fn duration(text: &str) -> Result<Duration, String> {
    let seconds = text.trim().parse().ok().filter(|seconds| (0.01..=60.0).contains(seconds));
    seconds
        .map(Duration::from_secs_f64)
        .ok_or_else(|| "expected seconds, from 0.01 to 60".to_owned())
}

pub fn run(args: Args) -> Result<Exit, Failure> {
    let program = std::env::current_exe().map_err(Failure::untested)?;
    let transport = match args.transport {
        Choice::Auto => None,
        Choice::Rdma => Some(Transport::Rdma),
        Choice::Tcp => Some(Transport::Tcp),
    };
    if args.agent {
        agent::serve(&program, transport).map_err(Failure::untested)?;
        return Ok(Exit::Done);
    }
    let (job, nodes) = own_job()?;
    if let Some(keep) = args.keep.filter(|keep| keep.get() > nodes.len()) {
        let message = format!("--keep {keep} asks for more than the job's {} nodes", nodes.len());
        return Err(Failure { exit: Exit::Bad, message });
    }
    let interrupted = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM, SIGHUP] {
        signal_hook::flag::register(signal, interrupted.clone())?;
    }
    let Args { network_only, duration, ref ports, .. } = args;
    let settings = Settings {
        job,
        nodes,
        program,
        checks_gpus: !network_only,
        transport,
        ports: ports.clone(),
        duration,
        interrupted,
    };

    let spinner = ProgressBar::new_spinner();
    spinner.enable_steady_tick(Duration::from_millis(100));
    let is_watched = std::io::stderr().is_terminal();
    let report = preflight::run(&settings, &mut |stage| {
        if is_watched { spinner.set_message(stage) } else { log::info!("{stage}") }
    });
    spinner.finish_and_clear();
    let exit = if args.keep.is_some() { Exit::Bad } else { Exit::Untested };
    let report = report.map_err(|error| Failure { exit, message: error.to_string() })?;
    let text = summary(&report, settings.nodes.len());
    match args.keep {
        Some(count) => keep(&report, count.get(), args.json, &text),
        None => {
            if args.json { output::json(&report) } else { output::line(text) }?;
            Ok(match report.verdict {
                Verdict::Pass | Verdict::Warn => Exit::Done,
                Verdict::Fail => Exit::Bad,
                Verdict::Untested => Exit::Untested,
            })
        }
    }
}

/// Its id and its nodes.
fn own_job() -> Result<(String, Vec<String>), Failure> {
    let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
    let Some((id, list)) = variable("SLURM_JOB_ID").zip(variable("SLURM_JOB_NODELIST")) else {
        return Err(Failure::usage(
            "preflight tests the nodes of a job: run it in a batch script, or as salloc -N4 topobind preflight",
        ));
    };
    if variable("SLURM_STEP_NUM_TASKS").is_some_and(|tasks| tasks != "1") {
        return Err(Failure::usage("preflight starts its own tasks: run it once, without srun"));
    }
    let nodes = hostlist::expand(&list)
        .map_err(|error| Failure::usage(format!("SLURM_JOB_NODELIST: {error}")))?;
    if nodes.len() < 2 {
        return Err(Failure::untested(
            "the job has one node, and so no network to test: run srun topobind check, or ask for more nodes",
        ));
    }
    Ok((id, nodes))
}

/// Only the list goes to stdout, unless all is asked for as JSON.
fn keep(report: &Report, count: usize, json: bool, summary: &str) -> Result<Exit, Failure> {
    #[derive(serde::Serialize)]
    struct WithList<'a> {
        #[serde(flatten)]
        report: &'a Report,
        keep: Option<&'a str>,
    }
    summary.lines().for_each(|line| log::info!("{line}"));
    let list = keep::choose(&report.sound, count).map(|(chosen, crosses)| {
        if crosses {
            log::warn!("no {count} sound nodes can do without the slow uplink");
        }
        hostlist::compress(&Vec::from_iter(chosen.iter().map(|at| report.sound[*at].name.as_str())))
    });
    if json {
        output::json(&WithList { report, keep: list.as_deref() })?;
    }
    match list {
        Some(list) if !json => output::line(list).map(|()| Exit::Done),
        Some(_) => Ok(Exit::Done),
        None => Err(Failure {
            exit: Exit::Bad,
            message: format!(
                "--keep asks for {count} nodes that reach each other, and {} are sound",
                report.sound.len()
            ),
        }),
    }
}

/// Nodes with the same finding share a row.
fn summary(report: &Report, nodes: usize) -> String {
    let mut rows: Vec<(&Finding, Vec<&str>)> = Vec::new();
    let mut places = BTreeMap::new();
    for finding in &report.findings {
        let at = *places.entry((finding.kind, &finding.port, &finding.cause)).or_insert(rows.len());
        rows.extend((at == rows.len()).then(|| (finding, Vec::new())));
        let named = [&finding.nodes, &finding.switches].into_iter().flatten();
        rows[at].1.extend(named.chain(&finding.node).chain(&finding.switch).map(String::as_str));
    }
    let mut table = Table::new(["Verdict", "Cause", "Where", "Port", "Finding"]);
    for (finding, names) in rows.iter_mut().take(MOST_ROWS) {
        names.sort_by_key(|name| (name.len(), *name));
        let place = if names.is_empty() { "all".to_owned() } else { hostlist::compress(names) };
        let port = finding.port.as_deref().unwrap_or("-");
        table.row([
            &finding.verdict.to_string(),
            &finding.kind.to_string(),
            &place,
            port,
            &finding.cause,
        ]);
    }
    let mut lines = Vec::from_iter((!rows.is_empty()).then(|| table.to_string()));
    lines.extend(
        (rows.len() > MOST_ROWS)
            .then(|| format!("and {} more, which --json lists", rows.len() - MOST_ROWS)),
    );
    let Report { verdict, transport, rounds, seconds, sound, .. } = report;
    let rate = report
        .usual_rate
        .as_ref()
        .map(|rate| format!(" at {rate} GB/s a port"))
        .unwrap_or_default();
    lines.push(format!("{verdict}: {} of {nodes} nodes are sound; {rounds} rounds over {transport}{rate} in {seconds:.1} s", sound.len()));
    lines.extend(report.notes.iter().map(|note| format!("  note: {note}")));
    lines.join("\n")
}
