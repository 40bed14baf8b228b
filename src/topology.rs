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

#[cfg(not(plugin_only))]
pub use topobind_node::topology::load;
pub use topobind_node::topology::{
    BUILTIN_NAMES, Error, Gpu, GpuIndex, Link, LinkKind, NumaNode, PciAddress, Topology, Vendor,
};
