//! The plugin's own work, timed inside a real slurmstepd by a plugin on each side of it.

use topobind_testkit::{cluster, common, sysfs};
#[path = "common/mod.rs"]
mod figures;

use std::path::{Path, PathBuf};
use std::time::Duration;

use cluster::{Cluster, Setup};
use figures::{row, section, show};

const RUNS: usize = 41;
const EIGHT_TASKS: &str = "-n8 -c8 --gpus=8";

/// CPU time and memory beyond those of the timers alone. Medians over the runs.
struct Cost {
    /// Loading the library into slurmstepd.
    load: Duration,
    /// All hooks, in slurmstepd and in all tasks together.
    work: Duration,
    /// The part of that in the tasks.
    tasks: Duration,
    /// slurmstepd's resident memory.
    megabytes: f64,
}

/// A library in a directory that `make bench` has built.
fn built(variable: &str) -> Option<PathBuf> {
    Some(Path::new(&std::env::var_os(variable)?).join("libtopobind.so"))
}

/// Each case is a line for plugstack.conf and options for srun. They take turns, so that a change in
/// the machine's load meets all alike.
fn measure<const N: usize>(cluster: &Cluster, common: &str, cases: [(&str, &str); N]) -> [Cost; N] {
    let counters = cluster.dir().join("counters");
    let [before, after] = ["before", "after"].map(|side| {
        let file = cluster.dir().join(format!("{side}.so"));
        common::compile("benches/plugin_timer.c", &file, &["-shared", "-fPIC"]);
        format!("required {} {side} {}", file.display(), counters.display())
    });
    let once = |(line, options): &(&str, &str)| -> [i64; 4] {
        cluster.set_plugstack(&format!("{before}\n{line}\n{after}"));
        std::fs::write(&counters, [0; 5 * size_of::<i64>()]).unwrap();
        let run = cluster.sh(&format!("srun --exclusive {common} {options} true")).exits(0);
        assert_eq!(cluster::fault_lines(&run), [""; 0]);
        cluster.await_idle();
        let bytes = std::fs::read(&counters).unwrap();
        let numbers: Vec<i64> =
            bytes.as_chunks().0.iter().copied().map(i64::from_ne_bytes).collect();
        [numbers[0], numbers[1..4].iter().sum(), numbers[3], numbers[4]]
    };
    let runs: Vec<Vec<[i64; 4]>> =
        (0..RUNS).map(|_| cases.iter().chain(&[("", "")]).map(once).collect()).collect();
    let median = |case: usize, column: usize| {
        let mut values: Vec<i64> = runs.iter().map(|run| run[case][column]).collect();
        values.sort_unstable();
        values[RUNS / 2]
    };
    std::array::from_fn(|case| {
        let added = |column| (median(case, column) - median(N, column)).max(0) as u64;
        let [load, work, tasks] = [0, 1, 2].map(|column| Duration::from_nanos(added(column)));
        Cost { load, work, tasks, megabytes: added(3) as f64 * 1024.0 / 1e6 }
    })
}

/// One row with the release's time as the peer, and `most` as the target for the ratio.
fn compare(case: &str, ours: Duration, released: Duration, most: Option<f64>) {
    let ratio = ours.as_secs_f64() / released.as_secs_f64();
    let target = most.map(|most| format!("at most {most}×"));
    let peer = format!("release 9df79d3: {}; ours is {ratio:.2}×", show(released));
    row(case, &show(ours), &peer, target.as_deref().zip(most.map(|most| ratio <= most)));
}

fn main() {
    section("The plugin inside Slurm");
    let (Some(ours), Some(released)) = (built("TOPOBIND_BUILT"), built("TOPOBIND_RELEASED")) else {
        return common::skip("run it through make bench");
    };
    if !common::root_or_skip() {
        return;
    }
    let size = ours.metadata().unwrap().len();
    let lines = [("ours", &ours), ("released", &released)].map(|(name, library)| {
        let program = ours.with_file_name("topobind");
        format!("required {} program={} state=@DIR@/{name}", library.display(), program.display())
    });
    let [ours, released] = lines.each_ref().map(String::as_str);
    let topo = "--gpu-bind=topo";

    let root = tempfile::tempdir().unwrap();
    sysfs::mi250x(root.path(), 1);
    let cluster = Setup::plugstack("").sysroot(root.path()).start();
    let cases = [(ours, topo), (released, topo), (ours, ""), (released, "")];
    let [new, old, new_idle, old_idle] = measure(&cluster, EIGHT_TASKS, cases);
    compare("8 GPUs, 8 tasks: all work on the node", new.work, old.work, Some(0.5));
    compare("The part of that in each task", new.tasks / 8, old.tasks / 8, None);
    let [new_idle, old_idle] = [new_idle, old_idle].map(|cost| cost.load + cost.work);
    compare("A step without `topo`, loading included", new_idle, old_idle, Some(1.0));
    row("Memory added to slurmstepd", &format!("{:.1} MB", new.megabytes), "", None);

    let silent = format!("{ours} pmix=off");
    let [with, without] =
        measure(&cluster, &format!("--mpi=pmix {EIGHT_TASKS}"), [(ours, topo), (&silent, topo)]);
    let publishing = with.work.saturating_sub(without.work);
    figures::row_under("Publishing 8 ranks to PMIx", publishing, "", Duration::from_millis(1));
    drop(cluster);

    // Slurm wants a device file for each GPU.
    let files = tempfile::tempdir().unwrap();
    (0..63).for_each(|gpu| {
        std::os::unix::fs::symlink("/dev/null", files.path().join(format!("gpu{gpu}"))).unwrap()
    });
    let gres = format!("Name=gpu File={}/gpu[0-62]", files.path().display());
    let root = tempfile::tempdir().unwrap();
    sysfs::partitioned(&sysfs::Sysfs::host(root.path(), 2, 2, 32, 1), 8, 8, 0x74a1);
    let setup = Setup::plugstack("").env("NODE_GRES", "gpu:63").gres(&gres);
    let cluster = setup.sysroot(root.path()).start();
    let [new, old] = measure(&cluster, "-n21 -c3 --gpus=63", [(ours, topo), (released, topo)]);
    compare("63 partitions, 21 tasks: all work on the node", new.work, old.work, None);

    let target = Some(("under 1.2 MB", size < 1_200_000));
    row("The library's size", &format!("{:.2} MB", size as f64 / 1e6), "", target);
}
