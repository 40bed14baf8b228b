//! Process maps and host lists: the library, the commands, and Slurm as the reference.

mod bad_input;
mod commands;
use topobind_testkit::common;
mod host_lists;
mod layouts;
mod mutation;
mod order;
mod published_vectors;
mod readers;
mod round_trips;
mod same_as_slurm;
mod slurm_codec;
mod spellings;
mod switches;

use std::process::Command;

use common::{PROGRAM, Run};
use topobind::pmix_map::ProcessMap;

/// Runs `topobind map` with these arguments and this input.
#[track_caller]
fn map(args: &[&str], stdin: impl AsRef<[u8]>) -> Run {
    Run::of(Command::new(PROGRAM).env_remove("SLURM_JOB_NODELIST").arg("map").args(args), stdin)
}

/// What `topobind map` prints when it succeeds, without the last newline.
#[track_caller]
fn printed(args: &[&str], stdin: impl AsRef<[u8]>) -> String {
    let stdout = map(args, stdin).exits(0).stdout;
    stdout.strip_suffix('\n').expect("the output ends in a newline").to_owned()
}

/// A map that is known to be well formed.
#[track_caller]
fn parse(text: &str, tasks: impl Into<Option<u32>>) -> ProcessMap {
    match ProcessMap::parse(text, tasks.into()) {
        Ok(map) => map.unwrap_or_else(|| panic!("{text:?} was taken for an unknown map")),
        Err(error) => panic!("{error}"),
    }
}
