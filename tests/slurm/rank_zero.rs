//! Under `for=torch` all ranks get the address of the node on which rank 0 really runs.

use crate::cluster::{Cluster, Setup, Task, fault_lines, plugin_line, plugin_lines};
use crate::common::compile;
use crate::mi250x;

const TORCH: &str = "--gpus-per-node=8 --gpu-bind=topo:for=torch:gpus=1:cpus=keep:mem=keep";

/// Three nodes whose addresses are not their names: `n1` is reached as `n101`, and so on.
fn three_nodes(setup: Setup) -> Cluster {
    let addresses = r"sed -i -E 's/^(NodeName=n(.) .*NodeAddr=)[^ ]*/\1n10\2/' slurm.conf";
    setup.nodes(3).env("PREPARE", addresses).start()
}

/// The nodes must also be numbered by their lowest ranks. Gives the node of rank 0.
#[track_caller]
fn all_meet_at_rank_zero(cluster: &Cluster, script: &str) -> String {
    let tasks = cluster.tasks(script);
    let node = tasks[0].env["SLURMD_NODENAME"].clone();
    let mut nodes = Vec::new();
    for (rank, task) in tasks.iter().enumerate() {
        let own = &task.env["SLURMD_NODENAME"];
        nodes.extend((!nodes.contains(&own)).then_some(own));
        let node_rank = nodes.iter().position(|node| *node == own).map(|it| it.to_string());
        assert_eq!(task.var("NODE_RANK"), node_rank.as_deref(), "{script}: {tasks:?}");
        let found = ["MASTER_ADDR", "MASTER_PORT", "RANK", "WORLD_SIZE"].map(|name| task.var(name));
        let (address, port) = (node.replace('n', "n10"), &tasks[0].env["MASTER_PORT"]);
        let expected = [address, port.clone(), rank.to_string(), tasks.len().to_string()];
        assert_eq!(found, expected.each_ref().map(|it| Some(it.as_str())), "{script}: {tasks:?}");
    }
    node
}

#[test]
fn all_nodes_agree_under_every_distribution() {
    let cluster = three_nodes(mi250x());
    for (layout, first) in [
        ("-N3 -n7 -m block", "n1"),
        ("-N3 -n8 -m cyclic", "n1"),
        ("-N3 -n9 -m plane=2", "n1"),
        ("-w n2,n3 -n2 --export=NONE", "n2"),
        ("-n4 -m arbitrary -w n3,n1,n2,n3", "n3"),
        ("-n5 -m arbitrary -w n2,n3,n3,n1,n2 --mpi=pmi2", "n2"),
    ] {
        let step = format!("srun -Q {layout} {TORCH} $PWD/probe");
        assert_eq!(all_meet_at_rank_zero(&cluster, &step), first, "{layout}");
    }
    let part =
        format!("salloc -Q -N3 --exclusive --gpus-per-node=8 srun -N2 -n4 -r1 {TORCH} ./probe");
    assert_eq!(all_meet_at_rank_zero(&cluster, &part), "n2");

    cluster.set_plugstack(&plugin_line("topology=mi250x for=torch cpus=keep mem=keep"));
    all_meet_at_rank_zero(&cluster, "srun -Q -N3 --gpus-per-node=1 --gpu-bind=topo ./probe");
}

#[test]
fn all_components_of_a_het_job_or_step_agree() {
    let cluster = three_nodes(mi250x());
    let part = |options: &str| format!("{options} {TORCH} $PWD/probe");
    let [third, others] = [part("-w n3 -N1 -n2"), part("-w n1,n2 -N2 -n3")];
    let het_job =
        "salloc -Q -w n2 --gpus-per-node=8 : -w n1 --gpus-per-node=8 : -w n3 --gpus-per-node=8";
    let of_groups = |a, b| format!("{} : {}", part(a), part(b));
    // Which component srun launches first is a matter of chance.
    for (script, first) in [
        (format!("srun -Q {third} : {others}"), "n3"),
        (format!("srun -Q --export=NONE {third} : --export=NONE {others}"), "n3"),
        (
            format!(
                "salloc -Q -N3 --exclusive --gpus-per-node=8 bash -c 'srun {third} : {others}'"
            ),
            "n3",
        ),
        (format!("{het_job} bash -c 'srun {}'", of_groups("--het-group=0", "--het-group=1")), "n2"),
        (format!("{het_job} bash -c 'srun {}'", part("--het-group=1,2")), "n1"),
    ] {
        assert_eq!(all_meet_at_rank_zero(&cluster, &script), first, "{script}");
    }
}

#[test]
fn all_nodes_agree_where_the_switches_decide_the_order() {
    let switches = "SwitchName=a Nodes=n3\nSwitchName=b Nodes=n1,n2\nSwitchName=top Switches=a,b";
    let cluster =
        three_nodes(mi250x().conf("TopologyPlugin=topology/tree").env("TOPOLOGY", switches));
    let first = all_meet_at_rank_zero(&cluster, &format!("srun -Q -N3 -n6 {TORCH} ./probe"));
    assert_eq!(first, if cluster.release() >= 2605 { "n3" } else { "n1" });
    let script = format!("srun -Q -N3 -n6 {}", exec(&cluster));
    assert_eq!(all_meet_at_rank_zero(&cluster, &script), first);
}

#[test]
fn if_the_controller_does_not_tell_the_map_serves_or_srun_says_so_once() {
    let cluster = three_nodes(mi250x());
    let library = cluster.dir().join("no_layout.so");
    compile("tests/slurm/programs/no_layout.c", &library, &["-shared", "-fPIC"]);
    let srun = "LD_PRELOAD=$LD_PRELOAD:$PWD/no_layout.so srun -Q";
    let run = cluster
        .sh(&format!("{srun} -n6 -m arbitrary -w n3,n1,n2,n3,n1,n2 {TORCH} ./probe"))
        .exits(0);
    let says_why = |line: &str| line.contains("so set MASTER_ADDR yourself: Slurm's controller");
    assert!(matches!(plugin_lines(&run)[..], [line] if says_why(line)), "{}", run.stderr);
    let tasks = Task::all(&run);
    assert!(tasks.len() == 6 && tasks.iter().all(|task| task.var("MASTER_ADDR").is_none()));

    for (script, address) in [
        (format!("{srun} -w n2,n3 -n4 -m cyclic {TORCH}"), Some("n2")),
        (format!("MASTER_ADDR=mine {srun} -N3 {TORCH}"), Some("mine")),
        (format!("{srun} -N3 --export=ALL,MASTER_ADDR=mine {TORCH}"), Some("mine")),
        (format!("{srun} -N1 -n2 {TORCH}"), Some("127.0.0.1")),
        (format!("{srun} -N3 --gpus-per-node=8 --gpu-bind=topo"), None),
    ] {
        let tasks = cluster.tasks(&format!("{script} ./probe"));
        assert!(tasks.iter().all(|task| task.var("MASTER_ADDR") == address), "{script}");
    }
}

/// `exec`, with a program that lasts until all ranks have started, as one that meets them does.
fn exec(cluster: &Cluster) -> String {
    cluster.write(
        "meet",
        r#"./probe; touch here.$MASTER_PORT.$RANK
           for try in $(seq 600); do
             [ $(ls here.$MASTER_PORT.* | wc -l) = $WORLD_SIZE ] && exit; sleep 0.05
           done; exit 1"#,
    );
    "--gpus-per-node=8 topobind exec --topology mi250x \
     --bind topo:for=torch:gpus=1:cpus=keep:mem=keep sh meet"
        .to_owned()
}

#[test]
fn exec_finds_rank_zero_in_any_layout_and_het_step() {
    let cluster = three_nodes(mi250x());
    cluster.set_plugstack("");
    cluster.write("hosts", "n2\nn1\nn3\nn2\n");
    let (exec, job) = (exec(&cluster), "salloc -Q -N3 --exclusive --gpus-per-node=8");
    let het = format!("-w n3 -N1 -n4 {exec} : -w n1,n2 -N2 -n3 {exec}");
    let het_job =
        "salloc -Q -w n3 --gpus-per-node=8 : -w n2 --gpus-per-node=8 : -w n1 --gpus-per-node=8";
    for (script, first) in [
        (format!("srun -Q -w n2,n3 -n4 {exec}"), "n2"),
        (format!("srun -Q -n4 -m arbitrary -w n3,n1,n2,n3 {exec}"), "n3"),
        (format!("{job} env SLURM_HOSTFILE=hosts srun -n4 -m arbitrary {exec}"), "n2"),
        (format!("srun -Q {het}"), "n3"),
        (format!("{job} bash -c 'srun {het}'"), "n3"),
        (format!("{het_job} bash -c 'srun --het-group=1,2 {exec}'"), "n2"),
    ] {
        assert_eq!(all_meet_at_rank_zero(&cluster, &script), first, "{script}");
    }
    // Slurm's counts for the nodes are in another order than its numbers for them.
    let tasks = cluster.tasks(&format!("srun -Q {het}"));
    assert_eq!(crate::column(&tasks, "LOCAL_WORLD_SIZE"), "4 4 4 4 2 2 1");

    cluster.set_plugstack(&plugin_line("topology=mi250x"));
    let both = format!("srun -Q -w n3 {TORCH} {exec} : -w n1 {TORCH} {exec}");
    assert_eq!(all_meet_at_rank_zero(&cluster, &both), "n3");
}

#[test]
fn exec_says_when_the_ranks_may_wait_in_the_wrong_place() {
    let cluster = three_nodes(mi250x());
    let exec = exec(&cluster);
    cluster.sh("mkdir bin; printf '#!/bin/sh\nexit 1' >bin/sattach; chmod +x bin/sattach").exits(0);
    for (setting, layout, words) in [
        ("MASTER_ADDR=localhost", "-w n2,n3 -n4", Some("several nodes: rank 0 runs on n2")),
        ("MASTER_ADDR=n1", "-w n2,n3 -n4", Some("another node: rank 0 runs on n2; set it to n102")),
        ("MASTER_ADDR=n2", "-w n2,n3 -n4", None),
        ("PATH=$PWD/bin:$PATH", "-n3 -m arbitrary -w n3,n1,n1", Some("taken to run on n1")),
        ("PATH=$PWD/bin:$PATH", "-N3 -n6 -m cyclic", None),
    ] {
        let run = cluster.sh(&format!("{setting} srun -Q {layout} {exec}")).exits(0);
        let lines = fault_lines(&run);
        assert_eq!(lines.len(), words.iter().count(), "{setting}: {lines:?}");
        assert!(lines.iter().zip(words).all(|(line, words)| line.contains(words)), "{lines:?}");
    }
}

#[test]
fn an_address_of_the_users_that_cannot_be_rank_zeros_gets_one_warning() {
    let cluster = three_nodes(mi250x());
    for (given, warning) in [
        ("n1", Some("MASTER_ADDR=n1 is another node: rank 0 runs on n2")),
        ("localhost", Some("cannot serve several nodes")),
        ("n2", None),
        ("n102", None),
        ("n2-fast", None),
    ] {
        let run =
            cluster.sh(&format!("MASTER_ADDR={given} srun -Q -w n2,n3 {TORCH} ./probe")).exits(0);
        let lines = plugin_lines(&run);
        assert_eq!(lines.len(), usize::from(warning.is_some()), "{given}: {lines:?}");
        assert!(warning.is_none_or(|words| lines[0].contains(words)), "{lines:?}");
        assert!(Task::all(&run).iter().all(|task| task.var("MASTER_ADDR") == Some(given)));
    }
}

#[test]
fn the_port_is_one_that_slurm_has_reserved_and_rank_zero_says_if_it_is_taken() {
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port().to_string();
    let before = taken.local_addr().unwrap().port() - 1;
    let cluster = three_nodes(mi250x().conf(&format!("MpiParams=ports={before}-{port}")));
    let step = || {
        cluster.await_idle();
        cluster.sh(&format!("srun -Q -N2 -n4 --resv-ports=2 {TORCH} ./probe")).exits(0)
    };
    let run = step();
    assert_eq!(crate::column(&Task::all(&run), "MASTER_PORT"), [port.as_str(); 4].join(" "));
    assert!(matches!(plugin_lines(&run)[..], [line] if line.contains("is taken")), "{run:?}");
    drop(taken);
    assert_eq!(plugin_lines(&step()), [""; 0]);
}

#[test]
fn srun_has_the_sockets_that_it_has_without_the_plugin() {
    let cluster = three_nodes(mi250x());
    // Each task lists those of srun's sockets that listen, by protocol.
    cluster.write(
        "sockets",
        r#"for inode in $(find /proc/$(cat srun.id)/fd -lname 'socket:*' -printf '%l\n' | tr -dc '0-9\n'); do
             awk -v inode=$inode '$10 == inode && (FILENAME ~ /udp/ || $4 == "0A") { print FILENAME }' /proc/net/{tcp,udp}*
           done | sort"#,
    );
    let listening = |options: &str| {
        let task = "bash -c '[ $SLURM_PROCID != 0 ] || bash sockets'";
        cluster.sh(&format!("echo $$ >srun.id; exec srun -Q -N3 {options} {task}")).exits(0).stdout
    };
    let ours = listening(TORCH);
    cluster.set_plugstack("");
    assert!(ours.contains("tcp"), "{ours}");
    assert_eq!(ours, listening("--gpus-per-node=8"));
}
