//! Links that a check found slow, kept so that placement avoids them.

use serde::{Deserialize, Serialize};

use crate::state;
use crate::sys::store::{Record, Store};
use crate::topology::identity::Identity;
use crate::topology::{GpuIndex, Topology};

/// A link between two packages that was slow when last measured.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WeakLink {
    pub gpus: [Identity; 2],
    /// The measured share of the expected rate, in its slower direction.
    pub share: f64,
    /// That rate in GB/s. By it, a check that has nothing else to compare with finds the link well.
    pub expected: f64,
}

impl WeakLink {
    /// Its ends on this node, the lower first, unless a GPU has been replaced.
    pub fn ends(&self, topology: &Topology) -> Option<[GpuIndex; 2]> {
        let (a, b) = (self.gpus[0].find(topology)?, self.gpus[1].find(topology)?);
        (a != b).then_some([a.min(b), a.max(b)])
    }
}

/// The stored weak links.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct WeakLinks {
    pub links: Vec<WeakLink>,
}

impl Record for WeakLinks {
    const FILE: &'static str = "weak-links.json";
    const VERSION: u32 = 1;
}

/// Lowers the stored weak links of this node; with `simulated`, also those of a simulated check.
pub fn apply(store: &Store, topology: &mut Topology, simulated: bool) {
    let drill = simulated.then(|| state::directory(store, true).ok()).flatten();
    let records = [Some(store), drill.as_ref()].into_iter().flatten();
    let mut shares = std::collections::BTreeMap::new();
    for link in records.filter_map(Store::load::<WeakLinks>).flat_map(|record| record.links) {
        if let Some(ends) = link.ends(topology).filter(|_| (0.0..1.0).contains(&link.share)) {
            let share: &mut f64 = shares.entry(ends).or_insert(1.0);
            *share = share.min(link.share);
        }
    }
    for ([a, b], share) in shares {
        topology.weaken(a, b, share);
    }
}
