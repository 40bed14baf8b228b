//! What the parts of a grid send each other, and what that puts on the network.

use super::Grid;

/// The parts into which a layout divides a grid's ranks.
pub(super) struct Graph {
    /// For each part, its neighbours and what it sends to each.
    pub edges: Vec<Vec<(usize, u64)>>,
    /// Each part's ranks: how many, and the lowest.
    pub sizes: Vec<u32>,
    pub lowest: Vec<usize>,
}

/// What leaves the nodes, or the switches of one level: in all, and the most from any one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Load {
    pub total: u64,
    pub busiest: u64,
}

impl Graph {
    /// `parts` has each rank's part, which is below `count`.
    pub(super) fn new(grid: &Grid, parts: &[u32], count: usize) -> Self {
        let mut members = vec![Vec::new(); count];
        parts.iter().zip(0u32..).for_each(|(part, rank)| members[*part as usize].push(rank));
        // Where each neighbour stands in the list of the part at hand.
        let mut places = vec![usize::MAX; count];
        let edges_of = |(part, ranks): (usize, &Vec<u32>)| {
            let mut edges: Vec<(usize, u64)> = Vec::new();
            for (rank, axis) in ranks.iter().flat_map(|it| grid.axes.iter().map(move |a| (it, a))) {
                let others = axis.neighbours(*rank as usize).map(|other| parts[other] as usize);
                for other in others.into_iter().filter(|other| *other != part) {
                    if edges.get(places[other]).is_none_or(|edge| edge.0 != other) {
                        places[other] = edges.len();
                        edges.push((other, 0));
                    }
                    edges[places[other]].1 += axis.bytes;
                }
            }
            edges
        };
        Self {
            edges: members.iter().enumerate().map(edges_of).collect(),
            sizes: members.iter().map(|ranks| ranks.len() as u32).collect(),
            lowest: members.iter().map(|it| it.first().map_or(0, |rank| *rank as usize)).collect(),
        }
    }

    /// With each part on one of `hosts`: the load on the nodes, and then on each level above them.
    pub(super) fn loads(&self, hosts: &[u32], levels: &[Vec<u32>]) -> Vec<Load> {
        let load = |groups: Vec<u32>| {
            let mut sent = vec![0; groups.iter().max().map_or(0, |last| *last as usize + 1)];
            for (edges, own) in self.edges.iter().zip(&groups) {
                let leaving = edges.iter().filter(|(other, _)| groups[*other] != *own);
                sent[*own as usize] += leaving.map(|(_, bytes)| bytes).sum::<u64>();
            }
            Load { total: sent.iter().sum(), busiest: sent.into_iter().max().unwrap_or(0) }
        };
        let above = |level: &Vec<u32>| hosts.iter().map(|host| level[*host as usize]).collect();
        std::iter::once(hosts.to_vec()).chain(levels.iter().map(above)).map(load).collect()
    }
}

/// At how many levels two hosts are apart.
pub(super) fn distance(levels: &[Vec<u32>], a: u32, b: u32) -> u64 {
    levels.iter().filter(|level| level[a as usize] != level[b as usize]).count() as u64
}
