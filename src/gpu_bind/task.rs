//! One task's part of a plan.

use std::collections::BTreeMap;
use std::fmt;

use serde::Serialize;
use topobind_node::idset::IdSet;
use topobind_node::topology::{GpuIndex, LinkKind};

use super::environment::list;
use super::{Memory, Rank};

/// What one task gets. It displays as the one line that `verbose` prints.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct TaskPlan {
    /// Its rank in the job.
    pub rank: Rank,
    /// Its own GPUs, rising.
    pub gpus: Vec<GpuIndex>,
    /// Its CPUs: the new ones under `cores=` or `cpus=near`, and else those that were given.
    pub cpus: IdSet,
    /// The NUMA nodes of its CPUs, rising.
    pub numa: Vec<u32>,
    /// Its memory policy.
    pub memory: Memory,
    /// The NUMA nodes that the policy names: those of its CPUs and, under `mem=bind`, those without
    /// CPUs, which hold the GPUs' own memory on some machines.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub memory_nodes: Vec<u32>,
    /// The ports that `nic=near` chose, as the libraries name them: `mlx5_0:1`, `cxi2`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub ports: Vec<String>,
    /// The variables to set, and with `None` those to unset.
    pub env: BTreeMap<&'static str, Option<String>>,
    /// The slowest pair among its GPUs, if it has more than one.
    pub slowest_link: Option<SlowestLink>,
    /// The mean distance from its GPUs to its CPUs, if that is known: 0 in a GPU's own list,
    /// 1 in its NUMA node, 2 in its socket, 3 beyond.
    pub cpu_distance: Option<f64>,
    /// Those of its GPUs that have none of its CPUs in their NUMA node.
    pub remote_gpus: Vec<GpuIndex>,
}

/// The slowest pair of a task's GPUs.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct SlowestLink {
    /// The lower GPU.
    pub a: GpuIndex,
    /// The higher GPU.
    pub b: GpuIndex,
    /// What carries it.
    pub kind: LinkKind,
    /// Its bandwidth in GB/s one way.
    pub gbps: f64,
}

impl fmt::Display for TaskPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {}: {}", self.rank, self.summary())
    }
}

#[doc(hidden)]
impl TaskPlan {
    /// Makes it the plan of another rank in the same place on its node.
    pub fn renumber(&mut self, rank: Rank, node_rank: u32) {
        self.rank = rank;
        for (name, number) in
            [("RANK", rank.0), ("PET_NODE_RANK", rank.0), ("NODE_RANK", node_rank)]
        {
            self.env.entry(name).and_modify(|value| *value = Some(number.to_string()));
        }
    }

    /// Its line without the rank.
    pub fn summary(&self) -> String {
        Summary(self).to_string()
    }
}

struct Summary<'a>(&'a TaskPlan);

impl fmt::Display for Summary<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self(task) = self;
        let named = |gpus: &[GpuIndex]| {
            format!(
                "GPU{} {}",
                if gpus.len() == 1 { "" } else { "s" },
                list(gpus).unwrap_or_default()
            )
        };
        f.write_str(&named(&task.gpus))?;
        if let Some(Some(addresses)) = task.env.get("TOPOBIND_PCI") {
            let mut addresses: Vec<&str> = addresses.split(',').collect();
            addresses.dedup();
            write!(f, " ({})", addresses.join(","))?;
        }
        if !task.cpus.is_empty() {
            write!(f, ", CPUs {}", task.cpus)?;
        }
        if task.memory != Memory::Keep {
            let nodes = list(&task.memory_nodes).unwrap_or_default();
            write!(f, ", memory {} on NUMA {nodes}", task.memory)?;
        }
        if let Some(ports) = list(&task.ports) {
            write!(f, ", adapter {ports}")?;
        }
        if let Some(link) = task.slowest_link {
            write!(f, ", slowest link {} GB/s", (link.gbps * 10.0).round() / 10.0)?;
        }
        match task.remote_gpus.as_slice() {
            [] => Ok(()),
            [gpu] => write!(f, "; GPU {gpu} is remote from these CPUs"),
            gpus => write!(f, "; {} are remote from these CPUs", named(gpus)),
        }
    }
}
