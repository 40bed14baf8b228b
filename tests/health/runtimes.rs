//! The check on AMD's real runtime, and on the stand-in for CUDA.

use serde_json::json;

use crate::common::Run;
use crate::cuda::{Cuda, FOR_EVER, Fault};
use crate::machines::{Amd, Nvidia};
use crate::support::{items, outcome, reason};

const PAIR: &str = "--gpus 0,1 --floor 60";

fn on_hip(fault: &str) -> Option<Run> {
    let node = Amd::cards(2)?;
    node.rocm.fault(1, fault);
    Some(node.check(PAIR))
}

#[test]
fn hip_gives_each_verdict() {
    let Some(healthy) = on_hip("") else { return };
    let report = healthy.exits(0).json();
    assert_eq!(
        json!([report["verdict"], report["simulated"], report["backend"]]),
        json!(["pass", false, "hip"]),
        "{report}"
    );
    for (fault, expected) in [("corrupt", "fail corrupt[0,1]"), ("busy", "untested")] {
        assert_eq!(outcome(&on_hip(fault).unwrap()), expected, "{fault}");
    }
}

#[test]
fn cuda_gives_each_verdict() {
    for (own, expected) in [
        ("", "pass"),
        ("corrupt", "fail corrupt[0,1]"),
        ("missing", "fail missing[1]"),
        ("ecc", "fail errors[1]"),
        ("busy", "untested"),
        ("no-peers", "untested"),
        ("no-clock", "untested"),
        ("no-clock corrupt", "fail corrupt[0,1]"),
    ] {
        assert_eq!(outcome(&Nvidia::dgx1(&[(1, own)]).check(PAIR)), expected, "{own}");
    }
    let full = Nvidia::dgx1(&[(1, "full")]).check(&format!("{PAIR} --kibibytes 2048"));
    assert_eq!(outcome(&full), "untested");
}

#[test]
fn a_gpu_that_finishes_no_work_is_hung() {
    let Some(run) = on_hip("hang") else { return };
    assert_eq!(outcome(&run), "fail hung[1]");
}

#[test]
fn a_launch_that_never_returns_is_a_hang_of_its_gpu() {
    let node = Nvidia::dgx1(&[]);
    let (function, device) = ("cuLaunchKernel", Some("0000:07:00.0"));
    node.cuda.inject(Fault { function, device, delay: FOR_EVER, ..Fault::default() });
    assert_eq!(outcome(&node.check(PAIR)), "fail hung[1]");
}

#[test]
fn a_baseline_is_kept_for_the_executor_that_ran() {
    let mut node = Nvidia::dgx1(&[]);
    node.check("--gpus 0-3 --save-baseline").exits(0);
    assert_eq!(outcome(&node.with(&[(1, "slow")]).check(PAIR)), "fail slow[1]");
    let by_engine = node.with(&[(1, "no-kernels")]).check(PAIR).exits(0).json();
    let sent =
        items(&by_engine["transfers"]).find(|x| x["src"] == "G1" && x["dst"] == "G0").unwrap();
    assert_eq!(json!([sent["exe"], sent["expected"]]), json!(["D1", null]));
}

/// <https://github.com/NVIDIA/go-dcgm/issues/52>
#[test]
fn the_gpus_of_another_job_are_never_given_work() {
    let Some(node) = Amd::cards(4) else { return };
    node.rocm.fault(0, "block").fault(3, "corrupt");
    assert_eq!(outcome(&node.check("--gres 1-2")), "pass");
    assert_eq!(node.rocm.used(), [1, 2]);
}

#[test]
fn a_runtime_that_is_not_this_nodes_makes_no_gpu_missing() {
    let mut node = Nvidia::dgx1(&[]);
    let other_board = [3, 7].map(|bus| format!("0000:{bus:02x}:00.0 {}", crate::cuda::uuid(bus)));
    for devices in [&[][..], &other_board] {
        node.cuda = Cuda::new(devices);
        let run = node.check("--topology dgx1 --gpus 0");
        assert_eq!(outcome(&run), "untested", "{run:?}");
    }
}

#[test]
fn with_a_gpu_gone_a_jobs_numbers_may_mean_others_and_those_are_not_tested() {
    let run = Nvidia::dgx1(&[(0, "missing")]).check("--topology dgx1 --gres 0-1");
    assert_eq!((outcome(&run), &run.json()["transfers"]), ("fail missing[0]".into(), &json!([])));
    assert!(run.stdout.contains("the runtime numbers the GPUs in another way"));
}

#[test]
fn a_gpu_that_a_cgroup_hides_is_not_missing() {
    let Some(node) = Amd::cards(3) else { return };
    if !crate::rocm::Rocm::can_deny() {
        return;
    }
    node.check("--save-baseline").exits(0);
    node.rocm.deny(0).deny(1);
    let run = node.check("");
    assert_eq!(
        (outcome(&run), reason(&run)),
        ("pass".into(), "2 transfers verified on GPU 2".into())
    );
    assert_eq!(outcome(&node.check("--gpus 0")), "untested");
}

/// <https://github.com/NVIDIA/DCGM/issues/198>
#[test]
fn nvlinks_that_are_down_fail_and_nvml_that_is_down_does_not() {
    let (node, options) = (Nvidia::dgx1(&[]), "--gpus 0,3 --floor 60");
    node.check("--gpus 0-3 --save-baseline").exits(0);
    node.nvml.set(0, "links_down", 6).set(3, "links_down", 6);
    let run = node.check(options);
    assert_eq!(outcome(&run), "fail link[0,3]");
    assert_eq!(reason(&run), "link 0000:06:00.0-0000:0b:00.0 (GPU 0-3) has 0 of its 2 links");
    node.nvml.fail("nvmlInit_v2", crate::nvml::DRIVER_NOT_LOADED);
    assert_eq!(outcome(&node.check(options)), "pass");
}
