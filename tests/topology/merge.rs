//! Several sources for one node.

use topobind_node::topology::LinkKind;

use crate::{
    assert_notes, assert_same_machine, builtin, each, link, links, merged, rated, read, samples,
};

#[test]
fn hwlocs_cpus_and_rccls_links_make_the_whole_node_in_either_order() {
    let (cpus, wires) = (samples::flat_hwloc(), samples::rccl());
    for sources in [[&*cpus, &*wires], [&*wires, &*cpus], [&*cpus, &samples::amd_smi()]] {
        let node = merged(&sources).unwrap();
        assert_same_machine(&node, &builtin("mi250x"));
        assert_notes(&node, &[]);
    }
}

#[test]
fn the_earlier_source_wins_and_sets_the_order() {
    let reversed = r#"{"version": 1, "links": [{"a": 0, "b": 1, "kind": "xgmi", "gbps": 7}], "gpus": [
        {"index": 0, "vendor": "amd", "pci": "02:00.0", "nic": "first"}, {"index": 1, "vendor": "amd", "pci": "01:00.0"}]}"#;
    let later = r#"{"version": 1, "links": [{"a": 0, "b": 1, "kind": "xgmi", "gbps": 9}], "gpus": [
        {"index": 0, "vendor": "amd", "pci": "01:00.0", "nic": "a"}, {"index": 1, "vendor": "amd", "pci": "02:00.0", "nic": "b"}]}"#;
    let node = merged(&[reversed, later]).unwrap();
    assert_eq!(
        (each(&node, |gpu| gpu.nic.clone()), link(&node, 0, 1).gbps),
        ("first a".to_owned(), 7.0)
    );
}

#[test]
fn a_source_without_addresses_is_joined_by_number_with_a_note() {
    let node = merged(&[&samples::flat_hwloc(), &samples::rocm_smi_bandwidth()]).unwrap();
    assert_eq!(links(&node), links(&builtin("mi250x")));
    assert_notes(&node, &["matched by their numbers"]);
}

#[test]
fn a_snapshots_notes_on_its_gaps_go_when_the_gaps_are_filled() {
    let partial = serde_json::to_string(&read(samples::amd_smi())).unwrap();
    assert_notes(&merged(&[&partial, &samples::flat_hwloc()]).unwrap(), &[]);
}

#[test]
fn a_jobs_view_takes_its_place_in_the_whole_node() {
    let view = r#"{"version": 1, "gpus": [{"index": 0, "vendor": "amd", "pci": "d1:00.0", "nic": "mine"}]}"#;
    assert_eq!(
        each(&merged(&[view, &samples::rccl()]).unwrap(), |gpu| gpu.nic.clone()),
        "- - - - mine - - -"
    );
}

#[test]
fn partitions_take_the_facts_of_their_package_but_not_its_device() {
    let gpus = [0x0c, 0x0c, 0x22, 0x22].iter().enumerate().map(|(index, bus)| serde_json::json!({"index": index, "vendor": "amd", "pci": format!("{bus:02x}:00.0")}));
    let split = serde_json::json!({"version": 1, "gpus": gpus.collect::<Vec<_>>()}).to_string();
    let whole = r#"{"version": 1, "links": [{"a": 0, "b": 1, "kind": "xgmi", "width": 2}], "gpus": [
        {"index": 0, "vendor": "amd", "pci": "0c:00.0", "numa": 0, "device": "/dev/a"},
        {"index": 1, "vendor": "amd", "pci": "22:00.0", "numa": 1, "device": "/dev/b"}]}"#;
    let node = merged(&[&split, whole]).unwrap();
    assert_eq!(each(&node, |gpu| gpu.numa), "0 0 1 1");
    assert!(node.gpus().iter().all(|gpu| gpu.device.is_none()));
    assert_eq!(
        (link(&node, 0, 1).kind, rated(&node, 1, 3)),
        (LinkKind::Package, (LinkKind::Xgmi, 100.0))
    );
}

#[test]
fn sources_of_different_nodes_are_refused() {
    let cause = |texts: [&str; 2]| merged(&texts).unwrap_err().to_string();
    let dgx1 = serde_json::to_string(&builtin("dgx1")).unwrap();
    assert!(
        cause([&samples::rccl(), &dgx1]).contains("it has a GPU at 0000:06:00.0, which they lack")
    );
    assert!(cause([&samples::rccl(), &samples::dgx1_smi()]).contains("the vendor of GPU 0"));
    assert!(
        cause([&samples::rccl(), &samples::snapshot(3, "")])
            .contains("it has 3 GPUs, and they have 8")
    );
    let other_order = samples::rocm_smi_topo().replace("Affinity: 3", "Affinity: 0");
    assert!(cause([&samples::rccl(), &other_order]).contains("the NUMA node of GPU 0"));
}
