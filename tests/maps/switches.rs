//! Layouts that follow the switches, and the files that describe those.

use std::collections::BTreeSet;

use proptest::prelude::*;
use proptest::sample::select;
use topobind::pmix_map::ProcessMap;
use topobind::pmix_map::grid::{Degrees, Grid, Shape};

use crate::common::Run;
use crate::order::{nodes_of, order, sent};

/// A job on some nodes of a tree.
#[derive(Clone, Debug)]
struct Case {
    sides: Vec<usize>,
    traffic: Vec<u64>,
    counts: Vec<u32>,
    levels: Vec<Vec<u32>>,
}

fn shape(numbers: &[impl ToString]) -> Shape {
    Shape::traffic(&Vec::from_iter(numbers.iter().map(ToString::to_string)).join("x")).unwrap()
}

/// Leaves of any size in any order, below up to two more levels. The nodes hold up to `most` ranks.
fn cases(sides: impl Strategy<Value = Vec<usize>>, most: u32) -> impl Strategy<Value = Case> {
    let draws = |range| prop::collection::vec(range, 64);
    let network = (1..=9u32, draws(0..1000u32), draws(0..4u32), 1..=3usize);
    let traffic = prop::collection::vec(select(&[1u64, 1, 4, 20][..]), 4);
    let sizes = prop::collection::vec(1..=most, 1..=3);
    (sides, traffic, sizes, network).prop_map(|(sides, mut traffic, sizes, network)| {
        let (mut counts, mut left) = (Vec::new(), sides.iter().product::<usize>() as u32);
        while left > 0 {
            counts.push(sizes[counts.len() % sizes.len()].min(left));
            left -= counts[counts.len() - 1];
        }
        let (leaves, picks, parents, depth) = network;
        let mut levels = vec![Vec::from_iter((0..counts.len()).map(|it| picks[it % 64] % leaves))];
        for level in 1..depth {
            let above = levels[level - 1].iter().map(|it| parents[*it as usize + 16 * level]);
            levels.push(above.collect());
        }
        traffic.truncate(sides.len());
        Case { sides, traffic, counts, levels }
    })
}

impl Case {
    fn grid(&self) -> Grid {
        Grid::new(shape(&self.sides), Some(shape(&self.traffic))).unwrap()
    }

    fn block(&self) -> Vec<u32> {
        ProcessMap::block(&self.counts).unwrap().to_nodes()
    }

    /// For the nodes and each level: what leaves them all, and the busiest.
    fn loads(&self, nodes: &[u32]) -> Vec<(u64, u64)> {
        let above = |level: &Vec<u32>| nodes.iter().map(|node| level[*node as usize]).collect();
        let groups = std::iter::once(nodes.to_vec()).chain(self.levels.iter().map(above));
        let each = groups.map(|groups| sent(&self.sides, &self.traffic, &groups).0);
        each.map(|sent| (sent.iter().sum(), *sent.iter().max().unwrap())).collect()
    }

    /// What leaves the nodes and then all switches, unless a level carries more than `most`.
    fn cost(&self, nodes: &[u32], most: &[(u64, u64)]) -> Option<(u64, u64)> {
        let loads = self.loads(nodes);
        let is_allowed =
            loads.iter().zip(most).all(|(own, most)| own.0 <= most.0 && own.1 <= most.1);
        is_allowed.then(|| (loads[0].0, loads[1..].iter().map(|load| load.0).sum()))
    }
}

/// Calls `visit` with every order of the nodes after the first `fixed`.
fn each_order(nodes: &mut [u32], fixed: usize, visit: &mut dyn FnMut(&[u32])) {
    if fixed == nodes.len() {
        return visit(nodes);
    }
    let mut seen = BTreeSet::new();
    for other in fixed..nodes.len() {
        if seen.insert(nodes[other]) {
            nodes.swap(fixed, other);
            each_order(nodes, fixed + 1, visit);
            nodes.swap(fixed, other);
        }
    }
}

proptest! {
    #[test]
    fn no_level_carries_more_than_in_slurms_layout(
        case in cases(prop::collection::vec(1..=7usize, 1..=3), 8), is_consecutive: bool,
    ) {
        let grid = if is_consecutive { case.grid().consecutive() } else { case.grid() };
        let order = grid.order(&case.counts, &case.levels).unwrap();
        let nodes = order.map.to_nodes();
        prop_assert_eq!((&order.map.task_counts(), nodes[0]), (&case.counts, 0));
        prop_assert!(case.cost(&nodes, &case.loads(&case.block())).is_some());
        prop_assert!(!is_consecutive || nodes.chunk_by(u32::eq).count() == case.counts.len());
        let all = sent(&case.sides, &case.traffic, &nodes).1.max(1) as f64;
        let shares = Vec::from_iter(case.loads(&nodes).iter().map(|load| load.0 as f64 / all));
        prop_assert_eq!(Vec::from_iter(order.crossings.iter().map(|it| it.ours)), shares);
    }

    #[test]
    fn small_cases_match_brute_force(
        case in cases(select(vec![vec![5], vec![8], vec![2, 3], vec![4, 2], vec![2, 2, 2], vec![3, 3]]), 4),
    ) {
        prop_assume!(case.counts.len() <= 7);
        let (most, mut least) = (case.loads(&case.block()), None);
        each_order(&mut case.block(), 1, &mut |nodes| {
            least = least.into_iter().chain(case.cost(nodes, &most)).min();
        });
        let ours = case.grid().order(&case.counts, &case.levels).unwrap().map.to_nodes();
        prop_assert_eq!(case.cost(&ours, &most), least);
    }

    #[test]
    fn a_ring_enters_each_switch_once(case in cases((20..400usize).prop_map(|it| vec![it]), 8)) {
        let nodes = case.grid().order(&case.counts, &case.levels).unwrap().map.to_nodes();
        for (level, load) in case.levels.iter().zip(&case.loads(&nodes)[1..]) {
            let switches = BTreeSet::from_iter(level).len() as u64;
            prop_assert_eq!(load.0, if switches > 1 { 2 * switches * case.traffic[0] } else { 0 });
        }
    }

    /// The leaves are as large as a stage, and are dealt the nodes in turn.
    #[test]
    fn tensor_groups_stay_on_nodes_and_stages_and_experts_below_leaves(
        tp in select(&[1u32, 2, 4, 8][..]), pp in 1..=6u32, nodes_a_stage in select(&[2u32, 4, 8, 16][..]),
        has_experts: bool,
    ) {
        // With experts each stage needs two leaves, and each run of tp x ep ranks fills one.
        let (nodes, leaves) = (pp * nodes_a_stage, if has_experts { 2 * pp } else { pp });
        let a_leaf = 8 * nodes / leaves;
        let degrees = Degrees { tp: Some(tp), pp: Some(pp), ep: has_experts.then_some(a_leaf / tp), cp: None };
        let grid = degrees.grid(u64::from(8 * nodes), None).unwrap();
        let level = Vec::from_iter((0..nodes).map(|node| node % leaves));
        let layout = grid.order(&vec![8; nodes as usize], &[level]).unwrap().map.to_nodes();
        prop_assert!(layout.chunks(8).all(|run| run.iter().all(|node| *node == run[0])));
        let is_below_one = |run: &[u32]| run.iter().all(|node| node % leaves == run[0] % leaves);
        prop_assert!(layout.chunks(a_leaf as usize).all(is_below_one));
    }
}

#[test]
fn leaves_get_boxes_too() {
    // A box with edges of 8 sends 1/8 of a cube's traffic out, and one with edges of 2 sends half.
    let grid = Grid::new(shape(&[16, 16, 16]), None).unwrap();
    let leaves = Vec::from_iter((0..512).map(|node| node % 8));
    let crossings = grid.order(&[8; 512], &[leaves]).unwrap().crossings;
    assert_eq!((crossings[0].ours, crossings[1].ours), (0.5, 0.125));
}

fn with_file(content: impl AsRef<[u8]>, options: &str) -> Run {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, content).unwrap();
    order(&format!("--switches {} {options}", file.path().display()))
}

const TREE: &str = "SwitchName=a Nodes=n[1,3,5,7] # odd\nswitchname=b Nodes=n[2,4,6,8]\nSwitchName=top Switches=a,b\n";
const YAML: &str = "---\n- topology: racks\n  block:\n    block_sizes: [4]\n    blocks:\n      \
    - block: a\n        nodes: n[1-4]\n      - block: b\n        nodes: n[5-8]\n\
    - topology: fabric\n  cluster_default: true\n  tree:\n    switches:\n      \
    - switch: top\n        children: a,b\n      - switch: a\n        nodes: n[1,3,5,7]\n      \
    - switch: b\n        nodes: n[2,4,6,8]\n- topology: loop\n  ring:\n    rings: []\n";
const RING: &str = "--grid 8 --hosts n[1-8] --format hostfile";

#[test]
fn each_of_slurms_files_gives_the_same_hosts_however_it_was_saved() {
    let shown = "SwitchName=a Level=0 LinkSpeed=1 Nodes=n[1,3,5,7]\nSwitchName=b Level=0 LinkSpeed=1 \
                 Nodes=n[2,4,6,8]\nSwitchName=top Level=1 LinkSpeed=1 Nodes=n[1-8] Switches=a,b\n";
    let blocks = "BlockName=a Nodes=n[1,3,5,7]\nBlockName=b Nodes=n[2,4,6,8]\nBlockSizes=4,8\n";
    for text in [TREE, YAML, shown, blocks] {
        let utf16 = format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in
            [text.into(), format!("\u{feff}\n{text}").replace('\n', "\r\n").into_bytes(), utf16]
        {
            let run = with_file(bytes, RING).exits(0).says("25.0% of the traffic leaves its");
            assert_eq!(run.stdout.replace('\n', " "), "n1 n3 n5 n7 n2 n4 n6 n8 ", "{text}");
        }
    }
    let racks = with_file(YAML, &format!("{RING} --topology-name racks")).exits(0);
    assert_eq!(racks.says("its block").stdout.replace('\n', " "), "n1 n2 n3 n4 n5 n6 n7 n8 ");
}

#[test]
fn the_report_has_each_level_beside_block_order() {
    let report = with_file(TREE, "--grid 16 --hosts n[1-8] --json").exits(0).json();
    let level =
        serde_json::json!([{"level": 0, "switches": 2, "crossing": 0.125, "block_crossing": 0.5}]);
    assert_eq!((&report["levels"], &nodes_of(&report)[..4]), (&level, &[0, 0, 2, 2][..]));
}

#[test]
fn a_bad_file_or_job_is_refused_with_the_cause() {
    for (text, options, cause) in [
        (TREE, "--grid 8 --hosts n[1-7],m", "no switch or block has the host \"m\""),
        (TREE, "--grid 8 -N8", "--hosts"),
        (TREE, "--grid 8 -N4 --hosts n[1-8]", "names 8 nodes, and the job has 4"),
        (
            TREE,
            "--tp 3 -n16 --hosts n[1-8]",
            "tp=3 needs a multiple of 3 ranks, but the job has 16",
        ),
        (TREE, "--tp 2 --hosts n[1-8]", "--tasks"),
        (TREE, "--grid 8 --hosts n[1-8] --topology-name x", "no topology.yaml"),
        (TREE, "--grid 200x200 --hosts n[1-8] --format svg", "a picture holds 16384 ranks"),
        (YAML, "--grid 8 --hosts n[1-8] --topology-name x", "\"racks\", \"fabric\", \"loop\""),
        (YAML, "--grid 8 --hosts n[1-8] --topology-name loop", "neither a tree nor blocks"),
        ("- topology: [", RING, "it is no topology.yaml"),
        ("", RING, "names no switch"),
        ("NodeName=n1", RING, "no SwitchName"),
        ("SwitchName=a Switches=b\nSwitchName=b Switches=a", RING, "a loop"),
        ("SwitchName=a Switches=b", RING, "\"b\" is below \"a\", but has no line"),
        ("SwitchName=a Nodes=n1\nSwitchName=a Nodes=n2", RING, "twice"),
        ("SwitchName=a Nodes=n[1-", RING, "the list of \"a\""),
        ("BlockName=a Nodes=n1\nBlockSizes=x", RING, "no block size"),
    ] {
        assert_eq!(with_file(text, options).exits(2).says(cause).stdout, "");
    }
}

#[test]
fn the_picture_names_each_node_in_the_colour_of_its_leaf() {
    let tree = TREE.replace("=a ", "=<a&> ").replace("=a,", "=<a&>,");
    let svg = with_file(tree, "--tp 2 --pp 2 -n16 --hosts n[1-8] --format svg").exits(0).stdout;
    let picture = roxmltree::Document::parse(&svg).unwrap();
    let fills = |names: &[&str]| {
        let labels = picture
            .descendants()
            .filter(|it| it.is_element() && names.contains(&it.text().unwrap_or("")));
        Vec::from_iter(
            labels.map(|it| it.prev_sibling_element().unwrap().attribute("fill").unwrap()),
        )
    };
    let [odd, even] =
        [["n1", "n3", "n5", "n7", "<a&>"], ["n2", "n4", "n6", "n8", "b"]].map(|it| fills(&it));
    assert_eq!((odd.len(), even.len()), (9, 9));
    assert!(
        odd[0] != even[0] && [odd, even].iter().all(|fills| fills.iter().all(|it| *it == fills[0]))
    );
}
