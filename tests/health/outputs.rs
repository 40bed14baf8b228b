//! The report, the replay file, Prometheus and syslog.

use std::os::unix::net::UnixDatagram;

use serde_json::json;

use crate::common::{PROGRAM, Run};
use crate::support::{Node, items, outcome};

const REASON: &str = "simulated: link 0000:c1:00.0-0000:c6:00.0 (GPU 0-1) 60 GB/s, expected 150";

#[test]
fn the_report_has_the_documented_fields() {
    let report = Node::new().sim("mi250x --fault slow:0-1:0.4 --floor 60").exits(1).json();
    let head = ["version", "node", "verdict", "simulated", "reason"].map(|key| report[key].clone());
    assert_eq!(json!(head), json!([1, "n1", "fail", true, REASON]));
    assert_eq!(
        (&report["findings"][0]["kind"], &report["findings"][0]["gpus"]),
        (&json!("slow"), &json!([0, 1]))
    );
    let slow = items(&report["transfers"]).find(|x| x["src"] == "G0" && x["dst"] == "G1").unwrap();
    let fields = ["exe", "round", "gbps", "expected", "runs"].map(|key| slow[key].clone());
    assert_eq!(json!(fields), json!(["G0", 0, 60.0, 150.0, 4]));
}

#[test]
fn no_line_of_a_report_is_longer_than_srun_keeps_whole() {
    let node = Node::new();
    node.snapshot("wordy", "mi300x", |snapshot| {
        snapshot["gpus"][0]["model"] = json!("\"é\\".repeat(60))
    });
    let run = node.sim(&format!(
        "wordy --node {} --fault slow:1:0.1 --floor off --fault busy:5",
        "n".repeat(128)
    ));
    assert_eq!(outcome(&run), "untested slow[1]");
    assert!(run.stdout.lines().all(|line| line.len() < 1000 && line.contains("\"node\":\"nnn")));
}

#[test]
fn the_text_gives_the_verdict_first_and_then_each_cause() {
    let run = Node::new().check(
        "--backend sim --topology mi250x --fault slow:0-1:0.4 --floor off --fault missing:7",
    );
    assert_eq!(
        run.exits(1).stdout,
        "fail: simulated: 0000:de:00.0 (GPU 7) is missing: the runtime does not show it (and 1 more)\n  \
         fail: 0000:de:00.0 (GPU 7) is missing: the runtime does not show it\n  \
         warn: link 0000:c1:00.0-0000:c6:00.0 (GPU 0-1) 60 GB/s, expected 150\n"
    );
}

#[test]
fn sweep_replays_the_transfers_behind_a_finding() {
    let node = Node::new();
    node.sim("mi250x --fault corrupt:2-3 --replay replay.cfg").exits(1);
    let config = node.read("replay.cfg");
    let tests: Vec<&str> = config.lines().filter(|line| !line.starts_with('#')).collect();
    assert_eq!(tests, ["-1 (G2->G2->G3 0 64M)", "-1 (G3->G3->G2 0 64M)"]);
    let sweep = |fault: &str| {
        let args =
            ["sweep", "replay.cfg", "--backend", "sim", "--topology", "mi250x", "--fault", fault];
        Run::of(node.program(PROGRAM).args(args), "")
    };
    sweep("corrupt:2-3").exits(1);
    sweep("corrupt:0-1").exits(0);
}

#[test]
fn prometheus_gets_the_verdict_the_findings_and_the_rates() {
    let node = Node::new();
    node.sim("mi250x --fault slow:0-1:0.4 --floor off --prometheus check.prom").exits(0);
    let text = node.read("check.prom");
    for line in [
        "# TYPE topobind_check_verdict gauge",
        r#"topobind_check_verdict{verdict="warn",simulated="true"} 1"#,
        r#"topobind_check_verdict{verdict="pass",simulated="true"} 0"#,
        r#"topobind_finding{kind="slow",part="link GPU 0-1",verdict="warn",simulated="true"} 1"#,
        r#"topobind_transfer_bytes_per_second{src="G0",exe="G0",dst="G1",simulated="true"} 60000000000"#,
        r#"topobind_transfer_expected_bytes_per_second{src="G0",exe="G0",dst="G1",simulated="true"} 150000000000"#,
    ] {
        assert!(text.lines().any(|own| own == line), "no {line} in\n{text}");
    }
    let unwritable =
        node.sim("mi250x --fault missing:0 --prometheus no/such.prom --replay no/such.cfg");
    unwritable.exits(1).says("cannot write no/such.prom").says("cannot write no/such.cfg");
}

#[test]
fn syslog_gets_the_verdict_at_its_priority() {
    let node = Node::new();
    let socket = UnixDatagram::bind(node.path("syslog")).unwrap();
    socket.set_nonblocking(true).unwrap();
    // The facility daemon is 3, and 8 times that is added to error (3) or warning (4).
    for (floor, priority, verdict) in [(60, "<27>", "fail"), (10, "<28>", "warn")] {
        node.sim(&format!("mi250x --fault slow:0-1:0.4 --job 7 --floor {floor}"));
        let mut buffer = [0; 1024];
        let length = socket.recv(&mut buffer).unwrap();
        let message = String::from_utf8_lossy(&buffer[..length]);
        assert!(message.starts_with(priority) && message.contains(" topobind["), "{message}");
        assert!(message.ends_with(&format!("]: node n1, job 7: {verdict}: {REASON}")), "{message}");
    }
}

#[test]
fn a_syslog_that_is_absent_or_stalled_changes_nothing() {
    let node = Node::new();
    assert_eq!(node.sim("mi250x").exits(0).stderr, "");
    let _stalled = UnixDatagram::bind(node.path("syslog")).unwrap();
    let filler = UnixDatagram::unbound().unwrap();
    filler.set_nonblocking(true).unwrap();
    while filler.send_to(b"x", node.path("syslog")).is_ok() {}
    assert_eq!(node.sim("mi250x").exits(0).stderr, "");
}
