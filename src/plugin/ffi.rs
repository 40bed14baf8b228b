//! The boundary to Slurm and the C library. All of the plugin's `unsafe` is in here.
#![allow(unsafe_code)]

mod call;
pub(super) mod client;
mod exports;
pub(super) mod layout;
pub(super) mod pmix;

use std::ffi::{CStr, CString, OsStr, c_char, c_long, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::OnceLock;

pub(super) use call::{Call, Context};
use libloading::os::unix::Library;
use topobind_node::slurm::release::Release;

#[allow(warnings, clippy::all, clippy::undocumented_unsafe_blocks, reason = "written by bindgen")]
mod sys {
    include!(concat!(env!("OUT_DIR"), "/spank.rs"));
}

/// SPANK's functions, looked up in the host process, so that nothing links against Slurm.
///
/// The first hook fills the table. Reading it later takes no lock, as a forked task requires.
fn table() -> Option<&'static sys::Table> {
    static TABLE: OnceLock<Option<sys::Table>> = OnceLock::new();
    // SAFETY: the host is loaded already, and the signatures come from Slurm's own header.
    TABLE.get_or_init(|| unsafe { sys::Table::from_library(Library::this()) }.ok()).as_ref()
}

/// A symbol of the host process.
///
/// # Safety
/// `T` must be the symbol's type: a function pointer, or a pointer to its data.
unsafe fn host_symbol<T: Copy>(name: &CStr) -> Option<T> {
    // SAFETY: the caller vouches for the type, and the host is never unloaded.
    unsafe { Library::this().get::<T>(name).ok().map(|symbol| *symbol) }
}

/// The host's release of Slurm, if it is a known one.
pub(super) fn release() -> Option<Release> {
    // SAFETY: `long slurm_api_version(void)` in every release; it returns a constant.
    let api = unsafe { host_symbol::<extern "C" fn() -> c_long>(c"slurm_api_version") }?;
    Release::of_api(api() as u32)
}

/// The release that the host's own plugins are for, whether or not it is a known one.
///
/// No function gives it before a hook runs. But Slurm keeps its plugins beside its library, and one of
/// them is in every installation and does nothing when it is loaded.
fn release_of_slurms_plugins() -> Option<Release> {
    // SAFETY: only the symbol's address is used.
    let library = file_of(unsafe { host_symbol::<*const c_void>(c"spank_context") }?);
    let library = library.filter(|path| path.is_absolute())?;
    // SAFETY: it is Slurm's own, has no constructor, and like each plugin has this number.
    unsafe {
        let plugin =
            Library::open(Some(library.with_file_name("hash_k12.so")), libc::RTLD_LAZY).ok()?;
        Some(Release::of_plugin_version(**plugin.get::<*const u32>(c"plugin_version").ok()?))
    }
}

/// The file that holds an address.
fn file_of(address: *const c_void) -> Option<PathBuf> {
    // SAFETY: `Dl_info` is plain pointers, for which zero is null; `dladdr` fills in a path that
    // lives as long as the library.
    let path: PathBuf = unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        if libc::dladdr(address, &raw mut info) == 0 || info.dli_fname.is_null() {
            return None;
        }
        OsStr::from_bytes(CStr::from_ptr(info.dli_fname).to_bytes()).into()
    };
    Some(path)
}

/// A copy of a C string, or `None` for null.
///
/// # Safety
/// `pointer` must be null or point to a terminated string.
unsafe fn text(pointer: *const c_char) -> Option<String> {
    // SAFETY: the caller vouches for it.
    (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into_owned())
}

fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', " ")).unwrap_or_default()
}

/// Writes a line to Slurm's log.
pub(super) fn log(level: log::Level, line: &str) {
    let Some(table) = table() else { return };
    let write = match level {
        log::Level::Error => table.slurm_error,
        log::Level::Warn => table.slurm_spank_log,
        log::Level::Info => table.slurm_info,
        log::Level::Debug | log::Level::Trace => table.slurm_debug,
    };
    // SAFETY: the format takes one string. The line is never the format, whatever it holds.
    unsafe { write(c"%s".as_ptr(), c_string(line).as_ptr()) }
}

/// Writes a line to stderr in one piece and without a lock, for a task that has just been forked.
pub(super) fn tell(line: &str) {
    let line = format!("topobind: {line}\n");
    // SAFETY: the buffer is valid for its length.
    unsafe { libc::write(libc::STDERR_FILENO, line.as_ptr().cast(), line.len()) };
}

/// Fails the forked task as Slurm would after a failed hook, but with no more lines of Slurm's,
/// and also where the plugin is listed as `optional`.
pub(super) fn fail_task() -> ! {
    // SAFETY: `_exit` runs no handler, which is right in the child of a threaded process.
    unsafe { libc::_exit(1) }
}
