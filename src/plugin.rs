//! The Slurm plugin: what to do at each hook. `ffi` holds all that crosses to C.
//!
//! | Slurm process | Module |
//! |---|---|
//! | `srun`, `sbatch`, `salloc` | `client` finds and checks the request, and sends it on |
//! | `slurmd` | `node::snapshot` stores the topology |
//! | `slurmstepd`, before it forks | `node::step` saves what planning will need |
//! | `slurmstepd`, after the last fork | `node::placement` runs the planner, checks its answer, and tells PMIx |
//! | its child, with no privileges | `node::planner` plans the node |
//! | each task, as its user | `node::task` applies its part |
//! | the prolog and the epilog | `bench_hook` |

pub mod binding;
pub mod client;
mod daemons;
mod ffi;
mod guard;
mod logger;
pub mod node;
pub mod request_variable;

use ffi::{Call, Context};

use crate::bench_hook::{self, Admission, Job};
use crate::config::{CheckMode, Config};

fn init(call: &Call) {
    logger::install(call.context());
    match call.context() {
        Context::Srun | Context::Allocator => {
            call.register_option();
            client::start(call.context(), call.config().0);
        }
        // Slurm passes the option on to the step, and complains if nothing there knows it.
        Context::Step => call.register_option(),
        Context::Slurmd => {
            let config = logged_config(call);
            warn_if_release_is_unknown();
            bench_hook::log_obstacle(&config, node::snapshot::slurm_conf().as_deref());
            node::snapshot::refresh(&config);
        }
        Context::Other => {}
    }
}

fn init_post_opt(call: &Call) {
    match call.context() {
        Context::Srun | Context::Allocator => client::send(call.context()),
        Context::Step => node::step::prepare(call),
        Context::Slurmd | Context::Other => {}
    }
}

fn local_user_init(call: &Call) {
    client::launch(call);
}

fn job_prolog(call: &Call) -> Admission {
    logger::install(Context::Other);
    let (config, problems) = call.config();
    let (Some(id), true) = (call.job_id(), config.prolog != CheckMode::Off) else {
        return Admission::Run;
    };
    log_problems(&problems);
    bench_hook::prolog(&config, &Job::from_env(id))
}

fn job_epilog(call: &Call) -> Admission {
    logger::install(Context::Other);
    let (config, problems) = call.config();
    let (Some(id), true) = (call.job_id(), config.epilog != CheckMode::Off) else {
        return Admission::Run;
    };
    log_problems(&problems);
    bench_hook::epilog(&config, &Job::from_env(id))
}

/// For slurmd's log, and for the user of each step that asks for `topo`.
fn warn_if_release_is_unknown() {
    if ffi::release().is_none() {
        log::warn!(
            "this release of Slurm is newer than any that topobind knows, so there is no layout across \
             nodes and no site default; upgrade topobind"
        );
    }
}

fn logged_config(call: &Call) -> Config {
    let (config, problems) = call.config();
    log_problems(&problems);
    config
}

fn log_problems(problems: &[String]) {
    if !problems.is_empty() {
        log::warn!("plugstack.conf: {}", problems.join("; "));
    }
}
