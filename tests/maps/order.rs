//! `map order`, and the layouts behind it.

use proptest::prelude::*;
use serde_json::{Value, json};
use topobind::gpu_bind::Request;
use topobind::pmix_map::ProcessMap;
use topobind::pmix_map::grid::{Grid, Kept, Shape, even_counts};

use crate::common::{Run, topobind};

pub fn order(options: &str) -> Run {
    topobind(["map", "order"].into_iter().chain(options.split(' ')))
}

fn grid(sides: &str) -> Grid {
    Grid::new(Shape::sides(sides).unwrap(), None).unwrap()
}

/// The bytes that each node sends to others, and all the bytes sent, message by message.
pub fn sent(sides: &[usize], traffic: &[u64], nodes: &[u32]) -> (Vec<u64>, u64) {
    let (mut off, mut all) = (vec![0; *nodes.iter().max().unwrap() as usize + 1], 0);
    for rank in 0..nodes.len() {
        for (axis, &side) in sides.iter().enumerate().filter(|(_, side)| **side > 1) {
            let stride: usize = sides[axis + 1..].iter().product();
            let at = rank / stride % side;
            for next in [(at + 1) % side, (at + side - 1) % side] {
                all += traffic[axis];
                if nodes[rank - at * stride + next * stride] != nodes[rank] {
                    off[nodes[rank] as usize] += traffic[axis];
                }
            }
        }
    }
    (off, all)
}

pub fn nodes_of(report: &Value) -> Vec<u32> {
    serde_json::from_value(report["rank_to_node"].clone()).unwrap()
}

#[test]
fn a_cube_on_64_nodes_keeps_half_of_its_traffic_within_them() {
    let report = order("--grid 8x8x8 -N64 --json").exits(0).json();
    assert_eq!((&report["off_node"], &report["block_off_node"]), (&json!(0.5), &json!(2.0 / 3.0)));
    let boxes = (0..512).map(|rank| rank / 128 * 16 + rank / 16 % 4 * 4 + rank / 2 % 4);
    assert_eq!(nodes_of(&report), Vec::from_iter(boxes));
    let map = ProcessMap::parse(report["map"].as_str().unwrap(), None).unwrap().unwrap();
    assert_eq!((map.to_nodes(), &report["fits_pmi"]), (nodes_of(&report), &json!(true)));
}

#[test]
fn the_layout_is_the_same_in_every_dialect_and_for_cray_mpich() {
    let text =
        |option: &str| order(&format!("--grid 4x4 -N4 --traffic 3x1 {option}")).exits(0).stdout;
    let columns = [0, 1, 2, 3].repeat(4);
    for dialect in ["classic", "mpich", "flux"] {
        let map = ProcessMap::parse(&text(&format!("--dialect={dialect}")), None).unwrap().unwrap();
        assert_eq!(map.to_nodes(), columns);
    }
    assert_eq!(text("--cray"), "0,4,8,12\n1,5,9,13\n2,6,10,14\n3,7,11,15\n");
    order("--grid 4x4 -N4 --cray --json").exits(2).says("give one");
}

#[test]
fn a_tie_keeps_the_block_layout() {
    // Rows of four and squares of 2x2 both cut half of the links of this torus.
    assert_eq!(order("--grid 4x4 -N4").exits(0).stdout, "(vector,(0,4,4))\n");
    assert_eq!(order("--grid 1x1 -N1").exits(0).stdout, "(vector,(0,1,1))\n");
    assert_eq!(grid("4x4").for_slurm(&[4; 4], &[]), Err(Kept::NoGain));
}

#[test]
fn a_layout_that_slurm_could_not_carry_is_not_offered() {
    let carried = |sides, nodes, pmi_limit| {
        Kept::check_size(&grid(sides).for_slurm(&vec![8; nodes], &[]).unwrap(), pmi_limit)
    };
    assert!(carried("8x8x8", 64, true).is_ok() && carried("16x16x16", 512, false).is_ok());
    let too_long = carried("16x16x16", 512, true);
    assert!(matches!(too_long, Err(Kept::TooLong { limit: 1023, .. })), "{too_long:?}");
    let too_slow = carried("128x128x32", 65_536, false).err();
    assert!(matches!(too_slow, Some(Kept::TooSlow { nodes: 65_536, .. })), "{too_slow:?}");
}

#[test]
fn bad_options_are_refused_with_the_cause() {
    for (options, cause) in [
        ("--grid 8x8x -N1", "such as 8x8x4"),
        ("--grid 4096x4096x2 -N1", "1 to 16777216 ranks"),
        ("--grid 2x2 -N5", "5 nodes are more than the grid's 4 ranks"),
        ("--grid 2x2 --traffic 1 -N2", "needs a number for each side"),
        ("--grid 2x2 --tasks-per-node 2(x3)", "has 4 ranks, but there are 6 tasks"),
        ("--grid 2x2", "--nodes"),
    ] {
        assert_eq!(order(options).exits(2).says(cause).stdout, "");
    }
}

/// The share of the traffic that leaves the nodes under the best box that divides the grid.
fn best_box(sides: &[usize], traffic: &[u64], ranks: usize) -> Option<f64> {
    let Some((&side, rest)) = sides.split_first() else { return (ranks == 1).then_some(0.0) };
    let edges = (1..=side).filter(|edge| side % edge == 0 && ranks.is_multiple_of(*edge));
    let with = |edge: usize| {
        let own = if edge == side { 0.0 } else { traffic[0] as f64 / edge as f64 };
        Some(own + best_box(rest, &traffic[1..], ranks / edge)?)
    };
    edges.filter_map(with).min_by(f64::total_cmp)
}

proptest! {
    #[test]
    fn under_a_frameworks_preset_no_more_of_the_last_dimension_is_cut_than_in_block_order(
        sides in prop::collection::vec(prop::sample::select(&[1usize, 2, 3, 4, 8, 16][..]), 2..=3),
        preset in prop::sample::select(&["torch", "jax"][..]),
        per_node in prop::sample::select(&[4u32, 8][..]),
    ) {
        let ranks = sides.iter().product::<usize>() as u32;
        let counts = even_counts(ranks, ranks.div_ceil(per_node));
        let text = Vec::from_iter(sides.iter().map(usize::to_string)).join("x");
        let request: Request = format!("topo:for={preset}:grid={text}").parse().unwrap();
        let ours = request.grid(ranks.into()).unwrap().unwrap().order(&counts, &[]).unwrap().map;
        let mut last = vec![0; sides.len()];
        last[sides.len() - 1] = 1;
        let [ours, blocks] = [ours, ProcessMap::block(&counts).unwrap()]
            .map(|map| sent(&sides, &last, &map.to_nodes()).0.iter().sum::<u64>());
        prop_assert!(ours <= blocks);
    }

    #[test]
    fn counts_are_kept_and_neither_block_nor_any_box_does_better(
        axes in prop::collection::vec((1..=8usize, prop::sample::select(&[1u64, 1, 1, 0, 4, 20][..])), 1..=4),
        per_node in 1..=16u32,
        uneven in prop_oneof![Just(vec![0]), prop::collection::vec(0..4u32, 1..4)],
    ) {
        let (sides, mut traffic): (Vec<usize>, Vec<u64>) = axes.into_iter().unzip();
        traffic[0] = traffic[0].max(1);
        let (mut counts, mut left) = (Vec::new(), sides.iter().product::<usize>() as u32);
        while left > 0 {
            counts.push((per_node + uneven[counts.len() % uneven.len()]).min(left));
            left -= counts[counts.len() - 1];
        }
        let text = |numbers: Vec<String>| numbers.join("x");
        let shape = Shape::sides(&text(sides.iter().map(usize::to_string).collect())).unwrap();
        let bytes = Shape::traffic(&text(traffic.iter().map(u64::to_string).collect())).unwrap();
        let order = Grid::new(shape, Some(bytes)).unwrap().order(&counts, &[]).unwrap();
        prop_assert_eq!(&order.map.task_counts(), &counts);

        let block = ProcessMap::block(&counts).unwrap();
        let [(ours, all), (blocks, _)] = [&order.map, &block].map(|map| sent(&sides, &traffic, &map.to_nodes()));
        let share = |off: &[u64]| off.iter().sum::<u64>() as f64 / all.max(1) as f64;
        prop_assert_eq!((order.crossings[0].ours, order.crossings[0].block), (share(&ours), share(&blocks)));
        prop_assert!(ours.iter().max() <= blocks.iter().max());
        prop_assert!(share(&ours) < share(&blocks) || order.map == block);
        if counts.iter().all(|count| *count == per_node) && let Some(each) = best_box(&sides, &traffic, per_node as usize) {
            let off = 2.0 * each * f64::from(block.tasks());
            prop_assert!(ours.iter().sum::<u64>() as f64 <= off + 1e-6);
        }
    }
}
