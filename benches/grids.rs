//! The order of a grid's ranks: beside block order and Scotch, its speed, and its effect under SimGrid.

mod common;

use std::fmt::Write;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use common::{row, row_under, section, show};
use topobind::pmix_map::grid::{Grid, Shape};

/// Each grid with its ranks a node, and whether some box of that many ranks divides it and beats
/// block order.
const GRIDS: [(&[usize], usize, bool); 14] = [
    (&[8, 8, 8], 8, true),
    (&[16, 16, 16], 8, true),
    (&[16, 16, 16], 64, true),
    (&[42, 42, 42], 8, true),
    (&[42, 42, 42], 56, true),
    (&[7, 9, 10], 6, true),
    (&[7, 9, 10], 8, false),
    (&[64, 64], 16, true),
    (&[30, 50], 4, true),
    (&[31, 33], 8, false),
    (&[11, 13, 17], 16, false),
    (&[5, 5, 5, 5], 8, false),
    (&[8, 8, 8, 16], 16, true),
    (&[12, 18, 20], 48, true),
];

fn name(sides: &[usize]) -> String {
    sides.iter().map(usize::to_string).collect::<Vec<_>>().join("x")
}

fn grid(sides: &[usize]) -> Grid {
    Grid::new(Shape::sides(&name(sides)).unwrap(), None).unwrap()
}

/// Even counts on as few nodes as hold the grid.
fn counts(sides: &[usize], most: usize) -> Vec<u32> {
    let ranks: usize = sides.iter().product();
    let nodes = ranks.div_ceil(most);
    (0..nodes).map(|node| (ranks / nodes + usize::from(node < ranks % nodes)) as u32).collect()
}

fn block(counts: &[u32]) -> Vec<u32> {
    (0..).zip(counts).flat_map(|(node, count)| vec![node; *count as usize]).collect()
}

fn neighbours(sides: &[usize], rank: usize) -> Vec<usize> {
    let mut stride = 1;
    let along = |side: &usize| {
        let (step, at) = (stride, rank / stride % side);
        stride *= side;
        [1, side - 1].map(|by| rank - at * step + (at + by) % side * step)
    };
    sides.iter().rev().flat_map(along).collect()
}

/// The share of the messages that leave their node, in percent, counted one by one.
fn off_node(sides: &[usize], nodes: &[u32]) -> f64 {
    let leaving =
        |rank| neighbours(sides, rank).iter().filter(|it| nodes[**it] != nodes[rank]).count();
    100.0 * (0..nodes.len()).map(leaving).sum::<usize>() as f64
        / (2 * sides.len() * nodes.len()) as f64
}

fn output(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// Scotch's partition with its default strategy, told to balance the parts as a node's slots demand.
fn scotch(sides: &[usize], parts: usize, dir: &Path) -> Vec<u32> {
    let ranks: usize = sides.iter().product();
    let mut graph = format!("0\n{ranks} {}\n0 000\n", 2 * sides.len() * ranks);
    for rank in 0..ranks {
        let others: Vec<String> = neighbours(sides, rank).iter().map(usize::to_string).collect();
        writeln!(graph, "{} {}", others.len(), others.join(" ")).unwrap();
    }
    std::fs::write(dir.join("grid.grf"), graph).unwrap();
    let map = output(
        Command::new("scotch_gpart")
            .args(["-Cd", "-b0", &parts.to_string()])
            .arg(dir.join("grid.grf")),
    );
    let mut nodes = vec![0; ranks];
    for (rank, part) in map.lines().filter_map(|line| line.split_once('\t')) {
        nodes[rank.parse::<usize>().unwrap()] = part.parse().unwrap();
    }
    nodes
}

fn beside_scotch(dir: &Path) {
    section("Traffic that leaves its node (grid, ranks a node)");
    for (sides, most, has_better_box) in GRIDS {
        let counts = counts(sides, most);
        let layouts = [
            grid(sides).order(&counts, &[]).unwrap().map.to_nodes(),
            block(&counts),
            scotch(sides, counts.len(), dir),
        ];
        let [ours, block, scotch] = layouts.map(|nodes| off_node(sides, &nodes));
        let target = match has_better_box {
            true => ("less than both", ours < block && ours < scotch),
            false => ("at most block, and 1.01 × Scotch", ours <= block && ours <= 1.01 * scotch),
        };
        let peers = format!("block {block:.1}%, Scotch {scotch:.1}%");
        row(&format!("{}, {most}", name(sides)), &format!("{ours:.1}%"), &peers, Some(target));
    }
}

fn speed() {
    section("Ordering a grid");
    for (sides, most, limit) in
        [([32, 42, 56], 8, 20), ([100, 100, 100], 8, 300), ([97, 101, 103], 56, 300)]
    {
        let (grid, counts) = (grid(&sides), counts(&sides, most));
        let case = format!("{} ranks as {}, {most} a node", grid.ranks(), name(&sides));
        row_under(
            &case,
            common::best(5, || grid.order(&counts, &[]).unwrap()),
            "",
            Duration::from_millis(limit),
        );
    }
}

/// 64 nodes on a switch, with 25 GB/s to it and 200 GB/s within a node. The figures are made up.
/// SimGrid compares the DTD's address as text, and fetches nothing.
const PLATFORM: &str = r#"<?xml version="1.0"?>
<!DOCTYPE platform SYSTEM "https://simgrid.org/simgrid.dtd">
<platform version="4.1">
  <cluster id="c" prefix="n" suffix="" radical="0-63" speed="1Gf" core="8" bw="25GBps" lat="1us"
           sharing_policy="SPLITDUPLEX" loopback_bw="200GBps" loopback_lat="0.2us"/>
</platform>
"#;

fn simulated(dir: &Path) {
    section("A real MPI halo exchange under SimGrid: simulated, on a made-up platform");
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("benches/halo.c");
    output(Command::new("smpicc").args(["-O1", "-o"]).arg(dir.join("halo")).arg(source));
    std::fs::write(dir.join("platform.xml"), PLATFORM).unwrap();
    let (sides, counts) = ([8, 8, 8], [8; 64]);
    let layouts = [grid(&sides).order(&counts, &[]).unwrap().map.to_nodes(), block(&counts)];
    let [ours, block] = layouts.map(|nodes| {
        let hosts: String = nodes.iter().map(|node| format!("n{node}\n")).collect();
        std::fs::write(dir.join("hosts"), hosts).unwrap();
        let mut run = Command::new("smpirun");
        run.current_dir(dir).args([
            "-np",
            "512",
            "-platform",
            "platform.xml",
            "-hostfile",
            "hosts",
        ]);
        run.args(["--cfg=smpi/simulate-computation:no", "--cfg=smpi/privatization:no"]);
        run.args(["--cfg=smpi/bw-factor:0:1", "--cfg=smpi/lat-factor:0:1", "./halo"]);
        Duration::from_secs_f64(output(&mut run).trim().parse().unwrap())
    });
    let case = "8x8x8 ranks, 8 a node, 64 KiB to each neighbour (simulated)";
    row(case, &show(ours), &format!("block order: {}", show(block)), Some(("less", ours < block)));
}

fn main() {
    let dir = tempfile::tempdir().unwrap();
    beside_scotch(dir.path());
    speed();
    simulated(dir.path());
}
