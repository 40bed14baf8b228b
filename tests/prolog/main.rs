//! The health check on real Slurm: in the prolog, between jobs, and across a cluster.
#![cfg(all(feature = "cli", feature = "spank"))]

use topobind_testkit::{cluster, common, cuda, nvml, sysfs};
#[path = "../health/holder.rs"]
mod holder;

mod allocation;
mod detection;
mod doctor;
mod drill;
mod faults;
mod fleet;
mod limit;
mod nvidia;
mod patrol;
mod records;
mod shared_nodes;
mod standing;
mod trouble;
