//! Files that users have stored must open in every later release. Each directory in `stored/` has
//! those of one release, which are never to be changed. The script `store` says what they hold.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Once;

use serde_json::{Value, json};
use tempfile::TempDir;
use topobind_testkit::cluster::{Cluster, Setup, column};
use topobind_testkit::nvml::Nvml;
use topobind_testkit::sysfs::{self, Sysfs};

use crate::common::{self, Run};
use crate::{plugin, program, recording};

const SIMULATED: &str = "--backend sim --topology mi250x";
/// Stands in the files for the boot in which they were written.
const BOOT: &str = "00000000-0000-0000-0000-000000000000";
const MINORS: [u32; 8] = [0, 1, 2, 3, 4, 5, 6, 7];
const PORT: &str = "sys/bus/pci/devices/0000:09:00.0/infiniband/mlx5_1/ports/1";

/// The sysfs of a DGX-1 with one port that is up, and has gone down nine times.
fn dgx1(root: &Path) -> Sysfs {
    let tree = sysfs::dgx1(root, MINORS);
    tree.write(format!("{PORT}/state"), "4: ACTIVE");
    tree.write(format!("{PORT}/rate"), "100 Gb/sec (4X EDR)");
    tree.write(format!("{PORT}/link_layer"), "InfiniBand");
    tree.write(format!("{PORT}/counters/link_downed"), 9);
    tree
}

/// A cluster whose plugin discovers a Frontier node, and so stores it. Needs root.
fn discovering(root: &TempDir) -> Cluster {
    sysfs::mi250x(root.path(), 1);
    plugin("").sysroot(root.path()).start()
}

fn record(directory: &Path) {
    let root = TempDir::new().unwrap();
    let cluster = discovering(&root);
    dgx1(&cluster.dir().join("root"));
    for (gpu, count) in [(2, 7), (3, 1)] {
        let nvml = Nvml::dgx1(&cluster.dir().join(format!("ecc-{gpu}-{count}")), MINORS);
        nvml.set(gpu, "ecc_uncorrected", count);
    }
    let (path, store) = (program().with_file_name(""), common::source("tests/promises/store"));
    let [path, store, directory] = [&path, &store, directory].map(Path::display);
    cluster.sh(&format!("PATH={path}:$PATH {store} {directory}")).exits(0);
}

/// The text of each release's file of this name, as if it had been written in this boot.
fn stored(name: &str) -> Vec<String> {
    static RECORDED: Once = Once::new();
    let releases = common::source("tests/promises/stored");
    if recording().is_some() {
        RECORDED.call_once(|| record(&releases.join("new")));
    }
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap();
    let files = fs::read_dir(releases).unwrap().map(|release| release.unwrap().path().join(name));
    let read = |file: PathBuf| fs::read_to_string(file).unwrap().replace(BOOT, boot.trim());
    let texts: Vec<String> = files.filter(|file| file.exists()).map(read).collect();
    assert!(!texts.is_empty(), "no release has {name}");
    texts
}

fn parsed(text: &str) -> Value {
    serde_json::from_str(text).unwrap()
}

/// A working directory, whose `state` is the state directory.
struct Node(TempDir);

impl Node {
    fn new() -> Self {
        let node = Self(TempDir::new().unwrap());
        fs::create_dir_all(node.path("state/simulated")).unwrap();
        node
    }

    /// With a file among the records of simulated checks.
    fn with(name: &str, text: &str) -> Self {
        let node = Self::new();
        fs::write(node.path("state/simulated").join(name), text).unwrap();
        node
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    #[track_caller]
    fn run(&self, words: &str, stdin: &str) -> Run {
        let mut command = Command::new(program());
        command.args(words.split(' ')).current_dir(self.0.path()).env_clear();
        command.env("TOPOBIND_SYSLOG", "off").env("LD_LIBRARY_PATH", self.path("lib"));
        let run = Run::of(command.env("SLURM_CONF", "/dev/null"), stdin);
        assert!(!run.stderr.contains("set aside"), "{run:?}");
        run
    }

    #[track_caller]
    fn check(&self, options: &str) -> Run {
        self.run(&format!("check --state state --deadline 120 {options}"), "")
    }
}

#[test]
fn a_snapshot_opens_whole() {
    for text in stored("snapshot.json") {
        let read = Node::new().run("topo --json --topology -", &text).exits(0).json();
        for (part, written) in parsed(&text).as_object().unwrap() {
            assert!(part == "version" || read[part] == *written, "{part}: {}", read[part]);
        }
    }
}

#[test]
fn the_node_that_slurmd_stored_still_serves_its_steps() {
    if !common::root_or_skip() {
        return;
    }
    let root = TempDir::new().unwrap();
    let cluster = discovering(&root);
    let today = parsed(&cluster.sh("cat topobind/node.json").stdout);
    for text in stored("node.json") {
        // The mark shows that the file was used, and the node not discovered again.
        let mut node = parsed(&text.replace("0000:d1:00.0", "0000:d2:00.0"));
        node["fingerprint"] = today["fingerprint"].clone();
        cluster.write("topobind/node.json", &node.to_string());
        let tasks = cluster.srun("--exclusive -n8 -c8 --gpus=8 --gpu-bind=topo");
        assert_eq!(column(&tasks, "TOPOBIND_GPUS"), "4 5 2 3 6 7 0 1");
        assert_eq!(tasks[0].var("TOPOBIND_PCI"), Some("0000:d2:00.0"));
    }
}

#[test]
fn a_baseline_still_sets_the_expected_rate() {
    for text in stored("baseline.json") {
        let node = Node::with("baseline.json", &text);
        let check = node.check(&format!("{SIMULATED} --gpus 0,1 --fault slow:0-1:0.5")).exits(0);
        assert!(check.stdout.contains("75 GB/s, expected 150"), "{check:?}");
    }
}

#[test]
fn a_weak_link_is_still_avoided() {
    for text in stored("weak-links.json") {
        let words = "plan --json -n1 --gpus 0,1,6 --bind topo:gpus=2 --state state";
        let plan = Node::with("weak-links.json", &text).run(&format!("{words} {SIMULATED}"), "");
        assert_eq!(plan.exits(0).json()["tasks"][0]["gpus"], json!([0, 6]));
    }
}

#[test]
fn the_last_results_are_still_shown() {
    for text in stored("results.json") {
        let status = Node::with("results.json", &text).run("status --json --state state", "");
        let shown = &status.exits(1).json()["simulated"];
        let gpus = shown["gpus"].as_array().unwrap().iter();
        let gpus = gpus.take(5).map(|gpu| json!([gpu["index"], gpu["last"]["verdict"]]));
        let expected = json!([[0, "warn"], [1, "warn"], [2, "fail"], [3, "fail"], [4, null]]);
        assert_eq!(json!(Vec::from_iter(gpus)), expected);
        assert_eq!(shown["gpus"][2]["last"], parsed(&text)["gpus"][2]["last"]);
        assert_eq!(shown["gpus"][4]["untested_checks"], 1);
    }
}

/// What a check of some GPUs of the DGX-1 prints, after a change to the node.
fn with_counters(text: &str, gpus: &str, change: impl Fn(&Sysfs, &Nvml)) -> Run {
    // The times count from the boot, and this machine's may be more recent.
    let mut counters = parsed(text);
    for list in ["gpus", "ports"] {
        let entries = counters[list].as_array_mut().unwrap().iter_mut();
        entries.for_each(|entry| entry["changed"]["secs"] = 0.into());
    }
    let node = Node::with("counters.json", &counters.to_string());
    let (tree, nvml) = (dgx1(&node.path("root")), Nvml::dgx1(&node.path("lib"), MINORS));
    nvml.set(2, "ecc_uncorrected", 7).set(3, "ecc_uncorrected", 1);
    change(&tree, &nvml);
    node.check(&format!("--backend sim --topology dgx1 --sysroot root --gpus {gpus}"))
}

#[test]
fn errors_are_still_counted_from_the_stored_counts() {
    for text in stored("counters.json") {
        // That release had passed over these, so the node may have been mended.
        let passed_over = with_counters(&text, "2", |_, _| ()).exits(0).stdout;
        assert!(passed_over.starts_with("warn") && passed_over.contains("ECC +7"), "{passed_over}");
        let check = with_counters(&text, "2", |_, nvml| _ = nvml.set(2, "ecc_uncorrected", 9));
        assert!(check.exits(1).stdout.contains("ECC +2"));
        let flapped = |tree: &Sysfs, _: &_| tree.write(format!("{PORT}/counters/link_downed"), 14);
        assert!(with_counters(&text, "2", flapped).stdout.contains("link_downed +5"));
    }
}

#[test]
fn an_error_that_was_left_to_the_next_check_is_still_reported_with_its_job() {
    for text in stored("counters.json") {
        let check = with_counters(&text, "3", |_, _| ()).exits(1);
        assert!(check.stdout.contains("ECC +1") && check.stdout.contains("job 41"), "{check:?}");
    }
}

#[test]
fn what_a_deadline_left_over_still_goes_first() {
    let first_round = |node: Node| {
        let report = node.check(&format!("--json {SIMULATED}")).exits(0).json();
        let transfers = report["transfers"].as_array().unwrap();
        let first = transfers.iter().filter(|one| one["round"] == transfers[0]["round"]);
        first.map(|one| json!([one["src"], one["dst"]])).collect::<Vec<_>>()
    };
    let left_over = json!(["G1", "G5"]);
    assert!(!first_round(Node::new()).contains(&left_over));
    for text in stored("leftovers.json") {
        let first = first_round(Node::with("leftovers.json", &text));
        assert!(first.contains(&left_over), "{first:?}");
    }
}

#[test]
fn a_worker_that_is_still_stuck_still_fails_its_gpu() {
    // The file names a process, which must be alive: this one.
    let stat = fs::read_to_string("/proc/self/stat").unwrap();
    let started = stat.rsplit_once(')').unwrap().1.split_whitespace().nth(19).unwrap();
    for text in stored("stuck-workers.json") {
        let mut stuck = parsed(&text);
        for worker in stuck["workers"].as_array_mut().unwrap() {
            worker["process"]["pid"] = std::process::id().into();
            worker["process"]["started"] = parsed(started);
        }
        let check = Node::with("stuck-workers.json", &stuck.to_string()).check(SIMULATED).exits(1);
        assert!(check.stdout.contains("(GPU 2) hung"), "{check:?}");
    }
}

/// Drains a node as the record says, and has it pass a check. Gives whether it is still drained.
fn stays_drained(record: &str) -> bool {
    let cluster = Setup::plugstack("").start();
    cluster.write("drains.json", record);
    let reason = parsed(record)["nodes"]["n1"]["reason"].as_str().unwrap().to_owned();
    let script = format!(
        "install -D -m 644 -t own drains.json; scontrol update NodeName=n1 State=DRAIN Reason='{reason}'
         TOPOBIND_SYSLOG=off {} check --drain --node n1 --deadline 120 --state own {SIMULATED}",
        program().display()
    );
    cluster.sh(&script).exits(0);
    !cluster.drained().is_empty()
}

#[test]
fn a_node_that_was_drained_before_the_upgrade_is_resumed_unless_it_had_damage() {
    assert!(!stored("drains.json").iter().any(|record| stays_drained(record)));
    assert!(stored("drains-for-damage.json").iter().all(|record| stays_drained(record)));
}

#[test]
fn a_report_is_still_compared() {
    let node = Node::new();
    let healthy = |name| node.check(&format!("--json --gpus=0,1 --node {name} {SIMULATED}")).stdout;
    for text in stored("report.json") {
        let compared = node.run("compare -", &[healthy("a"), text, healthy("b")].concat()).exits(1);
        let outlier = "slow: link 0000:c1:00.0-0000:c6:00.0 (GPU 0-1) 15.0 GB/s, like nodes 150";
        assert!(compared.stdout.contains(outlier), "{compared:?}");
    }
}

#[test]
fn a_replay_file_still_replays() {
    for text in stored("replay.cfg") {
        let swept = Node::new().run(&format!("sweep --json - {SIMULATED}"), &text).exits(0).json();
        let transfers = swept["transfers"].as_array().unwrap().iter();
        let routes = transfers.map(|one| json!([one["src"], one["dst"]]));
        assert_eq!(json!(Vec::from_iter(routes)), json!([["G0", "G1"], ["G1", "G0"]]));
    }
}
