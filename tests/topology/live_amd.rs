//! AMD nodes from synthetic sysfs trees.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use tempfile::tempdir;
use topobind_node::topology::{self, LinkKind, Topology, live};

use crate::sysfs::{self, KFD, KfdGpu, PCIE, Pci, Sysfs, XGMI};
use crate::{assert_notes, assert_same_machine, builtin, each, link, links, pairs, rated};

fn discover(tree: &Sysfs) -> Topology {
    live::discover(tree.root()).unwrap()
}

fn devices(node: &Topology) -> String {
    each(node, |gpu| {
        Some(gpu.device.as_ref()?.to_str()?.strip_prefix("/dev/dri/renderD")?.to_owned())
    })
}

#[test]
fn a_frontier_node_is_the_built_in_machine() {
    let root = tempdir().unwrap();
    let (node, expected) = (discover(&sysfs::mi250x(root.path(), 2)), builtin("mi250x"));
    assert_same_machine(&node, &expected);
    let names = |node| {
        each(node, |gpu| Some(format!("{:?}", (&gpu.nic, &gpu.device, &gpu.arch, &gpu.model))))
    };
    assert_eq!(names(&node), names(&expected));
    assert_eq!(node.gpus()[0].uuid.as_deref(), Some("GPU-ffffffffffffffff"));
    assert_notes(&node, &[]);
    assert_eq!(topology::load(&[root.path()]).unwrap(), node);
}

#[test]
fn on_another_board_a_gpu_is_near_its_whole_numa_node() {
    let root = tempdir().unwrap();
    let tree = sysfs::mi250x(root.path(), 1);
    tree.write("sys/class/dmi/id/board_name", "other");
    assert_eq!(
        each(&discover(&tree), |gpu| Some(gpu.cpus.clone())),
        "48-63 48-63 16-31 16-31 0-15 0-15 32-47 32-47"
    );
}

#[test]
fn a_copy_of_only_the_kfd_tree_has_the_links_and_says_that_cpus_are_missing() {
    let root = tempdir().unwrap();
    sysfs::mi250x(root.path(), 1);
    for directory in [KFD, "sys/devices/virtual/kfd"] {
        let node = topology::load(&[root.path().join(directory)]).unwrap();
        assert_eq!(links(&node), links(&builtin("mi250x")));
        assert_notes(&node, &["no CPU lists"]);
    }
}

/// <https://github.com/llnl/mpibind/issues/45>. The platform devices of the extra render nodes
/// play no part, so it does not matter how the kernel spells them.
#[test]
fn each_partition_of_an_mi300a_is_a_gpu_of_its_package() {
    for (partitions, platform) in
        [(1, "amdgpu_xcp_0"), (3, "amdgpu_xcp_0"), (6, "amdgpu_xcp_0"), (6, "amdgpu_xcp.0")]
    {
        let root = tempdir().unwrap();
        let tree = sysfs::mi300a(root.path(), partitions);
        tree.write(format!("sys/devices/platform/{platform}/drm/renderD129/dev"), "226:129");
        let node = discover(&tree);
        assert_eq!(node.gpus().len(), 4 * partitions);
        for (index, gpu) in node.gpus().iter().enumerate() {
            let apu = index / partitions;
            assert_eq!(gpu.pci.unwrap().to_string(), format!("000{apu}:02:00.0"));
            assert_eq!((gpu.numa, gpu.cpus.first()), (Some(apu as u32), Some(24 * apu as u32)));
            assert_eq!(
                gpu.device,
                Some(format!("/dev/dri/renderD{}", 128 + 8 * apu + index % partitions).into())
            );
            assert_eq!(
                (gpu.nic.clone(), gpu.uuid.is_some()),
                (Some(format!("hsi{apu}")), partitions == 1)
            );
        }
        for (a, b) in pairs(4 * partitions) {
            let expected = if a / partitions == b / partitions {
                (LinkKind::Package, 2000.0)
            } else {
                (LinkKind::Xgmi, 64.0)
            };
            assert_eq!(rated(&node, a, b), expected);
        }
        assert_notes(&node, &[]);
    }
}

#[test]
fn of_the_links_between_partitions_only_a_few_for_each_package_are_read() {
    let root = tempdir().unwrap();
    let tree = sysfs::mi300x(root.path(), 3, 8);
    let whole = discover(&tree);
    // Links 1 to 7 stay in the package, 8 to 15 go to the second and 16 to 23 to the third.
    for (gpu, link) in [(0, 4), (0, 11), (0, 20), (1, 1), (15, 23)] {
        tree.write(format!("{KFD}/nodes/{}/io_links/{link}/properties", tree.kfd_id(gpu)), "junk");
    }
    assert_eq!(discover(&tree), whole);
}

#[test]
fn partitions_keep_their_links_when_some_of_a_package_are_hidden() {
    let root = tempdir().unwrap();
    let tree = sysfs::mi300x(root.path(), 2, 8);
    let hidden = [0, 3, 4, 15];
    hidden.into_iter().for_each(|gpu| tree.hide_kfd_gpu(gpu));
    let node = discover(&tree);
    for (a, b) in pairs(16).filter(|(a, b)| !hidden.contains(a) || !hidden.contains(b)) {
        let expected = if a / 8 == b / 8 { LinkKind::Package } else { LinkKind::Xgmi };
        assert_eq!(link(&node, a, b).kind, expected, "{a}-{b}");
    }
}

#[test]
fn whole_gpus_on_the_functions_of_one_virtual_device_stay_apart() {
    let root = tempdir().unwrap();
    let tree = Sysfs::host(root.path(), 1, 1, 4, 1);
    tree.kfd();
    for gpu in 0..2 {
        tree.kfd_gpu(gpu, &KfdGpu { bus: 5, function: gpu as u32, ..KfdGpu::default() });
        tree.kfd_link("io_links", gpu, 0, PCIE, 20, (0, 0));
        tree.kfd_link("io_links", gpu, tree.kfd_id(1 - gpu), XGMI, 15, (50_000, 50_000));
    }
    let node = discover(&tree);
    assert_eq!(
        (each(&node, |gpu| gpu.pci), link(&node, 0, 1).kind),
        ("0000:05:00.0 0000:05:00.1".to_owned(), LinkKind::Xgmi)
    );
}

#[test]
fn pcie_cards_are_as_near_as_their_switches_make_them() {
    let root = tempdir().unwrap();
    let tree = Sysfs::host(root.path(), 2, 2, 8, 1);
    tree.kfd();
    let switch = "pci0000:00/0000:00:01.0/0000:01:00.0";
    let slots = [
        (format!("{switch}/0000:02:00.0"), 0),
        (format!("{switch}/0000:02:01.0"), 0),
        (format!("{switch}/0000:02:02.0/0000:03:00.0/0000:04:00.0"), 0),
        ("pci0000:00/0000:00:02.0".to_owned(), 0),
        ("pci0000:40/0000:40:01.0".to_owned(), 0),
        ("pci0000:80/0000:80:01.0".to_owned(), 1),
    ];
    for (gpu, (slot, numa)) in slots.iter().enumerate() {
        // KFD's order is not the bus's. Each card has a switch of its own, and claims a faster link behind it.
        let (bus, numa) = (0xf0 - 4 * gpu as u8, *numa);
        let card = format!("{slot}/0000:{:02x}:00.0", bus - 2);
        tree.pci(&Pci {
            path: &card,
            class: 0x06_0400,
            vendor: 0x1022,
            device: 0x14c7,
            numa,
            speed: 16,
        });
        let path = &format!("{card}/0000:{:02x}:00.0/0000:{bus:02x}:00.0", bus - 1);
        tree.pci(&Pci { path, class: 0x03_8000, vendor: 0x1002, device: 0x740f, numa, speed: 32 });
        tree.kfd_gpu(
            gpu,
            &KfdGpu { device_id: 0x740f, bus, minor: 128 + gpu as u32, ..KfdGpu::default() },
        );
        tree.kfd_link("io_links", gpu, numa as usize, PCIE, 20, (312, 32_000));
    }
    // A derived link borrows the type XGMI without being one.
    tree.kfd_link("p2p_links", 0, tree.kfd_id(5), XGMI, 72, (0, 0));
    tree.nic(&format!("{switch}/0000:02:03.0/0000:05:00.0"), 0x15b3, 0, "infiniband", "mlx5_0");
    tree.nic("pci0000:c0/0000:c0:01.0/0000:c1:00.0", 0x15b3, 1, "infiniband", "mlx5_1");
    tree.nic("pci0000:80/0000:80:02.0/0000:81:00.0", 0x8086, 1, "net", "eno1");

    let node = discover(&tree);
    assert_eq!([1, 2, 3, 4, 5].map(|b| link(&node, 0, b).gbps), [32.0, 28.8, 25.6, 22.4, 16.0]);
    assert_eq!(each(&node, |gpu| gpu.nic.clone()), "mlx5_0 mlx5_0 mlx5_0 mlx5_0 mlx5_0 mlx5_1");
    assert_eq!(devices(&node), "128 129 130 131 132 133");
    assert_notes(&node, &[]);
}

#[test]
fn a_numa_id_that_equals_a_gpus_kfd_id_is_not_a_link() {
    let root = tempdir().unwrap();
    let tree = Sysfs::host(root.path(), 1, 2, 8, 1);
    tree.kfd();
    let nodes = root.path().join("sys/devices/system/node");
    fs::rename(nodes.join("node1"), nodes.join("node2")).unwrap();
    for gpu in 0..2 {
        tree.kfd_gpu(gpu, &KfdGpu { bus: 1 + gpu as u8, ..KfdGpu::default() });
        tree.kfd_link("io_links", gpu, 2 * gpu, PCIE, 20, (0, 0));
    }
    let node = discover(&tree);
    assert_eq!(each(&node, |gpu| Some(format!("{}:{}", gpu.numa?, gpu.cpus))), "0:0-3 2:4-7");
    assert_eq!((node.numa().len(), link(&node, 0, 1).kind), (2, LinkKind::Unknown));
}

#[test]
fn hidden_gpus_keep_their_indices() {
    let root = tempdir().unwrap();
    let tree = sysfs::mi250x(root.path(), 1);
    let before = live::fingerprint(root.path());
    [0, 1, 2].into_iter().for_each(|gpu| tree.hide_kfd_gpu(gpu));
    // Where it can be had without a cgroup, a real refusal.
    let file = root.path().join(format!("{KFD}/nodes/{}/properties", tree.kfd_id(3)));
    fs::set_permissions(&file, fs::Permissions::from_mode(0o000)).unwrap();
    if fs::read(&file).is_ok() {
        tree.hide_kfd_gpu(3);
    }
    let node = discover(&tree);
    assert_eq!(devices(&node), "- - - - 132 133 134 135");
    assert!(node.gpus().iter().all(|gpu| gpu.hidden == (gpu.index.0 < 4)));
    for (a, b) in [(4, 5), (4, 6), (4, 7), (2, 4)] {
        assert_eq!(link(&node, a, b), link(&builtin("mi250x"), a, b));
    }
    assert_notes(&node, &["GPUs 0-3 are hidden"]);
    assert_eq!(live::fingerprint(root.path()), before);
}

#[test]
fn a_damaged_tree_is_refused_with_the_file_and_line() {
    let root = tempdir().unwrap();
    let tree = sysfs::mi250x(root.path(), 1);
    let cause = || live::discover(root.path()).unwrap_err().to_string();
    tree.write(format!("{KFD}/nodes/5/properties"), "some_new_key text\nsimd_count many");
    assert!(
        cause()
            .contains("nodes/5/properties: line 2, column 1: expected a number after simd_count"),
        "{}",
        cause()
    );
    fs::remove_dir_all(root.path().join(KFD).join("nodes/5")).unwrap();
    assert!(cause().contains("KFD node 5 is missing"), "{}", cause());
    fs::remove_dir_all(root.path().join(KFD).join("nodes/4")).unwrap();
    assert!(cause().contains("KFD node 4 is missing"), "{}", cause());
}

#[test]
fn a_node_without_gpus_has_its_numa_nodes() {
    let root = tempdir().unwrap();
    let node = discover(&Sysfs::host(root.path(), 2, 4, 8, 2));
    assert_eq!(
        (node.gpus().len(), node.numa()[3].cpus.to_string(), node.numa()[3].socket),
        (0, "6-7,14-15".to_owned(), Some(1))
    );
    assert!(!live::has_nvidia(root.path()));
}

#[test]
fn the_fingerprint_changes_with_a_reboot_and_with_the_partitions() {
    let (root, other) = (tempdir().unwrap(), tempdir().unwrap());
    let tree = sysfs::mi300a(root.path(), 1);
    sysfs::mi300a(other.path(), 3);
    let mut seen = vec![live::fingerprint(root.path()), live::fingerprint(other.path())];
    for file in [
        "proc/sys/kernel/random/boot_id",
        &format!("{KFD}/generation_id"),
        "sys/devices/system/cpu/online",
    ] {
        tree.write(file, 7);
        seen.push(live::fingerprint(root.path()));
    }
    assert!(pairs(seen.len()).all(|(a, b)| seen[a] != seen[b]), "{seen:#?}");
}
