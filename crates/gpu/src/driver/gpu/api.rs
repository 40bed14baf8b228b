//! The functions and constants that we use, as HIP 5 to 7 and the CUDA driver declare them.
//!
//! None takes a structure whose layout has changed between releases. Tests compare each
//! declaration with the vendors' headers.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::path::PathBuf;
use std::{fmt, ptr};

use libloading::Library;
use serde::{Deserialize, Serialize};
use topobind_node::topology::Vendor;

/// Which runtime.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flavor {
    Hip,
    Cuda,
}

impl Flavor {
    pub fn of(vendor: Vendor) -> Option<Self> {
        [Self::Hip, Self::Cuda].into_iter().find(|flavor| flavor.vendor() == vendor)
    }

    pub fn vendor(self) -> Vendor {
        match self {
            Self::Hip => Vendor::Amd,
            Self::Cuda => Vendor::Nvidia,
        }
    }
}

impl fmt::Display for Flavor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.vendor().info().runtime.name)
    }
}

/// A stream, event, module, function or context of the runtime.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct Handle(pub(super) *mut c_void);

// SAFETY: both runtimes let any thread use their handles.
unsafe impl Send for Handle {}
// SAFETY: as above.
unsafe impl Sync for Handle {}

/// An address in the space that the host and all devices share.
pub(super) type Address = u64;

macro_rules! constants {
    ($($name:ident: $type:ty = $value:literal, $hip:literal, $cuda:literal;)*) => {
        pub(super) mod constants {
            use super::*;
            $(pub(crate) const $name: $type = $value;)*
        }

        /// Each constant's value, and its names in HIP and in CUDA. An empty name means none.
        pub const CONSTANTS: &[(i64, [&str; 2])] = &[$(($value, [$hip, $cuda])),*];
    };
}

constants! {
    OUT_OF_MEMORY: c_int = 2, "hipErrorOutOfMemory", "CUDA_ERROR_OUT_OF_MEMORY";
    DEVICE_UNAVAILABLE: c_int = 46, "", "CUDA_ERROR_DEVICE_UNAVAILABLE";
    NO_DEVICE: c_int = 100, "hipErrorNoDevice", "CUDA_ERROR_NO_DEVICE";
    INVALID_DEVICE: c_int = 101, "hipErrorInvalidDevice", "CUDA_ERROR_INVALID_DEVICE";
    ECC_UNCORRECTABLE: c_int = 214, "hipErrorECCNotCorrectable", "CUDA_ERROR_ECC_UNCORRECTABLE";
    ALREADY_IN_USE: c_int = 216, "hipErrorContextAlreadyInUse", "CUDA_ERROR_CONTEXT_ALREADY_IN_USE";
    NO_PEER_ACCESS: c_int = 217,
        "hipErrorPeerAccessUnsupported", "CUDA_ERROR_PEER_ACCESS_UNSUPPORTED";
    NVLINK_UNCORRECTABLE: c_int = 220, "", "CUDA_ERROR_NVLINK_UNCORRECTABLE";
    CONTAINED: c_int = 226, "", "CUDA_ERROR_CONTAINED";
    NOT_READY: c_int = 600, "hipErrorNotReady", "CUDA_ERROR_NOT_READY";
    PEER_ALREADY_ENABLED: c_int = 704,
        "hipErrorPeerAccessAlreadyEnabled", "CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED";
    TOO_MANY_PEERS: c_int = 711, "", "CUDA_ERROR_TOO_MANY_PEERS";
    NOT_SUPPORTED: c_int = 801, "hipErrorNotSupported", "CUDA_ERROR_NOT_SUPPORTED";

    HIP_PROCESSOR_COUNT: c_int = 63, "hipDeviceAttributeMultiprocessorCount", "";
    CUDA_PROCESSOR_COUNT: c_int = 16, "", "CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT";
    STREAM_NON_BLOCKING: c_uint = 1, "hipStreamNonBlocking", "CU_STREAM_NON_BLOCKING";
    EVENT_NO_TIMING: c_uint = 2, "hipEventDisableTiming", "CU_EVENT_DISABLE_TIMING";
    COPY_BY_ADDRESS: c_int = 4, "hipMemcpyDefault", "";
    ATTACH_GLOBAL: c_uint = 1, "hipMemAttachGlobal", "CU_MEM_ATTACH_GLOBAL";
    HOST_PORTABLE: c_uint = 1, "hipHostMallocPortable", "CU_MEMHOSTALLOC_PORTABLE";
    HOST_MAPPED: c_uint = 2, "hipHostMallocMapped", "CU_MEMHOSTALLOC_DEVICEMAP";
    HOST_UNCACHED: c_uint = 0x1000_0000, "hipHostMallocUncached", "";
    HOST_BY_POLICY: c_uint = 0x2000_0000, "hipHostMallocNumaUser", "";
    HOST_COHERENT: c_uint = 0x4000_0000, "hipHostMallocCoherent", "";
    HOST_NON_COHERENT: c_uint = 0x8000_0000, "hipHostMallocNonCoherent", "";
    DEVICE_FINE_GRAINED: c_uint = 1, "hipDeviceMallocFinegrained", "";
    DEVICE_UNCACHED: c_uint = 3, "hipDeviceMallocUncached", "";
    DMA_BUF_FILE: c_int = 1, "", "CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD";
}

/// A function as we declare it, for comparison with a header.
pub struct Declaration {
    /// In HIP and in CUDA. An empty name means none.
    pub names: [&'static str; 2],
    /// The Rust types of the parameters. Each function returns a status.
    pub parameters: &'static [&'static str],
}

/// A table of functions, each with a method that turns its status into a `Result`.
macro_rules! functions {
    ($table:ident { $($method:ident($($argument:ident: $type:ty),*) = $hip:literal, $cuda:literal;)* }) => {
        pub(super) struct $table {
            error_names: ErrorNames,
            $($method: unsafe extern "C" fn($($type),*) -> c_int,)*
        }

        #[allow(clippy::too_many_arguments, reason = "they are the vendors'")]
        impl $table {
            const DECLARATIONS: &[Declaration] =
                &[$(Declaration { names: [$hip, $cuda], parameters: &[$(stringify!($type)),*] }),*];

            fn load(library: &Library, error_names: ErrorNames) -> Result<Self, String> {
                let flavor = error_names.flavor() as usize;
                // SAFETY: each function is given the type that the vendor's header declares.
                unsafe { Ok(Self { error_names, $($method: symbol(library, [$hip, $cuda][flavor])?,)* }) }
            }

            $(pub(super) unsafe fn $method(&self, $($argument: $type),*) -> Result<(), Error> {
                // SAFETY: the caller keeps the function's contract.
                let code = unsafe { (self.$method)($($argument),*) };
                self.error_names.check([$hip, $cuda], code)
            })*
        }
    };
}

functions!(Common {
    init(flags: c_uint) = "hipInit", "cuInit";
    device_count(count: *mut c_int) = "hipGetDeviceCount", "cuDeviceGetCount";
    device_get(device: *mut c_int, ordinal: c_int) = "hipDeviceGet", "cuDeviceGet";
    pci_bus_id(text: *mut c_char, length: c_int, device: c_int) =
        "hipDeviceGetPCIBusId", "cuDeviceGetPCIBusId";
    attribute(value: *mut c_int, attribute: c_int, device: c_int) =
        "hipDeviceGetAttribute", "cuDeviceGetAttribute";
    can_access_peer(can: *mut c_int, device: c_int, peer: c_int) =
        "hipDeviceCanAccessPeer", "cuDeviceCanAccessPeer";
    memory_info(free: *mut usize, total: *mut usize) = "hipMemGetInfo", "cuMemGetInfo_v2";
    allocate(address: *mut Address, bytes: usize) = "hipMalloc", "cuMemAlloc_v2";
    allocate_managed(address: *mut Address, bytes: usize, flags: c_uint) =
        "hipMallocManaged", "cuMemAllocManaged";
    allocate_host(address: *mut Address, bytes: usize, flags: c_uint) =
        "hipHostMalloc", "cuMemHostAlloc";
    free(address: Address) = "hipFree", "cuMemFree_v2";
    free_host(address: Address) = "hipHostFree", "cuMemFreeHost";
    set_words(address: Address, word: c_uint, count: usize, stream: Handle) =
        "hipMemsetD32Async", "cuMemsetD32Async";
    stream_create(stream: *mut Handle, flags: c_uint) =
        "hipStreamCreateWithFlags", "cuStreamCreate";
    stream_wait(stream: Handle, event: Handle, flags: c_uint) =
        "hipStreamWaitEvent", "cuStreamWaitEvent";
    stream_destroy(stream: Handle) = "hipStreamDestroy", "cuStreamDestroy_v2";
    event_create(event: *mut Handle, flags: c_uint) = "hipEventCreateWithFlags", "cuEventCreate";
    event_record(event: Handle, stream: Handle) = "hipEventRecord", "cuEventRecord";
    event_query(event: Handle) = "hipEventQuery", "cuEventQuery";
    event_elapsed(milliseconds: *mut f32, start: Handle, stop: Handle) =
        "hipEventElapsedTime", "cuEventElapsedTime";
    event_destroy(event: Handle) = "hipEventDestroy", "cuEventDestroy_v2";
    module_load(module: *mut Handle, image: *const c_void) =
        "hipModuleLoadData", "cuModuleLoadData";
    module_function(function: *mut Handle, module: Handle, name: *const c_char) =
        "hipModuleGetFunction", "cuModuleGetFunction";
    launch(
        function: Handle, blocks_x: c_uint, blocks_y: c_uint, blocks_z: c_uint,
        threads_x: c_uint, threads_y: c_uint, threads_z: c_uint, shared_bytes: c_uint,
        stream: Handle, arguments: *mut *mut c_void, extra: *mut *mut c_void
    ) = "hipModuleLaunchKernel", "cuLaunchKernel";
});

functions!(About {
    version(version: *mut c_int) = "hipRuntimeGetVersion", "cuDriverGetVersion";
});

functions!(HipOnly {
    set_device(device: c_int) = "hipSetDevice", "";
    enable_peer(peer: c_int, flags: c_uint) = "hipDeviceEnablePeerAccess", "";
    allocate_with(address: *mut Address, bytes: usize, flags: c_uint) = "hipExtMallocWithFlags", "";
    copy(to: Address, from: Address, bytes: usize, kind: c_int, stream: Handle) =
        "hipMemcpyAsync", "";
});

functions!(CudaOnly {
    device_uuid(uuid: *mut [u8; 16], device: c_int) = "", "cuDeviceGetUuid_v2";
    context_retain(context: *mut Handle, device: c_int) = "", "cuDevicePrimaryCtxRetain";
    context_set(context: Handle) = "", "cuCtxSetCurrent";
    enable_peer(peer: Handle, flags: c_uint) = "", "cuCtxEnablePeerAccess";
    copy(to: Address, from: Address, bytes: usize, stream: Handle) = "", "cuMemcpyAsync";
});

functions!(CudaExport {
    export(file: Handle, address: Address, bytes: usize, kind: c_int, flags: usize) =
        "", "cuMemGetHandleForAddressRange";
});

functions!(HsaExport {
    export(address: Address, bytes: usize, file: *mut c_int, offset: *mut usize) =
        "hsa_amd_portable_export_dmabuf", "";
});

/// It is a function of the runtime below HIP, and so in another header.
pub const HSA_DECLARATIONS: &[Declaration] = HsaExport::DECLARATIONS;

/// What makes a dma-buf, from ROCm 5.6 and CUDA 11.7 on.
pub(super) enum Exporter {
    Hsa(HsaExport),
    Cuda(CudaExport),
}

/// Every function that returns a status.
pub fn declarations() -> impl Iterator<Item = &'static Declaration> {
    [
        Common::DECLARATIONS,
        About::DECLARATIONS,
        CudaExport::DECLARATIONS,
        HipOnly::DECLARATIONS,
        CudaOnly::DECLARATIONS,
    ]
    .into_iter()
    .flatten()
}

/// The functions that only one of the runtimes has.
pub(super) enum Specific {
    Hip(HipOnly),
    Cuda(CudaOnly),
}

pub(super) struct Api {
    common: Common,
    pub(super) specific: Specific,
    /// No transfer needs it.
    pub(super) about: Result<About, String>,
    pub(super) export: Result<Exporter, String>,
}

impl std::ops::Deref for Api {
    type Target = Common;

    fn deref(&self) -> &Common {
        &self.common
    }
}

impl Api {
    pub(super) fn load(flavor: Flavor) -> Result<Self, String> {
        // A runtime starts threads and registers exit handlers, so it is never unloaded.
        let library = Box::leak(Box::new(open_library(flavor)?));
        // SAFETY: each function is given the type that the vendor's header declares.
        let error_names = unsafe {
            match flavor {
                Flavor::Hip => ErrorNames::Hip(symbol(library, "hipGetErrorName")?),
                Flavor::Cuda => ErrorNames::Cuda(symbol(library, "cuGetErrorName")?),
            }
        };
        let specific = match flavor {
            Flavor::Hip => Specific::Hip(HipOnly::load(library, error_names)?),
            Flavor::Cuda => Specific::Cuda(CudaOnly::load(library, error_names)?),
        };
        let export = match flavor {
            Flavor::Hip => HsaExport::load(library, error_names).map(Exporter::Hsa),
            Flavor::Cuda => CudaExport::load(library, error_names).map(Exporter::Cuda),
        };
        let about = About::load(library, error_names);
        Ok(Self { common: Common::load(library, error_names)?, specific, about, export })
    }

    /// The file that the loader took the library from.
    pub(super) fn file(&self) -> Option<PathBuf> {
        // SAFETY: all zeros is a valid `Dl_info`. `dladdr` only looks the address up, and the name
        // that it gives lasts as long as the library, which is never unloaded.
        let name = unsafe {
            let mut found: libc::Dl_info = std::mem::zeroed();
            libc::dladdr(self.common.init as *const c_void, &mut found);
            CStr::from_ptr(found.dli_fname.as_ref()?)
        };
        std::fs::canonicalize(name.to_str().ok()?).ok()
    }
}

/// The first library that loads: by the loader's own search, then from where the runtime installs.
fn open_library(flavor: Flavor) -> Result<Library, String> {
    let runtime = &flavor.vendor().info().runtime;
    let names = runtime.libraries;
    let roots = runtime.install_root.into_iter().flat_map(|(variable, usual)| {
        std::env::var_os(variable).map(PathBuf::from).into_iter().chain([usual.into()])
    });
    let directories: Vec<PathBuf> =
        roots.filter(|root| root.is_absolute()).map(|root| root.join("lib")).collect();
    let mut damage = None;
    for directory in [PathBuf::new()].iter().chain(&directories) {
        for path in names.iter().map(|name| directory.join(name)) {
            // SAFETY: loading runs the vendor's initialisers, which is what their library is for.
            let cause = match unsafe { Library::new(&path) } {
                Ok(library) => return Ok(library),
                Err(error) => {
                    std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string)
                }
            };
            // One that is there and does not load explains more than those that are not there.
            if !cause.starts_with(&format!("{}: cannot open", path.display())) {
                damage.get_or_insert(cause);
            }
        }
    }
    Err(match damage {
        Some(cause) => format!("{flavor} cannot be loaded: {cause}"),
        None => format!("{flavor} is not installed: found no {}", names.join(" or ")),
    })
}

/// # Safety
/// `F` must be the function's type, and the library must stay loaded.
unsafe fn symbol<F: Copy>(library: &Library, name: &str) -> Result<F, String> {
    // SAFETY: by this function's contract.
    let found = unsafe { library.get::<F>(name) };
    found.map(|symbol| *symbol).map_err(|_| format!("the GPU runtime is too old: it has no {name}"))
}

/// The function that names a status.
#[derive(Clone, Copy)]
enum ErrorNames {
    Hip(unsafe extern "C" fn(c_int) -> *const c_char),
    Cuda(unsafe extern "C" fn(c_int, *mut *const c_char) -> c_int),
}

impl ErrorNames {
    fn flavor(self) -> Flavor {
        match self {
            Self::Hip(_) => Flavor::Hip,
            Self::Cuda(_) => Flavor::Cuda,
        }
    }

    fn check(self, calls: [&'static str; 2], code: c_int) -> Result<(), Error> {
        use constants::*;
        let cause = match code {
            0 => return Ok(()),
            NO_DEVICE | INVALID_DEVICE => Cause::NoDevice,
            OUT_OF_MEMORY | DEVICE_UNAVAILABLE | ALREADY_IN_USE => Cause::Busy,
            ECC_UNCORRECTABLE | NVLINK_UNCORRECTABLE | CONTAINED => Cause::Hardware,
            NO_PEER_ACCESS | TOO_MANY_PEERS | NOT_SUPPORTED => Cause::Unsupported,
            _ => Cause::Other,
        };
        let mut name = ptr::null();
        // SAFETY: both take any status, and give a static string or leave the pointer null.
        let name = unsafe {
            match self {
                Self::Hip(error_names) => name = error_names(code),
                Self::Cuda(error_names) => drop(error_names(code, &mut name)),
            }
            if name.is_null() { c"an unknown error" } else { CStr::from_ptr(name) }
        };
        let message =
            format!("{} gave {} ({code})", calls[self.flavor() as usize], name.to_string_lossy());
        Err(Error { code, cause, message })
    }
}

/// What an error means for the caller.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Cause {
    /// The library is not installed, or cannot be loaded.
    NoLibrary,
    NoDevice,
    /// Another process has the device or its memory.
    Busy,
    /// An uncorrectable error in memory or on a link, whichever call reports it.
    Hardware,
    Unsupported,
    Other,
}

#[derive(Clone, Debug, thiserror::Error, Serialize, Deserialize)]
#[error("{message}")]
pub struct Error {
    /// The runtime's status, or 0 for a refusal of our own.
    pub(super) code: c_int,
    pub cause: Cause,
    message: String,
}

impl Error {
    pub(super) fn new(cause: Cause, message: impl Into<String>) -> Self {
        Self { code: 0, cause, message: message.into() }
    }

    /// Adds what was being done.
    pub fn during(self, task: impl fmt::Display) -> Self {
        Self { message: format!("{task}: {}", self.message), ..self }
    }
}
