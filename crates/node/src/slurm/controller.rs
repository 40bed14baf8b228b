//! Asking Slurm's controller about one node, through `scontrol` and never for long.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::{hostlist, resources};
use crate::idset::IdSet;
use crate::syntax::quoted;
use crate::sys::child;

/// The longest wait for the controller over one matter.
pub const PATIENCE: Duration = Duration::from_secs(5);

/// Why the controller gave no answer.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct ControllerError(String);

/// The way to the controller.
#[derive(Clone, Debug)]
pub struct Controller {
    scontrol: PathBuf,
    slurm_conf: Option<PathBuf>,
    node: String,
}

/// Whether a name can only mean one node, and is fit to be part of a file's name.
pub fn is_node_name(name: &str) -> bool {
    let plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
    let starts_well = name.starts_with(|c: char| c.is_ascii_alphanumeric());
    plain && starts_well && name.len() <= 128 && !name.eq_ignore_ascii_case("ALL")
}

/// The `bin` of the running program's prefix. In a prolog that is Slurm's.
pub fn own_bin_dir() -> Option<PathBuf> {
    Some(std::env::current_exe().ok()?.ancestors().nth(2)?.join("bin"))
}

impl Controller {
    /// Finds `scontrol` on the search path given, else beside the running program, which in a
    /// prolog is Slurm's own, else in the system's directories.
    pub fn new(
        node: &str,
        slurm_conf: Option<&Path>,
        path: &OsStr,
    ) -> Result<Self, ControllerError> {
        if !is_node_name(node) {
            return Err(ControllerError(format!("{} is not a node's name", quoted(node))));
        }
        let system = ["/usr/local/bin", "/usr/bin"].map(PathBuf::from);
        let dirs = std::env::split_paths(path).chain(own_bin_dir()).chain(system);
        let mut files = dirs.filter(|dir| dir.is_absolute()).map(|dir| dir.join("scontrol"));
        let missing = || ControllerError("scontrol is not on the PATH".to_owned());
        Ok(Self {
            scontrol: files.find(|file| file.is_file()).ok_or_else(missing)?,
            slurm_conf: slurm_conf.and_then(|path| std::path::absolute(path).ok()),
            node: node.to_owned(),
        })
    }

    /// The same with this process's `PATH`.
    pub fn on_path(node: &str, slurm_conf: Option<&Path>) -> Result<Self, ControllerError> {
        Self::new(node, slurm_conf, &std::env::var_os("PATH").unwrap_or_default())
    }

    pub fn node(&self) -> &str {
        &self.node
    }

    /// What the controller knows of the node now.
    pub fn status(&self, until: Instant) -> Result<NodeStatus, ControllerError> {
        let text = self.scontrol(&["--details", "show", "node", &self.node], until)?;
        let unknown = || ControllerError(format!("scontrol shows no state for {}", self.node));
        NodeStatus::parse(&text).ok_or_else(unknown)
    }

    /// The GRES indices of a job's GPUs on the node, among which are the `known` ones.
    pub fn job_gpus(
        &self,
        job: u32,
        known: &IdSet,
        until: Instant,
    ) -> Result<IdSet, ControllerError> {
        let text = self.scontrol(&["--details", "show", "job", &job.to_string()], until)?;
        let unclear = || ControllerError("scontrol does not show them beyond doubt".to_owned());
        gpus_of_job(&text, &self.node, known).ok_or_else(unclear)
    }

    pub fn update(&self, settings: &[&str], until: Instant) -> Result<(), ControllerError> {
        let name = format!("NodeName={}", self.node);
        self.scontrol(&[&["update", &name], settings].concat(), until).map(drop)
    }

    fn scontrol(&self, args: &[&str], until: Instant) -> Result<String, ControllerError> {
        let mut command = child::clean_command(&self.scontrol);
        command.args(args).envs(self.slurm_conf.iter().map(|path| ("SLURM_CONF", path)));
        match child::run(&mut command, until.saturating_duration_since(Instant::now())) {
            Ok(outcome) if outcome.succeeded() => {
                Ok(String::from_utf8_lossy(&outcome.stdout).into())
            }
            Ok(outcome) => Err(ControllerError(format!("scontrol {}", outcome.describe()))),
            Err(error) => Err(ControllerError(format!("cannot start scontrol: {error}"))),
        }
    }
}

/// A node as `scontrol --details show node` prints it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NodeStatus {
    /// Its state and flags, such as `IDLE` and `DRAIN`.
    pub state: Vec<String>,
    pub reason: Option<String>,
    /// Its `Gres=`.
    pub gres: String,
    /// How many GPUs Slurm hands out there.
    pub gpu_count: usize,
    /// The GRES indices of the GPUs that jobs hold. `None` if Slurm does not say which they are.
    pub gpus_in_use: Option<IdSet>,
}

impl NodeStatus {
    /// `None` if the text shows no node.
    pub fn parse(text: &str) -> Option<Self> {
        let field = |name: &str| text.lines().find_map(|line| line.trim_start().strip_prefix(name));
        let state = field("State=")?.split_whitespace().next()?.split('+');
        let gres = field("Gres=").unwrap_or_default();
        Some(Self {
            state: state.map(|flag| flag.trim_end_matches('*').to_owned()).collect(),
            reason: reason(text),
            gres: gres.to_owned(),
            gpu_count: resources::gpu_count(gres),
            gpus_in_use: field("GresUsed=").and_then(resources::gpu_indices),
        })
    }

    pub fn is(&self, state: &str) -> bool {
        self.state.iter().any(|flag| flag == state)
    }
}

/// The first line of a reason ends in `[user@time]`, and further ones stand under its text.
fn reason(text: &str) -> Option<String> {
    let mut lines = text.lines().skip_while(|line| !line.trim_start().starts_with("Reason="));
    let first = lines.next()?.trim_start().strip_prefix("Reason=")?;
    let stamped = first.rsplit_once(" [").filter(|(_, by)| by.ends_with(']') && by.contains('@'));
    let first = stamped.map_or(first, |(text, _)| text);
    let further = lines.map_while(|line| line.strip_prefix("          "));
    Some(std::iter::once(first).chain(further).collect::<Vec<_>>().join("\n"))
}

/// The GRES indices of a job's GPUs on a node, from what `scontrol --details show job` prints.
///
/// Other lines than the job's own may name the node: those of its het job or array, and any that its
/// user has put into its name or comment. The job's own is always there and holds the `known` GPUs, so
/// a line is believed only if no other gives another such answer.
pub fn gpus_of_job(text: &str, node: &str, known: &IdSet) -> Option<IdSet> {
    let mut answers = Vec::new();
    for line in text.lines() {
        let Some(line) = line.trim_start().strip_prefix("Nodes=") else { continue };
        let (nodes, rest) = line.split_once(' ')?;
        if hostlist::expand(nodes).ok()?.iter().any(|name| name == node) {
            let held = rest.split_once("GRES=")?.1;
            // Slurm shows no index for a shard, but a job that has one has no other GPU.
            let is_shard = !known.is_empty() && resources::parse(held).any(|x| x.is_share_of_gpu());
            answers.push(if is_shard { known.clone() } else { resources::gpu_indices(held)? });
        }
    }
    answers.retain(|answer| known.is_subset(answer));
    answers.dedup();
    <[IdSet; 1]>::try_from(answers).ok().map(|[only]| only)
}
