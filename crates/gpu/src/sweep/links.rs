//! The `links` preset: every direct link and every host link, once in each direction.

use std::collections::BTreeSet;

use topobind_node::rounds::pack_weighted;
use topobind_node::topology::visibility::is_mig;
use topobind_node::topology::{GpuIndex, LinkKind, Topology};

use super::{Device, Executor, ExecutorKind, Transfer};

/// How the links are tested.
#[derive(Clone, Copy, Debug)]
pub struct Links {
    pub bytes: u64,
    /// What sends from one GPU to another. A kernel, since copy engines cannot fill XGMI.
    pub peer_executor: ExecutorKind,
    /// What moves data to and from the host. `None` leaves the host links out.
    pub host_executor: Option<ExecutorKind>,
    /// The most that one round's buffers take on a device.
    pub memory_cap: u64,
}

impl Default for Links {
    fn default() -> Self {
        Self {
            bytes: 64 << 20,
            peer_executor: ExecutorKind::Kernel,
            host_executor: Some(ExecutorKind::Dma),
            memory_cap: u64::MAX,
        }
    }
}

impl Links {
    /// The transfers among these GPUs, in rounds.
    pub fn rounds(&self, topology: &Topology, gpus: &[GpuIndex]) -> Vec<Vec<Transfer>> {
        pack(topology, self.transfers(topology, gpus), self.memory_cap)
    }

    /// The transfers among these GPUs, in the order that packs best.
    ///
    /// The GPUs and the host stand in a circle. All transfers that go the same number of places
    /// round it can run at once, so first fit needs no more rounds than there are such distances.
    pub fn transfers(&self, topology: &Topology, gpus: &[GpuIndex]) -> Vec<Transfer> {
        let gpus = packages(topology, gpus);
        let pairs = wired_pairs(topology, &gpus);
        let places = gpus.len() + usize::from(self.host_executor.is_some());
        let transfer = |from: usize, to: usize| match (gpus.get(from), gpus.get(to)) {
            (Some(&a), Some(&b)) if !pairs.contains(&(a.min(b), a.max(b))) => None,
            (from, to) => self.transfer(topology, from.copied(), to.copied()),
        };
        let steps = (1..places).flat_map(|by| (0..places).map(move |at| (at, (at + by) % places)));
        steps.filter_map(|(from, to)| transfer(from, to)).collect()
    }

    /// The transfer from one GPU to another. `None` stands for the host.
    pub fn transfer(
        &self,
        topology: &Topology,
        from: Option<GpuIndex>,
        to: Option<GpuIndex>,
    ) -> Option<Transfer> {
        let driver = from.or(to)?;
        let kind = if from.and(to).is_some() { self.peer_executor } else { self.host_executor? };
        let memory = |end: Option<GpuIndex>| {
            end.map_or_else(|| Device::near(topology, driver), Device::Gpu).memory()
        };
        let executor = Executor::new(kind, driver.0 as u32);
        Some(Transfer::copy(memory(from), executor, memory(to), self.bytes))
    }

    /// Rounds of copies between the GPUs that only PCIe joins. Among many, each GPU has only its
    /// nearest numbers for peers.
    pub(crate) fn pcie_rounds(&self, topology: &Topology, gpus: &[GpuIndex]) -> Vec<Vec<Transfer>> {
        const FARTHEST: usize = 8;
        let mut gpus = packages(topology, gpus);
        gpus.retain(|gpu| !is_mig(topology.gpu(*gpu)));
        let count = gpus.len();
        let distances = (1..count).filter(|by| FARTHEST >= (count - by).min(*by));
        let steps = distances.flat_map(|by| (0..count).map(move |at| (at, (at + by) % count)));
        let transfers = steps
            .filter(|&(from, to)| is_over_pcie(topology, gpus[from], gpus[to]))
            .filter_map(|(from, to)| self.transfer(topology, Some(gpus[from]), Some(gpus[to])));
        pack(topology, transfers.collect(), self.memory_cap)
    }
}

/// Whether nothing but PCIe is known to join two GPUs.
pub fn is_over_pcie(topology: &Topology, a: GpuIndex, b: GpuIndex) -> bool {
    matches!(topology.link(a, b).kind, LinkKind::Pcie | LinkKind::Unknown)
}

/// The lowest of the given GPUs in each package, which stands for it.
pub fn packages(topology: &Topology, gpus: &[GpuIndex]) -> Vec<GpuIndex> {
    let mut sorted = gpus.to_vec();
    sorted.sort_unstable();
    let mut chosen: Vec<GpuIndex> = Vec::new();
    for gpu in sorted {
        if !chosen.iter().any(|&other| topology.same_package(other, gpu)) {
            chosen.push(gpu);
        }
    }
    chosen
}

/// The pairs to test, lower index first. On NVSwitch a ring uses every GPU's links.
fn wired_pairs(topology: &Topology, gpus: &[GpuIndex]) -> BTreeSet<(GpuIndex, GpuIndex)> {
    // A MIG instance has no peer access.
    let whole = |gpu: &GpuIndex| !is_mig(topology.gpu(*gpu));
    let gpus: Vec<GpuIndex> = gpus.iter().copied().filter(whole).collect();
    let mut pairs = BTreeSet::new();
    for (at, &a) in gpus.iter().enumerate() {
        let mut onward = gpus[at + 1..].iter().chain(&gpus[..at]);
        if let Some(&b) = onward.find(|&&b| topology.link(a, b).kind == LinkKind::Nvswitch) {
            pairs.insert((a.min(b), a.max(b)));
        }
        for &b in &gpus[at + 1..] {
            let link = topology.link(a, b);
            if link.direct && matches!(link.kind, LinkKind::Xgmi | LinkKind::Nvlink) {
                pairs.insert((a, b));
            }
        }
    }
    pairs
}

/// What transfers of one round compete for.
///
/// A link's direction needs no entry, since whoever holds the sender's port holds it too. A NUMA
/// node's ports stand for the PCIe uplinks below it, which several GPUs may share.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Resource {
    Sending(Device),
    Receiving(Device),
    Engines(Device),
    Memory(Device),
}

/// One engine for each direction.
const ENGINES: u64 = 2;

/// Packs transfers into rounds in which each device sends once and receives once, and holds at
/// most `memory_cap` bytes. If one transfer alone is over the cap, each gets its own round.
pub fn pack(topology: &Topology, transfers: Vec<Transfer>, memory_cap: u64) -> Vec<Vec<Transfer>> {
    let item = |(number, transfer): (usize, &Transfer)| {
        let mut uses = vec![(Resource::Engines(transfer.executor.device()), (number, 0))];
        for (buffer, memory) in transfer.memories().enumerate() {
            let home = memory.home(topology);
            let sends = buffer < transfer.sources.len();
            let port = if sends { Resource::Sending(home) } else { Resource::Receiving(home) };
            uses.extend([(port, (number, 0)), (Resource::Memory(home), (number, buffer))]);
        }
        uses
    };
    let items: Vec<_> = transfers.iter().enumerate().map(item).collect();
    let capacity = |resource: &Resource| match resource {
        Resource::Sending(_) | Resource::Receiving(_) => 1,
        Resource::Engines(_) => ENGINES,
        Resource::Memory(_) => memory_cap,
    };
    let weight = |resource: &Resource, (number, _): &(usize, usize)| match resource {
        Resource::Memory(_) => transfers[*number].bytes,
        _ => 1,
    };
    let Ok(packing) = pack_weighted(&items, capacity, weight) else {
        // The runner refuses the one that is too large, with the figures.
        return transfers.into_iter().map(|transfer| vec![transfer]).collect();
    };
    let round = |group: &Vec<usize>| group.iter().map(|&item| transfers[item].clone()).collect();
    packing.groups.iter().map(round).collect()
}
