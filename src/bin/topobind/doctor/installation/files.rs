//! The library, the command and the state directory: root trusts them, so no one else may write them.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use topobind::config::Config;
use topobind_node::slurm::conf::SlurmConf;
use topobind_node::sys::{child, trust};

use super::{Findings, Topic};

const PATIENCE: Duration = Duration::from_secs(10);

pub(super) fn examine(conf: &SlurmConf, library: &Path, config: &Config, findings: &mut Findings) {
    let owner = slurmd_uid(conf);
    let mut guard = |topic, path: &Path| {
        if let Some(exposure) = trust::exposure(path, owner) {
            findings.error(topic, exposure.to_string(), exposure.cure());
        }
    };
    guard(Topic::Plugstack, library);
    guard(Topic::Program, &config.program);
    guard(Topic::State, &config.state);
    config
        .topology
        .iter()
        .filter(|source| source.is_absolute())
        .for_each(|file| guard(Topic::Topology, file));
    config
        .faults
        .iter()
        .chain(&config.prometheus)
        .chain(&config.baseline)
        .for_each(|file| guard(Topic::Prolog, file));

    if let Some(directory) =
        config.prometheus.iter().filter_map(|it| it.parent()).find(|it| !it.is_dir())
    {
        let message = format!("there is no {}, so no metrics are written", directory.display());
        findings.error(
            Topic::Prolog,
            message,
            "name the directory of node_exporter's textfile collector",
        );
    }
    if library.metadata().is_ok_and(|meta| meta.mode() & 0o004 == 0) {
        let message = format!("users cannot read {}, which stops their srun", library.display());
        findings.error(Topic::Plugstack, message, "chmod 644 it");
    }
    program(&config.program, findings);
    state(&config.state, findings);
}

/// Whether the command may be run: root does not run what someone else could have planted.
pub(super) fn program_is_usable(findings: &Findings) -> bool {
    !findings.0.iter().any(|finding| {
        finding.topic == Topic::Program && finding.severity == super::Severity::Error
    })
}

fn program(path: &Path, findings: &mut Findings) {
    if !program_is_usable(findings) {
        return;
    }
    let ours = concat!("topobind ", env!("CARGO_PKG_VERSION"));
    let fix = "install the command on this node, or name it with program=";
    let shown = path.display();
    match child::run(child::clean_command(path).arg("--version"), PATIENCE) {
        Err(error) => findings.error(Topic::Program, format!("cannot run {shown}: {error}"), fix),
        Ok(outcome) => match String::from_utf8_lossy(&outcome.stdout).trim() {
            version if version == ours => {
                findings.ok(Topic::Program, format!("{shown} is {version}"))
            }
            version if version.starts_with("topobind ") => {
                findings.warn(
                    Topic::Program,
                    format!("{shown} is {version}, and this is {ours}"),
                    "install one release",
                );
            }
            _ => findings.error(
                Topic::Program,
                format!("{shown} is not topobind: it {}", outcome.describe()),
                fix,
            ),
        },
    }
}

fn state(directory: &Path, findings: &mut Findings) {
    let shown = directory.display();
    let make = format!("install -d -m 755 {shown}, on a local disk");
    if !directory.exists() {
        findings.warn(
            Topic::State,
            format!("there is no {shown}; slurmd will try to make it"),
            make,
        );
    } else if !directory.is_dir() {
        findings.error(Topic::State, format!("{shown} is not a directory"), make);
    } else if rustix::fs::statvfs(directory)
        .is_ok_and(|fs| fs.f_flag.contains(rustix::fs::StatVfsMountFlags::RDONLY))
        || rustix::process::geteuid().is_root()
            && rustix::fs::access(directory, rustix::fs::Access::WRITE_OK).is_err()
    {
        findings.error(
            Topic::State,
            format!("{shown} is read-only, so no check can store what it finds"),
            "name another with state=",
        );
    }
    findings.ok_if_silent(Topic::State, format!("{shown} is there and safe"));
}

/// A slurmd that is not root's belongs to a test cluster, whose user is the one who asks.
fn slurmd_uid(conf: &SlurmConf) -> u32 {
    match conf.get("SlurmdUser") {
        None | Some("root" | "0") => 0,
        Some(_) => rustix::process::geteuid().as_raw(),
    }
}
