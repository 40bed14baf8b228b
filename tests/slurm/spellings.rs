//! Every way in which a request can arrive.

use crate::cluster::{Task, column, plugin_lines};
use crate::common::{compile, not_in_this_slurm};
use crate::{ROCR, gpus, mi250x};

const JOB: &str = "--exclusive -n2 -c32 --gpus=8";
const STEP: &str = "srun -n2 -c32";
const HALVES: &str = "2,3,4,5 0,1,6,7";

#[test]
fn srun_takes_the_request_as_an_argument_or_a_variable() {
    let cluster = mi250x().start();
    for command in [
        "srun --gpu-bind=topo",
        "srun --gpu-bind topo",
        "srun -u -J name --gpu-b=TOPO:view=own",
        "srun --gpu-bind=none,topo",
        "srun --gpu-bind=closest --gpu-bind=topo",
        "srun --export=NONE --gpu-bind=topo",
        "srun --gpu-bind=none --gpu-topo",
        "srun --gpu-topo=gpus=4:view=own --gpu-bind=none",
        "srun --gpu-topo",
        "SLURM_GPU_BIND=topo srun",
    ] {
        let tasks = cluster.tasks(&format!("{command} {JOB} $PWD/probe"));
        if command.contains("NONE") {
            assert_eq!(tasks[0].var("TOPOBIND_PCI").unwrap().split(',').count(), 4);
        }
        assert_eq!(column(&tasks, ROCR), HALVES, "{command}");
    }
}

#[test]
fn tres_bind_takes_it_where_slurm_has_that_option() {
    let cluster = mi250x().start();
    if cluster.release() < 2311 {
        return not_in_this_slurm("--tres-bind, which came with 23.11");
    }
    for command in ["srun --tres-bind=gres/gpu:topo", "SLURM_TRES_BIND=gres/gpu:topo:gpus=4 srun"] {
        assert_eq!(gpus(&cluster.tasks(&format!("{command} {JOB} ./probe"))), HALVES, "{command}");
    }
    let tasks = cluster.tasks(&format!("salloc -Q {JOB} --tres-bind gres/gpu:topo {STEP} ./probe"));
    assert_eq!(gpus(&tasks), HALVES);
}

#[test]
fn verbose_prints_one_line_a_task_and_nothing_else() {
    let cluster = mi250x().start();
    for binding in ["verbose,topo", "verbose,none,topo", "topo:verbose"] {
        let run = cluster.sh(&format!("srun {JOB} --gpu-bind={binding} true")).exits(0);
        assert_eq!(
            (plugin_lines(&run).len(), run.stderr.lines().count()),
            (2, 2),
            "{}",
            run.stderr
        );
        run.says("2,3,4,5").says("0,1,6,7");
    }
}

#[test]
fn the_programs_own_arguments_are_never_touched() {
    let cluster = mi250x().start();
    let arguments = "--gpu-bind=topo --gpu-bind topo:bad --tres-bind=gres/gpu:topo";
    for command in
        ["srun", "srun --gpus=1 --gpu-bind=topo -u", "srun --exclusive", "srun --", "salloc -Q"]
    {
        let run = cluster.sh(&format!("{command} echo {arguments}")).exits(0);
        assert_eq!(run.stdout.trim(), arguments, "{command}");
    }
    let name = cluster.sh("srun -J --gpu-bind=topo printenv SLURM_JOB_NAME").exits(0);
    assert_eq!(name.stdout.trim(), "--gpu-bind=topo");

    cluster.write("args.sh", "#!/bin/sh\necho \"$@\"\n");
    cluster
        .sh(&format!("sbatch -o args.out --gpus=1 --gpu-bind=topo args.sh {arguments}"))
        .exits(0);
    cluster.await_idle();
    assert_eq!(cluster.sh("cat args.out").stdout.trim(), arguments);
}

#[test]
fn a_step_inherits_the_request_of_salloc_or_overrides_it() {
    let cluster = mi250x().start();
    for salloc in [
        "salloc --gpu-bind=topo",
        "SALLOC_GPU_BIND=topo salloc",
        "salloc --gpu-bind=none --gpu-topo",
    ] {
        let inside =
            |step: &str| gpus(&cluster.tasks(&format!("{salloc} -Q {JOB} {step} ./probe")));
        assert_eq!(inside(STEP), HALVES, "{salloc}");
        assert_eq!(inside("srun -n1 -c64"), "0,1,2,3,4,5,6,7", "{salloc}");
        assert_eq!(
            inside(&format!("{STEP} --gpu-bind=topo:gpus=1")).split([' ', ',']).count(),
            2,
            "{salloc}"
        );
        assert_eq!(inside(&format!("{STEP} --gpu-bind=closest")), "- -", "{salloc}");
        assert_eq!(inside("srun -n1 --gpu-bind=closest"), "-", "{salloc}");
    }
}

#[test]
fn a_step_inherits_the_request_of_sbatch_and_the_script_stays_unbound() {
    let cluster = mi250x().start();
    let body = format!("./probe >script.out\n{STEP} $PWD/probe");
    for (options, directive) in [
        ("--gpu-bind=topo", ""),
        ("--gpu-bind=topo --export=ALL", "#SBATCH --gpu-bind=closest"),
        ("", "#SBATCH --gpu-bind=none,topo"),
        ("", "#SBATCH --gpu-bind=none --gpu-topo=gpus=4"),
    ] {
        let run =
            cluster.batch(&format!("{JOB} {options}"), &format!("{directive}\n{body}")).exits(0);
        assert_eq!(gpus(&Task::all(&run)), HALVES, "{options} {directive}: {}", run.stdout);
        let script = &cluster.tasks("cat script.out")[0];
        assert_eq!(
            (script.var(ROCR), script.var("TOPOBIND_GPUS")),
            (Some("0,1,2,3,4,5,6,7"), None)
        );
    }

    cluster.write("job.sh", &format!("#!/bin/sh\n{STEP} ./probe\n"));
    cluster.sh(&format!("SBATCH_GPU_BIND=topo sbatch -o variable.out {JOB} job.sh")).exits(0);
    cluster.await_idle();
    assert_eq!(gpus(&cluster.tasks("cat variable.out")), HALVES);

    let run = cluster.batch(
        &format!("{JOB} --export=NONE --gpu-bind=topo"),
        &format!(". ./env\n{STEP} $PWD/probe"),
    );
    assert_eq!(gpus(&Task::all(&run)), HALVES, "{}", run.stdout);
}

#[test]
fn a_directive_with_bare_topo_gets_the_spelling_that_works() {
    let cluster = mi250x().start();
    cluster
        .write("job.sh", "#!/bin/sh\n#SBATCH --gpus=2\n#SBATCH --gpu-bind=topo:view=all\ntrue\n");
    for command in ["sbatch job.sh", "sbatch <job.sh"] {
        let run = cluster.sh(command);
        assert_ne!(run.code, Some(0));
        assert_eq!(plugin_lines(&run).len(), 1, "{}", run.stderr);
        run.says("line 3").says("#SBATCH --gpu-bind=none,topo:view=all");
    }
    // A script in a pipe must reach sbatch whole.
    cluster.sh("printf '#!/bin/sh\\ntrue\\n' | sbatch -o /dev/null").exits(0);
}

#[test]
fn each_node_of_a_step_is_planned_even_with_one_task() {
    let cluster = mi250x().nodes(3).start();
    let tasks = cluster.srun("--exclusive -N3 -n12 -c16 --gpus-per-task=2 --gpu-bind=topo");
    assert_eq!(gpus(&tasks), ["4,5 2,3 6,7 0,1"; 3].join(" "));

    // Slurm drops the binding on the nodes with one task.
    let tasks = cluster
        .srun("--exclusive -N3 -n4 -c16 --gpus-per-node=8 --export=NONE --gpu-bind=topo:gpus=2");
    assert_eq!(column(&tasks, "SLURM_LOCALID"), "0 1 0 0");
    assert_eq!(column(&tasks, ROCR), "4,5 2,3 4,5 4,5");
}

#[test]
fn each_het_component_has_its_own_request() {
    let cluster = mi250x().nodes(3).start();
    let counts = |script: String| {
        let tasks = cluster.tasks(&script);
        let count =
            |task: &Task| task.var("TOPOBIND_GPUS").map_or(0, |list| list.split(',').count());
        tasks.iter().map(count).collect::<Vec<_>>()
    };
    let part = |tasks: u32, binding: &str| format!("-N1 -n{tasks} --gpus=8 {binding}");
    let (two, three) = ("--gpu-bind=topo:gpus=2", "--gpu-bind=topo:gpus=3");

    let job = format!(
        "srun -Q {} ./probe : {} ./probe : {} ./probe",
        part(1, two),
        part(1, ""),
        part(2, three)
    );
    assert_eq!(counts(job), [2, 0, 3, 3]);

    let allocation = format!("salloc -Q {} : {}", part(1, two), part(1, three));
    assert_eq!(counts(format!("{allocation} srun --het-group=0,1 ./probe")), [2, 3]);
    assert_eq!(counts(format!("{allocation} srun --het-group=1 ./probe")), [3]);
    assert_eq!(counts(format!("{allocation} srun --het-group=1 --gpu-bind=closest ./probe")), [0]);

    // A het step within a plain job, whose components share one job id.
    let step = format!(
        "srun {} ./probe : {} ./probe : {} ./probe",
        part(1, ""),
        part(1, two),
        part(1, three)
    );
    assert_eq!(counts(format!("salloc -Q -N3 --exclusive --gpus=24 {step}")), [0, 2, 3]);
}

#[test]
fn a_step_started_by_a_bound_task_is_bound_as_it_asks() {
    let cluster = mi250x().start();
    let outer = format!("srun {JOB} --gpu-bind=topo");
    let inner = |options: &str| {
        let script = format!(
            "[ $SLURM_PROCID = 1 ] || env -u TOPOBIND_GPUS srun --overlap --cpu-bind=none -n1 {options} ./probe"
        );
        gpus(&cluster.tasks(&format!("{outer} sh -c '{script}'")))
    };
    assert_eq!(inner("--gpu-bind=closest"), "-");
    assert_eq!(inner("--gpu-bind=topo:gpus=2").split(',').count(), 2);
}

/// A Slurm that the plugin does not know, whose internals it therefore leaves alone.
#[test]
fn without_the_clients_option_table_a_careful_scan_stands_in() {
    let cluster = mi250x().start();
    compile(
        "tests/slurm/programs/future.c",
        &cluster.dir().join("future.so"),
        &["-shared", "-fPIC"],
    );
    let srun = "LD_PRELOAD=$PWD/future.so:$LD_PRELOAD srun";
    let tasks = |script: &str| Task::all(&cluster.sh(script).exits(0));
    assert_eq!(gpus(&tasks(&format!("{srun} {JOB} -J name --gpu-bind topo ./probe"))), HALVES);
    let alone = format!("SLURM_GPU_BIND=topo:gpus=2 {srun} --exclusive -n1 -c16 --gpus=8 ./probe");
    assert_eq!(gpus(&tasks(&alone)), "4,5");
    let echo = cluster.sh(&format!("{srun} --exclusive echo --gpu-bind=topo")).exits(0);
    assert_eq!(echo.stdout, "--gpu-bind=topo\n");
    // The scan cannot tell this value from a program, and stops.
    cluster.sh(&format!("{srun} --wckey key --gpu-bind=topo true")).says("Invalid --gpu-bind");
}
