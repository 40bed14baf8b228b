//! What a site meets: the demo, the built library, `doctor`, and the manual's commands.

use topobind_testkit::{cluster, common, nvml, sysfs};

mod demo;
mod doctor;
mod isolation;
mod library;
mod manual;

use std::path::PathBuf;

use common::output;

/// The library as `make` builds it from this tree.
fn release_library() -> PathBuf {
    common::built("libtopobind.so")
}
