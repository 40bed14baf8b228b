//! The prolog, the epilog, the check between jobs, `status` and the metrics all show one state.

use std::fs;

use crate::cluster::{Setup, await_that};
use crate::common;
use crate::drill::Drill;
use crate::sysfs::{self, Sysfs};

const COUNTER: &str = "sys/bus/pci/devices/0000:c1:00.0/ras/umc_err_count";

/// A node whose checks read the counters of a tree.
fn with_counters() -> (Drill, Sysfs) {
    let drill = Drill::start();
    let tree = sysfs::mi250x(&drill.cluster.dir().join("root"), 1);
    let check = fs::read_to_string(drill.cluster.dir().join("check")).unwrap();
    drill.cluster.write(
        "check",
        &check.replace("\"$@\"", &format!("\"$@\" --sysroot {}", tree.root().display())),
    );
    drill.configure("prometheus=@DIR@/check.prom");
    (drill, tree)
}

fn metrics_say(drill: &Drill, verdict: &str) {
    drill
        .cluster
        .sh(&format!("grep -x 'topobind_check_verdict{{verdict=\"{verdict}\".* 1' check.prom"))
        .exits(0);
}

#[test]
fn an_error_outlasts_looks_that_do_not_drain_and_ends_with_the_resume_of_our_drain() {
    let (drill, tree) = with_counters();
    tree.write(COUNTER, "ue: 1\nce: 0");
    drill.cluster.sh("./check check --node n1 --site").exits(1);
    drill.add_keys("prolog=report");
    assert!(drill.admits("--gpus=8").contains("RAS umc +1"));
    // An administrator's own drain and resume say nothing of it.
    drill.update("State=DRAIN Reason=cabling");
    drill.cluster.sh("./check check --node n1 --site --drain").exits(1);
    drill.resume();

    drill.add_keys("prolog=drain");
    assert!(drill.refuses("--gpus=8").contains("RAS umc +1"));
    let status = || drill.cluster.sh("topobind status --node n1");
    status().exits(1);
    drill.resume();
    status().exits(0);
    assert!(drill.admits("--gpus=8").contains("pass"));
    metrics_say(&drill, "pass");
    tree.write(COUNTER, "ue: 2\nce: 0");
    assert!(drill.refuses("--gpus=8").contains("RAS umc +1"));
}

#[test]
fn an_error_under_a_long_job_drains_the_node_and_the_job_runs_on() {
    let (drill, tree) = with_counters();
    drill.occupy(8);
    drill.patrol("").exits(3);
    tree.write(COUNTER, "ue: 1\nce: 0");
    let report = drill.patrol("--json").exits(1).json();
    assert_eq!(report["transfers"], serde_json::json!([]));
    assert!(
        drill.reason().unwrap().contains("job 1 has uncorrectable errors"),
        "{:?}",
        drill.reason()
    );
    assert_eq!(drill.cluster.sh("squeue -ho %T").stdout, "RUNNING\n");
}

#[test]
fn while_our_drain_stands_the_metrics_say_what_status_says() {
    let (drill, _) = with_counters();
    drill.faults("slow:0-1:0.3");
    drill.refuses("--gpus=8");
    drill.faults("");
    drill.cluster.await_idle();
    drill.cluster.sh("./check check --node n1 --site").exits(0);
    drill.cluster.sh("topobind status --node n1").exits(1);
    metrics_say(&drill, "fail");
    drill.cluster.sh("./check check --node n1 --site --drain").exits(0).says("resumed");
    metrics_say(&drill, "pass");
}

#[test]
fn the_user_of_a_requeued_job_can_see_why() {
    let drill = Drill::start();
    drill.faults("slow:0-1:0.3");
    drill.cluster.sh("sbatch -Q --hold --gpus=8 --wrap true; scontrol update JobId=1 AdminComment=site; scontrol release 1").exits(0);
    let shown = || drill.cluster.sh("squeue -h -O State,admin_comment:300").stdout;
    await_that("the job is back in the queue", || {
        drill.reason().is_some() && shown().starts_with("PENDING")
    });
    let words = ["site", "topobind: n1 failed its check", "(GPU 0-1) 45 GB/s"];
    assert!(words.iter().all(|it| shown().contains(it)), "{}", shown());
}

#[test]
fn a_state_directory_that_root_cannot_write_is_said_by_the_check_and_by_doctor() {
    if !common::root_or_skip() {
        return;
    }
    let drill = Drill::start();
    drill.admits("--gpus=8");
    let read_only = |command: &str| {
        let mount = "mount --bind -o ro topobind topobind";
        drill.cluster.sh(&format!("unshare -m sh -c '{mount}; {command}' 2>&1")).stdout
    };
    assert!(
        read_only("./check check --node n1 --site --job 2 --gres 0-7").contains("cannot write")
    );
    assert!(read_only("topobind doctor --node n1").contains("is read-only"));
}

/// NHC gives a command 5 s, and a check takes that long just to tell a hang.
#[test]
fn the_script_for_nhc_ends_within_its_limit_and_the_node_is_drained_later() {
    let drill = Drill::of(Setup::plugin(""));
    drill.faults("hang:2");
    let script = common::source("packaging/periodic-check");
    let prefix = format!(
        "install -D -t lib/topobind {}; mkdir bin; ln -s $(command -v topobind) bin",
        script.display()
    );
    drill.cluster.sh(&prefix).exits(0);
    // NHC reads the command's output to its end, as `cat` does.
    let nhc = "SLURMD_NODENAME=n1 TOPOBIND_SYSLOG=off timeout 5 sh -c 'lib/topobind/periodic-check | cat'";
    drill.cluster.sh(nhc).exits(0);
    assert_eq!(drill.reason(), None);
    drill.await_drain();
    assert!(drill.reason().unwrap().contains("hung"));
}

#[test]
fn slurmd_never_kills_the_periodic_check_before_it_has_started() {
    // The first command counts the calls of the script, and the second those that reached topobind.
    let prepare = format!(
        "install -D -t lib/topobind {}; mkdir bin; touch calls checks
         printf '#!/bin/sh\necho >>%s/calls; exec %s/lib/topobind/periodic-check' $PWD $PWD >health
         printf '#!/bin/sh\necho >>%s/checks' $PWD >bin/topobind; chmod +x health bin/topobind",
        common::source("packaging/periodic-check").display()
    );
    let conf = "HealthCheckProgram=@DIR@/health\nHealthCheckInterval=1";
    let cluster = Setup::plugstack("").nodes(4).conf(conf).env("PREPARE", prepare).start();
    let count = |file: &str| std::fs::read(cluster.dir().join(file)).unwrap().len();
    crate::cluster::await_that("slurmd has run the script often", || count("calls") >= 24);
    crate::cluster::await_that("each call has started a check", || {
        count("checks") == count("calls")
    });
}

#[test]
fn a_resume_does_not_accept_an_error_that_came_after_a_drain_for_something_else() {
    let (drill, tree) = with_counters();
    drill.add_keys("prolog=drain");
    drill.faults("slow:0-1:0.3");
    assert!(drill.refuses("--gpus=8").contains("45 GB/s"));
    tree.write(COUNTER, "ue: 1\nce: 0");
    drill.cluster.sh("./check check --node n1 --site --drain").exits(1).says("keeps its reason");
    drill.faults("");
    drill.resume();
    assert!(drill.refuses("--gpus=8").contains("RAS umc +1"));
}

#[test]
fn only_the_refused_task_of_an_array_gets_the_comment() {
    let drill = Drill::start();
    drill.faults("slow:0-1:0.3");
    // The last task keeps the number of the array.
    let submit = "sbatch -Q --hold --array=1-2 --gpus=8 --wrap true";
    drill
        .cluster
        .sh(&format!(
            "{submit}; scontrol hold 1_1; scontrol update JobId=1_1 Nice=1; scontrol release 1_2"
        ))
        .exits(0);
    let shown = || drill.cluster.sh("squeue -rh -O JobArrayID,admin_comment:300").stdout;
    await_that("the user is told", || shown().contains("topobind"));
    assert!(
        shown().lines().all(|line| line.starts_with("1_2") == line.contains("topobind")),
        "{}",
        shown()
    );
}
