//! The plugin under real `srun`, `salloc` and `sbatch`. Only the GPUs and the CPU count are made up.

use topobind_testkit::{cluster, common, nvml, sysfs};

mod abuse;
mod answers;
mod devices;
mod discovery;
mod fallback;
mod faults;
mod gres_lines;
mod grids;
mod harness;
mod locality;
mod not_ranks;
mod placement;
mod planner;
mod precedence;
mod process_maps;
mod rank_zero;
mod same_as_exec;
mod site_default;
mod spellings;
mod training;
mod twins;
mod unknown_release;
mod whole_rank;

use cluster::{Cluster, Setup, Task, column};

const ROCR: &str = "ROCR_VISIBLE_DEVICES";
const HIP: &str = "HIP_VISIBLE_DEVICES";
const CUDA: &str = "CUDA_VISIBLE_DEVICES";

/// One node that the plugin takes for a Frontier or LUMI node.
fn mi250x() -> Setup {
    Setup::plugin("topology=mi250x")
}

/// Each task's node-wide GPUs, in rank order.
fn gpus(tasks: &[Task]) -> String {
    column(tasks, "TOPOBIND_GPUS")
}

/// The same, sorted, where the order is not at issue.
fn gpu_sets(tasks: &[Task]) -> String {
    let gpus = gpus(tasks);
    let mut sets: Vec<&str> = gpus.split(' ').collect();
    sets.sort_unstable();
    sets.join(" ")
}

/// A gres.conf without `Cores=` and `Links=`, under which Slurm hands out the lowest free index.
/// Index `i` is the file of GPU `order[i]`.
fn plain_gres(order: [u32; 8]) -> String {
    order.map(|gpu| format!("Name=gpu File=@DEV@/renderD{}\n", 128 + gpu)).concat()
}

const IN_ORDER: [u32; 8] = [0, 1, 2, 3, 4, 5, 6, 7];

/// Lets other jobs hold all GRES indices but these. Needs [`plain_gres`].
fn leave_free(cluster: &Cluster, indices: &[u32]) {
    cluster
        .sh("for i in {0..7}; do salloc -Q --no-shell -J hold$i --gpus=1 || exit; done")
        .exits(0);
    for index in indices {
        cluster.sh(&format!("scancel -n hold{index}")).exits(0);
    }
    let held = || cluster.sh("squeue -h").stdout.lines().count();
    cluster::await_that("the GPUs are free", || held() == 8 - indices.len());
}
