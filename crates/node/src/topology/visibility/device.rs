//! What the kernel says of a GPU's device file.

use std::ffi::CString;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::Access;
use rustix::io::Errno;

use super::partitions::is_mig;
use crate::sys::cgroup;
use crate::topology::{Gpu, Topology, Vendor};

/// What stands at a GPU's device file, for the process that asks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Device {
    /// The process may open it. If the runtime still lacks the GPU, the GPU is broken.
    Present,
    /// The device cgroup denies it.
    Hidden,
    /// There is no such file, as in a container.
    Absent,
    /// The file's mode denies this user.
    Forbidden,
    /// The topology names no file, or the vendor's driver has none here at all.
    Unknown,
}

const READ_WRITE: Access = Access::READ_OK.union(Access::WRITE_OK);

impl Device {
    /// Asks with `access`, which obeys the cgroup and, unlike `open`, wakes no driver.
    pub fn of(gpu: &Gpu) -> Self {
        match &gpu.device {
            Some(file) => Self::from_answer(rustix::fs::access(file, READ_WRITE)),
            None => Self::Unknown,
        }
    }

    fn from_answer(answer: Result<(), Errno>) -> Self {
        match answer {
            Ok(()) => Self::Present,
            Err(Errno::PERM) => Self::Hidden,
            Err(Errno::NOENT) => Self::Absent,
            Err(Errno::ACCESS) => Self::Forbidden,
            Err(_) => Self::Unknown,
        }
    }

    /// Whether the runtime gives the GPU an ordinal.
    pub fn is_counted(self) -> bool {
        !matches!(self, Self::Hidden | Self::Absent)
    }
}

/// The answers that a process would get in the device cgroup of `pid`, unless that is our own.
pub(super) fn in_cgroup_of(pid: u32, node: &Topology) -> io::Result<Option<Vec<Device>>> {
    let Some(members) = cgroup::other_device_cgroup(pid)? else { return Ok(None) };
    let path = |gpu: &Gpu| CString::new(gpu.device.as_ref()?.as_os_str().as_bytes()).ok();
    let files: Vec<Option<CString>> = node.gpus().iter().map(path).collect();
    let answers = cgroup::access_from(&members, &files, READ_WRITE)?;
    let device = |answer: Option<_>| answer.map_or(Device::Unknown, Device::from_answer);
    Ok(Some(answers.into_iter().map(device).collect()))
}

/// A missing file means an absent GPU only where the vendor's driver is at work. Elsewhere the
/// topology is that of another machine, or NVIDIA's driver has yet to make its files on first use.
pub(super) fn without_false_absences(node: &Topology, mut devices: Vec<Device>) -> Vec<Device> {
    for vendor in Vendor::ALL {
        let own = || node.gpus().iter().filter(|gpu| gpu.vendor == vendor).map(|gpu| gpu.index.0);
        if own().all(|gpu| devices[gpu] != Device::Absent) {
            continue;
        }
        let at_work = match vendor.info().driver.control_device {
            Some(file) => Path::new(file).exists(),
            None => own().any(|gpu| devices[gpu] == Device::Present),
        };
        for gpu in own() {
            // NVIDIA makes the files of a MIG instance on its first use, too.
            let made_later = is_mig(&node.gpus()[gpu]);
            if devices[gpu] == Device::Absent && (!at_work || made_later) {
                devices[gpu] = Device::Unknown;
            }
        }
    }
    devices
}
