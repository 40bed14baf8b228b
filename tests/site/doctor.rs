//! `topobind doctor` on a real cluster's files, each spoilt in one way.

use std::os::unix::fs::PermissionsExt;

use topobind_node::idset::IdSet;

use crate::cluster::{self, Cluster, Setup};
use crate::common::{PROGRAM, Run, root_or_skip};
use crate::nvml::{self, Nvml};
use crate::sysfs;

const LINE: &str = "required @DIR@/prefix/lib/topobind.so topology=mi250x state=@DIR@/prefix/state \
                    prolog=report backend=sim";

const CGROUP: &str = "printf 'ConstrainDevices=yes\\nConstrainRAMSpace=yes\\n' >cgroup.conf
                      sed -i 's|task/affinity|&,task/cgroup|' slurm.conf";

/// A sound installation, with a script `restore` that makes it so again.
fn site(setup: Setup) -> Cluster {
    let cluster = setup.conf("PrologFlags=Alloc").start();
    let line = LINE.replace("@DIR@", "$PWD");
    let restore = format!(
        r#"umask 022; rm -rf prefix; mkdir -p prefix/{{bin,lib,state}}
        cp {} prefix/lib/topobind.so; printf '#!/bin/sh\nTOPOBIND_SYSLOG=off exec {PROGRAM} "$@"\n' >prefix/bin/topobind
        chmod 755 prefix/*/topobind*
        [ -e slurm.good ] || cp slurm.conf slurm.good; cp slurm.good slurm.conf
        echo "{line}" >plugstack.conf
        for minor in {{128..135}}; do echo Name=gpu File=/dev/dri/renderD$minor; done >gres.conf
        key() {{ sed -i "1s|$| $*|" plugstack.conf; }}"#,
        cluster::library().display()
    );
    cluster.write("restore", &restore);
    cluster
}

/// The findings after `harm` that are not ok, as `SEVERITY TOPIC: MESSAGE -> FIX`. That the check is
/// simulated is left out.
fn findings(cluster: &Cluster, harm: &str) -> Vec<String> {
    let run =
        cluster.sh(&format!(". ./restore; {harm}; topobind doctor --node n1 --json $options"));
    let report = run.json();
    let all = report["findings"].as_array().unwrap().iter();
    let line = |finding: &serde_json::Value| {
        let [severity, topic, message, fix] =
            ["severity", "topic", "message", "fix"].map(|key| finding[key].as_str().unwrap());
        format!("{severity} {topic}: {message} -> {fix}")
    };
    let found = all.filter(|finding| finding["severity"] != "ok").map(line);
    let found: Vec<String> = found.filter(|line| !line.contains("check is simulated")).collect();
    let sound = !found.iter().any(|line| line.starts_with("error"));
    assert_eq!(
        (run.code, &report["ok"]),
        (Some(i32::from(!sound)), &sound.into()),
        "{harm}: {found:?}"
    );
    found
}

#[track_caller]
fn assert_finds(cluster: &Cluster, cases: &[(&str, &str, &str)]) {
    for (harm, start, text) in cases {
        let found = findings(cluster, harm);
        assert!(
            found.iter().any(|line| line.starts_with(start) && line.contains(text)),
            "{harm}: {found:#?}"
        );
    }
}

/// Puts the line in force, and asserts that a job on half of the node is bound and checked.
#[track_caller]
fn assert_binds_and_checks(cluster: &Cluster) {
    cluster.sh("[ ! -e new.conf ] || mv new.conf plugstack.conf").exits(0);
    let known = cluster.log("n1").len();
    let tasks = cluster.srun("-n2 --gpus=4 --gpu-bind=topo");
    assert!(tasks.iter().all(|task| task.var("TOPOBIND_PCI").unwrap().split(',').count() == 2));
    let held: IdSet = tasks[0].var("SLURM_STEP_GPUS").unwrap().parse().unwrap();
    let log = cluster.log("n1").split_off(known);
    assert!(log.contains(&format!("verified on GPU {held}\n")), "{log}");
    // The epilog loads the library too, and `restore` takes it away for a moment.
    cluster.await_idle();
}

/// The tests of the prolog do the same for the settings that slurmd reads only as it starts.
#[test]
fn a_sound_installation_has_no_finding_and_works() {
    let cluster = site(Setup::plugin(""));
    for change in [
        "true",
        "mkdir -p stack.d; mv plugstack.conf stack.d/last.conf; echo 'include stack.d/*.conf' >plugstack.conf",
        "mv plugstack.conf new.conf; options='--plugstack new.conf'",
        "key deadline=60",
    ] {
        assert_eq!(findings(&cluster, change), [""; 0], "{change}");
        assert_binds_and_checks(&cluster);
    }
    let text = cluster.sh(". ./restore; key prolog=off; topobind doctor --node n1").exits(0).stdout;
    assert!(
        text.lines().count() >= 6 && text.lines().all(|line| line.starts_with("ok ")),
        "{text}"
    );
}

#[test]
fn a_bad_or_misplaced_line_is_found() {
    assert_finds(
        &site(Setup::plugstack("")),
        &[
            ("rm plugstack.conf", "error plugstack", "does not load topobind"),
            (
                "sed -i s/required/require/ plugstack.conf",
                "error plugstack",
                "plugstack.conf:1: Slurm cannot read",
            ),
            ("sed -i 's/$/\\r/' plugstack.conf", "error plugstack", "CRLF"),
            ("key prometheus=/nowhere/x.prom", "error prolog", "no metrics are written"),
            ("key veiw=all", "error plugstack", "unknown key \"veiw\""),
            ("rm prefix/lib/*", "error plugstack", "stops slurmd and every srun"),
            ("sed -i p plugstack.conf", "error plugstack", "a second time"),
            (
                "echo optional /pyxis.so >>plugstack.conf",
                "warning plugstack",
                "pyxis.so comes after topobind",
            ),
            (
                "key prolog=drain; sed -i s/required/optional/ plugstack.conf",
                "error plugstack",
                "write required",
            ),
            (
                "echo include plugstack.conf >new.conf; echo include new.conf >plugstack.conf",
                "error plugstack",
                "cycle",
            ),
            ("truncate -s 0 prefix/lib/*", "error release", "does not load the plugin"),
        ],
    );
}

#[test]
fn missing_and_unsafe_files_are_found() {
    let cluster = site(Setup::plugstack(""));
    assert_finds(
        &cluster,
        &[
            ("key program=$PWD/absent", "error program", "cannot run"),
            ("key program=/bin/false", "error program", "is not topobind"),
            ("chmod g+w prefix/bin", "error program", "chmod go-w"),
            ("chmod o+w prefix/lib/*", "error plugstack", "chmod go-w"),
            ("chmod 600 prefix/lib/*", "error plugstack", "users cannot read"),
            ("rmdir prefix/state", "warning state", "install -d"),
            ("chmod 1777 prefix/state", "error state", "others can write"),
            ("key topology=$PWD/absent.xml", "error topology", "absent.xml"),
        ],
    );
    findings(
        &cluster,
        "echo 'touch $0.ran' >>prefix/bin/topobind; sed -i 2d prefix/bin/topobind; chmod 777 prefix/bin/*",
    );
    assert!(
        !cluster.dir().join("prefix/bin/topobind.ran").exists(),
        "a file that anyone can write was run"
    );
    if root_or_skip() {
        assert_finds(
            &cluster,
            &[("chown 1 prefix/bin/topobind", "error program", "belongs to user 1")],
        );
    }
}

#[test]
fn gres_files_that_disagree_with_the_node_are_found() {
    assert_finds(
        &site(Setup::plugstack("")),
        &[
            (
                "sort -ro gres.conf gres.conf",
                "error gres",
                "GPU 0 is /dev/dri/renderD135, which the runtime calls 7",
            ),
            (
                "sed -i s/135/136/ gres.conf",
                "error gres",
                "renderD136, which is the device of no GPU",
            ),
            ("sed -i s/gpu:8/gpu:9/ slurm.conf", "error gres", "9 GPUs, and the topology has 8"),
            ("sed -i 2,8d gres.conf", "error gres", "Gres= gives 8 GPUs and gres.conf names 1"),
            ("sed -i 's/$/ Cores=60-67/' gres.conf", "error gres", "goes beyond the 8 sockets"),
            ("sed -i /GresTypes/d slurm.conf", "error gres", "GresTypes lacks gpu"),
            ("echo 'Include more/*' >>gres.conf", "error gres", "reads no file for Include"),
            ("echo AutoDetect=nvml >gres.conf", "error gres", "this Slurm has no gpu_nvml.so"),
            ("echo AutoDetect=full >gres.conf", "warning gres", "may not be the runtime's"),
            (
                &format!("{CGROUP}; echo AutoDetect=full >gres.conf"),
                "error gres",
                "the prolog can test only jobs that hold all GPUs",
            ),
        ],
    );
}

#[test]
fn a_prolog_that_slurm_would_not_wait_for_or_clean_up_after_is_found() {
    let late = "sed -i /PrologFlags/d slurm.conf";
    let memory = |limit| {
        format!(
            "{CGROUP}; sed -i 's/RealMemory=1000/RealMemory=9000 MemSpecLimit={limit}/' slurm.conf"
        )
    };
    let cluster = site(Setup::plugstack(""));
    assert_finds(
        &cluster,
        &[
            (late, "warning prolog", "set PrologFlags=Alloc"),
            ("key prolog=drain", "warning prolog", "nohold_on_prolog_fail"),
            (&format!("{late}; key deadline=18"), "error prolog", "after 20s srun gives up"),
            (
                "echo PrologEpilogTimeout=14 >>slurm.conf",
                "error prolog",
                "raise PrologEpilogTimeout",
            ),
            (&memory(500), "error prolog", "needs at least 768 MiB"),
            (&memory(1000), "warning prolog", "MemSpecLimit to 2560"),
        ],
    );
    let text = cluster.sh(". ./restore; topobind doctor --node n1").exits(0).stdout;
    assert!(text.contains("warning  prolog     the check is simulated"), "{text}");
}

#[test]
fn a_runtime_that_is_missing_or_shows_no_gpu_is_found() {
    if std::path::Path::new("/dev/kfd").exists() || std::path::Path::new("/dev/nvidiactl").exists()
    {
        return crate::common::skip("this machine has GPUs");
    }
    assert_finds(
        &site(Setup::plugstack("")),
        &[
            ("key backend=host", "error runtime", "uses no GPU"),
            ("key backend=auto", "error runtime", "HIP finds no device"),
            ("key backend=cuda", "error runtime", "libcuda.so.1"),
        ],
    );
}

#[test]
fn an_nvidia_node_whose_nvml_fails_is_found() {
    if !root_or_skip() {
        return;
    }
    let root = tempfile::tempdir().unwrap();
    let minors = [0, 1, 2, 3, 4, 5, 6, 7];
    sysfs::dgx1(root.path(), minors);
    let nvml = Nvml::dgx1(&root.path().join("lib"), minors);
    let cluster = site(Setup::plugstack("").sysroot(root.path()));
    // In slurmd's view of the machine, with the stand-in where the command finds it.
    let harm = format!(
        "sed -i 's/topology=mi250x//' plugstack.conf; echo 'Name=gpu File=/dev/nvidia[0-7]' >gres.conf
        sed -i '1a export LD_LIBRARY_PATH={}' prefix/bin/topobind
        topobind() {{ nsenter --mount --target {} --wd=$PWD {PROGRAM} \"$@\"; }}",
        nvml.directory().display(),
        cluster.pid("n1")
    );
    assert!(findings(&cluster, &harm).iter().all(|line| !line.contains("NVML")));
    nvml.fail("nvmlInit_v2", nvml::DRIVER_NOT_LOADED);
    assert_finds(&cluster, &[(&harm, "warning runtime", "NVML gave no answer")]);
}

/// <https://github.com/NVIDIA/pyxis/issues/150>
#[test]
fn an_upgrade_to_an_unknown_slurm_is_named_before_the_restart() {
    let cluster = site(Setup::plugstack(""));
    // No such Slurm exists yet. These stand in for its slurmd, and for an srun that refuses the plugin.
    std::fs::create_dir(cluster.dir().join("future")).unwrap();
    for (name, script) in [("slurmd", "echo slurm 31.05.0"), ("srun", "exit 1")] {
        let file = cluster.write(&format!("future/{name}"), &format!("#!/bin/sh\n{script}\n"));
        std::fs::set_permissions(file, std::fs::Permissions::from_mode(0o755)).unwrap();
    }
    let upgraded = "PATH=$PWD/future:$PATH";
    assert_finds(
        &cluster,
        &[
            (upgraded, "error release", "Slurm 31.05 is not among the known releases"),
            (upgraded, "error release", "take its line out of plugstack.conf"),
            (&format!("rm future/srun; {upgraded}"), "warning release", "lays out no grid"),
            (
                &format!("key default=topo; {upgraded}"),
                "warning plugstack",
                "default= has no effect",
            ),
        ],
    );
}

#[test]
fn a_pmix_release_that_gets_no_locality_is_named() {
    let cluster = site(Setup::plugstack(""));
    let real = cluster.sh("pkg-config --modversion pmix").exits(0).stdout;
    let text = cluster.sh(". ./restore; topobind doctor --node n1").stdout;
    let release = real.trim().split(|c: char| c.is_alphabetic()).next().unwrap();
    assert!(text.contains(&format!("published to PMIx {release}")), "{text}");

    // Slurm's plugin as doctor reads it, built against another PMIx.
    let with = |release: &str| {
        format!(
            r#"mkdir -p plugins; printf '\0%s\0' $PWD/plugins >plugins/mpi_pmix.so
        echo 'char *PMIx_Get_version(void) {{ return "OpenPMIx {release}"; }}' |
            cc -shared -fPIC -xc - -o plugins/libpmix.so.2
        echo PluginDir=$PWD/plugins:$(scontrol show config | sed -n 's/^PluginDir *= //p') >>slurm.conf"#
        )
    };
    assert_finds(&cluster, &[(&with("3.2.3"), "warning pmix", "older than 4.2")]);
    for change in [with("9.1.0"), with("3.2.3") + "; key pmix=off"] {
        let found = findings(&cluster, &change);
        assert!(found.iter().all(|line| !line.contains("PMIx")), "{found:?}");
    }
}

#[test]
fn a_slurm_conf_that_cannot_be_read_is_bad_input() {
    let mut doctor = std::process::Command::new(PROGRAM);
    doctor.arg("doctor").env("SLURM_CONF", "/nonexistent/slurm.conf");
    Run::of(&mut doctor, "").exits(2).says("/nonexistent/slurm.conf");
}
