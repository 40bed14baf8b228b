//! The processes of Slurm's jobs that have a GPU open.

use std::path::Path;

use topobind_node::sys::tree::Entry;
use topobind_node::topology::{PciAddress, live};
use topobind_node::verdict::one_line;

use crate::check::reading::Holder;
use crate::check::run::sysfs::counter;

/// Those of some processes that a job has started.
pub(super) fn of_jobs(root: &Path, pids: impl IntoIterator<Item = u32>) -> Vec<Holder> {
    let holder = |pid: u32| {
        let process = Entry::root(&root).join(&format!("proc/{pid}"));
        let number_in = |file, separators: [char; 2], prefix| {
            let text = process.join(file).read().ok()?;
            text.split(separators).find_map(|part| part.strip_prefix(prefix)?.parse().ok())
        };
        // Slurm may have removed the job's cgroup, or may name it in another way.
        let job = number_in("cgroup", ['/', '\n'], "job_")
            .or_else(|| number_in("environ", ['\0'; 2], "SLURM_JOB_ID="))?;
        Some(Holder {
            pid,
            name: one_line(&process.value::<String>("comm").unwrap_or_default(), 16),
            job,
        })
    };
    pids.into_iter().filter_map(holder).collect()
}

/// The processes that have memory on some partition of an AMD GPU.
pub(super) fn on_kfd(root: &Path, pci: PciAddress) -> Vec<u32> {
    let root = Entry::root(&root);
    let processes = root.join("sys/class/kfd/kfd/proc").numbered("");
    let Some((kfd, _)) = (!processes.is_empty()).then(|| live::kfd_directory(&root)).flatten()
    else {
        return Vec::new();
    };
    let id_if_own = |(_, node): (u32, Entry<'_>)| {
        let properties = node.join("properties").read().ok()?;
        let place = (counter(&properties, "domain")?, counter(&properties, "location_id")? >> 8);
        node.value::<u32>("gpu_id").filter(|_| place == (pci.domain.into(), pci.bus.into()))
    };
    let ids: Vec<u32> = kfd.join("nodes").numbered("").into_iter().filter_map(id_if_own).collect();
    let holds = |process: &Entry<'_>| {
        ids.iter().any(|id| process.value(&format!("vram_{id}")) > Some(0_u64))
    };
    processes.into_iter().filter(|(_, process)| holds(process)).map(|(pid, _)| pid).collect()
}
