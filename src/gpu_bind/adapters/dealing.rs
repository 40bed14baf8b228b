//! Dealing a job's ports out to its tasks.

use std::collections::{BTreeMap, BTreeSet};

use topobind_node::topology::{Candidate, GpuIndex, JobNetwork, Topology};

/// The ports of each task, in the order of its GPUs. A GPU has the least used of its nearest ports
/// or, where the node has several for each GPU, its share of them.
pub(super) fn deal(
    topology: &Topology,
    network: &JobNetwork<'_>,
    tasks: &[&[GpuIndex]],
) -> Vec<Vec<Candidate>> {
    let candidates: Vec<_> = topology.gpus().iter().map(|gpu| network.candidates(gpu)).collect();
    let shares = shares(topology, &candidates);

    // Each GPU of each task, with those that have the least choice first, so that the others can
    // make up for them. A task's partitions of one package count once.
    let mut turns: Vec<(usize, usize, GpuIndex)> = Vec::new();
    for (task, gpus) in tasks.iter().enumerate() {
        let is_new = |at: &usize| *at == 0 || !topology.same_package(gpus[at - 1], gpus[*at]);
        turns.extend((0..gpus.len()).filter(is_new).map(|at| (task, at, gpus[at])));
    }
    turns.sort_by_key(
        |(_, _, gpu)| if shares[gpu.0].len() > 1 { 0 } else { candidates[gpu.0].len() },
    );

    let mut picks: Vec<Vec<(usize, Candidate)>> = vec![Vec::new(); tasks.len()];
    let mut users_of_adapter = vec![0_usize; topology.adapters().len()];
    let mut users_of_port: BTreeMap<(usize, u32), usize> = BTreeMap::new();
    for (task, at, gpu) in turns {
        let price = |port: &&Candidate| {
            let users = users_of_port.get(&id(port)).copied();
            (users_of_adapter[port.adapter], users, !is_usual(topology, gpu, port))
        };
        let ports = match &shares[gpu.0][..] {
            several @ [_, _, ..] => several,
            _ => candidates[gpu.0].iter().min_by_key(price).map_or(&[][..], std::slice::from_ref),
        };
        for port in ports {
            if picks[task].iter().all(|(_, own)| id(own) != id(port)) {
                users_of_adapter[port.adapter] += 1;
                *users_of_port.entry(id(port)).or_default() += 1;
                picks[task].push((at, *port));
            }
        }
    }
    let in_order = |mut own: Vec<(usize, Candidate)>| {
        own.sort_by_key(|(at, port)| (*at, id(port)));
        own.into_iter().map(|(_, port)| port).collect()
    };
    picks.into_iter().map(in_order).collect()
}

/// The ports that fall to each GPU when all packages of the node take turns at their nearest ones.
/// A share does not depend on the step, so jobs that share the node get different ports.
fn shares(topology: &Topology, candidates: &[Vec<Candidate>]) -> Vec<Vec<Candidate>> {
    let mut shares = vec![Vec::new(); candidates.len()];
    if candidates.iter().all(|ports| ports.len() <= 1) {
        return shares;
    }
    let first_of_package = |gpu: usize| {
        (0..gpu).find(|other| topology.same_package(GpuIndex(*other), GpuIndex(gpu))).unwrap_or(gpu)
    };
    let firsts: Vec<usize> = (0..candidates.len()).map(first_of_package).collect();
    let mut takers: Vec<usize> = (0..firsts.len()).filter(|gpu| firsts[*gpu] == *gpu).collect();
    takers.sort_by_key(|gpu| candidates[*gpu].len());
    let mut taken = BTreeSet::new();
    while !takers.is_empty() {
        takers.retain(|gpu| {
            let free = candidates[*gpu].iter().filter(|port| !taken.contains(&id(port)));
            let next = free.min_by_key(|port| !is_usual(topology, GpuIndex(*gpu), port));
            taken.extend(next.map(id));
            shares[*gpu].extend(next.copied());
            next.is_some()
        });
    }
    firsts.into_iter().map(|first| shares[first].clone()).collect()
}

fn id(port: &Candidate) -> (usize, u32) {
    (port.adapter, port.port.number)
}

/// Whether the port is on the adapter that the topology shows for the GPU.
fn is_usual(topology: &Topology, gpu: GpuIndex, port: &Candidate) -> bool {
    topology.gpu(gpu).nic.as_ref() == Some(&topology.adapters()[port.adapter].name)
}
