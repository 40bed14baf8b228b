//! The alert rules under `promtool`, with the metrics that real checks write.

use std::process::Command;

use serde_json::{Value, json};

use crate::cluster::{Cluster, Setup};
use crate::common::{self, Run};

/// A series for each sample that some checks of a node leave, held for 8 hours. The last check of a
/// node that `goes_on` is always just now, and its metrics end after so many minutes.
fn series(
    cluster: &Cluster,
    node: &str,
    checks: &[&str],
    goes_on: bool,
    minutes: u32,
) -> Vec<Value> {
    let file = cluster.dir().join(format!("{node}.prom"));
    for options in checks {
        let topology = if options.contains("--topology") { "" } else { "--topology mi250x" };
        cluster.sh(&format!("TOPOBIND_SYSLOG=off topobind check --node n1 {topology} --state {node} --prometheus {node}.prom {options}"));
    }
    let one = |line: &str| {
        let (name, value) = line.rsplit_once(' ').unwrap();
        let (value, step) = match name.contains("check_timestamp") {
            true => ("0", if goes_on { 60 } else { 0 }),
            false => (value, 0),
        };
        let name = name.replacen('{', &format!("{{instance=\"{node}\","), 1);
        json!({"series": name, "values": format!("{value}+{step}x{minutes}")})
    };
    let text = std::fs::read_to_string(file).unwrap();
    let up = json!({"series": format!("up{{instance=\"{node}\"}}"), "values": "1+0x480"});
    text.lines().filter(|line| !line.starts_with('#')).map(one).chain([up]).collect()
}

#[test]
fn the_rules_fire_for_a_failed_an_untested_and_a_silent_node_and_for_no_sound_one() {
    let rules = common::source("packaging/alerts.yml");
    Run::of(Command::new("promtool").args(["check", "rules"]).arg(&rules), "").exits(0);

    let (sound, no_runtime) = ("--backend sim", "--backend cuda");
    let cluster = Setup::plugstack("").start();
    let plain = Setup::plugstack("").env("NODE_GRES", "").gres("#").start();
    plain.write("none.json", r#"{"version": 1, "gpus": []}"#);
    let series =
        |node, checks: &[&str], goes_on, minutes| series(&cluster, node, checks, goes_on, minutes);
    let input = [
        self::series(&plain, "no-gpu", &["--topology none.json --drain"; 3], true, 480),
        series("long-job", &[sound], false, 480),
        series("sound", &[sound], true, 480),
        series("failed", &["--backend sim --fault corrupt:0-1"], true, 480),
        series("slow", &["--backend sim --fault slow:0-1:0.6"], true, 480),
        series("untested", &[no_runtime], true, 480),
        series("untested-often", &[no_runtime; 3], true, 480),
        series("stopped", &["--backend sim --drain"], false, 480),
        series("gone", &[sound], true, 60),
    ];
    let firing = [
        ("Failed", "failed"),
        ("Warning", "slow"),
        ("Untested", "untested"),
        ("Untested", "untested-often"),
        ("Silent", "stopped"),
        ("Silent", "gone"),
    ];
    let sample = |(alert, node)| json!({"labels": format!("{{alertname=\"TopobindNode{alert}\",instance=\"{node}\"}}"), "value": 1});
    let expectation = json!({
        "expr": "count by (alertname, instance) (ALERTS{alertstate=\"firing\"})",
        "eval_time": "7h",
        "exp_samples": firing.map(sample),
    });
    let test = json!({
        "rule_files": [rules],
        "tests": [{"interval": "1m", "input_series": input.concat(), "promql_expr_test": [expectation]}],
    });
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, test.to_string()).unwrap();
    Run::of(Command::new("promtool").args(["test", "rules"]).arg(file.path()), "").exits(0);
}
