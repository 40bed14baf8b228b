//! Which GRES indices a job holds on this node. `SLURM_JOB_GPUS` alone does not always say.
//!
//! - Without `PrologFlags=Alloc`, slurmd looks the variable up by the node's place in the job's
//!   first step. In a job of several nodes it may then give another node's indices.
//! - For a job that asks for several types of GPU, it holds only those of the last type.

use std::time::Instant;

use topobind_node::idset::IdSet;
use topobind_node::slurm::conf::{GresGpus, SlurmConf};
use topobind_node::slurm::controller::{Controller, ControllerError};

/// What slurmd tells the prolog of a job.
#[derive(Clone, Debug)]
pub struct Allocation {
    pub job: Option<u32>,
    /// `SLURM_JOB_GPUS`.
    pub gres: IdSet,
    /// Whether the job may have other nodes.
    pub multi_node: bool,
}

impl Allocation {
    /// The indices that are certainly the job's, and why there may be more.
    pub(super) fn held(
        &self,
        conf: &SlurmConf,
        gpus: Option<&GresGpus>,
        node: &str,
        until: Instant,
    ) -> (IdSet, Option<String>) {
        let maybe_anothers = self.multi_node && !conf.prolog_runs_at_allocation();
        let maybe_more =
            gpus.is_some_and(|gpus| gpus.has_several_types && gpus.count != Some(self.gres.len()));
        let (known, doubt) = match (maybe_anothers, maybe_more) {
            (true, _) => (
                IdSet::new(),
                "without PrologFlags=Alloc, only the controller knows the job's GPUs",
            ),
            (false, true) => (
                self.gres.clone(),
                "only the controller knows whether the job has GPUs of other types",
            ),
            (false, false) => return (self.gres.clone(), None),
        };
        let Some(job) = self.job else { return (self.gres.clone(), None) };
        let ask = || -> Result<IdSet, ControllerError> {
            Controller::on_path(node, Some(conf.path()))?.job_gpus(job, &known, until)
        };
        match ask() {
            Ok(held) => (held, None),
            Err(error) => (known, Some(format!("{doubt}, and {error}"))),
        }
    }
}
