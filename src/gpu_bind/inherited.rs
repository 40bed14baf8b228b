//! The variables of libraries and frameworks: which a task came with, and which topobind added.
//!
//! A step that starts inside a placed task inherits that task's variables. They must not pass for
//! the user's own choice, so [`ADDED`] lists them.

use super::environment::{Variables, list};

pub(super) const UCX_DEVICES: &str = "UCX_NET_DEVICES";
pub(super) const CXI_DEVICES: &str = "FI_CXI_DEVICE_NAME";
pub(super) const CRAY_POLICY: &str = "MPICH_OFI_NIC_POLICY";
pub(super) const CRAY_MAPPING: &str = "MPICH_OFI_NIC_MAPPING";
pub(super) const MASTER_ADDR: &str = "MASTER_ADDR";
pub(super) const MASTER_PORT: &str = "MASTER_PORT";

const ADDED: &str = "TOPOBIND_ADDED";
const OURS: [&str; 3] = [ADDED, "TOPOBIND_CPUS", "TOPOBIND_NUMA"];

/// Those of `for=torch`, which torchrun also sets.
#[doc(hidden)]
pub const TORCH_VARIABLES: [&str; 6] =
    ["RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", MASTER_ADDR, MASTER_PORT];

/// Those that a user may set to steer the plan.
const STEERING: [&str; 5] = [UCX_DEVICES, CXI_DEVICES, CRAY_MAPPING, MASTER_ADDR, MASTER_PORT];
/// Those that a plan sets whatever they held.
const OVERWRITTEN: [&str; 6] =
    [CRAY_POLICY, "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "JAX_LOCAL_DEVICE_IDS"];

/// The values that the user or the site gave the [`STEERING`] variables.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Inherited(Vec<(&'static str, String)>);

impl Inherited {
    pub(super) fn read(var: &dyn Fn(&str) -> Option<String>) -> Self {
        let added = left_by_outer_step(var);
        let given = STEERING.into_iter().filter(|name| !added.contains(name));
        let values = given.filter_map(|name| Some((name, var(name)?)));
        Self(values.filter(|(_, value)| !value.trim().is_empty()).collect())
    }

    pub(super) fn get(&self, name: &str) -> Option<&str> {
        self.0.iter().find(|(known, _)| *known == name).map(|(_, value)| value.as_str())
    }

    /// Lists in a task's variables those that it did not come with.
    pub(super) fn mark_added(&self, env: &mut Variables) {
        let is_added = |name: &&str| env.contains_key(name) && self.get(name).is_none();
        if let Some(names) = list(STEERING.into_iter().chain(OVERWRITTEN).filter(is_added)) {
            env.insert(ADDED, Some(names));
        }
    }
}

/// The variables about cores, adapters and frameworks that an enclosing placement may have left in
/// an environment, and that are false for a task that is started from it.
pub(crate) fn left_by_outer_step(var: &dyn Fn(&str) -> Option<String>) -> Vec<&'static str> {
    let added = var(ADDED).unwrap_or_default();
    let known = STEERING.into_iter().chain(OVERWRITTEN);
    let listed = known.filter(|name| added.split(',').any(|item| item == *name));
    listed.chain(OURS).collect()
}

/// Whether a plan may set a variable about cores, adapters or frameworks.
pub(crate) fn may_add(name: &str) -> bool {
    [&STEERING[..], &OVERWRITTEN, &OURS].iter().any(|names| names.contains(&name))
}
