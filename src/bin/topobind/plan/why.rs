//! A plan as a table, beside what plain index order would give.

use std::fmt::{self, Display};

use serde::Serialize;
use topobind::gpu_bind::{Memory, Plan, SlowestLink, TaskPlan, View};
use topobind::picture::words::{number, printable};
use topobind::pmix_map::grid::Grid;
use topobind_node::idset::IdSet;
use topobind_node::topology::GpuIndex;

use super::Setting;
use crate::output::Table;

/// What index order gives a task, for the JSON.
#[derive(Serialize)]
pub struct Baseline<'a> {
    gpus: &'a [GpuIndex],
    slowest_link: Option<SlowestLink>,
    cpu_distance: Option<f64>,
}

impl<'a> Baseline<'a> {
    pub fn of(task: &'a TaskPlan) -> Self {
        Self { gpus: &task.gpus, slowest_link: task.slowest_link, cpu_distance: task.cpu_distance }
    }
}

/// The columns that have something to say of some tasks.
pub struct Columns {
    cpus: bool,
    numa: bool,
    memory: bool,
    adapter: bool,
    link: bool,
    distance: bool,
}

impl Columns {
    pub fn of<'a>(setting: &Setting, tasks: impl Iterator<Item = &'a TaskPlan> + Clone) -> Self {
        Self {
            cpus: tasks.clone().any(|task| !task.cpus.is_empty()),
            numa: setting.request.moves_cpus() && tasks.clone().any(|task| !task.numa.is_empty()),
            memory: tasks.clone().any(|task| task.memory != Memory::Keep),
            adapter: tasks.clone().any(|task| !task.ports.is_empty()),
            link: tasks.clone().any(|task| task.slowest_link.is_some()),
            distance: tasks.clone().any(|task| task.cpu_distance.is_some()),
        }
    }

    fn pick<T>(&self, cells: [T; 7]) -> impl Iterator<Item = T> {
        let shown =
            [true, self.cpus, self.numa, self.memory, self.adapter, self.link, self.distance];
        cells.into_iter().zip(shown).filter_map(|(cell, shown)| shown.then_some(cell))
    }

    pub fn header(&self, gpus: &'static str) -> impl Iterator<Item = &'static str> {
        self.pick([gpus, "CPUs", "NUMA", "Memory", "Adapter", "Slowest link", "CPU distance"])
    }

    pub fn cells(&self, task: &TaskPlan) -> impl Iterator<Item = String> {
        let cells = [
            Some(gpu_list(task.gpus.iter())),
            (!task.cpus.is_empty()).then(|| task.cpus.to_string()),
            (!task.numa.is_empty()).then(|| IdSet::from_iter(task.numa.clone()).to_string()),
            Some(task.memory.to_string()),
            (!task.ports.is_empty()).then(|| printable(&task.ports.join(","))),
            task.slowest_link.map(|link| format!("{} GB/s", number(link.gbps))),
            task.cpu_distance.map(|distance| format!("{distance:.1}")),
        ];
        self.pick(cells.map(|cell| cell.unwrap_or_else(|| "-".to_owned())))
    }
}

/// A few GPUs one by one, and many as ranges.
fn gpu_list<'a>(gpus: impl Iterator<Item = &'a GpuIndex>) -> String {
    let set: IdSet = gpus.map(|gpu| gpu.0 as u32).collect();
    match set.len() {
        ..=4 => set.iter().map(|gpu| gpu.to_string()).collect::<Vec<_>>().join(","),
        _ => set.to_string(),
    }
}

pub fn explain(setting: &Setting, plan: &Plan, plain: &Plan) -> String {
    let ours = Columns::of(setting, plan.tasks.iter());
    let theirs = Columns { cpus: false, numa: false, ..Columns::of(setting, plain.tasks.iter()) };
    let header = ours.header("GPUs").chain(["|"]).chain(theirs.header("Index order"));
    let mut table = Table::new(["Rank"].into_iter().chain(header));
    for (task, other) in plan.tasks.iter().zip(&plain.tasks) {
        let cells = ours.cells(task).chain(["|".to_owned()]).chain(theirs.cells(other));
        table.row([task.rank.to_string()].into_iter().chain(cells));
    }

    let mut notes = Vec::new();
    if let Some((ours, theirs)) = slowest(plan).zip(slowest(plain)) {
        let (ours, theirs) = (number(ours), number(theirs));
        notes.push(format!("Slowest link in any task: {ours} GB/s; in index order {theirs}."));
    }
    if let Some((ours, theirs)) = mean_distance(plan).zip(mean_distance(plain)) {
        notes.push(format!("Mean CPU distance: {ours:.1}; in index order {theirs:.1}."));
        notes.push("(0: a GPU's own CPUs, 1: its NUMA node, 2: its socket, 3: beyond.)".to_owned());
    }
    if let Some(Ok(grid)) = setting.request.grid(plan.tasks.len() as u64)
        && let Some((ours, theirs)) =
            slowest_neighbours(setting, &grid, plan).zip(slowest_neighbours(setting, &grid, plain))
    {
        let (ours, theirs) = (number(ours), number(theirs));
        notes.push(format!(
            "Slowest link between neighbours in the grid: {ours} GB/s; in index order {theirs}."
        ));
    }
    if setting.request.or(&Default::default()).view == Some(View::All)
        && let Some(task) = plan.tasks.first()
    {
        let lists =
            task.env.iter().filter(|(name, _)| topobind_node::topology::visibility::is_list(name));
        let lists = lists.filter_map(|(name, list)| Some((name, printable(list.as_ref()?))));
        notes.extend(lists.map(|(name, list)| format!("Every task has {name}={list}.")));
    }
    let remote = gpu_list(plan.tasks.iter().flat_map(|task| &task.remote_gpus));
    if !remote.is_empty() {
        notes.push(format!("GPUs remote from all CPUs of their task: {remote}."));
    }
    notes.extend(advice(plan));
    with_notes(&table, notes, setting, plan.optimal && plan.optimal_cores).to_string()
}

pub fn advice(plan: &Plan) -> Option<String> {
    Some(format!("Note: {}.", plan.advice.as_ref()?))
}

/// Two ranks use the best link between their GPUs.
fn slowest_neighbours(setting: &Setting, grid: &Grid, plan: &Plan) -> Option<f64> {
    let ranks: Vec<u32> = plan.tasks.iter().map(|task| task.rank.0).collect();
    let best_link = |(a, b, _): (usize, usize, u64)| {
        let (ours, theirs) = (&plan.tasks[a].gpus, &plan.tasks[b].gpus);
        let pairs = ours.iter().flat_map(|x| theirs.iter().map(move |y| (*x, *y)));
        pairs.map(|(x, y)| setting.node.link(x, y).gbps).max_by(f64::total_cmp)
    };
    grid.traffic_among(&ranks).into_iter().filter_map(best_link).min_by(f64::total_cmp)
}

/// The table, some notes, and those that every plan may need.
pub fn with_notes(
    table: impl Display,
    mut notes: Vec<String>,
    setting: &Setting,
    optimal: bool,
) -> impl Display {
    if !optimal {
        notes.push("The search reached its work limit: a better plan may exist.".to_owned());
    }
    if setting.simulated {
        notes.push("Links that a simulated check found weak count in this plan.".to_owned());
    }
    WithNotes(table, notes)
}

struct WithNotes<T>(T, Vec<String>);

impl<T: Display> Display for WithNotes<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let gap = if self.1.is_empty() { "" } else { "\n\n" };
        write!(f, "{}{gap}{}", self.0, self.1.join("\n"))
    }
}

fn slowest(plan: &Plan) -> Option<f64> {
    plan.tasks.iter().filter_map(|task| Some(task.slowest_link?.gbps)).min_by(f64::total_cmp)
}

/// Over all GPUs whose distance is known.
fn mean_distance(plan: &Plan) -> Option<f64> {
    let known =
        plan.tasks.iter().filter_map(|task| Some((task.cpu_distance?, task.gpus.len() as f64)));
    let (sum, gpus) =
        known.fold((0.0, 0.0), |(sum, gpus), (mean, count)| (sum + mean * count, gpus + count));
    (gpus > 0.0).then(|| sum / gpus)
}
