//! Which GPU each GRES index of a node stands for.

use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use super::{Device, StepError, StepVariables, Visibility, is_mig, package};
use crate::idset::IdSet;
use crate::slurm::conf::{GresGpus, GresIndex};
use crate::topology::{Gpu, GpuIndex, Topology, Vendor};

/// Why a GRES index cannot be resolved with certainty.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum GresError {
    #[error("gres.conf names {}, which is no GPU's device", .0.display())]
    NoOwner(PathBuf),
    #[error("gres.conf names {}, which several GPUs share", .0.display())]
    SharedFile(PathBuf),
    #[error("there is no GPU for index {index}, only {count} in all")]
    Beyond { index: u32, count: usize },
    #[error("AutoDetect={method} {cause}")]
    Detection { method: String, cause: String },
    #[error(transparent)]
    Step(#[from] StepError),
}

/// The way in which slurmd finds the GPUs under `AutoDetect`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Detection {
    /// Through NVML: in PCI order, and the MIG instances of one GPU by their files.
    Nvml {
        /// Whether this Slurm orders MIG instances by their files.
        sorts_mig: bool,
    },
    /// From the files of NVIDIA's driver: in the order of the device minors.
    Nvidia,
    /// Through ROCm SMI, which lists these device files. Its order depends on its release.
    Rsmi(Vec<PathBuf>),
    /// From the files of AMD's driver, since Slurm 26.11: in PCI order, and only whole GPUs.
    Amd,
}

impl Detection {
    /// Its name in `gres.conf`.
    fn method(&self) -> &'static str {
        match self {
            Self::Nvml { .. } => "nvml",
            Self::Nvidia => "nvidia",
            Self::Rsmi(_) => "rsmi",
            Self::Amd => "amd",
        }
    }
}

/// By GRES index, the GPU whose device file Slurm has under that index.
#[derive(Clone, Debug)]
pub struct GresOrder(Vec<Result<GpuIndex, GresError>>);

impl GresOrder {
    /// For a node whose gres.conf lists the files.
    pub fn of_files(node: &Topology, gres: &GresGpus) -> Self {
        Self(gres.files.iter().map(|files| owner(node, files)).collect())
    }

    /// For a node with `AutoDetect`, as Slurm's `_merge_system_gres_conf` orders its GPUs.
    pub fn detected(node: &Topology, gres: &GresGpus, how: &Detection) -> Result<Self, GresError> {
        let doubt = |cause: String| GresError::Detection {
            method: gres.autodetect.clone().unwrap_or_default(),
            cause,
        };
        let mut found = found_by(node, how).map_err(doubt)?;
        let count = gres.count.unwrap_or(found.len());
        if count > found.len() {
            let found = found.len();
            return Err(doubt(format!("finds {found} GPUs here, and Slurm hands out {count}")));
        }
        if count < found.len() {
            let chosen = chosen(node, gres, &found).filter(|chosen| chosen.len() == count);
            let chosen = chosen.ok_or_else(|| {
                doubt(format!("finds {} GPUs, and it is open which {count} it takes", found.len()))
            })?;
            found.retain(|gpu| chosen.contains(&gpu.index));
        }
        Ok(Self(found.iter().map(|gpu| Ok(gpu.index)).collect()))
    }

    pub fn gpu(&self, GresIndex(index): GresIndex) -> Result<GpuIndex, GresError> {
        let beyond = Err(GresError::Beyond { index, count: self.0.len() });
        self.0.get(index as usize).cloned().unwrap_or(beyond)
    }

    /// The GPUs that Slurm does not hand out, such as a display card. In doubt, none.
    pub fn unmanaged(&self, node: &Topology) -> Vec<GpuIndex> {
        if self.0.is_empty() || self.0.iter().any(Result::is_err) {
            return Vec::new();
        }
        node.gpus().iter().map(|gpu| gpu.index).filter(|gpu| !self.0.contains(&Ok(*gpu))).collect()
    }

    /// What the plugin takes for the GPUs of a step that holds these, in a device cgroup.
    /// `believed` are the GPUs that the plugin takes for unmanaged.
    pub fn bound_in_cgroup(
        &self,
        node: &Topology,
        gres: &GresGpus,
        held: &IdSet,
        believed: &[GpuIndex],
    ) -> Result<Vec<GpuIndex>, GresError> {
        let own = held.iter().map(|index| self.gpu(GresIndex(index)));
        let own: Vec<GpuIndex> = own.collect::<Result<_, _>>()?;
        let unmanaged = self.unmanaged(node);
        let is_open = |gpu: &Gpu| own.contains(&gpu.index) || unmanaged.contains(&gpu.index);
        let device = |gpu| if is_open(gpu) { Device::Present } else { Device::Hidden };
        let seen = Visibility::new(node, node.gpus().iter().map(device).collect());
        let variables = step_variables(gres, held, (0..held.len() as u32).collect());
        Ok(variables.gpus(&seen, believed)?.into_iter().map(|(gpu, _)| gpu).collect())
    }
}

/// The GPUs of a job that has no device cgroup, and whose runtime takes Slurm's indices for ordinals.
pub fn by_ordinals(
    seen: &Visibility<'_>,
    gres: &GresGpus,
    held: &IdSet,
    unmanaged: &[GpuIndex],
) -> Result<Vec<GpuIndex>, GresError> {
    match step_variables(gres, held, held.clone()).gpus(seen, unmanaged) {
        Ok(gpus) => Ok(gpus.into_iter().map(|(gpu, _)| gpu).collect()),
        Err(StepError::Unknown { name, count }) => {
            Err(GresError::Beyond { index: name.parse().unwrap_or_default(), count })
        }
        Err(error) => Err(error.into()),
    }
}

/// What Slurm gives a step that holds some GRES indices and is told to use `listed`.
fn step_variables(gres: &GresGpus, held: &IdSet, listed: IdSet) -> StepVariables {
    let list = |set: &IdSet| set.iter().map(|id| id.to_string()).collect::<Vec<_>>().join(",");
    StepVariables::save(|name| match name {
        "SLURM_STEP_GPUS" => Some(list(held)),
        _ => Vendor::find(|info| info.runtime.first_list() == name)
            .filter(|vendor| sets_list(gres, *vendor))
            .map(|_| list(&listed)),
    })
}

/// Whether Slurm gives a step a list of its GPUs for a vendor's runtime.
fn sets_list(gres: &GresGpus, vendor: Vendor) -> bool {
    if gres.env_flags.is_empty() {
        gres.autodetect.as_deref().and_then(Vendor::detected_by).is_none_or(|found| found == vendor)
    } else {
        gres.env_flags.iter().any(|flag| flag == vendor.info().slurm.gres_flag)
    }
}

/// All GPUs that slurmd finds, in its order. An error completes a sentence about the method.
fn found_by<'a>(node: &'a Topology, how: &Detection) -> Result<Vec<&'a Gpu>, String> {
    let vendor = Vendor::detected_by(how.method());
    let mut found: Vec<&Gpu> =
        node.gpus().iter().filter(|gpu| Some(gpu.vendor) == vendor).collect();
    match how {
        Detection::Rsmi(files) => {
            let gpu = |file: &PathBuf| match owner(node, std::slice::from_ref(file)) {
                Ok(gpu) => Ok(node.gpu(gpu)),
                Err(_) => Err(format!("finds {}, which is not one GPU's device", file.display())),
            };
            return files.iter().map(gpu).collect();
        }
        // Whole GPUs come first. An instance's capability number grows with its GPU's device minor.
        Detection::Nvml { sorts_mig: true } => {
            found.sort_by_key(|gpu| is_mig(gpu).then(|| minor(gpu)));
        }
        Detection::Nvml { sorts_mig: false } => {
            let is_apart = |gpu: &&Gpu| package(node, gpu.index) != package(node, found[0].index);
            if found.iter().any(|gpu| is_mig(gpu)) && found.iter().any(is_apart) {
                return Err(
                    "mixes the MIG instances of several GPUs before Slurm 23.02.7".to_owned()
                );
            }
        }
        Detection::Nvidia if found.iter().any(|gpu| is_mig(gpu)) => {
            return Err("does not find MIG instances".to_owned());
        }
        Detection::Nvidia if found.iter().any(|gpu| minor(gpu).is_none()) => {
            return Err("goes by device files, which the topology lacks".to_owned());
        }
        Detection::Nvidia => found.sort_by_key(|gpu| minor(gpu)),
        Detection::Amd if found.iter().any(|gpu| gpu.pci.is_none()) => {
            return Err("goes by PCI addresses, which the topology lacks".to_owned());
        }
        Detection::Amd => {
            found.sort_by_key(|gpu| gpu.pci);
            if found.windows(2).any(|two| two[0].pci == two[1].pci) {
                return Err("does not find compute partitions".to_owned());
            }
        }
    }
    Ok(found)
}

/// The number at the end of a GPU's device file, by which Slurm sorts files.
fn minor(gpu: &Gpu) -> Option<u32> {
    gpu.device.as_ref()?.to_str()?.rsplit(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
}

/// Which of the GPUs Slurm takes where `Gres=` asks for fewer than it finds: those that gres.conf
/// names, or else for each type the first files whose model's name holds it.
fn chosen(node: &Topology, gres: &GresGpus, found: &[&Gpu]) -> Option<Vec<GpuIndex>> {
    if !gres.files.is_empty() {
        return gres.files.iter().map(|files| owner(node, files).ok()).collect();
    }
    if found.iter().any(|gpu| minor(gpu).is_none() || is_mig(gpu)) {
        return None;
    }
    let mut left = found.to_vec();
    left.sort_by_key(|gpu| minor(gpu));
    let mut types: Vec<_> = gres.types.iter().collect();
    types.sort_by_key(|(name, _)| std::cmp::Reverse(name.len()));
    let mut chosen = Vec::new();
    for (name, count) in types {
        let fits = |gpu: &&Gpu| {
            let model = gpu.model.as_deref().unwrap_or_default();
            model.to_ascii_lowercase().replace(' ', "_").contains(name.as_str())
        };
        chosen.extend(left.iter().copied().filter(fits).take(*count).map(|gpu| gpu.index));
        left.retain(|gpu| !chosen.contains(&gpu.index));
    }
    Some(chosen)
}

/// The one GPU whose device is among the files.
fn owner(node: &Topology, files: &[PathBuf]) -> Result<GpuIndex, GresError> {
    let among = |device: &PathBuf| files.iter().any(|file| same_device(file, device));
    let mut owners = node.gpus().iter().filter(|gpu| gpu.device.as_ref().is_some_and(among));
    let file = files.last().cloned().unwrap_or_default();
    match (owners.next(), owners.next()) {
        (Some(gpu), None) => Ok(gpu.index),
        (None, _) => Err(GresError::NoOwner(file)),
        _ => Err(GresError::SharedFile(file)),
    }
}

/// A cgroup goes by device numbers, so `/dev/dri/by-path/...` means the file that it links to.
fn same_device(a: &Path, b: &Path) -> bool {
    let number = |path: &Path| {
        let meta = path.metadata().ok()?;
        meta.file_type().is_char_device().then(|| meta.rdev())
    };
    a == b || number(a).is_some_and(|own| number(b) == Some(own))
}
