//! The outcome of a check, in the few fields that the prolog reads.

mod policy;

pub use policy::{Kind, Policy};
use serde::{Deserialize, Serialize};

/// The share of its expected rate, in percent, below which a link fails unless the site says otherwise.
pub const DEFAULT_FLOOR: f64 = 50.0;

/// What a check concludes. A later one outranks an earlier one.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::Display,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Verdict {
    /// Everything asked for was tested, and is well.
    Pass,
    /// Everything was tested, and something deserves a look.
    Warn,
    /// Something could not be tested, and nothing failed.
    Untested,
    /// No job should run on these GPUs.
    Fail,
}

/// The head of a report.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Summary {
    pub version: u32,
    pub node: String,
    pub verdict: Verdict,
    #[serde(default)]
    pub simulated: bool,
    /// One line. It starts with `simulated:` if the check was.
    #[serde(default)]
    pub reason: String,
    /// The first few parts that failed, such as `link GPU 0-1`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub failed_parts: Vec<String>,
    /// Whether it failed for wrong data, an uncorrectable error or a GPU that has left the bus. No
    /// switch or setting causes those on many nodes at once, so they drain whatever the limit.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub damage: bool,
    /// The numbers of the standing errors that fail it. Resuming the node accepts those.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub events: Vec<u32>,
}

impl Summary {
    /// The format of the reports that this release writes and reads.
    pub const VERSION: u32 = 1;
}

/// The `warnings` of a report. For the prolog, those that arise after the report is out follow it as
/// an object of their own.
#[derive(Debug, Serialize, Deserialize)]
pub struct Warnings {
    #[serde(default)]
    warnings: Vec<Warning>,
}

#[derive(Debug, Serialize, Deserialize)]
struct Warning {
    text: String,
}

impl Warnings {
    pub fn of(texts: Vec<String>) -> Self {
        Self { warnings: texts.into_iter().map(|text| Warning { text }).collect() }
    }

    /// The texts of all warnings in what a check printed.
    pub fn texts_in(output: &[u8]) -> impl Iterator<Item = String> {
        let objects = serde_json::Deserializer::from_slice(output).into_iter::<Self>();
        objects.map_while(Result::ok).flat_map(|object| object.warnings).map(|warning| warning.text)
    }
}

/// Text as one line of printable ASCII with at most `limit` characters, fit for a log or a reason.
pub fn one_line(text: &str, limit: usize) -> String {
    let printable = |c: char| match c {
        ' '..='~' => c,
        _ if c.is_whitespace() => ' ',
        _ => '?',
    };
    let mut line: String = text.trim().chars().take(limit + 1).map(printable).collect();
    if line.len() > limit {
        line.replace_range(limit.saturating_sub(3).., "...");
    }
    line
}

/// The variable that names syslog's socket, or is `off`.
pub const SYSLOG_VARIABLE: &str = "TOPOBIND_SYSLOG";
