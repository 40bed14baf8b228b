//! Benchmark: how soon bad input is refused, and what ten times the usual input costs.
//!
//! Every figure is of the whole command. `benches/topology.rs` times the refusals of topologies.

#[path = "../tests/limits/cases.rs"]
mod cases;
use topobind_testkit::common;
#[path = "common/mod.rs"]
mod report;

use std::fs;
use std::process::Command;
use std::time::Duration;

use cases::many;
use common::{PROGRAM, Run};
use report::{best, row, section, show};

fn refusals() {
    section("Refusing input past a limit, within 500 MB of address space");
    for (group, cases) in [
        ("process maps and host lists", cases::maps()),
        ("placement", cases::placement()),
        ("counters", cases::counters()),
        ("sweep", cases::sweep()),
        ("check and compare", cases::health()),
        ("Slurm's files", cases::site_files()),
    ] {
        let timed = cases.iter().map(|case| (best(2, case.ready()), &case.name));
        let (time, name) = timed.max().unwrap();
        let case = format!("{group}, the slowest of {}: {name}", cases.len());
        row(&case, &show(time), "", None);
    }
}

/// What a command took for some input.
struct Cost {
    bytes: usize,
    cpu: Duration,
    peak_mb: f64,
}

/// Runs the command on the file `input`, which is also its standard input.
fn cost(args: &str, input: &str, runs: u32) -> Cost {
    let directory = tempfile::tempdir().unwrap();
    fs::write(directory.path().join("input"), input).unwrap();
    let last_line = |script: &str| {
        let mut bash = Command::new("bash");
        bash.args(["-c", script, "bash", PROGRAM]).args(args.split(' ')).current_dir(&directory);
        bash.env("SLURM_CONF", directory.path().join("input")).env("LC_ALL", "C");
        let run = Run::of(&mut bash, "");
        // Status 1 is a verdict on input that was read to its end.
        assert!(matches!(run.code, Some(0 | 1)), "{args}: {run:?}");
        let numbers = run.stderr.lines().last().unwrap().split(' ');
        numbers.map(|number| number.parse::<f64>().unwrap()).sum::<f64>()
    };
    // The peak of a child of this process would count this process's memory too.
    let peak_kib = last_line(r#"command time -f %M "$@" <input >/dev/null"#);
    let timed = format!(
        r#"TIMEFORMAT='%3U %3S'; time for _ in {{1..{runs}}}; do "$@" <input >/dev/null; done"#
    );
    let seconds = (0..3).map(|_| last_line(&timed)).fold(f64::INFINITY, f64::min);
    Cost {
        bytes: input.len(),
        cpu: Duration::from_secs_f64(seconds) / runs,
        peak_mb: peak_kib * 1024e-6,
    }
}

/// Compares a usual size with ten times as much.
fn growth(case: &str, args: &str, usual: usize, input: impl Fn(usize) -> String) {
    let (small, large) = (cost(args, &input(usual), 10), cost(args, &input(10 * usual), 1));
    let size = large.bytes as f64 / small.bytes as f64;
    let (time, memory) = (large.cpu.div_duration_f64(small.cpu), large.peak_mb / small.peak_mb);
    let ours = format!(
        "CPU {} to {} ({time:.1}x), memory {:.1} to {:.1} MB ({memory:.1}x)",
        show(small.cpu),
        show(large.cpu),
        small.peak_mb,
        large.peak_mb
    );
    // Ten times the data outgrows a cache. A quadratic method would take 100 times as long.
    let target = format!("the input's {size:.1}x; for time, within 25%");
    row(
        &format!("{case}: {usual}"),
        &ours,
        "",
        Some((&target, time <= 1.25 * size && memory <= size)),
    );
}

/// A node for each rank, in no order that a block could follow.
fn scattered(rank: usize) -> usize {
    rank * rank % 9973
}

fn maps() {
    growth("ranks of a scattered map", "map unpack -", 75_000, |ranks| {
        format!("(vector{})", many(ranks, |rank| format!(",({},1,1)", scattered(rank))))
    });
    growth("ranks by host name", "map pack input", 75_000, |ranks| {
        many(ranks, |rank| format!("node{:06}\n", rank / 8))
    });
    growth("ranks by label", "map pack input", 75_000, |ranks| {
        many(ranks, |rank| format!("{:6}: node{:06}\n", ranks - 1 - rank, scattered(rank)))
    });
    growth("nodes with their ranks", "map pack --by-node input", 10_000, |nodes| {
        many(nodes, |node| {
            many(8, |round| format!("{},", round * nodes + node)).trim_end_matches(',').to_owned()
                + "\n"
        })
    });
}

fn topologies() {
    let topo = "topo --topology input";
    let gpu = |at| format!(r#"{{"index":{at},"vendor":"amd"}}"#);
    growth("links of a snapshot", topo, 2016, |links| {
        let pairs = (1..).flat_map(|b| (0..b).map(move |a| (a, b))).take(links);
        let link = |(a, b)| format!(r#"{{"a":{a:3},"b":{b:3},"kind":"xgmi","gbps":50}}"#);
        let gpus = Vec::from_iter((0..=pairs.clone().last().unwrap().1).map(gpu)).join(",");
        format!(
            r#"{{"version":1,"gpus":[{gpus}],"links":[{}]}}"#,
            Vec::from_iter(pairs.map(link)).join(",")
        )
    });
    growth("cores in hwloc's XML", topo, 192, |cores| {
        let mask = |core: usize| format!("{:#x}{}", 1u32 << (core % 32), ",0x0".repeat(core / 32));
        let cores = many(cores, |core| format!("<object type='Core' cpuset='{}'/>\n", mask(core)));
        format!(
            "<topology><object type='Machine'>{cores}<object type='OSDev' name='rsmi0'/></object></topology>"
        )
    });
    growth("GPUs in NCCL's XML", topo, 8, |gpus| {
        let links = |from| {
            many(gpus, |to| {
                if to == from {
                    String::new()
                } else {
                    format!("<xgmi target='0000:{to:02x}:00.0' count='1'/>")
                }
            })
        };
        let gpu = |at| {
            format!(
                "<pci busid='0000:{at:02x}:00.0' class='0x038000'><gpu dev='{at}' gcn='910'>{}</gpu></pci>",
                links(at)
            )
        };
        format!("<system><cpu numaid='0'>{}</cpu></system>", many(gpus, gpu))
    });
    growth("GPUs in nvidia-smi's matrix", topo, 8, |gpus| {
        let row =
            |a| format!("GPU{a}{}\n", many(gpus, |b| if a == b { "\tX" } else { "\tNV18" }.into()));
        format!("{}\n{}", many(gpus, |at| format!("\tGPU{at}")), many(gpus, row))
    });
}

fn others() {
    let counters = "counters M0 --arch gfx90a --defs input";
    growth("counter definitions in tags", counters, 2000, |count| {
        let metric =
            |at| format!("<metric name=M{at} block=SQ event={at} descr=\"What it counts\"/>\n");
        format!("<gfx90a>{}</gfx90a>", many(count, metric))
    });
    growth("counter definitions in YAML", counters, 2000, |count| {
        many(count, |at| {
            format!("M{at}:\n  architectures:\n    gfx90a: {{block: SQ, event: {at}}}\n")
        })
    });
    growth(
        "tests in a sweep's config",
        "sweep input --explain --backend sim --topology mi250x",
        1000,
        |tests| many(tests, |at| format!("2 4 (G{0}->G{0}->G7) (C0->D7->G7)\n", at % 7)),
    );
    growth("reports to compare", "compare input", 1000, |nodes| {
        let transfers = |node: usize| {
            let one = |at| {
                format!(
                    r#"{{"src":"G{0}","exe":"G{0}","dst":"G{1}","gbps":{2}}}"#,
                    at / 8,
                    at % 8,
                    90 + scattered(node + at) % 10
                )
            };
            Vec::from_iter((0..64).map(one)).join(",")
        };
        many(nodes, |node| {
            format!(
                "{{\"version\":1,\"node\":\"n{node:05}\",\"verdict\":\"pass\",\"transfers\":[{}]}}\n",
                transfers(node)
            )
        })
    });
    growth("lines of slurm.conf", "doctor --node n0", 5000, |lines| {
        many(lines, |at| format!("NodeName=n{at} CPUs=128 RealMemory=512000 Gres=gpu:8\n"))
    });
}

fn main() {
    refusals();

    section("A usual input and ten times as much, as a command");
    maps();
    topologies();
    others();
}
