//! A reader for each format that describes a node. Each gives [`Facts`](super::Facts).

#[cfg(feature = "cli")]
pub mod archive;
#[cfg(feature = "readers")]
mod hwloc;
#[cfg(feature = "cli")]
mod joined;
pub(super) mod kfd;
#[cfg(feature = "readers")]
mod nccl;
#[cfg(feature = "readers")]
mod paste;
#[cfg(feature = "readers")]
mod smi;
mod snapshot;
#[cfg(feature = "readers")]
pub(super) mod source;
#[cfg(feature = "readers")]
mod xml;
