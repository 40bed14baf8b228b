//! Lists of generic resources, as in `Gres=` of slurm.conf and in all that `scontrol` shows of them.

use crate::idset::IdSet;

/// No node has more kinds of resource, and each may cost a pass over the devices.
const MOST_ITEMS: usize = 64;

/// One item, such as `gpu`, `gpu:a100:4` or `gpu:a100:2(IDX:0,3)`.
pub(super) struct Resource<'a> {
    name: &'a str,
    /// Slurm's `Type`.
    pub kind: Option<&'a str>,
    pub count: usize,
    /// What stands in the brackets at its end.
    detail: &'a str,
}

impl<'a> Resource<'a> {
    fn parse(item: &'a str) -> Self {
        let detailed = item.strip_suffix(')').and_then(|item| item.rsplit_once('('));
        let (head, detail) = detailed.unwrap_or((item, ""));
        let mut fields = head.split(':').filter(|field| *field != "no_consume");
        let name = fields.next().unwrap_or_default();
        let mut rest: Vec<&str> = fields.collect();
        let count = rest.last().and_then(|last| last.parse().ok());
        if count.is_some() {
            rest.pop();
        }
        Self { name, kind: rest.first().copied(), count: count.unwrap_or(1), detail }
    }

    pub(super) fn is_gpu(&self) -> bool {
        self.name.eq_ignore_ascii_case("gpu")
    }

    /// Whether it lets several jobs hold one GPU.
    pub(super) fn is_share_of_gpu(&self) -> bool {
        ["shard", "mps"].iter().any(|name| self.name.eq_ignore_ascii_case(name))
    }
}

pub(super) fn parse(list: &str) -> impl Iterator<Item = Resource<'_>> {
    let mut bracketed = false;
    let items = list.trim().split(move |c| {
        bracketed = c == '(' || bracketed && c != ')';
        c == ',' && !bracketed
    });
    items.take(MOST_ITEMS).map(Resource::parse)
}

pub fn gpu_count(list: &str) -> usize {
    parse(list).filter(Resource::is_gpu).fold(0, |sum, gpus| sum.saturating_add(gpus.count))
}

/// The GRES indices of the GPUs in a list of allocated resources. `None` if it does not give them all.
pub(super) fn gpu_indices(list: &str) -> Option<IdSet> {
    let mut held = IdSet::new();
    for resource in parse(list).filter(|resource| resource.count > 0) {
        if resource.is_share_of_gpu() {
            return None;
        }
        if resource.is_gpu() {
            held = held.union(&resource.detail.strip_prefix("IDX:")?.parse().ok()?);
        }
    }
    Some(held)
}
