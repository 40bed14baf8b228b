//! `cpus=near`.

use proptest::prelude::*;
use topobind::gpu_bind::Plan;
use topobind_node::idset::IdSet;

use crate::machines::{
    Dice, blocks, builtin, cpus, dice, digits, plan, random_machine, random_masks, unbound, wired,
};

pub fn masks(plan: &Plan) -> Vec<String> {
    plan.tasks.iter().map(|task| task.cpus.to_string()).collect()
}

pub fn union<'a>(masks: impl IntoIterator<Item = &'a IdSet>) -> IdSet {
    masks.into_iter().flat_map(IdSet::iter).collect()
}

#[test]
fn unbound_tasks_each_get_a_card_and_its_cpus() {
    let node = builtin("mi250x");
    let one_thread = plan(&node, "topo:gpus=2:cpus=near", vec![cpus("0-63"); 4]);
    assert_eq!(digits(&one_thread), "01 23 45 67");
    assert_eq!(masks(&one_thread), ["48-63", "16-31", "0-15", "32-47"]);
    let both_threads = plan(&node, "topo:gpus=2:cpus=near", vec![cpus("0-127"); 4]);
    assert_eq!(
        masks(&both_threads),
        ["48-63,112-127", "16-31,80-95", "0-15,64-79", "32-47,96-111"]
    );
}

/// The cores of LUMI's published `mask_cpu` list, where the first of each L3 cache is held back.
#[test]
fn each_gpu_gets_the_seven_cores_of_lumis_masks() {
    let usable: IdSet = (0..64).filter(|cpu| cpu % 8 > 0).collect();
    let published =
        "fe000000000000,fe00000000000000,fe0000,fe000000,fe,fe00,fe00000000,fe0000000000";
    let published: Vec<IdSet> =
        published.split(',').map(|mask| IdSet::from_mask(mask).unwrap()).collect();
    for task in plan(&builtin("mi250x"), "topo:cpus=near", vec![usable; 8]).tasks {
        assert_eq!(task.cpus, published[task.gpus[0].0]);
    }
}

#[test]
fn a_cores_threads_stay_together() {
    let node = builtin("mi250x");
    let whole = |mask: &IdSet| mask.iter().all(|cpu| mask.contains(cpu ^ 64));
    for tasks in [3, 5, 7, 24, 64] {
        let plan = plan(&node, "topo:cpus=near", vec![cpus("0-127"); tasks]);
        assert!(plan.tasks.iter().all(|task| whole(&task.cpus)), "{:?}", masks(&plan));
    }
    // Slurm gave one task the first threads of some cores, and another the second.
    let plan = plan(&node, "topo:cpus=near", vec![cpus("0-3"), cpus("64-67")]);
    assert!(plan.tasks.iter().all(|task| whole(&task.cpus) && task.cpus.len() == 4));
}

#[test]
fn tasks_that_want_the_same_cpus_share_the_near_ones() {
    let node = builtin("mi250x");
    let step = topobind::gpu_bind::Step::with_gpus(&node, crate::machines::indices(&[4]));
    let step = crate::machines::with_tasks(step, vec![cpus("0-15"); 2]);
    let plan = crate::machines::plan_step(&node, "topo:cpus=near", &step);
    assert_eq!(masks(&plan), ["0-3,8-11", "4-7,12-15"]);
}

#[test]
fn masks_stay_where_nothing_can_be_dealt() {
    let node = builtin("mi250x");
    assert_eq!(masks(&plan(&node, "topo:cpus=near", unbound(2))), ["", ""]);
    assert_eq!(masks(&plan(&node, "topo:cpus=near", vec![cpus("0-1"); 3])), ["0-1"; 3]);
    assert_eq!(
        masks(&plan(&wired(2, |_, _| None), "topo:cpus=near", vec![cpus("0-7"); 2])),
        ["0-7"; 2]
    );
    assert_eq!(masks(&plan(&node, "topo:cpus=keep", blocks(2, 1))), ["0", "1"]);
}

proptest! {
    #[test]
    fn the_deal_keeps_the_pool_and_the_counts(seed in dice(), gpus in 1..=6usize, tasks in 1..=4usize) {
        let dice = &mut Dice(seed);
        let (node, old) = (random_machine(dice, gpus), random_masks(dice, tasks));
        let plan = plan(&node, "topo:cpus=near", old.clone());
        let new: Vec<&IdSet> = plan.tasks.iter().map(|task| &task.cpus).collect();
        let (pool, counts) = (union(&old), Vec::from_iter(new.iter().map(|mask| mask.len())));
        let known = old.iter().filter(|mask| !mask.is_empty()).count();
        prop_assert_eq!(&union(new.iter().copied()), &pool);
        if pool.len() < known {
            return Ok(());
        }
        prop_assert_eq!(counts.iter().sum::<usize>(), pool.len());
        let overlapped = old.iter().map(IdSet::len).sum::<usize>() > pool.len();
        for (old, count) in old.iter().zip(&counts) {
            if overlapped && !old.is_empty() {
                prop_assert!((pool.len() / known..=pool.len().div_ceil(known)).contains(count));
            } else {
                prop_assert_eq!(*count, old.len());
            }
        }
    }
}
