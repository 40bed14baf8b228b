//! A look at few GPUs ends no finding that it cannot judge.

use crate::machines::Nvidia;
use crate::support::{Node, outcome};

#[test]
fn a_slow_link_fails_also_where_nothing_is_left_to_compare_it_with() {
    for (fault, gpus) in [("slow:0-1:0.3", "0,1"), ("slow:2:0.3", "2")] {
        let node = Node::new();
        node.sim(&format!("mi250x --fault {fault}")).exits(1);
        node.sim(&format!("mi250x --fault {fault} --gpus {gpus}")).exits(1);
        node.status("--state state").exits(1);
        assert_eq!(outcome(&node.sim(&format!("mi250x --gpus {gpus}"))), "pass");
        node.sim("mi250x").exits(0);
        node.status("--state state").exits(0);
    }
}

#[test]
fn lost_nvlinks_stay_on_record_while_a_job_of_one_gpu_runs() {
    let node = Nvidia::dgx_h100();
    node.nvml.set(2, "links_down", 12);
    assert_eq!(outcome(&node.check("")), "fail link[2]");
    node.check("--gpus 2").exits(0);
    node.node.status("--state state").exits(1);
}

#[test]
fn one_gpu_with_all_its_links_shows_what_the_others_have_lost() {
    let node = Nvidia::dgx_h100();
    (1..8).for_each(|gpu| _ = node.nvml.set(gpu, "links_down", 17));
    let found = outcome(&node.check(""));
    assert!(found.starts_with("fail link[1]") && found.ends_with("link[7]"), "{found}");
}

#[test]
fn checks_that_cannot_tell_which_gpus_to_test_become_a_finding() {
    let node = Nvidia::dgx1(&[]);
    node.check("").exits(0);
    for code in [0, 0, 3] {
        node.check("--job 1 --gres 9").exits(3);
        node.node.status("--state state").exits(code);
    }
    node.check("").exits(0);
    node.node.status("--state state").exits(0);
}
