//! `scripts/isolate`, through which cargo runs every test program.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

use crate::common::{self, Run, root_or_skip};

/// Runs a script as if it were a test program.
fn isolated(script: &str) -> Run {
    let build = tempfile::tempdir().unwrap();
    let program = build.path().join("deps/sh");
    fs::create_dir(program.parent().unwrap()).unwrap();
    symlink("/bin/sh", &program).unwrap();
    Run::of(Command::new(common::source("scripts/isolate")).arg(program).args(["-c", script]), "")
}

#[test]
fn a_test_that_writes_to_the_default_state_directory_fails_and_leaves_nothing() {
    if root_or_skip() {
        let check = "check --backend sim --topology mi250x --deadline 120 --save-baseline";
        let run = isolated(&format!("{} {check} && echo passed", common::PROGRAM)).exits(1);
        assert!(run.says("/var/lib/topobind/simulated/baseline.json").stdout.contains("passed"));
        assert!(!Path::new("/var/lib/topobind").exists());
    }
}

#[test]
fn a_test_neither_sees_nor_leaves_temporary_files_and_shared_memory() {
    if root_or_skip() {
        for directory in ["/tmp", "/var/tmp", "/dev/shm"] {
            let outer = tempfile::NamedTempFile::new_in(directory).unwrap();
            let path = outer.path().display();
            isolated(&format!("[ ! -e {path} ] && echo inner >{path}")).exits(0);
            assert_eq!(fs::read_to_string(outer.path()).unwrap(), "");
        }
    }
}

#[test]
fn a_test_that_leaves_a_process_fails() {
    if root_or_skip() {
        isolated("sleep 600 &").exits(1).says("left these processes running").says("(sleep)");
    }
}
