//! NVIDIA's management library, loaded at run time.
//!
//! Any call can block for as long as the driver is stuck, so callers hold a deadline.

mod api;
mod device;
mod health;
mod links;

use std::ffi::{CStr, CString};
use std::ptr;
use std::sync::OnceLock;

use api::{Function, NvmlLib, Status, function};
pub use device::{Device, Instance, PcieLink};
pub use health::{ComputeMode, Ecc, Fabric, Repairs};

pub use links::{FarEnd, NvLinks};
use topobind_node::topology::Vendor;

const LIBRARY: &str = Vendor::Nvidia.info().management.libraries[0];

/// A library that would not load, or a call that failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    status: Status,
    message: String,
}

impl Error {
    /// Whether the GPU or the driver simply has no such feature.
    pub(crate) fn is_unsupported(&self) -> bool {
        matches!(self.status, api::NOT_SUPPORTED | api::FUNCTION_NOT_FOUND)
    }

    /// Whether the GPU has fallen off the bus, or can do nothing until it is reset.
    pub fn is_lost(&self) -> bool {
        matches!(self.status, api::GPU_IS_LOST | api::RESET_REQUIRED)
    }

    pub(crate) fn asks_for_reset(&self) -> bool {
        self.status == api::RESET_REQUIRED
    }

    /// Whether the GPU is there, but not for this process.
    pub(crate) fn is_denied(&self) -> bool {
        self.status == api::NO_PERMISSION
    }
}

pub type Result<T> = std::result::Result<T, Error>;

/// The library, initialized.
pub struct Nvml {
    library: NvmlLib,
}

impl Nvml {
    /// The library from the linker's usual places. It is started once in a process and never shut
    /// down, since a start takes seconds where persistence mode is off.
    pub fn load() -> Result<&'static Self> {
        static STARTED: OnceLock<Result<Nvml>> = OnceLock::new();
        STARTED.get_or_init(Self::start).as_ref().map_err(Error::clone)
    }

    fn start() -> Result<Self> {
        // SAFETY: loading runs the library's initializers; NVML's have no demands on the caller.
        // A library of this name has the functions of nvml.h.
        let library = unsafe { NvmlLib::new(LIBRARY) }.map_err(|cause| Error {
            status: api::LIBRARY_NOT_FOUND,
            message: format!("cannot load NVML: {cause}"),
        })?;

        let nvml = Self { library };
        // SAFETY: it takes no arguments.
        nvml.call(function!(nvml, nvmlInit_v2), |init| unsafe { init() })?;
        Ok(nvml)
    }

    /// Every GPU that the library counts, in its own order, or why it cannot be opened.
    pub fn devices(&self) -> Result<Vec<Result<Device<'_>>>> {
        // SAFETY: the pointer is to an unsigned int.
        let count = self
            .get(function!(self, nvmlDeviceGetCount_v2), 0, |count, out| unsafe { count(out) })?;
        let open = |index| {
            // SAFETY: the pointer is to a handle.
            let handle = self.get(
                function!(self, nvmlDeviceGetHandleByIndex_v2),
                ptr::null_mut(),
                |open, out| unsafe { open(index, out) },
            );
            Ok(Device::new(self, handle?))
        };
        Ok((0..count).map(open).collect())
    }

    /// The GPU at a PCI address such as `0000:c1:00.0`.
    pub fn device_at(&self, pci: &str) -> Result<Device<'_>> {
        let address = CString::new(pci).unwrap_or_default();
        // SAFETY: the address is a C string, and the pointer is to a handle.
        let handle = self.get(
            function!(self, nvmlDeviceGetHandleByPciBusId_v2),
            ptr::null_mut(),
            |open, out| unsafe { open(address.as_ptr(), out) },
        );
        Ok(Device::new(self, handle?))
    }

    fn call<F>(&self, function: Function<F>, call: impl FnOnce(F) -> Status) -> Result<()> {
        match function.pointer.map_or(api::FUNCTION_NOT_FOUND, call) {
            api::SUCCESS => Ok(()),
            status => Err(self.error(function.name, status)),
        }
    }

    /// Calls a function that fills in one value.
    fn get<F, T>(
        &self,
        function: Function<F>,
        mut value: T,
        call: impl FnOnce(F, &mut T) -> Status,
    ) -> Result<T> {
        self.call(function, |function| call(function, &mut value))?;
        Ok(value)
    }

    fn error(&self, function: &str, status: Status) -> Error {
        // SAFETY: it takes any value, also before the library is started.
        let text =
            function!(self, nvmlErrorString).pointer.map(|describe| unsafe { describe(status) });
        let cause = match text.filter(|text| !text.is_null()) {
            // SAFETY: it returns a static C string.
            Some(text) => unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned(),
            None => format!("error {status}"),
        };
        Error { status, message: format!("{function}: {cause}") }
    }
}
