//! Trouble with the check itself, the controller or the job's own text never drains a sound node.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use rustix::process::{Pid, Signal, kill_process};
use topobind_node::sys::store::Store;

use crate::cluster::{Setup, await_that};
use crate::common;
use crate::drill::Drill;
use crate::holder::waiting_holder;

/// <https://github.com/GoogleCloudPlatform/cluster-toolkit/pull/6230>
#[test]
fn what_cannot_be_tested_lets_the_job_run_with_one_line() {
    let drill = Drill::start();
    drill.script("crash", "kill -SEGV $$");
    drill.script("liar", "echo fail; echo why >&2; exit 1");
    drill.script("sleeper", "exec sleep 600");
    drill.cluster.sh("cp check open; chmod 777 open").exits(0);
    let root = common::root_or_skip();
    let exposed = root.then_some(("corrupt:0-1", "program=@DIR@/open", "others can write"));
    for (fault, keys, cause) in exposed.into_iter().chain([
        ("busy:2", "", "0000:c9:00.0 (GPU 2): it is busy"),
        ("corrupt:0-1", "program=@DIR@/absent", "cannot start"),
        ("corrupt:0-1", "program=@DIR@/crash", "SIGSEGV"),
        ("corrupt:0-1", "program=@DIR@/liar", "exit status: 1: why"),
        ("corrupt:0-1", "program=@DIR@/sleeper deadline=0.5", "did not end in time"),
        ("corrupt:0-1", "topology=@DIR@/absent", "No such file"),
        ("corrupt:0+1", "", "line 1: bad fault"),
        ("", "backend=host faults=@DIR@/none", "uses no GPU"),
    ]) {
        drill.faults(fault);
        drill.configure(keys);
        let line = drill.admits("--gpus=8");
        assert!(line.contains(": untested: ") && line.contains(cause), "{line}");
    }
}

#[test]
fn damaged_state_is_a_warning_in_the_log_and_no_drain() {
    let drill = Drill::start();
    drill.admits("--gpus=8");
    drill.cluster.write("topobind/simulated/baseline.json", "{\"version\":1,\"gp");
    let (nodes, lines) = drill.job("--gpus=8");
    assert_eq!((nodes.len(), drill.reason()), (1, None));
    assert!(
        lines[0].contains("baseline.json is set aside") && lines[1].contains(": pass: "),
        "{lines:?}"
    );
}

#[test]
fn warnings_come_from_the_report_even_late_ones_and_never_from_stderr() {
    let drill = Drill::start();
    let check = drill.cluster.dir().join("check");
    let noisy = format!("echo 'topobind: warning: noise' >&2; exec {} \"$@\"", check.display());
    drill.script("noisy", &noisy);
    drill.configure("program=@DIR@/noisy prometheus=@DIR@/absent/topobind.prom");
    let (_, lines) = drill.job("--gpus=8");
    assert!(lines.len() == 2 && lines[1].contains(": pass: "), "{lines:?}");
    assert!(lines[0].contains("cannot write") && lines[0].contains("topobind.prom"), "{lines:?}");
}

/// Makes the check leave the file `waiting` as it starts, and then wait for the file `go`.
fn gate(drill: &Drill) {
    let dir = drill.cluster.dir().display();
    drill.script(
        "gated",
        &format!(
            "cd {dir}; touch waiting; until [ -e go ]; do sleep 0.05; done; exec ./check \"$@\""
        ),
    );
    drill.configure("program=@DIR@/gated");
}

fn during_the_prolog(drill: &Drill, meanwhile: impl FnOnce()) -> Vec<String> {
    let started = std::thread::scope(|scope| {
        let job = scope.spawn(|| drill.job("--gpus=8").0);
        await_that("the prolog runs", || {
            fs::remove_file(drill.cluster.dir().join("waiting")).is_ok()
        });
        meanwhile();
        job.join().unwrap()
    });
    fs::remove_file(drill.cluster.dir().join("go")).unwrap();
    started
}

/// <https://github.com/nebius/nebius-solutions-library/pull/265>
#[test]
fn an_administrators_reason_is_never_replaced() {
    let drill = Drill::start();
    gate(&drill);
    drill.faults("corrupt:0-1");
    for state in ["DRAIN", "FAIL"] {
        let started = during_the_prolog(&drill, || {
            drill.update(&format!("State={state} Reason='fan 3 [ticket 7]'"));
            drill.cluster.write("go", "");
        });
        drill.cluster.await_idle();
        let shown = drill.cluster.sh("sinfo -h -o '%t %E'").stdout.to_uppercase();
        assert_eq!((started.len(), shown), (0, format!("{state} FAN 3 [TICKET 7]\n")));
        drill.update("State=RESUME");
    }
}

#[test]
fn a_silent_controller_does_not_hold_up_the_prolog() {
    let drill = Drill::start();
    gate(&drill);
    drill.faults("corrupt:0-1");
    let controller = Pid::from_raw(drill.cluster.pid("slurmctld")).unwrap();
    let started = during_the_prolog(&drill, || {
        kill_process(controller, Signal::STOP).unwrap();
        drill.cluster.write("go", "");
        await_that("the prolog ends", || !drill.logged().is_empty());
        kill_process(controller, Signal::CONT).unwrap();
    });
    assert!(
        started.is_empty() && drill.logged()[0].ends_with("scontrol did not end in time"),
        "{:?}",
        drill.logged()
    );
    drill.await_drain();
}

/// A process frozen by cgroup v1 outlives SIGKILL, as one stuck in a driver does.
struct Freezer(PathBuf);

impl Freezer {
    fn new() -> Option<Self> {
        let directory =
            PathBuf::from(format!("/sys/fs/cgroup/freezer/topobind-test-{}", std::process::id()));
        fs::create_dir(&directory)
            .inspect_err(|_| common::skip("needs root and the freezer of cgroup v1"))
            .ok()?;
        Some(Self(directory))
    }

    fn freeze(&self, pid: i32) {
        fs::write(self.0.join("cgroup.procs"), pid.to_string()).unwrap();
        fs::write(self.0.join("freezer.state"), "FROZEN").unwrap();
    }
}

impl Drop for Freezer {
    fn drop(&mut self) {
        fs::write(self.0.join("freezer.state"), "THAWED").unwrap();
        await_that("the thawed worker has died", || fs::remove_dir(&self.0).is_ok());
    }
}

/// <https://github.com/NVIDIA/NVSentinel/issues/1576>
#[test]
fn a_worker_that_cannot_be_killed_is_abandoned_and_gets_no_successor() {
    let drill = Drill::start();
    let Some(freezer) = Freezer::new() else { return };
    drill.faults("hang:2");
    let lock = drill.cluster.dir().join("topobind/simulated/gpu-n1-7.lock");
    let reason = std::thread::scope(|scope| {
        let job = scope.spawn(|| drill.refuses("--gpus=8"));
        await_that("the worker waits", || {
            waiting_holder(&lock).map(|pid| freezer.freeze(pid)).is_some()
        });
        job.join().unwrap()
    });
    assert_eq!(reason, "topobind: simulated: 0000:c9:00.0 (GPU 2) hung: no progress for 5 s");
    assert!(drill.logged()[0].ends_with("cannot be killed and is left behind"));

    drill.faults("");
    let report = drill.patrol("--json").exits(1).json();
    assert!(report["reason"].as_str().unwrap().contains("(GPU 2) hung: process"), "{report}");
    assert_eq!((&report["transfers"], drill.reason()), (&serde_json::json!([]), Some(reason)));
    drop(freezer);
    drill.cluster.await_idle();
    drill.patrol("").exits(0).says("the node is resumed");
}

#[test]
fn nothing_of_a_jobs_text_reaches_the_command_or_the_reason() {
    let drill = Drill::start();
    let dir = drill.cluster.dir().display();
    drill.script("spy", &format!("(pwd; echo \"$@\"; env) >{dir}/seen; exec {dir}/check \"$@\""));
    drill.configure("program=@DIR@/spy");
    drill.faults("missing:3");
    let variables = "SLURM_JOB_GPUS SLURMD_NODENAME TOPOBIND_SYSLOG SPANK_X SLURM_SPANK_X LD_LIBRARY_PATH ROCR_VISIBLE_DEVICES";
    let script = format!(
        "text=$'MINE%n\\n../\\xff'; mkdir MINE; for name in {variables}; do export $name=\"$text\"; done
         srun --gpus=8 -J \"$text\" --comment=\"$text\" -D $PWD/MINE true"
    );
    assert_ne!(drill.cluster.sh(&script).code, Some(0));
    assert!(drill.reason().unwrap().ends_with("(GPU 3) is missing: the runtime does not show it"));
    let seen = fs::read_to_string(drill.cluster.dir().join("seen")).unwrap();
    assert!(seen.contains("--gres=0-7") && !seen.contains("MINE"), "{seen}");
}

#[test]
fn jobs_cancelled_in_their_prolog_leave_no_drain_process_or_file() {
    let drill = Drill::of(Setup::plugin("").conf("PrologFlags=Alloc"));
    drill.admits("--gpus=8");
    let state = drill.cluster.dir().join("topobind/simulated");
    let files = || {
        let entries = fs::read_dir(&state).unwrap().map(Result::unwrap);
        let mut files: Vec<_> =
            entries.map(|x| (x.file_name(), x.metadata().unwrap().permissions().mode())).collect();
        files.sort();
        files
    };
    let before = files();
    // Every check is still at work when its job is cancelled.
    drill.faults(&(0..8).map(|gpu| format!("hang:{gpu}\n")).collect::<String>());
    // It is too short for a hang to be found, so that nothing fails however slow the machine is.
    drill.configure("deadline=4");
    drill
        .cluster
        .sh("for job in 1 2 3 4; do sbatch -Q -o /dev/null --gpus=2 --wrap true; done")
        .exits(0);
    await_that("a check is at work", || {
        waiting_holder(&state.join("gpu-n1-0.lock")).is_some() || drill.logged().len() > 1
    });
    drill.cluster.sh("scancel --name=wrap").exits(0);
    drill.cluster.await_idle();

    assert_eq!(drill.reason(), None);
    let patience = std::time::Duration::from_secs(60);
    for gpu in 0..8 {
        assert!(Store::new(&state).lock(&format!("gpu-n1-{gpu}"), patience).unwrap().is_some());
    }
    drill.faults("");
    drill.configure("");
    drill.admits("--gpus=8");
    let mut after = files();
    after.retain(|(name, _)| name != "leftovers.json");
    assert_eq!(after, before);
}
