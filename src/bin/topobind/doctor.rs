//! `topobind doctor`: what would go wrong when slurmd is next started, or on this machine's hardware.

mod findings;
mod hardware;
mod installation;

use std::path::PathBuf;
use std::time::Duration;

use serde_json::json;
use topobind_gpu::check::run::scope::host_name;
use topobind_gpu::driver::gpu::{Flavor, Runtime};
use topobind_gpu::driver::{pmix, rsmi};
use topobind_node::slurm::conf::SlurmConf;

use crate::failure::{Exit, Failure};
use crate::{check, output};

#[derive(clap::Args)]
#[command(
    after_help = "Exit status: 0 no error, 1 an error, 2 bad usage or input, 3 could not test, as with --hardware and no GPU."
)]
pub struct Args {
    /// Try all that topobind does with this machine's GPUs and adapters, instead of examining an installation
    ///
    /// It holds the discovered GPUs against the runtime's own list, starts children under the
    /// visible-device variables, takes each reading of the health check, runs that check and every
    /// kind of transfer, and compares the copy kernel's rate with the runtime's own. It needs no
    /// Slurm, root or compiler, and stores nothing. Its output is what to put in a bug report.
    #[arg(long, conflicts_with_all = ["slurm_conf", "plugstack"])]
    hardware: bool,
    /// With --hardware: give up on a child process that calls a driver after this many seconds
    #[arg(long, value_name = "SECONDS", value_parser = check::seconds, default_value = "60", requires = "hardware")]
    deadline: Duration,
    /// Read the node's /sys and /proc below this directory, for stand-in runtimes
    #[arg(long, hide = true, default_value = "/", requires = "hardware")]
    sysroot: PathBuf,
    /// The size of the check's transfers, for stand-in runtimes
    #[arg(long, hide = true, requires = "hardware", value_parser = clap::value_parser!(u16).range(1..))]
    kibibytes: Option<u16>,
    /// Slurm's configuration [default: $SLURM_CONF, /etc/slurm/slurm.conf, or the copy of a configless slurmd]
    #[arg(long, value_name = "FILE")]
    slurm_conf: Option<PathBuf>,
    /// Examine this file as plugstack.conf, before it is put in force
    #[arg(long, value_name = "FILE")]
    plugstack: Option<PathBuf>,
    /// This node's name in Slurm [default: the host name]
    #[arg(long, value_name = "NAME", env = "SLURMD_NODENAME", hide_env = true)]
    node: Option<String>,
    /// Print the findings as JSON
    #[arg(long)]
    json: bool,
    /// Print the devices that a vendor's library shows. This is run in a child, as it may hang
    #[arg(long, hide = true, value_parser = ["hip", "cuda", "rsmi"])]
    list_devices: Option<String>,
    /// Print only why Slurm would run no prolog, if it would not
    #[arg(long, hide = true)]
    prolog_obstacle: bool,
    /// Print the version of this PMIx library
    #[arg(long, hide = true)]
    pmix_library: Option<PathBuf>,
}

pub fn run(args: Args) -> Result<Exit, Failure> {
    if args.hardware {
        return examine_hardware(args);
    }
    if let Some(library) = &args.list_devices {
        let devices = list_devices(library)?;
        output::stream(|out| devices.iter().try_for_each(|device| writeln!(out, "{device}")))?;
        return Ok(Exit::Done);
    }
    if let Some(file) = &args.pmix_library {
        output::line(pmix::version(file).map_err(Failure::untested)?)?;
        return Ok(Exit::Done);
    }
    let path = args.slurm_conf.or_else(SlurmConf::find);
    let path =
        path.ok_or_else(|| Failure::untested("found no slurm.conf; name it with --slurm-conf"))?;
    let conf = SlurmConf::load(&std::path::absolute(path)?)?;
    if args.prolog_obstacle {
        let mut obstacle = conf.prolog_obstacle().into_iter();
        obstacle.try_for_each(|(obstacle, cure)| output::line(format!("{obstacle}; {cure}")))?;
        return Ok(Exit::Done);
    }
    if let Some(file) = args.plugstack.as_ref().filter(|file| !file.exists()) {
        return Err(Failure::usage(format!("there is no {}", file.display())));
    }
    let findings = installation::examine(
        &conf,
        &args.node.unwrap_or_else(host_name),
        args.plugstack.as_deref(),
    );

    let exit = findings.exit();
    if args.json {
        output::json(&json!({"version": 1, "ok": exit == Exit::Done, "findings": findings}))?;
    } else {
        output::stream(|out| write!(out, "{findings}"))?;
    }
    Ok(exit)
}

fn examine_hardware(args: Args) -> Result<Exit, Failure> {
    let report = hardware::examine(&hardware::Settings {
        launcher: check::launcher(&args.sysroot)?,
        root: args.sysroot,
        bytes: check::bytes(args.kibibytes),
        deadline: args.deadline,
    });
    if args.json { output::json(&report.to_json()) } else { output::line(&report) }?;
    Ok(report.findings.exit())
}

fn list_devices(library: &str) -> Result<Vec<String>, Failure> {
    let flavor = match library {
        "rsmi" => {
            let files = rsmi::device_files().map_err(Failure::untested)?;
            return Ok(files.iter().map(|file| file.display().to_string()).collect());
        }
        "hip" => Flavor::Hip,
        _ => Flavor::Cuda,
    };
    let (_, devices) = Runtime::start(flavor).map_err(Failure::untested)?;
    Ok(devices.iter().map(|device| device.pci.to_string()).collect())
}
