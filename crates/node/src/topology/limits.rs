//! What the readers refuse, so that no input costs much time or memory.

pub use crate::sys::tree::{FILE_BYTES as TREE_FILE_BYTES, FOLDER_ENTRIES};

/// GPUs in a node, counting each partition.
pub const GPUS: usize = 256;
/// NUMA nodes: Linux's own limit.
pub const NUMA_NODES: usize = 1024;
/// Cores: Linux's own limit on CPUs.
pub const CORES: usize = 8192;
/// Network adapters.
pub const NICS: usize = 1024;
/// Ports of one adapter.
pub const PORTS: usize = 16;
/// XGMI links or NVLinks side by side.
pub const LINK_WIDTH: u32 = 1024;
/// Bytes in a file.
pub const FILE_BYTES: usize = 16 << 20;
/// The least bandwidth in GB/s, which is also the step that all are rounded to.
pub const LEAST_GBPS: f64 = 0.001;
/// The greatest bandwidth in GB/s.
pub const MOST_GBPS: f64 = 1e6;
/// Links of one KFD node: to every other GPU and NUMA node.
pub const KFD_LINKS: usize = GPUS + NUMA_NODES;
/// Bytes in an archive once it is unpacked.
pub const ARCHIVE_BYTES: usize = 128 << 20;
/// Members of an archive: a directory and a file for each link of the largest KFD tree, and some.
pub const ARCHIVE_MEMBERS: usize = 140_000;
/// XML elements, or PCI bridges, inside one another.
pub const DEPTH: usize = 64;
/// Elements in an XML file.
pub const XML_ELEMENTS: usize = 200_000;
/// Attributes of one XML element.
pub const XML_ATTRIBUTES: usize = 64;
/// Bytes in one XML tag: room for a few masks of all CPUs.
pub const XML_TAG_BYTES: usize = 16 << 10;
/// Columns in a table or matrix: GPUs, adapters, switches and processors.
pub const COLUMNS: usize = 1024;
/// Tables in the output of AMD's tools. amd-smi prints nine.
pub const TABLES: usize = 64;
/// Bytes in a table's list of CPUs: room for every second one of [`CORES`].
pub const LIST_BYTES: usize = 20 << 10;
