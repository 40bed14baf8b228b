//! Damaged input gives an error or a sound node, and never a panic.

use std::fs;
use std::sync::LazyLock;

use proptest::prelude::*;
use proptest::sample::Index;
use topobind_node::topology::read::archive;
use topobind_node::topology::{Facts, Topology};

use crate::sysfs::{self, KFD};
use crate::{link, pairs, read, samples};

const SPLICES: &[&str] = &[
    "",
    "\n",
    "\t",
    " ",
    "0",
    "-",
    "99999999999999999999",
    "4294967295",
    "65535",
    "\"",
    "<",
    "/>",
    "é",
    "\u{1b}[",
    "GPU0",
    "X",
    "N/A",
    "\r",
    "\u{b}",
    "\u{2028}",
];

type Edit = (Index, usize, Index);

fn edits() -> impl Strategy<Value = Vec<Edit>> {
    prop::collection::vec(
        (any::<Index>(), prop_oneof![0..3usize, 0..60usize], any::<Index>()),
        1..4,
    )
}

fn mutate(original: &[u8], edits: &[Edit]) -> Vec<u8> {
    let mut bytes = original.to_vec();
    for (at, length, splice) in edits {
        let at = at.index(bytes.len() + 1);
        bytes.splice(at..(at + length).min(bytes.len()), splice.get(SPLICES).bytes());
    }
    bytes
}

fn assert_sound(node: &Topology) {
    for (a, b) in pairs(node.gpus().len()) {
        assert!(link(node, a, b) == link(node, b, a) && link(node, a, b).gbps > 0.0);
    }
    assert_eq!(read(serde_json::to_vec(node).unwrap()), *node);
}

static SAMPLES: LazyLock<Vec<String>> = LazyLock::new(samples::all);

/// A small tree, and the same as a tar archive.
static TREE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let root = tempfile::tempdir().unwrap();
    let tree = sysfs::Sysfs::host(root.path(), 1, 1, 1, 1);
    tree.kfd();
    sysfs::partitioned(&tree, 2, 2, 0x74a1);
    crate::command::tar(root.path())
});

proptest! {
    #![proptest_config(ProptestConfig::with_cases(2000))]

    #[test]
    fn a_damaged_file_alone_or_merged(sample: Index, other: Index, edits in edits()) {
        if let Ok(facts) = Facts::from_bytes(&mutate(sample.get(&SAMPLES).as_bytes(), &edits)) {
            let merged = facts.clone().merge(Facts::from_bytes(other.get(&SAMPLES).as_bytes()).unwrap());
            for node in [facts.resolve(), merged.and_then(Facts::resolve)].iter().flatten() {
                assert_sound(node);
            }
        }
    }
}

proptest! {
    #[test]
    fn a_damaged_archive(edits in edits()) {
        let mut bytes = mutate(&TREE, &edits);
        bytes.resize(TREE.len(), 0);
        archive::read(&bytes).and_then(Facts::resolve).iter().for_each(assert_sound);
    }
}

#[test]
fn a_damaged_kfd_tree() {
    let root = tempfile::tempdir().unwrap();
    sysfs::mi250x(root.path(), 1);
    let directory = root.path().join(KFD);
    proptest!(|(node in 4..12, link in prop::option::of(0..8), edits in edits())| {
        let file = directory.join(link.map_or(format!("nodes/{node}"), |link| format!("nodes/{node}/io_links/{link}"))).join("properties");
        let original = fs::read(&file).unwrap();
        fs::write(&file, mutate(&original, &edits)).unwrap();
        topobind_node::topology::load(&[&directory]).iter().for_each(assert_sound);
        fs::write(&file, original).unwrap();
    });
}
