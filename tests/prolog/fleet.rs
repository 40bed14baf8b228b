//! `srun` fans the check out, and `compare` reads the one stream that comes back.

use crate::cluster::Setup;
use crate::drill::{Drill, LINK_0_1};

#[test]
fn compare_names_the_odd_node_of_a_cluster() {
    let drill = Drill::of(Setup::plugin("").nodes(3));
    drill.configure("prolog=off");
    drill.cluster.sh("touch faults.n1 faults.n3; echo slow:0-1:0.4 >faults.n2").exits(0);
    // All nodes write at the same moment, so that srun mixes their lines.
    drill.script(
        "task",
        "./check check --json --backend sim --topology mi250x --deadline 60 --faults faults.$SLURMD_NODENAME >$SLURM_JOB_ID.$SLURM_PROCID
         touch done.$SLURM_JOB_ID.$SLURM_PROCID
         until [ $(ls done.$SLURM_JOB_ID.* | wc -l) = 3 ]; do sleep 0.01; done
         while read -r line; do printf '%s\\n' \"$line\"; sleep 0.001; done <$SLURM_JOB_ID.$SLURM_PROCID",
    );
    for option in ["", "--label"] {
        let run = drill.cluster.sh(&format!(
            "srun -N3 --ntasks-per-node=1 --gpus-per-node=8 {option} ./task | topobind compare -"
        ));
        let expected = format!(
            "n2: its own check: fail: simulated: {LINK_0_1} 60 GB/s, expected 150\n\
             n2: {LINK_0_1} 60 GB/s, like nodes 150\n\
             simulated: nodes that stand out: 1 of 3\n"
        );
        assert_eq!(run.exits(1).stdout, expected);
    }
}
