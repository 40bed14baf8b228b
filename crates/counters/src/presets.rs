//! Ready-made sets of metrics.

use std::collections::{HashMap, HashSet};

use super::expression::{self, is_constant};
use super::{Catalog, Kind};

/// What explains a slow copy. `{EA}` is the L2 cache's port to the fabric, whose name varies.
const TRANSFER: [&str; 12] = [
    // The data moved, and the cycles that it took.
    "FETCH_SIZE",
    "WRITE_SIZE",
    "GRBM_GUI_ACTIVE",
    // How much of it stayed in the GPU's own memory.
    "TCC_{EA}_RDREQ_DRAM_sum",
    "TCC_{EA}_WRREQ_DRAM_sum",
    // Where requests waited: on PCIe, on XGMI, on that memory, or anywhere.
    "TCC_{EA}_RDREQ_IO_CREDIT_STALL_sum",
    "TCC_{EA}_RDREQ_GMI_CREDIT_STALL_sum",
    "TCC_{EA}_RDREQ_DRAM_CREDIT_STALL_sum",
    "TCC_{EA}_WRREQ_IO_CREDIT_STALL_sum",
    "TCC_{EA}_WRREQ_GMI_CREDIT_STALL_sum",
    "TCC_{EA}_WRREQ_DRAM_CREDIT_STALL_sum",
    "TCC_{EA}_WRREQ_STALL_sum",
];

/// The metrics that explain a slow copy: those that the catalog has, and those that it lacks.
pub fn transfer(catalog: &Catalog) -> (Vec<String>, Vec<String>) {
    let on_port = |port| TRANSFER.map(|pattern| pattern.replace("{EA}", port));
    let split =
        |port| on_port(port).into_iter().partition::<Vec<_>, _>(|name| catalog.get(name).is_some());
    let (older, newer) = (split("EA"), split("EA0"));
    if newer.0.len() > older.0.len() { newer } else { older }
}

/// Every derived metric, and those left out because they need a metric that the catalog lacks.
pub fn derived(catalog: &Catalog) -> (Vec<String>, Vec<String>) {
    let derived =
        catalog.definitions().filter(|metric| matches!(metric.kind, Kind::Derived { .. }));
    let lacking = lacking(catalog);
    derived.map(|metric| metric.name.clone()).partition(|name| !lacking.contains(name.as_str()))
}

/// The derived metrics that need a name which the catalog lacks, directly or through others.
///
/// A `global` section offers its metrics to every architecture, whatever counters that has.
fn lacking(catalog: &Catalog) -> HashSet<&str> {
    let mut users: HashMap<&str, Vec<&str>> = HashMap::new();
    for definition in catalog.definitions() {
        if let Kind::Derived { expression } = &definition.kind {
            for reference in expression::references(expression).unwrap_or_default() {
                users.entry(reference.name).or_default().push(&definition.name);
            }
        }
    }
    let undefined = |name: &&str| catalog.get(name).is_none() && !is_constant(name);
    let mut waiting: Vec<&str> = users.keys().copied().filter(undefined).collect();
    let mut lacking = HashSet::new();
    while let Some(name) = waiting.pop() {
        waiting
            .extend(users.remove(name).into_iter().flatten().filter(|user| lacking.insert(*user)));
    }
    lacking
}
