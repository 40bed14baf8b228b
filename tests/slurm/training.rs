//! Training jobs on real Slurm: layouts along its switches, `for=torchrun`, threads and `show`.

use crate::cluster::{
    Cluster, Setup, Task, column, fault_lines, plugin_line, plugin_lines, release,
};
use crate::{common, mi250x};

const JOB: &str = "salloc -Q -N4 --exclusive --gpus-per-node=8";
const TREE: &str =
    "SwitchName=a Nodes=n1,n3\nSwitchName=b Nodes=n2,n4\nSwitchName=top Switches=a,b";
const BLOCKS: &str = "BlockName=a Nodes=n1,n3\nBlockName=b Nodes=n2,n4\nBlockSizes=2,4";

fn under(plugin: &str, setup: Setup, topology: &str) -> Cluster {
    setup
        .nodes(4)
        .conf(&format!("TopologyPlugin=topology/{plugin}"))
        .env("TOPOLOGY", topology)
        .start()
}

fn hosts(tasks: &[Task]) -> String {
    column(tasks, "SLURMD_NODENAME")
}

/// `n1` and `n3` are near each other, and so are the other two. `file` says so to `map order`.
#[track_caller]
fn stages_stay_together(cluster: &Cluster, job: &str, file: &str) {
    let tasks = cluster.tasks(&format!(
        "{job} srun -n8 --gpu-bind=topo:for=torch:gpus=1:mem=keep:tp=2:pp=2 ./probe"
    ));
    assert_eq!(hosts(&tasks), "n1 n1 n3 n3 n2 n2 n4 n4");
    assert_eq!(column(&tasks, "NODE_RANK"), "0 0 1 1 2 2 3 3");
    let order = format!(
        "topobind map order --tp 2 --pp 2 -n8 --hosts n[1-4] --format hostfile {file} | xargs"
    );
    assert_eq!(cluster.sh(&order).exits(0).stdout.trim(), hosts(&tasks));

    let agents =
        cluster.tasks(&format!("{job} srun --gpu-bind=topo:for=torchrun:tp=8:pp=2 ./probe"));
    assert_eq!(
        (hosts(&agents), column(&agents, "PET_NODE_RANK")),
        ("n1 n3 n2 n4".into(), "0 1 2 3".into())
    );

    // Slurm 26.05 follows the switches itself, but with rows, which cut the heavy dimension.
    let tasks =
        cluster.tasks(&format!("{job} srun -n16 --gpu-bind=topo:grid=4x4:traffic=9x1 ./probe"));
    assert_eq!(hosts(&tasks), ["n1 n3 n2 n4"; 4].join(" "));
}

#[test]
fn the_layout_follows_a_tree() {
    let cluster = under("tree", mi250x(), TREE);
    stages_stay_together(&cluster, JOB, "--switches topology.conf");
    stages_stay_together(&cluster, JOB, "--switches <(scontrol show topology)");
}

#[test]
fn the_layout_follows_blocks_and_those_are_nvlink_domains_in_a_rack() {
    if release() < 2311 {
        return common::not_in_this_slurm("topology/block");
    }
    let cluster = under("block", mi250x(), BLOCKS);
    stages_stay_together(&cluster, JOB, "--switches topology.conf");
    stages_stay_together(&cluster, JOB, "--switches <(scontrol show topology)");

    drop(cluster);
    let gres = "Name=gpu File=@DEV@/renderD[128-131]";
    let rack = Setup::plugin("topology=gb200-4").gres(gres).env("NODE_GRES", "gpu:4");
    let cluster = under("block", rack, BLOCKS);
    for (degree, lines) in [(8, 0), (16, 1)] {
        let step = format!(
            "salloc -Q -N4 --exclusive --gpus-per-node=4 srun -n16 --gpu-bind=topo:tp={degree}:cpus=keep"
        );
        let run = cluster.sh(&format!("{step} ./probe")).exits(0);
        assert_eq!(Task::all(&run)[4].var("SLURMD_NODENAME"), Some("n3"));
        assert_eq!(run.stderr.matches("share an NVLink domain").count(), lines, "{}", run.stderr);
    }
}

#[test]
fn the_layout_follows_the_partitions_topology_in_topology_yaml() {
    if release() < 2505 {
        return common::not_in_this_slurm("topology.yaml");
    }
    let yaml = "- topology: plain\n  cluster_default: true\n  flat: true\n- topology: racks\n  block:\n    \
                block_sizes: [2, 4]\n    blocks:\n    - block: a\n      nodes: n1,n3\n    - block: b\n      nodes: n2,n4\n\
                - topology: fabric\n  tree:\n    switches:\n    - switch: a\n      nodes: n1,n3\n    \
                - switch: b\n      nodes: n2,n4\n    - switch: top\n      children: a,b";
    let partitions =
        ["racks", "fabric"].map(|it| format!("PartitionName={it} Nodes=ALL Topology={it}"));
    let prepare =
        format!("echo '{yaml}' >topology.yaml; echo '{}' >>slurm.conf", partitions.join("\n"));
    let cluster = mi250x().nodes(4).env("PREPARE", prepare).start();
    for name in ["racks", "fabric"] {
        let file = format!("--switches topology.yaml --topology-name {name}");
        stages_stay_together(&cluster, &format!("{JOB} -p {name}"), &file);
        let order = |file: &str| {
            cluster
                .sh(&format!("topobind map order --grid 4 --hosts n[1-4] {file}"))
                .exits(0)
                .stdout
        };
        assert_eq!(
            order(&file.replace("topology.yaml", "<(scontrol show topoconf)")),
            order(&file)
        );
    }
    assert_eq!(
        hosts(&cluster.tasks(&format!("{JOB} srun -n4 --gpu-bind=topo:pp=2 ./probe"))),
        "n1 n2 n3 n4"
    );
}

#[test]
fn a_topology_that_cannot_be_learnt_leaves_a_layout_by_nodes_and_one_line() {
    let cluster = under("tree", mi250x(), TREE);
    // srun takes the scontrol of its own prefix.
    let script = "mkdir -p own/bin; cp $(command -v srun) own/bin
        printf '#!/bin/sh\\n[ \"$2\" != topology ] || exec sleep 60\\nexec %s \"$@\"\\n' $(command -v scontrol) >own/bin/scontrol
        chmod +x own/bin/scontrol";
    cluster.sh(script).exits(0);
    let run = cluster
        .sh(&format!("{JOB} own/bin/srun -n16 --gpu-bind=topo:grid=4x4:traffic=9x1 ./probe"))
        .exits(0);
    assert_eq!(hosts(&Task::all(&run)), ["n1 n2 n3 n4"; 4].join(" "));
    assert!(
        matches!(fault_lines(&run)[..], [line] if line.contains("not laid out along the switches")),
        "{run:?}"
    );
}

#[test]
fn degrees_are_refused_or_remarked_on_once() {
    let cluster = mi250x().nodes(4).start();
    let torch = "--gpu-bind=topo:for=torch:gpus=1:mem=keep";
    for (script, status, words) in [
        (
            format!("{JOB} srun -n12 {torch}:tp=8"),
            1,
            Some("tp=8 needs a multiple of 8 ranks, but the job has 12"),
        ),
        (format!("srun -N4 --gpus-per-node=8 {torch}:pp=3"), 1, Some("but the job has 4")),
        (
            format!("{JOB} srun --gpu-bind=topo:for=torchrun:tp=8:pp=3"),
            1,
            Some("but the job has 32"),
        ),
        (
            "salloc -Q -N2 --gres=gpu:3 srun --gpu-bind=topo:for=torchrun:tp=4".to_owned(),
            1,
            Some("but the job has 6"),
        ),
        (format!("{JOB} srun {torch}:tp=8"), 1, Some("but the job has 4")),
        (format!("{JOB} -n32 {torch}:pp=3 srun"), 0, Some("the job's degrees are left out")),
        (format!("{JOB} srun -n8 --gpu-bind=topo:for=torchrun:tp=8"), 0, None),
        (format!("PET_NPROC_PER_NODE=6 {JOB} srun --gpu-bind=topo:for=torchrun:tp=3"), 0, None),
        (
            format!("PET_NPROC_PER_NODE=4 {JOB} srun --gpu-bind=topo:for=torchrun:tp=8"),
            0,
            Some("span nodes"),
        ),
        (format!("{JOB} srun -n32 {torch}:tp=16"), 0, Some("tensor groups of tp=16 span nodes")),
        (format!("{JOB} srun -n32 -m cyclic {torch}:tp=8"), 0, Some("not consecutive")),
        (format!("{JOB} srun -n32 {torch}:tp=8:pp=2"), 0, None),
        (format!("srun -N4 -n32 -c8 --gpus-per-node=8 {torch}:tp=8:pp=2"), 0, None),
        (format!("{JOB} -n32 {torch}:tp=8 srun -N1 -n1"), 0, None),
    ] {
        let run =
            cluster.sh(&format!("{script} true")).exits(status).says(words.unwrap_or_default());
        assert_eq!(fault_lines(&run).len(), words.iter().count(), "{script}: {}", run.stderr);
        cluster.await_idle();
    }
}

#[test]
fn a_refusal_that_comes_late_leaves_the_job_its_nodes() {
    let cluster = mi250x().nodes(2).start();
    cluster
        .write("steps", "srun -c8 --gpu-bind=topo:tp=7 touch ran && exit 9; timeout 60 srun true");
    let run = cluster.sh("salloc -Q -N2 --exclusive --gpus-per-node=8 bash steps").exits(0);
    assert!(
        matches!(plugin_lines(&run)[..], [line] if line.contains("a multiple of 7")),
        "{run:?}"
    );
    assert!(!cluster.dir().join("ran").exists());
}

#[test]
fn without_a_task_count_a_step_has_the_tasks_that_it_has_without_a_layout() {
    let cluster = under("tree", mi250x(), TREE);
    for (job, step, is_laid_out) in
        [("-c64", "", true), ("", "-c64", true), ("", "-c32", false), ("-c8", "-c8", false)]
    {
        let run = |keys| {
            cluster
                .sh(&format!("{JOB} {job} srun {step} --gpu-bind=topo:for=torchrun{keys} ./probe"))
                .exits(0)
        };
        let (ours, plain) = (run(":tp=8:pp=2"), Task::all(&run("")));
        assert_eq!(Task::all(&ours).len(), plain.len(), "{job} {step}");
        assert!(
            !is_laid_out || hosts(&Task::all(&ours)) == "n1 n3 n2 n4",
            "{job} {step}: {ours:?}"
        );
        assert_eq!(ours.stderr.contains("give -n"), !is_laid_out, "{job} {step}: {}", ours.stderr);
    }
}

#[test]
fn a_scripts_own_node_rank_and_a_standalone_torchrun_are_left_alone() {
    let cluster = Setup::plugin("topology=mi250x default=topo:for=torch:mem=keep").nodes(2).start();
    let torch = "--gpu-bind=topo:for=torch:mem=keep";
    for (step, name, expected) in [
        (format!("-N1 {torch} ./probe"), "NODE_RANK", "5"),
        ("-N2 ./probe".to_owned(), "NODE_RANK", "5 5"),
        (format!("-N2 {torch} ./probe"), "NODE_RANK", "0 1"),
        ("-N2 --gpu-bind=topo:for=torchrun ./probe --standalone".to_owned(), "PET_NNODES", "- -"),
        (
            "-n2 -N1 --gpu-bind=topo:for=torchrun:view=all ./probe".to_owned(),
            "TOPOBIND_DEVICES",
            "0 0",
        ),
    ] {
        let run = cluster.sh(&format!("NODE_RANK=5 srun -c8 --gpus-per-node=2 {step}")).exits(0);
        assert_eq!(column(&Task::all(&run), name), expected, "{step}");
    }
}

#[test]
fn torchrun_gets_the_whole_step_and_what_the_user_set_stays() {
    let cluster = mi250x().nodes(2).start();
    let step = "salloc -Q -N2 --exclusive --gpus-per-node=8 srun";
    let exec = "topobind exec --topology mi250x --bind ";
    for way in ["--gpu-bind=", exec] {
        let tasks = cluster.tasks(&format!("{step} {way}topo:for=torchrun:omp=threads ./probe"));
        let names = [
            "PET_NNODES",
            "PET_NPROC_PER_NODE",
            "PET_NODE_RANK",
            "PET_MASTER_ADDR",
            "RANK",
            "OMP_NUM_THREADS",
        ];
        assert_eq!(
            names.map(|name| column(&tasks, name)),
            ["2 2", "8 8", "0 1", "127.0.0.1 127.0.0.1", "- -", "8 8"]
        );
        assert!(tasks.iter().all(|it| it.cpus.len() == 64
            && it.env["PET_MASTER_PORT"] == tasks[0].env["PET_MASTER_PORT"]));

        let own = "PET_NPROC_PER_NODE=2 MASTER_ADDR=mine PET_MASTER_PORT=7 PET_NODE_RANK=9 OMP_NUM_THREADS=3";
        let tasks =
            cluster.tasks(&format!("{own} {step} {way}topo:for=torchrun:omp=threads ./probe"));
        assert_eq!(
            names.map(|name| column(&tasks, name)),
            ["2 2", "2 2", "0 1", "mine mine", "- -", "3 3"]
        );
        assert_eq!(column(&tasks, "PET_MASTER_PORT"), "7 7");
    }
    cluster.set_plugstack(&plugin_line("topology=mi250x for=torchrun"));
    let run = cluster.sh("srun --gpus=1 --gpu-bind=topo ./probe").exits(0).says("each job's own");
    assert_eq!(column(&Task::all(&run), "PET_NNODES"), "-");
}

#[test]
fn a_task_has_its_count_of_cores_unbound_too_and_a_nested_step_gets_its_own() {
    let cluster = mi250x().start();
    let outer = "salloc -Q --exclusive --gpus=8 srun -n1 --gpu-bind=topo:cores=6:omp=threads";
    let inner = "srun --overlap -n1 --gpu-bind=topo:cores=2:omp=threads ./probe";
    for (between, threads) in [("", "2"), ("env OMP_NUM_THREADS=5", "5")] {
        let tasks = cluster.tasks(&format!("{outer} {between} {inner}"));
        assert_eq!(
            [column(&tasks, "TOPOBIND_CORES"), column(&tasks, "OMP_NUM_THREADS")],
            ["2", threads]
        );
    }
    cluster.set_plugstack(&plugin_line("topology=/nowhere"));
    let run = cluster
        .sh("srun -n2 -c4 --gpus=2 --gpu-bind=topo:omp=threads ./probe")
        .exits(0)
        .says("not bound");
    assert_eq!(
        ["TOPOBIND_CORES", "OMP_NUM_THREADS"].map(|it| column(&Task::all(&run), it)),
        ["4 4"; 2]
    );
}

#[test]
fn a_site_default_leaves_a_clean_container_to_slurm() {
    let cluster = Setup::plugin("topology=mi250x default=topo").start();
    cluster.sh("cp probe apptainer; cp probe podman").exits(0);
    for (command, is_placed) in [
        ("apptainer exec --nv a.sif", true),
        ("apptainer exec --containall a.sif", false),
        ("apptainer exec -Ce a.sif", false),
        ("apptainer exec --overlay b.img --nv -e a.sif", false),
        ("apptainer exec -B/home a.sif gmx -deffnm -e", true),
        ("apptainer exec -eB /data a.sif", false),
        ("apptainer exec --cleanenv=1 a.sif", false),
        ("apptainer run --nv a.sif --lr 3 -e 10", true),
        ("podman run a", false),
    ] {
        let run = cluster.sh(&format!("srun -n2 --gpus-per-task=1 ./{command}")).exits(0);
        assert_eq!(
            (Task::all(&run)[1].var("TOPOBIND_GPUS").is_some(), plugin_lines(&run).len()),
            (is_placed, 0)
        );
    }
}

#[test]
fn show_judges_a_job_with_and_without_the_plugin() {
    let cluster = mi250x().start();
    let job = "salloc -Q --exclusive --gpus=8 srun";
    let by_rank = "sh -c 'ROCR_VISIBLE_DEVICES=$((SLURM_LOCALID + 4)) exec \"$@\"' -";
    for (start, machine, expected) in [
        (format!("{job} -n8 -c8"), "mi250x", "first-gpu"),
        (format!("{job} -n8 --gpu-bind=topo:for=torch:mem=keep"), "mi250x", ""),
        (format!("{job} -n8 --gpu-bind=topo:cores=1"), "mi250x", ""),
        (
            format!("{job} -n2 -c8 env -u CUDA_VISIBLE_DEVICES -u GPU_DEVICE_ORDINAL {by_rank}"),
            "mi250x",
            "idle-gpu",
        ),
        ("srun -n1 --gpus=1 --gpu-bind=topo".to_owned(), "mi250x", "one-core"),
        (
            format!("{job} -n1 --gpu-bind=topo env ROCR_VISIBLE_DEVICES=4,5,0,1,2,3,6"),
            "mi250x",
            "wrapper",
        ),
        (format!("{job} -n8 --gpu-bind=topo:for=torch:mem=keep"), "gh200-4", "numbering"),
    ] {
        let run =
            cluster.sh(&format!("{start} topobind show --topology {machine} --wait 150 --json"));
        let reports =
            run.stdout.lines().map(|it| serde_json::from_str::<serde_json::Value>(it).unwrap());
        let problems =
            Vec::from_iter(reports.flat_map(|it| it["problems"].as_array().unwrap().clone()));
        let has = |kind: &str| problems.iter().any(|problem| problem["kind"] == kind);
        assert!(
            if expected.is_empty() { problems.is_empty() } else { has(expected) },
            "{start}: {run:?}"
        );
        assert_eq!(
            (has("wrapper"), run.code == Some(0)),
            (expected == "wrapper", expected.is_empty()),
            "{run:?}"
        );
    }
    cluster.set_plugstack(&plugin_line("topology=mi250x default=topo"));
    let run = cluster.sh(&format!("{job} -n8 -c8 topobind show --topology mi250x --wait 150"));
    assert_eq!(run.stdout.matches("8 ranks would all take GPU 4").count(), 8, "{run:?}");
}
