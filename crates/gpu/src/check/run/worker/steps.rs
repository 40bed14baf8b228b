//! Requests for one step of a check at a time, with all that it found, for `doctor --hardware`.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use topobind_node::topology::{GpuIndex, Topology, Vendor, live};

use super::{REPLY, Request, Worker, announce, say};
use crate::check::probe::Stop;
use crate::check::reading::{Item, Readings};
use crate::check::run::recorder::Recorder;
use crate::check::run::sensors::{SensorConfig, Sensors};
use crate::check::run::tester::{Activity, Watch};
use crate::discovery::discover_with_nvml;
use crate::driver::gpu::{self, Flavor, Installed, Listed, Runtime};
use crate::sweep::{self, Measurement, Options, Runner, Setup, Transfer, Unusable};

#[derive(Serialize, Deserialize)]
pub(in crate::check::run) enum Step {
    Discover { root: PathBuf, nvml: Option<Duration> },
    RuntimeVersion(Vendor),
    ListDevices(Vendor),
    Itemize(SensorConfig),
    OpenSweep { topology: Box<Topology>, gpus: Vec<GpuIndex>, block_size: Option<u32> },
    Measure(Vec<Transfer>, Options),
}

/// A round as the sweep saw it.
#[derive(Serialize, Deserialize)]
pub struct Measured {
    /// An error says that the buffers did not fit.
    pub measurements: Result<Vec<Measurement>, String>,
    /// Whether work was left hanging.
    pub stuck: bool,
    pub notes: Vec<String>,
}

fn flavor(vendor: Vendor) -> io::Result<Flavor> {
    Flavor::of(vendor).ok_or_else(|| io::Error::other("no back end is for this vendor"))
}

/// The worker's side. `runner` is what [`Step::OpenSweep`] has opened.
pub(super) fn answer(step: Step, runner: &mut Option<Runner>) -> io::Result<()> {
    match step {
        Step::Discover { root, nvml } => {
            let found = match nvml {
                Some(patience) => discover_with_nvml(&root, patience),
                None => live::discover(&root).map(|node| (node, None)),
            };
            say(REPLY, &found.map_err(io::Error::other)?)
        }
        Step::RuntimeVersion(vendor) => say(REPLY, &Runtime::installed(flavor(vendor)?)),
        Step::ListDevices(vendor) => {
            say(REPLY, &Runtime::start(flavor(vendor)?).map(|(_, listed)| listed))
        }
        Step::Itemize(config) => {
            let mut recorder = Recorder::keeping(|name| announce(Activity::Reading(name.into())));
            let readings = Sensors::new(config, &mut recorder).read(&mut recorder);
            say(REPLY, &(readings, recorder.items))
        }
        Step::OpenSweep { topology, gpus, block_size } => {
            let setup = Setup { block_size, ..Setup::default() };
            let opened = sweep::open(&setup, &topology, &gpus, &mut Watch::new(announce));
            *runner = Some(opened.runner);
            say(REPLY, &opened.unusable)
        }
        Step::Measure(round, options) => {
            let runner = runner.as_mut().ok_or(io::Error::other("no back end is open"))?;
            let measurements = runner.run(&round, &options, &mut Watch::new(announce));
            let measurements = measurements.map_err(|no_room| format!("it {no_room}"));
            say(REPLY, &Measured { measurements, stuck: runner.is_stuck(), notes: runner.notes() })
        }
    }
}

impl Worker {
    fn step<T: DeserializeOwned>(&mut self, step: Step) -> Result<T, Stop> {
        self.ask(&Request::Step(step))
    }

    /// Reads the node below `root`, with NVML if that is given time. Beside the node comes the
    /// cause for which NVML was of no use.
    pub fn discover(
        &mut self,
        root: &Path,
        nvml: Option<Duration>,
    ) -> Result<(Topology, Option<String>), Stop> {
        self.step(Step::Discover { root: root.to_owned(), nvml })
    }

    pub fn runtime_version(
        &mut self,
        vendor: Vendor,
    ) -> Result<Result<Installed, gpu::Error>, Stop> {
        self.step(Step::RuntimeVersion(vendor))
    }

    /// Starts a vendor's runtime, and opens no GPU.
    pub fn list_devices(
        &mut self,
        vendor: Vendor,
    ) -> Result<Result<Vec<Listed>, gpu::Error>, Stop> {
        self.step(Step::ListDevices(vendor))
    }

    /// Takes the check's readings, and also gives them one by one.
    pub fn itemize(&mut self, config: SensorConfig) -> Result<(Readings, Vec<Item>), Stop> {
        self.step(Step::Itemize(config))
    }

    /// Opens GPUs for [`Self::measure`], and gives those that cannot be used.
    pub fn open_sweep(
        &mut self,
        topology: &Topology,
        gpus: &[GpuIndex],
        block_size: Option<u32>,
    ) -> Result<Vec<(GpuIndex, Unusable)>, Stop> {
        let topology = Box::new(topology.clone());
        self.step(Step::OpenSweep { topology, gpus: gpus.to_vec(), block_size })
    }

    /// Runs any transfers together, and verifies them.
    pub fn measure(&mut self, round: &[Transfer], options: Options) -> Result<Measured, Stop> {
        let measured: Measured = self.step(Step::Measure(round.to_vec(), options))?;
        self.sound &= !measured.stuck;
        Ok(measured)
    }
}
