//! The table of GPU vendors. Code that serves all vendors asks a row, and never which vendor it has.
//!
//! A new vendor needs a row, a reader for its driver's files, and a back end for its runtime.

mod amd;
mod nvidia;

use std::ops::Range;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::{LinkKind, PciAddress};

pub(super) use amd::{LINKS_IN_CARD, MI250X, MI300X, is_half_card};
pub(super) use nvidia::{B200, GB200, GH200, H100, V100};

pub use nvidia::{recovery_action, xid_impact};

/// ROCr's list of visible GPUs.
pub const ROCR: &str = "ROCR_VISIBLE_DEVICES";
/// HIP's list of visible GPUs.
pub const HIP: &str = "HIP_VISIBLE_DEVICES";
/// CUDA's list of visible GPUs, which HIP reads too.
pub const CUDA: &str = "CUDA_VISIBLE_DEVICES";
/// OpenCL's list of visible GPUs, which Slurm sets for any vendor.
pub const OPENCL: &str = "GPU_DEVICE_ORDINAL";

/// Who made a GPU, which decides the runtime and its variables.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Vendor {
    /// ROCm.
    Amd,
    /// CUDA.
    Nvidia,
}

#[doc(hidden)]
impl Vendor {
    pub const ALL: [Self; 2] = [Self::Amd, Self::Nvidia];

    /// Its row of the table.
    pub const fn info(self) -> &'static VendorInfo {
        match self {
            Self::Amd => &amd::INFO,
            Self::Nvidia => &nvidia::INFO,
        }
    }

    /// The first vendor whose row passes a test.
    pub fn find(test: impl Fn(&VendorInfo) -> bool) -> Option<Self> {
        Self::ALL.into_iter().find(|vendor| test(vendor.info()))
    }

    pub fn with_pci_id(id: u32) -> Option<Self> {
        Self::find(|info| info.pci_id == id)
    }

    /// The vendor whose driver is loaded here, as far as that shows without a topology.
    pub fn with_control_device() -> Option<Self> {
        Self::find(|info| info.driver.control_device.is_some_and(|file| Path::new(file).exists()))
    }

    /// The vendor whose GPUs a method of Slurm's `AutoDetect` finds.
    pub fn detected_by(method: &str) -> Option<Self> {
        Self::find(|info| info.slurm.autodetect.contains(&method))
    }
}

/// One vendor's row.
pub struct VendorInfo {
    /// What messages call the vendor.
    pub name: &'static str,
    pub pci_id: u32,
    /// What it publishes of its GPUs, for sources that give only a PCI device id.
    pub products: &'static [Product],
    /// The PCI device ids of the display chips that servers have for their console.
    pub console_chips: Range<u32>,
    /// Whether most of its GPUs show a PCIe switch of their own, which is no hop between cards.
    pub has_on_card_switch: bool,
    /// The wires between its GPUs.
    pub link: LinkKind,
    /// Whether a service, such as the fabric manager, brings those up some time after the boot.
    pub links_start_late: bool,
    /// How the names of its instruction sets begin.
    pub arch_prefix: &'static str,
    /// The attribute that holds the instruction set in the XML of NCCL and RCCL.
    pub nccl_arch_attribute: &'static str,
    /// How the names that hwloc gives its GPUs begin.
    pub hwloc_devices: &'static [&'static str],
    /// The profiler that reads its performance counters.
    pub profiler: &'static str,
    pub driver: Driver,
    pub runtime: Runtime,
    pub management: Management,
    pub slurm: SlurmNames,
}

impl VendorInfo {
    pub fn product(&self, device_id: u32) -> Option<&'static Product> {
        self.products.iter().find(|product| product.ids.contains(&device_id))
    }
}

/// A model of GPU.
pub struct Product {
    /// Its PCI device ids.
    pub ids: &'static [u32],
    pub name: &'static str,
    pub arch: &'static str,
    /// The rate to the host in GB/s where that link is not PCIe, whatever the PCI device says.
    pub host_gbps: Option<f64>,
    /// Whether the host's data goes over its PCIe link.
    pub uses_pcie: bool,
    /// Whether its links to other GPUs go on to those of other nodes.
    pub links_nodes: bool,
}

/// A coherent GPU in a rack that is one NVLink domain.
const fn in_rack(product: Product) -> Product {
    Product { links_nodes: true, ..coherent(product) }
}

/// A GPU that has a link of its own to the processor.
const fn coherent(product: Product) -> Product {
    Product { uses_pcie: false, ..product }
}

const fn product(ids: &'static [u32], name: &'static str, arch: &'static str) -> Product {
    Product { ids, name, arch, host_gbps: None, uses_pcie: true, links_nodes: false }
}

/// The kernel's driver.
pub struct Driver {
    /// The kernel module.
    pub name: &'static str,
    /// The directory of the GPUs' device files.
    pub device_directory: &'static str,
    /// A device file's name, up to its minor number.
    pub device_prefix: &'static str,
    pub first_minor: u32,
    /// A file that exists whenever the driver is loaded. A driver without one makes its device
    /// files on first use.
    pub control_device: Option<&'static str>,
    /// The error that one of its messages in the kernel's log reports.
    pub logged_error: fn(&str) -> Option<LoggedError>,
}

impl Driver {
    pub fn device_file(&self, minor: impl std::fmt::Display) -> PathBuf {
        format!("{}/{}{minor}", self.device_directory, self.device_prefix).into()
    }
}

/// An error in the kernel's log.
#[derive(Debug, PartialEq, Eq)]
pub struct LoggedError {
    /// `None` for an error of a switch, or one that names no GPU.
    pub gpu: Option<PciAddress>,
    /// What a site calls it in `fail=`, such as `xid:63`.
    pub code: String,
    pub impact: Impact,
    /// It follows the name of the GPU, or of the node.
    pub text: String,
}

/// What an error leaves of a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Impact {
    /// It is a program's own fault, or says that all is well again.
    Harmless,
    /// The GPU recovers from it, or a program can cause it.
    Recoverable,
    /// The GPU needs a reset, or the node a restart.
    Fatal,
    /// Beyond that, its data may be wrong or it has left the bus.
    Damaging,
}

/// The library through which programs use the GPUs.
pub struct Runtime {
    /// What messages call it.
    pub name: &'static str,
    /// The value of `--backend` that uses it.
    pub backend: &'static str,
    /// Its files, the newest release first.
    pub libraries: &'static [&'static str],
    /// Where it is installed if the loader does not find it: a variable that names the directory,
    /// and the usual directory.
    pub install_root: Option<(&'static str, &'static str)>,
    /// The lists that choose among the GPUs, in the order in which they apply. Each numbers what
    /// it leaves from 0.
    pub filters: &'static [Filter],
    /// For a runtime that counts the fastest GPU first: the variable and the value that make it
    /// count in PCI order. Any other counts in its driver's order.
    pub pci_order: Option<(&'static str, &'static str)>,
    /// Whether it opens every device file that it can reach, and gives up if one refuses.
    pub opens_every_device: bool,
    /// Whether the CPU can address a GPU's own memory.
    pub maps_gpu_memory: bool,
    /// For a runtime that runs four streams of a GPU at a time: the variable that allows more.
    pub queues_variable: Option<&'static str>,
}

impl Runtime {
    /// The list that applies first.
    pub fn first_list(&self) -> &'static str {
        self.filters[0].variables[0]
    }

    /// The filters that apply to what the first list has left.
    pub fn later_filters(&self) -> &'static [Filter] {
        &self.filters[1..]
    }

    pub fn reads(&self, variable: &str) -> bool {
        self.filters.iter().any(|filter| filter.variables.contains(&variable))
    }
}

/// One stage of a runtime's choice of GPUs.
pub struct Filter {
    /// The first of these that is set holds the list.
    pub variables: &'static [&'static str],
    pub syntax: ListSyntax,
}

/// Whose rules a list of GPUs is read by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ListSyntax {
    Rocr,
    Hip,
    Cuda,
}

/// How the GPUs are monitored.
pub struct Management {
    /// The files of the management library, in the order in which they are tried.
    pub libraries: &'static [&'static str],
    pub sensors: Sensors,
}

/// What tells the state of a GPU's links and memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sensors {
    /// The driver's files, so the topology of the running node shows the links as they are.
    Sysfs,
    Nvml,
}

/// What Slurm calls the vendor's things.
pub struct SlurmNames {
    /// The flag in `gres.conf` that has Slurm set the runtime's first list.
    pub gres_flag: &'static str,
    /// The methods of `AutoDetect` that find its GPUs.
    pub autodetect: &'static [&'static str],
    /// The lists in which Slurm may name a step's GPUs, the most telling first.
    pub lists: &'static [&'static str],
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_a_vendor_is_looked_up_by_leads_back_to_it() {
        for vendor in Vendor::ALL {
            let info = vendor.info();
            assert_eq!(Vendor::with_pci_id(info.pci_id), Some(vendor));
            let with_list = Vendor::find(|it| it.runtime.first_list() == info.runtime.first_list());
            let with_backend = Vendor::find(|it| it.runtime.backend == info.runtime.backend);
            assert_eq!([with_list, with_backend], [Some(vendor); 2]);
            for method in info.slurm.autodetect {
                assert_eq!(Vendor::detected_by(method), Some(vendor));
            }
        }
    }

    #[test]
    fn a_device_id_names_one_product_with_an_instruction_set_of_its_vendor() {
        for info in Vendor::ALL.map(Vendor::info) {
            for product in info.products {
                assert!(product.arch.starts_with(info.arch_prefix), "{}", product.name);
                for id in product.ids {
                    assert_eq!(info.product(*id).unwrap().name, product.name, "{id:#x}");
                    assert!(!info.console_chips.contains(id), "{id:#x}");
                }
            }
        }
    }
}
