//! The model of a node: its GPUs, the CPUs near each, and the bandwidth of every pair.

mod adapters;
mod builtin;
mod error;
pub mod facts;
pub mod identity;
pub mod limits;
mod link_rates;
pub mod live;
#[cfg(feature = "readers")]
mod merge;
mod model;
mod pci_address;
mod pci_tree;
pub mod pcie;
pub mod read;
mod resolve;
mod routes;
pub mod vendor;
pub mod visibility;

pub use adapters::{
    Adapter, AdapterKind, Candidate, Fabric, JobNetwork, LinkLayer, Port, PortState,
};
pub use builtin::BUILTIN_NAMES;
pub use error::Error;
pub use facts::Facts;
pub use model::{Gpu, GpuIndex, Link, LinkKind, NumaNode, Topology};
pub use pci_address::PciAddress;
pub use pcie::Distance;
#[cfg(feature = "readers")]
pub use read::source::load;
pub use vendor::Vendor;
