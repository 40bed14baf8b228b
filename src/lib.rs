//! Topology-aware GPU binding, process maps and link health checks for Slurm.
//!
//! The crate is three things: the plugin that Slurm loads, the core of the `topobind` command,
//! and a library. The library is what this documentation shows. Items hidden from it serve the
//! command, the tests and the benchmarks, and may change in any release.

// `pub` is for what leaves the crate. With one feature alone, less does.
#![cfg_attr(all(feature = "cli", feature = "spank"), warn(unreachable_pub))]

// Layer 1: no knowledge of GPUs or Slurm.
pub mod idset;
pub mod syntax;
#[doc(hidden)]
pub mod sys;

// Layer 2
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod driver;
pub mod pmix_map;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod rounds;
#[doc(hidden)]
pub mod slurm;

// Layer 3
pub mod topology;

// Layer 4
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod counters;
pub mod gpu_bind;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod picture;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod sweep;

// Layer 5
#[doc(hidden)]
pub mod config;
#[doc(hidden)]
pub mod health;
#[doc(hidden)]
pub mod slurm_node;

// Layer 6
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod check;

// Layer 7
#[doc(hidden)]
pub mod bench_hook;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod doctor;

// Layer 8
#[cfg(feature = "spank")]
#[doc(hidden)]
pub mod spank;
