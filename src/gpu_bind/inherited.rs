//! The variables of libraries and frameworks: which a task came with, and which topobind added.
//!
//! A step that starts inside a placed task inherits that task's variables. They must not pass for
//! the user's own choice, so [`ADDED`] lists them, and [`RECORDED`] keeps the lists that the user gave.

use super::environment::{Variables, list};

pub(super) const UCX_DEVICES: &str = "UCX_NET_DEVICES";
pub(super) const CXI_DEVICES: &str = "FI_CXI_DEVICE_NAME";
pub(super) const CRAY_POLICY: &str = "MPICH_OFI_NIC_POLICY";
pub(super) const CRAY_MAPPING: &str = "MPICH_OFI_NIC_MAPPING";
/// The policy under which Cray MPICH follows a mapping.
pub(super) const MAPPED: &str = "USER";
/// Cray MPICH's environment module sets it.
pub(super) const CRAY_MPICH: &str = "CRAY_MPICH_VERSION";
/// It shows Cray MPICH too, which starts through a PMI of its own.
pub(super) const SLURM_MPI: &str = "SLURM_MPI_TYPE";
pub(super) const MASTER_ADDR: &str = "MASTER_ADDR";
pub(super) const MASTER_PORT: &str = "MASTER_PORT";
pub(super) const THREADS: &str = "OMP_NUM_THREADS";
pub(super) const PET_NODES: &str = "PET_NNODES";
pub(super) const PET_WORKERS: &str = "PET_NPROC_PER_NODE";
pub(super) const PET_ADDR: &str = "PET_MASTER_ADDR";
pub(super) const PET_PORT: &str = "PET_MASTER_PORT";

const ADDED: &str = "TOPOBIND_ADDED";
/// Each variable that a task may well change, and the record of it: `OURS;THE USER'S`.
const RECORDED: [(&str, &str); 3] = [
    (UCX_DEVICES, "TOPOBIND_UCX_LISTS"),
    (CXI_DEVICES, "TOPOBIND_CXI_LISTS"),
    (THREADS, "TOPOBIND_OMP"),
];
const OURS: [&str; 7] = [
    ADDED,
    RECORDED[0].1,
    RECORDED[1].1,
    RECORDED[2].1,
    "TOPOBIND_CPUS",
    "TOPOBIND_CORES",
    "TOPOBIND_NUMA",
];

/// Those of `for=torch`, which torchrun also sets.
#[doc(hidden)]
pub const TORCH_VARIABLES: [&str; 6] =
    ["RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", MASTER_ADDR, MASTER_PORT];

/// Those that a user may set to steer the plan.
const STEERING: [&str; 11] = [
    UCX_DEVICES,
    CXI_DEVICES,
    CRAY_POLICY,
    CRAY_MAPPING,
    MASTER_ADDR,
    MASTER_PORT,
    THREADS,
    PET_NODES,
    PET_WORKERS,
    PET_ADDR,
    PET_PORT,
];
/// Those that a plan sets whatever they held.
const OVERWRITTEN: [&str; 7] = [
    "RANK",
    "LOCAL_RANK",
    "WORLD_SIZE",
    "LOCAL_WORLD_SIZE",
    "JAX_LOCAL_DEVICE_IDS",
    "NODE_RANK",
    "PET_NODE_RANK",
];

/// The values that the user or the site gave the [`STEERING`] variables and `NODE_RANK`, and those
/// that show the MPI.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Inherited(Vec<(&'static str, String)>);

impl Inherited {
    pub(super) fn read(var: &dyn Fn(&str) -> Option<String>) -> Self {
        let restored = left_by_outer_step(var);
        let given = |name: &str| match restored.iter().find(|(known, _)| *known == name) {
            Some((_, value)) => value.clone(),
            None => var(name),
        };
        let values = STEERING
            .into_iter()
            .chain([CRAY_MPICH, SLURM_MPI, "NODE_RANK"])
            .filter_map(|name| Some((name, given(name)?)));
        Self(values.filter(|(_, value)| !value.trim().is_empty()).collect())
    }

    pub(super) fn get(&self, name: &str) -> Option<&str> {
        self.0.iter().find(|(known, _)| *known == name).map(|(_, value)| value.as_str())
    }

    /// Lists in a task's variables those that it did not come with, and records its lists.
    pub(super) fn mark_added(&self, env: &mut Variables) {
        let is_added = |name: &&str| {
            env.contains_key(name) && (OVERWRITTEN.contains(name) || self.get(name).is_none())
        };
        if let Some(names) = list(STEERING.into_iter().chain(OVERWRITTEN).filter(is_added)) {
            env.insert(ADDED, Some(names));
        }
        for (name, record) in RECORDED {
            if let Some(Some(ours)) = env.get(name) {
                let lists = format!("{ours};{}", self.get(name).unwrap_or_default());
                env.insert(record, Some(lists));
            }
        }
    }
}

/// The variables about cores, adapters and frameworks that an enclosing placement may have left in
/// an environment, and that are false for a task that is started from it. Each comes with the value
/// that the user had given it, if any. One that the task has changed since is not among them.
pub(crate) fn left_by_outer_step(
    var: &dyn Fn(&str) -> Option<String>,
) -> Vec<(&'static str, Option<String>)> {
    let added = var(ADDED).unwrap_or_default();
    let restored = |name: &'static str| {
        let record = RECORDED.iter().find(|(list, _)| *list == name).and_then(|it| var(it.1));
        if let Some((ours, users)) = record.as_ref().and_then(|record| record.split_once(';')) {
            let users = Some(users.to_owned()).filter(|users| !users.is_empty());
            return (var(name)? == ours).then_some((name, users));
        }
        let is_changed = name == CRAY_POLICY && var(name).is_some_and(|policy| policy != MAPPED);
        (!is_changed && added.split(',').any(|item| item == name)).then_some((name, None))
    };
    let known = STEERING.into_iter().chain(OVERWRITTEN);
    known.filter_map(restored).chain(OURS.map(|name| (name, None))).collect()
}

/// Whether a plan may set a variable about cores, adapters or frameworks.
pub(crate) fn may_add(name: &str) -> bool {
    [&STEERING[..], &OVERWRITTEN, &OURS].iter().any(|names| names.contains(&name))
}
