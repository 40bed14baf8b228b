//! The memory that a stream's unfinished work may use. It is neither freed nor shown to the host
//! until an event behind that work has been seen to be reached.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;

use super::memory::Lease;

enum Entry {
    Uses {
        _lease: Lease,
    },
    /// Once this stream is past the entry, the other is past the mark.
    WaitsFor(Mark),
}

/// One stream's entries, in the order of its work.
#[derive(Default)]
pub(super) struct InFlight {
    entries: RefCell<VecDeque<Entry>>,
    /// How many entries have left the front.
    retired: Cell<usize>,
}

/// A place in a stream's work.
#[derive(Clone)]
pub(super) struct Mark {
    stream: Rc<InFlight>,
    entries_before: usize,
}

impl InFlight {
    pub(super) fn uses(&self, lease: Lease) {
        self.entries.borrow_mut().push_back(Entry::Uses { _lease: lease });
    }

    pub(super) fn waits_for(&self, mark: Mark) {
        self.entries.borrow_mut().push_back(Entry::WaitsFor(mark));
    }

    /// The place behind all the work that has been issued so far.
    pub(super) fn mark(self: &Rc<Self>) -> Mark {
        let entries_before = self.retired.get() + self.entries.borrow().len();
        Mark { stream: self.clone(), entries_before }
    }
}

impl Mark {
    /// Lets go of what the work before the mark used, and the work that it waited for.
    pub(super) fn retire(self) {
        let mut marks = vec![self];
        while let Some(Self { stream, entries_before }) = marks.pop() {
            let count = entries_before.saturating_sub(stream.retired.get());
            stream.retired.set(stream.retired.get() + count);
            for entry in stream.entries.borrow_mut().drain(..count) {
                if let Entry::WaitsFor(mark) = entry {
                    marks.push(mark);
                }
            }
        }
    }
}

impl Drop for InFlight {
    /// Work that was never seen to end may still be running, so its memory is kept for good.
    fn drop(&mut self) {
        self.entries.take().into_iter().for_each(std::mem::forget);
    }
}
