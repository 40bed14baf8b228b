//! The symbols that Slurm looks for, and what runs when the library is loaded.
#![allow(non_upper_case_globals, reason = "Slurm sets the names")]

use std::ffi::{c_char, c_int};
use std::sync::atomic::{AtomicU32, Ordering};

use super::{Call, client, sys};
use crate::bench_hook::Admission;
use crate::plugin::{self, guard, node};

#[unsafe(no_mangle)]
static plugin_name: [u8; 9] = *b"topobind\0";
#[unsafe(no_mangle)]
static plugin_type: [u8; 6] = *b"spank\0";
/// Slurm refuses a plugin unless this names its own release.
#[unsafe(no_mangle)]
static plugin_version: AtomicU32 = AtomicU32::new(sys::SLURM_VERSION_NUMBER);

#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: unsafe extern "C" fn(c_int, *mut *mut c_char) = on_load;

/// Runs before Slurm reads `plugin_version`. The library also loads into a release that it does not
/// know, since a refusal would stop every `srun`. It then keeps to SPANK's own calls.
unsafe extern "C" fn on_load(argc: c_int, argv: *mut *mut c_char) {
    let _ = guard::catch(|| {
        // Only glibc passes the process's arguments to these functions.
        if cfg!(target_env = "gnu") {
            // SAFETY: they are those of `main`, and live as long as the process.
            unsafe { client::keep_arguments(argc, argv) };
        }
        if let Some(release) = super::release().or_else(super::release_of_slurms_plugins) {
            plugin_version.store(release.plugin_version(), Ordering::Relaxed);
        }
    });
}

/// Defines a hook. Whatever goes wrong in it, Slurm hears of a failure only if the work says so.
macro_rules! hook {
    ($name:ident, $work:expr) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(
            spank: sys::spank_t,
            argc: c_int,
            argv: *mut *mut c_char,
        ) -> c_int {
            // SAFETY: Slurm passes its handle and the words of plugstack.conf, valid for this call.
            let call = || unsafe { Call::new(spank, argc, argv) };
            let work = || call().map_or(0, |call| Status::code($work(&call)));
            guard::catch(work).unwrap_or_else(|fault| {
                let _ = guard::catch(|| log::error!("{fault}"));
                0
            })
        }
    };
}

trait Status {
    fn code(self) -> c_int;
}

impl Status for () {
    fn code(self) -> c_int {
        0
    }
}

impl Status for Admission {
    fn code(self) -> c_int {
        if matches!(self, Self::Refuse) { -1 } else { 0 }
    }
}

hook!(slurm_spank_init, plugin::init);
hook!(slurm_spank_init_post_opt, plugin::init_post_opt);
hook!(slurm_spank_local_user_init, plugin::local_user_init);
hook!(slurm_spank_task_post_fork, node::step::after_fork);
hook!(slurm_spank_task_init, node::task::apply);
hook!(slurm_spank_job_prolog, plugin::job_prolog);
hook!(slurm_spank_job_epilog, plugin::job_epilog);

/// Slurm calls this for `--gpu-topo`.
pub(super) unsafe extern "C" fn on_option(_: c_int, value: *const c_char, remote: c_int) -> c_int {
    if remote == 0 {
        // SAFETY: Slurm passes the option's value, or null.
        let _ = guard::catch(|| plugin::client::note_option(unsafe { super::text(value) }));
    }
    0
}
