//! From Slurm's numbers for GPUs to the GPUs that a job will really get. The prolog, the check
//! between jobs and `doctor` all go this way.

use std::path::Path;
use std::time::Instant;

use topobind_node::idset::IdSet;
use topobind_node::slurm::conf::{self, GresGpus, GresIndex, SlurmConf};
use topobind_node::slurm::controller::{Controller, ControllerError};
use topobind_node::slurm::scontrol::Scontrol;
use topobind_node::sys::child;
use topobind_node::topology::visibility::{
    self, Detection, GresError, GresOrder, Visibility, is_mig,
};
use topobind_node::topology::{GpuIndex, Topology, Vendor};

/// Why it is not known what Slurm makes of a node's GPUs.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Conf(#[from] conf::Error),
    #[error("only the controller knows a dynamic node's GPUs, and {0}")]
    Dynamic(#[from] ControllerError),
}

/// What Slurm makes of one node's GPUs.
pub struct NodeGres<'a> {
    conf: &'a SlurmConf,
    topology: &'a Topology,
    /// The command, which asks a vendor's library as a child.
    program: &'a Path,
    pub gpus: GresGpus,
    pub constrained: bool,
}

impl<'a> NodeGres<'a> {
    pub fn new(
        conf: &'a SlurmConf,
        gpus: GresGpus,
        topology: &'a Topology,
        program: &'a Path,
    ) -> Result<Self, Error> {
        Ok(Self { conf, topology, program, gpus, constrained: conf.constrains_devices()? })
    }

    /// A node's GPUs by Slurm's files, and for a dynamic node by the controller's word too.
    pub fn declared(conf: &SlurmConf, node: &str, until: Instant) -> Result<GresGpus, Error> {
        let gpus = conf.gpus(node)?;
        if gpus.count.is_some() || !conf.allows_dynamic_nodes() {
            return Ok(gpus);
        }
        let status = Controller::on_path(node, Some(conf.path()))?.status(until)?;
        Ok(conf.gpus_of_dynamic(node, &status.gres)?)
    }

    /// Whether a job gets the GPUs whose files have its indices, and not those with such ordinals.
    fn goes_by_files(&self) -> bool {
        self.constrained || self.gpus.by_uuid || self.topology.gpus().iter().any(is_mig)
    }

    pub fn order(&self, until: Instant) -> Result<GresOrder, GresError> {
        let Some(method) = self.gpus.autodetect.as_deref() else {
            return Ok(GresOrder::of_files(self.topology, &self.gpus));
        };
        let detection = self.detection(method, until);
        let detection =
            detection.map_err(|cause| GresError::Detection { method: method.into(), cause })?;
        GresOrder::detected(self.topology, &self.gpus, &detection)
    }

    /// An error completes a sentence about the method.
    fn detection(&self, method: &str, until: Instant) -> Result<Detection, String> {
        let finds_a_gpu = |method| {
            self.topology.gpus().iter().any(|gpu| Some(gpu.vendor) == Vendor::detected_by(method))
        };
        // `full` takes the first of nvml, nvidia, rsmi and amd that is installed and finds a GPU.
        let has_plugin = |name| self.conf.has_plugin(name) == Some(true);
        let has_rsmi = || {
            let listed = self.ask(&["doctor", "--list-devices", "rsmi"], until);
            listed.map_or(Instant::now() >= until, |files| !files.trim().is_empty())
        };
        let method = match method {
            "full" if !finds_a_gpu("nvml") && has_plugin("gpu_amd.so") => {
                if has_plugin("gpu_rsmi.so") && has_rsmi() { "rsmi" } else { "amd" }
            }
            "full" if !finds_a_gpu("nvml") => "rsmi",
            "full" => match self.conf.has_plugin("gpu_nvml.so") {
                Some(true) if self.ask(&["topo", "--require-nvml"], until).is_ok() => "nvml",
                Some(_) => "nvidia",
                None => {
                    return Err("depends on Slurm's plugins, and no PluginDir names them".into());
                }
            },
            named => named,
        };
        match method {
            "nvml" if self.topology.gpus().iter().any(is_mig) => {
                let version =
                    Scontrol::on_path(Some(self.conf.path())).and_then(|it| it.version(until));
                let version =
                    version.map_err(|error| format!("depends on Slurm's release, and {error}"))?;
                Ok(Detection::Nvml { sorts_mig: version >= vec![23, 2, 7] })
            }
            "nvml" => Ok(Detection::Nvml { sorts_mig: true }),
            "nvidia" => Ok(Detection::Nvidia),
            "amd" => Ok(Detection::Amd),
            "rsmi" => match self.ask(&["doctor", "--list-devices", "rsmi"], until) {
                Ok(files) => Ok(Detection::Rsmi(files.lines().map(Into::into).collect())),
                Err(cause) => Err(format!("follows ROCm SMI, and asking that {cause}")),
            },
            _ => Err("finds neither AMD's nor NVIDIA's GPUs".to_owned()),
        }
    }

    /// What the command prints. It may hang in a vendor's library.
    fn ask(&self, arguments: &[&str], until: Instant) -> Result<String, String> {
        let mut command = child::clean_command(self.program);
        command.args(arguments);
        command.envs(std::env::var_os("LD_LIBRARY_PATH").map(|path| ("LD_LIBRARY_PATH", path)));
        match child::run(&mut command, until.saturating_duration_since(Instant::now())) {
            Ok(outcome) if outcome.succeeded() => {
                Ok(String::from_utf8_lossy(&outcome.stdout).into())
            }
            Ok(outcome) => Err(outcome.describe()),
            Err(error) => Err(format!("failed: {error}")),
        }
    }

    /// The GPUs that a job with these indices gets, rising. `order` is called only if it matters.
    pub fn resolve(
        &self,
        held: &IdSet,
        order: impl FnOnce() -> Result<GresOrder, GresError>,
    ) -> Result<Vec<GpuIndex>, GresError> {
        let mut gpus: Vec<GpuIndex> = if self.goes_by_files() {
            let order = order()?;
            held.iter().map(|index| order.gpu(GresIndex(index))).collect::<Result<_, _>>()?
        } else {
            let leaves_some = self.gpus.count.is_some_and(|n| n < self.topology.gpus().len());
            let order = if leaves_some { order().ok() } else { None };
            let unmanaged = order.map(|order| order.unmanaged(self.topology)).unwrap_or_default();
            visibility::by_ordinals(&Visibility::here(self.topology), &self.gpus, held, &unmanaged)?
        };
        gpus.sort();
        gpus.dedup();
        Ok(gpus)
    }
}
