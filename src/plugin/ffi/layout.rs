//! A step's layout, from Slurm's controller.
//!
//! The call is public, but its structures differ between releases, so only known ones are asked.

use std::ffi::{c_char, c_void};

use topobind_node::slurm::hostlist;
use topobind_node::slurm::release::Release;

use super::{c_string, host_symbol, text};

const NO_VAL: u32 = 0xffff_fffe;

/// `slurm_step_id_t`.
#[repr(C)]
struct StepId {
    /// Only from 24.11 on. With 0, the job goes by its number.
    sluid: u64,
    job: u32,
    component: u32,
    step: u32,
}

/// The end of `slurm_step_layout_t`, which no release has changed.
#[repr(C)]
struct Layout {
    node_count: u32,
    node_list: *const c_char,
    plane_size: u16,
    protocol: u16,
    task_counts: *const u16,
    task_count: u32,
    distribution: u32,
    ranks: *const *const u32,
}

/// How many pointer-sized fields come before a [`Layout`].
fn leading_words(release: Release) -> usize {
    match (release.year, release.month) {
        (..=22, _) | (23, 2) => 1,
        (23 | 24, _) => 5,
        _ => 4,
    }
}

pub(crate) struct StepLayout {
    /// Each with its lowest rank.
    pub nodes: Vec<(String, u32)>,
    pub tasks: u32,
}

/// `component` is for a het step within one job. It blocks for as long as the controller takes.
pub(crate) fn of_step(job: u32, step: u32, component: Option<u32>) -> Result<StepLayout, String> {
    type Get = unsafe extern "C" fn(*const c_void) -> *const usize;
    let release = super::release().ok_or("this release of Slurm is unknown")?;
    // SAFETY: it takes a pointer to a step's id and returns one to a layout, in every release.
    let get = unsafe { host_symbol::<Get>(c"slurm_job_step_layout_get") };
    let get = get.ok_or("this build of Slurm cannot be asked for a step's layout")?;
    let id = StepId { sluid: 0, job, component: component.unwrap_or(NO_VAL), step };
    let has_sluid = release >= Release { year: 24, month: 11 };
    let skipped = if has_sluid { 0 } else { std::mem::offset_of!(StepId, job) };

    // SAFETY: the id and the layout are read as this release declares them. Each node has a count,
    // and as many ranks. The layout is left to the end of the process.
    let (nodes, lowest, tasks) = unsafe {
        let start = get((&raw const id).byte_add(skipped).cast());
        if start.is_null() {
            return Err("Slurm's controller gave no layout of the step".to_owned());
        }
        let layout = &*start.add(leading_words(release)).cast::<Layout>();
        let lowest = |node: usize| {
            let tasks = 0..usize::from(*layout.task_counts.add(node));
            tasks.map(|task| *(*layout.ranks.add(node)).add(task)).min()
        };
        let lowest = Vec::from_iter((0..layout.node_count as usize).map(lowest));
        (text(layout.node_list), lowest, layout.task_count)
    };
    let nodes = hostlist::expand(&nodes.unwrap_or_default()).unwrap_or_default();
    let nodes = nodes.into_iter().zip(lowest).filter_map(|(node, lowest)| Some((node, lowest?)));
    Ok(StepLayout { nodes: nodes.collect(), tasks })
}

/// A node's `NodeAddr`, if slurm.conf gives it. The symbols are exported, but are no public interface.
pub(crate) fn address(node: &str) -> Option<String> {
    let release = super::release()?;
    // SAFETY: the address of a global pointer, which is set before a step is made.
    let is_remote =
        unsafe { !host_symbol::<*const *const c_void>(c"working_cluster_rec")?.read().is_null() };
    // Under `--clusters` the table is then still that of the local cluster, which may use the name too.
    if is_remote && release >= (Release { year: 23, month: 11 }) {
        return None;
    }
    type Get = unsafe extern "C" fn(*const c_char) -> *const c_char;
    // SAFETY: in every known release it takes a name, and returns a copy of the address or null.
    unsafe { text(host_symbol::<Get>(c"slurm_conf_get_address")?(c_string(node).as_ptr())) }
}
