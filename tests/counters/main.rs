//! `topobind counters`: definitions in every format, and the passes made from them.

mod amd_files;
mod bad_input;
mod commands;
use topobind_testkit::common;
mod formats;
mod made_up;
#[path = "../maps/mutation.rs"]
mod mutation;
mod packing;

use std::path::{Path, PathBuf};
use std::process::Command;

use common::{PROGRAM, Run};
use tempfile::TempDir;

/// A directory of definitions in which to run the command.
struct Site(TempDir);

impl Site {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    /// A site whose `metrics.xml` has ten counters in each block of gfx90a, and these metrics.
    fn with_metrics(metrics: &[(&str, &str)]) -> Self {
        let derived: String =
            metrics.iter().map(|(name, formula)| made_up::derived(name, formula)).collect();
        Self::new()
            .file("metrics.xml", format!("<gfx90a>\n{}{derived}</gfx90a>\n", made_up::counters(10)))
    }

    fn path(&self, file: &str) -> PathBuf {
        self.0.path().join(file)
    }

    fn file(self, name: &str, content: impl AsRef<[u8]>) -> Self {
        std::fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        std::fs::write(self.path(name), content).unwrap();
        self
    }

    /// `topobind counters` with the site as the ROCm installation.
    fn command(&self) -> Command {
        let mut command = counters_in(self.0.path());
        command.env("ROCM_PATH", self.0.path());
        command
    }

    /// Runs it for gfx90a with arguments that blanks separate.
    #[track_caller]
    fn run(&self, args: &str) -> Run {
        Run::of(self.command().args(["--arch", "gfx90a"]).args(args.split_whitespace()), "")
    }
}

fn counters_in(directory: &Path) -> Command {
    let mut command = Command::new(PROGRAM);
    command
        .current_dir(directory)
        .env_remove("ROCP_METRICS")
        .env_remove("ROCPROFILER_METRICS_PATH")
        .arg("counters");
    command
}

/// The metrics of each pass in a JSON result.
fn metrics_by_pass(report: &serde_json::Value) -> Vec<Vec<String>> {
    let passes = report["passes"].as_array().unwrap().iter();
    passes.map(|pass| serde_json::from_value(pass["metrics"].clone()).unwrap()).collect()
}
