//! Short names for the part of NVML's bindings that topobind uses.

use std::ffi::{c_char, c_int, c_uint};

pub(super) use nvml_wrapper_sys::bindings::field_id::{
    NVML_FI_DEV_GET_GPU_RECOVERY_ACTION as FIELD_RECOVERY_ACTION,
    NVML_FI_DEV_NVLINK_COUNT_LINK_RECOVERY_EVENTS as FIELD_RECOVERY_EVENTS,
    NVML_FI_DEV_NVLINK_COUNT_RCV_ERRORS as FIELD_RECEIVE_ERRORS,
    NVML_FI_DEV_NVLINK_ERROR_DL_CRC as FIELD_CRC,
    NVML_FI_DEV_NVLINK_ERROR_DL_RECOVERY as FIELD_RECOVERIES,
    NVML_FI_DEV_NVLINK_ERROR_DL_REPLAY as FIELD_REPLAYS,
    NVML_FI_DEV_NVLINK_GET_STATE as FIELD_LINK_STATE,
    NVML_FI_DEV_NVLINK_LINK_COUNT as FIELD_LINK_COUNT,
    NVML_FI_DEV_NVSWITCH_CONNECTED_LINK_COUNT as FIELD_SWITCH_LINKS,
    NVML_FI_DEV_REMAPPED_FAILURE as FIELD_REMAP_FAILED,
    NVML_FI_DEV_REMAPPED_PENDING as FIELD_REMAP_PENDING,
    NVML_FI_DEV_RETIRED_PENDING as FIELD_RETIREMENT_PENDING,
};
pub(super) use nvml_wrapper_sys::bindings::{
    NVML_AFFINITY_SCOPE_NODE as SCOPE_NODE, NVML_DEVICE_MIG_ENABLE as MIG_ENABLED,
    NVML_DEVICE_UUID_V2_BUFFER_SIZE as TEXT_BYTES,
    NVML_GPU_FABRIC_STATE_COMPLETED as FABRIC_COMPLETED,
    NVML_GPU_FABRIC_STATE_IN_PROGRESS as FABRIC_IN_PROGRESS,
    NVML_GPU_FABRIC_STATE_NOT_STARTED as FABRIC_NOT_STARTED,
    NVML_NVLINK_STATE_INACTIVE as LINK_INACTIVE, NvmlLib,
    nvmlClocksThrottleReasonHwPowerBrakeSlowdown as CLOCKS_BRAKE,
    nvmlClocksThrottleReasonHwSlowdown as CLOCKS_SLOWDOWN,
    nvmlClocksThrottleReasonHwThermalSlowdown as CLOCKS_THERMAL,
    nvmlComputeMode_enum_NVML_COMPUTEMODE_EXCLUSIVE_PROCESS as MODE_EXCLUSIVE_PROCESS,
    nvmlComputeMode_enum_NVML_COMPUTEMODE_EXCLUSIVE_THREAD as MODE_EXCLUSIVE_THREAD,
    nvmlComputeMode_enum_NVML_COMPUTEMODE_PROHIBITED as MODE_PROHIBITED, nvmlDevice_t as Handle,
    nvmlEccCounterType_enum_NVML_AGGREGATE_ECC as ECC_LIFETIME,
    nvmlEccCounterType_enum_NVML_VOLATILE_ECC as ECC_VOLATILE,
    nvmlEnableState_enum_NVML_FEATURE_ENABLED as ENABLED, nvmlFieldValue_t as FieldValue,
    nvmlGpuFabricInfo_t as FabricInfo,
    nvmlIntNvLinkDeviceType_enum_NVML_NVLINK_DEVICE_TYPE_GPU as FAR_END_GPU,
    nvmlIntNvLinkDeviceType_enum_NVML_NVLINK_DEVICE_TYPE_IBMNPU as FAR_END_CPU,
    nvmlIntNvLinkDeviceType_enum_NVML_NVLINK_DEVICE_TYPE_SWITCH as FAR_END_SWITCH,
    nvmlMemoryErrorType_enum_NVML_MEMORY_ERROR_TYPE_CORRECTED as ECC_CORRECTED,
    nvmlMemoryErrorType_enum_NVML_MEMORY_ERROR_TYPE_UNCORRECTED as ECC_UNCORRECTED,
    nvmlNvLinkErrorCounter_enum_NVML_NVLINK_ERROR_DL_CRC_DATA as LINK_DATA_CRC,
    nvmlNvLinkErrorCounter_enum_NVML_NVLINK_ERROR_DL_CRC_FLIT as LINK_FLIT_CRC,
    nvmlNvLinkErrorCounter_enum_NVML_NVLINK_ERROR_DL_RECOVERY as LINK_RECOVERIES,
    nvmlNvLinkErrorCounter_enum_NVML_NVLINK_ERROR_DL_REPLAY as LINK_REPLAYS,
    nvmlPciInfo_t as PciInfo, nvmlProcessInfo_t as ProcessInfo,
    nvmlReturn_enum_NVML_ERROR_FUNCTION_NOT_FOUND as FUNCTION_NOT_FOUND,
    nvmlReturn_enum_NVML_ERROR_GPU_IS_LOST as GPU_IS_LOST,
    nvmlReturn_enum_NVML_ERROR_INSUFFICIENT_SIZE as INSUFFICIENT_SIZE,
    nvmlReturn_enum_NVML_ERROR_INVALID_ARGUMENT as INVALID_ARGUMENT,
    nvmlReturn_enum_NVML_ERROR_LIBRARY_NOT_FOUND as LIBRARY_NOT_FOUND,
    nvmlReturn_enum_NVML_ERROR_NO_PERMISSION as NO_PERMISSION,
    nvmlReturn_enum_NVML_ERROR_NOT_FOUND as NOT_FOUND,
    nvmlReturn_enum_NVML_ERROR_NOT_SUPPORTED as NOT_SUPPORTED,
    nvmlReturn_enum_NVML_ERROR_RESET_REQUIRED as RESET_REQUIRED,
    nvmlReturn_enum_NVML_SUCCESS as SUCCESS, nvmlReturn_t as Status,
    nvmlValueType_enum_NVML_VALUE_TYPE_UNSIGNED_INT as VALUE_INT,
    nvmlValueType_enum_NVML_VALUE_TYPE_UNSIGNED_LONG as VALUE_LONG,
    nvmlValueType_enum_NVML_VALUE_TYPE_UNSIGNED_LONG_LONG as VALUE_LONG_LONG,
};

/// How many link numbers are tried: twice the header's limit, for GPUs that are newer than it.
pub(super) const MAX_LINKS: c_uint = 2 * nvml_wrapper_sys::bindings::NVML_NVLINK_MAX_LINKS;

/// A function of the library, with its name for errors. An older driver may lack it.
#[derive(Clone, Copy)]
pub(super) struct Function<F> {
    pub name: &'static str,
    pub pointer: Option<F>,
}

/// The [`Function`] of this name in a started library.
macro_rules! function {
    ($nvml:expr, $name:ident) => {
        $crate::driver::nvml::api::Function {
            name: stringify!($name),
            pointer: $nvml.library.$name.as_ref().ok().copied(),
        }
    };
}
pub(super) use function;

pub(super) type Getter<T> = Function<unsafe extern "C" fn(Handle, *mut T) -> Status>;
pub(super) type IndexedGetter<T> = Function<unsafe extern "C" fn(Handle, c_uint, *mut T) -> Status>;
pub(super) type Counter =
    Function<unsafe extern "C" fn(Handle, c_uint, c_uint, *mut u64) -> Status>;
pub(super) type TextGetter = Function<unsafe extern "C" fn(Handle, *mut c_char, c_uint) -> Status>;
pub(super) type PairGetter<T> = Function<unsafe extern "C" fn(Handle, *mut T, *mut T) -> Status>;

/// A value for the library to fill in.
///
/// # Safety
/// All zeros must be a value of the type.
pub(super) unsafe trait Zeroable: Sized {
    fn zeroed() -> Self {
        // SAFETY: by the trait's contract.
        unsafe { std::mem::zeroed() }
    }
}

macro_rules! zeroable {
    ($($type:ty),*) => {
        // SAFETY: each is a number, or a C structure that holds only numbers.
        $(unsafe impl Zeroable for $type {})*
    };
}
zeroable!(c_int, c_uint, u64, FabricInfo, FieldValue, PciInfo, ProcessInfo);
