//! The sweep's copies against their peers, and the cost of planning.

mod common;
#[path = "sweep/cuda.rs"]
mod cuda;

use std::process::Command;
use std::time::Duration;

use topobind_gpu::sweep::links::Links;
use topobind_gpu::sweep::{self, BackendKind, Options, Program, Setup, config};
use topobind_node::topology::{self, GpuIndex};

/// Several times any processor's last cache.
const MIB: usize = 512;
/// The peers and we take turns, so that a change in the machine's load falls on all.
const TURNS: usize = 3;

fn output(program: &str, args: &[&str]) -> Option<String> {
    let output =
        Command::new(program).args(args).output().ok().filter(|output| output.status.success())?;
    String::from_utf8(output.stdout).ok()
}

/// The rate in GB/s that the command reports for one transfer.
fn ours(transfer: &str, mib: usize) -> f64 {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, format!("-1 ({transfer} {mib}M)")).unwrap();
    let args = ["sweep", file.path().to_str().unwrap(), "--json", "--warmups=1", "--iterations=5"];
    let report = output(common::PROGRAM, &args).unwrap_or_else(|| panic!("{transfer} failed"));
    serde_json::from_str::<serde_json::Value>(&report).unwrap()["transfers"][0]["gbps"]
        .as_f64()
        .unwrap()
}

fn number_after(text: &str, label: &str) -> Option<f64> {
    text.split_whitespace().skip_while(|word| *word != label).nth(1)?.parse().ok()
}

/// One thread of `copy_mem_avx`. It counts the bytes read and those written, so it is halved.
fn likwid() -> Option<f64> {
    let group = format!("N:{}MB:1", ((2 * MIB) << 20) / 1_000_000);
    let text = output("likwid-bench", &["-t", "copy_mem_avx", "-i", "10", "-w", &group])?;
    Some(number_after(&text, "MByte/s:")? / 2e3)
}

/// The median of `mbw`'s own runs of `memcpy`.
///
/// Some releases swap the labels of that and of a plain loop, so the faster of the two counts.
fn mbw() -> Option<f64> {
    let text = output("mbw", &["-q", "-a", "-n", "5", "-t0", "-t1", &MIB.to_string()])?;
    let median = |label| {
        let rows = text.lines().filter(|line| line.contains(label));
        let mut rates: Vec<f64> = rows.filter_map(|line| number_after(line, "Copy:")).collect();
        rates.sort_by(f64::total_cmp);
        rates.get(rates.len() / 2).copied()
    };
    Some(median("MEMCPY")?.max(median("DUMB")?) * f64::from(1 << 20) / 1e9)
}

fn versus(case: &str, ours: f64, peer: &str, theirs: Option<f64>, least: f64) {
    let figure = format!("{ours:.1} GB/s");
    let Some(theirs) = theirs else {
        return common::row(case, &figure, &format!("{peer}: not run"), None);
    };
    let (figure, peer) =
        (format!("{figure} ({:.2}×)", ours / theirs), format!("{peer}: {theirs:.1} GB/s"));
    common::row(
        case,
        &figure,
        &peer,
        Some((&format!("at least {least}×"), ours >= least * theirs)),
    );
}

fn host() {
    let turn = |_| {
        let ours = |transfer| Some(ours(transfer, MIB));
        [ours("C0 C0 C0 1"), likwid(), ours("N0 C0 C0 1"), mbw(), ours("C0 C0 N0 1")]
    };
    let best = |a: [Option<f64>; 5], b: [Option<f64>; 5]| {
        std::array::from_fn(|at| Some(a[at]?.max(b[at]?)))
    };
    let [copy, likwid, fill, mbw, verify] = (0..TURNS).map(turn).reduce(best).unwrap();
    let case = |work| format!("Host {work}, one thread, {MIB} MiB");
    versus(&case("copy"), copy.unwrap(), "likwid-bench copy_mem_avx", likwid, 0.95);
    versus(&case("copy"), copy.unwrap(), "mbw memcpy", mbw, 1.3);
    versus(&case("fill"), fill.unwrap(), "mbw memcpy", mbw, 1.0);
    versus(&case("verify"), verify.unwrap(), "mbw memcpy", mbw, 1.0);
}

fn planning() {
    let node = topology::load(&["mi300x"]).unwrap();
    let gpus: Vec<GpuIndex> = node.gpus().iter().map(|gpu| gpu.index).collect();
    let rounds = || Links::default().rounds(&node, &gpus);
    let plan = || {
        rounds().into_iter().map(|round| Program::new(&node, round, &|_| true)).collect::<Vec<_>>()
    };
    let case = "Plan `links` on mi300x: rounds, streams and buffers";
    common::row_under(case, common::best(50, plan), "", Duration::from_millis(5));

    let simulate = || {
        let setup = Setup { kind: BackendKind::Sim, ..Setup::default() };
        let mut runner = sweep::open(&setup, &node, &gpus, &mut ()).runner;
        rounds()
            .iter()
            .map(|round| runner.run(round, &Options::default(), &mut ()).unwrap())
            .collect::<Vec<_>>()
    };
    common::row("Plan and simulate it", &common::show(common::best(50, simulate)), "", None);

    let text = "-2 (G0->G0->G1 4 64M) (C1->D2->G2 1 1M)\n".repeat(config::MOST_ITEMS / 2);
    let time = common::best(3, || config::parse(&text, 4, Some(&node)).unwrap());
    common::row_under(
        &format!("Read a config of {} transfers", config::MOST_ITEMS),
        time,
        "",
        Duration::from_secs(1),
    );
}

fn gpu() {
    let Some(peer) = cuda::Peer::open() else { return };
    let mib = cuda::BYTES >> 20;
    let (near, gpu, engine) = ["P", "G", "D"].map(|letter| format!("{letter}{}", peer.gpu)).into();
    let rows = [
        (
            "Host to GPU",
            format!("{near} {engine} {gpu} 1"),
            "pinned cuMemcpyAsync",
            peer.to_device(),
            0.95,
        ),
        (
            "GPU to host",
            format!("{gpu} {engine} {near} 1"),
            "pinned cuMemcpyAsync",
            peer.to_host(),
            0.95,
        ),
        (
            "Copy kernel",
            format!("{gpu} {gpu} {gpu} 0"),
            "device-to-device cuMemcpyAsync",
            peer.within_device(),
            0.9,
        ),
    ];
    for (case, transfer, name, theirs, least) in rows {
        versus(&format!("{case}, {mib} MiB"), ours(&transfer, mib), name, Some(theirs), least);
    }
}

fn main() {
    common::section("Transfer sweep");
    host();
    planning();
    gpu();
}
