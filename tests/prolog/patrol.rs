//! `check --drain`, between jobs.

use topobind_node::idset::IdSet;

use crate::cluster::{Setup, await_that};
use crate::drill::{Drill, LINK_0_1};

#[test]
fn it_drains_and_resumes_once_the_whole_node_passes() {
    let drill = Drill::start();
    drill.patrol("--fault slow:0-1:0.6").exits(0);
    assert_eq!(drill.reason(), None);
    drill.patrol("--fault slow:0-1:0.4 --floor 60").exits(1).says("the node is drained");
    let reason = Some(format!("topobind: simulated: {LINK_0_1} 60 GB/s, expected 150"));
    for no_full_pass in
        ["--fault missing:3", "--fault slow:0-1:0.7", "--fault busy:5", "--gpus 2-7", "--no-resume"]
    {
        drill.patrol(no_full_pass);
        assert_eq!(drill.reason(), reason, "{no_full_pass}");
    }
    drill.patrol("").exits(0).says("the node is resumed");
    drill.admits("--gpus=8");

    drill.faults("corrupt:0-1");
    drill.refuses("--gpus=8");
    drill.cluster.await_idle();
    drill.patrol("").exits(0);
    assert_eq!(drill.reason(), None);
}

#[test]
fn it_resumes_no_node_that_another_has_had_a_hand_in() {
    // So that Slurm does not bring a node back by itself.
    let drill = Drill::of(Setup::plugin("").conf("ReturnToService=0"));
    let stays = |reason: &str| {
        drill.patrol("").exits(0);
        assert_eq!(drill.reason().as_deref(), Some(reason));
        drill.update("State=RESUME");
        await_that("the node is idle", || {
            drill.cluster.sh("sinfo -h -o %t").stdout.starts_with("idle")
        });
    };
    for reason in ["fan", "topobind: upgrade in progress"] {
        drill.update(&format!("State=DRAIN Reason='{reason}'"));
        drill.patrol("--fault missing:3").exits(1).says("keeps its reason");
        stays(reason);
    }

    drill.patrol("--fault missing:3").exits(1);
    let ours = drill.reason().unwrap();
    assert!(ours.contains("(GPU 3) is missing"), "a reason from before the resume: {ours}");
    let noted = format!("{ours}; part ordered");
    drill.update(&format!("State=DRAIN Reason='{noted}'"));
    stays(&noted);

    // A simulated pass says nothing of a real fault.
    drill.patrol("--fault missing:3").exits(1);
    drill.cluster.sh("sed -i s/true/false/ topobind/drains.json").exits(0);
    stays(&ours);

    drill.patrol("--fault missing:3").exits(1);
    drill.update(&format!("State=DOWN Reason='{ours}'"));
    stays(&ours);
}

#[test]
fn it_skips_the_gpus_that_jobs_hold() {
    let drill = Drill::start();
    let held: IdSet = drill.occupy(3).parse().unwrap();
    let free = "0-7".parse::<IdSet>().unwrap().difference(&held);
    let faults: String = held.iter().map(|gpu| format!(" --fault missing:{gpu}")).collect();
    assert!(drill.patrol(&faults).exits(0).stdout.contains(&format!("verified on GPU {free}\n")));
    drill.occupy(5);
    assert!(drill.patrol(&faults).exits(3).stdout.contains("jobs are using the GPUs"));
    assert_eq!(drill.reason(), None);
}

#[test]
fn a_job_that_starts_during_the_check_explains_a_slow_link() {
    let drill = Drill::start();
    drill.configure("prolog=off");
    // This scontrol lets a job in right after it has first shown the node as free.
    let dir = drill.cluster.dir().display();
    let real = drill.cluster.sh("mkdir bin; command -v scontrol").stdout;
    let admit = "sbatch -Q -o started --gpus=8 --wrap 'exec sleep 600'; until [ -e started ]; do sleep 0.05; done";
    let again = format!(
        "PATH='{}'; export PATH; cd {dir}; [ -e started ] || {{ {admit}; }}",
        std::env::var("PATH").unwrap()
    );
    drill.script("bin/scontrol", &format!("{} \"$@\"\n{again}", real.trim()));
    let check = "./check check --drain --node n1 --state topobind --backend sim --topology mi250x --deadline 60";
    let run =
        drill.cluster.sh(&format!("PATH={dir}/bin:$PATH {check} --floor 60 --fault slow:0-1:0.2"));
    assert_ne!(run.code, Some(1), "{run:?}");
    assert_eq!(drill.reason(), None);
    assert!(run.code == Some(3) || run.stdout.contains("others may use the same links"), "{run:?}");
}

#[test]
fn without_the_controller_it_touches_no_gpu() {
    let drill = Drill::start();
    let run = drill.patrol("--node n9 --fault corrupt:0-1").exits(3);
    assert!(run.stdout.contains("cannot tell which GPUs jobs are using"), "{run:?}");
}

#[test]
fn slurm_runs_it_as_its_health_check_program() {
    let directory = tempfile::tempdir().unwrap();
    let program = directory.path().join("health");
    std::fs::copy("/bin/true", &program).unwrap();
    let conf = format!("HealthCheckProgram={}\nHealthCheckInterval=1", program.display());
    let drill = Drill::of(Setup::plugin("").conf(&conf));
    drill.faults("corrupt:0-1");
    let dir = drill.cluster.dir().display();
    let check =
        "./check check --drain --state topobind --backend sim --topology mi250x --faults faults.n1";
    drill.script("health", &format!("cd {dir} && SLURM_CONF={dir}/slurm.conf exec {check}"));
    drill.cluster.sh(&format!("ln -sf {dir}/health {}", program.display())).exits(0);
    await_that("the node is drained", || {
        drill.reason().is_some_and(|reason| reason.contains(LINK_0_1))
    });
    drill.faults("");
    await_that("the node is resumed", || drill.reason().is_none());
}
