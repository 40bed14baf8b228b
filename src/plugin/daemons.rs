//! What `mpirun` and its like start on each node through `srun`. Their ranks are their children, so
//! such a step is no rank, and needs all of its GPUs.

use std::path::Path;

/// Open MPI's, Hydra's (MPICH and Intel MPI), MVAPICH's and Flux's.
const NAMES: [&str; 8] = [
    "orted",
    "prted",
    "hydra_pmi_proxy",
    "hydra_bstrap_proxy",
    "pmi_proxy",
    "mpispawn",
    "flux",
    "flux-broker",
];

pub(super) fn includes(program: &str) -> bool {
    NAMES.iter().any(|name| Path::new(program).ends_with(name))
}
