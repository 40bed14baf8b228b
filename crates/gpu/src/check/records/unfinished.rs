//! What one check leaves to the next: work that it had no time for, and workers that it abandoned.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};
use topobind_node::sys::store::Record;
use topobind_node::topology::identity::Identity;
use topobind_node::topology::visibility::package;
use topobind_node::topology::{GpuIndex, Topology};

use crate::check::evidence::Trial;
use crate::check::process::Process;
use crate::check::reading::Source;
use crate::check::subject::Route;

/// The transfers that wait for their turn, the longest waiting first.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PendingTransfers {
    routes: Vec<Route<Identity>>,
}

impl Record for PendingTransfers {
    const FILE: &'static str = "leftovers.json";
    const VERSION: u32 = 1;
}

/// A route between packages, whichever of their partitions stood for them.
pub fn between_packages(topology: &Topology, route: Route) -> Route {
    route.rename(|gpu| Some(package(topology, *gpu))).unwrap_or(route)
}

impl PendingTransfers {
    /// Those of GPUs that are still there, as routes between packages.
    pub fn queue(&self, topology: &Topology) -> Vec<Route> {
        self.routes.iter().filter_map(|route| route.rename(|gpu| gpu.find(topology))).collect()
    }

    /// Takes out what is done, and puts what is newly left behind what has waited longer.
    pub fn revise(&mut self, topology: &Topology, trials: &[Trial], left: &[Route]) {
        let whole = |route: &Route| between_packages(topology, *route);
        let unfinished: HashSet<&Route> = left.iter().collect();
        let done = trials.iter().map(|trial| &trial.route).filter(|it| !unfinished.contains(it));
        let mut excluded: HashSet<Route> = done.map(whole).collect();
        let mut queue = self.queue(topology);
        queue.extend(left.iter().map(whole));
        queue.retain(|route| excluded.insert(*route));
        let stored = |route: &Route| route.rename(|gpu| Some(Identity::of(topology, *gpu)));
        self.routes = queue.iter().filter_map(stored).collect();
    }
}

/// Workers that outlived SIGKILL.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StuckWorkers {
    pub workers: Vec<StuckWorker>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StuckWorker {
    pub process: Process,
    /// The GPUs that it was given. None for one that was reading the node.
    pub gpus: Vec<Identity>,
    /// Those of them that were found hung.
    pub hung: Vec<Identity>,
    /// What it was reading.
    pub source: Option<Source>,
}

impl Record for StuckWorkers {
    const FILE: &'static str = "stuck-workers.json";
    const VERSION: u32 = 1;
}

impl StuckWorkers {
    pub(crate) fn forget_the_dead(&mut self) {
        self.workers.retain(|worker| worker.process.lives());
    }

    /// The worker that holds a GPU, and whether it hung on that one.
    pub fn holder(&self, topology: &Topology, gpu: GpuIndex) -> Option<(&Process, bool)> {
        let own = Some(package(topology, gpu));
        let has = |gpus: &[Identity]| gpus.iter().any(|other| other.find(topology) == own);
        let worker = self.workers.iter().find(|worker| has(&worker.gpus))?;
        Some((&worker.process, has(&worker.hung)))
    }
}
