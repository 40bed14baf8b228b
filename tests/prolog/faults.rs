//! What each fault does to a job that holds the whole node.

use std::os::unix::net::UnixDatagram;

use crate::cluster::{Setup, await_that, column};
use crate::drill::{Drill, LINK_0_1};

#[test]
fn a_healthy_node_runs_the_job_and_tells_the_monitors() {
    let drill = Drill::start();
    let syslog = UnixDatagram::bind(drill.cluster.dir().join("syslog")).unwrap();
    drill.configure("floor=60 prometheus=@DIR@/check.prom");
    assert_eq!(
        drill.admits("--gpus=8"),
        "job 1: pass: simulated: 40 transfers verified on GPU 0-7"
    );
    let mut buffer = [0; 512];
    let length = syslog.set_nonblocking(true).and_then(|()| syslog.recv(&mut buffer)).unwrap();
    assert!(String::from_utf8_lossy(&buffer[..length]).contains("node n1, job 1: pass"));
    drill.cluster.sh("grep -x 'topobind_check_verdict{verdict=\"pass\".* 1' check.prom").exits(0);
}

#[test]
fn corruption_and_a_missing_gpu_drain_the_node_with_our_reason() {
    let drill = Drill::start();
    drill.faults("corrupt:0-1");
    let reason = drill.refuses("--gpus=8");
    assert!(
        reason.starts_with(&format!("topobind: simulated: {LINK_0_1} delivered wrong data")),
        "{reason}"
    );
    drill.resume();
    drill.faults("missing:3");
    let reason =
        "topobind: simulated: 0000:ce:00.0 (GPU 3) is missing: the runtime does not show it";
    assert_eq!(drill.refuses("--gpus=8"), reason);
}

#[test]
fn with_the_prolog_at_allocation_the_program_starts_on_no_node() {
    let setup = Setup::plugin("").nodes(3).conf("PrologFlags=Alloc");
    let drill = Drill::of(setup);
    assert_eq!(drill.job("-N3 --gpus-per-node=8").0, ["n1", "n2", "n3"]);
    drill.faults("corrupt:0-1");
    assert!(drill.refuses("-N3 --gpus-per-node=8").starts_with("topobind: "));
    assert_eq!(drill.cluster.drained().len(), 1);
}

#[test]
fn a_batch_job_is_kept_off_the_node() {
    let drill = Drill::start();
    drill.faults("corrupt:0-1");
    drill.cluster.sh("sbatch -Q --gpus=8 --wrap 'touch started'").exits(0);
    await_that("the job is back in the queue", || {
        drill.reason().is_some() && drill.cluster.sh("squeue -h -o %T").stdout.trim() == "PENDING"
    });
    assert!(drill.reason().unwrap().starts_with("topobind: "));
    assert!(!drill.cluster.dir().join("started").exists());
}

#[test]
fn a_slow_link_warns_and_is_avoided_and_drains_only_below_the_floor() {
    let drill = Drill::start();
    // The first task's CPUs are those of GPUs 0 and 1.
    let pairs = || {
        let options = "--gpus=8 -n2 -c32 --cpu-bind=map_cpu:48,16 --gpu-bind=topo:gpus=2";
        column(&drill.cluster.srun(options), "TOPOBIND_GPUS")
    };
    assert_eq!(pairs(), "0,1 2,3");
    drill.faults("slow:0-1:0.4");
    drill.configure("floor=off");
    let slow = format!("simulated: {LINK_0_1} 60 GB/s, expected 150");
    assert_eq!(drill.admits("--gpus=8"), format!("warning: job 2: warn: {slow}"));
    assert!(["4,5 2,3", "6,7 2,3"].contains(&&*pairs()));

    drill.configure("backend=auto prolog=off");
    assert_eq!(pairs(), "0,1 2,3", "a drill steered a real node");
    drill.configure("floor=60");
    assert_eq!(drill.refuses("--gpus=8"), format!("topobind: {slow}"));
    drill.resume();
    drill.faults("");
    assert_eq!(pairs(), "0,1 2,3");
}

#[test]
fn a_hang_drains_within_the_deadline() {
    let drill = Drill::start();
    drill.faults("hang:2");
    // The hook gives up within 2 s of the deadline, so our reason shows that it was in time.
    assert_eq!(
        drill.refuses("--gpus=8"),
        "topobind: simulated: 0000:c9:00.0 (GPU 2) hung: no progress for 5 s"
    );
}

#[test]
fn report_mode_never_drains() {
    let drill = Drill::start();
    drill.configure("prolog=report floor=60");
    for fault in ["corrupt:0-1", "missing:3", "slow:0-1:0.4", "hang:2"] {
        drill.faults(fault);
        let line = drill.admits("--gpus=8");
        assert!(
            line.contains(": fail: ") && line.ends_with("the job runs, as prolog=report"),
            "{line}"
        );
    }
}

/// <https://github.com/aws/aws-parallelcluster/issues/6777>
#[test]
fn no_child_starts_for_a_job_without_gpus_or_with_the_prolog_off() {
    let drill = Drill::start();
    let started = drill.cluster.dir().join("started");
    drill.script("check", &format!("touch {}", started.display()));
    assert_eq!(drill.job("-n1"), (vec!["n1".into()], vec![]));
    drill.configure("prolog=off");
    assert_eq!(drill.job("--gpus=8"), (vec!["n1".into()], vec![]));
    assert!(!started.exists());
    drill.configure("");
    drill.admits("--gpus=8");
    assert!(started.exists());
}
