//! `topobind map order`.

use serde::Serialize;
use topobind::pmix_map::grid::{self, Grid, Order, Shape};
use topobind::pmix_map::{MAX_NODES, parse_task_counts};

use super::pack::{DialectName, Packed, Text};
use super::{Report, Streamed};
use crate::failure::Failure;
use crate::output;

#[derive(clap::Args)]
pub struct Args {
    /// The ranks' grid, such as 8x8x8. The last dimension varies fastest
    #[arg(long, value_parser = Shape::sides)]
    grid: Shape,
    /// The relative bytes along each dimension, such as 1x4x20 [default: all 1]
    #[arg(long, value_parser = Shape::traffic)]
    traffic: Option<Shape>,
    /// The job's nodes. They share the ranks evenly, and the first take what is left over
    #[arg(short = 'N', long, value_parser = clap::value_parser!(u32).range(1..=i64::from(MAX_NODES)))]
    #[arg(required_unless_present = "tasks_per_node")]
    nodes: Option<u32>,
    /// Each node's ranks in place of -N, as Slurm writes them: '8(x3),4'
    #[arg(long, value_name = "COUNTS", conflicts_with = "nodes")]
    tasks_per_node: Option<String>,
    /// The dialect to write
    #[arg(long, value_enum, default_value_t)]
    dialect: DialectName,
    /// Print the content of Cray MPICH's file MPICH_RANK_ORDER, for MPICH_RANK_REORDER_METHOD=3
    #[arg(long, conflicts_with = "dialect")]
    cray: bool,
}

#[derive(Serialize)]
struct Ordered<'a, T> {
    #[serde(flatten)]
    packed: Packed<'a>,
    rank_to_node: T,
    off_node: f64,
    block_off_node: f64,
}

pub fn run(args: Args, json: bool) -> Result<(), Failure> {
    if json && args.cray {
        return Err(Failure::usage("--cray and --json are two formats; give one"));
    }
    let grid = Grid::new(args.grid, args.traffic)?;
    let counts = match (&args.tasks_per_node, args.nodes) {
        (Some(counts), _) => parse_task_counts(counts)?,
        (None, nodes) => even_counts(grid.ranks(), nodes.unwrap_or(1))?,
    };
    let Order { map, off_node, block_off_node } = grid.order(&counts)?;
    let packed = Packed::new(Text(Some(&map), args.dialect.into()), None);
    if json {
        let rank_to_node = Streamed(|| map.iter());
        let ordered = Ordered { packed, rank_to_node, off_node, block_off_node };
        return output::json(&Report::new(Some(&map), ordered));
    }
    if args.cray {
        // The ranks in the order of the slots that they take, with a line for each node.
        output::stream(|out| {
            map.to_rank_lists().iter().filter(|ranks| !ranks.is_empty()).try_for_each(|ranks| {
                let ranks: Vec<String> = ranks.iter().map(u32::to_string).collect();
                writeln!(out, "{}", ranks.join(","))
            })
        })?;
    } else {
        packed.print()?;
    }
    let [ours, block] = [off_node, block_off_node].map(|share| 100.0 * share);
    log::info!("{ours:.1}% of the traffic leaves its node; in block order {block:.1}%");
    Ok(())
}

fn even_counts(ranks: u32, nodes: u32) -> Result<Vec<u32>, Failure> {
    if nodes > ranks {
        return Err(Failure::usage(format!(
            "{nodes} nodes are more than the grid's {ranks} ranks"
        )));
    }
    Ok(grid::even_counts(ranks, nodes))
}
