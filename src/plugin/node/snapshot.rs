//! The node's topology, kept in the state directory so that a step need not work it out.
//!
//! A Slurm process reads only sysfs and snapshots. NVML, gres.conf and the sources of `topology=`
//! are read by the command, as a child under a deadline.

use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

use serde::{Deserialize, Serialize};
use topobind_node::sys::stamp;
use topobind_node::sys::store::{Record, Store};
use topobind_node::topology::visibility::own_variable;
use topobind_node::topology::{Topology, live};

use crate::config::{Config, PmixMode};
use crate::inventory::Inventory;
use crate::plugin::ffi::client::arguments;

/// How long the file system of a source gets to say whether the file has changed.
const STAMP_DEADLINE: Duration = Duration::from_secs(3);
/// How long steps make do with part of a description before one of them asks for it again.
const RETRY_AFTER: Duration = Duration::from_secs(300);

/// The fields of a [`Inventory`] stand here again, because serde's `flatten` is slow.
#[derive(Serialize, Deserialize)]
struct Stored {
    /// Changes with a reboot, with the GPUs' partitions, and with the sources.
    fingerprint: String,
    /// In seconds since 1970.
    made: u64,
    #[serde(default)]
    fallback: Option<String>,
    #[serde(default)]
    provisional: bool,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    unmanaged: Vec<topobind_node::topology::GpuIndex>,
    topology: Topology,
}

impl Record for Stored {
    const FILE: &'static str = "node.json";
    const VERSION: u32 = 1;
}

impl Stored {
    fn is_current(&self, fingerprint: &str) -> bool {
        let is_whole = self.fallback.is_none() && !self.provisional;
        self.fingerprint == fingerprint
            && (is_whole || now().abs_diff(self.made) < RETRY_AFTER.as_secs())
    }

    fn into_node(self) -> Inventory {
        let Self { topology, unmanaged, fallback, provisional, .. } = self;
        Inventory { topology, unmanaged, fallback, provisional }
    }
}

fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

fn root() -> &'static Path {
    Path::new("/")
}

/// When slurmd starts: describes the node anew, so that no step has to wait for it.
pub fn refresh(config: &Config) {
    // Most nodes of most clusters have no GPU.
    let is_needed =
        !config.topology.is_empty() || live::has_gpus(root()) || config.pmix == PmixMode::All;
    if is_needed && made_up(config).is_none() {
        match fingerprint(config).and_then(|it| make(config, it, Inventory::DEADLINE)) {
            Ok(Inventory { fallback: Some(cause), .. }) | Err(cause) => log::warn!("{cause}"),
            Ok(_) => {}
        }
    }
}

/// The node as it is now.
pub fn current(config: &Config) -> Result<Inventory, String> {
    config.check_sources()?;
    if let Some(topology) = made_up(config) {
        return Ok(Inventory::new(topology, None));
    }
    let Some(fingerprint) = fingerprint(config)? else {
        return make(config, None, Inventory::DEADLINE);
    };
    let store = Store::new(&config.state);
    let load = || {
        let mut node = store.load::<Stored>().filter(|it| it.is_current(&fingerprint))?.into_node();
        live::refresh_ports(&mut node.topology, root());
        Some(node)
    };
    if let Some(node) = load() {
        return Ok(node);
    }
    // Steps that start together wait for one run of the command, but none waits for two.
    let (start, patience) = (Instant::now(), Inventory::DEADLINE + Duration::from_secs(1));
    let turn = store.lock("node", patience);
    let left = patience.saturating_sub(start.elapsed()).min(Inventory::DEADLINE);
    match (load(), &turn) {
        (Some(node), _) => Ok(node),
        (None, Ok(None)) => without_command(config, "another step is still waiting for it"),
        (None, _) => make(config, Some(fingerprint), left),
    }
}

/// A built-in machine on a node that has no GPUs to join it with, as in a trial.
fn made_up(config: &Config) -> Option<Topology> {
    let [name] = &config.topology[..] else { return None };
    if name.is_absolute() || live::has_gpus(root()) {
        return None;
    }
    Topology::builtin(name.to_str()?)
}

/// `None` if a source is no regular file, so that a change in it cannot be told.
fn fingerprint(config: &Config) -> Result<Option<String>, String> {
    let mut print = live::fingerprint(root());
    for source in &config.topology {
        print += &format!(" topology={}", source.display());
    }
    let sources = config.topology.iter().map(AsRef::as_ref);
    let files: Vec<&Path> = sources.filter(|source: &&Path| source.is_absolute()).collect();
    let Some(first) = files.first() else { return Ok(Some(print)) };
    match stamp::of_files(&files, STAMP_DEADLINE) {
        Ok(stamp) => Ok(stamp.map(|stamp| format!("{print} {stamp}"))),
        Err(error) => Err(format!("cannot look at {}: {error}", first.display())),
    }
}

/// Describes the node, and stores it if there is a fingerprint to know it by.
fn make(
    config: &Config,
    fingerprint: Option<String>,
    limit: Duration,
) -> Result<Inventory, String> {
    let mut node = ask_command(config, limit).or_else(|cause| without_command(config, &cause))?;
    let gpus = node.topology.gpus();
    // From inside a device cgroup the node is not what others see.
    let is_whole = !gpus.iter().any(|gpu| gpu.hidden);
    let is_useful = !gpus.is_empty() || config.pmix == PmixMode::All;
    let (Some(fingerprint), true) = (fingerprint, is_whole && is_useful) else { return Ok(node) };

    let store = Store::new(&config.state);
    match store.load::<Stored>() {
        Some(old) if old.fingerprint != fingerprint => {
            store
                .set_aside::<Stored>("the node has restarted, or its GPUs or sources have changed");
        }
        Some(old) if node.provisional && old.topology.gpus().len() == gpus.len() => {
            node.unmanaged = old.unmanaged;
        }
        _ => {}
    }
    let Inventory { topology, unmanaged, fallback, provisional } = node;
    let stored = Stored { fingerprint, made: now(), fallback, provisional, unmanaged, topology };
    if let Err(error) = store.save(&stored) {
        log::warn!("cannot store the topology in {}: {error}", config.state.display());
    }
    Ok(stored.into_node())
}

/// What sysfs alone tells. It cannot stand in for sources that the site has named.
fn without_command(config: &Config, cause: &str) -> Result<Inventory, String> {
    if !config.topology.is_empty() {
        let names: Vec<_> = config.topology.iter().map(|it| it.to_string_lossy()).collect();
        return Err(format!("cannot use topology={}: {cause}", names.join(",")));
    }
    let topology = live::discover(root()).map_err(|error| error.to_string())?;
    let fallback = live::has_nvidia(root()).then_some(cause);
    if fallback.is_none() {
        log::warn!("cannot tell which GPUs Slurm manages, since {cause}");
    }
    Ok(Inventory { provisional: true, ..Inventory::new(topology, fallback) })
}

fn ask_command(config: &Config, limit: Duration) -> Result<Inventory, String> {
    // These are the daemon's own arguments and variables, never the job's.
    let name = own_variable("SLURMD_NODENAME").or_else(|| slurmd_option("-N"));
    let conf = slurm_conf();
    let (name, conf) = (name.as_deref(), conf.as_deref().map(Path::new));
    Inventory::ask(&config.program, &config.topology, name, conf, limit)
}

/// The slurm.conf that the daemon was told to read, if it is not the usual one.
pub fn slurm_conf() -> Option<String> {
    slurmd_option("-f").or_else(|| own_variable("SLURM_CONF"))
}

fn slurmd_option(flag: &str) -> Option<String> {
    let mut words = arguments().into_iter().skip_while(|word| !word.starts_with(flag));
    match words.next()?.split_off(flag.len()) {
        attached if attached.is_empty() => words.next(),
        attached => Some(attached),
    }
}
