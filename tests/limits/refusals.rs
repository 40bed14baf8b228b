//! The command refuses input past each limit, names the limit, and needs under 500 MB to do so.

use std::fs;

use topobind::pmix_map::listing::parse_nodes;

use crate::cases::{self, Case};
use crate::samples;

fn assert_refused(cases: Vec<Case>) {
    cases.iter().for_each(|case| case.ready()());
}

#[test]
fn maps_and_host_lists() {
    assert_refused(cases::maps());
}

#[test]
fn many_hosts_within_the_limit_are_numbered() {
    let lines = [
        |at| format!("n{at}*2\n"),
        |at: usize| format!("{0}:n{at}\n{1}:n{at}\n", 2 * at, 2 * at + 1),
    ];
    for line in lines {
        let listing = parse_nodes(&cases::many(270_000, line), None).unwrap();
        assert_eq!(listing.map.to_string(), "(vector,(0,270000,2))");
    }
}

#[test]
fn tasks_requests_and_cpus() {
    assert_refused(cases::placement());
}

#[test]
fn counter_definitions() {
    assert_refused(cases::counters());
}

#[test]
fn sweep_configs() {
    assert_refused(cases::sweep());
}

#[test]
fn faults_and_reports() {
    assert_refused(cases::health());
}

#[test]
fn slurms_files() {
    assert_refused(cases::site_files());
}

#[test]
fn topologies() {
    let topo = |name, words| Case::new(name, "topo --topology input", words);
    let files = samples::past_limits().into_iter();
    let files = files.map(|(name, text, words)| topo(name, words).input(move || text.clone()));
    let others = [
        topo("archive", "128 MiB").input(|| samples::archive_past_limit(1 << 20)),
        topo("packed file", "16 MiB").input(|| samples::gzip(&[0; 1 << 20]).repeat(1000)),
        topo("bandwidth", "to 1000000 GB/s")
            .input(|| samples::snapshot(2, r#"{"a":0,"b":1,"gbps":1000001}"#)),
        topo("file of a tree", "65536 bytes").with(|directory| {
            fs::create_dir_all(directory.join("input/nodes/0")).unwrap();
            std::os::unix::fs::symlink("/dev/zero", directory.join("input/nodes/0/properties"))
                .unwrap();
        }),
    ];
    assert_refused(files.chain(others).collect());
}
