//! `baseline=FILE`: what a sound node of each kind does. It names no single node or GPU.

use std::fs::OpenOptions;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use serde::{Deserialize, Serialize};
use topobind_node::syntax::{decode, read_limited};
use topobind_node::sys::trust;
use topobind_node::topology::identity::Identity;
use topobind_node::topology::visibility::{package, partitions};
use topobind_node::topology::{GpuIndex, Topology};

use super::baseline::{ApplicableBaseline, ExpectedPort, Package, Rate};
use crate::check::reading::PcieLink;
use crate::check::report::PortEntry;
use crate::check::subject::Route;

const SIZE_LIMIT: usize = 16 << 20;

#[derive(Debug, Serialize, Deserialize)]
pub struct FleetBaseline {
    pub version: u32,
    pub kinds: Vec<NodeKind>,
}

/// The medians of the sound nodes that have so many GPUs of one model.
#[derive(Debug, Serialize, Deserialize)]
pub struct NodeKind {
    pub model: Option<String>,
    pub node_gpus: usize,
    pub simulated: bool,
    /// How many they were.
    pub nodes: usize,
    pub gpus: Vec<UsualGpu>,
    pub rates: Vec<UsualRate>,
    /// Those that were up on most of them.
    pub ports: Vec<PortEntry>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct UsualGpu {
    pub index: GpuIndex,
    pub nvlinks: Option<u32>,
    pub pcie: Option<PcieLink>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct UsualRate {
    pub route: Route,
    pub executor: char,
    pub gbps: f64,
}

impl FleetBaseline {
    pub const VERSION: u32 = 1;

    /// What a file says of this node. An error says why it is of no use.
    pub fn load(
        path: &Path,
        topology: &Topology,
        simulated: bool,
        discovered: bool,
    ) -> Result<ApplicableBaseline, String> {
        let open = |()| OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK).open(path);
        let bytes =
            trust::check(path).and_then(open).and_then(|file| read_limited(file, SIZE_LIMIT));
        let file: Self = serde_json::from_str(&decode(&bytes.map_err(|error| error.to_string())?))
            .map_err(|error| format!("it is not what compare --save-baseline writes ({error})"))?;
        if file.version > Self::VERSION {
            return Err(format!("its format {} is newer than this release's", file.version));
        }
        let (count, model) =
            (topology.gpus().len(), topology.gpus().first().and_then(|gpu| gpu.model.as_ref()));
        let is_ours = |kind: &&NodeKind| {
            (kind.model.as_ref(), kind.node_gpus, kind.simulated) == (model, count, simulated)
        };
        let kind = file.kinds.iter().find(is_ours).ok_or_else(|| {
            let mark = if simulated { "simulated " } else { "" };
            format!(
                "it has no {mark}node with {count} of {}",
                model.map_or("these GPUs", String::as_str)
            )
        })?;
        kind.for_node(topology, discovered)
            .ok_or("it is damaged: a GPU or a rate in it cannot be".to_owned())
    }
}

impl NodeKind {
    fn for_node(&self, topology: &Topology, discovered: bool) -> Option<ApplicableBaseline> {
        let first =
            |gpu: &GpuIndex| (gpu.0 < topology.gpus().len()).then(|| package(topology, *gpu));
        let package = |usual: &UsualGpu| {
            let gpu = first(&usual.index)?;
            let pcie = usual
                .pcie
                .map(|link| PcieLink::new(link.gts, link.lanes).ok_or(()))
                .transpose()
                .ok()?;
            let (identity, partitions) =
                (Identity::of(topology, gpu), partitions(topology, gpu).count());
            Some((
                gpu,
                Package {
                    identity,
                    partitions,
                    model: None,
                    discovered,
                    nvlinks: usual.nvlinks,
                    pcie,
                },
            ))
        };
        let rate = |&UsualRate { route, executor, gbps }: &UsualRate| {
            let route = route.rename(first).filter(|_| gbps > 0.0 && gbps < 1e4)?;
            let kind =
                if let Route::Peer(a, b) = route { Some(topology.link(a, b).kind) } else { None };
            // Most nodes have it so, and so it is by design if the link is slower than its like.
            Some((
                (route, executor),
                Rate { route, executor, gbps, kind, width: None, accepted: true },
            ))
        };
        let port = |port: &PortEntry| ExpectedPort {
            id: None,
            name: port.name.clone(),
            mbits: port.mbits,
        };
        Some(ApplicableBaseline {
            packages: self.gpus.iter().map(package).collect::<Option<_>>()?,
            rates: self.rates.iter().map(rate).collect::<Option<_>>()?,
            ports: self.ports.iter().map(port).collect(),
            ..ApplicableBaseline::default()
        })
    }
}
