//! Asking Slurm's controller about one node, through `scontrol` and never for long.

use std::ffi::OsStr;
use std::path::Path;
use std::time::{Duration, Instant};

pub use super::scontrol::{ControllerError, own_bin_dir};
use super::scontrol::{Scontrol, field};
use super::{hostlist, resources};
use crate::idset::IdSet;
use crate::syntax::quoted;

/// The longest wait for the controller over one matter.
pub const PATIENCE: Duration = Duration::from_secs(5);

/// The way to the controller.
#[derive(Clone, Debug)]
pub struct Controller {
    scontrol: Scontrol,
    node: String,
}

/// Whether a name can only mean one node, and is fit to be part of a file's name.
pub fn is_node_name(name: &str) -> bool {
    let plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
    let starts_well = name.starts_with(|c: char| c.is_ascii_alphanumeric());
    plain && starts_well && name.len() <= 128 && !name.eq_ignore_ascii_case("ALL")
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
        Ok(Self { scontrol: Scontrol::find(slurm_conf, path)?, node: node.to_owned() })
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
        let text = self.scontrol.ask(&["--details", "show", "node", &self.node], until)?;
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
        let text = self.scontrol.ask(&["--details", "show", "job", &job.to_string()], until)?;
        let unclear = || ControllerError("scontrol does not show them beyond doubt".to_owned());
        gpus_of_job(&text, &self.node, known).ok_or_else(unclear)
    }

    /// The same of every node of the cluster, by name.
    pub fn all_nodes(&self, until: Instant) -> Result<Vec<(String, NodeStatus)>, ControllerError> {
        let text = self.scontrol.ask(&["--all", "show", "nodes"], until)?;
        let node =
            |text: &str| Some((field(text, "NodeName")?.to_owned(), NodeStatus::parse(text)?));
        let nodes: Vec<_> = text.split("\n\n").filter_map(node).collect();
        let is_whole = nodes.iter().any(|(name, _)| *name == self.node) && text.ends_with("\n\n");
        is_whole.then_some(nodes).ok_or(ControllerError("scontrol does not show all nodes".into()))
    }

    /// Adds to a job's `AdminComment`, which its user can read and not change.
    pub fn comment(&self, job: u32, text: &str, until: Instant) -> Result<(), ControllerError> {
        // Among the lines of `scontrol show job`, a user could forge this one.
        let asked = [
            "--noheader",
            "--states=all",
            &format!("--jobs={job}"),
            "--array",
            "--Format=jobid:12,jobarrayid:24,admin_comment:65000",
        ];
        let shown = self.scontrol.squeue().ask(&asked, until)?;
        // One task has the number of its whole array, and is told apart by a name such as 7_3.
        let own = shown.lines().find_map(|line| line.strip_prefix(&format!("{job} ")));
        let own = own.ok_or(ControllerError("squeue does not show the job".into()))?.trim();
        let (job, known) = own.split_once(' ').unwrap_or((own, ""));
        let known = Some(known.trim()).filter(|known| !["", "(null)"].contains(known));
        let comment = Vec::from_iter(known.into_iter().chain([text])).join("; ");
        self.scontrol
            .ask(&["update", &format!("JobId={job}"), &format!("AdminComment={comment}")], until)
            .map(drop)
    }

    pub fn update(&self, settings: &[&str], until: Instant) -> Result<(), ControllerError> {
        let name = format!("NodeName={}", self.node);
        self.scontrol.ask(&[&["update", &name], settings].concat(), until).map(drop)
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
