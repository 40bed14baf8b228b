//! Whether a step keeps the grid of its request.
//!
//! A grid that was typed for the step must fit it. One that it has inherited was meant for the job's
//! main program, and is left out of any step that it does not fit.

use super::options::Given;
use super::{layout, refuse};
use crate::gpu_bind::Request;
use crate::plugin::ffi::client as host;
use crate::plugin::node::ranks::GRID_MAP;
use crate::pmix_map::grid::Grid;

pub(super) struct StepGrid {
    grid: Grid,
    is_typed: bool,
    /// Why Slurm's layout stays although another may be better.
    kept: Option<String>,
}

impl StepGrid {
    /// Lays the step out. `None` if the grid is left out.
    pub(super) fn new(grid: Grid, is_typed: bool, is_het: bool, given: &Given) -> Option<Self> {
        let mut step = Self { grid, is_typed, kept: None };
        if is_het {
            step.leave_out("grid= cannot order the ranks of a het step");
            return None;
        }
        let Some(parsed) = given.parsed() else {
            return Some(Self { kept: Some("this release of Slurm is unknown".into()), ..step });
        };
        if !step.fits(layout::tasks(parsed)) {
            return None;
        }
        match layout::choose(parsed, &step.grid) {
            Ok(map) => host::set_var(GRID_MAP, map.map(|map| map.to_string()).as_deref()),
            Err(cause) => step.kept = Some(cause.to_string()),
        }
        Some(step)
    }

    /// Once Slurm has made the step: whether the grid stays.
    pub(super) fn confirm(&self, tasks: Option<u32>, nodes: Option<u32>) -> bool {
        // After a refusal, srun's own watchdog process gives the step and the allocation back.
        let fits = self.fits(tasks);
        if let Some(cause) = self.kept.as_ref().filter(|_| fits && nodes != Some(1)) {
            log::warn!("the grid orders the ranks within nodes, but not across them: {cause}");
        }
        fits
    }

    fn fits(&self, tasks: Option<u32>) -> bool {
        let misfit = tasks.and_then(|tasks| self.grid.check(tasks).err());
        misfit.inspect(|error| self.leave_out(error)).is_none()
    }

    fn leave_out(&self, cause: impl std::fmt::Display) {
        if self.is_typed {
            refuse(cause);
        }
    }
}

pub(super) fn remove_from(request: &mut Option<Request>) {
    if let Some(request) = request {
        (request.grid, request.traffic) = (None, None);
    }
}
