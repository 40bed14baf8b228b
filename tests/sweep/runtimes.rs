//! The HIP back end on AMD's real runtime, and the CUDA back end on a stand-in that aborts on any
//! misuse.

use std::fs;

use serde_json::json;
use topobind_gpu::driver::gpu::api::declarations;
use topobind_node::topology::GpuIndex;
use topobind_node::topology::Topology;
use topobind_node::topology::visibility::Visibility;

use crate::common::{PROGRAM, Run};
use crate::cuda::{self, Cuda, Fault};
use crate::rocm::Rocm;
use crate::sysfs::{self, MI210_BUSES};
use crate::{column, machine, sweep_by};

/// The size is no multiple of 16, so that the kernels' tails run too.
const QUICK: &str = "--bytes 70004 --warmups 1 --iterations 2 --json";

/// Four linked MI210, some with a fault.
fn amd(faults: &[(usize, &str)]) -> Option<Rocm> {
    let node = Rocm::new(|root| sysfs::cards(root, &MI210_BUSES[..4], 90010))?;
    for (gpu, fault) in faults {
        node.fault(*gpu, fault);
    }
    Some(node)
}

#[track_caller]
fn on_hip(node: &Rocm, options: &str, config: &str) -> Run {
    sweep_by(node.command(PROGRAM), &format!("{QUICK} {options}"), config)
}

/// On a DGX-1, of whose GPUs the first four are all linked.
#[track_caller]
fn on_cuda(traits: &[(usize, &str)], options: &str, config: &str) -> Run {
    let driver = Cuda::of(&machine("dgx1"), traits);
    sweep_by(driver.command(), &format!("--topology dgx1 {QUICK} {options}"), config)
}

#[track_caller]
fn on_both(faults: &[(usize, &str)], options: &str, config: &str) -> Vec<Run> {
    let hip = amd(faults).map(|node| on_hip(&node, options, config));
    hip.into_iter().chain([on_cuda(faults, options, config)]).collect()
}

#[track_caller]
fn assert_all_verified(run: &Run, count: usize) {
    assert_eq!(column(run, "status"), vec!["ok"; count], "{}", run.stderr);
}

#[test]
fn every_link_is_verified_and_timed_by_events() {
    let links = "--preset links --gpus 0-3";
    // The stand-in for KFD cannot always tell that two copies are timed as one.
    let hip = amd(&[]).map(|node| on_hip(&node, links, ""));
    for run in hip.into_iter().chain([on_cuda(&[], &format!("{links} --subiterations 2"), "")]) {
        let run = run.exits(0);
        assert_eq!(run.json()["simulated"], false);
        assert_all_verified(&run, 12 + 8);
        for (executor, gbps) in column(&run, "exe").iter().zip(column(&run, "gbps")) {
            let expected = if executor.as_str().unwrap().starts_with('G') { 50.0 } else { 25.0 };
            assert!((gbps.as_f64().unwrap() / expected - 1.0).abs() < 0.01, "{executor} {gbps}");
        }
    }
    let h100 = Cuda::of(&machine("dgx-h100"), &[]);
    let ring = sweep_by(h100.command(), &format!("--topology dgx-h100 {QUICK} --preset links"), "");
    assert_all_verified(&ring.exits(0), 16 + 16);
}

#[test]
fn sums_broadcasts_null_memory_and_offsets_work_on_every_executor() {
    let config = "3 3 (G0G1C0->G2->G3C1G0) (N0->G1->G0G1) (G2G3->G0->N0)\n\
                  4 2 (C0C1->C0->C1) (N0->D0->G0C0) (G0->D1->G1G2) (C0->C0->N0)\n\
                  4 1 (H0->D0->G0) (G1->D1->H1) (M0->G1->P2) (M1->C0->B0)\n\
                  -2 (G0->G0->G1 1 4) (G0->D0->G1 1 4)";
    for options in ["-", "- --byte-offset 4 --block-size 64"] {
        on_both(&[], options, config)
            .into_iter()
            .for_each(|run| assert_all_verified(&run.exits(0), 13));
    }
}

#[test]
fn random_rounds_reuse_memory_without_a_race() {
    let options = "--preset rsweep --seed 5 --test-limit 25 --rand-bytes --src CGN --dst CGN \
                   --memory-cap 1M --gpus 0-3";
    for run in on_both(&[], options, "") {
        assert_eq!(run.exits(0).json()["rounds"], 25);
    }
}

#[test]
fn memory_that_only_hip_has_is_refused_by_cuda_and_the_rest_runs() {
    let config = "3 1 (F0->G0->U1) (G0->G0->G1) (D0->G0->K0)";
    let cuda = on_cuda(&[], "-", config).exits(1).says("CUDA has no such memory");
    assert_eq!(column(&cuda, "status"), ["error", "ok", "error"]);
    let Some(node) = amd(&[]) else { return };
    assert_all_verified(&on_hip(&node, "-", config).exits(0), 3);
}

#[test]
fn a_cpu_touches_gpu_memory_only_where_it_is_mapped() {
    let config = "2 2 (C0->C0->G0) (G1->C0->C0)";
    let cuda = on_cuda(&[], "-", config).exits(1).says("a CPU cannot reach");
    assert_eq!(column(&cuda, "status"), ["error", "error"]);
    let Some(node) = amd(&[]) else { return };
    assert_all_verified(&on_hip(&node, "-", config).exits(0), 2);
    // KFD calls the memory behind a small BAR a private heap.
    let bank = format!("{}/nodes/{}/mem_banks/0/properties", sysfs::KFD, node.tree.kfd_id(0));
    node.tree.write(bank, format!("heap_type 2\nsize_in_bytes {}", 16u64 << 30));
    let small = on_hip(&node, "-", config).exits(1).says("a CPU cannot reach");
    assert_eq!(column(&small, "status"), ["error", "ok"]);
}

#[test]
fn only_the_named_gpus_are_opened_and_they_are_found_by_address() {
    let driver = Cuda::of(&machine("dgx1"), &[]);
    sweep_by(driver.command(), &format!("--topology dgx1 {QUICK} --preset links --gpus 0,1"), "")
        .exits(0);
    assert_eq!(driver.opened(), ["0000:06:00.0", "0000:07:00.0"]);

    let Some(node) = amd(&[]) else { return };
    let mut reversed = node.command(PROGRAM);
    reversed.env("ROCR_VISIBLE_DEVICES", "3,2,1,0");
    sweep_by(reversed, &format!("{QUICK} --preset links --gpus 0,1"), "").exits(0);
    assert_eq!(node.used(), [0, 1]);
}

#[test]
fn the_verify_kernel_reports_the_first_wrong_word_and_both_values() {
    let config = "2 3 (G0->G0->G1) (G1->G1->G0)";
    let read_back = on_cuda(&[(0, "corrupt no-kernels"), (1, "no-kernels")], "-", config);
    for run in on_both(&[(0, "corrupt")], "-", config).into_iter().chain([read_back]) {
        let run = run.exits(1);
        assert_eq!(column(&run, "status"), ["corrupt", "ok"]);
        let mismatch = &column(&run, "mismatch")[0];
        let [offset, expected, found] =
            ["offset", "expected", "found"].map(|key| mismatch[key].as_u64().unwrap());
        assert_eq!((offset, expected ^ found), (35_000, 1 << 20));
    }
}

#[test]
fn kernels_that_never_run_cannot_pass() {
    let config = "1 4 (G0->G0->G0)\n1 4 (G0->G0->G1)";
    for run in on_both(&[(0, "idle")], "- --continue-on-error", config) {
        run.exits(1).says("0 of the verify kernel's").says("wrong data at byte 0");
    }
}

#[test]
fn an_unknown_gpu_falls_back_to_copy_engines_and_says_so() {
    let config = "3 4 (G0->G0->G1) (G1->G1->G0) (G0G1->G0->G1)";
    let run =
        on_cuda(&[(0, "no-kernels")], "-", config).exits(1).says("GPU 0 cannot run our kernels");
    assert_eq!(column(&run, "exe"), ["D0", "G1", "G0"]);
    assert_eq!(column(&run, "status"), ["ok", "ok", "error"]);
    assert!(run.json()["notes"].to_string().contains("read back"));
}

/// The options for one local copy on each GPU.
const LOCAL: &str = "--src G --exe G --dst G --max 1 --xgmi-max 0";

/// ROCm 6.3 does not know gfx950, and we have no kernels for gfx906.
#[test]
fn the_real_runtime_loads_each_architectures_code_object() {
    for (target, executor) in [(90008, "G0"), (90010, "G0"), (90402, "G0"), (90006, "D0")] {
        let Some(node) = Rocm::new(|root| sysfs::cards(root, &[3], target)) else { return };
        // A snapshot that names no architecture has each object offered in turn.
        let gpus = json!([{"index": 0, "vendor": "amd", "pci": "0000:03:00.0"}]);
        let snapshot = json!({"version": 1, "gpus": gpus}).to_string();
        for source in ["", "--topology -"] {
            let run = on_hip(&node, &format!("{LOCAL} {source}"), &snapshot).exits(0);
            assert_eq!(column(&run, "exe"), [executor], "{target} {source}: {}", run.stderr);
        }
    }
}

#[test]
fn a_partition_is_found_whatever_else_is_hidden_and_in_any_order() {
    for list in ["0,1,2,3", "1,2", "2", "3,2,1,0", "2,0,3,1"] {
        let Some(node) = Rocm::new(|root| sysfs::mi300x_pair(root, 4)) else { return };
        let mut command = node.command(PROGRAM);
        command.env("ROCR_VISIBLE_DEVICES", list);
        sweep_by(command, &format!("{QUICK} {LOCAL} --gpus 2"), "").exits(0);
        assert_eq!(node.used(), [2], "{list}");
    }
}

#[test]
fn a_mig_instance_is_found_by_its_uuid_and_no_other_is_opened() {
    let uuid = |byte: u8| cuda::uuid(byte).replace("GPU", "MIG");
    let instance = |index: usize, byte| json!({"index": index, "vendor": "nvidia", "pci": "0000:03:00.0", "uuid": uuid(byte)});
    let snapshot = json!({"version": 1, "gpus": [instance(0, 7), instance(1, 1)]}).to_string();
    let driver = Cuda::new(&[format!("0000:03:00.0 {}", uuid(1))]);
    let copy = |gpu| {
        sweep_by(driver.command(), &format!("--topology - {QUICK} {LOCAL} --gpus {gpu}"), &snapshot)
    };
    copy(0).exits(3).says("MIG");
    assert!(driver.opened().is_empty());
    copy(1).exits(0);
}

#[test]
fn a_child_is_shown_gpus_only_by_uuids_that_are_their_own() {
    let gpu = |(index, uuid)| json!({"index": index, "vendor": "amd", "uuid": uuid});
    let gpus: Vec<_> =
        ["GPU-a", "GPU-b", "GPU-c", "GPU-c"].into_iter().enumerate().map(gpu).collect();
    let node: Topology = serde_json::from_value(json!({"version": 1, "gpus": gpus})).unwrap();
    let list =
        |gpus: [usize; 2]| Visibility::unconfined(&node).only(Some(&gpus.map(GpuIndex))).remove(0);
    assert_eq!(list([0, 1]), ("ROCR_VISIBLE_DEVICES", Some("GPU-a,GPU-b".into())));
    assert_eq!(list([0, 2]), ("ROCR_VISIBLE_DEVICES", Some("0,2".into())));
}

#[test]
fn a_missing_gpu_is_a_failure_a_busy_one_is_untested_and_the_rest_are_tested() {
    let options = "--preset links --gpus 0-2";
    let missing = on_cuda(&[(2, "missing")], options, "").exits(1).says("does not show it");
    let busy = on_both(&[(2, "busy")], options, "").into_iter().map(|run| run.exits(3));
    for run in busy.chain([missing]) {
        assert_all_verified(&run.says("GPU 2 cannot be tested"), 6);
    }
}

#[test]
fn a_gpu_that_the_jobs_variables_hide_is_left_out_in_either_of_cudas_orders() {
    for (order, buses) in [("PCI_BUS_ID", ["06", "0a"]), ("FASTEST_FIRST", ["86", "8a"])] {
        let driver = Cuda::of(&machine("dgx1"), &[]);
        let mut command = driver.command();
        command.env("CUDA_VISIBLE_DEVICES", "0,2").env("CUDA_DEVICE_ORDER", order);
        let run = sweep_by(command, &format!("--topology dgx1 {QUICK} --preset links"), "");
        assert_all_verified(&run.exits(0), 6);
        assert_eq!(driver.opened(), buses.map(|bus| format!("0000:{bus}:00.0")));
    }
}

#[test]
fn a_hung_gpu_is_named_and_the_command_ends() {
    let config = "2 4 (G0->G0->G1) (G2->G2->G3)\n1 4 (G0->G0->G1)";
    for run in on_both(&[(2, "hang")], "- --stall 3 --continue-on-error", config) {
        let run = run.exits(1).says("no progress on GPU 2");
        assert_eq!(column(&run, "status"), ["unfinished", "hung"]);
    }
}

#[test]
fn a_runtimes_error_names_the_call_and_spares_the_other_transfers() {
    let run = on_cuda(&[(3, "ecc")], "-", "2 4 (G0->G0->G1) (G2->G2->G3)").exits(1);
    let run = run.says("EventQuery gave UncorrectableEcc (214)");
    assert_eq!(column(&run, "status"), ["ok", "error"]);
}

#[test]
fn a_failure_of_any_call_is_reported_and_never_crashes_the_sweep() {
    let config = "3 1 (G0->G0->G1) (M0->D0->C0) (N0->D1->G1)";
    // Nothing can be done about these, and they cost no result.
    let harmless = |name: &str| ["Free", "Destroy", "Uuid"].iter().any(|part| name.contains(part));
    // Only the doctor asks for the version, and only an adapter for a dma-buf.
    let is_used =
        |name: &&str| !["", "cuDriverGetVersion", "cuMemGetHandleForAddressRange"].contains(name);
    for function in declarations().map(|it| it.names[1]).filter(is_used) {
        let driver = Cuda::of(&machine("dgx1"), &[]);
        driver.inject(Fault { function, status: 999, ..Fault::default() });
        let run = sweep_by(driver.command(), &format!("--topology dgx1 {QUICK} -"), config);
        assert!(driver.strikes() > 0, "{function} is never called");
        if harmless(function) {
            assert_all_verified(&run.exits(0), 3);
        } else {
            let run = run.says(&format!("{function} gave SomeError (999)"));
            let by_engines = run.stderr.contains("cannot run our kernels");
            assert!(by_engines || matches!(run.code, Some(1 | 3)), "{function}: {run:?}");
        }
    }
}

#[test]
fn without_peer_access_a_kernel_is_refused_and_a_copy_engine_detours() {
    let run = on_cuda(&[(1, "no-peers")], "-", "2 4 (G0->G0->G1) (G0->D0->G1)").exits(1);
    assert_eq!(column(&run.says("go through the host"), "status"), ["error", "ok"]);
}

#[test]
fn a_size_beyond_a_gpus_free_memory_is_refused() {
    for run in on_both(&[(1, "full")], "-", "1 4 (G0->G0->G1)\n-1 (G0->G0->G1 4 64M)") {
        assert_eq!(run.exits(2).says("round 1 needs 64 MiB of memory on GPU 1").stdout, "");
    }
}

#[test]
fn a_runtime_with_no_device_or_a_damaged_one_is_untested() {
    let driver = Cuda::new(&[""; 0]);
    let run = || sweep_by(driver.command(), "--backend cuda", "").exits(3);
    run().says("CUDA finds no device");
    fs::write(driver.path().join("libcuda.so.1"), "").unwrap();
    run().says("CUDA cannot be loaded");
}

#[test]
fn a_transfer_that_the_clock_did_not_see_has_no_rate() {
    let run = on_cuda(&[(0, "no-clock")], "-", "1 4 (G0->G0->G1)").exits(0);
    assert_all_verified(&run, 1);
    let row = &run.json()["transfers"][0];
    assert!(row["gbps"].is_null() && row["ms"].is_null(), "{row}");
}

#[test]
fn transfers_that_take_turns_are_together_no_faster_than_one_after_another() {
    let Some(node) = amd(&[]) else { return };
    let mut command = node.command(PROGRAM);
    command.env("GPU_MAX_HW_QUEUES", "1");
    let config = "3 4 (G0->G0->G1) (G0->G0->G2) (G0->G0->G3)";
    let run = sweep_by(command, "--bytes 4M --warmups 1 --iterations 1 -", config).exits(0);
    let rows = |word: &'static str| run.stdout.lines().filter(move |line| line.contains(word));
    let ms =
        |row: &str| row.split_whitespace().rev().find_map(|it| it.parse::<f64>().ok()).unwrap();
    let each: Vec<f64> = rows("->").map(ms).collect();
    let together = ms(rows("together").next().unwrap());
    assert!(each.len() == 3 && together >= 0.95 * each.iter().sum::<f64>(), "{}", run.stdout);
}
