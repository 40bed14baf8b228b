//! Letting buffers whose uses never meet use the same memory.

use super::{NodeId, Schedule};

/// Memory that some nodes use. Only buffers of one pool can share.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Buffer<P> {
    pub pool: P,
    pub bytes: u64,
    pub uses: Vec<NodeId>,
}

/// One allocation, as large as the largest buffer in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slot<P> {
    pub pool: P,
    pub bytes: u64,
}

/// Where the buffers go.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout<P> {
    pub slots: Vec<Slot<P>>,
    /// Each buffer's index into the slots.
    pub slot_of: Vec<usize>,
}

impl<D> Schedule<D> {
    /// Puts two buffers in one slot only if every use of one happens before every use of the other.
    pub fn share<P: Copy + Eq>(&self, buffers: &[Buffer<P>]) -> Layout<P> {
        let steps = |buffer: &Buffer<P>| -> Vec<usize> {
            buffer.uses.iter().filter_map(|&node| self.step_of(node)).collect()
        };
        let uses: Vec<Vec<usize>> = buffers.iter().map(steps).collect();
        let mut order: Vec<usize> = (0..buffers.len()).collect();
        // Unused buffers come first, so that they never hide a slot's real last user.
        order.sort_by_key(|&buffer| uses[buffer].iter().min().copied());

        let mut layout = Layout { slots: Vec::new(), slot_of: vec![0; buffers.len()] };
        // Order is transitive, so only a slot's latest buffer has to be over.
        let mut latest: Vec<usize> = Vec::new();
        for buffer in order {
            let Buffer { pool, bytes, .. } = buffers[buffer];
            let over = |other: usize| {
                uses[other].iter().all(|&a| uses[buffer].iter().all(|&b| self.happens_before(a, b)))
            };
            let free = (0..latest.len())
                .filter(|&slot| layout.slots[slot].pool == pool && over(latest[slot]))
                .min_by_key(|&slot| layout.slots[slot].bytes.abs_diff(bytes));
            let slot = free.unwrap_or_else(|| {
                layout.slots.push(Slot { pool, bytes });
                latest.push(buffer);
                latest.len() - 1
            });
            layout.slots[slot].bytes = layout.slots[slot].bytes.max(bytes);
            (latest[slot], layout.slot_of[buffer]) = (buffer, slot);
        }
        layout
    }
}
