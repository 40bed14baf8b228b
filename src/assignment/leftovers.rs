//! What a placed task's variables leave behind in a step or job that the task starts.

use std::collections::BTreeMap;

use topobind_node::topology::visibility;

use super::containers::NEEDED;
use crate::gpu_bind;

pub const PROCESS_MAP: &str = "TOPOBIND_PROCESS_MAP";
/// Every placed task has it.
const GPUS: &str = "TOPOBIND_GPUS";
/// The vendors' variables as topobind set them: `NAME=VALUE`, separated by blanks. One that holds
/// another value by now is the user's own.
pub const RECORD: &str = "TOPOBIND_VISIBLE";
/// Set if it was the site's default that placed the task.
pub const BY_DEFAULT: &str = "TOPOBIND_BY_DEFAULT";
/// What a placed task has of ours, whatever its request.
const ALWAYS: [&str; 7] =
    [GPUS, "TOPOBIND_DEVICES", "TOPOBIND_PCI", "TOPOBIND_NIC", RECORD, NEEDED, BY_DEFAULT];

/// Our own variables, and those of libraries and frameworks that a placement set. Each comes with
/// the value to put back, or with `None` if it is to be unset.
pub fn ours(var: &dyn Fn(&str) -> Option<String>) -> Vec<(&'static str, Option<String>)> {
    of_placement(var).into_iter().chain([(PROCESS_MAP, None)]).collect()
}

/// The same without the process map, which stays true for as long as the step does.
pub(super) fn of_placement(
    var: &dyn Fn(&str) -> Option<String>,
) -> Vec<(&'static str, Option<String>)> {
    ALWAYS.into_iter().map(|name| (name, None)).chain(gpu_bind::left_by_outer_step(var)).collect()
}

/// Whether an environment comes from a placed task.
pub fn are_in(var: &dyn Fn(&str) -> Option<String>) -> bool {
    [GPUS, "TOPOBIND_ADDED", NEEDED].into_iter().any(|name| var(name).is_some())
}

/// Whether an assignment may set or unset a variable.
pub fn is_assigned(name: &str) -> bool {
    ALWAYS.contains(&name) || visibility::is_ours_to_set(name) || gpu_bind::may_add(name)
}

/// The value of [`RECORD`] for a task that starts with the variables `var` and gets `planned`.
pub(super) fn record(
    planned: &BTreeMap<&str, Option<String>>,
    var: &dyn Fn(&str) -> Option<String>,
) -> String {
    let set = planned.iter().filter_map(|(name, value)| Some((*name, value.as_ref()?)));
    // The user may have given the variable that is no list the same value already.
    let ours = set.filter(|(name, value)| {
        visibility::is_ours_to_set(name)
            && (visibility::is_list(name) || var(name).as_ref() != Some(value))
    });
    ours.map(|(name, value)| format!("{name}={value}")).collect::<Vec<_>>().join(" ")
}

/// The vendors' variables that still hold what topobind put there.
pub fn vendors(var: &dyn Fn(&str) -> Option<String>) -> Vec<String> {
    let record = var(RECORD).unwrap_or_default();
    let pairs = record.split(' ').filter_map(|pair| pair.split_once('='));
    let unchanged = pairs.filter(|(name, value)| {
        visibility::is_ours_to_set(name) && var(name).as_deref() == Some(value)
    });
    unchanged.map(|(name, _)| name.to_owned()).collect()
}
