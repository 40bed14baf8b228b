//! The node on which a Slurm step's rank 0 runs, and the order in which the others follow.
//!
//! It is the step's first node, unless the step is heterogeneous, has an arbitrary layout or follows
//! the switches. No variable tells it then, so the other nodes' ranks ask the controller.

use std::collections::HashSet;
use std::process::{Command, Stdio};
use std::time::Duration;

use topobind_node::slurm::conf::SlurmConf;
use topobind_node::slurm::hostlist;
use topobind_node::slurm::release::Release;
use topobind_node::sys::child;
use topobind_node::topology::visibility::own_variable;

use crate::launcher::{self, Place};

/// Twice Slurm's usual `MessageTimeout`.
const DEADLINE: Duration = Duration::from_secs(20);
/// So few ranks can all ask the controller, whether or not they need to.
const FEW_NODES: usize = 16;
const FIRST_TO_FOLLOW_SWITCHES: Release = Release { year: 26, month: 5 };

/// The step's nodes by their lowest ranks, at least up to this one. Unless the caller `needs_first`,
/// a large step spares the controller, and may then get none.
pub fn order(place: &Place, needs_first: bool) -> Option<Vec<String>> {
    let nodes = hostlist::expand(&own_variable("SLURM_STEP_NODELIST")?).ok()?;
    let (first, is_large) = (nodes.first()?.clone(), nodes.len() > FEW_NODES);
    let is_arbitrary =
        own_variable("SLURM_DISTRIBUTION").is_some_and(|it| it.starts_with("arbitrary"));
    let is_plain = !is_arbitrary && !is_het() && !follows_switches();
    if launcher::slurm_ranks().contains(&0) {
        let own = launcher::node_name();
        if is_plain && is_large && needs_first && own != first {
            super::warn_once(
                place,
                &format!("the other nodes take rank 0 to run on {first}; set MASTER_ADDR"),
            );
        }
        return Some(vec![own]);
    }
    let ask_if_small = || if is_large { None } else { ask(&nodes).ok() };
    if is_plain {
        // No variable marks a het step within an ordinary job.
        return Some(ask_if_small().unwrap_or(nodes));
    } else if !needs_first {
        return ask_if_small();
    }
    Some(ask(&nodes).unwrap_or_else(|cause| {
        let text = format!("rank 0 is taken to run on {first}; if not, set MASTER_ADDR: {cause}");
        super::warn_once(place, &text);
        nodes
    }))
}

/// Whether the step may have several components.
fn is_het() -> bool {
    own_variable("SLURM_HET_SIZE").is_some() || of_group("SLURM_JOB_ID", 0).is_some()
}

fn of_group(name: &str, group: u32) -> Option<String> {
    ["HET", "PACK"]
        .into_iter()
        .find_map(|kind| own_variable(&format!("{name}_{kind}_GROUP_{group}")))
}

fn follows_switches() -> bool {
    let has_yaml = SlurmConf::find().is_some_and(|it| it.with_file_name("topology.yaml").exists());
    let has_switches = own_variable("SLURM_TOPOLOGY_ADDR_PATTERN").is_some_and(|it| it != "node");
    let release = || Release::of_version(&sattach(&["--version"]).ok()?);
    (has_yaml || has_switches) && release() >= Some(FIRST_TO_FOLLOW_SWITCHES)
}

fn ask(nodes: &[String]) -> Result<Vec<String>, String> {
    // Each node has a line such as `Node 1 (n3), 2 task(s): 0 2`.
    let read = |line: &str| {
        let (node, tasks) = line.trim_start().strip_prefix("Node ")?.split_once("), ")?;
        let ranks = tasks.split_once(':')?.1.split_whitespace().filter_map(|it| it.parse().ok());
        Some((node.split_once('(')?.1.to_owned(), Vec::<usize>::from_iter(ranks)))
    };
    // The components of a het step follow each other, and each counts its ranks from 0.
    let (mut order, mut component, mut seen) = (Vec::new(), 0, HashSet::new());
    for step in components(nodes).ok_or("the step has no number")? {
        for (node, ranks) in sattach(&["--layout", &step])?.lines().filter_map(read) {
            if ranks.iter().any(|rank| seen.contains(rank)) {
                (component, seen) = (component + 1, HashSet::new());
            }
            order.extend(ranks.iter().min().map(|lowest| (component, *lowest, node)));
            seen.extend(ranks);
        }
        (component, seen) = (component + 1, HashSet::new());
    }
    order.sort();
    let order = Vec::from_iter(order.into_iter().map(|(.., node)| node));
    let is_whole = order.len() == nodes.len() && nodes.contains(&order[0]);
    if is_whole { Ok(order) } else { Err("sattach does not show the step's nodes".to_owned()) }
}

/// Slurm's name for the step. In a het job each component is a job of its own, and has a name.
fn components(nodes: &[String]) -> Option<Vec<String>> {
    let (job, step) = (own_variable("SLURM_JOB_ID")?, own_variable("SLURM_STEP_ID")?);
    let jobs = (0..).map_while(|group| {
        Some((of_group("SLURM_JOB_ID", group)?, of_group("SLURM_JOB_NODELIST", group)?))
    });
    let jobs: Vec<(String, String)> = jobs.collect();
    if jobs.iter().all(|(id, _)| *id == job) {
        return Some(vec![format!("{job}.{step}")]);
    }
    let is_in_step = |list: &str| {
        hostlist::expand(list).is_ok_and(|own| own.iter().any(|it| nodes.contains(it)))
    };
    Some(
        jobs.iter()
            .filter(|(_, list)| is_in_step(list))
            .map(|it| format!("{}.{step}", it.0))
            .collect(),
    )
}

fn sattach(arguments: &[&str]) -> Result<String, String> {
    match child::run(Command::new("sattach").args(arguments).stdin(Stdio::null()), DEADLINE) {
        Ok(outcome) if outcome.succeeded() => Ok(String::from_utf8_lossy(&outcome.stdout).into()),
        Ok(outcome) => Err(format!("sattach {}", outcome.describe())),
        Err(error) => Err(format!("cannot start sattach: {error}")),
    }
}
