//! What is to be run: the tests of a config file, or of a preset.

use topobind_gpu::sweep::config::{self, Entry, MOST_AT_ONCE};
use topobind_gpu::sweep::links::Links;
use topobind_gpu::sweep::presets::{Letters, Pairs, Scope, Subsets};
use topobind_gpu::sweep::{BackendKind, ExecutorKind, Transfer, numa_nodes};
use topobind_node::topology::{GpuIndex, Topology};

use super::args::{Args, Preset};
use crate::failure::Failure;
use crate::input;

/// More candidates than this would take more memory than a list of them is worth.
const MOST_CANDIDATES: usize = 2_000_000;

pub enum Work {
    /// All of it is known beforehand.
    Fixed(Vec<Entry>),
    /// The candidates of `sweep` or `rsweep`.
    Candidates(Vec<Transfer>),
}

/// The entries, and how many of them are tests if that is known.
pub type Entries = (Box<dyn Iterator<Item = Entry>>, Option<u64>);

impl Work {
    /// Reads the config file, if one is named.
    pub fn read(args: &Args, node: &Topology) -> Result<Option<Self>, Failure> {
        let Some(path) = &args.config else { return Ok(None) };
        let text = input::text(path, config::MOST_BYTES)?;
        // A file may be listed on a machine that could not run it.
        let node = Some(node).filter(|_| !args.list || !args.node.sources().is_empty());
        let entries = config::parse(&text, args.bytes.0, node);
        let entries =
            entries.map_err(|error| Failure::usage(format!("{}: {error}", input::name(path))))?;
        Ok(Some(Self::Fixed(entries)))
    }

    /// The preset on these GPUs.
    pub fn preset(args: &Args, topology: &Topology, gpus: &[GpuIndex]) -> Result<Self, Failure> {
        let numa = first(numa_nodes(topology), args.cpu_devices, "NUMA nodes")?;
        let Args { cpu_workers, gpu_workers, .. } = *args;
        let scope =
            Scope { topology, numa: &numa, gpus, bytes: args.bytes.0, cpu_workers, gpu_workers };
        let executor = if args.dma { ExecutorKind::Dma } else { ExecutorKind::Kernel };
        let pairs = Pairs { executor, pulls: args.remote_read };
        let tests = match args.preset {
            Preset::Sweep | Preset::Rsweep => {
                return Ok(Self::Candidates(candidates(args, &scope)?));
            }
            Preset::P2p => scope.peer_to_peer(pairs, args.both_ways),
            Preset::A2a => vec![scope.all_to_all(pairs, !args.all_pairs)],
            Preset::Links => {
                let links = Links {
                    bytes: scope.bytes,
                    peer_executor: executor,
                    host_executor: Links::default()
                        .host_executor
                        .filter(|_| !args.no_host && !numa.is_empty()),
                    memory_cap: args.options().memory_cap,
                };
                let mut rounds = links.rounds(topology, gpus);
                rounds
                    .iter_mut()
                    .flatten()
                    .for_each(|transfer| transfer.workers = gpu_workers.unwrap_or(0));
                rounds
            }
        };
        if tests.iter().any(|test| test.len() > MOST_AT_ONCE) {
            return Err(Failure::usage(format!(
                "more than the limit of {MOST_AT_ONCE} transfers at once; choose fewer GPUs with --gpus"
            )));
        }
        Ok(Self::Fixed(
            tests.into_iter().filter(|test| !test.is_empty()).map(Entry::Test).collect(),
        ))
    }

    /// The tests that are known beforehand.
    pub fn fixed_tests(&self) -> impl Iterator<Item = &[Transfer]> {
        let entries = if let Self::Fixed(entries) = self { &entries[..] } else { &[] };
        entries.iter().filter_map(|entry| match entry {
            Entry::Test(test) => Some(&test[..]),
            Entry::Echo(_) => None,
        })
    }

    /// Every transfer that may be run.
    pub fn transfers(&self) -> impl Iterator<Item = &Transfer> {
        let candidates =
            if let Self::Candidates(candidates) = self { &candidates[..] } else { &[] };
        self.fixed_tests().flatten().chain(candidates)
    }

    pub fn into_entries(self, args: &Args, seed: u64) -> Entries {
        let count = self.fixed_tests().count() as u64;
        match self {
            Self::Fixed(entries) => (Box::new(entries.into_iter()), Some(count)),
            Self::Candidates(candidates) => {
                let most = if args.max == 0 { MOST_AT_ONCE } else { args.max.into() };
                let choose =
                    if args.preset == Preset::Rsweep { Subsets::random } else { Subsets::all };
                let subsets = choose(candidates, args.min.into()..=most, seed)
                    .with_random_bytes(args.rand_bytes);
                let count = subsets.total();
                (Box::new(subsets.map(Entry::Test)), count)
            }
        }
    }
}

fn candidates(args: &Args, scope: &Scope<'_>) -> Result<Vec<Transfer>, Failure> {
    if args.max != 0 && args.min > args.max {
        return Err(Failure::usage(format!(
            "--min (SWEEP_MIN) is {}, above --max (SWEEP_MAX) at {}",
            args.min, args.max
        )));
    }
    let most_hops = u32::try_from(args.xgmi_max).ok();
    if let Some(most) = most_hops.filter(|most| *most < args.xgmi_min) {
        return Err(Failure::usage(format!(
            "--xgmi-min (SWEEP_XGMI_MIN) is {}, above --xgmi-max (SWEEP_XGMI_MAX) at {most}",
            args.xgmi_min
        )));
    }
    let letters = Letters {
        sources: args.src.0.clone(),
        executors: args.exe.0.clone(),
        destinations: args.dst.0.clone(),
        least_hops: args.xgmi_min,
        most_hops,
    };
    let candidates: Vec<Transfer> = scope.candidates(&letters).take(MOST_CANDIDATES + 1).collect();
    if candidates.len() > MOST_CANDIDATES {
        return Err(Failure::usage(format!(
            "more than the limit of {MOST_CANDIDATES} candidates; choose fewer letters or GPUs"
        )));
    }
    Ok(candidates)
}

fn first<T>(mut all: Vec<T>, count: Option<usize>, what: &str) -> Result<Vec<T>, Failure> {
    if let Some(count) = count.filter(|count| *count > all.len()) {
        return Err(Failure::usage(format!(
            "{count} {what} are asked for, but there are {}",
            all.len()
        )));
    }
    all.truncate(count.unwrap_or(usize::MAX));
    Ok(all)
}

/// The GPUs that the options give a preset.
pub fn preset_gpus(args: &Args, node: &Topology) -> Result<Vec<GpuIndex>, Failure> {
    let gpus: Vec<GpuIndex> = match &args.gpus {
        Some(list) => list.iter().map(|index| GpuIndex(index as usize)).collect(),
        None if args.backend == BackendKind::Host => return Ok(Vec::new()),
        None => node.gpus().iter().map(|gpu| gpu.index).collect(),
    };
    require_gpus(node, gpus.iter().copied(), "--gpus")?;
    first(gpus, args.gpu_devices, "GPUs")
}

/// Refuses an option that names a GPU which the node lacks.
pub fn require_gpus(
    node: &Topology,
    mut gpus: impl Iterator<Item = GpuIndex>,
    option: &str,
) -> Result<(), Failure> {
    let count = node.gpus().len();
    match gpus.find(|gpu| gpu.0 >= count) {
        Some(gpu) => {
            Err(Failure::usage(format!("{option} names GPU {gpu}, but the node has {count} GPUs")))
        }
        None => Ok(()),
    }
}
