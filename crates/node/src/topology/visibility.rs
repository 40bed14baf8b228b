//! Which GPUs a runtime shows a process, and by what names.
//!
//! No other code reads or writes the visible-device variables. Filters apply in this order, and
//! each numbers what it leaves from 0:
//!
//! 1. The kernel: a runtime skips a GPU whose [`Device`] file is hidden or absent.
//! 2. `ROCR_VISIBLE_DEVICES` on AMD, or `CUDA_VISIBLE_DEVICES` on NVIDIA.
//! 3. On AMD, `HIP_VISIBLE_DEVICES`, or `CUDA_VISIBLE_DEVICES` if that is unset.
//!
//! A GRES index, a device minor, PCI order and a runtime's ordinal need not agree, so none is ever
//! taken for another.

mod device;
mod gres;
mod partitions;
mod runtime;
mod step;
mod variables;

pub use device::Device;
pub use gres::{Detection, GresError, GresOrder, by_ordinals};
pub use partitions::{is_mig, package, partitions};
pub use step::{StepError, StepVariables};
pub use variables::{Assignment, has_hip_list, is_list, is_ours_to_set, ours_to_set, show};

use super::{Gpu, GpuIndex, Topology, Vendor};

/// A node's GPUs as the kernel presents them to one process.
#[derive(Clone, Debug)]
pub struct Visibility<'a> {
    node: &'a Topology,
    /// By GPU index.
    devices: Vec<Device>,
}

impl<'a> Visibility<'a> {
    /// What this process can reach. It opens no device, and so wakes no driver.
    pub fn here(node: &'a Topology) -> Self {
        let answers = node.gpus().iter().map(Device::of).collect();
        Self::new(node, device::without_false_absences(node, answers))
    }

    /// What another process can reach, by a look from inside its device cgroup. `None` if that is
    /// this process's own cgroup.
    pub fn of_process(node: &'a Topology, pid: u32) -> std::io::Result<Option<Self>> {
        let answers = device::in_cgroup_of(pid, node)?;
        Ok(answers.map(|answers| Self::new(node, device::without_false_absences(node, answers))))
    }

    /// `devices` has one entry for each GPU.
    pub fn new(node: &'a Topology, mut devices: Vec<Device>) -> Self {
        devices.resize(node.gpus().len(), Device::Unknown);
        for gpu in node.gpus().iter().filter(|gpu| gpu.hidden) {
            // The reader of the node was denied it, and so did not learn its file.
            if devices[gpu.index.0] == Device::Unknown {
                devices[gpu.index.0] = Device::Hidden;
            }
        }
        Self { node, devices }
    }

    /// A node on which every GPU can be reached.
    pub fn unconfined(node: &'a Topology) -> Self {
        Self { node, devices: vec![Device::Present; node.gpus().len()] }
    }

    pub fn device(&self, gpu: GpuIndex) -> Device {
        self.devices[gpu.0]
    }

    /// The GPUs that a vendor's runtime counts before any variable filters them, in its order.
    fn counted(&self, vendor: Vendor) -> Vec<&'a Gpu> {
        let counts = |gpu: &&Gpu| gpu.vendor == vendor && self.device(gpu.index).is_counted();
        self.node.gpus().iter().filter(counts).collect()
    }

    /// The GPUs that a vendor's runtime shows under these variables, by their ordinals there.
    /// CUDA is taken to count in PCI order.
    pub fn shown(&self, vendor: Vendor, var: impl Fn(&str) -> Option<String>) -> Vec<GpuIndex> {
        let counted = self.counted(vendor);

        let refused = counted.iter().any(|gpu| self.device(gpu.index) == Device::Forbidden);
        if refused && vendor.info().runtime.opens_every_device {
            return Vec::new();
        }
        runtime::filter(vendor, counted, &var).iter().map(|gpu| gpu.index).collect()
    }

    /// What [`Self::shown`] gives for each vendor in turn.
    pub fn shown_by_all(&self, var: impl Fn(&str) -> Option<String>) -> Vec<GpuIndex> {
        Vendor::ALL.into_iter().flat_map(|vendor| self.shown(vendor, &var)).collect()
    }

    /// The GPUs that a process with these variables is meant to use, rising.
    ///
    /// Slurm may put one list in every vendor's variable. Only the first filter is then meant,
    /// although HIP would apply the list again.
    pub fn granted(&self, var: impl Fn(&str) -> Option<String>) -> Vec<GpuIndex> {
        let of_vendor = |vendor: Vendor| {
            let first = vendor.info().runtime.first_list();
            let once = |name: &str| {
                var(name).filter(|list| name == first || var(first).as_ref() != Some(list))
            };
            runtime::filter(vendor, self.counted(vendor), once)
        };
        let mut granted: Vec<GpuIndex> =
            Vendor::ALL.into_iter().flat_map(of_vendor).map(|gpu| gpu.index).collect();
        granted.sort();
        granted
    }

    /// Whether a later list, such as HIP's, filters or reorders what the first has left.
    pub fn is_filtered_twice(&self, var: impl Fn(&str) -> Option<String>) -> bool {
        Vendor::ALL.into_iter().any(|vendor| {
            let first = vendor.info().runtime.first_list();
            let first_alone = |name: &str| var(name).filter(|_| name == first);
            var(first).is_some() && self.shown(vendor, first_alone) != self.shown(vendor, &var)
        })
    }

    /// [`Self::granted`] for this process's own variables.
    pub fn granted_here(&self) -> Vec<GpuIndex> {
        self.granted(own_variable)
    }

    /// What a list calls a GPU: its ordinal, or beside MIG instances, where ordinals are
    /// ambiguous, its UUID.
    pub fn name(&self, gpu: GpuIndex) -> String {
        match &self.node.gpu(gpu).uuid {
            Some(uuid) if self.node.gpus().iter().any(is_mig) => uuid.clone(),
            _ => self.ordinal(gpu).to_string(),
        }
    }

    fn ordinal(&self, gpu: GpuIndex) -> usize {
        let vendor = self.node.gpu(gpu).vendor;
        let before = &self.node.gpus()[..gpu.0];
        before.iter().filter(|it| it.vendor == vendor && self.device(it.index).is_counted()).count()
    }

    /// The variables that show a child's runtime only these GPUs; with `None`, all that it can
    /// reach. It then neither opens another job's GPUs nor spends seconds on starting them.
    pub fn only(&self, gpus: Option<&[GpuIndex]>) -> Vec<Assignment> {
        let list = |vendor| {
            let own: Vec<&Gpu> = gpus?.iter().map(|gpu| self.node.gpu(*gpu)).collect();
            let own: Vec<&Gpu> = own.into_iter().filter(|gpu| gpu.vendor == vendor).collect();
            // UUIDs hold whatever the runtime's order, but partitions can share one.
            let uuids: Option<Vec<String>> = own.iter().map(|gpu| self.own_uuid(gpu)).collect();
            let ordinals = || own.iter().map(|gpu| self.ordinal(gpu.index).to_string()).collect();
            (!own.is_empty()).then(|| uuids.unwrap_or_else(ordinals).join(","))
        };
        variables::first_filters(list)
    }

    /// A GPU's UUID, unless other partitions have the same.
    pub fn own_uuid(&self, gpu: &Gpu) -> Option<String> {
        let bearers = self.node.gpus().iter().filter(|other| other.uuid == gpu.uuid).count();
        if bearers == 1 { gpu.uuid.clone() } else { None }
    }
}

/// A variable of this process, for [`Visibility::shown`].
pub fn own_variable(name: &str) -> Option<String> {
    std::env::var_os(name).map(|value| value.to_string_lossy().into_owned())
}
