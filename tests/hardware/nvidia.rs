//! Discovery, variables, transfers and rates on the stand-ins for CUDA and NVML.

use serde_json::json;
use topobind_gpu::driver::gpu::api::declarations;
use topobind_testkit::cuda::{self, CRASH, Cuda, FOR_EVER, Fault};
use topobind_testkit::sysfs::{self, Pci};

use crate::nodes::{ADDRESSES, Nvidia, Report};

#[test]
fn a_sound_node_passes_every_part() {
    let report = Nvidia::new(&["", "", ""]).report();
    report
        .is("pass")
        .has("ok runtime", "GPU 0-2 in the order")
        .has("ok check", "12 transfers verified");
    report.has(
        "ok variables",
        "reordered by ordinal, reordered by UUID, narrowed by ordinal, narrowed by UUID, no GPU",
    );
    let system = &report.0["system"];
    assert_eq!(
        json!([system["driver"], system["runtime"]]),
        json!(["nvidia 550.54.15", "CUDA 12.4"])
    );
    for (gpu, pci) in report.list("gpus").iter().zip(ADDRESSES) {
        assert_eq!(json!([gpu["pci"], gpu["pcie"]]), json!([pci, "8 GT/s x16"]));
    }

    // CUDA has the memories B, C, G, H, M and P. With none that makes seven, of which a CPU cannot
    // reach G, nor a kernel H. A copy engine copies between any memories, and sets all but H.
    assert_eq!(report.counts("memories")[0], 3 * (2 * (6 * 6 - 1) + 6 * 6 + 5));
    report.has("ok transfers", "not supported (CUDA has no such memory)");
    // Three pairs and three host links, each way, by two executors.
    assert_eq!(report.counts("links"), [(3 + 3) * 2 * 2, 0]);
    // G and M, but not F and U, each way by two executors, and a sum.
    assert_eq!(report.counts("peers"), [2 * 4 + 1, 2 * 4]);
    assert!(report.counts("random")[0] >= 20 && report.counts("unaligned")[0] > 0);
    assert_eq!(report.rates("GPU 2", "GPU 2"), [1000.0, 1000.0]);
    assert_eq!(report.rates("GPU 1", "NUMA node 0"), [25.0, 25.0]);
    assert_eq!(report.rates("GPU 0", "GPU 1"), [50.0, 50.0]);
}

#[test]
fn each_fault_of_a_gpu_fails_the_parts_that_it_touches() {
    for (fault, expected, start, words) in [
        ("corrupt", "fail check transfers", "error transfers", "(G1->G1->G0): wrong data"),
        ("corrupt-managed", "fail transfers", "error transfers", "(M1->C0->N0): wrong data"),
        ("idle", "fail transfers", "error transfers 0000:43:00.0 (GPU 1)", "verify kernel"),
        ("hang", "fail check transfers", "error transfers 0000:43:00.0 (GPU 1)", "no progress"),
        ("ecc", "fail check transfers", "error check", "(GPU 1) has an uncorrectable error"),
        ("no-kernels", "fail transfers", "error transfers", "GPU 1 cannot run our kernels"),
        ("no-peers", "fail transfers rates", "error transfers", "has no peer access to GPU 1"),
        ("no-clock", "fail rates", "error rates from GPU 1", "clock gave no time"),
        ("fast-clock", "fail check", "error check", "which cannot be right"),
        (
            "slow-kernels",
            "fail check rates",
            "error rates from GPU 1",
            "400 simulated GB/s, and the runtime 1000",
        ),
        (
            "missing",
            "fail runtime variables check",
            "error runtime",
            "not show 0000:43:00.0 (GPU 1)",
        ),
        ("busy", "untested check transfers", "untested transfers 0000:43:00.0 (GPU 1)", "busy"),
    ] {
        let report = Nvidia::new(&["", fault]).report();
        report.is(expected).has(start, words);
        report.has("ok transfers", "on GPU 0").has("ok readings", "").has("ok adapters", "");
    }
    Nvidia::new(&["", "slow", ""]).report().is("fail check").has("error check", "(GPU 1)");
    // With both, no link is slower than another in the same check.
    Nvidia::new(&["erratic", "erratic"])
        .report()
        .is("fail check")
        .has("error check", "(GPU 0-1) had in one check 40%");
    Nvidia::new(&["erratic"]).report().is("warn check").has("warning check host link", "40%");
    let full = Nvidia::new(&["full"]).run("--json --kibibytes 256");
    Report::of(full).is("untested rates").has("untested rates", "needs 2 MiB of memory on GPU 0");
}

#[test]
fn gpus_without_a_link_need_no_peer_access() {
    let node = Nvidia::new(&["no-peers", ""]);
    node.nvml.set(0, "links_down", 2).set(1, "links_down", 2);
    node.report().is("pass").has("ok transfers", "no peer access without a link");
}

#[test]
fn a_runtime_that_numbers_or_filters_otherwise_fails_and_the_transfers_still_run() {
    for (fault, expected, words) in [
        (
            "own-order",
            "fail runtime variables",
            "=1,0 CUDA_DEVICE_ORDER=PCI_BUS_ID: the runtime shows 0000:1b",
        ),
        ("sorts-list", "fail variables", "=GPU-00000043-0000-0000-0000-000000000000,GPU-0000001b"),
        ("ignores-list", "fail variables", "and topobind expects no GPU"),
    ] {
        let report = Nvidia::new(&[fault, ""]).report();
        report.is(expected).has("error variables CUDA_VISIBLE_DEVICES=", words);
        assert_eq!(report.counts("links"), [12, 0], "{fault}");
    }
}

#[test]
fn a_device_that_discovery_lacks_or_names_otherwise_fails_the_runtime() {
    let mut node = Nvidia::new(&[""]);
    let device = |gpu: usize, bus| format!("{} {}", ADDRESSES[gpu], cuda::uuid(bus));
    node.cuda = Cuda::new(&[device(0, 0x1b), device(1, 0x43)]);
    node.report()
        .is("fail runtime")
        .has("error runtime", "at 0000:43:00.0, which topobind did not");
    node.cuda = Cuda::new(&[device(0, 0x99)]);
    node.report().is("fail runtime variables").has("error runtime", "the runtime gives 00000099");
}

#[test]
fn a_failure_of_any_call_that_matters_fails_and_is_named() {
    // Nothing can be done about these, and they cost no result.
    let harmless =
        |name: &str| ["Free", "Destroy", "Uuid", "Version"].iter().any(|part| name.contains(part));
    // This node has no adapter, which alone asks for a dma-buf.
    let names = declarations().map(|it| it.names[1]).filter(|name| !name.contains("GetHandle"));
    for function in names.filter(|name| !name.is_empty() && !harmless(name)) {
        let node = Nvidia::new(if function.contains("Peer") || function.contains("Wait") {
            &["", ""]
        } else {
            &[""]
        });
        node.cuda.inject(Fault { function, status: 999, ..Fault::default() });
        node.report()
            .has("error", &format!("{function} gave SomeError (999)"))
            .has("ok readings", "");
    }
}

#[test]
fn memory_that_every_gpu_has_cannot_pass_as_not_supported() {
    for (function, expected) in
        [("cuMemAllocManaged", "pass"), ("cuMemsetD32Async", "fail transfers")]
    {
        let node = Nvidia::new(&[""]);
        node.cuda.inject(Fault { function, status: 801, ..Fault::default() });
        node.report().is(expected);
    }
}

#[test]
fn a_crash_in_the_runtime_costs_only_what_needs_the_call() {
    let node = Nvidia::new(&[""]);
    node.cuda.inject(Fault { function: "cuMemAllocManaged", status: CRASH, ..Fault::default() });
    let report = node.report();
    report.is("fail transfers").has("error transfers", "M0) ").has("error transfers", "SIGKILL");
    report.has("ok transfers", "sums").has("ok transfers", "random").has("ok rates", "");
}

#[test]
fn a_call_that_never_returns_is_put_down_to_its_gpu() {
    let node = Nvidia::new(&["", ""]);
    let (function, device) = ("cuLaunchKernel", Some(ADDRESSES[0]));
    node.cuda.inject(Fault { function, device, delay: FOR_EVER, ..Fault::default() });
    let report = node.report();
    report.is("fail transfers").has("error transfers", "a call for GPU 0 did not return");
    report.has("ok transfers", "111 verified on GPU 1");
}

#[test]
fn a_runtime_that_never_starts_still_gives_its_version_and_the_readings() {
    let node = Nvidia::new(&[""]);
    node.cuda.inject(Fault { function: "cuInit", delay: FOR_EVER, ..Fault::default() });
    let report = Report::of(node.run("--json --deadline 10"));
    report
        .is("fail runtime")
        .has("error runtime", "did not answer within 10s")
        .has("ok readings", "");
    assert_eq!(report.0["system"]["runtime"], "CUDA 12.4");
}

#[test]
fn without_a_runtime_the_gpus_are_untested() {
    let node = Nvidia::new(&[""]);
    std::fs::write(node.cuda.path().join("libcuda.so.1"), "").unwrap();
    node.report()
        .is("untested runtime variables check transfers rates")
        .has("untested runtime", "cannot be loaded");
}

#[test]
fn a_gpu_on_which_another_process_works_is_left_alone() {
    let node = Nvidia::new(&["", ""]);
    node.nvml.set(0, "processes", 1);
    node.report().is("untested check transfers").has("untested transfers", "works on GPU 0");
    assert!(node.cuda.opened().iter().all(|pci| pci == ADDRESSES[1]));
}

#[test]
fn each_mig_instance_is_shown_by_its_uuid() {
    let mut node = Nvidia::new(&[""]);
    let device = |instance| {
        node.tree.mig_instance(0, instance);
        format!("{} {}", ADDRESSES[0], node.nvml.mig(0, 0x1b, instance))
    };
    node.cuda = Cuda::new(&[1, 2].map(device));
    node.report()
        .is("pass")
        .has("ok variables", "GPU 0 by UUID, GPU 1 by UUID")
        .has("ok transfers", "within each GPU: 2 verified on GPU 0-1");
}

#[test]
fn discovery_is_held_against_nvidia_smi() {
    let node = Nvidia::new(&["", ""]);
    let smi = |second: u8, link: &str| {
        let table = format!(
            r"\tGPU0\tGPU1\tCPU Affinity\nGPU0\t X \t{link}\t0-3\nGPU1\t{link}\t X \t0-3\n"
        );
        let list = format!(r"{}\n{}\n", cuda::uuid(0x1b), cuda::uuid(second));
        node.install(
            "nvidia-smi",
            &format!("[ $1 = topo ] && printf '{table}' || printf '{list}'"),
        );
        node.report()
    };
    smi(0x43, "NV2").is("pass").has("ok topology", "the same NVLinks");
    smi(0x43, "NV1")
        .is("fail topology")
        .has("error", "shows 1 NVLinks between GPU 0 and 1, and topobind 2");
    smi(0x44, "NV2").is("fail topology").has("error", "nvidia-smi lists");
    node.install("nvidia-smi", "echo no driver >&2; exit 9");
    node.report().is("warn topology").has("warning", "no driver");
}

#[test]
fn a_gpu_that_no_driver_brought_up_fails_unless_it_is_set_aside() {
    let with = |vendor, device, driver: Option<&str>| {
        let node = Nvidia::new(&[""]);
        let path = &sysfs::on_root_port(0, 0x40, 0x43);
        node.tree.pci(&Pci { path, class: 0x03_0200, vendor, device, numa: 0, speed: 8 });
        if let Some(driver) = driver {
            let link = node.path(&format!("root/sys/devices/{path}/driver"));
            std::os::unix::fs::symlink(format!("../drivers/{driver}"), link).unwrap();
        }
        node
    };
    for (vendor, device) in [(0x10de, 0x1db1), (0x1002, 0x740f)] {
        let report = with(vendor, device, None).report();
        report
            .is("fail topology check")
            .has("error topology", "0000:43:00.0 is on the PCI bus, but");
        with(vendor, device, Some("vfio-pci")).report().is("pass");
    }
    with(0x10de, 0x1db1, Some("nvidia")).report().is("warn topology");
    let node = with(0x10de, 0x1db1, None);
    node.tree.write("proc/driver/nvidia/gpus/0000:43:00.0/information", "GPU Excluded:\t Yes");
    node.report().is("pass");
}

#[test]
fn a_lone_gpus_pcie_link_is_held_against_what_both_ends_support() {
    let node = Nvidia::new(&[""]);
    node.report().is("pass").has("ok check note", "speed not judged");
    node.set(0, "current_link_width", "8");
    node.report()
        .is("warn check")
        .has("warning check", "8 GT/s x8 under load, 8.0 GB/s, expected 16");
    node.set(0, "current_link_width", "1");
    node.set(0, "current_link_speed", "2.5 GT/s PCIe");
    node.report().is("fail check").has("error check", "2.5 GT/s x1 under load, 0.25 GB/s");
    node.set(0, "../max_link_width", "1");
    node.set(0, "../max_link_speed", "2.5 GT/s PCIe");
    node.report().is("pass");
}

#[test]
fn a_gpu_for_which_no_kernels_are_built_is_tried_by_its_copy_engines() {
    let node = Nvidia::new(&["no-kernels", "no-kernels"]);
    node.nvml.set(0, "capability", 60).set(1, "capability", 60);
    let report = node.report();
    report.is("untested transfers rates").has("untested transfers", "built for sm_60");
    assert_eq!([report.counts("local"), report.counts("links")], [[2, 0], [6, 0]]);
    node.nvml.set(1, "capability", 70);
    node.report().is("fail transfers").has("error transfers", "GPU 1 cannot run our kernels");
}
