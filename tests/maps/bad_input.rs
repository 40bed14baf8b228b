//! Malformed and oversized input: a clear error at the place, and never a panic.

use std::process::Command;

use proptest::prelude::*;
use proptest::sample::select;
use topobind::pmix_map::listing::{parse_nodes, parse_rank_lists};
use topobind::pmix_map::readers::{Reader, Spelling};
use topobind::pmix_map::{
    LayoutError, MAX_NODES, MAX_TASKS, MAX_TEXT, ProcessMap, parse_task_counts,
};

use crate::common::{PROGRAM, Run};
use crate::mutation::mutated;
use crate::round_trips::{DIALECTS, any_layout};
use crate::{map, parse};

/// Asserts exit status 2 with the cause, and a caret where `marked` has its `^`.
#[track_caller]
fn assert_refused(args: &[&str], marked: &str, cause: &str) {
    let column = marked.find('^').unwrap();
    // With 100 MB of address space, nothing large can have been built.
    let mut limited = Command::new("sh");
    limited.args(["-c", "ulimit -v 100000 && exec \"$@\"", "sh", PROGRAM, "map"]).args(args);
    let run = Run::of(&mut limited, marked.replace('^', "")).exits(2).says(cause);
    let run = run.says(&format!("line 1, column {}: ", column + 1));
    assert!(run.stderr.ends_with(&format!("\n  {}^\n", " ".repeat(column))), "{}", run.stderr);
    assert_eq!(run.stdout, "");
}

#[test]
fn a_malformed_map_is_refused_at_the_place() {
    for (marked, cause) in [
        ("(vector,(0,4,2),(4,^", "cut off"),
        ("(vector,(0,4,2)^", "cut off"),
        ("[[0,4,2,1]^", "cut off"),
        ("(vector,(0,^-4,2))", "the node count cannot be negative"),
        ("(vector,^-1)", "the node cannot be negative"),
        ("(vector,(0,4,^4294967296))", "too large"),
        ("(vector,(0,^0,2))", "at least 1"),
        ("(vector,[0,1]x^0)", "at least 1"),
        ("(vector,[0,1]^,2)", "repeat count"),
        ("(vector,(0,4^))", "expected \",\""),
        ("(vector,(0,4,2^.5))", "expected \")\""),
        ("(vector,(0,4,2)^(4,1,1))", "expected \",\" or \")\""),
        ("(vector,^)", "expected a block"),
        ("(^matrix,(0,4,2))", "\"vector\""),
        ("A=(vector,0) ^B=(vector,1)", "text after the end"),
        ("A=[[0,1,1,1]] ^B=(vector,1)", "text after the end"),
        ("(vector,(0,4,2)),^(4,1,1))", "text after the end"),
        ("(vector,0),^1", "text after the end"),
        ("(vector,(0,2,1))^x3", "text after the end"),
        ("^0 0 1 1", "expected a map"),
        ("[[0,4,2^]]", "expected \",\""),
        ("{\"version\":^2,\"map\":[]}", "only version 1"),
        ("^{\"version\":1}", "no \"map\""),
    ] {
        assert_refused(&["unpack", "-"], marked, cause);
    }
    assert_refused(
        &["unpack", "-N", "4", "-"],
        "(vector,0,^(2,3,1))",
        "node 4 is beyond the job's 4 nodes",
    );
    assert_refused(&["unpack", "-n", "5", "-"], "^[[0,2,2,1]]", "has 4 ranks, not 5");
    map(&["unpack", "-n", "0", "(vector,0)"], "").exits(2).says("0 is not in 1..");
}

#[test]
fn a_malformed_layout_is_refused_at_the_place() {
    for (marked, cause) in [
        ("^", "at least one rank"),
        ("0 1 ^-1", "a node number or a host name"),
        ("0 1 ^n2", "mixed"),
        ("node ^0 1", "mixed"),
        ("^0-1;2-3", "--by-node"),
        ("n1*^0", "at least 1"),
        ("n1 ^n[2-", "expected"),
        ("n1:^0", "at least 1"),
        ("n1:^many", "the number of ranks"),
        ("n1 ^slot=2", "\"slot\" is no key"),
        ("n1:2 ^slots=3", "given twice"),
        ("^n1,n2 slots=2", "lacks slots="),
        ("n1 slots=1,^n1 slots=2", "given twice"),
        ("n1 slots=4 ^max_slots=2", "more slots than its max_slots"),
        ("n1 max_slots=^many", "the most slots"),
        ("^rank 1=n1 slot=0", "rank 1 is listed, but rank 0 is not"),
        ("rank 0=^+e slot=0", "such as +n0"),
        ("rank 0=^7 slot=0", "a host name"),
        ("rank 0=n1 ^core=0", "expected slot=LIST"),
        ("rank 0=n1 ^slot=0 rank 1=n1 slot=1", "a line of its own"),
        ("^1: n1", "rank 1 is listed, but rank 0 is not"),
    ] {
        assert_refused(&["pack"], marked, cause);
    }
    for (marked, cause) in [
        ("0,2,^1;3", "must rise"),
        ("0;^3-1", "must rise"),
        ("0-2;^2,3", "rank 2 is listed twice"),
        ("0,^0", "rank 0 is listed twice"),
        ("0-1;^3", "rank 2 is not"),
        ("0,^x", "expected a rank"),
    ] {
        assert_refused(&["pack", "--by-node"], marked, cause);
    }
    map(&["pack"], "0: a\n1: a\n0: b\n").exits(2).says("line 3, column 1: rank 0 is listed twice");
    map(&["pack"], "rank 0=a\nrank 0=b\n")
        .exits(2)
        .says("line 2, column 1: rank 0 is listed twice");
    map(&["pack"], "rank 0=a\nb slots=2\n").exits(2).says("line 2, column 1: expected rank N=HOST");
    map(&["pack", "no-such-file"], "").exits(2).says("cannot read no-such-file");
}

#[test]
fn an_exact_reading_neither_repeats_nor_cuts() {
    let read = |text| ProcessMap::parse_exact(text, 4).map_err(|error| error.message().to_owned());
    assert_eq!(read("(vector,[0,2]x2)"), Ok(Some(ProcessMap::from_nodes(&[0, 2, 0, 2]).unwrap())));
    assert_eq!(read("(vector,0,2)"), Err("the map has 2 ranks, not 4".to_owned()));
    // Built in full, this one would pass the limit on blocks.
    assert_eq!(
        read("(vector,[0,2]x50000000)"),
        Err("the map has 100000000 ranks, not 4".to_owned())
    );
}

#[test]
fn faulty_rank_lists_are_named() {
    let error = |lists: &[&[u32]]| ProcessMap::from_rank_lists(lists).unwrap_err();
    assert_eq!(error(&[&[0], &[2, 1]]), LayoutError::Unordered { node: 1, rank: 1 });
    assert_eq!(error(&[&[0, 1], &[1]]), LayoutError::Repeated { node: 1, rank: 1 });
    assert_eq!(
        error(&[&[0, u32::MAX], &[1, 0]]),
        LayoutError::Gap { node: 0, rank: u32::MAX, tasks: 4 }
    );
    assert_eq!(error(&[&[], &[]]), LayoutError::Empty);
}

#[test]
fn input_past_a_limit_is_refused_in_little_memory() {
    let ranks = "limit of 100000000 ranks";
    for (marked, cause) in [
        ("(vector,^(0,4000000000,4000000000))", ranks),
        ("(vector,(0,1,100000000),^0)", ranks),
        ("(vector,[[0,1]x50000]x^50000)", ranks),
        ("[^[0,4000000000,4000000000,4000000000]]", ranks),
        ("(vector,^(2097151,2,1))", "limit of 2097152 nodes"),
        ("(vector,^4294967295)", "limit of 2097152 nodes"),
        ("(vector,[0,2]x^50000000)", "limit of 8388608 blocks"),
        ("(vector,[[[[[[[[^[0]x1]x1", "at most 8 deep"),
    ] {
        assert_refused(&["unpack", "-"], marked, cause);
        assert_refused(&["check", "-"], marked, cause);
    }
    assert_refused(&["unpack", "-n", "100000000", "-"], "^(vector,0,2)", "blocks");
    assert_refused(&["pack"], "a*100000000 ^b", ranks);
    assert_refused(&["pack"], "n[1-2097152] ^m[1-5]", "limit of 2097152 names");
    assert_refused(&["pack"], "0 ^99999999999", "nodes");
    assert_refused(&["pack", "--by-node"], "^0-4000000000", ranks);
}

#[test]
fn text_past_the_limit_is_refused() {
    let text = "\n".repeat(MAX_TEXT + 1);
    assert!(ProcessMap::parse(&text, None).unwrap_err().message().contains("128 MiB"));
    map(&["pack", "/dev/zero"], "").exits(2).says("128 MiB");
}

#[test]
fn maps_at_the_limits_are_read_without_being_expanded() {
    for text in ["(vector,[0,1]x50000000)", "(vector,[1,0]x50000000)", "(vector,[[7]x10000]x10000)"]
    {
        assert_eq!(parse(text, None).tasks(), MAX_TASKS);
    }
    assert_eq!(parse("(vector,(1,3,1),0)", MAX_TASKS).node_of(MAX_TASKS - 1), Some(0));
    assert_eq!(parse("(vector,2097151)", None).nodes(), MAX_NODES);
    assert_eq!(ProcessMap::cyclic(&[u32::MAX; 2]), Err(LayoutError::TooManyTasks));
}

/// A valid text of any kind, with pieces put in and taken out.
fn damaged() -> impl Strategy<Value = String> {
    let valid = (any_layout(), select(&DIALECTS[..])).prop_map(|(layout, dialect)| {
        ProcessMap::from_nodes(&layout).unwrap().display(dialect).to_string()
    });
    let others = [
        "0-1,4;2-3",
        "n[1-3]*2 a # b",
        "1: a\n0: b",
        "2(x3),1",
        "M='{\"version\":1,\"map\":[[0,2,1,2]]}'",
    ];
    mutated(
        prop_oneof![valid, select(others.to_vec()).prop_map(String::from)],
        "( ) [ ] ]x2 , ; : - * = ' é \u{a0} \n 0 7 99 4294967295",
    )
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(5000))]

    #[test]
    fn mutated_text_never_panics(text in damaged(), tasks in prop::option::of(0..300u32)) {
        let _ = (parse_nodes(&text, None), parse_nodes(&text, Some(&["a".into()])));
        let _ = (parse_rank_lists(&text), parse_task_counts(&text));
        let parsed = ProcessMap::parse(&text, tasks);
        let spelling = Spelling::new(&text, tasks, MAX_NODES);
        prop_assert_eq!(parsed.is_ok(), spelling.is_ok());
        if let (Ok(Some(map)), Ok(spelling)) = (parsed, spelling) {
            prop_assert_eq!(parse(&map.display(DIALECTS[2]).to_string(), tasks), map);
            let _ = Reader::ALL.map(|reader| spelling.outcome(reader));
        }
    }
}
