//! The health check of the job's GPUs on this node.

use std::io::{self, Read};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::thread;

use topobind_node::sys::child;
use topobind_node::verdict::{Summary, Verdict, one_line};

use crate::preflight::messages::TEXT_LIMIT;

/// A check that may still run. Dropping it ends it.
pub(super) struct Check(Child);

impl Check {
    /// `done` hears the verdict and its reason, or `None` if the job has no GPU here.
    pub(super) fn start(
        program: &Path,
        done: impl Fn(Option<(Verdict, String)>) + Copy + Send + 'static,
    ) -> Option<Self> {
        if std::env::var_os("SLURM_STEP_GPUS").is_none() {
            done(None);
            return None;
        }
        let untested = move |cause: &dyn std::fmt::Display| {
            done(Some((Verdict::Untested, one_line(&cause.to_string(), TEXT_LIMIT))))
        };
        let start = || -> io::Result<Self> {
            let mut command = Command::new(program);
            command
                .args(["check", "--json", "--site-if-any"])
                .stdin(Stdio::null())
                .stderr(Stdio::null());
            let mut check = Self(command.stdout(Stdio::piped()).spawn()?);
            let mut output = check.0.stdout.take().expect("it is piped");
            thread::Builder::new().spawn(move || {
                let mut text = String::new();
                output.read_to_string(&mut text).ok();
                match serde_json::from_str::<Summary>(&text) {
                    Ok(summary) => {
                        done(Some((summary.verdict, one_line(&summary.reason, TEXT_LIMIT))))
                    }
                    Err(_) => untested(&"it gave no report; run topobind check there"),
                }
            })?;
            Ok(check)
        };
        start().inspect_err(|error| untested(error)).ok()
    }
}

impl Drop for Check {
    fn drop(&mut self) {
        child::kill(&mut self.0);
    }
}
