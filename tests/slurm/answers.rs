//! A request that is not met gets one line, with the cause and the cure.

use crate::cluster::{Setup, Task, cgroups_or_skip, column, plugin_line, plugin_lines};
use crate::common::{Run, not_in_this_slurm, topobind};
use crate::{IN_ORDER, ROCR, gpus, mi250x, plain_gres};

#[track_caller]
fn only_line(run: &Run) -> &str {
    assert_eq!(plugin_lines(run).len(), 1, "{}", run.stderr);
    plugin_lines(run)[0]
}

#[test]
fn remote_tasks_get_one_line_and_the_cure_in_it_works() {
    let cluster = mi250x().gres(&plain_gres(IN_ORDER)).start();
    let step = "srun --exclusive -n4 -c16";
    let run = cluster.sh(&format!("{step} --gpus-per-task=1 --gpu-bind=topo ./probe")).exits(0);
    assert_eq!(column(&Task::all(&run), "SLURM_STEP_GPUS"), ["0,1,2,3"; 4].join(" "));
    let cure = "--gpus-per-node=8 with --gpu-bind=topo:gpus=1";
    let line = only_line(&run);
    assert!(line.contains("2 of 4 tasks are remote") && line.contains(cure), "{line}");

    let cured = cluster.sh(&format!("{step} {} ./probe", cure.replace("with ", ""))).exits(0);
    assert_eq!(cured.stderr, "");
    // GPUs 4-5, 2-3, 6-7 and 0-1 are those of NUMA nodes 0 to 3.
    let cards: Vec<u32> =
        gpus(&Task::all(&cured)).split(' ').map(|gpu| gpu.parse::<u32>().unwrap() / 2).collect();
    assert_eq!(cards, [2, 1, 3, 0]);
}

#[test]
fn advice_comes_from_the_first_node_and_a_fault_from_each_node_that_has_it() {
    let cluster = mi250x().nodes(3).gres(&plain_gres(IN_ORDER)).start();
    let speakers_in = |job: &str, step: &str, words: &str| {
        let run = cluster.sh(&format!("{job} srun -Q {step}")).exits(0);
        assert!(plugin_lines(&run).iter().all(|line| line.contains(words)), "{}", run.stderr);
        let mut nodes: Vec<&str> =
            plugin_lines(&run).iter().map(|line| line.split(": ").nth(2).unwrap()).collect();
        nodes.sort_unstable();
        nodes.join(" ")
    };
    let speakers = |step: &str, words: &str| speakers_in("", step, words);
    let step = "--exclusive -N3 -n12 -c16 --gpus-per-task=1 --gpu-bind=topo true";
    assert_eq!(speakers(step, "remote"), "n1");

    // CPU 0 lies beside GPU 4, which only the first component has. Each has a request of its own.
    let part = |node, gpus| {
        format!("-w {node} -n1 -c64 --cpu-bind=map_cpu:0 --gpus={gpus} --gpu-bind=topo:gpus=1 true")
    };
    assert_eq!(speakers(&format!("{} : {}", part("n1", 8), part("n2", 1)), "remote"), "n2");

    // Only the nodes with three tasks lack cores, and the first of them says so.
    let uneven = "-n7 -m arbitrary -w n1,n2,n2,n2,n3,n3,n3 --gpu-bind=topo:cores=30 true";
    assert_eq!(speakers_in("salloc -Q -N3 --exclusive --gpus-per-node=8", uneven, "cores"), "n2");
    cluster.sh("salloc -Q --no-shell -w n2 --gpus=7").exits(0);
    let few = "-n4 --overcommit --gpu-bind=topo:for=torch:cpus=keep:mem=keep true";
    let job = "salloc -Q -N2 -w n1,n2 --gpus=4";
    let run = cluster.sh(&format!("{job} srun -Q {few}; scancel --me")).exits(0);
    run.says("n2: LOCAL_RANK is not every task's own device");

    let mut node = topobind(["topo", "--topology", "dgx-h100", "--json"]).exits(0).json();
    for adapter in node["adapters"].as_array_mut().unwrap() {
        adapter["ports"][0]["state"] = "down".into();
    }
    cluster.write("down.json", &node.to_string());
    cluster.set_plugstack(&plugin_line("topology=@DIR@/down.json"));
    let whole =
        "--exclusive -N3 --ntasks-per-node=1 --gpus-per-node=8 --gpu-bind=topo:nic=near true";
    assert_eq!(speakers(whole, "no adapter was chosen"), "n1 n2 n3");

    node["adapters"] = serde_json::json!([]);
    node["gpus"].as_array_mut().unwrap().iter_mut().for_each(|gpu| gpu["nic"] = ().into());
    cluster.write("down.json", &node.to_string());
    assert_eq!(speakers(whole, "has no RDMA or Slingshot adapter"), "n1 n2 n3");

    cluster.set_plugstack(&plugin_line("topology=@DIR@/absent.xml"));
    assert_eq!(speakers(step, "not bound"), "n1 n2 n3");
}

#[test]
fn a_step_without_gpus_is_told_how_to_get_them_unless_it_cannot_have_meant_any() {
    let cluster = mi250x().nodes(2).start();
    let run = cluster.sh("srun -N2 -n4 --gpu-bind=topo:gpus=2 ./probe").exits(0);
    assert!(
        only_line(&run).contains("the step has no GPUs; ask for them, as with --gpus-per-node")
    );
    assert_eq!([ROCR, "TOPOBIND_GPUS"].map(|name| column(&Task::all(&run), name)), ["- - - -"; 2]);

    for silent in [
        "SLURM_GPU_BIND=topo srun true",
        "salloc -Q --gpus=2 --gpu-bind=topo srun --gres=none --gpus=0 true",
    ] {
        assert_eq!(cluster.sh(silent).exits(0).stderr, "", "{silent}");
    }
}

#[test]
fn gpu_topo_in_a_directive_takes_over_from_an_implied_binding_and_not_from_a_chosen_one() {
    let cluster = mi250x().start();
    let job = "--exclusive -n4 --gpus-per-task=2";
    let run = cluster.batch(job, "#SBATCH --gpu-topo\nsrun -c16 ./probe").exits(0);
    assert_eq!(gpus(&Task::all(&run)), "4,5 2,3 6,7 0,1", "{}", run.stdout);

    let run =
        cluster.batch(job, "#SBATCH --gpu-topo --gpu-bind=closest\nsrun -c16 ./probe").exits(0);
    assert!(only_line(&run).contains("--gpu-topo needs --gpu-bind=none"));
    assert_eq!(gpus(&Task::all(&run)), "- - - -");
}

#[test]
fn a_source_that_blocks_costs_the_binding_and_not_the_step() {
    let cluster = mi250x().start();
    cluster.sh("mkfifo hung").exits(0);
    cluster.set_plugstack(&plugin_line("topology=@DIR@/hung"));
    let run = cluster.sh("srun -n2 --gpus=8 --gpu-bind=topo ./probe").exits(0);
    let line = only_line(&run);
    assert!(line.contains("/hung") && line.contains("did not end in time"), "{line}");
    assert_eq!(column(&Task::all(&run), ROCR), ["0,1,2,3,4,5,6,7"; 2].join(" "));
    assert!(cluster.drained().is_empty());
}

#[test]
fn shards_stay_as_slurm_dealt_them() {
    if !cgroups_or_skip() {
        return;
    }
    let cluster = Setup::plugin("topology=mi250x")
        .gres(&format!("{}Name=shard Count=32", plain_gres(IN_ORDER)))
        .env("NODE_GRES", "gpu:8,shard:32")
        .conf("GresTypes=gpu,shard\nSelectTypeParameters=CR_Core")
        .constrained()
        .start();
    let mut ways = vec!["-n2 --gres=shard:1"];
    if cluster.release() >= 2311 {
        ways.push("-n4 --tres-per-task=gres/shard:1");
    } else {
        not_in_this_slurm("shards per task, which came with 23.11");
    }
    for options in ways {
        let stock = cluster.sh(&format!("srun {options} ./probe")).exits(0);
        cluster.await_idle();
        let run = cluster.sh(&format!("srun {options} --gpu-bind=topo ./probe")).exits(0);
        assert!(only_line(&run).contains("the step holds shards"));
        let [stock, ours] = [&stock, &run].map(|run| column(&Task::all(run), ROCR));
        assert!(ours == stock && stock.starts_with("0 0"), "{options}: {stock} and {ours}");
    }
}
