//! On the node: from a step's request to each task's variables, CPUs and memory policy.

mod advice;
pub mod answer;
mod fallback;
mod locality;
mod placement;
mod planner;
mod pool;
pub mod ranks;
mod settings;
mod shared_file;
pub mod snapshot;
pub(super) mod step;
pub(super) mod task;
mod warnings;
