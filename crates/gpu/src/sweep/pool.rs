//! The allocations that outlast a round, since making and pinning them costs more than a copy.

use std::collections::BTreeMap;
use std::fmt;

use topobind_node::topology::Topology;

use super::backend::{Allocation, Backend};
use super::streams::Slot;
use super::{Device, Error, Memory, Observer, Options, Program};

/// A round that needs more memory than there is, or than the cap allows.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NoRoom {
    /// `None` for all NUMA nodes together.
    pub device: Option<Device>,
    pub needed: u64,
    pub available: u64,
    pub capped: bool,
}

impl fmt::Display for NoRoom {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (shift, unit) = if self.needed < 1 << 20 { (0, "bytes") } else { (20, "MiB") };
        let (needed, available) = (self.needed.div_ceil(1 << shift), self.available >> shift);
        let place = self.device.map_or("the host".to_owned(), Device::name);
        write!(f, "needs {needed} {unit} of memory on {place}, but ")?;
        if self.capped {
            write!(f, "the cap is {available} {unit}")
        } else {
            write!(f, "only {available} {unit} are free")
        }
    }
}

impl std::error::Error for NoRoom {}

#[derive(Default)]
pub(super) struct Pool {
    held: Vec<(Slot<Memory>, Allocation)>,
}

/// The allocations that a program needs, with the room for the byte offset.
fn slots(program: &Program, options: &Options) -> Vec<Slot<Memory>> {
    let padded =
        |slot: &Slot<Memory>| Slot { bytes: slot.bytes.saturating_add(options.offset), ..*slot };
    program.layout.slots.iter().map(padded).collect()
}

fn fits(
    slots: impl Iterator<Item = Slot<Memory>>,
    backend: &dyn Backend,
    topology: &Topology,
    cap: u64,
) -> Result<(), NoRoom> {
    let mut needs: BTreeMap<Option<Device>, u64> = BTreeMap::new();
    for slot in slots {
        let home = slot.pool.home(topology);
        for device in [Some(home)].into_iter().chain(home.gpu().is_none().then_some(None)) {
            let need = needs.entry(device).or_default();
            *need = need.saturating_add(slot.bytes);
        }
    }
    needs.into_iter().rev().try_for_each(|(device, needed)| {
        let free = backend.free_memory(device);
        let capped = device.is_some() && cap < free;
        let available = if capped { cap } else { free };
        if needed <= available { Ok(()) } else { Err(NoRoom { device, needed, available, capped }) }
    })
}

/// Whether a program fits, with nothing else held.
pub(super) fn check(
    program: &Program,
    backend: &dyn Backend,
    topology: &Topology,
    options: &Options,
) -> Result<(), NoRoom> {
    fits(slots(program, options).into_iter(), backend, topology, options.memory_cap)
}

impl Pool {
    pub(super) fn clear(&mut self, backend: &mut dyn Backend) {
        self.held.drain(..).for_each(|(_, allocation)| backend.release(allocation));
    }

    /// An allocation for each of the program's slots, or the slot that could not have one.
    pub(super) fn provide(
        &mut self,
        program: &Program,
        backend: &mut dyn Backend,
        topology: &Topology,
        options: &Options,
        observer: &mut dyn Observer,
    ) -> Result<Vec<Allocation>, (usize, Error)> {
        let wanted = slots(program, options);
        let mut spare = std::mem::take(&mut self.held);
        let mut missing = Vec::new();
        let mut given = Vec::new();
        for (number, slot) in wanted.iter().enumerate() {
            let suits =
                |at: &usize| spare[*at].0.pool == slot.pool && spare[*at].0.bytes >= slot.bytes;
            let reused = (0..spare.len()).filter(suits).min_by_key(|&at| spare[at].0.bytes);
            given.push(reused.map(|at| spare[at].1));
            match reused {
                Some(at) => self.held.push(spare.swap_remove(at)),
                None => missing.push(number),
            }
        }
        if !missing.is_empty() {
            // A spare one in memory that is still wanted is too small, and would only pile up.
            let (small, others): (Vec<_>, Vec<_>) = spare
                .into_iter()
                .partition(|(slot, _)| missing.iter().any(|&at| wanted[at].pool == slot.pool));
            small.into_iter().for_each(|(_, allocation)| backend.release(allocation));
            spare = others;
        }
        self.held.append(&mut spare);

        let after = self.held.iter().map(|held| held.0).chain(missing.iter().map(|&at| wanted[at]));
        if !missing.is_empty() && fits(after, backend, topology, options.memory_cap).is_err() {
            self.clear(backend);
            missing = (0..wanted.len()).collect();
        }
        for number in missing {
            let slot = wanted[number];
            let home = slot.pool.home(topology);
            observer.preparing(home);
            let allocation =
                backend.allocate(slot.pool, slot.bytes).map_err(|error| (number, error))?;
            self.held.push((slot, allocation));
            given[number] = Some(allocation);
        }
        Ok(given.into_iter().flatten().collect())
    }
}
