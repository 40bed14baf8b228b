//! `make demo`, whose rows the README repeats.

use std::process::Command;

use crate::cluster;
use crate::common::{self, Run};

#[test]
fn the_demo_shows_stock_slurm_beside_the_plugin() {
    let mut demo = Command::new(common::source("scripts/demo"));
    let run = Run::of(demo.arg(cluster::library()), "").exits(0);
    assert_eq!(run.stderr, "");
    let parts: Vec<&str> = run.stdout.split("\n$ srun").collect();
    let [opening, stock_dgx, dgx, stock_frontier, frontier] = parts[..] else { panic!("{run:?}") };
    assert!(opening.contains("simulated"));
    assert_eq!((dgx.matches("local").count(), dgx.matches("mlx5_").count()), (8, 8));
    assert_eq!(frontier.matches("one card, local").count(), 4);
    if cluster::release() == 2205 {
        assert_eq!(stock_dgx.matches("wrong socket").count(), 4);
        assert_eq!(stock_frontier.matches("wrong NUMA node").count(), 3);
        let rows = include_str!("../../README.md").lines().filter(|line| line.starts_with("  "));
        let shown: Vec<&str> =
            rows.filter(|row| row.contains("socket") || row.ends_with("local")).collect();
        assert!(shown.len() > 4 && shown.iter().all(|row| run.stdout.contains(row)), "{shown:?}");
    } else {
        common::not_in_this_slurm("the stock placement of 22.05, which the README shows");
    }
}
