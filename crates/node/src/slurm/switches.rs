//! The switches or blocks above some nodes, as Slurm's controller or its files have them.

use std::collections::{BTreeSet, HashMap};
use std::time::Instant;

use super::conf::ConfFile;
use super::hostlist;
use super::release::Release;
use super::scontrol::{ControllerError, Scontrol, field};
use crate::syntax::quoted;
use crate::sys::child::Outcome;

/// From this release on, each partition may have a topology of its own.
const FIRST_WITH_NAMES: Release = Release { year: 25, month: 5 };
const MOST_LEVELS: usize = 32;
/// In all lists of a topology together.
const MOST_NAMES: usize = 1 << 22;

/// A switch or a block. Its nodes and the switches below it are host lists.
#[derive(Clone, Debug, Default)]
pub struct Switch {
    pub name: String,
    pub nodes: String,
    pub children: String,
}

/// One of Slurm's topologies. A flat one is a tree without switches.
#[derive(Clone, Debug)]
pub enum Network {
    Tree(Vec<Switch>),
    /// With the sizes to which neighbouring blocks are joined. Without any, they are joined in pairs.
    Blocks(Vec<Switch>, Vec<u32>),
}

/// What is above some nodes.
#[derive(Clone, Debug, Default)]
pub struct Levels {
    /// For each level, the lowest first, the switch or block of each node. Those of the lowest are
    /// numbered in Slurm's order. A node that is in none has a number of its own after theirs.
    pub groups: Vec<Vec<u32>>,
    /// By those numbers.
    pub names: Vec<String>,
    pub are_blocks: bool,
}

impl Levels {
    /// Whether some of the nodes are nearer to each other than the rest.
    pub fn matter(&self) -> bool {
        let count = |level: &Vec<u32>| BTreeSet::from_iter(level).len();
        self.groups.iter().any(|level| (2..level.len()).contains(&count(level)))
    }

    /// Those of some of the nodes, in another order.
    #[must_use]
    pub fn of(self, nodes: &[usize]) -> Self {
        let chosen = |level: &Vec<u32>| nodes.iter().map(|node| level[*node]).collect();
        Self { groups: self.groups.iter().map(chosen).collect(), ..self }
    }
}

impl Network {
    /// That of a partition, or the cluster's default.
    pub fn ask(
        scontrol: &Scontrol,
        release: Release,
        partition: Option<&str>,
        until: Instant,
    ) -> Result<Self, ControllerError> {
        let mut described = String::new();
        if let Some(partition) = partition.filter(|_| release >= FIRST_WITH_NAMES) {
            described = scontrol.ask(&["--all", "show", "partition", partition], until)?;
        }
        let args =
            Vec::from_iter(["show", "topology"].into_iter().chain(field(&described, "Topology")));
        // It exits with 0 even if the controller did not answer.
        let is_answer = |it: &Outcome| {
            it.succeeded() && !String::from_utf8_lossy(&it.stderr).contains("slurm_load_topo")
        };
        let file = ConfFile::parse(&scontrol.ask_if(&args, until, is_answer)?);
        let unknown =
            || ControllerError("Slurm's topology is neither a tree nor blocks".to_owned());
        file.ok().and_then(|file| Self::of_conf(&file).ok()).ok_or_else(unknown)
    }

    /// From `topology.conf`, or from what `scontrol show topology` prints.
    pub fn of_conf(file: &ConfFile) -> Result<Self, String> {
        let (mut switches, mut blocks, mut sizes) = (Vec::new(), Vec::new(), BTreeSet::new());
        for line in file.lines() {
            let text = |key| line.get(key).unwrap_or_default().to_owned();
            let own =
                |key| Switch { name: text(key), nodes: text("Nodes"), children: text("Switches") };
            if line.get("SwitchName").is_some() {
                switches.push(own("SwitchName"));
            } else if line.get("BlockName").is_some() {
                blocks.push(own("BlockName"));
            } else if line.get("AggregatedBlock").or(line.get("BlockSizes")).is_none() {
                return Err("a line has no SwitchName, BlockName or BlockSizes".to_owned());
            }
            for size in
                line.get("BlockSizes").or(line.get("BlockSize")).iter().flat_map(|it| it.split(','))
            {
                sizes.insert(
                    size.parse().map_err(|_| format!("{} is no block size", quoted(size)))?,
                );
            }
        }
        match (switches.is_empty(), blocks.is_empty()) {
            (_, true) => Ok(Self::Tree(switches)),
            (true, false) => Ok(Self::Blocks(blocks, sizes.into_iter().collect())),
            (false, false) => Err("it has both switches and blocks".to_owned()),
        }
    }

    pub fn is_flat(&self) -> bool {
        let (Self::Tree(switches) | Self::Blocks(switches, _)) = self;
        switches.is_empty()
    }

    /// The levels above these nodes. Of several switches above a node or a switch, the first counts.
    pub fn levels(&self, nodes: &[String]) -> Result<Levels, String> {
        let (Self::Tree(switches) | Self::Blocks(switches, _)) = self;
        if switches.is_empty() {
            return Ok(Levels::default());
        }
        let mut lists = Lists { left: MOST_NAMES };
        let places: HashMap<&str, usize> = nodes.iter().map(String::as_str).zip(0..).collect();
        let count = switches.len() as u32;
        let mut leaves = Vec::from_iter((count..).take(nodes.len()));
        for (leaf, number) in switches.iter().zip(0..).filter(|(it, _)| it.children.is_empty()) {
            for place in lists.expand(leaf, &leaf.nodes)?.iter().filter_map(|it| places.get(&**it))
            {
                leaves[*place] = leaves[*place].min(number);
            }
        }
        let above = match self {
            Self::Tree(switches) => tree_levels(switches, &mut lists)?,
            Self::Blocks(blocks, sizes) => block_levels(blocks.len() as u32, sizes),
        };
        let of_nodes = |level: &Vec<u32>| {
            leaves.iter().map(|leaf| *level.get(*leaf as usize).unwrap_or(leaf)).collect()
        };
        Ok(Levels {
            groups: std::iter::once(leaves.clone()).chain(above.iter().map(of_nodes)).collect(),
            names: switches.iter().map(|switch| switch.name.clone()).collect(),
            are_blocks: matches!(self, Self::Blocks(..)),
        })
    }
}

/// Expands host lists, up to a number of names.
struct Lists {
    left: usize,
}

impl Lists {
    fn expand(&mut self, switch: &Switch, list: &str) -> Result<Vec<String>, String> {
        if list.is_empty() {
            return Ok(Vec::new());
        }
        let names = hostlist::expand(list).map_err(|error| {
            format!("the list of {}: {}", quoted(&switch.name), error.message())
        })?;
        let too_many =
            || format!("it names more than the limit of {MOST_NAMES} nodes and switches");
        self.left = self.left.checked_sub(names.len()).ok_or_else(too_many)?;
        Ok(names)
    }
}

/// For each level above the leaves, the switch that each leaf is below. A leaf that has none of that
/// level stays with the one below.
fn tree_levels(switches: &[Switch], lists: &mut Lists) -> Result<Vec<Vec<u32>>, String> {
    let mut numbers = HashMap::new();
    for (switch, number) in switches.iter().zip(0usize..) {
        if numbers.insert(switch.name.as_str(), number).is_some() {
            return Err(format!("it has the switch {} twice", quoted(&switch.name)));
        }
    }
    let mut links = Vec::new();
    for (parent, switch) in switches.iter().enumerate() {
        for name in lists.expand(switch, &switch.children)? {
            let unknown =
                || format!("{} is below {}, but has no line", quoted(&name), quoted(&switch.name));
            links.push((parent, *numbers.get(&*name).ok_or_else(unknown)?));
        }
    }
    let mut heights = vec![0; switches.len()];
    while links.iter().any(|(parent, child)| heights[*parent] <= heights[*child]) {
        for (parent, child) in &links {
            heights[*parent] = heights[*parent].max(heights[*child] + 1);
            if heights[*parent] >= MOST_LEVELS {
                return Err(format!("its switches form a loop, or over {MOST_LEVELS} levels"));
            }
        }
    }
    let mut current = Vec::from_iter(0..switches.len() as u32);
    let level = |height: usize| {
        let mut parents = Vec::from_iter(0..switches.len() as u32);
        for (parent, child) in links.iter().rev().filter(|link| heights[link.0] == height) {
            parents[*child] = *parent as u32;
        }
        current.iter_mut().for_each(|switch| *switch = parents[*switch as usize]);
        current.clone()
    };
    Ok((1..=heights.iter().copied().max().unwrap_or(0)).map(level).collect())
}

/// The same for blocks.
fn block_levels(count: u32, sizes: &[u32]) -> Vec<Vec<u32>> {
    let widths: Vec<u32> = match sizes.iter().min() {
        Some(base) => sizes.iter().map(|size| size / base.max(&1)).collect(),
        None => (1..31).map(|level| 1 << level).collect(),
    };
    let widths = BTreeSet::from_iter(widths.into_iter().filter(|width| (2..count).contains(width)));
    let level = |width: u32| (0..count).map(|block| block / width).collect();
    widths.into_iter().take(MOST_LEVELS).map(level).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn levels(text: &str) -> Result<Vec<Vec<u32>>, String> {
        let network = Network::of_conf(&ConfFile::parse(text).unwrap())?;
        Ok(network.levels(&["n1", "n2", "n3"].map(str::to_owned))?.groups)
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
        let blocks = "BlockName=a BlockIndex=0 Nodes=n[2,5] BlockSize=2\n\
            BlockName=b BlockIndex=1 Nodes=n[1,4] BlockSize=2\n\
            BlockName=c BlockIndex=2 Nodes=n[3,6] BlockSize=2\n\
            AggregatedBlock=a,b BlockIndex=3 Nodes=n[1-2,4-5] BlockSize=4\n";
        assert_eq!(levels(blocks).unwrap(), [[1, 0, 2], [0, 0, 1]]);
        assert_eq!(levels(""), Ok(Vec::new()));
        assert!(levels("RingName=r RingIndex=0 Nodes=n[1-3]").is_err());
    }
}
