//! A node as tables for people. The partitions of a package share a row.

use topobind::picture::words::{self, Package};
use topobind_node::topology::{Gpu, Link, LinkKind, Topology};

use crate::output::Table;

pub fn describe(node: &Topology) -> String {
    let packages = Package::all(node);
    let mut parts = vec![words::summary(node)];
    if !packages.is_empty() {
        parts.push(gpus(&packages).to_string());
    }
    if node.gpus().len() > 1 {
        parts.extend([bandwidths(node, &packages).to_string(), legend(node).to_string()]);
    }
    parts.join("\n\n")
}

fn gpus(packages: &[Package<'_>]) -> Table {
    type Cell = fn(&Gpu) -> Option<String>;
    let columns: [(&str, Cell); 7] = [
        ("PCI", |gpu| gpu.pci.map(|pci| pci.to_string())),
        ("Model", |gpu| gpu.model.clone().or_else(|| gpu.arch.clone())),
        ("NUMA", |gpu| gpu.numa.map(|numa| numa.to_string())),
        ("CPUs", |gpu| (!gpu.cpus.is_empty()).then(|| gpu.cpus.to_string())),
        ("NIC", |gpu| gpu.nic.clone()),
        ("Device", |gpu| gpu.device.as_ref().map(|path| path.display().to_string())),
        ("Note", |gpu| gpu.hidden.then(|| "hidden by a cgroup".to_owned())),
    ];
    let is_known =
        |cell: Cell| packages.iter().flat_map(|it| &it.gpus).any(|gpu| cell(gpu).is_some());
    let columns: Vec<_> = columns.into_iter().filter(|(_, cell)| is_known(*cell)).collect();

    let mut table = Table::new(["GPU"].into_iter().chain(columns.iter().map(|(name, _)| *name)));
    for package in packages {
        let text = |cell: Cell| {
            let Some(first) = package.gpus.iter().find_map(|gpu| cell(gpu)) else {
                return "-".to_owned();
            };
            let differ = package.gpus.iter().any(|gpu| cell(gpu).as_ref() != Some(&first));
            format!("{}{}", words::printable(&first), if differ { " ..." } else { "" })
        };
        table.row(
            [package.to_string()].into_iter().chain(columns.iter().map(|(_, cell)| text(*cell))),
        );
    }
    table
}

/// The bandwidth, with a mark for a pair that is not wired together.
fn cell(link: &Link) -> String {
    let mark = match link.kind {
        LinkKind::Pcie => "p",
        LinkKind::Unknown => "?",
        LinkKind::Package => "",
        _ if link.direct => "",
        _ => "r",
    };
    format!("{}{mark}", words::number(link.gbps))
}

fn bandwidths(node: &Topology, packages: &[Package<'_>]) -> Table {
    let mut table =
        Table::new(["GB/s".to_owned()].into_iter().chain(packages.iter().map(Package::to_string)));
    for from in packages {
        let cells =
            packages.iter().map(|to| from.link(node, to).map_or_else(|| "-".to_owned(), cell));
        table.row([from.to_string()].into_iter().chain(cells));
    }
    table
}

/// Each sort of link, the fastest first.
fn legend(node: &Topology) -> Table {
    let gpus = node.gpus();
    let pairs =
        gpus.iter().flat_map(|a| gpus[a.index.0 + 1..].iter().map(|b| node.link(a.index, b.index)));
    let mut links: Vec<&Link> = pairs.collect();
    links.sort_by(|a, b| {
        b.gbps
            .total_cmp(&a.gbps)
            .then((a.kind, a.width, a.direct).cmp(&(b.kind, b.width, b.direct)))
    });
    let mut table = Table::new(["GB/s", "Link", "Pairs"]);
    for alike in links.chunk_by(|a, b| a == b) {
        table.row([cell(alike[0]), words::link(alike[0]), alike.len().to_string()]);
    }
    table
}
