//! The variable in which `srun` sends the request to the nodes.
//!
//! Slurm's own word on the binding reaches a task too late to prepare for it, and up to 25.05 not
//! at all on a node with one task. The name begins with `SLURM_`, so it passes `--export=NONE`.

use std::fmt;

use crate::gpu_bind::Request;
use crate::pmix_map::parse_task_counts;

pub const VARIABLE: &str = "SLURM_TOPOBIND";
/// Beside it, where a preset needs it: a [`NodeOrder`]. It is empty if `srun` could not
/// tell, and has said so.
pub(super) const RANK_ZERO: &str = "SLURM_TOPOBIND_RANK0";
/// Set if each tensor group lies within one of Slurm's blocks.
pub(super) const IN_BLOCKS: &str = "SLURM_TOPOBIND_BLOCKS";
/// Set if `srun` has refused a step too late to keep it from starting, and has said why.
pub(super) const REFUSED: &str = "SLURM_TOPOBIND_REFUSED";
/// Slurm's `--gpus`, the only option under which the nodes may get different numbers of them.
pub(super) const GPU_TOTAL: &str = "SLURM_TOPOBIND_GPUS";

/// Slurm's limit on the components of a het job.
const MOST_COMPONENTS: usize = 128;

/// Who asked for `topo`, which decides how much is said when it cannot be done.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Origin {
    /// An option of the step or of its job.
    #[default]
    Option,
    /// `SLURM_GPU_BIND=topo`, which a site may set for all steps, with GPUs or without.
    Variable,
    /// Nobody: it is the site's `default=`.
    Default,
}

/// What one het component asks for. A plain step has one.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Component {
    /// Its number in the het job or step.
    pub group: u32,
    /// Slurm's `--gpus-per-task`.
    pub per_task: Option<usize>,
    /// `None` if it does not ask for `topo`.
    pub request: Option<Request>,
    pub origin: Origin,
    /// Whether the user has bound the CPUs with `--cpu-bind`.
    pub cpu_bind: bool,
}

/// `GROUP/PER_TASK/REQUEST[/ORIGIN][/cpu-bind]` for each component, joined by `;`.
pub fn encode(components: &[Component]) -> String {
    let one = |component: &Component| {
        let request = component.request.as_ref().map(Request::to_string).unwrap_or_default();
        let origin = match component.origin {
            Origin::Option => "",
            Origin::Variable => "/variable",
            Origin::Default => "/default",
        };
        let cpu_bind = if component.cpu_bind { "/cpu-bind" } else { "" };
        let per_task = component.per_task.unwrap_or(0);
        format!("{}/{per_task}/{request}{origin}{cpu_bind}", component.group)
    };
    components.iter().map(one).collect::<Vec<_>>().join(";")
}

/// The reverse. The text is the job's, so anything may be in it.
pub fn decode(text: &str) -> Option<Vec<Component>> {
    let one = |entry: &str| {
        let mut fields = entry.split('/');
        let group = fields.next()?.parse().ok()?;
        let per_task = Some(fields.next()?.parse().ok()?).filter(|count| *count > 0);
        let request = match fields.next()? {
            "" => None,
            request => Some(request.parse().ok()?),
        };
        let cpu_bind = fields.clone().any(|field| field == "cpu-bind");
        let origin = match fields.next() {
            Some("variable") => Origin::Variable,
            Some("default") => Origin::Default,
            _ => Origin::Option,
        };
        Some(Component { group, per_task, request, origin, cpu_bind })
    };
    let mut components: Vec<Component> =
        text.split(';').take(MOST_COMPONENTS).map(one).collect::<Option<_>>()?;
    // Ranks are dealt to the components in this order.
    components.sort_by_key(|component| component.group);
    Some(components)
}

/// Where the ranks of a step run, as far as their meeting needs it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct NodeOrder {
    /// That of rank 0's node.
    pub address: String,
    /// That of each node, rising.
    pub lowest_ranks: Vec<u32>,
}

impl NodeOrder {
    pub(crate) fn read(text: &str) -> Self {
        let (address, gaps) = text.split_once(' ').unwrap_or((text, ""));
        let gaps = parse_task_counts(gaps).unwrap_or_default().into_iter();
        let later = gaps.scan(0u32, |rank, gap| rank.checked_add(gap).inspect(|it| *rank = *it));
        Self {
            address: address.to_owned(),
            lowest_ranks: std::iter::once(0).chain(later).collect(),
        }
    }
}

/// The address, and the gaps between the ranks as Slurm writes task counts, if those fit a variable.
impl fmt::Display for NodeOrder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let gaps = Vec::from_iter(self.lowest_ranks.windows(2).map(|two| two[1] - two[0]));
        let text = |run: &[u32]| match run {
            [gap] => gap.to_string(),
            _ => format!("{}(x{})", run[0], run.len()),
        };
        let gaps = Vec::from_iter(gaps.chunk_by(u32::eq).map(text)).join(",");
        write!(f, "{} {}", self.address, if gaps.len() < 120 << 10 { &gaps } else { "" })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_text_is_the_same_for_every_release_of_the_plugin() {
        let request = Some("verbose,topo:view=all".parse().unwrap());
        let asked = Component { group: 2, per_task: Some(4), request, ..Component::default() };
        let default = Component { group: 3, origin: Origin::Default, ..asked.clone() };
        let components = [Component::default(), asked, default];
        let text = "0/0/;2/4/verbose,topo:view=all;3/4/verbose,topo:view=all/default";
        assert_eq!(encode(&components), text);
        assert_eq!(decode(text).unwrap(), components);
    }

    #[test]
    fn other_text_is_not_read() {
        for text in ["", "topo", "0/0", "0/-1/topo", "0/0/topo:x=%n", "/etc/passwd"] {
            assert_eq!(decode(text), None, "{text}");
        }
    }
}
