//! A configless cluster: only the controller has Slurm's files, and the node fetches copies.

use topobind_testkit::manual::blocks;

use crate::cluster::column;
use crate::common::source;
use crate::guest::Guest;
use crate::machine::await_that;

/// Moves Slurm's files to `/etc/controller`, and has slurmd ask for them.
fn move_files(guest: &Guest) {
    guest.root(
        r"mv /etc/slurm /etc/controller
        echo SLURM_CONF=/etc/controller/slurm.conf >/etc/default/slurmctld
        echo 'SLURMD_OPTIONS=--conf-server=127.0.0.1' >/etc/default/slurmd
        mkdir /etc/systemd/system/slurm{d,ctld}.service.d
        printf '[Unit]\nConditionPathExists=\n' | tee /etc/systemd/system/slurm{d,ctld}.service.d/configless.conf
        systemctl daemon-reload",
    );
}

/// The shell blocks under a heading of the manual.
fn recipes(page: &str, heading: &str) -> Vec<String> {
    let text = std::fs::read_to_string(source(page)).unwrap();
    let blocks = text.split_once(heading).unwrap().1.split("\n## ").next().unwrap().split("```");
    blocks.filter_map(|block| block.strip_prefix("sh\n")).map(str::to_owned).collect()
}

#[test]
fn the_manuals_roll_out_ends_in_a_job_on_part_of_the_node_that_is_bound_and_checked() {
    let Some(guest) = Guest::take() else { return };
    guest.root(": >/etc/slurm/plugstack.conf");
    move_files(&guest);
    guest.restart_slurm();
    let steps = recipes("docs/administrators.md", "### Configless clusters");
    let is_loaded = || guest.run("alice", "srun --help").exits(0).stdout.contains("--gpu-topo");

    guest.root(&format!("cd /etc/controller\n{}", steps[0]));
    await_that("the node has the controller's file", || {
        guest.run("root", "grep -q include /run/slurm/conf/plugstack.conf").code == Some(0)
    });
    assert!(!is_loaded(), "no machine has been switched on yet");
    guest.root(&steps[1]);
    guest.await_node();
    assert!(is_loaded());

    let keys = "prolog=drain backend=sim deadline=300";
    guest.root(&format!("sed -i '/^required/s/$/ {keys}/' /etc/slurm/plugstack.conf.d/*"));
    guest.allocate("bob", "--gpus=4");
    let tasks = guest.tasks("alice", "srun -n2 -c2 --gpus-per-task=2 --gpu-bind=topo probe");
    assert_eq!(column(&tasks, "TOPOBIND_GPUS").split([' ', ',']).count(), 4);
    let verified = format!("verified on GPU {}", tasks[0].opens);
    assert!(guest.logged().last().unwrap().ends_with(&verified), "{:?}", guest.logged());
}

#[test]
fn slurm_runs_the_packages_periodic_check_and_it_drains() {
    let Some(guest) = Guest::take() else { return };
    let lines = blocks(&source("docs/health.md"), "text");
    let lines = lines.iter().find(|block| block.contains("HealthCheckProgram")).unwrap();
    guest.configure("backend=sim faults=/etc/drill deadline=300");
    let lines = lines.replace("=900", "=10");
    guest.root(&format!("echo corrupt:0-1 >/etc/drill; echo '{lines}' >>/etc/slurm/slurm.conf"));
    move_files(&guest);
    guest.root("systemctl restart slurmctld slurmd");
    await_that("the node is drained", || {
        let reason = guest.run("root", "sinfo -h -t drain -o %E").stdout;
        reason.contains("(GPU 0-1) delivered wrong data")
    });
}
