//! The model of a node: its GPUs, the CPUs near each, and the bandwidth of every pair.
//!
//! A [`Topology`] comes from the running node, from a built-in machine, or from files, which
//! [`load`] tells apart by their content and merges. With serde it is the JSON snapshot.
//!
//! ```
//! use topobind::topology::{self, GpuIndex, LinkKind};
//!
//! let node = topology::load(&["mi250x"])?;
//! let card = node.link(GpuIndex(0), GpuIndex(1));
//! assert_eq!((card.kind, card.width, card.gbps), (LinkKind::Xgmi, Some(4), 200.0));
//! assert_eq!(node.gpu(GpuIndex(0)).cpus.to_string(), "48-55,112-119");
//! # Ok::<(), topology::Error>(())
//! ```

mod adapters;
mod builtin;
mod catalog;
mod error;
mod facts;
#[doc(hidden)]
pub mod limits;
#[doc(hidden)]
pub mod live;
mod merge;
mod model;
mod pci_address;
mod pci_tree;
pub(crate) mod pcie;
#[doc(hidden)]
pub mod read;
mod resolve;
mod routes;
#[doc(hidden)]
pub mod visibility;

#[doc(hidden)]
pub use adapters::{Adapter, AdapterKind, Candidate, LinkLayer, Port, PortState};
pub use builtin::BUILTIN_NAMES;
pub use error::Error;
#[doc(hidden)]
pub use facts::Facts;
pub use model::{Gpu, GpuIndex, Link, LinkKind, NumaNode, Topology, Vendor};
pub use pci_address::PciAddress;
#[doc(hidden)]
pub use pcie::Distance;
pub use read::source::load;
