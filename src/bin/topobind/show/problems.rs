//! What is wrong with the place that a process has.

use serde::Serialize;
use topobind::gpu_bind;
use topobind_node::idset::IdSet;
use topobind_node::topology::visibility::{Visibility, own_variable};
use topobind_node::topology::{AdapterKind, GpuIndex, Topology};

use super::{ADAPTER_LISTS, Report, list, named};

#[derive(Serialize)]
pub struct Problem {
    kind: &'static str,
    pub text: String,
}

/// `peers` are the other local ranks, with their CPUs.
pub fn find(
    node: &Topology,
    seen: &Visibility<'_>,
    report: &Report,
    peers: &[(u32, IdSet)],
) -> Vec<Problem> {
    let found = [
        ("wrapper", changed_gpus(report)),
        ("wrapper", changed_cpus(report)),
        ("filtered-twice", filtered_twice(seen)),
        ("no-gpu", no_gpu(seen, report)),
        ("remote-gpu", remote_gpus(node, report)),
        ("split", split(node, report)),
        ("shared-core", shared_cores(node, report, peers)),
        ("remote-memory", remote_memory(node, report)),
        ("adapter", far_adapter(node, report)),
    ];
    found.into_iter().filter_map(|(kind, text)| Some(Problem { kind, text: text? })).collect()
}

/// A variable in which topobind recorded what it gave.
fn given(name: &str) -> Option<IdSet> {
    own_variable(name)?.parse().ok()
}

fn changed_gpus(report: &Report) -> Option<String> {
    let given = given("TOPOBIND_GPUS")?;
    let real: IdSet = report.gpus.iter().map(|gpu| gpu.0 as u32).collect();
    (given != real).then(|| {
        format!("a wrapper has changed the list of GPUs since topobind gave {given}: remove it")
    })
}

fn changed_cpus(report: &Report) -> Option<String> {
    let given = given("TOPOBIND_CPUS")?;
    (given != report.cpus)
        .then(|| format!("a wrapper has changed the CPUs since topobind gave {given}: remove it"))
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

fn shared_cores(node: &Topology, report: &Report, peers: &[(u32, IdSet)]) -> Option<String> {
    let touched = node.cores().iter().filter(|core| core.overlap(&report.cpus) > 0);
    let cores = touched.fold(report.cpus.clone(), |all, core| all.union(core));
    let sharing = peers.iter().filter(|(_, cpus)| cpus.overlap(&cores) > 0);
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
