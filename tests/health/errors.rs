//! An error counts wherever it turns up.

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
fn an_error_is_tied_to_the_last_job_that_held_its_gpu_and_waits_for_a_check_of_that_gpu() {
    let node = Nvidia::dgx1(&[]);
    node.check("--job 7 --gres 0-1").exits(0);
    node.check("--job 8 --gres 2").exits(0);
    node.nvml.set(1, "ecc_uncorrected", 1);
    assert_eq!(outcome(&node.check("--job 9 --gres 2")), "pass");
    let run = node.check("--job 10 --gres 1");
    assert_eq!(run.json()["findings"][0]["job"], 7);
    assert_eq!(reason(&run), "0000:07:00.0 (GPU 1) after job 7 has uncorrectable errors: ECC +1");

    node.nvml.set(1, "ecc_uncorrected", 2);
    let after = node.check("--job 11 --gres 1 --epilog");
    assert_eq!(
        (&after.json()["findings"][0]["job"], &after.json()["transfers"]),
        (&11.into(), &Value::Array(vec![]))
    );
}

/// The sum of the errors that some reports name.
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
        check.wait().unwrap();
        assert_whole(&node);
        assert_eq!(reported(&node.check(WATCH).stdout), turn);
    }
}

proptest! {
    #[test]
    fn a_damaged_record_of_the_log_never_panics(
        text in mutated("4,18446744073709551615,1,-;NVRM: Xid (PCI:0000:07:00): 79, amdgpu 0000:07:00.0: ")
    ) {
        let event = kernel_log::parse(&String::from_utf8_lossy(&text));
        prop_assert!(event.is_none_or(|logged| logged.fault.text.is_ascii()));
    }
}
