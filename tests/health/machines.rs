//! Nodes that a check discovers and tests through a GPU runtime.

use std::path::Path;
use std::process::Command;

use crate::common::{PROGRAM, Run};
use crate::cuda::{Cuda, Fault};
use crate::nvml::Nvml;
use crate::rocm::Rocm;
use crate::support::{Node, machine_of, outcome};
use crate::sysfs::{self, MI210_BUSES, Sysfs};

/// The data really moves, so the transfers are small unless the options give a size.
fn small(options: &str) -> String {
    let size = if options.contains("--kibibytes") { "" } else { "--kibibytes 64" };
    format!("--json {size} {options}")
}

/// A node with AMD's real runtime.
pub struct Amd {
    pub node: Node,
    pub rocm: Rocm,
}

impl Amd {
    pub fn new(write: impl FnOnce(&Path) -> Sysfs) -> Option<Self> {
        Some(Self { node: Node::new(), rocm: Rocm::new(write)? })
    }

    /// So many MI210, in hives of four.
    pub fn cards(count: usize) -> Option<Self> {
        Self::new(|root| sysfs::cards(root, &MI210_BUSES[..count], 90010))
    }

    pub fn command(&self, options: &str) -> Command {
        let root = self.rocm.root().display();
        let plain = self.node.command(&small(&format!("--sysroot {root} {options}")));
        let mut command = self.rocm.command(PROGRAM);
        let variables = plain.get_envs().filter(|(name, _)| *name != "LD_LIBRARY_PATH");
        command.envs(variables.filter_map(|(name, value)| Some((name, value?))));
        command.current_dir(self.node.path(".")).args(plain.get_args());
        command
    }

    #[track_caller]
    pub fn check(&self, options: &str) -> Run {
        Run::of(&mut self.command(options), "")
    }
}

/// A node with the stand-ins for CUDA and NVML, whose sysfs is in `root`.
pub struct Nvidia {
    pub node: Node,
    pub cuda: Cuda,
    pub nvml: Nvml,
    pub tree: Sysfs,
    machine: &'static str,
}

impl Nvidia {
    /// Some of its GPUs have one of the traits of [`Cuda`].
    pub fn dgx1(traits: &[(usize, &str)]) -> Self {
        let (node, minors) = (Node::new(), [2, 3, 0, 1, 6, 7, 4, 5]);
        let tree = sysfs::dgx1(&node.path("root"), minors);
        let nvml = Nvml::dgx1(&node.path("lib"), minors);
        Self { node, nvml, tree, cuda: Cuda::of(&machine_of("dgx1"), traits), machine: "dgx1" }
    }

    pub fn dgx_h100() -> Self {
        let (node, machine) = (Node::new(), "dgx-h100");
        let (tree, nvml) = (sysfs::dgx_h100(&node.path("root")), Nvml::dgx_h100(&node.path("lib")));
        Self { node, nvml, tree, cuda: Cuda::of(&machine_of(machine), &[]), machine }
    }

    /// Has every call of a function fail with a status, on one GPU or on all.
    pub fn fail(&self, function: &str, device: Option<&str>, status: i32) -> &Self {
        self.cuda.inject(Fault { function, device, status, ..Fault::default() });
        self
    }

    /// Has the kernel log a message.
    pub fn log(&self, message: &str) -> &Self {
        let known = std::fs::read_to_string(self.tree.root().join("dev/kmsg")).unwrap_or_default();
        self.tree.write("dev/kmsg", format!("{known}3,{},1000,-;{message}", known.lines().count()));
        self
    }

    pub fn xid(&self, gpu: usize, text: &str) -> &Self {
        let pci = machine_of(self.machine).gpus()[gpu].pci.unwrap().to_string();
        self.log(&format!("NVRM: Xid (PCI:{}): {text}", pci.trim_end_matches(".0")))
    }

    /// The node has been up for so many seconds.
    pub fn uptime(&self, seconds: u32) -> &Self {
        self.tree.write("proc/uptime", format!("{seconds}.00 0.00"));
        self
    }

    /// Gives the node another boot and an empty log. Counters are the caller's to reset.
    pub fn reboot(&self) -> &Self {
        let id = "proc/sys/kernel/random/boot_id";
        self.tree.write(
            id,
            std::fs::read_to_string(self.tree.root().join(id)).unwrap().trim().to_owned() + "1",
        );
        self.tree.write("dev/kmsg", "6,0,0,-;Linux version");
        self
    }

    /// Writes a file of the port of one of a DGX-1's four adapters.
    pub fn port(&self, adapter: usize, file: &str, text: &str) -> &Self {
        let device = format!("sys/bus/pci/devices/0000:{}:00.0", ["05", "09", "84", "88"][adapter]);
        self.tree.write(format!("{device}/infiniband/mlx5_{adapter}/ports/1/{file}"), text);
        self
    }

    pub fn ports_up(&self) -> &Self {
        (0..4).fold(self, |node, at| {
            node.port(at, "state", "4: ACTIVE").port(at, "rate", "100 Gb/sec (4X EDR)");
            node.port(at, "link_layer", "InfiniBand").port(at, "counters/link_downed", "0")
        })
    }

    /// The verdict and the findings of a look at all GPUs that moves no data.
    #[track_caller]
    pub fn look(&self, options: &str) -> String {
        outcome(&self.check(&format!("--epilog --gres 0-7 {options}")))
    }

    /// Gives the GPUs other traits, and takes back the injected faults.
    pub fn with(&mut self, traits: &[(usize, &str)]) -> &Self {
        self.cuda = Cuda::of(&machine_of(self.machine), traits);
        self
    }

    pub fn command(&self, options: &str) -> Command {
        let libraries = std::env::join_paths([self.cuda.path(), self.nvml.directory()]).unwrap();
        let mut command = self.node.command(&small(&format!("--sysroot root {options}")));
        command.env("LD_LIBRARY_PATH", libraries);
        command
    }

    #[track_caller]
    pub fn check(&self, options: &str) -> Run {
        Run::of(&mut self.command(options), "")
    }
}
