//! The visible-device variables, and writing them so that nothing is filtered twice.

use crate::topology::Vendor;
use crate::topology::vendor::{HIP, OPENCL};

/// A list that shows no GPU. An empty one would show all of them to some runtimes.
const NO_GPU: &str = "-1";

/// A variable to set, or with `None` to unset.
pub type Assignment = (&'static str, Option<String>);

/// The variables that hold a list of GPUs, each once.
pub(super) fn lists() -> Vec<&'static str> {
    let filters = Vendor::ALL.into_iter().flat_map(|vendor| vendor.info().runtime.filters);
    let mut names = Vec::new();
    for name in filters.flat_map(|filter| filter.variables).chain([&OPENCL]) {
        if !names.contains(name) {
            names.push(*name);
        }
    }
    names
}

/// Whether a variable is one of the lists of GPUs.
pub fn is_list(name: &str) -> bool {
    lists().contains(&name)
}

/// The variables that [`show`] may set.
pub fn ours_to_set() -> Vec<&'static str> {
    lists().into_iter().chain(pci_orders(&Vendor::ALL).map(|(name, _)| name)).collect()
}

/// Whether a variable is one of those.
pub fn is_ours_to_set(name: &str) -> bool {
    ours_to_set().contains(&name)
}

/// Whether HIP's own list is set. Slurm never sets it, so it is somebody's choice.
pub fn has_hip_list(var: impl Fn(&str) -> Option<String>) -> bool {
    var(HIP).is_some()
}

/// The variables that show these GPUs, each given by its vendor and name, in this order.
///
/// `vendors` are those of the whole step: a runtime with no list would show another task's GPUs.
/// The list goes into `preferred` if the step has one vendor, whose runtime reads that variable.
pub fn show(
    gpus: &[(Vendor, &str)],
    vendors: &[Vendor],
    preferred: Option<&'static str>,
) -> Vec<Assignment> {
    let is_mixed = vendors.iter().any(|vendor| *vendor != vendors[0]);
    let list = |names: Vec<String>| if names.is_empty() { NO_GPU.into() } else { names.join(",") };
    let mut values = Vec::new();
    for vendor in vendors {
        let runtime = &vendor.info().runtime;
        let own = || gpus.iter().filter(|(maker, _)| maker == vendor);
        let variable = preferred.filter(|name| !is_mixed && runtime.reads(name));
        let names = own().map(|(_, name)| name.to_string()).collect();
        values.push((variable.unwrap_or(runtime.first_list()), list(names)));
        if is_mixed {
            // A later filter would fall back on another vendor's list, as HIP does on CUDA's, so it
            // gets one of its own that filters nothing.
            let all = || (0..own().count()).map(|ordinal| ordinal.to_string()).collect();
            values.extend(runtime.later_filters().iter().map(|it| (it.variables[0], list(all()))));
        }
    }
    only_these(&values, vendors)
}

/// The variables with these lists as each vendor's first filter, and no later one.
pub(super) fn first_filters(list: impl Fn(Vendor) -> Option<String>) -> Vec<Assignment> {
    let first = |vendor: Vendor| Some((vendor.info().runtime.first_list(), list(vendor)?));
    only_these(&Vec::from_iter(Vendor::ALL.into_iter().filter_map(first)), &Vendor::ALL)
}

/// Sets these lists, unsets all others, and has the vendors' runtimes count as the topology does.
fn only_these(values: &[(&str, String)], vendors: &[Vendor]) -> Vec<Assignment> {
    let value = |name| values.iter().find(|(set, _)| *set == name).map(|(_, list)| list.clone());
    lists().into_iter().map(|name| (name, value(name))).chain(pci_orders(vendors)).collect()
}

fn pci_orders(vendors: &[Vendor]) -> impl Iterator<Item = Assignment> {
    let present = Vendor::ALL.into_iter().filter(|vendor| vendors.contains(vendor));
    let orders = present.filter_map(|vendor| vendor.info().runtime.pci_order);
    orders.map(|(name, value)| (name, Some(value.to_owned())))
}
