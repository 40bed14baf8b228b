//! Each launch line of the README and the users' page, typed as printed, gives its ranks the cores
//! that a reader would expect. The nodes are simulated MI250X nodes with 64 cores.

use std::os::unix::fs::PermissionsExt;

use topobind_node::idset::IdSet;
use topobind_testkit::manual::{blocks, transcript};
use topobind_testkit::sysfs;

use crate::cluster::{Setup, Task};
use crate::common;

const WHOLE_NODE: &str = "salloc -Q --exclusive --gpus-per-node=8";
const ON_NODE: &str = "srun -Q --exclusive -n1 -c64 --gpus=8";

/// What tells a recipe from the others, where its text says to type it, its ranks, and their cores.
const EXPECTED: [(&str, &str, usize, usize); 13] = [
    ("mpirun -n 8", ON_NODE, 8, 8),
    ("torchrun --nproc", ON_NODE, 8, 8),
    ("-n4 -c16 --gpus-per-task=2", "", 4, 16),
    ("-n1 -c16", "", 1, 16),
    ("job.sh", "", 2, 32),
    ("--gpus=8 srun -n8", "", 8, 8),
    ("grid=2x4", "", 8, 16),
    ("--ntasks-per-node=8", "", 32, 8),
    ("for=jax", "", 2, 32),
    ("srun -n8 topobind exec", "", 8, 8),
    ("-n2 -c8", "", 2, 8),
    ("srun -n32", WHOLE_NODE, 32, 2),
    ("-n2 -c32", "", 2, 32),
];

fn recipes(page: &str) -> Vec<String> {
    let page = common::source(page);
    let script =
        |block: String| Vec::from_iter(transcript(&block).into_iter().map(|it| it.0)).join("\n");
    let plain = blocks(&page, "sh").concat().replace("\\\n", " ");
    let all =
        blocks(&page, "console").into_iter().map(script).chain(plain.lines().map(str::to_owned));
    // Other tests run these.
    let all = all
        .filter(|text| !["srun -n8 topobind show", "apptainer"].iter().any(|it| text.contains(it)));
    all.filter(|text| ["srun ", "mpirun ", "torchrun "].iter().any(|it| text.contains(it)))
        .collect()
}

#[test]
fn each_rank_of_each_recipe_gets_its_share_of_the_cores() {
    if !common::root_or_skip() {
        return;
    }
    let root = tempfile::tempdir().unwrap();
    sysfs::mi250x(root.path(), 1);
    let cluster = Setup::plugin("").sysroot(root.path()).nodes(4).start();
    // Whatever a recipe runs as its rank, that first notes what it has.
    let dir = cluster.dir().display();
    std::fs::create_dir(cluster.dir().join("bin")).unwrap();
    for name in ["app", "solver", "bin/python", "bin/sh", "bin/true", "bin/printenv"] {
        let program = cluster.write(name, &format!("#!/bin/bash\nexec {dir}/probe >>{dir}/seen\n"));
        std::fs::set_permissions(program, std::fs::Permissions::from_mode(0o755)).unwrap();
    }
    let mpirun = "OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_ras=^slurm \
                  OMPI_MCA_rmaps_base_oversubscribe=1 OMPI_MCA_plm=isolated OMPI_MCA_oob_tcp_if_include=lo \
                  HWLOC_SYNTHETIC=pu:64";
    let setting = format!("export {mpirun} PATH={dir}/bin:$PATH:{}", *crate::PROGRAMS);

    let mut unused = Vec::from(EXPECTED);
    for recipe in ["README.md", "docs/users.md"].map(recipes).concat() {
        let expected = EXPECTED.into_iter().find(|(mark, ..)| recipe.contains(mark));
        let (mark, place, ranks, cores) =
            expected.unwrap_or_else(|| panic!("what should {recipe} give?"));
        unused.retain(|it| it.0 != mark);
        cluster.write("recipe", &recipe);
        cluster.await_idle();
        let run = cluster.sh(&format!("{setting}; : >seen; {place} bash recipe >&2; cat seen"));
        let tasks = Task::all(&run);
        let counts = Vec::from_iter(tasks.iter().map(|task| task.cpus.len()));
        assert_eq!(counts, vec![cores; ranks], "{recipe}\n{}", run.stderr);
        let first = tasks.iter().filter(|task| task.var("SLURM_NODEID") == Some("0"));
        let all = first.clone().fold(IdSet::new(), |all, task| all.union(&task.cpus));
        assert_eq!(all.len(), first.count() * cores, "ranks share cores under {recipe}");
    }
    assert_eq!(unused, []);
}
