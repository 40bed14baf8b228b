//! Sends `log` to Slurm's log: the terminal in a client, slurmd's log file on a node.

use super::ffi::{self, Context};
use super::guard;

struct Slurm;

impl log::Log for Slurm {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        let level = if record.level() == log::Level::Warn { "warning: " } else { "" };
        ffi::log(record.level(), &format!("topobind: {level}{}", record.args()));
    }

    fn flush(&self) {}
}

pub(super) fn install(context: Context) {
    if log::set_logger(&Slurm).is_ok() {
        guard::silence_panics();
        let client = matches!(context, Context::Srun | Context::Allocator);
        log::set_max_level(if client { log::LevelFilter::Warn } else { log::LevelFilter::Debug });
    }
}
