//! Joining sources: a later one fills what the earlier ones lack.

use super::adapters::{self, Adapter};
use super::facts::{Claim, Facts, GpuFacts, pairs};
use super::resolve::{self, CUT_CPU_LISTS, IDLE_LINKS, NO_CLASSES, NO_GPUS, NUMA_RANGE};
use super::{Distance, Error, GpuIndex, LinkKind, PciAddress};
use crate::idset::IdSet;

/// One GPU of the merged node: its position in the earlier facts and in the later.
type Row = (Option<usize>, Option<usize>);

impl Facts {
    /// These facts, with their gaps filled from `later`.
    pub fn merge(mut self, mut later: Self) -> Result<Self, Error> {
        self.forget_derived();
        later.forget_derived();
        let (rows, by_index) = match_gpus(&self, &later)?;
        let gpus = rows.iter().filter_map(|row| match *row {
            (Some(first), Some(second)) => {
                let alone = |side: fn(&Row) -> Option<usize>| {
                    rows.iter().filter(|other| side(other) == side(row)).count() == 1
                };
                let same_device =
                    alone(|row| row.1) && partitions(&self, first) == partitions(&later, second);
                let mut more = later.gpus[second].clone();
                if self.adapters.iter().any(|adapter| adapter.distance(GpuIndex(first)).is_some()) {
                    more.gpu.nic = None;
                }
                Some(fill_gpu(self.gpus[first].clone(), more, same_device || by_index))
            }
            (first, second) => {
                first.map(|at| &self.gpus[at]).or(second.map(|at| &later.gpus[at])).cloned()
            }
        });
        let mut merged = Self::new(gpus.collect())?;
        for (a, b) in pairs(rows.len()).flat_map(|(a, b)| [(a, b), (b, a)]) {
            let said =
                |facts: &Self, from: Option<usize>, to: Option<usize>| facts.claim(from?, to?);
            let claims = (said(&self, rows[a].0, rows[b].0), said(&later, rows[a].1, rows[b].1));
            merged.set(a, b, fill_claim(claims.0, claims.1));
        }

        let one_sided = by_index && has_addresses(&self) != has_addresses(&later);
        merged.adapters = merge_adapters(self.adapters, later.adapters, &rows);
        merged.adapter_hints = merge_adapters(self.adapter_hints, later.adapter_hints, &rows);
        merged.numa = self.numa;
        for node in later.numa {
            let known = merged.numa_node(node.id)?;
            // A tool that ran inside a job, or shortens its lists, shows only some of the CPUs.
            if known.cpus.is_subset(&node.cpus) {
                known.cpus = node.cpus;
            }
            known.socket = known.socket.or(node.socket);
            known.memory_only = (known.memory_only || node.memory_only) && known.cpus.is_empty();
            known.memoryless |= node.memoryless;
            known.nearest_memory = known.nearest_memory.or(node.nearest_memory);
        }
        merged.slow_cpus = self.slow_cpus.union(&later.slow_cpus);
        merged.cores = if self.cores.is_empty() { later.cores } else { self.cores };
        merged.l3_caches = if self.l3_caches.is_empty() { later.l3_caches } else { self.l3_caches };
        merged.cpu_lists_are_numa_nodes =
            self.cpu_lists_are_numa_nodes || later.cpu_lists_are_numa_nodes;
        self.notes.into_iter().chain(later.notes).for_each(|note| merged.note(note));
        merged.follow_hints();
        merged.drop_settled_doubts();
        if one_sided {
            merged.note("a source has no PCI addresses, so its GPUs are matched by their numbers");
        }
        Ok(merged)
    }

    /// A virtual machine shows all devices on one bus, and near all CPUs. Whatever the order of the
    /// sources, one that knows their real places wins.
    fn follow_hints(&mut self) {
        let all: IdSet = self.numa.iter().flat_map(|node| node.cpus.iter()).collect();
        for at in 0..self.gpus.len() {
            let gpu = &self.gpus[at].gpu;
            if gpu.cpus == all && self.numa_cpus(gpu.numa).is_some() {
                self.gpus[at].gpu.cpus = IdSet::new();
            }
        }
        for hint in &self.adapter_hints {
            for adapter in self.adapters.iter_mut().filter(|adapter| adapter.pci == hint.pci) {
                adapter.numa = hint.numa.or(adapter.numa);
                for (known, hinted) in adapter.distances.iter_mut().zip(&hint.distances) {
                    *known = hinted.or(*known);
                }
            }
        }
    }

    /// Drops the notes on what one source got wrong, where another has since supplied it.
    fn drop_settled_doubts(&mut self) {
        let has_cpus = |facts: &GpuFacts| {
            !facts.gpu.cpus.is_empty() || self.numa_cpus(facts.gpu.numa).is_some()
        };
        let settled = [
            (CUT_CPU_LISTS, self.gpus.iter().all(has_cpus)),
            (NUMA_RANGE, self.gpus.iter().all(|facts| facts.gpu.numa.is_some())),
            (IDLE_LINKS, self.gpus.iter().all(|facts| facts.slot_gbps.is_some())),
            (NO_CLASSES, !self.gpus.is_empty()),
            (NO_GPUS, !self.gpus.is_empty()),
        ];
        self.notes.retain(|note| !settled.contains(&(note, true)));
    }

    /// Drops what only stood in for missing facts, so that another source can do better.
    fn forget_derived(&mut self) {
        self.notes.retain(|note| !resolve::is_gap(note));
        for at in 0..self.gpus.len() {
            let gpu = &self.gpus[at].gpu;
            if self.numa_cpus(gpu.numa) == Some(&gpu.cpus) {
                self.gpus[at].gpu.cpus = Default::default();
            }
            let nic = &mut self.gpus[at].gpu.nic;
            nic.take_if(|name| adapters::follows_from_rule(&self.adapters, GpuIndex(at), name));
        }
    }
}

/// The adapters of both sources, with their distances to the GPUs of the merged node.
fn merge_adapters(mut merged: Vec<Adapter>, later: Vec<Adapter>, rows: &[Row]) -> Vec<Adapter> {
    let renumber = |adapter: &Adapter, side: fn(&Row) -> Option<usize>| -> Vec<_> {
        rows.iter().map(|row| adapter.distance(GpuIndex(side(row)?))).collect()
    };
    for adapter in &mut merged {
        adapter.distances = renumber(adapter, |row| row.0);
    }
    let earlier = merged.len();
    for adapter in &later {
        // Sources may name one adapter differently, as hsn0 and cxi0, and NCCL lists all functions
        // of a card at the first one's address.
        let at_address = |other: &&Adapter| other.pci.is_some() && other.pci == adapter.pci;
        let known = &merged[..earlier];
        let mut same = known.iter().position(|other| {
            other.name == adapter.name || other.cxi.is_some() && other.cxi == adapter.cxi
        });
        if same.is_none()
            && [known, &later].iter().all(|all| all.iter().filter(at_address).count() == 1)
        {
            same = known.iter().position(|other| at_address(&other));
        }
        let distances = renumber(adapter, |row| row.1);
        match same {
            Some(at) => {
                let is_unplaced = merged[at].numa.is_none()
                    && adapter.numa.is_some()
                    && merged[at].distances.windows(2).all(|pair| pair[0] == pair[1])
                    && merged[at].distance(GpuIndex(0)) == Some(Distance::HostBridge);
                for (known, more) in merged[at].distances.iter_mut().zip(distances) {
                    *known = if is_unplaced { more.or(*known) } else { known.or(more) };
                }
                merged[at].fill(adapter.clone());
            }
            None => merged.push(Adapter { distances, ..adapter.clone() }),
        }
    }
    merged
}

fn has_addresses(facts: &Facts) -> bool {
    facts.gpus.iter().all(|facts| facts.gpu.pci.is_some())
}

/// The positions of the GPUs at an address.
fn at_address(facts: &Facts, pci: Option<PciAddress>) -> Vec<usize> {
    (0..facts.gpus.len()).filter(|at| facts.gpus[*at].gpu.pci == pci).collect()
}

fn partitions(facts: &Facts, gpu: usize) -> usize {
    at_address(facts, facts.gpus[gpu].gpu.pci).len()
}

/// The GPUs of the merged node, and whether they had to be matched by their numbers.
fn match_gpus(first: &Facts, later: &Facts) -> Result<(Vec<Row>, bool), Error> {
    let both_have_gpus = !first.gpus.is_empty() && !later.gpus.is_empty();
    if both_have_gpus && !(has_addresses(first) && has_addresses(later)) {
        return Ok((match_by_index(first, later)?, true));
    }
    let (forward, backward) = (counterparts(first, later), counterparts(later, first));
    // The source that shows the whole node gives the order. The other may be one job's view.
    match (forward.iter().position(Option::is_none), backward.iter().position(Option::is_none)) {
        (_, None) => Ok(((0..).map(Some).zip(forward).collect(), false)),
        (None, Some(_)) => Ok((backward.into_iter().zip((0..).map(Some)).collect(), false)),
        (Some(ours), Some(theirs)) => {
            let address = |facts: &Facts, at: usize| {
                facts.gpus[at].gpu.pci.map(|pci| pci.to_string()).unwrap_or_default()
            };
            Err(Error::new(format_args!(
                "not the node of the sources before it: it has a GPU at {}, which they lack, and none at {}",
                address(later, theirs),
                address(first, ours)
            )))
        }
    }
}

/// For each GPU of `ours`, the same partition in `theirs`, or else the first of its package.
fn counterparts(ours: &Facts, theirs: &Facts) -> Vec<Option<usize>> {
    let counterpart = |(at, facts): (usize, &GpuFacts)| {
        let nth = at_address(ours, facts.gpu.pci).partition_point(|other| *other < at);
        let candidates = at_address(theirs, facts.gpu.pci);
        candidates.get(nth).or(candidates.first()).copied()
    };
    ours.gpus.iter().enumerate().map(counterpart).collect()
}

fn match_by_index(first: &Facts, later: &Facts) -> Result<Vec<Row>, Error> {
    let refuse = |why: String| {
        Error::new(format_args!(
            "cannot be joined to the sources before it without PCI addresses: {why}"
        ))
    };
    if first.gpus.len() != later.gpus.len() {
        return Err(refuse(format!(
            "it has {} GPUs, and they have {}",
            later.gpus.len(),
            first.gpus.len()
        )));
    }
    fn differ<T: PartialEq>(a: Option<T>, b: Option<T>) -> bool {
        a.zip(b).is_some_and(|(a, b)| a != b)
    }
    for (at, (ours, theirs)) in first.gpus.iter().zip(&later.gpus).enumerate() {
        let (ours, theirs) = (&ours.gpu, &theirs.gpu);
        let conflicts = [
            (ours.vendor != theirs.vendor, "vendor"),
            (differ(ours.pci, theirs.pci), "address"),
            (differ(ours.numa, theirs.numa), "NUMA node"),
        ];
        if let Some((_, what)) = conflicts.iter().find(|(conflict, _)| *conflict) {
            return Err(refuse(format!("they disagree on the {what} of GPU {at}")));
        }
    }
    Ok((0..first.gpus.len()).map(|at| (Some(at), Some(at))).collect())
}

/// `same_device` is false if the sources divide the package differently.
fn fill_gpu(mut first: GpuFacts, later: GpuFacts, same_device: bool) -> GpuFacts {
    let (gpu, more) = (&mut first.gpu, later.gpu);
    let is_flat = first.place.as_ref().is_some_and(|place| place.switches.is_empty());
    if is_flat && gpu.numa.is_none() && more.numa.is_some() && later.place.is_some() {
        first.place = None;
    }
    if gpu.cpus.is_empty() && (gpu.numa.is_none() || more.numa.is_none() || gpu.numa == more.numa) {
        gpu.cpus = more.cpus;
    }
    if same_device {
        gpu.device = gpu.device.take().or(more.device);
        gpu.uuid = gpu.uuid.take().or(more.uuid);
    }
    gpu.pci = gpu.pci.or(more.pci);
    gpu.numa = gpu.numa.or(more.numa);
    gpu.model = gpu.model.take().or(more.model);
    gpu.arch = gpu.arch.take().or(more.arch);
    gpu.nic = gpu.nic.take().or(more.nic);
    gpu.host_gbps = gpu.host_gbps.or(more.host_gbps);
    gpu.hidden &= more.hidden;
    first.place = first.place.or(later.place);
    first.slot_gbps = first.slot_gbps.or(later.slot_gbps);
    first
}

fn fill_claim(first: Option<Claim>, later: Option<Claim>) -> Option<Claim> {
    let (Some(first), Some(later)) = (first, later) else { return first.or(later) };
    let agree =
        first.kind == later.kind && first.direct.is_none_or(|direct| later.direct == Some(direct));
    let same_width = first.width.is_none() || first.width == later.width;
    Some(match first.kind {
        LinkKind::Unknown => later,
        // A source without widths knows no better than a guess at one.
        LinkKind::Xgmi if first.provisional && later.is_unmeasured_xgmi() => first,
        _ if first.provisional => later,
        _ if agree => Claim {
            kind: first.kind,
            direct: first.direct.or(later.direct),
            width: first.width.or(later.width),
            // Another count of links has another rate.
            gbps: if same_width { first.gbps.or(later.gbps) } else { first.gbps },
            level: first.level.or(later.level),
            provisional: false,
        },
        _ => first,
    })
}
