//! A node's GPUs as generic resources: `gres.conf` merged with the node's `Gres=`.

use std::collections::BTreeSet;
use std::path::PathBuf;

use super::Error;
use super::file::{ConfFile, Line};
use super::lists::Lists;
use super::node::NodeLine;
use crate::slurm::resources::{self, Resource};

/// Slurm's number for a GPU of a node, which need not be the runtime's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct GresIndex(pub u32);

/// What Slurm is told about one node's GPUs.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct GresGpus {
    /// The library that finds and orders them, in lower case. `None` if that is off.
    pub autodetect: Option<String>,
    /// Each GPU's device files. Without `autodetect` they are in the order of [`GresIndex`].
    pub files: Vec<Vec<PathBuf>>,
    /// How many its `Gres=` gives it. `None` if that is not known.
    pub count: Option<usize>,
    /// Whether several jobs can hold one GPU, through shards or MPS.
    pub shared: bool,
    /// Each type in its `Gres=`, in lower case and empty for none, and how many GPUs have it.
    pub types: Vec<(String, usize)>,
    /// Whether a job can ask for more than one type.
    pub has_several_types: bool,
    /// The flags that choose which lists of GPUs Slurm sets, such as `amd_gpu_env`, in lower case.
    pub env_flags: Vec<String>,
    /// Whether Slurm names them to jobs by UUID, and not by index.
    pub by_uuid: bool,
    /// Each `Cores=` of their lines.
    pub cores: Vec<String>,
}

impl GresGpus {
    /// From the content of `slurm.conf` and of `gres.conf`.
    pub fn of(node: &str, main: &ConfFile, gres: &ConfFile) -> Result<Self, Error> {
        let mut lists = Lists::new();
        let line = NodeLine::find(node, main, &mut lists)?;
        Self::merge(node, line.map(|line| line.get("Gres").unwrap_or_default()), gres, &mut lists)
    }

    /// For a dynamic node, whose `Gres=` only the controller knows.
    pub(super) fn of_dynamic(node: &str, declared: &str, gres: &ConfFile) -> Result<Self, Error> {
        let mut gpus = Self::merge(node, Some(declared), gres, &mut Lists::new())?;
        if gpus.autodetect.is_none() && gpus.files.is_empty() && gpus.count != Some(0) {
            // The default of `slurmd -Z`, in the releases that let such a node have GPUs.
            gpus.autodetect = Some("full".to_owned());
        }
        Ok(gpus)
    }

    fn merge(
        node: &str,
        declared: Option<&str>,
        gres: &ConfFile,
        lists: &mut Lists,
    ) -> Result<Self, Error> {
        let mut autodetect = gres.get("AutoDetect");
        let (mut lines, mut devices) = (Vec::new(), Vec::new());
        for line in gres.lines() {
            if let Some(nodes) = line.get("NodeName") {
                if !lists.holds(nodes, node)? {
                    continue;
                }
                autodetect = line.get("AutoDetect").or(autodetect);
            }
            if line.get("Name").is_some_and(|name| name.eq_ignore_ascii_case("gpu")) {
                lines.push(line);
                devices.extend(device_files(line, lists)?.into_iter().map(|files| (line, files)));
            }
        }

        let list = declared.unwrap_or_default();
        let gpus: Vec<Resource<'_>> = resources::parse(list).filter(Resource::is_gpu).collect();
        let values = |key| lines.iter().filter_map(move |line| line.get(key));
        let types = gpus.iter().filter_map(|gpus| gpus.kind).chain(values("Type"));
        let types: BTreeSet<String> = types.map(str::to_ascii_lowercase).collect();
        let autodetect = autodetect.map(str::to_ascii_lowercase).filter(|name| name != "off");
        let flags: Vec<String> =
            values("Flags").flat_map(|flags| flags.split(',')).map(str::to_lowercase).collect();

        let with_count =
            |gpus: &Resource<'_>| (gpus.kind.unwrap_or_default().to_ascii_lowercase(), gpus.count);
        Ok(Self {
            autodetect,
            files: match declared {
                Some(_) => in_order_of_types(devices, &gpus),
                None => devices.into_iter().map(|(_, files)| files).collect(),
            },
            count: declared.map(resources::gpu_count),
            shared: resources::parse(list).any(|resource| resource.is_share_of_gpu()),
            types: gpus.iter().map(with_count).collect(),
            has_several_types: types.len() > 1,
            env_flags: flags.iter().filter(|flag| flag.ends_with("_env")).cloned().collect(),
            by_uuid: flags.iter().any(|flag| flag == "env_uuid"),
            cores: values("Cores").map(str::to_owned).collect(),
        })
    }
}

/// Slurm numbers the GPUs type by type, in the order of `Gres=`, and drops those past each count.
fn in_order_of_types(
    devices: Vec<(&Line, Vec<PathBuf>)>,
    gpus: &[Resource<'_>],
) -> Vec<Vec<PathBuf>> {
    let mut left: Vec<_> = devices.into_iter().map(Some).collect();
    let mut ordered = Vec::new();
    for resource in gpus {
        let fits = |line: &Line| {
            let same = |kind: &str| line.get("Type").is_some_and(|x| x.eq_ignore_ascii_case(kind));
            resource.kind.is_none_or(same)
        };
        let fitting = left.iter_mut().filter_map(|device| device.take_if(|(line, _)| fits(line)));
        ordered.extend(fitting.take(resource.count).map(|(_, files)| files));
    }
    ordered
}

/// `File` names one GPU with each file, and `MultipleFiles` one with all of them.
fn device_files(line: &Line, lists: &mut Lists) -> Result<Vec<Vec<PathBuf>>, Error> {
    if let Some(list) = line.get("MultipleFiles") {
        return Ok(vec![lists.expand(list)?.into_iter().map(PathBuf::from).collect()]);
    }
    let Some(list) = line.get("File").or(line.get("Files")) else { return Ok(Vec::new()) };
    Ok(lists.expand(list)?.into_iter().map(|file| vec![file.into()]).collect())
}
