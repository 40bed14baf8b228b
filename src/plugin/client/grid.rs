//! Whether a step keeps the grid of its request, be it `grid=` or the degrees of a training job.
//!
//! A grid that was typed for the step must fit it. One that it has inherited was meant for the job's
//! main program, and is left out of any step that it does not fit.

use topobind_node::topology::visibility::own_variable;

use super::options::Given;
use super::{layout, refuse};
use crate::gpu_bind::{Preset, Request};
use crate::plugin::ffi::client as host;
use crate::plugin::node::ranks::GRID_MAP;
use crate::plugin::request_variable::{IN_BLOCKS, REFUSED};
use crate::pmix_map::grid::{Grid, GridError};

pub(super) struct StepGrid {
    request: Request,
    /// How many of the grid's ranks a task starts, if that is known.
    workers: Option<u32>,
    is_typed: bool,
    /// Why the layout is not all that it could be.
    shortfall: Option<String>,
}

impl StepGrid {
    /// Lays the step out. `None` if the grid is left out.
    pub(super) fn new(
        request: Request,
        is_typed: bool,
        is_het: bool,
        given: &Given,
    ) -> Option<Self> {
        let starts_workers = request.preset == Some(Preset::Torchrun);
        let workers = (!starts_workers).then_some(1);
        let mut step = Self { request, workers, is_typed, shortfall: None };
        if is_het {
            step.leave_out(
                "a grid or degrees of parallelism cannot order the ranks of a het step",
                None,
            );
            return None;
        }
        let Some(parsed) = given.parsed() else { return Some(step) };
        let tasks = layout::tasks(parsed);
        if starts_workers {
            let chosen = own_variable("PET_NPROC_PER_NODE").and_then(|it| it.trim().parse().ok());
            step.workers = chosen.or(step.request.gpus.or(given.per_task).map(|gpus| gpus as u32));
            step.workers = step.workers.or_else(|| layout::gpus_a_task(parsed, tasks?));
        }
        let grid = step.fitted(tasks).map_err(|error| step.leave_out(error, tasks)).ok()?;
        let job = layout::Step { parsed, grid: grid.as_ref(), tasks, tensor: step.request.tp };
        match job.choose() {
            Ok(layout::Chosen { map, in_blocks, no_switches }) => {
                host::set_var(GRID_MAP, map.map(|map| map.to_string()).as_deref());
                host::set_var(IN_BLOCKS, in_blocks.then_some("1"));
                step.shortfall = no_switches
                    .map(|cause| format!("the ranks are not laid out along the switches: {cause}"));
                Some(step)
            }
            // Such a job's layout is Slurm's anyway, unless there are switches to follow.
            Err(_) if step.request.keeps_ranks_consecutive() && layout::is_flat() => Some(step),
            Err(cause) => Some(step.keeps_slurms(cause)),
        }
    }

    fn keeps_slurms(self, cause: impl std::fmt::Display) -> Self {
        let text = format!("the ranks are ordered within nodes, but not across them: {cause}");
        Self { shortfall: Some(text), ..self }
    }

    /// Once Slurm has made the step: whether the grid stays.
    pub(super) fn confirm(&self, tasks: Option<u32>, nodes: Option<u32>) -> bool {
        let fitted = self.fitted(tasks);
        match &fitted {
            // A step that is made and never launched would keep the job's nodes, so its tasks fail.
            Err(error) if self.is_typed && is_in_job() => {
                log::error!("{error}");
                host::set_var(REFUSED, Some("1"));
            }
            // Otherwise srun's own watchdog process gives the allocation back.
            Err(error) => self.leave_out(error, tasks),
            Ok(_) => {}
        }
        let fits = fitted.is_ok();
        let is_one_run = self.request.keeps_ranks_consecutive() && nodes == Some(2);
        if let Some(text) =
            self.shortfall.as_ref().filter(|_| fits && nodes != Some(1) && !is_one_run)
        {
            log::warn!("{text}");
        }
        fits
    }

    /// The grid, if the number of its ranks is known.
    fn fitted(&self, tasks: Option<u32>) -> Result<Option<Grid>, GridError> {
        let ranks = tasks.zip(self.workers).map(|(tasks, each)| u64::from(tasks) * u64::from(each));
        ranks.and_then(|ranks| self.request.grid(ranks)).transpose()
    }

    fn leave_out(&self, cause: impl std::fmt::Display, tasks: Option<u32>) {
        let of_nodes = || {
            own_variable("SLURM_JOB_NUM_NODES")
                .filter(|_| self.request.preset == Some(Preset::Torchrun))
        };
        let of_job = own_variable("SLURM_NTASKS").or_else(of_nodes).and_then(|it| it.parse().ok());
        if self.is_typed {
            refuse(cause);
        } else if self.request.grid.is_none() && tasks.is_some() && tasks == of_job {
            log::warn!("the job's degrees are left out: {cause}");
        }
    }
}

fn is_in_job() -> bool {
    own_variable("SLURM_JOB_ID").is_some()
        || host::arguments().iter().any(|it| it.starts_with("--jobi"))
}

pub(super) fn remove_from(request: &mut Option<Request>) {
    request.iter_mut().for_each(Request::remove_grid);
}
