//! NVIDIA nodes, from synthetic trees and the stand-in for NVML.

use std::process::Command;

use tempfile::{TempDir, tempdir};
use topobind_node::slurm::conf::{GresGpus, GresIndex};
use topobind_node::topology::visibility::{Detection, GresOrder};
use topobind_node::topology::{LinkKind, Topology, live};

use crate::common::{PROGRAM, Run};
use crate::nvml::{self, Nvml};
use crate::sysfs::{self, DGX1_BUSES, Sysfs};
use crate::{assert_notes, assert_same_machine, builtin, each, link, links, pairs, rated, read};

const IN_ORDER: [u32; 8] = [0, 1, 2, 3, 4, 5, 6, 7];

struct Node {
    tree: Sysfs,
    nvml: Nvml,
    _directory: TempDir,
}

impl Node {
    fn dgx1(minors: [u32; 8]) -> Self {
        Self::with(minors, |directory| Nvml::dgx1(directory, minors))
    }

    fn with(minors: [u32; 8], nvml: impl FnOnce(&std::path::Path) -> Nvml) -> Self {
        let directory = tempdir().unwrap();
        let tree = sysfs::dgx1(&directory.path().join("root"), minors);
        Self { tree, nvml: nvml(&directory.path().join("lib")), _directory: directory }
    }

    fn run(&self, args: &[&str]) -> Run {
        let mut command = Command::new(PROGRAM);
        command.args(["topo", "--json", "--sysroot"]).arg(self.tree.root()).args(args);
        Run::of(command.env("LD_LIBRARY_PATH", self.nvml.directory()), "")
    }

    fn read(&self) -> Topology {
        read(self.run(&[]).exits(0).stdout)
    }
}

fn minors(node: &Topology) -> String {
    each(node, |gpu| Some(gpu.device.as_ref()?.to_str()?.strip_prefix("/dev/nvidia")?.to_owned()))
}

#[track_caller]
fn assert_pci_tree_of_dgx1(node: &Topology) {
    let expected = [(LinkKind::Pcie, 16.0), (LinkKind::Pcie, 12.8), (LinkKind::Pcie, 8.0)];
    assert_eq!([rated(node, 2, 3), rated(node, 2, 0), rated(node, 2, 6)], expected);
    assert_eq!(each(node, |gpu| gpu.cpus.first()), "0 0 0 0 20 20 20 20");
}

#[test]
fn a_dgx1_is_the_built_in_machine() {
    let live = Node::dgx1(IN_ORDER);
    let (node, expected) = (live.read(), builtin("dgx1"));
    assert_same_machine(&node, &expected);
    assert_eq!(each(&node, |gpu| gpu.nic.clone()), each(&expected, |gpu| gpu.nic.clone()));
    assert_eq!(node.gpus()[4].uuid.as_deref(), Some("GPU-00000085-0000-0000-0000-000000000000"));
    assert_notes(&node, &[]);
    assert_eq!(live.nvml.starts(), 1);
}

#[test]
fn switches_are_found_by_nvml_alone_also_where_it_does_not_name_them() {
    let directory = tempdir().unwrap();
    let live = Node {
        tree: Sysfs::host(directory.path(), 2, 2, 112, 1),
        nvml: Nvml::dgx_h100(directory.path()),
        _directory: directory,
    };
    assert_eq!(links(&live.read()), links(&builtin("dgx-h100")));
    live.nvml.fail("nvmlDeviceGetNvLinkRemoteDeviceType", nvml::NOT_SUPPORTED).set(
        3,
        "links_down",
        6,
    );
    let node = live.read();
    assert_eq!(
        (rated(&node, 0, 1), rated(&node, 0, 3)),
        ((LinkKind::Nvswitch, 450.0), (LinkKind::Nvswitch, 300.0))
    );
    assert_eq!(
        each(&node, |gpu| Some(gpu.cpus.clone())),
        "0-55 0-55 0-55 0-55 56-111 56-111 56-111 56-111"
    );
    assert_eq!(node.gpus()[0].host_gbps, Some(64.0));
}

/// <https://github.com/PrincetonUniversity/jobstats/issues/34>
#[test]
fn indices_follow_the_bus_whatever_the_minors_and_nvmls_order() {
    let numbers = [2, 3, 4, 5, 6, 7, 0, 1];
    let live = Node::with(numbers, |directory| {
        let nvml = Nvml::new(directory);
        (0..8).rev().fold(&nvml, |nvml, gpu| nvml.gpu(DGX1_BUSES[gpu], numbers[gpu]));
        nvml
    });
    for node in [live.read(), live::discover(live.tree.root()).unwrap()] {
        assert_eq!(minors(&node), "2 3 4 5 6 7 0 1");
        assert_eq!(node.gpus()[6].pci.unwrap().to_string(), "0000:89:00.0");
    }
}

/// <https://github.com/vllm-project/vllm/issues/41848>
#[test]
fn mig_instances_are_gpus_with_their_own_uuids_and_files() {
    let live = Node::dgx1(IN_ORDER);
    let before = live::fingerprint(live.tree.root());
    let made = [2, 3, 9]
        .map(|id| (Some(live.nvml.mig(1, 0x07, id)), Some(live.tree.mig_instance(1, id).into())));
    assert_ne!(live::fingerprint(live.tree.root()), before);

    let node = live.read();
    let found: Vec<_> =
        node.gpus()[1..4].iter().map(|gpu| (gpu.uuid.clone(), gpu.device.clone())).collect();
    assert_eq!((node.gpus().len(), found), (10, made.to_vec()));
    assert!(
        pairs(10).all(|(a, b)| (link(&node, a, b).kind == LinkKind::Package) == (a >= 1 && b <= 3))
    );
    assert_eq!(rated(&node, 0, 1), (LinkKind::Pcie, 16.0));
    assert_notes(&node, &[]);
    assert_eq!(minors(&live::discover(live.tree.root()).unwrap()), minors(&node));

    live.tree.mig_instance(1, 1);
    assert_eq!(each(&live.read(), |gpu| gpu.hidden.then_some(gpu.index)), "- 1 - - - - - - - - -");
}

/// Slurm's commit 3345d44ae2 sorts by file: whole GPUs first, then instances by their GPU's minor.
#[test]
fn slurm_numbers_mig_instances_after_whole_gpus_and_by_their_files() {
    let live = Node::dgx1([3, 2, 1, 0, 4, 5, 6, 7]);
    for (gpu, minor) in [(0, 3), (2, 1)] {
        for id in [1, 2] {
            live.nvml.mig(gpu, DGX1_BUSES[gpu], id);
            live.tree.mig_instance(minor, id);
        }
    }
    let node = live.read();
    let order = |sorts_mig| {
        GresOrder::detected(&node, &GresGpus::default(), &Detection::Nvml { sorts_mig })
    };
    let sorted = order(true).unwrap();
    let file = |index| node.gpu(sorted.gpu(GresIndex(index)).unwrap()).device.as_ref().unwrap();
    let names = (0..10).map(|index| file(index).file_name().unwrap().to_str().unwrap());
    assert_eq!(
        Vec::from_iter(names).join(" ").replace("nvidia", ""),
        "2 0 4 5 6 7 -cap148 -cap157 -cap418 -cap427"
    );
    assert!(order(false).unwrap_err().to_string().contains("before Slurm 23.02.7"));
}

/// <https://github.com/NVIDIA/k8s-device-plugin/issues/439>
#[test]
fn when_nvml_fails_the_pci_tree_decides_and_the_user_is_told() {
    for (function, status, words) in [
        ("nvmlInit_v2", nvml::DRIVER_NOT_LOADED, "nvmlInit_v2: Driver Not Loaded"),
        ("nvmlDeviceGetFieldValues", nvml::UNKNOWN, "nvmlDeviceGetNvLinkState: Unknown Error"),
    ] {
        let live = Node::dgx1(IN_ORDER);
        live.nvml.fail(function, status);
        // The older call, which is asked next.
        live.nvml.fail("nvmlDeviceGetNvLinkState", status);
        assert_pci_tree_of_dgx1(&read(
            live.run(&[]).exits(0).says("judged by the PCI tree").says(words).stdout,
        ));
        live.run(&["--require-nvml"]).exits(3).says(words);
    }
}

/// <https://github.com/NVIDIA/k8s-device-plugin/issues/774>
#[test]
fn a_stuck_nvml_is_not_waited_for() {
    let live = Node::dgx1(IN_ORDER);
    live.nvml.delay("nvmlDeviceGetCount_v2", 3_600_000);
    assert_pci_tree_of_dgx1(&read(
        live.run(&["--nvml-timeout", "100"]).exits(0).says("did not answer").stdout,
    ));
}

#[test]
fn without_the_library_the_pci_tree_decides() {
    let live = Node::dgx1(IN_ORDER);
    std::fs::write(live.nvml.directory().join("libnvidia-ml.so.1"), "").unwrap();
    assert_pci_tree_of_dgx1(&read(live.run(&[]).exits(0).says("cannot load NVML").stdout));

    assert!(live::has_nvidia(live.tree.root()));
    std::fs::remove_dir_all(live.tree.root().join("proc/driver")).unwrap();
    let node = live::discover(live.tree.root()).unwrap();
    assert_pci_tree_of_dgx1(&node);
    assert_notes(&node, &["NVLinks are unknown"]);
}

#[test]
fn a_gpu_that_nvml_may_not_open_is_hidden_and_one_that_is_lost_is_not() {
    let live = Node::dgx1(IN_ORDER);
    live.nvml.set(0, "open", nvml::NO_PERMISSION);
    let node = live.read();
    assert_eq!(links(&node), links(&builtin("dgx1")));
    assert_notes(&node, &["GPUs 0 are hidden"]);
    live.nvml.set(0, "open", nvml::GPU_IS_LOST);
    assert_notes(&live.read(), &["GPU is lost"]);
}

#[test]
fn a_link_that_is_down_at_one_end_counts_as_down() {
    let live = Node::dgx1(IN_ORDER);
    live.nvml.set(0, "links_down", 1);
    let node = live.read();
    assert_eq!(rated(&node, 1, 0), (LinkKind::Pcie, 16.0));
    assert_notes(&node, &["worse direction counts: GPUs 0-1"]);
}
