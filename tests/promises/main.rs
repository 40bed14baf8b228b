//! What the releases 9df79d3 and 3e956ff promised to keep: their options, keys, variables, JSON
//! fields, exit codes, stored files and Rust API.
//!
//! The files in `released/` hold one fact a line, as those releases gave them. Today's build must give
//! each of them too, and may give more. Never take a line out.
//!
//! To add a later release, run these tests as root with `TOPOBIND_RECORD` naming its command, beside
//! which its `libtopobind.so` lies. Then name `stored/new` after the release, and extend `api.rs`.
#![cfg(all(feature = "cli", feature = "spank"))]

use topobind_testkit::cluster::Setup;
use topobind_testkit::common;

#[rustfmt::skip]
mod api;
mod options;
mod outputs;
mod stored;
mod variables;

use std::collections::BTreeSet;
use std::path::PathBuf;

type Facts = BTreeSet<String>;

fn recording() -> Option<PathBuf> {
    std::env::var_os("TOPOBIND_RECORD").map(PathBuf::from)
}

fn program() -> PathBuf {
    recording().unwrap_or(common::PROGRAM.into())
}

/// A cluster with the plugin that goes with [`program`].
fn plugin(keys: &str) -> Setup {
    let Some(program) = recording() else { return Setup::plugin(keys) };
    let library = program.with_file_name("libtopobind.so");
    let (library, program) = (library.display(), program.display());
    Setup::plugstack(&format!("required {library} program={program} state=@DIR@/topobind {keys}"))
}

/// Asserts that each fact in the named file still holds.
#[track_caller]
fn assert_kept(name: &str, today: &Facts) {
    let path = common::source("tests/promises/released").join(name);
    let text = std::fs::read_to_string(&path).unwrap_or_default();
    let released: Facts = text.lines().map(str::to_owned).collect();
    if recording().is_some() {
        // The reference does not list this variable.
        let is_promised = |fact: &&String| !fact.contains("TOPOBIND_ADDED");
        let lines: String =
            released.union(today).filter(is_promised).map(|fact| format!("{fact}\n")).collect();
        return std::fs::write(path, lines).unwrap();
    }
    assert!(!released.is_empty(), "{} has no facts", path.display());
    let lost: Vec<&String> = released.difference(today).collect();
    assert!(lost.is_empty(), "these no longer hold: {lost:#?}");
}
