//! The degrees of a training job, `for=torchrun` and `omp=threads` within one node.

use serde_json::Value;

use crate::common::{Run, topobind};

fn plan(options: &str) -> Run {
    topobind(["plan", "--json"].into_iter().chain(options.split(' ')))
}

fn column(run: Run, name: &str) -> String {
    let tasks = run.exits(0).json()["tasks"].take();
    let value = |task: &Value| task["env"][name].as_str().unwrap_or("-").to_owned();
    Vec::from_iter(tasks.as_array().unwrap().iter().map(value)).join(" ")
}

/// The pairs of a DGX-1 that have two NVLinks.
const DOUBLE: [&str; 8] = ["03", "04", "12", "15", "23", "47", "56", "67"];

#[test]
fn each_tensor_group_gets_the_best_links_with_or_without_torchrun() {
    for (options, name) in [
        ("-n8 --bind topo:for=torch:tp=2", "TOPOBIND_GPUS"),
        ("-n1 --bind topo:for=torchrun:tp=2", "CUDA_VISIBLE_DEVICES"),
    ] {
        let gpus = column(plan(&format!("--topology dgx1 {options}")), name);
        let gpus = Vec::from_iter(gpus.split([' ', ',']));
        assert_eq!(gpus.len(), 8);
        for pair in gpus.chunks(2) {
            let pair = format!("{}{}", pair[0].min(pair[1]), pair[0].max(pair[1]));
            assert!(DOUBLE.contains(&pair.as_str()), "{options}: {gpus:?}");
        }
    }
}

#[test]
fn degrees_that_do_not_fit_are_refused_in_one_line() {
    for (options, cause) in [
        ("-n8 --bind topo:tp=3", "tp=3 needs a multiple of 3 ranks, but the job has 8"),
        ("-n8 --bind topo:tp=2:cp=2:pp=4:ep=2", "tp=2:cp=2:pp=4 needs a multiple of 16 ranks"),
        ("-n8 --bind topo:tp=2:ep=8", "tp=2:ep=8 needs a multiple of 16 ranks"),
        (
            "-n1 --bind topo:for=torchrun:pp=3",
            "pp=3 needs a multiple of 3 ranks, but the job has 8",
        ),
        ("-n8 --bind topo:tp=16777216:cp=16777216:pp=16777216", "but the job has 8"),
        ("-n8 --bind topo:tp=0", "(values: 1 to 16777216)"),
        ("-n8 --bind topo:tp=2:grid=2x4", "do not go with grid="),
        ("-n8 --bind topo:tp=2:traffic=1x2", "four numbers, for pp, dp, cp and tp"),
    ] {
        let run = plan(&format!("--topology dgx-h100 {options}")).exits(2).says(cause);
        assert_eq!(run.stderr.lines().count(), 1, "{options}");
    }
    // Context and expert groups share their ranks, so their degrees do not multiply.
    plan("--topology dgx-h100 -n8 --bind topo:tp=2:cp=4:ep=4").exits(0);
}

#[test]
fn a_tensor_group_that_fits_no_node_or_domain_is_said_once() {
    for (options, words) in [
        ("dgx-h100 --map (vector,(0,4,8)) --bind topo:tp=8", None),
        ("dgx-h100 --map (vector,(0,4,8)) --bind topo:tp=16", Some("a node has 8 of the ranks")),
        ("dgx-h100 --map (vector,(0,1,8),(1,1,6),(2,1,2)) --bind topo:tp=4", Some("span nodes")),
        ("dgx-h100 --map (vector,(0,2,1),(0,2,1)) --bind topo:tp=2", Some("not consecutive")),
        ("dgx-h100 --map (vector,(0,2,1)) --bind topo:for=torchrun:tp=16", Some("span nodes")),
        ("gb200-4 --map (vector,(0,2,4)) --bind topo:tp=8", Some("share an NVLink domain")),
        ("dgx1 -n2 --gpus 0,5 --bind topo:tp=2", Some("only 1 of its 2 GPUs are linked")),
        ("dgx1 -n8 --bind topo:tp=8", None),
    ] {
        let run = plan(&format!("--topology {options}")).exits(0).says(words.unwrap_or_default());
        assert_eq!(run.stderr.matches("tensor group").count(), words.iter().count(), "{run:?}");
    }
}

#[test]
fn nodes_are_numbered_by_their_lowest_ranks() {
    let job = "--topology gh200-4 --map (vector,(2,1,1),(0,1,2),(1,2,1)) --bind topo:for=torch";
    assert_eq!(column(plan(job), "NODE_RANK"), "0 1 1 2 0");
}

#[test]
fn threads_count_cores_and_torchruns_workers_share_them() {
    for (keys, cores, threads) in [
        ("-n2 --bind topo:cores=3", "3 3", "- -"),
        ("-n2 --bind topo:cores=3:omp=threads", "3 3", "3 3"),
        ("-n1 --bind topo:for=torchrun:omp=threads", "112", "14"),
    ] {
        let run = || plan(&format!("--topology dgx-h100 {keys}"));
        assert_eq!(
            [column(run(), "TOPOBIND_CORES"), column(run(), "OMP_NUM_THREADS")],
            [cores, threads]
        );
        assert!(!run().stdout.contains("OMP_P"));
    }
}
