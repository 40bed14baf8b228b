//! The site's settings, for the commands that are to agree with the plugin.

use std::path::Path;
use std::time::Instant;

use topobind::config::Config;
use topobind_gpu::check::run::scope::host_name;
use topobind_node::slurm::conf::SlurmConf;
use topobind_node::slurm::controller::{Controller, NodeStatus, PATIENCE, is_node_name};
use topobind_node::slurm::plugstack::Stack;
use topobind_node::syntax::quoted;

use crate::failure::Failure;

/// The plugin's line in the plugstack.conf in force, and what is wrong with it.
pub fn config() -> Result<(Config, Vec<String>), Failure> {
    let path = SlurmConf::find().ok_or(Failure::usage("found no slurm.conf; set SLURM_CONF"))?;
    let stack = Stack::in_force(&SlurmConf::load(&path)?);
    let Some(ours) = stack.entries.iter().find(|entry| entry.is_ours()) else {
        let fault = stack.faults.first().map(|(fault, _)| fault.clone());
        let lack = || format!("{} does not load topobind", stack.path.display());
        return Err(Failure::usage(fault.unwrap_or_else(lack)));
    };
    let (config, problems) = Config::parse(Path::new(""), &ours.words);
    Ok((config, problems.iter().map(|problem| format!("{}: {problem}", ours.place)).collect()))
}

/// What the controller knows of a node. An error says why Slurm could not tell.
pub fn node_status(node: &str) -> Result<NodeStatus, String> {
    // Without a slurm.conf, scontrol would ask DNS for a controller.
    let conf = SlurmConf::find().ok_or("there is no slurm.conf")?;
    let status =
        Controller::on_path(node, Some(&conf)).and_then(|it| it.status(Instant::now() + PATIENCE));
    status.map_err(|error| error.to_string())
}

/// Slurm's name for this node, unless `--node` gives one.
pub fn node_name(given: Option<&str>) -> Result<String, Failure> {
    let own = || std::env::var("SLURMD_NODENAME").unwrap_or_else(|_| host_name());
    let node = given.map_or_else(own, str::to_owned);
    if is_node_name(&node) {
        Ok(node)
    } else {
        Err(Failure::usage(format!("{} is not a node's name; give one with --node", quoted(&node))))
    }
}
