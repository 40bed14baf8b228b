//! A reader for each format that describes a node. Each gives [`Facts`](super::Facts).

#[cfg(feature = "cli")]
pub mod archive;
mod hwloc;
#[cfg(feature = "cli")]
mod joined;
pub(super) mod kfd;
mod nccl;
mod paste;
mod smi;
mod snapshot;
pub(super) mod source;
mod xml;
