//! The best hosts for a few parts of a grid, by trying all that could beat the best so far.

use super::graph::{Graph, distance};
use super::order::{Cost, Network};

/// It is tried for so many parts. These steps see it through for nine, and for more if hosts are alike.
pub(super) const MOST_PARTS: usize = 12;
const STEPS: usize = 200_000;

/// Hosts for the parts at less than `cost`, if there are any. Part 0 is on host 0. With `shares_hosts`
/// a host may take several parts.
pub(super) fn hosts(
    graph: &Graph,
    network: &Network<'_>,
    shares_hosts: bool,
    cost: Cost,
) -> Option<Vec<u32>> {
    let (room, hosts) = (network.counts.to_vec(), Vec::new());
    let mut search =
        Search { graph, network, shares_hosts, room, hosts, least: cost, best: None, steps: STEPS };
    search.place((0, 0));
    search.best
}

struct Search<'a> {
    graph: &'a Graph,
    network: &'a Network<'a>,
    shares_hosts: bool,
    /// How many more ranks each host takes.
    room: Vec<u32>,
    /// Those of the first parts.
    hosts: Vec<u32>,
    least: Cost,
    best: Option<Vec<u32>>,
    steps: usize,
}

impl Search<'_> {
    fn place(&mut self, cost: Cost) {
        let (Network { counts, levels, .. }, part) = (self.network, self.hosts.len());
        if cost >= self.least || self.steps == 0 {
            return;
        }
        self.steps -= 1;
        let Some(&size) = self.graph.sizes.get(part) else {
            if self.network.cost(self.graph, &self.hosts).is_some() {
                (self.least, self.best) = (cost, Some(self.hosts.clone()));
            }
            return;
        };
        for host in 0..if part == 0 { 1 } else { counts.len() } {
            let is_empty = |host: usize| self.room[host] == counts[host];
            let is_twin = |other: usize| {
                is_empty(other)
                    && counts[other] == counts[host]
                    && distance(levels, host as u32, other as u32) == 0
            };
            let fits = self.room[host] >= size && (self.shares_hosts || counts[host] == size);
            if !fits || is_empty(host) && (0..host).any(is_twin) {
                continue;
            }
            let mut next = cost;
            for (other, bytes) in self.graph.edges[part].iter().filter(|edge| edge.0 < part) {
                next.0 += 2 * bytes * u64::from(self.hosts[*other] != host as u32);
                next.1 += 2 * bytes * distance(levels, self.hosts[*other], host as u32);
            }
            self.room[host] -= size;
            self.hosts.push(host as u32);
            self.place(next);
            self.hosts.pop();
            self.room[host] += size;
        }
    }
}
