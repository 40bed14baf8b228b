//! One call of a hook, and what it can ask of Slurm.

use std::ffi::{CStr, c_char, c_int};

use super::{c_string, exports, file_of, sys, table, text};
use crate::config::Config;
use crate::plugin::binding::OPTION;

/// Linux passes no longer variable to a program.
const LONGEST_VARIABLE: usize = 128 << 10;
/// Step ids from here up are not steps of `srun`: the batch script, the extern and interactive steps.
const FIRST_SPECIAL_STEP: u32 = 0xffff_fff0;

/// The kind of process that loaded the plugin.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Context {
    Srun,
    /// `sbatch` or `salloc`.
    Allocator,
    Step,
    Slurmd,
    Other,
}

pub struct Call {
    table: &'static sys::Table,
    handle: sys::spank_t,
    /// The words of plugstack.conf. Most hooks never read them.
    words: (c_int, *mut *mut c_char),
}

impl Call {
    /// # Safety
    /// The arguments must be those of a running hook, and the result must not outlive it.
    pub(super) unsafe fn new(
        handle: sys::spank_t,
        argc: c_int,
        argv: *mut *mut c_char,
    ) -> Option<Self> {
        Some(Self { table: table()?, handle, words: (argc, argv) })
    }

    fn words(&self) -> impl Iterator<Item = String> {
        let (argc, argv) = self.words;
        // SAFETY: `argv` holds `argc` strings for as long as the hook runs.
        (0..argc as isize).filter_map(move |index| unsafe { text(*argv.offset(index)) })
    }

    pub fn context(&self) -> Context {
        // SAFETY: it takes nothing and returns a number.
        match unsafe { self.table.spank_context() } {
            sys::S_CTX_LOCAL => Context::Srun,
            sys::S_CTX_ALLOCATOR => Context::Allocator,
            sys::S_CTX_REMOTE => Context::Step,
            sys::S_CTX_SLURMD => Context::Slurmd,
            _ => Context::Other,
        }
    }

    /// The site's settings, and what is wrong with them.
    pub fn config(&self) -> (Config, Vec<String>) {
        let words = self.words().filter(|word| planted_panic(word).is_none());
        let own = file_of((planted_panic as fn(&str) -> Option<&str>) as *const _);
        Config::parse(&own.unwrap_or_default(), words)
    }

    /// Whether plugstack.conf gives a key. It is cheaper than [`Self::config`].
    pub(crate) fn has_key(&self, key: &str) -> bool {
        self.words()
            .any(|word| word.split('=').next().is_some_and(|it| it.eq_ignore_ascii_case(key)))
    }

    /// Panics if plugstack.conf has `panic-in=PLACE`. Only a debug build knows that key: it lets
    /// the tests show what a panic does to a real step.
    pub(crate) fn panic_if_planted(&self, place: &str) {
        debug_assert!(!self.words().any(|word| planted_panic(&word) == Some(place)), "planted");
    }

    pub(crate) fn register_option(&self) {
        let leak = |text: &str| c_string(text).into_raw();
        let option = Box::leak(Box::new(sys::spank_option {
            name: leak(OPTION),
            arginfo: leak("key=value:..."),
            usage: leak("With --gpu-bind=none, the same as --gpu-bind=topo:key=value:..."),
            has_arg: 2,
            val: 0,
            cb: Some(exports::on_option),
        }));
        // SAFETY: the handle is valid, and the option and its strings are never freed.
        unsafe { self.table.spank_option_register(self.handle, option) };
    }

    /// An item that is 32 bits wide.
    fn item(&self, item: sys::spank_item_t) -> Option<u32> {
        let mut value = 0u32;
        // SAFETY: each caller names an item for which Slurm writes one 32-bit number.
        let status = unsafe { (self.table.spank_get_item)(self.handle, item, &raw mut value) };
        (status == 0).then_some(value)
    }

    /// In a het job, that of this component.
    pub(crate) fn job_id(&self) -> Option<u32> {
        self.item(sys::S_JOB_ID)
    }

    /// The job's user.
    pub(crate) fn user(&self) -> Option<u32> {
        self.item(sys::S_JOB_UID)
    }

    /// The step's number, if `srun` started it.
    pub(crate) fn srun_step(&self) -> Option<u32> {
        self.item(sys::S_JOB_STEPID).filter(|step| *step < FIRST_SPECIAL_STEP)
    }

    /// How many nodes this het component has.
    pub fn nodes(&self) -> Option<u32> {
        self.item(sys::S_JOB_NNODES)
    }

    /// This node's number in its het component.
    pub(crate) fn node_id(&self) -> Option<u32> {
        self.item(sys::S_JOB_NODEID)
    }

    /// The step's cores on this node, by Slurm's own numbers.
    pub(crate) fn step_cores(&self) -> Option<String> {
        let (item, mut list) = (sys::S_STEP_ALLOC_CORES, std::ptr::null::<c_char>());
        // SAFETY: this item writes a pointer to a string that Slurm keeps, or null.
        unsafe {
            (self.table.spank_get_item)(self.handle, item, &raw mut list);
            text(list)
        }
    }

    /// The program that the tasks will run, and its arguments.
    pub fn command(&self) -> Vec<String> {
        let (mut argc, mut argv) = (0 as c_int, std::ptr::null::<*const c_char>());
        // SAFETY: this item writes a count, and a pointer to so many strings.
        unsafe {
            (self.table.spank_get_item)(self.handle, sys::S_JOB_ARGV, &raw mut argc, &raw mut argv);
            let count = if argv.is_null() { 0 } else { argc.max(0) as usize };
            (0..count).map_while(|at| text(*argv.add(at))).collect()
        }
    }

    /// The tasks of this het component on all nodes.
    pub(crate) fn component_tasks(&self) -> Option<u32> {
        self.item(sys::S_JOB_TOTAL_TASK_COUNT)
    }

    pub(crate) fn local_tasks(&self) -> Option<u32> {
        self.item(sys::S_JOB_LOCAL_TASK_COUNT)
    }

    /// The local rank of the task that this call is about.
    pub fn local_rank(&self) -> Option<u32> {
        self.item(sys::S_TASK_ID)
    }

    pub(crate) fn task_pid(&self) -> Option<libc::pid_t> {
        self.item(sys::S_TASK_PID).map(u32::cast_signed)
    }

    /// The rank of a local task, counted within its het component.
    pub(crate) fn component_rank(&self, local: u32) -> Option<u32> {
        let (item, mut rank) = (sys::S_JOB_LOCAL_TO_GLOBAL_ID, 0u32);
        // SAFETY: this item takes a `uint32_t` and a pointer to one.
        let status =
            unsafe { (self.table.spank_get_item)(self.handle, item, local, &raw mut rank) };
        (status == 0).then_some(rank)
    }

    /// A variable of the step or task.
    pub fn var(&self, name: &str) -> Option<String> {
        let name = c_string(name);
        [256, LONGEST_VARIABLE].into_iter().find_map(|size| {
            let mut buffer = vec![0u8; size];
            let start = buffer.as_mut_ptr().cast();
            // SAFETY: Slurm writes at most `size` bytes, the terminator included.
            let status = unsafe {
                self.table.spank_getenv(self.handle, name.as_ptr(), start, size as c_int)
            };
            match status {
                0 => Some(
                    CStr::from_bytes_until_nul(&buffer)
                        .ok()
                        .map(|value| value.to_string_lossy().into()),
                ),
                // The codes' numbers differ between releases; a value cut to fit is told by its length.
                _ if buffer[size - 2] != 0 => None,
                _ => Some(None),
            }
        })?
    }

    pub fn number(&self, name: &str) -> Option<u32> {
        self.var(name)?.parse().ok()
    }

    /// Removes a variable, and gives what it held.
    pub(crate) fn take_var(&self, name: &str) -> Option<String> {
        self.var(name).inspect(|_| self.set_var(name, None))
    }

    /// Sets or unsets a variable of the step or task.
    pub(crate) fn set_var(&self, name: &str, value: Option<&str>) {
        let name = c_string(name);
        // SAFETY: the handle is valid, and Slurm copies the strings.
        unsafe {
            match value.map(c_string) {
                Some(value) => {
                    self.table.spank_setenv(self.handle, name.as_ptr(), value.as_ptr(), 1)
                }
                None => self.table.spank_unsetenv(self.handle, name.as_ptr()),
            }
        };
    }
}

fn planted_panic(word: &str) -> Option<&str> {
    word.strip_prefix("panic-in=").filter(|_| cfg!(debug_assertions))
}
