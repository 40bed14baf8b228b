//! Which GPUs a check takes, from Slurm's files and the visible-devices variables.

use serde_json::json;

use crate::common::Run;
use crate::support::{Node, items, outcome, reason};

const CONSTRAINED: &str = "TaskPlugin=task/affinity,task/cgroup\nNodeName=n[1-2] Gres=gpu:8\n";

fn tested(run: &Run) -> Vec<u64> {
    items(&run.json()["gpus"]).map(|gpu| gpu["index"].as_u64().unwrap()).collect()
}

fn site(slurm_conf: &str, gres_conf: &str) -> Node {
    let node = Node::new();
    node.write("slurm.conf", node.read("slurm.conf") + slurm_conf);
    node.write("cgroup.conf", "ConstrainDevices=yes\n");
    node.write("gres.conf", gres_conf);
    node
}

#[test]
fn gres_indices_go_through_the_files_only_where_devices_are_constrained() {
    let files =
        "Name=gpu File=/dev/dri/renderD[132-135]\nName=gpu File=/dev/dri/renderD[128-131]\n";
    assert_eq!(tested(&site(CONSTRAINED, files).sim("mi250x --gres 0,5")), [1, 4]);
    assert_eq!(tested(&site("NodeName=n1 Gres=gpu:8\n", files).sim("mi250x --gres 0,5")), [0, 5]);
}

#[test]
fn on_a_shared_node_doubt_tests_nothing_and_says_why() {
    for (gres_conf, cause) in [
        ("AutoDetect=rsmi\n", "AutoDetect=rsmi "),
        ("AutoDetect=nvml\n", "AutoDetect=nvml finds 0 GPUs here, and Slurm hands out 8"),
        ("AutoDetect=oneapi\n", "AutoDetect=oneapi finds neither"),
        (
            "Name=gpu File=/dev/dri/card[0-7]\n",
            "gres.conf names /dev/dri/card0, which is no GPU's device",
        ),
        ("Name=gpu Count=8\n", "there is no GPU for index 0"),
        ("Name gpu\n", "gres.conf, line 1: expected Key=value"),
    ] {
        let node = site(CONSTRAINED, gres_conf);
        let part = node.sim("mi250x --gres 0-3 --fault corrupt:0-1");
        assert_eq!((outcome(&part), tested(&part)), ("untested".into(), vec![]));
        assert!(reason(&part).contains(cause), "{part:?}");
        assert_eq!(
            outcome(&node.sim("mi250x --gres 0-7 --fault corrupt:0-1")),
            "fail corrupt[0,1]"
        );
    }
}

/// <https://github.com/PrincetonUniversity/jobstats/issues/34>
#[test]
fn nvidia_files_are_resolved_by_minor_and_autodetection_by_nvmls_order() {
    let minors = [2, 3, 4, 5, 6, 7, 0, 1];
    for (gres_conf, gpu, pci) in [
        ("Name=gpu File=/dev/nvidia[0-7]", 6, "0000:89:00.0"),
        ("AutoDetect=nvml", 0, "0000:06:00.0"),
        ("AutoDetect=nvidia", 6, "0000:89:00.0"),
    ] {
        let node = site(CONSTRAINED, gres_conf);
        crate::sysfs::dgx1(&node.path("root"), minors);
        crate::nvml::Nvml::dgx1(&node.path("lib"), minors);
        let run = node
            .check(&format!("--json --backend sim --sysroot root --gres 0 --fault missing:{gpu}"));
        assert_eq!(outcome(&run), format!("fail missing[{gpu}]"));
        assert!(reason(&run).contains(pci));
    }
}

/// Debian has no Slurm with NVML, so the expected orders are those of Slurm's source.
#[test]
fn autodetect_full_goes_by_nvml_only_where_slurm_can_use_it() {
    let minors = [2, 3, 4, 5, 6, 7, 0, 1];
    let node = site(&format!("{CONSTRAINED}PluginDir=plugins\n"), "AutoDetect=full");
    crate::sysfs::dgx1(&node.path("root"), minors);
    crate::nvml::Nvml::dgx1(&node.path("lib"), minors);
    let check = || node.check("--json --backend sim --sysroot root --gres 0");
    assert!(reason(&check()).contains("no PluginDir names them"));
    std::fs::create_dir(node.path("plugins")).unwrap();
    node.write("plugins/gres_gpu.so", "");
    assert_eq!(tested(&check()), [6]);
    node.write("plugins/gpu_nvml.so", "");
    assert_eq!(tested(&check()), [0]);
}

/// No Slurm with this method is packaged yet, so the expected order is that of its source.
#[test]
fn autodetect_amd_goes_by_pci_addresses_and_is_the_last_choice_of_full() {
    let gpu = |(index, bus)| {
        let (pci, device) =
            (format!("0000:{bus}:00.0"), format!("/dev/dri/renderD{}", 128 + index));
        json!({"index": index, "vendor": "amd", "pci": pci, "device": device})
    };
    let gpus = Vec::from_iter(["c1", "03", "85"].into_iter().enumerate().map(gpu));
    for method in ["amd", "full"] {
        let conf = CONSTRAINED.replace("gpu:8", "gpu:3");
        let node = site(&format!("{conf}PluginDir=plugins\n"), &format!("AutoDetect={method}"));
        std::fs::create_dir(node.path("plugins")).unwrap();
        node.write("plugins/gres_gpu.so", "");
        node.write("plugins/gpu_amd.so", "");
        node.write("node.json", json!({"version": 1, "gpus": gpus}).to_string());
        assert_eq!(
            [0, 1, 2].map(|it| tested(&node.sim(&format!("node.json --gres {it}")))),
            [[1], [2], [0]]
        );
    }
    let partitioned = site(CONSTRAINED, "AutoDetect=amd").sim("mi300x-cpx --gres 0");
    assert!(reason(&partitioned).contains("does not find compute partitions"), "{partitioned:?}");
}

#[test]
fn a_display_card_is_left_out_whether_or_not_devices_are_constrained() {
    let gpu = |(index, model)| {
        let device = format!("/dev/nvidia{index}");
        json!({"index": index, "vendor": "nvidia", "model": model, "device": device})
    };
    let models = ["NVIDIA T1000", "NVIDIA A100", "NVIDIA A100"];
    let gpus: Vec<_> = models.into_iter().enumerate().map(gpu).collect();
    for plugin in ["task/cgroup", "task/affinity"] {
        for gres_conf in ["AutoDetect=nvml", "Name=gpu Type=a100 File=/dev/nvidia[1-2]"] {
            let node =
                site(&format!("TaskPlugin={plugin}\nNodeName=n1 Gres=gpu:a100:2\n"), gres_conf);
            node.write("node.json", json!({"version": 1, "gpus": gpus}).to_string());
            assert_eq!(tested(&node.sim("node.json --gres 0")), [1], "{plugin} {gres_conf}");
        }
    }
}

#[test]
fn the_prolog_starts_nothing_that_memspeclimit_has_no_room_for() {
    for (limit, expected) in [(700, "untested"), (768, "pass")] {
        let node = site(&CONSTRAINED.replace("Gres", &format!("MemSpecLimit={limit} Gres")), "");
        assert_eq!(outcome(&node.sim("mi250x --gres 0-7")), "pass", "no cgroup enforces it");
        node.write("cgroup.conf", "ConstrainRAMSpace=yes\n");
        assert_eq!(outcome(&node.sim("mi250x --gres 0-7")), expected);
    }
}

#[test]
fn gpus_that_other_jobs_share_through_shards_are_not_timed() {
    let (node, slow) = (
        site("NodeName=n1 Gres=gpu:8,shard:64\n", ""),
        "mi250x --gres 0-7 --job 5 --floor 60 --fault slow:0-1:0.2",
    );
    assert_eq!(outcome(&node.sim(slow)), "fail slow[0,1]");
    node.write("spool/n1_4.batch", "");
    assert_eq!(outcome(&node.sim(slow)), "pass");
}

#[test]
fn without_a_list_the_variables_say_which_gpus_are_ours() {
    let node = Node::new();
    node.snapshot("named", "dgx1", |snapshot| snapshot["gpus"][5]["uuid"] = json!("GPU-5fa3e1"));
    for (machine, variables, expected) in [
        ("mi250x", "ROCR=5,4", vec![4, 5]),
        ("mi250x", "ROCR=4,5 CUDA=4,5", vec![4, 5]),
        ("mi250x", "ROCR=4,5,6 HIP=2", vec![6]),
        ("mi250x", "CUDA=1,9,2", vec![1]),
        ("mi250x", "ROCR=", vec![]),
        ("named", "CUDA=0,GPU-5fa ROCR=3", vec![0, 5]),
    ] {
        let mut command = node.command(&format!("--json --backend sim --topology {machine}"));
        for (name, list) in variables.split(' ').filter_map(|pair| pair.split_once('=')) {
            command.env(format!("{name}_VISIBLE_DEVICES"), list);
        }
        let run = Run::of(&mut command, "");
        assert_eq!(outcome(&run), if expected.is_empty() { "untested" } else { "pass" });
        assert_eq!(tested(&run), expected, "{variables}");
    }
}
