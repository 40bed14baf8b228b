//! The PMIx library that Slurm's pmix plugin has loaded into slurmstepd.
//!
//! The layouts and numbers are those of the PMIx Standard's ABI, version 1.

use std::ffi::{CStr, c_char, c_int, c_void};

use super::{c_string, host_symbol, text};

const STRING: u16 = 3;
const UINT16: u16 = 13;

#[repr(C)]
struct Proc {
    namespace: [u8; 256],
    rank: u32,
}

#[repr(C)]
struct RawValue {
    kind: u16,
    data: Data,
}

#[repr(C)]
union Data {
    number: u16,
    pointer: *const c_void,
    /// The size of the largest member in C, which is `pmix_envar_t`.
    _size: [usize; 3],
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Value {
    Text(String),
    Number(u16),
}

/// The step's PMIx server.
pub(crate) struct Server {
    store: unsafe extern "C" fn(*const Proc, *const c_char, *mut RawValue) -> c_int,
    /// As `PMIx_Get_version` gives it.
    pub version: String,
}

impl Server {
    /// `None` if Slurm has loaded no PMIx library.
    pub(crate) fn find() -> Option<Self> {
        type Version = unsafe extern "C" fn() -> *const c_char;
        // SAFETY: these are the signatures in every release, and the version is a static string.
        unsafe {
            let version = text(host_symbol::<Version>(c"PMIx_Get_version")?())?;
            Some(Self { store: host_symbol(c"PMIx_Store_internal")?, version })
        }
    }

    /// Stores a value for a rank. The error is PMIx's status.
    pub(crate) fn store(
        &self,
        namespace: &str,
        rank: u32,
        key: &CStr,
        value: &Value,
    ) -> Result<(), c_int> {
        let mut proc = Proc { namespace: [0; 256], rank };
        proc.namespace[..255].iter_mut().zip(namespace.bytes()).for_each(|(to, byte)| *to = byte);
        let store = |kind, fill: &dyn Fn(&mut Data)| {
            let mut value = RawValue { kind, data: Data { _size: [0; 3] } };
            fill(&mut value.data);
            // SAFETY: all that the value points to outlives the call, in which PMIx copies it.
            match unsafe { (self.store)(&raw const proc, key.as_ptr(), &raw mut value) } {
                0 => Ok(()),
                status => Err(status),
            }
        };
        match value {
            Value::Number(number) => store(UINT16, &|data| data.number = *number),
            Value::Text(text) => {
                let text = c_string(text);
                store(STRING, &|data| data.pointer = text.as_ptr().cast())
            }
        }
    }
}
