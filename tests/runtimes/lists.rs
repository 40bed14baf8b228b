//! What `visibility` predicts, against what the real runtime shows.

use proptest::prelude::*;
use proptest::sample::select;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;
use topobind_node::topology::visibility::{Device, Visibility};
use topobind_node::topology::{self, Vendor};

use crate::rocm::Rocm;
use crate::sysfs;

const VARIABLES: [&str; 4] =
    ["ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"];
/// Two begin alike, so that the start of a UUID can be ambiguous.
const BUSES: [u8; 6] = [0x63, 0x43, 0x03, 0x6b, 0xe3, 0xc3];

/// Mostly good entries, so that lists get far enough for the odd ones to count.
fn entry() -> impl Strategy<Value = String> {
    let odd = [
        "",
        " ",
        " 1",
        "0 ",
        "-1",
        "-0",
        "+1",
        "01",
        "08",
        "0x1",
        "0X2",
        "0x",
        "0x+1",
        "1x",
        "1.0",
        "4294967297",
        "99",
        "none",
        "GPU-",
        "GPU-XX",
    ];
    let uuid = (select(&BUSES[..]), select(&[5, 6, 12, 20, 20, 21][..]), 0..6).prop_map(
        |(bus, length, case)| {
            let text = &format!("GPU-{bus:02x}00000000abcdef0")[..length];
            match case {
                0 => text.to_uppercase(),
                1 => text.to_lowercase(),
                _ => text.to_owned(),
            }
        },
    );
    prop_oneof![
        8 => (0..3u8).prop_map(|ordinal| ordinal.to_string()),
        2 => (3..6u8).prop_map(|ordinal| ordinal.to_string()),
        3 => uuid,
        3 => select(odd.to_vec()).prop_map(str::to_owned),
    ]
}

fn settings() -> impl Strategy<Value = Vec<(&'static str, String)>> {
    let list = |share| prop::option::weighted(share, prop::collection::vec(entry(), 1..6));
    [0.7, 0.35, 0.25, 0.1].map(list).prop_map(|lists| {
        let set = |(name, list): (_, Option<Vec<String>>)| Some((name, list?.join(",")));
        VARIABLES.into_iter().zip(lists).filter_map(set).collect()
    })
}

/// Gives each GPU of the node a random fate, and then tries random lists. `address` is what HIP
/// calls a GPU. Returns how many of the lists left some GPUs, but not all.
fn compare(node: &Rocm, address: impl Fn(usize) -> String, random: &mut TestRunner) -> usize {
    let topology = topology::load(&[node.root()]).unwrap();
    let fate = prop_oneof![4 => Just(Device::Present), 1 => Just(Device::Hidden), 1 => Just(Device::Absent)];
    let fates = prop::collection::vec(fate, node.minors().len());
    let fates = fates.new_tree(random).unwrap().current();
    for (gpu, fate) in fates.iter().enumerate() {
        match fate {
            Device::Hidden => _ = node.deny(gpu),
            Device::Absent => _ = node.remove(gpu),
            _ => {}
        }
    }
    let seen = Visibility::new(&topology, fates.clone());
    let reachable = fates.iter().filter(|fate| fate.is_counted()).count();
    let mut narrowed = 0;
    for _ in 0..20 {
        let settings = settings().new_tree(random).unwrap().current();
        let settings: Vec<(&str, &str)> = settings.iter().map(|(a, b)| (*a, b.as_str())).collect();
        let var = |name: &str| Some(settings.iter().find(|set| set.0 == name)?.1.to_owned());
        let predicted = seen.shown(Vendor::Amd, var);
        let predicted: Vec<String> = predicted.iter().map(|gpu| address(gpu.0)).collect();
        assert_eq!(predicted, node.shown(&settings), "{settings:?} on {fates:?}");
        narrowed += usize::from((1..reachable).contains(&predicted.len()));
    }
    narrowed
}

/// `TOPOBIND_TEST_NODES` asks for a longer run.
fn nodes(usual: usize) -> usize {
    std::env::var("TOPOBIND_TEST_NODES").map_or(usual, |count| count.parse().unwrap())
}

#[test]
fn visibility_predicts_hip_for_random_lists_and_denied_and_absent_gpus() {
    let (mut random, mut narrowed) = (TestRunner::deterministic(), 0);
    for _ in 0..nodes(8) {
        let Some(node) = Rocm::new(|root| sysfs::cards(root, &BUSES, 90010)) else { return };
        if !Rocm::can_deny() {
            return;
        }
        narrowed += compare(&node, |gpu| format!("0000:{:02x}:00.0", BUSES[gpu]), &mut random);
    }
    assert!(narrowed >= 40, "only {narrowed} lists chose among the GPUs");
}

#[test]
fn visibility_predicts_hip_on_partitions() {
    let mut random = TestRunner::deterministic();
    for _ in 0..nodes(2) {
        let Some(node) = Rocm::new(|root| sysfs::mi300x_pair(root, 4)) else { return };
        if !Rocm::can_deny() {
            return;
        }
        compare(&node, |gpu| format!("{:04x}:02:00.{}", gpu / 4, gpu % 4), &mut random);
    }
}
