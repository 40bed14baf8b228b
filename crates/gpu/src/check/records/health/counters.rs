//! Following error counters that a driver may reset, and how fast they rise.

use serde::{Deserialize, Serialize};

use crate::check::reading::Counts;

const HOUR: f64 = 3600.0;
/// The least time between two samples, which bounds their number.
const SPACING: f64 = 300.0;

/// Moves `last` to a new reading, and gives each counter's rise. All start at 0 in a boot, and one
/// that fell has started again. One that cannot be read just now keeps its value.
///
/// A reading that `is_stale` began before the last one ended, so a lower value in it is no reset.
pub(super) fn advance(last: &mut Counts, now: &Counts, is_stale: bool) -> Counts {
    let mut rises = Counts::new();
    for (name, &count) in now {
        let before = last.get(name).copied().unwrap_or(0);
        if count != before && (count > before || !is_stale) {
            last.insert(name.clone(), count);
            rises.insert(name.clone(), count.checked_sub(before).unwrap_or(count));
        }
    }
    rises.retain(|_, rise| *rise > 0);
    rises
}

pub(super) fn add(totals: &mut Counts, rises: Counts) {
    for (name, rise) in rises {
        let total = totals.entry(name).or_default();
        *total = total.saturating_add(rise);
    }
}

/// Counts as in `RAS umc +1, ECC +2`.
pub(super) fn listed<'a>(counts: impl IntoIterator<Item = (&'a String, &'a u64)>) -> String {
    Vec::from_iter(counts.into_iter().map(|(name, rise)| format!("{name} +{rise}"))).join(", ")
}

/// Counters that are judged by their rise in the last hour.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Rates {
    last: Counts,
    /// What they have counted in this boot, over all resets.
    totals: Counts,
    /// The totals at some seconds since the boot: those of the last hour, and one before it.
    samples: Vec<(f64, Counts)>,
}

impl Rates {
    /// Counters that are known to have been at 0 when the node booted.
    pub(super) fn since_boot() -> Self {
        Self { samples: vec![(0.0, Counts::new())], ..Self::default() }
    }

    pub(super) fn starting_at(counts: &Counts, time: f64) -> Self {
        Self { last: counts.clone(), totals: counts.clone(), samples: vec![(time, counts.clone())] }
    }

    pub(super) fn advance(&mut self, now: &Counts, time: f64, is_stale: bool) {
        let rises = advance(&mut self.last, now, is_stale);
        add(&mut self.totals, rises);
        if self.samples.last().is_none_or(|(last, _)| time >= last + SPACING) {
            self.samples.push((time, self.totals.clone()));
        }
        let older = self.samples.partition_point(|(then, _)| *then <= time - HOUR);
        self.samples.drain(..older.saturating_sub(1));
    }

    /// Forgets what has been counted so far.
    pub(super) fn restart(&mut self, time: f64) {
        self.samples = vec![(time, self.totals.clone())];
    }

    /// Each counter's rise in the hour before `time`. Between two samples it is taken to rise evenly.
    pub(super) fn last_hour(&self, time: f64) -> Counts {
        let Some((from, first)) = self.samples.first() else { return Counts::new() };
        let (to, second) = self.samples.get(1).map_or((time, &self.totals), |(to, it)| (*to, it));
        let share =
            if time - HOUR > *from { ((time - HOUR - from) / (to - from)).min(1.0) } else { 0.0 };
        let rise = |(name, total): (&String, &u64)| {
            let [first, second] =
                [first, second].map(|it| it.get(name).copied().unwrap_or(0) as f64);
            (name.clone(), total.saturating_sub((first + share * (second - first)).round() as u64))
        };
        self.totals.iter().map(rise).collect()
    }
}
