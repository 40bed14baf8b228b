//! `topobind show`: what this process really has, by the kernel and its variables.

mod changes;
mod peers;
mod problems;

use std::fmt;
use std::time::Duration;

use peers::Peer;
use problems::Problem;
use serde::Serialize;
use topobind::gpu_bind;
use topobind::picture::words::printable;
use topobind_node::idset::IdSet;
use topobind_node::sys::placement::{self, MemoryPolicy};
use topobind_node::topology::visibility::{Visibility, own_variable};
use topobind_node::topology::{GpuIndex, Topology};

use crate::failure::{Exit, Failure};
use crate::launcher::{self, Place};
use crate::node::NodeArgs;
use crate::output;

/// The lists by which libraries are told their adapters.
const ADAPTER_LISTS: [&str; 2] = ["UCX_NET_DEVICES", "FI_CXI_DEVICE_NAME"];

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    node: NodeArgs,

    /// How long to wait for the node's other ranks, to compare their CPUs and GPUs with this one's
    #[arg(long, value_name = "SECONDS", default_value_t = 2)]
    #[arg(value_parser = clap::value_parser!(u64).range(..=3600))]
    wait: u64,

    /// Write JSON, on one line
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Report {
    version: u32,
    rank: Option<u32>,
    node: String,
    cpus: IdSet,
    numa: Vec<u32>,
    memory: &'static str,
    memory_nodes: Vec<u32>,
    /// Its own: all that it sees, unless `TOPOBIND_DEVICES` or PyTorch's `LOCAL_RANK` picks some of those.
    gpus: Vec<GpuIndex>,
    /// All that it sees, in the runtime's order.
    visible: Vec<GpuIndex>,
    nic: Option<String>,
    problems: Vec<Problem>,
}

pub fn run(args: Args) -> Result<Exit, Failure> {
    let place = Place::find()?;
    let cpus = placement::affinity(0)
        .map_err(|error| Failure::untested(format!("cannot read the CPU affinity: {error}")))?;
    let (node, _) = args.node.load_running()?;
    if place.as_ref().is_none_or(|place| place.local_rank == 0) {
        node.notes().iter().for_each(|note| log::warn!("{note}"));
    }

    let seen = Visibility::here(&node);
    let mut report = Report::of(&node, &seen, place.as_ref(), cpus);
    let own = Peer {
        cpus: report.cpus.clone(),
        gpus: report.gpus.clone(),
        shared_memory: peers::shared_memory(),
    };
    let gpus_of = |var: &dyn Fn(&str) -> Option<String>| {
        own_gpus(&seen.shown_by_all(var), place.as_ref(), var)
    };
    let patience = Duration::from_secs(args.wait);
    let peers = place.iter().flat_map(|place| peers::find(place, &own, patience, &gpus_of));
    report.problems = problems::find(&node, &seen, &report, place.as_ref(), &Vec::from_iter(peers));
    if place.is_none() && changes::in_container() {
        log::warn!("no launcher's variables are in this container, so no other rank was compared");
    }
    // One line in one write, so that the lines of many ranks do not mix.
    output::line(if args.json { serde_json::to_string(&report)? } else { report.to_string() })?;
    Ok(if report.problems.is_empty() { Exit::Done } else { Exit::Bad })
}

impl Report {
    fn of(node: &Topology, seen: &Visibility<'_>, place: Option<&Place>, cpus: IdSet) -> Self {
        let (memory, nodes) = match placement::memory_policy() {
            Ok(MemoryPolicy::Default) => ("default", IdSet::new()),
            Ok(MemoryPolicy::Preferred(nodes)) => ("preferred", nodes),
            Ok(MemoryPolicy::Bind(nodes)) => ("bind", nodes),
            Ok(MemoryPolicy::Interleave(nodes)) => ("interleave", nodes),
            // Containers often forbid the call.
            Err(_) => ("unknown", IdSet::new()),
        };
        let visible = seen.shown_by_all(own_variable);
        Self {
            version: 1,
            rank: place.map(|place| place.rank.unwrap_or(place.local_rank)),
            node: launcher::node_name(),
            numa: gpu_bind::numa_nodes(node, &cpus),
            cpus,
            memory,
            memory_nodes: nodes.iter().collect(),
            gpus: own_gpus(&visible, place, &own_variable),
            visible,
            nic: ADAPTER_LISTS.into_iter().filter_map(own_variable).find(|list| !list.is_empty()),
            problems: Vec::new(),
        }
    }
}

/// The GPUs at the ordinals that a program with these variables is told to use, or all that it sees.
fn own_gpus(
    visible: &[GpuIndex],
    place: Option<&Place>,
    var: &dyn Fn(&str) -> Option<String>,
) -> Vec<GpuIndex> {
    let of_torch =
        place.is_some_and(|place| place.launcher.sets_torch_variables() && place.local_size > 1);
    let ordinals = var("TOPOBIND_DEVICES").filter(|_| !changes::is_outer_placement(place));
    let ordinals = ordinals.or_else(|| var("LOCAL_RANK").filter(|_| of_torch));
    let at = |ordinal: &str| visible.get(ordinal.parse::<usize>().ok()?).copied();
    ordinals.and_then(|list| list.split(',').map(at).collect()).unwrap_or_else(|| visible.to_vec())
}

/// Items between commas, or "none".
fn list(items: &[impl ToString]) -> String {
    let items: Vec<String> = items.iter().map(ToString::to_string).collect();
    if items.is_empty() { "none".to_owned() } else { items.join(",") }
}

/// `GPU 4` or `GPUs 4,5`.
fn named(gpus: &[GpuIndex]) -> String {
    format!("GPU{} {}", if gpus.len() == 1 { "" } else { "s" }, list(gpus))
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: ", printable(&self.node))?;
        if let Some(rank) = self.rank {
            write!(f, "rank {rank}: ")?;
        }
        write!(f, "CPUs {}, NUMA {}, memory {}", self.cpus, list(&self.numa), self.memory)?;
        if !self.memory_nodes.is_empty() {
            write!(f, " on NUMA {}", list(&self.memory_nodes))?;
        }
        write!(f, ", {}", named(&self.gpus))?;
        if self.visible.len() > self.gpus.len() {
            write!(f, " of the {} that it sees", self.visible.len())?;
        }
        write!(f, ", adapter {}", printable(self.nic.as_deref().unwrap_or("any")))?;
        if self.problems.is_empty() {
            f.write_str("; ok")?;
        }
        self.problems.iter().try_for_each(|problem| write!(f, "; {}", printable(&problem.text)))
    }
}
