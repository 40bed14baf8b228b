//! What a placed task's variables leave behind in a step or job that the task starts.

use topobind_node::topology::visibility;

use crate::gpu_bind;

pub(super) const PROCESS_MAP: &str = "TOPOBIND_PROCESS_MAP";
/// Every placed task has it.
const GPUS: &str = "TOPOBIND_GPUS";
/// The vendors' variables as topobind set them: `NAME=VALUE`, separated by blanks. One that holds
/// another value by now is the user's own.
pub(super) const RECORD: &str = "TOPOBIND_VISIBLE";

/// Our own variables, and those of libraries and frameworks that a placement added.
pub(super) fn ours(var: &dyn Fn(&str) -> Option<String>) -> Vec<&'static str> {
    let names = [GPUS, "TOPOBIND_DEVICES", "TOPOBIND_PCI", "TOPOBIND_NIC", PROCESS_MAP, RECORD];
    names.into_iter().chain(gpu_bind::left_by_outer_step(var)).collect()
}

/// Whether an environment comes from a placed task.
pub(super) fn are_in(var: &dyn Fn(&str) -> Option<String>) -> bool {
    var(GPUS).is_some()
}

/// The vendors' variables that still hold what topobind put there.
pub(super) fn vendors(var: &dyn Fn(&str) -> Option<String>) -> Vec<String> {
    let record = var(RECORD).unwrap_or_default();
    let pairs = record.split(' ').filter_map(|pair| pair.split_once('='));
    let unchanged = pairs.filter(|(name, value)| {
        visibility::is_ours_to_set(name) && var(name).as_deref() == Some(value)
    });
    unchanged.map(|(name, _)| name.to_owned()).collect()
}
