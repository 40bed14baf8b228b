//! Topology-aware GPU binding, process maps and link health checks for Slurm.
//!
//! The crate is three things: the plugin that Slurm loads, the core of the `topobind` command,
//! and a library. The library is what this documentation shows. Items hidden from it serve the
//! command, the tests and the benchmarks, and may change in any release.

#![warn(missing_docs)]

pub mod gpu_bind;
pub mod pmix_map;
pub mod topology;

/// Sets of CPUs, NUMA nodes or GPUs, in the kernel's notation.
pub mod idset {
    pub use topobind_node::idset::IdSet;
}

/// The error of every parser.
pub mod syntax {
    pub use topobind_node::syntax::SyntaxError;
}

#[doc(hidden)]
pub mod assignment;
#[doc(hidden)]
pub mod bench_hook;
#[doc(hidden)]
pub mod config;
#[doc(hidden)]
pub mod inventory;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod picture;
#[cfg(feature = "spank")]
#[doc(hidden)]
pub mod plugin;
