//! What is remembered of a drain, and which drains a pass ends.

use std::path::Path;

use crate::cluster::Setup;
use crate::common::Run;
use crate::drill::Drill;
use crate::{nvidia, sysfs};

fn status(drill: &Drill) -> Run {
    drill.cluster.sh("topobind status --node n1")
}

#[test]
fn after_checks_that_fail_at_once_the_record_is_slurms_reason() {
    let drill = Drill::start();
    for _ in 0..8 {
        std::thread::scope(|scope| {
            for gpu in [0, 2, 4, 6] {
                let drill = &drill;
                scope.spawn(move || {
                    drill.patrol(&format!("--gpus {gpu} --fault missing:{gpu}")).exits(1)
                });
            }
        });
        let shown = status(&drill).exits(1).stdout;
        assert!(
            shown.contains(&drill.reason().unwrap()) && shown.contains("--drain resumes it"),
            "{shown}"
        );
        drill.patrol("").exits(0).says("the node is resumed");
    }
    assert!(status(&drill).exits(0).stdout.starts_with("n1: not drained"));
}

/// <https://github.com/nebius/soperator/issues/1316>
#[test]
fn a_pass_that_leaves_the_node_drained_says_why() {
    let drill = Drill::start();
    drill.patrol("--fault missing:3").exits(1);
    drill.cluster.sh("rm topobind/drains.json").exits(0);
    let cause = "drains.json does not record this reason";
    drill.patrol("").exits(0).says(&format!("the node stays drained: {cause}"));
    assert!(status(&drill).exits(1).stdout.contains(cause));
}

#[test]
fn damage_that_a_check_by_hand_finds_holds_a_drained_node_too() {
    let drill = Drill::start();
    nvidia::Node::dgx1(&[(2, "missing")]).patrol(&drill).exits(1);
    nvidia::Node::dgx1(&[(1, "corrupt")]).check(&drill, "").exits(1);
    nvidia::Node::dgx1(&[]).patrol(&drill).exits(1).says("keeps its reason");
}

#[test]
fn damage_or_a_second_failure_waits_for_a_reboot_or_an_administrator() {
    let drill = Drill::start();
    let patrol = |traits: &[(usize, &str)]| nvidia::Node::dgx1(traits).patrol(&drill);
    let reboot = || {
        drill
            .cluster
            .sh(r#"sed -i 's/"boot":"/&earlier-/g' topobind/{drains,health}.json"#)
            .exits(0)
    };

    patrol(&[(1, "corrupt")]).exits(1);
    patrol(&[]).exits(1);
    assert!(status(&drill).stdout.contains("delivered wrong data"));
    reboot();
    patrol(&[]).exits(0).says("the node is resumed");

    patrol(&[(2, "missing")]).exits(1);
    patrol(&[]).exits(0).says("the node is resumed");
    patrol(&[(2, "missing")]).exits(1);
    patrol(&[]).exits(0).says("stays drained: GPU 2 has failed for the second time");
    drill.resume();
    patrol(&[]).exits(0);
    assert_eq!(drill.reason(), None);
}

#[test]
fn between_jobs_a_gpu_in_exclusive_process_mode_gets_no_context() {
    let (drill, node) = (Drill::start(), nvidia::Node::dgx1(&[]));
    node.nvml.set(1, "compute_mode", 3);
    assert!(
        node.patrol(&drill).exits(3).stdout.contains("(GPU 1): it is in exclusive-process mode")
    );
    assert!(!node.cuda.opened().contains(&"0000:07:00.0".to_owned()));
    // No job can start on a drained node, and it has to be tested to come back.
    drill.patrol("--fault missing:3").exits(1);
    node.patrol(&drill).exits(0).says("the node is resumed");
}

#[test]
fn the_log_names_the_file_and_the_cause_when_the_checks_input_is_damaged() {
    let drill = Drill::start();
    drill.cluster.write("node.xml", "<system>\n<cpu numaid=\"0\"\n</system>");
    drill.configure("topology=@DIR@/node.xml");
    let line = drill.admits("--gpus=8");
    assert!(
        line.contains("untested: ") && line.contains("node.xml") && line.contains("line 3"),
        "{line}"
    );
}

/// A cluster whose checks read the counters of a made-up tree. Gives GPU 4's, which jobs can raise.
fn with_counters(setup: Setup, keys: &str) -> (Drill, String) {
    let drill = Drill::of(setup);
    let root = drill.cluster.dir().join("root");
    let umc = Path::new("sys/bus/pci/devices/0000:d1:00.0/ras/umc_err_count");
    sysfs::mi250x(&root, 1).write(umc, "ue: 0");
    let program = crate::common::PROGRAM;
    drill.script(
        "check",
        &format!("TOPOBIND_SYSLOG=off exec {program} \"$@\" --sysroot {}", root.display()),
    );
    drill.configure(keys);
    (drill, root.join(umc).display().to_string())
}

/// Runs a job that must succeed, and gives the last line that it logs.
fn after(drill: &Drill, options: &str, script: &str) -> String {
    drill.cluster.sh(&format!("srun {options} sh -c '{script}'")).exits(0);
    drill.cluster.await_idle();
    drill.logged().pop().unwrap_or_default()
}

#[test]
fn the_epilog_drains_for_an_error_of_the_job_that_has_just_ended() {
    let (drill, umc) = with_counters(Setup::plugin(""), "prolog=off epilog=drain");
    assert_eq!(after(&drill, "-n1", "true"), "");
    assert_eq!(
        after(&drill, "--gpus=8", "true"),
        "after job 2: pass: simulated: no error on GPU 0-7"
    );
    after(&drill, "--gpus=8", &format!("echo ue: 1 >{umc}"));
    let reason = "topobind: simulated: 0000:d1:00.0 (GPU 4) after job 3 has uncorrectable errors: RAS umc +1";
    assert_eq!(drill.reason().as_deref(), Some(reason));
    drill.patrol("").exits(1).says("the node keeps its reason");
}

#[test]
fn an_epilog_that_only_reports_never_drains_and_leaves_the_error_to_a_prolog_that_does() {
    let (drill, umc) = with_counters(Setup::plugin("").nodes(2), "prolog=report epilog=report");
    let line = after(
        &drill,
        "-N2 --gpus-per-node=8",
        &format!("[ $SLURM_NODEID = 1 ] || echo ue: 0 >{umc}"),
    );
    assert!(line.starts_with("after job 1: pass"), "{line}");
    let line = after(&drill, "-w n1 --gpus=8", &format!("echo ue: 1 >{umc}"));
    assert!(line.contains("after job 2: fail: ") && line.ends_with("as epilog=report"), "{line}");
    assert!(after(&drill, "-w n1 --gpus=8", "true").starts_with("after job 3: fail"));

    assert_eq!(drill.reason(), None);

    drill.configure("epilog=report");
    assert!(drill.refuses("-w n1 --gpus=8").contains("after job 2 has uncorrectable errors"));
}

#[test]
fn an_epilog_whose_command_crashes_or_is_gone_drains_nothing() {
    let drill = Drill::start();
    drill.configure("prolog=off epilog=drain");
    for body in ["kill -SEGV $$", "exit 1", "exec /nowhere"] {
        drill.script("check", body);
        assert!(after(&drill, "--gpus=1", "true").contains("untested: no report from"), "{body}");
        assert_eq!(drill.reason(), None);
    }
}
