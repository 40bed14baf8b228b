//! The `links` preset and its rounds.

use std::collections::BTreeSet;

use topobind_gpu::sweep::Transfer;
use topobind_gpu::sweep::links::Links;
use topobind_node::topology::{GpuIndex, Topology};

use crate::{all_gpus, machine, mesh_snapshot};

fn peers_only() -> Links {
    Links { host_executor: None, ..Links::default() }
}

fn routes(rounds: &[Vec<Transfer>]) -> Vec<String> {
    let route = |t: &Transfer| format!("{}{}", t.source_text(), t.destination_text());
    let mut routes: Vec<String> = rounds.iter().flatten().map(route).collect();
    routes.sort();
    routes
}

#[track_caller]
fn assert_each_end_is_used_once(rounds: &[Vec<Transfer>]) {
    for round in rounds {
        for end in [Transfer::source_text, Transfer::destination_text] {
            assert_eq!(round.iter().map(end).collect::<BTreeSet<_>>().len(), round.len());
        }
    }
}

#[test]
fn a_full_mesh_takes_one_round_fewer_than_it_has_gpus() {
    for count in [2, 3, 4, 6, 8, 16] {
        let node: Topology = serde_json::from_value(mesh_snapshot(count)).unwrap();
        let rounds = peers_only().rounds(&node, &all_gpus(&node));
        assert_eq!(rounds.len(), count - 1);
        assert_each_end_is_used_once(&rounds);
        let pairs = (0..count).flat_map(|a| (0..count).map(move |b| (a, b)));
        let mut all: Vec<_> =
            pairs.filter(|(a, b)| a != b).map(|(a, b)| format!("G{a}G{b}")).collect();
        all.sort();
        assert_eq!(routes(&rounds), all);
    }
}

#[test]
fn mi300x_with_its_host_links_takes_eight_rounds() {
    let node = machine("mi300x");
    let rounds = Links::default().rounds(&node, &all_gpus(&node));
    assert_eq!(rounds.len(), 8);
    assert_each_end_is_used_once(&rounds);
    let routes: BTreeSet<String> = routes(&rounds).into_iter().collect();
    assert_eq!(routes.len(), 56 + 16);
    for route in ["C0G0", "G3C0", "C1G4", "G7C1"] {
        assert!(routes.contains(route), "{route}");
    }
}

/// AMD's drawing of an MI250X node has 12 wired pairs, and NVIDIA's of the DGX-1 has 16.
#[test]
fn only_wired_pairs_are_tested() {
    for (name, pairs) in [("mi250x", 12), ("dgx1", 16)] {
        let node = machine(name);
        let rounds = peers_only().rounds(&node, &all_gpus(&node));
        assert_eq!(routes(&rounds).len(), 2 * pairs, "{name}");
        assert_each_end_is_used_once(&rounds);
    }
}

#[test]
fn nvswitch_gets_one_ring_each_way() {
    let rounds = peers_only().rounds(&machine("dgx-h100"), &[1, 4, 5, 7].map(GpuIndex));
    assert_eq!(routes(&rounds[..1]), ["G1G4", "G4G5", "G5G7", "G7G1"]);
    assert_eq!(routes(&rounds[1..]), ["G1G7", "G4G1", "G5G4", "G7G5"]);
}

#[test]
fn one_partition_stands_for_its_package() {
    let node = machine("mi300x-cpx");
    assert_eq!(routes(&peers_only().rounds(&node, &all_gpus(&node))).len(), 56);
    let rounds = Links::default().rounds(&node, &[11, 2, 3, 10].map(GpuIndex));
    assert_eq!(routes(&rounds), ["C0G10", "C0G2", "G10C0", "G10G2", "G2C0", "G2G10"]);
}

#[test]
fn a_memory_cap_makes_more_rounds() {
    let node = machine("mi300x");
    let links = Links { bytes: 1 << 20, memory_cap: (2 << 20) - 1, ..peers_only() };
    let rounds = links.rounds(&node, &all_gpus(&node));
    assert_eq!(routes(&rounds).len(), 56);
    for round in &rounds {
        let gpus: BTreeSet<_> = round.iter().flat_map(Transfer::gpus).collect();
        assert_eq!(gpus.len(), 2 * round.len(), "a GPU holds two buffers");
    }
}
