//! The operating system: children under a deadline, the state directory, sysfs and procfs.

pub mod cgroup;
pub mod child;
pub mod fork;
pub mod interfaces;
pub mod placement;
pub mod privileges;
pub mod stamp;
pub mod store;
pub mod tree;
pub mod trust;
