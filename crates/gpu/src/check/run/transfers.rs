//! Having workers open the GPUs and move the data.

use std::time::{Duration, Instant};

use topobind_node::topology::visibility::{Device, Visibility, is_mig, package};
use topobind_node::topology::{GpuIndex, Topology};

use super::loopback::{self, Plan};
use super::monitor::Monitor;
use super::procedure::Procedure;
use super::worker::Worker;
use super::{BaselineUse, Check};
use crate::check::evidence::Evidence;
use crate::check::judge::criteria::Criteria;
use crate::check::probe::{Locked, Locks, Opening, Probe, ProbeConfig, Round, Stop};
use crate::check::process::Process;
use crate::check::records::unfinished::PendingTransfers;
use crate::check::subject::Route;
use crate::sweep::BackendKind;

/// A baseline takes the median of this many runs of each transfer.
const BASELINE_PASSES: usize = 3;
const PAUSE_BETWEEN_TRIES: Duration = Duration::from_millis(100);

pub(super) struct Transfers<'a, 'm> {
    pub check: &'a Check,
    pub criteria: &'a Criteria<'a>,
    pub visible: &'a Visibility<'a>,
    pub monitor: &'a mut Monitor<'m>,
    pub backend: BackendKind,
    /// Every partition that is to be tested.
    pub scope: &'a [GpuIndex],
    /// Whether a cgroup or a variable hides some of the node from this process.
    pub confined: bool,
    /// Whether the scope came from Slurm's numbers for a part of the node.
    pub by_number: bool,
    /// The adapters' loopback, until it has run.
    pub loopback: Option<Plan>,
}

impl Transfers<'_, '_> {
    /// Tests one partition of each GPU. Returns a worker that had to be abandoned.
    pub(super) fn run(&mut self, gpus: &[GpuIndex], evidence: &mut Evidence) -> Option<Process> {
        // Up to driver R525 a process can use one MIG instance, and nothing beside it.
        let is_instance = |gpu: &GpuIndex| {
            let gpu = self.criteria.topology.gpu(*gpu);
            self.backend.vendor() == Some(gpu.vendor) && is_mig(gpu)
        };
        let (instances, whole): (Vec<_>, Vec<_>) = gpus.iter().copied().partition(is_instance);
        let groups = std::iter::once(&whole[..]).chain(instances.chunks(1));
        for group in groups.filter(|group| !group.is_empty()) {
            let abandoned = self.test(group, evidence);
            if abandoned.is_some() || evidence.stop.is_some() {
                return abandoned;
            }
        }
        // No GPU has been opened, so the adapters use the host's memory.
        self.loopback.as_ref()?;
        let started = self.check.launcher.start(&[], self.check.end_of_transfers());
        let started = started.inspect_err(|stop| evidence.loopback_stop = Some(stop.clone()));
        let mut worker = started.ok()?.with_config(self.config(&[]));
        match worker.lock() {
            Ok(_) => self.loop_back(&mut worker, evidence),
            Err(stop) => evidence.loopback_stop = Some(stop),
        }
        worker.finish()
    }

    /// It comes last, so that an adapter's library which crashes or hangs costs no GPU its test.
    fn loop_back(&mut self, worker: &mut Worker, evidence: &mut Evidence) {
        let Some(plan) = self.loopback.take() else { return };
        if Instant::now() + loopback::BUDGET > worker.deadline {
            evidence
                .notes
                .insert("not looked at: the adapters' loopback, for want of time".to_owned());
            return;
        }
        match worker.loopback(plan) {
            Ok(Ok(looped)) => evidence.loopback = looped,
            Ok(Err(cause)) => {
                _ = evidence
                    .notes
                    .insert(format!("not looked at: the adapters' loopback ({cause})"))
            }
            Err(stop) => evidence.loopback_stop = Some(stop),
        }
    }

    /// The other partitions of these GPUs that the runtime has to list.
    fn partitions(&self, gpus: &[GpuIndex]) -> Vec<GpuIndex> {
        let topology = self.criteria.topology;
        let is_further = |other: &GpuIndex| {
            !gpus.contains(other)
                && !is_mig(topology.gpu(*other))
                && gpus.iter().any(|gpu| topology.same_package(*gpu, *other))
        };
        self.scope.iter().copied().filter(is_further).collect()
    }

    fn config(&self, gpus: &[GpuIndex]) -> ProbeConfig {
        let (check, topology) = (self.check, self.criteria.topology);
        let name = |gpu: &GpuIndex| match topology.gpu(*gpu).pci {
            Some(pci) if !check.simulated() => format!("gpu-{pci}"),
            // The simulated nodes of one machine share a directory, and no GPUs.
            _ => format!("gpu-{}-{}", check.node, package(topology, *gpu)),
        };
        let locks = check.writable_store().map(|store| Locks {
            directory: store.dir().to_owned(),
            names: gpus.iter().map(name).collect(),
            patience: check.deadline / 3,
        });
        ProbeConfig {
            topology: topology.clone(),
            gpus: gpus.to_vec(),
            partitions: self.partitions(gpus),
            backend: self.backend.name().to_owned(),
            faults: check.setup.faults.iter().map(ToString::to_string).collect(),
            seed: check.setup.seed,
            bytes: check.bytes,
            sysroot: check.sysroot.clone(),
            locks,
        }
    }

    /// Starts a worker whose runtime is shown `shown`, and has it open those of `gpus` that are
    /// free.
    fn open(
        &mut self,
        gpus: &[GpuIndex],
        shown: Option<&[GpuIndex]>,
        evidence: &Evidence,
    ) -> (Option<Worker>, Result<Opening, Stop>) {
        match self.check.launcher.start(&self.visible.only(shown), self.check.end_of_transfers()) {
            Ok(worker) => {
                let mut worker = worker.with_config(self.config(gpus));
                let opening = self.open_in(&mut worker, gpus, evidence);
                (Some(worker), opening)
            }
            Err(stop) => (None, Err(stop)),
        }
    }

    fn open_in(
        &mut self,
        worker: &mut Worker,
        gpus: &[GpuIndex],
        evidence: &Evidence,
    ) -> Result<Opening, Stop> {
        let Locked { gpus: locked, warning } = worker.lock()?;
        warning.iter().for_each(|warning| log::warn!("{warning}"));
        // The process that was at work may have been the check that we have just waited for.
        let mut readings = evidence.before.gpus.clone();
        if gpus.iter().any(|gpu| readings.get(gpu).is_some_and(|reading| reading.in_use)) {
            let (again, untested) = self
                .monitor
                .read(self.criteria.topology, &Vec::from_iter(readings.keys().copied()));
            if untested.is_empty() {
                readings = again.gpus;
            }
        }
        let (mut free, mut skipped) = (Vec::new(), Vec::new());
        for &gpu in gpus {
            if !locked.contains(&gpu) {
                skipped.push((gpu, "it is busy: another check holds it".to_owned()));
            } else if readings.get(&gpu).is_some_and(|reading| reading.in_use) {
                skipped.push((gpu, "it is busy: another process works on it".to_owned()));
            } else {
                free.push(gpu);
            }
        }
        let mut opening = if free.is_empty() { Opening::default() } else { worker.open(&free)? };
        opening.skipped.extend(skipped);
        Ok(opening)
    }

    fn test(&mut self, gpus: &[GpuIndex], evidence: &mut Evidence) -> Option<Process> {
        let (topology, simulated) = (self.criteria.topology, self.check.simulated());
        let mut shown = [gpus, &self.partitions(gpus)].concat();
        shown.sort_unstable();
        let (mut worker, mut opening) = self.open(gpus, Some(&shown), evidence);
        // A lost GPU shifts the runtime's numbers and cuts its list short, and so would a wrong
        // topology. Only a runtime that may show all GPUs can say which one is not there.
        let may_show_all = !self.confined && !simulated && !is_mig(topology.gpu(gpus[0]));
        if may_show_all && opening.as_ref().is_ok_and(|opening| opening.in_doubt) {
            if let Some(process) = worker.and_then(Worker::finish) {
                evidence.stop = Some(Stop::Broken("the runtime is stuck".to_owned()));
                return Some(process);
            }
            (worker, opening) = self.open(gpus, None, evidence);
            if let Ok(opening) = &mut opening {
                self.after_second_start(opening, evidence);
            }
        }
        match (&mut worker, opening) {
            (Some(worker), Ok(mut opening)) => {
                if self.confined && !simulated {
                    let hidden =
                        |gpu| (gpu, "the runtime does not show it to this process".to_owned());
                    opening.skipped.extend(opening.absent.drain(..).map(hidden));
                }
                let procedure = self.procedure();
                let mut probe = WithNvmlLinks { worker, monitor: self.monitor, topology };
                evidence.gather(&mut probe, opening, self.criteria, &procedure);
                let is_sound = evidence.failed_self_test.is_empty()
                    && evidence.trials.iter().all(|it| it.trouble.is_none());
                if evidence.stop.is_none() && is_sound {
                    self.loop_back(worker, evidence);
                }
            }
            (_, opening) => evidence.stop = opening.err(),
        }
        worker.and_then(Worker::finish)
    }

    fn after_second_start(&self, opening: &mut Opening, evidence: &mut Evidence) {
        if self.by_number {
            // Slurm's numbers went through a topology that the runtime has just contradicted.
            let unsure = |gpu| (gpu, "the runtime numbers the GPUs in another way".to_owned());
            opening.skipped.extend(opening.ready.drain(..).map(unsure));
        }
        // A runtime of the other vendor, or a user without permission, says nothing of the node.
        let is_fair = self.criteria.topology.gpus().iter().all(|gpu| {
            self.backend.vendor() == Some(gpu.vendor)
                && self.visible.device(gpu.index) != Device::Forbidden
        });
        if is_fair {
            evidence.start_failure = opening.start_failure.take();
        }
    }

    fn procedure(&self) -> Procedure {
        Procedure {
            bytes: self.check.bytes,
            queue: self.check.load::<PendingTransfers>().queue(self.criteria.topology),
            passes: if self.check.baseline == BaselineUse::Compare { 1 } else { BASELINE_PASSES },
            pause: if self.check.simulated() { Duration::ZERO } else { PAUSE_BETWEEN_TRIES },
        }
    }
}

/// A worker, to whose rounds the monitor adds the PCIe links that sysfs did not show. An NVIDIA
/// GPU keeps its link at full speed for seconds after a copy.
struct WithNvmlLinks<'a, 'm> {
    worker: &'a mut Worker,
    monitor: &'a mut Monitor<'m>,
    topology: &'a Topology,
}

impl Probe for WithNvmlLinks<'_, '_> {
    fn lock(&mut self) -> Result<Locked, Stop> {
        self.worker.lock()
    }

    fn open(&mut self, gpus: &[GpuIndex]) -> Result<Opening, Stop> {
        self.worker.open(gpus)
    }

    fn self_test(&mut self) -> Result<Round, Stop> {
        self.worker.self_test()
    }

    fn run(&mut self, routes: &[Route]) -> Result<Round, Stop> {
        let mut round = self.worker.run(routes)?;
        let unseen = |route: &Route| match *route {
            Route::ToHost(gpu) | Route::FromHost(gpu) if !round.pcie.contains_key(&gpu) => {
                Some(gpu)
            }
            _ => None,
        };
        if !round.stuck {
            let links =
                self.monitor.pcie(self.topology, routes.iter().filter_map(unseen).collect());
            round.pcie.extend(links);
        }
        Ok(round)
    }
}
