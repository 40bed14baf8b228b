//! What one rank can know of the CPUs of all its node's ranks.

use std::io;

use topobind_node::idset::IdSet;
use topobind_node::sys::placement::{affinity, set_affinity};
use topobind_node::topology::visibility::own_variable;

use crate::launcher::{Place, SLURM, number};

pub struct Cpus {
    pub own: IdSet,
    /// Those that the launcher may use, if every rank is sure to find the same.
    pub pool: Option<IdSet>,
    /// Each local rank's, if the launcher lists them.
    pub masks: Option<Vec<IdSet>>,
}

impl Cpus {
    pub fn find(place: &Place) -> io::Result<Self> {
        let own = affinity(0)?;
        let cpuset = cpuset(&own)?;
        let under_slurm = *place.launcher == SLURM;
        let masks = if under_slurm { slurm_masks(place.local_size as usize) } else { None };
        let is_the_steps =
            number("SLURM_CPUS_ON_NODE").is_ok_and(|count| cpuset.len() <= count as usize);
        let pool = match (&masks, &place.parent) {
            _ if under_slurm && is_the_steps => Some(cpuset.clone()),
            (Some(masks), _) => Some(masks.iter().fold(IdSet::new(), |all, mask| all.union(mask))),
            // slurmstepd's own CPUs say nothing of the step's.
            (None, Some(parent)) if !under_slurm => affinity(parent.pid).ok(),
            _ => (own == cpuset).then(|| own.clone()),
        };
        Ok(Self { own, pool: pool.map(|pool| pool.intersection(&cpuset)), masks })
    }
}

/// All the CPUs that this process may have: what the kernel leaves of a request for every CPU.
fn cpuset(own: &IdSet) -> io::Result<IdSet> {
    set_affinity(&(0..8192).collect())?;
    let all = affinity(0);
    set_affinity(own)?;
    all
}

/// Slurm goes round its list if there are more tasks than entries.
fn slurm_masks(tasks: usize) -> Option<Vec<IdSet>> {
    let (kind, list) = (own_variable("SLURM_CPU_BIND_TYPE")?, own_variable("SLURM_CPU_BIND_LIST")?);
    let read = |entry: &str| match kind.rsplit(',').next()? {
        "mask_cpu:" => IdSet::from_mask(entry).ok(),
        "map_cpu:" => entry.parse().ok(),
        _ => None,
    };
    let entries: Vec<IdSet> = list.split(',').map(read).collect::<Option<_>>()?;
    Some(entries.into_iter().cycle().take(tasks).collect())
}
