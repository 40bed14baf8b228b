//! One-line notations: sets of ids, CPU masks, PCI addresses, host lists and task counts.

use topobind::pmix_map::{MAX_NODES, parse_task_counts};
use topobind_node::idset::IdSet;
use topobind_node::slurm::hostlist;
use topobind_node::topology::PciAddress;

use super::{accepted, assert_round_trip, text};

pub fn lists(input: &[u8]) -> bool {
    let text = text(input);
    [id_set(&text), pci_address(&text), host_list(&text), task_counts(&text)].contains(&true)
}

fn id_set(text: &str) -> bool {
    let sets = [accepted(text.parse::<IdSet>()), accepted(IdSet::from_mask(text))];
    for set in sets.iter().flatten() {
        assert_round_trip(set);
        assert!(set.iter().is_sorted_by(|a, b| a < b));
        assert_eq!((set.iter().count(), set.iter().next()), (set.len(), set.first()));
    }
    sets.iter().any(Option::is_some)
}

fn pci_address(text: &str) -> bool {
    accepted(text.parse::<PciAddress>()).inspect(assert_round_trip).is_some()
}

fn host_list(text: &str) -> bool {
    let Some(names) = accepted(hostlist::expand(text)) else { return false };
    assert!(names.len() <= hostlist::MAX_NAMES);
    let some = &names[..names.len().min(1000)];
    assert_eq!(hostlist::expand(&some.join(",")).unwrap(), some);
    true
}

fn task_counts(text: &str) -> bool {
    let Some(counts) = accepted(parse_task_counts(text)) else { return false };
    assert!(counts.len() <= MAX_NODES as usize);
    let some = &counts[..counts.len().min(1000)];
    let plain = Vec::from_iter(some.iter().map(u32::to_string)).join(",");
    assert_eq!(parse_task_counts(&plain).unwrap(), some);
    true
}
