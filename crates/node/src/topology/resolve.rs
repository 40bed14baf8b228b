//! From what the sources say to a complete node: every pair gets a bandwidth, and what had to be
//! assumed gets a note.

use super::adapters::{self, Adapter};
use super::facts::{Claim, Facts, GpuFacts, groups, pairs};
use super::pcie::{self, Distance};
use super::routes::{self, ROUTED_SHARE, is_routed, tidy};
use super::{Error, Gpu, GpuIndex, Link, LinkKind, Topology, limits, link_rates, vendor};
use crate::idset::IdSet;

const PACKAGE: Link = Link { kind: LinkKind::Package, direct: true, gbps: 2000.0, width: None };
/// Low but not zero, so that a pair nobody recorded is the last choice and never a free one.
const UNKNOWN: Link = Link { kind: LinkKind::Unknown, direct: false, gbps: 1.0, width: None };
const UNKNOWN_SLOT_GBPS: f64 = 16.0;

const NO_WIDTHS: &str = "the source has no real XGMI link widths, so direct links count as equal, \
    but for those within an MI250 card; add a KFD tree, an RCCL file or the output of rocm-smi --shownodesbw";
const NO_LINKS: &str = "no link is recorded for some pairs of GPUs, so they count as 1 GB/s";
const NO_FABRIC: &str = "the source records only the PCI tree; if the GPUs have NVLink or XGMI, add a \
    source that shows it, such as the output of nvidia-smi topo -m or amd-smi topology";
const NO_NUMA: &str = "the NUMA node of some GPUs is not recorded";
const NO_CPUS: &str = "no CPU lists are recorded for some GPUs, so a task's CPUs cannot guide the \
    choice; add the output of lstopo --of xml";
/// The notes on what is missing. A further source may put an end to them.
const GAPS: [&str; 5] = [NO_WIDTHS, NO_LINKS, NO_FABRIC, NO_NUMA, NO_CPUS];

pub(super) const CUT_CPU_LISTS: &str =
    "nvidia-smi cuts long CPU lists short, and seems to have here, so they count as unknown";
pub(super) const NUMA_RANGE: &str =
    "nvidia-smi names several NUMA nodes for some GPUs, so the nearest is unknown";
pub(super) const IDLE_LINKS: &str = "hwloc records a PCIe link's present rate, and some GPUs' links \
    seem to have been idle, so their rates count as unknown";
pub(super) const NO_CLASSES: &str = "no GPU is found, since the file gives no class for its PCI \
    devices; have NCCL complete it, with NCCL_TOPO_DUMP_FILE";
pub(super) const NO_GPUS: &str =
    "no GPU is found, since the file has no <gpu> and no PCI device of a GPU's class";

/// Whether a note tells of something missing. A stored snapshot may word the cure differently.
pub(super) fn is_gap(note: &str) -> bool {
    GAPS.iter().any(|gap| note.split(',').next() == gap.split(',').next())
}

impl Facts {
    /// The complete node.
    pub fn resolve(mut self) -> Result<Topology, Error> {
        self.locate_gpus()?;
        self.find_cards();
        let links = self.links();
        self.note_gaps(&links);
        self.list_adapters()?;
        for sets in [&mut self.cores, &mut self.l3_caches] {
            sets.retain(|cpus| !cpus.is_empty());
            sets.sort_by_key(IdSet::first);
            sets.dedup();
        }
        let gpus = self.gpus.into_iter().enumerate().map(|(index, facts)| Gpu {
            index: GpuIndex(index),
            host_gbps: facts.gpu.host_gbps.or(facts.slot_gbps).map(tidy),
            ..facts.gpu
        });
        let mut gpus: Vec<Gpu> = gpus.collect();
        adapters::assign(&self.adapters, &mut gpus);
        Ok(Topology {
            numa: self.numa,
            cores: self.cores,
            l3_caches: self.l3_caches,
            slow_cpus: self.slow_cpus,
            gpus,
            adapters: self.adapters,
            links,
            notes: self.notes,
        })
    }

    /// Adds the adapters that only a GPU names, and puts all in order.
    fn list_adapters(&mut self) -> Result<(), Error> {
        for name in self.gpus.iter().filter_map(|facts| facts.gpu.nic.as_ref()) {
            if !self.adapters.iter().any(|adapter| adapter.name == *name) {
                self.adapters.push(Adapter::named(name));
            }
        }
        if self.adapters.len() > limits::NICS {
            return Err(Error::too_many("network adapters", limits::NICS));
        }
        for adapter in &mut self.adapters {
            adapter.distances.resize(self.gpus.len(), None);
            adapter.slot_gbps = adapter.slot_gbps.map(tidy);
        }
        self.adapters.sort_by(|a, b| (a.name.len(), &a.name).cmp(&(b.name.len(), &b.name)));
        Ok(())
    }

    /// Works out each GPU's NUMA node from its CPUs, or its CPUs from its NUMA node.
    fn locate_gpus(&mut self) -> Result<(), Error> {
        if self.cpu_lists_are_numa_nodes && self.numa.is_empty() {
            let mut lists: Vec<IdSet> =
                self.gpus.iter().map(|facts| facts.gpu.cpus.clone()).collect();
            lists.retain(|cpus| !cpus.is_empty());
            lists.sort_by_key(|cpus| (cpus.first(), cpus.clone()));
            lists.dedup();
            for (id, cpus) in (0..).zip(lists) {
                self.numa_node(id)?.cpus = cpus;
            }
        }
        for at in 0..self.gpus.len() {
            let gpu = &self.gpus[at].gpu;
            let holder = || {
                self.numa.iter().find(|node| !gpu.cpus.is_empty() && gpu.cpus.is_subset(&node.cpus))
            };
            let Some(id) = gpu.numa.or_else(|| holder().map(|node| node.id)) else { continue };
            if gpu.cpus.is_empty() {
                self.gpus[at].gpu.cpus = self.numa_node(id)?.cpus.clone();
            } else {
                self.numa_node(id)?;
            }
            self.gpus[at].gpu.numa = Some(id);
        }
        Ok(())
    }

    /// Widens the link between the two GCDs of each MI250 card, if the sources give it no width.
    ///
    /// A card's GCDs follow one another on the bus and share a NUMA node. That pairs them only if
    /// none is missing, which is certain only for a whole board.
    fn find_cards(&mut self) {
        const BOARD: usize = 8;
        let count = self.gpus.len();
        let is_gcd = |facts: &GpuFacts| vendor::is_half_card(&facts.gpu) && facts.gpu.pci.is_some();
        if !count.is_multiple_of(BOARD) || !self.gpus.iter().all(is_gcd) {
            return;
        }
        let mut by_address: Vec<usize> = (0..count).collect();
        by_address.sort_by_key(|gpu| self.gpus[*gpu].gpu.pci);
        let (cards, _) = by_address.as_chunks::<2>();
        if cards.iter().all(|&[a, b]| self.gpus[a].gpu.numa == self.gpus[b].gpu.numa) {
            cards.iter().for_each(|&[a, b]| self.join_card(a, b));
        }
    }

    /// The full matrix.
    fn links(&mut self) -> Vec<Link> {
        let count = self.gpus.len();
        self.agree_on_directions();
        self.share_within_packages();
        let mut links = vec![PACKAGE; count * count];
        for (a, b) in pairs(count) {
            let link = self.link(a, b, self.claim(a, b));
            (links[a * count + b], links[b * count + a]) = (link, link);
        }
        let open = |&(a, b): &(usize, usize)| {
            is_routed(&links[a * count + b])
                && self.claim(a, b).is_some_and(|claim| claim.gbps.is_none())
        };
        let unrated: Vec<(usize, usize)> = pairs(count).filter(open).collect();
        if !unrated.is_empty() {
            let widest = routes::widest_paths(&links, count);
            for (a, b) in unrated {
                // The GPUs on the way may be hidden or left out. The route is then one link wide.
                let known = Some(widest[a * count + b]).filter(|gbps| *gbps > 0.0);
                let gbps = tidy(ROUTED_SHARE * known.unwrap_or(links[a * count + b].gbps));
                (links[a * count + b].gbps, links[b * count + a].gbps) = (gbps, gbps);
            }
        }
        links
    }

    /// Where the two directions of a pair differ, both become the worse.
    fn agree_on_directions(&mut self) {
        let mut uneven = Vec::new();
        for (a, b) in pairs(self.gpus.len()) {
            let (there, back) = (self.claim(a, b), self.claim(b, a));
            if there != back {
                let worth = |claim| {
                    let link = self.link(a, b, claim);
                    (link.direct, link.gbps)
                };
                if worth(there) != worth(back) {
                    uneven.push(format!("{a}-{b}"));
                }
                self.set_both(a, b, if worth(there) <= worth(back) { there } else { back });
            }
        }
        if !uneven.is_empty() {
            const SHOWN: usize = 8;
            let more = if uneven.len() > SHOWN { ", ..." } else { "" };
            uneven.truncate(SHOWN);
            self.note(format!(
                "some links are recorded one way only, or differently each way, so the worse \
                 direction counts: GPUs {}{more}",
                uneven.join(", ")
            ));
        }
    }

    /// Partitions of one package are a package pair, and those of two have the packages' link.
    fn share_within_packages(&mut self) {
        let count = self.gpus.len();
        if pairs(count).all(|(a, b)| self.claim(a, b).is_some()) {
            return;
        }
        let package = groups(count, |a, b| {
            let said = self.claim(a, b).is_some_and(|claim| claim.kind == LinkKind::Package);
            said || self.share_address(a, b)
        });
        let slot =
            |a: usize, b: usize| package[a].min(package[b]) * count + package[a].max(package[b]);
        let mut between = vec![None; count * count];
        for (a, b) in pairs(count) {
            let own = (package[a] == package[b]).then_some(Claim::of(LinkKind::Package));
            between[slot(a, b)] = between[slot(a, b)].or(own).or(self.claim(a, b));
        }
        for (a, b) in pairs(count) {
            self.set_both(a, b, self.claim(a, b).or(between[slot(a, b)]));
        }
    }

    fn share_address(&self, a: usize, b: usize) -> bool {
        self.gpus[a].gpu.pci.is_some() && self.gpus[a].gpu.pci == self.gpus[b].gpu.pci
    }

    /// The link that a claim stands for. A route without a rate is left at that of one link.
    fn link(&self, a: usize, b: usize, claim: Option<Claim>) -> Link {
        let (x, y) = (&self.gpus[a], &self.gpus[b]);
        let in_tree = x.place.is_some() && y.place.is_some();
        let Some(mut claim) = claim.or(in_tree.then_some(Claim::of(LinkKind::Pcie))) else {
            return UNKNOWN;
        };
        // Some sources call the way between two partitions XGMI. Only a rate of its own stands.
        if claim.gbps.is_none() && self.share_address(a, b) {
            claim = Claim::of(LinkKind::Package);
        }
        let kind = claim.kind;
        let gbps = claim.gbps.unwrap_or_else(|| match kind {
            LinkKind::Package => PACKAGE.gbps,
            LinkKind::Unknown => UNKNOWN.gbps,
            LinkKind::Xgmi | LinkKind::Nvlink | LinkKind::Nvswitch => {
                let one =
                    link_rates::link_gbps(kind, &x.gpu).min(link_rates::link_gbps(kind, &y.gpu));
                one * f64::from(claim.width.unwrap_or(1))
            }
            LinkKind::Pcie => {
                let by_tree = Distance::between(
                    (x.place.as_ref(), x.gpu.numa),
                    (y.place.as_ref(), y.gpu.numa),
                );
                let slot = pcie::slower(x.slot_gbps, y.slot_gbps).unwrap_or(UNKNOWN_SLOT_GBPS);
                slot * claim.level.unwrap_or(by_tree).share()
            }
        });
        let direct = claim.direct.unwrap_or(!matches!(kind, LinkKind::Pcie | LinkKind::Unknown));
        Link { kind, direct, gbps: tidy(gbps), width: claim.width }
    }

    fn note_gaps(&mut self, links: &[Link]) {
        let count = self.gpus.len();
        let visible = |gpu: usize| !self.gpus[gpu].gpu.hidden;
        let (mut no_widths, mut no_links, mut no_fabric) = (false, false, false);
        for (a, b) in pairs(count).filter(|(a, b)| visible(*a) && visible(*b)) {
            match (links[a * count + b].kind, self.claim(a, b)) {
                (LinkKind::Xgmi, Some(claim)) => no_widths |= claim.direct.is_none(),
                (LinkKind::Unknown, None) => no_links = true,
                (LinkKind::Pcie, None) => {
                    no_fabric |= self.gpus[a].gpu.vendor == self.gpus[b].gpu.vendor
                }
                _ => {}
            }
        }
        let gpus = || self.gpus.iter().map(|facts| &facts.gpu).filter(|gpu| !gpu.hidden);
        let no_numa = gpus().any(|gpu| gpu.numa.is_none() && gpu.cpus.is_empty());
        let no_cpus = gpus().any(|gpu| gpu.cpus.is_empty());
        for (gap, note) in [no_widths, no_links, no_fabric, no_numa, no_cpus].into_iter().zip(GAPS)
        {
            if gap {
                self.note(note);
            }
        }
    }
}
