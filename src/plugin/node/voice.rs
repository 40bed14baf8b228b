//! How a task warns its user: once a step, however many tasks and nodes find the same.

use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::event::EventfdFlags;

use crate::plugin::ffi::{self, Call};
use crate::plugin::rendezvous::Srun;

/// How long a task waits for rank 0 to start and say where it is.
const PATIENCE: Duration = Duration::from_secs(30);

pub(crate) struct Voice {
    /// The value of `rendezvous::VARIABLE`.
    srun: Option<String>,
    /// Holds one token for all tasks of the node.
    token: Option<OwnedFd>,
}

impl Voice {
    /// `places` says whether the tasks will be placed, which the kernel may refuse to any of them.
    pub(crate) fn new(srun: Option<String>, places: bool) -> Self {
        let flags = EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK;
        Self { srun, token: places.then(|| rustix::event::eventfd(1, flags).ok()).flatten() }
    }

    /// For what all tasks of a node find.
    pub(crate) fn warn(&self, call: &Call, topic: &str, text: &str) {
        if call.local_rank().unwrap_or(0) == 0 {
            self.warn_for_node(call, topic, text);
        }
    }

    /// For what only some tasks may find.
    pub(crate) fn warn_for_task(&self, call: &Call, topic: &str, text: &str) {
        if self.token.as_ref().is_none_or(|token| rustix::io::read(token, &mut [0; 8]).is_ok()) {
            self.warn_for_node(call, topic, text);
        }
    }

    fn warn_for_node(&self, call: &Call, topic: &str, text: &str) {
        let node = node_name(call);
        let key: String = topic.chars().filter(char::is_ascii_alphabetic).take(64).collect();
        let speaks = match self.srun(call).and_then(|srun| srun.exchange(&key, &node)) {
            Some(first) => first == node,
            // Without an answer, each node reports its own faults, and the first one advises.
            None => topic != "remote" || call.number("SLURM_NODEID").unwrap_or(0) == 0,
        };
        if speaks {
            ffi::tell(&format!("warning: {node}: {text}"));
        }
    }

    /// The name of rank 0's node, from `srun`.
    pub(crate) fn find_rank_zero(&self, call: &Call) -> Option<String> {
        let srun = self.srun(call)?;
        let offer = if call.number("SLURM_PROCID")? == 0 { node_name(call) } else { String::new() };
        let (start, mut pause) = (Instant::now(), Duration::from_millis(5));
        while start.elapsed() < PATIENCE {
            let name = srun.exchange("rank0", &offer)?;
            if !name.is_empty() {
                return Some(name);
            }
            std::thread::sleep(pause);
            pause = (2 * pause).min(Duration::from_secs(1));
        }
        None
    }

    /// `None` in a step of one node, for which `srun` does not listen.
    fn srun(&self, call: &Call) -> Option<Srun<'_>> {
        let is_alone = call.nodes() == Some(1)
            && call.component_tasks() == call.number("SLURM_STEP_NUM_TASKS");
        if is_alone {
            return None;
        }
        Srun::at(&call.var("SLURM_LAUNCH_NODE_IPADDR")?, self.srun.as_ref()?)
    }
}

pub(super) fn node_name(call: &Call) -> String {
    call.var("SLURMD_NODENAME").unwrap_or_default()
}
