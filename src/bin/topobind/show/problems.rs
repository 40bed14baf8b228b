//! What is wrong with the place that a process has.

use std::collections::BTreeSet;

use serde::Serialize;
use topobind::assignment::leftovers;
use topobind::gpu_bind;
use topobind_node::idset::IdSet;
use topobind_node::topology::visibility::{Visibility, own_variable};
use topobind_node::topology::{AdapterKind, GpuIndex, Topology};

use super::peers::{self, Peer};
use super::{ADAPTER_LISTS, Report, changes, list, named};
use crate::launcher::{Place, number};

#[derive(Serialize)]
pub struct Problem {
    kind: &'static str,
    pub text: String,
}

/// `peers` are the other local ranks.
pub fn find(
    node: &Topology,
    seen: &Visibility<'_>,
    report: &Report,
    place: Option<&Place>,
    peers: &[(u32, Peer)],
) -> Vec<Problem> {
    let found = [
        ("filtered-twice", filtered_twice(seen)),
        ("no-gpu", no_gpu(seen, report)),
        ("first-gpu", first_gpu(report, peers)),
        ("container", own_shared_memory(report, peers)),
        ("idle-gpu", place.and_then(|place| idle_gpus(report, place, peers))),
        ("one-core", place.and_then(|place| one_core(node, report, place))),
        ("remote-gpu", remote_gpus(node, report)),
        ("split", split(node, report)),
        ("shared-core", shared_cores(node, report, peers)),
        ("remote-memory", remote_memory(node, report)),
        ("adapter", far_adapter(node, report)),
    ];
    let found = found.into_iter().filter_map(|(kind, text)| Some((kind, text?)));
    let all = changes::find(report, place).into_iter().chain(found);
    all.map(|(kind, text)| Problem { kind, text }).collect()
}

fn filtered_twice(seen: &Visibility<'_>) -> Option<String> {
    seen.is_filtered_twice(own_variable).then(|| {
        "the list of GPUs is filtered twice, by ROCr's variable and by HIP's or CUDA's: set only one"
            .to_owned()
    })
}

fn no_gpu(seen: &Visibility<'_>, report: &Report) -> Option<String> {
    let unfiltered = seen.shown_by_all(|_| None);
    (report.visible.is_empty() && !unfiltered.is_empty())
        .then(|| format!("its variables name none of the {} GPUs in reach", unfiltered.len()))
}

/// Nothing tells the ranks their GPUs apart, and a program takes the first unless it is written not to.
fn first_gpu(report: &Report, peers: &[(u32, Peer)]) -> Option<String> {
    // A site's default orders one list for all, but the user may never have heard of that.
    let is_told =
        ["LOCAL_RANK", "JAX_LOCAL_DEVICE_IDS"].iter().any(|it| own_variable(it).is_some());
    let is_common = own_variable(leftovers::BY_DEFAULT).is_some()
        && !is_told
        && report.visible.len() > report.gpus.len();
    let gpus = if is_common { &report.visible } else { &report.gpus };
    let first = gpus.first().filter(|_| gpus.len() > 1)?;
    let alike =
        peers.iter().filter(|(_, peer)| is_common || peer.gpus.first() == Some(first)).count();
    (alike > 0).then(|| {
        format!(
            "{} ranks would all take GPU {first}, unless the program chooses by local rank",
            alike + 1
        )
    })
}

fn own_shared_memory(report: &Report, peers: &[(u32, Peer)]) -> Option<String> {
    let own = peers::shared_memory().filter(|_| !report.gpus.is_empty())?;
    peers.iter().any(|(_, peer)| peer.shared_memory.is_some_and(|it| it != own)).then(|| {
        "it shares no /dev/shm with the other ranks, so NCCL and RCCL use no NVLink or XGMI"
            .to_owned()
    })
}

/// Only Slurm says how many GPUs the job holds. The node's first rank speaks for all.
fn idle_gpus(report: &Report, place: &Place, peers: &[(u32, Peer)]) -> Option<String> {
    let held = number("SLURM_GPUS_ON_NODE").ok()? as usize;
    let used =
        BTreeSet::from_iter(peers.iter().flat_map(|(_, peer)| &peer.gpus).chain(&report.gpus));
    let is_whole =
        peers.len() + 1 == place.local_size as usize && !changes::is_one_of_several(place);
    (place.local_rank == 0 && is_whole && (1..held).contains(&used.len())).then(|| {
        format!("no rank has {} of the step's {held} GPUs on this node", held - used.len())
    })
}

/// That is Slurm's default, and starves data loaders and threads. It is no problem if it was asked for.
fn one_core(node: &Topology, report: &Report, place: &Place) -> Option<String> {
    let ranks = place.local_size as usize;
    let share = node.cores().len() / node.gpus().len().max(ranks);
    let has_spare = |cpus: u32| cpus as usize >= 2 * ranks * report.cpus.len();
    let is_chosen = own_variable("SLURM_CPUS_PER_TASK").is_some()
        || own_variable("TOPOBIND_CPUS").is_some()
            && number("SLURM_CPUS_ON_NODE").ok().is_none_or(has_spare);
    let is_starved = gpu_bind::core_count(node, &report.cpus) == 1 && share > 1;
    (is_starved && !is_chosen && !report.gpus.is_empty())
        .then(|| format!("it has one core, and the node has {share} for each GPU"))
}

/// A process that has all of the node's GPUs is near some and far from others, wherever it runs.
fn remote_gpus(node: &Topology, report: &Report) -> Option<String> {
    let is_remote = |gpu: &GpuIndex| gpu_bind::is_remote(node, *gpu, &report.cpus);
    let remote: Vec<GpuIndex> = report.gpus.iter().copied().filter(is_remote).collect();
    let has_all = report.gpus.len() == node.gpus().len();
    if remote.is_empty() || has_all && remote.len() < report.gpus.len() {
        return None;
    }
    let verb = if remote.len() == 1 { "is" } else { "are" };
    Some(format!("{} {verb} remote from these CPUs", named(&remote)))
}

fn split(node: &Topology, report: &Report) -> Option<String> {
    (!report.gpus.is_empty() && gpu_bind::is_split(node, &report.gpus, &report.numa))
        .then(|| format!("the rank is split over NUMA nodes {}", list(&report.numa)))
}

fn shared_cores(node: &Topology, report: &Report, peers: &[(u32, Peer)]) -> Option<String> {
    let touched = node.cores().iter().filter(|core| core.overlap(&report.cpus) > 0);
    let cores = touched.fold(report.cpus.clone(), |all, core| all.union(core));
    let sharing = peers.iter().filter(|(_, peer)| peer.cpus.overlap(&cores) > 0);
    let ranks: IdSet = sharing.map(|(rank, _)| *rank).collect();
    let plural = if ranks.len() == 1 { "" } else { "s" };
    (!ranks.is_empty()).then(|| format!("it shares cores with local rank{plural} {ranks}"))
}

fn remote_memory(node: &Topology, report: &Report) -> Option<String> {
    let (nodes, numa) = (&report.memory_nodes, &report.numa);
    let is_served = |id: &u32| node.memory_node(*id).is_some_and(|near| nodes.contains(&near));
    let apart = !nodes.is_empty() && !numa.is_empty() && !numa.iter().any(is_served);
    apart.then(|| "its memory is remote from these CPUs".to_owned())
}

/// Whether a library's list leaves it only ports that are down, slow or not the nearest.
fn far_adapter(node: &Topology, report: &Report) -> Option<String> {
    let mut lists = ADAPTER_LISTS.into_iter().zip([AdapterKind::Rdma, AdapterKind::Slingshot]);
    lists.find_map(|(name, kind)| {
        let value = own_variable(name).filter(|value| !value.is_empty())?;
        let near = |gpu: &GpuIndex| node.candidate_ports(*gpu, |adapter, _| adapter.kind == kind);
        let ports: Vec<_> = report.gpus.iter().flat_map(near).collect();
        let adapters = node.adapters();
        if ports.iter().any(|it| gpu_bind::list_allows(&value, &adapters[it.adapter], &it.port)) {
            return None;
        }
        let nearest = &adapters[ports.first()?.adapter].name;
        Some(format!("{name} leaves out {nearest}, the nearest adapter that is up"))
    })
}
