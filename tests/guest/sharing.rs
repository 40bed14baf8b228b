//! Jobs and steps that share the node, under cgroup v2's device filter.

use topobind_node::idset::IdSet;

use crate::cluster::Task;
use crate::guest::{Guest, pci};

/// The PCI addresses of the GPUs that ROCr would show a task. It numbers those whose files open.
fn shown(task: &Task) -> Vec<String> {
    let open: Vec<u32> = task.opens.iter().collect();
    let list = task.var("ROCR_VISIBLE_DEVICES").unwrap().split(',');
    list.map(|ordinal| pci(open[ordinal.parse::<usize>().unwrap()] as usize)).collect()
}

/// Asserts that the tasks share out exactly these GPUs, can all open them and no others, and are told
/// the truth.
#[track_caller]
fn assert_divide(tasks: &[Task], gpus: &IdSet) {
    let mut all = Vec::new();
    for task in tasks {
        assert_eq!(&task.opens, gpus, "{task:?}");
        assert_eq!(task.var("TOPOBIND_PCI"), Some(&*shown(task).join(",")), "{task:?}");
        all.extend(shown(task));
    }
    all.sort();
    assert_eq!(all, gpus.iter().map(|gpu| pci(gpu as usize)).collect::<Vec<_>>());
}

/// The GPUs that the controller gave a job.
fn allocated(guest: &Guest, job: &str) -> IdSet {
    let list = guest.root(&format!("scontrol -d show job {job} | grep -oP 'IDX:\\K[0-9,-]+'"));
    list.trim().parse().unwrap()
}

#[test]
fn each_task_of_a_whole_node_gets_the_card_beside_its_cores() {
    let Some(guest) = Guest::take() else { return };
    let tasks =
        guest.tasks("alice", "srun --exclusive -n4 -c4 --gpus-per-task=2 --gpu-bind=topo probe");
    assert_divide(&tasks, &"0-7".parse().unwrap());
    let mut places: Vec<String> = tasks
        .iter()
        .map(|task| format!("{}:{}", task.var("TOPOBIND_GPUS").unwrap(), task.cpus))
        .collect();
    places.sort();
    assert_eq!(places, ["0,1:12-15", "2,3:4-7", "4,5:0-3", "6,7:8-11"]);
}

#[test]
fn two_users_get_their_own_gpus_with_peers_open_and_the_others_closed() {
    let Some(guest) = Guest::take() else { return };
    let jobs = ["alice", "bob"].map(|user| (user, guest.allocate(user, "-n2 -c4 --gpus=4")));
    let mut both = IdSet::default();
    for (user, job) in jobs {
        let gpus = allocated(&guest, &job);
        let step = format!("srun --jobid={job} -n2 -c4 --gpus-per-task=2 --gpu-bind=topo probe");
        let tasks = guest.tasks(user, &step);
        assert_divide(&tasks, &gpus);
        for task in &tasks {
            let own = task.var("TOPOBIND_GPUS").unwrap();
            assert!(["0,1", "2,3", "4,5", "6,7"].contains(&own), "{user} has a split card: {own}");
        }
        both = both.union(&gpus);
    }
    assert_eq!(both.to_string(), "0-7");
}

/// Under cgroup v2 slurmstepd can open all of the job's GPUs, and only the tasks are kept to the step's.
#[test]
fn two_steps_of_one_job_each_get_their_part_of_its_gpus() {
    let Some(guest) = Guest::take() else { return };
    assert_steps_divide_a_job(&guest);
}

/// Slurm then calls the plugin's hooks in a child that shares slurmstepd's memory.
#[test]
fn they_do_so_under_contain_spank_too() {
    let Some(guest) = Guest::take() else { return };
    guest.root("echo SlurmdParameters=contain_spank >>/etc/slurm/slurm.conf");
    guest.restart_slurm();
    assert_steps_divide_a_job(&guest);
}

fn assert_steps_divide_a_job(guest: &Guest) {
    guest.allocate("bob", "-n1 -c2 --gpus=2");
    let job = guest.allocate("alice", "-n6 -c2 --gpus=6");
    let step = |tasks: usize| {
        format!("srun --jobid={job} --exact -n{tasks} -c2 --gpus={tasks} --gpu-bind=topo")
    };
    guest.run("alice", &format!("{} sh -c 'probe >>first; exec sleep 3000' &>said &", step(2)));
    let first = guest.tasks(
        "alice",
        "until [ \"$(grep -cs ^task first)\" = 2 ] || grep -qsv remote said; do sleep 1; done
         cat first; cat said >&2",
    );
    let second = guest.tasks("alice", &format!("{} probe", step(4)));

    let held = |tasks: &[Task]| -> IdSet { tasks[0].opens.clone() };
    assert_eq!((first.len(), second.len()), (2, 4));
    assert_eq!((held(&first).len(), held(&second).len()), (2, 4));
    assert_eq!(held(&first).union(&held(&second)), allocated(guest, &job));
    assert_divide(&first, &held(&first));
    assert_divide(&second, &held(&second));
}
