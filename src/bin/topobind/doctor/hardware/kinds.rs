//! The transfers that are tried: one of every kind that the sweep has.

use topobind_gpu::sweep::config::{self, Entry};
use topobind_gpu::sweep::links::Links;
use topobind_gpu::sweep::presets::{Letters, Scope, Subsets};
use topobind_gpu::sweep::{Device, Executor, ExecutorKind, Memory, MemoryKind, Transfer};
use topobind_node::topology::{GpuIndex, Topology};

/// The transfers of a round run together.
pub(super) type Rounds = Vec<Vec<Transfer>>;

/// HIP runs so many streams of a GPU at a time.
const AT_ONCE: usize = 4;
const RANDOM_ROUNDS: usize = 20;
const ON_GPU: [ExecutorKind; 2] = [ExecutorKind::Kernel, ExecutorKind::Dma];

fn candidates(
    topology: &Topology,
    gpus: &[GpuIndex],
    memories: Vec<Option<MemoryKind>>,
    executors: &[ExecutorKind],
    bytes: u64,
) -> Vec<Transfer> {
    let mut numa: Vec<u32> =
        gpus.iter().map(|gpu| Device::near(topology, *gpu).memory().index).collect();
    numa.sort_unstable();
    numa.dedup();
    let scope = Scope { topology, numa: &numa, gpus, bytes, cpu_workers: None, gpu_workers: None };
    let letters = Letters {
        sources: memories.clone(),
        executors: executors.to_vec(),
        destinations: memories,
        least_hops: 0,
        most_hops: None,
    };
    scope.candidates(&letters).collect()
}

/// A GPU copies within its own memory.
pub(super) fn local(gpu: GpuIndex, kind: ExecutorKind, bytes: u64) -> Rounds {
    let memory = Device::Gpu(gpu).memory();
    vec![vec![Transfer::copy(memory, Executor::new(kind, memory.index), memory, bytes)]]
}

/// Every source with every executor and every destination, on a GPU and the NUMA node nearest it.
pub(super) fn memories(topology: &Topology, gpu: GpuIndex, bytes: u64) -> Rounds {
    let kinds = MemoryKind::ALL.into_iter().map(Some).chain([None]).collect();
    let all = candidates(topology, &[gpu], kinds, &ExecutorKind::LOCAL, bytes);
    all.chunks(AT_ONCE).map(<[Transfer]>::to_vec).collect()
}

/// Several sources or destinations, and sizes that fill no block.
pub(super) fn sums(gpu: GpuIndex, bytes: u64) -> Rounds {
    let text = "3 0 (G#G#P#->G#->G#P#) (N0->G#->G#G#) (G#P#->G#->N0)\n\
                2 1 (G#->D#->G#P#) (N0->D#->G#P#)\n\
                -3 (G#->G#->G# 1 4) (G#->D#->G# 1 4) (P#->G#->G# 7 10004)";
    let entries = config::parse(&text.replace('#', &gpu.to_string()), bytes, None);
    let test = |entry| if let Entry::Test(round) = entry { Some(round) } else { None };
    entries.expect("the text is valid for any GPU").into_iter().filter_map(test).collect()
}

/// Every direct link and every host link, each way, by kernels and by copy engines.
pub(super) fn links(topology: &Topology, gpus: &[GpuIndex], bytes: u64) -> Rounds {
    let by =
        |kind| Links { bytes, peer_executor: kind, host_executor: Some(kind), ..Links::default() };
    ON_GPU.into_iter().flat_map(|kind| by(kind).rounds(topology, gpus)).collect()
}

/// The first pair of GPUs for each way in which two are joined.
pub(super) fn pairs(topology: &Topology, gpus: &[GpuIndex]) -> Vec<(GpuIndex, GpuIndex)> {
    let all = gpus.iter().enumerate().flat_map(|(at, a)| gpus[at + 1..].iter().map(|b| (*a, *b)));
    let mut pairs: Vec<_> = all.collect();
    let way =
        |&(a, b): &(GpuIndex, GpuIndex)| (topology.link(a, b).kind, topology.link(a, b).direct);
    pairs.sort_by_key(way);
    pairs.dedup_by_key(|pair| way(pair));
    pairs
}

/// One GPU writes and reads each kind of another's memory, and sums and broadcasts across the two.
pub(super) fn peers((near, far): (GpuIndex, GpuIndex), bytes: u64) -> Rounds {
    let [own, other] = [near, far].map(|gpu| Device::Gpu(gpu).memory());
    let by = |kind| Executor::new(kind, own.index);
    let theirs = MemoryKind::ALL.map(|kind| Memory { kind, ..other });
    let both_ways = |memory: Memory| {
        let copies = |kind| {
            [(own, memory), (memory, own)]
                .map(|(from, to)| Transfer::copy(from, by(kind), to, bytes))
        };
        ON_GPU.into_iter().flat_map(copies).collect()
    };
    let sum = Transfer {
        sources: vec![own, other],
        destinations: vec![other, own],
        ..Transfer::copy(own, by(ExecutorKind::Kernel), own, bytes)
    };
    theirs.into_iter().filter(|it| it.gpu().is_some()).map(both_ways).chain([vec![sum]]).collect()
}

/// Transfers of random sizes that share streams and buffers. They are the same in every run.
pub(super) fn random(topology: &Topology, gpus: &[GpuIndex], bytes: u64) -> Rounds {
    let kinds = vec![Some(MemoryKind::Pinned), Some(MemoryKind::Global)];
    let all = candidates(topology, gpus, kinds, &ON_GPU, bytes);
    Subsets::random(all, 1..=2 * AT_ONCE, 1).with_random_bytes(true).take(RANDOM_ROUNDS).collect()
}
