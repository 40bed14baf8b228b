//! Cores and memory by the kernel's own account, on a machine with NUMA nodes, SMT and cpusets.

use topobind_node::idset::IdSet;

use crate::cluster::fault_lines;
use crate::guest::Guest;

/// A rank that prints what the plan told it, and then what the kernel says of it: its CPUs, the policies
/// of its mappings, and the nodes that hold the pages of its heap. It takes each file whole: `read`
/// seeks back after every line, and the kernel then writes the text anew, with lines of other lengths.
const ACCOUNT: &str = r#"#!/bin/bash
while read -r key value; do [ "$key" != Cpus_allowed_list: ] || cpus=$value; done <<<"$(</proc/$$/status)"
declare -A policies
while read -r _ policy rest; do
  policies[$policy]=
  [[ $rest != heap* ]] || for word in $rest; do [[ $word != N*=* ]] || heap+=${word%=*}; done
done <<<"$(</proc/$$/numa_maps)"
echo "$TOPOBIND_GPUS $TOPOBIND_CPUS $TOPOBIND_NUMA $cpus $heap ${!policies[*]}"
"#;
/// The NUMA node of each GPU.
const HOME: [u32; 8] = [3, 3, 1, 1, 0, 0, 2, 2];

#[derive(Debug)]
struct Rank {
    gpus: IdSet,
    cpus: IdSet,
    /// As `numa_maps` has it, such as `bind:3`.
    policy: String,
}

impl Rank {
    fn home(&self) -> u32 {
        HOME[self.gpus.first().unwrap() as usize]
    }
}

fn with_account() -> Option<Guest> {
    let guest = Guest::take()?;
    std::fs::write(guest.share().join("account"), ACCOUNT).unwrap();
    guest.root("install /share/account /usr/local/bin");
    Some(guest)
}

/// The ranks of a script, by their GPUs. Asserts that the kernel agrees with the plan, that no two share
/// a CPU, and that each has its CPUs and its heap on its GPUs' NUMA node.
#[track_caller]
fn ranks(guest: &Guest, script: &str) -> Vec<Rank> {
    let run = guest.run("alice", script).exits(0);
    assert_eq!(fault_lines(&run), [""; 0], "{script}");
    let mut lines: Vec<&str> = run.stdout.lines().collect();
    lines.sort_unstable();
    let mut used = IdSet::new();
    let mut ranks = Vec::new();
    for line in lines {
        let words: Vec<&str> = line.split(' ').collect();
        let [gpus, planned, numa, cpus, heap, policy] = words[..] else { panic!("{run:?}") };
        let rank = Rank {
            gpus: gpus.parse().unwrap(),
            cpus: cpus.parse().unwrap(),
            policy: policy.into(),
        };
        let home = rank.home();
        assert_eq!(rank.cpus, planned.parse().unwrap(), "{line}");
        assert_eq!((numa, heap), (&*home.to_string(), &*format!("N{home}")), "{line}");
        assert!(
            rank.cpus.iter().all(|cpu| cpu / 4 == home) && used.overlap(&rank.cpus) == 0,
            "{run:?}"
        );
        used = used.union(&rank.cpus);
        ranks.push(rank);
    }
    ranks
}

/// Asserts so many ranks, each with so many whole cores and this kind of policy for its NUMA node.
#[track_caller]
fn assert_each(ranks: &[Rank], count: usize, cores: usize, policy: &str) {
    assert_eq!(ranks.len(), count, "{ranks:?}");
    for rank in ranks {
        assert_eq!(rank.policy, format!("{policy}:{}", rank.home()), "{rank:?}");
        let whole = rank.cpus.iter().all(|cpu| rank.cpus.contains(cpu ^ 1));
        assert!(whole && rank.cpus.len() == 2 * cores, "{rank:?}");
    }
}

#[test]
fn under_srun_the_kernel_has_each_rank_where_the_plan_put_it() {
    let Some(guest) = with_account() else { return };
    let job = guest.allocate("alice", "--exclusive --gpus=8");
    let step = |options| format!("srun --jobid={job} --gpus=8 {options} account");
    assert_each(&ranks(&guest, &step("-n8 --gpu-bind=topo:for=mpi:nic=keep")), 8, 1, "prefer");
    let bound = ranks(&guest, &step("-n4 --gpu-bind=topo:cores=2:mem=bind"));
    assert_each(&bound, 4, 2, "bind");

    let plan =
        guest.run("alice", "topobind plan --json -n4 --bind topo:cores=2:mem=bind").exits(0).json();
    for task in plan["tasks"].as_array().unwrap() {
        let cpus: IdSet = task["cpus"].as_str().unwrap().parse().unwrap();
        let rank = bound.iter().find(|rank| rank.cpus == cpus).unwrap();
        assert_eq!(task["gpus"], serde_json::json!(rank.gpus.iter().collect::<Vec<_>>()));
    }

    // A step that is to leave the second threads idle does.
    let single = ranks(&guest, &step("-n8 --hint=nomultithread --gpu-bind=topo:for=mpi:nic=keep"));
    assert!(single.len() == 8 && single.iter().all(|rank| rank.cpus.len() == 1), "{single:?}");
}

#[test]
fn under_exec_the_kernel_has_each_rank_where_the_plan_put_it() {
    let Some(guest) = with_account() else { return };
    guest.root(": >/etc/slurm/plugstack.conf");
    let exec = "topobind exec --bind topo:for=mpi:nic=keep -- account";
    let by_srun = format!("srun --exclusive -n8 -c2 --gpus-per-node=8 {exec}");
    assert_each(&ranks(&guest, &by_srun), 8, 1, "prefer");

    let by_hand = "for rank in 0 1 2 3; do
        LOCAL_RANK=$rank LOCAL_WORLD_SIZE=4 topobind exec --bind topo:mem=bind -- account
    done";
    assert_each(&ranks(&guest, by_hand), 4, 2, "bind");
}

#[test]
fn a_job_on_part_of_the_node_takes_cores_from_its_own_cpuset_alone() {
    let Some(guest) = with_account() else { return };
    let cpuset = |job: &str| -> IdSet {
        let file = format!("/sys/fs/cgroup/system.slice/*slurmstepd.scope/job_{job}/cpuset.cpus");
        guest.root(&format!("cat {file}")).trim().parse().unwrap()
    };
    guest.allocate("bob", "-n1 -c2");
    let job = guest.allocate("alice", "-n1 -c14 --gpus=8");
    let step =
        format!("srun --jobid={job} -n7 --gpus=8 --gpu-bind=topo:gpus=1:cores=1:mem=bind account");
    let ranks = ranks(&guest, &step);
    assert_each(&ranks, 7, 1, "bind");
    let used = ranks.iter().fold(IdSet::new(), |all, rank| all.union(&rank.cpus));
    assert_eq!(used, cpuset(&job));
}
