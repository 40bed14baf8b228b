//! How a task warns its user without repeating what other tasks say.

use std::os::fd::OwnedFd;

use rustix::event::EventfdFlags;

use super::answer::Scope;
use crate::plugin::ffi::{self, Call};

/// For what all tasks of a node find.
pub(super) fn warn(call: &Call, scope: Scope, text: &str) {
    let is_first = |number: Option<u32>| number.unwrap_or(0) == 0;
    if is_first(call.local_rank()) && (scope == Scope::Node || is_first(call.node_id())) {
        print(call, "warning: ", text);
    }
}

/// A line that names the node.
pub(super) fn print(call: &Call, level: &str, text: &str) {
    ffi::tell(&format!("{level}{}: {text}", call.var("SLURMD_NODENAME").unwrap_or_default()));
}

/// For what only some of a node's tasks may find: the first of them takes a token that all inherit.
pub(crate) struct OncePerNode(Option<OwnedFd>);

impl OncePerNode {
    pub(super) fn new() -> Self {
        Self(rustix::event::eventfd(1, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).ok())
    }

    pub(super) fn warn(&self, call: &Call, text: &str) {
        if self.0.as_ref().is_none_or(|token| rustix::io::read(token, &mut [0; 8]).is_ok()) {
            print(call, "warning: ", text);
        }
    }
}
