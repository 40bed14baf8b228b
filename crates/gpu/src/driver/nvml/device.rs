//! Which GPU a device is, and where it sits.

use std::ffi::{c_char, c_int, c_uint, c_ulong};
use std::ptr;

use topobind_node::idset::IdSet;

use super::api::{self, FieldValue, Getter, Handle, IndexedGetter, PciInfo, Zeroable, function};
use super::{Nvml, Result};

/// Words of a mask with room for Linux's 8,192 CPUs.
const MASK_WORDS: c_uint = 8192 / c_ulong::BITS;

/// A GPU.
#[derive(Clone, Copy)]
pub struct Device<'a> {
    pub(super) nvml: &'a Nvml,
    pub(super) handle: Handle,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PcieLink {
    pub generation: u32,
    pub width: u32,
}

/// A MIG instance.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Instance {
    pub gpu_instance: u32,
    pub compute_instance: u32,
    pub uuid: String,
}

pub(super) fn text(buffer: &[c_char]) -> String {
    let bytes = Vec::from_iter(
        buffer.iter().map(|byte| byte.to_ne_bytes()[0]).take_while(|byte| *byte != 0),
    );
    String::from_utf8_lossy(&bytes).into_owned()
}

fn members(mask: &[c_ulong]) -> IdSet {
    let set = |bit: &u32| mask[(bit / c_ulong::BITS) as usize] >> (bit % c_ulong::BITS) & 1 == 1;
    (0..MASK_WORDS * c_ulong::BITS).filter(set).collect()
}

impl<'a> Device<'a> {
    pub(super) fn new(nvml: &'a Nvml, handle: Handle) -> Self {
        Self { nvml, handle }
    }

    pub(super) fn value<T: Zeroable>(&self, getter: Getter<T>) -> Result<T> {
        // SAFETY: the handle is the library's, and the getter writes one `T`.
        self.nvml.get(getter, T::zeroed(), |get, out| unsafe { get(self.handle, out) })
    }

    pub(super) fn of_link<T: Zeroable>(&self, getter: IndexedGetter<T>, link: u32) -> Result<T> {
        // SAFETY: as above. The library checks the link's number.
        self.nvml.get(getter, T::zeroed(), |get, out| unsafe { get(self.handle, link, out) })
    }

    fn two<T: Zeroable>(&self, getter: api::PairGetter<T>) -> Result<(T, T)> {
        let blank = (T::zeroed(), T::zeroed());
        // SAFETY: the getter writes one `T` to each.
        self.nvml.get(getter, blank, |get, out| unsafe { get(self.handle, &mut out.0, &mut out.1) })
    }

    pub(super) fn counter(&self, counter: api::Counter, first: u32, second: u32) -> Result<u64> {
        // SAFETY: the counter is an unsigned long long. The library checks the selectors.
        self.nvml.get(counter, 0, |get, out| unsafe { get(self.handle, first, second, out) })
    }

    fn string(&self, getter: api::TextGetter) -> Result<String> {
        let bytes = self.nvml.get(getter, [0; api::TEXT_BYTES as usize], |get, out| {
            // SAFETY: the length is the buffer's.
            unsafe { get(self.handle, out.as_mut_ptr(), out.len() as c_uint) }
        });
        Ok(text(&bytes?))
    }

    /// Its PCI address, as in `00000000:C1:00.0`, and its PCI device id.
    pub fn pci(&self) -> Result<(String, u32)> {
        let info: PciInfo = self.value(function!(self.nvml, nvmlDeviceGetPciInfo_v3))?;
        Ok((text(&info.busId), info.pciDeviceId >> 16))
    }

    pub fn uuid(&self) -> Result<String> {
        self.string(function!(self.nvml, nvmlDeviceGetUUID))
    }

    pub fn name(&self) -> Result<String> {
        self.string(function!(self.nvml, nvmlDeviceGetName))
    }

    /// The N of `/dev/nvidiaN`.
    pub fn minor(&self) -> Result<u32> {
        self.value(function!(self.nvml, nvmlDeviceGetMinorNumber))
    }

    /// Its compute capability: major and minor.
    pub fn capability(&self) -> Result<(i32, i32)> {
        self.two(function!(self.nvml, nvmlDeviceGetCudaComputeCapability))
    }

    /// The CPUs near it. The library leaves out those that this process may not use.
    pub fn cpus(&self) -> Result<IdSet> {
        let mask = self.nvml.get(
            function!(self.nvml, nvmlDeviceGetCpuAffinity),
            [0; MASK_WORDS as usize],
            |get, out| {
                // SAFETY: the buffer has that many words.
                unsafe { get(self.handle, MASK_WORDS, out.as_mut_ptr()) }
            },
        );
        Ok(members(&mask?))
    }

    /// The NUMA nodes near it.
    pub fn numa_nodes(&self) -> Result<IdSet> {
        let mask = self.nvml.get(
            function!(self.nvml, nvmlDeviceGetMemoryAffinity),
            [0; MASK_WORDS as usize],
            |get, out| {
                // SAFETY: the buffer has that many words.
                unsafe { get(self.handle, MASK_WORDS, out.as_mut_ptr(), api::SCOPE_NODE) }
            },
        );
        Ok(members(&mask?))
    }

    /// What its PCIe path to another GPU crosses, from 0 (one board) by tens to 50 (NUMA nodes).
    pub(crate) fn pcie_distance(&self, other: &Self) -> Result<u32> {
        // SAFETY: both handles are the library's, and the pointer is to an enum.
        self.nvml.get(
            function!(self.nvml, nvmlDeviceGetTopologyCommonAncestor),
            0,
            |get, out| unsafe { get(self.handle, other.handle, out) },
        )
    }

    /// Fields, each by its id and scope, in one call. One that the GPU or the driver lacks is `None`.
    pub(super) fn fields(&self, asked: &[(u32, u32)]) -> Result<Vec<Option<u64>>> {
        let query =
            |&(field, scope)| FieldValue { fieldId: field, scopeId: scope, ..FieldValue::zeroed() };
        let queries: Vec<FieldValue> = asked.iter().map(query).collect();
        // SAFETY: the count is that of the field values.
        let answers = self.nvml.get(
            function!(self.nvml, nvmlDeviceGetFieldValues),
            queries,
            |get, out| unsafe { get(self.handle, out.len() as c_int, out.as_mut_ptr()) },
        );
        // SAFETY: the union was zeroed, and any bits are a number.
        let value = |answer: FieldValue| unsafe {
            match (answer.nvmlReturn, answer.valueType) {
                (api::SUCCESS, api::VALUE_INT) => Some(answer.value.uiVal.into()),
                (api::SUCCESS, api::VALUE_LONG | api::VALUE_LONG_LONG) => Some(answer.value.ullVal),
                _ => None,
            }
        };
        Ok(answers?.into_iter().map(value).collect())
    }

    /// Its MIG instances that this process may see, or `None` if it is not in MIG mode.
    pub fn instances(&self) -> Result<Option<Vec<Instance>>> {
        match self.two(function!(self.nvml, nvmlDeviceGetMigMode)) {
            Ok((api::MIG_ENABLED, _pending)) => {}
            Err(error) if !error.is_unsupported() => return Err(error),
            _ => return Ok(None),
        }
        let mut instances = Vec::new();
        for slot in 0..self.value(function!(self.nvml, nvmlDeviceGetMaxMigDeviceCount))? {
            // SAFETY: the pointer is to a handle.
            let handle = self.nvml.get(
                function!(self.nvml, nvmlDeviceGetMigDeviceHandleByIndex),
                ptr::null_mut(),
                |get, out| unsafe { get(self.handle, slot, out) },
            );
            let instance = match handle {
                Err(error) if error.status == api::NOT_FOUND || error.is_denied() => continue,
                handle => Self::new(self.nvml, handle?),
            };
            instances.push(Instance {
                gpu_instance: instance.value(function!(self.nvml, nvmlDeviceGetGpuInstanceId))?,
                compute_instance: instance
                    .value(function!(self.nvml, nvmlDeviceGetComputeInstanceId))?,
                uuid: instance.uuid()?,
            });
        }
        Ok(Some(instances))
    }

    /// The PCIe link as it is now. An idle GPU lowers the generation.
    pub fn pcie_link(&self) -> Result<PcieLink> {
        Ok(PcieLink {
            generation: self.value(function!(self.nvml, nvmlDeviceGetCurrPcieLinkGeneration))?,
            width: self.value(function!(self.nvml, nvmlDeviceGetCurrPcieLinkWidth))?,
        })
    }

    /// The best PCIe link that both the GPU and its slot support.
    pub fn pcie_max_link(&self) -> Result<PcieLink> {
        Ok(PcieLink {
            generation: self.value(function!(self.nvml, nvmlDeviceGetMaxPcieLinkGeneration))?,
            width: self.value(function!(self.nvml, nvmlDeviceGetMaxPcieLinkWidth))?,
        })
    }
}
