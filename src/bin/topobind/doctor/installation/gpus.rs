//! The node's GPUs as the plugin and the check will find them.

use std::time::{Duration, Instant};

use topobind::config::{CheckMode, Config};
use topobind::inventory::Inventory;
use topobind_gpu::check::run::scope::MemoryLimit;
use topobind_gpu::sweep::BackendKind;
use topobind_node::deadlines::DEFAULT_DEADLINE;
use topobind_node::slurm::conf::SlurmConf;
use topobind_node::slurm::release::Release;
use topobind_node::sys::child;
use topobind_node::topology::Topology;
use topobind_node::topology::visibility::{Visibility, is_mig};

use super::{Findings, Topic, files, gres};

const PATIENCE: Duration = Duration::from_secs(30);

pub(super) fn examine(
    conf: &SlurmConf,
    node: &str,
    release: Option<Release>,
    config: &Config,
    findings: &mut Findings,
) {
    let Some(gres) = gres::declared(conf, node, findings) else { return };
    gres::cores(conf, node, &gres, release, findings);
    // The plugin has the command describe the node, so without that there is nothing to compare.
    if !files::program_is_usable(findings) {
        return;
    }
    let start = Instant::now();
    let Some(seen) = snapshot(conf, node, config, gres.count.is_some(), findings) else { return };
    let reading = start.elapsed();
    gres::against_topology(conf, gres, &seen, config, findings);
    if config.prolog != CheckMode::Off {
        memory(conf, node, &seen.topology, findings);
        let start = Instant::now();
        runtime(&seen.topology, config, findings);
        start_up(reading + start.elapsed(), config, findings);
    }
}

/// Each check reads the node and starts the runtime, and needs the rest of its deadline for transfers.
fn start_up(took: Duration, config: &Config, findings: &mut Findings) {
    let deadline = config.deadline.unwrap_or(DEFAULT_DEADLINE);
    let message = format!("the driver took {took:.1?} to start, and the check has {deadline:?}");
    let fix = "turn on persistence mode, or raise deadline=";
    if took > deadline {
        findings.error(Topic::Runtime, message, fix);
    } else if took > deadline / 2 {
        findings.warn(Topic::Runtime, message, fix);
    }
}

/// The node as the plugin gets it. `expected` says that Slurm hands out GPUs there.
fn snapshot(
    conf: &SlurmConf,
    name: &str,
    config: &Config,
    expected: bool,
    findings: &mut Findings,
) -> Option<Inventory> {
    let fix = "load the GPU driver, or name a readable source with topology=";
    let start = Instant::now();
    let node = match Inventory::ask(
        &config.program,
        &config.topology,
        Some(name),
        Some(conf.path()),
        PATIENCE,
    ) {
        Ok(node) => node,
        Err(cause) => {
            findings.error(Topic::Topology, cause, fix);
            return None;
        }
    };
    if start.elapsed() > Inventory::DEADLINE {
        let (took, limit) = (start.elapsed(), Inventory::DEADLINE);
        let message = format!("reading the node took {took:.1?}, and the plugin waits {limit:?}");
        let fix = "turn on persistence mode, or name a snapshot with topology=";
        findings.warn(Topic::Topology, message, fix);
    }
    if let Some(fallback) = &node.fallback {
        findings.warn(
            Topic::Runtime,
            fallback,
            "install libnvidia-ml.so.1 where ldconfig finds it",
        );
    }
    let count = node.topology.gpus().len();
    if count == 0 {
        if expected {
            findings.error(Topic::Topology, "found no AMD or NVIDIA GPU", fix);
        }
        return None;
    }
    for note in node.topology.notes() {
        let fix =
            "see whether topobind topo shows the node rightly; topology= can add what it lacks";
        findings.warn(Topic::Topology, note, fix);
    }
    findings.ok_if_silent(Topic::Topology, format!("{count} GPUs"));
    Some(node)
}

fn memory(conf: &SlurmConf, node: &str, topology: &Topology, findings: &mut Findings) {
    let Some(memory) = MemoryLimit::of(conf, node, topology) else { return };
    let fix = format!("raise the node's MemSpecLimit to {} or more", memory.ample);
    if let Some(obstacle) = memory.obstacle() {
        findings.error(Topic::Prolog, format!("the prolog will test nothing: {obstacle}"), fix);
    } else if memory.limit < memory.ample {
        let message =
            format!("MemSpecLimit={} may be too little for the GPU runtime", memory.limit);
        findings.warn(Topic::Prolog, message, fix);
    }
}

/// Has the runtime that the check would choose list its devices, and looks for each GPU among them.
fn runtime(node: &Topology, config: &Config, findings: &mut Findings) {
    let gpus = Visibility::unconfined(node).granted(|_| None);
    let asked = config.backend.as_deref().and_then(|name| name.parse().ok());
    let name = match asked.unwrap_or(BackendKind::Auto).resolve(node, &gpus) {
        BackendKind::Sim => return,
        BackendKind::Host => {
            let message = "the prolog will test nothing: its backend uses no GPU";
            return findings.error(Topic::Runtime, message, "remove backend=");
        }
        kind => kind.name(),
    };
    let list = match child::ask(&config.program, &["doctor", "--list-devices", name], PATIENCE) {
        Ok(list) => String::from_utf8_lossy(&list).into_owned(),
        Err(cause) => {
            let fix = "install the runtime where ldconfig finds it (or ROCm in /opt/rocm), or set prolog=off";
            return findings.error(
                Topic::Runtime,
                format!("the prolog will test nothing: {cause}"),
                fix,
            );
        }
    };
    let (shown, present) = (list.lines().count(), gpus.len());
    let fix = "run topobind check outside any job to see which are missing";
    // The partitions of a GPU differ in the function, the last digit of their address.
    let is_shown = |pci: &String| list.lines().any(|line| line.starts_with(&pci[..pci.len() - 1]));
    let mut addresses = node.gpus().iter().filter_map(|gpu| Some(gpu.pci?.to_string()));
    if let Some(pci) = addresses.find(|pci| !is_shown(pci)) {
        let message =
            format!("{name} shows {shown} GPUs of the topology's {present}, and none at {pci}");
        findings.error(Topic::Runtime, message, fix);
    } else if shown != present && !node.gpus().iter().any(is_mig) {
        let message = format!("{name} shows {shown} GPUs, and the topology has {present}");
        findings.error(Topic::Runtime, message, fix);
    } else {
        findings.ok(Topic::Runtime, format!("{name} shows {shown} GPUs"));
    }
}
