//! What one source says about a node. Readers fill it; any part may be missing.

use super::adapters::Adapter;
use super::pcie::{Distance, Place};
use super::{Error, Gpu, LinkKind, NumaNode, Vendor, limits, vendor};
use crate::idset::IdSet;

/// A node as far as some sources describe it.
#[derive(Clone, Debug, Default)]
pub struct Facts {
    pub numa: Vec<NumaNode>,
    pub cores: Vec<IdSet>,
    pub l3_caches: Vec<IdSet>,
    /// The CPUs of a hybrid processor's slow cores.
    pub slow_cpus: IdSet,
    pub gpus: Vec<GpuFacts>,
    pub adapters: Vec<Adapter>,
    /// Where NCCL's hints put adapters. They name none, so each goes by its PCI address.
    pub adapter_hints: Vec<Adapter>,
    /// What each GPU says of each other, row by row. The two directions may disagree.
    claims: Vec<Option<Claim>>,
    /// Whether each distinct CPU list stands for a NUMA node, should no source number them.
    pub cpu_lists_are_numa_nodes: bool,
    pub notes: Vec<String>,
}

#[derive(Clone, Debug)]
pub struct GpuFacts {
    pub gpu: Gpu,
    /// Where it hangs in the PCI tree.
    pub place: Option<Place>,
    /// The peak rate of its PCIe slot in GB/s one way.
    pub slot_gbps: Option<f64>,
}

impl GpuFacts {
    pub fn new(vendor: Vendor) -> Self {
        Self { gpu: Gpu::unknown(vendor), place: None, slot_gbps: None }
    }

    /// A GPU that a device cgroup hides from this process.
    pub fn hidden(vendor: Vendor) -> Self {
        Self { gpu: Gpu { hidden: true, ..Gpu::unknown(vendor) }, ..Self::new(vendor) }
    }

    /// A GPU with what its PCI device id tells.
    pub fn of_product(vendor: Vendor, device_id: u32) -> Self {
        let mut facts = Self::new(vendor);
        if let Some(product) = vendor.info().product(device_id) {
            facts.gpu.model = Some(product.name.to_owned());
            facts.gpu.arch = Some(product.arch.to_owned());
            facts.gpu.host_gbps = product.host_gbps;
        }
        facts
    }
}

/// What a source says of the connection from one GPU to another.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Claim {
    pub kind: LinkKind,
    /// `None` where the source cannot tell a wire from a route.
    pub direct: Option<bool>,
    pub width: Option<u32>,
    pub gbps: Option<f64>,
    /// For PCIe, how far apart they are.
    pub level: Option<Distance>,
    /// Whether it only stands in until a source shows the fabric.
    pub provisional: bool,
}

impl Claim {
    /// The kind is all that is known.
    pub const fn of(kind: LinkKind) -> Self {
        Self { kind, direct: None, width: None, gbps: None, level: None, provisional: false }
    }

    pub const ROUTED: Self = Self { direct: Some(false), ..Self::of(LinkKind::Xgmi) };

    pub const PCIE_FOR_NOW: Self = Self { provisional: true, ..Self::of(LinkKind::Pcie) };

    /// Direct links, side by side.
    pub const fn wired(kind: LinkKind, width: Option<u32>) -> Self {
        Self { direct: Some(true), width, ..Self::of(kind) }
    }

    pub const fn pcie(level: Distance) -> Self {
        Self { level: Some(level), ..Self::of(LinkKind::Pcie) }
    }

    /// Direct XGMI as AMD's driver gives it: the MB/s of one link and of all. Zero is unknown.
    pub fn xgmi_between(least: u64, most: u64) -> Self {
        let width = most.checked_div(least).and_then(|width| u32::try_from(width).ok());
        let width = width.filter(|width| (1..=limits::LINK_WIDTH).contains(width));
        Self::wired(LinkKind::Xgmi, width).at_mbps(most)
    }

    /// Whether it may be direct XGMI of any width.
    pub fn is_unmeasured_xgmi(self) -> bool {
        (self.kind, self.width, self.gbps) == (LinkKind::Xgmi, None, None)
            && self.direct != Some(false)
    }

    /// This claim with a total rate in MB/s, unless that is zero.
    pub fn at_mbps(self, mbps: u64) -> Self {
        Self { gbps: (mbps > 0).then_some(mbps as f64 / 1000.0), ..self }
    }
}

impl Facts {
    /// A node with these GPUs, in the runtime's order, and nothing known of their links.
    pub fn new(gpus: Vec<GpuFacts>) -> Result<Self, Error> {
        Self::check_count(gpus.len())?;
        Ok(Self { claims: vec![None; gpus.len() * gpus.len()], gpus, ..Self::default() })
    }

    /// Refuses too many GPUs. A reader calls this as it finds them.
    pub fn check_count(gpus: usize) -> Result<(), Error> {
        if gpus > limits::GPUS { Err(Error::too_many("GPUs", limits::GPUS)) } else { Ok(()) }
    }

    pub fn claim(&self, from: usize, to: usize) -> Option<Claim> {
        self.claims[from * self.gpus.len() + to]
    }

    pub fn set(&mut self, from: usize, to: usize, claim: Option<Claim>) {
        self.claims[from * self.gpus.len() + to] = claim;
    }

    pub fn set_both(&mut self, a: usize, b: usize, claim: Option<Claim>) {
        self.set(a, b, claim);
        self.set(b, a, claim);
    }

    /// Gives each direction of a pair this claim, unless it has one.
    pub fn default_to(&mut self, a: usize, b: usize, claim: Claim) {
        self.set(a, b, self.claim(a, b).or(Some(claim)));
        self.set(b, a, self.claim(b, a).or(Some(claim)));
    }

    /// The NUMA node with this id, added if it is new.
    pub fn numa_node(&mut self, id: u32) -> Result<&mut NumaNode, Error> {
        let at = match self.numa.binary_search_by_key(&id, |node| node.id) {
            Ok(at) => at,
            Err(_) if self.numa.len() == limits::NUMA_NODES => {
                return Err(Error::too_many("NUMA nodes", limits::NUMA_NODES));
            }
            Err(at) => {
                self.numa.insert(at, NumaNode::numbered(id));
                at
            }
        };
        Ok(&mut self.numa[at])
    }

    /// The CPUs of a NUMA node, if they are known.
    pub fn numa_cpus(&self, id: Option<u32>) -> Option<&IdSet> {
        let at = self.numa.binary_search_by_key(&id?, |node| node.id).ok()?;
        Some(&self.numa[at].cpus).filter(|cpus| !cpus.is_empty())
    }

    /// Adds a remark for the user, once.
    pub fn note(&mut self, note: impl Into<String>) {
        let note = note.into();
        if !self.notes.contains(&note) {
            self.notes.push(note);
        }
    }

    /// Says which GPUs are hidden, if any are.
    pub fn note_hidden(&mut self) {
        let hidden: IdSet =
            (0..).zip(&self.gpus).filter(|(_, facts)| facts.gpu.hidden).map(|(at, _)| at).collect();
        if !hidden.is_empty() {
            self.note(format!(
                "GPUs {hidden} are hidden by a device cgroup, so little is known of them; read the node outside a job"
            ));
        }
    }

    /// A hidden GPU's links are taken to be what the other ends say.
    pub fn speak_for_hidden(&mut self) {
        for (a, b) in pairs(self.gpus.len()) {
            if self.gpus[a].gpu.hidden || self.gpus[b].gpu.hidden {
                self.set_both(a, b, self.claim(a, b).or(self.claim(b, a)));
            }
        }
        self.note_hidden();
    }

    /// A UUID that several partitions share selects none of them, so it is no name.
    pub fn drop_shared_uuids(&mut self) {
        let uuids: Vec<Option<String>> =
            self.gpus.iter().map(|facts| facts.gpu.uuid.clone()).collect();
        for facts in &mut self.gpus {
            if uuids.iter().filter(|uuid| **uuid == facts.gpu.uuid).count() > 1 {
                facts.gpu.uuid = None;
            }
        }
    }

    /// Joins the GPUs that have links to NVSwitches, each pair at the lesser of their totals.
    pub fn join_by_switches(&mut self, uplinks: &[Option<Claim>]) {
        for (a, b) in pairs(self.gpus.len()) {
            if let (Some(x), Some(y)) = (uplinks[a], uplinks[b]) {
                let lesser = if (x.gbps, x.width) <= (y.gbps, y.width) { x } else { y };
                self.set_both(a, b, Some(lesser));
            }
        }
    }

    /// Gives the two GCDs of an MI250 card their links, until a source counts them.
    pub fn join_card(&mut self, a: usize, b: usize) {
        let is_open = |claim: Option<Claim>| claim.is_none_or(Claim::is_unmeasured_xgmi);
        if is_open(self.claim(a, b)) && is_open(self.claim(b, a)) {
            let links = Claim::wired(LinkKind::Xgmi, Some(vendor::LINKS_IN_CARD));
            self.set_both(a, b, Some(Claim { provisional: true, ..links }));
        }
    }

    /// For a source that lists only wires: GPUs that XGMI joins through others get a route.
    pub fn route_within_hives(&mut self) {
        let count = self.gpus.len();
        let xgmi = |a, b| self.claim(a, b).is_some_and(|claim| claim.kind == LinkKind::Xgmi);
        let hive = groups(count, |a, b| xgmi(a, b) && xgmi(b, a));
        for (a, b) in pairs(count).flat_map(|(a, b)| [(a, b), (b, a)]) {
            if hive[a] == hive[b] && self.claim(a, b).is_none() {
                self.set(a, b, Some(Claim::ROUTED));
            }
        }
    }
}

/// Every pair of numbers below `count` once, the lower first.
pub fn pairs(count: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..count).flat_map(move |a| (a + 1..count).map(move |b| (a, b)))
}

/// For each number below `count`, the lowest that `joined` connects it to, directly or not.
pub fn groups(count: usize, joined: impl Fn(usize, usize) -> bool) -> Vec<usize> {
    let mut group: Vec<usize> = (0..count).collect();
    for (a, b) in pairs(count) {
        if group[a] != group[b] && joined(a, b) {
            let (low, high) = (group[a].min(group[b]), group[a].max(group[b]));
            group.iter_mut().filter(|id| **id == high).for_each(|id| *id = low);
        }
    }
    group
}
