//! For the same request, CPUs and GPUs, the plugin and `topobind exec` give a task the same.

use std::collections::BTreeMap;

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, TestRunner};

use crate::cluster::{Cluster, Setup};

/// What differs between any two steps, how the request travels, and the map of the whole step, of
/// which `exec` cannot be sure.
const NOT_COMPARED: [&str; 9] = [
    "_PID",
    "_PORT",
    "SLURM_STEP_ID",
    "SLURM_STEPID",
    "GPU_BIND",
    "TRES_BIND",
    "TOPOBIND_PROCESS_MAP",
    "SLURM_JOB_NAME",
    "SHLVL",
];

/// Writes the task's variables, CPUs and memory policy. The port follows from the step's number.
const TASK: &str = r#"{
    env
    echo "affinity=$(taskset -pc $$ | cut -d: -f2)"
    echo "policy=$(head -n1 /proc/self/numa_maps | cut -d' ' -f2)"
    echo "port=${MASTER_PORT:+$(((MASTER_PORT - SLURM_STEP_ID) % 12007))}"
} >$1.$SLURM_PROCID"#;

#[derive(Debug)]
struct Case {
    environment: &'static str,
    step: String,
    tasks: usize,
    request: String,
}

fn cases() -> impl Strategy<Value = Case> {
    let one_of = |words: &'static str| select(Vec::from_iter(words.split('|')));
    let keys = [
        "|:for=mpi|:for=torch|:for=jax|:for=torchrun",
        // Without either key, `exec` has cores=auto.
        ":cpus=keep|:cpus=near|:cores=auto|:cores=2",
        "||:view=all|:view=own",
        "||:env=hip|:env=cuda",
        "|:mem=preferred|:mem=bind",
        "|:nic=near",
        "|:omp=threads",
        "||:gpus=1",
        "||:weights=link-type",
    ];
    let environment = one_of(
        "||MASTER_ADDR=mine|OMP_NUM_THREADS=3|FI_CXI_DEVICE_NAME=cxi1,cxi2|UCX_NET_DEVICES=mlx5_3:1,mlx5_9:1|\
         CUDA_DEVICE_ORDER=PCI_BUS_ID|TOPOBIND_GPUS=3 TOPOBIND_ADDED=RANK RANK=9",
    );
    let options = one_of("||-m block:block|--mem-bind=none");
    (environment, 1..=10usize, 1..=6usize, 1..=8usize, options, keys.map(one_of)).prop_map(
        |(environment, tasks, cpus, gpus, options, keys)| Case {
            environment,
            step: format!("-n{tasks} -c{cpus} --exact --gpus={gpus} {options}"),
            tasks,
            request: format!("topo{}", keys.concat()),
        },
    )
}

fn assert_same(cluster: &Cluster, machine: &str, case: &Case) {
    let Case { environment, step, tasks, request } = case;
    let srun = format!("{environment} srun --jobid=$(squeue -ho %i) {step}");
    let exec = format!("topobind exec --topology {machine} --bind {request}");
    let script =
        format!("{srun} --gpu-bind={request} sh task plugin && {srun} {exec} sh task exec");
    cluster.sh(&script).exits(0);
    for rank in 0..*tasks {
        let [plugin, exec] = ["plugin", "exec"].map(|way| {
            let text =
                std::fs::read_to_string(cluster.dir().join(format!("{way}.{rank}"))).unwrap();
            let text = text.replace("TOPOBIND_PROCESS_MAP ", "");
            let pairs = text.lines().filter_map(|line| line.split_once('='));
            let compared = pairs.filter(|it| !NOT_COMPARED.iter().any(|end| it.0.ends_with(end)));
            BTreeMap::from_iter(compared.map(|(name, value)| (name.to_owned(), value.to_owned())))
        });
        assert!(plugin.contains_key("TOPOBIND_DEVICES"), "{script}");
        let differs = |name: &&String| plugin.get(*name) != exec.get(*name);
        let names = plugin.keys().chain(exec.keys()).filter(differs);
        let differences = Vec::from_iter(names.map(|it| (it, plugin.get(it), exec.get(it))));
        assert_eq!(differences, [], "rank {rank} of {script}");
    }
}

#[test]
fn variables_affinity_and_memory_policy_are_the_same() {
    for machine in ["mi250x", "dgx-h100"] {
        let cluster = Setup::plugin(&format!("topology={machine}")).start();
        cluster.write("task", TASK);
        cluster.sh("salloc -Q --no-shell --exclusive --gpus=8").exits(0);
        let default = Config::default();
        let config = Config { cases: default.cases / 16, max_shrink_iters: 0, ..default };
        let outcome = TestRunner::new(config).run(&cases(), |case| {
            assert_same(&cluster, machine, &case);
            Ok(())
        });
        outcome.unwrap();
    }
}
