//! The values that the keys of a request can take.

use std::fmt;

use serde::Serialize;
use strum::{IntoStaticStr, VariantArray};

/// Which GPUs a task sees.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, IntoStaticStr, VariantArray)]
#[non_exhaustive]
#[strum(serialize_all = "kebab-case")]
pub enum View {
    /// Only its own.
    #[default]
    Own,
    /// All of the step's, in one order that gives each local rank its own at the ordinals that
    /// PyTorch, JAX and NCCL expect.
    All,
}

/// Which variable carries the list of GPUs. The others are unset.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, IntoStaticStr, VariantArray)]
#[non_exhaustive]
#[strum(serialize_all = "kebab-case")]
pub enum Env {
    /// [`Env::Rocr`] on AMD, [`Env::Cuda`] on NVIDIA.
    #[default]
    Auto,
    /// `ROCR_VISIBLE_DEVICES`.
    Rocr,
    /// `HIP_VISIBLE_DEVICES`.
    Hip,
    /// `CUDA_VISIBLE_DEVICES`.
    Cuda,
}

/// What becomes of the tasks' CPUs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, IntoStaticStr, VariantArray)]
#[non_exhaustive]
#[strum(serialize_all = "kebab-case")]
pub enum Cpus {
    /// They stay as Slurm bound them.
    #[default]
    Keep,
    /// The step's CPUs are dealt out again, each task's as near its GPUs as they allow.
    Near,
}

/// How many cores each task gets, from all of the step's CPUs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Cores {
    /// An even share, but no more than its share of its GPUs' NUMA nodes.
    Auto,
    /// So many.
    Each(usize),
}

/// A task's memory policy, for the NUMA nodes of its cores.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, IntoStaticStr, VariantArray)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
#[strum(serialize_all = "kebab-case")]
pub enum Memory {
    /// The policy stays as it is.
    #[default]
    Keep,
    /// Memory comes from those nodes while they have any.
    Preferred,
    /// Memory comes from those nodes and no others, apart from the GPUs' own.
    Bind,
}

/// Whether a task is told which network adapter to use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, IntoStaticStr, VariantArray)]
#[non_exhaustive]
#[strum(serialize_all = "kebab-case")]
pub enum Nic {
    /// The communication library chooses.
    #[default]
    Keep,
    /// UCX, libfabric and Cray MPICH are told the adapter nearest to each GPU.
    Near,
}

/// The keys and variables that suit a kind of program.
#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoStaticStr, VariantArray)]
#[non_exhaustive]
#[strum(serialize_all = "kebab-case")]
pub enum Preset {
    /// `cores=auto:mem=preferred:nic=near`.
    Mpi,
    /// `gpus=1:view=all:cores=auto:mem=preferred`, and the variables of `torch.distributed`.
    Torch,
    /// `view=all:cores=auto:mem=preferred`, and `JAX_LOCAL_DEVICE_IDS`.
    Jax,
    /// `cores=auto`, and the variables from which `torchrun` learns how to start a worker for each of
    /// the task's GPUs.
    Torchrun,
}

impl Preset {
    /// Whether the ranks must be told where to meet.
    #[doc(hidden)]
    pub fn needs_rendezvous(self) -> bool {
        matches!(self, Self::Torch | Self::Torchrun)
    }

    pub(super) fn is_for_training(self) -> bool {
        self != Self::Mpi
    }
}

/// Whether OpenMP is told how many threads to start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, IntoStaticStr, VariantArray)]
#[non_exhaustive]
#[strum(serialize_all = "kebab-case")]
pub enum Omp {
    /// It is told nothing.
    #[default]
    Keep,
    /// `OMP_NUM_THREADS` is the number of the task's cores, unless it is set already.
    Threads,
}

/// What a pair of GPUs costs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, IntoStaticStr, VariantArray)]
#[non_exhaustive]
#[strum(serialize_all = "kebab-case")]
pub enum Weights {
    /// The inverse of its bandwidth.
    #[default]
    Bandwidth,
    /// A sum of fixed weights for package, kind of link and NUMA node, as in AMD's Kubernetes
    /// allocator.
    LinkType,
}

/// The value of a key that takes one of a few words.
pub(super) trait Choice: Copy + VariantArray + Into<&'static str> {
    fn word(self) -> &'static str {
        self.into()
    }

    /// The choice that a word names, or the list of legal words.
    fn read(text: &str) -> Result<Self, String> {
        let choices = || Self::VARIANTS.iter().copied();
        let found = choices().find(|choice| choice.word().eq_ignore_ascii_case(text));
        found.ok_or_else(|| Vec::from_iter(choices().map(Self::word)).join(", "))
    }
}

impl<T: Copy + VariantArray + Into<&'static str>> Choice for T {}

impl fmt::Display for Cores {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => f.write_str("auto"),
            Self::Each(count) => count.fmt(f),
        }
    }
}

impl fmt::Display for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.word())
    }
}
