//! Cutting a graph into chains, and dealing the chains to streams.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::{Graph, LIGHT_WEIGHT, NodeId, Stream};

/// Nodes of one device that share a stream.
struct Chain<D> {
    device: D,
    weight: u64,
    timed: bool,
}

/// What a stream holds so far.
#[derive(Clone, Copy, Default)]
struct Load {
    weight: u64,
    timed: bool,
}

/// The streams in use, and each node's index among them (0 for a weightless node).
pub(super) fn assign_streams<D: Copy + Ord>(
    graph: &Graph<D>,
    limit: usize,
) -> (Vec<Stream<D>>, Vec<usize>) {
    let (chains, chain_of) = cut(graph);
    let mut order: Vec<usize> = (0..chains.len()).collect();
    // Chain 0 is the longest path, and stays first although a merged chain may outweigh it.
    order.sort_by_key(|&chain| (chain != 0, !chains[chain].timed, Reverse(chains[chain].weight)));

    let mut loads: BTreeMap<D, Vec<Load>> = BTreeMap::new();
    let mut placed = vec![None; chains.len()];
    for index in order {
        let chain = &chains[index];
        let loads = loads.entry(chain.device).or_default();
        let number = choose(loads, chain, limit).unwrap_or_else(|| {
            loads.push(Load::default());
            loads.len() - 1
        });
        loads[number].weight += chain.weight;
        loads[number].timed |= chain.timed;
        placed[index] = Some(Stream { device: chain.device, number });
    }

    let mut streams: Vec<Stream<D>> = placed.iter().flatten().copied().collect();
    streams.sort_unstable();
    streams.dedup();
    let index = |chain: usize| streams.binary_search(&placed[chain]?).ok();
    let stream_of = chain_of.iter().map(|chain| chain.and_then(index).unwrap_or(0)).collect();
    (streams, stream_of)
}

/// The stream that takes a chain, or `None` for a new one.
fn choose<D>(loads: &[Load], chain: &Chain<D>, limit: usize) -> Option<usize> {
    let light = chain.weight <= LIGHT_WEIGHT;
    if !light && loads.len() < limit {
        return None;
    }
    let open = (0..loads.len()).filter(|&number| !(chain.timed && loads[number].timed));
    // A side branch would only lengthen stream 0, so that is its last resort.
    open.min_by_key(|&number| (number == 0 && !light, loads[number].weight))
}

/// The chains, the longest path first, and each node's chain.
fn cut<D: Copy + Ord>(graph: &Graph<D>) -> (Vec<Chain<D>>, Vec<Option<usize>>) {
    let nodes = &graph.nodes;
    let mut depths = vec![0; nodes.len()];
    let mut consumer = vec![None; nodes.len()];
    for (id, node) in nodes.iter().enumerate() {
        depths[id] = node.weight + node.producers.iter().map(|p| depths[p.0]).max().unwrap_or(0);
        for producer in node.producers.iter().filter(|p| nodes[p.0].device == node.device) {
            consumer[producer.0].get_or_insert(id);
        }
    }
    // A consumer is deeper than its producers, so it has its chain before they do.
    let mut heads = graph.weighted();
    heads.sort_by_key(|id| Reverse(depths[id.0]));

    let mut chains: Vec<Chain<D>> = Vec::new();
    let mut chain_of = vec![None; nodes.len()];
    for head in heads {
        let (None, Some(device)) = (chain_of[head.0], nodes[head.0].device) else { continue };
        let heaviest_free_producer = |id: &NodeId| {
            let free = |p: &NodeId| chain_of[p.0].is_none() && nodes[p.0].device == Some(device);
            nodes[id.0].producers.iter().copied().filter(free).min_by_key(|p| Reverse(depths[p.0]))
        };
        let path: Vec<NodeId> = std::iter::successors(Some(head), heaviest_free_producer).collect();
        let weight: u64 = path.iter().map(|id| nodes[id.0].weight).sum();
        let host = consumer[head.0].and_then(|id| chain_of[id]).filter(|_| weight <= LIGHT_WEIGHT);
        let chain = host.unwrap_or_else(|| {
            chains.push(Chain { device, weight: 0, timed: false });
            chains.len() - 1
        });
        chains[chain].weight += weight;
        for id in path {
            chains[chain].timed |= nodes[id.0].timed;
            chain_of[id.0] = Some(chain);
        }
    }
    (chains, chain_of)
}
