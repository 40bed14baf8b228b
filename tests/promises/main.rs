//! What release 0.1.0 promised to keep: its options, keys, JSON fields, exit codes and Rust API.
//! Its stored files are in `tests/site/format-1`.
//!
//! The files in `released/` hold one fact a line, as that release's command gave them. Today's command
//! must give each of them too, and may give more. To add the facts of a later release, run these tests
//! with `TOPOBIND_RECORD` naming its command. Never take a line out.
#![cfg(feature = "cli")]

use topobind_testkit::common;

#[rustfmt::skip]
mod api;
mod options;
mod outputs;

use std::collections::BTreeSet;
use std::path::PathBuf;

type Facts = BTreeSet<String>;

fn recording() -> Option<PathBuf> {
    std::env::var_os("TOPOBIND_RECORD").map(PathBuf::from)
}

fn program() -> PathBuf {
    recording().unwrap_or(common::PROGRAM.into())
}

/// Asserts that each fact in the named file still holds.
#[track_caller]
fn assert_kept(name: &str, today: &Facts) {
    let path = common::source("tests/promises/released").join(name);
    let text = std::fs::read_to_string(&path).unwrap_or_default();
    let released: Facts = text.lines().map(str::to_owned).collect();
    if recording().is_some() {
        let lines: String = released.union(today).map(|fact| format!("{fact}\n")).collect();
        return std::fs::write(path, lines).unwrap();
    }
    assert!(!released.is_empty(), "{} has no facts", path.display());
    let lost: Vec<&String> = released.difference(today).collect();
    assert!(lost.is_empty(), "these no longer hold: {lost:#?}");
}
