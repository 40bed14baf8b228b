//! Each MPI library under the plugin, on two nodes.

use std::process::Command;

use crate::cluster::{Setup, plugin_line};
use crate::common::{self, Run};
use crate::{flags_of, results};

const OPEN_MPI: &str = "OMPI_MCA_pml=ob1 OMPI_MCA_btl=tcp,self OMPI_MCA_btl_tcp_if_include=lo \
    OMPI_MCA_oob_tcp_if_include=lo OMPI_MCA_osc=^ucx OMPI_MCA_coll=^han,ucc \
    OMPI_MCA_mpi_yield_when_idle=1 'HWLOC_SYNTHETIC=numa:4 pack:2 core:8 pu:1' SLURM_MPI_TYPE=pmix";
const MPICH: &str = "UCX_TLS=sm,self SLURM_MPI_TYPE=pmi2";

/// Each of four ranks with its node, the sum of the ranks, and the mask of those on its node.
const BLOCKS: [&str; 4] = ["0 n1 6 0x3", "1 n1 6 0x3", "2 n2 6 0xc", "3 n2 6 0xc"];
const COLUMNS: [&str; 4] = ["0 n1 6 0x5", "1 n2 6 0xa", "2 n1 6 0x5", "3 n2 6 0xa"];

fn reduces_and_finds_its_peers(flags: &[String], variables: &str) {
    on(Setup::plugin(""), flags, variables);
}

fn on(setup: Setup, flags: &[String], variables: &str) {
    let cluster = setup.nodes(2).start();
    let flags: Vec<&str> = flags.iter().map(String::as_str).collect();
    common::compile("tests/frameworks/programs/mpi_peers.c", &cluster.dir().join("peers"), &flags);
    for (site, binding, expected) in [
        ("", "--gpu-bind=topo", BLOCKS),
        ("", "--gpu-bind=topo:for=mpi", BLOCKS),
        ("", "--gpu-bind=topo:grid=2x2:traffic=9x1", COLUMNS),
        ("pmix=all", "", BLOCKS),
    ] {
        cluster.set_plugstack(&plugin_line(&format!("topology=mi250x {site}")));
        let job = "salloc -Q -N2 --exclusive --gpus-per-node=8";
        let run = cluster.sh(&format!("{job} env {variables} srun -n4 {binding} ./peers"));
        assert_eq!(results(run), expected, "{site} {binding}");
    }
}

/// The compiler's flags for a library that `scripts/install-mpi` knows.
fn from_conda(name: &str) -> [String; 4] {
    let run = Run::of(Command::new(common::source("scripts/install-mpi")).arg(name), "").exits(0);
    let prefix = run.stdout.trim();
    [
        format!("-isystem{prefix}/include"),
        format!("-L{prefix}/lib"),
        format!("-Wl,-rpath,{prefix}/lib"),
        "-lmpi".to_owned(),
    ]
}

#[test]
fn open_mpi_4_with_its_own_older_pmix() {
    reduces_and_finds_its_peers(&from_conda("openmpi-4"), OPEN_MPI);
}

/// PMIx 5 finds its node by the host's name, so each node must be a host.
#[test]
fn open_mpi_5() {
    if common::root_or_skip() {
        on(
            Setup::plugin("").leaves(1),
            &from_conda("openmpi-5"),
            &OPEN_MPI.replace("=lo", "=eth0"),
        );
    }
}

#[test]
fn debians_open_mpi() {
    reduces_and_finds_its_peers(&flags_of("ompi-c"), OPEN_MPI);
}

#[test]
fn mpich_over_pmi2() {
    reduces_and_finds_its_peers(&flags_of("mpich"), MPICH);
}

/// This machine has no RDMA port, so UCX misses the simulated one. It must take all else in the list.
#[test]
fn ucx_takes_our_list_and_still_connects_over_tcp() {
    if !common::root_or_skip() {
        return;
    }
    let cluster = Setup::plugin("topology=dgx-h100").leaves(1).start();
    let endpoint = "sh -c 'echo $UCX_NET_DEVICES; UCX_TLS=tcp,self ucx_info -e -u t -P inter'";
    let step = "srun -Q --exclusive -n1 --gpus=1 --gpu-bind=topo:nic=near";
    let run = cluster.sh(&format!("{step} {endpoint} 2>&1")).exits(0);
    let (list, rest) = run.stdout.split_once('\n').unwrap();
    let port = list.split(',').next().unwrap();
    assert!(port.starts_with("mlx5_") && rest.contains("tcp/"), "{}", run.stdout);
    let missing = format!("network device '{port}' is not available");
    assert!(rest.lines().all(|line| !line.contains("WARN") || line.contains(&missing)), "{rest}");

    let alone = format!("UCX_NET_DEVICES={port} UCX_TLS=tcp,self ucx_info -e -u t -P inter");
    assert!(!cluster.sh(&alone).stdout.contains("lane[0]"));
}
