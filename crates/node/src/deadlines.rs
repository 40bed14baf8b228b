//! What the plugin needs of the health check: verdicts, weak links and draining.

pub mod drain;
pub mod identity;
pub mod state;
pub mod verdict;
pub mod weak;

use std::time::Duration;

/// Without `PrologFlags=Alloc`, a prolog of 20 s kills `srun`.
pub const DEFAULT_DEADLINE: Duration = Duration::from_secs(12);

/// The most that the prolog or the epilog takes beyond the deadline.
pub const OVERRUN: Duration = Duration::from_secs(2);

/// Work that makes no progress for this long is hung.
pub const STALL: Duration = Duration::from_secs(5);

/// What is wrong with settings that are legal and can hardly be meant, each with its cure.
/// The floor is in percent.
#[cfg(feature = "cli")]
pub fn doubtful_settings(floor: Option<f64>, deadline: Option<Duration>) -> Vec<(String, String)> {
    let mut doubts = Vec::new();
    match floor {
        Some(floor @ ..5.0) => doubts.push((
            format!("a floor of {floor} is in percent, so next to no slow link will fail"),
            "for 60% write 60".to_owned(),
        )),
        Some(floor) if floor > 90.0 => doubts.push((
            format!("a floor of {floor}% will fail healthy links, whose rates vary"),
            "use 90 or less, such as 60".to_owned(),
        )),
        _ => {}
    }
    let least = STALL + Duration::from_secs(2);
    if let Some(deadline) = deadline.filter(|deadline| *deadline < least) {
        doubts.push((
            format!("a deadline of {deadline:?} finds no hang, which takes {STALL:?} to tell"),
            format!("allow {least:?} or more"),
        ));
    }
    doubts
}

/// The variable that names syslog's socket, or is `off`.
pub const SYSLOG_VARIABLE: &str = "TOPOBIND_SYSLOG";
