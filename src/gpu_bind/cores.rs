//! `cores=` and `cpus=near`: allocating a step's CPUs.
//!
//! Each criterion only breaks the ties of those above it:
//!
//! 1. The fewest NUMA nodes in the task that spans the most.
//! 2. The fewest tasks that span NUMA nodes.
//! 3. The least total distance from each task's GPUs to its CPUs.

mod allocation;
mod fit;
mod pool;
mod search;

use allocation::{Allocation, Allocator, Need, Nodes};
use pool::{Pool, Units};
use topobind_node::idset::IdSet;
use topobind_node::topology::{GpuIndex, Topology};

use super::locality::Localities;
use super::problem::Cost;
use super::split::even_shares;
use super::{Cores, Request, Step};

/// The tasks' new CPUs.
pub(super) struct Masks {
    pub cpus: Vec<IdSet>,
    /// Whether no other masks are better.
    pub optimal: bool,
    /// By these the masks for two choices of GPUs are compared, less being better: the NUMA nodes
    /// of the widest task, the tasks that span nodes, and those that are remote from a GPU.
    pub flaws: (usize, usize, usize),
    /// Then, after the links between the ranks, by the cores that the tasks lack of their shares and
    /// by the distance.
    pub shortcomings: (usize, Cost),
    /// Whether other GPUs might let the tasks have more cores or nearer ones.
    pub cramped: bool,
}

/// A step's CPUs, and how many of them each task is due.
pub(super) struct Shares<'a> {
    topology: &'a Topology,
    localities: &'a Localities,
    step: &'a Step,
    pool: Pool,
    /// The tasks that get CPUs, each with its number of units.
    quotas: Vec<(usize, usize)>,
    /// Whether a task gets less than its quota where its GPUs' NUMA nodes hold less.
    auto: bool,
    /// But it gets no fewer units than this.
    least: usize,
    /// Whether the tasks came with disjoint masks of just these quotas. GPUs that are chosen for
    /// those masks make sure that the new ones are no worse.
    pub came_divided: bool,
    /// Whether the tasks came with the whole pool between them.
    pub has_no_spare: bool,
    /// 1, unless single threads are allocated.
    units_per_core: usize,
    /// What the request asks for and does not get.
    pub shortfall: Option<String>,
}

impl<'a> Shares<'a> {
    /// The shares under `cores=`, or with `None` under `cpus=near`. The error says why the tasks
    /// keep their CPUs.
    pub(super) fn new(
        topology: &'a Topology,
        localities: &'a Localities,
        step: &'a Step,
        request: &Request,
    ) -> Result<Self, String> {
        if !localities.any_known() {
            return Err("the topology does not say which CPUs are near the GPUs".to_owned());
        }
        let (cores, least_cpus) = due(topology, step, request);
        let cpus = match cores {
            Some(cores) => {
                pool::to_deal(topology, step.pool(), (cores, least_cpus), step.tasks.len())
            }
            None => step.cpus_of_tasks(),
        };
        let mut units = Units::cores(&cpus, topology);
        // Under `cpus=near`, a task whose CPUs are unknown stays so.
        let takes = |task: &usize| cores.is_some() || !step.tasks[*task].1.is_empty();
        let tasks: Vec<usize> = (0..step.tasks.len()).filter(takes).collect();
        let (available, noun) =
            if cores.is_some() { (units.len(), "core") } else { (cpus.len(), "CPU") };
        if cpus.is_empty() {
            return Err("the step's CPUs are unknown".to_owned());
        }
        if available < tasks.len() {
            let plural = if available == 1 { "" } else { "s" };
            return Err(format!(
                "the step has {available} {noun}{plural} for {} tasks",
                tasks.len()
            ));
        }

        let counts: Vec<usize> = tasks.iter().map(|task| step.tasks[*task].1.len()).collect();
        let held = step.cpus_of_tasks();
        let disjoint = counts.iter().sum::<usize>() == held.len();
        let whole_cores = units.len();
        let (even, mut shortfall) = (units.len() / tasks.len(), None);
        let least = least_cpus.div_ceil(units.width().unwrap_or(1));
        let quotas = match (cores, units.width()) {
            (Some(Cores::Each(each)), _) if each < least.min(even) => {
                shortfall = Some(format!(
                    "-c asks for {least_cpus} CPUs a task, so cores={each} is left out; give only one of them"
                ));
                vec![least.min(even); tasks.len()]
            }
            (Some(Cores::Each(each)), _) if (1..=even).contains(&each) => vec![each; tasks.len()],
            (Some(Cores::Each(each)), _) => {
                shortfall = Some(format!(
                    "each task gets {even} of the {each} cores asked for: the step has {available} \
                     for {} tasks; ask for more CPUs, and leave out -c",
                    tasks.len()
                ));
                vec![even; tasks.len()]
            }
            (Some(Cores::Auto), _) => vec![even; tasks.len()],
            (None, Some(width)) if disjoint && counts.iter().all(|count| count % width == 0) => {
                counts.iter().map(|count| count / width).collect()
            }
            (None, _) if !disjoint && even > 0 => even_shares(units.len(), tasks.len()),
            (None, _) => {
                units = units.into_threads();
                if disjoint { counts.clone() } else { even_shares(units.len(), tasks.len()) }
            }
        };
        let width = units.width().unwrap_or(0);
        let as_before = counts.iter().zip(&quotas).all(|(count, quota)| *count == quota * width);
        Ok(Self {
            units_per_core: units.len().div_ceil(whole_cores),
            topology,
            localities,
            step,
            pool: Pool::new(topology, localities, &cpus, units),
            quotas: tasks.into_iter().zip(quotas).collect(),
            auto: cores == Some(Cores::Auto),
            least,
            came_divided: disjoint && as_before,
            has_no_spare: held == cpus,
            shortfall,
        })
    }

    /// Masks that give the whole pool to every task.
    pub(super) fn undivided(&self) -> Vec<IdSet> {
        let all = self.pool.nodes.iter().fold(IdSet::new(), |all, node| all.union(&node.cpus));
        vec![all; self.step.tasks.len()]
    }

    /// Masks that divide the pool into even blocks, as `-c` would.
    pub(super) fn blocks(&self) -> Vec<IdSet> {
        let mut units = self.pool.groups.iter().flat_map(|group| group.units.iter().copied());
        let mut masks = vec![IdSet::new(); self.step.tasks.len()];
        let shares = even_shares(self.pool.units.len(), self.quotas.len());
        for ((task, _), share) in self.quotas.iter().zip(shares) {
            masks[*task] = self.pool.cpus_of(units.by_ref().take(share));
        }
        masks
    }

    /// The best masks for tasks with these GPUs, which are places among the step's.
    pub(super) fn allocate(&self, gpus: &[&[usize]]) -> Option<Masks> {
        let limits = if self.auto { self.auto_limits(gpus) } else { vec![usize::MAX; gpus.len()] };
        let need = |&(task, quota): &(usize, usize)| {
            let distance = |cpu: u32| -> Cost {
                gpus[task]
                    .iter()
                    .map(|gpu| Cost::from(self.localities.of(*gpu).distance(cpu)))
                    .sum()
            };
            let distance = self.pool.groups.iter().map(|group| distance(group.sample)).collect();
            Need { quota: quota.min(limits[task]), distance }
        };
        let needs: Vec<Need> = self.quotas.iter().map(need).collect();
        let nodes_before = |(task, _): &(usize, usize)| -> Nodes {
            let nodes = self.pool.nodes.iter().enumerate();
            let used = nodes.filter(|(_, node)| node.cpus.overlap(&self.step.tasks[*task].1) > 0);
            used.map(|(at, _)| 1 << at).sum()
        };
        let before: Vec<Nodes> = self.quotas.iter().map(nodes_before).collect();
        let (allocation, optimal) = search::best(&Allocator::new(&self.pool, &needs), &before)?;

        let cpus = self.hand_out(&allocation);
        let lacking = self.quotas.iter().zip(&needs).map(|((_, due), need)| due - need.quota).sum();
        let is_remote = |(gpus, cpus): (&&[usize], &IdSet)| {
            gpus.iter().any(|gpu| self.localities.of(*gpu).is_remote(cpus))
        };
        let remote = gpus.iter().zip(&cpus).filter(|task| is_remote(*task)).count();
        Some(Masks {
            optimal,
            flaws: (allocation.spread.widest, allocation.spread.spanning, remote),
            shortcomings: (lacking, allocation.distance),
            cramped: lacking > 0 || remote > 0,
            cpus,
        })
    }

    /// How many cores every task could have in its GPUs' NUMA nodes.
    pub(super) fn near_cores(&self, gpus: &[&[usize]]) -> usize {
        let fewest = self.near_shares(gpus).iter().flatten().map(|share| share.in_pool).min();
        fewest.unwrap_or(0).min(self.pool.units.len() / gpus.len()) / self.units_per_core
    }

    /// The most cores that each task gets under `cores=auto`.
    fn auto_limits(&self, gpus: &[&[usize]]) -> Vec<usize> {
        let even = self.pool.units.len() / gpus.len();
        let limit = |share: &Option<NearCores>| match share {
            None => even,
            // Where Slurm gave the step mostly other cores, far ones are better than very few.
            Some(share) if 2 * share.in_pool < share.in_machine.min(even) => share.in_machine,
            Some(share) => share.in_pool.max(1),
        };
        self.near_shares(gpus).iter().map(|home| limit(home).max(self.least)).collect()
    }

    /// What each task's GPUs' NUMA nodes hold for it, if they are known. A node is divided among
    /// the tasks by how many GPUs they have there.
    fn near_shares(&self, gpus: &[&[usize]]) -> Vec<Option<NearCores>> {
        let numa = self.topology.numa();
        let place = |(gpu, _): &(GpuIndex, String)| {
            let id = self.topology.gpu(*gpu).numa;
            numa.iter().position(|node| Some(node.id) == id && !node.cpus.is_empty())
        };
        let node_of: Vec<Option<usize>> = self.step.gpus.iter().map(place).collect();
        let mut users = vec![0; numa.len()];
        gpus.iter()
            .copied()
            .flatten()
            .filter_map(|gpu| node_of[*gpu])
            .for_each(|at| users[at] += 1);
        let threads = self.topology.cores().first().map_or(1, IdSet::len).max(1);

        let share = |own: &&[usize]| {
            let mut share = None;
            for (at, node) in numa.iter().enumerate() {
                let held = own.iter().filter(|gpu| node_of[**gpu] == Some(at)).count();
                if held > 0 {
                    let share: &mut NearCores = share.get_or_insert_default();
                    let pooled = self.pool.nodes.iter().find(|part| part.id == Some(node.id));
                    share.in_pool += pooled.map_or(0, |part| part.room) * held / users[at];
                    share.in_machine += node.cpus.len() / threads * held / users[at];
                }
            }
            share
        };
        gpus.iter().map(share).collect()
    }

    /// Picks each task's units from the groups, in order. Spare units are passed over where that
    /// keeps a task within fewer L3 caches.
    fn hand_out(&self, allocation: &Allocation) -> Vec<IdSet> {
        let groups = &self.pool.groups;
        let mut masks = vec![IdSet::new(); self.step.tasks.len()];
        for (at, group) in groups.iter().enumerate() {
            let amounts = || allocation.amounts[at..].iter().step_by(groups.len()).copied();
            let mut stock = &group.units[..];
            let mut spare = stock.len() - amounts().sum::<usize>();
            for ((task, _), amount) in self.quotas.iter().zip(amounts()) {
                let skipped = self.to_next_cache(stock, amount, spare);
                let (own, rest) = stock[skipped..].split_at(amount);
                for cpu in own.iter().flat_map(|unit| self.pool.units.cpus(*unit)) {
                    masks[*task].insert(*cpu);
                }
                (stock, spare) = (rest, spare - skipped);
            }
        }
        masks
    }

    /// How many of the spare units to pass over before a task takes `amount` from the stock.
    fn to_next_cache(&self, stock: &[usize], amount: usize, spare: usize) -> usize {
        if amount < 2 || spare == 0 {
            return 0;
        }
        let caches = self.topology.l3_caches();
        let cache = |unit: &usize| {
            caches.iter().position(|cache| cache.contains(self.pool.units.cpus(*unit)[0]))
        };
        let touched =
            |from: usize| stock[from..][..amount].chunk_by(|a, b| cache(a) == cache(b)).count();
        let first = cache(&stock[0]);
        let rest_of_cache =
            stock.iter().take_while(|unit| cache(unit) == first).take(spare + 1).count();
        if rest_of_cache <= spare && touched(rest_of_cache) < touched(0) {
            rest_of_cache
        } else {
            0
        }
    }
}

/// The key `cores` that is to be followed, and the fewest CPUs that a task may get under it. Where
/// only the place of the cores is left open, there is no key, as under `cpus=near`.
fn due(topology: &Topology, step: &Step, request: &Request) -> (Option<Cores>, usize) {
    let asked = request.resolved.cpus_per_task;
    // Ranks wait for the slowest, so several do better without slow cores than with their share.
    let avoids_slow =
        asked.is_none() && step.tasks.len() > 1 && step.pool().overlap(topology.slow_cpus()) > 0;
    if request.cores != Some(Cores::Auto) || !request.resolved.keeps_count || avoids_slow {
        return (request.cores, asked.unwrap_or(0));
    }
    let counts = || step.tasks.iter().map(|(_, cpus)| cpus.len());
    let held = step.cpus_of_tasks();
    let is_divided = counts().sum::<usize>() == held.len();
    let own = counts().min().filter(|_| is_divided).unwrap_or(0);
    if own >= asked.unwrap_or(1) && (asked.is_some() || held == step.pool()) {
        (None, 0)
    } else {
        let shared =
            if request.resolved.is_default { held.len() / step.tasks.len().max(1) } else { 0 };
        (request.cores, (if is_divided { own } else { shared }).max(asked.unwrap_or(0)))
    }
}

/// A task's share of the cores in its GPUs' NUMA nodes.
#[derive(Default)]
struct NearCores {
    in_pool: usize,
    in_machine: usize,
}
