//! How long the health check may take, which the prolog and the command must agree on.

use std::time::Duration;

/// Without `PrologFlags=Alloc`, a prolog of 20 s kills `srun`.
pub const DEFAULT_DEADLINE: Duration = Duration::from_secs(12);

/// The most that the prolog or the epilog takes beyond the deadline.
pub const OVERRUN: Duration = Duration::from_secs(2);

/// Work that makes no progress for this long is hung.
pub const STALL: Duration = Duration::from_secs(5);
