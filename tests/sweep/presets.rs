//! The presets, and TransferBench's faults that they must not repeat.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;

use serde_json::json;

use crate::common::PROGRAM;
use crate::{column, sweep, sweep_by};

const SIMULATED: &str = "--backend sim --topology mi300x --warmups 0 --iterations 1 --json";
/// Four candidates: a kernel on GPU 0 between the two NUMA nodes.
const FOUR: &str = "--gpus 0 --src C --exe G --dst C";

fn list(options: &str) -> Vec<String> {
    sweep(&format!("--list {options}"), "").exits(0).stdout.lines().map(str::to_owned).collect()
}

/// Each round's transfers, as a replay file has them.
fn rounds(options: &str) -> Vec<String> {
    let replay = tempfile::NamedTempFile::new().unwrap();
    sweep(&format!("{SIMULATED} {options} --replay {}", replay.path().display()), "").exits(0);
    replayed(replay.path())
}

fn replayed(path: &Path) -> Vec<String> {
    let text = std::fs::read_to_string(path).unwrap();
    text.lines().filter(|line| !line.starts_with('#')).map(str::to_owned).collect()
}

#[test]
fn the_default_letters_give_1800_candidates_on_mi300x() {
    let candidates = list("--preset sweep --topology mi300x");
    assert_eq!((candidates.len(), BTreeSet::from_iter(&candidates).len()), (1800, 1800));
    assert!(candidates.contains(&"(G0->G0->G1)".to_owned()));
}

#[test]
fn one_hop_gives_224_in_any_order_of_the_letters() {
    let one_hop = |letters| list(&format!("--topology mi300x --xgmi-min 1 --xgmi-max 1 {letters}"));
    let usual = one_hop("");
    assert_eq!(usual.len(), 224);
    assert!(usual.iter().all(|candidate| !candidate.contains('C')));
    for letters in ["--dst GC", "--src GC --exe GDC", "--src ggc --exe dcg --dst cgcg"] {
        assert_eq!(one_hop(letters), usual);
    }
    assert_eq!(one_hop("--src NG").len(), 336);
    assert_eq!(one_hop("--src GN"), one_hop("--src NG"));
}

#[test]
fn hops_count_links_and_any_bound_rules_out_pcie() {
    assert_eq!(
        list("--topology mi300x --xgmi-max 0 --exe G --gpus 0-1"),
        ["(G0->G0->G0)", "(G1->G1->G1)"]
    );
    // On MI250X, GCD 0 reaches GCD 3 through GCD 1 or 2. On the DGX-1, GPUs 0 and 5 have only PCIe.
    let writes = "--src N --exe G --dst G --xgmi-min 2 --xgmi-max 2";
    assert_eq!(
        list(&format!("--topology mi250x --gpus 0,1,3 {writes}")),
        ["(N0->G0->G3)", "(N0->G3->G0)"]
    );
    sweep(&format!("--list --topology dgx1 --gpus 0,5 {writes}"), "").exits(3);
}

#[test]
fn no_cpu_touches_an_nvidia_gpus_memory() {
    let by_cpus = list("--topology dgx1 --exe C --src GC --dst CG");
    assert_eq!(by_cpus.len(), 8);
    assert!(by_cpus.iter().all(|candidate| !candidate.contains('G')));
}

#[test]
fn a_numa_node_without_cpus_holds_memory_and_executes_nothing() {
    let numa = json!([{"id": 0, "cpus": "0-3"}, {"id": 2, "cpus": ""}]);
    let snapshot = json!({"version": 1, "numa": numa, "gpus": [{"index": 0, "vendor": "amd"}]});
    let run = sweep("--list --topology - --exe C --src N --dst CN", snapshot.to_string()).exits(0);
    assert_eq!(run.stdout, "(N0->C0->C0)\n(N0->C0->C2)\n");
}

#[test]
fn sweep_runs_every_subset_once_smallest_first_and_no_more_than_there_are() {
    let all = rounds(FOUR);
    let sizes: Vec<&str> = all.iter().map(|round| &round[1..2]).collect();
    assert_eq!(sizes.concat(), "111122222233334");
    assert_eq!(BTreeSet::from_iter(&all).len(), 15);
    assert_eq!(rounds(&format!("{FOUR} --min 2 --max 3")), all[4..14]);
    assert_eq!(rounds(&format!("{FOUR} --cpu-devices 1")), ["-1 (C0->G0->C0 4 64M)"]);
}

#[test]
fn subsets_are_made_as_they_are_needed() {
    assert_eq!(rounds("--min 24 --test-limit 3").len(), 3);
}

#[test]
fn rsweep_draws_every_possible_subset_and_no_impossible_one() {
    let drawn = rounds(&format!("{FOUR} --preset rsweep --seed 1 --test-limit 400"));
    assert_eq!(BTreeSet::from_iter(drawn), BTreeSet::from_iter(rounds(FOUR)));
}

/// SplitMix64 from 1234567 gives fractions of 0.350, 0.174, 0.532, 0.249 and 0.890 of 2^64. So: 2 of
/// 4 transfers; number 0 of 3, and number 2 of 4; then 25 and 89 of 100 words.
#[test]
fn a_seed_gives_the_same_tests_everywhere() {
    let first = rounds(&format!(
        "{FOUR} --preset rsweep --seed 1234567 --test-limit 1 --rand-bytes --bytes 400"
    ));
    assert_eq!(first, ["-2 (C0->G0->C0 4 100) (C1->G0->C0 4 356)"]);
}

#[test]
fn random_sizes_go_beyond_what_an_int_holds() {
    let run = sweep(&format!("{SIMULATED} {FOUR} --max 1 --rand-bytes --bytes 30G --seed 1"), "")
        .exits(0);
    let sizes: Vec<u64> =
        column(&run, "bytes").iter().map(|bytes| bytes.as_u64().unwrap()).collect();
    assert!(
        sizes.iter().all(|bytes| bytes % 4 == 0 && *bytes <= 30 << 30)
            && sizes.iter().any(|bytes| *bytes > 8 << 30)
    );
}

#[test]
fn transferbenchs_variables_do_what_the_flags_do() {
    let replay = tempfile::NamedTempFile::new().unwrap();
    let settings = [
        ("SWEEP_SRC", "src", "GN"),
        ("SWEEP_EXE", "exe", "GC"),
        ("SWEEP_DST", "dst", "F"),
        ("SWEEP_MIN", "min", "2"),
        ("SWEEP_MAX", "max", "3"),
        ("SWEEP_SEED", "seed", "9"),
        ("SWEEP_TEST_LIMIT", "test-limit", "20"),
        ("SWEEP_TIME_LIMIT", "time-limit", "0"),
        ("SWEEP_XGMI_MIN", "xgmi-min", "0"),
        ("SWEEP_XGMI_MAX", "xgmi-max", "-1"),
        ("NUM_CPU_DEVICES", "cpu-devices", "1"),
        ("NUM_GPU_DEVICES", "gpu-devices", "3"),
        ("NUM_CPU_SE", "cpu-workers", "5"),
        ("NUM_GPU_SE", "gpu-workers", "7"),
    ];
    let mut command = Command::new(PROGRAM);
    command.envs(settings.map(|(name, _, value)| (name, value))).env("SWEEP_FILE", replay.path());
    command.envs([
        ("SWEEP_RAND_BYTES", "1"),
        ("CONTINUE_ON_ERROR", "0"),
        ("OUTPUT_TO_CSV", "0"),
        ("GFX_UNROLL", "2"),
    ]);
    command.envs([("NUM_ITERATIONS", "2"), ("SHOW_ITERATIONS", "1")]);
    let run =
        sweep_by(command, "--backend sim --topology mi300x --preset rsweep --json", "").exits(0);
    assert_eq!(
        column(&run.says("GFX_UNROLL has no effect"), "iterations_ms")[0].as_array().unwrap().len(),
        2
    );

    let flags = settings.map(|(_, flag, value)| format!("--{flag} {value}")).join(" ");
    let expected = rounds(&format!("--preset rsweep --rand-bytes {flags}"));
    assert_eq!(replayed(replay.as_ref()), expected);
    let all = expected.concat();
    assert!(
        expected.len() == 20
            && all.contains("C0->F2 5 ")
            && all.contains("G1->F0 7 ")
            && !all.contains("G3")
            && !all.contains("C1")
    );
}

#[test]
fn settings_that_contradict_each_other_are_refused() {
    let cases = [
        ("--min 5 --max 2", "above --max"),
        ("--xgmi-min 2 --xgmi-max 1", "above --xgmi-max"),
        ("--exe CI", "a NIC"),
        ("--src CX", "unknown memory 'X'"),
        ("--gpus 8", "names GPU 8"),
        ("--gpu-devices 9", "there are 8"),
        ("--fault hang:8", "names GPU 8"),
        ("--bytes 0", "at least 4"),
    ];
    for (options, cause) in cases {
        sweep(&format!("{SIMULATED} {options}"), "").exits(2).says(cause);
    }
}

#[test]
fn p2p_is_a_matrix_of_each_pair_alone() {
    let run = sweep("--backend sim --topology mi250x --preset p2p --gpus 0-2 --cpu-devices 0", "")
        .exits(0);
    let cells: Vec<Vec<&str>> =
        run.stdout.lines().map(|line| line.split_whitespace().collect()).collect();
    assert_eq!(cells[1], ["GB/s", "to", "G0", "G1", "G2"]);
    assert_eq!(cells[2], ["from", "G0", "600.0", "150.0", "37.5"]);

    let two = "--topology mi300x --preset p2p --gpus 1 --cpu-devices 1";
    assert_eq!(list(two), ["(C0->C0->C0)", "(C0->G1->G1)", "(G1->G1->C0)", "(G1->G1->G1)"]);
    let pulls = rounds("--preset p2p --gpus 0-1 --cpu-devices 0 --both-ways --dma --remote-read");
    assert_eq!(pulls[1], "-2 (G0->D1->G1 1 64M) (G1->D0->G0 1 64M)");
}

#[test]
fn a2a_runs_all_direct_pairs_at_once() {
    assert_eq!(column(&sweep(&format!("{SIMULATED} --preset a2a"), "").exits(0), "round"), [0; 56]);
    assert_eq!(list("--topology mi250x --preset a2a").len(), 24);
    assert_eq!(list("--topology mi250x --preset a2a --all-pairs").len(), 56);
}
