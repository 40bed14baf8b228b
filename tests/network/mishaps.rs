//! Nodes that hang or die, users who give up, strangers, and jobs of every shape.

use std::io::Read;
use std::process::Stdio;

use crate::beds::{self, hosts};
use crate::blamed;
use crate::cluster::{Cluster, Setup, await_that};

/// Shell words for the process id of a node's agent, once it runs.
fn agent(node: &str) -> String {
    format!(
        "$(until ip netns pids {node} | grep -Fx \"$(pgrep -f '^[^ ]*topobind preflight --agent' || echo none)\"; do sleep 0.05; done)"
    )
}

fn leaves_nothing(cluster: &Cluster) {
    await_that("no agent and no srun is left", || {
        cluster.sh("pgrep -f 'preflight --agen[t]'").stdout.is_empty()
    });
    let listeners = cluster.sh("ip netns exec n2 ss -Hltnp").exits(0).stdout;
    assert!(listeners.contains("slurmd") && !listeners.contains("topobind"), "{listeners}");
}

#[test]
fn a_node_that_hangs_or_dies_is_named_and_the_others_are_judged() {
    let Some(_turn) = beds::turn() else { return };
    let cluster = hosts(8, 2).conf("KillOnBadExit=1\nWaitTime=1").start();
    cluster.sh("./fabric shape n5/eth0 20mbit").exits(0);
    let mishaps = format!(
        "until grep -qs round said; do sleep 0.05; done; kill -KILL {}; kill -STOP {}",
        agent("n2"),
        agent("n3")
    );
    let run = cluster.sh(&format!("({mishaps}) & salloc -Q -N8 topobind preflight --json 2>said"));
    assert_eq!(blamed(&run), "silent n2; silent n3; slow n5 send");
    assert_eq!(run.exits(1).json()["good"], "n[1,4,6-8]");
    leaves_nothing(&cluster);

    // Slurm has taken it out of the job, and the job's variables still name it.
    let script = "scontrol update NodeName=n4 State=DOWN Reason=dead; topobind preflight --json";
    assert_eq!(
        blamed(&cluster.sh(&format!("salloc -Q -N8 --no-kill sh -c '{script}'"))),
        "silent n4; slow n5 send"
    );
}

#[test]
fn ctrl_c_a_kill_and_scancel_leave_no_process_or_listener() {
    let Some(_turn) = beds::turn() else { return };
    let cluster = hosts(4, 1).start();
    let own = "$(pgrep -fx 'topobind preflight --duration 30')";
    for ending in
        [format!("kill -INT {own}"), format!("kill -KILL {own}"), "scancel --me".to_owned()]
    {
        let mut job = cluster.command("salloc");
        let mut job = job
            .args(["-Q", "-N4", "sh", "-c", "topobind preflight --duration 30; sleep 100"])
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let mut said = job.stderr.take().unwrap();
        let (mut text, mut byte) = (String::new(), [0]);
        while !text.contains("round 1") {
            said.read_exact(&mut byte).unwrap();
            text.push(byte[0].into());
        }
        cluster.sh(&ending).exits(0);
        leaves_nothing(&cluster);
        cluster.sh("scancel --me; kill $(pgrep -fx 'sleep 100')");
        job.wait().unwrap();
    }
}

#[test]
fn a_stranger_gets_nothing_and_harms_nothing() {
    let Some(_turn) = beds::turn() else { return };
    let cluster = hosts(4, 1).start();
    let request = r#"{"token":1,"port":0,"duration":{"secs":1,"nanos":0}}"#;
    cluster.write("strangers", &format!(
        r#"until port=$(ip netns exec n2 ss -Hltnp | grep topobind | grep -oP ':\K[0-9]+(?= )'); do sleep 0.05; done
        exec 3<>/dev/tcp/n2/$port
        for words in '\0\x{:x}{request}' 'GET / HTTP/1.0\r\n\r\n' '\0\2{{]'; do
            exec 4<>/dev/tcp/n2/$port; printf "$words" >&4; wc -c <&4
        done >got"#,
        request.len()
    ));
    let run =
        cluster.sh("bash strangers & salloc -Q -N4 topobind preflight --json --duration 0.6; wait");
    assert_eq!(
        (blamed(&run), std::fs::read_to_string(cluster.dir().join("got")).unwrap()),
        (String::new(), "0\n0\n0\n".into())
    );
}

#[test]
fn it_checks_the_gpus_of_a_job_of_any_shape_with_the_sites_settings() {
    let Some(_turn) = beds::turn() else { return };
    let cluster = Setup::plugin("topology=mi250x backend=sim faults=@DIR@/faults default=topo")
        .nodes(3)
        .leaves(1)
        .start();
    cluster.write("faults", "");
    for options in [
        "-n24 --gpus-per-task=1 -c2 --export=NONE",
        "--gpus=24 --exclusive -m cyclic",
        "--gpus=11",
        "--ntasks-per-node=2",
    ] {
        let program = crate::common::PROGRAM;
        let run = cluster.batch(
            &format!("-N3 {options}"),
            &format!("SLURM_CONF=$PWD/slurm.conf SLURM_LABELIO=1 {program} preflight"),
        );
        assert!(run.stdout.contains("pass: 3 of 3 nodes"), "{options}: {}", run.stdout);
        assert_eq!(run.stdout.contains("no GPU to check"), !options.contains("gpus"));
    }
    cluster.write("faults", "slow:6-7:0.3");
    let job = "salloc -Q -N3 -n24 --gpus-per-task=1 topobind preflight";
    let table = cluster.sh(job).exits(1).stdout;
    assert!(table.contains("gpu    n[1-3]") && table.contains("(GPU 6-7)"), "{table}");
    cluster.sh(&format!("{job} --network-only")).exits(0);
}

#[test]
fn where_it_cannot_run_it_says_what_to_do() {
    let Some(_turn) = beds::turn() else { return };
    let cluster = hosts(2, 1).start();
    for (script, code, words) in [
        ("topobind preflight", 2, "run it in a batch script"),
        ("salloc -Q -N1 topobind preflight", 3, "run srun topobind check"),
        ("srun -Q -N2 topobind preflight", 2, "without srun"),
        ("salloc -Q -N2 topobind preflight --keep 3", 1, "more than the job's 2 nodes"),
        ("SLURM_JOB_ID=999 SLURM_JOB_NODELIST=n[1-2] topobind preflight", 3, "Invalid job id"),
        (
            "salloc -Q -N2 topobind preflight --transport rdma >&2",
            3,
            "found no port to test over rdma",
        ),
        ("salloc -Q -N2 topobind preflight --ports eht0 >&2", 3, "found no port to test"),
    ] {
        cluster.sh(script).exits(code).says(words);
    }
}
