//! The best of the sound nodes, for a job that needs fewer.

use std::cmp::Reverse;
use std::collections::BTreeMap;

/// A sound node.
#[derive(Clone, Debug)]
pub struct Candidate {
    pub name: String,
    /// The lowest first.
    pub switches: Vec<String>,
    /// Whether no finding names it at all.
    pub is_flawless: bool,
    pub has_slow_uplink: bool,
    /// Whether that uplink loses transfers altogether.
    pub is_cut_off: bool,
}

/// The places of `count` nodes, rising, and whether their traffic must cross a slow uplink.
///
/// No slow uplink between them counts most, then that they are flawless, then that they are close.
pub fn choose(nodes: &[Candidate], count: usize) -> Option<(Vec<usize>, bool)> {
    // The nodes below a slow uplink can only serve on their own.
    let mut islands: BTreeMap<Option<&String>, Vec<usize>> = BTreeMap::new();
    for (at, node) in nodes.iter().enumerate() {
        islands.entry(node.switches.first().filter(|_| node.has_slow_uplink)).or_default().push(at);
    }
    let cost = |chosen: &Vec<usize>| {
        (
            chosen.iter().filter(|at| !nodes[**at].is_flawless).count(),
            groups(nodes, chosen, 0).len(),
        )
    };
    let best = |among: Vec<usize>| {
        let (mut chosen, others): (Vec<usize>, Vec<usize>) =
            among.into_iter().partition(|at| nodes[*at].is_flawless);
        let levels = nodes.iter().map(|node| node.switches.len()).max().unwrap_or(0);
        match count.checked_sub(chosen.len()) {
            None => chosen = closest(nodes, chosen, count, levels),
            Some(lacking) => chosen.extend(closest(nodes, others, lacking, levels)),
        }
        chosen.sort_unstable();
        chosen
    };
    let apart =
        islands.into_values().filter(|island| island.len() >= count).map(best).min_by_key(cost);
    let joined = Vec::from_iter((0..nodes.len()).filter(|at| !nodes[*at].is_cut_off));
    apart
        .map(|chosen| (chosen, false))
        .or_else(|| (joined.len() >= count).then(|| (best(joined), true)))
}

/// The nodes below each switch of a level, the largest group first.
fn groups(nodes: &[Candidate], among: &[usize], level: usize) -> Vec<Vec<usize>> {
    let mut groups: BTreeMap<Option<&String>, Vec<usize>> = BTreeMap::new();
    among.iter().for_each(|at| groups.entry(nodes[*at].switches.get(level)).or_default().push(*at));
    let mut groups = Vec::from_iter(groups.into_values());
    groups.sort_by_key(|group| (Reverse(group.len()), Reverse(group[0])));
    groups
}

/// They lie below the lowest switch that has enough. Failing that they fill the largest groups, so
/// that they are in as few as can be.
fn closest(nodes: &[Candidate], mut among: Vec<usize>, count: usize, levels: usize) -> Vec<usize> {
    if levels == 0 || among.len() <= count {
        among.truncate(count);
        return among;
    }
    for level in 0..levels {
        if let Some(group) =
            groups(nodes, &among, level).into_iter().rfind(|group| group.len() >= count)
        {
            return closest(nodes, group, count, level);
        }
    }
    let mut groups = groups(nodes, &among, levels - 1).into_iter().peekable();
    let mut chosen = Vec::new();
    while let Some(group) = groups.next_if(|group| chosen.len() + group.len() < count) {
        chosen.extend(group);
    }
    let mut rest = Vec::from_iter(groups.flatten());
    rest.sort_unstable();
    let lacking = count - chosen.len();
    [chosen, closest(nodes, rest, lacking, levels)].concat()
}
