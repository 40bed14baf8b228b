//! Greedy choices of the tasks' NUMA nodes, for the search to start from.

use super::allocation::{Allocator, Nodes};

/// Each task in turn takes the nearest node that still holds it. Those that none holds then
/// take the fullest nodes.
pub(super) fn first_fit(allocator: &Allocator<'_>) -> Vec<Nodes> {
    let (needs, mut rooms) = (allocator.needs, allocator.pool.rooms());
    let mut chosen = vec![0; needs.len()];
    // Those that fit in their nearest node go first, so that no remote task displaces them.
    for first in [true, false] {
        for (task, need) in needs.iter().enumerate() {
            let groups = |node: usize| allocator.pool.nodes[node].groups.clone();
            let distance = |node: &usize| need.distance[groups(*node)].iter().min();
            let nearest = need.distance.iter().min();
            let open = (0..rooms.len()).filter(|node| rooms[*node] >= need.quota);
            if let Some(node) = open.min_by_key(distance)
                && chosen[task] == 0
                && (!first || distance(&node) == nearest)
            {
                rooms[node] -= need.quota;
                chosen[task] = 1 << node;
            }
        }
    }
    for (need, nodes) in needs.iter().zip(&mut chosen).filter(|(_, nodes)| **nodes == 0) {
        let mut due = need.quota;
        while let Some(node) = (0..rooms.len()).max_by_key(|node| rooms[*node])
            && due.min(rooms[node]) > 0
        {
            let taken = due.min(rooms[node]);
            rooms[node] -= taken;
            due -= taken;
            *nodes |= 1 << node;
        }
    }
    chosen
}

/// The tasks one after another through the nodes, which spans few where the pool has no slack.
pub(super) fn next_fit(allocator: &Allocator<'_>) -> Vec<Nodes> {
    let (mut rooms, mut node) = (allocator.pool.rooms(), 0);
    let mut take = |mut due: usize| {
        let mut nodes = 0;
        while due > 0 {
            node += usize::from(rooms[node] == 0);
            let taken = due.min(rooms[node]);
            rooms[node] -= taken;
            due -= taken;
            nodes |= 1 << node;
        }
        nodes
    };
    allocator.needs.iter().map(|need| take(need.quota)).collect()
}
