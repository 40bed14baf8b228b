//! What the plugin adds to a whole `srun`, on real Slurm.

#[path = "common/mod.rs"]
mod figures;

use std::time::{Duration, Instant};

use figures::{row, section, show};
use topobind_testkit::cluster::{self, Cluster, Setup, plugin_line};
use topobind_testkit::{common, sysfs};

/// A step varies by several times the difference that is looked for, so it takes many.
const RUNS: usize = 401;

/// The median time of a step under each line for plugstack.conf, with those options of srun. The
/// cases take turns, so that a change in the machine's load meets all alike.
fn measure<const N: usize>(
    cluster: &Cluster,
    step: &str,
    cases: [(&str, &str); N],
) -> [Duration; N] {
    let job = cluster.sh("salloc -Q --no-shell --exclusive --gpus-per-node=8; squeue -ho %i");
    let job = format!("--jobid={}", job.exits(0).stdout.trim());
    let mut times = [const { Vec::new() }; N];
    for run in 0..RUNS {
        for case in (0..N).map(|case| (case + run) % N) {
            let (line, options) = cases[case];
            cluster.set_plugstack(line);
            let mut srun = cluster.command("srun");
            srun.arg(&job).args(step.split(' ').chain(options.split_whitespace())).arg("true");
            let start = Instant::now();
            let outcome = common::Run::of(&mut srun, "");
            times[case].push(start.elapsed());
            assert_eq!(cluster::fault_lines(&outcome.exits(0)), [""; 0]);
        }
    }
    times.map(|mut times| *times.select_nth_unstable(RUNS / 2).1)
}

fn compare(case: &str, ours: Duration, stock: Duration, most_percent: Option<f64>) {
    let percent = 100.0 * (ours.as_secs_f64() / stock.as_secs_f64() - 1.0);
    let target = most_percent.map(|most| format!("at most +{most}%"));
    let ours = format!("{} ({percent:+.1}%)", show(ours));
    let met = most_percent.map(|most| percent <= most);
    row(case, &ours, &format!("no plugin: {}", show(stock)), target.as_deref().zip(met));
}

fn main() {
    section("A whole srun");
    if !common::root_or_skip() {
        return;
    }
    let ours = &plugin_line("");
    let topo = "--gpu-bind=topo";

    let root = tempfile::tempdir().unwrap();
    sysfs::mi250x(root.path(), 1);
    let cluster = Setup::plugin("").sysroot(root.path()).start();
    let preset = "--gpu-bind=topo:for=mpi:mem=keep";
    let cases = [("", ""), (ours, topo), (ours, preset), (ours, "")];
    let [stock, bound, whole_rank, idle] = measure(&cluster, "-n8 -c8", cases);
    compare("8 tasks on 8 GPUs under `topo`", bound, stock, Some(2.0));
    compare("The same with cores and adapters", whole_rank, stock, None);
    compare("The same with the plugin loaded, but no `topo`", idle, stock, None);
}
