//! `topobind topo`.

pub mod cores;
mod gres;
mod table;

use std::time::Duration;

use topobind::picture;
use topobind_node::topology::Topology;

use crate::failure::{Exit, Failure};
use crate::node::{NVML_TIMEOUT, NodeArgs};
use crate::{output, site};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    node: NodeArgs,

    /// How to show the node
    #[arg(long, value_enum, default_value_t = Format::Table)]
    format: Format,

    /// Write a snapshot, which --topology and plugstack.conf read
    #[arg(long, conflicts_with = "format")]
    json: bool,

    /// With --format gres: what Slurm counts as a socket on this node [default: by slurm.conf, or else package]
    ///
    /// Slurm 24.11 and later may drain a node whose Cores= are neither one socket nor all.
    #[arg(long, value_enum, value_name = "PART")]
    socket: Option<gres::Socket>,

    /// With --format gres: Slurm's name for the node [default: $SLURMD_NODENAME, or the host's name]
    #[arg(long = "node", value_name = "NAME")]
    name: Option<String>,

    /// How long to wait for NVML before falling back to the PCI tree
    #[arg(long, value_name = "MILLISECONDS", hide = true)]
    nvml_timeout: Option<u64>,

    /// Exit with status 3 instead of falling back to the PCI tree
    #[arg(long, hide = true)]
    require_nvml: bool,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    /// The GPUs, and the bandwidth of each pair
    Table,
    /// Lines for Slurm's gres.conf
    Gres,
    /// A picture
    Svg,
}

pub fn run(args: Args) -> Result<Exit, Failure> {
    let for_gres = args.socket.map(|_| "--socket").or(args.name.as_ref().map(|_| "--node"));
    if let Some(option) = for_gres.filter(|_| args.format != Format::Gres) {
        return Err(Failure::usage(format!("{option} goes with --format gres")));
    }
    let timeout = args.nvml_timeout.map_or(NVML_TIMEOUT, Duration::from_millis);
    let node = args.node.load_with(timeout, args.require_nvml)?;
    match args.format {
        _ if args.json => output::json(&node)?,
        Format::Table => output::line(table::describe(&node))?,
        Format::Gres => {
            let declared = gres::Declared::of(site::node_name(args.name.as_deref())?)?;
            output::line(gres::lines(with_gpus(&node)?, args.socket, &declared)?)?
        }
        Format::Svg => output::line(picture::draw(with_gpus(&node)?, None, ""))?,
    }
    Ok(Exit::Done)
}

/// The node, unless it has no GPU.
pub fn with_gpus(node: &Topology) -> Result<&Topology, Failure> {
    if node.gpus().is_empty() {
        return Err(Failure::usage(
            "this node has no GPU; name another with --topology, such as --topology mi250x",
        ));
    }
    Ok(node)
}
