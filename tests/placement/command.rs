//! The `topo` and `plan` subcommands.

use std::process::Command;

use serde_json::{Value, json};
use topobind_node::topology::Topology;

use crate::common::{PROGRAM, Run, topobind};
use crate::machines::{builtin, machine, wired};

/// Runs the command with arguments that hold no blank.
#[track_caller]
pub fn run(arguments: &str) -> Run {
    topobind(arguments.split_whitespace())
}

/// The same, with a machine on standard input.
#[track_caller]
pub fn run_on(node: &Topology, arguments: &str) -> Run {
    let mut command = Command::new(PROGRAM);
    Run::of(
        command.args(arguments.split_whitespace()).args(["--topology", "-"]),
        json!(node).to_string(),
    )
}

/// The lines of the output, with single blanks between words.
fn lines(run: &Run) -> Vec<String> {
    run.stdout.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect()
}

#[track_caller]
pub fn has_lines(run: Run, expected: &[&str]) {
    let run = run.exits(0);
    for line in expected {
        assert!(lines(&run).iter().any(|it| it == line), "no {line:?} in\n{}", run.stdout);
    }
}

pub fn column(run: Run, field: &str) -> Value {
    run.exits(0).json()["tasks"]
        .as_array()
        .unwrap()
        .iter()
        .map(|task| task[field].clone())
        .collect()
}

#[test]
fn topo_shows_each_gpu_and_pair() {
    has_lines(
        run("topo --topology mi250x"),
        &[
            "8 GPUs, 4 NUMA nodes, 64 cores",
            "4 0000:d1:00.0 AMD Instinct MI250X 0 0-7,64-71 hsn2 /dev/dri/renderD132",
            "0 - 200 50 45r 45r 45r 100 90r",
            "200 XGMI x4 4",
            "90r XGMI, routed through other GPUs 6",
        ],
    );
    let partitions =
        ["64 partitions of 8 GPUs, 2 NUMA nodes, 112 cores", "8-15 64 2000 64 64 64 64 64 64"];
    has_lines(run("topo --topology mi300x-cpx"), &partitions);
    has_lines(run_on(&wired(2, |_, _| None), "topo"), &["0 - 1?", "1? not recorded 1"]);
}

#[test]
fn a_snapshot_reads_back_as_the_same_node() {
    let snapshot = run("topo --topology dgx1 --json").exits(0);
    assert_eq!(snapshot.json()["version"], 1);
    assert_eq!(serde_json::from_str::<Topology>(&snapshot.stdout).unwrap(), builtin("dgx1"));
}

#[test]
fn text_from_a_file_cannot_steer_the_terminal() {
    let node = machine(json!([]), [json!({"model": "a\u{1b}[2Jb\nc"})], Vec::new());
    assert!(!run_on(&node, "topo").stdout.contains('\u{1b}'));
}

#[test]
fn a_node_without_gpus_is_shown_but_not_planned() {
    let root = tempfile::tempdir().unwrap();
    std::fs::create_dir(root.path().join("sys")).unwrap();
    let on_it = |arguments| run(&format!("{arguments} --sysroot {}", root.path().display()));
    has_lines(on_it("topo"), &["No GPU"]);
    for arguments in ["plan -n1", "topo --format gres", "topo --format svg"] {
        on_it(arguments).exits(2).says("--topology mi250x");
    }
}

#[test]
fn gres_lines_cover_whole_sockets_unless_told_otherwise() {
    let line = |cores| {
        format!(
            "Name=gpu File=/dev/dri/renderD128 Cores={cores} Links=-1,4,1,1,1,1,2,2 Flags=amd_gpu_env"
        )
    };
    for (socket, cores) in [("", "0-63"), ("--socket numa", "48-63"), ("--socket l3", "48-55")] {
        has_lines(run(&format!("topo --topology mi250x --format gres {socket}")), &[&line(cores)]);
    }
    // The row of nvidia-smi's matrix for this GPU.
    let dgx = "Name=gpu File=/dev/nvidia5 Cores=20-39 Links=0,2,0,0,1,-1,2,1 Flags=nvidia_gpu_env";
    has_lines(run("topo --topology dgx1 --format gres"), &[dgx]);
    let any_core = dgx.replace("20-39", "0-39");
    has_lines(run("topo --topology dgx1 --format gres --socket node"), &[&any_core]);
}

/// Two sockets whose CPUs Linux numbers alternately, as on many Dell servers, with two threads a core.
fn interleaved() -> Topology {
    let snapshot = json!({
        "version": 1,
        "numa": [{"id": 0, "cpus": "0,2,4,6", "socket": 0}, {"id": 1, "cpus": "1,3,5,7", "socket": 1}],
        "cores": ["0,4", "1,5", "2,6", "3,7"],
        "gpus": [
            {"index": 0, "vendor": "nvidia", "numa": 1, "device": "/dev/nvidia1"},
            {"index": 1, "vendor": "nvidia", "numa": 0, "device": "/dev/nvidia0"},
        ],
    });
    serde_json::from_value(snapshot).unwrap()
}

#[test]
fn cores_are_counted_as_slurm_counts_them() {
    let first = "Name=gpu File=/dev/nvidia1 Cores=2-3 Links=-1,0 Flags=nvidia_gpu_env";
    has_lines(run_on(&interleaved(), "topo --format gres"), &[first]);
    assert_eq!(
        column(run_on(&interleaved(), "plan -n2 -c2 --json"), "cpus"),
        json!(["0,2,4,6", "1,3,5,7"])
    );
}

#[test]
fn gres_lines_never_guess() {
    let with = |gpu: Value| run_on(&machine(json!([]), [gpu], Vec::new()), "topo --format gres");
    with(json!({})).exits(2).says("GPU 0 has no known device file");
    with(json!({"device": "/dev/a Count=9"})).exits(2).says("no plain absolute path");
    with(json!({"device": "/dev/nvidia-caps/nvidia-cap21", "uuid": "MIG-1"}))
        .exits(2)
        .says("AutoDetect=nvml");
    let bare = with(json!({"device": "/dev/dri/renderD128"})).says("Cores= is left out");
    has_lines(bare, &["Name=gpu File=/dev/dri/renderD128 Links=-1 Flags=amd_gpu_env"]);
}

#[test]
fn a_plan_stands_beside_index_order() {
    has_lines(
        run("plan --topology dgx1 -n4 -c10"),
        &[
            "Rank GPUs CPUs Slowest link CPU distance | Index order Slowest link CPU distance",
            "0 0,3 0-9,40-49 50 GB/s 0.0 | 0,1 25 GB/s 0.0",
            "Slowest link in any task: 50 GB/s; in index order 25.",
        ],
    );
    has_lines(
        run("plan --topology mi250x -n8 -c8 --bind topo:view=all"),
        &[
            "Mean CPU distance: 0.0; in index order 1.5.",
            "Every task has ROCR_VISIBLE_DEVICES=4,5,2,3,6,7,0,1.",
        ],
    );
    has_lines(
        run("plan --topology mi250x -n2 -c4 --gpus 0,1"),
        &["GPUs remote from all CPUs of their task: 0,1."],
    );
}

#[test]
fn the_json_has_each_tasks_gpus_cpus_and_environment() {
    let plan = run(
        "plan --topology mi250x --task-cpus 0-15 --task-cpus 0xffff0000 --bind topo:gpus=2 --json",
    )
    .exits(0)
    .json();
    assert_eq!(
        (&plan["version"], &plan["optimal"], &plan["simulated"]),
        (&json!(1), &json!(true), &json!(false))
    );
    let task = &plan["tasks"][1];
    assert_eq!(
        [&task["rank"], &task["gpus"], &task["cpus"]],
        [&json!(1), &json!([2, 3]), &json!("16-31")]
    );
    assert_eq!(task["env"]["ROCR_VISIBLE_DEVICES"], "2,3");
    assert_eq!(task["env"].get("CUDA_VISIBLE_DEVICES"), Some(&Value::Null));
    assert_eq!(plan["index_order"][0]["cpu_distance"], 2.0);
}

#[test]
fn the_options_narrow_the_choice() {
    let gpus = |options| column(run(&format!("plan --topology mi250x --json {options}")), "gpus");
    assert_eq!(gpus("-n1 --bind topo:gpus=2 --gpus 0,2,4,5"), json!([[4, 5]]));
    assert_eq!(gpus("-n1 --bind topo:gpus=2 --gpus 0,2,4,5 --require 2"), json!([[2, 4]]));
    assert_eq!(gpus("--bind topo:gpus=1 --task-cpus 40 9"), json!([[7], [5]]));
    let near = run("plan --topology mi250x -n4 --bind topo:cpus=near --json");
    assert_eq!(column(near, "cpus")[0], "48-63,112-127");
}

#[test]
fn bad_options_are_refused_with_the_cause() {
    for (options, cause) in [
        ("", "--ntasks"),
        ("-n0", "0 is not in 1..="),
        ("-n70000", "more than the limit of 65536"),
        ("-n4 --bind topo:gpu=2", "(keys: gpus, view,"),
        (
            "-n3 --bind topo:gpus=3",
            "9 GPUs are needed on this node (3 x 3 a task), but the step has 8",
        ),
        ("-n1 --gpus 0-9", "there is no GPU 8"),
        ("-n1 --gpus 0-x", "expected a list"),
        ("-n1 --gpus 0 --require 1", "GPU 1 is required"),
        ("-n8 -c9", "72 cores are needed (8 x 9 a task), but the node has 64"),
        ("-n3 --task-cpus 0", "3 tasks and 1 lists"),
        ("-n1 -c1 --task-cpus 0", "cannot be used with"),
        ("--map=", "the layout is unknown"),
        ("--map (vector,(0,1", "column 13"),
        ("--map (vector,(0,100000,100))", "at most 1048576"),
        ("--map (vector,(0,1,1),(1,1,5)) --bind topo:gpus=2", "node 1: 10 GPUs are needed"),
        ("--map (vector,(0,1,1)) --format svg", "draws one node"),
    ] {
        assert_eq!(
            run(&format!("plan --topology mi250x {options}")).exits(2).says(cause).stdout,
            ""
        );
    }
    run("topo --topology mi250x --socket l3").exits(2).says("--format gres");
    run("plan --topology - --map -").exits(2).says("only one of");
}

#[test]
fn a_map_plans_every_node() {
    let cyclic = "plan --topology mi250x -n8 -c16 --map (vector,(0,2,1))";
    assert_eq!(column(run(&format!("{cyclic} --json")), "node"), json!([0, 1, 0, 1, 0, 1, 0, 1]));
    assert_eq!(column(run(&format!("{cyclic} --json")), "rank"), json!([0, 1, 2, 3, 4, 5, 6, 7]));
    has_lines(
        run(cyclic),
        &["1 1 4,5 0-15,64-79 200 GB/s 0.5", "6 0 0,1 48-63,112-127 200 GB/s 0.5"],
    );

    let mut piped = Command::new(PROGRAM);
    piped.args("plan --topology dgx1 --json --map - --task-cpus 20 0 0".split(' '));
    let uneven = Run::of(&mut piped, "\u{feff}(vector,(0,1,2),(1,1,1))\r\n");
    assert_eq!(
        column(uneven, "gpus"),
        json!([[4, 5, 6, 7], [0, 1, 2, 3], [0, 1, 2, 3, 4, 5, 6, 7]])
    );
}

#[test]
fn nodes_with_the_same_count_differ_by_who_is_whose_neighbour() {
    let node = wired(3, |a, b| Some(if (a, b) == (1, 2) { 200.0 } else { 50.0 }));
    // Ranks 0 and 2 on one node, 1 and 5 on the next, 3 and 4 on the last.
    let plan = run_on(
        &node,
        "plan --json --bind topo:gpus=1 --map (vector,(0,2,1),(0,1,1),(2,1,2),(1,1,1))",
    );
    assert_eq!(column(plan, "gpus"), json!([[0], [0], [1], [1], [2], [1]]));
}

#[test]
fn a_link_found_weak_is_avoided_until_it_is_found_well() {
    let state = tempfile::tempdir().unwrap();
    let on_node = |arguments| {
        run(&format!("{arguments} --topology mi250x --state {}", state.path().display()))
    };
    let pair = "plan -n1 -c16 --bind topo:gpus=2 --json";
    on_node("check --backend sim --fault slow:4-5:0.3".to_owned());
    assert_eq!(column(on_node(pair.to_owned()), "gpus"), json!([[4, 5]]));

    let drill =
        on_node(format!("{pair} --backend sim")).says("the link of GPU 4 and GPU 5 is weak");
    assert_eq!(drill.json()["simulated"], true);
    assert_eq!(column(drill, "gpus"), json!([[0, 1]]));
    assert!(on_node("plan -n1 --backend sim".to_owned()).stdout.contains("simulated"));

    on_node("check --backend sim".to_owned()).exits(0);
    assert_eq!(column(on_node(format!("{pair} --backend sim")), "gpus"), json!([[4, 5]]));
}
