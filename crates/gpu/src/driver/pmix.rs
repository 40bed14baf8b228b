//! The version of a PMIx library, for `doctor`.

use std::ffi::{CStr, c_char};
use std::path::Path;

use libloading::Library;

/// What its `PMIx_Get_version` returns. Loading runs the library's code, so this belongs in a child.
pub fn version(file: &Path) -> Result<String, libloading::Error> {
    // SAFETY: the file is the one that Slurm's daemons load. The function is the PMIx Standard's: it
    // needs no initialisation, and returns a static C string.
    unsafe {
        let library = Box::leak(Box::new(Library::new(file)?));
        let get = library.get::<unsafe extern "C" fn() -> *const c_char>("PMIx_Get_version")?;
        Ok(CStr::from_ptr(get()).to_string_lossy().into_owned())
    }
}
