//! The bandwidth of each pair, the built-in machines, and weak links.

use proptest::prelude::*;
use topobind_node::topology::{BUILTIN_NAMES, GpuIndex, LinkKind};

use crate::nvml::DGX1_LINKS;
use crate::sysfs::MI250X_LINKS;
use crate::{builtin, each, link, links, pairs, rated, read, samples};

/// The widest path by trying every stop on the way (Floyd and Warshall).
fn widest(count: usize, direct: impl Fn(usize, usize) -> f64) -> Vec<Vec<f64>> {
    let mut best: Vec<Vec<f64>> =
        (0..count).map(|a| (0..count).map(|b| direct(a, b)).collect()).collect();
    for (via, a, b) in
        (0..count.pow(3)).map(|at| (at / count / count, at / count % count, at % count))
    {
        best[a][b] = best[a][b].max(best[a][via].min(best[via][b]));
    }
    best
}

#[test]
fn mi250x_is_the_node_of_the_frontier_user_guide() {
    let node = builtin("mi250x");
    assert_eq!(each(&node, |gpu| gpu.numa), "3 3 1 1 0 0 2 2");
    assert_eq!(each(&node, |gpu| gpu.cpus.first()), "48 56 16 24 0 8 32 40");
    assert_eq!(each(&node, |gpu| gpu.nic.clone()), "hsn0 hsn0 hsn1 hsn1 hsn2 hsn2 hsn3 hsn3");
    assert_eq!((node.cores().len(), node.cores()[63].to_string()), (64, "63,127".to_owned()));
    for (a, b) in pairs(8) {
        let (link, wires) = (link(&node, a, b), MI250X_LINKS[a][b]);
        assert_eq!(
            (link.kind, link.direct, link.width.unwrap_or(0)),
            (LinkKind::Xgmi, wires > 0, wires)
        );
    }
}

/// AMD's tuning guide measured these, where one direct link carried 39 GB/s.
#[test]
fn routed_pairs_rank_as_amd_measured_them() {
    let node = builtin("mi250x");
    for ((a, b), measured) in
        [((0, 1), 151.0), ((0, 6), 78.0), ((0, 7), 71.0), ((1, 7), 71.0), ((0, 3), 37.0)]
    {
        let predicted = 39.0 * link(&node, a, b).gbps / link(&node, 0, 2).gbps;
        assert!((predicted / measured - 1.0).abs() < 0.07, "{a}-{b}: {predicted}");
    }
}

#[test]
fn dgx1_has_nvlinks_where_nvidia_smi_shows_them_and_pcie_elsewhere() {
    let node = builtin("dgx1");
    for (a, b) in pairs(8) {
        let wires = f64::from(DGX1_LINKS[a][b]);
        let expected =
            if wires > 0.0 { (LinkKind::Nvlink, 25.0 * wires) } else { (LinkKind::Pcie, 8.0) };
        assert_eq!(rated(&node, a, b), expected);
    }
}

#[test]
fn switches_and_partitions_have_their_rates() {
    assert!(
        links(&builtin("dgx-h100"))
            .iter()
            .all(|link| (link.kind, link.gbps) == (LinkKind::Nvswitch, 450.0))
    );
    let (whole, split) = (builtin("mi300x"), builtin("mi300x-cpx"));
    assert_eq!(split.gpus().len(), 64);
    for (a, b) in pairs(64) {
        assert_eq!(link(&split, a, b), link(&whole, a / 8, b / 8));
    }
    assert_eq!(
        (rated(&split, 0, 7), rated(&split, 7, 8)),
        ((LinkKind::Package, 2000.0), (LinkKind::Xgmi, 64.0))
    );
    assert!(BUILTIN_NAMES.iter().all(|name| builtin(name).notes().is_empty()));
}

#[test]
fn pcie_loses_more_the_farther_it_goes() {
    let levels = ["PIX", "PXB", "PHB", "NODE", "SYS"];
    let node =
        read(samples::nvidia_smi(6, |a, b| levels[a.max(b) - 1].into(), |_| Default::default()));
    assert_eq!([1, 2, 3, 4, 5].map(|b| link(&node, 0, b).gbps), [16.0, 14.4, 12.8, 11.2, 8.0]);
}

/// <https://github.com/ROCm/k8s-device-plugin/issues/210>
#[test]
fn a_pair_that_nobody_recorded_is_the_slowest_and_not_free() {
    let node = read(samples::snapshot(
        6,
        r#"{"a": 2, "b": 3, "kind": "xgmi"}, {"a": 4, "b": 5, "kind": "xgmi"}"#,
    ));
    assert_eq!(
        (rated(&node, 2, 3), rated(&node, 2, 4)),
        ((LinkKind::Xgmi, 50.0), (LinkKind::Unknown, 1.0))
    );
    assert!(node.notes()[0].contains("no link is recorded"));
}

#[test]
fn a_weak_link_is_weak_for_all_partitions_of_both_packages() {
    let mut node = builtin("mi300x-cpx");
    node.weaken(GpuIndex(17), GpuIndex(3), 0.25);
    for (a, b) in pairs(64) {
        let expected = if (a / 8, b / 8) == (0, 2) {
            16.0
        } else {
            link(&builtin("mi300x"), a / 8, b / 8).gbps
        };
        assert_eq!((link(&node, a, b).gbps, link(&node, b, a).gbps), (expected, expected));
    }
}

#[test]
fn a_dead_link_keeps_a_rate_and_a_stale_one_is_ignored() {
    let mut node = builtin("dgx1");
    node.weaken(GpuIndex(0), GpuIndex(99), 0.5);
    node.weaken(GpuIndex(0), GpuIndex(1), f64::NAN);
    node.weaken(GpuIndex(0), GpuIndex(1), 3.0);
    assert_eq!(node, builtin("dgx1"));
    node.weaken(GpuIndex(0), GpuIndex(1), 0.0);
    assert!(link(&node, 0, 1).gbps > 0.0 && link(&node, 0, 1).gbps < 0.01);
}

proptest! {
    #[test]
    fn routes_follow_the_widest_path_before_and_after_a_link_weakens(
        widths in prop::collection::vec(0..5u32, 49),
        weak in 0..6usize,
    ) {
        // Neighbours are always wired, so that every pair has a route.
        let width = |a: usize, b: usize| widths[a.min(b) * 7 + a.max(b)].saturating_sub(1) + u32::from(a.abs_diff(b) == 1);
        let entries: Vec<String> = pairs(7).map(|(a, b)| match width(a, b) {
            0 => format!(r#"{{"a": {a}, "b": {b}, "kind": "xgmi", "direct": false}}"#),
            wires => format!(r#"{{"a": {a}, "b": {b}, "kind": "xgmi", "width": {wires}}}"#),
        }).collect();
        // Through a snapshot, which lists every rate.
        let mut node = read(serde_json::to_vec(&read(samples::snapshot(7, &entries.join(",")))).unwrap());
        for share in [1.0, 0.2] {
            node.weaken(GpuIndex(weak), GpuIndex(weak + 1), share);
            let direct = |a: usize, b: usize| 50.0 * f64::from(width(a, b)) * if (a.min(b), a.max(b)) == (weak, weak + 1) { share } else { 1.0 };
            let best = widest(7, direct);
            for (a, b) in pairs(7) {
                let expected = if width(a, b) > 0 { direct(a, b) } else { 0.9 * best[a][b] };
                prop_assert!((link(&node, a, b).gbps - expected).abs() < 0.002, "{a}-{b}");
            }
        }
    }
}
