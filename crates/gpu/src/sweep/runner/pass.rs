//! One iteration: issuing a program's steps, and watching them finish.
//!
//! A GPU's stream can wait for another GPU's event by itself. Where a host thread is either end of
//! a wait, the step is held back here until what it waits for is over.

use std::time::Duration;

use super::Observer;
use crate::sweep::backend::{Backend, Done, Operation};
use crate::sweep::watchdog::{TICK, Watchdog};
use crate::sweep::{Device, Error, Outcome, Program, Role};

/// How long work under way may still take once the observer has asked to stop.
const GRACE: Duration = Duration::from_secs(1);

#[derive(Clone, Debug)]
enum State {
    Held,
    Issued,
    Over(Result<Done, Error>),
}

pub(super) struct Pass<'a> {
    program: &'a Program,
    states: Vec<State>,
    /// After an error nothing more is issued, since other steps relied on that one's waits.
    failed: bool,
    stalled: bool,
}

impl<'a> Pass<'a> {
    pub(super) fn run(
        program: &'a Program,
        operations: &[Operation],
        backend: &mut dyn Backend,
        stall: Duration,
        observer: &mut dyn Observer,
    ) -> Self {
        let states = vec![State::Held; operations.len()];
        let mut pass = Self { program, states, failed: false, stalled: false };
        let mut sampled = false;
        let mut watchdog = Watchdog::new(backend.now());
        loop {
            let issued = pass.issue(operations, backend, observer);
            if issued {
                watchdog = Watchdog::new(backend.now());
            }
            if !sampled && pass.copies_started() {
                sampled = true;
                observer.in_flight(&program.transfers);
            }
            if !pass.is_stuck() {
                return pass;
            }
            if issued {
                // If the poll blocks, the device last issued to is no more suspect than the others.
                observer.waiting(&pass.running_devices());
            }
            let finished = backend.poll(TICK.min(stall));
            if finished.is_empty() {
                observer.waiting(&pass.running_devices());
                let waited = watchdog.look(backend.now());
                pass.stalled = waited >= stall;
                if pass.stalled || (waited >= GRACE && observer.should_stop()) {
                    return pass;
                }
            }
            for (step, result) in finished {
                pass.failed |= result.is_err();
                pass.states[step] = State::Over(result);
                watchdog = Watchdog::new(backend.now());
            }
        }
    }

    fn device(&self, step: usize) -> Device {
        self.program.tasks[step].executor.device()
    }

    fn is_over(&self, step: usize) -> bool {
        matches!(self.states[step], State::Over(_))
    }

    /// Issues every step that need not be held back, and tells whether there was one.
    fn issue(
        &mut self,
        operations: &[Operation],
        backend: &mut dyn Backend,
        observer: &mut dyn Observer,
    ) -> bool {
        let schedule = &self.program.schedule;
        let mut held = vec![false; schedule.streams.len()];
        let mut last = None;
        for (id, step) in schedule.steps.iter().enumerate() {
            if self.failed || held[step.stream] || !matches!(self.states[id], State::Held) {
                continue;
            }
            let device = self.device(id);
            let waits: Vec<usize> =
                step.waits.iter().copied().filter(|&at| !self.is_over(at)).collect();
            let by_event = |&other: &usize| {
                let issued = matches!(self.states[other], State::Issued);
                issued && device.gpu().is_some() && self.device(other).gpu().is_some()
            };
            if !waits.iter().all(by_event) {
                held[step.stream] = true;
                continue;
            }
            if last.replace(device) != Some(device) {
                observer.issuing(device);
            }
            let issued = backend.issue(&operations[id], &waits);
            self.failed = issued.is_err();
            self.states[id] =
                issued.map_or_else(|error| State::Over(Err(error)), |()| State::Issued);
        }
        last.is_some()
    }

    fn copies_started(&self) -> bool {
        self.program.tasks.iter().zip(&self.states).all(|(task, state)| match task.role {
            Role::Fill(_) | Role::Upload => matches!(state, State::Over(_)),
            Role::Copy => !matches!(state, State::Held),
            Role::ReadBack | Role::Verify => true,
        })
    }

    fn issued(&self) -> impl Iterator<Item = usize> + '_ {
        (0..self.states.len()).filter(|&step| matches!(self.states[step], State::Issued))
    }

    /// The unfinished steps that wait for no other. Only these can be at fault for a stall.
    fn running(&self) -> impl Iterator<Item = usize> + '_ {
        let schedule = &self.program.schedule;
        self.issued()
            .filter(|&step| !self.issued().any(|other| schedule.happens_before(other, step)))
    }

    fn running_devices(&self) -> Vec<Device> {
        let mut devices: Vec<Device> = self.running().map(|step| self.device(step)).collect();
        devices.sort_unstable();
        devices.dedup();
        devices
    }

    /// Whether the back end still has work of this pass.
    pub(super) fn is_stuck(&self) -> bool {
        self.issued().next().is_some()
    }

    /// Gives each transfer its first fault or its hardware error, and tells whether every step ran.
    pub(super) fn judge(&self, outcomes: &mut [Option<Outcome>]) -> bool {
        let mut blame = |step: usize, outcome| {
            let known = &mut outcomes[self.program.tasks[step].transfer];
            if known.is_none() || matches!(outcome, Outcome::Failed(Error::Hardware(_))) {
                *known = Some(outcome);
            }
        };
        for (step, state) in self.states.iter().enumerate() {
            match state {
                State::Over(Err(error)) => blame(step, Outcome::Failed(error.clone())),
                State::Over(Ok(Done { mismatch: Some(mismatch), .. })) if !self.failed => {
                    blame(step, Outcome::Corrupt(*mismatch));
                }
                _ => {}
            }
        }
        if self.stalled {
            self.running().for_each(|step| blame(step, Outcome::Hung(self.device(step))));
        }
        !self.failed && !self.is_stuck()
    }

    /// Each transfer's index, and how its copy went.
    pub(super) fn times(&self) -> impl Iterator<Item = (usize, Done)> + '_ {
        self.program.tasks.iter().zip(&self.states).filter_map(|(task, state)| match state {
            State::Over(Ok(done)) if task.role == Role::Copy => Some((task.transfer, *done)),
            _ => None,
        })
    }
}
