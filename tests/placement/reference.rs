//! The objective, stated afresh from the manual, and solvers that try everything.

use std::collections::BTreeMap;

use topobind::gpu_bind::{self, Plan, Rank, Request, Step, View, Weights};
use topobind_node::idset::IdSet;
use topobind_node::topology::{GpuIndex, LinkKind, Topology};

use crate::machines::{indices, pairs};

/// Every count of pairs or of CPUs that the tests use divides this, so means are whole numbers.
const COMMON: i128 = 720_720 * 17 * 19 * 23 * 29 * 31 * 4 * 3 * 5;

/// A question for the solver.
#[derive(Debug)]
pub struct Case {
    pub node: Topology,
    pub request: Request,
    pub available: Vec<usize>,
    pub required: Vec<usize>,
    pub masks: Vec<IdSet>,
    pub ranks: Vec<u32>,
    pub job_tasks: u32,
}

/// How good a plan is by each criterion.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Score {
    pub worst: i128,
    pub total: i64,
    pub distance: i128,
    pub ring: i64,
    pub packages: usize,
}

pub fn ties_with(worst: i128, least: i128) -> bool {
    100 * worst <= 115 * least
}

pub fn pair_cost(node: &Topology, weights: Option<Weights>, a: usize, b: usize) -> i64 {
    let (x, y) = (node.gpu(GpuIndex(a)), node.gpu(GpuIndex(b)));
    let link = node.link(x.index, y.index);
    if a == b {
        0
    } else if weights == Some(Weights::LinkType) {
        let package = if x.pci.is_some() && x.pci == y.pci { 10 } else { 20 };
        let kind = match link.kind {
            LinkKind::Unknown => 50,
            LinkKind::Pcie => 40,
            _ => 10,
        };
        package + kind + if x.numa == y.numa { 10 } else { 20 }
    } else {
        (1e6 / link.gbps).round() as i64
    }
}

pub fn cpu_distance(node: &Topology, gpu: usize, cpu: u32) -> i128 {
    let gpu = node.gpu(GpuIndex(gpu));
    let home = node.numa().iter().find(|numa| Some(numa.id) == gpu.numa);
    let there = node.numa().iter().find(|numa| numa.cpus.contains(cpu));
    match (home, there) {
        _ if gpu.cpus.contains(cpu) => 0,
        (Some(home), Some(there)) if home.id == there.id => 1,
        (Some(home), Some(there)) if home.socket.zip(there.socket).is_some_and(|(a, b)| a != b) => {
            3
        }
        _ => 2,
    }
}

/// A case with its costs worked out.
pub struct Judge<'a> {
    case: &'a Case,
    cost: Vec<Vec<i64>>,
    distance: Vec<Vec<i128>>,
    siblings: Vec<usize>,
    neighbours: Vec<(usize, usize)>,
    pub sizes: Vec<usize>,
}

impl Case {
    /// The whole node, for a job of just these tasks.
    pub fn new(node: Topology, request: &str, masks: Vec<IdSet>) -> Self {
        let (available, job_tasks) = ((0..node.gpus().len()).collect(), masks.len() as u32);
        let (request, ranks) = (request.parse().unwrap(), (0..job_tasks).collect());
        Self { node, request, available, required: Vec::new(), masks, ranks, job_tasks }
    }

    pub fn step(&self) -> Step {
        Step::with_gpus(&self.node, indices(&self.available))
            .require(indices(&self.required))
            .tasks(self.ranks.iter().copied().map(Rank).zip(self.masks.clone()))
            .job_tasks(self.job_tasks)
    }

    pub fn plan(&self) -> Plan {
        gpu_bind::plan(&self.node, &self.request, &self.step()).unwrap()
    }

    pub fn sizes(&self) -> Vec<usize> {
        let (tasks, gpus) = (self.masks.len(), self.available.len());
        let share = |task| (gpus / tasks + usize::from(task < gpus % tasks)).max(1);
        (0..tasks).map(|task| self.request.gpus.unwrap_or_else(|| share(task))).collect()
    }

    pub fn judge(&self) -> Judge<'_> {
        let (node, tasks) = (&self.node, self.masks.len());
        let gpus = || 0..node.gpus().len();
        let mean = |gpu, mask: &IdSet| {
            mask.iter().map(|cpu| cpu_distance(node, gpu, cpu)).sum::<i128>() * COMMON
                / mask.len().max(1) as i128
        };
        let sizes = self.sizes();
        let spare = sizes.iter().sum::<usize>() < self.available.len();
        let siblings = |gpu| {
            let same = |other: &&usize| node.same_package(GpuIndex(gpu), GpuIndex(**other));
            if spare { self.available.iter().filter(same).count() } else { 0 }
        };
        let follows =
            |(a, b): &(usize, usize)| (self.ranks[*a] + 1) % self.job_tasks == self.ranks[*b];
        Judge {
            case: self,
            cost: gpus()
                .map(|a| gpus().map(|b| pair_cost(node, self.request.weights, a, b)).collect())
                .collect(),
            distance: self
                .masks
                .iter()
                .map(|mask| gpus().map(|gpu| mean(gpu, mask)).collect())
                .collect(),
            siblings: gpus().map(siblings).collect(),
            neighbours: pairs(tasks).flat_map(|(a, b)| [(a, b), (b, a)]).filter(follows).collect(),
            sizes,
        }
    }
}

impl Judge<'_> {
    /// One task's mean and total pair cost, and its distance.
    fn task(&self, task: usize, group: &[usize]) -> (i128, i64, i128) {
        let total: i64 = pairs(group.len()).map(|(a, b)| self.cost[group[a]][group[b]]).sum();
        let mean =
            i128::from(total) * COMMON / (group.len() * (group.len() - 1) / 2).max(1) as i128;
        (mean, total, group.iter().map(|gpu| self.distance[task][*gpu]).sum())
    }

    pub fn score(&self, groups: &[Vec<usize>]) -> Score {
        let mut score = Score::default();
        for (task, group) in groups.iter().enumerate() {
            let (mean, total, distance) = self.task(task, group);
            score.worst = score.worst.max(mean);
            score.total += total;
            score.distance += distance;
            score.packages += group.iter().map(|gpu| self.siblings[*gpu]).sum::<usize>();
        }
        for (a, b) in &self.neighbours {
            let costs =
                groups[*a].iter().flat_map(|x| groups[*b].iter().map(|y| self.cost[*x][*y]));
            score.ring += costs.min().unwrap();
        }
        score
    }

    /// Whether a plan keeps every rule, good or not.
    pub fn allows(&self, groups: &[Vec<usize>]) -> bool {
        let Case { available, required, request, .. } = self.case;
        let load = |gpu: &usize| groups.iter().flatten().filter(|other| *other == gpu).count();
        let taken: usize = self.sizes.iter().sum();
        let even = taken / available.len()..=taken.div_ceil(available.len());
        groups.iter().map(Vec::len).eq(self.sizes.iter().copied())
            && groups.iter().all(|group| group.is_sorted_by(|a, b| a < b))
            && groups.iter().flatten().all(|gpu| available.contains(gpu))
            && available.iter().all(|gpu| even.contains(&load(gpu)))
            && required.iter().all(|gpu| load(gpu) > 0)
            && (request.view != Some(View::All)
                || groups.iter().zip(groups.iter().skip(available.len())).all(|(a, b)| a == b))
    }

    /// The best plan by all five criteria, found by scoring every plan.
    pub fn brute_force(&self) -> (Score, Vec<Vec<usize>>) {
        let mut plans = Vec::new();
        self.each_plan(&mut Vec::new(), &mut |groups| {
            plans.push((self.score(groups), groups.to_vec()))
        });
        let least = plans.iter().map(|(score, _)| score.worst).min().unwrap();
        plans.retain(|(score, _)| ties_with(score.worst, least));
        let beyond_the_worst = |(score, groups): &(Score, Vec<Vec<usize>>)| {
            (Score { worst: 0, ..*score }, groups.clone())
        };
        plans.into_iter().min_by_key(beyond_the_worst).unwrap()
    }

    fn each_plan(&self, groups: &mut Vec<Vec<usize>>, visit: &mut impl FnMut(&[Vec<usize>])) {
        let Some(size) = self.sizes.get(groups.len()) else {
            return if self.allows(groups) {
                visit(groups)
            };
        };
        let most = self.sizes.iter().sum::<usize>().div_ceil(self.case.available.len());
        let has_room =
            |gpu: &usize| groups.iter().flatten().filter(|other| *other == gpu).count() < most;
        let free: Vec<usize> = self.case.available.iter().copied().filter(has_room).collect();
        for group in subsets(&free, *size) {
            groups.push(group);
            self.each_plan(groups, visit);
            groups.pop();
        }
    }

    /// The least worst mean, and then the least total and distance, by a table of every set of
    /// GPUs that the first tasks can take. For tasks that share no GPU.
    pub fn by_subsets(&self) -> (i128, (i64, i128)) {
        let worst = self.tabulate(0, |worst, (mean, _, _)| Some(mean.max(worst)));
        let sums = self.tabulate((0, 0), |sums, (mean, total, distance)| {
            ties_with(mean, worst).then_some((sums.0 + total, sums.1 + distance))
        });
        (worst, sums)
    }

    fn tabulate<T: Copy + Ord>(
        &self,
        zero: T,
        add: impl Fn(T, (i128, i64, i128)) -> Option<T>,
    ) -> T {
        let bits = |gpus: &[usize]| gpus.iter().fold(0u64, |bits, gpu| bits | 1 << gpu);
        let mut table = BTreeMap::from([(0, zero)]);
        for (task, size) in self.sizes.iter().enumerate() {
            let groups = subsets(&self.case.available, *size);
            let groups: Vec<_> =
                groups.iter().map(|group| (bits(group), self.task(task, group))).collect();
            for (used, before) in std::mem::take(&mut table) {
                for (group, costs) in groups.iter().filter(|(group, _)| group & used == 0) {
                    if let Some(after) = add(before, *costs) {
                        table
                            .entry(used | group)
                            .and_modify(|best| *best = after.min(*best))
                            .or_insert(after);
                    }
                }
            }
        }
        let required = bits(&self.case.required);
        table
            .into_iter()
            .filter(|(used, _)| used & required == required)
            .map(|(_, it)| it)
            .min()
            .unwrap()
    }
}

fn subsets(items: &[usize], size: usize) -> Vec<Vec<usize>> {
    if size == 0 {
        return vec![Vec::new()];
    }
    let ending_at = |last: usize| {
        subsets(&items[..last], size - 1)
            .into_iter()
            .map(move |start| [start, vec![items[last]]].concat())
    };
    (size - 1..items.len()).flat_map(ending_at).collect()
}
