//! The launcher that started this process, and the process's place among its ranks.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::process::Command;

use topobind::pmix_map::{ProcessMap, parse_task_counts};
use topobind_node::syntax::quoted;
use topobind_node::topology::visibility::own_variable;

use crate::failure::Failure;

/// The most ranks on one node, as for a plan.
const MOST_LOCAL_RANKS: u32 = 65_536;

/// A launcher, by the variables that it gives each rank.
#[derive(Debug, PartialEq, Eq)]
pub struct Launcher {
    pub name: &'static str,
    local_rank: &'static str,
    /// Holds the number of local ranks, or for Slurm and Flux leads to it.
    local_size: &'static str,
    rank: &'static str,
    size: &'static str,
}

const fn launcher(name: &'static str, variables: [&'static str; 4]) -> Launcher {
    let [local_rank, local_size, rank, size] = variables;
    Launcher { name, local_rank, local_size, rank, size }
}

const TORCHRUN: Launcher =
    launcher("torchrun", ["LOCAL_RANK", "LOCAL_WORLD_SIZE", "RANK", "WORLD_SIZE"]);
const DEEPSPEED: Launcher =
    launcher("DeepSpeed", ["LOCAL_RANK", "LOCAL_SIZE", "RANK", "WORLD_SIZE"]);
const OPEN_MPI: Launcher = launcher(
    "Open MPI",
    [
        "OMPI_COMM_WORLD_LOCAL_RANK",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
    ],
);
const MVAPICH2: Launcher = launcher(
    "MVAPICH2",
    [
        "MV2_COMM_WORLD_LOCAL_RANK",
        "MV2_COMM_WORLD_LOCAL_SIZE",
        "MV2_COMM_WORLD_RANK",
        "MV2_COMM_WORLD_SIZE",
    ],
);
const MVAPICH: Launcher = launcher(
    "MVAPICH",
    [
        "MVP_COMM_WORLD_LOCAL_RANK",
        "MVP_COMM_WORLD_LOCAL_SIZE",
        "MVP_COMM_WORLD_RANK",
        "MVP_COMM_WORLD_SIZE",
    ],
);
const HYDRA: Launcher =
    launcher("Hydra", ["MPI_LOCALRANKID", "MPI_LOCALNRANKS", "PMI_RANK", "PMI_SIZE"]);
/// Only with some PMIs does it give the job's size. Elsewhere its users set `WORLD_SIZE` themselves.
const PALS: Launcher =
    launcher("PALS", ["PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE", "PALS_RANKID", "PMI_SIZE"]);
const FLUX: Launcher =
    launcher("Flux", ["FLUX_TASK_LOCAL_ID", "FLUX_JOB_ID", "FLUX_TASK_RANK", "FLUX_JOB_SIZE"]);
pub const SLURM: Launcher = launcher(
    "Slurm",
    ["SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"],
);

/// In the order in which they usually nest, the innermost first.
const LAUNCHERS: [&Launcher; 9] =
    [&TORCHRUN, &DEEPSPEED, &OPEN_MPI, &MVAPICH2, &MVAPICH, &HYDRA, &PALS, &FLUX, &SLURM];

/// Another process, with the environment that it started with if we may read that.
pub struct Process {
    pub pid: i32,
    environment: HashMap<OsString, OsString>,
}

impl Process {
    fn new(pid: i32) -> Self {
        let environment = procfs::process::Process::new(pid).and_then(|it| it.environ());
        Self { pid, environment: environment.unwrap_or_default() }
    }

    pub fn var(&self, name: &str) -> Option<String> {
        Some(self.environment.get(OsStr::new(name))?.to_string_lossy().into_owned())
    }

    fn stat(&self) -> Option<procfs::process::Stat> {
        procfs::process::Process::new(self.pid).ok()?.stat().ok()
    }

    /// Process 1 is left out: in a container of this rank's own, it only stands for the rank.
    pub fn ancestors() -> impl Iterator<Item = Self> {
        let visible = |pid: i32| (pid > 1).then(|| Self::new(pid));
        let parent = visible(std::os::unix::process::parent_id() as i32);
        std::iter::successors(parent, move |child| visible(child.stat()?.ppid))
    }

    fn children(&self) -> Vec<Self> {
        let threads = procfs::process::Process::new(self.pid).and_then(|it| it.tasks());
        let lists = threads.into_iter().flatten().filter_map(|thread| thread.ok()?.children().ok());
        lists.flatten().map(|pid| Self::new(pid as i32)).collect()
    }
}

/// This process's place in its job.
pub struct Place {
    pub launcher: &'static Launcher,
    /// The launcher's process on this node, unless a container hides it.
    pub parent: Option<Process>,
    pub local_rank: u32,
    pub local_size: u32,
    pub rank: Option<u32>,
    pub size: Option<u32>,
}

impl Place {
    /// The place that the innermost launcher gave this process, if any did.
    pub fn find() -> Result<Option<Self>, Failure> {
        let Some((launcher, parent)) = innermost() else { return Ok(None) };
        let (local_rank, local_size) = (number(launcher.local_rank)?, launcher.local_ranks()?);
        if local_rank >= local_size || local_size > MOST_LOCAL_RANKS {
            return Err(Failure::usage(format!(
                "{}={local_rank} does not fit {local_size} ranks on this node, or those are more \
                 than {MOST_LOCAL_RANKS}",
                launcher.local_rank
            )));
        }
        let (mut rank, mut size) = (number(launcher.rank).ok(), number(launcher.size).ok());
        if *launcher == PALS {
            rank = rank.or(number("PMI_RANK").ok());
            size = size.or(number("WORLD_SIZE").ok());
        }
        Ok(Some(Self { launcher, parent, local_rank, local_size, rank, size }))
    }

    /// The error for a process that no launcher started.
    pub fn missing() -> Failure {
        let pairs = LAUNCHERS.map(|it| format!("{} ({})", it.local_rank, it.name));
        Failure::usage(format!(
            "found no local rank: start this under a launcher that sets {}, with its count of \
             ranks; without one, set LOCAL_RANK and LOCAL_WORLD_SIZE",
            pairs.join(", ")
        ))
    }

    /// The launcher's other ranks on this node that run just now, each with its local rank.
    pub fn siblings(&self) -> Vec<(u32, Process)> {
        let children = self.parent.iter().flat_map(Process::children);
        let numbered = children
            .filter_map(|child| Some((child.var(self.launcher.local_rank)?.parse().ok()?, child)));
        numbered.filter(|(local_rank, _)| *local_rank != self.local_rank).collect()
    }
}

/// A rank inherits the variables of every launcher above it. The innermost is the one whose values
/// are the first to be lost on the way up through the ancestors, and that ancestor is its process.
fn innermost() -> Option<(&'static Launcher, Option<Process>)> {
    let is_present = |it: &&Launcher| it.marks(own_variable).iter().all(Option::is_some);
    let mut present: Vec<&Launcher> = LAUNCHERS.into_iter().filter(is_present).collect();
    // A wrapper that copies its launcher's numbers into PyTorch's variables is no launcher.
    let place = |it: &Launcher| Some((number(it.local_rank).ok()?, it.local_ranks().ok()?));
    for (launcher, sign) in [(&TORCHRUN, "TORCHELASTIC_RUN_ID"), (&DEEPSPEED, "CROSS_RANK")] {
        if own_variable(sign).is_none()
            && let Some(copy) = place(launcher)
            && present.iter().any(|it| !it.sets_torch_variables() && place(it) == Some(copy))
        {
            present.retain(|it| *it != launcher);
        }
    }
    let usual = *present.first()?;
    for ancestor in Process::ancestors() {
        if present.contains(&&SLURM) && ancestor.stat().is_some_and(|it| it.comm == "slurmstepd") {
            return Some((&SLURM, Some(ancestor)));
        }
        let is_lost =
            |it: &&&Launcher| it.marks(|name| ancestor.var(name)) != it.marks(own_variable);
        // Two launchers share LOCAL_RANK, and only the inner one has set its count as well.
        let keeps_count =
            |it: &&&Launcher| ancestor.var(it.local_size) == own_variable(it.local_size);
        if let Some(launcher) = present.iter().filter(is_lost).min_by_key(keeps_count) {
            return Some((launcher, Some(ancestor)));
        }
    }
    Some((usual, None))
}

impl Launcher {
    fn marks(&self, var: impl Fn(&str) -> Option<String>) -> [Option<String>; 2] {
        [self.local_rank, self.local_size].map(var)
    }

    /// Whether it gives its ranks PyTorch's own variables, with the place where they meet.
    pub fn sets_torch_variables(&self) -> bool {
        self.local_rank == TORCHRUN.local_rank
    }

    /// This node's place among those of the job, if the launcher says so.
    pub fn node_rank(&self) -> Option<u32> {
        match *self {
            TORCHRUN => number("GROUP_RANK").ok(),
            DEEPSPEED => number("CROSS_RANK").ok(),
            PALS => number("PALS_NODEID").ok(),
            _ => None,
        }
    }

    fn local_ranks(&self) -> Result<u32, Failure> {
        match *self {
            // In a het step the counts are in the order of the nodes' names, and SLURM_NODEID is not.
            SLURM if !slurm_ranks().is_empty() => Ok(slurm_ranks().len() as u32),
            SLURM => {
                let counts = parse_task_counts(&own_variable(self.local_size).unwrap_or_default())
                    .map_err(|error| Failure::usage(format!("{}: {error}", self.local_size)))?;
                let node = number("SLURM_NODEID")?;
                counts.get(node as usize).copied().ok_or_else(|| {
                    Failure::usage(format!("{} has no count for node {node}", self.local_size))
                })
            }
            FLUX if number("FLUX_JOB_NNODES")? == 1 => number(self.size),
            FLUX => flux_local_ranks(number(self.rank)?).map_err(|cause| {
                Failure::usage(format!("cannot learn Flux's ranks on this node: {cause}"))
            }),
            _ => number(self.local_size),
        }
    }
}

/// The ranks that Slurm has started on this node, by local rank.
pub fn slurm_ranks() -> Vec<u32> {
    let listed = own_variable("SLURM_GTIDS").unwrap_or_default();
    listed.split(',').filter_map(|rank| rank.parse().ok()).collect()
}

/// Flux has no variable for the count, so its command is asked for the job's task map.
fn flux_local_ranks(rank: u32) -> Result<u32, Box<dyn std::error::Error>> {
    let job = own_variable(FLUX.local_size).unwrap_or_default();
    let output = Command::new("flux").args(["job", "taskmap", &job]).output();
    let output = output.map_err(|error| format!("flux: {error}"))?;
    if !output.status.success() {
        return Err(quoted(String::from_utf8_lossy(&output.stderr).trim()).into());
    }
    let map = ProcessMap::parse(&String::from_utf8_lossy(&output.stdout), None)?;
    let map = map.ok_or("the job has no task map")?;
    let node = map.node_of(rank).ok_or("the task map lacks this rank")?;
    Ok(map.task_counts()[node as usize])
}

/// A variable that must hold a number.
pub fn number(name: &str) -> Result<u32, Failure> {
    let text = own_variable(name).ok_or_else(|| Failure::usage(format!("{name} is not set")))?;
    text.trim()
        .parse()
        .map_err(|_| Failure::usage(format!("{name}={} is no number", quoted(&text))))
}

/// Slurm's name for this node, or else the kernel's.
pub fn node_name() -> String {
    own_variable("SLURMD_NODENAME")
        .unwrap_or_else(|| rustix::system::uname().nodename().to_string_lossy().into_owned())
}
