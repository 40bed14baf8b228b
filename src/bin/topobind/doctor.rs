//! `topobind doctor`: what would go wrong when slurmd is next started.

mod installation;

use std::path::PathBuf;

use installation::{Finding, Severity};
use serde_json::json;
use topobind_gpu::check::run::scope::host_name;
use topobind_gpu::driver::gpu::{Flavor, Runtime};
use topobind_gpu::driver::{pmix, rsmi};
use topobind_node::slurm::conf::SlurmConf;

use crate::failure::{Exit, Failure};
use crate::output;

#[derive(clap::Args)]
pub struct Args {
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

    let sound = findings.iter().all(|finding| finding.severity != Severity::Error);
    if args.json {
        output::json(&json!({"version": 1, "ok": sound, "findings": findings}))?;
    } else {
        output::stream(|out| {
            findings.iter().try_for_each(|finding| writeln!(out, "{}", describe(finding)))
        })?;
    }
    Ok(if sound { Exit::Done } else { Exit::Bad })
}

fn describe(finding: &Finding) -> String {
    let [severity, topic] = [format!("{:?}", finding.severity), format!("{:?}", finding.topic)]
        .map(|word| word.to_lowercase());
    let fix = finding.fix.as_ref().map(|fix| format!("\n{:20}fix: {fix}", "")).unwrap_or_default();
    format!("{severity:9}{topic:11}{}{fix}", finding.message)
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
