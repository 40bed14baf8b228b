//! The readings of NVML, sysfs, the kernel's log and the adapters.

use topobind_testkit::nvml::{
    CRASH, DRIVER_NOT_LOADED, GPU_IS_LOST, NO_PERMISSION, NOT_SUPPORTED, UNKNOWN,
};

use crate::nodes::{Nvidia, Report};

#[test]
fn each_reading_shows_its_value_and_like_answers_share_a_row() {
    let node = Nvidia::new(&["", "", ""]);
    node.nvml.set(1, "ecc_corrected", 7).set(2, "nvlink_crc", 4).set(0, "compute_mode", 3);
    node.set(0, "aer_dev_correctable", "RxErr 1\nBadTLP 1\nTOTAL_ERR_COR 2");
    node.set(2, "../aer_rootport_total_err_fatal", "0");
    node.tree.write("dev/kmsg", "6,1,100,-;nothing of a GPU");
    let report = node.report();
    for (name, answers) in [
        ("corrected ECC errors", &["[0,2] value 0", "[1] value 7"][..]),
        ("NVLinks up", &["[0,1,2] value 4"]),
        ("NVLink errors", &["[0,1] value 0", "[2] value 4"]),
        ("compute mode", &["[0] value exclusive", "[1,2] value shared"]),
        ("PCIe link", &["[0,1,2] value Gen3 x16"]),
        ("current_link_speed", &["[0,1,2] value 8.0 GT/s PCIe"]),
        ("aer_dev_correctable", &["[0] value TOTAL_ERR_COR 2", "[1,2] unsupported"]),
        ("../aer_rootport_total_err_fatal", &["[0,1] unsupported", "[2] value 0"]),
        ("/dev/kmsg", &["[] value 0 errors"]),
    ] {
        assert_eq!(report.is("pass").reading(name), answers, "{name}");
    }
}

#[test]
fn a_call_of_nvml_that_fails_is_an_error_and_one_that_is_not_supported_is_none() {
    for (function, name) in [
        ("nvmlDeviceGetHandleByPciBusId_v2", "the device"),
        ("nvmlDeviceGetTotalEccErrors", "uncorrected ECC errors"),
        ("nvmlDeviceGetPcieReplayCounter", "PCIe replays"),
        ("nvmlDeviceGetComputeRunningProcesses_v3", "compute processes"),
        ("nvmlDeviceGetComputeMode", "compute mode"),
        ("nvmlDeviceGetFieldValues", "memory repairs"),
        ("nvmlDeviceGetGpuFabricInfo", "NVSwitch fabric"),
        ("nvmlDeviceGetCurrPcieLinkWidth", "PCIe link"),
    ] {
        let node = Nvidia::new(&[""]);
        node.nvml.fail(function, UNKNOWN);
        let failed = node.report();
        failed.is("fail readings").has("error readings", &format!("{name} of GPU 0: {function}"));
        assert_eq!(failed.reading(name), [format!("[0] error {function}: Unknown Error")]);
        node.nvml.fail(function, NOT_SUPPORTED);
        assert_eq!(node.report().is("pass").reading(name), ["[0] unsupported"]);
    }
}

#[test]
fn each_bad_state_that_nvml_tells_of_is_found() {
    for (name, value, expected, words) in [
        ("open", GPU_IS_LOST, "fail readings check", "the device of GPU 1"),
        ("omitted", 1, "fail readings", "the device of GPU 1"),
        ("links_down", 4, "fail check", "(GPU 0-1) has 2 NVLinks up one way, and 0"),
        ("remap_pending", 1, "warn check", "needs a reset"),
        ("fabric_state", 1, "warn check", "(GPU 1) still waits for the fabric manager"),
    ] {
        let node = Nvidia::new(&["", "", ""]);
        node.tree.write("dev/nvidia1", "");
        node.nvml.set(1, name, value);
        node.report().is(expected).has("", words);
    }
}

#[test]
fn a_call_that_discovery_needs_fails_the_topology() {
    for function in ["nvmlDeviceGetCount_v2", "nvmlDeviceGetMigMode"] {
        let node = Nvidia::new(&[""]);
        node.nvml.fail(function, UNKNOWN);
        node.report().is("fail topology").has("error topology", function);
    }
    for function in
        ["nvmlDeviceGetHandleByIndex_v2", "nvmlDeviceGetPciInfo_v3", "nvmlDeviceGetUUID"]
    {
        let node = Nvidia::new(&[""]);
        node.nvml.fail(function, UNKNOWN);
        node.report().is("warn topology");
    }
}

#[test]
fn what_only_root_may_read_warns() {
    let node = Nvidia::new(&[""]);
    node.nvml.fail("nvmlDeviceGetPcieReplayCounter", NO_PERMISSION);
    node.report().is("warn readings").has("warning readings", "PCIe replays of GPU 0");
}

#[test]
fn nvml_that_does_not_start_or_crashes_hides_neither_sysfs_nor_the_transfers() {
    for (function, status, expected, words) in [
        ("nvmlInit_v2", DRIVER_NOT_LOADED, "fail topology readings", "Driver Not Loaded"),
        ("nvmlInit_v2", CRASH, "fail topology readings", "while reading the library"),
        (
            "nvmlDeviceGetGpuFabricInfo",
            CRASH,
            "fail readings",
            "while reading NVSwitch fabric of GPU 0",
        ),
        ("nvmlDeviceGetComputeMode", GPU_IS_LOST, "fail readings check", "GPU is lost"),
    ] {
        let node = Nvidia::new(&[""]);
        node.nvml.fail(function, status);
        let report = node.report();
        report.is(expected).has("error readings", words).has("ok transfers", "111 verified");
        assert_eq!(report.reading("current_link_width"), ["[0] value 16"]);
    }
}

#[test]
fn a_reading_that_never_returns_is_named() {
    let node = Nvidia::new(&[""]);
    node.nvml.delay("nvmlDeviceGetPcieReplayCounter", 86_400_000);
    let report = Report::of(node.run("--json --deadline 15"));
    report
        .is("fail readings")
        .has("error readings", "PCIe replays of GPU 0, the driver did not answer");
    report.has("untested check", "").has("ok transfers", "");
}

#[test]
fn a_file_that_makes_no_sense_is_an_error() {
    let node = Nvidia::new(&[""]);
    node.set(0, "aer_dev_fatal", "TOTAL 0");
    node.report()
        .is("fail readings")
        .has("error readings", r#"aer_dev_fatal of GPU 0: it says "TOTAL 0""#);
}

#[test]
fn grave_errors_fail_whether_from_before_the_run_or_during_it() {
    let node = Nvidia::new(&[""]);
    node.nvml.set(0, "ecc_uncorrected", 2);
    node.tree.write("dev/kmsg", "4,7,100,-;NVRM: Xid (PCI:0000:1b:00): 48, pid=1");
    node.report().is("fail check").has("error", "ECC +2").has("error", "Xid 48");
    node.tree.write("dev/kmsg", "");
    node.nvml.set(0, "ecc_uncorrected", 0).grow(0, "ecc_uncorrected", 1);
    node.report().is("fail check").has("error check", "has uncorrectable errors: ECC +");
    node.nvml.set(0, "ecc_uncorrected", 0).set(0, "remap_failed", 1);
    assert_eq!(
        node.report().is("fail check").reading("memory repairs"),
        ["[0] value one has failed"]
    );
}

#[test]
fn each_port_is_shown_with_its_state_and_its_gpus() {
    let node = Nvidia::new(&[""]);
    node.tree.nic("pci0000:18/0000:18:02.0/0000:1c:00.0", 0x15b3, 0, "infiniband", "mlx5_0");
    let set = |file: &str, text: &str| {
        node.tree.write(
            format!("sys/bus/pci/devices/0000:1c:00.0/infiniband/mlx5_0/ports/1/{file}"),
            text,
        );
    };
    node.report().is("warn adapters").has("warning adapters", "no port of mlx5_0");
    set("state", "4: ACTIVE");
    set("rate", "200 Gb/sec (4X HDR)");
    set("link_layer", "InfiniBand");
    set("counters/link_downed", "9");
    let report = node.report();
    report.is("pass").has(
        "ok adapters",
        "mlx5_0:1 at 0000:1c:00.0 is up, InfiniBand, 200 Gb/s, nearest to GPU 0",
    );
    assert_eq!(report.reading("infiniband/mlx5_0/ports/1/counters/link_downed"), ["[] value 9"]);
    set("state", "1: DOWN");
    node.report()
        .is("warn check adapters")
        .has("warning", "mlx5_0:1 at 0000:1c:00.0 is down")
        .has("warning", "of GPU 0");
    set("state", "");
    node.report().is("fail adapters").has("error adapters", "cannot tell whether mlx5_0:1");
}

#[test]
fn a_recoverable_event_warns_and_a_fatal_pcie_error_fails() {
    let node = Nvidia::new(&[""]);
    node.tree.write("dev/kmsg", "4,7,100,-;NVRM: Xid (PCI:0000:1b:00): 54, pid=1");
    node.report().is("warn check").has("warning check", "Xid 54");
    node.set(0, "aer_dev_fatal", "TOTAL_ERR_FATAL 1");
    node.report().is("fail check").has("error check", "fatal +1");
}
