//! Whether plugstack.conf loads the plugin, once and in the right place.

use std::path::PathBuf;

use topobind_node::slurm::conf::SlurmConf;
use topobind_node::slurm::plugstack::{Entry, Stack};

use super::{Findings, Topic};

/// The plugin's line and its library, if there are both.
pub(super) fn examine<'a>(
    stack: &'a Stack,
    conf: &SlurmConf,
    findings: &mut Findings,
) -> Option<(&'a Entry, PathBuf)> {
    for (message, fix) in &stack.faults {
        findings.error(Topic::Plugstack, message, fix);
    }
    let mut from_ours = stack.entries.iter().skip_while(|entry| !entry.is_ours());
    let Some(ours) = from_ours.next() else {
        let message = format!("{} does not load topobind", stack.path.display());
        findings.error(
            Topic::Plugstack,
            message,
            "add the last line of plugstack.conf.example to it",
        );
        return None;
    };
    if let Some(again) = from_ours.clone().find(|entry| entry.is_ours()) {
        let message = format!("{} loads topobind a second time, after {}", again.place, ours.place);
        findings.error(Topic::Plugstack, message, "keep one of the lines");
    } else if let Some(later) = from_ours.next() {
        let message = format!(
            "{} comes after topobind, so --gpu-bind=topo is refused behind any \"--option value\" of that plugin",
            later.library.display()
        );
        findings.warn(
            Topic::Plugstack,
            message,
            format!("move {} behind {}", ours.place, later.place),
        );
    }
    let library = ours.find(conf);
    if library.is_none() {
        let effect = if ours.required { ", which stops slurmd and every srun" } else { "" };
        let message = format!("{}: there is no {}{effect}", ours.place, ours.library.display());
        findings.error(
            Topic::Plugstack,
            message,
            "install topobind on this node, or give its absolute path",
        );
    }
    Some((ours, library?))
}
