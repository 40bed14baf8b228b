//! A buffer that host threads and devices take turns at, so that Rust never holds a reference to
//! memory that a GPU or an adapter is using.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, TryLockError};

use super::HostBuffer;

/// Either one host thread has the buffer, or any number of pieces of GPU work have a loan of it.
#[derive(Clone)]
pub struct SharedBuffer(Arc<Inner>);

struct Inner {
    buffer: Mutex<HostBuffer>,
    /// Raised only under the mutex.
    loans: AtomicUsize,
    extent: (u64, u64),
}

/// A host thread's turn. It gives out only the words, so the buffer cannot be swapped out.
pub struct Words<'a>(MutexGuard<'a, HostBuffer>);

/// Keeps host threads off the buffer until it is dropped.
pub(in crate::driver) struct Loan(Arc<Inner>);

impl SharedBuffer {
    pub fn new(mut buffer: HostBuffer) -> Self {
        let extent = (buffer.as_mut_ptr().expose_provenance() as u64, 4 * buffer.len() as u64);
        Self(Arc::new(Inner { buffer: Mutex::new(buffer), loans: AtomicUsize::new(0), extent }))
    }

    /// Its address and its bytes.
    pub(in crate::driver) fn extent(&self) -> (u64, u64) {
        self.0.extent
    }

    /// Waits for other host threads. `None` if a GPU may still be using the buffer.
    pub fn lock(&self) -> Option<Words<'_>> {
        let buffer = self.0.buffer.lock().unwrap_or_else(PoisonError::into_inner);
        (self.0.loans.load(Ordering::Acquire) == 0).then(|| Words(buffer))
    }

    /// `None` if a host thread has the buffer.
    pub(in crate::driver) fn lend(&self) -> Option<Loan> {
        let turn = self.0.buffer.try_lock();
        if matches!(turn, Err(TryLockError::WouldBlock)) {
            return None;
        }
        self.0.loans.fetch_add(1, Ordering::Relaxed);
        Some(Loan(self.0.clone()))
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        self.0.loans.fetch_sub(1, Ordering::Release);
    }
}

impl Deref for Words<'_> {
    type Target = [u32];

    fn deref(&self) -> &[u32] {
        &self.0
    }
}

impl DerefMut for Words<'_> {
    fn deref_mut(&mut self) -> &mut [u32] {
        &mut self.0
    }
}
