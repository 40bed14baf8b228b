//! `--list` and `--explain`, which open no back end.

use serde_json::{Value, json};
use topobind_gpu::sweep::config::Entry;
use topobind_gpu::sweep::{Program, Transfer};
use topobind_node::topology::Topology;

use super::args::Args;
use super::report::Route;
use super::work::Work;
use crate::failure::Failure;
use crate::output;

/// How many rounds of `sweep` and `rsweep` are explained, unless the user gives a limit.
const SAMPLE: u64 = 10;

pub fn list(args: &Args, work: &Work) -> Result<(), Failure> {
    if args.json {
        #[derive(serde::Serialize)]
        struct List {
            version: u32,
            transfers: Vec<Route>,
        }
        return output::json(&List {
            version: 1,
            transfers: work.transfers().map(Route::of).collect(),
        });
    }
    output::stream(|out| work.transfers().try_for_each(|transfer| writeln!(out, "{transfer}")))
}

pub fn explain(args: &Args, work: Work, node: &Topology, seed: u64) -> Result<(), Failure> {
    let sampled = matches!(work, Work::Candidates(_)).then_some(SAMPLE);
    let limit = args.test_limit.filter(|limit| *limit > 0).or(sampled).unwrap_or(u64::MAX);
    let program = |entry| match entry {
        Entry::Test(test) => Some(Program::new(node, test, &|_| true)),
        Entry::Echo(_) => None,
    };
    let programs = (0..limit).zip(work.into_entries(args, seed).0.filter_map(program));
    output::stream(|out| {
        if args.json {
            write!(out, "{{\"version\": 1, \"rounds\": [")?;
        }
        for (round, program) in programs {
            if args.json {
                write!(out, "{}\n{}", if round == 0 { "" } else { "," }, to_json(&program))?;
            } else {
                let transfers: Vec<String> =
                    program.transfers.iter().map(Transfer::to_string).collect();
                writeln!(out, "round {round}: {}\n{program}", transfers.join(" "))?;
            }
        }
        if args.json { writeln!(out, "]}}") } else { Ok(()) }
    })
}

fn to_json(program: &Program) -> Value {
    let Program { transfers, schedule, tasks, layout, .. } = program;
    let slots =
        |buffers: &[usize]| buffers.iter().map(|&at| layout.slot_of[at]).collect::<Vec<_>>();
    let steps = schedule.steps.iter().zip(tasks).map(|(step, task)| {
        json!({
            "stream": schedule.streams[step.stream].to_string(),
            "task": task.role.to_string(),
            "transfer": task.transfer,
            "reads": slots(&task.reads),
            "writes": slots(&task.writes),
            "waits": step.waits,
            "records": step.records,
        })
    });
    let buffers = layout
        .slots
        .iter()
        .map(|slot| json!({"memory": slot.pool.to_string(), "bytes": slot.bytes}));
    json!({
        "transfers": transfers.iter().map(Route::of).collect::<Vec<_>>(),
        "buffers": buffers.collect::<Vec<_>>(),
        "steps": steps.collect::<Vec<_>>(),
    })
}
