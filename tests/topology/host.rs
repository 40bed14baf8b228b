//! L3 caches, and NUMA nodes that have only memory.

use topobind_node::topology::{Topology, live};

use crate::sysfs::Sysfs;
use crate::{builtin, read};

fn caches(node: &Topology) -> Vec<String> {
    node.l3_caches().iter().map(ToString::to_string).collect()
}

fn memory_only(node: &Topology) -> Vec<u32> {
    node.numa().iter().filter(|numa| numa.memory_only).map(|numa| numa.id).collect()
}

#[test]
fn each_gcd_of_an_mi250x_has_an_l3_cache() {
    let node = builtin("mi250x");
    assert_eq!(node.l3_caches().len(), 8);
    assert!(node.gpus().iter().all(|gpu| node.l3_caches().contains(&gpu.cpus)));
}

#[test]
fn sysfs_gives_l3_caches_and_the_nodes_that_have_only_memory() {
    let directory = tempfile::tempdir().unwrap();
    let tree = Sysfs::host(directory.path(), 1, 1, 4, 1);
    for cpu in 0..4 {
        let cache = format!("sys/devices/system/cpu/cpu{cpu}/cache/index3");
        tree.write(format!("{cache}/level"), 3);
        tree.write(format!("{cache}/shared_cpu_list"), if cpu < 2 { "0-1" } else { "2-3" });
    }
    tree.write("sys/devices/system/node/node1/cpulist", "");
    tree.write("sys/devices/system/node/node2/cpulist", "");
    tree.write("sys/devices/system/node/has_memory", "0-1");
    let node = live::discover(tree.root()).unwrap();
    assert_eq!((caches(&node), memory_only(&node)), (vec!["0-1".into(), "2-3".into()], vec![1]));
    assert_eq!(read(serde_json::to_vec(&node).unwrap()), node);
}

#[test]
fn hwloc_gives_them_too() {
    let node = read(
        r#"<topology><object type="Machine" cpuset="0xf">
        <object type="NUMANode" os_index="0" cpuset="0xf" local_memory="4096"/>
        <object type="NUMANode" os_index="1" cpuset="0xf" local_memory="4096"/>
        <object type="L3Cache" cpuset="0x3"/><object type="Cache" depth="3" cpuset="0xc"/>
        </object></topology>"#,
    );
    assert_eq!((caches(&node), memory_only(&node)), (vec!["0-1".into(), "2-3".into()], vec![1]));
}
