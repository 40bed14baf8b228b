//! `topobind show`.

use serde_json::{Value, json};

use crate::exec::Shell;

fn kinds(report: &Value) -> Vec<&str> {
    let problems = report["problems"].as_array().unwrap();
    problems.iter().map(|problem| problem["kind"].as_str().unwrap()).collect()
}

#[test]
fn a_well_placed_rank_is_one_line() {
    let shell = Shell::new();
    let rank = "LOCAL_RANK=0 LOCAL_WORLD_SIZE=1 RANK=5 $T exec $MI \
                --bind topo:gpus=1:view=all:cores=4:nic=near $T show $MI";
    let report = shell.run(&format!("{rank} --json")).exits(0).json();
    assert_eq!(
        report,
        json!({
            "version": 1, "rank": 5, "node": "n1", "cpus": "48-51", "numa": [3],
            "memory": report["memory"], "memory_nodes": [], "gpus": [0],
            "visible": [0, 1, 2, 3, 4, 5, 6, 7], "nic": "cxi0", "problems": [],
        })
    );
    let line = shell.run(rank).exits(0).stdout;
    assert!(line.starts_with("n1: rank 5: CPUs 48-51, NUMA 3, memory "), "{line}");
    assert!(line.ends_with(", GPU 0 of the 8 that it sees, adapter cxi0; ok\n"), "{line}");
}

#[test]
fn each_mistake_is_caught_from_the_kernel_and_the_variables() {
    let shell = Shell::new();
    let placed = "LOCAL_RANK=0 LOCAL_WORLD_SIZE=1 $T exec $MI --bind topo:gpus=1:cores=8";
    for (start, expected) in [
        ("ROCR_VISIBLE_DEVICES=4 taskset -c 0-7", &[][..]),
        ("taskset -c 0-63", &[]),
        (&format!("{placed} env ROCR_VISIBLE_DEVICES=1"), &["wrapper"]),
        (&format!("{placed} taskset -c 48"), &["wrapper"]),
        ("ROCR_VISIBLE_DEVICES=0 taskset -c 0-7", &["remote-gpu"]),
        ("ROCR_VISIBLE_DEVICES=4 taskset -c 14-20", &["split"]),
        ("ROCR_VISIBLE_DEVICES=4,5 HIP_VISIBLE_DEVICES=1 taskset -c 8", &["filtered-twice"]),
        (
            "ROCR_VISIBLE_DEVICES=4 CUDA_VISIBLE_DEVICES=4 taskset -c 0",
            &["filtered-twice", "no-gpu"],
        ),
        ("ROCR_VISIBLE_DEVICES=4 FI_CXI_DEVICE_NAME=cxi0 taskset -c 0", &["adapter"]),
    ] {
        let run = shell.run(&format!("{start} $T show $MI --json"));
        assert_eq!(kinds(&run.exits(i32::from(!expected.is_empty())).json()), expected, "{start}");
    }
}

#[test]
fn two_ranks_on_one_core_are_both_told() {
    let shell = Shell::new();
    let rank = "SLURM_CPUS_PER_TASK=1 ROCR_VISIBLE_DEVICES=4 LOCAL_WORLD_SIZE=3 LOCAL_RANK";
    let run = shell.run(&format!(
        "cpus=(0-1 2 1)
         for r in 0 1 2; do {rank}=$r taskset -c ${{cpus[r]}} $T show $MI --wait 600 & done >lines
         wait; sort lines | cut -d';' -f2"
    ));
    let told = " it shares cores with local rank 2\n ok\n it shares cores with local rank 0\n";
    assert_eq!((run.stdout.as_str(), run.stderr.as_str()), (told, ""));

    // Rank 1 runs another program, and rank 2 is not there at all.
    let run = shell.run(&format!(
        "mkfifo up; {rank}=1 taskset -c 3 sh -c 'echo >up; exec sleep 600' & read <up
         {rank}=0 taskset -c 3 $T show $MI --wait 0; kill $!"
    ));
    let run = run.says("the CPUs of local ranks 2 were not compared");
    assert!(run.stdout.ends_with("it shares cores with local rank 1\n"), "{run:?}");
}

#[test]
fn under_torchrun_a_worker_has_threads_for_its_cores_and_the_gpu_of_its_local_rank() {
    let shell = Shell::new();
    let worker = "TORCHELASTIC_RUN_ID=x LOCAL_RANK=1 LOCAL_WORLD_SIZE=8 RANK=1 WORLD_SIZE=8";
    let exec = "$T exec $MI --bind topo:omp=threads printenv OMP_NUM_THREADS";
    let run =
        shell.run(&format!("{worker} OMP_NUM_THREADS=1 {exec}; {worker} OMP_NUM_THREADS=3 {exec}"));
    assert_eq!(run.stdout, "8\n3\n");
    let report = shell.run(&format!("{worker} $T show $MI --json --wait 0")).json();
    assert_eq!(report["gpus"], json!([1]));
}
