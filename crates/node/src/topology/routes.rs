//! XGMI routes through other GPUs, and what a weak link does to them.

use super::facts::{groups, pairs};
use super::{GpuIndex, Link, LinkKind, Topology, limits};

/// The share of its narrowest link that a route through other GPUs carries.
pub(super) const ROUTED_SHARE: f64 = 0.9;

/// A bandwidth within the limits and in whole MB/s, so that it survives a trip through text.
pub(super) fn tidy(gbps: f64) -> f64 {
    ((gbps * 1000.0).round() / 1000.0).clamp(limits::LEAST_GBPS, limits::MOST_GBPS)
}

pub(super) fn is_routed(link: &Link) -> bool {
    link.kind == LinkKind::Xgmi && !link.direct
}

/// For each pair, the narrowest link of the widest path over direct XGMI; 0 if there is none.
///
/// Such a path always lies in a maximum spanning tree, which is grown here by Prim's rule.
pub(super) fn widest_paths(links: &[Link], count: usize) -> Vec<f64> {
    let wire = |link: &Link| link.direct && matches!(link.kind, LinkKind::Xgmi | LinkKind::Package);
    let mut widest = vec![0.0; count * count];
    let mut tree: Vec<usize> = Vec::new();
    // Each GPU outside the tree, with its best link into it and the GPU at the other end.
    let mut outside: Vec<(usize, f64, usize)> = (0..count).map(|gpu| (gpu, 0.0, gpu)).collect();
    while let Some(next) = (0..outside.len()).max_by(|a, b| outside[*a].1.total_cmp(&outside[*b].1))
    {
        let (gpu, gbps, via) = outside.swap_remove(next);
        for &other in &tree {
            let path = if other == via { gbps } else { gbps.min(widest[via * count + other]) };
            widest[gpu * count + other] = path;
            widest[other * count + gpu] = path;
        }
        tree.push(gpu);
        for (other, best, via) in &mut outside {
            let link = &links[gpu * count + *other];
            if wire(link) && link.gbps > *best {
                (*best, *via) = (link.gbps, gpu);
            }
        }
    }
    widest
}

impl Topology {
    /// Leaves the link between two GPUs a share of its rate, from 0 to 1.
    ///
    /// That holds for all partitions of their packages. A pair that is routed through other GPUs
    /// loses as much as its widest path does. GPUs that the node lacks are ignored.
    ///
    /// ```
    /// # use topobind_node as topobind;
    /// use topobind::topology::{GpuIndex, Topology};
    ///
    /// let mut node = Topology::builtin("mi250x").unwrap();
    /// node.weaken(GpuIndex(0), GpuIndex(1), 0.25);
    /// assert_eq!(node.link(GpuIndex(0), GpuIndex(1)).gbps, 50.0);
    /// assert_eq!(node.link(GpuIndex(1), GpuIndex(6)).gbps, 45.0); // was 90, by way of GPU 0
    /// ```
    pub fn weaken(&mut self, a: GpuIndex, b: GpuIndex, share: f64) {
        let count = self.gpus.len();
        if a.0.max(b.0) >= count || a == b || share.is_nan() {
            return;
        }
        let package = groups(count, |x, y| self.same_package(GpuIndex(x), GpuIndex(y)));
        let ends = (package[a.0], package[b.0]);
        let before = widest_paths(&self.links, count);
        for (x, y) in pairs(count) {
            if ends == (package[x], package[y]) || ends == (package[y], package[x]) {
                self.scale(x, y, share.clamp(0.0, 1.0));
            }
        }
        let after = widest_paths(&self.links, count);
        for (x, y) in pairs(count) {
            let at = x * count + y;
            if is_routed(&self.links[at]) && after[at] < before[at] {
                self.scale(x, y, after[at] / before[at]);
            }
        }
    }

    fn scale(&mut self, a: usize, b: usize, share: f64) {
        let count = self.gpus.len();
        let gbps = tidy(self.links[a * count + b].gbps * share);
        self.links[a * count + b].gbps = gbps;
        self.links[b * count + a].gbps = gbps;
    }
}
