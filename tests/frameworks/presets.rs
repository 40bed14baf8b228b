//! `for=torch` and `for=jax` under the plugin.

use crate::cluster::{Cluster, Setup};
use crate::{results, with_python};

fn two_nodes() -> Cluster {
    Setup::plugin("topology=mi250x").nodes(2).start()
}

/// Three ranks, so that the nodes differ.
const JOB: &str = "salloc -Q -N2 -n3 -c8 --gpus-per-node=2";

#[test]
fn torch_reduces_over_two_nodes_and_needs_the_preset_for_it() {
    let cluster = two_nodes();
    let run =
        with_python(&cluster, &format!("{JOB} srun --gpu-bind=topo:for=torch python train.py"));
    assert_eq!(
        results(run),
        [
            "0 of 3 on n1: sum 6, own GPU",
            "1 of 3 on n1: sum 6, own GPU",
            "2 of 3 on n2: sum 6, own GPU"
        ]
    );
    let plain = with_python(&cluster, "srun -Q --gpus=1 --gpu-bind=topo:view=all python train.py");
    plain.exits(1).says("RANK");
}

#[test]
fn two_steps_at_once_on_the_same_nodes_meet_apart() {
    let cluster = two_nodes();
    // Neither step ends before the other has joined up.
    let step = "srun --overlap -n2 --gpu-bind=topo:for=torch python train.py";
    cluster.write("steps.sh", &format!("{step} 1 a b & {step} 10 b a && wait $!"));
    let run = with_python(&cluster, "salloc -Q -N2 --gpus-per-node=1 bash steps.sh");
    let sums = results(run)
        .iter()
        .map(|line| line.split(',').next().unwrap().to_owned())
        .collect::<Vec<_>>();
    assert_eq!(
        sums,
        [
            "0 of 2 on n1: sum 3",
            "0 of 2 on n1: sum 30",
            "1 of 2 on n2: sum 3",
            "1 of 2 on n2: sum 30"
        ]
    );
}

#[test]
fn accelerate_and_lightning_see_the_whole_job() {
    let cluster = two_nodes();
    let step = |program: &str| {
        let job = "srun -Q -N2 --ntasks-per-node=1 --gpus-per-node=1 --gpu-bind=topo:for=torch";
        results(with_python(&cluster, &format!("{job} python {program}")))
    };
    assert_eq!(step("with_accelerate.py"), ["0 of 2: [0, 1]", "1 of 2: [0, 1]"]);
    assert_eq!(step("with_lightning.py 2 1"), ["0 of 2: [0, 1]", "1 of 2: [0, 1]"]);
}

#[test]
fn jax_takes_each_tasks_own_gpus() {
    let cluster = Setup::plugin("topology=mi250x").start();
    let step = "srun -Q --exclusive -n2 -c32 --gpus-per-task=4 --gpu-bind=topo:for=jax";
    let run = with_python(&cluster, &format!("{step} python with_jax.py"));
    assert_eq!(results(run), ["0 of 2: 0,1,2,3", "1 of 2: 4,5,6,7"]);
}
