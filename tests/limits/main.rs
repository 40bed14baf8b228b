//! Bad input to every parser: damaged, oversized, or full of markup.
#![cfg(all(feature = "cli", feature = "spank"))]

#[path = "../../fuzz/checks/mod.rs"]
mod checks;
use topobind_testkit::{common, nvml, sysfs};
#[path = "../topology/samples.rs"]
mod samples;

mod cases;
mod markup;
mod mutations;
mod outputs;
mod refusals;
