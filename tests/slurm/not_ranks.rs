//! Launchers' daemons, and steps and jobs that a bound task starts: none gets anything false.

use crate::cluster::{Task, column};
use crate::common::compile;
use crate::{CUDA, HIP, IN_ORDER, ROCR, mi250x, plain_gres};

fn ours(task: &Task) -> Vec<&String> {
    task.env
        .keys()
        .filter(|name| name.starts_with("TOPOBIND_") || name.starts_with("MASTER_"))
        .collect()
}

#[test]
fn the_ranks_of_mpirun_see_all_of_the_steps_gpus_and_none_of_our_variables() {
    let cluster = mi250x().nodes(2).start();
    let preload = cluster.dir().join("loopback.so");
    compile("tests/slurm/programs/loopback_alias.c", &preload, &["-shared", "-fPIC"]);
    let open_mpi = "LD_PRELOAD=$LD_PRELOAD:$PWD/loopback.so OMPI_MCA_oob_tcp_if_include=lo \
                    PRTE_MCA_oob_tcp_if_include=lo PRTE_MCA_if_include=lo PRTE_MCA_prte_if_include=lo \
                    mpirun.openmpi --allow-run-as-root --bind-to none --map-by node";
    for launcher in [open_mpi, "mpirun.mpich -localhost 127.0.0.1 -ppn 2"] {
        let script = format!(
            "salloc -Q -N2 --ntasks-per-node=2 --gpus-per-node=8 --gpu-bind=topo:gpus=2:grid=2x2 env {launcher} -n 4 ./probe"
        );
        let run = cluster.sh(&script).exits(0);
        let tasks = Task::all(&run);
        assert!(!run.stderr.contains("topobind"), "{}", run.stderr);
        assert_eq!(column(&tasks, ROCR), ["0,1,2,3,4,5,6,7"; 4].join(" "), "{launcher}");
        assert!(tasks.iter().all(|task| ours(task).is_empty()), "{tasks:?}");
    }
}

/// The probe stands in for Flux's command.
#[test]
fn flux_start_is_no_rank_either() {
    let cluster = mi250x().start();
    let script = "cp probe flux; srun --exclusive -n1 --gpus=8 --gpu-bind=topo:gpus=2 ./flux start";
    assert_eq!(column(&cluster.tasks(script), ROCR), "0,1,2,3,4,5,6,7");
}

#[test]
fn a_step_or_job_that_a_bound_task_starts_keeps_nothing_of_ours() {
    let gres = plain_gres(IN_ORDER).replace('\n', " Flags=amd_gpu_env\n");
    let cluster = mi250x().nodes(2).gres(&gres).start();
    let step = "srun --overlap --cpu-bind=none -n2 --gpu-bind=single:1 ./probe";
    let job = "env -u SLURM_GPU_BIND -u SLURM_TRES_BIND sbatch -Q -W -w n2 -o job.out --gpus=2 --wrap ./probe; cat job.out";
    for (keys, inner) in ["env=hip", "env=cuda:for=torch:gpus=1:cores=1:mem=keep"]
        .into_iter()
        .flat_map(|keys| [(keys, step), (keys, job)])
    {
        let script = format!("[ $SLURM_PROCID = 1 ] || {{ {inner}; }}");
        let tasks = cluster
            .tasks(&format!("srun -w n1 -n2 --gpus=4 --gpu-bind=topo:{keys} sh -c '{script}'"));
        assert!(!tasks.is_empty());
        for task in &tasks {
            assert!(task.var(ROCR).is_some() && ours(task).is_empty(), "{keys} {inner}: {task:?}");
            assert_eq!([HIP, CUDA, "RANK"].map(|name| task.var(name)), [None; 3], "{keys} {inner}");
        }
    }

    // A list that the task has set itself is its own choice.
    let own = format!("[ $SLURM_PROCID = 1 ] || {HIP}=0 {step}");
    let tasks =
        cluster.tasks(&format!("srun -N1 -n2 --gpus=4 --gpu-bind=topo:env=hip sh -c '{own}'"));
    assert_eq!(column(&tasks, HIP), "0 0");
}
