//! Cores, memory and adapters under real Slurm: through the plugin, and through `topobind exec`.

use topobind_node::idset::IdSet;

use crate::cluster::{Setup, Task, column, plugin_lines};
use crate::common::Run;
use crate::{ROCR, gpus, mi250x};

/// LUMI holds back the first core of each L3 cache.
const RESERVED: &str = "NodeName=DEFAULT CpuSpecList=0,8,16,24,32,40,48,56";
/// LUMI's published `mask_cpu` list, by GPU.
const LUMI_MASKS: &str =
    "fe000000000000,fe00000000000000,fe0000,fe000000,fe,fe00,fe00000000,fe0000000000";

/// The cluster's nodes have 64 cores and four NUMA nodes, but the kernel under them may have one.
const EXEC: &str = "topobind exec --topology mi250x";

#[track_caller]
fn are_within_lumis_masks(run: &Run, cores: usize) {
    let masks: Vec<IdSet> = LUMI_MASKS.split(',').map(|it| IdSet::from_mask(it).unwrap()).collect();
    let tasks = Task::all(run);
    let gpu = |task: &Task| task.var(ROCR).unwrap().parse::<u32>().unwrap();
    assert_eq!(tasks.iter().map(gpu).collect::<IdSet>().len(), 8, "{run:?}");
    for task in &tasks {
        assert!(task.cpus.is_subset(&masks[gpu(task) as usize]), "{task:?}");
        assert_eq!(task.cpus.len(), cores, "{task:?}");
        assert_eq!(task.var("TOPOBIND_CPUS"), Some(task.cpus.to_string().as_str()));
        let listed = task.var("SLURM_CPU_BIND_LIST").unwrap().split(',').nth(task.rank).unwrap();
        assert_eq!(IdSet::from_mask(listed).unwrap(), task.cpus);
    }
    assert!(!run.stdout.contains("topobind: "), "{run:?}");
}

#[test]
fn on_lumi_six_cores_keep_each_rank_inside_its_gpus_l3_cache() {
    let cluster = mi250x().conf(RESERVED).start();
    let job = |step: &str| cluster.batch("--exclusive --gpus-per-node=8", step);
    are_within_lumis_masks(&job("srun -n8 --gpu-bind=topo:cores=6 ./probe"), 6);
    are_within_lumis_masks(&job("srun -n8 --gpu-bind=topo:cores=auto ./probe"), 7);
}

#[test]
fn exec_does_the_same_where_the_site_has_no_plugin() {
    let cluster = Setup::plugstack("").conf(RESERVED).start();
    let job = |step: &str| cluster.batch("--exclusive --gpus-per-node=8", step);
    are_within_lumis_masks(&job(&format!("srun -n8 {EXEC} --bind topo:cores=6 ./probe")), 6);

    // With its CPUs kept, each rank takes the GPU beside them, as under the plugin.
    let kept = Task::all(&job(&format!("srun -n8 -c7 {EXEC} --bind topo:cpus=keep ./probe")));
    assert_eq!(column(&kept, ROCR), "4 5 2 3 6 7 0 1");
    assert_eq!(column(&kept, "CUDA_VISIBLE_DEVICES"), ["-"; 8].join(" "));

    let script = job(&format!("{EXEC} true; echo status $?")).stdout;
    assert!(script.contains("found no local rank") && script.contains("status 2"), "{script}");

    let step = "srun -Q --exclusive -n2 -c7 --gpus-per-task=1";
    let [stock, placed] = ["", EXEC].map(|exec| cluster.sh(&format!("{step} {exec} ./probe")));
    let parts =
        |run| Vec::from_iter(Task::all(run).into_iter().map(|it| (it.env[ROCR].clone(), it.cpus)));
    assert_eq!(parts(&placed), parts(&stock));
    assert!(matches!(plugin_lines(&placed)[..], [line] if line.contains("are divided already")));
}

#[test]
fn on_dgx_h100_eight_mpi_ranks_get_the_eight_adapters_on_their_gpus_switches() {
    let cluster = Setup::plugin("topology=dgx-h100").start();
    let task = "sh -c 'echo gpu $CUDA_VISIBLE_DEVICES $UCX_NET_DEVICES'";
    let ranks = |environment: &str| {
        let step = format!("{environment} srun -n8 --gpu-bind=topo:for=mpi {task} | sort");
        let output = cluster.batch("--exclusive --gpus-per-node=8", &step).stdout;
        Vec::from_iter(
            output
                .lines()
                .filter_map(|line| line.strip_prefix("gpu ")?.split(',').next())
                .map(str::to_owned),
        )
    };
    let beside = [0, 3, 4, 5, 6, 9, 10, 11].iter().enumerate();
    assert_eq!(ranks(""), Vec::from_iter(beside.map(|(gpu, nic)| format!("{gpu} mlx5_{nic}:1"))));
    // The site's list is what to choose from.
    let by_socket = (0..8).map(|gpu| format!("{gpu} mlx5_{}:1", if gpu < 4 { 3 } else { 9 }));
    assert_eq!(ranks("UCX_NET_DEVICES=mlx5_3:1,mlx5_9:1"), Vec::from_iter(by_socket));
}

#[test]
fn what_the_node_cannot_give_is_one_line_and_the_job_runs() {
    let cluster = mi250x().start();
    let step = "srun -Q --exclusive -n8 -c8 --gpus=8";
    let one_line = |environment: &str, keys: &str, text: &str| {
        let run = cluster.sh(&format!("{environment} {step} --gpu-bind=topo:{keys} ./probe"));
        assert!(matches!(plugin_lines(&run)[..], [line] if line.contains(text)), "{run:?}");
        assert_eq!(gpus(&Task::all(&run.exits(0))), "4 5 2 3 6 7 0 1");
    };
    one_line("", "cores=9", "each task gets 8 of the 9 cores asked for");
    one_line("FI_CXI_DEVICE_NAME=cxi9", "nic=near", "FI_CXI_DEVICE_NAME names no port");
    if !std::path::Path::new("/sys/devices/system/node/node3").exists() {
        one_line("", "mem=bind", "memory");
    }
    let refused = cluster.sh(&format!("{step} --gpu-bind=topo:mem=near true"));
    assert_ne!(refused.says("(values: keep, preferred, bind)").code, Some(0));
}

#[test]
fn show_passes_placed_ranks_and_catches_a_leftover_wrapper_and_a_shared_core() {
    let cluster = mi250x().start();
    let show = |options: &str, wrapper: &str| {
        let show = "topobind show --topology mi250x --wait 150";
        cluster.sh(&format!("srun -Q --exclusive --gpus=8 {options} sh -c '{wrapper} exec {show}'"))
    };
    let count = |run: &Run, text| run.stdout.lines().filter(|line| line.contains(text)).count();
    let placed = "-n8 -c8 --gpu-bind=topo:nic=near";
    assert_eq!(count(&show(placed, "").exits(0), "; ok"), 8);

    let wrapped = show(placed, "ROCR_VISIBLE_DEVICES=$SLURM_LOCALID").exits(1);
    // Ranks 2 and 3 have GPUs 2 and 3 either way.
    assert_eq!((count(&wrapped, "a wrapper has changed"), count(&wrapped, "is remote")), (6, 6));
    let crowded = show("-n2 -c32 --cpu-bind=map_cpu:0,0 --gpu-bind=topo:gpus=1", "").exits(1);
    assert_eq!(count(&crowded, "shares cores with local rank"), 2);
}
