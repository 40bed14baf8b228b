//! Slurm's idea of the node's GPUs, resolved by the code that the prolog and the plugin use.

use std::time::{Duration, Instant};

use topobind::config::{CheckMode, Config};
use topobind::inventory::Inventory;
use topobind_gpu::check::run::scope::NodeGres;
use topobind_node::idset::IdSet;
use topobind_node::slurm::conf::{GresGpus, GresIndex, SlurmConf};
use topobind_node::slurm::controller;
use topobind_node::slurm::release::Release;
use topobind_node::topology::visibility::{GresError, GresOrder, StepError};
use topobind_node::topology::{GpuIndex, Topology};

use super::{Findings, Topic};

const PATIENCE: Duration = Duration::from_secs(30);
const WRITE_GRES: &str = "write gres.conf with topobind topo --format gres";
/// From this release on, a GPU's `Cores=` must be whole sockets.
const WHOLE_SOCKETS: Release = Release { year: 24, month: 11 };
/// From this one on, it must be one socket or all.
const ONE_SOCKET: Release = Release { year: 26, month: 5 };

/// What Slurm's files say of the node. `None` if there is nothing more to examine.
pub(super) fn declared(conf: &SlurmConf, node: &str, findings: &mut Findings) -> Option<GresGpus> {
    for pattern in conf.skipped_includes() {
        let message =
            format!("Slurm reads no file for Include {}, and does not start", pattern.display());
        findings.error(Topic::Gres, message, "give each file an Include line, without a *");
    }
    let gres = match conf.gpus(node) {
        Ok(gres) => gres,
        Err(error) => {
            findings.error(Topic::Gres, error, "mend that file");
            return None;
        }
    };
    let gres =
        NodeGres::declared(conf, node, Instant::now() + controller::PATIENCE).unwrap_or(gres);
    match gres.count {
        None => findings.warn(
            Topic::Gres,
            format!("Slurm has no node {node}"),
            "on a compute node, give its name with --node",
        ),
        Some(0) => {
            findings.ok_if_silent(Topic::Gres, format!("{node} has no GPUs to bind"));
            return None;
        }
        Some(_) if !conf.lists("GresTypes", "gpu") => {
            findings.error(Topic::Gres, "GresTypes lacks gpu", "add it in slurm.conf");
        }
        Some(_) => {}
    }
    Some(gres)
}

/// Finds each `Cores=` for which Slurm would take the node out of service.
pub(super) fn cores(
    conf: &SlurmConf,
    node: &str,
    gres: &GresGpus,
    release: Option<Release>,
    findings: &mut Findings,
) {
    let line = conf.node(node).ok().flatten();
    let Some((sockets, size)) = line.and_then(|line| line.sockets()) else { return };
    let fault = |text: &String| {
        let cores = text.parse::<IdSet>().ok()?;
        let mut touched: Vec<u32> =
            cores.iter().filter_map(|core| core.checked_div(size)).collect();
        touched.dedup();
        let cause = if touched.last().is_some_and(|last| *last >= sockets) {
            "goes beyond"
        } else if release >= Some(WHOLE_SOCKETS) && cores.len() != touched.len() * size as usize {
            "splits one of"
        } else if release >= Some(ONE_SOCKET) && ![1, sockets as usize].contains(&touched.len()) {
            "is neither one nor all of"
        } else {
            return None;
        };
        Some(format!(
            "Cores={text} {cause} the {sockets} sockets of {size} cores, so Slurm rejects the node"
        ))
    };
    if let Some(message) = gres.cores.iter().find_map(fault) {
        findings.error(Topic::Gres, message, format!("{WRITE_GRES}, and see its --socket"));
    }
}

pub(super) fn against_topology(
    conf: &SlurmConf,
    gres: GresGpus,
    seen: &Inventory,
    config: &Config,
    findings: &mut Findings,
) {
    let node = &seen.topology;
    let (Some(count), present) = (gres.count, node.gpus().len()) else { return };
    let message = format!("Slurm hands out {count} GPUs, and the topology has {present}");
    let fix = "mend Gres= in slurm.conf, or topology=";
    if count > present {
        return findings.error(Topic::Gres, message, fix);
    }
    if let Some((message, fix)) = lacks_devices(conf, &gres, count) {
        return findings.error(Topic::Gres, message, fix);
    }
    if count < present {
        findings.warn(Topic::Gres, message, format!("unless the rest are display cards, {fix}"));
    }
    match NodeGres::new(conf, gres, node, &config.program) {
        Ok(gres) => each_index(&gres, seen, count, config, findings),
        Err(error) => findings.error(Topic::Gres, error, "mend that file"),
    }
    findings.ok_if_silent(Topic::Gres, format!("Slurm's {count} GPUs agree with the topology"));
}

/// Why slurmd would have device files for fewer GPUs than `count`, and the cure.
fn lacks_devices(conf: &SlurmConf, gres: &GresGpus, count: usize) -> Option<(String, String)> {
    let message = match (gres.autodetect.as_deref(), gres.files.len()) {
        (Some("full"), _) => return None,
        (Some(method), _) => {
            let plugin = format!("gpu_{method}.so");
            let message =
                format!("AutoDetect={method} finds no GPU, as this Slurm has no {plugin}");
            let fix = format!("install that plugin, or {WRITE_GRES}");
            return (conf.has_plugin(&plugin) == Some(false)).then_some((message, fix));
        }
        (None, 0) => "gres.conf names no device file, so Slurm tells no task its GPUs".to_owned(),
        (None, files) if files < count => {
            format!(
                "Gres= gives {count} GPUs and gres.conf names {files}, so Slurm rejects the node"
            )
        }
        (None, _) => return None,
    };
    Some((message, WRITE_GRES.to_owned()))
}

/// Follows a job with one GPU through the prolog and the plugin, for each GRES index.
fn each_index(
    gres: &NodeGres<'_>,
    seen: &Inventory,
    count: usize,
    config: &Config,
    findings: &mut Findings,
) {
    let node = &seen.topology;
    let order = gres.order(Instant::now() + PATIENCE);
    for index in 0..count as u32 {
        let held: IdSet = [index].into_iter().collect();
        let by_file = order.clone().and_then(|order| order.gpu(GresIndex(index)));
        let tested = match gres.resolve(&held, || order.clone()) {
            Ok(tested) => tested,
            // The plugin goes by the cgroup, and needs no order.
            Err(GresError::Detection { .. }) if config.prolog == CheckMode::Off => return,
            Err(error) => return unresolved(&error, findings),
        };
        if gres.constrained {
            let bound =
                |order: GresOrder| order.bound_in_cgroup(node, &gres.gpus, &held, &seen.unmanaged);
            if let Err(error) = order.clone().and_then(bound) {
                return unresolved(&error, findings);
            }
        } else if !by_file.as_ref().is_ok_and(|gpu| tested == [*gpu]) {
            return misnumbered(&gres.gpus, node, index, by_file, findings);
        }
    }
}

fn unresolved(error: &GresError, findings: &mut Findings) {
    let message = match error {
        GresError::Detection { .. } => {
            format!("the prolog can test only jobs that hold all GPUs: {error}")
        }
        GresError::NoOwner(file) => {
            format!(
                "gres.conf names {}, which is the device of no GPU in the topology",
                file.display()
            )
        }
        _ => error.to_string(),
    };
    let fix = match error {
        GresError::Step(StepError::TwoVendors) => "add Flags=amd_gpu_env or Flags=nvidia_gpu_env",
        _ => WRITE_GRES,
    };
    findings.error(Topic::Gres, message, fix);
}

/// Without a cgroup a job uses the GPU with its index as ordinal, whatever file Slurm has for it.
fn misnumbered(
    gres: &GresGpus,
    node: &Topology,
    index: u32,
    by_file: Result<GpuIndex, GresError>,
    findings: &mut Findings,
) {
    let gpu = match by_file {
        Ok(gpu) => node.gpu(gpu),
        Err(_) if node.gpus().iter().all(|gpu| gpu.device.is_none()) => return,
        Err(error @ GresError::Detection { .. }) => {
            let message = format!("Slurm's order may not be the runtime's: {error}");
            return findings.warn(Topic::Gres, message, WRITE_GRES);
        }
        Err(error) => return unresolved(&error, findings),
    };
    let message = format!(
        "Slurm's GPU {index} is {}, which the runtime calls {}; a job that is given the one uses the other",
        gpu.device.clone().unwrap_or_default().display(),
        gpu.index
    );
    match gres.autodetect {
        Some(_) => findings.warn(Topic::Gres, message, WRITE_GRES),
        None => findings.error(Topic::Gres, message, WRITE_GRES),
    }
}
