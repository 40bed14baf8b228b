//! A GPU's error counters and PCIe link, from sysfs.
//!
//! Only the files named here are read. `xgmi_error` is not, since reading clears it for every
//! other monitor, nor `pcie_bw`, which blocks for a second.

use std::path::{Path, PathBuf};

use topobind_node::sys::tree::Entry;
use topobind_node::topology::PciAddress;

use super::recorder::Recorder;
use crate::check::reading::{Answer, PcieLink, Reading, Source};

/// From this load on, an AMD GPU is at work for someone. An idle one shows a few percent at times.
const BUSY_PERCENT: u64 = 20;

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

/// One directory of a [`PciPath`], whose files are recorded by their paths from the GPU's.
struct Files<'a> {
    directory: &'a Path,
    levels_up: usize,
    recorder: &'a mut Recorder,
}

impl Files<'_> {
    fn text(&mut self, name: &str, show: impl FnOnce(&str) -> Option<String>) -> String {
        let label = "../".repeat(self.levels_up) + name;
        self.recorder.file((Source::Sysfs, &label), &self.directory.join(name), show)
    }

    fn number(&mut self, name: &str) -> Option<u64> {
        let label = "../".repeat(self.levels_up) + name;
        self.recorder.number((Source::Sysfs, &label), &self.directory.join(name))
    }

    /// Some of the counters in a file that has one on each line.
    fn counters<const N: usize>(&mut self, name: &str, keys: [&str; N]) -> [Option<u64>; N] {
        let text = self.text(name, |text| {
            let show = |key: &&str| Some(format!("{key} {}", counter(text, key)?));
            keys.iter().filter_map(show).reduce(|line, next| format!("{line}, {next}"))
        });
        keys.map(|key| counter(&text, key))
    }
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
        self.recorded_link(&mut Recorder::default())
    }

    pub(super) fn recorded_link(&self, recorder: &mut Recorder) -> Option<PcieLink> {
        let at = |(levels_up, directory): (usize, &PathBuf)| {
            let mut files = Files { directory, levels_up, recorder };
            let [speed, width] = ["current_link_speed", "current_link_width"]
                .map(|name| files.text(name, |text| Some(text.trim().to_owned())));
            link(&speed, &width)
        };
        let links = self.directories.iter().enumerate().filter_map(at);
        links.min_by(|a, b| a.gbps().total_cmp(&b.gbps()))
    }

    /// The best that all devices and ports on the path support.
    pub(super) fn capacity(&self) -> Option<PcieLink> {
        let read = |directory: &Path| {
            let files = Entry::root(&directory);
            link(
                &files.value::<String>("max_link_speed")?,
                &files.value::<String>("max_link_width")?,
            )
        };
        let ends = self.directories.iter().filter_map(|directory| read(directory));
        ends.reduce(|a, b| PcieLink { gts: a.gts.min(b.gts), lanes: a.lanes.min(b.lanes) })
            .filter(|_| self.has_port())
    }

    /// A virtual machine may show only the device, whose slot can be narrower by design.
    fn has_port(&self) -> bool {
        self.directories.len() > 1
    }

    /// Adds the counters that can be read.
    pub(super) fn read(&self, reading: &mut Reading, recorder: &mut Recorder) {
        let Some(directory) = self.directories.first() else {
            return recorder.keep(Source::Sysfs, "its PCI device", || Answer::Unsupported);
        };
        let mut device = Files { directory, levels_up: 0, recorder };
        (reading.pcie_capacity, reading.has_pcie_port) = (self.capacity(), self.has_port());
        read_ras(&mut device, reading);
        reading.corrected("PCIe replay", device.number("pcie_replay_count"));
        reading.in_use = device.number("gpu_busy_percent") >= Some(BUSY_PERCENT);
        for (levels_up, directory) in self.directories.iter().enumerate() {
            read_aer(&mut Files { directory, levels_up, recorder }, reading);
        }
    }
}

fn read_ras(device: &mut Files<'_>, reading: &mut Reading) {
    let names = names(&device.directory.join("ras"));
    if names.is_empty() {
        device.recorder.keep(Source::Sysfs, "ras", || Answer::Unsupported);
    }
    for name in names {
        // On MI300, newer kernels have `aca_umc` in place of `umc_err_count`.
        let Some(block) = name.strip_suffix("_err_count").or(name.strip_prefix("aca_")) else {
            continue;
        };
        let [uncorrectable, deferred, corrected] =
            device.counters(&format!("ras/{name}"), ["ue", "de", "ce"]);
        reading.uncorrectable(format!("RAS {block}"), uncorrectable);
        // Poisoned memory is counted as deferred, in place of uncorrectable.
        reading.uncorrectable(format!("RAS {block} deferred"), deferred);
        reading.corrected(format!("RAS {block}"), corrected);
    }
}

fn read_aer(files: &mut Files<'_>, reading: &mut Reading) {
    let Some(pci) = address(files.directory) else { return };
    let [corrected] = files.counters("aer_dev_correctable", ["TOTAL_ERR_COR"]);
    // Software causes unsupported requests on sound hardware, by probing it.
    let [nonfatal, probes] = files.counters("aer_dev_nonfatal", ["TOTAL_ERR_NONFATAL", "UnsupReq"]);
    let nonfatal = nonfatal.map(|total| total.saturating_sub(probes.unwrap_or(0)));
    let [fatal] = files.counters("aer_dev_fatal", ["TOTAL_ERR_FATAL"]);
    reading.corrected(format!("AER {pci}"), corrected);
    reading.corrected(format!("AER {pci} unsupported request"), probes);
    reading.uncorrectable(format!("AER {pci} non-fatal"), nonfatal);
    reading.uncorrectable(format!("AER {pci} fatal"), fatal);
    // A device whose link has failed cannot be asked, so only its root port may count the error.
    // That port's other totals include unsupported requests.
    let received = files.number("aer_rootport_total_err_fatal");
    reading.uncorrectable(format!("AER root port {pci} fatal"), received);
}
