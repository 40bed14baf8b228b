//! A plan, and how it is put together.

use serde::Serialize;
use topobind_node::idset::IdSet;
use topobind_node::topology::{GpuIndex, Topology};

use super::adapters::Ports;
use super::cores::{Masks, Shares};
use super::environment::{Environment, list};
use super::locality::Localities;
use super::problem::Problem;
use super::solver::{self, Solution};
use super::split::even_shares;
use super::{Memory, Nic, Preset, Request, SlowestLink, Step, TaskPlan};
use super::{advice, frameworks, tensor_groups, workers};
use crate::pmix_map::grid::GridError;

/// The most tasks on one node. Slurm allows no more.
const MAX_TASKS: usize = 65_536;

/// What every task on a node gets. It serializes as the JSON of `topobind plan`.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Plan {
    version: u32,
    /// Whether no plan is better by criteria 1 to 3. If not, the search reached its work limit.
    pub optimal: bool,
    /// Whether no other CPUs are better for these GPUs. If not, that search reached its work limit.
    pub optimal_cores: bool,
    /// In the order of the step's tasks.
    pub tasks: Vec<TaskPlan>,
    /// What the request asks for and the node cannot give, a line each.
    pub notes: Vec<String>,
    /// What would help, if a task is remote from its GPUs or split although its CPUs were dealt.
    pub advice: Option<String>,
    /// Those of the notes that may come from a fault of this node, and so not hold for the others.
    #[serde(skip)]
    pub(crate) node_notes: Vec<String>,
    /// Whether the tasks' CPUs are the plan's choice.
    #[serde(skip)]
    pub(crate) deals_cpus: bool,
    /// Whether that choice differs from the step's.
    #[serde(skip)]
    pub(crate) moves_a_task: bool,
}

/// Why no plan can be made. It displays as one line.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum PlanError {
    /// The tasks ask for more GPUs than the step has.
    #[error(
        "{} GPUs are needed on this node ({tasks} x {each} a task), but the step has {available}",
        .tasks.saturating_mul(*.each)
    )]
    TooFewGpus {
        /// The tasks on the node.
        tasks: usize,
        /// The GPUs that each asks for.
        each: usize,
        /// The step's GPUs on the node.
        available: usize,
    },
    /// The step has no GPU, or the request asks for none.
    #[error("there is no GPU to bind the tasks to")]
    NoGpus,
    /// The step has more than 65,536 tasks on the node.
    #[error("{0} tasks on one node are more than the limit of {MAX_TASKS}")]
    TooManyTasks(usize),
    /// The step names a GPU that the node lacks.
    #[error("there is no GPU {gpu}: the node has {count}, numbered from 0")]
    UnknownGpu {
        /// The GPU.
        gpu: GpuIndex,
        /// How many the node has.
        count: usize,
    },
    /// The step names a GPU twice.
    #[error("GPU {0} is among the step's twice")]
    RepeatedGpu(GpuIndex),
    /// A required GPU is not among the step's.
    #[error("GPU {0} is required, but is not among those available")]
    RequiredUnavailable(GpuIndex),
    /// More GPUs are required than the tasks take.
    #[error("{required} GPUs are required, but the tasks take only {taken}")]
    TooManyRequired {
        /// How many are required.
        required: usize,
        /// How many the tasks take.
        taken: usize,
    },
    /// The request's grid does not fit the job.
    #[error(transparent)]
    Grid(#[from] GridError),
}

/// Places a step's tasks: their GPUs and, where the request asks, their cores, memory and adapters.
///
/// It reads no clock, file or variable and starts no thread, so each task of a node can call it
/// for itself, also between `fork` and `exec`, and all get the same plan.
pub fn plan(topology: &Topology, request: &Request, step: &Step) -> Result<Plan, PlanError> {
    let request = &request.with_preset_keys();
    if request.preset == Some(Preset::Torchrun) && request.has_grid() {
        return workers::plan_for(topology, request, step);
    }
    let mut traffic = Vec::new();
    if let Some(grid) = request.grid(step.job_tasks.map_or(step.tasks.len() as u64, u64::from)) {
        traffic = grid?.traffic_among(&Vec::from_iter(step.tasks.iter().map(|(rank, _)| rank.0)));
    }
    let mut plan = build(topology, request, step, &|step, localities, gpus, sizes| {
        let problem = Problem::new(topology, request, step, (gpus, localities), sizes);
        let mut solution = solver::solve(&problem);
        if !traffic.is_empty() {
            solver::traffic::follow(&problem, &traffic, &mut solution);
        }
        solution
    })?;
    plan.notes
        .extend(request.tp.and_then(|size| tensor_groups::note(topology, size, step, &plan.tasks)));
    Ok(plan)
}

/// The plan that gives out the GPUs in rising order and leaves all else alone, to compare with.
#[doc(hidden)]
pub fn index_order(topology: &Topology, request: &Request, step: &Step) -> Result<Plan, PlanError> {
    let request = Request { gpus: request.with_preset_keys().gpus, ..Request::default() };
    build(topology, &request, step, &|_, _, gpus, sizes| {
        let mut next = (0..gpus.len()).cycle();
        let groups = sizes.iter().map(|size| next.by_ref().take(*size).collect()).collect();
        Solution { groups, optimal: false }
    })
}

/// Chooses so many of these GPUs for each task of a step.
type Solver<'a> = dyn Fn(&Step, &Localities, &[GpuIndex], &[usize]) -> Solution + 'a;

fn build(
    topology: &Topology,
    request: &Request,
    step: &Step,
    solver: &Solver<'_>,
) -> Result<Plan, PlanError> {
    let gpus: Vec<GpuIndex> = step.gpus.iter().map(|(gpu, _)| *gpu).collect();
    check_gpus(topology, &gpus, &step.required)?;
    let mut plan = Plan {
        version: 1,
        optimal: true,
        optimal_cores: true,
        tasks: Vec::with_capacity(step.tasks.len()),
        notes: Vec::new(),
        advice: None,
        node_notes: Vec::new(),
        deals_cpus: false,
        moves_a_task: false,
    };
    if step.tasks.is_empty() {
        return Ok(plan);
    }
    let sizes = sizes(request.gpus, step.tasks.len(), gpus.len())?;
    let required = gpus.iter().filter(|gpu| step.required.contains(gpu)).count();
    let taken: usize = sizes.iter().sum();
    if required > taken {
        return Err(PlanError::TooManyRequired { required, taken });
    }

    let localities = Localities::new(topology, &gpus);
    let solve = |step: &Step| solver(step, &localities, &gpus, &sizes);
    let mut shares = None;
    if request.moves_cpus() {
        match Shares::new(topology, &localities, step, request) {
            Ok(possible) => shares = Some(possible),
            Err(cause) => {
                let is_nodes = !localities.any_known();
                plan.note(format!("the tasks keep their CPUs: {cause}"), is_nodes);
            }
        }
    }
    let (solution, masks) = match &shares {
        Some(shares) => {
            let has_choice = !taken.is_multiple_of(gpus.len()) || sizes[0] > 1;
            with_cores(step, shares, &solve, has_choice, &|own| ring_cost(topology, step, own))
        }
        None => (solve(step), None),
    };
    plan.optimal = solution.optimal;
    plan.optimal_cores = masks.as_ref().is_none_or(|masks| masks.optimal);
    if let Some(masks) = &masks {
        plan.deals_cpus = true;
        plan.moves_a_task = masks.cpus.iter().ne(step.tasks.iter().map(|(_, cpus)| cpus));
    }
    let kept = step.tasks.iter().map(|(_, cpus)| step.real_cpus.as_ref().unwrap_or(cpus));
    let given = || kept.cloned().collect();
    let masks: Vec<IdSet> = masks.map_or_else(given, |masks| masks.cpus);

    let own = solution.by_task(sizes.len());
    let environment = Environment::new(topology, request, step, &solution.groups);
    for (((rank, _), own), cpus) in step.tasks.iter().zip(&own).zip(masks) {
        let indices: Vec<GpuIndex> = own.iter().map(|gpu| gpus[*gpu]).collect();
        let remote = own.iter().filter(|gpu| localities.of(**gpu).is_remote(&cpus));
        plan.tasks.push(TaskPlan {
            rank: *rank,
            env: environment.of(own),
            slowest_link: slowest_link(topology, &indices),
            cpu_distance: cpu_distance(&localities, own, &cpus),
            remote_gpus: remote.map(|gpu| gpus[*gpu]).collect(),
            gpus: indices,
            numa: advice::numa_nodes(topology, &cpus),
            cpus,
            memory: Memory::Keep,
            memory_nodes: Vec::new(),
            ports: Vec::new(),
        });
    }
    let idle = advice::idle_gpus(request, gpus.len(), taken);
    if let Some(shares) = shares {
        // Where GPUs are idle, the line about them names the cure.
        plan.advice = advice::after_dealing(topology, &plan.tasks, || shares.near_cores(&own))
            .filter(|_| idle.is_none());
        plan.notes.extend(shares.shortfall);
    }
    plan.notes.extend(request.resolved.overruled.iter().cloned());
    plan.notes.extend(idle);
    plan.notes.extend(advice::single_cores(topology, request, &plan.tasks));
    plan.add_memory(topology, request.mem.unwrap_or_default());
    plan.add_variables(topology, request, step);
    Ok(plan)
}

/// The tasks' GPUs and their new CPUs. `has_choice` says whether other GPUs could make a difference
/// to the CPUs: not so if each task takes one, and all serve as many tasks.
fn with_cores(
    step: &Step,
    shares: &Shares<'_>,
    solve: &dyn Fn(&Step) -> Solution,
    has_choice: bool,
    ring_cost: &dyn Fn(&[&[usize]]) -> u64,
) -> (Solution, Option<Masks>) {
    let attempt = |step: &Step| {
        let solution = solve(step);
        let masks = shares.allocate(&solution.by_task(step.tasks.len()));
        (solution, masks)
    };
    let lacking =
        |(_, masks): &(Solution, Option<Masks>)| masks.as_ref().map(|it| it.shortcomings.0);
    // Distances can be compared only for as many cores.
    let score = |(solution, masks): &(Solution, Option<Masks>), by_distance: bool| {
        let ring = ring_cost(&solution.by_task(step.tasks.len()));
        masks
            .as_ref()
            .map(|it| (it.flaws, by_distance.then_some(it.shortcomings.1), ring, it.shortcomings))
    };
    let better = |a: (Solution, Option<Masks>), b: (Solution, Option<Masks>)| {
        let alike = lacking(&a) == lacking(&b);
        if b.1.is_some() && score(&b, alike) < score(&a, alike) { b } else { a }
    };
    if shares.came_divided && shares.has_no_spare {
        return attempt(step);
    }
    let mut best = attempt(&step.with_masks(shares.undivided()));
    if has_choice && shares.came_divided {
        best = better(best, attempt(step));
    }
    // GPUs that are chosen for the pool as a whole may crowd into one NUMA node. Those that are
    // chosen for even blocks of it spread out as the CPUs do, and win if the ranks are as well linked.
    if has_choice && best.1.as_ref().is_none_or(|masks| masks.cramped) {
        best = better(best, attempt(&step.with_masks(shares.blocks())));
    }
    best
}

/// The cost of the best pair between each two ranks that follow one another.
fn ring_cost(topology: &Topology, step: &Step, own: &[&[usize]]) -> u64 {
    let cost = |a: usize, b: usize| match a == b {
        true => 0,
        false => (1e6 / topology.link(step.gpus[a].0, step.gpus[b].0).gbps).min(1e9) as u64,
    };
    let best_pair = |(x, y): (usize, usize)| {
        own[x].iter().flat_map(|a| own[y].iter().map(|b| cost(*a, *b))).min().unwrap_or(0)
    };
    step.neighbours().map(best_pair).sum()
}

impl Plan {
    fn note(&mut self, text: String, is_nodes_own: bool) {
        self.node_notes.extend(is_nodes_own.then(|| text.clone()));
        self.notes.push(text);
    }

    fn add_memory(&mut self, topology: &Topology, memory: Memory) {
        if memory == Memory::Keep {
            return;
        }
        if self.tasks.iter().any(|task| task.numa.is_empty()) {
            let cause = "the NUMA nodes of the tasks' CPUs are unknown";
            self.note(format!("the memory policy stays as it is: {cause}"), true);
        }
        for task in self.tasks.iter_mut().filter(|task| !task.numa.is_empty()) {
            let near: Vec<u32> =
                task.numa.iter().filter_map(|id| topology.memory_node(*id)).collect();
            let named = topology.numa().iter().filter(|node| {
                near.contains(&node.id) || memory == Memory::Bind && node.memory_only
            });
            task.memory_nodes = named.map(|node| node.id).collect();
            task.memory = if task.memory_nodes.is_empty() { Memory::Keep } else { memory };
        }
    }

    /// Adds all variables but those of the GPUs.
    fn add_variables(&mut self, topology: &Topology, request: &Request, step: &Step) {
        let ports = (request.nic == Some(Nic::Near)).then(|| {
            let gpus: Vec<&[GpuIndex]> = self.tasks.iter().map(|task| &task.gpus[..]).collect();
            let ports = Ports::choose(topology, step, &gpus, &mut self.notes);
            self.node_notes.extend(ports.fault.clone());
            ports
        });
        self.notes.extend(request.preset.and_then(|preset| frameworks::note(preset, step)));
        for (local_rank, task) in self.tasks.iter_mut().enumerate() {
            if !task.cpus.is_empty() {
                task.env.insert("TOPOBIND_CPUS", Some(task.cpus.to_string()));
                task.env.insert("TOPOBIND_NUMA", list(&task.numa));
            }
            if let Some(ports) = &ports {
                task.ports = ports.apply(local_rank, &mut task.env);
            }
            let cores = advice::core_count(topology, &task.cpus);
            frameworks::apply(request, step, local_rank, cores, &mut task.env);
            step.inherited.mark_added(&mut task.env);
        }
        self.notes
            .extend(self.tasks.iter().find_map(|it| frameworks::misleading_local_rank(&it.env)));
    }
}

/// `gpus` is sorted.
fn check_gpus(
    topology: &Topology,
    gpus: &[GpuIndex],
    required: &[GpuIndex],
) -> Result<(), PlanError> {
    let count = topology.gpus().len();
    if let Some(&gpu) = gpus.iter().chain(required).find(|gpu| gpu.0 >= count) {
        return Err(PlanError::UnknownGpu { gpu, count });
    }
    if let Some(pair) = gpus.windows(2).find(|pair| pair[0] == pair[1]) {
        return Err(PlanError::RepeatedGpu(pair[0]));
    }
    let missing = required.iter().find(|gpu| gpus.binary_search(gpu).is_err());
    missing.map_or(Ok(()), |gpu| Err(PlanError::RequiredUnavailable(*gpu)))
}

/// How many GPUs each task gets.
fn sizes(each: Option<usize>, tasks: usize, available: usize) -> Result<Vec<usize>, PlanError> {
    match each {
        _ if tasks > MAX_TASKS => Err(PlanError::TooManyTasks(tasks)),
        _ if available == 0 => Err(PlanError::NoGpus),
        Some(0) => Err(PlanError::NoGpus),
        Some(each) if each > 1 && each.saturating_mul(tasks) > available => {
            Err(PlanError::TooFewGpus { tasks, each, available })
        }
        Some(each) => Ok(vec![each; tasks]),
        None => Ok(even_shares(available.max(tasks), tasks)),
    }
}

fn slowest_link(topology: &Topology, gpus: &[GpuIndex]) -> Option<SlowestLink> {
    let pairs =
        gpus.iter().enumerate().flat_map(|(at, a)| gpus[at + 1..].iter().map(move |b| (*a, *b)));
    let links = pairs.map(|(a, b)| {
        let link = topology.link(a, b);
        SlowestLink { a, b, kind: link.kind, gbps: link.gbps }
    });
    links.min_by(|x, y| x.gbps.total_cmp(&y.gbps))
}

fn cpu_distance(localities: &Localities, gpus: &[usize], cpus: &IdSet) -> Option<f64> {
    let each = || gpus.iter().map(|gpu| localities.of(*gpu));
    let total: usize = each().map(|locality| locality.total(cpus)).sum();
    let known = !cpus.is_empty() && each().any(|locality| locality.is_known());
    known.then(|| total as f64 / (cpus.len() * gpus.len()) as f64)
}
