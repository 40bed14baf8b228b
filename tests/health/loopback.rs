//! The adapters' loopback, on the simulator. `tests/network` has it on real verbs.

use serde_json::Value;

use crate::machines::Nvidia;
use crate::support::{Node, items, outcome, reason, texts};

fn looped(report: &Value) -> String {
    let entry = |it: &Value| format!("{}-{}", it["name"].as_str().unwrap(), it["gpu"]);
    Vec::from_iter(items(&report["loopback"]).map(entry)).join(" ")
}

#[test]
fn only_the_adapters_of_the_tested_gpus_loop_back_each_with_its_gpu() {
    let node = Node::new();
    assert_eq!(
        looped(&node.sim("dgx-h100 --gpus 1,7 --fault corrupt:i0").exits(0).json()),
        "mlx5_3-1 mlx5_11-7"
    );
    assert_eq!(items(&node.sim("dgx-h100").exits(0).json()["loopback"]).count(), 8);
    for options in ["dgx-h100 --ignore loopback", "dgx-h100 --epilog --gres 0-7", "mi250x"] {
        assert_eq!(looped(&node.sim(options).exits(0).json()), "", "{options}");
    }
}

#[test]
fn wrong_data_fails_within_the_limit_and_slowness_only_if_the_site_says_so() {
    let node = Node::new();
    let run = node.sim("dgx-h100 --fault corrupt:i2");
    assert!(
        outcome(&run) == "fail corrupt[]"
            && reason(&run).contains("mlx5_4")
            && run.json()["damage"] != true
    );
    let run = node.sim("dgx-h100 --fault slow:i2:0.1");
    assert!(
        outcome(&run) == "warn network[]" && reason(&run).contains("mlx5_4 loops back at 3.8 GB/s"),
        "{run:?}"
    );
    assert_eq!(
        outcome(&node.sim("dgx-h100 --fault slow:i2:0.1 --fail loopback-slow")),
        "fail network[]"
    );
}

#[test]
fn an_adapter_is_not_blamed_for_its_gpu_and_a_lone_one_is_not_judged() {
    let node = Node::new();
    assert!(!outcome(&node.sim("dgx-h100 --fault slow:2:0.6")).contains("network"));
    assert!(texts(&node.sim("dgx-h100 --gpus 3"), "notes").contains("with no like adapter"));
}

#[test]
fn beside_another_job_it_is_left_out() {
    let node = Node::new();
    node.write(
        "slurm.conf",
        format!("SlurmdSpoolDir={}\nNodeName=n1", node.path("spool").display()),
    );
    node.sim("dgx-h100 --fault corrupt:i0").exits(1);
    node.write("spool/n1_7.0", "");
    let run = node.sim("dgx-h100 --fault corrupt:i0").exits(0);
    assert!(texts(&run, "notes").contains("another job may use them"));
}

#[test]
fn adapters_that_libibverbs_does_not_show_cost_only_a_note() {
    let node = Nvidia::dgx1(&[]);
    let run = node.ports_up().check("");
    assert!(
        outcome(&run) == "pass"
            && texts(&run, "notes").contains("the adapters' loopback (libibverbs"),
        "{run:?}"
    );
}
