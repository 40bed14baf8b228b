//! `--keep`, and the host list that it prints.

use std::collections::BTreeSet;

use proptest::collection::vec;
use proptest::prelude::*;
use topobind_gpu::preflight::keep::{Candidate, choose};
use topobind_node::slurm::hostlist;

proptest! {
    /// Each node is its leaf, and whether it has a flaw. Leaf 0 has a slow uplink.
    #[test]
    fn no_other_choice_is_better(nodes in vec((0..4u8, prop::bool::weighted(0.2)), 1..10), count in 1..10usize) {
        let candidate = |&(leaf, has_flaw): &(u8, bool)| Candidate {
            name: String::new(),
            switches: vec![format!("leaf{leaf}")],
            is_flawless: !has_flaw,
            has_slow_uplink: leaf == 0,
            is_cut_off: false,
        };
        let leaves = |chosen: &[usize]| BTreeSet::from_iter(chosen.iter().map(|at| nodes[*at].0));
        let cost = |chosen: &[usize]| {
            let (leaves, flaws) = (leaves(chosen), chosen.iter().filter(|at| nodes[**at].1).count());
            (leaves.len() > 1 && leaves.contains(&0), flaws, if flaws == 0 { leaves.len() } else { 0 })
        };
        let subsets = (0..1u32 << nodes.len()).filter(|mask| mask.count_ones() as usize == count);
        let best = subsets.map(|mask| cost(&Vec::from_iter((0..nodes.len()).filter(|at| mask >> at & 1 == 1)))).min();
        let chosen = choose(&Vec::from_iter(nodes.iter().map(candidate)), count);
        prop_assert_eq!(chosen.as_ref().map(|(chosen, _)| cost(chosen)), best);
        if let Some((chosen, crosses)) = chosen {
            prop_assert_eq!((BTreeSet::from_iter(&chosen).len(), crosses), (count, cost(&chosen).0));
        }
    }

    #[test]
    fn a_host_list_stands_for_the_names_that_it_was_made_of(names in vec("(n|gpu-|r1n)0?(8|9|10|11|99|100)|login|n1x", 0..12)) {
        let list = hostlist::compress(&Vec::from_iter(names.iter().map(String::as_str)));
        prop_assert_eq!(hostlist::expand(&list).unwrap(), names);
    }
}

#[test]
fn a_host_list_is_as_short_as_slurms() {
    assert_eq!(
        hostlist::compress(&["n08", "n09", "n10", "n12", "m1", "login"]),
        "n[08-10,12],m1,login"
    );
}
