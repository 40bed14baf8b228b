//! `plan --map`: every node of a job.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde::{Serialize, Serializer};
use topobind::gpu_bind::{self, Plan, Rank, TaskPlan};
use topobind::pmix_map::{self, ProcessMap};
use topobind_node::idset::IdSet;

use super::why::{self, Columns};
use super::{Args, MOST_TASKS, Setting};
use crate::failure::Failure;
use crate::input;
use crate::output::{self, Rows};

/// The plans of a job. Most of its nodes are alike, and share one.
struct Job {
    plans: Vec<Plan>,
    /// For each rank: its node, that node's plan, and its local rank.
    places: Vec<(u32, usize, usize)>,
}

#[derive(Serialize)]
struct Report<'a> {
    version: u32,
    optimal: bool,
    simulated: bool,
    tasks: &'a Job,
}

#[derive(Serialize)]
struct PlacedTask {
    node: u32,
    local_rank: usize,
    #[serde(flatten)]
    task: TaskPlan,
}

impl Serialize for Job {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut node_ranks = BTreeMap::new();
        serializer.collect_seq((0..).zip(&self.places).map(|(rank, &(node, plan, local_rank))| {
            let (mut task, next) = (self.plans[plan].tasks[local_rank].clone(), node_ranks.len());
            task.renumber(Rank(rank), *node_ranks.entry(node).or_insert(next as u32));
            PlacedTask { node, local_rank, task }
        }))
    }
}

pub fn run(setting: &Setting, map: &str, args: &Args) -> Result<(), Failure> {
    let job = Job::plan(setting, &read(map, args.tasks)?, args)?;
    let optimal = job.plans.iter().all(|plan| plan.optimal);
    let notes: BTreeSet<&String> = job.plans.iter().flat_map(|plan| &plan.notes).collect();
    notes.iter().for_each(|note| log::warn!("{note}"));
    if args.json {
        return output::json(&Report {
            version: 1,
            optimal,
            simulated: setting.simulated,
            tasks: &job,
        });
    }
    let columns = Columns::of(setting, job.plans.iter().flat_map(|plan| &plan.tasks));
    let header = ["Rank", "Node"].into_iter().chain(columns.header("GPUs")).map(str::to_owned);
    let cells = |plan: &Plan| {
        Vec::from_iter(plan.tasks.iter().map(|task| Vec::from_iter(columns.cells(task))))
    };
    let cells = Vec::from_iter(job.plans.iter().map(cells));
    let rows = job.places.iter().enumerate().map(|(rank, &(node, plan, local_rank))| {
        [&[rank.to_string(), node.to_string()], &cells[plan][local_rank][..]].concat()
    });
    let table = Rows(std::iter::once(Vec::from_iter(header)).chain(rows));
    // Nodes that share a plan differ in their ranks, so the advice is that of the first such node.
    let advice = job.plans.iter().find_map(why::advice).into_iter().collect();
    output::line(why::with_notes(&table, advice, setting, optimal))
}

fn read(map: &str, tasks: Option<u32>) -> Result<ProcessMap, Failure> {
    let text =
        if map == "-" { input::text(Path::new(map), pmix_map::MAX_TEXT)? } else { map.to_owned() };
    let map = ProcessMap::parse(&text, tasks)?.ok_or_else(|| {
        Failure::usage("the map is empty, which means that the layout is unknown")
    })?;
    if map.tasks() > MOST_TASKS {
        return Err(Failure::usage(format!(
            "the map has {} tasks, and at most {MOST_TASKS} are planned",
            map.tasks()
        )));
    }
    Ok(map)
}

impl Job {
    fn plan(setting: &Setting, map: &ProcessMap, args: &Args) -> Result<Self, Failure> {
        let Setting { node: topology, request, step, .. } = setting;
        let (nodes, tasks) = (map.to_rank_lists(), map.tasks());
        // Masks go by rank if there is one for each, and else by local rank.
        let by_rank = args.masks.given().len() == tasks as usize;
        let fullest = nodes.iter().map(Vec::len).max().unwrap_or(0);
        let masks =
            args.masks.for_tasks(setting, Some(if by_rank { tasks as usize } else { fullest }))?;

        let mut job = Self { plans: Vec::new(), places: vec![(0, 0, 0); tasks as usize] };
        let (mut known, grid) = (BTreeMap::new(), request.grid(tasks.into()).and_then(Result::ok));
        let counts = Vec::from_iter(BTreeSet::from_iter(map.task_counts()));
        let step = step.clone().beside_nodes(counts, false);
        for (node, ranks) in (0..).zip(&nodes).filter(|(_, ranks)| !ranks.is_empty()) {
            let mask =
                |(local, rank): (usize, &u32)| &masks[if by_rank { *rank as usize } else { local }];
            let own: Vec<&IdSet> = ranks.iter().enumerate().map(mask).collect();
            // A plan depends on the ranks only through which of them are neighbours.
            let next = ranks.iter().cycle().skip(1);
            let follow: Vec<bool> =
                ranks.iter().zip(next).map(|(a, b)| (a + 1) % tasks == *b).collect();
            let neighbours = grid.as_ref().map(|grid| grid.traffic_among(ranks));
            let place = *known.entry((follow, neighbours, own.clone())).or_insert(job.plans.len());
            if place == job.plans.len() {
                let local = ranks.iter().copied().map(Rank).zip(own.into_iter().cloned());
                let plan =
                    gpu_bind::plan(topology, request, &step.clone().tasks(local).job_tasks(tasks));
                job.plans
                    .push(plan.map_err(|error| Failure::usage(format!("node {node}: {error}")))?);
            }
            for (local_rank, rank) in ranks.iter().enumerate() {
                job.places[*rank as usize] = (node, place, local_rank);
            }
        }
        Ok(job)
    }
}
