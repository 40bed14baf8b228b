//! The cases of MIGraphX's scheduler tests, as the corpus restates them.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;
use topobind_gpu::sweep::streams::{Buffer, NodeId};

use super::checker::{self, Node};
use super::{plan, stream_number};
use crate::common;

#[derive(Deserialize)]
struct File {
    streams: usize,
    cases: Vec<Case>,
}

#[derive(Deserialize)]
struct Case {
    upstream_case: String,
    nodes: Vec<Listed>,
    expect: Expect,
}

#[derive(Deserialize)]
struct Listed {
    id: String,
    w: u64,
    r#in: Vec<String>,
}

type Names = Vec<String>;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Expect {
    no_stream: Names,
    on_stream: BTreeMap<usize, Names>,
    same_stream: Vec<Names>,
    distinct_streams: Vec<Names>,
    waits_on_streams_of: BTreeMap<String, Names>,
    conflict_groups: Vec<Vec<Names>>,
    no_conflict_groups: Vec<Vec<Names>>,
}

/// Every two names from different groups of one list.
fn pairs(lists: &[Vec<Names>]) -> Vec<(&String, &String)> {
    let mut pairs = Vec::new();
    for (at, groups) in
        lists.iter().flat_map(|groups| (0..groups.len()).map(move |at| (at, groups)))
    {
        for a in &groups[at] {
            pairs.extend(groups[at + 1..].iter().flatten().map(|b| (a, b)));
        }
    }
    pairs
}

fn run(case: &Case, limit: usize) {
    let (name, expect) = (&case.upstream_case, &case.expect);
    let id = |name: &String| case.nodes.iter().position(|node| node.id == *name).unwrap();
    let node = |listed: &Listed| Node {
        device: 0,
        weight: listed.w,
        inputs: listed.r#in.iter().map(id).collect(),
    };
    let nodes: Vec<Node> = case.nodes.iter().map(node).collect();
    let schedule = plan(&nodes, limit);
    assert_eq!(checker::check(&nodes, &schedule, limit), Ok(()), "{name}");

    let stream = |name: &String| stream_number(&schedule, id(name));
    let streams = |names: &Names| names.iter().map(stream).collect::<BTreeSet<_>>();
    // Upstream hands out no stream at all where the whole plan is serial.
    let serial = schedule.streams.len() == 1;
    assert!(expect.no_stream.iter().all(|node| stream(node).is_none() || serial), "{name}");
    for (&number, names) in &expect.on_stream {
        assert_eq!(streams(names), [Some(number)].into(), "{name}");
    }
    assert!(expect.same_stream.iter().all(|names| streams(names).len() == 1), "{name}");
    assert!(
        expect.distinct_streams.iter().all(|names| streams(names).len() == names.len()),
        "{name}"
    );
    for (waiter, names) in &expect.waits_on_streams_of {
        let waits = schedule
            .step_of(NodeId(id(waiter)))
            .map_or(&[][..], |step| &schedule.steps[step].waits);
        let awaited =
            waits.iter().map(|&step| stream_number(&schedule, schedule.steps[step].node.0));
        let mut expected = streams(names);
        expected.remove(&stream(waiter));
        assert_eq!(awaited.collect::<BTreeSet<_>>(), expected, "{name}: {waiter}");
    }

    // A weightless node's memory is that of the work on either side of it.
    let users = |at: usize| -> Vec<NodeId> {
        let beside =
            |other: &usize| nodes[at].inputs.contains(other) || nodes[*other].inputs.contains(&at);
        let users = (0..nodes.len())
            .filter(|other| if nodes[at].weight > 0 { *other == at } else { beside(other) });
        users.filter(|&user| nodes[user].weight > 0).map(NodeId).collect()
    };
    let can_share = |a: usize, b: usize| {
        schedule.share(&[a, b].map(|at| Buffer { pool: (), bytes: 1, uses: users(at) })).slots.len()
            == 1
    };
    // Upstream also lists pairs that the graph itself orders, which need no separate memory.
    let needs = |later: usize, earlier: usize| {
        let mut needed = BTreeSet::from([later]);
        (0..=later).rev().for_each(|at| {
            if needed.contains(&at) {
                needed.extend(&nodes[at].inputs)
            }
        });
        needed.contains(&earlier)
    };
    for (a, b) in pairs(&expect.conflict_groups) {
        let ordered = needs(id(a), id(b))
            || needs(id(b), id(a))
            || stream(a).is_some() && stream(a) == stream(b);
        assert!(ordered || !can_share(id(a), id(b)), "{name}: {a} and {b}");
    }
    for (a, b) in pairs(&expect.no_conflict_groups) {
        assert!(can_share(id(a), id(b)), "{name}: {a} and {b}");
    }
}

#[test]
fn every_recorded_case_gets_its_streams_waits_and_conflicts() {
    let Some(path) = common::corpus("schedules.json") else { return };
    let file: File = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    assert_eq!(file.cases.len(), 15);
    file.cases.iter().for_each(|case| run(case, file.streams));
}
