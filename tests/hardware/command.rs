//! The command itself: its text, its options, what it needs and what it leaves behind.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use topobind_testkit::common::{self, PROGRAM, Run};
use topobind_testkit::cuda::{self, Cuda};

use crate::nodes::{ADDRESSES, Nvidia, Report, doctor};

#[test]
fn the_text_has_what_a_bug_report_needs_and_calls_no_made_up_rate_measured() {
    let text = Nvidia::new(&["", "corrupt"]).run("").exits(1).stdout;
    let words = text.split_whitespace().collect::<Vec<_>>().join(" ");
    for expected in [
        &common::topobind(["--version"]).stdout,
        &format!("kernel {}", common::output("uname", &[&"-r"])),
        "driver nvidia 550.54.15 runtime CUDA 12.4, from /",
        "1 0000:43:00.0 Simulated GPU sm_70",
        "NVML corrected ECC errors 0-1 0",
        "sysfs aer_dev_fatal 0-1 not supported",
    ] {
        assert!(words.contains(expected.trim()), "no {expected:?} in\n{text}");
    }
    assert!(text.starts_with("simulated: "), "{text}");
    assert_eq!(text.lines().last(), Some("fail: simulated: check, transfers"));
    let sound = Nvidia::new(&[""]).run("").exits(0).stdout;
    let units = ["GB/s", "simulated GB/s"].map(|unit| sound.matches(unit).count());
    assert!(units[0] > 0 && units[0] == units[1], "{sound}");
}

#[test]
fn with_no_gpu_it_exits_3_unless_a_runtime_shows_one() {
    let mut node = Nvidia::new(&[]);
    node.report().is("untested topology").has("untested topology", "found no AMD or NVIDIA GPU");
    node.cuda = Cuda::new(&[format!("{} {}", ADDRESSES[0], cuda::uuid(0x1b))]);
    node.report().is("fail topology").has("error topology", "a runtime shows some at 0000:1b:00.0");
}

#[test]
fn the_real_machine_is_not_called_simulated() {
    // On a machine with GPUs, this keeps them out of the test.
    let mut command = Command::new(PROGRAM);
    command.env("ROCR_VISIBLE_DEVICES", "-1").env("CUDA_VISIBLE_DEVICES", "-1");
    let run = doctor(&mut command, "--json").exits(3);
    assert_eq!(run.json()["simulated"], false);
}

#[test]
fn options_for_the_other_examination_are_refused() {
    common::topobind(["doctor", "--hardware", "--plugstack", "x"]).exits(2).says("--plugstack");
    common::topobind(["doctor", "--deadline", "5"]).exits(2).says("--hardware");
    common::topobind(["doctor", "--hardware", "--deadline", "0"]).exits(2).says("above 0");
}

/// A copy of the command with the node's environment, where any user can run it.
fn copy_of(node: &Nvidia) -> Command {
    fs::copy(PROGRAM, node.path("topobind")).unwrap();
    for directory in [&node.path("."), node.cuda.path()] {
        fs::set_permissions(directory, fs::Permissions::from_mode(0o777)).unwrap();
    }
    let mut command = Command::new(node.path("topobind"));
    let usual = node.command();
    command.env_clear().envs(usual.get_envs().filter_map(|(name, value)| Some((name, value?))));
    command.current_dir(node.path("."));
    command
}

#[test]
fn an_ordinary_user_needs_only_the_one_file() {
    let node = Nvidia::new(&["", ""]);
    let mut command = copy_of(&node);
    if rustix::process::geteuid().is_root() {
        command.uid(65534).gid(65534);
    }
    Report::of(doctor(&mut command, "--sysroot root --json")).is("pass");
}

#[test]
fn as_root_it_leaves_the_state_directory_alone() {
    if !common::root_or_skip() {
        return;
    }
    let node = Nvidia::new(&[""]);
    // What is written below /var/lib lands in a directory of the test's.
    let written_by = |arguments: &str| {
        fs::create_dir_all(node.path("var")).unwrap();
        let script = format!(
            "mount --bind var /var/lib && exec {PROGRAM} {arguments} --sysroot root --kibibytes 64"
        );
        let mut command = Command::new("unshare");
        command.envs(node.command().get_envs().filter_map(|(name, value)| Some((name, value?))));
        command.env("PATH", std::env::var_os("PATH").unwrap()).env("TOPOBIND_SYSLOG", "off");
        Run::of(command.args(["--mount", "sh", "-c", &script]).current_dir(node.path(".")), "")
            .exits(0);
        fs::read_dir(node.path("var")).unwrap().count()
    };
    assert_eq!(written_by("doctor --hardware --deadline 300"), 0);
    assert_eq!(written_by("check --deadline 300"), 1, "the check does keep state there");
}

#[test]
fn make_test_gpu_runs_the_built_command_with_no_compiler() {
    let node = Nvidia::new(&[]);
    fs::create_dir(node.path("dist")).unwrap();
    node.install("dist/topobind", r#"echo "called with $*"; exit 3"#);
    for tool in ["make", "sed", "find"] {
        let file = common::output("sh", &[&"-c", &format!("command -v {tool}")]);
        std::os::unix::fs::symlink(file.trim(), node.path(tool)).unwrap();
    }
    // It is older than the sources, as after a copy to another machine.
    let built = fs::File::open(node.path("dist/topobind")).unwrap();
    built.set_modified(std::time::UNIX_EPOCH + std::time::Duration::from_secs(86_400)).unwrap();
    let mut make = Command::new(node.path("make"));
    make.env_clear().env("PATH", node.path(".")).env("CARGO_TARGET_DIR", node.path("."));
    let run =
        Run::of(make.arg("test-gpu").current_dir(common::source(".")), "").exits(2).says("Error 3");
    assert!(run.stdout.contains("called with doctor --hardware\n"), "{run:?}");
}
