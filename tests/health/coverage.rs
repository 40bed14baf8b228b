//! Faults of links that show without a baseline, and baselines that would hide them.

use crate::machines::Nvidia;
use crate::support::{Node, items, outcome, reason, texts};

/// <https://github.com/leptonai/gpud/issues/1085>
#[test]
fn a_gpu_whose_nvlinks_are_down_is_judged_by_its_like() {
    let node = Nvidia::dgx_h100();
    node.nvml.set(3, "links_down", 18);
    let run = node.check("--floor 60");
    assert_eq!(outcome(&run), "fail link[3]");
    assert!(reason(&run).ends_with("has 0 links to other GPUs, and like GPUs have 18"), "{run:?}");
    assert_eq!(outcome(&node.check("--gpus 2,3")), "fail link[3]");
    assert_eq!(outcome(&node.check("--gpus 0,1 --floor 60")), "pass");

    // Many nodes have no NVLinks in use at all.
    (0..8).for_each(|gpu| _ = node.nvml.set(gpu, "links_down", 18));
    assert_eq!(outcome(&node.check("--gpus 0-3 --floor 60")), "pass");
}

/// <https://github.com/vllm-project/vllm/issues/8947>
#[test]
fn a_link_that_is_up_at_one_end_only_is_found() {
    let node = Nvidia::dgx1(&[]);
    // GPU 0's first link is its only one to GPU 1.
    node.nvml.set(0, "links_down", 1);
    let run = node.check("--gpus 0,1 --floor 60");
    assert_eq!(outcome(&run), "fail link[0,1]", "{run:?}");
}

/// <https://github.com/NVIDIA/open-gpu-kernel-modules/issues/1257>
#[test]
fn peer_copies_over_pcie_are_verified_and_not_timed() {
    let check = |traits| Nvidia::dgx1(&[(5, traits)]).check("--gpus 0,5 --floor 60");
    assert_eq!(outcome(&check("corrupt")), "fail corrupt[0,5]");
    let report = check("").exits(0).json();
    let peer =
        items(&report["transfers"]).find(|it| it["src"] == "G0" && it["dst"] == "G5").unwrap();
    assert!(peer["gbps"].is_number() && peer["expected"].is_null());

    let apart = check("no-peers");
    assert_eq!(outcome(&apart), "pass");
    assert!(texts(&apart, "notes").contains("not looked at: copies over PCIe"), "{apart:?}");
}

#[test]
fn most_like_links_being_slow_does_not_make_that_the_standard() {
    let node = Node::new();
    let three = "mi250x --fault slow:0-1:0.3 --fault slow:2-3:0.3 --fault slow:4-5:0.3";
    let run = node.sim(&format!("{three} --floor 60"));
    assert_eq!(outcome(&run), "fail slow[0,1] slow[2,3] slow[4,5]");
    node.sim(&format!("{three} --save-baseline")).exits(1).says("the baseline is not saved");
}

#[test]
fn no_baseline_comes_from_a_link_that_is_unjudged_or_on_record_as_weak() {
    let (node, slow) = (Node::new(), "mi250x --gpus 0,1 --fault slow:0-1:0.2 --save-baseline");
    node.sim(slow).exits(3).says("(GPU 0-1) has no like link");
    node.sim("mi250x --fault slow:0-1:0.2").exits(1);
    node.sim(slow).exits(1);
    std::fs::remove_file(node.path("state/simulated/results.json")).unwrap();
    node.sim(slow).exits(3).says("(GPU 0-1) is on record as weak");
    assert!(!node.path("state/simulated/baseline.json").exists());

    // Forced while nothing showed the fault, it is still held against like links.
    node.sim(&format!("{slow} --force")).exits(0);
    assert_eq!(outcome(&node.sim("mi250x --fault slow:0-1:0.2 --floor 60")), "warn slow[0,1]");
}
