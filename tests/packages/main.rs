//! Each way to install ends in something that works away from the checkout.
#![cfg(all(feature = "cli", feature = "spank"))]

mod alerts;
mod building;
mod portable;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use tempfile::TempDir;
use topobind_testkit::{cluster, common};

use crate::cluster::{Setup, column};
use crate::common::{Run, output, skip};

const FILES: [&str; 10] = [
    "bin/topobind",
    "lib/topobind/topobind.so",
    "share/topobind/plugstack.conf.example",
    "share/man/man1/topobind.1",
    "share/man/man1/topobind-map-pack.1",
    "share/man/man8/spank-topobind.8",
    "share/bash-completion/completions/topobind",
    "share/doc/topobind/README.md",
    "share/topobind/alerts.yml",
    "lib/topobind/periodic-check",
];

/// Runs `make` in a source tree, as if from a shell.
#[track_caller]
fn make(tree: &Path, target_dir: &Path, arguments: &[&str]) -> Run {
    let mut make = Command::new("make");
    make.arg("--silent").args(arguments).current_dir(tree).env("CARGO_TARGET_DIR", target_dir);
    Run::of(make.env_remove("MAKEFLAGS").env_remove("MAKELEVEL").env_remove("PORTABLE"), "")
        .exits(0)
}

/// The package of a kind whose name has this architecture.
fn package(kind: &str, architecture: &str) -> PathBuf {
    static MADE: LazyLock<Run> =
        LazyLock::new(|| make(&common::source(""), common::target_dir(), &["deb", "rpm"]));
    MADE.stdout
        .lines()
        .find(|path| path.ends_with(&format!("{architecture}.{kind}")))
        .unwrap()
        .into()
}

/// Switches the plugin on with this line. The check shows that it finds its command by itself.
fn binds_and_checks(line: &str) {
    let keys = "topology=mi250x state=@DIR@/topobind prolog=report backend=sim";
    let cluster = Setup::plugstack(&format!("{line} {keys}")).start();
    let tasks = cluster.srun("--exclusive -n4 -c16 --gpus-per-task=2 --gpu-bind=topo");
    assert_eq!(column(&tasks, "ROCR_VISIBLE_DEVICES"), "4,5 2,3 6,7 0,1");
    assert!(cluster.log("n1").contains("job 1: pass"), "{}", cluster.log("n1"));
}

fn example_line(prefix: &Path) -> String {
    let example = std::fs::read_to_string(prefix.join(FILES[2])).unwrap();
    let lines: Vec<&str> =
        example.lines().filter(|line| !line.is_empty() && !line.starts_with('#')).collect();
    assert_eq!(lines.len(), 1);
    lines[0].to_owned()
}

fn git_url() -> Option<String> {
    let url =
        common::source(".git").exists().then(|| format!("file://{}", env!("CARGO_MANIFEST_DIR")));
    url.or_else(|| {
        skip("the source is not a git checkout");
        None
    })
}

#[test]
fn the_deb_binds_a_real_srun_and_switches_nothing_on() {
    let deb = package("deb", output("dpkg", &[&"--print-architecture"]).trim());
    let root = TempDir::new().unwrap();
    let mut dpkg = Command::new("dpkg");
    dpkg.arg("--root").arg(root.path()).args([
        "--force-not-root,depends,bad-path",
        "--log=/dev/null",
        "-i",
    ]);
    Run::of(dpkg.arg(&deb), "").exits(0);

    let prefix = root.path().join("usr");
    for file in FILES {
        assert!(prefix.join(file).exists() || prefix.join(format!("{file}.gz")).exists(), "{file}");
    }
    assert!(!output("dpkg-deb", &[&"--contents", &deb]).contains("/etc"));
    assert_eq!(example_line(&prefix), "required /usr/lib/topobind/topobind.so");
    binds_and_checks(&format!("required {}", prefix.join(FILES[1]).display()));
}

#[test]
fn the_rpm_holds_the_same_files_and_needs_no_slurm_release() {
    let rpm = package("rpm", std::env::consts::ARCH);
    let database = TempDir::new().unwrap();
    let query = |what| output("rpm", &[&"--dbpath", &database.path(), &"-qp", &what, &rpm]);
    let listed = query("--list");
    for file in FILES {
        assert!(listed.contains(&format!("/usr/{file}")), "{file} in {listed}");
    }
    assert!(!listed.contains("/etc") && !query("--requires").contains("slurm"));
}

#[test]
fn make_install_from_a_clone_binds_a_real_srun_and_uninstall_leaves_no_file() {
    let Some(url) = git_url() else { return };
    let scratch = TempDir::new().unwrap();
    let [clone, prefix, staged] =
        ["clone", "prefix", "staged"].map(|name| scratch.path().join(name));
    output("git", &[&"clone", &"--quiet", &url, &clone]);
    // As after `make`: the built files are there, and newer than the source.
    let target = scratch.path().join("target");
    std::fs::create_dir_all(target.join("dist")).unwrap();
    for name in ["libtopobind.so", "topobind"] {
        std::fs::copy(common::built(name), target.join("dist").join(name)).unwrap();
    }
    let in_clone = |arguments: &[&str]| make(&clone, &target, arguments);
    let (prefix_is, destdir_is) =
        (format!("PREFIX={}", prefix.display()), format!("DESTDIR={}", staged.display()));
    in_clone(&["install", &prefix_is]);
    in_clone(&["install", &destdir_is]);

    assert!(
        FILES.iter().all(
            |file| prefix.join(file).is_file() && staged.join("usr/local").join(file).is_file()
        )
    );
    assert_eq!(
        example_line(&staged.join("usr/local")),
        "required /usr/local/lib/topobind/topobind.so"
    );
    binds_and_checks(&example_line(&prefix));

    in_clone(&["uninstall", &prefix_is]);
    in_clone(&["uninstall", &destdir_is]);
    assert_eq!(output("find", &[&prefix, &staged, &"-not", &"-type", &"d"]), "");
}

#[test]
fn the_readmes_cargo_install_gives_the_command_without_slurms_header() {
    let Some(url) = git_url() else { return };
    let readme = include_str!("../../README.md");
    let line = readme.lines().find(|line| line.starts_with("cargo install")).unwrap();
    let line = line.split('#').next().unwrap().replace("URL", &url);

    let root = TempDir::new().unwrap();
    // A header that stops any build which reads it.
    std::fs::create_dir(root.path().join("slurm")).unwrap();
    std::fs::write(root.path().join("slurm/spank.h"), "#error not installed\n").unwrap();
    let mut install = Command::new("sh");
    install.args(["-c", &line]).current_dir(root.path()).env("SLURM_INCLUDE_DIR", root.path());
    install
        .env("CARGO_INSTALL_ROOT", root.path())
        .env("CARGO_TARGET_DIR", Path::new(env!("CARGO_TARGET_TMPDIR")).join("install"));
    // What is tested is the way, and not the optimiser.
    install.env("CARGO_PROFILE_RELEASE_LTO", "off").env("CARGO_PROFILE_RELEASE_OPT_LEVEL", "0");
    Run::of(&mut install, "").exits(0);

    let mut plan = Command::new(root.path().join("bin/topobind"));
    plan.args(["plan", "--topology", "mi250x", "-n4", "-c16", "--json"]);
    assert_eq!(
        Run::of(&mut plan, "").exits(0).json()["tasks"][0]["gpus"],
        serde_json::json!([4, 5])
    );
}
