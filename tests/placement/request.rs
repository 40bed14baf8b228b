//! The text of a request, and the steps for which no plan can be made.

use proptest::prelude::*;
use topobind::gpu_bind::{self, Cpus, Env, PlanError, Request, Step, View, Weights};

use crate::machines::{builtin, indices, unbound, with_tasks};

#[track_caller]
fn read(text: &str) -> Request {
    text.parse().unwrap()
}

#[test]
fn every_key_is_read_and_written_back() {
    let text = "verbose,topo:gpus=2:view=all:env=hip:cpus=near:weights=link-type";
    let request = read(text);
    assert_eq!(
        (request.gpus, request.view, request.env),
        (Some(2), Some(View::All), Some(Env::Hip))
    );
    assert_eq!((request.cpus, request.weights), (Some(Cpus::Near), Some(Weights::LinkType)));
    assert!(request.verbose);
    assert_eq!(request.to_string(), text);
}

#[test]
fn other_spellings_mean_the_same() {
    for text in ["topo", "none,topo", "topo:", " TOPO\r\n"] {
        assert_eq!(read(text), Request::default(), "{text}");
    }
    for text in
        ["verbose,none,topo:view=all", "topo:verbose:View=ALL", "verbose,topo:view=own:view=all"]
    {
        assert_eq!(read(text).to_string(), "verbose,topo:view=all");
    }
}

#[test]
fn a_users_keys_win_over_the_sites() {
    let mut site = Request::default();
    site.set("view", "all").unwrap();
    site.set("env", "cuda").unwrap();
    assert_eq!(read("topo:view=own:gpus=1").or(&site).to_string(), "topo:gpus=1:view=own:env=cuda");
}

#[test]
fn a_mistake_is_one_line_that_lists_what_is_legal() {
    for (text, message) in [
        (
            "topo:gpu=2",
            r#"unknown key "gpu" in "topo:gpu=2" (keys: gpus, view, env, cpus, weights, verbose, for, cores, mem, nic, omp, grid, traffic, tp, cp, ep, pp)"#,
        ),
        (
            "none,topo:env=ze",
            r#"bad value "ze" for env in "topo:env=ze" (values: auto, rocr, hip, cuda)"#,
        ),
        ("topo:view", r#"no value for view in "topo:view" (values: own, all)"#),
        ("topo:gpus=0", "(values: 1 to 1024)"),
        ("topo:gpus=99999999999999999999", "(values: 1 to 1024)"),
        ("topo:gpus=2,view=all", r#"keys are separated by ":""#),
        ("topo:verbose=1", "write verbose alone"),
        (
            "topology",
            r#"cannot read the binding "topology" (expected [verbose,]topo[:key=value]...)"#,
        ),
        ("topo:a\nb", r#"unknown key "a\nb""#),
        (&format!("topo{}", ":verbose".repeat(128)), "longer than 1024 bytes"),
    ] {
        let error = text.parse::<Request>().unwrap_err().to_string();
        assert!(error.contains(message) && !error.contains('\n'), "{error}");
    }
}

proptest! {
    #[test]
    fn mutated_text_is_refused_or_survives_a_round_trip(at in 0..64usize, cut in 0..4usize, new in "(?s).{0,3}|[:=,]") {
        let mut text = String::from("verbose,none,topo:gpus=2:view=all:env=hip:cpus=near:weights=link-type");
        text.replace_range(at..at + cut, &new);
        match text.parse::<Request>() {
            Ok(request) => prop_assert_eq!(read(&request.to_string()), request),
            Err(error) => prop_assert!(!error.to_string().contains(char::is_control)),
        }
    }
}

#[test]
fn a_step_that_cannot_be_planned_says_why() {
    let node = builtin("mi250x");
    let error = |request: &str, gpus: &[usize], required: &[usize], tasks| {
        let step = Step::with_gpus(&node, indices(gpus)).require(indices(required));
        gpu_bind::plan(&node, &read(request), &with_tasks(step, unbound(tasks))).unwrap_err()
    };
    let too_few = error("topo:gpus=2", &[0, 1, 2, 3, 4], &[], 3);
    assert_eq!(too_few, PlanError::TooFewGpus { tasks: 3, each: 2, available: 5 });
    for (error, message) in [
        (too_few, "6 GPUs are needed on this node (3 x 2 a task), but the step has 5"),
        (error("topo", &[], &[], 1), "there is no GPU to bind the tasks to"),
        (error("topo", &[7, 8], &[], 1), "there is no GPU 8: the node has 8, numbered from 0"),
        (error("topo", &[1, 2, 1], &[], 1), "GPU 1 is among the step's twice"),
        (error("topo", &[0, 1], &[2], 1), "GPU 2 is required, but is not among those available"),
        (
            error("topo:gpus=1", &[0, 1], &[0, 1], 1),
            "2 GPUs are required, but the tasks take only 1",
        ),
        (
            error("topo", &[0], &[], 65_537),
            "65537 tasks on one node are more than the limit of 65536",
        ),
    ] {
        assert_eq!(error.to_string(), message);
    }
}

#[test]
fn counts_that_no_text_can_give_are_errors_too() {
    let (node, mut request) = (builtin("dgx1"), Request::default());
    for gpus in [0, usize::MAX] {
        request.gpus = Some(gpus);
        let error =
            gpu_bind::plan(&node, &request, &with_tasks(Step::whole_node(&node), unbound(3)))
                .unwrap_err();
        assert!(error.to_string().contains("GPU"));
    }
    assert_eq!(gpu_bind::plan(&node, &Request::default(), &Step::default()).unwrap().tasks, []);
}
