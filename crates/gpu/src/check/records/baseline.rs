//! A healthy node as it was measured, tied to the identity of its GPUs.

use std::collections::{BTreeMap, HashMap};
use std::ops::Not;

use serde::{Deserialize, Serialize};
use topobind_node::sys::store::Record;
use topobind_node::topology::identity::Identity;
use topobind_node::topology::visibility::{package, partitions};
use topobind_node::topology::{GpuIndex, LinkKind, Topology};

use super::unfinished::between_packages;
use crate::check::evidence::Evidence;
use crate::check::reading::{PcieLink, PortReading};
use crate::check::report::rounded;
use crate::check::subject::{PortId, Route, Subject};

/// The stored form.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Baseline {
    gpus: Vec<Package>,
    rates: Vec<Rate<Identity>>,
    /// The network ports that were up.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    ports: Vec<Port>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Port {
    #[serde(flatten)]
    id: PortId,
    name: String,
    mbits: Option<u32>,
}

/// A port that should be up.
#[derive(Clone, Debug)]
pub struct ExpectedPort {
    /// Without it, the port goes by its name.
    pub id: Option<PortId>,
    pub name: String,
    pub mbits: Option<u32>,
}

impl ExpectedPort {
    pub fn is(&self, port: &PortReading) -> bool {
        self.id.map_or(self.name == port.name, |id| id == port.id)
    }
}

impl Record for Baseline {
    const FILE: &'static str = "baseline.json";
    const VERSION: u32 = 1;
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Package {
    #[serde(flatten)]
    pub identity: Identity,
    /// A partition has fewer compute units to copy with, so another mode has other rates.
    pub(super) partitions: usize,
    pub(super) model: Option<String>,
    /// Whether the node was read from its driver, not from files.
    pub discovered: bool,
    pub nvlinks: Option<u32>,
    /// Under load.
    pub pcie: Option<PcieLink>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rate<G = GpuIndex> {
    pub route: Route<G>,
    pub(super) executor: char,
    pub gbps: f64,
    /// What joined the two GPUs. `None` for a host link.
    pub kind: Option<LinkKind>,
    pub width: Option<u32>,
    /// Whether it was slower than like links, and an administrator accepted that.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub accepted: bool,
}

impl<G> Rate<G> {
    fn rename<H>(&self, name: impl Fn(&G) -> Option<H>) -> Option<Rate<H>> {
        let Self { executor, gbps, kind, width, accepted, .. } = *self;
        Some(Rate { route: self.route.rename(name)?, executor, gbps, kind, width, accepted })
    }
}

/// The part of a baseline that holds for the node as it is now, by the first GPU of each package.
#[derive(Clone, Debug, Default)]
pub struct ApplicableBaseline {
    pub packages: BTreeMap<GpuIndex, Package>,
    pub rates: BTreeMap<(Route, char), Rate>,
    pub ports: Vec<ExpectedPort>,
    /// The packages that the node has lost, if all the others are as they were.
    pub vanished: Vec<Identity>,
    /// Whether some of it is for other GPUs, or another partition mode.
    pub outdated: bool,
}

impl Package {
    fn find(&self, topology: &Topology) -> Option<GpuIndex> {
        self.identity.find(topology).filter(|gpu| {
            let models = self.model.as_ref().zip(topology.gpu(*gpu).model.as_ref());
            partitions(topology, *gpu).count() == self.partitions
                && models.is_none_or(|(a, b)| a == b)
        })
    }
}

impl Baseline {
    pub fn known(&self, topology: &Topology) -> ApplicableBaseline {
        let port = |Port { id, name, mbits }: &Port| ExpectedPort {
            id: Some(*id),
            name: name.clone(),
            mbits: *mbits,
        };
        let mut known = ApplicableBaseline {
            ports: self.ports.iter().map(port).collect(),
            ..ApplicableBaseline::default()
        };
        let mut places = HashMap::new();
        for stored in &self.gpus {
            let gone = |pci| topology.gpus().iter().all(|gpu| gpu.pci.is_some_and(|x| x != pci));
            match stored.find(topology) {
                Some(gpu) => {
                    places.insert(&stored.identity, gpu);
                    known.packages.insert(gpu, stored.clone());
                }
                None if stored.identity.pci.is_some_and(gone) => {
                    known.vanished.push(stored.identity.clone());
                }
                None => known.outdated = true,
            }
        }
        let is_known = |gpu| known.packages.contains_key(&package(topology, gpu));
        if known.packages.is_empty() || !topology.gpus().iter().all(|gpu| is_known(gpu.index)) {
            known.outdated |= !std::mem::take(&mut known.vanished).is_empty();
        }
        if known.packages.is_empty() {
            // The machine is another one, or firmware has renumbered its buses.
            known.ports.clear();
        }
        let sane = self.rates.iter().filter(|rate| rate.gbps > 0.0);
        let rates = sane.filter_map(|rate| rate.rename(|gpu| places.get(gpu).copied()));
        known.rates = rates.map(|rate| ((rate.route, rate.executor), rate)).collect();
        known
    }

    /// Takes in a healthy run. What is recorded of the same GPUs only rises, unless `afresh`.
    /// `is_slow` tells the links that were slower than their like.
    pub fn record(
        &mut self,
        topology: &Topology,
        evidence: &Evidence,
        discovered: bool,
        afresh: bool,
        is_slow: impl Fn(Subject) -> bool,
    ) {
        let ApplicableBaseline { mut packages, mut rates, .. } = self.known(topology);
        let tested: Vec<GpuIndex> =
            evidence.ready.iter().map(|gpu| package(topology, *gpu)).collect();
        if afresh {
            self.ports.clear();
            packages.retain(|gpu, _| !tested.contains(gpu));
            rates.retain(|(route, _), _| {
                !route.link().gpus().iter().all(|gpu| tested.contains(gpu))
            });
        }
        for (gpu, first) in evidence.ready.iter().zip(tested) {
            let old = packages.remove(&first);
            let nvlinks = evidence.before.gpus.get(gpu).and_then(|reading| reading.nvlinks);
            let links = [old.as_ref().and_then(|old| old.pcie), evidence.pcie.get(gpu).copied()];
            let new = Package {
                identity: Identity::of(topology, first),
                partitions: partitions(topology, first).count(),
                model: topology.gpu(first).model.clone(),
                discovered,
                nvlinks: nvlinks.max(old.and_then(|old| old.nvlinks)),
                pcie: links.into_iter().flatten().reduce(PcieLink::faster),
            };
            packages.insert(first, new);
        }
        for port in evidence.before.ports.iter().filter(|port| port.up) {
            match self.ports.iter_mut().find(|known| known.id == port.id) {
                Some(known) => known.mbits = known.mbits.max(port.mbits),
                None => self.ports.push(Port {
                    id: port.id,
                    name: port.name.clone(),
                    mbits: port.mbits,
                }),
            }
        }
        for trial in &evidence.trials {
            if trial.route.is_over_pcie(topology) {
                continue;
            }
            let Some(gbps) = trial.typical().map(rounded) else { continue };
            let (route, executor) = (between_packages(topology, trial.route), trial.executor);
            let link = if let Route::Peer(a, b) = route { Some(topology.link(a, b)) } else { None };
            let (kind, width) = (link.map(|link| link.kind), link.and_then(|link| link.width));
            let rate = rates.entry((route, executor)).or_insert(Rate {
                route,
                executor,
                gbps,
                kind,
                width,
                accepted: is_slow(trial.route.link()),
            });
            (rate.gbps, rate.width) = (rate.gbps.max(gbps), rate.width.max(width));
        }
        let identity = |gpu: &GpuIndex| Some(packages.get(gpu)?.identity.clone());
        self.rates = rates.values().filter_map(|rate| rate.rename(identity)).collect();
        self.gpus = packages.into_values().collect();
    }
}

impl ApplicableBaseline {
    /// The recorded rate of a route between packages.
    pub fn rate(&self, topology: &Topology, route: Route, executor: char) -> Option<f64> {
        if let Some(rate) = self.rates.get(&(route, executor)) {
            return Some(rate.gbps);
        }
        // Only a ring was measured on NVSwitch, but any pair uses the same ports.
        let Route::Peer(from, to) = route else { return None };
        let least = |uses: &dyn Fn(Route) -> bool| {
            let switched = self.rates.values().filter(|rate| rate.kind == Some(LinkKind::Nvswitch));
            let using = switched.filter(|rate| rate.executor == executor && uses(rate.route));
            using.map(|rate| rate.gbps).reduce(f64::min)
        };
        let sent = least(&|route| matches!(route, Route::Peer(gpu, _) if gpu == from))?;
        let received = least(&|route| matches!(route, Route::Peer(_, gpu) if gpu == to))?;
        (topology.link(from, to).kind == LinkKind::Nvswitch).then_some(sent.min(received))
    }

    /// Whether a link is slower than its like by design. On NVSwitch that is so of a GPU's ports.
    pub(crate) fn is_accepted(&self, topology: &Topology, route: Route, executor: char) -> bool {
        if let Some(rate) = self.rates.get(&(route, executor)) {
            return rate.accepted;
        }
        let shares_a_port =
            |rate: &Rate| route.link().gpus().iter().any(|gpu| rate.route.link().touches(*gpu));
        matches!(route, Route::Peer(a, b) if topology.link(a, b).kind == LinkKind::Nvswitch)
            && self.rates.values().any(|rate| rate.accepted && shares_a_port(rate))
    }
}
