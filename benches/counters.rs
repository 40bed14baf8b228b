//! Reading counter definitions and packing all of an architecture's metrics.

mod common;
#[path = "../tests/counters/made_up.rs"]
mod made_up;

use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;

use common::{PROGRAM, best, corpus, row_under, section};
use topobind_counters::{Blocks, Library, plan};

const LIMIT: Duration = Duration::from_millis(50);

/// The metrics and the passes, for every basic counter and derived metric.
fn read_and_pack(files: &[PathBuf], arch: &str) -> (usize, usize) {
    let catalog = Library::load(files).unwrap().catalog(arch).unwrap();
    let names: Vec<&str> = catalog.definitions().map(|metric| metric.name.as_str()).collect();
    (names.len(), plan(&catalog, &Blocks::of(&catalog), &names).unwrap().passes.len())
}

fn measure(source: &str, files: &[PathBuf], arch: &str) {
    let (metrics, passes) = read_and_pack(files, arch);
    let case = format!("{source}, {arch}: all {metrics} metrics in {passes} passes");
    row_under(&case, best(20, || read_and_pack(files, arch)), "", LIMIT);

    let mut command = Command::new(PROGRAM);
    command.args(["counters", "--preset", "derived", "--arch", arch, "--defs"]).args(files);
    command.stdout(Stdio::null()).stderr(Stdio::null());
    let time = best(20, || assert!(command.status().unwrap().success()));
    row_under("the same files and the derived metrics, as a command", time, "", LIMIT);
}

fn main() {
    section("Counter passes");
    let directory = tempfile::tempdir().unwrap();
    let file = directory.path().join("metrics.xml");
    std::fs::write(&file, made_up::large_file()).unwrap();
    measure("generated definitions", &[file], "gfx90a");

    let Some(amd) = corpus("counters") else { return };
    let sdk = |file| amd.join("rocprofiler-sdk").join(file);
    for arch in ["gfx90a", "gfx942"] {
        measure("rocprofiler's metrics.xml", &[amd.join("rocprofiler/metrics.xml")], arch);
    }
    measure("the SDK's XML", &["basic_counters.xml", "derived_counters.xml"].map(sdk), "gfx90a");
    measure("the SDK's YAML", &[sdk("counter_defs.yaml")], "gfx90a");
}
