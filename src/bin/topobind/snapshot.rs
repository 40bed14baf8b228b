//! `topobind snapshot`: the work that the plugin keeps out of Slurm's processes.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use topobind::inventory::Inventory;
use topobind_gpu::check::run::scope::{NodeGres, host_name};
use topobind_node::slurm::conf::SlurmConf;
use topobind_node::sys::cgroup;
use topobind_node::topology::visibility::{Device, Visibility};
use topobind_node::topology::{GpuIndex, Topology, live};

use crate::failure::{Exit, Failure};
use crate::node::NodeArgs;
use crate::output;

/// For a vendor's library that Slurm's `AutoDetect` follows. The plugin waits 5 s in all.
const PATIENCE: Duration = Duration::from_secs(3);

#[derive(clap::Args, Debug)]
pub struct Args {
    #[command(flatten)]
    node: NodeArgs,

    /// Slurm's name for this node [default: the host's name]
    #[arg(long)]
    name: Option<String>,

    /// Slurm's configuration
    #[arg(long, value_name = "FILE")]
    slurm_conf: Option<PathBuf>,
}

pub fn run(args: Args) -> Result<Exit, Failure> {
    // Under cgroup v2 slurmstepd starts inside the job's device filter, and so do its children.
    if let Ok(node) = live::discover(args.node.sysroot()) {
        let seen = Visibility::here(&node);
        if node.gpus().iter().any(|gpu| seen.device(gpu.index) == Device::Hidden) {
            // Where that fails, the snapshot marks the hidden GPUs, and the plugin does not keep it.
            let _ = cgroup::leave_device_cgroup();
        }
    }
    // The plugin passes on one line, so the lines that point into the source are left out.
    let first_line =
        |failure: Failure| Failure::usage(failure.message.lines().next().unwrap_or(""));
    let (topology, nvml_fault) = args.node.load_running().map_err(first_line)?;
    let mut node = Inventory::new(topology, nvml_fault.as_deref());

    let name = args.name.unwrap_or_else(host_name);
    let conf = args.slurm_conf.or_else(SlurmConf::find);
    // Without Slurm's files every GPU is taken for one of Slurm's, as most are.
    if let Some(Ok(conf)) = conf.as_deref().map(SlurmConf::load) {
        match unmanaged(&conf, &name, &node.topology) {
            Some(gpus) => node.unmanaged = gpus,
            // A dynamic node, for one, is unknown to the controller while its slurmd starts.
            None => node.provisional = true,
        }
    }
    output::json(&node)?;
    Ok(Exit::Done)
}

fn unmanaged(conf: &SlurmConf, name: &str, node: &Topology) -> Option<Vec<GpuIndex>> {
    let until = Instant::now() + PATIENCE;
    let gpus = NodeGres::declared(conf, name, until).ok()?;
    if gpus.count.is_some_and(|count| count >= node.gpus().len()) {
        return Some(Vec::new());
    }
    let program = std::env::current_exe().ok()?;
    let order = NodeGres::new(conf, gpus, node, &program).ok()?.order(until);
    Some(order.ok()?.unmanaged(node))
}
