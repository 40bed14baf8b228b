//! What has become of the place that topobind gave a process, and who has changed it.

use topobind::assignment::{containers, leftovers};
use topobind_node::idset::IdSet;
use topobind_node::topology::visibility::{self, own_variable};

use super::{Report, named};
use crate::launcher::{self, Place, Process, SLURM};

/// A kind of problem, and its text.
pub type Change = (&'static str, String);

const GPUS: &str = "TOPOBIND_GPUS";
const CURE: &str = "pass in the variables that TOPOBIND_VARIABLES names, or else the launcher's";

/// Whether topobind placed the launcher, such as torchrun, and not this rank of it.
pub fn is_outer_placement(place: Option<&Place>) -> bool {
    let marks = |var: &dyn Fn(&str) -> Option<String>| {
        [GPUS, "TOPOBIND_DEVICES", "TOPOBIND_CPUS", containers::NEEDED].map(var)
    };
    let parent = place.and_then(|place| place.parent.as_ref());
    own_variable(GPUS).is_some()
        && parent.is_some_and(|it| marks(&|name| it.var(name)) == marks(&own_variable))
}

/// Whether the launcher is itself one of several tasks of a Slurm step on this node.
pub fn is_one_of_several(place: &Place) -> bool {
    *place.launcher != SLURM && launcher::slurm_ranks().len() > 1
}

/// Apptainer, SingularityCE, Podman and Charliecloud each leave a variable in theirs.
pub fn in_container() -> bool {
    let signs = ["APPTAINER_CONTAINER", "SINGULARITY_CONTAINER", "CH_RUNNING"];
    signs.into_iter().any(|name| own_variable(name).is_some())
        || own_variable("container").is_some_and(|runtime| runtime == "podman")
}

pub fn find(report: &Report, place: Option<&Place>) -> Vec<Change> {
    if is_outer_placement(place) {
        return Vec::new();
    }
    [lost(report, place).or_else(|| gpus(report)), cpus(report)].into_iter().flatten().collect()
}

/// The variables that the process should have, and lacks.
fn lost(report: &Report, place: Option<&Place>) -> Option<Change> {
    let outside = || Process::ancestors().find_map(|process| process.var(containers::NEEDED));
    let Some(needed) = own_variable(containers::NEEDED).or_else(outside) else {
        // With process ids of its own, a container shows nothing of what it was started with.
        let has_list = visibility::ours_to_set()
            .into_iter()
            .any(|it| visibility::is_list(it) && own_variable(it).is_some());
        let is_bare = in_container() && place.is_none() && !has_list && report.visible.len() > 1;
        let text = format!("no list of GPUs and no rank has reached this container: {CURE}");
        return is_bare.then_some(("container", text));
    };
    let is_lost = |name: &&str| own_variable(name).is_none() && !name.starts_with("TOPOBIND_");
    let names = Vec::from_iter(needed.split(' ').filter(is_lost)).join(", ");
    let text = format!("the container has lost {names}: {CURE}");
    (in_container() && !names.is_empty()).then_some(("container", text))
}

/// A variable in which topobind recorded what it gave.
fn given(name: &str) -> Option<IdSet> {
    own_variable(name)?.parse().ok()
}

fn gpus(report: &Report) -> Option<Change> {
    let given = given(GPUS)?;
    if given == report.gpus.iter().map(|gpu| gpu.0 as u32).collect() {
        return None;
    }
    let untouched = leftovers::vendors(&own_variable);
    let recorded = own_variable(leftovers::RECORD).unwrap_or_default();
    let is_changed = |name: &str| {
        let was_set = recorded.split(' ').any(|pair| pair.split('=').next() == Some(name));
        (was_set || own_variable(name).is_some()) && !untouched.iter().any(|it| it == name)
    };
    let lists = visibility::ours_to_set().into_iter().filter(|name| visibility::is_list(name));
    Some(if !lists.into_iter().any(is_changed) {
        let text = format!(
            "topobind gave {given}, but its list means {} here: other devices are in reach, or the \
             plugin has another topology= than this command's --topology",
            named(&report.gpus)
        );
        ("numbering", text)
    } else if in_container() {
        let text = format!(
            "the list of GPUs has changed on the way into the container since topobind gave {given}: \
             remove any --env or APPTAINERENV_ variable for it"
        );
        ("container", text)
    } else {
        (
            "wrapper",
            format!(
                "a wrapper has changed the list of GPUs since topobind gave {given}: remove it"
            ),
        )
    })
}

fn cpus(report: &Report) -> Option<Change> {
    let given = given("TOPOBIND_CPUS").filter(|given| *given != report.cpus)?;
    Some(match in_container() {
        true => ("container", format!("the container has other CPUs than topobind's {given}")),
        false => (
            "wrapper",
            format!("a wrapper has changed the CPUs since topobind gave {given}: remove it"),
        ),
    })
}
