//! What real PMIx clients and real Open MPI learn of where the ranks are.

use topobind_node::idset::IdSet;

use crate::cluster::{self, Cluster, Setup, plugin_line};
use crate::common::{root_or_skip, topobind};
use crate::process_maps::{build, het_step, pmix_or_skip, rows};

const TWO_SOCKETS: &str = "topology=@DIR@/node.json";
const STEP: &str = "srun -Q --mpi=pmix --exclusive -n8 -c8 --gpus=8";
const OPEN_MPI: &str = "env OMPI_MCA_pml=ob1 OMPI_MCA_btl=tcp,self OMPI_MCA_btl_tcp_if_include=lo \
    OMPI_MCA_mpi_yield_when_idle=1 OMPI_MCA_coll=^han 'HWLOC_SYNTHETIC=pack:2 numa:2 l3:2 core:8 pu:1'";

/// Frontier's nodes, but with two sockets: 32 CPUs to a socket, 16 to a NUMA node and 8 to an L3 cache.
fn start(setup: Setup, program: &str, library: &str) -> Option<Cluster> {
    let cluster = setup.start();
    if !pmix_or_skip(&cluster) {
        return None;
    }
    let mut node = topobind(["topo", "--topology", "mi250x", "--json"]).exits(0).json();
    (0..4).for_each(|numa| node["numa"][numa]["socket"] = (numa / 2).into());
    cluster.write("node.json", &node.to_string());
    cluster.set_plugstack(&plugin_line(TWO_SOCKETS));
    build(&cluster, program, library);
    Some(cluster)
}

/// Runs `./mpi_split`, and gives how many ranks share rank 0's socket, NUMA node and cache.
#[track_caller]
fn splits_as_the_masks_imply(cluster: &Cluster, script: &str) -> [usize; 3] {
    let run = cluster.sh(&format!("{OPEN_MPI} {script}")).exits(0);
    let rows = rows(&run);
    let mut sizes = [0; 3];
    for (level, cpus_each) in [32, 16, 8].into_iter().enumerate() {
        let part = |row: &[&str]| {
            let parts: IdSet =
                row[2].parse::<IdSet>().unwrap().iter().map(|cpu| cpu / cpus_each).collect();
            assert_eq!(parts.len(), 1, "{script}: {row:?}");
            (row[1].to_owned(), parts)
        };
        for row in rows.iter().rev() {
            let peers = (0..).zip(&rows).filter(|(_, other)| part(other) == part(row));
            let expected: IdSet = peers.map(|(rank, _)| rank).collect();
            assert_eq!(IdSet::from_mask(row[3 + level]).unwrap(), expected, "{script}: {rows:?}");
            sizes[level] = expected.len();
        }
    }
    sizes
}

#[test]
fn open_mpi_splits_by_the_real_masks_where_stock_slurm_gives_groups_of_one() {
    let Some(cluster) = start(Setup::plugin("").nodes(2), "mpi_split", "ompi-c") else { return };
    let stock = cluster.sh(&format!("{OPEN_MPI} {STEP} -N1 ./mpi_split")).exits(0);
    for (rank, row) in rows(&stock).iter().enumerate() {
        assert_eq!(row[3..], [format!("{:#x}", 1 << rank).as_str(); 3]);
    }

    let check = |script: &str| splits_as_the_masks_imply(&cluster, script);
    assert_eq!(check(&format!("{STEP} -N1 --gpu-bind=topo ./mpi_split")), [4, 2, 1]);
    // Two ranks share each GPU, and so its cache.
    let moved = "salloc -Q -N2 --exclusive --gpus-per-node=8 srun --mpi=pmix -n8 -m cyclic --gpus-per-node=2";
    assert_eq!(check(&format!("{moved} --gpu-bind=topo:cores=3 ./mpi_split"))[2], 2);
    let part =
        |node| format!("-w {node} -n3 -c4 -m block:block --gpus=8 --gpu-bind=topo ./mpi_split");
    assert_eq!(check(&het_step([part("n2"), part("n1")], 6))[0], 3);
}

#[test]
fn an_ordinary_users_ranks_learn_it_too() {
    if root_or_skip()
        && let Some(cluster) = start(Setup::plugin(""), "mpi_split", "ompi-c")
    {
        // The build directory may be closed to other users.
        let library = cluster.dir().join("topobind.so");
        std::fs::copy(cluster::library(), &library).unwrap();
        cluster.set_plugstack(&cluster::line_for(&library, TWO_SOCKETS));
        let script = format!(
            "setpriv --reuid=1 --regid=1 --clear-groups {STEP} --gpu-bind=topo ./mpi_split"
        );
        assert_eq!(splits_as_the_masks_imply(&cluster, &script), [4, 2, 1]);
    }
}

#[test]
fn a_client_reads_every_key_of_its_own_rank_and_of_a_peer() {
    let Some(cluster) = start(Setup::plugin(""), "pmix_locality", "pmix") else { return };
    let run = cluster.sh(&format!("{STEP} --gpu-bind=topo ./pmix_locality")).exits(0);
    let own = rows(&run);
    // From the Frontier user guide: each cache's GPU, and each pair of GPUs' adapter.
    for (rank, gpu) in [4, 5, 2, 3, 6, 7, 0, 1].into_iter().enumerate() {
        let cpus = format!("{}-{}", 8 * rank, 8 * rank + 7);
        let locality =
            format!("SK{}:L3{rank}:L2{cpus}:L1{cpus}:CR{cpus}:HT{cpus}:NM{}", rank / 4, rank / 2);
        assert_eq!(
            own[rank][1..5],
            [format!("hwloc:{cpus}"), locality, (rank % 4).to_string(), gpu.to_string()]
        );
        // A client of PMIx 3, as in Open MPI 4, fails to start if any rank has device distances.
        assert_eq!(own[rank][5], "-");
    }
    let run = cluster.sh(&format!("{STEP} --gpu-bind=topo ./pmix_locality 5")).exits(0);
    assert!(rows(&run).iter().all(|row| row[1..] == own[5][1..]), "{}", run.stdout);
}

#[test]
fn the_site_chooses_the_steps_and_a_pmix_before_4_2_is_left_alone() {
    let Some(cluster) = start(Setup::plugin(""), "pmix_locality", "pmix") else { return };
    let cpuset = |keys: &str, step: &str| {
        cluster.set_plugstack(&plugin_line(&format!("{TWO_SOCKETS} {keys}")));
        let run = cluster.sh(&format!("{step} ./pmix_locality")).exits(0);
        assert_eq!(run.stderr, "");
        rows(&run)[0][1].to_owned()
    };
    let (bound, cpus_only) =
        (format!("{STEP} --gpu-bind=topo"), "srun --mpi=pmix --exclusive -n8 -c8");
    assert_eq!(cpuset("", cpus_only), "-");
    assert_eq!(cpuset("pmix=all", cpus_only), "hwloc:0-7");
    assert_eq!(cpuset("pmix=off", &bound), "-");
    assert_eq!(cpuset("pmix=topo", &bound), "hwloc:0-7");
    drop(cluster);

    let directory = tempfile::tempdir().unwrap();
    let other = directory.path().join("other.so");
    for (release, expected) in [("4.1.3", "-"), ("99.0.0", "hwloc:0-7")] {
        let flags = ["-shared", "-fPIC", &format!("-DRELEASE=\"{release}\"")];
        crate::common::compile("tests/slurm/programs/other_pmix.c", &other, &flags);
        let cluster =
            start(Setup::plugin("").env("PRELOAD", &other), "pmix_locality", "pmix").unwrap();
        let run = cluster.sh(&format!("{bound} ./pmix_locality")).exits(0);
        assert_eq!((rows(&run)[0][1], &*run.stderr), (expected, ""));
        assert_eq!(cluster.log("n1").contains("is older than 4.2"), expected == "-");
    }
}

#[test]
fn two_hundred_steps_in_a_row_all_read_their_place() {
    let Some(cluster) = start(Setup::plugin(""), "pmix_locality", "pmix") else { return };
    let steps = "for _ in $(seq 50); do srun --mpi=pmix -n2 -c8 ./pmix_locality || exit; done";
    for _ in 0..4 {
        let run = cluster
            .sh(&format!("salloc -Q --exclusive --gpus=8 --gpu-bind=topo bash -c '{steps}'"));
        assert_eq!(run.exits(0).stdout.matches(" hwloc:").count(), 100);
    }
    cluster.await_idle();
    assert!(cluster.drained().is_empty());
}
