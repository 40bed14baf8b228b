//! Whether each tensor group fits a node or an NVLink domain.

use topobind_node::topology::{Gpu, GpuIndex, LinkKind, Topology};

use super::{Step, TaskPlan};

/// One line if some group of so many consecutive ranks has slower links than it could have.
pub(super) fn note(node: &Topology, size: u32, step: &Step, tasks: &[TaskPlan]) -> Option<String> {
    let groups = || tasks.chunk_by(|a, b| a.rank.0 / size == b.rank.0 / size);
    let odd_count = step.counts.iter().copied().find(|count| !count.is_multiple_of(size));
    if odd_count.is_some() || groups().any(|group| group.len() < size as usize) {
        let is_rack = node.gpus().iter().all(links_nodes);
        let count = odd_count.unwrap_or(tasks.len() as u32);
        let cure = if is_rack {
            "and Slurm's blocks do not show that they share an NVLink domain".to_owned()
        } else if count.is_multiple_of(size) {
            "since the ranks of a node are not consecutive; leave out --distribution".to_owned()
        } else {
            format!("since a node has {count} of the ranks; choose a tp that divides that")
        };
        if !(is_rack && step.in_blocks) {
            return Some(format!("tensor groups of tp={size} span nodes, {cure}"));
        }
    }

    let is_fast = |a: GpuIndex, b: GpuIndex| {
        a == b || !matches!(node.link(a, b).kind, LinkKind::Pcie | LinkKind::Unknown)
    };
    // The GPUs that one reaches through such links among some.
    let domain = |among: &[GpuIndex]| {
        let (mut reached, mut rest) = (among[..1].to_vec(), among[1..].to_vec());
        while let Some(at) = rest.iter().position(|a| reached.iter().any(|b| is_fast(*a, *b))) {
            reached.push(rest.swap_remove(at));
        }
        reached.len()
    };
    let all = Vec::from_iter(node.gpus().iter().map(|gpu| gpu.index));
    let is_wired = |a: &GpuIndex, b: &GpuIndex| {
        is_fast(*a, *b) && a != b && node.link(*a, *b).kind != LinkKind::Package
    };
    let has_links = all.iter().any(|a| all.iter().any(|b| is_wired(a, b)));
    groups().filter(|_| has_links).find_map(|group| {
        let mut gpus = Vec::from_iter(group.iter().flat_map(|task| task.gpus.clone()));
        gpus.sort();
        gpus.dedup();
        let reached = domain(&gpus);
        (reached < gpus.len()).then(|| {
            format!(
                "a tensor group of tp={size} does not fit an NVLink or XGMI domain: only {reached} of \
                 its {} GPUs are linked, and the rest are reached over PCIe",
                gpus.len()
            )
        })
    })
}

fn links_nodes(gpu: &Gpu) -> bool {
    let mut products = gpu.vendor.info().products.iter().filter(|it| it.links_nodes);
    products.any(|product| gpu.model.as_ref().is_some_and(|it| it.starts_with(product.name)))
}
