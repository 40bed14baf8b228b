//! `topobind map order`.

mod switches;

use std::collections::BTreeSet;
use std::path::PathBuf;

use clap::value_parser;
use serde::Serialize;
use topobind::picture;
use topobind::pmix_map::grid::{self, Degrees, Grid, MAX_RANKS, Order, Shape};
use topobind::pmix_map::{MAX_NODES, ProcessMap, parse_task_counts};
use topobind_node::slurm::switches::Levels;

use super::pack::{DialectName, Packed, Text};
use super::{Report, Streamed, distinct_hosts};
use crate::failure::Failure;
use crate::output;

const DEGREES: [&str; 4] = ["tp", "cp", "ep", "pp"];

fn ranks() -> clap::builder::RangedI64ValueParser<u32> {
    value_parser!(u32).range(1..=i64::from(MAX_RANKS))
}

#[derive(clap::Args)]
pub struct Args {
    /// The ranks' grid, such as 8x8x8. The last dimension varies fastest
    #[arg(long, value_parser = Shape::sides)]
    #[arg(required_unless_present_any = DEGREES, conflicts_with_all = DEGREES)]
    grid: Option<Shape>,
    /// In place of --grid: the degree of tensor parallelism. Data parallelism is what the degrees leave
    #[arg(long, value_name = "N", value_parser = ranks())]
    tp: Option<u32>,
    /// The degree of context parallelism
    #[arg(long, value_name = "N", value_parser = ranks())]
    cp: Option<u32>,
    /// The degree of expert parallelism
    #[arg(long, value_name = "N", value_parser = ranks())]
    ep: Option<u32>,
    /// The degree of pipeline parallelism
    #[arg(long, value_name = "N", value_parser = ranks())]
    pp: Option<u32>,
    /// The relative bytes along each dimension, such as 1x4x20; with degrees, along pp, dp, cp and tp
    ///
    /// By default a grid's dimensions all carry the same, and each degree outweighs those before it.
    #[arg(long, value_parser = Shape::traffic)]
    traffic: Option<Shape>,
    /// The job's ranks
    #[arg(short = 'n', long, value_parser = ranks(), required_unless_present_any = ["grid", "tasks_per_node"])]
    tasks: Option<u32>,
    /// The job's nodes. They share the ranks evenly, and the first take what is left over
    #[arg(short = 'N', long, value_parser = value_parser!(u32).range(1..=i64::from(MAX_NODES)))]
    #[arg(required_unless_present_any = ["tasks_per_node", "hosts"])]
    nodes: Option<u32>,
    /// Each node's ranks in place of -N, as Slurm writes them: '8(x3),4'
    #[arg(long, value_name = "COUNTS", conflicts_with = "nodes")]
    tasks_per_node: Option<String>,
    /// The job's nodes by name, as a Slurm host list such as 'n[1-3,7]'. Rank 0 is on the first
    #[arg(long, value_name = "LIST")]
    hosts: Option<String>,
    /// Follow the switches or blocks in this file, or in standard input for -
    ///
    /// It is Slurm's topology.conf or topology.yaml, or what `scontrol show topology` prints.
    #[arg(long, value_name = "FILE", requires = "hosts")]
    switches: Option<PathBuf>,
    /// Which topology of a topology.yaml [default: the cluster's default]
    #[arg(long, value_name = "NAME", requires = "switches")]
    topology_name: Option<String>,
    /// What to print
    #[arg(long, value_enum, default_value_t = Format::Map, requires_if("hostfile", "hosts"))]
    format: Format,
    /// The dialect to write
    #[arg(long, value_enum, default_value_t)]
    dialect: DialectName,
    /// Print the content of Cray MPICH's file MPICH_RANK_ORDER, for MPICH_RANK_REORDER_METHOD=3
    #[arg(long, conflicts_with_all = ["dialect", "format"])]
    cray: bool,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    /// The process map
    Map,
    /// Each rank's host on a line, for mpirun or SLURM_HOSTFILE
    Hostfile,
    /// A picture of the grid, with each rank's node and switch, beside block order
    Svg,
}

#[derive(Serialize)]
struct Ordered<'a, T> {
    #[serde(flatten)]
    packed: Packed<'a>,
    rank_to_node: T,
    off_node: f64,
    block_off_node: f64,
    levels: &'a [Level],
}

/// A level of switches or blocks that parts some of the hosts.
#[derive(Serialize)]
struct Level {
    /// Slurm's, where leaves have 0.
    level: usize,
    /// How many of its switches the job is below.
    switches: usize,
    crossing: f64,
    block_crossing: f64,
}

pub fn run(args: Args, json: bool) -> Result<(), Failure> {
    if json && (args.cray || args.format != Format::Map) {
        let other = if args.cray { "--cray" } else { "--format" };
        return Err(Failure::usage(format!("{other} and --json are two formats; give one")));
    }
    let hosts = args.hosts.as_deref().map(distinct_hosts).transpose()?;
    let (grid, counts) = args.job(hosts.as_ref().map(Vec::len))?;
    let above = match args.switches.as_ref().zip(hosts.as_ref()) {
        Some((file, hosts)) => switches::read(file, args.topology_name.as_deref(), hosts)?,
        None => Levels::default(),
    };
    if args.format == Format::Svg && grid.ranks() > picture::grid::MOST_RANKS {
        return Err(Failure::usage(format!("a picture holds {} ranks", picture::grid::MOST_RANKS)));
    }
    let Order { map, crossings } = grid.order(&counts, &above.groups)?;
    let levels =
        above.groups.iter().zip(&crossings[1..]).enumerate().map(|(level, (groups, it))| {
            let switches = BTreeSet::from_iter(groups).len();
            Level { level, switches, crossing: it.ours, block_crossing: it.block }
        });
    let levels = Vec::from_iter(levels.filter(|level| level.switches > 1));
    if let Some(size) = args.tp {
        warn_of_split_groups(size, &map, &above);
    }

    let shares =
        levels.iter().map(|it| (place(&above, it.level), [it.crossing, it.block_crossing]));
    let of_nodes = ("node".to_owned(), [crossings[0].ours, crossings[0].block]);
    let shares = Vec::from_iter(std::iter::once(of_nodes).chain(shares));
    let packed = Packed::new(Text(Some(&map), args.dialect.into()), hosts.clone());
    match (args.format, &hosts) {
        _ if json => {
            let ([off_node, block_off_node], rank_to_node) = (shares[0].1, Streamed(|| map.iter()));
            let ordered =
                Ordered { packed, rank_to_node, off_node, block_off_node, levels: &levels };
            return output::json(&Report::new(Some(&map), ordered));
        }
        // The ranks in the order of the slots that they take, with a line for each node.
        _ if args.cray => output::stream(|out| {
            map.to_rank_lists().iter().filter(|ranks| !ranks.is_empty()).try_for_each(|ranks| {
                let ranks: Vec<String> = ranks.iter().map(u32::to_string).collect();
                writeln!(out, "{}", ranks.join(","))
            })
        })?,
        (Format::Hostfile, Some(hosts)) => output::stream(|out| {
            map.iter().try_for_each(|node| writeln!(out, "{}", hosts[node as usize]))
        })?,
        (Format::Svg, _) => {
            let layouts = [map.to_nodes(), ProcessMap::block(&counts)?.to_nodes()];
            output::line(picture::grid::draw(
                grid.sides(),
                &layouts,
                hosts.as_deref(),
                &above,
                &shares,
            ))?;
        }
        _ => packed.print()?,
    }
    for (place, shares) in shares {
        let [ours, block] = shares.map(|share| 100.0 * share);
        log::info!("{ours:.1}% of the traffic leaves its {place}; in block order {block:.1}%");
    }
    Ok(())
}

impl Args {
    /// The grid, and each node's ranks.
    fn job(&self, hosts: Option<usize>) -> Result<(Grid, Vec<u32>), Failure> {
        let given = self.tasks_per_node.as_deref().map(parse_task_counts).transpose()?;
        let counted = given.as_ref().map(|counts| counts.iter().copied().map(u64::from).sum());
        let tasks = self.tasks.map(u64::from).or(counted);
        let degrees = Degrees { tp: self.tp, cp: self.cp, ep: self.ep, pp: self.pp };
        let grid = match self.grid {
            Some(sides) => Grid::new(sides, self.traffic)?,
            None => degrees.grid(tasks.unwrap_or(0), self.traffic)?,
        };
        tasks.into_iter().chain(counted).try_for_each(|tasks| grid.check(tasks))?;
        let nodes = given
            .as_ref()
            .map(Vec::len)
            .or(self.nodes.map(|it| it as usize))
            .or(hosts)
            .unwrap_or(1);
        if let Some(hosts) = hosts.filter(|hosts| *hosts != nodes) {
            return Err(Failure::usage(format!(
                "--hosts names {hosts} nodes, and the job has {nodes}"
            )));
        }
        let ranks = grid.ranks();
        if given.is_none() && !(1..=ranks as usize).contains(&nodes) {
            return Err(Failure::usage(format!(
                "{nodes} nodes are more than the grid's {ranks} ranks"
            )));
        }
        Ok((grid, given.unwrap_or_else(|| grid::even_counts(ranks, nodes as u32))))
    }
}

/// What the traffic leaves when it crosses a level.
fn place(above: &Levels, level: usize) -> String {
    match (above.are_blocks, level) {
        (false, 0) => "leaf switch".to_owned(),
        (false, _) => format!("switch of level {level}"),
        (true, 0) => "block".to_owned(),
        (true, _) => format!("group of blocks of level {level}"),
    }
}

fn warn_of_split_groups(size: u32, map: &ProcessMap, above: &Levels) {
    let domain = |node: u32| if above.are_blocks { above.groups[0][node as usize] } else { node };
    let domains = Vec::from_iter(map.iter().map(domain));
    if domains.chunks(size as usize).any(|group| group.iter().any(|it| *it != group[0])) {
        let parts = if above.are_blocks { "blocks" } else { "nodes" };
        log::warn!("tensor groups of tp={size} span {parts}");
    }
}
