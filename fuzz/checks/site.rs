//! What a site writes and Slurm prints: plugstack.conf, slurm.conf, gres.conf and a node's status.

use std::path::Path;

use topobind::config::{CheckMode, Config};
use topobind_node::slurm::conf::{ConfFile, GresGpus};
use topobind_node::slurm::controller::NodeStatus;
use topobind_node::slurm::plugstack::Stack;
use topobind_node::slurm::release::Release;
use topobind_node::topology::BUILTIN_NAMES;

use super::{accepted, assert_one_line, halves, text};

/// plugstack.conf, and the keys on each of its lines.
pub fn plugstack(input: &[u8]) -> bool {
    let text = String::from_utf8_lossy(input);
    let stack = Stack::parse(&text);
    stack.faults.iter().for_each(|(fault, _)| assert_one_line(fault));
    let mut clean = stack.faults.is_empty();
    for entry in &stack.entries {
        let (config, problems) = Config::parse(Path::new(""), &entry.words);
        problems.iter().for_each(|problem| assert_one_line(problem));
        clean &= problems.is_empty();
        assert!(problems.is_empty() || config.prolog != CheckMode::Drain, "drains despite a slip");
        assert!(config.floor.is_none_or(|floor| floor > 0.0 && floor <= 100.0));
        assert!(config.deadline.is_none_or(|deadline| deadline.as_secs() <= 3600));

        // Root opens these, and must not look for them in a job's directory.
        let is_file = |source: &&_| !BUILTIN_NAMES.iter().any(|name| Path::new(name) == *source);
        let paths = config.topology.iter().filter(is_file).chain([&config.state, &config.program]);
        assert!(paths.chain(&config.faults).chain(&config.prometheus).all(|it| it.is_absolute()));
    }
    clean
}

/// slurm.conf, then gres.conf; or what `scontrol show node` or `slurmd -V` prints.
pub fn slurm_conf(input: &[u8]) -> bool {
    let text = text(input);
    let printed = NodeStatus::parse(&text).is_some() | Release::of_version(&text).is_some();
    let (main, gres) = halves(&text);
    let gpus = node_gpus(main, gres.unwrap_or_default());
    if !text.contains('\r') {
        let windows = |text: &str| text.replace('\n', "\r\n");
        assert_eq!(node_gpus(&windows(main), &windows(gres.unwrap_or_default())), gpus);
    }
    gpus.iter().for_each(|gpus| assert!(gpus.count.is_none_or(|count| gpus.files.len() <= count)));
    gpus.is_some() || printed
}

fn node_gpus(main: &str, gres: &str) -> Option<GresGpus> {
    let (main, gres) = (accepted(ConfFile::parse(main))?, accepted(ConfFile::parse(gres))?);
    accepted(GresGpus::of("n1", &main, &gres))
}
