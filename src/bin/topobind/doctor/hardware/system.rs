//! The versions that a bug report needs.

use std::path::{Path, PathBuf};

use serde::Serialize;
use topobind_node::sys::tree::Entry;
use topobind_node::topology::Vendor;

#[derive(Serialize)]
pub struct System {
    /// Whether the devices are files that stand in for hardware.
    #[serde(skip)]
    pub simulated: bool,
    pub topobind: &'static str,
    pub os: Option<String>,
    pub kernel: String,
    pub machine: String,
    pub driver: Option<String>,
    pub runtime: Option<String>,
    /// The file that the runtime was loaded from.
    pub library: Option<PathBuf>,
}

/// All but the driver and the runtime, which depend on the GPUs' vendor.
pub(super) fn describe(root: &Path) -> System {
    let uname = rustix::system::uname();
    let release = std::fs::read_to_string("/etc/os-release").unwrap_or_default();
    let os = release.lines().find_map(|line| line.strip_prefix("PRETTY_NAME="));
    let devices = rustix::fs::statfs(root.join("sys/bus/pci/devices"));
    System {
        simulated: root != Path::new("/")
            || devices.is_ok_and(|filesystem| filesystem.f_type != libc::SYSFS_MAGIC),
        topobind: env!("CARGO_PKG_VERSION"),
        os: os.map(|name| name.trim_matches('"').to_owned()),
        kernel: uname.release().to_string_lossy().into_owned(),
        machine: uname.machine().to_string_lossy().into_owned(),
        driver: None,
        runtime: None,
        library: None,
    }
}

/// The kernel module with its version, if it is loaded.
pub(super) fn driver(root: &Path, vendor: Vendor) -> Option<String> {
    let name = vendor.info().driver.name;
    let root = Entry::root(&root);
    let module = root.join("sys/module").join(name);
    if let Some(version) = module.value::<String>("version") {
        return Some(format!("{name} {version}"));
    }
    // A container may show NVIDIA's own file and no modules.
    match root.value::<String>(&format!("proc/driver/{name}/version")) {
        Some(text) => text.lines().next().map(str::to_owned),
        None if module.names().is_empty() => None,
        None => Some(format!("{name}, as it comes with the kernel")),
    }
}
