//! Recorded machines, against what their publishers and the files' own tables say.

use std::collections::BTreeMap;
use std::fs;

use topobind_node::topology::read::archive;
use topobind_node::topology::{self, Facts, Topology};

use crate::common::corpus;
use crate::smi::assert_pasting_changes_nothing;
use crate::{assert_notes, assert_same_machine, builtin, each, links, read};

const ONLY_PCI: &str = "only the PCI tree";
const NO_WIDTHS: &str = "no real XGMI link widths";
const NO_CPUS: &str = "no CPU lists";
const NO_NUMA: &str = "NUMA node of some GPUs";

/// Each file's GPUs, NUMA nodes, pairs by kind and width, and what it is too poor to tell.
const MACHINES: &[(&str, usize, usize, &str, &[&str])] = &[
    ("hwloc/corona-vega20-4gpu-8numa.xml", 4, 8, "Pcie:6", &[ONLY_PCI]),
    ("hwloc/dgx2-v100-nvswitch.xml", 16, 2, "Nvswitch6:120", &[]),
    ("hwloc/lassen-v100.xml", 4, 2, "Pcie:6", &[ONLY_PCI]),
    ("hwloc/mixed-nvidia-amd.xml", 2, 4, "Pcie:1", &["two vendors"]),
    ("hwloc/power8-p100.xml", 4, 2, "Nvlink2:2 Pcie:4", &[]),
    ("hwloc/sierra-v100-hwloc1.xml", 4, 6, "Pcie:6", &[ONLY_PCI]),
    ("hwloc/tioga-mi250x.xml", 8, 4, "Xgmi:24 Xgmi4:4", &[NO_WIDTHS]),
    ("hwloc/tuolumne-mi300a-cpx.xml", 24, 4, "Package:60 Xgmi:216", &[NO_WIDTHS]),
    ("hwloc/tuolumne-mi300a-spx.xml", 4, 4, "Xgmi:6", &[NO_WIDTHS]),
    ("kfd/mi210-8gpu-2hives.tar.gz", 8, 2, "Pcie:16 Xgmi1:12", &[NO_CPUS]),
    ("kfd/mi300x-cpx-63.tar.gz", 63, 2, "Package:217 Xgmi:1736", &[NO_CPUS]),
    ("kfd/mi308x-cpx-32.tar.gz", 32, 2, "Package:48 Xgmi:448", &[NO_CPUS]),
    ("kfd/vega10-1gpu-2018.tar.gz", 1, 1, "", &[NO_CPUS]),
    ("nccl/aws-p4d-a100.xml", 8, 2, "Pcie:28", &[ONLY_PCI]),
    ("nccl/azure-ncv4-a100.xml", 4, 4, "Pcie:6", &["from a GPU to itself"]),
    ("nccl/mi100-2hives.xml", 8, 4, "Pcie:16 Xgmi1:12", &[]),
    ("nccl/mi210-3gpu-pcie.xml", 3, 2, "Pcie:3", &[]),
    ("nccl/mi250-16gcd.xml", 16, 4, "Xgmi:92 Xgmi1:16 Xgmi2:4 Xgmi4:8", &[]),
    ("nccl/mi250x-cray-ex.xml", 8, 4, "Xgmi:16 Xgmi1:6 Xgmi2:2 Xgmi4:4", &[]),
    ("nccl/mi300a-4apu.xml", 4, 4, "Xgmi1:6", &[]),
    ("nccl/mi300x-spx.xml", 8, 2, "Xgmi1:28", &[]),
    ("nccl/vega20-8gpu-pcie.xml", 8, 1, "Pcie:28", &[]),
    ("smi/amdsmi-mi300x-spx.txt", 8, 0, "Xgmi1:28", &[NO_NUMA, NO_CPUS]),
    ("smi/nvidia-a100-8gpu-nvswitch.txt", 8, 2, "Nvswitch12:28", &[]),
    ("smi/nvidia-dgx1-v100.txt", 8, 2, "Nvlink1:8 Nvlink2:8 Pcie:12", &[]),
    ("smi/nvidia-h100-8gpu-nvswitch.txt", 8, 2, "Nvswitch18:28", &[]),
    ("smi/rocmsmi-lumi-numa.txt", 8, 4, "Unknown:28", &["no link is recorded", NO_CPUS]),
    ("smi/rocmsmi-mi250-nodesbw.txt", 8, 0, "Xgmi:16 Xgmi1:6 Xgmi2:2 Xgmi4:4", &[NO_NUMA, NO_CPUS]),
];

fn machine(file: &str) -> Topology {
    let path = corpus("machines").unwrap().join(file);
    Facts::open_with(&path, archive::read)
        .and_then(Facts::resolve)
        .unwrap_or_else(|error| panic!("{error}"))
}

fn census(node: &Topology) -> String {
    let mut counts = BTreeMap::new();
    links(node).iter().for_each(|link| *counts.entry((link.kind, link.width)).or_insert(0) += 1);
    let mut counts: Vec<_> = counts
        .into_iter()
        .map(|((kind, width), count)| {
            (format!("{kind:?}{}", width.map_or(String::new(), |width| width.to_string())), count)
        })
        .collect();
    counts.sort();
    counts.iter().map(|(name, count)| format!("{name}:{count}")).collect::<Vec<_>>().join(" ")
}

#[test]
fn every_recording_gives_its_gpus_nodes_and_links_or_says_what_is_missing() {
    let Some(directory) = corpus("machines") else { return };
    let files = fs::read_dir(directory)
        .unwrap()
        .filter_map(|entry| fs::read_dir(entry.unwrap().path()).ok());
    assert_eq!(files.flatten().count(), MACHINES.len());
    for &(file, gpus, numa, pairs, notes) in MACHINES {
        let node = machine(file);
        assert_eq!(
            (node.gpus().len(), node.numa().len(), &*census(&node)),
            (gpus, numa, pairs),
            "{file}"
        );
        assert_notes(&node, notes);
        assert_eq!(read(serde_json::to_vec(&node).unwrap()), node, "{file}");
    }
}

#[test]
fn each_gpu_is_where_the_recording_puts_it() {
    let Some(_) = corpus("machines") else { return };
    for (file, numa) in [
        ("hwloc/lassen-v100.xml", "0 0 8 8"),
        ("hwloc/sierra-v100-hwloc1.xml", "0 0 8 8"),
        ("hwloc/tuolumne-mi300a-spx.xml", "0 1 2 3"),
        ("kfd/mi210-8gpu-2hives.tar.gz", "0 0 0 0 1 1 1 1"),
        ("nccl/mi100-2hives.xml", "0 1 1 1 2 2 3 3"),
        ("nccl/mi210-3gpu-pcie.xml", "0 1 1"),
        ("nccl/mi300a-4apu.xml", "2 3 0 1"),
        ("smi/rocmsmi-lumi-numa.txt", "3 3 1 1 0 0 2 2"),
    ] {
        assert_eq!(each(&machine(file), |gpu| gpu.numa), numa, "{file}");
    }
    let buses = each(&machine("kfd/mi210-8gpu-2hives.tar.gz"), |gpu| {
        Some(gpu.pci?.to_string()[5..7].to_owned())
    });
    assert_eq!(buses, "63 43 03 26 e3 c3 83 a3");
    assert_eq!(
        machine("kfd/mi308x-cpx-32.tar.gz").gpus()[4].device,
        Some("/dev/dri/renderD136".into())
    );
    assert_eq!(machine("hwloc/lassen-v100.xml").gpus()[3].cpus.to_string(), "96-175");
    assert_eq!(
        each(&machine("hwloc/tioga-mi250x.xml"), |gpu| gpu.nic.clone()),
        "hsi0 hsi0 hsi1 hsi1 hsi2 hsi2 hsi3 hsi3"
    );
}

#[test]
fn the_built_in_machines_equal_the_recordings() {
    let Some(directory) = corpus("machines") else { return };
    let mut files =
        ["hwloc/tioga-mi250x.xml", "nccl/mi250x-cray-ex.xml"].map(|file| directory.join(file));
    for _ in 0..2 {
        let node = topology::load(&files).unwrap();
        assert_same_machine(&node, &builtin("mi250x"));
        assert_notes(&node, &[]);
        files.reverse();
    }
    for (file, name) in [
        ("smi/rocmsmi-mi250-nodesbw.txt", "mi250x"),
        ("smi/nvidia-dgx1-v100.txt", "dgx1"),
        ("smi/nvidia-h100-8gpu-nvswitch.txt", "dgx-h100"),
        ("nccl/mi300x-spx.xml", "mi300x"),
    ] {
        assert_eq!(links(&machine(file)), links(&builtin(name)), "{file}");
    }
    let near = |node: Topology| each(&node, |gpu| Some(format!("{}/{:?}", gpu.cpus, gpu.nic)));
    assert_eq!(near(machine("smi/nvidia-dgx1-v100.txt")), near(builtin("dgx1")));
}

#[test]
fn pasting_changes_no_recorded_text() {
    let Some(directory) = corpus("machines") else { return };
    for (file, ..) in
        MACHINES.iter().filter(|(file, ..)| file.starts_with("smi/") || file.starts_with("nccl/"))
    {
        assert_pasting_changes_nothing(&fs::read_to_string(directory.join(file)).unwrap());
    }
}
