//! The visible-device variables, and writing them so that nothing is filtered twice.

use crate::topology::Vendor;

pub(super) const ROCR: &str = "ROCR_VISIBLE_DEVICES";
pub(super) const HIP: &str = "HIP_VISIBLE_DEVICES";
pub(super) const CUDA: &str = "CUDA_VISIBLE_DEVICES";
pub(super) const OPENCL: &str = "GPU_DEVICE_ORDINAL";
/// Without it CUDA counts the fastest GPU first.
const CUDA_ORDER: &str = "CUDA_DEVICE_ORDER";
const PCI_ORDER: &str = "PCI_BUS_ID";
/// A list that shows no GPU. An empty one would show all of them to some runtimes.
const NO_GPU: &str = "-1";

/// A variable to set, or with `None` to unset.
pub type Assignment = (&'static str, Option<String>);

/// The variable that carries a list of AMD GPUs. NVIDIA's runtime reads only CUDA's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AmdList {
    Rocr,
    Hip,
    Cuda,
}

/// Whether a variable is one of the lists of GPUs.
pub fn is_list(name: &str) -> bool {
    [ROCR, HIP, CUDA, OPENCL].contains(&name)
}

/// Whether [`show`] may set a variable.
pub fn is_ours_to_set(name: &str) -> bool {
    is_list(name) || name == CUDA_ORDER
}

/// Whether HIP's own list is set. Slurm never sets it, so it is somebody's choice.
pub fn has_hip_list(var: impl Fn(&str) -> Option<String>) -> bool {
    var(HIP).is_some()
}

/// The variables that show these GPUs, each given by its vendor and name, in this order.
///
/// `vendors` are those of the whole step: a runtime with no list would show another task's GPUs.
pub fn show(gpus: &[(Vendor, &str)], vendors: &[Vendor], amd: AmdList) -> Vec<Assignment> {
    let names = |vendor| -> Vec<&str> {
        gpus.iter().filter(|(maker, _)| *maker == vendor).map(|(_, name)| *name).collect()
    };
    let list =
        |names: &[&str]| Some(if names.is_empty() { NO_GPU.into() } else { names.join(",") });
    let (of_amd, of_nvidia) = (names(Vendor::Amd), names(Vendor::Nvidia));
    let has_nvidia = vendors.contains(&Vendor::Nvidia);

    let (rocr, hip, cuda) = match amd {
        _ if has_nvidia && vendors.contains(&Vendor::Amd) => {
            // HIP obeys CUDA's list unless it has its own, so it gets one that filters nothing.
            let all: Vec<String> = (0..of_amd.len()).map(|ordinal| ordinal.to_string()).collect();
            let all: Vec<&str> = all.iter().map(String::as_str).collect();
            (list(&of_amd), list(&all), list(&of_nvidia))
        }
        _ if has_nvidia => (None, None, list(&of_nvidia)),
        AmdList::Rocr => (list(&of_amd), None, None),
        AmdList::Hip => (None, list(&of_amd), None),
        AmdList::Cuda => (None, None, list(&of_amd)),
    };
    let mut variables = vec![(ROCR, rocr), (HIP, hip), (CUDA, cuda), (OPENCL, None)];
    if has_nvidia {
        variables.push((CUDA_ORDER, Some(PCI_ORDER.to_owned())));
    }
    variables
}

/// The variables with these lists as each vendor's first filter, and no later one.
pub(super) fn first_filters(amd: Option<String>, nvidia: Option<String>) -> Vec<Assignment> {
    let order = Some(PCI_ORDER.to_owned());
    vec![(ROCR, amd), (CUDA, nvidia), (HIP, None), (OPENCL, None), (CUDA_ORDER, order)]
}
