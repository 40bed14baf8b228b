//! The variables that a task gets, from the plugin under real Slurm and from `exec`.

use topobind_testkit::cluster::Cluster;

use crate::{Facts, assert_kept, plugin, program};

/// The starts of the names that the reference lists under "What a task gets".
const NAMES: &str = "ROCR_ HIP_ CUDA_ GPU_DEVICE_ORDINAL TOPOBIND_ UCX_ FI_CXI_ MPICH_OFI_ RANK LOCAL_ \
                     WORLD_SIZE MASTER_ JAX_ SLURM_CPU_BIND_LIST";
/// These have no one right value.
const ANY_VALUE: [&str; 3] = ["MASTER_ADDR", "MASTER_PORT", "TOPOBIND_VISIBLE"];
/// A second list would filter the GPUs twice, so it matters that these are unset.
const LISTS: [&str; 4] =
    ["ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"];

/// Runs a script that leaves the environment of each of two ranks in `env.RANK`.
fn facts_of(cluster: &Cluster, name: &str, script: &str) -> Vec<String> {
    cluster.sh(&format!("rm -f env.*; {script}")).exits(0);
    let mut facts = Vec::new();
    for rank in 0..2 {
        let text = std::fs::read_to_string(cluster.dir().join(format!("env.{rank}"))).unwrap();
        let variables = Vec::from_iter(text.lines().filter_map(|line| line.split_once('=')));
        let mut add = |fact| facts.push(format!("{name}, rank {rank}: {fact}"));
        for (name, value) in &variables {
            if ANY_VALUE.contains(name) {
                add(format!("{name} is set"));
            } else if *name == "UCX_NET_DEVICES" {
                // The machine's interfaces for TCP follow the ports.
                let ports = Vec::from_iter(value.split(',').filter(|device| device.contains(':')));
                add(format!("{name}={}", ports.join(",")));
            } else if NAMES.split(' ').any(|start| name.starts_with(start)) {
                add(format!("{name}={value}"));
            }
        }
        let is_unset = |list: &&&str| variables.iter().all(|(name, _)| name != *list);
        LISTS.iter().filter(is_unset).for_each(|list| add(format!("{list} is unset")));
    }
    facts
}

#[test]
fn a_task_of_srun_gets_the_variables_that_it_did() {
    let cluster = plugin("topology=mi250x").start();
    let mut facts = Facts::new();
    // Each has one right answer: the tasks start on NUMA nodes 1 and 0, beside a card each.
    let step = "srun --exclusive -n2 -c16 --gpus=8 --cpu-bind=mask_cpu:0xffff0000,0xffff";
    for options in [
        "--gpu-bind=topo:gpus=2",
        "--gpu-bind=topo:gpus=2:view=all:env=hip",
        "--gpu-bind=topo:gpus=2:cpus=near:env=cuda",
        "--gpu-bind=none --gpu-topo=gpus=2:nic=near",
        "--gpu-bind=topo:for=mpi:gpus=2",
        "--gpu-bind=topo:for=torch:gpus=2",
        "--gpu-bind=topo:for=jax:gpus=2",
    ] {
        let script = format!("{step} {options} sh -c 'env >env.$SLURM_PROCID'");
        facts.extend(facts_of(&cluster, options, &script));
    }
    assert_kept("variables-of-srun.txt", &facts);
}

/// The cluster gives the command its 64 CPUs.
#[test]
fn a_rank_of_exec_gets_the_variables_that_it_did() {
    let cluster = plugin("").start();
    let mut facts = Facts::new();
    for options in [
        "--topology mi250x",
        "--topology mi250x --bind topo:for=mpi",
        "--topology mi250x --bind topo:for=jax",
        "--topology dgx1 --bind topo:for=mpi:gpus=4:cores=8",
        "--topology dgx1 --bind topo:for=torch:gpus=4:cores=8",
    ] {
        let script = format!(
            "export OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_SIZE=2
             for rank in 0 1; do
               OMPI_COMM_WORLD_RANK=$rank OMPI_COMM_WORLD_LOCAL_RANK=$rank {} exec {options} env >env.$rank
             done",
            program().display()
        );
        facts.extend(facts_of(&cluster, options, &script));
    }
    assert_kept("variables-of-exec.txt", &facts);
}
