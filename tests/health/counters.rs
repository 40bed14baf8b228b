//! Error counters and PCIe links, from synthetic sysfs trees and the stand-in for NVML.

use std::fs;

use proptest::prelude::*;
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use topobind_gpu::check::judge::criteria::Criteria;
use topobind_gpu::check::probe::ProbeConfig;
use topobind_gpu::check::run::sysfs::{counter, link};

use crate::common::Run;
use crate::nvml::Nvml;
use crate::support::{Node, examine, machine_of, mutated, outcome, reason, simulator, summary};
use crate::sysfs::{self, Sysfs};

/// GPU 2 of `mi250x`, and its root port.
pub const GPU: &str = "sys/devices/pci0000:c8/0000:c8:01.1/0000:c9:00.0";
const PORT: &str = "sys/devices/pci0000:c8/0000:c8:01.1";

/// The second of two checks between which one file changes. A third must find the same.
fn after_changing(machine: &str, file: &str, before: &str, after: &str) -> Run {
    let node = Node::new();
    let minors = [0, 1, 2, 3, 4, 5, 6, 7];
    let tree =
        if machine == "dgx1" { sysfs::dgx1(&node.path("root"), minors) } else { frontier(&node) };
    Nvml::dgx1(&node.path("lib"), minors);
    let check = || node.sim(&format!("{machine} --sysroot root --gpus 1,2"));
    tree.write(file, before);
    assert_eq!(outcome(&check()), "pass");
    tree.write(file, after);
    let found = check();
    assert_eq!(outcome(&check()), outcome(&found));
    found
}

#[test]
fn an_uncorrectable_error_fails_and_many_corrected_ones_warn() {
    let (umc, xgmi) =
        (&format!("{GPU}/ras/umc_err_count"), &format!("{GPU}/ras/xgmi_wafl_err_count"));
    let (fatal, nonfatal) = (&format!("{PORT}/aer_dev_fatal"), &format!("{GPU}/aer_dev_nonfatal"));
    let (correctable, replays) =
        (&format!("{GPU}/aer_dev_correctable"), &format!("{GPU}/pcie_replay_count"));
    for (file, before, after, expected) in [
        (umc, "ue: 0\nce: 900\nde: 0", "ue: 0\nce: 900\nde: 0", "pass"),
        (umc, "ue: 0\nce: 0", "ue: 8\nce: 0", "fail errors[2]"),
        (xgmi, "ue: 0\nce: 0", "ue: 1\nce: 0", "fail errors[2]"),
        (umc, "ue: 0\nce: 0\nde: 0", "ue: 0\nce: 0\nde: 1", "fail errors[2]"),
        (&format!("{GPU}/ras/aca_umc"), "ue: 0\nce: 0", "ue: 3\nce: 0", "fail errors[2]"),
        (&format!("{PORT}/aer_rootport_total_err_fatal"), "0", "1", "fail errors[2]"),
        (umc, "Query currently inaccessible", "ue: 7\nce: 0", "fail errors[2]"),
        (umc, "ue: 0\nce: 0", "ue: 0\nce: 3", "pass"),
        (umc, "ue: 0\nce: 0", "ue: 0\nce: 50", "warn errors[2]"),
        (replays, "10", "5000", "warn errors[2]"),
        (correctable, "BadTLP 0\nTOTAL_ERR_COR 0", "BadTLP 99\nTOTAL_ERR_COR 99", "warn errors[2]"),
        (fatal, "DLP 0\nTOTAL_ERR_FATAL 0", "DLP 1\nTOTAL_ERR_FATAL 1", "fail errors[2]"),
        (
            nonfatal,
            "CmpltTO 0\nTOTAL_ERR_NONFATAL 0",
            "CmpltTO 1\nTOTAL_ERR_NONFATAL 1",
            "fail errors[2]",
        ),
        (nonfatal, "UnsupReq 0\nTOTAL_ERR_NONFATAL 0", "UnsupReq 1\nTOTAL_ERR_NONFATAL 1", "pass"),
    ] {
        assert_eq!(
            outcome(&after_changing("mi250x", file, before, after)),
            expected,
            "{file}: {after}"
        );
    }
    assert_eq!(
        reason(&after_changing("mi250x", umc, "ue: 0", "ue: 2")),
        "simulated: 0000:c9:00.0 (GPU 2) has uncorrectable errors: RAS umc +2"
    );
}

#[test]
fn the_errors_of_a_shared_switch_are_no_gpus_own() {
    let switch = "sys/devices/pci0000:00/0000:00:02.0/0000:03:00.0";
    for (bridge, expected) in [("", "pass"), ("/0000:04:09.0", "fail errors[1]")] {
        let file = format!("{switch}{bridge}/aer_dev_fatal");
        assert_eq!(
            outcome(&after_changing("dgx1", &file, "TOTAL_ERR_FATAL 0", "TOTAL_ERR_FATAL 1")),
            expected
        );
    }
    let shared_port = "sys/devices/pci0000:00/0000:00:02.0/aer_rootport_total_err_fatal";
    assert_eq!(outcome(&after_changing("dgx1", shared_port, "0", "1")), "pass");
}

pub fn frontier(node: &Node) -> Sysfs {
    sysfs::mi250x(&node.path("root"), 1)
}

#[test]
fn counters_that_reading_clears_or_that_block_are_never_opened() {
    let node = Node::new();
    let tree = frontier(&node);
    let watches =
        ["xgmi_error", "pcie_bw", "ras/gpu_vram_bad_pages", "pcie_replay_count"].map(|name| {
            let (file, watch) =
                (format!("{GPU}/{name}"), inotify::init(CreateFlags::NONBLOCK).unwrap());
            tree.write(&file, 0);
            inotify::add_watch(&watch, tree.root().join(file), WatchFlags::OPEN).unwrap();
            watch
        });
    assert_eq!(outcome(&node.sim("mi250x --sysroot root")), "pass");
    let opened = watches.map(|watch| rustix::io::read(watch, &mut [0; 256]).is_ok());
    assert_eq!(opened, [false, false, false, true]);
}

/// <https://github.com/NVIDIA/NVSentinel/issues/890>
#[test]
fn a_pcie_link_that_stays_downtrained_under_load_fails() {
    let (node, check) = (Node::new(), "mi250x --sysroot root --floor 60");
    let tree = frontier(&node);
    let port = |speed: &str, width: u32| {
        tree.write(format!("{PORT}/current_link_speed"), speed);
        tree.write(format!("{PORT}/current_link_width"), width);
    };
    port("16.0 GT/s PCIe", 8);
    assert_eq!(outcome(&node.sim(check)), "fail link[2]");
    port("16.0 GT/s PCIe", 16);
    node.sim(&format!("{check} --save-baseline")).exits(0);
    for (speed, width, expected) in [
        ("16.0 GT/s PCIe", 8, "fail link[2]"),
        ("5.0 GT/s PCIe", 16, "fail link[2]"),
        ("16.0 GT/s PCIe", 12, "pass"),
        ("Unknown", 0, "pass"),
    ] {
        port(speed, width);
        assert_eq!(outcome(&node.sim(check)), expected, "{speed} x{width}");
    }
    port("5.0 GT/s PCIe", 16);
    assert_eq!(
        reason(&node.sim(check)),
        "simulated: host link of 0000:c9:00.0 (GPU 2) runs at 5 GT/s x16 under load, 8.0 GB/s, expected 32"
    );
}

#[test]
fn a_pcie_link_that_is_slow_only_when_idle_passes() {
    for (under_load, expected) in [("16.0 GT/s PCIe", "pass"), ("2.5 GT/s PCIe", "fail link[2]")] {
        let (node, topology) = (Node::new(), machine_of("mi250x"));
        let (tree, speed) = (frontier(&node), format!("{GPU}/current_link_speed"));
        tree.write(&speed, "2.5 GT/s PCIe");
        let config =
            ProbeConfig { sysroot: Some(node.path("root")), ..simulator(&topology, &[], 0) };
        let after_each_round = |_: &[_], _: &mut _| {
            tree.write(&speed, under_load);
            Ok(())
        };
        assert_eq!(
            summary(&examine(config, &Criteria::new(&topology), after_each_round).1),
            expected
        );
    }
}

#[test]
fn a_gpu_at_work_for_another_process_is_left_alone() {
    let node = Node::new();
    frontier(&node).write(format!("{GPU}/gpu_busy_percent"), 100);
    let run = node.sim("mi250x --sysroot root --fault slow:2:0.1 --floor 60");
    assert_eq!(outcome(&run), "untested");
    assert!(reason(&run).contains("(GPU 2): it is busy") && !run.stdout.contains("\"G2\""));
}

#[test]
fn nvml_gives_errors_lanes_links_and_processes() {
    type Change = fn(&Nvml) -> &Nvml;
    let cases: [(Change, &str); 14] = [
        (|nvml| nvml.set(3, "ecc_uncorrected", 5), "fail errors[3]"),
        (|nvml| nvml.set(3, "remap_failed", 1), "fail errors[3]"),
        (|nvml| nvml.set(3, "remap_pending", 1), "warn errors[3]"),
        (|nvml| nvml.set(3, "fabric_state", 3).set(3, "fabric_status", 999), "fail unusable[3]"),
        (|nvml| nvml.set(3, "open", crate::nvml::GPU_IS_LOST), "fail missing[3]"),
        (|nvml| nvml.set(3, "links_asleep", 18), "pass"),
        (|nvml| nvml.grow(3, "ecc_uncorrected", 1), "fail errors[3]"),
        (|nvml| nvml.grow(3, "ecc_corrected", 1), "pass"),
        (|nvml| nvml.grow(3, "nvlink_crc", 1000), "warn errors[3]"),
        (|nvml| nvml.grow(3, "pcie_replays", 1000), "warn errors[3]"),
        (|nvml| nvml.set(3, "pcie_width", 8), "fail link[3]"),
        (|nvml| nvml.set(3, "links_down", 18), "fail link[3]"),
        (|nvml| nvml.set(3, "processes", 1), "untested"),
        (|nvml| nvml.fail("nvmlInit_v2", crate::nvml::DRIVER_NOT_LOADED), "pass"),
    ];
    let (node, check) = (Node::new(), "dgx-h100 --sysroot . --floor 60");
    Nvml::dgx_h100(&node.path("lib"));
    node.sim(&format!("{check} --save-baseline")).exits(0);
    for (number, (change, expected)) in cases.into_iter().enumerate() {
        change(&Nvml::dgx_h100(&node.path("lib")));
        assert_eq!(outcome(&node.sim(check)), expected, "case {number}");
        fs::remove_file(node.path("state/simulated/health.json")).unwrap();
    }
}

#[test]
fn the_simulator_reads_nothing_of_the_real_machine() {
    let node = Node::new();
    let nvml = Nvml::dgx_h100(&node.path("lib"));
    assert_eq!((outcome(&node.sim("dgx-h100")), nvml.starts()), ("pass".into(), 0));
    fs::remove_dir_all(node.path("state")).unwrap();
    assert_eq!((outcome(&node.sim("dgx-h100 --sysroot .")), nvml.starts()), ("pass".into(), 1));
}

proptest! {
    #[test]
    fn damaged_sysfs_text_never_panics(text in mutated("16.0 GT/s PCIe\nue: 1\nTOTAL_ERR_COR 18446744073709551615\n")) {
        let text = String::from_utf8_lossy(&text);
        let _ = (counter(&text, "ue"), counter(&text, "TOTAL_ERR_COR"));
        prop_assert!(link(&text, "16").is_none_or(|link| link.gbps() > 0.0 && link.gbps().is_finite()));
    }
}
