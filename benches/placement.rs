//! How long a plan takes, over every task count and size, with several kinds of CPU masks.

#[path = "common/mod.rs"]
mod common;

use std::hint::black_box;
use std::process::Command;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use serde_json::json;
use topobind::gpu_bind::{self, Rank, Request, Step};
use topobind_node::idset::IdSet;
use topobind_node::topology::{GpuIndex, Topology};

/// How Slurm may have bound the tasks.
#[derive(Clone, Copy, Debug)]
enum Masks {
    Unbound,
    /// An even share of consecutive CPUs each.
    Block,
    /// One CPU each, on one NUMA node after another.
    Cyclic,
    /// One CPU each, from the first.
    Packed,
}

impl Masks {
    fn of(self, node: &Topology, tasks: usize, task: usize) -> IdSet {
        let second: IdSet = node.cores().iter().flat_map(|core| core.iter().skip(1)).collect();
        let nodes = node.numa().iter().filter(|numa| !numa.cpus.is_empty());
        let first_thread = |cpu: &u32| !second.contains(*cpu);
        let nodes: Vec<Vec<u32>> =
            nodes.map(|numa| numa.cpus.iter().filter(first_thread).collect()).collect();
        let (all, share) = (nodes.concat(), (nodes.concat().len() / tasks).max(1));
        match self {
            _ if all.is_empty() => IdSet::new(),
            Self::Unbound => IdSet::new(),
            Self::Block => all.iter().cycle().skip(task * share).take(share).copied().collect(),
            Self::Cyclic => {
                let home = &nodes[task % nodes.len()];
                IdSet::from_iter([home[task / nodes.len() % home.len()]])
            }
            Self::Packed => IdSet::from_iter([all[task % all.len()]]),
        }
    }
}

struct Timing {
    time: Duration,
    case: String,
    optimal: bool,
}

/// The least CPU time of a few runs, and whether the plan is proven best. The slowest of thousands
/// of cases by the wall clock would be whichever was interrupted.
fn time_plan(node: &Topology, request: &Request, step: &Step) -> (Duration, bool) {
    let now = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).expect("a time");
    let (begun, mut least, mut optimal) = (now(), Duration::MAX, false);
    for _ in 0..8 {
        let start = now();
        let plan = black_box(gpu_bind::plan(node, request, step)).expect("a plan");
        (least, optimal) = (least.min(now() - start), plan.optimal);
        if now() - begun > Duration::from_millis(60) {
            break;
        }
    }
    (least, optimal)
}

/// Every task count up to `most_tasks` with every size, and with the GPUs shared out; slowest last.
fn survey(node: &Topology, gpus: usize, most_tasks: usize, keys: &str) -> Vec<Timing> {
    let has_cpus = node.numa().iter().any(|numa| !numa.cpus.is_empty());
    let styles = [Masks::Unbound, Masks::Block, Masks::Cyclic, Masks::Packed];
    let mut timings = Vec::new();
    for tasks in 1..=most_tasks {
        for style in &styles[..if has_cpus { 4 } else { 1 }] {
            let masks = (0..tasks).map(|task| (Rank(task as u32), style.of(node, tasks, task)));
            let step = Step::with_gpus(node, (0..gpus).map(GpuIndex)).tasks(masks);
            let sizes = (1..=gpus / tasks).map(|size| format!(":gpus={size}"));
            for size in sizes.chain((!gpus.is_multiple_of(tasks)).then(String::new)) {
                let request: Request = format!("topo{size}{keys}").parse().expect("a request");
                let (time, optimal) = time_plan(node, &request, &step);
                timings.push(Timing {
                    time,
                    case: format!("{tasks} tasks, {request}, {style:?}"),
                    optimal,
                });
            }
        }
    }
    timings.sort_by_key(|timing| timing.time);
    timings
}

/// Prints the slowest case, and the median. A target is met only if every plan is proven best.
fn report(name: &str, timings: &[Timing], limits: [Option<Duration>; 2]) {
    let unproven = timings.iter().filter(|timing| !timing.optimal).count();
    let (slowest, median) = (&timings[timings.len() - 1], &timings[timings.len() / 2]);
    let rows = [
        (format!("{name}: slowest of {} ({})", timings.len(), slowest.case), slowest.time),
        (format!("{name}: median"), median.time),
    ];
    for ((case, time), limit) in rows.into_iter().zip(limits) {
        let note =
            if unproven > 0 { format!(", {unproven} at the work limit") } else { String::new() };
        let goal =
            limit.map(|limit| (format!("under {limit:?}, exact"), time < limit && unproven == 0));
        let target = goal.as_ref().map(|(goal, met)| (goal.as_str(), *met));
        common::row(&case, &format!("{}{note}", common::show(time)), "", target);
    }
}

/// GPUs, cores, memory and adapters from a whole node, for 1 to 8 tasks.
fn whole_rank(name: &str, node: &Topology) {
    let all = node.numa().iter().fold(IdSet::new(), |all, numa| all.union(&numa.cpus));
    let request: Request = "topo:for=mpi".parse().expect("a request");
    let time = |tasks: u32| {
        let step = Step::whole_node(node).tasks((0..tasks).map(|task| (Rank(task), all.clone())));
        let (time, optimal) = time_plan(node, &request, &step);
        Timing { time, case: format!("{tasks} tasks"), optimal }
    };
    let mut timings: Vec<Timing> = (1..=8).map(time).collect();
    timings.sort_by_key(|timing| timing.time);
    report(&format!("{name}, for=mpi"), &timings, [Some(Duration::from_micros(150)), None]);
}

fn recorded(file: &str) -> Option<Topology> {
    let path = common::corpus(&format!("machines/{file}"))?;
    let mut topo = Command::new(common::PROGRAM);
    let snapshot =
        topo.args(["topo", "--json", "--topology"]).arg(path).output().expect("topobind");
    Some(serde_json::from_slice(&snapshot.stdout).expect("a snapshot"))
}

fn main() {
    let builtin = |name| Topology::builtin(name).expect("a built-in machine");
    let micros = |micros| Some(Duration::from_micros(micros));
    common::section("Placement: CPU time of a whole plan, with every task's environment");

    for name in ["mi250x", "dgx1", "mi300x", "dgx-h100"] {
        let timings = survey(&builtin(name), 8, 16, "");
        report(name, &timings, [micros(100), None]);
    }
    for file in ["nccl/mi250-16gcd.xml", "hwloc/dgx2-v100-nvswitch.xml"] {
        if let Some(node) = recorded(file) {
            report(file, &survey(&node, 16, 32, ""), [micros(5_000), None]);
        }
    }
    for name in ["mi250x", "dgx-h100"] {
        whole_rank(name, &builtin(name));
    }
    let limits = [micros(20_000), micros(1_000)];
    if let Some(node) = recorded("kfd/mi300x-cpx-63.tar.gz") {
        report("kfd/mi300x-cpx-63", &survey(&node, 63, 64, ""), limits);
        let timings = survey(&node, 63, 1, ":weights=link-type");
        report("kfd/mi300x-cpx-63, one task by link type", &timings, [limits[0], None]);
    }
    let partitioned = builtin("mi300x-cpx");
    for gpus in [63, 64] {
        let name = format!("mi300x-cpx, {gpus} partitions");
        report(&name, &survey(&partitioned, gpus, 64, ""), limits);
        let timings = survey(&partitioned, gpus, 8, ":weights=link-type");
        report(&format!("{name}, up to 8 tasks by link type"), &timings, [limits[0], None]);
    }
    report(
        "mi300x-cpx, 64 partitions, for=mpi",
        &survey(&partitioned, 64, 64, ":for=mpi"),
        [limits[0], None],
    );
    let timings = survey(&builtin("mi250x"), 8, 16, ":cpus=near");
    report("mi250x, cpus=near", &timings, [None; 2]);
    at_the_limits();
}

/// The largest inputs: a machine on which the search gives up, and a node full of tasks.
fn at_the_limits() {
    let gpus: Vec<_> = (0..256).map(|index| json!({"index": index, "vendor": "amd"})).collect();
    let link = |a: u64, b: u64| json!({"a": a, "b": b, "gbps": 20 + (a * 7919 + b).pow(2) % 181});
    let links: Vec<_> = (0..256).flat_map(|a| (a + 1..256).map(move |b| link(a, b))).collect();
    let snapshot = json!({"version": 1, "gpus": gpus, "links": links});
    let chaotic: Topology = serde_json::from_value(snapshot).expect("a snapshot");
    let mi250x = Topology::builtin("mi250x").expect("a built-in machine");
    for (name, node, tasks) in [
        ("256 GPUs with random links, 64 tasks", &chaotic, 64),
        ("mi250x, 1,024 tasks", &mi250x, 1024),
    ] {
        let masks = (0..tasks).map(|task| (Rank(task as u32), Masks::Cyclic.of(node, tasks, task)));
        let step = Step::whole_node(node).tasks(masks);
        let (time, _) = time_plan(node, &Request::default(), &step);
        common::row(name, &common::show(time), "", None);
    }
}
