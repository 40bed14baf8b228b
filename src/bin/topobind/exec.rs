//! `topobind exec`: places one rank, and becomes its program.
//!
//! The ranks of a node never talk. Each plans the whole node from facts that are the same for all
//! of them, and takes its own part.

mod cpus;
mod rank_zero;
mod rendezvous;

use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::process::CommandExt;
use std::process::Command;

use cpus::Cpus;
use rendezvous::Rendezvous;
use topobind::assignment::{self, Assignment, containers};
use topobind::gpu_bind::{self, Cores, LauncherOptions, Preset, Rank, Request, Shape, Step};
use topobind_node::sys::interfaces;
use topobind_node::sys::placement::{self, MemoryPolicy};
use topobind_node::sys::store::{self, Store};
use topobind_node::topology::visibility::{Visibility, own_variable};
use topobind_node::topology::{GpuIndex, Topology};
use topobind_node::weak_links;

use crate::failure::{Exit, Failure};
use crate::launcher::{self, Place, SLURM, number};
use crate::node::NodeArgs;

#[derive(clap::Args)]
pub struct Args {
    /// The binding, as after srun's --gpu-bind=
    ///
    /// topo[:key=value]..., such as topo:for=mpi. It has cores=auto unless it names cores= or cpus=.
    #[arg(long, alias = "gpu-bind", value_name = "BINDING", default_value = "topo")]
    bind: String,

    #[command(flatten)]
    node: NodeArgs,

    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    program: Vec<OsString>,
}

pub fn run(args: Args) -> Result<Exit, Failure> {
    let asked: Request = args.bind.parse()?;
    let place = Place::find()?.ok_or_else(Place::missing)?;
    let request = resolve(&asked, &place);
    if args.node.sources().iter().any(|source| source.as_os_str() == "-") {
        return Err(Failure::usage(
            "--topology cannot read standard input, which is the program's",
        ));
    }
    let mut program = Command::new(&args.program[0]);
    program.args(&args.program[1..]);
    match args.node.load_running() {
        Ok((mut node, _)) => {
            if args.node.sources().is_empty() {
                weak_links::apply(&Store::new(store::DEFAULT_DIR), &mut node, false);
            }
            Placer { node: &node, place: &place, request }.apply(&mut program)?;
        }
        Err(failure) if args.node.sources().is_empty() => {
            warn_once(&place, &format!("not bound: {}", failure.message));
        }
        Err(failure) => return Err(failure),
    }

    let error = program.exec();
    Err(Failure {
        exit: if error.kind() == ErrorKind::NotFound { Exit::NotFound } else { Exit::CannotRun },
        message: format!("cannot run {}: {error}", args.program[0].display()),
    })
}

/// The request that holds, with `cores=auto` where it says nothing of the CPUs.
fn resolve(asked: &Request, place: &Place) -> Request {
    let of_slurm =
        |name| own_variable(name).filter(|value| *place.launcher == SLURM && !value.is_empty());
    let count = |name| of_slurm(name)?.parse::<usize>().ok();
    // A policy that the process came with is the user's, as from numactl.
    let has_policy = placement::memory_policy().is_ok_and(|policy| policy != MemoryPolicy::Default);
    let is_users = has_policy && !assignment::leftovers::are_in(&own_variable);
    let options = LauncherOptions {
        cpus_per_task: count("SLURM_CPUS_PER_TASK"),
        cpus_for_gpus: count("SLURM_CPUS_PER_GPU")
            .zip(count("SLURM_GPUS_ON_NODE"))
            .map(|(each, gpus)| each.saturating_mul(gpus) / place.local_size.max(1) as usize),
        // Slurm reports its automatic binding as masks too. It writes only those with `0x`.
        cpu_bind: of_slurm("SLURM_CPU_BIND_TYPE").is_some_and(|kind| kind.contains("map_"))
            || of_slurm("SLURM_CPU_BIND_LIST").is_some_and(|list| !list.starts_with("0x")),
        mem_bind: of_slurm("SLURM_MEM_BIND_TYPE").is_some() || is_users && asked.mem.is_none(),
        ..LauncherOptions::default()
    };
    let mut defaults = Request::default();
    defaults.cores = Some(Cores::Auto);
    asked.resolve(false, &defaults, options)
}

/// Warns once for the node: what one rank finds, all of them find.
fn warn_once(place: &Place, text: &str) {
    if place.local_rank == 0 {
        log::warn!("{}: {text}", launcher::node_name());
    }
}

struct Placer<'a> {
    node: &'a Topology,
    place: &'a Place,
    request: Request,
}

impl Placer<'_> {
    /// Sets this process's CPUs and memory policy, and the program's variables.
    fn apply(mut self, program: &mut Command) -> Result<(), Failure> {
        let (node, place) = (self.node, self.place);
        node.notes().iter().for_each(|note| warn_once(place, note));
        let seen = Visibility::here(node);
        let gpus = seen.granted_here();
        if gpus.is_empty() {
            warn_once(place, "not bound: the ranks see no GPU");
            return Ok(());
        }
        let cpus = Cpus::find(place)
            .map_err(|error| Failure::usage(format!("cannot read the CPU affinity: {error}")))?;
        let step = Step::named(gpus.iter().map(|gpu| (*gpu, seen.name(*gpu))));
        let (step, own) = if let Some(cause) = self.divided_already(&seen, &gpus) {
            warn_once(place, &format!("each rank keeps its GPUs and CPUs: {cause}"));
            self.keep_cpus();
            self.request.gpus = Some(gpus.len());
            self.request.remove_grid();
            let alone = step.one_of(place.local_rank as usize, place.local_size as usize);
            (alone.task(Rank(0), cpus.own.clone()), 0)
        } else {
            (self.with_all_ranks(step, &cpus), place.local_rank as usize)
        };
        let meets = self.request.preset.is_some_and(Preset::needs_rendezvous);
        let Rendezvous { address, port, node_rank } =
            if meets { rendezvous::find(place) } else { Rendezvous::default() };
        let size = place.size.or(self.request.grid.map(|sides| sides.numbers().iter().product()));
        let step = step.job_tasks(size.unwrap_or(0).max(place.local_size));
        // torchrun gives its workers one thread unless it was given a number itself.
        let given = |name: &str| match (&place.parent, name) {
            (Some(parent), "OMP_NUM_THREADS")
                if place.launcher.sets_torch_variables() && parent.var(name).is_none() =>
            {
                own_variable(name).filter(|threads| threads != "1")
            }
            _ => own_variable(name),
        };
        let step = step.environment(given).rendezvous(address, port);
        let step = step.interfaces(interfaces::for_tcp());

        let plan = gpu_bind::plan(node, &self.request, &step)?;
        plan.notes.iter().chain(&plan.advice).for_each(|note| warn_once(place, note));
        let rank = Rank(place.rank.unwrap_or(place.local_rank));
        let mut assignment = Assignment::new(&plan, own, &own_variable);
        assignment.renumber(rank, || node_rank);
        if *place.launcher == SLURM {
            assignment.variables.extend(assignment::slurm_cpu_variables(&plan));
        }
        self.fit_to_launcher(&mut assignment);
        let words = std::iter::once(program.get_program()).chain(program.get_args());
        let command = Vec::from_iter(words.map(|word| word.to_string_lossy().into_owned()));
        assignment.fit_to_command(&command, &own_variable);
        if place.local_size > 1 {
            containers::isolation(&command, &own_variable).inspect(|text| warn_once(place, text));
        }
        let applied = assignment.apply(&mut |name, value| {
            match value {
                Some(value) => program.env(name, value),
                None => program.env_remove(name),
            };
        });
        // Each rank has other CPUs and NUMA nodes, so one cannot speak for all.
        if let Err(refusal) = applied {
            log::warn!("{}: rank {rank} {refusal}", launcher::node_name());
        }
        if !place.launcher.sets_torch_variables()
            && let Some(text) = assignment.taken_port()
        {
            log::warn!("{}: {text}", launcher::node_name());
        }
        if self.request.verbose {
            log::info!("{}: rank {rank}: {}", launcher::node_name(), plan.tasks[own].summary());
        }
        Ok(())
    }

    fn keep_cpus(&mut self) {
        (self.request.cpus, self.request.cores) = (Some(gpu_bind::Cpus::Keep), None);
    }

    /// Why the ranks see different GPUs, if they do. They could then not agree on a plan.
    fn divided_already(&self, seen: &Visibility<'_>, gpus: &[GpuIndex]) -> Option<&'static str> {
        if self.place.local_size == 1 {
            return None;
        }
        if *self.place.launcher == SLURM {
            return (gpus.len() < number("SLURM_GPUS_ON_NODE").ok()? as usize).then_some(
                "the step's GPUs are divided already; ask for --gpus-per-node, without \
                 --gpus-per-task or --gpu-bind",
            );
        }
        let parent = self.place.parent.as_ref()?;
        let (own, all) = (gpus.len(), seen.granted(|name| parent.var(name)).len());
        let placed = own_variable("TOPOBIND_GPUS") != parent.var("TOPOBIND_GPUS");
        if own < all && (own == 1 || placed) {
            return Some("a wrapper or the launcher has chosen each rank's GPUs; leave that out");
        }
        // One rank cannot tell a list for all ranks from a list for each.
        if own * self.place.local_size as usize <= all {
            let doubt = "if a wrapper gives each rank its own, leave that out";
            warn_once(self.place, &format!("the ranks divide {own} of {all} GPUs; {doubt}"));
        }
        None
    }

    fn with_all_ranks(&mut self, mut step: Step, cpus: &Cpus) -> Step {
        match &cpus.pool {
            Some(pool) => step = step.cpus(pool.clone()),
            None if self.request.moves_cpus() => {
                let cause = "their launcher cannot be seen; run topobind outside the container";
                warn_once(self.place, &format!("the ranks keep their CPUs: {cause}"));
                self.keep_cpus();
            }
            None => {}
        }
        let count = self.place.local_size as usize;
        // A wrapper may have moved this rank alone, so the plan goes by the masks that all know.
        let masks = match (&cpus.masks, &cpus.pool) {
            (Some(masks), _) => masks.clone(),
            (None, Some(pool)) if self.request.moves_cpus() => vec![pool.clone(); count],
            (None, _) => vec![Default::default(); count],
        };
        step.tasks(self.ranks().into_iter().zip(masks)).runs_on(&cpus.own)
    }

    /// The ranks of the node. Only Slurm lists them; elsewhere every node counts as the first.
    fn ranks(&self) -> Vec<Rank> {
        let listed = launcher::slurm_ranks();
        if *self.place.launcher == SLURM && listed.len() == self.place.local_size as usize {
            listed.into_iter().map(Rank).collect()
        } else {
            let ranks = |sides: Shape| sides.numbers().iter().product::<u32>();
            if self.request.grid.is_some_and(|sides| ranks(sides) > self.place.local_size) {
                let name = self.place.launcher.name;
                let text = format!("grid= takes a node's ranks for consecutive: {name} lists none");
                warn_once(self.place, &text);
            }
            (0..self.place.local_size).map(Rank).collect()
        }
    }

    fn fit_to_launcher(&self, assignment: &mut Assignment) {
        // Such a launcher has set them anew, so they are no leftovers of an outer placement.
        if self.place.launcher.sets_torch_variables() {
            let is_torchs = |name: &str| gpu_bind::TORCH_VARIABLES.contains(&name);
            assignment.variables.retain(|name, value| value.is_some() || !is_torchs(name));
        }
        if self.request.preset == Some(Preset::Torch) && self.place.size.is_none() {
            let name = self.place.launcher.name;
            warn_once(self.place, &format!("{name} gave no job size, so set WORLD_SIZE yourself"));
            assignment.variables.insert("WORLD_SIZE".to_owned(), None);
        }
    }
}
