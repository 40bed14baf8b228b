//! What the planner answers, and how root checks it.
//!
//! The planner is not trusted to be right. Root lets its answer through only if no task would get a
//! GPU, CPU or NUMA node that is not the step's, nor a variable that is not ours to set.

use serde::{Deserialize, Serialize};
use topobind_node::idset::IdSet;
use topobind_node::sys::placement::MemoryPolicy;
use topobind_node::topology::{GpuIndex, visibility};

use crate::assignment::{Assignment, SLURM_CPU_VARIABLES, Variables, leftovers};

/// Linux starts no program that has a longer variable.
const LONGEST_VARIABLE: usize = 128 << 10;
const LONGEST_LINE: usize = 16 << 10;
const MOST_WARNINGS: usize = 64;

/// What becomes of the tasks of one het component on this node.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Answer {
    Placed(Placement),
    /// The tasks run as Slurm started them, for this cause.
    Unbound(String),
    /// The request needs more GPUs than the step has, so the tasks fail with this line.
    Unmet(String),
    /// The site's default does not apply after all.
    NotApplicable,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Placement {
    /// By local rank.
    pub tasks: Vec<PlacedTask>,
    /// The variables that all tasks get beside their own.
    pub shared: Variables,
    pub warnings: Vec<Warning>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PlacedTask {
    pub assignment: Assignment,
    /// Its line under `verbose`, without the rank.
    pub summary: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Warning {
    pub scope: Scope,
    pub text: String,
}

/// What a warning is about. The nodes of a step never talk, so this alone decides who prints it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Scope {
    /// What follows from the request. The first node of the het component says it.
    Step,
    /// What a node's share of the step cannot give. A node whose share may differ from those before
    /// it says so too.
    Share,
    /// A fault that this node may have alone. Each node that has it says so.
    Node,
}

/// What the step holds on this node.
#[derive(Clone, Debug)]
pub struct Holdings {
    pub tasks: usize,
    /// Each with its name inside the step.
    pub gpus: Vec<(GpuIndex, String)>,
    pub cpus: IdSet,
    /// The node's NUMA nodes.
    pub numa: IdSet,
    /// The request's `gpus`.
    pub gpus_a_task: Option<usize>,
}

impl Holdings {
    /// What is wrong with an answer, if anything.
    pub fn check(&self, answer: &Answer) -> Result<(), &'static str> {
        let lacks_gpus =
            |each: usize| each > 1 && each.saturating_mul(self.tasks) > self.gpus.len();
        match answer {
            Answer::Placed(placement) => self.check_placement(placement),
            Answer::Unbound(cause) => check_line(cause),
            Answer::Unmet(cause) if self.gpus_a_task.is_some_and(lacks_gpus) => check_line(cause),
            Answer::Unmet(_) | Answer::NotApplicable => Err("refuses a request that can be met"),
        }
    }

    fn check_placement(&self, placement: &Placement) -> Result<(), &'static str> {
        let Placement { tasks, shared, warnings } = placement;
        require(tasks.len() == self.tasks, "has the wrong number of tasks")?;
        require(warnings.len() <= MOST_WARNINGS, "has too many warnings")?;
        check_variables(shared, |name| SLURM_CPU_VARIABLES.contains(&name))?;
        let summaries = tasks.iter().filter_map(|task| task.summary.as_deref());
        warnings.iter().map(|it| it.text.as_str()).chain(summaries).try_for_each(check_line)?;
        tasks.iter().try_for_each(|task| self.check_task(&task.assignment))
    }

    fn check_task(&self, assignment: &Assignment) -> Result<(), &'static str> {
        let Assignment { gpus, cpus, memory, variables } = assignment;
        check_variables(variables, leftovers::is_assigned)?;

        let name = |gpu: &GpuIndex| Some(self.gpus.iter().find(|it| it.0 == *gpu)?.1.as_str());
        let own: Option<Vec<&str>> = gpus.iter().map(name).collect();
        let own = own.filter(|own| !own.is_empty()).ok_or("gives a GPU that is not the step's")?;
        let lists = variables.iter().filter(|(name, _)| visibility::is_list(name));
        let shown: Vec<&str> = lists.flat_map(|it| it.1).flat_map(|list| list.split(',')).collect();
        let is_held = |name: &&str| self.gpus.iter().any(|(_, held)| held == name);
        require(shown.iter().all(is_held), "shows a GPU that is not the step's")?;
        require(own.iter().all(|name| shown.contains(name)), "hides a task's own GPU")?;

        let is_within = |ids: &IdSet, all| !ids.is_empty() && ids.is_subset(all);
        let has_own_cpus = cpus.as_ref().is_none_or(|cpus| is_within(cpus, &self.cpus));
        require(has_own_cpus, "gives a CPU that is not the step's")?;
        let has_real_memory = match memory {
            Some(MemoryPolicy::Preferred(nodes) | MemoryPolicy::Bind(nodes)) => {
                is_within(nodes, &self.numa)
            }
            other => other.is_none(),
        };
        require(has_real_memory, "names memory that the node lacks")
    }
}

fn require(holds: bool, fault: &'static str) -> Result<(), &'static str> {
    if holds { Ok(()) } else { Err(fault) }
}

fn check_variables(variables: &Variables, is_ours: fn(&str) -> bool) -> Result<(), &'static str> {
    variables.iter().try_for_each(|(name, value)| {
        require(is_ours(name), "sets a variable that is not ours")?;
        let length = name.len() + 1 + value.as_ref().map_or(0, String::len);
        require(length < LONGEST_VARIABLE, "has a variable that is too long")
    })
}

fn check_line(text: &str) -> Result<(), &'static str> {
    require(text.len() <= LONGEST_LINE && !text.contains(char::is_control), "has a garbled message")
}
