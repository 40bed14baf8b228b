//! On AMD's real runtime, over the stand-in for `/dev/kfd`.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use topobind_testkit::common::PROGRAM;
use topobind_testkit::rocm::Rocm;
use topobind_testkit::sysfs::{self, MI210_BUSES};

use crate::nodes::{Report, doctor};

/// Linked MI210. KFD counts them against the order of their buses: 63, 43, 03.
fn cards(count: usize) -> Option<Rocm> {
    Rocm::new(|root| sysfs::cards(root, &MI210_BUSES[..count], 90010))
}

#[track_caller]
fn examine(node: &Rocm, options: &str) -> Report {
    Report::of(doctor(&mut node.command(PROGRAM), &format!("--json {options}")))
}

/// GPU 1 of two has the fault.
#[track_caller]
fn with(fault: &str, options: &str) -> Option<Report> {
    let node = cards(2)?;
    Some(examine(node.fault(1, fault), options))
}

#[test]
fn a_sound_node_passes_every_part() {
    let Some(node) = cards(2) else { return };
    node.tree.write("sys/module/amdgpu/refcnt", 0);
    node.tree.write("sys/bus/pci/devices/0000:43:00.0/ras/umc_err_count", "ue: 0\nce: 3");
    let report = examine(&node, "");
    report.is("pass").has("ok runtime", "GPU 0-1 in the order");
    let cases =
        "reordered by ordinal, reordered by UUID, narrowed by ordinal, narrowed by UUID, no GPU";
    for runtime in ["ROCR", "HIP", "CUDA"] {
        report.has("ok variables", &format!("{runtime}_VISIBLE_DEVICES works: {cases}"));
    }
    let system = &report.0["system"];
    assert!(system["runtime"].as_str().unwrap().starts_with("HIP 6.3."), "{system}");
    assert!(system["library"].as_str().unwrap().contains("/libamdhip64.so.6."), "{system}");
    assert_eq!(system["driver"], "amdgpu, as it comes with the kernel");
    assert_eq!(
        report.0["simulated"], true,
        "its /sys is a copy, though mounted in the real one's place"
    );
    assert_eq!(report.reading("ras/umc_err_count"), ["[1] value ue 0, ce 3"]);

    // Of ten memories and none, a CPU takes any two, and a kernel all but unpinned memory. A copy
    // engine copies between any memories, and sets all but that one.
    let each = (11 * 11 - 1) + (10 * 10 - 1) + (10 * 10 + 9);
    assert_eq!(report.counts("memories"), [2 * each, 0]);
    assert_eq!(report.rates("GPU 0", "GPU 1"), [50.0, 50.0]);
    assert_eq!(report.rates("NUMA node 0", "GPU 1"), [25.0, 25.0]);
}

#[test]
fn partitions_are_listed_one_by_one_and_each_is_given_work() {
    let node = Rocm::new(|root| {
        let tree = sysfs::mi300x_pair(root, 2);
        // ROCr signals by atomics only if a GPU has a link to the first NUMA node, and the stand-in
        // times no other copy.
        for gpu in [2, 3] {
            tree.kfd_link("p2p_links", gpu, 0, sysfs::PCIE, 52, (0, 64_000));
        }
        tree
    });
    let Some(node) = node else { return };
    examine(&node, "").is("pass").has("ok runtime", "GPU 0-3").has("ok transfers", "on GPU 0,2");
    assert_eq!(node.used(), [0, 1, 2, 3]);
}

#[test]
fn gpus_that_a_variable_hides_get_no_work() {
    let Some(node) = cards(2) else { return };
    let mut command = node.fault(0, "block").command(PROGRAM);
    let report = Report::of(doctor(command.env("ROCR_VISIBLE_DEVICES", "1"), "--json"));
    report.is("warn runtime").has("warning runtime", "hides GPU 0").has("ok transfers", "on GPU 1");
    assert_eq!(node.used(), [1]);
}

#[test]
fn a_user_who_may_not_open_the_gpus_is_told_so_and_fails_nothing() {
    let Some(node) = cards(1) else { return };
    let directory = tempfile::tempdir().unwrap();
    fs::copy(PROGRAM, directory.path().join("topobind")).unwrap();
    fs::set_permissions(directory.path(), Permissions::from_mode(0o755)).unwrap();
    fs::set_permissions(node.root().join("dev/dri/renderD128"), Permissions::from_mode(0o660))
        .unwrap();
    let mut command = node.command("setpriv");
    command.args(["--reuid=65534", "--regid=65534", "--clear-groups"]);
    let report = Report::of(doctor(command.arg(directory.path().join("topobind")), "--json"));
    report.is("untested runtime variables check transfers rates");
    report.has("untested runtime", "may not open the device file of GPU 0");
}

#[test]
fn wrong_data_between_gpus_fails_the_links_and_nothing_within_a_gpu() {
    let Some(report) = with("corrupt", "") else { return };
    report.is("fail check transfers").has("error check", "(GPU 0-1) delivered wrong data");
    report
        .has("error transfers", "(G1->G1->G0): wrong data")
        .has("ok transfers", "executor: 656 verified");
}

#[test]
fn a_gpu_with_slow_links_fails_the_check() {
    let Some(node) = cards(3) else { return };
    examine(node.fault(1, "slow"), "").is("fail check").has("error check", "0000:43:00.0 (GPU 1)");
}

#[test]
fn a_gpu_that_breaks_down_is_named_and_the_other_is_still_tried() {
    for (fault, expected, words) in [
        ("idle", "fail transfers", "verify kernel"),
        ("hang", "fail check transfers", "no progress on GPU 1"),
        ("ecc", "fail transfers", "the worker ended"),
        ("poison", "fail transfers", "the worker ended"),
        ("no-queue", "fail transfers", ""),
    ] {
        let Some(report) = with(fault, "") else { return };
        report.is(expected).has("error transfers 0000:43:00.0 (GPU 1)", words);
        report.has("ok transfers", "executor: 328 verified on GPU 0").has("ok variables", "");
    }
}

#[test]
fn a_call_that_never_returns_costs_the_deadline_and_no_other_gpu() {
    let Some(report) = with("block", "--deadline 30") else { return };
    report
        .is("fail transfers")
        .has("error transfers 0000:43:00.0 (GPU 1)", "did not answer within 30s");
    report.has("ok transfers", "on GPU 0");
}

#[test]
fn a_driver_that_refuses_a_gpu_fails_the_runtime() {
    let Some(report) = with("no-vm", "") else { return };
    report.is("fail runtime").has("untested transfers", "not tried").has("ok readings", "");
}

#[test]
fn a_gpu_whose_memory_is_taken_is_untested() {
    let Some(report) = with("busy", "") else { return };
    report.is("untested check transfers").has("untested transfers 0000:43:00.0 (GPU 1)", "busy");
    // Only the copies for the rates, of 4 times 5 MiB at each end, outgrow its 32 MiB.
    let Some(node) = cards(1) else { return };
    examine(node.fault(0, "full"), "--kibibytes 5120")
        .is("untested rates")
        .has("untested rates", "needs 40 MiB");
}
