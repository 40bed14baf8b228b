//! Where the ranks meet under `for=torch`, as far as every rank of the job can know it.

use topobind::gpu_bind::{LOOPBACK, first_port, port_of_step};
use topobind_node::slurm::conf::SlurmConf;
use topobind_node::slurm::hostlist;
use topobind_node::topology::visibility::own_variable;

use crate::launcher::{self, Place, SLURM, TORCHRUN, number};

/// The address of rank 0's node, and a port.
pub fn find(place: &Place) -> (Option<String>, Option<u16>) {
    let is_alone = place.size == Some(place.local_size);
    let inherited_port = number("MASTER_PORT").ok().and_then(|port| port.try_into().ok());
    if *place.launcher == TORCHRUN && inherited_port.is_some() {
        (own_variable("MASTER_ADDR"), inherited_port)
    } else if *place.launcher == SLURM {
        let ids = number("SLURM_JOB_ID").ok().zip(number("SLURM_STEP_ID").ok());
        let is_het = own_variable("SLURM_HET_SIZE").is_some();
        let reserved = own_variable("SLURM_STEP_RESV_PORTS").filter(|_| !is_het);
        let derived = ids.map(|(job, step)| port_of_step(job, step));
        let port = reserved.and_then(|ports| first_port(&ports)).or(derived);
        // With this step's port it is the plugin's, which has asked the controller.
        let of_plugin =
            own_variable("MASTER_ADDR").filter(|_| port.is_some() && port == inherited_port);
        let address = if is_alone { Some(LOOPBACK.to_owned()) } else { of_plugin };
        (address.or_else(|| under_slurm(place)), port)
    } else if is_alone {
        let port = place.parent.as_ref().map(|parent| port_of_step(parent.pid as u32, 0));
        (Some(LOOPBACK.to_owned()), port)
    } else {
        (None, None)
    }
}

/// The step's first node. Only rank 0 can tell that it runs elsewhere, and then says so.
fn under_slurm(place: &Place) -> Option<String> {
    let first = hostlist::expand(&own_variable("SLURM_STEP_NODELIST")?).ok()?.into_iter().next()?;
    let own = launcher::node_name();
    if place.rank == Some(0) && first != own && own_variable("MASTER_ADDR").is_none() {
        let address = address_of(&own);
        log::warn!("{own}: rank 0 is not on the step's first node, so set MASTER_ADDR={address}");
    }
    Some(address_of(&first))
}

/// A node's `NodeAddr`, or its name where slurm.conf cannot be read or has none.
fn address_of(node: &str) -> String {
    let conf = SlurmConf::find().and_then(|path| SlurmConf::load(&path).ok());
    let address = conf.and_then(|conf| conf.node(node).ok()??.address(node));
    address.unwrap_or_else(|| node.to_owned())
}
