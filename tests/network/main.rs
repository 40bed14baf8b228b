//! `topobind preflight` on real Slurm and shaped links, and all that uses verbs on Soft-RoCE.
#![cfg(feature = "cli")]

use topobind_testkit::{cluster, common};

mod beds;
mod mishaps;
mod roce;
mod shaped;

/// Each finding as its kind, its place and its direction.
#[track_caller]
fn blamed(run: &common::Run) -> String {
    let words = |finding: &serde_json::Value| {
        let fields =
            ["kind", "node", "switch", "nodes", "switches", "direction"].map(|name| &finding[name]);
        let texts = fields
            .into_iter()
            .filter(|field| !field.is_null())
            .map(|field| field.to_string().replace('"', ""));
        Vec::from_iter(texts).join(" ")
    };
    let mut all = Vec::from_iter(run.json()["findings"].as_array().unwrap().iter().map(words));
    all.sort();
    all.join("; ")
}
