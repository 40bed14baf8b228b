//! Nodes whose GPUs slurmd finds by itself, in an order that is neither PCI's nor the runtime's.
//!
//! The device files that a job can open are the truth.

use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

use tempfile::TempDir;
use topobind_node::idset::IdSet;

use crate::cluster::{Setup, cgroups_or_skip, release};
use crate::common::{Run, not_in_this_slurm, skip};
use crate::doctor::assert_sound;
use crate::drill::Drill;
use crate::sysfs::{self, MI250X_GCDS};

/// Each NVIDIA GPU's `/dev/nvidiaN`, in PCI order.
const MINORS: [u32; 8] = [2, 3, 6, 7, 0, 1, 4, 5];
/// Each AMD GPU's `/sys/class/drm/cardN`, in the runtime's order.
const CARDS: [u32; 8] = [5, 4, 7, 6, 1, 0, 3, 2];

fn dgx1() -> TempDir {
    let root = TempDir::new().unwrap();
    let tree = sysfs::dgx1(root.path(), MINORS);
    std::fs::create_dir(root.path().join("dev")).unwrap();
    for (bus, minor) in sysfs::DGX1_BUSES.into_iter().zip(MINORS) {
        tree.write(format!("sys/bus/pci/drivers/nvidia/0000:{bus:02x}:00.0/local_cpulist"), "0-63");
        // Major 120 is kept for local use, so no driver answers.
        let mut mknod = Command::new("mknod");
        mknod.arg(root.path().join(format!("dev/nvidia{minor}")));
        Run::of(mknod.args(["c", "120", &minor.to_string()]), "").exits(0);
    }
    root
}

/// A Frontier node with what ROCm SMI reads of it.
fn mi250x() -> TempDir {
    let root = TempDir::new().unwrap();
    let tree = sysfs::mi250x(root.path(), 1);
    tree.complete_kfd();
    for class in ["drm", "kfd"] {
        std::fs::create_dir_all(root.path().join("sys/class").join(class)).unwrap();
    }
    symlink("/sys/devices/virtual/kfd/kfd", root.path().join("sys/class/kfd/kfd")).unwrap();
    // The library leaves its locks there.
    tree.write("dev/shm/own", "");
    for (gpu, (bus, _)) in MI250X_GCDS.into_iter().enumerate() {
        let device = format!("devices/{}", sysfs::on_root_port(0, bus & !3, bus));
        tree.write(format!("sys/{device}/drm/renderD{}/dev", 128 + gpu), "");
        tree.write(format!("sys/{device}/vbios_version"), "113-D65201-042");
        let card = format!("card{}", CARDS[gpu]);
        tree.write(format!("sys/{device}/drm/{card}/dev"), "");
        let real = format!("/sys/{device}/drm/{card}");
        symlink("../..", root.path().join(&real[1..]).join("device")).unwrap();
        symlink(real, root.path().join("sys/class/drm").join(card)).unwrap();
    }
    root
}

fn discovering(setup: Setup, root: &Path) -> Drill {
    let drill = Drill::of(setup.constrained().sysroot(root));
    drill.discover();
    drill
}

/// The GPUs, by PCI order, that a job can open.
fn nvidia_job(drill: &Drill, options: &str) -> IdSet {
    let list = "for minor in {0..7}; do if [ -w /dev/nvidia$minor ]; then echo $minor; fi; done";
    let run = drill.cluster.sh(&format!("srun {options} bash -c '{list}'")).exits(0);
    let gpu = |minor: &str| MINORS.iter().position(|it| it.to_string() == minor).unwrap() as u32;
    run.stdout.lines().map(gpu).collect()
}

#[track_caller]
fn assert_verified(drill: &Drill, gpus: &IdSet) {
    let lines = drill.logged();
    assert!(lines.last().unwrap().ends_with(&format!("verified on GPU {gpus}")), "{lines:?}");
}

/// Jobs of growing size reveal the whole order.
#[track_caller]
fn assert_follows_minors(drill: &Drill, unmanaged: &str) {
    for count in [1, 3, 5] {
        // Slurm hides no GPU that it does not hand out.
        let opens = nvidia_job(drill, &format!("--gpus={count}"));
        let opens = opens.difference(&unmanaged.parse().unwrap());
        assert!(opens.len() == count && opens != (0..count as u32).collect(), "{opens}");
        assert_verified(drill, &opens);
    }
}

/// Whether this Slurm has a behaviour, and a cluster can constrain devices. If not, says so.
pub fn from_release(first: u32, what: &str) -> bool {
    let has_it = release() >= first;
    if !has_it {
        not_in_this_slurm(what);
    }
    has_it && cgroups_or_skip()
}

#[test]
fn autodetect_nvidia_goes_by_the_device_minors() {
    if from_release(2411, "AutoDetect=nvidia") {
        let root = dgx1();
        let setup = Setup::plugin("").gres("AutoDetect=nvidia").conf("PrologFlags=Alloc");
        assert_follows_minors(&discovering(setup, root.path()), "");
    }
}

#[test]
fn autodetect_takes_the_first_files_where_slurm_hands_out_fewer_gpus() {
    if from_release(2411, "AutoDetect=nvidia") {
        let root = dgx1();
        let setup = Setup::plugin("").gres("AutoDetect=nvidia").env("NODE_GRES", "gpu:v100:6");
        assert_follows_minors(&discovering(setup, root.path()), "2-3");
    }
}

#[test]
fn autodetect_full_is_followed_and_is_a_dynamic_nodes_default() {
    if from_release(2605, "AutoDetect=full") {
        let root = dgx1();
        assert_follows_minors(
            &discovering(Setup::plugin("").gres("AutoDetect=full"), root.path()),
            "",
        );
        let bare = Setup::plugin("").gres("#").dynamic().env("NODE_GRES", "");
        assert_follows_minors(&discovering(bare, root.path()), "");
    }
}

#[test]
fn a_dynamic_nodes_types_are_in_the_order_that_it_registered() {
    if !cgroups_or_skip() {
        return;
    }
    let gres =
        "Name=gpu Type=a File=@DEV@/renderD[128-131]\nName=gpu Type=b File=@DEV@/renderD[132-135]";
    let setup = Setup::plugin("").constrained().dynamic().conf("PrologFlags=Alloc").gres(gres);
    let drill = Drill::of(setup.env("NODE_GRES", "gpu:b:4,gpu:a:4"));
    for options in ["--gpus=a:3", "--gpus=b:3", "--gres=gpu:a:1,gpu:b:2"] {
        assert_verified(&drill, &drill.cluster.srun(options).remove(0).opens);
    }
    assert_sound(&drill);
}

/// Slurm's plugin and AMD's library are both the real ones.
#[test]
fn autodetect_rsmi_goes_by_the_librarys_own_list() {
    if !Path::new("/usr/share/doc/slurm-wlm-rsmi-plugin").exists() {
        // It is installed beside the machine's own Slurm only.
        let lacks = if release() == 2205 { skip } else { not_in_this_slurm };
        return lacks("slurm-wlm-rsmi-plugin");
    }
    if !cgroups_or_skip() {
        return;
    }
    let root = mi250x();
    let setup = Setup::plugin("").gres("AutoDetect=rsmi").conf("PrologFlags=Alloc");
    let drill = discovering(setup, root.path());
    let mut differs = false;
    for count in [1, 3, 6] {
        let task = drill.cluster.srun(&format!("--gpus={count}")).remove(0);
        assert_verified(&drill, &task.opens);
        differs |= task.opens != task.var("SLURM_STEP_GPUS").unwrap().parse().unwrap();
    }
    assert!(differs, "Slurm's order is the runtime's, which shows nothing");
    assert_sound(&drill);
}

/// Vendors' tools list the GPUs by PCI address, and this node's runtime counts in another order.
#[test]
fn a_named_source_in_another_order_does_not_mislead_the_prolog_or_doctor() {
    if !cgroups_or_skip() {
        return;
    }
    let (root, sorted) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    sysfs::mi210(root.path());
    let mut buses = sysfs::MI210_BUSES;
    buses.sort_unstable();
    sysfs::cards(sorted.path(), &buses, 90010);
    let setup = Setup::plugin("").conf("PrologFlags=Alloc").constrained().sysroot(root.path());
    let drill = Drill::of(setup);
    let record = format!("topobind topo --json --sysroot {} >node.json", sorted.path().display());
    drill.cluster.sh(&record).exits(0);
    drill.configure("topology=@DIR@/node.json");

    let gpu = drill.cluster.srun("--gpus=1")[0].opens.first().unwrap();
    drill.faults(&format!("missing:{gpu}"));
    let address = format!("0000:{:02x}:00.0 (GPU {gpu})", sysfs::MI210_BUSES[gpu as usize]);
    let reason = drill.refuses("--gpus=1");
    assert!(reason.contains(&address), "{reason}");
    drill.resume();
    drill.faults("");
    assert_sound(&drill);
}
