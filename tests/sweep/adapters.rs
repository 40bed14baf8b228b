//! The `I` and `N` executors, on the simulator. `tests/network` has them on real verbs.

use serde_json::json;

use crate::{column, sweep};

const H100: &str = "--backend sim --topology dgx-h100 --json -";

#[test]
fn an_adapter_is_named_by_its_number_or_by_the_gpu_that_it_is_nearest_to() {
    let config = "1 2 (G0->I0.2->G1)\n1 2 (G0->N0.7->C1)\n1 0 (G3->n->G4)\n1 1 (C1->N->P2)\n1 1 (G0->N5->G6)";
    let run = sweep(H100, config).exits(0).says("I0 is mlx5_0, I1 is mlx5_3");
    assert_eq!(column(&run, "exe"), ["I0.2", "I0.7", "I3.4", "I4.2", "I5.6"]);
    // Three quarters of 400 Gb/s.
    assert_eq!(column(&run, "gbps"), vec![json!(37.5); 5]);
    assert!(!run.stderr.contains("subindex"));
}

#[test]
fn transfers_share_an_adapter_in_each_direction() {
    let run = sweep(H100, "3 1 (G0->I0.1->G1) (G0->I0.2->G2) (G3->I3.0->G0)").exits(0);
    assert_eq!(column(&run, "gbps"), [18.75, 18.75, 37.5]);
}

#[test]
fn a_slow_adapter_and_one_that_corrupts_show_at_either_end() {
    let config = "1 1 (G0->I0.1->G1)\n1 1 (G1->I1.2->G2)\n1 1 (G2->I2.3->G3)";
    let run = sweep(&format!("--fault slow:i1:0.2 {H100}"), config).exits(0);
    assert_eq!(column(&run, "gbps"), [7.5, 7.5, 37.5]);
    let run = sweep(&format!("--fault corrupt:i1 --continue-on-error {H100}"), config).exits(1);
    assert_eq!(column(&run, "status"), ["corrupt", "corrupt", "ok"]);
}

#[test]
fn without_the_adapter_it_says_what_there_is() {
    sweep(H100, "1 1 (G0->I0.8->G1)").exits(1).says("no adapter 8, only mlx5_0, mlx5_3");
    sweep("--backend sim --topology mi250x -", "1 1 (G0->N->G1)").exits(3).says("no RDMA adapter");
}
