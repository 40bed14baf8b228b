//! The CPUs and GPUs of the node's other ranks.
//!
//! `show` ends within milliseconds, so a look at `/proc` alone would miss most of them. The ranks
//! tell each other instead, through abstract Unix sockets, which leave no file behind.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use topobind_node::idset::IdSet;
use topobind_node::sys::placement::affinity;
use topobind_node::topology::GpuIndex;
use topobind_node::topology::visibility::own_variable;

use super::changes::in_container;
use crate::launcher::Place;

const PAUSE: Duration = Duration::from_millis(2);

#[derive(Serialize, Deserialize)]
pub struct Peer {
    pub cpus: IdSet,
    /// Its own, in the runtime's order.
    pub gpus: Vec<GpuIndex>,
    /// See [`shared_memory`].
    pub shared_memory: Option<u64>,
}

/// The device of `/dev/shm`, by which NCCL tells whether two ranks are on one node.
pub fn shared_memory() -> Option<u64> {
    std::fs::metadata("/dev/shm").ok().map(|meta| meta.dev())
}

/// Gives the GPUs of a process with some variables.
type Gpus<'a> = dyn Fn(&dyn Fn(&str) -> Option<String>) -> Vec<GpuIndex> + 'a;

/// Each other local rank that could be found. Warns of the rest.
pub fn find(place: &Place, own: &Peer, patience: Duration, gpus: &Gpus<'_>) -> Vec<(u32, Peer)> {
    let mut known = BTreeMap::new();
    let outcome = exchange(place, own, Instant::now() + patience, &mut known);
    // Ranks that run another program say nothing, but they stay.
    if known.len() + 1 < place.local_size as usize {
        for (local_rank, process) in place.siblings() {
            if let Ok(cpus) = affinity(process.pid) {
                known.entry(local_rank).or_insert(Peer {
                    cpus,
                    gpus: gpus(&|name| process.var(name)),
                    shared_memory: None,
                });
            }
        }
    }
    let missing: IdSet = others(place).filter(|rank| !known.contains_key(rank)).collect();
    if !missing.is_empty() {
        let cause = match outcome {
            Ok(()) => "they did not run topobind show within --wait".to_owned(),
            Err(error) => error.to_string(),
        };
        log::warn!("the CPUs of local ranks {missing} were not compared: {cause}");
    }
    known.into_iter().collect()
}

fn others(place: &Place) -> impl Iterator<Item = u32> {
    (0..place.local_size).filter(|rank| *rank != place.local_rank)
}

fn exchange(
    place: &Place,
    own: &Peer,
    deadline: Instant,
    known: &mut BTreeMap<u32, Peer>,
) -> io::Result<()> {
    let hidden = || io::Error::other("a container hides their launcher");
    // The port at which PyTorch's ranks meet is their step's own, too.
    let by_port = || Some(format!("port-{}", own_variable("MASTER_PORT")?));
    let by_parent = || place.parent.as_ref().map(|it| it.pid.to_string());
    // Where each rank has a container, its runtime passes for the launcher.
    let has_own_container = in_container() && own_variable("TORCHELASTIC_RUN_ID").is_none();
    let launcher = match has_own_container {
        true => by_port().or_else(by_parent),
        false => by_parent().or_else(by_port),
    };
    let launcher = launcher.ok_or_else(hidden)?;
    let address = |rank| SocketAddr::from_abstract_name(format!("topobind-show/{launcher}/{rank}"));
    let socket = UnixDatagram::bind_addr(&address(place.local_rank)?)?;
    socket.set_nonblocking(true)?;

    let message = serde_json::to_string(&(place.local_rank, own))?;
    let (mut untold, mut buffer) = (BTreeSet::from_iter(others(place)), vec![0; 1 << 16]);
    loop {
        let tell = |rank| socket.send_to_addr(message.as_bytes(), &address(rank)?);
        untold.retain(|rank| tell(*rank).is_err());
        while let Ok(length) = socket.recv(&mut buffer) {
            if let Ok((rank, peer)) = serde_json::from_slice(&buffer[..length])
                && others(place).any(|other| other == rank)
            {
                known.insert(rank, peer);
            }
        }
        let complete = untold.is_empty() && known.len() + 1 == place.local_size as usize;
        if complete || Instant::now() >= deadline {
            return Ok(());
        }
        std::thread::sleep(PAUSE);
    }
}
