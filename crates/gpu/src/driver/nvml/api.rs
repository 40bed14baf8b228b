//! The part of NVML's C interface that topobind calls, as `nvml.h` declares it.
//!
//! Tests compare each function, constant and structure with the headers of CUDA 12 and 13.
//! C enums are `c_uint` here, so that a value from a newer driver is not undefined behaviour.

use std::ffi::{c_char, c_int, c_uint, c_ulong, c_void};

use libloading::Library;

pub type Status = c_uint;

macro_rules! constants {
    ($($name:ident = $value:literal, $theirs:literal;)*) => {
        $(pub const $name: c_uint = $value;)*

        /// Each constant's value, and its name in the header.
        pub const CONSTANTS: &[(c_uint, &str)] = &[$(($value, $theirs)),*];
    };
}

constants! {
    SUCCESS = 0, "NVML_SUCCESS";
    INVALID_ARGUMENT = 2, "NVML_ERROR_INVALID_ARGUMENT";
    NOT_SUPPORTED = 3, "NVML_ERROR_NOT_SUPPORTED";
    NO_PERMISSION = 4, "NVML_ERROR_NO_PERMISSION";
    NOT_FOUND = 6, "NVML_ERROR_NOT_FOUND";
    INSUFFICIENT_SIZE = 7, "NVML_ERROR_INSUFFICIENT_SIZE";
    LIBRARY_NOT_FOUND = 12, "NVML_ERROR_LIBRARY_NOT_FOUND";
    FUNCTION_NOT_FOUND = 13, "NVML_ERROR_FUNCTION_NOT_FOUND";
    GPU_IS_LOST = 15, "NVML_ERROR_GPU_IS_LOST";
    RESET_REQUIRED = 16, "NVML_ERROR_RESET_REQUIRED";

    TEXT_BYTES = 96, "NVML_DEVICE_UUID_V2_BUFFER_SIZE";
    SCOPE_NODE = 0, "NVML_AFFINITY_SCOPE_NODE";
    ENABLED = 1, "NVML_FEATURE_ENABLED";
    MIG_ENABLED = 1, "NVML_DEVICE_MIG_ENABLE";
    MODE_EXCLUSIVE_THREAD = 1, "NVML_COMPUTEMODE_EXCLUSIVE_THREAD";
    MODE_PROHIBITED = 2, "NVML_COMPUTEMODE_PROHIBITED";
    MODE_EXCLUSIVE_PROCESS = 3, "NVML_COMPUTEMODE_EXCLUSIVE_PROCESS";
    ECC_CORRECTED = 0, "NVML_MEMORY_ERROR_TYPE_CORRECTED";
    ECC_UNCORRECTED = 1, "NVML_MEMORY_ERROR_TYPE_UNCORRECTED";
    ECC_VOLATILE = 0, "NVML_VOLATILE_ECC";

    FAR_END_GPU = 0, "NVML_NVLINK_DEVICE_TYPE_GPU";
    FAR_END_CPU = 1, "NVML_NVLINK_DEVICE_TYPE_IBMNPU";
    FAR_END_SWITCH = 2, "NVML_NVLINK_DEVICE_TYPE_SWITCH";
    LINK_REPLAYS = 0, "NVML_NVLINK_ERROR_DL_REPLAY";
    LINK_RECOVERIES = 1, "NVML_NVLINK_ERROR_DL_RECOVERY";
    LINK_FLIT_CRC = 2, "NVML_NVLINK_ERROR_DL_CRC_FLIT";
    LINK_DATA_CRC = 3, "NVML_NVLINK_ERROR_DL_CRC_DATA";
    LINK_INACTIVE = 0, "NVML_NVLINK_STATE_INACTIVE";
    FABRIC_NOT_STARTED = 1, "NVML_GPU_FABRIC_STATE_NOT_STARTED";
    FABRIC_IN_PROGRESS = 2, "NVML_GPU_FABRIC_STATE_IN_PROGRESS";
    FABRIC_COMPLETED = 3, "NVML_GPU_FABRIC_STATE_COMPLETED";
    FIELD_RETIREMENT_PENDING = 31, "NVML_FI_DEV_RETIRED_PENDING";
    FIELD_LINK_COUNT = 91, "NVML_FI_DEV_NVLINK_LINK_COUNT";
    FIELD_REMAP_PENDING = 144, "NVML_FI_DEV_REMAPPED_PENDING";
    FIELD_REMAP_FAILED = 145, "NVML_FI_DEV_REMAPPED_FAILURE";
    FIELD_SWITCH_LINKS = 147, "NVML_FI_DEV_NVSWITCH_CONNECTED_LINK_COUNT";
    FIELD_LINK_STATE = 165, "NVML_FI_DEV_NVLINK_GET_STATE";
    FIELD_REPLAYS = 161, "NVML_FI_DEV_NVLINK_ERROR_DL_REPLAY";
    FIELD_RECOVERIES = 162, "NVML_FI_DEV_NVLINK_ERROR_DL_RECOVERY";
    FIELD_CRC = 163, "NVML_FI_DEV_NVLINK_ERROR_DL_CRC";
    FIELD_RECEIVE_ERRORS = 208, "NVML_FI_DEV_NVLINK_COUNT_RCV_ERRORS";
    FIELD_RECOVERY_EVENTS = 215, "NVML_FI_DEV_NVLINK_COUNT_LINK_RECOVERY_EVENTS";
    VALUE_INT = 1, "NVML_VALUE_TYPE_UNSIGNED_INT";
    VALUE_LONG = 2, "NVML_VALUE_TYPE_UNSIGNED_LONG";
    VALUE_LONG_LONG = 3, "NVML_VALUE_TYPE_UNSIGNED_LONG_LONG";
}

/// How many link numbers are tried: twice the header's limit, for GPUs that are newer than it.
pub const MAX_LINKS: c_uint = 36;

pub type Handle = *mut c_void;

/// `nvmlPciInfo_t`
#[repr(C)]
#[derive(Default)]
pub struct PciInfo {
    pub legacy_bus_id: [u8; 16],
    pub domain: c_uint,
    pub bus: c_uint,
    pub device: c_uint,
    /// The device's id in the high half, the vendor's in the low.
    pub ids: c_uint,
    pub subsystem: c_uint,
    pub bus_id: [u8; 32],
}

/// `nvmlProcessInfo_t`, the same in versions 2 and 3 of the call.
#[repr(C)]
#[derive(Clone, Default)]
pub struct ProcessInfo {
    pub pid: c_uint,
    pub memory: u64,
    pub gpu_instance: c_uint,
    pub compute_instance: c_uint,
}

/// `nvmlFieldValue_t`
#[repr(C)]
#[derive(Default)]
pub struct FieldValue {
    pub field: c_uint,
    pub scope: c_uint,
    pub timestamp: i64,
    pub latency: i64,
    pub value_type: c_uint,
    pub status: Status,
    /// A union, whose member `value_type` names.
    pub value: u64,
}

/// `nvmlGpuFabricInfo_t`
#[repr(C)]
#[derive(Default)]
pub struct FabricInfo {
    pub cluster: [u8; 16],
    pub status: Status,
    pub clique: c_uint,
    pub state: u8,
}

/// A function of the library. An older driver may lack it.
#[derive(Clone, Copy)]
pub struct Function<F> {
    pub name: &'static str,
    pub pointer: Option<F>,
}

pub type Getter<T> = Function<unsafe extern "C" fn(Handle, *mut T) -> Status>;
pub type IndexedGetter<T> = Function<unsafe extern "C" fn(Handle, c_uint, *mut T) -> Status>;
pub type Counter = Function<unsafe extern "C" fn(Handle, c_uint, c_uint, *mut u64) -> Status>;
pub type TextGetter = Function<unsafe extern "C" fn(Handle, *mut c_char, c_uint) -> Status>;
pub type PairGetter<T> = Function<unsafe extern "C" fn(Handle, *mut T, *mut T) -> Status>;
type ListGetter<T> = Function<unsafe extern "C" fn(Handle, *mut c_uint, *mut T) -> Status>;
type ScopedMask = Function<unsafe extern "C" fn(Handle, c_uint, *mut c_ulong, c_uint) -> Status>;

macro_rules! functions {
    ($($field:ident: $type:ty = $name:literal;)*) => {
        pub(super) struct Api {
            $(pub $field: $type,)*
        }

        impl Api {
            /// # Safety
            /// The library must be NVML.
            pub(super) unsafe fn of(nvml: &'static Library) -> Self {
                // SAFETY: each field has the type that nvml.h gives the function, and `nvml` lives on.
                unsafe { Self { $($field: find(nvml, $name),)* } }
            }
        }

        /// Each function's name, and its type as the compiler spells it.
        pub fn declarations() -> Vec<(&'static str, &'static str)> {
            vec![$(($name, std::any::type_name::<$type>())),*]
        }
    };
}

functions! {
    init: Function<unsafe extern "C" fn() -> Status> = "nvmlInit_v2";
    error_string: Function<unsafe extern "C" fn(Status) -> *const c_char> = "nvmlErrorString";
    count: Function<unsafe extern "C" fn(*mut c_uint) -> Status> = "nvmlDeviceGetCount_v2";
    by_index: Function<unsafe extern "C" fn(c_uint, *mut Handle) -> Status> =
        "nvmlDeviceGetHandleByIndex_v2";
    by_address: Function<unsafe extern "C" fn(*const c_char, *mut Handle) -> Status> =
        "nvmlDeviceGetHandleByPciBusId_v2";
    pci: Getter<PciInfo> = "nvmlDeviceGetPciInfo_v3";
    uuid: TextGetter = "nvmlDeviceGetUUID";
    name: TextGetter = "nvmlDeviceGetName";
    minor: Getter<c_uint> = "nvmlDeviceGetMinorNumber";
    capability: PairGetter<c_int> = "nvmlDeviceGetCudaComputeCapability";
    cpu_affinity: IndexedGetter<c_ulong> = "nvmlDeviceGetCpuAffinity";
    memory_affinity: ScopedMask = "nvmlDeviceGetMemoryAffinity";
    common_ancestor: Function<unsafe extern "C" fn(Handle, Handle, *mut c_uint) -> Status> =
        "nvmlDeviceGetTopologyCommonAncestor";
    link_state: IndexedGetter<c_uint> = "nvmlDeviceGetNvLinkState";
    link_remote_pci: IndexedGetter<PciInfo> = "nvmlDeviceGetNvLinkRemotePciInfo_v2";
    link_remote_type: IndexedGetter<c_uint> = "nvmlDeviceGetNvLinkRemoteDeviceType";
    link_errors: Counter = "nvmlDeviceGetNvLinkErrorCounter";
    fields: Function<unsafe extern "C" fn(Handle, c_int, *mut FieldValue) -> Status> =
        "nvmlDeviceGetFieldValues";
    mig_mode: PairGetter<c_uint> = "nvmlDeviceGetMigMode";
    mig_slots: Getter<c_uint> = "nvmlDeviceGetMaxMigDeviceCount";
    mig_by_index: IndexedGetter<Handle> = "nvmlDeviceGetMigDeviceHandleByIndex";
    gpu_instance: Getter<c_uint> = "nvmlDeviceGetGpuInstanceId";
    compute_instance: Getter<c_uint> = "nvmlDeviceGetComputeInstanceId";
    ecc_errors: Counter = "nvmlDeviceGetTotalEccErrors";
    pcie_replays: Getter<c_uint> = "nvmlDeviceGetPcieReplayCounter";
    pcie_generation: Getter<c_uint> = "nvmlDeviceGetCurrPcieLinkGeneration";
    pcie_width: Getter<c_uint> = "nvmlDeviceGetCurrPcieLinkWidth";
    pcie_max_generation: Getter<c_uint> = "nvmlDeviceGetMaxPcieLinkGeneration";
    pcie_max_width: Getter<c_uint> = "nvmlDeviceGetMaxPcieLinkWidth";
    fabric: Getter<FabricInfo> = "nvmlDeviceGetGpuFabricInfo";
    compute_mode: Getter<c_uint> = "nvmlDeviceGetComputeMode";
    processes: ListGetter<ProcessInfo> = "nvmlDeviceGetComputeRunningProcesses_v3";
    older_processes: ListGetter<ProcessInfo> = "nvmlDeviceGetComputeRunningProcesses_v2";
}

/// # Safety
/// `F` must be the type of the function `name`, and the library must stay loaded.
unsafe fn find<F: Copy>(library: &Library, name: &'static str) -> Function<F> {
    // SAFETY: the caller vouches for the type and the lifetime.
    let symbol = unsafe { library.get::<F>(name) };
    Function { name, pointer: symbol.ok().map(|symbol| *symbol) }
}
