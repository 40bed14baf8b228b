//! The `--topology` option, which names the node that a subcommand works on.

use std::path::{Path, PathBuf};
use std::time::Duration;

use topobind_node::topology::read::archive;
use topobind_node::topology::{Facts, Topology, limits};

use crate::failure::Failure;
use crate::input;

/// How long NVML may take before the PCI tree decides.
pub const NVML_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(clap::Args, Clone, Debug)]
pub struct NodeArgs {
    /// The node to work on, instead of this one
    ///
    /// A built-in machine (mi250x, mi300x, mi300x-cpx, dgx1, dgx-h100, dgx-b200, gh200-4, gb200-4),
    /// `-` for standard input, or a file or directory: a snapshot, hwloc XML, NCCL or RCCL XML, the output of `nvidia-smi topo
    /// -m`, `rocm-smi` or `amd-smi topology`, or a KFD tree as a directory or .tar.gz. Given again,
    /// later sources fill what earlier ones lack.
    #[arg(long = "topology", value_name = "SOURCE")]
    sources: Vec<PathBuf>,

    /// Read the running node's /sys and /proc below this directory
    #[arg(long, value_name = "DIR", default_value = "/", hide = true)]
    sysroot: PathBuf,
}

impl NodeArgs {
    /// The sources that the user named. None means the running node.
    pub fn sources(&self) -> &[PathBuf] {
        &self.sources
    }

    /// Takes these sources, unless the user named some.
    pub fn default_to(&mut self, sources: Vec<PathBuf>) {
        if self.sources.is_empty() {
            self.sources = sources;
        }
    }

    /// The root of the running node's files.
    pub fn sysroot(&self) -> &Path {
        &self.sysroot
    }

    /// Reads the node, and warns of what its sources lack. The running node may have no GPU.
    pub fn load(&self) -> Result<Topology, Failure> {
        self.load_with(NVML_TIMEOUT, false)
    }

    /// The same with a limit of its own for NVML, whose failure is an error if it is `required`.
    pub fn load_with(&self, timeout: Duration, required: bool) -> Result<Topology, Failure> {
        let node = if self.sources.is_empty() {
            match topobind_gpu::discovery::discover_with_nvml(&self.sysroot, timeout)? {
                (_, Some(cause)) if required => return Err(Failure::untested(cause)),
                (node, _) => node,
            }
        } else {
            Facts::merge_all(self.sources.iter().map(|source| read(source)))?
        };
        node.notes().iter().for_each(|note| log::warn!("{note}"));
        Ok(node)
    }

    /// Reads the running node as the plugin sees it: named sources are put in its runtime's order.
    /// Also gives why NVML was not used, if it should have been.
    pub fn load_running(&self) -> Result<(Topology, Option<String>), Failure> {
        if self.sources.is_empty() {
            let (node, fault) =
                topobind_gpu::discovery::discover_with_nvml(&self.sysroot, NVML_TIMEOUT)?;
            return Ok((node, fault.map(|cause| cause.to_string())));
        }
        Ok((Facts::merge_all_on(&self.sysroot, self.sources.iter().map(|it| read(it)))?, None))
    }
}

fn read(source: &Path) -> Result<(String, Facts), Failure> {
    let name = input::name(source);
    let facts = if source == Path::new("-") {
        archive::read(&input::bytes(source, limits::FILE_BYTES)?)
            .map_err(|error| error.within(&name))?
    } else {
        Facts::open_with(source, archive::read)?
    };
    Ok((name, facts))
}
