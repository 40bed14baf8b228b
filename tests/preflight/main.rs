//! What `preflight` makes of simulated clusters. `tests/network` has the real ones.
#![cfg(feature = "cli")]

mod keep;
mod simulator;

use std::collections::BTreeSet;

use proptest::prelude::*;
use simulator::{Network, PORT_GBPS, blamed};
use topobind_gpu::preflight::keep::choose;
use topobind_gpu::preflight::messages::{Link, Medium, Port};
use topobind_gpu::preflight::report::{Finding, Report};
use topobind_node::verdict::Verdict;

fn texts(report: &Report) -> String {
    Vec::from_iter(
        report.findings.iter().map(|it| format!("{} {} {}", it.verdict, it.kind, it.text)),
    )
    .join("\n")
}

proptest! {
    #[test]
    fn a_sound_cluster_of_any_shape_passes_in_four_rounds(
        nodes in 2..70usize, leaves in 0..12usize, ports_an_uplink in 0.3..20.0, seed: u64,
    ) {
        let mut network = Network::new(nodes, 2, leaves, seed);
        network.uplink = PORT_GBPS * ports_an_uplink;
        network.stalls = 0.0;
        let report = network.run();
        // One port behind thin uplinks is all that can be seen of them.
        let is_lone = |it: &Finding| it.verdict == Verdict::Warn && it.cause.contains("alone on its leaf");
        prop_assert!(report.findings.iter().all(is_lone) && report.sound.len() == nodes, "{}", texts(&report));
        prop_assert!(report.rounds <= 4, "{} rounds", report.rounds);
    }

    #[test]
    fn just_the_ports_at_half_their_rate_are_blamed(
        nodes in 3..70usize, nodes_a_leaf in 4..40usize, ports_an_uplink in 1.0..20.0, share in 0.0..0.05, seed: u64,
    ) {
        let mut network = Network::new(nodes, 8, nodes / nodes_a_leaf, seed);
        network.uplink = PORT_GBPS * ports_an_uplink;
        network.halve(share);
        let (slow, report) = (BTreeSet::from_iter(network.slow_ports.keys().copied()), network.run());
        prop_assert_eq!(blamed(&report), slow, "{}", texts(&report));
    }

    /// However small the leaves are, and however thin their uplinks.
    #[test]
    fn no_sound_port_is_blamed_and_no_slow_one_stays_among_the_good(
        nodes in 3..40usize, leaves in 0..12usize, ports_an_uplink in 0.3..4.0, bad: usize, way in 0..2usize, seed: u64,
    ) {
        let mut network = Network::new(nodes, 1, leaves, seed);
        network.uplink = PORT_GBPS * ports_an_uplink;
        network.slow_ports.insert((bad % nodes, 0, way), 0.1);
        let report = network.run();
        prop_assert!(blamed(&report).is_subset(&[(bad % nodes, 0, way)].into()), "{}", texts(&report));
        prop_assert!(report.sound.iter().all(|node| simulator::number(&node.name) != bad % nodes));
    }

    #[test]
    fn a_slow_uplink_is_blamed_and_no_node_below_it(
        leaves in 3..12usize, each in 2..9usize, thinness in 0.3..1.0, bad: usize, way in 0..2usize, seed: u64,
    ) {
        let mut network = Network::new(leaves * each, 2, leaves, seed);
        network.uplink = PORT_GBPS * each as f64 * thinness;
        network.slow_uplinks.insert((bad % leaves, 1, way), 0.4);
        let report = network.run();
        let named = Vec::from_iter(report.findings.iter().map(|it| (it.switch.clone(), it.port.as_deref(), it.direction)));
        let expected = (Some(format!("leaf{}", bad % leaves)), Some("mlx_1:1"), Some(["send", "receive"][way]));
        prop_assert_eq!((named, report.sound.len()), (vec![expected], leaves * each), "{}", texts(&report));
    }

    #[test]
    fn a_node_that_dies_at_any_time_gets_no_other_blamed(nodes in 8..40usize, leaves in 0..3usize, dead: usize, when in 1..6usize, seed: u64) {
        let mut network = Network::new(nodes, 2, leaves, seed);
        network.dying.insert(dead % nodes, when);
        prop_assert_eq!(texts(&network.run()), "");
    }
}

#[test]
fn a_dead_port_and_one_that_corrupts_are_named_for_that() {
    let mut network = Network::new(16, 2, 2, 1);
    network.slow_ports.extend([((3, 0, 0), 0.0), ((3, 0, 1), 0.0)]);
    network.corrupt.insert((6, 1, 1));
    assert_eq!(
        texts(&network.run()),
        "fail corrupt n6 mlx_1:1: receives wrong data (at byte 4)\n\
         fail down n3 mlx_0:1: sends and receives nothing (transport retry counter exceeded)"
    );
}

#[test]
fn with_two_nodes_a_slow_direction_is_found_and_neither_is_blamed() {
    let mut network = Network::new(2, 1, 0, 1);
    network.slow_ports.insert((1, 0, 0), 0.5);
    let report = network.run();
    assert!(
        texts(&report).starts_with("fail unclear mlx_0:1: n1 sends n0 2"),
        "{}",
        texts(&report)
    );
    assert!(blamed(&report).is_empty() && report.good.is_empty());
}

#[test]
fn a_rail_that_is_slow_or_dead_everywhere_is_one_finding() {
    for (share, start) in
        [(0.3, "warn slow mlx_1:1: carries"), (0.0, "untested down mlx_1:1: every node")]
    {
        let mut network = Network::new(9, 2, 3, 1);
        network.slow_ports.extend((0..9).map(|node| ((node, 1, 0), share)));
        let report = network.run();
        assert!(
            report.findings.len() == 1 && texts(&report).starts_with(start),
            "{}",
            texts(&report)
        );
    }
}

#[test]
fn ports_that_are_down_or_gone_are_named_and_those_of_other_networks_are_left_alone() {
    let mut network = Network::new(6, 3, 0, 1);
    for (node, host) in network.hosts.iter_mut().enumerate() {
        let other = |name: &str, medium, mbits| Port {
            name: name.into(),
            medium,
            mbits: Some(mbits),
            trouble: None,
            link: Link::Present,
        };
        host.ports.extend([
            other("storage:1", Medium::Infiniband, 100_000),
            other("roce:1", Medium::Roce, 400_000),
        ]);
        match node {
            1 => host.ports[0].trouble = Some("is down".into()),
            2 => host.ports.truncate(2),
            3 => host.ports[1].name = "renamed_1:1".into(),
            4 => host.memlock = Some("cannot lock memory".into()),
            _ => {}
        }
    }
    let report = network.run();
    let expected = "fail memlock n4: cannot lock memory\nfail down n1 mlx_0:1: is down\nfail down n2 mlx_2:1: is missing or down";
    assert_eq!((texts(&report).as_str(), report.good.as_str()), (expected, "n[0,3,5]"));
    assert!(report.transfers.iter().all(|it| it.port.contains('_')));
}

#[test]
fn nodes_of_a_slower_model_are_held_against_their_like() {
    let mut network = Network::new(12, 1, 0, 1);
    for node in 0..3 {
        network.hosts[node].model = "older".into();
        network.slow_ports.extend([0, 1].map(|way| ((node, 0, way), 0.25)));
    }
    assert_eq!(texts(&network.run()), "");
}

#[test]
fn an_uplink_that_loses_some_transfers_is_named_and_never_crossed() {
    let mut network = Network::new(24, 1, 3, 1);
    network.holes.insert((1, 0, 0));
    let report = network.run();
    assert!(
        texts(&report)
            .starts_with("fail uplink leaf1 mlx_0:1: its uplink sends nothing (in 2 of 8"),
        "{}",
        texts(&report)
    );
    assert!(choose(&report.sound, 16).is_some() && choose(&report.sound, 17).is_none());
}

#[test]
fn a_slow_node_that_is_alone_on_its_leaf_is_the_last_to_be_kept() {
    let mut network = Network::new(9, 1, 1, 1);
    network.hosts[0].switches[0] = "other".into();
    network.slow_ports.extend([0, 1].map(|way| ((0, 0, way), 0.1)));
    let report = network.run();
    assert!(
        texts(&report).starts_with("warn unclear mlx_0:1: n0 is alone")
            && !report.sound[0].is_flawless,
        "{}",
        texts(&report)
    );
}

#[test]
fn ports_that_are_down_on_most_nodes_or_on_all_do_not_pass() {
    for (rails, nodes, link, good, lines) in [
        (1, 4, Link::Lost, "n[4-5]", 4),
        (1, 4, Link::Never, "n[0-5]", 4),
        (1, 6, Link::Never, "n[0-5]", 0),
        (2, 6, Link::Present, "", 12),
    ] {
        let mut network = Network::new(6, 2, 0, 1);
        for port in network.hosts[..nodes].iter_mut().flat_map(|host| &mut host.ports[..rails]) {
            (port.trouble, port.link) = (Some("is down".into()), link);
        }
        let report = network.run();
        assert_eq!(
            (report.good.as_str(), report.findings.len()),
            (good, lines),
            "{}",
            texts(&report)
        );
    }
}

#[test]
fn a_node_that_numbers_its_adapters_otherwise_is_sound() {
    let mut network = Network::new(6, 2, 0, 1);
    let ports = &mut network.hosts[3].ports;
    ports.push(Port { mbits: Some(25_000), medium: Medium::Roce, ..ports[1].clone() });
    ports[1].name = "mlx_7:1".into();
    assert_eq!(texts(&network.run()), "");
}

#[test]
fn no_node_is_good_on_a_rail_that_corrupts_everywhere() {
    let mut network = Network::new(6, 2, 0, 1);
    network.corrupt.extend((0..6).map(|node| (node, 1, 0)));
    assert_eq!(network.run().good, "");
}

proptest! {
    #[test]
    fn one_bad_cable_in_a_small_job_is_never_kept(nodes in 3..9usize, leaves in 0..4usize, bad: usize, seed: u64) {
        let mut network = Network::new(nodes, 1, leaves, seed);
        network.slow_ports.extend([0, 1].map(|way| ((bad % nodes, 0, way), 0.1)));
        let report = network.run();
        let kept = choose(&report.sound, nodes - 1).map(|(chosen, _)| chosen).unwrap_or_default();
        prop_assert!(report.verdict != Verdict::Pass);
        prop_assert!(kept.iter().all(|at| simulator::number(&report.sound[*at].name) != bad % nodes), "{}", texts(&report));
    }
}

#[test]
fn bad_ports_in_every_first_pair_are_found_all_the_same() {
    let mut network = Network::new(7, 1, 3, 1);
    network.slow_ports.extend((0..6).map(|at| ((at / 2, 0, at % 2), 0.1)));
    let (slow, report) = (BTreeSet::from_iter(network.slow_ports.keys().copied()), network.run());
    assert_eq!(blamed(&report), slow, "{}", texts(&report));
}

/// Seeds in which a stall or a crowd of bad ports once hid a fault.
#[test]
fn a_fault_is_found_although_the_first_rounds_show_little_of_it() {
    for (bad, seed) in [(3, 5945910134496021809), (0, 5957545988698787402)] {
        let mut network = Network::new(27, 2, 9, seed);
        network.uplink = PORT_GBPS * 3.0 * 0.6742576571829466;
        network.slow_uplinks.insert((bad, 1, 0), 0.4);
        let said = texts(&network.run());
        assert!(said.starts_with(&format!("fail uplink leaf{bad} ")), "{said}");
    }
    for (nodes, leaves, share, seed) in [
        (51, 10, 0.04024660004239054, 6122470055255610040),
        (60, 15, 0.03336393393565456, 12710336983535233595),
    ] {
        let mut network = Network::new(nodes, 8, leaves, seed);
        network.uplink = PORT_GBPS;
        network.halve(share);
        let slow = BTreeSet::from_iter(network.slow_ports.keys().copied());
        assert_eq!(blamed(&network.run()), slow);
    }
    let mut network = Network::new(3, 1, 2, 10273923179620458534);
    network.slow_ports.extend([0, 1].map(|way| ((0, 0, way), 0.1)));
    let report = network.run();
    assert_eq!(report.good, "n[1-2]", "{}", texts(&report));
}
