//! The insides of `srun`, `sbatch` and `salloc`: their arguments, environment and options.
//!
//! `opt` and the `slurm_option_*` functions are exported but are no public interface. Their
//! signatures are the same in all known releases; in any other they are left alone. `opt` is only
//! ever passed by address, so its layout does not matter.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, AtomicUsize, Ordering};

use super::{c_string, host_symbol, text};
use crate::plugin::client::scan::{Options, Takes};

static ARGV: AtomicPtr<*mut c_char> = AtomicPtr::new(null_mut());
static ARGC: AtomicUsize = AtomicUsize::new(0);

/// # Safety
/// The arguments must be those of the process's `main`.
pub(super) unsafe fn keep_arguments(argc: c_int, argv: *mut *mut c_char) {
    ARGV.store(argv, Ordering::Relaxed);
    ARGC.store(if argv.is_null() { 0 } else { argc.max(0) as usize }, Ordering::Relaxed);
}

/// The client's arguments, its own name first.
pub(crate) fn arguments() -> Vec<String> {
    let argv = ARGV.load(Ordering::Relaxed);
    // SAFETY: `argv` holds `ARGC` strings.
    (0..ARGC.load(Ordering::Relaxed)).map_while(|index| unsafe { text(*argv.add(index)) }).collect()
}

/// Replaces an argument before the client parses it.
pub(crate) fn set_argument(index: usize, word: &str) {
    if index < ARGC.load(Ordering::Relaxed) {
        // SAFETY: the slot is within `argv`, which C lets a program change; the string is never freed.
        unsafe { *ARGV.load(Ordering::Relaxed).add(index) = c_string(word).into_raw() };
    }
}

/// Sets or unsets a variable of the client.
pub(crate) fn set_var(name: &str, value: Option<&str>) {
    // SAFETY: Slurm calls these hooks where the client changes its environment too, and expects
    // plugins to. The C library never frees a value, so a thread that reads one keeps it.
    unsafe {
        match value {
            Some(value) => std::env::set_var(name, value),
            None => std::env::remove_var(name),
        }
    }
}

/// Names of nodes in the order into which Slurm sorts them.
pub(crate) fn sorted_hosts(hosts: &[String]) -> Option<Vec<String>> {
    type List = *mut c_void;
    // SAFETY: these are the public functions of Slurm's host lists, with their signatures. The list
    // and its names are left to the end of the process.
    unsafe {
        let create: unsafe extern "C" fn(*const c_char) -> List =
            host_symbol(c"slurm_hostlist_create")?;
        let sort: unsafe extern "C" fn(List) = host_symbol(c"slurm_hostlist_uniq")?;
        let shift: unsafe extern "C" fn(List) -> *mut c_char =
            host_symbol(c"slurm_hostlist_shift")?;
        let list = Some(create(c_string(&hosts.join(",")).as_ptr())).filter(|it| !it.is_null())?;
        sort(list);
        Some(std::iter::from_fn(|| text(shift(list))).collect())
    }
}

/// The client's parsed options.
pub(crate) struct Parsed {
    opt: *mut c_void,
    get: unsafe extern "C" fn(*mut c_void, *const c_char) -> *mut c_char,
    is_set: unsafe extern "C" fn(*mut c_void, *const c_char) -> bool,
    set: unsafe extern "C" fn(*mut c_void, *const c_char, *const c_char, bool) -> c_int,
    reset: unsafe extern "C" fn(*mut c_void, *const c_char) -> bool,
}

impl Parsed {
    pub(crate) fn find() -> Option<Self> {
        // SAFETY: the fields' types are the functions' signatures.
        unsafe {
            Some(Self {
                opt: opt()?,
                get: host_symbol(c"slurm_option_get")?,
                is_set: host_symbol(c"slurm_option_isset")?,
                set: host_symbol(c"slurm_option_set")?,
                reset: host_symbol(c"slurm_option_reset")?,
            })
        }
    }

    /// Whether anyone gave an option, as opposed to Slurm deriving its value.
    pub(crate) fn is_set(&self, name: &CStr) -> bool {
        // SAFETY: it only reads, and gives false for a name that this release lacks.
        unsafe { (self.is_set)(self.opt, name.as_ptr()) }
    }

    /// Gives an option as a `cli_filter` plugin would. False if this release lacks or refuses it.
    pub(crate) fn set(&self, name: &CStr, value: &str) -> bool {
        // SAFETY: Slurm copies the value.
        unsafe { (self.set)(self.opt, name.as_ptr(), c_string(value).as_ptr(), false) == 0 }
    }

    /// Takes an option back.
    pub(crate) fn reset(&self, name: &CStr) {
        // SAFETY: it frees the option's value, of which we hold only copies.
        unsafe { (self.reset)(self.opt, name.as_ptr()) };
    }

    /// An option's value, from wherever it came: a variable, an argument, a directive or a filter.
    pub(crate) fn get(&self, name: &CStr) -> Option<String> {
        // SAFETY: it returns a copy or null, also for a name that this release lacks. The copy is
        // left to the end of the process, because Slurm's allocator is another internal.
        unsafe { text((self.get)(self.opt, name.as_ptr())) }.filter(|value| !value.is_empty())
    }
}

fn opt() -> Option<*mut c_void> {
    super::release()?;
    // SAFETY: the address of a global.
    unsafe { host_symbol::<*mut c_void>(c"opt") }.filter(|opt| !opt.is_null())
}

/// The table that the client will give `getopt_long`, less the options of plugins not yet loaded.
pub(crate) fn option_table() -> Option<Options> {
    type Create = unsafe extern "C" fn(*mut c_void, *mut *mut c_char) -> *const libc::option;
    let mut short = null_mut();
    // SAFETY: it returns an array that ends in an entry without a name, and sets a string. Both
    // are left to the end of the process.
    unsafe {
        let mut entry =
            host_symbol::<Create>(c"slurm_option_table_create")?(opt()?, &raw mut short);
        let mut long = Vec::new();
        while let Some(name) = text(entry.as_ref()?.name) {
            let takes = match (*entry).has_arg {
                0 => Takes::Nothing,
                1 => Takes::Value,
                _ => Takes::AttachedValue,
            };
            long.push((name, takes));
            entry = entry.add(1);
        }
        Some(Options::new(&text(short)?, long))
    }
}
