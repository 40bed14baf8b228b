//! Every reader of a node, and then all that is done with the node: a snapshot, plans, pictures.

use std::collections::BTreeSet;

use topobind::gpu_bind::{self, PlanError, Rank, Request, Step};
use topobind::picture;
use topobind_node::idset::IdSet;
use topobind_node::topology::read::archive;
use topobind_node::topology::{Facts, GpuIndex, Topology, limits};

use super::{accepted, assert_distinct, halves, svg, text};

/// A file of any format, then perhaps a second one to fill its gaps.
pub fn files(input: &[u8]) -> bool {
    let read = |bytes: &[u8]| accepted(archive::read(bytes));
    let facts = match halves(&text(input)) {
        (first, Some(second)) => {
            let both = read(first.as_bytes()).zip(read(second.as_bytes()));
            both.and_then(|(first, second)| accepted(first.merge(second)))
        }
        _ => read(input),
    };
    resolve(facts)
}

/// A KFD or sysfs tree: an archive as it is, or text in which `@PATH` on a line starts a file and
/// `@PATH -> TARGET` is a link. Random changes to a real archive would only break its checksums.
pub fn tree(input: &[u8]) -> bool {
    let text = text(input);
    let Some(members) = text.strip_prefix('@') else { return files(input) };
    let mut archive = tar::Builder::new(Vec::new());
    for member in members.split("\n@") {
        let (name, content) = member.split_once('\n').unwrap_or((member, ""));
        let mut header = tar::Header::new_gnu();
        // A name that tar cannot hold is left out.
        let _ = if let Some((path, target)) = name.split_once(" -> ") {
            header.set_entry_type(tar::EntryType::Symlink);
            header.set_size(0);
            archive.append_link(&mut header, path, target)
        } else {
            header.set_size(content.len() as u64 + 1);
            archive.append_data(&mut header, name, format!("{content}\n").as_bytes())
        };
    }
    resolve(accepted(archive::read(&archive.into_inner().unwrap())))
}

fn resolve(facts: Option<Facts>) -> bool {
    let Some(node) = facts.and_then(|facts| accepted(facts.resolve())) else { return false };
    assert_sound(&node);
    svg::texts(&picture::draw(&node, None, ""));
    for (request, tasks) in [("topo:cpus=near", 3), ("topo:gpus=2:view=all:weights=link-type", 2)] {
        assert_plans(&node, &request.parse().unwrap(), tasks);
    }
    true
}

fn assert_sound(node: &Topology) {
    let count = node.gpus().len();
    assert!(count <= limits::GPUS && node.numa().len() <= limits::NUMA_NODES);
    assert!(node.gpus().iter().map(|gpu| gpu.index.0).eq(0..count));
    assert!(node.numa().is_sorted_by(|a, b| a.id < b.id));
    for (a, b) in (0..count).flat_map(|a| (0..=a).map(move |b| (GpuIndex(a), GpuIndex(b)))) {
        let link = node.link(a, b);
        assert!(link == node.link(b, a) && link.gbps > 0.0 && link.gbps.is_finite(), "{link:?}");
    }
    assert!(!node.notes().iter().any(|note| note.contains(char::is_control)), "{:?}", node.notes());

    let snapshot = serde_json::to_vec(node).unwrap();
    // The reader takes what a terminal or a paste leaves behind out of any text, names included.
    let pasted = |mark: &[u8]| snapshot.windows(mark.len()).any(|part| part == mark);
    let plain = snapshot.is_ascii() && ![&b"^["[..], b"[0m", b"[4m"].into_iter().any(pasted);
    let read = Topology::from_bytes(&snapshot).unwrap();
    assert!(!plain || read == *node, "{node:?} reads back as {read:?}");
}

/// A step that lacks the node's second GPU gets only its own GPUs and CPUs, and shares none needlessly.
fn assert_plans(node: &Topology, request: &Request, tasks: u32) {
    let own = (0..node.gpus().len()).filter(|gpu| *gpu != 1).take(9);
    let own = BTreeSet::from_iter(own.map(GpuIndex));
    let masks = (0..tasks).map(|rank| (Rank(rank), IdSet::from_iter(4 * rank..4 * rank + 4)));
    let step = Step::with_gpus(node, own.iter().copied()).tasks(masks);
    let needed = request.gpus.map(|each| each * tasks as usize);
    let plan = match gpu_bind::plan(node, request, &step) {
        Err(PlanError::NoGpus) if own.is_empty() => return,
        Err(PlanError::TooFewGpus { .. }) if needed > Some(own.len()) => return,
        result => result.unwrap(),
    };
    let given = Vec::from_iter(plan.tasks.iter().flat_map(|task| &task.gpus));
    assert!(given.iter().all(|gpu| own.contains(gpu)), "{plan:?}");
    assert_eq!(given.len(), needed.unwrap_or(own.len().max(tasks as usize)));
    assert_eq!(BTreeSet::from_iter(&given).len(), given.len().min(own.len()), "{plan:?}");
    let cpus = || plan.tasks.iter().flat_map(|task| task.cpus.iter());
    assert_distinct(cpus());
    assert!(
        cpus().all(|cpu| cpu < 4 * tasks) && plan.tasks.iter().all(|task| task.cpus.len() == 4)
    );
    svg::texts(&picture::draw(node, Some(&plan), &request.to_string()));
}
