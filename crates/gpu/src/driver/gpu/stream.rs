//! Streams, events and the runtime's own copies.

use std::cell::RefCell;
use std::rc::Rc;

use super::api::constants::*;
use super::api::{Handle, Specific};
use super::in_flight::{InFlight, Mark};
use super::{Context, Error, Span};

pub struct Stream {
    pub(super) context: Context,
    pub(super) handle: Handle,
    in_flight: Rc<InFlight>,
}

pub struct Event {
    context: Context,
    handle: Handle,
    /// Where it was last recorded.
    mark: RefCell<Option<Mark>>,
}

impl Context {
    pub fn stream(self) -> Result<Stream, Error> {
        let mut handle = Handle::NULL;
        // SAFETY: the stream goes to a handle of ours.
        unsafe { self.enter()?.stream_create(&mut handle, STREAM_NON_BLOCKING) }?;
        Ok(Stream { context: self, handle, in_flight: Rc::default() })
    }

    /// An event that only orders work is cheaper than one that also keeps the time.
    pub fn event(self, timing: bool) -> Result<Event, Error> {
        let mut handle = Handle::NULL;
        // SAFETY: the event goes to a handle of ours.
        unsafe {
            self.enter()?.event_create(&mut handle, if timing { 0 } else { EVENT_NO_TIMING })
        }?;
        Ok(Event { context: self, handle, mark: RefCell::default() })
    }
}

impl Stream {
    /// Goes before any call that hands these spans to the GPU, since even one that fails may start.
    pub(super) fn hold<'a>(&self, spans: impl IntoIterator<Item = Span<'a>>) -> Result<(), Error> {
        for span in spans {
            self.in_flight.uses(span.lease()?);
        }
        Ok(())
    }

    /// Records an event of the same device.
    pub fn record(&self, event: &Event) -> Result<(), Error> {
        // After a failure, the event says nothing of any work.
        event.mark.take();
        // SAFETY: both handles are live.
        unsafe { self.context.enter()?.event_record(event.handle, self.handle) }?;
        event.mark.replace(Some(self.in_flight.mark()));
        Ok(())
    }

    /// Holds later work until the event's latest record is reached. It may be another device's.
    pub fn wait(&self, event: &Event) -> Result<(), Error> {
        // SAFETY: both handles are live, and the flags must be 0.
        unsafe { self.context.enter()?.stream_wait(self.handle, event.handle, 0) }?;
        if let Some(mark) = event.mark.borrow().clone() {
            self.in_flight.waits_for(mark);
        }
        Ok(())
    }

    pub fn copy(&self, to: Span<'_>, from: Span<'_>) -> Result<(), Error> {
        let bytes = to.bytes.min(from.bytes) as usize;
        self.hold([to, from])?;
        // SAFETY: the stream is live, and both spans are held and have that many bytes.
        unsafe {
            match &self.context.enter()?.specific {
                Specific::Hip(hip) => {
                    hip.copy(to.address, from.address, bytes, COPY_BY_ADDRESS, self.handle)
                }
                Specific::Cuda(cuda) => cuda.copy(to.address, from.address, bytes, self.handle),
            }
        }
    }

    pub fn set(&self, span: Span<'_>, word: u32) -> Result<(), Error> {
        self.hold([span])?;
        // SAFETY: the stream is live, and the span is held and is whole, aligned words.
        unsafe {
            self.context.enter()?.set_words(
                span.address,
                word,
                span.bytes as usize / 4,
                self.handle,
            )
        }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: the handle is live, and not used again.
        let _ = self.context.enter().and_then(|api| unsafe { api.stream_destroy(self.handle) });
    }
}

impl Event {
    /// Whether the work before its record is over. It does not wait.
    pub(crate) fn is_reached(&self) -> Result<bool, Error> {
        // SAFETY: the handle is live.
        match unsafe { self.context.enter()?.event_query(self.handle) } {
            Err(error) if error.code == NOT_READY => return Ok(false),
            result => result?,
        }
        if let Some(mark) = self.mark.take() {
            mark.retire();
        }
        Ok(true)
    }

    /// The time from an earlier event. Both must keep time, and have been reached.
    pub(crate) fn seconds_since(&self, start: &Self) -> Result<f64, Error> {
        let mut milliseconds = 0.0;
        // SAFETY: both handles are live, and the time goes to a float of ours.
        unsafe {
            self.context.enter()?.event_elapsed(&mut milliseconds, start.handle, self.handle)
        }?;
        Ok(f64::from(milliseconds) / 1e3)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the handle is live, and not used again.
        let _ = self.context.enter().and_then(|api| unsafe { api.event_destroy(self.handle) });
    }
}
