//! Where the ranks meet under `for=torch` and `for=torchrun`, as far as every rank of the job can know it.

use std::net::IpAddr;

use topobind::assignment::leftovers;
use topobind::gpu_bind::{LOOPBACK, last_port, port_of_step};
use topobind_node::slurm::conf::SlurmConf;
use topobind_node::topology::visibility::own_variable;

use super::rank_zero;
use crate::launcher::{self, Place, SLURM, number};

#[derive(Default)]
pub struct Rendezvous {
    /// That of rank 0's node.
    pub address: Option<String>,
    pub port: Option<u16>,
    /// This node's place among those of the job, by their lowest ranks.
    pub node_rank: Option<u32>,
}

pub fn find(place: &Place) -> Rendezvous {
    let is_alone = place.size == Some(place.local_size);
    if place.rank == Some(0) && place.size > Some(place.local_size) {
        given("MASTER_ADDR").inspect(|given| check(place, given));
    }
    let inherited_port = number("MASTER_PORT").ok().and_then(|port| port.try_into().ok());
    let of_launcher = place.launcher.node_rank().or(is_alone.then_some(0));
    let node_rank = of_launcher.or_else(|| given("NODE_RANK")?.parse().ok());
    if place.launcher.sets_torch_variables() && inherited_port.is_some() {
        Rendezvous { address: own_variable("MASTER_ADDR"), port: inherited_port, node_rank }
    } else if *place.launcher == SLURM {
        under_slurm(place, inherited_port)
    } else if is_alone {
        let port = place.parent.as_ref().map(|parent| port_of_step(parent.pid as u32, 0));
        Rendezvous { address: Some(LOOPBACK.to_owned()), port, node_rank }
    } else {
        Rendezvous { node_rank, ..Rendezvous::default() }
    }
}

fn under_slurm(place: &Place, inherited_port: Option<u16>) -> Rendezvous {
    let ids = number("SLURM_JOB_ID").ok().zip(number("SLURM_STEP_ID").ok());
    let is_het = own_variable("SLURM_HET_SIZE").is_some();
    let reserved = own_variable("SLURM_STEP_RESV_PORTS").filter(|_| !is_het);
    let derived = ids.map(|(job, step)| port_of_step(job, step));
    let port = reserved.and_then(|ports| last_port(&ports)).or(derived);
    if place.size == Some(place.local_size) {
        return Rendezvous { address: Some(LOOPBACK.to_owned()), port, node_rank: Some(0) };
    }
    // With this step's port it is the plugin's, which has asked the controller.
    if let Some(address) =
        own_variable("MASTER_ADDR").filter(|_| port.is_some() && port == inherited_port)
    {
        return Rendezvous { address: Some(address), port, node_rank: number("NODE_RANK").ok() };
    }
    let (address, own) = (given("MASTER_ADDR"), launcher::node_name());
    let order = rank_zero::order(place, address.is_none()).unwrap_or_default();
    Rendezvous {
        address: address.or_else(|| Some(address_of(order.first()?))),
        port,
        node_rank: order.iter().position(|node| *node == own).map(|place| place as u32),
    }
}

/// The user's or the launcher's value, and not one that an outer placement has left.
fn given(variable: &str) -> Option<String> {
    let is_left = leftovers::ours(&own_variable).iter().any(|(name, _)| *name == variable);
    own_variable(variable).filter(|value| !is_left && !value.trim().is_empty())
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
