//! What the controller lays a step out by: the job's share of each node, the steps that already
//! run, and the cluster's way of selecting.

use std::time::Instant;

use super::scontrol::{ControllerError, Scontrol, field};
use super::{hostlist, resources};
use crate::idset::IdSet;
use crate::sys::child::Outcome;

/// What a job holds on one node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Share {
    pub node: String,
    pub cpus: usize,
    pub gpus: usize,
    /// In MiB.
    pub memory: u64,
}

/// A running job.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Job {
    /// In the order of Slurm's table of nodes, which need not be that of their names.
    pub shares: Vec<Share>,
}

impl Job {
    pub fn ask(scontrol: &Scontrol, id: &str, until: Instant) -> Result<Self, ControllerError> {
        let text = scontrol.ask(&["--details", "show", "job", id], until)?;
        let unclear = || ControllerError("scontrol does not show the job's nodes".to_owned());
        Self::parse(&text, id).ok_or_else(unclear)
    }

    /// The text may also hold the other jobs of an array or a het job.
    fn parse(text: &str, id: &str) -> Option<Self> {
        let record = text.split("\n\n").find(|record| field(record, "JobId") == Some(id))?;
        let mut shares = Vec::new();
        for line in record.lines().map(str::trim_start).filter(|line| line.starts_with("Nodes=")) {
            let cpus = field(line, "CPU_IDs")?.parse::<IdSet>().ok()?.len();
            let gpus = resources::gpu_count(field(line, "GRES")?);
            let memory = field(line, "Mem")?.parse().ok()?;
            let nodes = hostlist::expand(field(line, "Nodes")?).ok()?;
            shares.extend(nodes.into_iter().map(|node| Share { node, cpus, gpus, memory }));
        }
        Some(Self { shares })
    }
}

/// The nodes on which `srun` has steps of a job running.
pub fn nodes_with_steps(
    scontrol: &Scontrol,
    id: &str,
    until: Instant,
) -> Result<Vec<String>, ControllerError> {
    let is_answer = |it: &Outcome| it.succeeded() || it.stdout.ends_with(b" not found\n");
    let text = scontrol.ask_if(&["--oneliner", "show", "step", id], until, is_answer)?;
    // The others, such as `batch` and `extern`, take nothing from a new step.
    let is_numbered = |line: &&str| {
        let number = field(line, "StepId").and_then(|step| step.rsplit_once('.'));
        number.is_some_and(|(_, step)| step.starts_with(|c: char| c.is_ascii_digit()))
    };
    let lists = text.lines().filter(is_numbered).filter_map(|line| field(line, "NodeList"));
    Ok(lists.flat_map(hostlist::expand).flatten().collect())
}

/// `SelectType` and `SelectTypeParameters`.
#[derive(Clone, Copy, Debug)]
pub struct Selection {
    /// Whether a step fills one node after another.
    pub packs_nodes: bool,
    /// Whether it follows the switches, in a release that can.
    pub follows_switches: bool,
}

impl Selection {
    pub fn ask(scontrol: &Scontrol, until: Instant) -> Result<Self, ControllerError> {
        let text = scontrol.ask(&["show", "config"], until)?.to_ascii_lowercase();
        let has = |key: &str, item: &str| {
            let mut pairs = text.lines().filter_map(|line| line.split_once('='));
            pairs.any(|(name, value)| name.trim() == key && value.contains(item))
        };
        Ok(Self {
            packs_nodes: has("selecttypeparameters", "cr_pack_nodes"),
            follows_switches: has("selecttype", "cons_tres")
                && !has("selecttypeparameters", "cr_no_dist_topo_block"),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_of_an_array_has_its_own_shares() {
        let text = "JobId=8 ArrayJobId=7\n   Partition=a X=1\n     Nodes=n9 CPU_IDs=0 Mem=0 GRES=\n\n\
            JobId=7 ArrayJobId=7\n   Partition=b X=1\n   NumNodes=3\n\
            \x20    Nodes=n[3-4] CPU_IDs=0-3,8 Mem=512 GRES=gpu:a:1(IDX:0),gpu:b:2(IDX:1,3)\n\
            \x20    Nodes=m1 CPU_IDs=2 Mem=0 GRES=\n\n";
        let share =
            |node: &str, cpus, gpus, memory| Share { node: node.into(), cpus, gpus, memory };
        let shares = vec![share("n3", 5, 3, 512), share("n4", 5, 3, 512), share("m1", 1, 0, 0)];
        assert_eq!(Job::parse(text, "7"), Some(Job { shares }));
        assert_eq!(Job::parse(text, "9"), None);
    }
}
