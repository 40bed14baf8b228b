//! The worker that reads the node and its counters. It loads no GPU runtime, and it starts NVML
//! once for the whole check, which also keeps a driver without persistence mode awake.

use serde::de::DeserializeOwned;
use topobind_node::topology::vendor::Sensors;
use topobind_node::topology::{GpuIndex, Topology};

use super::Check;
use super::sensors::SensorConfig;
use super::worker::{Request, Worker};
use crate::check::probe::Stop;
use crate::check::reading::{PcieLink, Readings};
use crate::check::records::unfinished::StuckWorker;

/// Its process starts with the first question, and ends when this is dropped.
pub struct Monitor<'a> {
    check: &'a Check,
    worker: Option<Worker>,
    is_watching: bool,
}

impl<'a> Monitor<'a> {
    pub fn new(check: &'a Check) -> Self {
        Self { check, worker: None, is_watching: false }
    }

    fn ask<T: DeserializeOwned>(&mut self, request: &Request) -> Result<T, Stop> {
        let worker = match &mut self.worker {
            Some(worker) => worker,
            None => {
                let stuck = self.check.stuck_workers().workers;
                if let Some(reader) = stuck.iter().find(|worker| worker.gpus.is_empty()) {
                    let pid = reader.process.pid;
                    let cause = format!("process {pid} of an earlier check is still reading it");
                    return Err(Stop::Broken(cause));
                }
                self.worker.insert(self.check.launcher.start(&[], self.check.end())?)
            }
        };
        worker.ask(request)
    }

    /// Reads the running node. An error says why it is untested.
    pub fn discover(&mut self) -> Result<Topology, String> {
        self.ask(&Request::Discover).map_err(|stop| match stop {
            Stop::Broken(cause) => format!("cannot read the node: {cause}"),
            _ => "the driver did not describe the node before the deadline".to_owned(),
        })
    }

    /// Reads these GPUs, which are the same at each call. `None` for a check without sensors.
    pub(super) fn read(
        &mut self,
        topology: &Topology,
        gpus: &[GpuIndex],
    ) -> Result<Option<Readings>, String> {
        let Some(root) = self.check.sysroot.clone() else { return Ok(None) };
        let request = if std::mem::replace(&mut self.is_watching, true) {
            Request::Read
        } else {
            Request::Watch(SensorConfig {
                root,
                gpus: gpus.iter().map(|gpu| (*gpu, topology.gpu(*gpu).pci)).collect(),
                with_nvml: gpus.iter().any(|gpu| {
                    topology.gpu(*gpu).vendor.info().management.sensors == Sensors::Nvml
                }),
            })
        };
        self.ask(&request).map(Some).map_err(|stop| match stop {
            Stop::Broken(cause) => format!("cannot read the node's counters: {cause}"),
            _ => "the driver did not give its counters before the deadline".to_owned(),
        })
    }

    /// The PCIe links of those of these GPUs that NVML knows.
    pub(super) fn pcie(&mut self, gpus: Vec<GpuIndex>) -> Vec<(GpuIndex, PcieLink)> {
        if gpus.is_empty() || !self.is_watching {
            return Vec::new();
        }
        self.ask(&Request::Pcie(gpus)).unwrap_or_default()
    }
}

impl Drop for Monitor<'_> {
    fn drop(&mut self) {
        if let Some(process) = self.worker.take().and_then(Worker::finish) {
            self.check.abandon(StuckWorker { process, gpus: Vec::new(), hung: Vec::new() });
        }
    }
}
