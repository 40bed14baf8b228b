//! What goes through `srun`: orders on its input, and news on its output, each a line of JSON.
//!
//! `srun` cuts a task's lines at 1,024 bytes, so news is short.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use topobind_node::verdict::Verdict;

/// The most characters of a cause, a name or a list of switches in one line.
pub(super) const TEXT_LIMIT: usize = 240;
/// `srun` gives each task of a step all of the step's input. With steps of at most so many nodes, the
/// bytes that it delivers grow only as the nodes do.
pub const STEP_NODES: usize = 128;
/// The addressee of an order for every node.
pub(super) const ALL: &str = "*";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Transport {
    Rdma,
    Tcp,
}

/// A node, by its agent's account.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Host {
    #[serde(skip)]
    pub name: String,
    /// Nodes are alike if this is equal.
    pub model: String,
    /// Slurm's switches or blocks above it, the lowest first.
    pub switches: Vec<String>,
    /// Where it listens, by the address that faces `srun`.
    pub address: SocketAddr,
    /// Why it has no port for RDMA.
    pub no_rdma: Option<String>,
    /// Why it can use none of those that it has.
    pub memlock: Option<String>,
    #[serde(skip)]
    pub ports: Vec<Port>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Port {
    /// Such as `mlx5_0:1` or `eth0`.
    pub name: String,
    pub medium: Medium,
    pub mbits: Option<u32>,
    /// Why it cannot be used, such as `is down`.
    pub trouble: Option<String>,
    pub link: Link,
}

/// What shows that a port is meant to be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Link {
    /// Nothing does: it may have no cable by design.
    Never,
    /// Its counter says that it has had a link.
    Lost,
    /// It has one, if perhaps no subnet manager.
    Present,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Medium {
    Infiniband,
    Roce,
    /// A network interface with this address.
    Ip(IpAddr),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Order {
    /// The secret without which no peer is served.
    Token(u128),
    CheckGpus,
    /// Receive these at once, each for so long.
    Pull(Duration, Vec<Pull>),
    Answer,
}

impl Order {
    /// The line that gives it to a node.
    pub fn line(&self, node: &str) -> String {
        format!("{node} {}\n", serde_json::to_string(self).expect("an order has no map"))
    }
}

/// A transfer as its receiver is told: its number, the receiver's port, where the sender listens, and
/// the sender's port. A port is its place among its node's.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Pull(pub usize, pub usize, pub SocketAddr, pub usize);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum News {
    Port(Port),
    /// It comes after the node's ports.
    Ready(Host),
    /// `None` if the job has no GPU here.
    Checked(Option<(Verdict, String)>),
    Received(usize, Sample),
    Here,
}

impl News {
    /// The line by which a node tells it.
    pub fn line(&self, node: &str) -> String {
        format!("{node} {}\n", serde_json::to_string(self).expect("news has no map"))
    }
}

/// How a transfer ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Sample {
    /// The right data arrived, at so many GB/s.
    Rate(f64),
    Corrupt(String),
    Failed(String),
}

impl Sample {
    pub fn gbps(&self) -> Option<f64> {
        if let Self::Rate(gbps) = self { Some(*gbps) } else { None }
    }
}
