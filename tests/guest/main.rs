//! The installed package on a real kernel with cgroup v2, NUMA nodes and PCIe, for ordinary users.
#![cfg(all(feature = "cli", feature = "spank"))]

use topobind_testkit::{cluster, common, nvml, sysfs};

mod guest;
mod machine;

mod configless;
mod hardware;
mod health;
mod nvidia;
mod placement;
mod sharing;
