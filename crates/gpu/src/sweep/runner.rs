//! Running rounds on a back end, and judging what comes back.

mod pass;

use std::time::{Duration, Instant, SystemTime};

use serde::{Deserialize, Serialize};

use pass::Pass;
use topobind_node::topology::{Adapter, Topology};

use super::backend::{Allocation, Backend, Operation};
pub use super::pool::NoRoom;
use super::pool::{self, Pool};
use super::program::STREAMS;
use super::{
    BackendKind, Device, Error, Executor, ExecutorKind, Measurement, Memory, Outcome, Pattern,
    Program, Role, Timing, Transfer, random,
};

/// A round that runs for a time keeps no more iterations than this.
const MOST_ITERATIONS: u32 = 1_000_000;

/// How a round is run.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Options {
    /// Iterations that are verified but not timed.
    pub warmups: u32,
    /// Timed iterations, at least 1.
    pub iterations: u32,
    /// More timed iterations follow until they have taken this long.
    pub duration: Duration,
    /// How often the copy is done within one iteration.
    pub repeats: u32,
    /// How far into its buffers a transfer starts: a multiple of 4.
    pub offset: u64,
    /// With no task finished for this long, the work under way is hung.
    pub stall: Duration,
    /// The most that is allocated on one device.
    pub memory_cap: u64,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            warmups: 1,
            iterations: 3,
            duration: Duration::ZERO,
            repeats: 1,
            offset: 0,
            stall: Duration::from_secs(5),
            memory_cap: u64::MAX,
        }
    }
}

/// Hears how a run goes. Any call into a GPU runtime may block for ever, so each is announced.
#[allow(unused_variables)]
pub trait Observer {
    /// The device is about to be opened, or given memory or streams. That may be slow without being hung.
    fn preparing(&mut self, device: Device) {}
    /// These transfers have their memory, and start.
    fn starting(&mut self, transfers: &[Transfer]) {}
    /// Work is about to be handed to this device. Not repeated while the device stays the same.
    fn issuing(&mut self, device: Device) {}
    /// Work that is free to run is under way on these devices. Heard once work has been issued, and
    /// again every 50 ms without news.
    fn waiting(&mut self, devices: &[Device]) {}
    /// An iteration's copies have just been set going: the time to sample a link's state.
    fn in_flight(&mut self, transfers: &[Transfer]) {}
    /// An iteration is done and verified. Warm-ups count.
    fn iteration_done(&mut self) {}
    /// Whether to end the round early, with what has been measured.
    fn should_stop(&mut self) -> bool {
        false
    }
}

/// Hears nothing.
impl Observer for () {}

/// An open back end, with the memory that it has allocated so far.
pub struct Runner {
    backend: Box<dyn Backend>,
    topology: Topology,
    pool: Pool,
    /// Differs in every process and round, so that no data left in memory can pass.
    run: u64,
    stuck: bool,
    notes: Vec<String>,
}

impl Runner {
    pub fn new(backend: Box<dyn Backend>, topology: &Topology) -> Self {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let run =
            random::key([now.as_secs(), now.subsec_nanos().into(), std::process::id().into()]);
        let topology = topology.clone();
        Self { backend, topology, pool: Pool::default(), run, stuck: false, notes: Vec::new() }
    }

    /// The back end in use; never `auto`.
    pub fn kind(&self) -> BackendKind {
        self.backend.kind()
    }

    /// Whether work was left hanging. If so, every later transfer is [`Outcome::Unfinished`], and
    /// the process should end without running the GPU runtime's exit handlers.
    pub fn is_stuck(&self) -> bool {
        self.stuck
    }

    /// What the user should know about how the results were got, each once.
    pub fn notes(&self) -> Vec<String> {
        [self.backend.notes(), self.notes.clone()].concat()
    }

    /// The program that a round would run.
    pub fn plan(&self, round: &[Transfer]) -> Program {
        let round = round.iter().map(|transfer| self.adapt(transfer)).collect();
        Program::new(&self.topology, round, &|gpu| self.backend.has_kernels(gpu))
    }

    /// Whether a round's buffers fit, without allocating any.
    pub fn check(&self, round: &[Transfer], options: &Options) -> Result<(), NoRoom> {
        pool::check(&self.plan(round), &*self.backend, &self.topology, options)
    }

    /// Runs the transfers together, and gives a measurement for each, in their order.
    ///
    /// One that fails drops out, and the others run without it.
    pub fn run(
        &mut self,
        round: &[Transfer],
        options: &Options,
        observer: &mut dyn Observer,
    ) -> Result<Vec<Measurement>, NoRoom> {
        let round: Vec<Transfer> = round.iter().map(|transfer| self.adapt(transfer)).collect();
        self.note_limits(&round);
        let mut outcomes: Vec<Option<Outcome>> = Vec::new();
        for transfer in &round {
            outcomes.push(self.admit(transfer, observer).err().map(Outcome::Failed));
        }
        loop {
            let open: Vec<usize> = (0..round.len()).filter(|&at| outcomes[at].is_none()).collect();
            if open.is_empty() || self.stuck {
                break;
            }
            let program = self.plan(&open.iter().map(|&at| round[at].clone()).collect::<Vec<_>>());
            pool::check(&program, &*self.backend, &self.topology, options)?;
            for (at, outcome) in open.into_iter().zip(self.attempt(&program, options, observer)) {
                outcomes[at] = outcome;
            }
        }
        let outcomes = outcomes.into_iter().map(|outcome| outcome.unwrap_or(Outcome::Unfinished));
        Ok(round
            .into_iter()
            .zip(outcomes)
            .map(|(transfer, outcome)| Measurement { transfer, outcome })
            .collect())
    }

    /// The adapters' names, by the numbers that `I` takes, or why there are none.
    pub fn adapters(&self) -> Result<Vec<String>, Error> {
        self.backend.adapters()
    }

    /// The `I` executor that an `N` stands for.
    fn nearest_adapters(&self, transfer: &Transfer) -> Option<Executor> {
        let (names, executor) = (self.adapters().ok()?, transfer.executor);
        let near = |gpu: Option<u32>, memory: &Memory| {
            let gpu = gpu.or(memory.kind.counts_gpus().then_some(memory.index));
            let name = match gpu {
                Some(gpu) => self.topology.gpus().get(gpu as usize)?.nic.as_ref(),
                None => {
                    let mut adapters = self.topology.adapters().iter();
                    let is_near = |it: &&Adapter| {
                        it.numa == Some(memory.index) && it.is_on_fabric() && !it.is_down()
                    };
                    adapters.find(is_near).map(|adapter| &adapter.name)
                }
            };
            // One adapter is the nearest to everything, and host memory can do with any.
            let place = names.iter().position(|known| Some(known) == name);
            place.or((names.len() == 1 || gpu.is_none()).then_some(0)).map(|place| place as u32)
        };
        let index = near(
            (executor != Executor::NEAREST).then_some(executor.index),
            transfer.sources.first()?,
        )?;
        let part = near(executor.part, transfer.destinations.first()?)?;
        Some(Executor { kind: ExecutorKind::Adapter, index, part: Some(part) })
    }

    /// Finds the adapters of an `N`. Hands a kernel's work to the copy engines, where the GPU has no
    /// kernels and they can do it.
    fn adapt(&self, transfer: &Transfer) -> Transfer {
        let mut adapted = transfer.clone();
        if transfer.executor.kind == ExecutorKind::NearAdapter {
            adapted.executor = self.nearest_adapters(transfer).unwrap_or(transfer.executor);
        }
        if transfer.executor.device().gpu().is_some_and(|gpu| !self.backend.has_kernels(gpu)) {
            adapted.executor.kind = ExecutorKind::Dma;
        }
        if adapted.flaw().is_none() { adapted } else { transfer.clone() }
    }

    fn admit(&mut self, transfer: &Transfer, observer: &mut dyn Observer) -> Result<(), Error> {
        if let Some(flaw) = transfer.flaw() {
            return Err(Error::Unsupported(flaw.to_owned()));
        }
        if self.stuck {
            return Ok(());
        }
        observer.preparing(transfer.executor.device());
        self.backend.admit(transfer)
    }

    fn note_limits(&mut self, round: &[Transfer]) {
        let mut note = |text: &str| {
            if !self.notes.iter().any(|note| note == text) {
                self.notes.push(text.to_owned());
            }
        };
        if round.iter().any(|it| it.executor.part.is_some() && !it.executor.kind.is_adapter()) {
            note("an executor's subindex is ignored: the runtime chooses the engine or chiplet");
        }
        let crowded = |device: Device| {
            let beside = round.iter().filter(|other| other.executor.device() == device);
            device.gpu().is_some() && beside.count() > STREAMS
        };
        if let Some(runtime) = self.backend.kind().vendor().map(|vendor| &vendor.info().runtime)
            && let Some(variable) = runtime.queues_variable
            && std::env::var_os(variable).is_none()
            && round.iter().any(|transfer| crowded(transfer.executor.device()))
        {
            note(&format!(
                "{} runs four streams of a GPU at a time, so more transfers take turns and each \
                 looks faster than it is; set {variable} to their number",
                runtime.name
            ));
        }
    }

    /// Runs a program's iterations. `None` is for a transfer to run again, since another failed.
    fn attempt(
        &mut self,
        program: &Program,
        options: &Options,
        observer: &mut dyn Observer,
    ) -> Vec<Option<Outcome>> {
        let mut outcomes = vec![None; program.transfers.len()];
        let backend = &mut *self.backend;
        let slots = match self.pool.provide(program, backend, &self.topology, options, observer) {
            Ok(slots) => slots,
            Err((slot, error)) => {
                for task in &program.tasks {
                    if task
                        .reads
                        .iter()
                        .chain(&task.writes)
                        .any(|&at| program.layout.slot_of[at] == slot)
                    {
                        outcomes[task.transfer] = Some(Outcome::Failed(error.clone()));
                    }
                }
                return outcomes;
            }
        };
        self.run = self.run.wrapping_add(1);
        let mut operations = operations(program, &slots, options);
        observer.preparing(program.transfers[0].executor.device());
        if let Err((step, error)) = backend.reserve(&operations) {
            outcomes[program.tasks[step].transfer] = Some(Outcome::Failed(error));
            return outcomes;
        }
        let untimed = |transfer: &Transfer| Timing { bytes: transfer.bytes, ..Timing::default() };
        let mut timings = Vec::from_iter(program.transfers.iter().map(untimed));
        backend.begin(&program.transfers);
        observer.starting(&program.transfers);

        let mut timing_since = Instant::now();
        for iteration in 0..options.warmups.saturating_add(MOST_ITERATIONS) {
            let timed = iteration.checked_sub(options.warmups);
            if timed == Some(0) {
                timing_since = Instant::now();
            }
            let enough = timed >= Some(options.iterations.max(1))
                && timing_since.elapsed() >= options.duration;
            if enough || observer.should_stop() {
                break;
            }
            set_patterns(&mut operations, program, self.run, iteration);
            let pass = Pass::run(program, &operations, backend, options.stall, observer);
            self.stuck = pass.is_stuck();
            let whole = pass.judge(&mut outcomes);
            if !whole {
                // What a failed call left half issued must not write into another's buffer.
                if !self.stuck {
                    self.pool.clear(backend);
                }
                return outcomes;
            }
            if timed.is_some() {
                for (transfer, done) in pass.times() {
                    let repeats = f64::from(options.repeats.max(1));
                    timings[transfer].seconds.push((done.seconds / repeats).max(Timing::NO_TIME));
                    timings[transfer].ends.push((done.delay + done.seconds) / repeats);
                }
            }
            observer.iteration_done();
        }
        for (outcome, timing) in outcomes.iter_mut().zip(timings) {
            outcome.get_or_insert(match timing.seconds.is_empty() {
                true => Outcome::Unfinished,
                false => Outcome::Verified(timing),
            });
        }
        outcomes
    }
}

impl Drop for Runner {
    fn drop(&mut self) {
        if self.stuck {
            self.backend.abandon();
        }
    }
}

fn operations(program: &Program, slots: &[Allocation], options: &Options) -> Vec<Operation> {
    let allocations =
        |buffers: &[usize]| buffers.iter().map(|&at| slots[program.layout.slot_of[at]]).collect();
    let steps = program.schedule.steps.iter().zip(&program.tasks).enumerate();
    let operations = steps.map(|(id, (step, task))| {
        let (transfer, timed) = (&program.transfers[task.transfer], task.role == Role::Copy);
        Operation {
            id,
            stream: program.schedule.streams[step.stream],
            executor: task.executor.kind,
            far_adapter: task.executor.far_adapter(),
            sources: allocations(&task.reads),
            destinations: allocations(&task.writes),
            offset: options.offset,
            bytes: transfer.bytes,
            workers: if timed { transfer.workers } else { 0 },
            repeats: if timed { options.repeats.max(1) } else { 1 },
            timed,
            pattern: Pattern::new(0),
        }
    });
    operations.collect()
}

fn set_patterns(operations: &mut [Operation], program: &Program, run: u64, iteration: u32) {
    for (operation, task) in operations.iter_mut().zip(&program.tasks) {
        let transfer = &program.transfers[task.transfer];
        let sum = Pattern {
            key: random::key([run, task.transfer as u64, iteration.into()]),
            terms: transfer.sources.len().max(1) as u32,
            constant: transfer.sources.is_empty() && transfer.executor.kind == ExecutorKind::Dma,
        };
        operation.pattern = if let Role::Fill(term) = task.role { sum.term(term) } else { sum };
    }
}
