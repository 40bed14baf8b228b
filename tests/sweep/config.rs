//! The config grammar.

use proptest::prelude::*;
use topobind_gpu::sweep::Size;
use topobind_gpu::sweep::config::{self, Entry, MOST_AT_ONCE, MOST_BYTES, MOST_ITEMS};

use crate::{common, machine, sweep};

const SAMPLE: &str = "\
# Every form.
## Two at once
2 4 (G0->G0->G1) (C1->D2.1->G0F3)  # a remark

-3 (G0G1->G1->N0 8 2M) (N0->C0->H1 0 0) (B0D0K1P7->G3->U2M1 1 1.5k)
";

/// The entries, with each test in the advanced form.
fn read(text: &str) -> Vec<String> {
    let line = |entry| match entry {
        Entry::Echo(comment) => comment,
        Entry::Test(test) => config::line(&test),
    };
    config::parse(text, 1 << 30, None).unwrap().into_iter().map(line).collect()
}

#[test]
fn both_forms_and_every_letter_are_read() {
    let expected = [
        "Two at once",
        "-2 (G0->G0->G1 4 1G) (C1->D2.1->G0F3 4 1G)",
        "-3 (G0G1->G1->N0 8 2M) (N0->C0->H1 0 1G) (B0D0K1P7->G3->U2M1 1 1536)",
    ];
    assert_eq!(read(SAMPLE), expected);
    assert_eq!(read(&expected[1..].join("\n")), expected[1..]);
    assert_eq!(read("1 4 n g0 g1"), read("1 4 (N7->G0->G1)"));
}

#[test]
fn how_a_file_was_saved_or_pasted_changes_nothing() {
    let list = |bytes: &[u8]| sweep("- --list --json", bytes).exits(0).stdout;
    let utf16 =
        format!("\u{feff}{SAMPLE}").encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<u8>>();
    let variants = [
        SAMPLE.replace('\n', "\r\n"),
        SAMPLE.replace('\n', "\r"),
        format!("\u{feff}{SAMPLE}"),
        SAMPLE.to_lowercase(),
        SAMPLE.replace('\n', " \t\n  ").replace("->", " -> "),
        SAMPLE.replace(' ', "\u{a0}").replace("->", "→").replace("-3", "−3"),
        SAMPLE.replace(['(', ')'], " ").replace("->", "\t").trim_end().to_owned(),
    ];
    for variant in variants.iter().map(String::as_bytes).chain([&utf16[..]]) {
        assert_eq!(list(variant), list(SAMPLE.as_bytes()));
    }
}

#[test]
fn transferbenchs_example_parses_whole_and_runs() {
    let Some(path) = common::corpus("transferbench/example.cfg") else { return };
    let text = std::fs::read_to_string(path).unwrap();
    let tests =
        text.lines().filter(|line| !line.trim().is_empty() && !line.starts_with('#')).count();
    let echoes = text.lines().filter(|line| line.starts_with("##")).count();
    assert_eq!((read(&text).len(), tests), (tests + echoes, 6));
    assert_eq!(read(&format!("\u{feff}{}", text.to_lowercase().replace('\n', " \r\n "))).len(), 12);
    let run = sweep("- --backend sim --topology mi250x", text).exits(0);
    assert!(run.stdout.ends_with("6 rounds: 7 verified, 0 failed\n"), "{}", run.stdout);
}

#[test]
fn sizes_are_exact() {
    let sizes = [
        ("4", 4),
        ("1k", 1024),
        ("1.5M", 1_572_864),
        ("1MB", 1 << 20),
        ("2GiB", 2 << 30),
        ("0.25T", 1 << 38),
    ];
    for (text, bytes) in sizes {
        assert_eq!(text.parse(), Ok(Size(bytes)));
    }
    for text in [
        "",
        "6",
        "0.1K",
        "-4",
        "4X",
        "1e6",
        "M",
        "1025T",
        "99999999999999999999999999999999999999999G",
    ] {
        assert!(text.parse::<Size>().is_err(), "{text}");
    }
}

/// A `^` in each line marks where the caret belongs.
#[test]
fn a_bad_line_gets_its_number_its_cause_and_a_caret() {
    let cases = [
        ("^run 4 (G0->G0->G1)", "expected the number of transfers"),
        ("^0 4", "from 1 to"),
        ("1 (^G0->G0->G1)", "threads or thread blocks"),
        ("2 4 (G0->G0->G1)^", "announces 2 transfers, and has 1"),
        ("1 4 (G0->G0->G1) (^G1->G1->G0)", "more than the 1 transfers"),
        ("1 4 (G0->G0)^", "expected a destination"),
        ("1 4 (G0^X1->G0->G1)", "unknown memory 'X'"),
        ("1 4 (G^->G0->G1)", "expected an index"),
        ("1 4 (G0->^I0->G1)", "name the far adapter too"),
        ("1 4 (G0->n0^B.1->G1)", "slots are not supported"),
        ("1 4 (^G0G1->I0.1->G1)", "one source and one destination"),
        ("1 4 (^M0->N->G1)", "managed memory"),
        ("1 ^257 (G0->N->G1)", "limit of 256 workers"),
        ("1 4 (G0->^B0->G1)", "batched DMA"),
        ("1 4 (^S0->C0->C0)", "storage"),
        ("1 4 (G^*->G0->G1)", "wildcards"),
        ("1 4 (G0->G0^G1->G1)", "one executor"),
        ("1 4 (^G0G1->D0->G1)", "cannot add"),
        ("1 4 (^N0->G0->N0)", "needs a source or a destination"),
        ("1 4 (^H0->G0->G0)", "unpinned"),
        ("-1 (G0->G0->G1 4 ^1001)", "not a multiple of 4"),
        ("-1 (G0->G0->G1 4)^", "expected a size"),
        ("1 4 (G0->G0->G1^G8)", "the node has no GPU 8"),
        ("1 4 (C0->^C2->C0)", "the node has no NUMA node 2"),
    ];
    for (marked, cause) in cases {
        let text = format!("# fine\r\n1 1 C0 C0 C0\r\n{}\r\n", marked.replace('^', ""));
        let error = config::parse(&text, 4, Some(&machine("mi300x"))).unwrap_err();
        assert!(error.message().contains(cause), "{error}");
        assert_eq!((error.line(), error.column()), (3, marked.find('^').unwrap() + 1), "{error}");
    }
    let run = sweep("- --backend host", "1 1 C0 C0 C0\n1 4 (C0->X0->C0)").exits(2);
    assert_eq!(
        run.says("standard input: line 2, column 10")
            .says("  1 4 (C0->X0->C0)\n           ^\n")
            .stdout,
        ""
    );
}

#[test]
fn input_past_each_limit_is_refused() {
    let cases = [
        ("#".repeat(MOST_BYTES + 1), "limit of 16 MiB"),
        ("##\n".repeat(MOST_ITEMS + 1), "limit of 250000"),
        (format!("1 4 {} G0 G0", "N".repeat(101)), "limit of 100"),
        (format!("{} 4", MOST_AT_ONCE + 1), "limit of 256"),
        (format!("{} 4", "9".repeat(100)), "limit of 256"),
        (format!("1 4 {} G0 G0", "G0".repeat(9)), "limit of 8"),
        ("1 1025 C0 C0 C0".to_owned(), "limit of 1024"),
        ("1 65536 G0 G0 G0".to_owned(), "limit of 65535"),
        ("1 1 G65536 G0 G0".to_owned(), "0 to 65535"),
    ];
    for (text, limit) in cases {
        let error = config::parse(&text, 4, None).unwrap_err();
        assert!(error.message().contains(limit), "{error}");
    }
}

proptest! {
    #[test]
    fn a_mutated_file_never_panics_and_what_is_accepted_replays(
        edits in prop::collection::vec((any::<prop::sample::Index>(), 0..3_usize, "[-0-9GCNDk.>( #\né\u{0}]{0,3}|\\PC"), 1..5),
    ) {
        let mut text: Vec<char> = SAMPLE.chars().collect();
        for (place, removed, inserted) in edits {
            let at = place.index(text.len());
            text.splice(at..text.len().min(at + removed), inserted.chars());
        }
        for entry in config::parse(&String::from_iter(text), 4, None).unwrap_or_default() {
            let Entry::Test(test) = &entry else { continue };
            prop_assert_eq!(config::parse(&config::line(test), 8, None), Ok(vec![entry]));
        }
    }
}
