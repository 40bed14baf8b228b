//! Slurm's configuration, read as its daemons read it: `slurm.conf` and the files beside it.

mod file;
mod gres;
mod lists;
mod node;
mod prolog;

use std::io;
use std::path::{Path, PathBuf};

pub use file::ConfFile;
pub use gres::{GresGpus, GresIndex};
pub use node::NodeLine;
pub use prolog::PrologLimit;

use crate::syntax::SyntaxError;

/// Why the configuration could not be read.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read {}: {cause}", path.display())]
    Read { path: PathBuf, cause: io::Error },
    #[error("{}, line {}: {}", path.display(), cause.line(), cause.message())]
    Syntax { path: PathBuf, cause: SyntaxError },
    #[error("{0}")]
    Value(String),
}

/// A cluster's configuration.
#[derive(Debug)]
pub struct SlurmConf {
    path: PathBuf,
    main: ConfFile,
}

impl SlurmConf {
    /// Where Slurm's own commands would look: `SLURM_CONF`, the usual file, or the copy that a
    /// slurmd without one fetched from the controller.
    pub fn find() -> Option<PathBuf> {
        let named = std::env::var_os("SLURM_CONF").filter(|path| !path.is_empty());
        let usual = ["/etc/slurm/slurm.conf", "/run/slurm/conf/slurm.conf"];
        let found = || usual.into_iter().map(PathBuf::from).find(|path| path.exists());
        named.map(PathBuf::from).or_else(found)
    }

    /// Reads a `slurm.conf` with all that it includes.
    pub fn load(path: &Path) -> Result<Self, Error> {
        Ok(Self { path: path.to_owned(), main: ConfFile::load(path)? })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The value of a cluster-wide key.
    pub fn get(&self, key: &str) -> Option<&str> {
        self.main.get(key)
    }

    /// Whether a key's comma-separated list holds an item, as `PrologFlags` may hold `Alloc`.
    pub fn lists(&self, key: &str, item: &str) -> bool {
        self.get(key).is_some_and(|list| list.split(',').any(|x| x.eq_ignore_ascii_case(item)))
    }

    /// Whether jobs run in a device cgroup.
    pub fn constrains_devices(&self) -> Result<bool, Error> {
        self.constrains("ConstrainDevices")
    }

    /// The MiB that a node's `MemSpecLimit` leaves slurmd and its children, if a cgroup enforces it.
    pub fn slurmd_memory(&self, node: &str) -> Option<u64> {
        let limit = self.node(node).ok()??.number("MemSpecLimit").filter(|limit| *limit > 0)?;
        let keys = ["ConstrainRAMSpace", "ConstrainSwapSpace"];
        keys.iter().any(|key| self.constrains(key).unwrap_or(false)).then_some(limit.into())
    }

    fn constrains(&self, key: &str) -> Result<bool, Error> {
        if !self.lists("TaskPlugin", "task/cgroup") && !self.lists("TaskPlugin", "cgroup") {
            return Ok(false);
        }
        let yes = |value: &str| ["yes", "up", "true", "1"].contains(&&*value.to_ascii_lowercase());
        Ok(self.beside("cgroup.conf")?.get(key).is_some_and(yes))
    }

    /// What Slurm is told about one node's GPUs.
    pub fn gpus(&self, node: &str) -> Result<GresGpus, Error> {
        GresGpus::of(node, &self.main, &self.beside("gres.conf")?)
    }

    /// Whether a node can join without a line of its own, as with `slurmd -Z`.
    pub fn allows_dynamic_nodes(&self) -> bool {
        self.get("MaxNodeCount").is_some()
    }

    /// [`Self::gpus`] for a node that has no line, from the `Gres=` that the controller shows.
    pub fn gpus_of_dynamic(&self, node: &str, declared: &str) -> Result<GresGpus, Error> {
        GresGpus::of_dynamic(node, declared, &self.beside("gres.conf")?)
    }

    pub fn node(&self, name: &str) -> Result<Option<NodeLine<'_>>, Error> {
        NodeLine::find(name, &self.main, &mut lists::Lists::new())
    }

    /// The patterns of the `Include` lines that Slurm skips, in slurm.conf and the files beside it.
    pub fn skipped_includes(&self) -> Vec<PathBuf> {
        let others = ["gres.conf", "cgroup.conf"].map(|name| self.beside(name).unwrap_or_default());
        [&self.main].into_iter().chain(&others).flat_map(ConfFile::skipped).cloned().collect()
    }

    /// The file of that name among Slurm's plugins.
    #[cfg(feature = "cli")]
    pub fn find_plugin(&self, name: &Path) -> Option<PathBuf> {
        let usual = "/usr/lib/*/slurm-wlm:/usr/lib64/slurm:/usr/local/lib/slurm";
        let patterns = self.get("PluginDir").unwrap_or(usual).split(':');
        let dirs = patterns.flat_map(|pattern| glob::glob(pattern).into_iter().flatten().flatten());
        dirs.map(|dir| dir.join(name)).find(|path| path.is_file())
    }

    /// Whether Slurm has a plugin of its own. `None` if its plugins are not found at all.
    #[cfg(feature = "cli")]
    pub fn has_plugin(&self, name: &str) -> Option<bool> {
        Some(self.find_plugin(Path::new("gres_gpu.so"))?.with_file_name(name).is_file())
    }

    /// The directory in which a node's slurmd keeps a socket for each running step.
    pub fn spool_dir(&self, node: &str, host: &str) -> PathBuf {
        let pattern = self.get("SlurmdSpoolDir").unwrap_or("/var/spool/slurmd");
        pattern.replace("%n", node).replace("%h", host).into()
    }

    /// A file in the same directory. Slurm needs none of them, so an absent one is empty.
    fn beside(&self, name: &str) -> Result<ConfFile, Error> {
        let path = self.path.with_file_name(name);
        if path.try_exists().unwrap_or(true) {
            ConfFile::load(&path)
        } else {
            Ok(ConfFile::default())
        }
    }
}
