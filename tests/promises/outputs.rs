//! What programs read: exit codes, JSON, a task's variables, CSV columns and Prometheus series.

use std::process::Command;

use serde_json::Value;

use crate::common::{self, Run};
use crate::{Facts, assert_kept, program};

const SIM: &str = "--backend sim --topology mi250x";
const PLAN: &str = "topobind plan --json --topology mi250x";
/// The fields whose values are words of a fixed set.
const WORDS: [&str; 7] = ["kind", "part", "severity", "topic", "vendor", "verdict", "version"];

/// Runs a script, in an empty directory but for a small slurm.conf and counter definitions.
fn sh(script: &str) -> Run {
    let dir = tempfile::tempdir().unwrap();
    let files = [
        ("slurm.conf", "ClusterName=x\nSlurmctldHost=localhost(127.0.0.1)\n"),
        ("plugstack.conf", "required /nowhere/topobind.so\n"),
    ];
    for (name, content) in files {
        std::fs::write(dir.path().join(name), content).unwrap();
    }
    std::fs::copy(common::source("tests/promises/metrics.xml"), dir.path().join("metrics.xml"))
        .unwrap();
    let mut bash = Command::new("bash");
    bash.args(["-c", &format!("topobind() {{ \"$PROGRAM\" \"$@\"; }}; {script}")]);
    bash.current_dir(dir.path()).env_clear().env("PATH", "/usr/bin:/bin").env("PROGRAM", program());
    Run::of(bash.env("TOPOBIND_SYSLOG", "off").env("SLURM_CONF", dir.path().join("slurm.conf")), "")
}

/// Each field's path and type. With `exact`, each value with its place in its list.
fn describe(value: &Value, path: &str, exact: bool, facts: &mut Vec<String>) {
    match value {
        Value::Object(fields) => {
            fields
                .iter()
                .for_each(|(key, it)| describe(it, &format!("{path}.{key}"), exact, facts));
        }
        Value::Array(items) => {
            if exact {
                facts.push(format!("{path} has {}", items.len()));
            }
            for (place, item) in items.iter().enumerate() {
                let place = if exact { place.to_string() } else { String::new() };
                describe(item, &format!("{path}[{place}]"), exact, facts);
            }
        }
        _ if exact || WORDS.contains(&path.rsplit('.').next().unwrap()) => {
            facts.push(format!("{path} = {value}"));
        }
        Value::Null => {}
        Value::Bool(_) => facts.push(format!("{path} is a boolean")),
        Value::Number(_) => facts.push(format!("{path} is a number")),
        Value::String(_) => facts.push(format!("{path} is a string")),
    }
}

/// The exit status and the JSON of each named script.
fn facts_of(scripts: &[(&str, String)], exact: bool) -> Facts {
    let mut all = Facts::new();
    for (name, script) in scripts {
        let run = sh(script);
        let mut facts = vec![format!("exits {}", run.code.unwrap())];
        describe(&run.json(), "", exact, &mut facts);
        all.extend(facts.iter().map(|fact| format!("{name}: {fact}")));
    }
    all
}

#[test]
fn every_released_json_field_is_there_with_its_type() {
    let check = format!("topobind check --json --deadline 120 {SIM} --gpus 0,1");
    let report = |node, more| format!("{check} --node {node} {more};");
    let reports = report("a", "") + &report("b", "") + &report("c", "--fault slow:0-1:0.4");
    let counters = "topobind counters --json --defs metrics.xml --arch gfx90a";
    let scripts = [
        ("topo amd", "topobind topo --json --topology mi250x".to_owned()),
        ("topo nvidia", "topobind topo --json --topology dgx1".to_owned()),
        ("plan", format!("{PLAN} -n4 -c16")),
        ("plan of a job", format!("{PLAN} -n8 --map '(vector,(0,2,4))'")),
        ("sweep", format!("topobind sweep --json {SIM} --preset p2p --gpus 0,1 --show-iterations")),
        (
            "sweep that fails",
            format!("topobind sweep --json {SIM} --preset links --gpus 0,1 --fault corrupt:0-1"),
        ),
        ("sweep --list", format!("topobind sweep --json {SIM} --preset links --list")),
        ("sweep --explain", format!("topobind sweep --json {SIM} --preset links --explain")),
        ("check", check.clone()),
        ("check, slow", format!("{check} --fault slow:0-1:0.4")),
        ("check, corrupt", format!("{check} --fault corrupt:0-1")),
        ("check, missing", format!("{check} --fault missing:1")),
        ("check, busy", format!("{check} --fault busy:1")),
        ("compare", format!("({reports}) | topobind compare --json -")),
        ("counters", format!("{counters} Reads Waves")),
        ("counters --list", format!("{counters} --list")),
        (
            "map check",
            "topobind map check --json -n8 '(vector,(0,2,1))' --against '(vector,(0,2,4))'"
                .to_owned(),
        ),
        ("doctor", "topobind doctor --json".to_owned()),
        ("topo with adapters", "topobind topo --json --topology dgx-h100".to_owned()),
        ("plan of whole ranks", format!("{PLAN} -n8 --bind topo:for=mpi")),
        ("plan of a grid", format!("{PLAN} -n8 --bind topo:grid=2x4")),
        ("show", "LOCAL_RANK=0 LOCAL_WORLD_SIZE=1 TOPOBIND_GPUS=0 ROCR_VISIBLE_DEVICES=4 topobind show --json --wait 0 --topology mi250x".to_owned()),
        ("map order", "topobind map order --json --grid 4x4 -N4".to_owned()),
        (
            "status",
            format!(
                "{{ {check} --state s --save-baseline --force; {check} --state s --fault slow:0-1:0.6; }} >/dev/null
                 PATH= topobind status --json --state s"
            ),
        ),
        ("check, unlisted options", format!("{check} --sysroot . --kibibytes 64")),
    ];
    assert_kept("fields.txt", &facts_of(&scripts, false));
}

/// Each of these has one right answer.
#[test]
fn keys_and_maps_mean_what_they_did() {
    let plan = |keys: &'static str| {
        (keys, format!("{PLAN} -n2 --gpus 0-3 --task-cpus 48-63 16-31 --bind {keys}"))
    };
    let map = |words: &'static str| (words, format!("echo a b a b | topobind map --json {words}"));
    let scripts = [
        plan("verbose,topo:view=own:env=auto:cpus=keep:weights=bandwidth"),
        plan("topo:gpus=2:view=all:env=rocr"),
        plan("none,topo:env=hip:weights=link-type"),
        plan("topo:env=cuda:cpus=near"),
        ("nvidia", "topobind plan --json --topology dgx1 -n1 --gpus 2,3".to_owned()),
        (
            "cores",
            format!("{PLAN} -n1 --gpus 2 --cpus 16-19 --bind topo:cores=4:mem=bind:nic=near"),
        ),
        map("pack"),
        map("pack --dialect flux"),
        map("unpack '(vector,(0,2,2))'"),
        map("unpack --rank 3 '(vector,(0,2,2))'"),
        map("convert --dialect mpich '(vector,(0,2,1),(0,2,1))'"),
        map("hostfile '(vector,(0,2,2))' 'n[1-2]'"),
    ];
    assert_kept("values.txt", &facts_of(&scripts, true));
}

#[test]
fn csv_columns_prometheus_series_and_exit_codes_stay() {
    let csv = sh(&format!("topobind sweep --csv {SIM} --preset links --gpus 0,1")).exits(0).stdout;
    let columns = csv.lines().next().unwrap().split(',').enumerate();
    let mut facts: Facts = columns.map(|(at, name)| format!("column {at:02} is {name}")).collect();

    let check = format!("topobind check --deadline 120 {SIM} --gpus 0,1 --fault slow:0-1:0.4");
    let series = sh(&format!("{check} --prometheus out >/dev/null; cat out")).exits(0).stdout;
    for line in series.lines().filter(|line| !line.starts_with('#')) {
        let name = line.split(['{', ' ']).next().unwrap();
        facts.insert(format!("series {name}"));
        let labels = line.split(['{', ',']).filter_map(|label| label.split_once("=\""));
        facts.extend(labels.map(|(label, _)| format!("series {name} has {label}")));
    }
    for words in [
        "topo --topology nowhere",
        "plan --topology mi250x -n1 --bind topo:gpu=1",
        "plan --topology mi250x -n8 --bind topo:gpus=2",
        "map unpack nonsense",
        "map check -n4 '(vector,(0,2,2))'",
        "check --backend sim --topology mi250x --gpus 9",
        "check --backend host --topology mi250x",
        "doctor",
        "status --state .",
        "map order --grid 4x0 -N2",
        "exec --topology mi250x true",
    ] {
        let state = if words.starts_with("check") { "--state ." } else { "" };
        let run = sh(&format!("topobind {words} {state}"));
        facts.insert(format!("{words} exits {}", run.code.unwrap()));
    }
    for program in ["false", "./slurm.conf", "./nowhere"] {
        let run = sh(&format!(
            "LOCAL_RANK=0 LOCAL_WORLD_SIZE=1 topobind exec --topology mi250x {program}"
        ));
        facts.insert(format!("exec {program} exits {}", run.code.unwrap()));
    }
    assert_kept("others.txt", &facts);
}
