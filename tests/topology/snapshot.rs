//! The JSON snapshot.

use serde_json::json;
use topobind_node::topology::{BUILTIN_NAMES, GpuIndex, LinkKind, Topology};

use crate::{builtin, each, pairs, rated, read, refused, samples};

#[test]
fn every_node_survives_a_trip_through_a_snapshot() {
    let mut weakened = builtin("mi250x");
    weakened.weaken(GpuIndex(0), GpuIndex(6), 1.0 / 3.0);
    let nodes =
        BUILTIN_NAMES.iter().map(|name| builtin(name)).chain(samples::all().into_iter().map(read));
    for node in nodes.chain([weakened, read(samples::snapshot(3, ""))]) {
        let text = serde_json::to_string(&node).unwrap();
        assert_eq!(read(&text), node);
        assert_eq!(serde_json::from_str::<Topology>(&text).unwrap(), node);
    }
}

#[test]
fn the_runs_that_earlier_releases_stored_cover_the_pairs_in_order() {
    let runs = r#"runs": [[2, "xgmi", true, 100.0, 2], [3, "pcie", false, 16.0, null], [1, "xgmi", true, 50.0, 1]"#;
    let node = read(samples::snapshot(4, "").replace("links\": [", runs));
    let rates = [(0, 1), (0, 2), (0, 3), (1, 2), (1, 3), (2, 3)].map(|(a, b)| {
        let link = node.link(GpuIndex(b), GpuIndex(a));
        (link.gbps, link.width, link.direct)
    });
    let (wide, pcie, narrow) = ((100.0, Some(2), true), (16.0, None, false), (50.0, Some(1), true));
    assert_eq!(rates, [wide, wide, pcie, pcie, pcie, narrow]);
}

#[test]
fn a_snapshot_has_the_documented_fields_and_every_pair_once() {
    let json = serde_json::to_value(builtin("mi250x")).unwrap();
    assert_eq!(json["version"], 1);
    assert_eq!(json["numa"][3], json!({"id": 3, "cpus": "48-63,112-127", "socket": 0}));
    let gpu = json!({"index": 0, "vendor": "amd", "pci": "0000:c1:00.0", "numa": 3, "cpus": "48-55,112-119", "device": "/dev/dri/renderD128"});
    gpu.as_object()
        .unwrap()
        .iter()
        .for_each(|(key, value)| assert_eq!(json["gpus"][0][key], *value));
    assert_eq!(
        json["links"][0],
        json!({"a": 0, "b": 1, "kind": "xgmi", "direct": true, "gbps": 200.0, "width": 4})
    );
    let ends = json["links"].as_array().unwrap().iter().map(|link| json!([link["a"], link["b"]]));
    assert!(ends.eq(pairs(8).map(|(a, b)| json!([a, b]))));
}

#[test]
fn what_a_snapshot_leaves_out_is_worked_out() {
    let node = read(
        json!({
            "version": 1, "comment": "unknown fields are skipped",
            "numa": [{"id": 8, "cpus": "8-15"}, {"id": 0, "cpus": "0-7"}],
            "gpus": [{"index": 2, "vendor": "amd", "pci": "02:00.0", "cpus": "9"},
                     {"index": 0, "vendor": "amd", "pci": "01:00.0", "numa": 0, "uuid": null},
                     {"index": 1, "vendor": "amd", "pci": "01:00.0", "numa": 0}],
            "links": [{"a": 2, "b": 0, "kind": "xgmi", "gbps": 12.5}]
        })
        .to_string(),
    );
    assert_eq!(each(&node, |gpu| gpu.numa), "0 0 8");
    assert_eq!(each(&node, |gpu| Some(gpu.cpus.clone())), "0-7 0-7 9");
    assert_eq!(
        (rated(&node, 0, 1), rated(&node, 1, 2)),
        ((LinkKind::Package, 2000.0), (LinkKind::Xgmi, 12.5))
    );
}

/// <https://github.com/NVIDIA/k8s-device-plugin/issues/448>
#[test]
fn of_two_directions_the_worse_counts() {
    let node = read(samples::snapshot(
        2,
        r#"{"a": 0, "b": 1, "kind": "xgmi", "gbps": 90}, {"a": 1, "b": 0, "kind": "xgmi", "gbps": 40}"#,
    ));
    assert_eq!((rated(&node, 0, 1).1, rated(&node, 1, 0).1), (40.0, 40.0));
    assert!(node.notes()[0].contains("worse direction counts: GPUs 0-1"));
}

#[test]
fn a_bad_snapshot_is_refused_with_the_cause() {
    let with = |link: &str| samples::snapshot(2, link);
    refused(with(r#"{"a": 0, "b": 2}"#), None, "there is no GPU 2");
    refused(with(r#"{"a": 1, "b": 1}"#), None, "to itself");
    refused(with(r#"{"a": 0, "b": 1, "gbps": 0}"#), Some(3), "a bandwidth is from");
    refused(with(r#"{"a": 0, "b": 1, "width": 0}"#), None, "a width is from");
    refused(with(r#"{"a": 0, "b": 1, "kind": "wifi"}"#), Some(3), "xgmi");
    refused(
        with(r#"{"a": 0, "b": 1, "gbps": 1}, {"a": 0, "b": 1, "gbps": 2}"#),
        None,
        "listed twice",
    );
    refused(with("").replace("\"index\": 1", "\"index\": 0"), None, "GPU 0 is listed twice");
    refused(with("").replace("\"index\": 1", "\"index\": 7"), None, "GPU 1 is missing");
    refused(with("").replace("amd", "intel"), Some(2), "nvidia");
    refused(with("").replace("\"version\": 1", "\"version\": 2"), Some(1), "version 2");
    refused(format!("$ topobind topo --json\n{}", &with("")[..30]), Some(3), "cut off");
    refused(
        with("").replace("links\": [", "runs\": [[2, \"xgmi\", true, 5, null]"),
        None,
        "more pairs",
    );
    refused(with("") + &with(""), Some(4), "a second");
}
