//! What a plan means for one process, as a plain value, and the one function that applies it. The
//! plugin and `topobind exec` both place a task in this way.

pub mod containers;
pub mod leftovers;

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddrV4};

use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketType};
use serde::{Deserialize, Serialize};
use topobind_node::idset::IdSet;
use topobind_node::sys::placement::{self, MemoryPolicy};
use topobind_node::topology::GpuIndex;

use crate::gpu_bind::{Memory, Plan, Rank, TaskPlan};

/// Variables to set, and with `None` to unset.
pub type Variables = BTreeMap<String, Option<String>>;

/// Slurm's account of the CPUs of a node's tasks.
pub const SLURM_CPU_VARIABLES: [&str; 3] =
    ["SLURM_CPU_BIND", "SLURM_CPU_BIND_TYPE", "SLURM_CPU_BIND_LIST"];
/// Ours of the task's own.
const CPU_VARIABLES: [&str; 2] = ["TOPOBIND_CPUS", "TOPOBIND_NUMA"];

/// What one task gets.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Assignment {
    pub gpus: Vec<GpuIndex>,
    /// `None` if it keeps the CPUs that it came with.
    pub cpus: Option<IdSet>,
    /// `None` if it keeps its memory policy.
    pub memory: Option<MemoryPolicy>,
    pub variables: Variables,
}

impl Assignment {
    /// That of a plan's task, which starts with the variables `var`.
    pub fn new(plan: &Plan, local_rank: usize, var: &dyn Fn(&str) -> Option<String>) -> Self {
        let task = &plan.tasks[local_rank];
        let stale = leftovers::of_placement(var).into_iter();
        let record = (leftovers::RECORD, Some(leftovers::record(&task.env, var)));
        let variables = stale.chain(task.env.clone()).chain([record]);
        Self {
            gpus: task.gpus.clone(),
            cpus: (plan.deals_cpus && !task.cpus.is_empty()).then(|| task.cpus.clone()),
            memory: memory_policy(task),
            variables: variables.map(|(name, value)| (name.to_owned(), value)).collect(),
        }
    }

    /// Gives the task its rank in the job and its node's, where the plan could only count within a
    /// part of it.
    pub fn renumber(&mut self, rank: Rank, node_rank: impl FnOnce() -> Option<u32>) {
        for name in ["RANK", "PET_NODE_RANK"] {
            if let Some(Some(value)) = self.variables.get_mut(name) {
                *value = rank.to_string();
            }
        }
        if self.has_added("NODE_RANK") {
            self.variables.insert("NODE_RANK".to_owned(), node_rank().map(|it| it.to_string()));
        }
    }

    fn value(&self, name: &str) -> Option<&str> {
        self.variables.get(name)?.as_deref()
    }

    fn has_added(&self, name: &str) -> bool {
        self.value("TOPOBIND_ADDED").is_some_and(|names| names.split(',').any(|it| it == name))
    }

    /// Fits the variables to the task's program and its arguments. `var` are those that it starts with.
    pub fn fit_to_command(&mut self, command: &[String], var: &dyn Fn(&str) -> Option<String>) {
        // Such a torchrun would wait for the other nodes at a place of its own.
        if command.iter().any(|word| word == "--standalone") || var("PET_STANDALONE").is_some() {
            for name in ["PET_NNODES", "PET_NODE_RANK", "PET_MASTER_ADDR", "PET_MASTER_PORT"] {
                if self.has_added(name) {
                    self.variables.insert(name.to_owned(), None);
                }
            }
        }
        self.pass_into_container(command, var);
    }

    /// For PyTorch's rank 0: one line if another program has the port on which it is to listen.
    pub fn taken_port(&self) -> Option<String> {
        let (_, name) = [("RANK", "MASTER_PORT"), ("PET_NODE_RANK", "PET_MASTER_PORT")]
            .into_iter()
            .find(|(rank, port)| self.value(rank) == Some("0") && self.has_added(port))?;
        let port: u16 = self.value(name)?.parse().ok()?;
        // It binds as PyTorch will, and never listens, so no other rank can reach it.
        let socket = rustix::net::socket(AddressFamily::INET, SocketType::STREAM, None).ok()?;
        rustix::net::sockopt::set_socket_reuseaddr(&socket, true).ok()?;
        let bound = rustix::net::bind(&socket, &SocketAddrV4::new(Ipv4Addr::UNSPECIFIED, port));
        (bound == Err(Errno::ADDRINUSE)).then(|| {
            format!("port {port} is taken, so the ranks cannot meet; set MASTER_PORT to a free one")
        })
    }

    /// Sets this process's CPUs and memory policy, and hands each variable to `set`. If the kernel
    /// refuses a part, the rest holds, and the error says what the task keeps.
    ///
    /// It takes no lock and starts no thread, so it may run between `fork` and `exec`.
    pub fn apply(&self, set: &mut dyn FnMut(&str, Option<&str>)) -> Result<(), String> {
        let moved = self.cpus.as_ref().map_or(Ok(()), placement::set_affinity);
        for (name, value) in &self.variables {
            match moved {
                Err(_) if SLURM_CPU_VARIABLES.contains(&name.as_str()) => {}
                Err(_) if CPU_VARIABLES.contains(&name.as_str()) => set(name, None),
                _ => set(name, value.as_deref()),
            }
        }
        // The policy names the NUMA nodes of the new CPUs, so without them it would be remote.
        moved.map_err(|error| format!("keeps its CPUs: {error}"))?;
        let Some(policy) = &self.memory else { return Ok(()) };
        placement::set_memory_policy(policy).map_err(|error| {
            let key = if matches!(policy, MemoryPolicy::Bind(_)) { "bind" } else { "preferred" };
            format!("keeps its memory policy: the kernel refuses mem={key}: {error}")
        })
    }
}

/// Under Slurm, the variables that replace its account of the CPUs once the plan has moved a task.
/// They are the same for all tasks and grow with their number, so they are made once.
pub fn slurm_cpu_variables(plan: &Plan) -> Variables {
    if !plan.moves_a_task {
        return Variables::new();
    }
    let masks = Vec::from_iter(plan.tasks.iter().map(|task| task.cpus.to_mask())).join(",");
    // A nested srun would take the first for its own --cpu-bind.
    let values = [None, Some("mask_cpu:".to_owned()), Some(masks)];
    SLURM_CPU_VARIABLES.map(str::to_owned).into_iter().zip(values).collect()
}

fn memory_policy(task: &TaskPlan) -> Option<MemoryPolicy> {
    let nodes = task.memory_nodes.iter().copied().collect();
    match task.memory {
        Memory::Keep => None,
        Memory::Preferred => Some(MemoryPolicy::Preferred(nodes)),
        Memory::Bind => Some(MemoryPolicy::Bind(nodes)),
    }
}
