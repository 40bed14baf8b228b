//! The probe that does the work in this process: it holds the locks and drives the sweep's runner.

use std::collections::BTreeMap;
use std::time::Instant;

use serde::{Deserialize, Serialize};
use topobind_node::deadlines::STALL;
use topobind_node::sys::store::{Lock, Store};
use topobind_node::topology::visibility::is_mig;
use topobind_node::topology::{Gpu, GpuIndex};

use super::loopback::Plan;
use super::sysfs::PciPath;
use crate::check::evidence::Looped;
use crate::check::probe::{Locked, Opening, Probe, ProbeConfig, Round, Sample, Stop};
use crate::check::reading::PcieLink;
use crate::check::subject::Route;
use crate::sweep::links::Links;
use crate::sweep::{
    self, BackendKind, Device, Error, Measurement, Observer, Options, Outcome, Runner, Setup,
    Timing, Transfer, Unusable,
};

/// A self-test measures no speed, so it needs little data.
const SELF_TEST_BYTES: u64 = 4 << 20;

/// What a worker is about to do, for one who watches in case it never comes back.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Activity {
    /// Starting the runtime, allocating or making streams. That can be slow on a sound node.
    Preparing,
    /// Handing work to these GPUs, or waiting for them.
    Driving(Vec<GpuIndex>),
    /// Taking the reading of this name.
    Reading(String),
}

pub(super) fn route(transfer: &Transfer) -> Option<Route> {
    Route::between(transfer.sources.first()?.gpu(), transfer.destinations.first()?.gpu())
}

pub struct Tester<F> {
    config: ProbeConfig,
    watch: Watch<F>,
    runner: Option<Runner>,
    ready: Vec<GpuIndex>,
    /// Dropped last, so that the next check finds the GPUs free.
    locks: Vec<Lock>,
}

/// Announces the sweep's calls into the runtime, and samples PCIe links under load.
pub(super) struct Watch<F> {
    announce: F,
    paths: BTreeMap<GpuIndex, PciPath>,
    pcie: BTreeMap<GpuIndex, PcieLink>,
}

impl<F> Watch<F> {
    /// One that samples no link.
    pub(super) fn new(announce: F) -> Self {
        Self { announce, paths: BTreeMap::new(), pcie: BTreeMap::new() }
    }
}

impl<F: FnMut(Activity)> Observer for Watch<F> {
    fn preparing(&mut self, _: Device) {
        (self.announce)(Activity::Preparing);
    }

    fn issuing(&mut self, device: Device) {
        self.waiting(&[device]);
    }

    fn waiting(&mut self, devices: &[Device]) {
        let gpus: Vec<GpuIndex> = devices.iter().filter_map(|device| device.gpu()).collect();
        (self.announce)(if gpus.is_empty() {
            Activity::Preparing
        } else {
            Activity::Driving(gpus)
        });
    }

    fn in_flight(&mut self, transfers: &[Transfer]) {
        (self.announce)(Activity::Preparing);
        for route in transfers.iter().filter_map(route) {
            let (Route::ToHost(gpu) | Route::FromHost(gpu)) = route else { continue };
            if let Some(link) = self.paths.get(&gpu).and_then(PciPath::link) {
                self.pcie.entry(gpu).and_modify(|best| *best = best.faster(link)).or_insert(link);
            }
        }
    }
}

impl<F: FnMut(Activity)> Tester<F> {
    pub fn new(config: ProbeConfig, announce: F) -> Self {
        let path = |gpu: &GpuIndex| {
            Some((*gpu, PciPath::find(config.sysroot.as_ref()?, config.topology.gpu(*gpu).pci?)))
        };
        let paths = config.gpus.iter().filter_map(path).collect();
        let watch = Watch { paths, ..Watch::new(announce) };
        Self { config, watch, runner: None, ready: Vec::new(), locks: Vec::new() }
    }

    fn setup(&self) -> Result<Setup, Stop> {
        let broken =
            |error: topobind_node::syntax::SyntaxError| Stop::Broken(error.message().to_owned());
        let faults = self.config.faults.iter().map(|fault| fault.parse());
        Ok(Setup {
            kind: self.config.backend.parse().map_err(broken)?,
            faults: faults.collect::<Result<_, _>>().map_err(broken)?,
            seed: self.config.seed,
            also_listed: self.config.partitions.clone(),
            block_size: None,
        })
    }

    pub(super) fn loopback(&mut self, plan: &Plan) -> Result<Result<Vec<Looped>, String>, Stop> {
        let (setup, topology) = (self.setup()?, &self.config.topology);
        let kind = if setup.kind == BackendKind::Sim { setup.kind } else { BackendKind::Host };
        let without_gpus = || sweep::open(&Setup { kind, ..setup }, topology, &[], &mut ()).runner;
        Ok(plan.run(self.runner.get_or_insert_with(without_gpus), topology, &self.ready))
    }

    fn measure(
        &mut self,
        transfers: &[Transfer],
        options: Options,
        rate: Rate,
    ) -> Result<Round, Stop> {
        let runner = self.runner.as_mut().ok_or(Stop::Broken("no back end is open".to_owned()))?;
        let samples =
            match runner.run(transfers, &Options { stall: STALL, ..options }, &mut self.watch) {
                Ok(measurements) => measurements.into_iter().map(|it| sample(it, rate)).collect(),
                Err(no_room) => {
                    let busy = Sample::NotRun(format!("it is busy: {no_room}"));
                    transfers.iter().map(|x| (busy.clone(), x.executor.kind.letter())).collect()
                }
            };
        let pcie = std::mem::take(&mut self.watch.pcie);
        Ok(Round { samples, pcie, stuck: runner.is_stuck(), notes: runner.notes() })
    }
}

/// The rate in GB/s to take from a transfer's times.
type Rate = fn(&Timing) -> Option<f64>;

fn sample(Measurement { transfer, outcome }: Measurement, rate: Rate) -> (Sample, char) {
    let sample = match outcome {
        Outcome::Verified(timing) => match rate(&timing) {
            Some(gbps) => Sample::Rate(gbps),
            None => Sample::NotRun("its clock gave no time for a copy".to_owned()),
        },
        Outcome::Corrupt(mismatch) => Sample::Corrupt(mismatch.to_string()),
        Outcome::Failed(Error::Hardware(cause)) => Sample::Hardware(cause),
        Outcome::Failed(Error::NoPeerAccess(cause)) => Sample::NoPeerAccess(cause),
        Outcome::Failed(error) => Sample::NotRun(error.to_string()),
        Outcome::Hung(Device::Numa(_) | Device::Adapter(_)) => {
            Sample::NotRun("the host's threads got no time".to_owned())
        }
        // The sender also stalls when it is the receiver that does not answer.
        Outcome::Hung(Device::Gpu(gpu)) => match route(&transfer) {
            Some(Route::Peer(from, _)) if from == gpu => Sample::Hung(None),
            _ => Sample::Hung(Some(gpu)),
        },
        Outcome::Unfinished => Sample::Unfinished,
    };
    (sample, transfer.executor.kind.letter())
}

/// Why a runtime may lack a sound GPU.
fn benign_absence(gpu: &Gpu, backend: BackendKind, unknown_devices: &[String]) -> Option<String> {
    if backend == BackendKind::Sim {
        None
    } else if backend.vendor() != Some(gpu.vendor) {
        Some(format!("the {backend} back end is not for its vendor"))
    } else if let Some(address) = unknown_devices.first() {
        Some(format!("the topology is not this node's: the runtime shows a GPU at {address}"))
    } else if is_mig(gpu) {
        Some("CUDA shows a process only one MIG instance".to_owned())
    } else {
        gpu.pci.is_none().then(|| "the topology has no PCI address to find it by".to_owned())
    }
}

impl<F: FnMut(Activity)> Probe for Tester<F> {
    /// It takes the locks in the order of the GPUs, so that two checks never wait for each other.
    fn lock(&mut self) -> Result<Locked, Stop> {
        let Some(locks) = &self.config.locks else {
            return Ok(Locked { gpus: self.config.gpus.clone(), warning: None });
        };
        let (store, until) = (Store::new(&locks.directory), Instant::now() + locks.patience);
        let mut locked = Locked::default();
        for (gpu, name) in self.config.gpus.iter().zip(&locks.names) {
            match store.lock(name, until.saturating_duration_since(Instant::now())) {
                Ok(None) => continue,
                Ok(lock) => self.locks.extend(lock),
                Err(error) => {
                    locked.warning =
                        Some(format!("cannot lock in {}: {error}", store.dir().display()));
                }
            }
            locked.gpus.push(*gpu);
        }
        Ok(locked)
    }

    fn open(&mut self, gpus: &[GpuIndex]) -> Result<Opening, Stop> {
        let (setup, topology) = (self.setup()?, &self.config.topology);
        let opened = sweep::open(&setup, topology, gpus, &mut self.watch);
        let mut opening = Opening { ready: opened.ready.clone(), ..Opening::default() };
        for (gpu, why) in opened.unusable {
            opening.in_doubt |= matches!(why, Unusable::NoRuntime(_) | Unusable::StartFailed(_));
            match why {
                Unusable::Hardware(cause) => opening.broken.push((gpu, cause)),
                Unusable::Missing => {
                    match benign_absence(topology.gpu(gpu), setup.kind, &opened.unknown_devices) {
                        Some(cause) => opening.skipped.push((gpu, cause)),
                        None => opening.absent.push(gpu),
                    }
                }
                Unusable::StartFailed(cause) => {
                    opening.skipped.push((gpu, cause.clone()));
                    opening.start_failure = Some(cause);
                }
                other => opening.skipped.push((gpu, other.to_string())),
            }
        }
        opening.in_doubt |= !opening.absent.is_empty();
        (self.runner, self.ready) = (Some(opened.runner), opened.ready);
        Ok(opening)
    }

    fn self_test(&mut self) -> Result<Round, Stop> {
        let bytes = SELF_TEST_BYTES.min(self.config.bytes);
        let local = |device: Device| {
            Transfer::copy(device.memory(), device.executor(), device.memory(), bytes)
        };
        let transfers: Vec<Transfer> =
            self.ready.iter().map(|gpu| local(Device::Gpu(*gpu))).collect();
        let once = Options { warmups: 0, iterations: 1, ..Options::default() };
        // Only the data matters here, so a copy that the clock did not see is as good as any.
        self.measure(&transfers, once, |timing| Some(timing.gbps().unwrap_or(0.0)))
    }

    fn run(&mut self, routes: &[Route]) -> Result<Round, Stop> {
        let links = Links { bytes: self.config.bytes, ..Links::default() };
        let transfer = |route: &Route| {
            let (from, to) = route.ends();
            links.transfer(&self.config.topology, from, to)
        };
        let transfers: Vec<Transfer> = routes.iter().filter_map(transfer).collect();
        self.measure(&transfers, Options::default(), Timing::best_gbps)
    }
}
