//! Verified transfers: the engine of `topobind sweep` and `topobind check`.
//!
//! A [`Transfer`] comes from a config file or a preset. Those that run together are a round. A
//! [`Program`] is a round as a graph of fill, copy and verify, scheduled on streams. The
//! [`Runner`], which [`open`] gives, runs it on a back end and reports an [`Outcome`] for each.

pub mod backend;
pub mod config;
pub mod links;
mod outcome;
mod pool;
pub mod presets;
mod program;
mod random;
mod runner;
pub mod streams;
mod transfer;
pub mod watchdog;

pub use backend::{BackendKind, Error, Fault, Opened, Setup, Unusable, open};
pub use outcome::{Measurement, Outcome, Timing, median};
pub use program::{Program, Role, Task};
pub use runner::{NoRoom, Observer, Options, Runner};
use topobind_node::topology::Topology;
pub use transfer::{Device, Executor, ExecutorKind, Memory, MemoryKind, Size, Transfer};

pub use crate::driver::host::{Mismatch, Pattern};

/// The numbers of a node's NUMA nodes. Where the topology knows of none, there is node 0.
pub fn numa_nodes(topology: &Topology) -> Vec<u32> {
    let ids: Vec<u32> = topology.numa().iter().map(|node| node.id).collect();
    if ids.is_empty() { vec![0] } else { ids }
}
