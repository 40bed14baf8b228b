//! What is known of Slurm outside its processes: its files, host lists, releases and `scontrol`.

pub mod conf;
pub mod controller;
pub mod hostlist;
pub mod job;
#[cfg(feature = "cli")]
pub mod plugstack;
pub mod pmix;
pub mod release;
pub mod resources;
pub mod scontrol;
pub mod switches;
