//! Faulty and oversized definitions and requests: exit status 2 with the cause, and never a panic.

use proptest::prelude::*;
use proptest::sample::select;
use topobind_counters::{
    Blocks, Library, MAX_BYTES, expression, plan, presets, rocprof_input, tags, yaml,
};

use crate::mutation::mutated;
use crate::{Site, formats};

#[test]
fn an_unknown_metric_gets_the_nearest_names() {
    let site = Site::with_metrics(&[
        ("FETCH_SIZE", "SQ_0"),
        ("WRITE_SIZE", "SQ_1"),
        ("L2CacheHit", "SQ_2"),
    ]);
    site.run("FETCH_SZIE")
        .exits(2)
        .says("gfx90a has no metric \"FETCH_SZIE\"; the nearest: FETCH_SIZE");
    site.run("l2cachehit").exits(2).says("the nearest: L2CacheHit");
    site.run("xyzzy").exits(2).says("--list shows them all");
    site.run("SQ_0[x]").exits(2).says("no metric \"SQ_0[x]\"");
    site.run("FETCH_SIZE[0]").exits(2).says("has no instances");
}

#[test]
fn a_metric_that_fits_no_pass_names_the_block() {
    let site = Site::with_metrics(&[("Three", "SQ_0+TA_0+TA_1[3]+sum(TA_2,16)")]);
    site.run("SQ_1 Three")
        .exits(2)
        .says("Three fits no pass: it needs 3 counters of the block TA, which has 2");
}

#[test]
fn a_cycle_among_definitions_includes_or_bases_is_named() {
    let site = Site::with_metrics(&[("Top", "A"), ("A", "SQ_0+B"), ("B", "2*A")])
        .file("a.xml", "#include \"b.xml\"\n")
        .file("b.xml", "#include \"./a.xml\"\n")
        .file("bases.xml", "<gfx90a base=x/><x base=y/><y base=x/>");
    site.run("Top").exits(2).says("a cycle among definitions: A -> B -> A");
    site.run("SQ_0").exits(0);
    let [a, b] = ["a.xml", "b.xml"]
        .map(|file| site.path(file).canonicalize().unwrap().display().to_string());
    site.run("A --defs a.xml").exits(2).says(&format!("a cycle among includes: {a} -> {b} -> {a}"));
    site.run("A --defs bases.xml").exits(2).says("a cycle among bases: x -> y -> x");
}

#[test]
fn a_faulty_formula_is_reported_when_it_is_needed() {
    let site = Site::with_metrics(&[
        ("Cut", "(SQ_0+"),
        ("Call", "log(SQ_0)"),
        ("Typo", "SQ_O"),
        ("Count", "sum(SQ_0,all)"),
    ]);
    site.run("Cut")
        .exits(2)
        .says("the expression of Cut: line 1, column 7: expected a name or a number");
    site.run("Call").exits(2).says("unknown function");
    site.run("Count").exits(2).says("expected sum(NAME,COUNT)");
    site.run("Typo").exits(2).says("Typo needs SQ_O, which gfx90a does not define");
}

#[test]
fn a_faulty_file_is_refused_with_its_line() {
    for (text, cause) in [
        ("", "defs holds no counter definitions"),
        (
            "<gfx90a>\n<metric name=A block=SQ event=1/>",
            "line 1, column 1: this section is never closed",
        ),
        ("<gfx90a>\n<metric name=A descr=\"cut", "line 2, column 16: expected NAME=VALUE"),
        ("<gfx90a>\n<metric name=A expr=B + C/>", "line 2, column 23: expected NAME=VALUE"),
        (
            "<gfx90a>\n<metric name=A block=SQ/>",
            "line 2, column 1: A needs an expression, or a block and an event",
        ),
        ("<gfx90a>\n<metric name=A block=SQ event=-1/>", "the event of A is no number"),
        ("<gfx90a>\n<gfx942>", "line 2, column 1: expected <metric> or </gfx90a>"),
        ("<gfx90a>\n</gfx942>", "line 2, column 1: this closes no open section"),
        ("<metric name=A expr=1/>", "belongs in a section"),
        ("<gfx90a base=gfx9/>", "has the base \"gfx9\", which is not defined"),
        ("#include \"absent.xml\"", "cannot read absent.xml"),
        ("A:\n  description: none\n", "defs: line 2"),
        (
            "A:\n  architectures:\n    gfx90a: {block: SQ}\n",
            "line 1, column 1: A needs an expression",
        ),
        ("A: [\n", "defs: line 2"),
        ("A: {architectures: {\"gfx\\e\": {block: SQ, event: 1}}}", "no name for an architecture"),
        ("<gfx90a><metric name=A block=\u{1b}c event=1/>", "\"\\u{1b}c\" is no name for a block"),
        ("#include \"\u{1b}c\"", "no name for a file"),
        ("just some words", "expected counter definitions"),
    ] {
        Site::new().file("defs", text).run("A --defs defs").exits(2).says(cause);
    }
    let site =
        Site::with_metrics(&[]).file("typo", "pmc: SQ_0\npcm: SQ_1\n").file("filters", "gpu: 0\n");
    site.run("-i typo")
        .exits(2)
        .says("typo: line 2, column 1: expected a line that starts with pmc:");
    site.run("-i filters").exits(2).says("no pmc: line");
}

#[test]
fn input_past_a_limit_is_refused() {
    let lines =
        |count: usize, line: &dyn Fn(usize) -> String| String::from_iter((0..count).map(line));
    let section =
        |metrics: String| format!("<gfx90a><metric name=T block=TCC event=1/>{metrics}</gfx90a>");
    let laughs = lines(20, &|n| format!("a{}: &a{0} [*a{n}, *a{n}, *a{n}, *a{n}]\n", n + 1));
    for (text, cause) in [
        (
            section(lines(40, &|n| format!("<metric name=M{n} expr=M{}/>", n + 1))),
            "derived metrics nest deeper than the limit of 32",
        ),
        (
            section(format!("<metric name=M0 expr={}1/>", "(".repeat(100_000))),
            "brackets nest deeper than the limit of 32",
        ),
        (
            section(format!("<metric name=M0 expr={}1/>", "sum(T,1024)+".repeat(1000))),
            "1000000 uses of counters",
        ),
        (
            format!("<gfx90a base=s0/>{}", lines(40, &|n| format!("<s{n} base=s{}/>", n + 1))),
            "bases nest deeper",
        ),
        ("#include \"empty.xml\"\n".repeat(64), "limit of 64 files"),
        ("#include \"/dev/zero\"".to_owned(), "limit of 8 MiB"),
        (format!("[{}]", "a,".repeat(4_000_000)), "limit of 1000000 characters"),
        ("- ".repeat(100_000), "values nest deeper than the limit of 32"),
        (format!("a0: &a0 x\n{laughs}"), "limit of 500000 values"),
    ] {
        Site::new()
            .file("defs", text)
            .file("empty.xml", "")
            .run("M0 --defs defs")
            .exits(2)
            .says(cause);
    }
    let site = Site::with_metrics(&[])
        .file("many", format!("pmc: {}", lines(10_001, &|n| format!("SQ:{n} "))));
    site.run("-i many").exits(2).says("limit of 10000 names");

    let long = " ".repeat(MAX_BYTES + 1);
    for error in
        [tags::parse(&long).err(), yaml::parse(&long).err(), rocprof_input::parse(&long).err()]
    {
        assert!(error.unwrap().message().contains("8 MiB"));
    }
}

/// A valid text of any kind, with pieces put in and taken out.
fn damaged() -> impl Strategy<Value = String> {
    let valid = vec![
        formats::TAGS,
        formats::YAML,
        formats::LISTED_YAML,
        "pmc : A, B[1]\nrange: 1:4",
        "-sum(A,2)*(B[1]+reduce(C,max))",
    ];
    mutated(
        select(valid).prop_map(String::from),
        "< > / = \" ' # : - [ ] ( ) { , & * é \n \r \t 0 99999999999 Mix",
    )
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(2000))]

    #[test]
    fn mutated_text_never_panics(text in damaged()) {
        let _ = (tags::parse(&text), yaml::parse(&text), rocprof_input::parse(&text), expression::references(&text));
        let site = Site::new().file("defs", &text);
        if let Ok(catalog) = Library::load(&[site.path("defs")]).and_then(|library| library.catalog("gfx90a")) {
            let (names, _) = presets::derived(&catalog);
            if let Ok(result) = plan(&catalog, &Blocks::of(&catalog), &names) {
                prop_assert_eq!(result.passes.iter().map(|pass| pass.metrics.len()).sum::<usize>(), names.len());
            }
        }
    }
}
