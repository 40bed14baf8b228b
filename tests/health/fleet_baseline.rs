//! What `compare` knows of a fleet: who is silent or odd, and a baseline for any node of it.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use serde_json::{Value, json};

use crate::common::{self, PROGRAM, Run};
use crate::support::{Node, outcome, texts};

const SLOW_EVERYWHERE: &str = "mi250x --gpus 0,1 --fault slow:0:0.4 --fault slow:1:0.4";

/// Writes the reports of the nodes a to e, of which `edit` changes the last.
fn reports(node: &Node, machine: &str, edit: impl FnOnce(&mut Value)) {
    let mut report = node.sim(machine).exits(0).json();
    report["ports"] = json!([{"name": "mlx5_0:1", "mbits": 400_000}]);
    let mut all = ["a", "b", "c", "d", "e"].map(|name| {
        report["node"] = name.into();
        report.clone()
    });
    edit(&mut all[4]);
    node.write("reports", all.map(|it| it.to_string()).join("\n"));
}

fn compare(node: &Node, options: &str) -> Run {
    Run::of(node.program(PROGRAM).args(["compare", "reports"]).args(options.split_whitespace()), "")
}

fn with_baseline() -> Node {
    let node = Node::new();
    reports(&node, "mi250x", |report| report["transfers"][0]["gbps"] = 9000.into());
    node.write("reports", node.read("reports").replace("\"ports\"", "\"other\""));
    compare(&node, "--save-baseline fleet.json").exits(0);
    node
}

#[test]
fn a_silent_an_old_a_halved_and_a_slow_node_are_named() {
    let halve = |report: &mut Value| report["gpus"].as_array_mut().unwrap().truncate(4);
    let over_pcie = |report: &mut Value| {
        let mut transfers = report["transfers"].as_array_mut().unwrap().iter_mut();
        transfers.find(|it| it["over_pcie"] == true).unwrap()["gbps"] = 1.into();
    };
    type Edit<'a> = &'a dyn Fn(&mut Value);
    let cases: [(&str, Edit, &str); 7] = [
        ("--expect a,b,c,d,e,f", &|_| (), "f: no report"),
        ("--max-age 2h", &|report| report["time"] = 1000.into(), "e: its report is too old"),
        ("", &|report| report["node_gpus"] = 4.into(), "e: 4 GPUs, like nodes 8"),
        ("", &halve, "e: 4 GPUs in its report, like nodes 8"),
        (
            "",
            &|report| report["ports"][0]["mbits"] = 100_000.into(),
            "e: port mlx5_0:1 100 Gb/s, like nodes 400",
        ),
        ("", &|report| report["ports"] = json!([]), "e: port mlx5_0:1 is not up"),
        ("", &over_pcie, "1.0 GB/s, like nodes"),
    ];
    let node = Node::new();
    reports(&node, "dgx1", |_| ());
    compare(&node, "--expect a,b,c,d,e --max-age 2h").exits(0);
    for (options, edit, line) in cases {
        reports(&node, "dgx1", edit);
        let run = compare(&node, options).exits(1);
        assert!(run.stdout.contains(line), "{line}: {run:?}");
    }
}

#[test]
fn a_new_node_that_is_slow_everywhere_fails_by_the_baseline_of_its_kind() {
    let node = with_baseline();
    assert!(!node.read("fleet.json").contains("0000:"));
    assert_eq!(outcome(&node.sim("mi250x --baseline fleet.json")), "pass");
    assert_eq!(outcome(&node.sim(SLOW_EVERYWHERE)), "pass");
    assert!(
        outcome(&node.sim(&format!("{SLOW_EVERYWHERE} --baseline fleet.json")))
            .starts_with("fail slow")
    );

    node.sim(&format!("{SLOW_EVERYWHERE} --save-baseline --force")).exits(0);
    assert_eq!(outcome(&node.sim(&format!("{SLOW_EVERYWHERE} --baseline fleet.json"))), "pass");
}

#[test]
fn a_damaged_or_foreign_baseline_costs_one_warning() {
    let node = with_baseline();
    let sound = node.read("fleet.json");
    for (content, cause) in [
        (sound[..sound.len() / 2].to_owned(), "not what compare --save-baseline writes"),
        (node.read("reports"), "not what compare --save-baseline writes"),
        (sound.replace("MI250X", "MI300X"), "no simulated node with 8 of AMD Instinct MI250X"),
        (sound.replace("\"index\": 7", "\"index\": 70"), "damaged"),
        (sound.replace("\"version\": 1", "\"version\": 2"), "newer"),
    ] {
        node.write("fleet.json", content);
        let run = node.sim(&format!("{SLOW_EVERYWHERE} --baseline fleet.json"));
        let warnings = texts(&run, "warnings");
        assert!(
            outcome(&run) == "pass" && warnings.lines().count() == 1 && warnings.contains(cause),
            "{run:?}"
        );
    }
    node.write("fleet.json", format!("\u{feff}{}", sound.replace('\n', "\r\n")));
    node.sim(&format!("{SLOW_EVERYWHERE} --baseline fleet.json")).exits(1);
    if common::root_or_skip() {
        fs::set_permissions(node.path("fleet.json"), Permissions::from_mode(0o666)).unwrap();
        node.sim(&format!("{SLOW_EVERYWHERE} --baseline fleet.json"))
            .exits(0)
            .says("others can write");
    }
    compare(&node, "--save-baseline reports").exits(2).says("holds something else");
}
