//! What the vendors publish about their GPUs, for sources that name a model but give no rates.

use super::{Gpu, LinkKind, Vendor};

pub(super) struct Product {
    pub name: &'static str,
    pub arch: &'static str,
}

pub(super) fn vendor(pci_vendor: u32) -> Option<Vendor> {
    match pci_vendor {
        0x1002 => Some(Vendor::Amd),
        0x10de => Some(Vendor::Nvidia),
        _ => None,
    }
}

/// Whether a PCI class and subclass is a GPU's: a display controller or an accelerator.
pub(super) fn is_gpu_class(class: u32) -> bool {
    matches!(class >> 8, 0x03 | 0x12)
}

/// Whether it is one of ATI's old chips, such as the ES1000, which servers have for their console.
pub(super) fn is_console_chip(vendor: Vendor, device_id: u32) -> bool {
    vendor == Vendor::Amd && (0x4000..0x6000).contains(&device_id)
}

/// The product with a PCI device id, after libdrm's `amdgpu.ids` and the list of supported GPUs in
/// NVIDIA's open kernel modules.
pub(super) fn product(vendor: Vendor, device_id: u32) -> Option<Product> {
    let (name, arch) = match (vendor, device_id) {
        (Vendor::Amd, 0x6860) => ("AMD Instinct MI25", "gfx900"),
        (Vendor::Amd, 0x66a1) => ("AMD Instinct MI50/MI60", "gfx906"),
        (Vendor::Amd, 0x738c | 0x738e) => ("AMD Instinct MI100", "gfx908"),
        (Vendor::Amd, MI250X) => (MI250X_NAME, "gfx90a"),
        (Vendor::Amd, 0x740c) => (MI250_NAME, "gfx90a"),
        (Vendor::Amd, 0x740f) => ("AMD Instinct MI210", "gfx90a"),
        (Vendor::Amd, 0x74a0) => ("AMD Instinct MI300A", "gfx942"),
        (Vendor::Amd, MI300X | 0x74a9 | 0x74b5 | 0x74bd) => ("AMD Instinct MI300X", "gfx942"),
        (Vendor::Amd, 0x74a2 | 0x74a8 | 0x74b6) => ("AMD Instinct MI308X", "gfx942"),
        (Vendor::Amd, 0x74a5) => ("AMD Instinct MI325X", "gfx942"),
        (Vendor::Amd, 0x75a0 | 0x75b0) => ("AMD Instinct MI350X", "gfx950"),
        (Vendor::Amd, 0x75a3 | 0x75b3) => ("AMD Instinct MI355X", "gfx950"),
        (Vendor::Nvidia, 0x15f7..=0x15f9) => ("NVIDIA Tesla P100", "sm_60"),
        (Vendor::Nvidia, V100 | 0x1db4..=0x1db8) => ("NVIDIA Tesla V100", "sm_70"),
        (Vendor::Nvidia, 0x20b0 | 0x20b2 | 0x20b5 | 0x20f1) => ("NVIDIA A100", "sm_80"),
        (Vendor::Nvidia, 0x2235) => ("NVIDIA A40", "sm_86"),
        (Vendor::Nvidia, 0x26b9) => ("NVIDIA L40S", "sm_89"),
        (Vendor::Nvidia, 0x2321) => ("NVIDIA H100 NVL", "sm_90"),
        (Vendor::Nvidia, H100 | 0x2331 | 0x2339) => ("NVIDIA H100", "sm_90"),
        (Vendor::Nvidia, 0x2335) => ("NVIDIA H200", "sm_90"),
        (Vendor::Nvidia, 0x233b) => ("NVIDIA H200 NVL", "sm_90"),
        (Vendor::Nvidia, 0x2342 | 0x2348) => ("NVIDIA GH200", "sm_90"),
        (Vendor::Nvidia, 0x2901 | 0x2909) => ("NVIDIA B200", "sm_100"),
        (Vendor::Nvidia, 0x2941) => ("NVIDIA GB200", "sm_100"),
        (Vendor::Nvidia, 0x3182) => ("NVIDIA B300", "sm_103"),
        (Vendor::Nvidia, 0x31c2 | 0x31c3) => ("NVIDIA GB300", "sm_103"),
        _ => return None,
    };
    Some(Product { name, arch })
}

pub(super) const MI250X: u32 = 0x7408;
pub(super) const MI300X: u32 = 0x74a1;
pub(super) const V100: u32 = 0x1db1;
pub(super) const H100: u32 = 0x2330;

const MI250_NAME: &str = "AMD Instinct MI250";
const MI250X_NAME: &str = "AMD Instinct MI250X";
/// The XGMI links between the two GCDs of an MI250 or MI250X.
pub(super) const LINKS_IN_CARD: u32 = 4;

/// Whether it is one of the two GCDs of an MI250 or MI250X.
pub(super) fn is_half_card(gpu: &Gpu) -> bool {
    matches!(gpu.model.as_deref(), Some(MI250_NAME | MI250X_NAME))
}

/// The rate to the host of a GPU whose link to it is not PCIe, whatever its PCI device says.
pub(super) fn host_gbps(vendor: Vendor, device_id: u32) -> Option<f64> {
    // KFD gives the MI250X's as 50, the rate of a link between GPUs.
    ((vendor, device_id) == (Vendor::Amd, MI250X)).then_some(36.0)
}

/// The rate of one XGMI link or NVLink of this GPU, in GB/s one way. `docs/topology.md` gives the
/// source of each.
pub(super) fn link_gbps(kind: LinkKind, gpu: &Gpu) -> f64 {
    match (kind, gpu.arch.as_deref().unwrap_or_default()) {
        (LinkKind::Xgmi, "gfx940" | "gfx941" | "gfx942") => 64.0,
        (LinkKind::Xgmi, "gfx950") => 76.8,
        (LinkKind::Xgmi, _) => 50.0,
        (_, "sm_60") => 20.0,
        (_, "sm_86") => 14.0,
        (_, "sm_100" | "sm_103" | "sm_107") => 50.0,
        _ => 25.0,
    }
}
