//! The operating system: children under a deadline, the state directory, sysfs and procfs.

pub mod cgroup;
pub mod child;
mod fork;
pub mod placement;
#[cfg(feature = "cli")]
pub mod process;
pub mod stamp;
pub mod store;
pub mod tree;
pub mod trust;
