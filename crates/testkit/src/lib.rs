//! What the tests and benchmarks share: real Slurm clusters, and stand-ins for hardware.

pub mod cluster;
pub mod common;
pub mod cuda;
pub mod manual;
pub mod nvml;
pub mod rocm;
pub mod sdk;
pub mod sysfs;
