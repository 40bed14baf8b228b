//! Twin runs: a job that works without topobind works with it, and keeps all that its user said.
//!
//! `PROPTEST_CASES` is 32 times the number of jobs.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, TestRunner};

use crate::cluster::{Cluster, Task, plugin_line, plugin_lines};
use crate::common::Run;
use crate::mi250x;

#[derive(Clone, Copy, Debug)]
enum Start {
    Srun,
    /// The job has the options, and its step inherits them.
    Inherited,
    /// The step has them, in a job of whole nodes.
    InJob,
    /// The same, started from a task of another step.
    Nested,
}

#[derive(Clone, Debug)]
struct Job {
    start: Start,
    nodes: usize,
    /// Those that also describe an allocation.
    resources: String,
    /// Those that only a step takes.
    binding: String,
    variables: &'static str,
    cpus_per_task: Option<usize>,
}

fn jobs() -> impl Strategy<Value = Job> {
    let one_of = |words: &'static str| select(Vec::from_iter(words.split('|')));
    let start = select(vec![Start::Srun, Start::Inherited, Start::InJob, Start::Nested]);
    let size = (
        1..=2usize,
        1..=8usize,
        0..3usize,
        select(vec![None, None, Some(1), Some(3), Some(8), Some(20)]),
    );
    let resources = [
        "--gpus-per-node=8|--gpus-per-node=8|--gpus-per-node=3|--gres=gpu:4|--gpus=4|--gpus-per-task=1|--gpus-per-task=2|--gpus-per-node=2 --cpus-per-gpu=12",
        "||--exclusive",
        "||||-m block|-m cyclic|-m block:block|-m plane=2",
    ];
    let binding = [
        "|||||--cpu-bind=none|--cpu-bind=cores|--cpu-bind=map_cpu:0",
        "||||--mem-bind=none|--mem-bind=map_mem:0",
        "||||--export=NONE|--export=ALL,MASTER_PORT=1234",
    ];
    let variables = one_of("|||MASTER_ADDR=mine|RANK=77 LOCAL_RANK=7|OMP_NUM_THREADS=2");
    (start, size, resources.map(one_of), binding.map(one_of), variables).prop_map(
        |(start, (nodes, each, spelling, cpus_per_task), resources, binding, variables)| {
            let tasks = match spelling {
                0 => format!("--ntasks-per-node={each}"),
                1 => format!("-n{}", nodes * each),
                _ => format!("-n{}", nodes * each + 1),
            };
            let cpus = cpus_per_task.map(|count| format!("-c{count}")).unwrap_or_default();
            let resources = format!("-N{nodes} {tasks} {cpus} {}", resources.join(" "));
            Job { start, nodes, resources, binding: binding.join(" "), variables, cpus_per_task }
        },
    )
}

impl Job {
    fn script(&self, request: &str) -> String {
        let Self { nodes, resources, binding, variables, .. } = self;
        // A step that has to wait never ends here, and so counts as one that does not work.
        let step = format!("-Q --immediate=10 {binding} {request} $PWD/probe");
        let whole = format!("salloc -Q -N{nodes} --exclusive --gpus-per-node=8");
        let launch = match self.start {
            Start::Srun => format!("srun {resources} {step}"),
            Start::Inherited => format!("salloc -Q {resources} srun {step}"),
            Start::InJob => format!("{whole} srun {resources} {step}"),
            Start::Nested => {
                let resources = resources.replace("--exclusive", "");
                let outer =
                    if request.is_empty() { "" } else { "--gpu-bind=topo:for=torch:gpus=1" };
                format!(
                    "{whole} srun -N1 -n1 --cpu-bind=none {outer} srun --overlap {resources} {step}"
                )
            }
        };
        format!("{variables} timeout -k 5 25 {launch}")
    }

    fn says(&self, option: &str) -> bool {
        self.resources.contains(option) || self.binding.contains(option)
    }

    #[track_caller]
    fn assert_no_worse(&self, stock: &[Task], run: &Run, script: &str) {
        let (ours, context) = (Task::all(run), format!("{script}\n{}", run.stderr));
        assert_eq!(run.code, Some(0), "{context}");
        let by_node = |tasks: &'_ [Task]| {
            let mut nodes: BTreeMap<String, Vec<Task>> = BTreeMap::new();
            tasks.iter().for_each(|it| {
                nodes.entry(it.env["SLURM_NODEID"].clone()).or_default().push(it.clone())
            });
            Vec::from_iter(nodes.into_values())
        };
        let counts = |tasks| Vec::from_iter(by_node(tasks).iter().map(Vec::len));
        assert_eq!(counts(&ours), counts(stock), "{context}");

        for (task, twin) in ours.iter().zip(stock) {
            let keeps =
                |name: &str| assert_eq!(task.var(name), twin.var(name), "{name}: {context}");
            let stated =
                [("-m ", "SLURM_NODEID"), ("--mem-bind", "memory"), ("MASTER_PORT", "MASTER_PORT")];
            stated.iter().filter(|(option, _)| self.says(option)).for_each(|(_, name)| keeps(name));
            if twin.var("MASTER_ADDR") == Some("mine") {
                keeps("MASTER_ADDR");
            }
            // A nested step, or one on 22.05 that does not inherit `-c`, may get fewer CPUs on a node than
            // that asks for. Its tasks then share what there is.
            let node = twin.var("SLURM_NODEID");
            let peers = Vec::from_iter(stock.iter().filter(|it| it.var("SLURM_NODEID") == node));
            let held = BTreeSet::from_iter(peers.iter().flat_map(|it| it.cpus.iter())).len();
            let asked =
                self.cpus_per_task.unwrap_or(1).min(twin.cpus.len()).min(held / peers.len());
            assert!(task.cpus.len() >= asked, "rank {} has {}: {context}", task.rank, task.cpus);
        }
        for (tasks, twins) in by_node(&ours).iter().zip(by_node(stock)) {
            if self.says("--cpu-bind") {
                assert!(tasks.iter().zip(&twins).all(|(a, b)| a.cpus == b.cpus), "{context}");
            }
            if !script.contains("--gpu-bind") {
                let held = |tasks: &[Task]| {
                    BTreeSet::from_iter(tasks.iter().flat_map(|it| it.cpus.iter())).len()
                };
                assert!(held(tasks) + tasks.len() > held(&twins), "{context}");
            }
            let in_view = |tasks: &[Task]| {
                let lists = tasks.iter().filter_map(|task| task.var(crate::ROCR));
                BTreeSet::from_iter(lists.flat_map(|list| list.split(','))).len()
            };
            // A nested step inherits the job's GPUs, however few it asks for.
            let each = (1..=2).find(|count| self.says(&format!("--gpus-per-task={count}")));
            let due = in_view(&twins).min(each.map_or(usize::MAX, |each| each * tasks.len()));
            assert!(in_view(tasks) >= due, "fewer GPUs are in view: {context}");
            // A site's default leaves in view what a program would have found without it.
            let own = tasks.iter().filter_map(|task| task.var("TOPOBIND_GPUS"));
            let used = BTreeSet::from_iter(own.flat_map(|list| list.split(','))).len();
            let is_told = plugin_lines(run).iter().any(|line| line.contains("idle"));
            assert!(used >= due || is_told || !script.contains("topo"), "{context}");
        }
    }
}

/// Whether the job works at all.
fn compare(cluster: &Cluster, job: &Job) -> bool {
    cluster.set_plugstack("");
    let stock = cluster.sh(&job.script(""));
    let twins = Task::all(&stock);
    if stock.code != Some(0) || twins.is_empty() {
        return false;
    }
    let side = (1..=twins.len().isqrt()).rfind(|side| twins.len().is_multiple_of(*side)).unwrap();
    let grid = format!("grid={side}x{}", twins.len() / side);
    for keys in ["for=mpi", "for=torch", "for=jax", &grid, ""] {
        let default = if keys.is_empty() { "default=topo:for=torch" } else { "" };
        cluster.set_plugstack(&plugin_line(&format!("topology=mi250x {default}")));
        let request =
            if keys.is_empty() { String::new() } else { format!("--gpu-bind=topo:{keys}") };
        let script = job.script(&request);
        job.assert_no_worse(&twins, &cluster.sh(&script), &script);
    }
    true
}

#[test]
fn a_job_that_works_without_topobind_works_with_it() {
    let cluster = mi250x().nodes(2).start();
    let default = Config::default();
    let config = Config { cases: default.cases / 32, max_shrink_iters: 0, ..default };
    let (drawn, working) = (config.cases, Cell::new(0));
    let outcome = TestRunner::new(config).run(&jobs(), |job| {
        working.set(working.get() + u32::from(compare(&cluster, &job)));
        Ok(())
    });
    outcome.unwrap();
    println!("{} of {drawn} jobs work without topobind, and all of those with it", working.get());
    assert!(4 * working.get() >= drawn, "too few of the jobs are valid to show anything");
}
