//! `topobind exec` under real launchers, with no plugin. Each runs inside a Slurm step, whose own
//! local rank must not count.

use crate::cluster::{Cluster, Setup};
use crate::common;
use crate::{flags_of, results, with_python};

const STEP: &str = "srun -Q --exclusive -n1 -c64 --gpus=8";
const EXEC: &str = "topobind exec --topology mi250x";

/// Compiles the MPI program of the Slurm tests against a library.
fn build(cluster: &Cluster, library: &str) {
    let flags = flags_of(library);
    let flags: Vec<&str> = flags.iter().map(String::as_str).collect();
    common::compile("tests/slurm/programs/mpi_sum.c", &cluster.dir().join("mpi_sum"), &flags);
}

/// Four ranks must each have a card and its NUMA node, and MPI must still work.
fn places_four_ranks(library: &str, launcher: &str) {
    let cluster = Setup::plugstack("").start();
    build(&cluster, library);
    let lines = |program: &str| {
        let run = cluster.sh(&format!("{STEP} {launcher} -n 4 {EXEC} {program}")).exits(0);
        let mut lines: Vec<String> = run.stdout.lines().map(str::to_owned).collect();
        lines.sort();
        lines
    };
    assert_eq!(lines("./mpi_sum"), ["0 6 4 0,1", "1 6 4 2,3", "2 6 4 4,5", "3 6 4 6,7"]);
    let shown = lines("topobind show --topology mi250x --wait 150");
    assert_eq!(shown.len(), 4);
    for (rank, cpus) in ["48-63", "16-31", "0-15", "32-47"].iter().enumerate() {
        assert!(shown[rank].starts_with(&format!("n1: rank {rank}: CPUs {cpus},")), "{shown:?}");
    }
}

#[test]
fn open_mpi_starts_ranks_through_exec() {
    places_four_ranks(
        "ompi-c",
        "env HWLOC_SYNTHETIC=pu:64 mpirun.openmpi --allow-run-as-root --bind-to none --mca pml ob1 \
         --oversubscribe --mca ras ^slurm --mca plm isolated \
         --mca btl tcp,self --mca btl_tcp_if_include lo --mca oob_tcp_if_include lo \
         --mca mpi_yield_when_idle 1",
    );
}

#[test]
fn mpich_starts_ranks_through_exec() {
    places_four_ranks("mpich", "env UCX_TLS=sm,self mpiexec.hydra -launcher fork -hosts localhost");
}

#[test]
fn torchrun_starts_ranks_through_exec() {
    let cluster = Setup::plugstack("").start();
    let torchrun = "torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 --no-python";
    let script = format!("{STEP} {torchrun} {EXEC} --bind topo:for=torch python train.py");
    let run = with_python(&cluster, &script);
    assert_eq!(results(run), ["0 of 2 on n1: sum 3, own GPU", "1 of 2 on n1: sum 3, own GPU"]);
}

#[test]
fn torch_joins_up_through_exec_under_an_srun_without_the_plugin() {
    let cluster = Setup::plugstack("").nodes(2).start();
    let script =
        format!("srun -Q -N2 --gpus-per-node=2 {EXEC} --bind topo:for=torch python train.py");
    let run = with_python(&cluster, &script);
    assert_eq!(results(run), ["0 of 2 on n1: sum 3, own GPU", "1 of 2 on n2: sum 3, own GPU"]);
}
