//! Real Slurm that gives an API number from the future, in all of its programs.
//!
//! The library is built against one release's header, so on the other two it must find out which
//! version Slurm's own check wants.

use crate::cluster::{Setup, Task, column, fault_lines, plugin_line};
use crate::common;

const UNKNOWN: &str = "newer than any that topobind knows";

#[test]
fn jobs_run_and_are_bound_and_checked_and_one_line_says_what_is_left_out() {
    let shipped = include_str!("../../plugstack.conf.example").lines().last().unwrap();
    let scratch = tempfile::tempdir().unwrap();
    let future = scratch.path().join("future.so");
    common::compile("tests/slurm/programs/future.c", &future, &["-shared", "-fPIC"]);
    let word = shipped.split(' ').next().unwrap();
    for prolog in ["off", "drain"] {
        let line = plugin_line(&format!("topology=mi250x backend=sim prolog={prolog}"));
        let setup = Setup::plugstack(&line.replace("required", word)).nodes(2);
        let cluster = setup.env("PRELOAD", &future).env("ANY_NUMA", "1").start();
        let run = |script: &str| {
            cluster
                .sh(&format!("export LD_PRELOAD={}:$LD_PRELOAD; {script}", future.display()))
                .exits(0)
        };

        let plain = run("srun -Q -N2 --gpus-per-node=2 ./probe");
        assert_eq!(
            (column(&Task::all(&plain), "TOPOBIND_GPUS"), plain.stderr.as_str()),
            ("- -".into(), "")
        );
        let step = "srun -n4 --gpu-bind=topo:for=torch:gpus=1:grid=2x2:traffic=9x1 ./probe";
        let bound = run(&format!("salloc -Q -N2 --exclusive --gpus-per-node=2 {step}"));
        assert_eq!(column(&Task::all(&bound), "RANK"), "0 1 2 3");
        assert_eq!(column(&Task::all(&bound), "MASTER_ADDR"), "n1 n1 n1 n1");
        assert_eq!(
            fault_lines(&bound).iter().filter(|line| line.contains(UNKNOWN)).count(),
            1,
            "{bound:?}"
        );
        run("sbatch -Q --wait -a 0 --signal USR1@60 --gpus=1 --gpu-bind=topo --wrap 'srun true'");
        for job in [
            "--exclusive --gpus=8 srun -n2 --gpus-per-task=1 --gpu-bind=topo",
            "-n2 --gpus-per-task=1 env SLURM_GPU_BIND=topo srun",
        ] {
            let tasks = Task::all(&run(&format!("salloc -Q -N1 {job} ./probe")));
            assert_eq!(column(&tasks, "TOPOBIND_DEVICES"), "0 0", "{job}");
        }
        run(
            "salloc -Q -N2 --exclusive sh -c '! srun -n4 --gpu-bind=topo:grid=2x3 true && timeout 60 srun true'",
        );

        let log = cluster.log("n1");
        assert_eq!(
            (log.matches(UNKNOWN).count(), log.contains("job 1: pass")),
            (1, prolog == "drain"),
            "{log}"
        );
        assert!(cluster.drained().is_empty() && !log.contains("Incompatible"), "{log}");
    }
}
