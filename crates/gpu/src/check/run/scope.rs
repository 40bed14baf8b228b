//! Which GPUs a check may touch, and who else is on the node.

mod allocation;
mod gres;
mod memory;

use std::collections::BTreeSet;
use std::fmt::Display;
use std::path::Path;
use std::time::Instant;

pub use allocation::Allocation;
pub use gres::NodeGres;
pub use memory::MemoryLimit;
use topobind_node::idset::IdSet;
use topobind_node::slurm::conf::{GresGpus, SlurmConf};
use topobind_node::slurm::controller::Controller;
use topobind_node::topology::visibility::partitions;
use topobind_node::topology::{GpuIndex, Topology};

use crate::check::judge::list;

/// What a check was started by.
#[derive(Clone, Debug)]
pub enum Trigger {
    /// By hand or in a job: the GPUs that this process can use.
    Command,
    /// Before a job: the GPUs that it holds.
    Prolog(Allocation),
    /// After a job: the same, but only their counters, the kernel's log and the ports.
    Epilog(Allocation),
    /// Between jobs: the GPUs that the controller says are free.
    Periodic(Controller),
}

impl Trigger {
    pub(crate) fn moves_data(&self) -> bool {
        !matches!(self, Self::Epilog(_))
    }

    /// The job that holds the GPUs.
    pub fn holder(&self) -> Option<u32> {
        match self {
            Self::Prolog(allocation) | Self::Epilog(allocation) => allocation.job,
            Self::Command | Self::Periodic(_) => None,
        }
    }
}

/// The GPUs to test.
#[derive(Clone, Debug, Default)]
pub struct Scope {
    pub gpus: Vec<GpuIndex>,
    /// Those that jobs hold. Their counters are read, and no data is moved.
    pub held: Vec<GpuIndex>,
    /// What was asked for and cannot be tested.
    pub untested: Vec<String>,
    /// Whether all that Slurm hands out was asked for, or without Slurm all that the node has.
    pub whole_node: bool,
    /// Whether it has no GPU for a fault of the node or its set-up, and not for jobs that hold them.
    pub is_blind: bool,
}

impl Scope {
    pub(super) fn nothing(cause: impl Display) -> Self {
        Self { untested: vec![cause.to_string()], is_blind: true, ..Self::default() }
    }
}

/// The node, as far as the choice of GPUs goes.
pub struct Site<'a> {
    pub topology: &'a Topology,
    /// The GPUs that this process's cgroup and variables leave it, rising.
    granted: &'a [GpuIndex],
    node: &'a str,
    /// The command.
    program: &'a Path,
    /// An error says why there is none.
    conf: Result<SlurmConf, String>,
    gres: Result<GresGpus, String>,
}

impl<'a> Site<'a> {
    /// Reads Slurm's files. For a dynamic node it waits for the controller, `until` at most.
    pub fn new(
        topology: &'a Topology,
        granted: &'a [GpuIndex],
        node: &'a str,
        program: &'a Path,
        until: Instant,
    ) -> Self {
        let path = SlurmConf::find().ok_or("there is no slurm.conf".to_owned());
        let conf = path.and_then(|path| SlurmConf::load(&path).map_err(|error| error.to_string()));
        let gres = conf.as_ref().map_err(String::clone).and_then(|conf| {
            NodeGres::declared(conf, node, until).map_err(|error| error.to_string())
        });
        Self { topology, granted, node, program, conf, gres }
    }

    /// `asked` narrows what the trigger allows.
    pub fn scope(&self, trigger: &Trigger, asked: Option<&[GpuIndex]>, until: Instant) -> Scope {
        let present = self.topology.gpus().len();
        let mut scope = match trigger {
            Trigger::Command => {
                let whole_node = self.granted.len() == present;
                Scope { gpus: self.granted.to_vec(), whole_node, ..Scope::default() }
            }
            Trigger::Prolog(allocation) => match self.lack_of_memory() {
                Some(cause) => {
                    Scope { held: self.of_job(allocation, until).gpus, ..Scope::nothing(cause) }
                }
                None => self.of_job(allocation, until),
            },
            Trigger::Epilog(allocation) => self.of_job(allocation, until),
            Trigger::Periodic(controller) => {
                let free = self.free(controller, until);
                let handed_out = self
                    .count()
                    .map(|count| IdSet::from_iter(0..count.min(IdSet::MAX as usize) as u32));
                let all = handed_out
                    .filter(|_| !free.whole_node)
                    .map(|all| self.resolve(&all, self.count(), until));
                let mut held = all.unwrap_or_default().gpus;
                held.retain(|gpu| {
                    !free.gpus.contains(gpu) && asked.is_none_or(|asked| asked.contains(gpu))
                });
                Scope { held, ..free }
            }
        };
        if scope.gpus.is_empty() && !scope.untested.is_empty() {
            return scope;
        }
        let count = scope.gpus.len();
        let usable = |gpu: &GpuIndex| self.granted.contains(gpu);
        let denied = list(asked.unwrap_or(&scope.gpus).iter().filter(|gpu| !usable(gpu)));
        scope.gpus.retain(|gpu| usable(gpu) && asked.is_none_or(|asked| asked.contains(gpu)));
        scope.whole_node &= scope.gpus.len() == count;
        if !denied.is_empty() {
            let cause = format!("GPU {denied}: a cgroup or a visible-devices variable hides it");
            scope.untested.push(cause);
        } else if scope.gpus.is_empty() {
            let cause = match trigger {
                _ if present == 0 => "the node has no GPU",
                Trigger::Periodic(_) => "jobs are using the GPUs",
                _ => "this process can use no GPU",
            };
            scope.untested.push(format!("nothing to test: {cause}"));
        }
        scope
    }

    /// How many GPUs Slurm hands out here.
    pub fn count(&self) -> Option<usize> {
        self.gres.as_ref().ok()?.count
    }

    fn lack_of_memory(&self) -> Option<String> {
        MemoryLimit::of(self.conf.as_ref().ok()?, self.node, self.topology)?.obstacle()
    }

    fn of_job(&self, allocation: &Allocation, until: Instant) -> Scope {
        let gres = self.gres.as_ref().ok();
        let count = gres.and_then(|gres| gres.count);
        let conf = match &self.conf {
            Ok(conf) => conf,
            Err(cause) if allocation.multi_node => return Scope::nothing(cause),
            Err(_) => return self.resolve(&allocation.gres, count, until),
        };
        let (held, doubt) = allocation.held(conf, gres, self.node, until);
        let mut scope =
            if held.is_empty() { Scope::default() } else { self.resolve(&held, count, until) };
        scope.untested.extend(doubt);
        scope
    }

    /// The GPUs that Slurm hands out and no job holds.
    fn free(&self, controller: &Controller, until: Instant) -> Scope {
        let unknown = |cause: &dyn Display| {
            Scope::nothing(format!("cannot tell which GPUs jobs are using: {cause}"))
        };
        let status = match controller.status(until) {
            Ok(status) => status,
            Err(error) => return unknown(&error),
        };
        let Some(in_use) = status.gpus_in_use else {
            let cause =
                "Slurm gives no indices for shards, or without Type= or Cores= in gres.conf";
            return Scope { is_blind: false, ..unknown(&cause) };
        };
        if status.gpu_count == 0 && !self.topology.gpus().is_empty() {
            return Scope::nothing("nothing to test: the node has no Gres=gpu in slurm.conf");
        }
        let handed_out: IdSet = (0..status.gpu_count.min(IdSet::MAX as usize) as u32).collect();
        let free = handed_out.difference(&in_use);
        if free.is_empty() {
            return Scope::default();
        }
        self.resolve(&free, Some(status.gpu_count), until)
    }

    /// The GPUs with these GRES indices, of the `count` that Slurm hands out.
    fn resolve(&self, indices: &IdSet, count: Option<usize>, until: Instant) -> Scope {
        let present = self.topology.gpus().len();
        let count = count.unwrap_or(present);
        let whole_node = indices.len() == count && indices.iter().all(|at| (at as usize) < count);
        let found = |gpus| Scope { gpus, whole_node, ..Scope::default() };
        if whole_node && count == present {
            // Whatever their order.
            return found((0..count).map(GpuIndex).collect());
        }
        let unresolved = |cause: &dyn Display| {
            Scope::nothing(format!("cannot tell which GPUs Slurm's {indices} are: {cause}"))
        };
        let (conf, gres) = match (&self.conf, &self.gres) {
            (Ok(conf), Ok(gres)) => (conf, gres.clone()),
            (Err(cause), _) | (_, Err(cause)) => return unresolved(cause),
        };
        let gres = match NodeGres::new(conf, gres, self.topology, self.program) {
            Ok(gres) => gres,
            Err(error) => return unresolved(&error),
        };
        match gres.resolve(indices, || gres.order(until)) {
            Ok(gpus) => found(gpus),
            Err(error) => unresolved(&error),
        }
    }

    /// The tested GPUs whose links others may use: through other partitions, or through shards.
    pub(crate) fn contended(&self, scope: &Scope, job: Option<u32>) -> BTreeSet<GpuIndex> {
        let sharded = self.gres.as_ref().is_ok_and(|gres| gres.shared) && !self.no_other_job(job);
        let shared = |gpu: &GpuIndex| {
            sharded || partitions(self.topology, *gpu).any(|other| !scope.gpus.contains(&other))
        };
        scope.gpus.iter().copied().filter(shared).collect()
    }

    /// The tested GPUs that jobs have been given since the check began. In doubt, all of them.
    pub(crate) fn taken_meanwhile(
        &self,
        controller: &Controller,
        scope: &Scope,
        until: Instant,
    ) -> Vec<GpuIndex> {
        let free = self.free(controller, until).gpus;
        let taken = |gpu: &GpuIndex| {
            partitions(self.topology, *gpu)
                .any(|part| scope.gpus.contains(&part) && !free.contains(&part))
        };
        scope.gpus.iter().copied().filter(taken).collect()
    }

    /// The jobs of which slurmd runs a step, if that can be told.
    pub(crate) fn jobs(&self) -> Option<Vec<u32>> {
        jobs(&self.conf.as_ref().ok()?.spool_dir(self.node, &host_name()), self.node)
    }

    /// Whether slurmd runs no step of another job. A node without Slurm has none.
    pub(crate) fn no_other_job(&self, job: Option<u32>) -> bool {
        let is_alone = |jobs: Vec<u32>| jobs.iter().all(|other| Some(*other) == job);
        self.jobs().map_or_else(|| SlurmConf::find().is_none(), is_alone)
    }
}

/// The machine's name up to its first dot, which is what Slurm calls a node unless told otherwise.
pub fn host_name() -> String {
    let name = rustix::system::uname().nodename().to_string_lossy().into_owned();
    name.split('.').next().unwrap_or_default().to_owned()
}

/// The jobs with a step on the node, from the sockets `NODE_JOB.STEP` in slurmd's spool directory.
fn jobs(spool: &Path, node: &str) -> Option<Vec<u32>> {
    let job =
        |name: &str| name.strip_prefix(node)?.strip_prefix('_')?.split_once('.')?.0.parse().ok();
    let entries = std::fs::read_dir(spool).ok()?.flatten();
    Some(entries.filter_map(|entry| job(entry.file_name().to_str()?)).collect())
}
