//! What the health check asks of NVML, against the stand-in.

use std::process::Command;

use topobind_gpu::driver::nvml::{ComputeMode, Ecc, Nvml, PcieLink};

use crate::common::Run;
use crate::nvml as fixture;

const INSIDE: &str = "TOPOBIND_TEST_HAS_STAND_IN";

#[test]
fn counters_links_and_processes_are_read_by_pci_address() {
    // The loader takes its path when a process starts, so the test runs itself again.
    if std::env::var_os(INSIDE).is_none() {
        let directory = tempfile::tempdir().unwrap();
        let nvml = fixture::Nvml::dgx_h100(directory.path());
        nvml.set(1, "ecc_corrected", 1 << 40).grow(1, "ecc_uncorrected", 2).set(
            1,
            "pcie_replays",
            9,
        );
        nvml.set(1, "nvlink_replay", 3).set(1, "nvlink_recovery", 4).set(1, "nvlink_crc", 5).set(
            1,
            "links_down",
            2,
        );
        nvml.set(1, "pcie_generation", 1).set(1, "pcie_width", 8).set(1, "compute_mode", 3).set(
            1,
            "processes",
            100,
        );
        // Once with fields, and once with the calls of older drivers.
        for status in [0, fixture::NOT_SUPPORTED] {
            nvml.fail("nvmlDeviceGetFieldValues", status);
            let mut again = Command::new(std::env::current_exe().unwrap());
            again.args(["--exact", "driver::counters_links_and_processes_are_read_by_pci_address"]);
            Run::of(again.env(INSIDE, "1").env("LD_LIBRARY_PATH", nvml.directory()), "").exits(0);
        }
        return assert_eq!(nvml.starts(), 2);
    }
    let nvml = Nvml::load().unwrap();
    let gpu = nvml.device_at("0000:43:00.0").unwrap();
    assert_eq!(gpu.ecc_errors(Ecc::Corrected), Ok(1 << 40));
    assert_eq!([(); 2].map(|()| gpu.ecc_errors(Ecc::Uncorrected)), [Ok(0), Ok(2)]);
    assert_eq!(gpu.pcie_replays(), Ok(9));
    let mut links = gpu.nvlinks().unwrap();
    assert_eq!(links.up, Vec::from_iter(2..18));
    links.up = vec![0, 1];
    assert_eq!(gpu.nvlink_errors(&links), Ok(vec![(0, 3 + 4 + 5), (1, 0)]));
    assert_eq!(gpu.pcie_link(), Ok(PcieLink { generation: 1, width: 8 }));
    assert_eq!(gpu.pcie_max_link(), Ok(PcieLink { generation: 5, width: 16 }));
    assert_eq!(gpu.compute_mode(), Ok(ComputeMode::Exclusive));
    assert_eq!(gpu.compute_processes(), Ok((1000..1100).collect()));
    assert!(
        nvml.device_at("0000:44:00.0").is_err_and(|error| error.to_string().ends_with("Not Found"))
    );
}
