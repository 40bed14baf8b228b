//! Reading one source of evidence: the kernel's log, the GPUs' files, the PCI tree with its adapters,
//! or NVML. All but the log can block on a stuck driver.

mod board;
mod holders;
mod nvidia;

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::time::Duration;

use procfs::{FromRead, Uptime};
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};
use topobind_node::state;
use topobind_node::topology::{GpuIndex, PciAddress};
use topobind_node::verdict::Kind;

use super::kernel_log::KernelLog;
use super::recorder::{self, Recorder};
use super::sysfs::PciPath;
use crate::check::reading::{Answer, Fault, PcieLink, Reading, Readings, Severity, Source};
use crate::driver::nvml::{self, Device, Nvml};

/// What to read.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SensorConfig {
    /// It stands for `/`.
    pub root: PathBuf,
    pub gpus: Vec<(GpuIndex, Option<PciAddress>)>,
    pub source: Source,
}

/// What stays open from one reading to the next.
enum Open {
    Log(io::Result<KernelLog>),
    Files,
    Board,
    Nvml(nvml::Result<BTreeMap<GpuIndex, nvml::Result<Device<'static>>>>),
}

pub(super) struct Sensors {
    root: PathBuf,
    gpus: Vec<(GpuIndex, PciAddress)>,
    open: Open,
}

fn since_boot() -> Duration {
    Duration::try_from(clock_gettime(ClockId::Boottime)).unwrap_or_default()
}

impl Sensors {
    pub(super) fn new(
        SensorConfig { root, gpus, source }: SensorConfig,
        recorder: &mut Recorder,
    ) -> Self {
        let gpus: Vec<_> = gpus.into_iter().filter_map(|(gpu, pci)| Some((gpu, pci?))).collect();
        let open = match source {
            Source::Log => Open::Log(KernelLog::open(&root)),
            Source::Sysfs => Open::Files,
            Source::Adapter => Open::Board,
            Source::Nvml => {
                let nvml = recorder.nvml("the library", Nvml::load, |_| Some("started".to_owned()));
                Open::Nvml(nvml.map(|nvml| {
                    let open = |&(gpu, pci): &(GpuIndex, PciAddress)| {
                        recorder.gpu = Some(gpu);
                        let find = || nvml.device_at(&pci.to_string());
                        (gpu, recorder.nvml("the device", find, |_| Some("found".to_owned())))
                    };
                    gpus.iter().map(open).collect()
                }))
            }
        };
        Self { root, gpus, open }
    }

    pub(super) fn read(&mut self, recorder: &mut Recorder) -> Readings {
        let (began, mut readings) = (since_boot(), Readings::default());
        recorder.gpu = None;
        match &mut self.open {
            Open::Log(log) => {
                readings.boot = state::boot_id(&self.root);
                readings.uptime =
                    Uptime::from_file(self.root.join("proc/uptime")).ok().map(|it| it.uptime);
                if let Ok(Err(error)) = log.as_mut().map(KernelLog::catch_up) {
                    *log = Err(error);
                }
                match &*log {
                    Ok(log) => readings.logged.clone_from(&log.latest),
                    Err(error) => readings.unread.push(format!("the kernel's log ({error})")),
                }
                recorder.keep(Source::Log, "/dev/kmsg", || match log {
                    Ok(log) => Answer::Value(format!("{} errors", log.latest.len())),
                    Err(error) => recorder::of_io(error),
                });
            }
            Open::Board => board::read(&self.root, &mut readings, recorder),
            Open::Nvml(Err(error)) => {
                readings.unread.push(format!("all that NVML tells ({error})"))
            }
            Open::Files | Open::Nvml(Ok(_)) => {
                for &(gpu, pci) in &self.gpus {
                    recorder.gpu = Some(gpu);
                    readings.gpus.insert(gpu, self.read_gpu(gpu, pci, recorder));
                }
            }
        }
        Readings { taken: began..since_boot(), ..readings }
    }

    /// The check itself reads the PCIe links only under load, but a recorder gets them here.
    fn read_gpu(&self, gpu: GpuIndex, pci: PciAddress, recorder: &mut Recorder) -> Reading {
        let mut reading = Reading::default();
        if let Open::Nvml(Ok(devices)) = &self.open {
            let with_peers = self.gpus.len() > 1;
            let read =
                |device| nvidia::read(&self.root, device, with_peers, &mut reading, recorder);
            let error = devices[&gpu].clone().and_then(read).err();
            match error.filter(nvml::Error::is_lost) {
                // One fault of the driver or the fabric can cause this on many nodes.
                Some(error) if error.asks_for_reset() => {
                    let text = format!("needs a reset: {error}");
                    reading.conditions.push(Fault::new(
                        Kind::Errors,
                        "recovery",
                        Severity::Fail,
                        text,
                    ));
                }
                error => reading.lost = error.map(|error| error.to_string()),
            }
            if recorder.is_keeping() {
                self.pcie(gpu, recorder);
            }
        } else {
            let path = PciPath::find(&self.root, pci);
            path.read(&mut reading, recorder);
            reading.holders = holders::of_jobs(&self.root, holders::on_kfd(&self.root, pci));
            if recorder.is_keeping() {
                path.recorded_link(recorder);
            }
        }
        reading
    }

    /// A GPU's PCIe link by NVML's word, for a virtual machine whose sysfs does not show it.
    pub(super) fn pcie(&self, gpu: GpuIndex, recorder: &mut Recorder) -> Option<PcieLink> {
        let Open::Nvml(Ok(devices)) = &self.open else { return None };
        let device = devices.get(&gpu)?.as_ref().ok()?;
        let show = |link: &nvml::PcieLink| Some(format!("Gen{} x{}", link.generation, link.width));
        let link = recorder.nvml("PCIe link", || device.pcie_link(), show).ok()?;
        PcieLink::of_generation(link.generation, link.width)
    }
}
