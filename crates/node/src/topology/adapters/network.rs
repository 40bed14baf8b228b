//! The ports of a node that can carry a job's traffic, and the nearest of them for each GPU.
//!
//! The nodes of a job never talk, so each goes by a rule that gives like nodes the same fabric.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use strum::EnumCount;

use super::{Adapter, AdapterKind, Fabric, Port, PortState};
use crate::topology::{Distance, Gpu, GpuIndex};

/// A port with less than this share of the rate of an equally near one is passed over.
const SLOW_SHARE: f64 = 0.75;

/// A port that a GPU may use.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Candidate {
    /// The adapter's place among the node's.
    pub adapter: usize,
    /// Port 1, with nothing else known, if no source records the adapter's ports.
    pub port: Port,
    /// `None` if a snapshot names the adapter for the GPU and says no more.
    pub distance: Option<Distance>,
}

/// The ports that can carry a job's traffic. They are not down, lie on the fabric that has the most
/// bandwidth, and have at least half of its usual rate. On a node without a fabric, they are those
/// of its plain interfaces.
pub struct JobNetwork<'a> {
    adapters: &'a [Adapter],
    /// Each with its adapter's place.
    ports: Vec<(usize, Port)>,
    /// The allowed ports that are not down, on any network. A snapshot may name one for a GPU.
    working: Vec<(usize, Port)>,
    /// Whether the ports that are down would make another fabric the best. The job's other nodes
    /// may then have chosen either, so no port is sure to reach them, and there is no candidate.
    pub is_in_doubt: bool,
}

impl<'a> JobNetwork<'a> {
    pub(super) fn new(adapters: &'a [Adapter], allowed: impl Fn(&Adapter, &Port) -> bool) -> Self {
        let unrecorded = [Port::numbered(1)];
        let mut working = Vec::new();
        for (at, adapter) in adapters.iter().enumerate() {
            let ports = if adapter.ports.is_empty() { &unrecorded } else { &adapter.ports[..] };
            if adapter.kind != AdapterKind::Management {
                let own = ports.iter().filter(|port| allowed(adapter, port));
                working.extend(own.map(|port| (at, *port)));
            }
        }
        let has_fabric = working.iter().any(|(at, _)| adapters[*at].is_on_fabric());
        let is_down = |(_, port): &mut (usize, Port)| port.state == Some(PortState::Down);
        let down: Vec<_> = working.extract_if(.., is_down).collect();
        let is_in_doubt = best_fabric(adapters, &working)
            != best_fabric(adapters, &mended(adapters, &working, &down));
        let ports = match has_fabric {
            true if is_in_doubt => Vec::new(),
            true => on_best_fabric(adapters, &working),
            false => working.clone(),
        };
        Self { adapters, ports, working, is_in_doubt }
    }

    pub fn fabric(&self) -> Option<Fabric> {
        best_fabric(self.adapters, &self.ports)
    }

    /// The ports that serve a GPU equally well, in the adapters' order: the nearest or, if a
    /// snapshot names another adapter of the fabric for the GPU, that adapter's.
    pub fn candidates(&self, gpu: &Gpu) -> Vec<Candidate> {
        let is_named =
            |port: &Candidate| Some(&self.adapters[port.adapter].name) == gpu.nic.as_ref();
        let usable = self.fast_enough(&self.ports, gpu.index);
        let named: Vec<Candidate> = usable.iter().copied().filter(is_named).collect();
        let ports = self.nearest(usable);
        if named.is_empty() || ports.iter().any(is_named) { ports } else { named }
    }

    /// Those of some ports that are not much slower than one that is as near to the GPU.
    fn fast_enough(&self, ports: &[(usize, Port)], gpu: GpuIndex) -> Vec<Candidate> {
        let seen = |&(adapter, port): &(usize, Port)| Candidate {
            adapter,
            port,
            distance: self.adapters[adapter].distance(gpu),
        };
        let rated = |it: &Candidate| Some((it.distance? as usize, it.port.mbits?));
        let mut fastest = [0; Distance::COUNT];
        for (distance, mbits) in self.ports.iter().map(seen).filter_map(|it| rated(&it)) {
            fastest[distance] = fastest[distance].max(mbits);
        }
        let keeps_up = |(distance, mbits): (usize, u32)| {
            f64::from(mbits) >= SLOW_SHARE * f64::from(fastest[distance])
        };
        ports.iter().map(seen).filter(|it| rated(it).is_none_or(keeps_up)).collect()
    }

    /// The nearest of some ports. A plain interface in a narrow slot only serves to manage the node.
    fn nearest(&self, mut ports: Vec<Candidate>) -> Vec<Candidate> {
        ports.retain(|port| port.distance.is_some());
        let adapter = |port: &Candidate| &self.adapters[port.adapter];
        let plain = ports.iter().map(adapter).filter(|adapter| !adapter.is_on_fabric());
        if let Some(best) = plain.filter_map(|adapter| adapter.slot_gbps).reduce(f64::max) {
            ports.retain(|port| adapter(port).slot_gbps.is_some_and(|gbps| gbps >= best / 2.0));
        }
        let least = ports.iter().map(|port| port.distance).min();
        ports.retain(|port| Some(port.distance) == least);
        ports
    }

    fn nearest_to(&self, gpu: GpuIndex) -> Vec<Candidate> {
        self.nearest(self.fast_enough(&self.ports, gpu))
    }
}

/// The fabric whose ports have the most bandwidth.
fn best_fabric(adapters: &[Adapter], ports: &[(usize, Port)]) -> Option<Fabric> {
    let fabric = |(at, port): &(usize, Port)| adapters[*at].fabric(port);
    // A rate that no source records must not count against its fabric.
    let rates = ports.iter().filter(|it| fabric(it).is_some()).filter_map(|(_, port)| port.mbits);
    let fastest = rates.max().unwrap_or(1);
    heaviest(ports.iter().filter_map(|it| Some((fabric(it)?, it.1.mbits.unwrap_or(fastest)))))
}

/// The working ports, and those that are down at the best rate of their fabric, if it has any.
fn mended(
    adapters: &[Adapter],
    working: &[(usize, Port)],
    down: &[(usize, Port)],
) -> Vec<(usize, Port)> {
    let fabric = |(at, port): &(usize, Port)| adapters[*at].fabric(port);
    let mend = |lost: &(usize, Port)| {
        let like = working.iter().filter(|it| fabric(it) == fabric(lost));
        Some((lost.0, Port { mbits: like.map(|(_, port)| port.mbits).max()?, ..lost.1 }))
    };
    working.iter().copied().chain(down.iter().filter_map(mend)).collect()
}

/// The ports on the best fabric, but for those that are too slow to be part of its main network.
fn on_best_fabric(adapters: &[Adapter], ports: &[(usize, Port)]) -> Vec<(usize, Port)> {
    let fabric = |(at, port): &(usize, Port)| adapters[*at].fabric(port);
    let best = best_fabric(adapters, ports);
    let on_best = || ports.iter().filter(|it| best.is_some() && fabric(it) == best);
    let rates = on_best().filter_map(|(_, port)| port.mbits);
    let usual = heaviest(rates.map(|mbits| (Reverse(mbits), mbits))).map_or(0, |rate| rate.0);
    on_best()
        .filter(|(_, port)| port.mbits.is_none_or(|mbits| mbits >= usual / 2))
        .copied()
        .collect()
}

/// The key whose rates add up to the most, and of several such the least.
fn heaviest<K: Ord>(rates: impl Iterator<Item = (K, u32)>) -> Option<K> {
    let mut totals: BTreeMap<K, u64> = BTreeMap::new();
    rates.for_each(|(key, mbits)| *totals.entry(key).or_default() += u64::from(mbits));
    totals.into_iter().min_by_key(|(_, total)| Reverse(*total)).map(|(key, _)| key)
}

/// Whether the rule would give a GPU the adapter that it names, which is then no fact of its own.
pub(in crate::topology) fn follows_from_rule(
    adapters: &[Adapter],
    gpu: GpuIndex,
    name: &str,
) -> bool {
    let ports = JobNetwork::new(adapters, |_, _| true).nearest_to(gpu);
    ports.iter().any(|port| adapters[port.adapter].name == name)
}

/// Sets each [`Gpu::nic`] to the least used of the GPU's candidates. A name that a source gave
/// stays unless its adapter has no usable port. Partitions get their package's adapter.
pub(in crate::topology) fn assign(adapters: &[Adapter], gpus: &mut [Gpu]) {
    let network = JobNetwork::new(adapters, |_, _| true);
    let mut users = vec![0; adapters.len()];
    for at in 0..gpus.len() {
        let (earlier, rest) = gpus.split_at_mut(at);
        let gpu = &mut rest[0];
        let find = |ports: &[Candidate], nic: &Option<String>| {
            let mut places = ports.iter().map(|port| port.adapter);
            places.find(|adapter| Some(&adapters[*adapter].name) == nic.as_ref())
        };
        let sibling = earlier.iter().find(|other| gpu.pci.is_some() && other.pci == gpu.pci);
        let usable = network.fast_enough(&network.working, gpu.index);
        let chosen = find(&usable, &gpu.nic).or_else(|| {
            let ports = network.nearest_to(gpu.index);
            let least_used = ports.iter().map(|port| port.adapter).min_by_key(|at| users[*at]);
            sibling.and_then(|sibling| find(&ports, &sibling.nic)).or(least_used)
        });
        if let (Some(adapter), None) = (chosen, sibling) {
            users[adapter] += 1;
        }
        gpu.nic = chosen.map(|adapter| adapters[adapter].name.clone());
    }
}
