//! A GPU's error counters and PCIe link, from sysfs.
//!
//! Only the files named here are read. `xgmi_error` is not, since reading clears it for every
//! other monitor, nor `pcie_bw`, which blocks for a second.

use std::path::{Path, PathBuf};

use topobind_node::sys::tree::Entry;
use topobind_node::topology::PciAddress;

use crate::check::reading::{PcieLink, Reading};

/// From this load on, an AMD GPU is at work for someone. An idle one shows a few percent at times.
const BUSY_PERCENT: u32 = 20;

/// A GPU's function, then the bridges above it that serve nothing else.
#[derive(Clone, Debug)]
pub struct PciPath {
    directories: Vec<PathBuf>,
}

fn address(directory: &Path) -> Option<PciAddress> {
    directory.file_name()?.to_str()?.parse().ok()
}

fn names(directory: &Path) -> Vec<String> {
    Entry::root(&directory).names()
}

fn text(directory: &Path, name: &str) -> String {
    Entry::root(&directory).join(name).read().unwrap_or_default()
}

/// The number on the line that starts with a key, in text such as `ue: 0` or `BadTLP 3`.
pub fn counter(text: &str, key: &str) -> Option<u64> {
    let value = |line: &str| {
        let (name, value) = line.trim().rsplit_once([' ', '\t'])?;
        (name.trim_end().trim_end_matches(':') == key).then(|| value.parse().ok())?
    };
    text.lines().find_map(value)
}

/// A link from the text of its speed, such as `16.0 GT/s PCIe`, and of its width.
pub fn link(speed: &str, width: &str) -> Option<PcieLink> {
    PcieLink::new(speed.split_once("GT/s")?.0.trim().parse().ok()?, width.trim().parse().ok()?)
}

impl PciPath {
    /// `root` stands for `/`. An address that is not there gives a path with nothing to read.
    pub fn find(root: &Path, pci: PciAddress) -> Self {
        let device = root.join(format!("sys/bus/pci/devices/{pci}")).canonicalize().ok();
        // The errors of a switch that several devices share may be those of another job's GPU.
        let sole_parent = |child: &PathBuf| {
            let (own, parent) = (address(child)?, child.parent()?);
            let same_slot = |other: PciAddress| (other.bus, other.device) == (own.bus, own.device);
            address(parent)?;
            names(parent)
                .iter()
                .filter_map(|name| name.parse().ok())
                .all(same_slot)
                .then(|| parent.into())
        };
        Self { directories: std::iter::successors(device, sole_parent).collect() }
    }

    /// The narrowest link on the path. An AMD GPU has bridges of its own, and behind them always
    /// shows its full speed.
    pub fn link(&self) -> Option<PcieLink> {
        let at = |directory: &PathBuf| {
            link(&text(directory, "current_link_speed"), &text(directory, "current_link_width"))
        };
        self.directories.iter().filter_map(at).min_by(|a, b| a.gbps().total_cmp(&b.gbps()))
    }

    /// Adds the counters that can be read.
    pub fn read(&self, reading: &mut Reading) {
        let Some(device) = self.directories.first() else { return };
        for name in names(&device.join("ras")) {
            // On MI300, newer kernels have `aca_umc` in place of `umc_err_count`.
            let Some(block) = name.strip_suffix("_err_count").or(name.strip_prefix("aca_")) else {
                continue;
            };
            let text = text(device, &format!("ras/{name}"));
            reading.uncorrectable(format!("RAS {block}"), counter(&text, "ue"));
            // Poisoned memory is counted as deferred, in place of uncorrectable.
            reading.uncorrectable(format!("RAS {block} deferred"), counter(&text, "de"));
            reading.corrected(format!("RAS {block}"), counter(&text, "ce"));
        }
        reading.corrected("PCIe replay", text(device, "pcie_replay_count").trim().parse().ok());
        reading.in_use = text(device, "gpu_busy_percent").trim().parse().ok() >= Some(BUSY_PERCENT);
        for directory in &self.directories {
            read_aer(directory, reading);
        }
    }
}

fn read_aer(directory: &Path, reading: &mut Reading) {
    let Some(pci) = address(directory) else { return };
    let [corrected, nonfatal, fatal] = ["correctable", "nonfatal", "fatal"]
        .map(|kind| text(directory, &format!("aer_dev_{kind}")));
    // Software causes unsupported requests on sound hardware, by probing it.
    let probes = counter(&nonfatal, "UnsupReq");
    let nonfatal = counter(&nonfatal, "TOTAL_ERR_NONFATAL");
    let nonfatal = nonfatal.map(|total| total.saturating_sub(probes.unwrap_or(0)));
    reading.corrected(format!("AER {pci}"), counter(&corrected, "TOTAL_ERR_COR"));
    reading.corrected(format!("AER {pci} unsupported request"), probes);
    reading.uncorrectable(format!("AER {pci} non-fatal"), nonfatal);
    reading.uncorrectable(format!("AER {pci} fatal"), counter(&fatal, "TOTAL_ERR_FATAL"));
    // A device whose link has failed cannot be asked, so only its root port may count the error.
    // That port's other totals include unsupported requests.
    let received = text(directory, "aer_rootport_total_err_fatal").trim().parse().ok();
    reading.uncorrectable(format!("AER root port {pci} fatal"), received);
}
