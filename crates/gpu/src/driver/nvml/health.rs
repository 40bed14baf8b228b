//! A GPU's errors, and who is using it.

use std::ffi::c_uint;

use super::api::{self, FabricInfo, ProcessInfo, Zeroable, function};
use super::{Device, Error, Result};

/// A class of memory errors.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ecc {
    Corrected,
    Uncorrected,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ComputeMode {
    Shared,
    /// One process at a time.
    Exclusive,
    Prohibited,
}

/// The state of the spare rows or pages that take the place of bad memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Repairs {
    /// One waits for the next reset. Until then the driver keeps programs off the bad memory.
    pub pending: bool,
    /// A row could not be remapped.
    pub failed: bool,
}

/// How far the fabric manager has got with a GPU on NVSwitch.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Fabric {
    /// It is registered, or needs no fabric manager.
    Ready,
    Waiting,
    Failed(Error),
}

impl Device<'_> {
    /// Memory errors since the driver was loaded.
    pub fn ecc_errors(&self, class: Ecc) -> Result<u64> {
        let class = match class {
            Ecc::Corrected => api::ECC_CORRECTED,
            Ecc::Uncorrected => api::ECC_UNCORRECTED,
        };
        self.counter(function!(self.nvml, nvmlDeviceGetTotalEccErrors), class, api::ECC_VOLATILE)
    }

    /// Uncorrected ones since the GPU was made.
    pub(crate) fn lifetime_ecc_errors(&self) -> Result<u64> {
        let counter = function!(self.nvml, nvmlDeviceGetTotalEccErrors);
        self.counter(counter, api::ECC_UNCORRECTED, api::ECC_LIFETIME)
    }

    /// The number of what the driver asks for. `None` for a driver that does not say.
    pub(crate) fn recovery_action(&self) -> Result<Option<u64>> {
        Ok(self.fields(&[(api::FIELD_RECOVERY_ACTION, 0)])?[0])
    }

    /// Why the hardware has cut the clocks, if it has. What software does for power or heat is normal.
    pub(crate) fn slowdown(&self) -> Result<Option<&'static str>> {
        let newer = function!(self.nvml, nvmlDeviceGetCurrentClocksEventReasons);
        let older = function!(self.nvml, nvmlDeviceGetCurrentClocksThrottleReasons);
        let read = || self.value(if newer.pointer.is_some() { newer } else { older });
        let reasons = read()?;
        let has = |reasons: u64, bit| reasons & u64::from(bit) != 0;
        Ok(if has(reasons, api::CLOCKS_BRAKE) {
            Some("its power brake")
        } else if has(reasons, api::CLOCKS_THERMAL) {
            Some("its heat")
        } else if has(reasons, api::CLOCKS_SLOWDOWN) {
            // This bit alone also shows while the clocks change.
            std::thread::sleep(std::time::Duration::from_millis(20));
            has(read()?, api::CLOCKS_SLOWDOWN).then_some("its hardware")
        } else {
            None
        })
    }

    pub fn pcie_replays(&self) -> Result<u64> {
        self.value(function!(self.nvml, nvmlDeviceGetPcieReplayCounter)).map(u64::from)
    }

    /// `None` for a GPU that has no spare memory.
    pub(crate) fn repairs(&self) -> Result<Option<Repairs>> {
        let fields =
            [api::FIELD_REMAP_FAILED, api::FIELD_REMAP_PENDING, api::FIELD_RETIREMENT_PENDING];
        let answers = self.fields(&fields.map(|field| (field, 0)))?;
        let is_set = |at: usize| answers[at] > Some(0);
        let repairs = Repairs { failed: is_set(0), pending: is_set(1) || is_set(2) };
        Ok(answers.iter().any(Option::is_some).then_some(repairs))
    }

    pub fn fabric(&self) -> Result<Fabric> {
        let FabricInfo { state, status, .. } =
            self.value(function!(self.nvml, nvmlDeviceGetGpuFabricInfo))?;
        Ok(match c_uint::from(state) {
            api::FABRIC_NOT_STARTED | api::FABRIC_IN_PROGRESS => Fabric::Waiting,
            api::FABRIC_COMPLETED if status != api::SUCCESS => {
                Fabric::Failed(self.nvml.error("fabric registration", status))
            }
            _ => Fabric::Ready,
        })
    }

    pub fn compute_mode(&self) -> Result<ComputeMode> {
        Ok(match self.value(function!(self.nvml, nvmlDeviceGetComputeMode))? {
            api::MODE_EXCLUSIVE_THREAD | api::MODE_EXCLUSIVE_PROCESS => ComputeMode::Exclusive,
            api::MODE_PROHIBITED => ComputeMode::Prohibited,
            _ => ComputeMode::Shared,
        })
    }

    /// The ids of the processes that compute on it.
    pub fn compute_processes(&self) -> Result<Vec<u32>> {
        let newer = function!(self.nvml, nvmlDeviceGetComputeRunningProcesses_v3);
        let getter = if newer.pointer.is_some() {
            newer
        } else {
            function!(self.nvml, nvmlDeviceGetComputeRunningProcesses_v2)
        };
        let mut room: c_uint = 64;
        loop {
            // Drivers of the 535 series write longer entries than they declare, hence the slack.
            let mut list = vec![ProcessInfo::zeroed(); 2 * room as usize];
            let mut count = room;
            // SAFETY: the list has at least `count` entries.
            let status = self
                .nvml
                .call(getter, |get| unsafe { get(self.handle, &mut count, list.as_mut_ptr()) });
            match status {
                Err(error) if error.status == api::INSUFFICIENT_SIZE && room < 1 << 16 => room *= 4,
                Err(error) => return Err(error),
                Ok(()) => {
                    return Ok(list
                        .iter()
                        .take(count as usize)
                        .map(|process| process.pid)
                        .collect());
                }
            }
        }
    }
}
