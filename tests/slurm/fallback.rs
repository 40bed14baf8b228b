//! Whatever fails, a task gets what Slurm would have given it, and its preset's variables.

use crate::cluster::{Setup, Task, column, plugin_lines};
use crate::{CUDA, IN_ORDER, ROCR, common, plain_gres};

#[test]
fn without_a_topology_each_task_has_its_gpus_and_its_place_in_the_job() {
    let cluster =
        Setup::plugin("topology=@DIR@/absent.xml").nodes(2).gres(&plain_gres(IN_ORDER)).start();
    let step = "srun -Q -N2 --ntasks-per-node=2 --gpus-per-task=2";
    let under = |keys: &str, names: &[&str]| {
        cluster.await_idle();
        let run = cluster.sh(&format!("{step} --gpu-bind=topo{keys} ./probe")).exits(0);
        assert_eq!(plugin_lines(&run).len(), 2, "{}", run.stderr);
        Vec::from_iter(names.iter().map(|name| column(&Task::all(&run), name)))
    };
    let stock = column(&cluster.srun(&step[5..]), ROCR);
    assert_eq!(stock, "0,1 2,3 0,1 2,3");
    assert_eq!(under("", &[ROCR]), [stock.as_str()]);
    assert_eq!(under(":for=mpi", &[ROCR]), [stock.as_str()]);

    // These presets show every task all GPUs, so that its ordinals name its own.
    let all = ["0,1,2,3"; 4].join(" ");
    assert_eq!(
        under(":for=jax", &[ROCR, "JAX_LOCAL_DEVICE_IDS"]),
        [&all, &stock].map(String::as_str)
    );
    let names = [ROCR, "RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR"];
    let address = ["127.0.0.1"; 4].join(" ");
    assert_eq!(under(":for=torch", &names), [&all, "0 1 2 3", "0 1 0 1", "4 4 4 4", &address]);
}

#[test]
fn a_step_that_holds_mps_runs_as_without_the_plugin() {
    let cluster = Setup::plugin("topology=mi250x")
        .gres(&format!("{}Name=mps Count=800", plain_gres(IN_ORDER)))
        .env("NODE_GRES", "gpu:8,mps:800")
        .conf("GresTypes=gpu,mps")
        .start();
    for step in ["srun -Q -n2 --gres=mps:50", "salloc -Q -n2 --gres=mps:50 srun"] {
        let stock = cluster.tasks(&format!("{step} ./probe"));
        cluster.await_idle();
        let run = cluster.sh(&format!("{step} --gpu-bind=topo ./probe")).exits(0);
        assert!(matches!(plugin_lines(&run)[..], [line] if line.contains("MPS")), "{run:?}");
        for name in [CUDA, "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"] {
            assert_eq!(column(&Task::all(&run), name), column(&stock, name), "{step}");
        }
        assert!(stock[0].var("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE").is_some());
        cluster.await_idle();
    }
}

#[test]
fn a_topology_that_others_can_write_is_refused() {
    if !common::root_or_skip() {
        return;
    }
    let cluster = Setup::plugin("topology=@DIR@/node.json").start();
    cluster.sh("topobind topo --topology mi250x --json >node.json").exits(0);
    let step = "srun -Q -n2 --gpus-per-task=1 --gpu-bind=topo ./probe";
    assert!(cluster.tasks(step)[0].var("TOPOBIND_GPUS").is_some());
    let run = cluster.sh(&format!("chmod o+w node.json; {step}")).exits(0).says("others can write");
    assert_eq!(column(&Task::all(&run), "TOPOBIND_GPUS"), "- -");
}
