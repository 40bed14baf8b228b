//! The node model and its readers.

use topobind_testkit::{common, nvml, sysfs};

mod adapters;
mod bandwidth;
mod command;
mod corpus;
mod driver;
mod host;
mod limits;
mod live_amd;
mod live_nvidia;
mod merge;
mod mutation;
mod pasted;
mod samples;
mod smi;
mod snapshot;
mod xml;

use std::fs;

use topobind_node::topology::{self, Gpu, GpuIndex, Link, LinkKind, Topology};

#[track_caller]
fn read(text: impl AsRef<[u8]>) -> Topology {
    Topology::from_bytes(text.as_ref()).unwrap_or_else(|error| panic!("{error}"))
}

/// Asserts that the text is refused for a cause, at a line if one is given.
#[track_caller]
fn refused(text: impl AsRef<[u8]>, line: Option<usize>, cause: &str) {
    let Err(error) = Topology::from_bytes(text.as_ref()) else {
        panic!("accepted, despite {cause:?}")
    };
    assert!(error.to_string().contains(cause), "no {cause:?} in: {error}");
    if line.is_some() {
        assert_eq!(error.syntax().map(|place| place.line()), line, "{error}");
    }
}

/// Merges the texts, in their order.
fn merged(texts: &[&str]) -> Result<Topology, topology::Error> {
    let directory = tempfile::tempdir().unwrap();
    let paths: Vec<_> = (0..texts.len()).map(|at| directory.path().join(at.to_string())).collect();
    paths.iter().zip(texts).for_each(|(path, text)| fs::write(path, text).unwrap());
    topology::load(&paths)
}

fn builtin(name: &str) -> Topology {
    Topology::builtin(name).unwrap()
}

fn link(node: &Topology, a: usize, b: usize) -> Link {
    *node.link(GpuIndex(a), GpuIndex(b))
}

fn rated(node: &Topology, a: usize, b: usize) -> (LinkKind, f64) {
    (link(node, a, b).kind, link(node, a, b).gbps)
}

fn pairs(count: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..count).flat_map(move |a| (a + 1..count).map(move |b| (a, b)))
}

fn links(node: &Topology) -> Vec<Link> {
    pairs(node.gpus().len()).map(|(a, b)| link(node, a, b)).collect()
}

/// One value of each GPU, separated by blanks, with `-` for none.
fn each<T: ToString>(node: &Topology, value: impl Fn(&Gpu) -> Option<T>) -> String {
    let shown =
        node.gpus().iter().map(|gpu| value(gpu).map_or("-".to_owned(), |value| value.to_string()));
    shown.collect::<Vec<_>>().join(" ")
}

/// Asserts that the node has one note for each of these phrases, and no other.
#[track_caller]
fn assert_notes(node: &Topology, phrases: &[&str]) {
    let notes = node.notes();
    let found = phrases.iter().all(|phrase| notes.iter().any(|note| note.contains(phrase)));
    assert!(found && notes.len() == phrases.len(), "expected {phrases:?} in {notes:#?}");
}

/// Asserts that two nodes agree in all that placement goes by.
#[track_caller]
fn assert_same_machine(ours: &Topology, theirs: &Topology) {
    let places = |node: &Topology| -> Vec<_> {
        node.gpus()
            .iter()
            .map(|gpu| (gpu.vendor, gpu.pci, gpu.numa, gpu.cpus.clone(), gpu.host_gbps))
            .collect()
    };
    assert_eq!(places(ours), places(theirs));
    assert_eq!(links(ours), links(theirs));
    assert_eq!((ours.numa(), ours.cores()), (theirs.numa(), theirs.cores()));
}
