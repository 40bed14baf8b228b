//! `max-drained=`: one cause, be it a switch, a driver or a mistake of ours, must not drain a fleet.

use std::fmt;
use std::str::FromStr;

use super::PREFIX;
use crate::slurm::controller::NodeStatus;

/// How many nodes topobind may keep drained.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Limit {
    Nodes(usize),
    /// Of the nodes that have GPUs, and at least one.
    Percent(f64),
}

impl Default for Limit {
    fn default() -> Self {
        Self::Percent(10.0)
    }
}

impl FromStr for Limit {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let percent = |text: &str| text.parse().ok().filter(|it| *it > 0.0 && *it <= 100.0);
        let limit = match text.strip_suffix('%') {
            Some(number) => percent(number).map(Self::Percent),
            None => text.parse().ok().map(Self::Nodes),
        };
        limit.ok_or("a number of nodes, or a share of them such as 10%".to_owned())
    }
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Nodes(count) => write!(f, "{count}"),
            Self::Percent(percent) => write!(f, "{percent}%"),
        }
    }
}

impl Limit {
    /// `None` if there is room for this node beside the others that topobind has drained. Otherwise
    /// the reason why it stays in service.
    pub(super) fn reached(self, nodes: &[(String, NodeStatus)], own: &str) -> Option<String> {
        let with_gpus =
            nodes.iter().filter(|(_, node)| node.gpu_count > 0 && !node.is("FUTURE")).count();
        let most = match self {
            Self::Nodes(count) => count,
            Self::Percent(percent) => ((with_gpus as f64 * percent / 100.0) as usize).max(1),
        };
        let is_ours = |node: &NodeStatus| {
            node.is("DRAIN")
                && node.reason.as_ref().is_some_and(|reason| reason.starts_with(PREFIX))
        };
        let others = nodes.iter().filter(|(name, node)| name != own && is_ours(node)).count();
        (others >= most).then(|| {
            format!(
                "topobind has drained {others} of {with_gpus} GPU nodes, and max-drained={self}"
            )
        })
    }
}
