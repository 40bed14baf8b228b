//! A node as lines of `gres.conf`.

use topobind_node::idset::IdSet;
use topobind_node::slurm::conf::{GresGpus, SlurmConf};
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

/// What the Slurm configuration at hand says of a node. The lines must agree with it.
#[derive(Default)]
pub struct Declared {
    name: String,
    gres: GresGpus,
    cores_per_socket: Option<u32>,
    /// What `SlurmdParameters` makes a socket.
    socket: Socket,
}

impl Declared {
    pub fn of(name: String) -> Result<Self, Failure> {
        let Some(path) = SlurmConf::find().filter(|path| path.is_file()) else {
            return Ok(Self::default());
        };
        let conf = SlurmConf::load(&path)?;
        let line = conf.node(&name)?;
        let own = line.as_ref().and_then(|line| line.get("Parameters")).unwrap_or_default();
        let has = |word| conf.lists("SlurmdParameters", word) || own.to_lowercase().contains(word);
        let sockets = [("l3cache_as_socket", Socket::L3), ("numa_node_as_socket", Socket::Numa)];
        Ok(Self {
            gres: conf.gpus(&name)?,
            cores_per_socket: line.and_then(|line| line.sockets()).map(|(_, cores)| cores),
            socket: sockets
                .into_iter()
                .find(|(word, _)| has(word))
                .map(|it| it.1)
                .unwrap_or_default(),
            name,
        })
    }

    /// The part of the node whose cores are one of Slurm's sockets beside each GPU.
    fn socket(&self, node: &Topology, cores: &[&IdSet]) -> Socket {
        let is_one =
            |gpu: &Gpu, socket| match (near_cores(node, cores, gpu, socket), self.cores_per_socket)
            {
                (Some(near), Some(size)) => {
                    near.len() == size as usize
                        && near
                            .iter()
                            .all(|core| Some(core / size) == near.first().map(|it| it / size))
                }
                (None, Some(_)) => false,
                (_, None) => {
                    socket == self.socket
                        && (socket != Socket::L3 || node.l3_caches().contains(&gpu.cpus))
                }
            };
        let mut sockets = [Socket::Package, Socket::Numa, Socket::L3].into_iter();
        sockets
            .find(|socket| node.gpus().iter().all(|gpu| is_one(gpu, *socket)))
            .unwrap_or(Socket::Node)
    }

    /// What a GPU's line starts with. Slurm drops a GPU whose type is not one of the node's, or whose
    /// cores or links differ from those that it has detected.
    fn start_of_line(&self, gpu: &Gpu) -> Result<String, Failure> {
        let model = gpu.model.as_deref().unwrap_or_default().to_lowercase().replace(' ', "_");
        let kind = match &self.gres.types[..] {
            [] => "",
            [(only, _)] => only,
            several => several.iter().map(|it| &it.0).filter(|kind| model.contains(*kind)).max_by_key(|it| it.len()).ok_or_else(|| {
                Failure::usage(format!("cannot write gres.conf: no type in the node's Gres= names the model of GPU {}", gpu.index))
            })?,
        };
        let own = self
            .gres
            .autodetect
            .as_ref()
            .map(|_| format!("NodeName={} AutoDetect=off ", self.name));
        Ok(format!(
            "{}Name=gpu{}{kind}",
            own.unwrap_or_default(),
            if kind.is_empty() { "" } else { " Type=" }
        ))
    }
}

/// One line a GPU, in the runtime's order, so that a GRES index is the GPU's own.
pub fn lines(
    node: &Topology,
    socket: Option<Socket>,
    declared: &Declared,
) -> Result<String, Failure> {
    let gpus = node.gpus();
    let files = gpus.iter().map(device_file).collect::<Result<Vec<_>, _>>()?;
    let cores = cores::in_slurm_order(node);
    let socket = socket.unwrap_or_else(|| declared.socket(node, &cores));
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
    if let Some(method) = &declared.gres.autodetect {
        lines.push(format!("# These take the place of AutoDetect={method} on {}", declared.name));
    }
    for (gpu, file) in gpus.iter().zip(files) {
        let cores =
            near.as_ref().map(|near| format!(" Cores={}", near[gpu.index.0])).unwrap_or_default();
        let count = |other: &Gpu| match other.index == gpu.index {
            true => "-1".to_owned(),
            false => link_count(node.link(gpu.index, other.index), one_link).to_string(),
        };
        let links = gpus.iter().map(count).collect::<Vec<_>>().join(",");
        lines.push(format!(
            "{} File={file}{cores} Links={links}{flags}",
            declared.start_of_line(gpu)?
        ));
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
