//! A check that is not simulated: a DGX-1 of the stand-ins for CUDA and NVML.

use tempfile::TempDir;
use topobind_node::topology::Topology;

use crate::common::Run;
use crate::cuda::Cuda;
use crate::drill::Drill;
use crate::nvml::Nvml;
use crate::sysfs;

pub struct Node {
    root: TempDir,
    pub cuda: Cuda,
    pub nvml: Nvml,
}

impl Node {
    /// Some of its GPUs have one of the traits of [`Cuda`].
    pub fn dgx1(traits: &[(usize, &str)]) -> Self {
        let (root, minors) = (TempDir::new().unwrap(), [0, 1, 2, 3, 4, 5, 6, 7]);
        sysfs::dgx1(root.path(), minors);
        let nvml = Nvml::dgx1(&root.path().join("lib"), minors);
        Self { root, nvml, cuda: Cuda::of(&Topology::builtin("dgx1").unwrap(), traits) }
    }

    /// `check --drain` in the place of the cluster's first node.
    pub fn patrol(&self, drill: &Drill) -> Run {
        self.check(drill, "--drain")
    }

    pub fn check(&self, drill: &Drill, options: &str) -> Run {
        let (cuda, root) = (self.cuda.path().display(), self.root.path().display());
        drill.cluster.sh(&format!(
            "LD_LIBRARY_PATH={cuda}:{root}/lib ./check check {options} --node {} --state topobind \
             --sysroot {root} --kibibytes 64 --deadline 120",
            drill.node
        ))
    }
}
