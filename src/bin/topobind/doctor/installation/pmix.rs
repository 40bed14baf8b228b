//! Whether the plugin will publish locality to the PMIx library that Slurm loads.

use std::path::{Path, PathBuf};
use std::time::Duration;

use topobind::config::{Config, PmixMode};
use topobind_node::slurm::conf::SlurmConf;
use topobind_node::slurm::pmix::{self, OLDEST};
use topobind_node::sys::child;

use super::{Findings, Topic};

const PATIENCE: Duration = Duration::from_secs(10);
const LIBRARY: &str = "libpmix.so.2";

pub(super) fn examine(conf: &SlurmConf, config: &Config, findings: &mut Findings) {
    if config.pmix == PmixMode::Off {
        return;
    }
    let Some(plugin) = conf.find_plugin(Path::new("mpi_pmix.so")) else { return };
    let library = library_of(&plugin);
    let option = format!("--pmix-library={}", library.display());
    let version = match child::ask(&config.program, &["doctor", &option], PATIENCE) {
        Ok(version) => version,
        Err(cause) if library.is_absolute() => {
            let message = format!("no locality is published to {}: {cause}", library.display());
            return findings.warn(Topic::Pmix, message, "mend that library, or set pmix=off");
        }
        // Without the library Slurm itself has no --mpi=pmix.
        Err(_) => return,
    };
    let version = String::from_utf8_lossy(&version);
    let release = pmix::release(&version);
    if pmix::takes_locality(release) {
        findings.ok(Topic::Pmix, format!("locality is published to PMIx {release}"));
    } else {
        findings.warn(
            Topic::Pmix,
            format!("no locality is published to PMIx {release}, which is older than {OLDEST}"),
            "build Slurm with a newer PMIx, or set pmix=off",
        );
    }
}

/// Slurm's plugin has the library's directory compiled in, unless it leaves it to the dynamic linker.
fn library_of(plugin: &Path) -> PathBuf {
    let bytes = std::fs::read(plugin).unwrap_or_default();
    let texts = bytes.split(|byte| *byte == 0).filter_map(|text| str::from_utf8(text).ok());
    let mut files =
        texts.filter(|text| text.starts_with('/')).map(|dir| Path::new(dir).join(LIBRARY));
    files.find(|file| file.is_file()).unwrap_or(LIBRARY.into())
}
