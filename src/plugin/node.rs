//! On the node: from a step's request to each task's variables, CPUs and memory policy.

mod advice;
mod locality;
mod orders;
mod planner;
mod pool;
pub mod ranks;
pub mod snapshot;
pub(super) mod step;
pub(super) mod task;
mod voice;
