//! Which GPUs are a step's: those that the runtime would show, given Slurm's variables and the
//! step's device cgroup.

use std::ops::Range;

use super::variables::{Assignment, is_list, lists};
use super::{Device, Visibility, runtime};
use crate::syntax::quoted;
use crate::topology::vendor::Runtime;
use crate::topology::{Gpu, GpuIndex, Topology, Vendor};

const STEP_GPUS: &str = "SLURM_STEP_GPUS";
const GPU_COUNT: &str = "SLURM_GPUS_ON_NODE";
const LEVEL_ZERO: &str = "ZE_AFFINITY_MASK";

/// Why a step's GPUs cannot be identified. It displays as one line with the cure.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum StepError {
    #[error(
        "the node has AMD and NVIDIA GPUs, and no Flags= in gres.conf says which are the step's"
    )]
    TwoVendors,
    #[error(
        "cannot tell which GPUs the step's cgroup hides: the topology's device files are not those \
         of gres.conf; topobind doctor shows where they differ"
    )]
    OtherFiles,
    #[error(
        "the step holds GPU {}, which is not among the topology's {count}; topobind doctor compares \
         the topology with gres.conf",
        quoted(name)
    )]
    Unknown { name: String, count: usize },
}

/// How Slurm's list names the step's GPUs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Naming<'a> {
    Uuids(&'a str),
    /// By GRES index, which without a device cgroup the runtime takes for its own ordinal.
    Gres(&'a str),
    /// From 0, as the device cgroup leaves them.
    Renumbered,
}

/// A step's variables about GPUs, as they are before Slurm starts the tasks.
#[derive(Clone, Debug)]
pub struct StepVariables(Vec<Assignment>);

impl StepVariables {
    /// Saves all that Slurm unsets or garbles in a task whose binding is `none`.
    pub fn save(var: impl Fn(&str) -> Option<String>) -> Self {
        let names = [STEP_GPUS, GPU_COUNT].into_iter().chain(lists()).chain([LEVEL_ZERO]);
        Self(names.map(|name| (name, var(name))).collect())
    }

    fn get(&self, name: &str) -> Option<&str> {
        self.0.iter().find(|(known, _)| *known == name)?.1.as_deref()
    }

    /// How many GPUs the step has on this node.
    pub fn count(&self) -> usize {
        match self.get(STEP_GPUS) {
            None | Some("") => 0,
            Some(list) => list.split(',').count(),
        }
    }

    /// Whether the step has MIG instances, of which a process can use only one.
    pub fn names_mig(&self) -> bool {
        lists().into_iter().filter_map(|name| self.get(name)).any(|list| list.contains("MIG-"))
    }

    /// The variables that give a task the step's GPUs at these places in Slurm's list.
    ///
    /// A runtime with several filters would apply each list to what the one before has left. Given
    /// the `vendor` of such a runtime, only its first list is kept.
    pub fn part(&self, places: Range<usize>, vendor: Option<Vendor>) -> Vec<Assignment> {
        let runtime = vendor.map(|vendor| &vendor.info().runtime);
        let first = runtime.filter(|it| !it.later_filters().is_empty()).map(Runtime::first_list);
        let only = first.filter(|first| self.get(first).is_some());
        let value = |name: &str| {
            let entries: Vec<&str> = self.get(name)?.split(',').collect();
            if only.is_some_and(|only| name != only) && is_list(name) {
                None
            } else if (is_list(name) || name == LEVEL_ZERO) && entries.len() == self.count() {
                Some(entries.get(places.clone())?.join(","))
            } else {
                self.get(name).map(str::to_owned)
            }
        };
        self.0.iter().map(|(name, _)| (*name, value(name))).collect()
    }

    /// The variables that are not lists for a runtime, as they were.
    pub fn counts(&self) -> Vec<Assignment> {
        self.0.iter().filter(|(name, _)| !is_list(name)).cloned().collect()
    }

    /// Whose GPUs the step holds.
    pub fn vendor(&self, node: &Topology) -> Option<Vendor> {
        let first = node.gpus().first()?.vendor;
        if node.gpus().iter().all(|gpu| gpu.vendor == first) {
            return Some(first);
        }
        let has_list = |vendor: &Vendor| self.get(vendor.info().runtime.first_list()).is_some();
        let mut listed = Vendor::ALL.into_iter().filter(has_list);
        listed.next().filter(|_| listed.next().is_none())
    }

    /// Whether a list of the user's own leaves the runtime fewer GPUs than the step has.
    pub fn is_narrowed(&self, seen: &Visibility<'_>) -> bool {
        seen.granted(|name| self.get(name).map(str::to_owned)).len() < self.count()
    }

    /// Whether the step's own device cgroup may hide more than `seen`. Under cgroup v2 slurmstepd
    /// sees all GPUs of the job.
    pub fn may_hide_more(&self, seen: &Visibility<'_>, unmanaged: &[GpuIndex]) -> bool {
        let Some(vendor) = self.vendor(seen.node) else { return false };
        let managed =
            seen.counted(vendor).into_iter().filter(|gpu| !unmanaged.contains(&gpu.index));
        // Where Slurm constrains devices, it numbers the vendor's list from 0.
        let is_unconstrained = self
            .lists(vendor)
            .next()
            .is_some_and(|list| self.get(STEP_GPUS) == Some(list) && !self.counts_from_zero(list));
        managed.count() > self.count() && self.uuids(vendor).is_none() && !is_unconstrained
    }

    /// The step's GPUs, each with the text that names it to the runtime inside the step.
    ///
    /// `seen` is the view from the step's cgroup. `unmanaged` are the GPUs that Slurm does not hand
    /// out, such as a display card. It hides none of those, so they take up ordinals.
    pub fn gpus(
        &self,
        seen: &Visibility<'_>,
        unmanaged: &[GpuIndex],
    ) -> Result<Vec<(GpuIndex, String)>, StepError> {
        let vendor = self.vendor(seen.node).ok_or(StepError::TwoVendors)?;
        let counted = seen.counted(vendor);
        let is_managed = |gpu: &Gpu| !unmanaged.contains(&gpu.index);
        let managed: Vec<&Gpu> = counted.iter().copied().filter(|gpu| is_managed(gpu)).collect();
        let by_ordinal = |gpu: &Gpu| (gpu.index, seen.ordinal(gpu.index).to_string());

        // A step with all of Slurm's GPUs has none hidden, which would tell that they are renumbered.
        let has_all = managed.len() == self.count() && managed.len() < counted.len();
        if has_all && self.uuids(vendor).is_none() {
            return Ok(managed.into_iter().map(by_ordinal).collect());
        }
        match self.naming(vendor, seen, managed.len()).ok_or(StepError::OtherFiles)? {
            Naming::Renumbered => Ok(managed.into_iter().map(by_ordinal).collect()),
            Naming::Uuids(list) => each(list, counted.len(), |name| {
                runtime::by_uuid(&counted, name).map(|gpu| (gpu.index, name.to_owned()))
            }),
            Naming::Gres(list) => {
                // Jobs without topobind count as CUDA does by default, with a weaker card last.
                let comes_last = |gpu: &Gpu| {
                    vendor.info().runtime.pci_order.is_some()
                        && !is_managed(gpu)
                        && managed.iter().all(|other| other.model != gpu.model)
                };
                let numbered: Vec<&Gpu> =
                    counted.iter().copied().filter(|gpu| !comes_last(gpu)).collect();
                each(list, numbered.len(), |name| {
                    numbered.get(name.parse::<usize>().ok()?).map(|gpu| by_ordinal(gpu))
                })
            }
        }
    }

    /// The lists that Slurm may have written, the vendor's own first.
    fn lists(&self, vendor: Vendor) -> impl Iterator<Item = &str> {
        vendor.info().slurm.lists.iter().filter_map(|name| self.get(name))
    }

    fn counts_from_zero(&self, list: &str) -> bool {
        list.split(',').map(str::parse).eq((0..self.count()).map(Ok))
    }

    fn uuids(&self, vendor: Vendor) -> Option<&str> {
        let is_uuid = |name: &str| name.starts_with("GPU-") || name.starts_with("MIG-");
        let list = self.lists(vendor).next()?;
        (list.split(',').count() == self.count() && list.split(',').all(is_uuid)).then_some(list)
    }

    /// `None` if the list may be renumbered, and the GPUs that are left cannot be told.
    ///
    /// Slurm sets only the variables that gres.conf's flags name. The others are as the user left
    /// them, so a variable is evidence and not the answer.
    fn naming(&self, vendor: Vendor, seen: &Visibility<'_>, left: usize) -> Option<Naming<'_>> {
        if let Some(uuids) = self.uuids(vendor) {
            return Some(Naming::Uuids(uuids));
        }
        let gres = self.get(STEP_GPUS).filter(|list| !list.is_empty())?;
        let any = |device| {
            let mut own = seen.node.gpus().iter().filter(|gpu| gpu.vendor == vendor);
            own.any(|gpu| seen.device(gpu.index) == device)
        };
        let from_zero = |list: &str| self.counts_from_zero(list);
        let has_gres_list = self.lists(vendor).any(|list| list == gres);
        let has_no_other = !any(Device::Unknown) && !self.lists(vendor).any(from_zero);
        if !any(Device::Hidden) && (has_gres_list || has_no_other) {
            Some(Naming::Gres(gres))
        } else {
            (left == self.count()).then_some(Naming::Renumbered)
        }
    }
}

/// The GPUs that a list's entries name, of which none may be unknown or repeated.
fn each(
    list: &str,
    count: usize,
    find: impl Fn(&str) -> Option<(GpuIndex, String)>,
) -> Result<Vec<(GpuIndex, String)>, StepError> {
    let mut gpus: Vec<(GpuIndex, String)> = Vec::new();
    for name in list.split(',') {
        match find(name) {
            Some(gpu) if gpus.iter().all(|(index, _)| *index != gpu.0) => gpus.push(gpu),
            _ => return Err(StepError::Unknown { name: name.to_owned(), count }),
        }
    }
    Ok(gpus)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn saved(variables: &str) -> StepVariables {
        StepVariables::save(|name| {
            let mut pairs = variables.split(' ');
            pairs.find_map(|pair| pair.strip_prefix(name)?.strip_prefix('=')).map(str::to_owned)
        })
    }

    /// `devices` has a letter a GPU: present, hidden, absent or unknown. Gives `INDEX=NAME ...`.
    fn on(
        node: &Topology,
        unmanaged: &[usize],
        variables: &str,
        devices: &str,
    ) -> Result<String, StepError> {
        let device = |letter| match letter {
            'p' => Device::Present,
            'h' => Device::Hidden,
            'a' => Device::Absent,
            _ => Device::Unknown,
        };
        let seen = Visibility::new(node, devices.chars().map(device).collect());
        let unmanaged: Vec<GpuIndex> = unmanaged.iter().copied().map(GpuIndex).collect();
        let gpus = saved(variables).gpus(&seen, &unmanaged)?;
        Ok(gpus.iter().map(|(index, name)| format!("{index}={name}")).collect::<Vec<_>>().join(" "))
    }

    fn resolve(variables: &str, devices: &str) -> Result<String, StepError> {
        on(&Topology::builtin("mi250x").unwrap(), &[], variables, devices)
    }

    #[test]
    fn a_list_of_the_users_is_not_taken_for_slurms() {
        let variables = "SLURM_STEP_GPUS=4,5 ROCR_VISIBLE_DEVICES=0,1 CUDA_VISIBLE_DEVICES=4,5";
        assert_eq!(resolve(variables, "uuuuuuuu").unwrap(), "4=4 5=5");
    }

    #[test]
    fn without_any_list_the_cgroup_or_the_gres_indices_decide() {
        assert_eq!(resolve("SLURM_STEP_GPUS=4,5", "hphhhhph").unwrap(), "1=0 6=1");
        assert_eq!(resolve("SLURM_STEP_GPUS=4,5", "pppppppp").unwrap(), "4=4 5=5");
        assert!(resolve("SLURM_STEP_GPUS=4,5", "uuuuuuuu").is_err());
    }

    #[test]
    fn a_renumbered_list_needs_the_hidden_gpus_to_be_known() {
        let variables = "SLURM_STEP_GPUS=4,5 ROCR_VISIBLE_DEVICES=0,1";
        assert_eq!(resolve(variables, "hhhhpuhh").unwrap(), "4=0 5=1");
        for devices in ["uuuuuuuu", "pppppppp", "hhuupphh", "hhpppphh"] {
            assert_eq!(resolve(variables, devices), Err(StepError::OtherFiles), "{devices}");
        }
    }

    #[test]
    fn an_absent_gpu_shifts_the_ordinals_and_is_no_sign_of_a_cgroup() {
        let variables = "SLURM_STEP_GPUS=4,5 ROCR_VISIBLE_DEVICES=4,5";
        assert_eq!(resolve(variables, "appppppp").unwrap(), "5=4 6=5");
    }

    #[test]
    fn a_display_card_that_slurm_does_not_manage_is_never_the_steps() {
        let gpu = |(index, model)| serde_json::json!({"index": index, "vendor": "nvidia", "model": model});
        let gpus: Vec<_> = ["T1000", "A100", "A100"].into_iter().enumerate().map(gpu).collect();
        let node = serde_json::from_value(serde_json::json!({"version": 1, "gpus": gpus})).unwrap();
        let with = |variables, devices| on(&node, &[0], variables, devices).unwrap();
        assert_eq!(with("SLURM_STEP_GPUS=1 CUDA_VISIBLE_DEVICES=0", "php"), "2=1");
        assert_eq!(with("SLURM_STEP_GPUS=0 CUDA_VISIBLE_DEVICES=0", "ppp"), "1=1");
        assert_eq!(with("SLURM_STEP_GPUS=0,1 CUDA_VISIBLE_DEVICES=0,1", "ppp"), "1=1 2=2");
    }

    #[test]
    fn on_a_node_with_both_vendors_the_variable_tells_whose_gpus_are_meant() {
        let node = r#"{"version": 1, "gpus": [{"index": 0, "vendor": "amd"}, {"index": 1, "vendor": "nvidia"}]}"#;
        let node = serde_json::from_str(node).unwrap();
        let nvidia = "SLURM_STEP_GPUS=0 CUDA_VISIBLE_DEVICES=0";
        assert_eq!(on(&node, &[], nvidia, "pp").unwrap(), "1=0");
        let both = format!("{nvidia} ROCR_VISIBLE_DEVICES=0");
        assert_eq!(on(&node, &[], &both, "pp"), Err(StepError::TwoVendors));
    }

    #[test]
    fn a_gpu_that_the_topology_lacks_is_an_error() {
        for list in ["7,8", "3,3", "GPU-1234,GPU-5678"] {
            let variables = format!("SLURM_STEP_GPUS={list} ROCR_VISIBLE_DEVICES={list}");
            let error = resolve(&variables, "pppppppp").unwrap_err();
            assert!(matches!(error, StepError::Unknown { .. }), "{list}");
        }
    }
}
