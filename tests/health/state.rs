//! Stored state survives whatever happens to it, with a warning and the same verdict.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::Stdio;
use std::time::Instant;

use proptest::prelude::*;
use topobind_gpu::check::records::baseline::Baseline;
use topobind_node::sys::store::Store;
use topobind_node::weak_links;

use crate::common::{self, PROGRAM, Run};
use crate::support::{Node, machine_of, mutated, outcome};

const SLOW: &str = "--json --backend sim --topology mi250x --fault slow:0-1:0.4 --floor off";

fn with_state() -> Node {
    let node = Node::new();
    node.sim("mi250x --save-baseline").exits(0);
    node.sim("mi250x --fault slow:2-3:0.5").exits(0);
    node
}

#[test]
fn a_damaged_file_is_set_aside_with_a_warning() {
    for name in ["baseline.json", "weak-links.json", "leftovers.json", "stuck-workers.json"] {
        for content in ["", "{\"version\":1,\"gpus\":[{\"ind", "{\"version\":9}", "\0\0\0\0"] {
            let node = Node::new();
            fs::create_dir_all(node.path("state/simulated")).unwrap();
            node.write(&format!("state/simulated/{name}"), content);
            let run = node
                .sim("mi250x --gpus 0-3 --floor 60")
                .says("warning: ")
                .says(&format!("{name} is set aside"));
            assert_eq!(outcome(&run), "pass");
            assert_eq!(node.read(&format!("state/simulated/{name}.old")), content);
        }
    }
}

#[test]
fn a_check_killed_at_any_moment_leaves_whole_files() {
    let node = with_state();
    let options = |turn: u32| {
        format!(
            "--backend sim --topology mi250x --fault slow:0-1:0.{} --save-baseline --force",
            10 + turn
        )
    };
    let start = Instant::now();
    node.check(&options(0)).exits(0);
    let whole = start.elapsed();
    for turn in 1..=60 {
        let mut check = node
            .command(&options(turn))
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        std::thread::sleep(whole * turn / 50);
        check.kill().unwrap();
        check.wait().unwrap();
        let store = Store::new(node.path("state/simulated"));
        assert_eq!(store.load::<Baseline>().unwrap().known(&machine_of("mi250x")).rates.len(), 40);
        assert_eq!(node.weak_links().len(), 1);
    }
    let after = node.sim("mi250x --floor 60");
    assert_eq!((outcome(&after), after.stderr), ("pass".into(), String::new()));
}

#[test]
fn a_full_disk_costs_a_warning_and_keeps_the_old_files() {
    if !common::root_or_skip() {
        return;
    }
    let node = with_state();
    let script = format!(
        "mkdir disk && mount -t tmpfs -o size=256k,mode=755 full disk || exit 77
         cp -a state/. disk; cat /dev/zero >disk/filler 2>/dev/null
         \"$0\" check --state disk --deadline 120 {SLOW} --prometheus disk/check.prom; status=$?
         rm disk/filler; diff -r state disk >&2 && exit $status"
    );
    let run = Run::of(node.program("unshare").args(["--mount", "sh", "-c", &script, PROGRAM]), "");
    if run.code == Some(77) || run.stderr.contains("unshare failed") {
        return common::skip("cannot mount a file system");
    }
    assert_eq!(outcome(&run.says("warning: cannot store").says("No space left")), "warn slow[0,1]");
}

#[test]
fn a_user_who_cannot_write_reads_the_state_and_stores_nothing() {
    let node = with_state();
    let allow = |name: &str, mode| {
        fs::set_permissions(node.path(name), Permissions::from_mode(mode)).unwrap()
    };
    // The build directory may be closed to others.
    Run::of(node.program("cp").args([PROGRAM, "topobind"]), "").exits(0);
    allow(".", 0o755);
    allow("state/simulated", 0o555);
    let as_user = |options: &str| {
        let mut command = node.program(node.path("topobind"));
        if rustix::process::geteuid().is_root() {
            command.uid(65534).gid(65534);
        }
        Run::of(
            command.args(
                format!("check --state state --deadline 120 {SLOW} {options}").split_whitespace(),
            ),
            "",
        )
    };
    // Only the baseline can judge this link.
    let run = as_user("--gpus 0,1");
    assert_eq!((outcome(&run), run.stderr), ("warn slow[0,1]".into(), String::new()));
    assert_eq!(node.weak_links(), ["2-3:0.5"]);
    for option in ["--drain", "--save-baseline"] {
        as_user(option).exits(2).says(&format!("{option} is for a user who can write state"));
    }
    allow("state/simulated", 0o755);
}

#[test]
fn root_takes_no_baseline_from_a_directory_that_users_can_write() {
    if common::root_or_skip() {
        let node = with_state();
        fs::set_permissions(node.path("state"), Permissions::from_mode(0o1777)).unwrap();
        let run = node.check(&format!("{SLOW} --gpus 0,1")).says("others can write");
        assert_eq!(outcome(&run), "pass");
    }
}

#[test]
fn records_with_any_values_never_panic() {
    let node = with_state();
    let (baseline, links) =
        (node.read("state/simulated/baseline.json"), node.read("state/simulated/weak-links.json"));
    proptest!(|(baseline in mutated(&baseline), links in mutated(&links))| {
        let mut topology = machine_of("mi250x");
        if let Ok(baseline) = serde_json::from_slice::<Baseline>(&baseline) {
            prop_assert!(baseline.known(&topology).rates.values().all(|rate| rate.gbps > 0.0));
        }
        node.write("state/weak-links.json", links);
        weak_links::apply(&Store::new(node.path("state")), &mut topology, false);
        let gpus = || topology.gpus().iter().map(|gpu| gpu.index);
        prop_assert!(gpus().all(|a| gpus().all(|b| topology.link(a, b).gbps > 0.0)));
    });
}
