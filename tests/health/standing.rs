//! An error stands until a reboot or until it is accepted, and a condition for as long as it lasts.

use std::process::Stdio;

use crate::machines::Nvidia;
use crate::support::{outcome, reason, texts};

#[test]
fn an_error_from_before_the_first_look_stands_but_none_from_before_the_boot() {
    let node = Nvidia::dgx1(&[]);
    node.nvml.set(1, "ecc_uncorrected", 2).set(2, "ecc_earlier", 40);
    for _ in 0..3 {
        assert_eq!(node.look(""), "fail errors[1]");
    }
    assert_eq!(outcome(&node.check("--gpus 0,2")), "pass");
    node.reboot().nvml.set(1, "ecc_uncorrected", 0).set(1, "ecc_earlier", 2);
    assert_eq!(node.look(""), "pass");
}

#[test]
fn a_reload_of_the_driver_hides_no_error() {
    let node = Nvidia::dgx1(&[]);
    node.nvml.set(1, "ecc_uncorrected", 1);
    assert_eq!(node.look(""), "fail errors[1]");
    // That of GPU 2 came and went between two looks.
    node.nvml.set(1, "ecc_uncorrected", 0).set(1, "ecc_earlier", 1).set(2, "ecc_earlier", 1);
    assert_eq!(node.look(""), "fail errors[1] errors[2]");
}

#[test]
fn clear_accepts_what_stands_on_the_gpus_named_and_later_errors_count_anew() {
    let node = Nvidia::dgx1(&[]);
    node.xid(2, "79, GPU has fallen off the bus.").nvml.set(1, "ecc_uncorrected", 2);
    let cleared = node.check("--clear --gpus 1").exits(0);
    assert!(
        texts(&cleared, "notes")
            .contains("accepted: 0000:07:00.0 (GPU 1) has uncorrectable errors: ECC +2")
    );
    assert_eq!(node.look(""), "fail errors[2]");
    node.check("--clear").exits(0);
    assert_eq!(node.look(""), "pass");
    node.node.status("--state state").exits(0);
    node.nvml.set(1, "ecc_uncorrected", 3);
    assert!(reason(&node.check("--gpus 1").exits(1)).ends_with("ECC +1"));
}

#[test]
fn wrong_data_stands_although_the_next_transfers_are_right() {
    let mut node = Nvidia::dgx1(&[(1, "corrupt")]);
    let first = outcome(&node.check("--gpus 0-3"));
    assert_eq!(first, "fail corrupt[1]");
    assert_eq!(
        [outcome(&node.with(&[]).check("--gpus 0-3")), node.look("")],
        [first.clone(), first]
    );
    assert_eq!(outcome(&node.reboot().check("--gpus 0-3")), "pass");
}

#[test]
fn each_line_of_the_kernels_log_has_its_verdict_at_every_look() {
    let xid = |text: &str| format!("NVRM: Xid (PCI:0000:07:00): {text}");
    let sxid = |text: &str| format!("nvidia-nvswitch2: SXid (PCI:0000:c4:00.0): 11004, {text}");
    let nvlink =
        |words: &str| xid(&format!("74, pid=1, NVLink: fatal error detected on link 2({words})"));
    let action =
        |to: &str| xid(&format!("154, GPU recovery action changed from 0x0 (None) to {to}"));
    let amd = |text: &str| format!("amdgpu 0000:07:00.0: {text}");
    let (fails, warns) = ("fail errors[1]", "warn errors[1]");
    for (message, expected) in [
        (xid("79, pid=1, name=a, GPU has fallen off the bus."), fails),
        (xid("48, pid=1").replace("PCI:", ""), fails),
        (xid("171, pid=1"), fails),
        (xid("94, pid=1"), warns),
        (xid("167, pid=1"), warns),
        (xid("13, pid=1"), "pass"),
        (xid("43, pid=1, name=Fatal"), "pass"),
        (xid("149, NETIR_LINK_EVT Fatal XC0 i0 Link 04 (0x0 0x0)"), fails),
        (xid("145, pid=1, name=Fatal, RLW_REMAP Nonfatal XC0 i0 Link 00 (0x4 0x0)"), warns),
        (xid("146, pid=1, name=Nonfatal, TLW_CTRL Fatal XC0 i0 Link 00 (0x4 0x0)"), fails),
        (nvlink("0x10000, 0x0, 0x0"), fails),
        (nvlink("0x1, 0x0, 0x8"), fails),
        (nvlink("0x40800001, 0x0, 0x0"), warns),
        (action("0x2 (Node Reboot Required)"), fails),
        (action("0x3 (Drain P2P)"), warns),
        (sxid("Fatal, Link 8 ingress"), "fail errors[]"),
        (sxid("Non-fatal, Link 8 ingress"), "warn errors[]"),
        (sxid("Severity 1 Engine instance 8"), "pass"),
        ("NVRM: GPU 0000:07:00.0: GPU has fallen off the bus.".into(), fails),
        (r"NVRM: The NVIDIA GPU 0000:07:00.0\x0aNVRM: installed in this system has\x0aNVRM: fallen off the bus".into(), fails),
        (format!("a process called {}", xid("79, pid=1")), "pass"),
        (amd("amdgpu: GPU reset begin!"), warns),
        (amd("amdgpu: GPU reset end with ret = -22"), fails),
        (amd("amdgpu: GPU reset end with ret = 0"), "pass"),
        (amd("{2}uncorrectable hardware error(ERREVENT_ATHUB_INTERRUPT) detected!"), fails),
        ("[drm] Uncorrectable error ERREVENT_ATHUB_INTERRUPT".into(), "fail errors[]"),
    ] {
        let node = Nvidia::dgx1(&[]);
        node.log(&message);
        assert_eq!([node.look(""), node.look("")], [expected; 2], "{message}");
    }
}

#[test]
fn a_line_counts_only_if_the_kernel_wrote_it_and_stands_after_the_log_has_lost_it() {
    let node = Nvidia::dgx1(&[]);
    node.tree.write("dev/kmsg", "12,0,0,-;NVRM: Xid (PCI:0000:07:00): 79, pid=1");
    assert_eq!(node.look(""), "pass");
    assert_eq!(node.xid(1, "79, pid=1").look(""), "fail errors[1]");
    node.tree.write("dev/kmsg", "6,9000,0,-;later");
    assert_eq!(node.look(""), "fail errors[1]");
}

#[test]
fn the_driver_can_take_back_its_request_for_a_reset() {
    let node = Nvidia::dgx1(&[]);
    let action =
        |change| node.xid(1, &format!("154, GPU recovery action changed from {change}")).look("");
    assert_eq!(action("0x0 (None) to 0x1 (GPU Reset Required)"), "fail errors[1]");
    assert_eq!(action("0x1 (GPU Reset Required) to 0x0 (None)"), "pass");
}

#[test]
fn a_condition_counts_for_as_long_as_it_lasts_and_no_clear_ends_it() {
    for (name, value, expected) in [
        ("recovery_action", 1, "fail errors[2]"),
        ("recovery_action", 3, "warn errors[2]"),
        ("remap_failed", 1, "fail errors[2]"),
        ("remap_pending", 1, "warn errors[2]"),
        ("fabric_status", 23, "fail unusable[2]"),
        ("clock_reasons", 0x88, "warn throttled[2]"),
        ("clock_reasons", 0x48, "warn throttled[2]"),
        ("clock_reasons", 0x08, "warn throttled[2]"),
        // Software's own limits on power and heat.
        ("clock_reasons", 0x24, "pass"),
    ] {
        let node = Nvidia::dgx_h100();
        node.nvml.set(2, "fabric_state", 3).set(2, name, value);
        let looks =
            [node.look(""), outcome(&node.check("--clear")), outcome(&node.check("--gpus 2"))];
        assert_eq!(looks, [expected; 3], "{name}");
        node.nvml.set(2, name, 0);
        assert_eq!(node.look(""), "pass");
        node.node.status("--state state").exits(0);
    }
}

#[test]
fn a_gpu_that_needs_a_reset_fails_although_the_runtime_calls_it_busy() {
    let node = Nvidia::dgx1(&[(2, "busy")]);
    node.nvml.set(2, "recovery_action", 1);
    assert_eq!(outcome(&node.check("--gpus 0-2")), "fail errors[2]");
}

#[test]
fn a_hung_nvml_hides_neither_the_log_nor_the_counters_nor_the_ports() {
    for function in ["nvmlInit_v2", "nvmlDeviceGetTotalEccErrors"] {
        let node = Nvidia::dgx1(&[]);
        assert_eq!(node.ports_up().look(""), "pass");
        node.nvml.delay(function, 600_000);
        assert_eq!(outcome(&node.check("--deadline 8")), "untested");
        node.xid(1, "79, pid=1").port(0, "state", "1: DOWN");
        let found = texts(&node.check("--deadline 8").exits(1), "findings");
        assert!(
            found.contains("0000:07:00.0") && found.contains("Xid 79") && found.contains("is down"),
            "{found}"
        );
    }
}

#[test]
fn the_site_gives_its_own_verdicts_by_kind_or_by_code() {
    let node = Nvidia::dgx1(&[]);
    node.xid(0, "31, pid=1").xid(1, "63, pid=1").xid(2, "119, pid=1");
    for (options, expected) in [
        ("", "fail errors[2] errors[1]"),
        ("--warn xid:119", "warn errors[1] errors[2]"),
        ("--ignore errors --fail XID:63", "fail errors[1]"),
        ("--ignore xid:63,xid:119 --warn xid:31", "warn errors[0]"),
        ("--fail errors", "fail errors[1] errors[2]"),
        ("--ignore errors", "pass"),
    ] {
        assert_eq!(node.look(options), expected, "{options}");
    }
    node.check("--fail xid:many").exits(2).says("is no finding (kinds: hung,");
}

#[test]
fn checks_at_once_all_report_an_error_and_count_it_once() {
    let node = Nvidia::dgx1(&[]);
    node.nvml.set(1, "ecc_uncorrected", 3);
    let start = |_| node.command("--epilog --gres 0-7").stdout(Stdio::piped()).spawn().unwrap();
    for check in Vec::from_iter((0..8).map(start)) {
        let report = String::from_utf8(check.wait_with_output().unwrap().stdout).unwrap();
        assert!(report.contains("\"verdict\":\"fail\"") && report.contains("ECC +3\""), "{report}");
    }
}

#[test]
fn status_and_the_metrics_show_what_stands_whichever_gpus_the_last_look_had() {
    let node = Nvidia::dgx1(&[]);
    node.xid(5, "119, pid=1");
    assert_eq!(outcome(&node.check("--gpus 0,1 --prometheus check.prom")), "pass");
    assert!(node.node.status("--state state").exits(1).stdout.contains("(GPU 5) logged Xid 119"));
    let metrics = node.node.read("check.prom");
    for series in ["check_verdict{verdict=\"fail\"", "finding{kind=\"errors\",part=\"GPU 5\""] {
        assert!(
            metrics.lines().any(|line| line.contains(series) && line.ends_with(" 1")),
            "{metrics}"
        );
    }
}

#[test]
fn a_port_that_is_still_down_after_a_reboot_warns_until_that_is_accepted() {
    let node = Nvidia::dgx1(&[]);
    assert_eq!(node.ports_up().look(""), "pass");
    assert_eq!(node.port(1, "state", "1: DOWN").look(""), "fail network[]");
    assert_eq!(node.reboot().look(""), "warn network[]");
    node.check("--clear").exits(0);
    assert_eq!(node.look(""), "pass");
}

#[test]
fn a_forced_baseline_accepts_a_cable_that_is_out() {
    let node = Nvidia::dgx1(&[]);
    assert_eq!(node.ports_up().look(""), "pass");
    node.port(1, "state", "1: DOWN").check("--save-baseline --force").exits(0);
    assert_eq!(node.look(""), "pass");
}

#[test]
fn what_one_cause_can_do_to_many_nodes_is_no_damage() {
    let is_damage =
        |node: &Nvidia| node.check("--epilog --gres 0-7").exits(1).json()["damage"] == true;
    let node = Nvidia::dgx1(&[]);
    node.tree.write("sys/bus/pci/devices/0000:06:00.0/aer_dev_nonfatal", "TOTAL_ERR_NONFATAL 1");
    assert!(!is_damage(&node));
    node.nvml.set(0, "ecc_uncorrected", 1);
    assert!(is_damage(&node));
    // NVML's statuses for a GPU that needs a reset, and for one that is lost.
    for (status, damage) in [(16, false), (15, true)] {
        let node = Nvidia::dgx1(&[]);
        node.nvml.fail("nvmlDeviceGetPcieReplayCounter", status);
        assert_eq!(is_damage(&node), damage);
    }
}

#[test]
fn a_node_whose_driver_has_not_loaded_fails() {
    let node = Nvidia::dgx1(&[]);
    std::fs::remove_dir_all(node.tree.root().join("proc/driver/nvidia")).unwrap();
    let run = node.node.check("--sysroot root --json").exits(1);
    assert!(reason(&run).contains("has no driver") && run.json()["damage"] != true);
}

#[test]
fn two_verdicts_for_one_finding_are_refused() {
    Nvidia::dgx1(&[])
        .check("--warn errors --fail errors")
        .exits(2)
        .says("errors is also given to fail");
}
