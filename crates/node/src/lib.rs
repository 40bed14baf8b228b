//! What the plugin and the command both know of a node: its topology, which GPUs a process sees,
//! Slurm's files, and the state that the health check leaves behind.
//!
//! Nothing here loads a GPU library. The package `topobind` re-exports the items that are promised
//! to users; all else may change in any release.

// Parts of the model serve only the readers.
#![cfg_attr(not(feature = "readers"), allow(dead_code))]

pub mod deadlines;
pub mod drain;
pub mod idset;
#[cfg(feature = "cli")]
pub mod rounds;
pub mod slurm;
pub mod state;
pub mod syntax;
pub mod sys;
pub mod topology;
pub mod verdict;
pub mod weak_links;
