//! The Slurm releases whose SPANK interface this library is known to fit.

use std::fmt;

/// A Slurm release, without its maintenance number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Release {
    pub year: u32,
    pub month: u32,
}

/// The API number of the first of [`KNOWN`]; each later release adds one.
const FIRST_API: u32 = 38;

/// Add a release only after reading the changes to its `spank.h`, and to the client's internals
/// that `plugin::ffi` uses.
pub const KNOWN: [Release; 9] = [
    Release { year: 22, month: 5 },
    Release { year: 23, month: 2 },
    Release { year: 23, month: 11 },
    Release { year: 24, month: 5 },
    Release { year: 24, month: 11 },
    Release { year: 25, month: 5 },
    Release { year: 25, month: 11 },
    Release { year: 26, month: 5 },
    Release { year: 26, month: 11 },
];

impl Release {
    /// The known release whose `slurm_api_version()` is this.
    pub fn of_api(version: u32) -> Option<Self> {
        KNOWN.get((version >> 16).checked_sub(FIRST_API)? as usize).copied()
    }

    /// The release in what a Slurm program prints for `-V`, such as `slurm-wlm 22.05.8`.
    pub fn of_version(text: &str) -> Option<Self> {
        let mut numbers = text.split_whitespace().nth(1)?.split('.').map(str::parse);
        Some(Self { year: numbers.next()?.ok()?, month: numbers.next()?.ok()? })
    }

    /// The release that a plugin's `plugin_version` names.
    pub fn of_plugin_version(version: u32) -> Self {
        Self { year: version >> 16, month: version >> 8 & 0xff }
    }

    /// The number that Slurm compares with a plugin's `plugin_version`.
    pub fn plugin_version(self) -> u32 {
        self.year << 16 | self.month << 8
    }
}

impl fmt::Display for Release {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{:02}", self.year, self.month)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_known_api_numbers_name_a_release() {
        let name = |api: u32| Release::of_api(api << 16).map(|release| release.to_string());
        assert_eq!([38, 42, 46].map(|api| name(api).unwrap()), ["22.05", "24.11", "26.11"]);
        assert_eq!([0, 37, 47].map(name), [None, None, None]);
    }
}
