//! An error counts wherever it turns up, and is reported once.

use std::process::Stdio;
use std::time::Instant;

use proptest::prelude::*;
use serde_json::Value;
use topobind_gpu::check::run::kernel_log;

use crate::counters::{GPU, frontier};
use crate::machines::{Amd, Nvidia};
use crate::support::{Node, mutated, outcome, reason, texts};

const SECOND_CARD: &str = "sys/bus/pci/devices/0000:43:00.0";
const SECOND_GPU: Option<&str> = Some("0000:07:00.0");

#[test]
fn an_error_that_kills_the_worker_is_read_from_outside_and_a_crash_alone_proves_nothing() {
    for (file, after, expected) in [
        ("umc_err_count", "ue: 1", "fail errors[1]"),
        ("aca_umc", "ue: 3", "fail errors[1]"),
        ("umc_err_count", "de: 1", "fail errors[1]"),
        ("umc_err_count", "ue: 0", "untested"),
    ] {
        let Some(node) = Amd::cards(2) else { return };
        let file = format!("{SECOND_CARD}/ras/{file}");
        node.rocm.tree.write(&file, "ue: 0\nce: 0\nde: 0");
        node.rocm.fault(1, "ecc").on_fault(&format!("echo '{after}' >/{file}"));
        let run = node.check("");
        assert_eq!(outcome(&run), expected, "{run:?}");
        assert!(texts(&run, "untested").contains("the worker ended with signal"), "{run:?}");
    }
}

#[test]
fn a_pass_lists_what_it_could_not_look_at() {
    let node = Node::new();
    frontier(&node).write(format!("{GPU}/ras/aca_umc"), "ue: 0");
    let run = node.sim("mi250x --sysroot root");
    assert_eq!(outcome(&run), "pass");
    for unread in ["memory errors of GPU 0-1,3-7,", "PCIe errors of GPU 0-7,", "the kernel's log"] {
        assert!(texts(&run, "notes").contains(&format!("not looked at: {unread}")), "{run:?}");
    }
}

/// <https://github.com/JuliaGPU/CUDAdrv.jl/issues/106>
#[test]
fn an_error_code_means_the_same_at_any_call() {
    // cuda.h: ECC_UNCORRECTABLE, NVLINK_UNCORRECTABLE, CONTAINED and UNKNOWN.
    for (status, expected) in [(214, "fail"), (220, "fail"), (226, "fail"), (999, "untested")] {
        for function in [
            "cuDevicePrimaryCtxRetain",
            "cuModuleLoadData",
            "cuStreamCreate",
            "cuEventCreate",
            "cuMemAlloc_v2",
            "cuCtxEnablePeerAccess",
            "cuLaunchKernel",
            "cuEventRecord",
            "cuEventQuery",
        ] {
            // A GPU that cannot run our kernels is tested by its copy engines.
            if status == 999 && ["cuModuleLoadData", "cuLaunchKernel"].contains(&function) {
                continue;
            }
            let node = Nvidia::dgx1(&[]);
            let found = outcome(&node.fail(function, SECOND_GPU, status).check("--gpus 0-2"));
            assert!(node.cuda.strikes() > 0, "{function} is not called");
            let wanted = if expected == "fail" { "fail errors[1]" } else { expected };
            assert_eq!(found, wanted, "{function} gave {status}");
        }
    }
}

#[test]
fn the_kernels_log_counts_from_the_first_look_and_only_for_faults_of_the_hardware() {
    let xid = |number: u32| format!("NVRM: Xid (PCI:0000:07:00): {number}, pid=1, name=a, text");
    let forged = format!("a process called {}", xid(79));
    for (priority, message, expected) in [
        (4, xid(79), "fail errors[1]"),
        (4, xid(48).replace("PCI:", ""), "fail errors[1]"),
        (4, xid(94), "warn errors[1]"),
        (4, xid(13), "pass"),
        (4, xid(31), "pass"),
        (4, xid(43), "pass"),
        (4, xid(79).replace("07", "85"), "pass"),
        (12, xid(79), "pass"),
        (4, forged, "pass"),
        (6, "amdgpu 0000:07:00.0: amdgpu: GPU reset begin!".into(), "warn errors[1]"),
        (3, "amdgpu 0000:07:00.0: amdgpu: GPU reset end with ret = -22".into(), "fail errors[1]"),
        (6, "amdgpu 0000:07:00.0: amdgpu: GPU reset end with ret = 0".into(), "pass"),
    ] {
        let node = Nvidia::dgx1(&[]);
        let old = format!("4,7,1000,-;{}", xid(79));
        node.tree.write("dev/kmsg", &old);
        let check = || outcome(&node.check("--gres 0-1 --epilog"));
        assert_eq!(check(), "pass");
        node.tree
            .write("dev/kmsg", format!("{old}\n{priority},8,2000,-;{message}\n SUBSYSTEM=pci"));
        assert_eq!([check(), check()], [expected, "pass"], "{message}");
    }
}

#[test]
fn after_a_reboot_the_whole_log_is_news() {
    let node = Nvidia::dgx1(&[]);
    node.tree.write("dev/kmsg", "4,900,1000,-;NVRM: Xid (PCI:0000:07:00): 79, pid=1");
    assert_eq!(outcome(&node.check("--gpus 0,1")), "pass");
    node.tree.write("proc/sys/kernel/random/boot_id", "another");
    node.tree.write("dev/kmsg", "4,5,1000,-;NVRM: Xid (PCI:0000:07:00): 79, pid=1");
    assert_eq!(outcome(&node.check("--gpus 0,1")), "fail errors[1]");
}

#[test]
fn ecc_errors_count_from_zero_after_a_reboot_and_those_from_before_it_only_warn() {
    let node = Nvidia::dgx1(&[]);
    node.check("--job 1 --gres 0-1 --epilog").exits(0);
    node.nvml.set(0, "ecc_uncorrected", 5);
    assert_eq!(outcome(&node.check("--job 2 --gres 0 --epilog --leave-errors")), "fail errors[0]");
    node.tree.write("proc/sys/kernel/random/boot_id", "another");
    node.nvml.set(0, "ecc_uncorrected", 0);
    let run = node.check("--job 3 --gres 0");
    assert_eq!(outcome(&run), "warn errors[0]");
    assert!(reason(&run).ends_with("ECC +5, before the last boot"), "{run:?}");
    node.nvml.set(1, "ecc_uncorrected", 3);
    assert_eq!(outcome(&node.check("--job 4 --gres 1 --epilog")), "fail errors[1]");
}

#[test]
fn a_failed_remap_fails_once_and_warns_for_as_long_as_it_lasts() {
    let node = Nvidia::dgx1(&[]);
    node.nvml.set(0, "remap_failed", 1);
    let outcomes = [(); 3].map(|()| outcome(&node.check("--gpus 0")));
    assert_eq!(outcomes, ["fail errors[0]", "warn errors[0]", "warn errors[0]"]);
}

#[test]
fn an_error_is_tied_to_the_last_job_that_held_its_gpu_and_waits_for_a_check_of_that_gpu() {
    let node = Nvidia::dgx1(&[]);
    node.check("--job 7 --gres 0-1").exits(0);
    node.check("--job 8 --gres 2").exits(0);
    node.nvml.set(1, "ecc_uncorrected", 1);
    assert_eq!(outcome(&node.check("--job 9 --gres 2")), "pass");
    let run = node.check("--job 10 --gres 1");
    assert_eq!(run.json()["findings"][0]["job"], 7);
    assert_eq!(
        reason(&run),
        "0000:07:00.0 (GPU 1) after job 7 has new uncorrectable errors: ECC +1"
    );

    node.nvml.set(1, "ecc_uncorrected", 2);
    let after = node.check("--job 11 --gres 1 --epilog");
    assert_eq!(
        (&after.json()["findings"][0]["job"], &after.json()["transfers"]),
        (&11.into(), &Value::Array(vec![]))
    );
}

/// The sum of the new errors that some reports name.
fn reported(output: &str) -> u32 {
    let findings = output.lines().filter(|line| line.contains(r#""kind":"errors""#));
    let rises = findings.flat_map(|line| line.split("RAS umc +").skip(1));
    rises.map(|rest| rest.split(['"', ';']).next().unwrap().parse::<u32>().unwrap()).sum()
}

#[track_caller]
fn assert_whole(node: &Node) {
    for entry in std::fs::read_dir(node.path("state/simulated")).unwrap() {
        let path = entry.unwrap().path();
        assert!(path.extension().unwrap() != "old", "{path:?}");
        if path.extension().unwrap() == "json" {
            let record: Value = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
            assert_eq!(record["version"], 1);
        }
    }
}

const WATCH: &str = "--json --backend sim --topology mi250x --sysroot root --gpus 2,3";

#[test]
fn no_error_is_lost_when_a_check_is_killed_at_any_moment() {
    let node = Node::new();
    let (tree, umc) = (frontier(&node), format!("{GPU}/ras/umc_err_count"));
    tree.write(&umc, "ue: 0");
    let start = Instant::now();
    node.check(WATCH).exits(0);
    let whole = start.elapsed();
    for turn in 1..=40 {
        tree.write(&umc, format!("ue: {turn}"));
        let mut check = node.command(WATCH).stdout(Stdio::piped()).spawn().unwrap();
        std::thread::sleep(whole * turn / 32);
        check.kill().unwrap();
        let killed = String::from_utf8(check.wait_with_output().unwrap().stdout).unwrap();
        assert_whole(&node);
        let counts = (reported(&killed), reported(&node.check(WATCH).stdout));
        // One that is killed just after its report leaves the error to be reported again.
        assert!(matches!(counts, (1, 0) | (0, 1) | (1, 1)), "turn {turn}: {counts:?}");
    }
}

#[test]
fn of_eight_checks_at_once_exactly_one_reports_each_error() {
    let node = Node::new();
    let (tree, umc) = (frontier(&node), format!("{GPU}/ras/umc_err_count"));
    tree.write(&umc, "ue: 0");
    node.check(WATCH).exits(0);
    for turn in 1..=4 {
        tree.write(&umc, format!("ue: {}", 3 * turn));
        let total: u32 = std::thread::scope(|scope| {
            let checks = [(); 8].map(|()| scope.spawn(|| node.check(WATCH)));
            checks.into_iter().map(|check| reported(&check.join().unwrap().stdout)).sum()
        });
        assert_eq!(total, 3);
        assert_whole(&node);
    }
}

proptest! {
    #[test]
    fn a_damaged_record_of_the_log_never_panics(
        text in mutated("4,18446744073709551615,1,-;NVRM: Xid (PCI:0000:07:00): 79, amdgpu 0000:07:00.0: ")
    ) {
        let event = kernel_log::parse(&String::from_utf8_lossy(&text));
        prop_assert!(event.is_none_or(|(.., event)| event.text.is_ascii()));
    }
}
