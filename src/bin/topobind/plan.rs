//! `topobind plan`.

mod job;
mod masks;
mod why;

use std::path::PathBuf;

use serde::Serialize;
use topobind::gpu_bind::{self, Plan, PlanError, Rank, Request, Step};
use topobind::picture;
use topobind_node::idset::IdSet;
use topobind_node::sys::interfaces;
use topobind_node::sys::store::{self, Store};
use topobind_node::topology::visibility::own_variable;
use topobind_node::topology::{GpuIndex, Topology};
use topobind_node::weak_links;

use crate::failure::{Exit, Failure};
use crate::node::NodeArgs;
use crate::{output, topo};

/// The most tasks that are planned, on all nodes together.
const MOST_TASKS: u32 = 1 << 20;
/// The default `MASTER_PORT` of torchrun.
const TORCH_PORT: u16 = 29_500;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    node: NodeArgs,

    /// The number of tasks on the node, or with --map in the job
    #[arg(short = 'n', long = "ntasks", value_name = "TASKS")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=i64::from(MOST_TASKS)))]
    #[arg(required_unless_present_any = ["map", "task_cpus"])]
    tasks: Option<u32>,

    /// The binding, as after srun's --gpu-bind=
    ///
    /// topo[:key=value]..., with the keys for=mpi|torch|torchrun|jax, gpus=N, view=own|all,
    /// env=auto|rocr|hip|cuda, cores=N|auto, cpus=keep|near, mem=keep|preferred|bind,
    /// nic=keep|near, omp=keep|threads, tp=N, cp=N, ep=N, pp=N,
    /// grid=AxBxC, traffic=AxBxC and weights=bandwidth|link-type.
    #[arg(long, alias = "gpu-bind", value_name = "BINDING", default_value = "topo")]
    bind: String,

    /// The GPUs that the step has, such as 0-3,6 [default: all]
    #[arg(long, value_name = "LIST")]
    gpus: Option<IdSet>,

    /// GPUs that must be in the plan
    #[arg(long, value_name = "LIST")]
    require: Option<IdSet>,

    /// The CPUs that the step has, from which cores= takes [default: those of the tasks, or else all]
    #[arg(long, value_name = "LIST", value_parser = masks::list_or_mask)]
    cpus: Option<IdSet>,

    #[command(flatten)]
    masks: masks::Args,

    /// Plan every node of a job with this process map, or `-` to read one from standard input
    #[arg(long, value_name = "MAP")]
    map: Option<String>,

    /// Avoid the links that `check` has stored here as weak
    ///
    /// For the running node, the default is /var/lib/topobind.
    #[arg(long, value_name = "DIR")]
    state: Option<PathBuf>,

    /// With `sim`, also avoid the links that a simulated check found weak
    #[arg(long, value_name = "NAME", value_parser = topobind::config::backends())]
    backend: Option<String>,

    /// How to show the plan
    #[arg(long, value_enum, default_value_t = Format::Table)]
    format: Format,

    /// Write the plan, with each task's environment, as JSON
    #[arg(long, conflicts_with = "format")]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    /// Each task's GPUs, beside those of plain index order
    Table,
    /// A picture of the node, with the tasks by colour
    Svg,
}

/// What is the same on every node of a job.
struct Setting {
    node: Topology,
    request: Request,
    /// The GPUs, without tasks.
    step: Step,
    /// The CPUs that the user gave the step.
    cpus: Option<IdSet>,
    /// Whether the findings of a simulated check count.
    simulated: bool,
}

/// The JSON of one node.
#[derive(Serialize)]
struct Report<'a> {
    #[serde(flatten)]
    plan: &'a Plan,
    simulated: bool,
    index_order: Vec<why::Baseline<'a>>,
}

pub fn run(args: Args) -> Result<Exit, Failure> {
    let setting = args.setting()?;
    if let Some(map) = &args.map {
        if args.format == Format::Svg {
            return Err(Failure::usage("--format svg draws one node, and does not go with --map"));
        }
        job::run(&setting, map, &args)?;
        return Ok(Exit::Done);
    }

    let Setting { node, request, step, simulated, .. } = &setting;
    let masks = args.masks.for_tasks(&setting, args.tasks.map(|tasks| tasks as usize))?;
    let step = step.clone().tasks((0..).map(Rank).zip(masks));
    let plan = gpu_bind::plan(node, request, &step).map_err(|error| match error {
        PlanError::Grid(_) => Failure::usage(format!("{error}; for several nodes, give --map")),
        other => other.into(),
    })?;
    plan.notes.iter().for_each(|note| log::warn!("{note}"));
    let plain = gpu_bind::index_order(node, request, &step)?;
    if args.json {
        let index_order = plain.tasks.iter().map(why::Baseline::of).collect();
        output::json(&Report { plan: &plan, simulated: *simulated, index_order })?;
    } else if args.format == Format::Svg {
        let tasks = picture::words::count(plan.tasks.len(), "task");
        let caption =
            format!("{tasks}, --gpu-bind={request}{}", if *simulated { ", simulated" } else { "" });
        output::line(picture::draw(node, Some(&plan), &caption))?;
    } else {
        output::line(why::explain(&setting, &plan, &plain))?;
    }
    Ok(Exit::Done)
}

impl Args {
    fn setting(&self) -> Result<Setting, Failure> {
        let asked: Request = self.bind.parse()?;
        if self.map.as_deref() == Some("-")
            && self.node.sources().iter().any(|it| it.as_os_str() == "-")
        {
            return Err(Failure::usage("only one of --map and --topology can read standard input"));
        }
        let mut node = self.node.load()?;
        topo::with_gpus(&node)?;
        let simulated = self.backend.as_deref() == Some("sim");
        self.weaken(&mut node, simulated);

        let indices =
            |list: &IdSet| list.iter().map(|gpu| GpuIndex(gpu as usize)).collect::<Vec<_>>();
        let visible =
            || node.gpus().iter().filter(|gpu| !gpu.hidden).map(|gpu| gpu.index).collect();
        // Under Slurm the plugin supplies the address of rank 0's node and a free port.
        let mut step = Step::with_gpus(&node, self.gpus.as_ref().map_or_else(visible, indices))
            .require(self.require.iter().flat_map(indices))
            .environment(own_variable)
            .rendezvous(Some("localhost".to_owned()), Some(TORCH_PORT));
        if self.node.sources().is_empty() {
            step = step.interfaces(interfaces::for_tcp());
        }
        if let Some(cpus) = &self.cpus {
            masks::check_pool(&node, cpus)?;
            step = step.cpus(cpus.clone());
        }
        let request = asked.resolve(false, &Request::default(), self.masks.options());
        Ok(Setting { node, request, step, cpus: self.cpus.clone(), simulated })
    }

    /// Lowers the stored weak links, and says which wires they are.
    fn weaken(&self, node: &mut Topology, simulated: bool) {
        let running = self.node.sources().is_empty().then(|| store::DEFAULT_DIR.into());
        let Some(dir) = self.state.clone().or(running) else { return };
        if self.state.is_some() && !dir.is_dir() {
            log::warn!("no state is stored in {}", dir.display());
        }
        let sound = node.clone();
        weak_links::apply(&Store::new(dir), node, simulated);
        let packages = picture::words::Package::all(&sound);
        for (at, a) in packages.iter().enumerate() {
            for b in &packages[at + 1..] {
                let Some((before, now)) = a.link(&sound, b).zip(a.link(node, b)) else { continue };
                let routed =
                    before.kind == topobind_node::topology::LinkKind::Xgmi && !before.direct;
                if now.gbps < before.gbps && !routed {
                    let [before, now] = [before, now].map(|link| picture::words::number(link.gbps));
                    log::info!(
                        "the link of GPU {a} and GPU {b} is weak: it counts as {now} GB/s, not {before}"
                    );
                }
            }
        }
    }
}
