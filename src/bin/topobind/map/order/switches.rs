//! The file of `map order --switches`.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Deserialize;
use serde::de::IgnoredAny;
use topobind_node::slurm::conf::ConfFile;
use topobind_node::slurm::switches::{Levels, Network, Switch};
use topobind_node::syntax::quoted;

use crate::failure::Failure;
use crate::input;

/// As for Slurm's other files.
const MOST_BYTES: usize = 8 << 20;

/// An entry of `topology.yaml`. `scontrol show topoconf` also prints the kinds that it is not, empty.
#[derive(Deserialize)]
struct Topology {
    topology: String,
    #[serde(default)]
    cluster_default: bool,
    tree: Option<Tree>,
    block: Option<Blocks>,
    ring: Option<BTreeMap<String, IgnoredAny>>,
    torus3d: Option<BTreeMap<String, IgnoredAny>>,
}

#[derive(Deserialize)]
struct Tree {
    #[serde(default)]
    switches: Vec<Entry>,
}

#[derive(Deserialize)]
struct Blocks {
    #[serde(default)]
    block_sizes: Vec<u32>,
    #[serde(default)]
    blocks: Vec<Entry>,
}

#[derive(Deserialize)]
struct Entry {
    #[serde(alias = "block")]
    switch: String,
    nodes: Option<String>,
    children: Option<String>,
}

/// The levels above some hosts. `name` chooses among the topologies of a `topology.yaml`.
pub fn read(path: &Path, name: Option<&str>, hosts: &[String]) -> Result<Levels, Failure> {
    let text = input::text(path, MOST_BYTES)?;
    let fault = |cause: String| Failure::usage(format!("{}: {cause}", input::name(path)));
    let first = text.lines().map(str::trim).find(|line| !line.is_empty() && !line.starts_with('#'));
    let first = first.ok_or_else(|| fault("it names no switch or block".to_owned()))?;
    let network = if first.starts_with(['-', '[', '%']) {
        of_yaml(&text, name).map_err(fault)?
    } else if name.is_some() {
        return Err(fault("it is no topology.yaml, so leave out --topology-name".to_owned()));
    } else if path.is_file() {
        Network::of_conf(&ConfFile::load(path)?).map_err(fault)?
    } else {
        let file = ConfFile::parse(&text).map_err(|error| fault(error.to_string()))?;
        Network::of_conf(&file).map_err(fault)?
    };
    let levels = network.levels(hosts).map_err(fault)?;
    let leaves = levels.groups.first().into_iter().flatten();
    match hosts.iter().zip(leaves).find(|(_, leaf)| **leaf as usize >= levels.names.len()) {
        Some((host, _)) => Err(fault(format!("no switch or block has the host {}", quoted(host)))),
        None => Ok(levels),
    }
}

fn of_yaml(text: &str, name: Option<&str>) -> Result<Network, String> {
    let options = serde_saphyr::options! { with_snippet: false };
    let mut all: Vec<Topology> = serde_saphyr::from_str_with_options(text, options)
        .map_err(|error| format!("it is no topology.yaml: {}", quoted(&error.to_string())))?;
    let is_wanted = |it: &Topology| name.map_or(it.cluster_default, |name| it.topology == name);
    let only = (all.len() == 1 && name.is_none()).then_some(0);
    let Some(at) = all.iter().position(is_wanted).or(only) else {
        let names = Vec::from_iter(all.iter().take(16).map(|it| quoted(&it.topology)));
        return Err(format!(
            "choose one of its topologies with --topology-name: {}",
            names.join(", ")
        ));
    };
    let switches = |entries: Vec<Entry>| {
        let switch = |it: Entry| Switch {
            name: it.switch,
            nodes: it.nodes.unwrap_or_default(),
            children: it.children.unwrap_or_default(),
        };
        entries.into_iter().map(switch).collect()
    };
    let Topology { topology, tree, block, ring, torus3d, .. } = all.swap_remove(at);
    if [ring, torus3d].iter().flatten().any(|fields| !fields.is_empty()) {
        return Err(format!("{} is neither a tree nor blocks", quoted(&topology)));
    }
    Ok(match block.filter(|it| !it.blocks.is_empty()) {
        Some(it) => Network::Blocks(switches(it.blocks), it.block_sizes),
        None => Network::Tree(switches(tree.map_or(Vec::new(), |it| it.switches))),
    })
}
