//! Where the ranks meet under `for=torch`, as far as every rank of the job can know it.

use std::net::IpAddr;

use topobind::assignment::leftovers;
use topobind::gpu_bind::{LOOPBACK, last_port, port_of_step};
use topobind_node::slurm::conf::SlurmConf;
use topobind_node::topology::visibility::own_variable;

use super::rank_zero;
use crate::launcher::{self, Place, SLURM, number};

/// The address of rank 0's node, and a port.
pub fn find(place: &Place) -> (Option<String>, Option<u16>) {
    let is_alone = place.size == Some(place.local_size);
    if place.rank == Some(0) && place.size > Some(place.local_size) {
        given_address().inspect(|given| check(place, given));
    }
    let inherited_port = number("MASTER_PORT").ok().and_then(|port| port.try_into().ok());
    if place.launcher.sets_torch_variables() && inherited_port.is_some() {
        (own_variable("MASTER_ADDR"), inherited_port)
    } else if *place.launcher == SLURM {
        let ids = number("SLURM_JOB_ID").ok().zip(number("SLURM_STEP_ID").ok());
        let is_het = own_variable("SLURM_HET_SIZE").is_some();
        let reserved = own_variable("SLURM_STEP_RESV_PORTS").filter(|_| !is_het);
        let derived = ids.map(|(job, step)| port_of_step(job, step));
        let port = reserved.and_then(|ports| last_port(&ports)).or(derived);
        // With this step's port it is the plugin's, which has asked the controller.
        let of_plugin =
            own_variable("MASTER_ADDR").filter(|_| port.is_some() && port == inherited_port);
        let address = if is_alone { Some(LOOPBACK.to_owned()) } else { of_plugin };
        let of_rank_zero = || Some(address_of(&rank_zero::node(place)?));
        (address.or_else(given_address).or_else(of_rank_zero), port)
    } else if is_alone {
        let port = place.parent.as_ref().map(|parent| port_of_step(parent.pid as u32, 0));
        (Some(LOOPBACK.to_owned()), port)
    } else {
        (None, None)
    }
}

/// The user's or the launcher's address, and not one that an outer placement has left.
fn given_address() -> Option<String> {
    let is_left = leftovers::ours(&own_variable).iter().any(|(name, _)| *name == "MASTER_ADDR");
    own_variable("MASTER_ADDR").filter(|address| !is_left && !address.trim().is_empty())
}

/// In rank 0 of a job on several nodes: warns if the others would wait for it in the wrong place.
/// An address that is neither loopback nor a node's name is not judged, as this node may have many.
fn check(place: &Place, given: &str) {
    let own = launcher::node_name();
    let address = if *place.launcher == SLURM { address_of(&own) } else { own.clone() };
    let is_node = || slurm_conf().is_some_and(|conf| matches!(conf.node(given), Ok(Some(_))));
    let fault = if given == own || given == address {
        return;
    } else if given == "localhost" || given.parse().is_ok_and(|it: IpAddr| it.is_loopback()) {
        "cannot serve several nodes"
    } else if *place.launcher == SLURM && is_node() {
        "is another node"
    } else {
        return;
    };
    log::warn!("MASTER_ADDR={given} {fault}: rank 0 runs on {own}; set it to {address}");
}

/// A node's `NodeAddr`, or its name where slurm.conf cannot be read or has none.
fn address_of(node: &str) -> String {
    let address = slurm_conf().and_then(|conf| conf.node(node).ok()??.address(node));
    address.unwrap_or_else(|| node.to_owned())
}

fn slurm_conf() -> Option<SlurmConf> {
    SlurmConf::load(&SlurmConf::find()?).ok()
}
