//! `--topology`, as a user meets it.

use std::fs;
use std::path::Path;
use std::process::Command;

use tempfile::tempdir;
use topobind_node::topology;

use crate::common::{PROGRAM, Run, topobind};
use crate::{assert_same_machine, builtin, links, read, samples, sysfs};

/// An archive of a directory, made by the system's tar.
pub fn tar(directory: &Path) -> Vec<u8> {
    Command::new("tar").arg("-cC").arg(directory).arg(".").output().unwrap().stdout
}

fn piped(input: impl AsRef<[u8]>) -> Run {
    Run::of(Command::new(PROGRAM).args(["topo", "--json", "--topology", "-"]), input)
}

#[test]
fn standard_input_is_merged_with_a_file_whatever_its_name() {
    let directory = tempdir().unwrap();
    let file = directory.path().join("node é.json");
    fs::write(&file, samples::flat_hwloc()).unwrap();
    let mut command = Command::new(PROGRAM);
    let run = Run::of(
        command.args(["topo", "--json", "--topology"]).arg(&file).args(["--topology", "-"]),
        samples::rccl(),
    )
    .exits(0);
    assert_same_machine(&read(run.stdout), &builtin("mi250x"));
    assert_eq!(run.stderr, "");
}

#[test]
fn what_a_source_lacks_is_a_warning() {
    piped(samples::flat_hwloc()).exits(0).says("no real XGMI link widths");
}

#[test]
fn bad_input_exits_with_2_and_names_the_source_and_line() {
    piped(&samples::dgx1_smi()[..200]).exits(2).says("standard input: line 4");
    topobind(["topo", "--topology", "mi25x"])
        .exits(2)
        .says("neither a file nor a built-in machine (mi250x, ");
    let directory = tempdir().unwrap();
    topobind(["topo", "--topology", directory.path().to_str().unwrap()])
        .exits(2)
        .says("neither a KFD tree");
}

#[test]
fn an_archive_is_read_like_its_directory_and_refused_when_cut_off() {
    let (root, out) = (tempdir().unwrap(), tempdir().unwrap());
    sysfs::mi250x(root.path(), 2);
    assert_eq!(
        read(piped(tar(root.path())).exits(0).stdout),
        topology::load(&[root.path()]).unwrap()
    );

    let packed = out.path().join("kfd.tar.gz");
    let above = root.path().join(sysfs::KFD).join("..");
    Run::of(Command::new("tar").arg("-czf").arg(&packed).arg("-C").arg(above).arg("topology"), "")
        .exits(0);
    let bytes = fs::read(&packed).unwrap();
    assert_eq!(links(&read(piped(&bytes).exits(0).stdout)), links(&builtin("mi250x")));
    for end in [bytes.len() / 2, bytes.len() - 3] {
        piped(&bytes[..end]).exits(2).says("damaged or cut off");
    }
    assert!(
        topology::load(&[packed])
            .unwrap_err()
            .to_string()
            .contains("only the topobind command reads archives")
    );
}
