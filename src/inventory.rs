//! The running node as the plugin needs it, which the command works out and the plugin stores.

use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use topobind_node::sys::child;
use topobind_node::topology::{GpuIndex, Topology};

/// A node's topology, and how Slurm's GPUs relate to it.
#[derive(Serialize, Deserialize)]
pub struct Inventory {
    pub topology: Topology,
    /// The GPUs that gres.conf leaves out.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unmanaged: Vec<GpuIndex>,
    /// Why the links are only those of the PCI tree.
    #[serde(default)]
    pub fallback: Option<String>,
    /// Whether `unmanaged` could not be worked out, so that it is worth asking again.
    #[serde(default)]
    pub provisional: bool,
}

impl Inventory {
    /// How long the plugin waits for the command. It is below Slurm's default `MessageTimeout` of
    /// 10 s, which a starting step has to beat.
    pub const DEADLINE: Duration = Duration::from_secs(5);

    /// Has the command describe the node that Slurm calls `name`. An error is one line.
    pub fn ask(
        program: &Path,
        sources: &[PathBuf],
        name: Option<&str>,
        slurm_conf: Option<&Path>,
        limit: Duration,
    ) -> Result<Self, String> {
        let mut words = vec!["snapshot".to_owned()];
        words.extend(sources.iter().map(|source| format!("--topology={}", source.display())));
        words.extend(name.map(|name| format!("--name={name}")));
        words.extend(slurm_conf.map(|path| format!("--slurm-conf={}", path.display())));
        let words: Vec<&str> = words.iter().map(String::as_str).collect();
        serde_json::from_slice(&child::ask(program, &words, limit)?)
            .map_err(|error| format!("{} wrote no snapshot: {error}", program.display()))
    }

    /// A node all of whose GPUs are Slurm's. `nvml_fault` is why NVML gave no answer.
    pub fn new(topology: Topology, nvml_fault: Option<&str>) -> Self {
        let fallback = nvml_fault.map(|cause| {
            format!("placing by the PCI tree alone, since NVML gave no answer: {cause}")
        });
        Self { topology, unmanaged: Vec::new(), provisional: false, fallback }
    }
}
