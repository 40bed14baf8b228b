//! `grid=` on real Slurm: where the ranks run, and what is said when Slurm's layout stays.

use std::collections::BTreeMap;

use topobind::pmix_map::ProcessMap;
use topobind_node::idset::IdSet;

use crate::cluster::{Cluster, Task, column, fault_lines, plugin_line};
use crate::mi250x;
use crate::process_maps::{build, pmix_or_skip, rows};

const JOB: &str = "salloc -Q -N4 --exclusive --gpus-per-node=8";
/// A row of it on each node sends half of the traffic off the node; a column, little.
const GRID: &str = "--gpu-bind=topo:grid=4x4:traffic=9x1";

fn ordered(cluster: &Cluster, options: &str) -> Vec<String> {
    let order = cluster.sh(&format!("topobind map order --json {options}")).exits(0).json();
    let nodes = order["rank_to_node"].as_array().unwrap().iter();
    nodes.map(|node| format!("n{}", node.as_u64().unwrap() + 1)).collect()
}

fn hosts(tasks: &[Task]) -> String {
    column(tasks, "SLURMD_NODENAME")
}

/// How many tasks each node has.
fn counts(tasks: &[Task]) -> BTreeMap<&str, usize> {
    let mut counts = BTreeMap::new();
    tasks.iter().for_each(|task| *counts.entry(&*task.env["SLURMD_NODENAME"]).or_default() += 1);
    counts
}

/// Each task must hold the map of where all of them really run.
#[track_caller]
fn all_have_the_true_map(tasks: &[Task]) {
    let real: Vec<u32> = tasks.iter().map(|it| it.env["SLURM_NODEID"].parse().unwrap()).collect();
    for task in tasks {
        let map = ProcessMap::parse(&task.env["TOPOBIND_PROCESS_MAP"], None).unwrap().unwrap();
        assert_eq!(map.to_nodes(), real);
    }
}

#[test]
fn an_mpi_program_finds_its_ranks_where_map_order_says_and_the_map_is_slurms() {
    let cluster = mi250x().nodes(4).start();
    let expected = ordered(&cluster, "--grid 4x4 --traffic 9x1 -N4");
    assert_eq!(expected, ["n1", "n2", "n3", "n4"].repeat(4));

    build(&cluster, "mpi_split", "mpich");
    let split = |options: &str| {
        let script = format!("UCX_TLS=sm,self {JOB} srun --mpi=pmi2 -n16 {options} ./mpi_split");
        cluster.sh(&script).exits(0)
    };
    let (run, stock) = (split(GRID), split("-m cyclic"));
    // Some of Debian's builds of MPICH lack PMI-2, and so run each task as a job of its own.
    if rows(&run).last().unwrap()[0] == "15" {
        assert_eq!(rows(&run).iter().map(|row| row[1]).collect::<Vec<_>>(), expected);
        // The newest one finds no neighbours on a node, under stock Slurm either.
        let finds_neighbours = rows(&stock)[0][3] != "0x1";
        assert!(finds_neighbours || cluster.release() > 2411, "{stock:?}");
        for (rank, row) in rows(&run).iter().enumerate().filter(|_| finds_neighbours) {
            let column: IdSet = (0..16).filter(|other| other % 4 == rank as u32 % 4).collect();
            assert_eq!(IdSet::from_mask(row[3]).unwrap(), column, "shared memory of rank {rank}");
        }
    } else {
        assert!(cluster.release() >= 2411, "{run:?}");
    }
    if pmix_or_skip(&cluster) {
        build(&cluster, "pmix_client", "pmix");
        let run = cluster.sh(&format!("{JOB} srun --mpi=pmix -n16 {GRID} ./pmix_client")).exits(0);
        for (row, host) in rows(&run).iter().zip(&expected) {
            assert_eq!(
                (&format!("n{}", row[1].parse::<u32>().unwrap() + 1), row[2]),
                (host, row[3])
            );
        }
    }
}

#[test]
fn the_layout_holds_however_the_counts_are_given_and_nothing_of_it_reaches_the_tasks() {
    let cluster = mi250x().nodes(4).start();
    let columns = ["n1 n2 n3 n4"; 4].join(" ");
    for script in [
        format!("{JOB} srun -n16 {GRID}"),
        format!("{JOB} -n16 {GRID} srun"),
        format!("{JOB} --ntasks-per-node=4 srun {GRID}"),
        format!("salloc -Q -N4 -n16 --ntasks-per-node=4 --gpus-per-task=2 srun {GRID}"),
    ] {
        let tasks = cluster.tasks(&format!("{script} ./probe"));
        assert_eq!(hosts(&tasks), columns, "{script}");
        all_have_the_true_map(&tasks);
    }
    let part = cluster.tasks(&format!(
        "{JOB} srun -N2 -w n2,n4 -n4 --gpu-bind=topo:grid=2x2:traffic=9x1 ./probe"
    ));
    assert_eq!(hosts(&part), "n2 n4 n2 n4");

    let files = || cluster.sh("ls -A . tmp/n1").stdout;
    let before = files();
    let environment = cluster.sh(&format!("{JOB} srun -n16 {GRID} env")).exits(0).stdout;
    for name in ["SLURM_DISTRIBUTION", "HOSTFILE", "ARBITRARY", "SLURM_TOPOBIND", "n1,n2,n3,n4,n1"]
    {
        assert!(!environment.contains(name), "{name}");
    }
    assert_eq!(files(), before);
}

#[test]
fn nodes_may_hold_different_numbers_of_tasks() {
    let cluster = mi250x().nodes(3).start();
    let job = "salloc -Q -N3 --exclusive --gpus-per-node=8 srun -n8";
    let tasks = cluster.tasks(&format!("{job} --gpu-bind=topo:grid=2x4:traffic=9x1 ./probe"));
    let stock = cluster.tasks(&format!("{job} ./probe"));
    assert_eq!(counts(&tasks), counts(&stock));
    assert_eq!(Vec::from_iter(counts(&tasks).into_values()), [3, 3, 2]);
    // The heavy traffic is between ranks r and r+4. Two nodes have an odd count, so one pair is cut.
    let cut = |tasks: &[Task]| {
        (0..4).filter(|r| hosts(&tasks[*r..=*r]) != hosts(&tasks[r + 4..=r + 4])).count()
    };
    assert_eq!((cut(&tasks), cut(&stock)), (1, 4));
}

#[test]
fn slurms_layout_stays_where_it_must_and_the_user_is_told_unless_it_was_their_choice() {
    let cluster = mi250x().nodes(4).start();
    let rows = ["n1", "n2", "n3", "n4"].map(|node| [node; 4].join(" ")).join(" ");
    for (script, cause) in [
        (
            format!("srun -N4 --exclusive --gpus-per-node=8 -n16 {GRID}"),
            Some("inside sbatch or salloc"),
        ),
        (format!("{JOB} srun -m block -n16 {GRID}"), None),
        (format!("{JOB} srun -n16 --gpu-bind=topo:grid=4x4:traffic=1x9"), None),
    ] {
        let run = cluster.sh(&format!("{script} ./probe")).exits(0);
        assert_eq!(hosts(&Task::all(&run)), rows, "{script}");
        assert_eq!(fault_lines(&run).len(), cause.iter().count(), "{script}: {}", run.stderr);
        run.says(cause.unwrap_or_default());
    }
    cluster.sh(&format!("{JOB} srun -N2 -n16 {GRID} true")).exits(0).says("name them with -w");
}

#[test]
fn a_grid_that_does_not_fit_the_step_is_refused_in_the_client() {
    let cluster = mi250x().nodes(2).start();
    for (step, cause) in [
        (format!("-n12 --gpus=8 {GRID} ./probe"), "grid=4x4 has 16 ranks, but there are 12 tasks"),
        (format!("-N2 --gpus-per-node=8 {GRID} ./probe"), "but there are 2 tasks"),
        (format!("-n16 --gpus=8 {GRID} ./probe : -n1 ./probe"), "het step"),
    ] {
        let run = cluster.sh(&format!("srun {step}")).exits(1).says(cause);
        assert_eq!((run.stdout.as_str(), fault_lines(&run).len()), ("", 1));
        cluster.await_idle();
    }
}

#[test]
fn an_inherited_grid_is_left_out_of_the_steps_that_it_does_not_fit() {
    let cluster = mi250x().nodes(2).start();
    let job = "salloc -Q -N2 --exclusive --gpus-per-node=8";
    for (script, count) in [
        (format!("{job} -n16 {GRID} srun -N1 -n1"), 1),
        (format!("{job} -n16 --gpu-bind=none --gpu-topo=grid=4x4 srun -n6"), 6),
        (format!("{job} {GRID} srun"), 2),
        (format!("{job} {GRID} srun -N1 -n2 ./probe : -N1 -n2"), 4),
        ("SLURM_GPU_BIND=topo:grid=4x4 srun -N2 --gpus-per-node=8".to_owned(), 2),
    ] {
        let tasks = cluster.tasks(&format!("{script} ./probe"));
        assert_eq!(tasks.len(), count, "{script}");
        assert!(tasks.iter().all(|task| task.var("TOPOBIND_GPUS").is_some()), "{script}");
    }
    let typed = cluster.sh(&format!("{job} srun -n2 --gpu-bind=none --gpu-topo=grid=4x4 true"));
    typed.exits(1).says("but there are 2 tasks");
}

#[test]
fn each_node_has_as_many_tasks_as_without_the_grid() {
    let cluster = mi250x().nodes(3).start();
    // The other step leaves the first node four CPUs.
    cluster.write(
        "beside",
        "rm -f up; env -u SLURM_GPUS_PER_NODE srun -N1 -n1 -w n1 -c60 --gres=none sh -c 'touch up; exec sleep 170' 2>/dev/null &
         until [ -e up ]; do sleep 0.1; done; \"$@\"; status=$?
         scancel $SLURM_JOB_ID.0; wait; exit $status",
    );
    let whole = "--exclusive --gpus-per-node=8";
    let uneven = Some("more of some nodes");
    for (job, step, cause) in [
        ("-n24 -c4 --gpus-per-node=8".to_owned(), "", uneven),
        ("-n24 --gpus-per-node=8".to_owned(), "", uneven),
        ("--ntasks-per-node=8 -c4 --gpus-per-task=1".to_owned(), "", None),
        (format!("-n24 -c4 {whole}"), "", None),
        (whole.to_owned(), "-n24 -c8", None),
        (whole.to_owned(), "-n24 --ntasks-per-node=10", None),
        (format!("{whole} bash beside"), "-n24 -c1 --exact", Some("another step")),
        (format!("{whole} bash beside"), "-n24 --overlap", None),
    ] {
        let script = |binding| format!("salloc -Q -N3 {job} srun {step} {binding} ./probe");
        let stock = cluster.tasks(&script(""));
        let run = cluster.sh(&script("--gpu-bind=topo:grid=4x6:traffic=9x1:cpus=keep")).exits(0);
        let tasks = Task::all(&run);
        assert_eq!(counts(&tasks), counts(&stock), "{job} srun {step}");
        assert_eq!(hosts(&tasks) == hosts(&stock), cause.is_some(), "{job} srun {step}: {run:?}");
        run.says(cause.unwrap_or_default());
    }
}

#[test]
fn a_site_that_packs_its_nodes_keeps_its_counts() {
    let packs = "sed -i s/=CR_Core/=CR_Core,CR_Pack_Nodes/ slurm.conf";
    let cluster = mi250x().nodes(2).env("PREPARE", packs).start();
    let step = "salloc -Q -N2 --exclusive --gpus-per-node=8 srun -N2 -n16";
    let stock = cluster.tasks(&format!("{step} ./probe"));
    assert_eq!(Vec::from_iter(counts(&stock).into_values()), [15, 1]);
    let run = cluster.sh(&format!("{step} {GRID} ./probe")).exits(0).says("CR_Pack_Nodes");
    assert_eq!(hosts(&Task::all(&run)), hosts(&stock));
}

#[test]
fn nodes_that_slurm_does_not_keep_in_the_order_of_their_names_agree_on_rank_0_and_the_map() {
    // Slurm's table of nodes has the padded number first, and its host lists have it last.
    let addresses = r"sed -i -E 's/^(NodeName=n([0-9]+) .*NodeAddr=)[^ ]*/\1n10\2/' slurm.conf";
    let cluster = mi250x().nodes(3).env("NAMES", "n1 n2 n03").env("PREPARE", addresses).start();
    let job = "salloc -Q -N3 --exclusive --gpus-per-node=8 srun";
    let stock = cluster.tasks(&format!("{job} -n6 ./probe"));
    let order: Vec<&str> = stock.iter().step_by(2).map(|it| &*it.env["SLURMD_NODENAME"]).collect();
    assert_eq!(order, ["n03", "n1", "n2"]);

    let torch = "--gpu-bind=topo:for=torch:gpus=1:mem=keep:traffic=9x1";
    let tasks = cluster.tasks(&format!("{job} -n6 {torch}:grid=2x3 ./probe"));
    assert_eq!(hosts(&tasks), order.repeat(2).join(" "));
    all_have_the_true_map(&tasks);
    assert_eq!(column(&tasks, "MASTER_ADDR"), [order[0].replace('n', "n10").as_str(); 6].join(" "));

    let stock = cluster.tasks(&format!("{job} -n8 -c16 ./probe"));
    let run = cluster.sh(&format!("{job} -n8 -c16 {torch}:grid=2x4 ./probe")).exits(0);
    assert_eq!(counts(&Task::all(&run)), counts(&stock));
}

#[test]
fn under_a_frameworks_preset_the_last_dimension_stays_within_the_node() {
    let cluster = mi250x().nodes(4).start();
    let nodes =
        |keys: &str| {
            hosts(&cluster.tasks(&format!(
                "{JOB} srun -n32 --gpu-bind=topo:grid=2x2x8:mem=keep{keys} ./probe"
            )))
        };
    let whole_groups = ["n1", "n2", "n3", "n4"].map(|node| [node; 8].join(" ")).join(" ");
    assert_ne!(nodes(""), whole_groups);
    assert_eq!(nodes(":for=torch"), whole_groups);
    assert_ne!(nodes(":for=torch:traffic=1x1x1"), whole_groups);
    cluster.set_plugstack(&plugin_line("topology=mi250x for=jax"));
    assert_eq!(nodes(""), whole_groups);
}

#[test]
fn no_more_traffic_crosses_between_switches_than_in_slurms_layout() {
    let switches =
        "SwitchName=a Nodes=n2,n4\nSwitchName=b Nodes=n1,n3\nSwitchName=top Switches=a,b";
    let setup = mi250x().nodes(4).conf("TopologyPlugin=topology/tree").env("TOPOLOGY", switches);
    let cluster = setup.start();
    let stock = cluster.tasks(&format!("{JOB} srun -n16 ./probe"));
    // What goes to the next rank along each dimension, where that is on another node or switch.
    let crossing = |tasks: &[Task], (rows, bytes): (usize, [usize; 2]), groups: u32| {
        let group =
            |rank: usize| tasks[rank].env["SLURMD_NODENAME"][1..].parse::<u32>().unwrap() % groups;
        let width = 16 / rows;
        let next = |rank: usize| [(rank + width) % 16, rank - rank % width + (rank + 1) % width];
        let pairs =
            (0..16).flat_map(|rank| next(rank).into_iter().zip(bytes).map(move |it| (rank, it)));
        pairs
            .filter(|(a, (b, _))| group(*a) != group(*b))
            .map(|(_, (_, bytes))| bytes)
            .sum::<usize>()
    };
    let mut changed = 0;
    for grid @ (rows, [down, across]) in [(4, [9, 1]), (2, [1, 1]), (8, [3, 1]), (2, [1, 2])] {
        let keys = format!("grid={rows}x{}:traffic={down}x{across}", 16 / rows);
        let tasks = cluster.tasks(&format!("{JOB} srun -n16 --gpu-bind=topo:{keys} ./probe"));
        for groups in [4, 2] {
            assert!(crossing(&tasks, grid, groups) <= crossing(&stock, grid, groups), "{keys}");
        }
        assert_eq!(hosts(&tasks[..1]), hosts(&stock[..1]), "{keys}");
        if hosts(&tasks) != hosts(&stock) {
            all_have_the_true_map(&tasks);
            changed += 1;
        }
    }
    assert!(changed > 0);
}
