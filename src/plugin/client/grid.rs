//! Whether a step keeps the grid of its request, be it `grid=` or the degrees of a training job.
//!
//! A grid that was typed for the step must fit it. One that it has inherited was meant for the job's
//! main program, and is left out of any step that it does not fit.

use super::options::Given;
use super::{layout, refuse};
use crate::gpu_bind::{Preset, Request};
use crate::plugin::ffi::client as host;
use crate::plugin::node::ranks::GRID_MAP;
use crate::plugin::request_variable::IN_BLOCKS;
use crate::pmix_map::grid::Grid;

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
            step.leave_out("a grid or degrees of parallelism cannot order the ranks of a het step");
            return None;
        }
        let Some(parsed) = given.parsed() else {
            return Some(step.keeps_slurms("this release of Slurm is unknown"));
        };
        let tasks = layout::tasks(parsed, starts_workers);
        if starts_workers {
            step.workers = step.request.gpus.or(given.per_task).map(|gpus| gpus as u32);
            step.workers = step.workers.or_else(|| layout::gpus_a_task(parsed, tasks?));
        }
        let grid = step.fitted(tasks).ok()?;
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
        // After a refusal, srun's own watchdog process gives the step and the allocation back.
        let fits = self.fitted(tasks).is_ok();
        let is_one_run = self.request.keeps_ranks_consecutive() && nodes == Some(2);
        if let Some(text) =
            self.shortfall.as_ref().filter(|_| fits && nodes != Some(1) && !is_one_run)
        {
            log::warn!("{text}");
        }
        fits
    }

    /// The grid, if the number of its ranks is known.
    fn fitted(&self, tasks: Option<u32>) -> Result<Option<Grid>, ()> {
        let ranks = tasks.zip(self.workers).map(|(tasks, each)| u64::from(tasks) * u64::from(each));
        let grid = ranks.and_then(|ranks| self.request.grid(ranks));
        grid.transpose().map_err(|error| self.leave_out(error))
    }

    fn leave_out(&self, cause: impl std::fmt::Display) {
        if self.is_typed {
            refuse(cause);
        }
    }
}

pub(super) fn remove_from(request: &mut Option<Request>) {
    request.iter_mut().for_each(Request::remove_grid);
}
