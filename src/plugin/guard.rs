//! The one boundary at which a panic stops. None may reach Slurm: a crash can drain the node.

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};

thread_local! {
    static LAST_PANIC: Cell<Option<String>> = const { Cell::new(None) };
}

/// Makes a panic silent, and keeps its place for [`catch`] to report.
///
/// The plugin has its own copy of the standard library, so no other code is affected.
pub(super) fn silence_panics() {
    panic::set_hook(Box::new(|info| LAST_PANIC.set(Some(info.to_string().replace('\n', " ")))));
}

/// The result of `work`, or one line on its panic.
pub(super) fn catch<T>(work: impl FnOnce() -> T) -> Result<T, String> {
    panic::catch_unwind(AssertUnwindSafe(work)).map_err(|_| {
        format!("internal fault, please report it: {}", LAST_PANIC.take().unwrap_or_default())
    })
}
