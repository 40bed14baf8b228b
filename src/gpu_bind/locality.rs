//! How far CPUs are from a GPU.

use topobind_node::idset::IdSet;
use topobind_node::topology::{GpuIndex, Topology};

/// The CPUs of a node as seen from one GPU.
#[derive(Debug)]
pub(super) struct Locality {
    /// Distance 0: the GPU's own list.
    own: IdSet,
    /// Distance 1 at most: its own list and its NUMA node.
    near: IdSet,
    /// Distance 3: known to be on another socket. All the rest are at 2.
    far: IdSet,
}

impl Locality {
    pub(super) fn new(topology: &Topology, gpu: GpuIndex) -> Self {
        let gpu = topology.gpu(gpu);
        let home = topology.numa().iter().find(|node| Some(node.id) == gpu.numa);
        let near = home.map_or_else(|| gpu.cpus.clone(), |node| node.cpus.union(&gpu.cpus));
        let socket = home.and_then(|node| node.socket);
        let elsewhere = topology
            .numa()
            .iter()
            .filter(|node| socket.zip(node.socket).is_some_and(|(ours, theirs)| ours != theirs));
        let far = elsewhere.fold(IdSet::new(), |far, node| far.union(&node.cpus));
        Self { own: gpu.cpus.clone(), far: far.difference(&near), near }
    }

    /// Whether any CPU is known to be near.
    pub(super) fn is_known(&self) -> bool {
        !self.near.is_empty()
    }

    /// Whether other CPUs are near the GPU, and none of these.
    pub(super) fn is_remote(&self, cpus: &IdSet) -> bool {
        self.is_known() && !cpus.is_empty() && cpus.overlap(&self.near) == 0
    }

    /// The distance of one CPU.
    pub(super) fn distance(&self, cpu: u32) -> u8 {
        let within = |set: &IdSet| u8::from(set.contains(cpu));
        2 + within(&self.far) - within(&self.near) - within(&self.own)
    }

    /// The sum of the distances of some CPUs.
    pub(super) fn total(&self, cpus: &IdSet) -> usize {
        2 * cpus.len() + cpus.overlap(&self.far)
            - cpus.overlap(&self.near)
            - cpus.overlap(&self.own)
    }
}

/// The localities of a step's GPUs. Most GPUs share theirs with others.
pub(super) struct Localities {
    pub distinct: Vec<Locality>,
    /// For each of the step's GPUs, its place in `distinct`.
    pub place: Vec<usize>,
}

impl Localities {
    /// Whether the topology says of some GPU which CPUs are near it.
    pub(super) fn any_known(&self) -> bool {
        self.distinct.iter().any(Locality::is_known)
    }

    pub(super) fn new(topology: &Topology, gpus: &[GpuIndex]) -> Self {
        let home = |at: usize| (topology.gpu(gpus[at]).numa, &topology.gpu(gpus[at]).cpus);
        let sorts = super::split::classify(gpus.len(), |a, b| home(a) == home(b));
        let distinct = sorts.first.iter().map(|at| Locality::new(topology, gpus[*at])).collect();
        Self { distinct, place: sorts.of }
    }

    /// Divides some CPUs into sets whose members are equally far from every GPU.
    pub(super) fn divide(&self, cpus: &IdSet) -> Vec<IdSet> {
        let mut sets = vec![cpus.clone()];
        for border in self.distinct.iter().flat_map(|it| [&it.own, &it.near, &it.far]) {
            for at in 0..sets.len() {
                if (1..sets[at].len()).contains(&sets[at].overlap(border)) {
                    let parts = [sets[at].intersection(border), sets[at].difference(border)];
                    let [lower, higher] = match parts {
                        [a, b] if a.first() > b.first() => [b, a],
                        parts => parts,
                    };
                    sets[at] = lower;
                    sets.push(higher);
                }
            }
        }
        sets
    }

    pub(super) fn of(&self, gpu: usize) -> &Locality {
        &self.distinct[self.place[gpu]]
    }
}
