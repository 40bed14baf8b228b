//! How the parts of a node are named, in pictures and tables alike.

use std::fmt;

use topobind_node::idset::IdSet;
use topobind_node::topology::{Gpu, Link, LinkKind, Topology};

/// A GPU, or the partitions of one. It displays as their indices.
pub struct Package<'a> {
    /// Never empty.
    pub gpus: Vec<&'a Gpu>,
}

impl<'a> Package<'a> {
    /// A node's packages, by their first GPU.
    pub fn all(node: &'a Topology) -> Vec<Self> {
        let mut packages: Vec<Self> = Vec::new();
        for gpu in node.gpus() {
            match packages.iter_mut().find(|it| node.same_package(it.gpus[0].index, gpu.index)) {
                Some(package) => package.gpus.push(gpu),
                None => packages.push(Self { gpus: vec![gpu] }),
            }
        }
        packages
    }

    /// The slowest link from one of its GPUs to a different one of `other`.
    pub fn link<'t>(&self, node: &'t Topology, other: &Self) -> Option<&'t Link> {
        let pairs = self.gpus.iter().flat_map(|a| other.gpus.iter().map(|b| (a.index, b.index)));
        pairs
            .filter(|(a, b)| a != b)
            .map(|(a, b)| node.link(a, b))
            .min_by(|x, y| x.gbps.total_cmp(&y.gbps))
    }
}

impl fmt::Display for Package<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.gpus.iter().map(|gpu| gpu.index.0 as u32).collect::<IdSet>().fmt(f)
    }
}

/// `1 task`, `2 tasks`.
pub fn count(count: usize, thing: &str) -> String {
    format!("{count} {thing}{}", if count == 1 { "" } else { "s" })
}

/// A number to one decimal, or three if it is small, without trailing zeros.
pub fn number(value: f64) -> String {
    let scale = if value < 1.0 { 1000.0 } else { 10.0 };
    ((value * scale).round() / scale).to_string()
}

/// Text from a file, made safe for a terminal or for XML, and cut if it is long.
pub fn printable(text: &str) -> String {
    const MOST: usize = 1024;
    let shown =
        |c: char| if c.is_control() || matches!(c, '\u{fffe}' | '\u{ffff}') { '?' } else { c };
    text.chars().take(MOST).map(shown).collect()
}

/// The node in one line.
pub fn summary(node: &Topology) -> String {
    let (gpus, packages) = (node.gpus().len(), Package::all(node).len());
    let mut parts = vec![match gpus {
        0 => "No GPU".to_owned(),
        _ if packages < gpus => format!("{gpus} partitions of {}", count(packages, "GPU")),
        _ => count(gpus, "GPU"),
    }];
    for (known, thing) in [(node.numa().len(), "NUMA node"), (node.cores().len(), "core")] {
        parts.extend((known > 0).then(|| count(known, thing)));
    }
    parts.join(", ")
}

/// What a link is: `XGMI x4`.
pub fn link(link: &Link) -> String {
    let kind = match link.kind {
        LinkKind::Package => return "partitions of one GPU".to_owned(),
        LinkKind::Xgmi if !link.direct => return "XGMI, routed through other GPUs".to_owned(),
        LinkKind::Pcie => return "PCIe".to_owned(),
        LinkKind::Xgmi => "XGMI",
        LinkKind::Nvlink => "NVLink",
        LinkKind::Nvswitch => "NVSwitch",
        _ => return "not recorded".to_owned(),
    };
    link.width.map_or_else(|| kind.to_owned(), |width| format!("{kind} x{width}"))
}
