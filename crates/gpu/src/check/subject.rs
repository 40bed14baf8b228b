//! What a finding is about, and telling a bad GPU from a bad link.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use topobind_node::topology::{GpuIndex, PciAddress, Topology};

use crate::sweep::links::is_over_pcie;

/// One direction of a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Route<G = GpuIndex> {
    /// From the first GPU to the second.
    Peer(G, G),
    ToHost(G),
    FromHost(G),
}

impl<G> Route<G> {
    /// The same route with its GPUs named another way, if each can be.
    pub fn rename<H>(&self, name: impl Fn(&G) -> Option<H>) -> Option<Route<H>> {
        Some(match self {
            Self::Peer(from, to) => Route::Peer(name(from)?, name(to)?),
            Self::ToHost(gpu) => Route::ToHost(name(gpu)?),
            Self::FromHost(gpu) => Route::FromHost(name(gpu)?),
        })
    }
}

impl Route {
    /// Where the data comes from and goes to. `None` is the host.
    pub fn ends(self) -> (Option<GpuIndex>, Option<GpuIndex>) {
        match self {
            Self::Peer(from, to) => (Some(from), Some(to)),
            Self::ToHost(gpu) => (Some(gpu), None),
            Self::FromHost(gpu) => (None, Some(gpu)),
        }
    }

    /// `None` for a copy that crosses no link.
    pub fn between(from: Option<GpuIndex>, to: Option<GpuIndex>) -> Option<Self> {
        match (from, to) {
            (Some(from), Some(to)) => (from != to).then_some(Self::Peer(from, to)),
            (Some(from), None) => Some(Self::ToHost(from)),
            (None, to) => to.map(Self::FromHost),
        }
    }

    /// Whether it is between two GPUs that only PCIe joins.
    pub(crate) fn is_over_pcie(self, topology: &Topology) -> bool {
        matches!(self, Self::Peer(from, to) if is_over_pcie(topology, from, to))
    }

    pub fn link(self) -> Subject {
        match self {
            Self::Peer(a, b) => Subject::Link(a.min(b), a.max(b)),
            Self::ToHost(gpu) | Self::FromHost(gpu) => Subject::HostLink(gpu),
        }
    }
}

/// A network port, by its adapter's address, which no driver renames.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct PortId {
    pub pci: PciAddress,
    pub number: u32,
}

/// A part of a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Subject {
    Gpu(GpuIndex),
    /// The lower index comes first.
    Link(GpuIndex, GpuIndex),
    HostLink(GpuIndex),
    Port(PortId),
    /// All of its GPUs, where none can be singled out.
    Node,
}

impl Subject {
    pub fn gpus(self) -> Vec<GpuIndex> {
        match self {
            Self::Gpu(gpu) | Self::HostLink(gpu) => vec![gpu],
            Self::Link(a, b) => vec![a, b],
            Self::Port(_) | Self::Node => Vec::new(),
        }
    }

    pub fn touches(self, gpu: GpuIndex) -> bool {
        match self {
            Self::Gpu(own) | Self::HostLink(own) => own == gpu,
            Self::Link(a, b) => a == gpu || b == gpu,
            Self::Port(_) => false,
            Self::Node => true,
        }
    }

    /// Its name for an administrator: by PCI address, which no cgroup or variable renumbers.
    pub fn name(self, pci: impl Fn(GpuIndex) -> Option<PciAddress>) -> String {
        let one = |gpu| pci(gpu).map_or(format!("GPU {gpu}"), |pci| format!("{pci} (GPU {gpu})"));
        match self {
            Self::Gpu(gpu) => one(gpu),
            Self::Port(PortId { pci, number }) => format!("port {number} of {pci}"),
            Self::Node => "the node".to_owned(),
            Self::HostLink(gpu) => format!("host link of {}", one(gpu)),
            Self::Link(a, b) => match pci(a).zip(pci(b)) {
                Some((x, y)) => format!("link {x}-{y} (GPU {a}-{b})"),
                None => format!("link GPU {a}-{b}"),
            },
        }
    }
}

/// The fewest culprits for some bad links, each with the links that it explains.
///
/// A GPU is blamed if none of its links to other GPUs is well and it explains at least two. Its
/// host link may be well, as that is other hardware.
pub fn blame(bad: &BTreeSet<Subject>, well: &BTreeSet<Subject>) -> Vec<(Subject, Vec<Subject>)> {
    let peers = well.difference(bad).filter(|link| matches!(link, Subject::Link(..)));
    let cleared: BTreeSet<GpuIndex> = peers.flat_map(|link| link.gpus()).collect();
    let mut suspects: BTreeMap<GpuIndex, Vec<Subject>> = BTreeMap::new();
    for link in bad {
        for gpu in link.gpus().into_iter().filter(|gpu| !cleared.contains(gpu)) {
            suspects.entry(gpu).or_default().push(*link);
        }
    }
    let mut suspects: Vec<_> = suspects.into_iter().collect();
    suspects.sort_by_key(|(_, links)| std::cmp::Reverse(links.len()));

    let mut left = bad.clone();
    let mut culprits = Vec::new();
    for (gpu, mut links) in suspects {
        links.retain(|link| left.contains(link));
        if links.len() >= 2 {
            links.iter().for_each(|link| _ = left.remove(link));
            culprits.push((Subject::Gpu(gpu), links));
        }
    }
    culprits.sort();
    culprits.extend(left.into_iter().map(|link| (link, vec![link])));
    culprits
}

#[cfg(test)]
mod tests {
    use super::*;

    fn links(pairs: &[(usize, usize)]) -> BTreeSet<Subject> {
        let link = |&(a, b)| match a == b {
            true => Subject::HostLink(GpuIndex(a)),
            false => Subject::Link(GpuIndex(a), GpuIndex(b)),
        };
        pairs.iter().map(link).collect()
    }

    fn culprits(bad: &[(usize, usize)], well: &[(usize, usize)]) -> Vec<String> {
        blame(&links(bad), &links(well)).iter().map(|(who, _)| who.name(|_| None)).collect()
    }

    #[test]
    fn a_gpu_is_blamed_only_if_no_link_speaks_for_it() {
        assert_eq!(culprits(&[(0, 1), (0, 2)], &[(1, 2), (0, 0)]), ["GPU 0"]);
        assert_eq!(culprits(&[(0, 1), (0, 2)], &[(0, 3)]), ["link GPU 0-1", "link GPU 0-2"]);
    }

    #[test]
    fn of_two_gpus_the_host_link_tells_which() {
        assert_eq!(culprits(&[(0, 1)], &[(0, 0), (1, 1)]), ["link GPU 0-1"]);
        assert_eq!(culprits(&[(0, 1), (1, 1)], &[(0, 0)]), ["GPU 1"]);
    }

    #[test]
    fn a_gpu_between_two_bad_ones_is_not_blamed() {
        let bad = [(0, 1), (1, 2), (0, 3), (2, 3), (0, 0), (2, 2)];
        assert_eq!(culprits(&bad, &[(1, 1), (3, 3)]), ["GPU 0", "GPU 2"]);
    }
}
