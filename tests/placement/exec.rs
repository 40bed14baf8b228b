//! `topobind exec`, under a shell that plays the launcher. The real ones are in `tests/frameworks`.

use std::process::Command;

use tempfile::TempDir;
use topobind_node::idset::IdSet;

use crate::common::{PROGRAM, Run, compile};

/// A shell on a node of 64 CPUs, by the test cluster's stand-in for the affinity calls.
pub struct Shell(TempDir);

impl Shell {
    pub fn new() -> Self {
        let dir = tempfile::tempdir().unwrap();
        compile(
            "crates/testkit/cluster/shim.c",
            &dir.path().join("shim.so"),
            &["-shared", "-fPIC"],
        );
        Self(dir)
    }

    /// Runs a script, in which `$T` is the command and `$MI` its option for an MI250X node.
    pub fn run(&self, script: &str) -> Run {
        let mut bash = Command::new("bash");
        bash.env_clear().env("PATH", std::env::var_os("PATH").unwrap()).current_dir(self.0.path());
        bash.env("LD_PRELOAD", self.0.path().join("shim.so")).env("CLUSTER_MASKS", self.0.path());
        bash.env("T", PROGRAM).env("MI", "--topology=mi250x").env("SLURMD_NODENAME", "n1");
        // With a command after it, bash does not replace itself with the script's last.
        Run::of(bash.args(["-c", &format!("{script}\nexit $?")]), "")
    }
}

#[track_caller]
fn lines(run: Run) -> Vec<String> {
    let run = run.exits(0);
    assert_eq!(run.stderr, "");
    run.stdout.lines().map(str::to_owned).collect()
}

/// A program that prints its GPUs and the CPUs that it really has.
const APP: &str = r#"sh -c 'echo $ROCR_VISIBLE_DEVICES $(taskset -pc $$ | cut -d: -f2)'"#;

#[test]
fn every_launchers_ranks_divide_the_node_between_them() {
    let shell = Shell::new();
    for variables in [
        "OMPI_COMM_WORLD_LOCAL_RANK=$r OMPI_COMM_WORLD_LOCAL_SIZE=4",
        "MPI_LOCALRANKID=$r MPI_LOCALNRANKS=4",
        "LOCAL_RANK=$r LOCAL_WORLD_SIZE=4",
        "LOCAL_RANK=$r LOCAL_SIZE=4",
        "MV2_COMM_WORLD_LOCAL_RANK=$r MV2_COMM_WORLD_LOCAL_SIZE=4",
        "MVP_COMM_WORLD_LOCAL_RANK=$r MVP_COMM_WORLD_LOCAL_SIZE=4",
        "PALS_LOCAL_RANKID=$r PALS_LOCAL_SIZE=4",
        "FLUX_TASK_LOCAL_ID=$r FLUX_JOB_ID=f1 FLUX_JOB_NNODES=1 FLUX_JOB_SIZE=4",
        "SLURM_LOCALID=$r SLURM_STEP_TASKS_PER_NODE='8(x2),4' SLURM_NODEID=2",
    ] {
        let run =
            shell.run(&format!("for r in 0 1 2 3; do {variables} $T exec $MI -- {APP}; done"));
        assert_eq!(lines(run), ["0,1 48-63", "2,3 16-31", "4,5 0-15", "6,7 32-47"], "{variables}");
    }
}

/// A script stands in for Flux's command.
#[test]
fn on_several_nodes_flux_is_asked_for_its_task_map() {
    let run = Shell::new().run(
        r#"printf '#!/bin/sh\n[ "$*" = "job taskmap f1" ] && echo "[[0,1,2,1],[1,1,4,1]]"' >flux
           chmod +x flux; export PATH=$PWD:$PATH FLUX_JOB_NNODES=2 FLUX_JOB_SIZE=6
           for r in 0 1 2 3; do
             FLUX_JOB_ID=f1 FLUX_TASK_RANK=$((r + 2)) FLUX_TASK_LOCAL_ID=$r $T exec $MI printenv TOPOBIND_GPUS
           done | sort
           FLUX_JOB_ID=f2 FLUX_TASK_RANK=3 FLUX_TASK_LOCAL_ID=1 $T exec $MI true"#,
    );
    let run = run.exits(2).says("cannot learn Flux's ranks on this node");
    assert_eq!(run.stdout, "0,1\n2,3\n4,5\n6,7\n");
}

#[test]
fn the_innermost_launcher_counts_whichever_it_is() {
    let (shell, mpi) = (Shell::new(), "OMPI_COMM_WORLD_LOCAL_RANK=1 OMPI_COMM_WORLD_LOCAL_SIZE=4");
    let torch = "LOCAL_RANK=0 LOCAL_WORLD_SIZE=1";
    let nested = |outer, inner| {
        let rank = format!("{inner} $T exec $MI printenv TOPOBIND_GPUS");
        lines(shell.run(&format!("{outer} bash -c '{rank}; exit'")))
    };
    assert_eq!(nested(torch, mpi), ["2,3"]);
    assert_eq!(nested(mpi, torch), ["0,1,2,3,4,5,6,7"]);
}

#[test]
fn the_pool_is_the_launchers_cpus_and_gpus_however_it_bound_the_rank() {
    let script = format!(
        "ROCR_VISIBLE_DEVICES=4,5 taskset -c 1-7,9-15 bash <<'END'
         for r in 0 1; do LOCAL_RANK=$r LOCAL_WORLD_SIZE=2 taskset -c 1$r $T exec $MI $B {APP}; done\nEND"
    );
    let shell = Shell::new();
    assert_eq!(lines(shell.run(&script)), ["4 1-7", "5 9-15"]);
    assert_eq!(lines(shell.run(&format!("B=--bind=topo:cpus=keep {script}"))), ["4 10", "5 11"]);
}

#[test]
fn ranks_that_a_wrapper_gave_their_gpus_keep_them_and_are_told_once() {
    let run = Shell::new().run(&format!(
        "for r in 0 1; do
             ROCR_VISIBLE_DEVICES=$r LOCAL_RANK=$r LOCAL_WORLD_SIZE=2 taskset -c 5$r $T exec $MI {APP}
         done"
    ));
    let run = run.exits(0).says("each rank keeps its GPUs and CPUs: a wrapper");
    assert_eq!((run.stdout.as_str(), run.stderr.lines().count()), ("0 50\n1 51\n", 1));
}

#[test]
fn a_wrapper_that_gives_each_rank_several_gpus_is_pointed_out() {
    let rank = "ROCR_VISIBLE_DEVICES=0,1 LOCAL_RANK=0 LOCAL_WORLD_SIZE=4";
    let run = Shell::new().run(&format!("{rank} $T exec $MI true; exit"));
    run.exits(0).says("the ranks divide 2 of 8 GPUs; if a wrapper gives each rank its own");
}

#[test]
fn a_wrapper_that_only_copies_the_local_rank_for_torch_is_no_launcher() {
    let run = Shell::new().run(&format!(
        "cat >wrapper <<'END'
         export LOCAL_RANK=$OMPI_COMM_WORLD_LOCAL_RANK LOCAL_WORLD_SIZE=4
         $T exec $MI {APP}; exit\nEND
         OMPI_COMM_WORLD_LOCAL_RANK=1 OMPI_COMM_WORLD_LOCAL_SIZE=4 taskset -c 0-15 bash wrapper; exit"
    ));
    assert_eq!(lines(run), ["2,3 16-31"]);
}

#[test]
fn ranks_whose_cores_cannot_be_dealt_keep_the_launchers_binding() {
    let rank = "LOCAL_RANK=0 LOCAL_WORLD_SIZE=8 taskset -c 1";
    let run =
        Shell::new().run(&format!("taskset -pc 0-3 $$ >/dev/null; {rank} $T exec $MI {APP}; exit"));
    assert!(run.exits(0).says("keep their CPUs").stdout.ends_with(" 1\n"));
}

#[test]
fn what_cannot_work_as_the_user_expects_gets_a_line() {
    let says = |ranks: u32, bind: &str, words: &str| {
        let rank = format!("LOCAL_RANK=0 LOCAL_WORLD_SIZE={ranks} WORLD_SIZE=16");
        Shell::new().run(&format!("{rank} $T exec $MI --bind {bind} true")).exits(0).says(words);
    };
    says(16, "topo:for=torch", "select the first of TOPOBIND_DEVICES");
    says(8, "topo:grid=4x4", "grid= takes a node's ranks for consecutive");
}

#[test]
fn torch_under_mpirun_gets_its_rank_in_the_job_and_a_place_to_meet() {
    let shell = Shell::new();
    let rank = |size: u32| {
        shell.run(&format!(
            "OMPI_COMM_WORLD_LOCAL_RANK=0 OMPI_COMM_WORLD_LOCAL_SIZE=2 OMPI_COMM_WORLD_RANK={} \
             OMPI_COMM_WORLD_SIZE={size} $T exec $MI --bind topo:for=torch:gpus=1:mem=keep \
             sh -c 'echo $RANK/$WORLD_SIZE $LOCAL_RANK/$LOCAL_WORLD_SIZE $MASTER_ADDR'",
            size - 2
        ))
    };
    assert_eq!(lines(rank(2)), ["0/2 0/2 127.0.0.1"]);
    assert_eq!(rank(6).says("set MASTER_ADDR and MASTER_PORT yourself").stdout, "4/6 0/2\n");

    // Without the job's size torch must stop, and not run each node as a job of its own.
    let pals = "PALS_LOCAL_RANKID=0 PALS_LOCAL_SIZE=2 $T exec $MI --bind topo:for=torch";
    shell.run(&format!("{pals} printenv WORLD_SIZE")).exits(1).says("set WORLD_SIZE yourself");
}

/// A rank under `for=torch` that prints its place and where it meets the others.
const TORCH_RANK: &str = "$T exec $MI --bind topo:for=torch:gpus=1:mem=keep \
    sh -c \"echo \\$RANK/\\$WORLD_SIZE \\$LOCAL_RANK/\\$LOCAL_WORLD_SIZE \\$MASTER_ADDR:\\$MASTER_PORT\"";

#[test]
fn each_launcher_gives_torch_the_rank_and_size_of_the_whole_job() {
    let shell = Shell::new();
    for variables in [
        "LOCAL_RANK=1 LOCAL_SIZE=2 RANK=5 WORLD_SIZE=6 CROSS_RANK=2",
        "MV2_COMM_WORLD_{LOCAL_RANK=1,LOCAL_SIZE=2,RANK=5,SIZE=6}",
        "MVP_COMM_WORLD_{LOCAL_RANK=1,LOCAL_SIZE=2,RANK=5,SIZE=6}",
        "PALS_{LOCAL_RANKID=1,LOCAL_SIZE=2,RANKID=5} PMI_SIZE=6 WORLD_SIZE=1",
        "PALS_{LOCAL_RANKID=1,LOCAL_SIZE=2} PMI_RANK=5 WORLD_SIZE=6",
    ] {
        let run = shell.run(&format!("env {variables} MASTER_ADDR=n0 MASTER_PORT=99 {TORCH_RANK}"));
        assert_eq!(lines(run), ["5/6 1/2 n0:99"], "{variables}");
    }
}

#[test]
fn deepspeed_inside_a_placed_task_counts_and_torchrun_beside_its_count_does() {
    let slurm = "SLURM_LOCALID=0 SLURM_STEP_TASKS_PER_NODE=1 SLURM_NODEID=0";
    let placed = "LOCAL_RANK=0 LOCAL_WORLD_SIZE=1 RANK=0 WORLD_SIZE=1 \
                  TOPOBIND_ADDED=RANK,LOCAL_RANK,WORLD_SIZE,LOCAL_WORLD_SIZE,MASTER_ADDR,MASTER_PORT";
    for (outer, count) in
        [("", "LOCAL_SIZE"), (placed, "LOCAL_SIZE"), ("LOCAL_SIZE=8", "LOCAL_WORLD_SIZE")]
    {
        let rank =
            format!("LOCAL_RANK=$r {count}=2 RANK=$r WORLD_SIZE=2 MASTER_ADDR=n1 MASTER_PORT=99");
        let launcher = format!("for r in 0 1; do {rank} {TORCH_RANK}; done; exit");
        let run = Shell::new().run(&format!("{slurm} {outer} bash -c '{launcher}'"));
        assert_eq!(lines(run), ["0/2 0/2 n1:99", "1/2 1/2 n1:99"], "{outer}");
    }
}

#[test]
fn rank_zero_alone_warns_of_loopback_and_only_on_several_nodes() {
    let shell = Shell::new();
    let rank = |rank: u32, size: u32, address: &str| {
        shell.run(&format!(
            "env OMPI_COMM_WORLD_{{LOCAL_RANK=0,LOCAL_SIZE=2,RANK={rank},SIZE={size}}} \
             MASTER_ADDR={address} MASTER_PORT=99 {TORCH_RANK}"
        ))
    };
    for address in ["localhost", "127.0.1.1", "::1"] {
        let run =
            rank(0, 4, address).exits(0).says("cannot serve several nodes: rank 0 runs on n1");
        assert_eq!(run.stdout, format!("0/4 0/2 {address}:99\n"));
    }
    assert_eq!(lines(rank(2, 4, "localhost")), ["2/4 0/2 localhost:99"]);
    assert_eq!(lines(rank(0, 2, "localhost")), ["0/2 0/2 localhost:99"]);
    assert_eq!(lines(rank(0, 4, "n1-ib")), ["0/4 0/2 n1-ib:99"]);
}

/// This machine's own kernel, CPUs and NUMA node 0.
#[test]
fn the_kernel_agrees_with_the_plan() {
    let own: IdSet = topobind_node::sys::placement::affinity(0).unwrap();
    let node = serde_json::json!({
        "version": 1, "numa": [{"id": 0, "cpus": own}], "gpus": [{"index": 0, "vendor": "amd", "numa": 0}],
    });
    let dir = tempfile::tempdir().unwrap();
    std::fs::write(dir.path().join("node.json"), node.to_string()).unwrap();
    let mut exec = Command::new(PROGRAM);
    exec.current_dir(dir.path()).envs([("LOCAL_RANK", "0"), ("LOCAL_WORLD_SIZE", "1")]);
    exec.args(["exec", "--topology=node.json", "--bind=topo:cores=1:mem=bind", "sh", "-c"]);
    let run = Run::of(exec.arg("cat /proc/self/status /proc/self/numa_maps"), "").exits(0);
    assert!(run.stdout.contains(&format!("Cpus_allowed_list:\t{}\n", own.first().unwrap())));
    // A container may forbid the call, and then the program runs all the same.
    let refused = run.stderr.contains("the kernel refuses mem=bind");
    assert!(refused != run.stdout.contains(" bind:0 "), "{run:?}");
}

#[test]
fn the_program_gets_its_arguments_input_and_exit_status() {
    let shell = Shell::new();
    let exec = |rest: &str| {
        shell.run(&format!("echo in | LOCAL_RANK=0 LOCAL_WORLD_SIZE=1 $T exec {rest}"))
    };
    let run = exec(r#"$MI -- sh -c 'cat; printf "[%s]" "$@"; exit 7' - --bind 'a b' ''"#).exits(7);
    assert_eq!(run.stdout, "in\n[--bind][a b][]");
    exec("$MI ./absent").exits(127).says("cannot run ./absent");
    exec("$MI /dev/null").exits(126).says("cannot run /dev/null");
    assert_eq!(
        exec("--sysroot $PWD cat").exits(0).says("not bound: the ranks see no GPU").stdout,
        "in\n"
    );
    exec("$MI --bind topo:mem=far true").exits(2).says("(values: keep, preferred, bind)");
    exec("$MI --bind topo:gpus=9 true").exits(2).says("9 GPUs are needed");
    exec("--topology - true").exits(2).says("standard input");
}

#[test]
fn without_a_sound_local_rank_nothing_runs() {
    let shell = Shell::new();
    for (variables, cause) in [
        ("", "found no local rank"),
        // A batch script is no rank.
        ("SLURM_LOCALID=0 SLURM_PROCID=0", "found no local rank"),
        ("LOCAL_RANK=x LOCAL_WORLD_SIZE=2", r#"LOCAL_RANK="x" is no number"#),
        ("LOCAL_RANK=2 LOCAL_WORLD_SIZE=2", "LOCAL_RANK=2 does not fit 2 ranks"),
        ("LOCAL_RANK=2 LOCAL_WORLD_SIZE=4000000000", "more than 65536"),
        ("SLURM_LOCALID=0 SLURM_STEP_TASKS_PER_NODE=2 SLURM_NODEID=1", "no count for node 1"),
    ] {
        assert_eq!(
            shell.run(&format!("{variables} $T exec $MI echo ran")).exits(2).says(cause).stdout,
            ""
        );
    }
}
