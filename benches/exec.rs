//! What `topobind exec` adds to the start of a rank, beside the wrapper script that it replaces.

mod common;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use common::{row, row_under, section, show};
use topobind_testkit::sysfs;

const RUNS: usize = 301;
/// The usual shape of such a script. This machine may have only NUMA node 0.
const WRAPPER: &str = r#"#!/bin/bash
gpus=(4 5 2 3 6 7 0 1) nodes=(0 0 0 0 0 0 0 0)
export ROCR_VISIBLE_DEVICES=${gpus[$OMPI_COMM_WORLD_LOCAL_RANK]}
node=${nodes[$OMPI_COMM_WORLD_LOCAL_RANK]}
exec numactl --cpunodebind="$node" --preferred="$node" "$@"
"#;

fn exec(root: &Path, options: &[&str]) -> Command {
    let built = std::env::var_os("TOPOBIND_BUILT").map(|dir| Path::new(&dir).join("topobind"));
    let mut command = Command::new(built.unwrap_or(PathBuf::from(common::PROGRAM)));
    command.args(["exec", "--bind", "topo:for=mpi", "--sysroot"]).arg(root).args(options).arg("--");
    command
}

/// The median time that each wrapper adds to `true` as one of so many ranks. They take turns.
fn added<const N: usize>(ranks: u32, wrappers: [Command; N]) -> [Duration; N] {
    let mut commands = Vec::from(wrappers);
    commands.iter_mut().for_each(|command| _ = command.arg("/bin/true"));
    commands.push(Command::new("/bin/true"));
    let mut times = vec![Vec::new(); N + 1];
    for _ in 0..RUNS {
        for (command, times) in commands.iter_mut().zip(&mut times) {
            command.env("OMPI_COMM_WORLD_LOCAL_RANK", "1");
            command.env("OMPI_COMM_WORLD_LOCAL_SIZE", ranks.to_string());
            times.push(common::best(1, || assert!(command.output().unwrap().status.success())));
        }
    }
    times.iter_mut().for_each(|times| times.sort());
    std::array::from_fn(|at| times[at][RUNS / 2].saturating_sub(times[N][RUNS / 2]))
}

fn main() {
    section("`topobind exec --bind topo:for=mpi`: time added to a rank's start");
    let dir = tempfile::tempdir().unwrap();
    let (script, frontier) = (dir.path().join("wrapper"), dir.path().join("frontier"));
    std::fs::write(&script, WRAPPER).unwrap();
    sysfs::mi250x(&frontier, 2);
    let mut wrapper = Command::new("bash");
    wrapper.arg(script);
    let named = exec(dir.path(), &["--topology", "mi250x"]);
    let [named, discovered, theirs] = added(8, [named, exec(&frontier, &[]), wrapper]);
    let peer = format!("bash and numactl: {}", show(theirs));
    for (case, ours) in [("built in", named), ("read from sysfs", discovered)] {
        row(
            &format!("8 GPUs and 128 CPUs, {case}"),
            &show(ours),
            &peer,
            Some(("less", ours < theirs)),
        );
    }

    let partitioned = dir.path().join("partitioned");
    sysfs::mi300x(&partitioned, 8, 8);
    let [ours] = added(64, [exec(&partitioned, &[])]);
    row_under("64 partitions read from sysfs, 64 ranks", ours, "", Duration::from_millis(10));
}
