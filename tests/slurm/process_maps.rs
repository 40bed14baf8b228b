//! The exported map against PMIx and against where the ranks really ran; real MPI programs.

use std::process::Command;

use topobind::pmix_map::ProcessMap;

use crate::cluster::{Cluster, Task, column};
use crate::common::{Run, compile, not_in_this_slurm, skip};
use crate::mi250x;

const MAP: &str = "TOPOBIND_PROCESS_MAP";
const ARBITRARY: &str = "-n7 -m arbitrary -w n1,n2,n1,n3,n3,n2,n1";
const LAYOUTS: [&str; 8] = [
    "-N3 -n12 -m block",
    "-N3 -n12 -m cyclic",
    "-N3 -n12 -m plane=2",
    "-N3 -n7",
    "-N3 -n8 -m cyclic:block",
    "-N3 -n11 -m plane=3",
    "-N1 -n1",
    ARBITRARY,
];
const BOUND: &str = "--gpus-per-node=8 --gpu-bind=topo";

/// Compiles a program of this directory against a library that pkg-config knows.
pub fn build(cluster: &Cluster, program: &str, library: &str) {
    let flags = Run::of(Command::new("pkg-config").args(["--cflags", "--libs", library]), "")
        .exits(0)
        .stdout;
    let flags = flags.replace("-I", "-isystem");
    let flags: Vec<&str> = flags.split_whitespace().collect();
    compile(&format!("tests/slurm/programs/{program}.c"), &cluster.dir().join(program), &flags);
}

pub fn pmix_or_skip(cluster: &Cluster) -> bool {
    let run = cluster.sh("srun --mpi=list");
    let there = format!("{}{}", run.stdout, run.stderr).contains("pmix");
    if !there {
        // Debian builds 26.05 without it.
        let lacks = if cluster.release() >= 2605 { not_in_this_slurm } else { skip };
        lacks("Slurm's pmix plugin");
    }
    there
}

/// A script that runs a het step of PMIx, and ends once the step's tasks have printed `lines` lines.
///
/// After about one such step in twenty, srun 22.05 hangs in `pmixp_abort_agent_stop`, with or without
/// the plugin. So the script does not wait for srun.
pub fn het_step(parts: [String; 2], lines: usize) -> String {
    format!(
        "bash -c 'coproc step {{ exec srun -Q --mpi=pmix {}; }}; srun=$step_PID; \
         head -n {lines} <&$step; kill -KILL $srun 2>/dev/null; scancel --me'",
        parts.join(" : ")
    )
}

fn nodes_of(map: &str) -> Vec<u32> {
    ProcessMap::parse(map, None).unwrap().unwrap().to_nodes()
}

fn real_nodes(tasks: &[Task]) -> Vec<u32> {
    tasks.iter().map(|task| task.env["SLURM_NODEID"].parse().unwrap()).collect()
}

/// The words of each line of stdout, by the rank that stands first.
pub fn rows(run: &Run) -> Vec<Vec<&str>> {
    let mut rows: Vec<Vec<&str>> =
        run.stdout.lines().map(|line| line.split(' ').collect()).collect();
    rows.sort_by_key(|row| row[0].parse::<u32>().unwrap_or_else(|_| panic!("{run:?}")));
    rows
}

#[test]
fn the_map_is_what_a_pmix_client_reads_and_where_the_ranks_ran() {
    let cluster = mi250x().nodes(3).start();
    if !pmix_or_skip(&cluster) {
        return;
    }
    build(&cluster, "pmix_client", "pmix");
    for layout in LAYOUTS {
        let run = cluster.sh(&format!("srun --mpi=pmix {layout} {BOUND} ./pmix_client")).exits(0);
        let rows = rows(&run);
        let real: Vec<u32> = rows.iter().map(|row| row[1].parse().unwrap()).collect();
        assert_eq!(nodes_of(rows[0][3]), real, "{layout}");
        assert!(
            rows.iter().all(|row| row[2] == row[3] && row[3] == rows[0][3]),
            "{layout}: {rows:?}"
        );
    }

    let part = |tasks| format!("-N1 -n{tasks} --gpus=8 --gpu-bind=topo ./pmix_client");
    let run = cluster.sh(&het_step([part(3), part(2)], 5)).exits(0);
    assert_eq!(
        rows(&run).iter().map(|row| row[3]).collect::<Vec<_>>(),
        ["(vector,(0,1,3),(1,1,2))"; 5]
    );
}

#[test]
fn without_pmix_the_map_is_derived_or_left_unset_and_never_wrong() {
    let cluster = mi250x().nodes(3).start();
    // Left by an outer step, and right about the first node of the arbitrary layout.
    let stale = "SLURM_PMIX_MAPPING_SERV='(vector,(0,2,1),(0,2,1),(2,1,2),(0,1,1))' TOPOBIND_PROCESS_MAP=old";
    for (mpi, layout) in
        ["none", "pmi2"].into_iter().flat_map(|mpi| LAYOUTS.map(|layout| (mpi, layout)))
    {
        let tasks = cluster.tasks(&format!("{stale} srun --mpi={mpi} {layout} {BOUND} ./probe"));
        for task in &tasks {
            match task.var(MAP) {
                Some(map) => assert_eq!(nodes_of(map), real_nodes(&tasks), "{mpi} {layout}"),
                None => assert_eq!(layout, ARBITRARY, "{mpi}"),
            }
        }
    }
}

/// From 26.05, Slurm gives the ranks to the nodes in the order of their switches.
#[test]
fn with_a_network_topology_the_map_is_true_or_unset() {
    let cluster = mi250x()
        .nodes(3)
        .conf("TopologyPlugin=topology/tree")
        .env(
            "TOPOLOGY",
            "SwitchName=a Nodes=n1,n3\nSwitchName=b Nodes=n2\nSwitchName=top Switches=a,b",
        )
        .start();
    for mpi in ["none", "pmi2"] {
        let tasks = cluster.srun(&format!("--mpi={mpi} -N3 -n6 {BOUND}"));
        let is_in_order = real_nodes(&tasks).is_sorted();
        assert_eq!(is_in_order, cluster.release() < 2605, "{tasks:?}");
        for task in &tasks {
            assert_eq!(task.var(MAP).map(nodes_of), is_in_order.then(|| real_nodes(&tasks)));
        }
    }
}

#[test]
fn slurms_own_map_is_not_changed() {
    let cluster = mi250x().nodes(3).start();
    if !pmix_or_skip(&cluster) {
        return;
    }
    build(&cluster, "pmix_client", "pmix");
    let published = |binding| {
        let run = cluster
            .sh(&format!("srun --mpi=pmix {ARBITRARY} --gpus-per-node=8 {binding} ./pmix_client"))
            .exits(0);
        rows(&run).iter().map(|row| row[..3].join(" ")).collect::<Vec<_>>()
    };
    assert_eq!(published("--gpu-bind=topo"), published(""));
}

#[test]
fn a_hostfile_made_from_a_map_gives_that_layout() {
    let cluster = mi250x().nodes(3).start();
    cluster
        .sh("topobind map hostfile '(vector,(0,2,1),(2,1,2),(0,1,1),(1,1,2))' 'n[1-3]' >hosts")
        .exits(0);
    let tasks = cluster.tasks("SLURM_HOSTFILE=hosts srun -n7 --distribution=arbitrary ./probe");
    assert_eq!(column(&tasks, "SLURMD_NODENAME"), "n1 n2 n3 n3 n1 n2 n2");
}

#[test]
fn the_command_plans_each_node_of_a_map_as_srun_does() {
    let cluster = mi250x().nodes(3).start();
    for layout in ["-N2 -n16 -m block", "-N2 -n16 -m cyclic", "-N3 -n12 -m plane=2", "-N1 -n8"] {
        // With the same CPUs for all, only the ranks' neighbours can decide.
        let tasks = cluster.srun(&format!("--exclusive --cpu-bind=none {layout} {BOUND}"));
        let plan = cluster
            .sh(&format!("topobind plan --json --topology mi250x --map '{}'", tasks[0].env[MAP]));
        let plan = plan.exits(0).json();
        for task in &tasks {
            assert_eq!(
                plan["tasks"][task.rank]["env"]["TOPOBIND_GPUS"], task.env["TOPOBIND_GPUS"],
                "{layout}"
            );
        }
    }
}

fn run_mpi(cluster: &Cluster, library: &str, srun: &str) {
    build(cluster, "mpi_sum", library);
    let job = format!("{srun} --exclusive -N3 -n6 -c32 --gpus-per-task=4");
    let [stock, bound] = ["", "--gpu-bind=topo"]
        .map(|binding| cluster.sh(&format!("{job} {binding} ./mpi_sum")).exits(0));
    let (stock, bound) = (rows(&stock), rows(&bound));
    assert_eq!(bound.len(), 6);
    for (rank, row) in bound.iter().enumerate() {
        assert_eq!(row[1..], ["15", stock[rank][2], ["2,3,4,5", "0,1,6,7"][rank % 2]]);
    }
}

#[test]
fn an_open_mpi_program_runs_under_pmix() {
    let cluster = mi250x().nodes(3).start();
    if pmix_or_skip(&cluster) {
        let loopback = "OMPI_MCA_pml=ob1 OMPI_MCA_btl=tcp,self OMPI_MCA_btl_tcp_if_include=lo";
        run_mpi(
            &cluster,
            "ompi-c",
            &format!("{loopback} OMPI_MCA_mpi_yield_when_idle=1 srun --mpi=pmix"),
        );
    }
}

#[test]
fn an_mpich_program_runs_under_pmi2() {
    let cluster = mi250x().nodes(3).start();
    run_mpi(&cluster, "mpich", "UCX_TLS=sm,self srun --mpi=pmi2");
}
