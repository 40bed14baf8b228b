//! The kinds of finding, and the verdicts that a site gives them with `fail=`, `warn=` and `ignore=`.

use serde::{Deserialize, Serialize};
use strum::VariantNames;

use super::Verdict;
use crate::syntax::quoted;

/// What is wrong, the gravest first.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    strum::Display,
    VariantNames,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Kind {
    Hung,
    Missing,
    Corrupt,
    /// Errors were counted or logged, or the driver asks for a repair.
    Errors,
    /// The runtime cannot start, or the NVSwitch fabric does not take a GPU.
    Unusable,
    /// Links or lanes are lost.
    Link,
    Slow,
    /// A network port is down, slow or loses packets.
    Network,
    /// The hardware has cut a GPU's clocks.
    Throttled,
    /// A process of a job that has ended still holds a GPU.
    Leftover,
    /// One check after another could not test a GPU.
    Untested,
}

/// The finer names within the kinds, besides `xid:N` and `sxid:N`.
const CODES: [&str; 17] = [
    "uncorrectable",
    "corrected",
    "remap-failed",
    "remap-pending",
    "recovery",
    "reset",
    "reset-failed",
    "fabric",
    "pcie",
    "port-down",
    "port-slow",
    "port-errors",
    "port-flaps",
    "adapter-pcie",
    "loopback",
    "loopback-slow",
    "loopback-data",
];

/// A site's verdicts, where [`Verdict::Pass`] ignores a finding.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Policy(Vec<(String, Verdict)>);

impl Policy {
    /// Each verdict with the key that gives it.
    pub const KEYS: [(&str, Verdict); 3] =
        [("fail", Verdict::Fail), ("warn", Verdict::Warn), ("ignore", Verdict::Pass)];

    /// Gives a verdict to the kinds and codes of a list with commas. It replaces an earlier one.
    pub fn add(&mut self, verdict: Verdict, list: &str) -> Result<(), String> {
        let read = |item: &str| {
            let name = item.trim().to_ascii_lowercase();
            let numbered = |(log, number): (&str, &str)| -> Option<String> {
                Some(format!("{log}:{}", number.parse::<u32>().ok()?))
            };
            let numbered =
                name.split_once(':').filter(|it| matches!(it.0, "xid" | "sxid")).and_then(numbered);
            let is_known = Kind::VARIANTS.iter().chain(&CODES).any(|known| *known == name);
            numbered.or(is_known.then_some(name)).ok_or_else(|| {
                let (kinds, codes) = (Kind::VARIANTS.join(", "), CODES.join(", "));
                format!(
                    "{} is no finding (kinds: {kinds}; codes: xid:N, sxid:N, {codes})",
                    quoted(item)
                )
            })
        };
        for name in list.split(',').map(read).collect::<Result<Vec<_>, _>>()? {
            self.0.retain(|(known, _)| *known != name);
            self.0.push((name, verdict));
        }
        Ok(())
    }

    /// The same, where it is a slip to give one of them two verdicts.
    pub fn add_once(&mut self, verdict: Verdict, list: &str) -> Result<(), String> {
        let before = self.clone();
        self.add(verdict, list)?;
        let changed = before.words().find(|(_, name)| self.for_code(name) != before.for_code(name));
        changed.map_or(Ok(()), |(key, name)| Err(format!("{name} is also given to {key}")))
    }

    /// The site's word on a finding, if it has one. That on its code goes before that on its kind.
    pub fn verdict(&self, kind: Kind, code: &str) -> Option<Verdict> {
        self.for_code(code).or_else(|| self.for_code(&kind.to_string()))
    }

    pub fn for_code(&self, code: &str) -> Option<Verdict> {
        self.0.iter().find(|(name, _)| name == code).map(|(_, verdict)| *verdict)
    }

    /// Each name with the key that it was given to.
    pub fn words(&self) -> impl Iterator<Item = (&'static str, &str)> {
        let key = |verdict| Self::KEYS.into_iter().find(|it| it.1 == verdict).map(|it| it.0);
        self.0.iter().filter_map(move |(name, verdict)| Some((key(*verdict)?, name.as_str())))
    }
}
