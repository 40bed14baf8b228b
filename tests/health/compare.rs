//! `topobind compare`.

use proptest::prelude::*;
use serde_json::{Value, json};
use topobind_gpu::check::compare::Fleet;

use crate::common::{PROGRAM, Run};
use crate::support::{Node, items, mutated};

fn report(name: &str, options: &str) -> String {
    Node::new().sim(&format!("{options} --node {name}")).stdout
}

/// Nodes a, b and c, which are well, and `odd`.
fn fleet(machine: &str, odd: &str) -> Vec<String> {
    let well = |(seed, name)| report(name, &format!("{machine} --fault noise:0.1 --seed {seed}"));
    (1..).zip(["a", "b", "c"]).map(well).chain([report("odd", odd)]).collect()
}

fn compare(options: &str, stdin: impl AsRef<[u8]>) -> Run {
    Run::of(Node::new().program(PROGRAM).arg("compare").args(options.split_whitespace()), stdin)
}

/// What stands out, as `odd slow[0,1]`.
fn odd(run: &Run) -> Vec<String> {
    let show = |node: &Value| {
        let finding = |x: &Value| format!(" {}{}", x["kind"].as_str().unwrap(), x["gpus"]);
        let whole = node["whole"].as_str().map(|text| format!(" {text}")).unwrap_or_default();
        format!(
            "{}{whole}{}",
            node["node"].as_str().unwrap(),
            items(&node["findings"]).map(finding).collect::<String>()
        )
    };
    items(&run.json()["odd"]).map(show).collect()
}

#[test]
fn a_node_that_passes_its_own_check_can_stand_out() {
    let reports = fleet("mi250x --gpus 0,1", "mi250x --gpus 0,1 --fault slow:0-1:0.4").concat();
    assert_eq!(odd(&compare("--json -", &reports).exits(1)), ["odd slow[0,1]"]);
    let text = compare("-", &reports).exits(1).stdout;
    assert!(
        text.starts_with("odd: link 0000:c1:00.0-0000:c6:00.0 (GPU 0-1) 60 GB/s, like nodes 1"),
        "{text}"
    );
    assert!(text.ends_with("\nsimulated: nodes that stand out: 1 of 4\n"));
    compare("--threshold 30 -", &reports).exits(0);
}

#[test]
fn a_gpu_a_whole_node_and_what_is_absent_are_each_named_once() {
    let node = Node::new();
    node.snapshot("unwired", "dgx1", |snapshot| {
        snapshot["links"].as_array_mut().unwrap().retain(|x| x["a"] != 0)
    });
    node.snapshot("seven", "dgx1", |snapshot| {
        snapshot["gpus"].as_array_mut().unwrap().pop();
        snapshot["links"].as_array_mut().unwrap().retain(|link| link["b"] != 7);
    });
    let mut reports = fleet("dgx1", "dgx1");
    assert_eq!(odd(&compare("--json -", reports.concat()).exits(0)), [""; 0]);
    let everywhere: String = (0..8).map(|gpu| format!(" --fault slow:{gpu}:0.5")).collect();
    for (options, expected) in [
        ("dgx1 --fault slow:3:0.5".to_owned(), "odd slow[3]"),
        (format!("dgx1 {everywhere}"), "odd every link at "),
        (format!("{} --floor off", node.path("unwired").display()), "odd link[0]"),
        (node.path("seven").display().to_string(), "odd 7 GPUs, like nodes 8"),
        ("dgx1 --fault corrupt:0-1".to_owned(), "odd"),
    ] {
        reports[3] = report("odd", &options);
        let found = odd(&compare("--json -", reports.concat()).exits(1));
        assert!(found.len() == 1 && found[0].starts_with(expected), "{found:?}");
        assert!(found[0].matches('[').count() <= 1, "{found:?}");
    }
}

#[test]
fn nodes_are_held_only_against_their_like() {
    let mut reports = fleet("mi300x", "dgx1");
    let run = compare("--json -", reports.concat()).exits(0);
    assert_eq!((odd(&run).len(), &run.json()["uncompared"]), (0, &json!(["odd"])));
    compare("-", &reports[0]).exits(3);
    reports[3] = report("odd", "mi300x --fault busy:1");
    assert!(
        compare("-", reports.concat()).exits(3).stdout.starts_with("odd: its own check: untested")
    );
}

#[test]
fn reports_with_only_the_required_fields_are_compared() {
    let report = |node: &str, gbps: f64| {
        let transfers = json!([{"src": "G0", "exe": "G0", "dst": "G1", "round": 0, "gbps": gbps}]);
        json!({"version": 1, "node": node, "verdict": "pass", "transfers": transfers, "findings": []}).to_string()
    };
    let reports = [report("a", 150.0), report("b", 61.2), report("c", 149.0)].concat();
    assert_eq!(odd(&compare("--json -", reports).exits(1)), ["b slow[0,1]"]);
}

#[test]
fn of_several_reports_of_one_node_the_newest_counts() {
    let at = |time: u64, report: &str| {
        let mut report: Value = serde_json::from_str(report).unwrap();
        report["time"] = json!(time);
        report.to_string()
    };
    let reports = fleet("mi250x --gpus 0,1", "mi250x --gpus 0,1 --fault slow:0-1:0.4");
    let repeats = compare("--json -", reports.concat() + &reports[3].repeat(5)).exits(1);
    assert_eq!(
        (odd(&repeats), &repeats.json()["reports"]),
        (vec!["odd slow[0,1]".into()], &json!(4))
    );
    let (others, mended) = (reports[..3].concat(), report("odd", "mi250x --gpus 0,1"));
    compare("-", [others.clone(), at(20, &mended), at(10, &reports[3])].concat()).exits(0);
    compare("-", [others, at(20, &reports[3]), at(10, &mended)].concat()).exits(1);
}

#[test]
fn a_report_that_is_cut_off_anywhere_is_named_and_the_rest_are_compared() {
    let reports = fleet("mi250x --gpus 0,1", "mi250x --gpus 0,1 --fault slow:0-1:0.4");
    let (whole, rest) = (report("cut", "mi250x --gpus 0,1"), reports.concat());
    for length in (26..whole.len() - 2).step_by(37) {
        let cut = &whole[..length];
        for stream in [format!("{cut}{rest}"), format!("{cut}\n{rest}"), format!("{rest}{cut}")] {
            let run =
                compare("--json -", stream).exits(1).says("the report of cut that starts here");
            assert_eq!(odd(&run), ["odd slow[0,1]"], "{cut}");
        }
    }
    compare("-", reports[..3].concat() + &whole[..300]).exits(3);
}

/// One line of each text in turn.
fn interleaved(texts: &[String]) -> String {
    let most = texts.iter().map(|text| text.lines().count()).max().unwrap();
    let turn = |line| texts.iter().filter_map(move |text| text.lines().nth(line));
    (0..most).flat_map(turn).map(|line| format!("{line}\n")).collect()
}

#[test]
fn every_way_of_collecting_reports_gives_the_same_result() {
    let reports = fleet("mi250x", "mi250x --fault slow:2-4:0.5");
    let clean = compare("--json -", reports.concat()).exits(1);
    assert_eq!(odd(&clean), ["odd slow[2,4]"]);

    let values: Vec<Value> =
        reports.iter().map(|text| serde_json::from_str(text).unwrap()).collect();
    let pretty: Vec<String> = values.iter().map(|value| format!("{value:#}\n")).collect();
    let label = |(task, text): (usize, &String)| {
        text.lines().map(|line| format!("{task:>2}: {line}\n")).collect()
    };
    let labelled: Vec<String> = pretty.iter().enumerate().map(label).collect();
    let messages =
        "srun: error: n3: task 2: Exited with exit code 1\n 1: topobind: warning: {no\n".to_owned();
    let windows = format!("\u{feff}{}", reports.concat().replace('\n', "\r\n"));
    let coloured = |text: String| text.replace(':', "\x1b[1;39m:\x1b[0m");
    for stream in [
        interleaved(&reports).into_bytes(),
        interleaved(&reports)
            .lines()
            .flat_map(|line| ["\x1b[32m", line, "\x1b[m\n"])
            .collect::<String>()
            .into_bytes(),
        // The line's first part of 64 KiB ends within a colour code.
        format!("{}\x1b[1m{}", " ".repeat(65_534), coloured(json!(values).to_string()))
            .into_bytes(),
        interleaved(&[reports.clone(), vec![messages.clone()]].concat()).into_bytes(),
        interleaved(&[labelled, vec![messages]].concat()).into_bytes(),
        pretty.concat().into_bytes(),
        format!("{:#}", json!(values)).into_bytes(),
        format!("{}{}", " ".repeat(60_000), json!(values)).into_bytes(),
        windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        windows.into_bytes(),
    ] {
        assert_eq!(compare("--json -", stream).exits(1).stdout, clean.stdout);
    }

    let node = Node::new();
    reports.iter().enumerate().for_each(|(number, text)| node.write(&number.to_string(), text));
    let files = Run::of(node.program(PROGRAM).args(["compare", "--json", "3", "2", "1", "0"]), "");
    assert_eq!(files.exits(1).stdout, clean.stdout);
}

#[test]
fn what_is_no_report_or_passes_a_limit_is_refused_with_its_line() {
    let good = report("a", "mi250x --gpus 0");
    let tiny = "{\"version\":1,\"node\":\"a\",\"verdict\":\"pass\"}\n";
    let pair = |n: usize| {
        format!("{{\"src\":\"G{}\",\"exe\":\"G0\",\"dst\":\"G{}\"}},", n / 1000, n % 1000)
    };
    let many_transfers = format!(
        "\"pass\",\"transfers\":[{}{{\"src\":\"\",\"exe\":\"\",\"dst\":\"\"}}]",
        (0..201_000).map(pair).collect::<String>()
    );
    for (input, cause) in [
        (String::new(), "standard input holds no report"),
        (
            format!("{tiny}hello\n"),
            "line 2: expected a report of `topobind check --json`, found \"hello\"",
        ),
        (
            format!("\n\n{}", &good[..good.len() / 2]),
            "line 3: the report of a that starts here is cut off",
        ),
        (good.replace("\"version\":1", "\"version\":2"), "line 1: the report has version 2"),
        ("{\"version\":1,\"gpus\":[]}".to_owned(), "missing field `node`"),
        (good.replace("\"gbps\":", "\"gbps\":-"), "is no rate"),
        (format!("{{\"a\":{}", "[".repeat(100_000)), "nests deeper than the limit of 32"),
        (format!("{{\"a\":\"{}", "x".repeat(17 << 20)), "larger than the limit of 16 MiB"),
        ("srun: job 1 is waiting\n".repeat(400_000), "limit of 8 MiB without a report"),
        (tiny.repeat(100_001), "more than the limit of 100000 reports"),
        (
            (0..100_001).map(|task| format!("{task}: {{\n")).collect(),
            "more than 100000 reports are unfinished",
        ),
        (
            tiny.replace("\"pass\"", &many_transfers),
            "more than the limit of 200000 different transfers",
        ),
    ] {
        compare("-", input).exits(2).says(cause);
    }
    let node = Node::new();
    std::fs::File::create(node.path("huge")).unwrap().set_len((1 << 30) + 1).unwrap();
    Run::of(node.program(PROGRAM).args(["compare", "huge"]), "").exits(2).says("limit of 1 GiB");
    compare("absent.json", "").exits(2).says("absent.json: No such file");
}

#[test]
fn damaged_streams_never_panic() {
    let stream = interleaved(&fleet("mi250x --gpus 0,1", "mi250x --gpus 0,1 --fault slow:0:0.4"));
    proptest!(|(text in mutated(&stream))| {
        let mut fleet = Fleet::default();
        let read = fleet.read(&text[..]);
        let comparison = fleet.compare(0.75);
        prop_assert!(read.is_err() || read.is_ok_and(|read| read.whole >= comparison.reports));
    });
}
