//! Training jobs on hosts of their own, whose names do not follow their two leaf switches.

use crate::cluster::{Cluster, Setup, fault_lines};
use crate::{common, containers, results, with_python};

const ON_ETH0: &str = "export GLOO_SOCKET_IFNAME=eth0 TP_SOCKET_IFNAME=eth0;";

fn hosts() -> Option<Cluster> {
    common::root_or_skip().then(|| Setup::plugin("topology=mi250x").nodes(4).leaves(2).start())
}

fn field(lines: &[String], place: usize) -> String {
    Vec::from_iter(lines.iter().map(|line| line.split(' ').nth(place).unwrap())).join(" ")
}

#[test]
fn the_whole_launch_line_keeps_tensor_groups_on_nodes_and_gives_the_loss_of_a_plain_launch() {
    let Some(cluster) = hosts() else { return };
    let job = "salloc -Q -N4 --exclusive --ntasks-per-node=2 --gpus-per-node=2";
    let plain =
        "sh -c 'RANK=$SLURM_PROCID WORLD_SIZE=8 MASTER_ADDR=n1 MASTER_PORT=29500 python mesh.py'";
    let plain = results(with_python(&cluster, &format!("{ON_ETH0} {job} srun {plain}")));

    let line = containers::recipe("--cleanenv model.sif python").replace("tp=8:pp=4", "tp=2:pp=2");
    let setting = containers::with_apptainer(&cluster);
    let [clean, contained] = ["--cleanenv", "--containall"].map(|mode| {
        let line = line.replace("--cleanenv", mode);
        let run = with_python(&cluster, &format!("{setting}; cp mesh.py train.py; {job} {line}"));
        let warnings = fault_lines(&run).iter().filter(|line| line.contains("/dev/shm")).count();
        assert_eq!(warnings, usize::from(mode == "--containall"), "{run:?}");
        results(run)
    });

    let step = containers::recipe("for=torchrun").replace("tp=8:pp=4", "tp=2:pp=2");
    let job = "salloc -Q -N4 --gpus-per-node=2";
    let agents =
        results(with_python(&cluster, &format!("{ON_ETH0} cp mesh.py train.py; {job} {step}")));
    assert_eq!(field(&plain, 2), [["n1,n2"; 4], ["n3,n4"; 4]].concat().join(" "));
    for lines in [clean, contained, agents] {
        assert_eq!(field(&lines, 1), "n1 n1 n3 n3 n2 n2 n4 n4");
        assert_eq!(field(&lines, 2), [["n1,n3"; 4], ["n2,n4"; 4]].concat().join(" "));
        assert_eq!(field(&lines, 3), field(&plain, 3));
    }
    assert!(field(&plain[7..], 3).parse::<f64>().unwrap() > 0.0);
}

#[test]
fn accelerate_and_lightning_see_the_whole_job_under_salloc() {
    let Some(cluster) = hosts() else { return };
    // Under salloc's own name for a job, Lightning disregards Slurm and goes by NODE_RANK.
    let job = "salloc -Q -J interactive -w n[1-3] --ntasks-per-node=1 --gpus-per-node=1";
    for program in ["with_accelerate.py", "with_lightning.py 3 1"] {
        let step = format!("{ON_ETH0} {job} srun --gpu-bind=topo:for=torch python {program}");
        let expected = [0, 1, 2].map(|rank| format!("{rank} of 3: [0, 1, 2]"));
        assert_eq!(results(with_python(&cluster, &step)), expected, "{program}");
    }
}

#[test]
fn mpirun_takes_the_host_file_of_map_order() {
    let Some(cluster) = hosts() else { return };
    let page = topobind_testkit::manual::blocks(&common::source("docs/training.md"), "sh");
    let recipe = page.iter().find(|block| block.contains("mpirun")).unwrap();
    cluster.write(
        "recipe",
        &recipe.replace("--tp 8 --pp 4 -n512", "--tp 2 --pp 2 -n8").replace("-n 512", "-n 8"),
    );
    cluster
        .sh("printf '#!/bin/sh\necho result $OMPI_COMM_WORLD_RANK $(hostname)' >app; chmod +x app")
        .exits(0);
    let mpi = "OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_hwloc_base_binding_policy=none";
    let run = cluster.sh(&format!("{mpi} salloc -Q -N4 --ntasks-per-node=2 bash -e recipe"));
    assert_eq!(field(&results(run), 1), "n1 n1 n3 n3 n2 n2 n4 n4");
}
