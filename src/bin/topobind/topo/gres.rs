//! A node as lines of `gres.conf`.

use topobind_node::idset::IdSet;
use topobind_node::syntax::quoted;
use topobind_node::topology::visibility::is_mig;
use topobind_node::topology::{Gpu, Link, LinkKind, Topology};

use super::cores;
use crate::failure::Failure;

/// The largest number that Slurm accepts in `Links=`.
const MOST_LINKS: f64 = 1023.0;

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
pub enum Socket {
    /// A whole processor, as Slurm counts sockets unless told otherwise
    #[default]
    Package,
    /// A NUMA node, with numa_node_as_socket
    Numa,
    /// The L3 cache nearest a GPU, with l3cache_as_socket. Slurm then picks by cores, not by links
    L3,
    /// All cores. These lines suit every release and setting
    Node,
}

/// One line a GPU, in the runtime's order, so that a GRES index is the GPU's own.
pub fn lines(node: &Topology, socket: Socket) -> Result<String, Failure> {
    let gpus = node.gpus();
    let files = gpus.iter().map(device_file).collect::<Result<Vec<_>, _>>()?;
    let cores = cores::in_slurm_order(node);
    let near: Option<Vec<IdSet>> =
        gpus.iter().map(|gpu| near_cores(node, &cores, gpu, socket)).collect();
    if near.is_none() {
        log::warn!("Cores= is left out, as the cores or sockets near some GPU are not known");
    }
    // Slurm wants the same flags on all lines.
    let flags = match gpus.iter().all(|gpu| gpu.vendor == gpus[0].vendor) {
        true => format!(" Flags={}", gpus[0].vendor.info().slurm.gres_flag),
        false => String::new(),
    };
    let one_link = rate_of_one_link(node);

    let mut lines =
        vec![format!("# In slurm.conf: GresTypes=gpu, and Gres=gpu:{} for the node", gpus.len())];
    if near.is_some() {
        lines.push(
            "# Slurm drains the node unless each Cores= is one socket or all: see --socket".into(),
        );
    }
    for (gpu, file) in gpus.iter().zip(files) {
        let cores =
            near.as_ref().map(|near| format!(" Cores={}", near[gpu.index.0])).unwrap_or_default();
        let count = |other: &Gpu| match other.index == gpu.index {
            true => "-1".to_owned(),
            false => link_count(node.link(gpu.index, other.index), one_link).to_string(),
        };
        let links = gpus.iter().map(count).collect::<Vec<_>>().join(",");
        lines.push(format!("Name=gpu File={file}{cores} Links={links}{flags}"));
    }
    Ok(lines.join("\n"))
}

fn device_file(gpu: &Gpu) -> Result<&str, Failure> {
    let refuse = |why: String| {
        Err(Failure::usage(format!("cannot write gres.conf: GPU {} {why}", gpu.index)))
    };
    let plain = |c: char| c.is_ascii_alphanumeric() || "/._-:+".contains(c);
    match gpu.device.as_ref().map(|path| path.to_str().unwrap_or_default()) {
        _ if is_mig(gpu) => {
            refuse("is a MIG instance, which Slurm finds only with AutoDetect=nvml".to_owned())
        }
        None => refuse(
            "has no known device file; run this on the node itself, outside a job".to_owned(),
        ),
        Some(file) if file.starts_with('/') && file.chars().all(plain) => Ok(file),
        Some(file) => {
            refuse(format!("has the device file {}, which is no plain absolute path", quoted(file)))
        }
    }
}

/// The indices of the cores of the "socket" nearest a GPU.
fn near_cores(node: &Topology, cores: &[&IdSet], gpu: &Gpu, socket: Socket) -> Option<IdSet> {
    let home = node.numa().iter().find(|numa| Some(numa.id) == gpu.numa);
    let cpus = match socket {
        Socket::Package => cores::socket_cpus(node, home?)?,
        Socket::Numa => home?.cpus.clone(),
        Socket::L3 => gpu.cpus.clone(),
        Socket::Node => cores.iter().fold(IdSet::new(), |all, core| all.union(core)),
    };
    let near = (0..).zip(cores).filter(|(_, core)| core.overlap(&cpus) > 0).map(|(index, _)| index);
    Some(near.collect()).filter(|near: &IdSet| !near.is_empty())
}

fn is_fabric(link: &Link) -> bool {
    matches!(link.kind, LinkKind::Xgmi | LinkKind::Nvlink | LinkKind::Nvswitch)
}

/// The bandwidth of one XGMI link or NVLink, if the node has any.
fn rate_of_one_link(node: &Topology) -> Option<f64> {
    let gpus = || node.gpus().iter().map(|gpu| gpu.index);
    let links = gpus().flat_map(|a| gpus().map(move |b| node.link(a, b)));
    let wires = links.filter(|link| is_fabric(link) && link.direct);
    wires.map(|link| link.gbps / f64::from(link.width.unwrap_or(1))).min_by(f64::total_cmp)
}

/// A pair's bandwidth in links. Slurm only compares these numbers, so a routed pair counts for
/// what it carries, and the partitions of a package for more than any wire.
fn link_count(link: &Link, one_link: Option<f64>) -> u32 {
    if !is_fabric(link) && link.kind != LinkKind::Package {
        return 0;
    }
    one_link.map_or(1.0, |rate| (link.gbps / rate).round().clamp(1.0, MOST_LINKS)) as u32
}
