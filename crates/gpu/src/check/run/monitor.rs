//! Reading the node and its counters, each source on its own. The kernel's log never blocks and is
//! read here. The others have a worker each, which loads no GPU runtime. NVML's also describes the
//! node, and so starts it once for the whole check, which keeps a driver without persistence mode awake.

use std::collections::BTreeMap;
use std::time::Instant;

use serde::de::DeserializeOwned;
use topobind_node::topology::{GpuIndex, Topology, vendor};

use super::Check;
use super::recorder::Recorder;
use super::sensors::{SensorConfig, Sensors};
use super::worker::{Request, Worker};
use crate::check::probe::Stop;
use crate::check::reading::{PcieLink, Readings, Source};
use crate::check::records::unfinished::StuckWorker;

/// A worker starts with the first question for it, and ends when this is dropped.
pub struct Monitor<'a> {
    check: &'a Check,
    log: Option<Sensors>,
    /// An error is why a source is asked no more.
    workers: BTreeMap<Source, Result<Worker, Stop>>,
}

impl<'a> Monitor<'a> {
    pub fn new(check: &'a Check) -> Self {
        Self { check, log: None, workers: BTreeMap::new() }
    }

    fn start(&self, source: Source) -> Result<Worker, Stop> {
        let stuck = self.check.stuck_workers().workers;
        let reads_it =
            |it: &&StuckWorker| it.gpus.is_empty() && it.source.unwrap_or(Source::Nvml) == source;
        match stuck.iter().find(reads_it) {
            Some(reader) => Err(Stop::Broken(format!(
                "process {} of an earlier check is still reading it",
                reader.process.pid
            ))),
            None => self.check.launcher.start(&[], self.check.end()),
        }
    }

    fn ask<T: DeserializeOwned>(
        &mut self,
        source: Source,
        request: &Request,
        until: Instant,
    ) -> Result<T, Stop> {
        let mut worker = self.workers.remove(&source).unwrap_or_else(|| self.start(source));
        let answer = worker.as_mut().map_err(|stop| stop.clone()).and_then(|worker| {
            worker.deadline = until;
            worker.ask(request)
        });
        if let Err(stop) = &answer {
            self.finish(source, std::mem::replace(&mut worker, Err(stop.clone())));
        }
        self.workers.insert(source, worker);
        answer
    }

    fn finish(&self, source: Source, worker: Result<Worker, Stop>) {
        if let Some(process) = worker.ok().and_then(Worker::finish) {
            self.check.abandon(StuckWorker {
                process,
                gpus: Vec::new(),
                hung: Vec::new(),
                source: Some(source),
            });
        }
    }

    /// Reads the running node. An error says why it is untested.
    pub fn discover(&mut self) -> Result<Topology, String> {
        self.ask(Source::Nvml, &Request::Discover, self.check.end_of_transfers()).map_err(|stop| {
            match stop {
                Stop::Broken(cause) => format!("cannot read the node: {cause}"),
                _ => "the driver did not describe the node before the deadline".to_owned(),
            }
        })
    }

    /// Reads the node and these GPUs, which are the same at each call. Beside the readings comes why
    /// each source that gave none is untested.
    pub(super) fn read(
        &mut self,
        topology: &Topology,
        gpus: &[GpuIndex],
    ) -> (Readings, Vec<String>) {
        let blank = || gpus.iter().map(|gpu| (*gpu, Default::default())).collect();
        let Some(root) = &self.check.sysroot else {
            return (Readings { gpus: blank(), ..Readings::default() }, Vec::new());
        };
        let places = Vec::from_iter(gpus.iter().map(|gpu| (*gpu, topology.gpu(*gpu).pci)));
        let config = |source| SensorConfig { root: root.clone(), gpus: places.clone(), source };
        let (recorder, is_first) = (&mut Recorder::default(), self.log.is_none());
        let log = self.log.get_or_insert_with(|| Sensors::new(config(Source::Log), recorder));
        let (mut readings, mut untested) =
            (Readings { gpus: blank(), ..log.read(recorder) }, Vec::new());

        let sources = [
            (Source::Adapter, "the PCI tree", true),
            (Source::Sysfs, "the GPUs' counters", !gpus.is_empty()),
            (Source::Nvml, "NVML", gpus.iter().any(|gpu| has_nvml(topology, *gpu))),
        ];
        let sources = Vec::from_iter(sources.into_iter().filter(|(.., is_needed)| *is_needed));
        for (at, (source, name, _)) in sources.iter().enumerate() {
            // One that hangs leaves the others their share of the time.
            let left = self.check.end().saturating_duration_since(Instant::now());
            let until = Instant::now() + left / (sources.len() - at) as u32;
            let request = if is_first { Request::Watch(config(*source)) } else { Request::Read };
            match self.ask(*source, &request, until) {
                Ok(more) => readings.add(more),
                Err(Stop::Broken(cause)) => untested.push(format!("cannot read {name}: {cause}")),
                Err(_) => untested
                    .push(format!("the driver did not answer for {name} before the deadline")),
            }
        }
        (readings, untested)
    }

    /// The PCIe links of those of these GPUs that NVML knows.
    pub(super) fn pcie(
        &mut self,
        topology: &Topology,
        mut gpus: Vec<GpuIndex>,
    ) -> Vec<(GpuIndex, PcieLink)> {
        gpus.retain(|gpu| has_nvml(topology, *gpu));
        if gpus.is_empty() || self.log.is_none() {
            return Vec::new();
        }
        self.ask(Source::Nvml, &Request::Pcie(gpus), self.check.end_of_transfers())
            .unwrap_or_default()
    }
}

impl Drop for Monitor<'_> {
    fn drop(&mut self) {
        for (source, mut worker) in std::mem::take(&mut self.workers) {
            worker.iter_mut().for_each(|worker| worker.deadline = self.check.end());
            self.finish(source, worker);
        }
    }
}

fn has_nvml(topology: &Topology, gpu: GpuIndex) -> bool {
    topology.gpu(gpu).vendor.info().management.sensors == vendor::Sensors::Nvml
}
