//! Benchmark: the check's own work, and `compare` on a large cluster.

use topobind_testkit::{common, cuda, nvml, rocm, sdk, sysfs};
#[path = "common/mod.rs"]
mod figures;
#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../tests/health/machines.rs"]
mod machines;
#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../tests/health/support.rs"]
mod support;

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use common::PROGRAM;
use machines::{Amd, Nvidia};
use topobind::bench_hook::{self, Job};
use topobind::config::Config;
use topobind_gpu::check::judge::criteria::Criteria;
use topobind_node::deadlines::DEFAULT_DEADLINE;

const NODES: usize = 10_000;
/// How many nodes write to the stream at the same time.
const AT_ONCE: usize = 500;

fn check(state: &Path) -> Command {
    let mut command = Command::new(PROGRAM);
    command.args(["check", "--json", "--node", "n0", "--state"]).arg(state);
    command.env("TOPOBIND_SYSLOG", "off").stderr(Stdio::null());
    command
}

/// The median time of a check that passes.
fn time_of(command: &mut Command, runs: usize) -> Duration {
    figures::times(runs, || assert!(command.output().unwrap().status.success()))[runs / 2]
}

/// The simulator starts at once and moves next to nothing, so all the time is the check's own.
fn own_work(directory: &Path) {
    let limit = Duration::from_millis(50);
    for machine in ["mi300x", "dgx-h100"] {
        let mut command = check(&directory.join(machine));
        command.args(["--backend", "sim", "--topology", machine]);
        let case = format!("`check` of `{machine}` on the simulator, whole process");
        figures::row_under(&case, time_of(&mut command, 31), "", limit);
    }

    let tree = sysfs::mi250x(&directory.join("root"), 2);
    let command = |option: &str| {
        let mut command = check(&directory.join("mi250x"));
        command.args(["--backend", "sim", option, "--sysroot"]).arg(tree.root());
        command
    };
    time_of(&mut command("--save-baseline"), 1);
    let case = "the same on `mi250x`, with discovery from sysfs, counters and a baseline";
    figures::row_under(case, time_of(&mut command("--floor=60"), 31), "", limit);
}

/// On the stand-in for NVML, whose calls cost nothing.
fn hooks() {
    let node = Nvidia::dgx_h100();
    node.check("--gres 3").exits(0);
    let (calls, starts) = (node.nvml.calls().len(), node.nvml.starts());
    let target = Some(("under 100 calls, 1 start", calls < 100 && starts == 1));
    let figure = format!("{calls} calls, {starts} start");
    figures::row(
        "NVML in a prolog for one GPU of a DGX H100",
        &figure,
        "release 9df79d3: 867 calls, 2 starts",
        target,
    );

    // Linux gives a machine of 256 CPUs a log of this size.
    let line = |at| {
        format!(
            "6,{at},{at}000,-;mlx5_core 0000:18:00.0 ibp24s0: Link up, and some more words to fill it\n"
        )
    };
    let log = (0..)
        .map(line)
        .scan(0, |size, line| (*size < 2 << 20).then(|| *size += line.len()).map(|()| line));
    node.tree.write("dev/kmsg", String::from_iter(log));
    let time = time_of(&mut node.command("--job 1 --gres 0-7 --epilog"), 31);
    figures::row_under(
        "The epilog's check of its 8 GPUs with a full kernel log of 2 MiB, whole process",
        time,
        "",
        Duration::from_millis(50),
    );
}

/// The CPU time of the children that this process has waited for, and of theirs.
fn childrens_time() -> f64 {
    let stat = fs::read_to_string("/proc/self/stat").unwrap();
    let fields = stat.rsplit_once(')').unwrap().1.split_whitespace().skip(13).take(2);
    fields.map(|ticks| ticks.parse::<f64>().unwrap()).sum::<f64>()
        / rustix::param::clock_ticks_per_second() as f64
}

/// AMD's real runtime over the stand-in for its driver. The copies are of 64 KiB, since the CPU makes them.
fn on_hip() {
    let Some(node) = Amd::cards(8) else { return };
    let report = node.check("").exits(0).json();
    let end = |memory: &serde_json::Value| {
        memory.as_str().unwrap().strip_prefix('G').unwrap_or("-1").to_owned()
    };
    let copies =
        support::items(&report["transfers"]).flat_map(|it| [end(&it["src"]), end(&it["dst"])]);
    let (peer, libraries) =
        (node.node.path("hip_copies"), sdk::prefix("rocm").unwrap().join("lib"));
    let library = libraries.join("libamdhip64.so.6");
    common::compile(
        "benches/hip_copies.c",
        &peer,
        &[library.to_str().unwrap(), &format!("-Wl,-rpath,{}", libraries.display())],
    );
    let mut commands = [node.command(""), node.rocm.command(peer)];
    commands[1].args(copies);

    let mut least = [f64::INFINITY; 2];
    for side in [0, 1].repeat(7) {
        let before = childrens_time();
        assert!(commands[side].output().unwrap().status.success());
        least[side] = least[side].min(childrens_time() - before);
    }
    let [ours, theirs] = least;
    figures::row(
        "CPU time of a check of 8 GPUs on the real HIP runtime",
        &format!("{ours:.2} s ({:.2}×)", ours / theirs),
        &format!("a program that starts it and makes the same copies: {theirs:.2} s"),
        Some(("at most 1.1×", ours <= 1.1 * theirs)),
    );
}

/// A fifth of the copies take 2 to 10 times as long, and the process is paused at random.
fn disturbed() {
    const RUNS: usize = 2000;
    let machines = ["mi250x", "mi300x", "dgx1", "dgx-h100"].map(support::machine_of);
    let count = |fault: Option<&str>, wanted: fn(&str) -> bool| {
        let faults: Vec<&str> = ["jitter:0.2", "pause:0.02"].into_iter().chain(fault).collect();
        let outcome = |seed: usize| {
            let machine = &machines[seed % machines.len()];
            let criteria = Criteria::new(machine);
            let config = support::simulator(machine, &faults, seed as u64);
            support::summary(&support::examine(config, &criteria, |_, _| Ok(())).1)
        };
        (0..RUNS).filter(|seed| wanted(&outcome(*seed))).count()
    };
    let alarms = count(None, |outcome| outcome != "pass");
    let case = "Healthy runs that do not pass, with slow copies and pauses (simulated)";
    figures::row(case, &format!("{alarms} of {RUNS}"), "", Some(("none", alarms == 0)));
    let found = count(Some("slow:0-1:0.4"), |outcome| outcome == "fail slow[0,1]");
    let case = "The same with a link at 40% of its rate: runs that fail it and nothing else";
    figures::row(case, &format!("{found} of {RUNS}"), "", Some(("all", found == RUNS)));
}

fn deadline(directory: &Path) {
    let tree = sysfs::mi300x(&directory.join("large"), 256, 1);
    let mut command = check(&directory.join("large-state"));
    command.args(["--backend", "sim", "--deadline", "1", "--sysroot"]).arg(tree.root());
    let time =
        figures::times(5, || assert_eq!(command.output().unwrap().status.code(), Some(3)))[2];
    figures::row_under(
        "`check --deadline 1` of 256 simulated GPUs",
        time,
        "",
        Duration::from_millis(1800),
    );
}

fn hang(directory: &Path) {
    let faults = directory.join("faults");
    fs::write(&faults, "hang:2").unwrap();
    let (state, faults) = (directory.display(), faults.display());
    let keys = format!(
        "prolog=report backend=sim topology=mi250x program={PROGRAM} state={state}/prolog faults={faults}"
    );
    let config = Config::parse(Path::new(""), keys.split(' ')).0;
    let job = Job { id: 1, gpus: Some("0-7".into()), node: Some("n0".into()), ..Job::default() };
    let time = figures::best(1, || bench_hook::prolog(&config, &job));
    assert!(time > Duration::from_secs(5), "the prolog did not wait for the GPU");
    let limit = DEFAULT_DEADLINE + Duration::from_secs(2);
    figures::row_under("the prolog with a simulated hang, to its verdict", time, "", limit);
}

fn on_real_gpus(directory: &Path) {
    let mut command = check(&directory.join("real"));
    if command.output().unwrap().status.success() {
        let time = time_of(&mut command, 5);
        figures::row_under("`check` on this machine's GPUs", time, "", Duration::from_secs(3));
    }
}

/// Reports of 72 transfers each, their lines mixed as `srun` mixes them. One node has a slow link.
fn write_stream(path: &Path, state: &Path) {
    let report = |fault: &str, seed: usize| {
        let mut command = check(state);
        command.args(["--backend", "sim", "--topology", "mi300x", "--fault", fault]);
        String::from_utf8(command.arg(format!("--seed={seed}")).output().unwrap().stdout).unwrap()
    };
    let healthy: Vec<String> = (0..50).map(|seed| report("noise:0.1", seed)).collect();
    let slow = report("slow:0-1:0.5", 0);
    let of_node = |node: usize| {
        let text = if node == 4321 { &slow } else { &healthy[node % healthy.len()] };
        text.replace("\"n0\"", &format!("\"nid{node:06}\""))
    };
    let mut out = BufWriter::new(File::create(path).unwrap());
    for first in (0..NODES).step_by(AT_ONCE) {
        let reports: Vec<String> = (first..first + AT_ONCE).map(of_node).collect();
        let mut writers: Vec<_> = reports.iter().map(|report| report.lines()).collect();
        while !writers.is_empty() {
            writers.retain_mut(|lines| {
                lines.next().map(|line| writeln!(out, "{line}").unwrap()).is_some()
            });
        }
    }
    out.flush().unwrap();
}

/// The most memory that a running process has had, in bytes.
fn peak_memory(pid: u32) -> Option<u64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?;
    Some(line.trim_end_matches("kB").trim().parse::<u64>().ok()? * 1024)
}

fn compare(directory: &Path) {
    let (stream, result) = (directory.join("reports.json"), directory.join("result"));
    write_stream(&stream, &directory.join("fleet"));
    let mut command = Command::new(PROGRAM);
    command.arg("compare").arg(&stream).stdout(File::create(&result).unwrap());
    let (start, mut peak) = (Instant::now(), 0);
    let mut child = command.spawn().unwrap();
    while child.try_wait().unwrap().is_none() {
        peak = peak_memory(child.id()).unwrap_or(peak);
        std::thread::sleep(Duration::from_millis(1));
    }
    let time = start.elapsed();
    let result = fs::read_to_string(result).unwrap();
    assert!(result.starts_with("nid004321: ") && result.ends_with(": 1 of 10000\n"), "{result}");

    let size = stream.metadata().unwrap().len() / 1_000_000;
    let case = format!("`compare` of 10,000 reports in one stream of {size} MB");
    figures::row_under(&case, time, "", Duration::from_secs(5));
    let memory = format!("{:.0} MB", peak as f64 / 1e6);
    figures::row("its peak memory", &memory, "", Some(("under 200 MB", peak < 200_000_000)));
}

fn main() {
    let directory = tempfile::tempdir().unwrap();
    figures::section("Health check");
    own_work(directory.path());
    hooks();
    on_hip();
    disturbed();
    deadline(directory.path());
    hang(directory.path());
    on_real_gpus(directory.path());
    compare(directory.path());
}
