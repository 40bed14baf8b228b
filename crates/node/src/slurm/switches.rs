//! The switches or blocks above some nodes, as Slurm knows them.

use std::collections::BTreeMap;
use std::time::Instant;

use super::hostlist;
use super::release::Release;
use super::scontrol::{ControllerError, Scontrol, field};
use crate::sys::child::Outcome;

/// From this release on, each partition may have a topology of its own.
const FIRST_WITH_NAMES: Release = Release { year: 25, month: 5 };

/// For each level, the lowest first, the switch or block of each node. Those of a level are numbered
/// in Slurm's order. A flat network has no level.
pub type Levels = Vec<Vec<u32>>;

/// The levels above these nodes of a partition.
pub fn ask(
    scontrol: &Scontrol,
    release: Release,
    partition: &str,
    nodes: &[String],
    until: Instant,
) -> Result<Levels, ControllerError> {
    let mut described = String::new();
    if release >= FIRST_WITH_NAMES {
        described = scontrol.ask(&["--all", "show", "partition", partition], until)?;
    }
    let args =
        Vec::from_iter(["show", "topology"].into_iter().chain(field(&described, "Topology")));
    // It exits with 0 even if the controller did not answer.
    let is_answer = |it: &Outcome| {
        it.succeeded() && !String::from_utf8_lossy(&it.stderr).contains("slurm_load_topo")
    };
    let unknown = || ControllerError("Slurm's topology is neither a tree nor blocks".to_owned());
    parse(&scontrol.ask_if(&args, until, is_answer)?, nodes).ok_or_else(unknown)
}

fn parse(text: &str, nodes: &[String]) -> Option<Levels> {
    let places: BTreeMap<&str, usize> = nodes.iter().map(String::as_str).zip(0..).collect();
    let mut found: BTreeMap<u32, Vec<Option<u32>>> = BTreeMap::new();
    let mut count = 0;
    for line in text.lines().filter(|line| !line.trim().is_empty()) {
        let height = match line.split_once('=')?.0 {
            "SwitchName" => field(line, "Level")?,
            "BlockName" => "0",
            "AggregatedBlock" => field(line, "BlockSize")?,
            _ => return None,
        };
        let level = found.entry(height.parse().ok()?).or_insert_with(|| vec![None; nodes.len()]);
        for name in hostlist::expand(field(line, "Nodes").unwrap_or_default()).ok()? {
            if let Some(place) = places.get(name.as_str()) {
                level[*place].get_or_insert(count);
            }
        }
        count += 1;
    }
    // A node with no switch at some level stays with those that it had below.
    let mut groups: Vec<u32> = (count..).take(nodes.len()).collect();
    let complete = |level: Vec<Option<u32>>| {
        groups = level.iter().zip(&groups).map(|(own, below)| own.unwrap_or(*below)).collect();
        groups.clone()
    };
    Some(found.into_values().map(complete).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn levels(text: &str) -> Option<Levels> {
        parse(text, &["n1", "n2", "n3"].map(str::to_owned))
    }

    #[test]
    fn a_leaf_that_hangs_from_the_top_is_its_own_group_in_between() {
        let tree = "SwitchName=top Level=2 LinkSpeed=1 Nodes=n[1-9] Switches=mid,c\n\
            SwitchName=b Level=0 LinkSpeed=1 Nodes=n[2,9]\n\
            SwitchName=a Level=0 LinkSpeed=1 Nodes=n1\n\
            SwitchName=c Level=0 LinkSpeed=1 Nodes=n[3-8]\n\
            SwitchName=mid Level=1 LinkSpeed=1 Nodes=n[1-2,9] Switches=a,b\n";
        assert_eq!(levels(tree).unwrap(), [[2, 1, 3], [4, 4, 3], [0, 0, 0]]);
    }

    #[test]
    fn blocks_have_levels_and_other_shapes_are_not_guessed_at() {
        let blocks = "BlockName=a BlockIndex=0 Nodes=n[2-3] BlockSize=2\n\
            BlockName=b BlockIndex=1 Nodes=n[1,4] BlockSize=2\n\
            AggregatedBlock=a,b BlockIndex=2 Nodes=n[1-4] BlockSize=4\n";
        assert_eq!(levels(blocks).unwrap(), [[1, 0, 0], [2, 2, 2]]);
        assert_eq!(levels(""), Some(Vec::new()));
        assert_eq!(levels("RingName=r RingIndex=0 Nodes=n[1-3]"), None);
    }
}
