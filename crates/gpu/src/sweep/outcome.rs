//! What became of a transfer.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Device, Error, Mismatch, Transfer};

/// A transfer and its outcome.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Measurement {
    /// As it ran: on a GPU for which we have no kernels, a copy engine stands in for `G`.
    pub transfer: Transfer,
    pub outcome: Outcome,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Outcome {
    /// Every iteration delivered the right data.
    Verified(Timing),
    /// Wrong data arrived.
    Corrupt(Mismatch),
    /// The back end could not run it.
    Failed(Error),
    /// Work of its own was under way on this device, and made no progress.
    Hung(Device),
    /// It was held up by another's hang, or the run was stopped. Nothing is known of it.
    Unfinished,
}

impl Outcome {
    pub fn timing(&self) -> Option<&Timing> {
        match self {
            Self::Verified(timing) => Some(timing),
            _ => None,
        }
    }

    /// The rate in GB/s, if the transfer was verified and timed.
    pub fn gbps(&self) -> Option<f64> {
        self.timing().and_then(Timing::gbps)
    }

    /// Whether the transfer is known to have gone wrong.
    pub fn is_failure(&self) -> bool {
        !matches!(self, Self::Verified(_) | Self::Unfinished)
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Verified(timing) => match timing.gbps() {
                Some(gbps) => write!(f, "{gbps:.2} GB/s"),
                None => f.write_str("verified, but not timed"),
            },
            Self::Corrupt(mismatch) => write!(f, "wrong data {mismatch}"),
            Self::Failed(error) => error.fmt(f),
            Self::Hung(device) => write!(f, "no progress on {}", device.name()),
            Self::Unfinished => f.write_str("not finished"),
        }
    }
}

/// The times of a transfer's iterations, after the warm-up.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Timing {
    pub bytes: u64,
    /// In the order in which they ran. Never empty.
    pub seconds: Vec<f64>,
    /// The same from the start of the round, which is more if the transfer waited for its turn.
    pub ends: Vec<f64>,
}

impl Timing {
    /// Stands for a time of zero or less, so that no rate is infinite. No clock resolves less.
    pub(super) const NO_TIME: f64 = 1e-9;

    /// The times of the iterations that the clock saw.
    pub fn seen(&self) -> impl Iterator<Item = f64> {
        self.seconds.iter().copied().filter(|seconds| *seconds > Self::NO_TIME)
    }

    /// The median of the times that the clock saw, which one disturbed iteration does not move.
    pub fn median(&self) -> Option<f64> {
        median(self.seen().collect())
    }

    /// The median time from the start of its round to its end.
    pub fn median_end(&self) -> Option<f64> {
        self.median().and(median(self.ends.clone()))
    }

    /// The rate of the fastest iteration that the clock saw. A disturbance only slows a copy down.
    pub fn best_gbps(&self) -> Option<f64> {
        Some(self.bytes as f64 / self.seen().reduce(f64::min)? / 1e9)
    }

    /// The rate at the median time, in units of 10^9 bytes a second.
    pub fn gbps(&self) -> Option<f64> {
        Some(self.bytes as f64 / self.median()? / 1e9)
    }
}

pub fn median(mut values: Vec<f64>) -> Option<f64> {
    values.sort_by(f64::total_cmp);
    Some((values.get(values.len().checked_sub(1)? / 2)? + values[values.len() / 2]) / 2.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_iteration_that_took_no_time_counts_toward_no_rate() {
        let rate = |seconds: &[f64]| {
            Timing { bytes: 1 << 30, seconds: seconds.into(), ends: Vec::new() }.gbps()
        };
        assert_eq!(rate(&[Timing::NO_TIME, 0.25, Timing::NO_TIME]), Some(4.294967296));
        assert_eq!(rate(&[Timing::NO_TIME]), None);
    }

    #[test]
    fn an_iteration_that_took_no_time_is_not_the_fastest() {
        let best = |seconds: &[f64]| {
            Timing { bytes: 1 << 30, seconds: seconds.into(), ends: Vec::new() }.best_gbps()
        };
        assert_eq!(best(&[0.5, Timing::NO_TIME, 0.25]), Some(4.294967296));
        assert_eq!(best(&[Timing::NO_TIME]), None);
    }
}
