//! The one rule by which work is hung: no progress in a stretch of time during which its process ran.

use std::time::{Duration, Instant};

/// How often a watcher looks.
pub const TICK: Duration = Duration::from_millis(50);
/// The most that counts of the time between two looks. The watcher sleeps for less, so after a
/// longer gap the process or its whole machine was paused, and the GPU may not have run either.
const LONGEST_STEP: Duration = Duration::from_millis(200);

/// A watchdog timer. It reads no clock itself: its watcher tells it the time.
#[derive(Clone, Copy, Debug)]
pub struct Watchdog {
    last_look: Instant,
    waited: Duration,
}

impl Watchdog {
    /// Starts at the time of the latest progress.
    pub fn new(now: Instant) -> Self {
        Self { last_look: now, waited: Duration::ZERO }
    }

    /// Notes a look that found no progress, and tells for how long there has been none.
    pub fn look(&mut self, now: Instant) -> Duration {
        self.waited += now.saturating_duration_since(self.last_look).min(LONGEST_STEP);
        self.last_look = now;
        self.waited
    }

    /// Notes a look at which the process was known not to run.
    pub fn skip(&mut self, now: Instant) {
        self.last_look = now;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn steady_looks_add_up_and_a_pause_counts_for_little() {
        let start = Instant::now();
        let mut watchdog = Watchdog::new(start);
        let waited = (1..=100).map(|look| watchdog.look(start + TICK * look)).last();
        assert_eq!(waited, Some(Duration::from_secs(5)));
        let after_an_hour = Watchdog::new(start).look(start + Duration::from_secs(3600));
        assert!(after_an_hour < Duration::from_secs(1));
    }
}
