//! Baselines, and the weak links that placement learns of.

use serde_json::{Value, json};
use topobind_node::sys::store::Store;
use topobind_node::topology::GpuIndex;
use topobind_node::weak_links;

use crate::support::{Node, machine_of, outcome, reason};

fn all_at(factor: f64) -> String {
    // Each link between GPUs has two ends, and so is slowed twice.
    (0..8).map(|gpu| format!(" --fault slow:{gpu}:{}", factor.sqrt())).collect()
}

fn with_baseline(options: &str) -> Node {
    let node = Node::new();
    node.sim(&format!("{options} --save-baseline"))
        .exits(0)
        .says("the simulated baseline is saved");
    node
}

fn edit_links(snapshot: &mut Value, mut edit: impl FnMut([u64; 2], &mut Value)) {
    for link in snapshot["links"].as_array_mut().unwrap() {
        edit(["a", "b"].map(|end| link[end].as_u64().unwrap()), link);
    }
}

#[test]
fn a_baseline_judges_what_has_no_like() {
    let node = with_baseline("mi250x");
    assert_eq!(
        outcome(&node.sim("mi250x --gpus 0,1 --fault slow:0-1:0.4 --floor 60")),
        "fail slow[0,1]"
    );
    let evenly_slow = format!("mi250x --floor 60 {}", all_at(0.5));
    assert!(outcome(&node.sim(&evenly_slow)).starts_with("fail slow"));
    assert_eq!(outcome(&Node::new().sim(&evenly_slow)), "pass");
}

#[test]
fn on_nvswitch_the_ring_stands_for_every_pair() {
    let node = with_baseline("dgx-h100");
    assert_eq!(outcome(&node.sim("dgx-h100 --gpus 1,5 --floor 60")), "pass");
    assert_eq!(
        outcome(&node.sim("dgx-h100 --gpus 1,5 --floor 60 --fault slow:1-5:0.5")),
        "fail slow[1,5]"
    );
}

/// <https://github.com/aws/aws-k8s-tester/pull/806>
#[test]
fn a_node_that_is_uneven_by_design_passes_once_that_is_recorded() {
    let (node, uneven) = (Node::new(), "dgx-h100 --floor 60 --fault slow:3:0.66");
    node.sim(&format!("{uneven} --save-baseline")).exits(1).says("add --force");
    assert!(!node.path("state/simulated/baseline.json").exists());
    node.sim(&format!("{uneven} --save-baseline --force")).exits(0);
    assert_eq!(outcome(&node.sim(uneven)), "pass");
}

#[test]
fn no_run_lowers_a_baseline_unless_forced() {
    let node = with_baseline("mi250x");
    let saved = node.read("state/simulated/baseline.json");
    node.sim(&format!("mi250x {}", all_at(0.5))).exits(0);
    node.sim(&format!("mi250x --save-baseline {}", all_at(0.8))).exits(0);
    node.sim(&format!("mi250x --save-baseline {}", all_at(0.5))).exits(1);
    node.sim("mi250x --save-baseline --force --fault corrupt:0-1").exits(1);
    node.sim("mi250x --save-baseline --force --fault busy:1").exits(3);
    assert_eq!(node.read("state/simulated/baseline.json"), saved);
    node.sim(&format!("mi250x --save-baseline --force {}", all_at(0.5))).exits(0);
    assert_eq!(outcome(&node.sim(&format!("mi250x {}", all_at(0.5)))), "pass");
}

#[test]
fn a_baseline_of_some_gpus_keeps_that_of_the_others() {
    let node = with_baseline("mi250x --gpus 0,1 --force");
    node.sim("mi250x --gpus 2,3 --save-baseline --force").exits(0);
    assert_eq!(outcome(&node.sim("mi250x --gpus 0,1 --fault slow:0-1:0.5")), "warn slow[0,1]");
    assert_eq!(outcome(&node.sim("mi250x --gpus 2,3 --fault slow:2-3:0.5")), "warn slow[2,3]");
}

#[test]
fn what_is_stored_of_a_gpu_does_not_hold_for_its_replacement() {
    let node = Node::new();
    for (name, uuid) in [("old", "GPU-aa"), ("new", "GPU-bb")] {
        node.snapshot(name, "mi250x", |snapshot| snapshot["gpus"][1]["uuid"] = json!(uuid));
    }
    node.sim("old --save-baseline").exits(0);
    assert_eq!(
        outcome(&node.sim("old --gpus 0,1 --fault slow:0-1:0.4 --floor off")),
        "warn slow[0,1]"
    );
    let replaced = node.sim("new --gpus 0,1 --fault slow:0-1:0.4 --floor off");
    assert_eq!(outcome(&replaced), "pass");
    assert!(replaced.stdout.contains("part of the baseline is for other GPUs"));

    for (name, gbps) in [("old", 80.0), ("new", 200.0)] {
        let mut topology = topobind_node::topology::load(&[node.path(name)]).unwrap();
        weak_links::apply(&Store::new(node.path("state")), &mut topology, true);
        assert_eq!(topology.link(GpuIndex(0), GpuIndex(1)).gbps, gbps);
    }
}

#[test]
fn a_baseline_does_not_hold_for_another_partition_mode_or_executor() {
    let node = with_baseline("mi300x");
    assert_eq!(
        outcome(&node.sim("mi300x-cpx --gpus 0-15 --fault slow:0-8:0.3 --floor off")),
        "pass"
    );
    let slow = "mi300x --gpus 0,1 --fault slow:0-1:0.3 --floor off";
    assert_eq!(outcome(&node.sim(slow)), "warn slow[0,1]");
    let by_engines = node.read("state/simulated/baseline.json").replace("\"G\"", "\"D\"");
    node.write("state/simulated/baseline.json", by_engines);
    assert_eq!(outcome(&node.sim(slow)), "pass");
}

#[test]
fn a_host_link_fails_only_against_a_baseline_with_no_other_job() {
    let (node, slow) = (with_baseline("mi250x"), "mi250x --gpus 0 --fault slow:0:0.3 --floor 60");
    assert_eq!(outcome(&node.sim(slow)), "fail slow[0]");
    node.write("spool/n1_41.0", "");
    assert_eq!(outcome(&node.sim(slow)), "warn slow[0]");
    assert_eq!(outcome(&node.sim(&format!("{slow} --job 41"))), "fail slow[0]");
}

/// <https://github.com/NVIDIA/DCGM/issues/198>
#[test]
fn lost_links_count_as_their_share_of_the_rate() {
    let node = with_baseline("dgx1");
    node.snapshot("halved", "dgx1", |snapshot| {
        edit_links(snapshot, |ends, link| {
            if ends == [0, 3] {
                (link["width"], link["gbps"]) = (json!(1), json!(25.0));
            }
        });
    });
    assert_eq!(outcome(&node.sim("halved --floor 40")), "warn link[0,3]");
    assert_eq!(outcome(&node.sim("halved --floor 60 --gpus 4-7")), "pass");
    let run = node.sim("halved --floor 60");
    assert_eq!(outcome(&run), "fail link[0,3]");
    assert_eq!(
        reason(&run),
        "simulated: link 0000:06:00.0-0000:0b:00.0 (GPU 0-3) has 1 of its 2 links"
    );
}

#[test]
fn a_gpu_of_the_baseline_that_the_node_has_lost_is_missing() {
    let node = with_baseline("mi250x");
    node.snapshot("seven", "mi250x", |snapshot| {
        snapshot["gpus"].as_array_mut().unwrap().pop();
        snapshot["links"].as_array_mut().unwrap().retain(|link| link["b"] != 7);
    });
    let run = node.sim("seven");
    assert_eq!(outcome(&run), "fail missing[]");
    assert!(reason(&run).contains("0000:de:00.0"));
    assert_eq!(outcome(&node.sim("seven --gres 0-7")), "fail missing[]");
    assert_eq!(outcome(&node.sim("seven --gres 0-1")), "fail missing[]");
    assert_eq!(
        outcome(&Node::new().sim(&format!("{} --gres 0-7", node.path("seven").display()))),
        "untested"
    );
    assert_eq!(outcome(&node.sim("dgx1")), "pass");
}

#[test]
fn a_slow_link_stays_weak_until_a_check_finds_it_well() {
    let node = Node::new();
    node.sim("mi250x --fault slow:0-1:0.4 --floor off").exits(0);
    assert_eq!(node.weak_links(), ["0-1:0.4"]);
    for elsewhere_or_still_slow in
        ["--gpus 2-7", "--gpus 0,1 --fault slow:0-1:0.4 --floor off", "--fault busy:0"]
    {
        node.sim(&format!("mi250x {elsewhere_or_still_slow}"));
        assert_eq!(node.weak_links(), ["0-1:0.4"], "{elsewhere_or_still_slow}");
    }
    node.sim("mi250x --gpus 0,1").exits(0);
    assert_eq!(node.weak_links(), [""; 0]);
}

#[test]
fn a_slow_gpu_on_nvswitch_is_weak_to_every_peer_until_it_is_well() {
    let node = Node::new();
    node.sim("dgx-h100 --fault slow:3:0.5").exits(0);
    assert_eq!(
        node.weak_links(),
        ["0-3", "1-3", "2-3", "3-4", "3-5", "3-6", "3-7"].map(|x| format!("{x}:0.5"))
    );
    node.sim("dgx-h100").exits(0);
    assert_eq!(node.weak_links(), [""; 0]);
}

#[test]
fn simulated_results_never_count_for_the_real_node() {
    let node = with_baseline("mi250x");
    node.sim("mi250x --fault slow:0-1:0.4 --floor off").exits(0);
    let real: Vec<_> =
        node.path("state").read_dir().unwrap().map(|entry| entry.unwrap().file_name()).collect();
    assert_eq!(real, ["simulated"]);
    let mut topology = machine_of("mi250x");
    weak_links::apply(&Store::new(node.path("state")), &mut topology, false);
    assert_eq!(topology, machine_of("mi250x"));
}

#[test]
fn plan_avoids_a_weak_link_of_the_back_end_that_it_is_told() {
    let node = Node::new();
    node.sim("mi250x --fault slow:0-1:0.4 --floor off").exits(0);
    let plan = |options: &str| {
        let line = format!(
            "plan --topology mi250x -n1 --bind topo:gpus=2 --task-cpus 48-63 --json --state state {options}"
        );
        let run = crate::common::Run::of(
            node.program(crate::common::PROGRAM).args(line.split_whitespace()),
            "",
        );
        run.exits(0).json()["tasks"][0]["gpus"].clone()
    };
    assert_eq!(plan(""), json!([0, 1]));
    assert!([json!([2, 3]), json!([4, 5]), json!([6, 7])].contains(&plan("--backend sim")));
}
