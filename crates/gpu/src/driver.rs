//! The boundary to the GPU vendors' libraries and libibverbs, loaded at run time, and to raw host memory.
//!
//! Only the command uses these: no GPU library is ever loaded into a Slurm process.
#![allow(unsafe_code)]

pub mod gpu;
pub mod host;
pub mod nvml;
pub mod pmix;
pub mod rsmi;
pub mod verbs;
