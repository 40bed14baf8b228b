//! Real Apptainer and Podman, with an image that is made of this machine's shell and C library.

use std::process::Command;

use topobind_testkit::manual::blocks;

use crate::cluster::{Cluster, Setup, plugin_line};
use crate::common::{self, Run};
use crate::{PROGRAMS, results, with_python};

/// The block of the manual's page on training that has these words.
pub fn recipe(words: &str) -> String {
    let blocks = blocks(&common::source("docs/training.md"), "sh");
    let block = blocks.into_iter().find(|block| block.contains(words)).unwrap();
    Vec::from_iter(block.lines().filter(|line| !line.starts_with('#'))).join("\n")
}

/// Makes `root`, with a shell and the command. Its `python` is the host's, which must be mounted.
fn make_root(cluster: &Cluster) {
    let script = r#"mkdir -p root/{bin,etc}; touch root/etc/{passwd,group}
        libraries=$(ldd /bin/bash $(command -v topobind) | grep -o '\s/lib[^ ]*' | sort -u)
        libc=$(grep -m1 'libc\.so' <<<"$libraries")
        cp -L --parents /bin/bash /usr/bin/env $libraries $(dirname $libc)/lib{m,dl,pthread,rt,util,resolv}.so.? root
        cp $(command -v topobind) root/bin; ln -s bash root/bin/sh; echo 'hosts: files' >root/etc/nsswitch.conf"#;
    cluster
        .sh(&format!("set -e; unset LD_PRELOAD; {script}; ln -s {}/python root/bin", *PROGRAMS))
        .exits(0);
}

/// Builds `model.sif`, and gives the commands after which a shell can run it.
pub fn with_apptainer(cluster: &Cluster) -> String {
    let prefix =
        Run::of(&mut Command::new(common::source("scripts/install-apptainer")), "").exits(0).stdout;
    make_root(cluster);
    // Root may lack a capability that Apptainer would hand on. The rest keeps the libraries off any cloud.
    let offline = Vec::from_iter(
        crate::OFFLINE.split_whitespace().skip(2).map(|it| format!("APPTAINERENV_{it}")),
    );
    let setting = format!(
        "export PATH={}:$PATH APPTAINER_NO_PRIVS=1 APPTAINER_BIND={},$PWD APPTAINER_CWD=$PWD {}",
        prefix.trim(),
        PROGRAMS.trim_end_matches("/bin"),
        offline.join(" ")
    );
    cluster
        .sh(&format!(
            "{setting}; APPTAINER_BIND= apptainer build --mksquashfs-args=-noD model.sif root"
        ))
        .exits(0);
    setting
}

const STEP: &str = "srun -Q --exclusive -n2 -c32 --gpus-per-task=4";
const REPORT: &str = "sh -c 'echo result ${RANK--} ${ROCR_VISIBLE_DEVICES--}'";

#[test]
fn a_clean_container_has_the_variables_and_whatever_the_user_sets_wins() {
    if !common::root_or_skip() {
        return;
    }
    let cluster = Setup::plugin("topology=mi250x").start();
    let setting = with_apptainer(&cluster);
    cluster.write("wrapper", "export ROCR_VISIBLE_DEVICES=7; exec \"$@\"");
    cluster
        .sh("printf '#!/bin/sh\\necho export ROCR_VISIBLE_DEVICES=7' >prolog; chmod +x prolog")
        .exits(0);
    let topo = "topo:for=torch:gpus=4:view=own:mem=keep";
    let (ours, theirs) = (["0 2,3,4,5", "1 0,1,6,7"], ["0 7", "1 7"]);
    for (start, expected) in [
        (format!("{STEP} --gpu-bind={topo} apptainer exec"), ours),
        (format!("{STEP} --gpu-bind={topo} apptainer exec --cleanenv"), ours),
        (format!("{STEP} --gpu-bind={topo} singularity exec --containall"), ours),
        (
            format!(
                "{STEP} --gpu-bind=none topobind exec --topology mi250x --bind {topo} apptainer exec -C"
            ),
            ours,
        ),
        (format!("{STEP} --gpu-bind={topo} sh wrapper apptainer exec"), theirs),
        (format!("{STEP} --gpu-bind={topo} --task-prolog=$PWD/prolog apptainer exec"), theirs),
        (
            format!("{STEP} --gpu-bind={topo} apptainer exec -C --env ROCR_VISIBLE_DEVICES=7"),
            theirs,
        ),
        (
            format!(
                "APPTAINERENV_ROCR_VISIBLE_DEVICES=7 {STEP} --gpu-bind={topo} apptainer exec -C"
            ),
            theirs,
        ),
    ] {
        let run = cluster.sh(&format!("{setting}; {start} model.sif {REPORT}"));
        assert!(start.contains("--env") || !run.stderr.contains("ENV_"), "{start}: {}", run.stderr);
        assert_eq!(results(run), expected, "{start}");
    }

    // A job that cannot be placed must still start.
    cluster.set_plugstack(&plugin_line("topology=/nowhere"));
    let run = cluster
        .sh(&format!("{setting}; {STEP} --gpu-bind={topo} apptainer exec -C model.sif {REPORT}"));
    assert_eq!(results(run), ["0 0,1,2,3", "1 4,5,6,7"]);
}

#[test]
fn show_says_what_a_container_has_lost_and_the_manuals_line_for_a_wrapper_mends_it() {
    if !common::root_or_skip() {
        return;
    }
    let cluster = Setup::plugin("topology=mi250x").start();
    let setting = with_apptainer(&cluster);
    let line = recipe("APPTAINERENV_$name");
    cluster.write("mend", line.lines().next().unwrap());
    cluster.write("wrapper", "exec \"$@\"");
    cluster.write("mended", ". ./mend; exec \"$@\"");
    let step = "srun -Q --exclusive -n2 -c32 --gpus=2 --gpu-bind=topo:for=torch:mem=keep";
    for (start, words) in [
        ("apptainer exec --containall -B /dev", None),
        ("apptainer exec --containall", Some("shares no /dev/shm")),
        (
            "bash wrapper apptainer exec --containall",
            Some("no list of GPUs and no rank has reached"),
        ),
        ("apptainer exec --cleanenv", None),
        ("bash wrapper apptainer exec --cleanenv", Some("pass in the variables")),
        ("sh mended apptainer exec --cleanenv", None),
    ] {
        let run = cluster.sh(&format!(
            "{setting}; {step} {start} model.sif topobind show --topology mi250x --wait 100"
        ));
        // Its CPUs are not at issue: the stand-in for a large node's stays outside.
        let has_lost = |line: &&str| match words {
            Some(words) => line.contains(words),
            None => line.contains("pass in the variables") || line.contains("/dev/shm"),
        };
        assert_eq!(run.stdout.lines().count(), 2, "{run:?}");
        assert_eq!(
            run.stdout.lines().filter(has_lost).count(),
            2 * words.iter().count(),
            "{start}: {run:?}"
        );
        assert!(
            !run.stdout.contains("wrapper") && !run.stderr.contains("ranks 1 were not"),
            "{start}: {run:?}"
        );
    }
}

#[test]
fn jax_finds_its_job_in_a_clean_container() {
    if !common::root_or_skip() {
        return;
    }
    let cluster = Setup::plugin("topology=mi250x").start();
    let setting = with_apptainer(&cluster);
    // The cluster's own names are resolved by a library that stays outside.
    let hosts = "echo 127.0.0.1 localhost n1 $(uname -n) >hosts";
    let step = format!(
        "{STEP} --gpu-bind=topo:for=jax apptainer exec --containall -B hosts:/etc/hosts model.sif"
    );
    let run = with_python(&cluster, &format!("{setting}; {hosts}; {step} python with_jax.py"));
    assert_eq!(results(run), ["0 of 2: 0,1,2,3", "1 of 2: 4,5,6,7"]);
}

#[test]
fn the_manuals_line_for_podman_passes_the_variables() {
    if !common::root_or_skip() {
        return;
    }
    let cluster = Setup::plugin("topology=mi250x").start();
    make_root(&cluster);
    // Podman keeps all that it makes in the cluster's directory, and makes no cgroup and no network.
    let dir = cluster.dir().display();
    let engine = format!(
        "runtime='crun'\ncgroup_manager='cgroupfs'\nevents_logger='none'\ntmp_dir='{dir}/podman'"
    );
    cluster.write(
        "containers.conf",
        &format!("[containers]\ncgroups='disabled'\ndefault_ulimits=[]\n[engine]\n{engine}"),
    );
    cluster.write(
        "storage.conf",
        &format!("[storage]\ndriver='vfs'\ngraphroot='{dir}/images'\nrunroot='{dir}/run'"),
    );
    cluster.write("root/bin/fake", "#!/bin/sh\necho result $RANK of $WORLD_SIZE");
    // crun refuses a machine that has both versions of cgroups.
    let podman = "#!/bin/sh\nunset LD_PRELOAD\nexec unshare --mount sh -c 'umount -q /sys/fs/cgroup/unified; exec /usr/bin/podman \"$@\"' - \"$@\"";
    cluster.write("podman.sh", podman);
    cluster.write("recipe", &recipe("podman run"));
    let run = cluster.sh(
        "set -e; install -D podman.sh bin/podman; rm root/bin/python; install root/bin/fake root/bin/python
         export PATH=$PWD/bin:$PATH CONTAINERS_CONF=$PWD/containers.conf CONTAINERS_STORAGE_CONF=$PWD/storage.conf
         tar -C root -c . | podman import -q - model
         salloc -Q -n2 -c8 --gpus=2 bash recipe",
    );
    assert_eq!(results(run), ["0 of 2", "1 of 2"]);
}
