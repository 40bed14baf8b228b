//! What a job step holds on one node.

use std::fmt;

use serde::Serialize;
use topobind_node::idset::IdSet;
use topobind_node::topology::visibility::Visibility;
use topobind_node::topology::{GpuIndex, Topology};

use super::inherited::Inherited;

/// A task's number in the whole job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
#[serde(transparent)]
pub struct Rank(pub u32);

impl fmt::Display for Rank {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// The GPUs and tasks of a job step on one node.
///
/// ```
/// use topobind::gpu_bind::{Rank, Step};
/// use topobind::topology::GpuIndex;
///
/// // A device cgroup has renumbered GPUs 4 and 5. Ranks 2 and 3 of a job of 8 run here.
/// let step = Step::named([(GpuIndex(4), "0"), (GpuIndex(5), "1")])
///     .task(Rank(2), "0-7".parse()?)
///     .task(Rank(3), "8-15".parse()?)
///     .job_tasks(8);
/// # Ok::<(), topobind_node::syntax::SyntaxError>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Step {
    /// By rising index.
    pub(super) gpus: Vec<(GpuIndex, String)>,
    pub(super) tasks: Vec<(Rank, IdSet)>,
    pub(super) required: Vec<GpuIndex>,
    pub(super) job_tasks: Option<u32>,
    pool: Option<IdSet>,
    pub(super) inherited: Inherited,
    /// See [`Self::interfaces`].
    pub(super) interfaces: Vec<String>,
    /// The address of rank 0, and a port for it.
    pub(super) rendezvous: (Option<String>, Option<u16>),
    pub(super) node_rank: Option<u32>,
    /// See [`Self::beside_nodes`].
    pub(super) counts: Vec<u32>,
    pub(super) in_blocks: bool,
    /// See [`Self::runs_on`].
    pub(super) real_cpus: Option<IdSet>,
    /// See [`Self::one_of`].
    pub(super) one_of: Option<(usize, usize)>,
}

impl Step {
    /// A step with these GPUs, each with the text that means it in a visible-devices variable:
    /// its ordinal among those that the step's cgroup shows, or a UUID.
    pub fn named(gpus: impl IntoIterator<Item = (GpuIndex, impl Into<String>)>) -> Self {
        let mut gpus: Vec<_> = gpus.into_iter().map(|(gpu, name)| (gpu, name.into())).collect();
        gpus.sort();
        Self { gpus, ..Self::default() }
    }

    /// A step with these GPUs on a node that hides none, so that they go by their node-wide
    /// numbers. Beside MIG instances numbers are ambiguous, and GPUs go by their UUIDs.
    pub fn with_gpus(topology: &Topology, gpus: impl IntoIterator<Item = GpuIndex>) -> Self {
        let seen = Visibility::unconfined(topology);
        // `plan` refuses a GPU that the node lacks, so its name does not matter.
        let name = |gpu: GpuIndex| {
            if gpu.0 < topology.gpus().len() { seen.name(gpu) } else { String::new() }
        };
        Self::named(gpus.into_iter().map(|gpu| (gpu, name(gpu))))
    }

    /// A step with every GPU of the node.
    pub fn whole_node(topology: &Topology) -> Self {
        Self::with_gpus(topology, topology.gpus().iter().map(|gpu| gpu.index))
    }

    /// Adds the next local task. `cpus` is empty if they are unknown.
    #[must_use]
    pub fn task(self, rank: Rank, cpus: IdSet) -> Self {
        self.tasks([(rank, cpus)])
    }

    /// Adds tasks in the order of their local ranks, which is that of their ranks in the job.
    #[must_use]
    pub fn tasks(mut self, tasks: impl IntoIterator<Item = (Rank, IdSet)>) -> Self {
        self.tasks.extend(tasks);
        self
    }

    /// Names GPUs that some task must get.
    #[must_use]
    pub fn require(mut self, gpus: impl IntoIterator<Item = GpuIndex>) -> Self {
        self.required.extend(gpus);
        self
    }

    /// Says how many tasks the job has on all nodes: its last rank is a neighbour of its first.
    /// By default the job has only the tasks of this node.
    #[must_use]
    pub fn job_tasks(mut self, count: u32) -> Self {
        self.job_tasks = Some(count);
        self
    }

    /// Names all the CPUs that the step has on the node, from which `cores=` takes. By default
    /// they are those of its tasks.
    #[must_use]
    pub fn cpus(mut self, cpus: IdSet) -> Self {
        self.pool = Some(cpus);
        self
    }

    /// Gives the environment that the tasks start with. A list of adapters in it is what `nic=near`
    /// chooses from, and `for=torch` keeps its `MASTER_ADDR` and `MASTER_PORT`.
    #[must_use]
    pub fn environment(mut self, var: impl Fn(&str) -> Option<String>) -> Self {
        self.inherited = Inherited::read(&var);
        self
    }

    /// Names the node's network interfaces that carry TCP. `nic=near` lists them beside a task's
    /// ports, since UCX uses no device that its list leaves out.
    #[must_use]
    pub fn interfaces(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.interfaces = names.into_iter().map(Into::into).collect();
        self
    }

    /// Says where the ranks meet under `for=torch`, as far as that is known: the address of rank
    /// 0's node, and a port that no other step there uses. An empty address is an unknown one, of which
    /// the user has been told already.
    #[must_use]
    pub fn rendezvous(mut self, address: Option<String>, port: Option<u16>) -> Self {
        self.rendezvous = (address, port);
        self
    }

    /// Gives this node's place among those of the job, by their lowest ranks, if that is known.
    #[must_use]
    pub fn node_rank(mut self, place: Option<u32>) -> Self {
        self.node_rank = place;
        self
    }

    /// Says how many tasks the job's nodes have, and whether each tensor group is known to lie within
    /// one of Slurm's blocks.
    #[doc(hidden)]
    #[must_use]
    pub fn beside_nodes(mut self, counts: Vec<u32>, in_blocks: bool) -> Self {
        (self.counts, self.in_blocks) = (counts, in_blocks);
        self
    }

    /// For a rank that plans for itself and keeps CPUs that its peers cannot know. The plan gives
    /// these to every task, and they have no bearing on the choice of GPUs.
    #[doc(hidden)]
    #[must_use]
    pub fn runs_on(mut self, cpus: &IdSet) -> Self {
        self.real_cpus = Some(cpus.clone());
        self
    }

    /// Says that the step's only task is one of several on the node, which are planned apart.
    #[doc(hidden)]
    #[must_use]
    pub fn one_of(mut self, local_rank: usize, local_tasks: usize) -> Self {
        self.one_of = Some((local_rank, local_tasks));
        self
    }

    /// The same step with other CPUs for its tasks.
    pub(super) fn with_masks(&self, masks: impl IntoIterator<Item = IdSet>) -> Self {
        let mut step = self.clone();
        step.tasks.iter_mut().zip(masks).for_each(|((_, cpus), mask)| *cpus = mask);
        step
    }

    /// The CPUs from which `cores=` takes.
    pub(super) fn pool(&self) -> IdSet {
        self.pool.clone().unwrap_or_else(|| self.cpus_of_tasks())
    }

    pub(super) fn cpus_of_tasks(&self) -> IdSet {
        self.tasks.iter().fold(IdSet::new(), |all, (_, cpus)| all.union(cpus))
    }

    /// The pairs of local tasks whose ranks follow one another in the job's ring.
    pub(super) fn neighbours(&self) -> impl Iterator<Item = (usize, usize)> + '_ {
        let count = self.tasks.len();
        let rank = |task: usize| u64::from(self.tasks[task].0.0);
        let job = self.job_tasks.map_or(count as u64, u64::from);
        let closes = count > 1 && rank(0) == 0 && rank(count - 1) + 1 == job;
        let chain = (1..count).filter(move |task| rank(task - 1) + 1 == rank(*task));
        chain.map(|task| (task - 1, task)).chain(closes.then(|| (count - 1, 0)))
    }
}
