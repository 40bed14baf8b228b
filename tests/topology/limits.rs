//! Input at and past the limits.

use topobind_node::topology;
use topobind_node::topology::read::archive;

use crate::sysfs::{KFD, KfdGpu, Sysfs};
use crate::{read, refused, samples};

#[test]
fn input_past_each_limit_is_refused() {
    for (_, input, words) in samples::past_limits() {
        refused(input, None, words);
    }
}

#[test]
fn a_node_of_256_gpus_is_read() {
    let node = read(samples::nvidia_smi(
        256,
        |_, _| "NV18".into(),
        |gpu| [format!("{gpu},999"), "0".into()],
    ));
    assert_eq!(node.gpus().len(), 256);
    assert_eq!(read(serde_json::to_vec_pretty(&node).unwrap()), node);
}

#[test]
fn an_endless_file_is_refused() {
    assert!(topology::load(&["/dev/zero"]).unwrap_err().to_string().contains("16 MiB"));
}

#[test]
fn a_kfd_tree_past_its_limits_is_refused() {
    let root = tempfile::tempdir().unwrap();
    let tree = Sysfs::host(root.path(), 1, 1, 1, 1);
    tree.kfd();
    let cause = || topology::load(&[root.path()]).unwrap_err().to_string();
    (0..257).for_each(|gpu| tree.kfd_gpu(gpu, &KfdGpu::default()));
    assert!(cause().contains("256 GPUs"), "{}", cause());
    std::fs::remove_dir_all(root.path().join(KFD).join("nodes/257")).unwrap();
    (0..1281)
        .for_each(|link| tree.write(format!("{KFD}/nodes/1/io_links/{link}/properties"), "type 2"));
    assert!(cause().contains("1280 links"), "{}", cause());
    tree.write(format!("{KFD}/nodes/0/properties"), " ".repeat(64 << 10));
    assert!(cause().contains("65536 bytes"), "{}", cause());
}

#[test]
fn an_archive_that_unpacks_to_too_much_is_refused() {
    let cause = |bytes: &[u8]| archive::read(bytes).unwrap_err().to_string();
    assert!(cause(&samples::archive_past_limit(1 << 20)).contains("128 MiB"));
    assert!(cause(&samples::archive_past_limit(0)).contains("140000 members"));
    assert!(cause(&samples::gzip(&[0; 1 << 20]).repeat(17)).contains("16 MiB"));
}
