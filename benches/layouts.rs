//! Benchmark: what a layout does to a real MPI job's time on a shaped network, and what it costs `srun`.

#[path = "common/mod.rs"]
mod figures;

use std::time::Duration;

use figures::{row, section, show};
use topobind::pmix_map::grid::{Degrees, Grid, Shape};
use topobind_testkit::cluster::{Cluster, Setup, await_that};
use topobind_testkit::common;

/// Shared memory within a host, TCP between hosts, and a ring for every all-reduce.
const MPI: &str = "OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,vader,tcp OMPI_MCA_btl_tcp_if_include=eth0 \
    OMPI_MCA_osc=^ucx OMPI_MCA_coll=^han OMPI_MCA_mpi_yield_when_idle=1 \
    OMPI_MCA_btl_vader_single_copy_mechanism=none OMPI_MCA_coll_tuned_use_dynamic_rules=1 \
    OMPI_MCA_coll_tuned_allreduce_algorithm=4";
const RUNS: usize = 5;
const STEPS: usize = 5;

struct Job {
    name: &'static str,
    ranks: usize,
    keys: &'static str,
    arguments: &'static str,
    /// The best order by hand: each rank's host, where the first four hosts are on one leaf.
    by_hand: fn(usize) -> usize,
}

const JOBS: [Job; 3] = [
    // A square of 2 x 2 ranks on each host, and one of 4 x 4 below each leaf.
    Job {
        name: "Halo exchange, 4×8 ranks",
        ranks: 32,
        keys: "grid=4x8",
        arguments: "halo 4",
        by_hand: |rank| rank % 8 / 2 * 2 + rank / 16,
    },
    Job {
        name: "Ring all-reduce, 16 ranks",
        ranks: 16,
        keys: "grid=16",
        arguments: "ring",
        by_hand: |rank| rank / 2,
    },
    // A tensor group on each host, and a stage below each leaf.
    Job {
        name: "Training step, tp=4, dp=4, pp=2",
        ranks: 32,
        keys: "tp=4:pp=2",
        arguments: "train 4 2",
        by_hand: |rank| rank / 4,
    },
];

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn jobs() {
    // The network deals these names to its two leaves in turn.
    for (title, names) in [
        ("names that alternate between the leaves", "n1 n2 n3 n4 n5 n6 n7 n8"),
        ("names that follow the leaves", "n1 n5 n2 n6 n3 n7 n4 n8"),
    ] {
        section(&format!("A job's own time, with {title}"));
        let setup = Setup::plugin("topology=mi250x").nodes(8).leaves(2).env("NAMES", names);
        let cluster = setup.env("RATE", "100mbit").env("UPLINK", "100mbit").start();
        let flags = common::output("pkg-config", &[&"--cflags", &"--libs", &"ompi-c"])
            .replace("-I", "-isystem");
        common::compile(
            "benches/traffic.c",
            &cluster.dir().join("traffic"),
            &Vec::from_iter(flags.split_whitespace()),
        );
        let names = Vec::from_iter(names.split(' '));
        for Job { name, ranks, keys, arguments, by_hand } in JOBS {
            let host = |rank| names[by_hand(rank) % 4 * 2 + by_hand(rank) / 4];
            cluster.write("ranks", &Vec::from_iter((0..ranks).map(host)).join("\n"));
            let launches = [
                format!("srun --gpu-bind=topo:cpus=keep:{keys}"),
                "srun".to_owned(),
                "env SLURM_HOSTFILE=ranks srun -m arbitrary".to_owned(),
            ];
            let seconds = |launch: &String| {
                let job = "salloc -Q -N8 --exclusive --gpus-per-node=8";
                let run = cluster.sh(&format!(
                    "{MPI} {job} {launch} --mpi=pmix -n{ranks} ./traffic {arguments}"
                ));
                run.exits(0).stdout.trim().parse::<f64>().unwrap()
            };
            let runs = Vec::from_iter((0..RUNS).map(|_| launches.each_ref().map(seconds)));
            let [ours, slurms, hands] =
                [0, 1, 2].map(|at| median(runs.iter().map(|it| it[at]).collect()));
            let peers = format!("Slurm's order {slurms:.3} s, by hand {hands:.3} s");
            let is_met = ours <= 1.15 * hands && ours <= 1.05 * slurms;
            row(
                name,
                &format!("{ours:.3} s"),
                &peers,
                Some(("1.15× the hand's, 1.05× Slurm's", is_met)),
            );
        }
    }
}

/// Leaves of 32 nodes, which are dealt to them in turn, and 16 leaves below a switch.
fn levels(nodes: u32) -> [Vec<u32>; 2] {
    [1, 16].map(|leaves| (0..nodes).map(|node| node % nodes.div_ceil(32) / leaves).collect())
}

fn search() {
    section("The search for a layout, at 8 ranks a node");
    let training = Degrees { tp: Some(8), pp: Some(4), ..Degrees::default() };
    for (sides, nodes) in [("32x32x16", 2_048), ("64x64x40", 20_480)] {
        let halo = Grid::new(Shape::sides(sides).unwrap(), None).unwrap();
        for (name, grid) in
            [(sides, halo), ("tp=8:pp=4", training.grid(8 * u64::from(nodes), None).unwrap())]
        {
            let (counts, levels) = (vec![8; nodes as usize], levels(nodes));
            let time = figures::best(5, || grid.for_slurm(&counts, &levels).unwrap());
            row(&format!("{name} on {nodes} nodes"), &show(time), "", None);
        }
    }
}

/// A real controller with 2,048 nodes that only it knows of. One real slurmd answers its pings for all.
fn large_cluster() -> Cluster {
    let prepare = r#"
        for leaf in {0..63}; do echo "SwitchName=s$leaf Nodes=f[$(seq -s, $leaf 64 2047)]"; done >topology.conf
        printf 'SwitchName=own Nodes=n1\nSwitchName=top Switches=own,s[0-63]\n' >>topology.conf
        echo "NodeName=f[0-2047] $(grep -o ' Port=[0-9]*' slurm.conf) CPUs=8 State=FUTURE" >>slurm.conf
        sed -i '/^PartitionName/{h;d}; $G' slurm.conf
        printf '192.0.2.1 f%s\n' {0..2047} >>hosts"#;
    let cluster =
        Setup::plugin("").leaves(1).conf("SlurmdTimeout=0").env("PREPARE", prepare).start();
    cluster.sh("scontrol update nodename=f[0-2047] state=resume").exits(0);
    await_that("the nodes answer", || !cluster.sh("sinfo -ho %t").stdout.contains('*'));
    cluster
}

/// srun runs its prolog when the step is made and before it launches a task. This one ends it there,
/// and the controller then gets a second to clear the step away.
fn in_srun() {
    section("From the start of srun until the controller has made its step");
    for (nodes, sides) in [(200, "10x10x16"), (2_048, "32x32x16")] {
        let cluster = large_cluster();
        cluster.write("prolog", "#!/bin/bash\necho $EPOCHREALTIME; kill -KILL $PPID");
        let (ranks, hosts) = (8 * nodes, format!("f[0-{}]", nodes - 1));
        let cases = [
            ("tp=8:pp=4".to_owned(), "--tp 8 --pp 4".to_owned()),
            (format!("grid={sides}"), format!("--grid {sides}")),
        ];
        let mut script = "chmod +x prolog\n".to_owned();
        for (keys, options) in &cases {
            let step = format!(
                "echo $EPOCHREALTIME; env $1 srun --overlap -n{ranks} --prolog=./prolog $2 true; sleep 1"
            );
            script += &format!(
                "topobind map order {options} -n{ranks} --hosts {hosts} --switches topology.conf --format hostfile >ranks
                 step() {{ {step}; }}
                 for run in $(seq {STEPS}); do step '' --gpu-bind=topo:{keys}; step; step SLURM_HOSTFILE=ranks -marbitrary; done\n"
            );
        }
        cluster.write("steps", &script);
        let run = cluster.sh(&format!("salloc -Q -w {hosts} --exclusive bash steps"));
        assert!(!run.stderr.contains("srun: "), "{}", run.stderr);
        let stamps = Vec::from_iter(run.stdout.lines().map(|line| line.parse::<f64>().unwrap()));
        let times = Vec::from_iter(stamps.chunks(2).map(|two| two[1] - two[0]));
        for ((keys, _), times) in cases.iter().zip(times.chunks(3 * STEPS)) {
            let time =
                |at| Duration::from_secs_f64(median(times.chunks(3).map(|it| it[at]).collect()));
            let [ours, stock, file] = [0, 1, 2].map(time);
            let peers = format!(
                "Slurm's order {}, the same layout from a host file {}",
                show(stock),
                show(file)
            );
            let is_met = ours < stock + Duration::from_millis(100);
            row(
                &format!("{keys}, {ranks} ranks on {nodes} nodes"),
                &show(ours),
                &peers,
                Some(("under 100 ms more", is_met)),
            );
        }
    }
}

fn main() {
    let part = std::env::args().skip(1).find(|word| !word.starts_with('-'));
    let wants = |name: &str| part.as_deref().is_none_or(|part| part == name);
    if wants("search") {
        search();
    }
    let parts: [(&str, fn()); 2] = [("srun", in_srun), ("jobs", jobs)];
    if common::root_or_skip() {
        parts.iter().filter(|(name, _)| wants(name)).for_each(|(_, run)| run());
    }
}
