//! `default=topo` and `SLURM_GPU_BIND=topo`, over every way to ask for GPUs.

use topobind_node::idset::IdSet;

use crate::cluster::{Cluster, Setup, Task, cgroups_or_skip, column, fault_lines, plugin_line};
use crate::common::Run;
use crate::{HIP, IN_ORDER, ROCR, gpu_sets, gpus, plain_gres};

const DEFAULT: &str = "topology=mi250x default=topo";
const CARDS: &str = "0,1 2,3 4,5 6,7";

/// Runs `./probe` in a step: of srun alone, or of a job that has the options.
fn launch(cluster: &Cluster, launcher: &str, options: &str) -> Run {
    match launcher {
        "srun" => cluster.sh(&format!("srun {options} ./probe")),
        "salloc" => cluster.sh(&format!("salloc -Q {options} srun ./probe")),
        _ => {
            let run = cluster.batch(options, "srun ./probe");
            Run { stderr: run.stdout.clone(), ..run }
        }
    }
    .exits(0)
}

/// How many GPUs each task sees.
fn seen(tasks: &[Task]) -> Vec<usize> {
    tasks.iter().map(|task| task.var(ROCR).map_or(0, |list| list.split(',').count())).collect()
}

/// Slurm's own picks split the cards here, since `Links=` and `Cores=` are in gres.conf.
#[test]
fn every_way_to_ask_for_gpus_is_bound_rightly_or_says_why_not() {
    let ways = [
        ("-n4 --gpus=8", CARDS),
        ("-n4 --gres=gpu:8", CARDS),
        ("-n4 --gpus-per-node=8", CARDS),
        ("-n4 --gpus-per-task=2", CARDS),
        ("-n16 --ntasks-per-gpu=2", "0 0 1 1 2 2 3 3 4 4 5 5 6 6 7 7"),
        ("-n4 --exclusive", CARDS),
    ];
    std::thread::scope(|scope| {
        for launcher in ["srun", "salloc", "sbatch"] {
            let work = move || {
                let cluster = Setup::plugin("").start();
                for (way, expected) in ways {
                    let case = format!("{launcher} {way}");
                    let under = |stack: &str, binding: &str| {
                        cluster.set_plugstack(stack);
                        launch(&cluster, launcher, &format!("{way} {binding}"))
                    };
                    let stock = Task::all(&under("", ""));
                    let asked = under(&plugin_line("topology=mi250x"), "--gpu-bind=topo");
                    let default = under(&plugin_line(DEFAULT), "");
                    let (bound, by_default) = (Task::all(&asked), Task::all(&default));

                    assert_eq!(seen(&by_default), seen(&stock), "{case}");
                    assert!(!default.stderr.contains("topobind"), "{case}: {}", default.stderr);
                    if stock[0].var(ROCR).is_some() {
                        assert_eq!(fault_lines(&asked), [""; 0], "{case}");
                        assert_eq!(
                            [gpu_sets(&bound), gpu_sets(&by_default)],
                            [expected; 2],
                            "{case}"
                        );
                        assert_eq!(column(&bound, ROCR), gpus(&bound), "{case}");
                    } else {
                        let [line] = fault_lines(&asked)[..] else { panic!("{case}: {asked:?}") };
                        assert!(
                            way.contains("exclusive") && line.contains("--gpus-per-node"),
                            "{case}"
                        );
                    }
                }
            };
            std::thread::Builder::new().name(launcher.into()).spawn_scoped(scope, work).unwrap();
        }
    });
}

#[test]
fn the_sites_variable_takes_over_from_a_binding_that_the_job_only_implied() {
    let cluster = Setup::plugin("topology=mi250x").start();
    let job = "-n4 --gpus-per-task=2";
    for command in [
        format!("srun {job} ./probe"),
        format!("salloc -Q {job} srun ./probe"),
        format!("sbatch -Q -W -o job.out {job} --wrap 'srun ./probe'; cat job.out"),
    ] {
        assert_eq!(
            gpu_sets(&cluster.tasks(&format!("export SLURM_GPU_BIND=topo; {command}"))),
            CARDS
        );
    }
    for chosen in ["closest", "per_task:2"] {
        let script =
            format!("SLURM_GPU_BIND=topo salloc -Q {job} --gpu-bind={chosen} srun ./probe");
        assert_eq!(gpus(&cluster.tasks(&script)), "- - - -", "{chosen}");
    }
}

#[test]
fn a_users_own_choice_always_wins() {
    let cluster = Setup::plugin("").start();
    let job = "-n4 --gpus-per-task=2";
    for script in [
        format!("srun {job} --gpu-bind=none ./probe"),
        format!("srun {job} --gpu-bind=per_task:2 ./probe"),
        format!("srun {job} --accel-bind=g ./probe"),
        format!("SLURM_GPU_BIND=single:1 srun {job} ./probe"),
        format!("{HIP}=1 srun {job} ./probe"),
        format!("salloc -Q {job} --gpu-bind=none srun ./probe"),
        format!("salloc -Q {job} --gpu-bind=per_task:2 srun ./probe"),
        format!("salloc -Q {job} srun --gpu-bind=per_task:2 ./probe"),
        format!(
            "sbatch -Q -W -o job.out {job} --gpu-bind=per_task:2 --wrap 'srun ./probe'; cat job.out"
        ),
    ] {
        let [stock, ours] = [String::new(), plugin_line(DEFAULT)].map(|stack| {
            cluster.await_idle();
            cluster.set_plugstack(&stack);
            cluster.tasks(&script)
        });
        assert_eq!((ours.len(), &ours), (4, &stock), "{script}");
    }
}

/// Lightning takes the ordinal of its local rank, and stops if it sees fewer GPUs than `devices`.
#[test]
fn where_slurm_shows_every_task_all_gpus_each_local_rank_finds_its_own_at_its_ordinal() {
    let cluster = Setup::plugin(DEFAULT).start();
    let tasks = cluster.srun("--ntasks-per-node=2 --gpus-per-node=2");
    assert_eq!((seen(&tasks), column(&tasks, "TOPOBIND_DEVICES")), (vec![2, 2], "0 1".into()));
    let tasks = cluster.srun("--exclusive --ntasks-per-node=8 -c8 --gpus-per-node=8");
    assert_eq!(column(&tasks, ROCR), ["4,5,2,3,6,7,0,1"; 8].join(" "));
}

#[test]
fn under_a_cgroup_the_default_leaves_the_peers_open() {
    if cgroups_or_skip() {
        let cluster = Setup::plugin(DEFAULT).constrained().start();
        let tasks = cluster.tasks("salloc -Q -n4 --gpus-per-task=2 srun ./probe");
        assert_eq!((gpu_sets(&tasks).as_str(), seen(&tasks)), (CARDS, vec![2; 4]));
        assert!(tasks.iter().all(|task| task.opens.len() == 8), "{tasks:?}");
    }
}

#[test]
fn a_step_inside_a_step_gets_the_default_anew() {
    let cluster = Setup::plugin(DEFAULT).start();
    let inner = "srun --overlap --cpu-bind=none -n2 --gpus-per-task=1 ./probe";
    let script = format!("[ $SLURM_PROCID != 0 ] || env -u SLURM_TRES_PER_TASK {inner}");
    let tasks = cluster.tasks(&format!("srun -n4 --gpus-per-task=2 sh -c '{script}'"));
    assert_eq!(seen(&tasks), [1, 1]);
    assert!(tasks.iter().all(|task| task.var("TOPOBIND_GPUS") == task.var(ROCR)));
}

#[test]
fn the_default_moves_no_cpus_that_the_user_bound() {
    let cluster = Setup::plugin("topology=mi250x default=topo:cores=auto").start();
    let cpus = |options: &str| {
        let tasks =
            cluster.tasks(&format!("salloc -Q --exclusive --gpus=8 srun -n8 {options} ./probe"));
        for (task, mask) in tasks.iter().zip(tasks[0].env["SLURM_CPU_BIND_LIST"].split(',')) {
            assert_eq!(IdSet::from_mask(mask).unwrap(), task.cpus, "{options}");
        }
        tasks.iter().map(|task| task.cpus.len()).collect::<Vec<_>>()
    };
    assert_eq!(cpus(""), [8; 8]);
    assert_eq!(cpus("--cpu-bind=mask_cpu:0x1,0x2,0x4,0x8,0x10,0x20,0x40,0x80"), [1; 8]);
}

#[test]
fn a_default_that_fails_shows_each_task_as_many_gpus_and_speaks_only_if_it_lost_slurms_pick() {
    let cluster =
        Setup::plugin("topology=@DIR@/absent.xml default=topo").gres(&plain_gres(IN_ORDER)).start();
    let run = cluster.sh("srun -n2 --gpus=4 ./probe").exits(0);
    assert_eq!((column(&Task::all(&run), ROCR).as_str(), &*run.stderr), ("0,1,2,3 0,1,2,3", ""));
    assert!(cluster.log("n1").contains("absent.xml"));

    for (options, lists) in
        [("-n2 --gpus-per-task=2", "0,1 2,3"), ("-n4 --ntasks-per-gpu=2", "0 0 1 1")]
    {
        cluster.await_idle();
        let run = cluster.sh(&format!("srun {options} ./probe")).exits(0).says("absent.xml");
        assert_eq!((column(&Task::all(&run), ROCR).as_str(), fault_lines(&run).len()), (lists, 1));
    }
}

#[test]
fn without_rewriting_the_other_spellings_and_the_default_still_work() {
    let cluster = Setup::plugin(&format!("{DEFAULT} rewrite=off")).start();
    cluster.sh("srun --gpus=1 --gpu-bind=topo true").exits(1).says("write none,topo");
    for binding in ["--gpu-bind=none,topo", "--gpu-bind=none --gpu-topo", "--gpu-topo", ""] {
        assert_eq!(
            gpu_sets(&cluster.srun(&format!("-n4 --gpus-per-task=2 {binding}"))),
            CARDS,
            "{binding}"
        );
    }
}
