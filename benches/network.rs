//! Benchmark: `preflight` and the adapters beside iperf3, perftest and MPI, and on simulated clusters.

#[path = "../tests/network/beds.rs"]
mod beds;
#[path = "common/mod.rs"]
mod figures;
#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../tests/preflight/simulator.rs"]
mod simulator;

use std::collections::BTreeSet;
use std::time::Instant;

use beds::{Guests, MPI, hosts};
use figures::{row, section};
use serde_json::Value;
use simulator::{Network, PORT_GBPS, blamed};
use topobind_gpu::sweep::median;
use topobind_testkit::cluster::Cluster;

fn rates(report: &Value) -> impl Iterator<Item = f64> {
    report["transfers"].as_array().unwrap().iter().map(|it| it["gbps"].as_f64().unwrap())
}

/// The two take turns, and each gives its median in GB/s.
fn beside(
    case: &str,
    peer: &str,
    is_shaped: bool,
    ours: impl Fn() -> f64,
    theirs: impl Fn() -> f64,
) {
    let (ours, theirs): (Vec<f64>, Vec<f64>) = (0..3).map(|_| (ours(), theirs())).unzip();
    let [ours, theirs] = [ours, theirs].map(|runs| median(runs).unwrap() * 1e3);
    let share = ours / theirs;
    let target = if is_shaped {
        ("within 5%", (share - 1.0).abs() <= 0.05)
    } else {
        ("at least 0.95×", share >= 0.95)
    };
    row(
        case,
        &format!("{ours:.2} MB/s ({share:.3}×)"),
        &format!("{peer}: {theirs:.2} MB/s"),
        Some(target),
    );
}

fn beside_iperf() {
    for (rate, case) in [("200mbit", "TCP, on ports of 200 Mb/s"), ("none", "TCP, not shaped")] {
        let cluster = hosts(2, 1).env("RATE", rate).start();
        let ours = || {
            median(rates(&cluster.sh("salloc -Q -N2 topobind preflight --json").json()).collect())
                .unwrap()
        };
        let iperf = "ip netns exec n1 iperf3 -1 -s >/dev/null & sleep 0.3; ip netns exec n2 iperf3 -J -t2 -c n1";
        let theirs = || {
            cluster.sh(iperf).json()["end"]["sum_received"]["bits_per_second"].as_f64().unwrap()
                / 8e9
        };
        beside(case, "iperf3", rate != "none", ours, theirs);
    }
}

fn beside_perftest() {
    let guests = Guests::start();
    let perftest = |server: &str| {
        // Its own wait for an acknowledgement is shorter than the queue of a shaped port.
        let command =
            "ib_write_bw -F -u21 -q2 -t16 -s131072 -n20 -x1 --report_gbits --output=bandwidth";
        let script = format!(
            "srun -w {server} {command} >/dev/null & until {command} {server} 2>/dev/null >rate; do sleep 1; done; wait; cat rate"
        );
        guests.sh(&script).stdout.trim().parse::<f64>().unwrap() / 8.0
    };
    let ours = || {
        median(
            rates(&guests.sh("salloc -Q -N2 topobind preflight --json --duration 1").json())
                .collect(),
        )
        .unwrap()
    };
    beside("Soft-RoCE, on ports of 20 Mb/s", "ib_write_bw", true, ours, || perftest("g2"));
    guests.sh("srun -N2 tc qdisc del dev eth0 root").exits(0);
    beside("Soft-RoCE, not shaped", "ib_write_bw", false, ours, || perftest("g2"));
    let sweep =
        "echo '-1 (C0->I0.0->C0 2 2M)' | topobind sweep --json --warmups 1 --iterations 3 -";
    beside(
        "the sweep, from an adapter to itself",
        "ib_write_bw",
        false,
        || rates(&guests.sh(sweep).json()).sum(),
        || perftest("g1"),
    );
}

fn timed(cluster: &Cluster, script: &str) -> (f64, String) {
    cluster.write(
        "script",
        &format!("start=$EPOCHREALTIME\n{script}\necho $start $EPOCHREALTIME >&2"),
    );
    let run = cluster.sh(&format!("salloc -Q -N{} bash script", cluster.nodes().len())).exits(0);
    let ends = Vec::from_iter(
        run.stderr.lines().last().unwrap().split(' ').map(|it| it.parse::<f64>().unwrap()),
    );
    (ends[1] - ends[0], run.stdout.trim().to_owned())
}

/// Bisection knows that there is one slow node and what a healthy exchange takes, and so needs four runs.
fn beside_bisection() {
    let cluster = hosts(16, 2).start();
    beds::build_ring(&cluster);
    let ring =
        |nodes: &str, count: &str| format!("{MPI} -w {nodes} -N{count} -n{count} ./ring 4000000");
    let seconds = |script: &str| timed(&cluster, script).1.parse::<f64>().unwrap();
    let healthy = seconds(&ring("n[1-14]", "14"));
    cluster.sh("./fabric shape n11/eth0 50mbit").exits(0);
    let bisect = format!(
        r#"first=1; for count in 8 4 2 1; do
            nodes=n[$first-$((first + count - 1))]; tasks=$count
            [ $count != 1 ] || {{ nodes+=,n$((first > 2 ? 1 : 16)); tasks=2; }}
            {} | awk '{{ exit $1 > 2 * {healthy} }}' && first=$((first + count))
        done; echo n$first"#,
        ring("$nodes", "$tasks")
    );
    let (theirs, found) = timed(&cluster, &bisect);
    let (ours, report) = timed(&cluster, "topobind preflight --json || true");
    assert!(
        found == "n11"
            && serde_json::from_str::<Value>(&report).unwrap()["findings"][0]["node"] == "n11"
    );
    let figure = format!("{ours:.1} s ({:.1} times sooner)", theirs / ours);
    row(
        "One slow port among 16 hosts",
        &figure,
        &format!("bisecting with MPI: {theirs:.1} s"),
        Some(("5 times sooner", theirs >= 5.0 * ours)),
    );

    let (kept, first) =
        (seconds(&ring("$(topobind preflight --keep 14)", "14")), seconds(&ring("n[1-14]", "14")));
    let peer = format!("with no fault: {healthy:.2} s; on the first 14: {first:.2} s");
    row(
        "An MPI exchange on the nodes of `--keep 14`",
        &format!("{kept:.2} s"),
        &peer,
        Some(("as with no fault", kept < 1.1 * healthy)),
    );
}

fn many_hosts() {
    let cluster = hosts(64, 4).env("RATE", "50mbit").start();
    let (seconds, said) = timed(&cluster, "topobind preflight");
    assert!(said.starts_with("pass: 64 of 64"), "{said}");
    row(
        "64 hosts on ports of 50 Mb/s",
        &format!("{seconds:.1} s"),
        "",
        Some(("under 10 s", seconds < 10.0)),
    );
}

/// Leaves of 32 nodes with 8 rails, and uplinks that carry half of what their ports can.
fn cluster(nodes: usize, seed: u64) -> Network {
    let mut network = Network::new(nodes, 8, nodes.div_ceil(32), seed);
    network.uplink = 16.0 * PORT_GBPS;
    network
}

fn peak_kilobytes() -> f64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    status.split_once("VmHWM:").unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
}

fn simulated() {
    section("Simulated clusters");
    for nodes in [2, 100, 1_000, 10_000] {
        let (before, mut network, start) = (peak_kilobytes(), cluster(nodes, 1), Instant::now());
        let report = network.run();
        let each = |total: f64| total / nodes as f64;
        let (time, memory) =
            (each(start.elapsed().as_secs_f64() * 1e6), each(peak_kilobytes() - before));
        let figure = format!(
            "{} rounds; a node takes {time:.0} µs, {memory:.0} kB, and {:.0} kB through srun",
            report.rounds,
            each(network.bytes as f64 / 1e3)
        );
        row(
            &format!("{nodes} sound nodes"),
            &figure,
            "",
            Some(("at most 4 rounds", report.rounds <= 4 && report.findings.is_empty())),
        );
    }
    const RUNS: u64 = 2000;
    let (mut wrongly, mut slow, mut named, mut passed) = (0, 0, 0, 0);
    for seed in 0..RUNS {
        // Every hundredth run has 10,000 nodes, and the others from 2 to 1,000.
        let nodes = if seed % 100 == 0 {
            10_000
        } else {
            (2.0 * 500_f64.powf(seed as f64 / RUNS as f64)) as usize
        };
        let mut network = cluster(nodes, seed);
        let share = 0.05 * network.unit();
        network.halve(share);
        let (report, bad) =
            (network.run(), BTreeSet::from_iter(network.slow_ports.keys().copied()));
        let (found, good) = (
            blamed(&report),
            BTreeSet::from_iter(report.sound.iter().map(|it| simulator::number(&it.name))),
        );
        wrongly += found.difference(&bad).count()
            + report.findings.iter().filter(|it| it.switch.is_some()).count();
        (slow, named) = (slow + bad.len(), named + found.intersection(&bad).count());
        passed += bad.iter().filter(|way| good.contains(&way.0)).count();
    }
    row(
        &format!("Sound ports or uplinks blamed in {RUNS} runs"),
        &wrongly.to_string(),
        "",
        Some(("none", wrongly == 0)),
    );
    let figure = format!("{named} of {slow} named; {passed} left among the good");
    row("Directions of ports at half their rate", &figure, "", Some(("all", named == slow)));
}

fn main() {
    let part = std::env::args().skip(1).find(|word| !word.starts_with('-'));
    let wants = |name: &str| part.as_deref().is_none_or(|part| part == name);
    if wants("simulated") {
        simulated();
    }
    let Some(_turn) = beds::turn() else { return };
    section("The network");
    let parts: [(&str, fn()); 4] = [
        ("tcp", beside_iperf),
        ("roce", beside_perftest),
        ("bisection", beside_bisection),
        ("hosts", many_hosts),
    ];
    parts.iter().filter(|(name, _)| wants(name)).for_each(|(_, run)| run());
}
