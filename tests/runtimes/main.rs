//! Which GPU is which, as AMD's real runtime has it.

use topobind_testkit::{cluster, common, rocm, sysfs};

mod lists;
mod node;
mod steps;
