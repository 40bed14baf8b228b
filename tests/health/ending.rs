//! A check always ends, and what holds it up is a hang only if a GPU had work.

use std::collections::BTreeSet;
use std::process::{Child, Stdio};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use topobind_gpu::check::judge::criteria::Criteria;
use topobind_gpu::check::probe::Stop;
use topobind_gpu::check::records::unfinished::PendingTransfers;
use topobind_gpu::check::run::procedure::Procedure;
use topobind_gpu::check::subject::Route;
use topobind_node::sys::store::Store;

use crate::common::Run;
use crate::holder::waiting_holder;
use crate::nvml::Nvml;
use crate::support::{
    Node, await_some, examine_by, machine_of, outcome, reason, simulator, summary,
};

/// Starts a check that GPU 2 keeps waiting, and gives its worker once that waits.
fn stalled(node: &Node, options: &str) -> (Child, Pid) {
    let mut command =
        node.command(&format!("--json --backend sim --topology mi250x --fault hang:2 {options}"));
    let check = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let lock = node.path("state/simulated/gpu-n1-7.lock");
    let worker = await_some("the worker to wait for the GPU", || waiting_holder(&lock));
    (check, Pid::from_raw(worker).unwrap())
}

fn finished(check: Child) -> Run {
    let output = check.wait_with_output().unwrap();
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    Run { code: output.status.code(), stdout, stderr }
}

#[test]
fn five_seconds_without_progress_are_a_hang_of_that_gpu() {
    let run = Node::new().sim("mi250x --fault hang:2");
    assert_eq!(outcome(&run), "fail hung[2]");
    assert_eq!(reason(&run), "simulated: 0000:c9:00.0 (GPU 2) hung: no progress for 5 s");
}

#[test]
fn work_that_the_deadline_finds_under_way_is_no_hang() {
    assert_eq!(outcome(&Node::new().sim("mi250x --fault hang:2 --deadline 4")), "untested");
}

#[test]
fn a_worker_that_crashes_leaves_the_node_untested() {
    let node = Node::new();
    let (check, worker) = stalled(&node, "");
    kill_process(worker, Signal::KILL).unwrap();
    let run = finished(check);
    assert_eq!(outcome(&run), "untested");
    assert!(reason(&run).contains("the worker"), "{run:?}");
}

#[test]
fn a_workers_runtime_is_shown_only_the_gpus_under_test() {
    let node = Node::new();
    let (check, worker) = stalled(&node, "--gpus 2,7");
    let variables =
        std::fs::read_to_string(format!("/proc/{}/environ", worker.as_raw_nonzero())).unwrap();
    kill_process(worker, Signal::KILL).unwrap();
    finished(check);
    let lists: Vec<&str> = variables.split('\0').filter(|x| x.contains("VISIBLE")).collect();
    assert_eq!(lists, ["ROCR_VISIBLE_DEVICES=2,7"]);
}

#[test]
fn a_worker_that_is_suspended_is_not_hung() {
    let node = Node::new();
    let (check, worker) = stalled(&node, "--deadline 9");
    kill_process(worker, Signal::STOP).unwrap();
    assert_eq!(outcome(&finished(check)), "untested");
}

#[test]
fn a_worker_does_not_outlive_its_check() {
    let node = Node::new();
    let (mut check, worker) = stalled(&node, "");
    // Stopped, it cannot notice by itself that its pipes have closed.
    kill_process(worker, Signal::STOP).unwrap();
    check.kill().unwrap();
    check.wait().unwrap();
    let store = Store::new(node.path("state/simulated"));
    assert!(store.lock("gpu-n1-2", Duration::from_secs(60)).unwrap().is_some());
}

#[test]
fn a_driver_that_is_slow_to_start_is_no_hang() {
    let node = Node::new();
    crate::sysfs::dgx1(&node.path("root"), [0, 1, 2, 3, 4, 5, 6, 7]);
    Nvml::dgx1(&node.path("lib"), [0, 1, 2, 3, 4, 5, 6, 7]).delay("nvmlInit_v2", 600_000);
    let opening = node.sim("dgx1 --sysroot root --deadline 6");
    assert_eq!(outcome(&opening), "untested");
    assert!(reason(&opening).contains("did not answer for NVML before the deadline"));
    let discovering = node.check("--json --sysroot root --deadline 4");
    assert_eq!(outcome(&discovering), "untested");
    assert!(reason(&discovering).contains("did not describe the node"));
}

/// <https://github.com/aws/aws-parallelcluster/issues/6777>
#[test]
fn what_is_left_at_the_deadline_goes_first_next_time() {
    let topology = machine_of("dgx-h100");
    let (criteria, mut leftovers) = (Criteria::new(&topology), PendingTransfers::default());
    let mut seen = BTreeSet::new();
    // 16 routes between GPUs and 16 with the host.
    while seen.len() < 32 {
        let (procedure, mut rounds) =
            (Procedure { queue: leftovers.queue(&topology), ..Procedure::default() }, 0);
        let one_round = |routes: &[Route], _: &mut _| {
            rounds += 1;
            if rounds > 1 {
                return Err(Stop::Deadline);
            }
            assert!(routes.iter().all(|route| seen.insert(*route)), "{routes:?} ran again");
            Ok(())
        };
        let (evidence, judgement) =
            examine_by(&procedure, simulator(&topology, &[], 0), &criteria, one_round);
        assert_eq!(summary(&judgement), "untested");
        leftovers.revise(&topology, &evidence.trials, &judgement.left);
    }

    // The command stores them. Here a hang cuts it short.
    let node = Node::new();
    node.sim("mi250x --fault hang:2").exits(1);
    assert!(node.read("state/simulated/leftovers.json").contains("to-host"));
}

#[test]
fn checks_at_once_take_turns_on_a_gpu_and_lose_no_finding() {
    let node = Node::new();
    std::thread::scope(|scope| {
        for options in
            ["0-3 --fault slow:0-1:0.4 --floor off", "4-7 --fault slow:6-7:0.5", "2-5", "2-5"]
        {
            let node = &node;
            scope.spawn(move || node.sim(&format!("mi250x --gpus {options}")).exits(0));
        }
    });
    let mut weak = node.weak_links();
    weak.sort();
    assert_eq!(weak, ["0-1:0.4", "6-7:0.5"]);
}

#[test]
fn a_gpu_that_another_check_keeps_is_busy_and_the_rest_are_tested() {
    let node = Node::new();
    let _held = Store::new(node.path("state/simulated")).lock("gpu-n1-2", Duration::ZERO).unwrap();
    let run = node.sim("mi250x --fault corrupt:2-3 --fault slow:0-1:0.4 --floor off --deadline 9");
    assert_eq!(outcome(&run), "untested slow[0,1]");
    assert!(reason(&run).contains("(GPU 2): it is busy: another check holds it"));
}
