//! One cause cannot drain a fleet.

use crate::cluster::{Setup, await_that};
use crate::drill::Drill;
use crate::sysfs;

const NODES: usize = 8;

#[test]
fn when_all_nodes_lose_their_ports_at_once_few_stay_drained_and_the_others_run_their_jobs() {
    let drill = Drill::of(Setup::plugin("").nodes(NODES));
    let (cluster, dir) = (&drill.cluster, drill.cluster.dir().display());
    let tree = sysfs::mi250x(&cluster.dir().join("root"), 1);
    let adapter = sysfs::on_switch(1, 0);
    tree.rdma(&adapter, 0, "mlx5_0", ("InfiniBand", 200));
    // No prolog gets its verdict before all have one, so they all reach the controller together.
    drill.script(
        "together",
        &format!(
            "cd {dir}; ./check \"$@\" --sysroot root >report.$$; touch arrived/$$
             until [ $(ls arrived | wc -l) -ge {NODES} ]; do sleep 0.02; done; cat report.$$"
        ),
    );
    let jobs_that_run = |keys: &str| {
        drill.configure(&format!("program=@DIR@/together deadline=30 {keys}"));
        let job = "srun -Q -w $node --gpus=8 printenv SLURMD_NODENAME 2>/dev/null";
        let run = cluster.sh(&format!(
            "rm -rf arrived; mkdir arrived; for node in n{{1..{NODES}}}; do {job} & done; wait"
        ));
        cluster.await_idle();
        let (ran, drained) =
            (Vec::from_iter(run.stdout.lines().map(str::to_owned)), cluster.drained());
        assert!(
            cluster.nodes().iter().all(|node| ran.contains(node) != drained.contains_key(node)),
            "{ran:?} {drained:?}"
        );
        // Slurm takes a node for silent from then until its next ping.
        for node in drained.keys() {
            cluster.sh(&format!("scontrol update NodeName={node} State=UNDRAIN")).exits(0);
        }
        await_that("all nodes are idle", || cluster.sh("sinfo -ho %T").stdout == "idle\n");
        drained
    };
    assert!(jobs_that_run("").is_empty());

    tree.write(format!("sys/devices/{adapter}/infiniband/mlx5_0/ports/1/state"), "2: INIT");
    for (keys, most) in
        [("", 1), ("max-drained=3", 3), ("max-drained=25%", 2), ("max-drained=0", 0)]
    {
        let drained = jobs_that_run(keys);
        assert!(
            drained.len() <= most && drained.values().all(|it| it.contains("(mlx5_0:1) is down")),
            "{drained:?}"
        );
    }
    assert!(drill.logged().last().unwrap().ends_with("and max-drained=0"), "{:?}", drill.logged());
    assert_eq!(jobs_that_run("max-drained=100%").len(), NODES);

    drill.faults("corrupt:0-1");
    assert_eq!(Vec::from_iter(jobs_that_run("max-drained=0").into_keys()), ["n1"]);
}

#[test]
fn nodes_that_fail_one_after_another_are_drained_up_to_the_limit() {
    let drill = Drill::of(Setup::plugin("").nodes(3));
    drill.configure("max-drained=2");
    drill.cluster.sh("for n in 1 2 3; do echo slow:0-1:0.3 >faults.n$n; done").exits(0);
    let ran = ["n3", "n2", "n1"].map(|node| drill.job(&format!("-w {node} --gpus=8")).0.len());
    assert_eq!((ran, drill.cluster.drained().len()), ([0, 0, 1], 2));
    let said = drill.logged().pop().unwrap();
    assert!(said.contains("stays in service, as topobind has drained 2 of 3 GPU nodes"), "{said}");

    let patrol = || drill.patrol("--fault slow:0-1:0.3 --max-drained 2").exits(1);
    patrol().says("stays in service");
    drill.cluster.sh("scontrol update NodeName=n2 State=UNDRAIN").exits(0);
    patrol().says("the node is drained");
}

#[test]
fn with_drain_off_nothing_drains_or_refuses_a_job() {
    let drill = Drill::start();
    drill.configure("epilog=drain drain=off");
    drill.faults("corrupt:0-1");
    let (ran, said) = drill.job("--gpus=8");
    assert!(ran == ["n1"] && said[0].ends_with("as drain=off"), "{said:?}");
    drill.cluster.await_idle();
    drill.cluster.sh("./check check --node n1 --site --drain").exits(1).says("draining is off");
    drill.cluster.sh("./check check --node n1 --site --as-prolog").exits(0);
    assert_eq!(drill.reason(), None);
}

#[test]
fn only_a_slip_that_may_be_meant_for_the_check_stops_draining() {
    let drill = Drill::start();
    drill.faults("corrupt:0-1");
    for (word, drains) in
        [("veiw=all", true), ("view=al", true), ("drian=off", false), ("flor=60", false)]
    {
        drill.configure(word);
        assert_eq!(drill.job("--gpus=8").0.is_empty(), drains, "{word}");
        drill.cluster.await_idle();
        drill.cluster.sh("scontrol update NodeName=n1 State=UNDRAIN");
    }
}
