//! One GPU's streams, and the work that is under way on them.

use std::collections::{BTreeMap, VecDeque};

use crate::driver::gpu::{
    Cause, Context, Error, Event, Flavor, Kernels, Launch, Span, Stream, VerifyResults,
};
use crate::sweep::backend::{Completion, Done, Operation};
use crate::sweep::{ExecutorKind, Pattern};

/// More operations than the largest test puts on one GPU.
const MOST_PENDING: usize = 8192;

/// What follows one operation. Each is used again and again, since events are slow to make.
struct Marker {
    /// Its place among the reports.
    number: usize,
    end: Event,
    /// These two bracket a timed operation.
    start: Event,
    stop: Event,
}

struct Pending {
    id: usize,
    marker: Marker,
    timed: bool,
    /// For a check: how many blocks must report, and what they compare with.
    check: Option<(u64, Pattern)>,
}

pub(super) struct Queues {
    pub(super) context: Context,
    pub(super) free_bytes: u64,
    /// The kernels, or why there are none.
    pub(super) kernels: Result<Kernels, Error>,
    block_size: u32,
    streams: BTreeMap<usize, Stream>,
    pending: BTreeMap<usize, VecDeque<Pending>>,
    idle: Vec<Marker>,
    markers: usize,
    /// Where the timed operations that are under way began.
    origin: Event,
    /// So many streams never wait for each other's turn before they start.
    side_by_side: usize,
    reports: VerifyResults,
}

impl Queues {
    pub(super) fn open(
        context: Context,
        arch: Option<&str>,
        block_size: u32,
        flavor: Flavor,
    ) -> Result<Self, Error> {
        let reports = VerifyResults::new(context, MOST_PENDING)?;
        let kernels = match Kernels::load(context, arch) {
            Err(error) if error.cause == Cause::Hardware => return Err(error),
            kernels => kernels,
        };
        Ok(Self {
            context,
            kernels,
            free_bytes: context.free_bytes()?,
            block_size,
            streams: BTreeMap::new(),
            pending: BTreeMap::new(),
            idle: Vec::new(),
            markers: 0,
            origin: context.event(true)?,
            // HIP's few queues also serve its own work. CUDA has 8 connections to a GPU.
            side_by_side: if flavor == Flavor::Hip { 1 } else { 8 },
            reports,
        })
    }

    pub(super) fn is_idle(&self) -> bool {
        self.pending.values().all(VecDeque::is_empty)
    }

    /// The event that marks the end of an unfinished operation.
    pub(super) fn end_of(&self, id: usize) -> Option<&Event> {
        self.pending
            .values()
            .flatten()
            .find(|pending| pending.id == id)
            .map(|pending| &pending.marker.end)
    }

    /// Makes an operation's stream, and markers for it and for so many operations before it.
    pub(super) fn reserve(&mut self, operation: &Operation, earlier: usize) -> Result<(), Error> {
        if !self.streams.contains_key(&operation.stream.number) {
            self.streams.insert(operation.stream.number, self.context.stream()?);
        }
        while self.idle.len() <= earlier {
            let event = |timing| self.context.event(timing);
            let (end, start, stop) = (event(false)?, event(true)?, event(true)?);
            self.idle.push(Marker { number: self.markers, end, start, stop });
            self.markers += 1;
        }
        Ok(())
    }

    /// Holds a reserved operation's stream until an event is reached.
    pub(super) fn wait(&self, operation: &Operation, event: &Event) -> Result<(), Error> {
        self.streams[&operation.stream.number].wait(event)
    }

    /// Issues a reserved operation.
    pub(super) fn issue(
        &mut self,
        operation: &Operation,
        sources: &[Span<'_>],
        destinations: &[Span<'_>],
    ) -> Result<(), Error> {
        let stream = &self.streams[&operation.stream.number];
        let marker = self.idle.last().expect("the operation was reserved");
        let checks = destinations.is_empty();
        if checks {
            self.reports.clear(stream, marker.number)?;
        }
        if operation.timed {
            if !self.pending.values().flatten().any(|pending| pending.timed) {
                stream.record(&self.origin)?;
            }
            stream.record(&marker.start)?;
        }
        let mut blocks = 0;
        for _ in 0..operation.repeats {
            if operation.executor == ExecutorKind::Dma {
                destinations.iter().try_for_each(|&to| match sources.first() {
                    Some(&from) => stream.copy(to, from),
                    None => stream.set(to, operation.pattern.word(0)),
                })?;
            } else {
                let launch = Launch {
                    sources,
                    destinations,
                    pattern: operation.pattern,
                    blocks: operation.workers,
                    block_size: self.block_size,
                    report: self.reports.span(marker.number),
                };
                blocks += u64::from(
                    self.kernels.as_ref().map_err(Error::clone)?.launch(stream, &launch)?,
                );
            }
        }
        if operation.timed {
            stream.record(&marker.stop)?;
        }
        if checks {
            self.reports.fetch(stream, marker.number)?;
        }
        stream.record(&marker.end)?;

        let (id, timed, check) =
            (operation.id, operation.timed, checks.then_some((blocks, operation.pattern)));
        let pending = self.idle.pop().map(|marker| Pending { id, marker, timed, check });
        self.pending.entry(operation.stream.number).or_default().extend(pending);
        Ok(())
    }

    /// Takes the operations that have ended. It does not wait.
    pub(super) fn collect(&mut self, finished: &mut Vec<Completion>) {
        let origin = Some(&self.origin).filter(|_| self.streams.len() > self.side_by_side);
        for queue in self.pending.values_mut() {
            while let Some(result) =
                queue.front().and_then(|front| front.result(&self.reports, origin).transpose())
            {
                let Some(Pending { id, marker, .. }) = queue.pop_front() else { break };
                finished.push((id, result.map_err(Into::into)));
                self.idle.push(marker);
            }
        }
    }
}

impl Pending {
    fn result(
        &self,
        reports: &VerifyResults,
        origin: Option<&Event>,
    ) -> Result<Option<Done>, Error> {
        if !self.marker.end.is_reached()? {
            return Ok(None);
        }
        let mut done = Done::default();
        if self.timed {
            done.seconds = self.marker.stop.seconds_since(&self.marker.start)?;
            // Its stream may have been quicker than the origin's.
            if let Some(origin) = origin
                && origin.is_reached()?
            {
                done.delay = self.marker.start.seconds_since(origin)?.max(0.0);
            }
        }
        if let Some((blocks, pattern)) = self.check {
            done.mismatch = reports.read(self.marker.number, blocks, pattern)?;
        }
        Ok(Some(done))
    }
}
