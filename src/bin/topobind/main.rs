//! The `topobind` command. Each subcommand has a file; the work is the library's.

mod check;
mod compare;
mod counters;
mod doctor;
mod exec;
mod failure;
mod input;
mod launcher;
mod manual;
mod map;
mod node;
mod output;
mod plan;
mod preflight;
mod show;
mod site;
mod snapshot;
mod status;
mod sweep;
mod topo;

use std::process::ExitCode;

use clap::{Parser, Subcommand};
use failure::{Exit, Failure};

/// Topology-aware GPU binding, process maps and link health checks for Slurm
#[derive(Parser)]
#[command(
    name = "topobind",
    version,
    after_help = "Exit status: 0 done or healthy, 1 the thing checked is bad, 2 bad usage or input, 3 could not test."
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Show a node: its GPUs, the CPUs near each, and their links
    Topo(topo::Args),
    /// Show what `srun --gpu-bind=topo` would give each task, and why
    Plan(plan::Args),
    /// Place this rank and become its program, under any launcher and without the plugin
    Exec(exec::Args),
    /// Show the CPUs, memory, GPUs and adapter that this process really has, and what is wrong
    Show(show::Args),
    /// Pack, unpack, convert and check PMI process maps
    Map(map::Args),
    /// Run verified transfers between GPUs and host memory
    Sweep(Box<sweep::Args>),
    /// Test the GPUs' links and give a verdict on the node
    Check(Box<check::Args>),
    /// Show what the checks have recorded of this node, and why it is drained
    Status(status::Args),
    /// Find the odd nodes among many reports of `check --json`
    Compare(compare::Args),
    /// Test a job's nodes and the network between them, and pick the sound ones
    Preflight(preflight::Args),
    /// Split profiler metrics into passes for rocprof
    Counters(counters::Args),
    /// Check an installation before slurmd is restarted, or with --hardware try the GPUs
    Doctor(doctor::Args),
    /// Write the manual pages and shell completions, for packaging
    #[command(hide = true)]
    Manual(manual::Args),
    /// Describe this node for the plugin
    #[command(hide = true)]
    Snapshot(snapshot::Args),
}

fn run(command: Command) -> Result<Exit, Failure> {
    match command {
        Command::Topo(args) => topo::run(args),
        Command::Plan(args) => plan::run(args),
        Command::Exec(args) => exec::run(args),
        Command::Show(args) => show::run(args),
        Command::Map(args) => map::run(args),
        Command::Sweep(args) => sweep::run(*args),
        Command::Check(args) => check::run(*args),
        Command::Status(args) => status::run(args),
        Command::Compare(args) => compare::run(args),
        Command::Preflight(args) => preflight::run(args),
        Command::Counters(args) => counters::run(args),
        Command::Doctor(args) => doctor::run(args),
        Command::Manual(args) => manual::run(args),
        Command::Snapshot(args) => snapshot::run(args),
    }
}

fn main() -> ExitCode {
    output::log_to_stderr();
    let exit = run(Cli::parse().command).unwrap_or_else(|failure| {
        log::error!("{}", failure.message);
        failure.exit
    });
    ExitCode::from(exit as u8)
}
