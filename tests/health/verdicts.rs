//! What each fault comes to, through the command on the simulator.

use crate::support::{Node, items, outcome, reason};

#[test]
fn each_fault_has_its_verdict() {
    for (options, expected) in [
        ("", "pass"),
        ("--fault corrupt:0-1", "fail corrupt[0,1]"),
        ("--fault missing:3", "fail missing[3]"),
        ("--fault busy:2", "untested"),
        ("--fault busy:2 --fault slow:0-1:0.6", "untested slow[0,1]"),
        ("--fault busy:2 --fault corrupt:0-1", "fail corrupt[0,1]"),
        ("--fault slow:0-1:0.76", "pass"),
        ("--fault slow:0-1:0.74", "warn slow[0,1]"),
        ("--fault slow:0-1:0.01 --floor off", "warn slow[0,1]"),
        ("--fault slow:0-1:0.61 --floor 60", "warn slow[0,1]"),
        ("--fault slow:0-1:0.59 --floor 60", "fail slow[0,1]"),
        ("--fault slow:0-1:0.8 --floor 85", "fail slow[0,1]"),
        ("--fault slow:0-1:0.6 --fault slow:4-6:0.55", "warn slow[0,1] slow[4,6]"),
        ("--fault corrupt:0-1 --fault corrupt:0-2 --fault corrupt:0-6", "fail corrupt[0]"),
        ("--gpus 4-7 --fault corrupt:0-1 --fault missing:3 --fault hang:2", "pass"),
    ] {
        assert_eq!(outcome(&Node::new().sim(&format!("mi250x {options}"))), expected, "{options}");
    }
}

/// <https://github.com/nebius/nebius-solutions-library/pull/265>
#[test]
fn the_reason_names_the_link_with_its_measured_and_expected_rate() {
    // The simulator reaches three quarters of the 200 GB/s within a card.
    assert_eq!(
        reason(&Node::new().sim("mi250x --fault slow:0-1:0.4")),
        "simulated: link 0000:c1:00.0-0000:c6:00.0 (GPU 0-1) 60 GB/s, expected 150"
    );
}

#[test]
fn only_the_given_gpus_take_part() {
    let report = Node::new().sim("mi250x --gpus 4,5").json();
    let mut transfers: Vec<String> = items(&report["transfers"])
        .map(|x| format!("{}{}", x["src"], x["dst"]).replace('"', ""))
        .collect();
    transfers.sort();
    assert_eq!(transfers, ["C0G4", "C0G5", "G4C0", "G4G5", "G5C0", "G5G4"]);
}

/// <https://github.com/Azure/azurehpc-health-checks/issues/162>
#[test]
fn a_link_with_no_baseline_and_no_like_is_not_judged() {
    let run = Node::new().sim("mi250x --gpus 0,1 --fault slow:0-1:0.1 --floor 60");
    assert_eq!(outcome(&run), "pass");
    assert!(run.json()["notes"][0]["text"].as_str().unwrap().starts_with("speed not judged"));
}

#[test]
fn links_that_another_partition_may_use_are_verified_and_not_timed() {
    let firsts = "mi300x-cpx --gpus 0,8,16,24 --floor 60";
    assert_eq!(outcome(&Node::new().sim(&format!("{firsts} --fault slow:0-8:0.3"))), "pass");
    assert_eq!(
        outcome(&Node::new().sim(&format!("{firsts} --fault corrupt:0-8"))),
        "fail corrupt[0,8]"
    );
    let whole = "mi300x-cpx --gpus 0-31 --floor 60 --fault slow:0-8:0.3";
    assert_eq!(outcome(&Node::new().sim(whole)), "fail slow[0,8]");
}

#[test]
fn nothing_to_test_is_no_pass() {
    let node = Node::new();
    let no_gpu = node.check("--json --sysroot .");
    assert_eq!(
        (outcome(&no_gpu), reason(&no_gpu)),
        ("untested".into(), "nothing to test: the node has no GPU".into())
    );
    assert_eq!(
        outcome(&node.check("--json --topology mi250x --backend host --sysroot .")),
        "untested"
    );
}

#[test]
fn bad_usage_is_refused_with_its_cause() {
    let node = Node::new();
    node.write("faults", "# drill\nslow:0-1:0.4\nslwo:1\n");
    for (options, cause) in [
        ("--backend sim --gpus 7-8", "--gpus names GPU 8, and the node has 8 GPUs"),
        ("--backend sim --gpus=", "--gpus names no GPU"),
        ("--backend sim --fault hang:8", "the fault hang:8 names GPU 8"),
        ("--fault hang:1", "faults need --backend sim"),
        ("--backend sim --faults faults", "faults, line 3: bad fault \"slwo:1\""),
        ("--backend sim --faults /dev/zero", "larger than the limit"),
        ("--backend sim --faults faults --replay ./faults", "./faults is an input"),
        ("--prometheus spool", "would replace spool, which is not a plain file"),
        ("--floor 101", "at most 100"),
        ("--floor nan", "at most 100"),
        ("--deadline 0", "above 0"),
        ("--node n[1-4]", "is not a node's name"),
    ] {
        node.check(&format!("--topology mi250x {options}")).exits(2).says(cause);
    }
}

#[test]
fn a_fault_on_a_pair_that_has_no_link_is_called_idle() {
    let drill = |pair| Node::new().sim(&format!("mi250x --fault corrupt:{pair}"));
    drill("0-3").exits(0).says("the fault corrupt:0-3 has no effect");
    assert!(!drill("0-1").exits(1).stderr.contains("no effect"));
}

#[test]
fn a_fault_file_may_be_saved_by_any_editor() {
    let text = "\u{feff}# drill\r\n\r\n  corrupt:0-1  # cable\r\nmissing:3";
    let utf16: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for content in [text.as_bytes(), &utf16] {
        let node = Node::new();
        node.write("faults", content);
        assert_eq!(outcome(&node.sim("mi250x --faults faults")), "fail corrupt[0,1] missing[3]");
    }
}
