//! Gives each node's share of a grid a host, so that neighbours are below the same switches.
//!
//! The switches are halved again and again from the top, and with them the shares, across the axis
//! that parts the least traffic. Where leaves differ in size that leaves ragged edges, which swaps
//! then mend.

use std::collections::BTreeMap;

use super::Grid;
use super::graph::{Graph, distance};

/// Swaps are tried between all pairs, so only among so many nodes.
const MOST_TO_SWAP: usize = 256;
const MOST_PASSES: usize = 8;

/// The hosts, with those of each switch together, and host 0 first.
pub(super) fn along_switches(levels: &[Vec<u32>], hosts: usize) -> Vec<u32> {
    let mut order = Vec::from_iter(0..hosts as u32);
    for level in levels {
        order.sort_by_key(|host| (level[*host as usize] != level[0], level[*host as usize]));
    }
    order
}

/// The host of each part. Part N is as large as the share of host N, and part 0 keeps its host.
pub(super) fn hosts(grid: &Grid, graph: &Graph, levels: &[Vec<u32>]) -> Vec<u32> {
    let count = graph.sizes.len();
    let (hosts, is_first) = (vec![0; count], vec![None; count]);
    let mut grouping = Grouping { grid, graph, levels, hosts, is_first };
    grouping.divide(&along_switches(levels, count), Vec::from_iter(0..count));
    for _ in 0..MOST_PASSES {
        if count > MOST_TO_SWAP || !grouping.swap() {
            break;
        }
    }
    grouping.hosts
}

struct Grouping<'a> {
    grid: &'a Grid,
    graph: &'a Graph,
    levels: &'a [Vec<u32>],
    hosts: Vec<u32>,
    /// For the parts that are being halved, whether each is in the first half.
    is_first: Vec<Option<bool>>,
}

impl Grouping<'_> {
    fn divide(&mut self, hosts: &[u32], mut parts: Vec<usize>) {
        let Graph { sizes, lowest, .. } = self.graph;
        let differs = |level: &&Vec<u32>| {
            hosts.iter().any(|host| level[*host as usize] != level[hosts[0] as usize])
        };
        let Some(level) = self.levels.iter().rfind(differs) else {
            // Rising ranks on rising hosts keep the map short.
            let mut hosts = hosts.to_vec();
            hosts.sort_by_key(|host| sizes[*host as usize]);
            parts.sort_by_key(|part| (sizes[*part], lowest[*part]));
            return parts.into_iter().zip(hosts).for_each(|(part, host)| self.hosts[part] = host);
        };
        let switches = || hosts.chunk_by(|a, b| level[*a as usize] == level[*b as usize]);
        // Nine switches become three and six, so that each side can still be cut evenly.
        let count = switches().count();
        let factor = (2..=count).find(|factor| count.is_multiple_of(*factor)).unwrap_or(count);
        let middle = switches().take(count / factor * (factor / 2)).map(<[u32]>::len).sum();
        let (first, second) = hosts.split_at(middle);
        let halves = self.halve(first, &parts);
        for (hosts, parts) in [first, second].into_iter().zip(halves) {
            self.divide(hosts, parts);
        }
    }

    /// The parts for some hosts, and the rest.
    fn halve(&mut self, hosts: &[u32], parts: &[usize]) -> [Vec<usize>; 2] {
        let Graph { sizes, lowest, edges } = self.graph;
        let mut wanted = BTreeMap::new();
        hosts.iter().for_each(|host| *wanted.entry(sizes[*host as usize]).or_insert(0) += 1);
        let mut best = (u64::MAX, [Vec::new(), Vec::new()]);
        for axis in &self.grid.axes {
            let mut order =
                Vec::from_iter(parts.iter().map(|it| (axis.place(lowest[*it]), lowest[*it], *it)));
            order.sort_unstable();
            let (mut wanted, mut halves) = (wanted.clone(), [Vec::new(), Vec::new()]);
            for (.., part) in order {
                let left = wanted.get_mut(&sizes[part]).filter(|left| **left > 0);
                let is_first = left.map(|left| *left -= 1).is_some();
                self.is_first[part] = Some(is_first);
                halves[usize::from(!is_first)].push(part);
            }
            let leaving = halves[0].iter().flat_map(|part| &edges[*part]);
            let cut = leaving.filter(|it| self.is_first[it.0] == Some(false)).map(|it| it.1).sum();
            if cut < best.0 {
                best = (cut, halves);
            }
        }
        parts.iter().for_each(|part| self.is_first[*part] = None);
        best.1
    }

    /// Makes each swap of two parts that sends less through the switches. Tells whether there was one.
    fn swap(&mut self) -> bool {
        let Graph { sizes, edges, .. } = self.graph;
        let cost = |hosts: &[u32], part: usize| -> u64 {
            let far = |other: usize| distance(self.levels, hosts[part], hosts[other]);
            edges[part].iter().map(|(other, bytes)| bytes * far(*other)).sum()
        };
        let (hosts, mut has_swapped) = (&mut self.hosts, false);
        for (a, b) in (1..sizes.len()).flat_map(|a| (1..a).map(move |b| (a, b))) {
            if sizes[a] != sizes[b] || distance(self.levels, hosts[a], hosts[b]) == 0 {
                continue;
            }
            let before = cost(hosts, a) + cost(hosts, b);
            hosts.swap(a, b);
            if cost(hosts, a) + cost(hosts, b) < before {
                has_swapped = true;
            } else {
                hosts.swap(a, b);
            }
        }
        has_swapped
    }
}
