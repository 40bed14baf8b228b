//! `topobind map`: process maps.

mod check;
mod hostfile;
mod order;
mod pack;
mod unpack;

use std::collections::HashSet;
use std::path::Path;

use clap::value_parser;
use serde::{Serialize, Serializer};
use topobind::pmix_map::listing::{self, Listing};
use topobind::pmix_map::{MAX_NODES, MAX_TASKS, MAX_TEXT, ProcessMap};
use topobind_node::slurm::hostlist;
use topobind_node::syntax::quoted;

use crate::failure::{Exit, Failure};
use crate::input;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
    /// Write JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Print each rank's node
    Unpack(unpack::Args),
    /// Make a map from each rank's node number or host name
    Pack(pack::Args),
    /// Write a map in another dialect
    Convert(pack::ConvertArgs),
    /// Say which programs would misread a map, and whether it fits PMI and the real layout
    Check(check::Args),
    /// Write a host file with which `srun --distribution=arbitrary` makes a map's layout
    Hostfile(hostfile::Args),
    /// Make the map that keeps most of a grid's traffic within nodes and switches
    Order(order::Args),
}

pub fn run(Args { command, json }: Args) -> Result<Exit, Failure> {
    match command {
        Command::Unpack(args) => unpack::run(args, json)?,
        Command::Pack(args) => pack::run(args, json)?,
        Command::Convert(args) => pack::convert(args, json)?,
        Command::Check(args) => return check::run(args, json),
        Command::Hostfile(args) => hostfile::run(args, json)?,
        Command::Order(args) => order::run(args, json)?,
    }
    Ok(Exit::Done)
}

/// A map on the command line.
#[derive(clap::Args)]
struct MapArgs {
    /// The map in any dialect, such as '(vector,(0,4,2))', or - for standard input
    map: String,
    /// The job's ranks: a shorter map is repeated and a longer one cut, as MPICH does
    #[arg(short = 'n', long, value_parser = value_parser!(u32).range(1..=i64::from(MAX_TASKS)))]
    tasks: Option<u32>,
    /// The job's nodes: a rank beyond them is an error
    #[arg(short = 'N', long, value_parser = value_parser!(u32).range(1..=i64::from(MAX_NODES)))]
    nodes: Option<u32>,
}

impl MapArgs {
    fn text(&self) -> Result<String, Failure> {
        if self.map == "-" { input::text(Path::new("-"), MAX_TEXT) } else { Ok(self.map.clone()) }
    }

    fn node_limit(&self) -> u32 {
        self.nodes.unwrap_or(MAX_NODES)
    }

    fn read(&self) -> Result<Option<ProcessMap>, Failure> {
        Ok(ProcessMap::parse_within(&self.text()?, self.tasks, self.node_limit())?)
    }
}

/// How a file lists a layout.
#[derive(clap::Args)]
struct ListingArgs {
    /// The file lists the ranks of each node, as in '0-1,4;2-3', or with a line for each node
    #[arg(long)]
    by_node: bool,
    /// Number the hosts by their place in this Slurm host list, and not by their sorted names
    #[arg(long, value_name = "LIST", conflicts_with = "by_node")]
    hosts: Option<String>,
}

impl ListingArgs {
    fn read(&self, file: &Path) -> Result<Listing, Failure> {
        let hosts = self.hosts.as_deref().map(distinct_hosts).transpose()?;
        let text = input::text(file, MAX_TEXT)?;
        let listing = if self.by_node {
            listing::parse_rank_lists(&text).map(|map| Listing { map, hosts: None })
        } else {
            listing::parse_nodes(&text, hosts.as_deref())
        };
        listing.map_err(|error| Failure::usage(format!("{}: {error}", input::name(file))))
    }
}

/// The hosts of a Slurm host list that names the nodes of a job.
fn distinct_hosts(list: &str) -> Result<Vec<String>, Failure> {
    let hosts = hostlist::expand(list)
        .map_err(|error| Failure::usage(format!("the host list: {error}")))?;
    let mut seen = HashSet::new();
    for host in &hosts {
        if !listing::is_host_name(host) {
            return Err(Failure::usage(format!(
                "{} in the host list is no host name",
                quoted(host)
            )));
        }
        if !seen.insert(host) {
            return Err(Failure::usage(format!("the host list names {} twice", quoted(host))));
        }
    }
    Ok(hosts)
}

/// What every JSON result starts with. The counts of an unknown map are null.
#[derive(Serialize)]
struct Report<T> {
    version: u32,
    known: bool,
    tasks: Option<u32>,
    nodes: Option<u32>,
    #[serde(flatten)]
    details: T,
}

impl<T> Report<T> {
    fn new(map: Option<&ProcessMap>, details: T) -> Self {
        let (tasks, nodes) = (map.map(ProcessMap::tasks), map.map(ProcessMap::nodes));
        Self { version: 1, known: map.is_some(), tasks, nodes, details }
    }
}

/// A JSON array that is written as it is made, since it may have millions of elements.
struct Streamed<F>(F);

impl<F: Fn() -> I, I: Iterator<Item: Serialize>> Serialize for Streamed<F> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0())
    }
}
