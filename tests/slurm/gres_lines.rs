//! Slurm accepts the lines of `topo --format gres` beside the configuration that it has.

use crate::cluster::Setup;

#[test]
fn the_lines_follow_the_nodes_sockets_type_and_autodetection() {
    let write = "topobind topo --topology mi250x --format gres --node n1 | sed \"s|/dev/dri|$PWD/dev/dri|\" >lines; \
                 cat lines >>gres.conf";
    // A socket of Slurm's is an L3 cache, a NUMA node, or half of the processor.
    for (sockets, cores) in [("8", "48-55"), ("4", "48-63"), ("2", "0-63")] {
        let setup = Setup::plugstack("").env("SOCKETS", sockets).env("NODE_GRES", "gpu:mi250x:8");
        let cluster = setup.gres("AutoDetect=nvml").env("PREPARE", write).start();
        cluster.sh(&format!("grep -q 'renderD128 Cores={cores} ' lines")).exits(0);
        assert_eq!(cluster.srun("-Q -n8 --gpus-per-node=mi250x:8").len(), 8);
        assert!(cluster.drained().is_empty());
    }
}

#[test]
fn without_a_line_for_the_node_the_sites_parameters_say_what_a_socket_is() {
    let cluster = Setup::plugstack("").start();
    let script = "echo SlurmdParameters=numa_node_as_socket >other.conf; \
                  SLURM_CONF=other.conf topobind topo --topology mi250x --format gres";
    assert!(cluster.sh(script).exits(0).stdout.contains("renderD128 Cores=48-63 "));
}
