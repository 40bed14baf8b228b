//! TransferBench's presets `sweep`, `rsweep`, `p2p` and `a2a`.

mod subsets;

pub use subsets::Subsets;
use topobind_node::topology::{GpuIndex, LinkKind, Topology};

use super::links::packages;
use super::{Device, Executor, ExecutorKind, Memory, MemoryKind, Transfer};

/// The devices that a preset may use, and the size of its transfers.
#[derive(Clone, Copy, Debug)]
pub struct Scope<'a> {
    pub topology: &'a Topology,
    pub numa: &'a [u32],
    pub gpus: &'a [GpuIndex],
    pub bytes: u64,
    /// Threads of a CPU executor and blocks of a kernel; `None` is the preset's own choice.
    pub cpu_workers: Option<u32>,
    pub gpu_workers: Option<u32>,
}

/// Which transfers `sweep` and `rsweep` choose from. `None` among the memories is `N`.
#[derive(Clone, Debug)]
pub struct Letters {
    pub sources: Vec<Option<MemoryKind>>,
    pub executors: Vec<ExecutorKind>,
    pub destinations: Vec<Option<MemoryKind>>,
    /// The bounds on the GPU links that a transfer crosses. Any bound rules out the host and PCIe.
    pub least_hops: u32,
    pub most_hops: Option<u32>,
}

/// TransferBench's number of workers in a sweep, and in an all-to-all.
const SWEEP_WORKERS: u32 = 4;
const ALL_TO_ALL_WORKERS: u32 = 8;

/// Each letter once, in the alphabet's order, so that the order given changes nothing.
fn distinct<T: Ord + Copy>(letters: &[T]) -> Vec<T> {
    letters.iter().copied().collect::<std::collections::BTreeSet<T>>().into_iter().collect()
}

impl Scope<'_> {
    fn indices(&self, of_gpus: bool) -> Vec<u32> {
        if of_gpus {
            self.gpus.iter().map(|gpu| gpu.0 as u32).collect()
        } else {
            self.numa.to_vec()
        }
    }

    /// Not so for a NUMA node that is memory alone.
    fn can_execute(&self, device: Device) -> bool {
        let mut with_cpus =
            self.topology.numa().iter().filter(|node| !node.cpus.is_empty()).peekable();
        let Device::Numa(id) = device else { return true };
        with_cpus.peek().is_none() || with_cpus.any(|node| node.id == id)
    }

    fn workers(&self, kind: ExecutorKind, usual: u32) -> u32 {
        match kind {
            ExecutorKind::Cpu => self.cpu_workers.unwrap_or(usual),
            ExecutorKind::Kernel => self.gpu_workers.unwrap_or(usual),
            ExecutorKind::Dma | ExecutorKind::Adapter | ExecutorKind::NearAdapter => 1,
        }
    }

    fn memories(&self, kinds: &[Option<MemoryKind>]) -> Vec<Option<Memory>> {
        let places = |kind: Option<MemoryKind>| match kind {
            Some(kind) => self
                .indices(kind.counts_gpus())
                .into_iter()
                .map(|index| Some(Memory { kind, index }))
                .collect(),
            None => vec![None],
        };
        distinct(kinds).into_iter().flat_map(places).collect()
    }

    /// The fewest GPU links from an executor to each GPU of the node, where they lead there.
    fn hops_from(&self, executor: Device) -> Vec<Option<u32>> {
        let mut hops = vec![None; self.topology.gpus().len()];
        let mut queue = std::collections::VecDeque::from_iter(executor.gpu().map(|gpu| (gpu, 0)));
        queue.iter().for_each(|(gpu, _)| hops[gpu.0] = Some(0));
        while let Some((from, distance)) = queue.pop_front() {
            for to in self.topology.gpus().iter().map(|gpu| gpu.index) {
                let link = self.topology.link(from, to);
                if hops[to.0].is_none() && (link.direct || link.kind == LinkKind::Package) {
                    hops[to.0] = Some(distance + 1);
                    queue.push_back((to, distance + 1));
                }
            }
        }
        // Unlike XGMI, NVLink carries nothing through a third GPU.
        let Some(start) = executor.gpu() else { return hops };
        let routed = |(to, hops): (usize, Option<u32>)| {
            hops.filter(|_| {
                !matches!(
                    self.topology.link(start, GpuIndex(to)).kind,
                    LinkKind::Pcie | LinkKind::Unknown
                )
            })
        };
        hops.into_iter().enumerate().map(routed).collect()
    }

    /// Whether an executor can touch a memory at all: NVIDIA maps no GPU memory for the CPU.
    fn reaches(&self, executor: Executor, memory: Memory) -> bool {
        let hidden = |gpu| {
            !self.topology.gpu(gpu).vendor.info().runtime.maps_gpu_memory
                && memory.kind != MemoryKind::Managed
        };
        executor.kind != ExecutorKind::Cpu || !memory.gpu().is_some_and(hidden)
    }

    /// Every transfer that the letters allow, by executor, then source, then destination.
    pub fn candidates(&self, letters: &Letters) -> impl Iterator<Item = Transfer> {
        let executors = distinct(&letters.executors).into_iter().flat_map(|kind| {
            self.indices(kind != ExecutorKind::Cpu)
                .into_iter()
                .map(move |index| Executor::new(kind, index))
        });
        let able = executors.filter(|executor| self.can_execute(executor.device()));
        able.flat_map(|executor| self.candidates_of(executor, letters))
    }

    fn candidates_of(
        &self,
        executor: Executor,
        letters: &Letters,
    ) -> impl Iterator<Item = Transfer> {
        let bounded = letters.least_hops > 0 || letters.most_hops.is_some();
        let distances = self.hops_from(executor.device());
        // Each end that the executor can use, with the hops to it.
        let ends = |kinds| -> Vec<(Option<Memory>, u32)> {
            let hops = |end: Option<Memory>| match end {
                _ if !bounded => Some(0),
                Some(memory) => distances[memory.gpu()?.0],
                None => executor.device().gpu().map(|_| 0),
            };
            let reached = self
                .memories(kinds)
                .into_iter()
                .filter(|end| end.is_none_or(|at| self.reaches(executor, at)));
            reached.filter_map(|end| Some((end, hops(end)?))).collect()
        };
        let (sources, destinations) = (ends(&letters.sources), ends(&letters.destinations));
        let (least, most) = (letters.least_hops, letters.most_hops.unwrap_or(u32::MAX));
        let (workers, bytes) = (self.workers(executor.kind, SWEEP_WORKERS), self.bytes);
        let transfers = sources.into_iter().flat_map(move |(from, near)| {
            let within = destinations
                .clone()
                .into_iter()
                .filter(move |(_, far)| (least..=most).contains(&(near + far)));
            within.map(move |(to, _)| {
                let (sources, destinations) = (Vec::from_iter(from), Vec::from_iter(to));
                Transfer { sources, executor, destinations, workers, bytes }
            })
        });
        transfers.filter(|transfer| transfer.flaw().is_none())
    }

    /// The rows and columns of the `p2p` matrix.
    fn devices(&self) -> Vec<Device> {
        let gpus = packages(self.topology, self.gpus).into_iter().map(Device::Gpu);
        self.numa.iter().copied().map(Device::Numa).chain(gpus).collect()
    }

    /// A copy by the sender, or by the receiver if it `pulls`. Between a GPU and the host, the GPU does it.
    fn copy(&self, from: Device, to: Device, how: Pairs, workers: u32) -> Option<Transfer> {
        let ends = if how.pulls { [to, from] } else { [from, to] };
        let executor = match ends.into_iter().find_map(Device::gpu) {
            Some(gpu) => Executor::new(how.executor, gpu.0 as u32),
            None => ends.into_iter().find(|&node| self.can_execute(node))?.executor(),
        };
        let workers = self.workers(executor.kind, workers);
        Some(Transfer {
            workers,
            ..Transfer::copy(from.memory(), executor, to.memory(), self.bytes)
        })
    }

    /// `p2p`: a test for each ordered pair of devices, or for each pair `both_ways` at once.
    pub fn peer_to_peer(&self, how: Pairs, both_ways: bool) -> Vec<Vec<Transfer>> {
        let devices = self.devices();
        let pairs = devices.iter().flat_map(|&a| devices.iter().map(move |&b| (a, b)));
        let test = |(a, b): (Device, Device)| {
            let back = self.copy(b, a, how, 0).filter(|_| both_ways && a != b);
            Some([self.copy(a, b, how, 0)?].into_iter().chain(back).collect())
        };
        pairs.filter(|(a, b)| !both_ways || a <= b).filter_map(test).collect()
    }

    /// `a2a`: every GPU sends to every other at once. With `direct`, only over their own links,
    /// if there are any.
    pub fn all_to_all(&self, how: Pairs, direct: bool) -> Vec<Transfer> {
        let gpus = packages(self.topology, self.gpus);
        let pairs =
            gpus.iter().flat_map(|&a| gpus.iter().map(move |&b| (a, b))).filter(|(a, b)| a != b);
        let wired = |&(a, b): &(GpuIndex, GpuIndex)| self.topology.link(a, b).direct;
        let direct = direct && pairs.clone().any(|pair| wired(&pair));
        let copy = |(a, b)| self.copy(Device::Gpu(a), Device::Gpu(b), how, ALL_TO_ALL_WORKERS);
        pairs.filter(|pair| !direct || wired(pair)).filter_map(copy).collect()
    }
}

/// How `p2p` and `a2a` copy.
#[derive(Clone, Copy, Debug)]
pub struct Pairs {
    /// A GPU's kernels or its copy engines.
    pub executor: ExecutorKind,
    /// Whether the receiver reads, instead of the sender writing.
    pub pulls: bool,
}
