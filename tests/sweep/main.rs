//! The transfer sweep: streams, rounds, back ends and the command.

use topobind_testkit::{common, cuda, rocm, sdk, sysfs};

mod adapters;
mod command;
mod config;
mod declarations;
mod host;
mod links;
mod presets;
mod runtimes;
mod simulator;
mod streams;

use std::process::Command;

use common::Run;
use serde_json::Value;
use topobind_node::topology::{self, GpuIndex, Topology};

fn machine(name: &str) -> Topology {
    topology::load(&[name]).unwrap()
}

fn all_gpus(node: &Topology) -> Vec<GpuIndex> {
    node.gpus().iter().map(|gpu| gpu.index).collect()
}

/// A snapshot of AMD GPUs that are all linked to each other.
fn mesh_snapshot(count: usize) -> Value {
    use serde_json::json;
    let gpu = |index| json!({"index": index, "vendor": "amd"});
    let link = |a, b| json!({"a": a, "b": b, "kind": "xgmi", "direct": true, "gbps": 64.0});
    let links: Vec<_> = (0..count).flat_map(|a| (a + 1..count).map(move |b| link(a, b))).collect();
    json!({"version": 1, "gpus": (0..count).map(gpu).collect::<Vec<_>>(), "links": links})
}

/// `topobind sweep` with options that are separated by blanks, and a config on standard input.
#[track_caller]
fn sweep_by(mut command: Command, options: &str, config: impl AsRef<[u8]>) -> Run {
    Run::of(command.arg("sweep").args(options.split_whitespace()), config)
}

#[track_caller]
fn sweep(options: &str, config: impl AsRef<[u8]>) -> Run {
    sweep_by(Command::new(common::PROGRAM), options, config)
}

/// One field of each transfer in a JSON report.
#[track_caller]
fn column(run: &Run, field: &str) -> Vec<Value> {
    run.json()["transfers"].as_array().unwrap().iter().map(|row| row[field].clone()).collect()
}
