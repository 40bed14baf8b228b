//! Memory that a GPU can reach.

use std::ffi::c_void;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::ptr;
use std::sync::{Arc, Mutex};

use super::api::constants::*;
use super::api::{Address, Exporter, Handle, Specific};
use super::{Cause, Context, Error};
use crate::driver::host::{HostBuffer, Loan, SharedBuffer};
use crate::driver::verbs::{Export, Exposed};

/// Where memory lies, and how it is cached.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placement {
    Device,
    FineGrainedDevice,
    UncachedDevice,
    Managed,
    /// On the host, where the calling thread's memory policy says; so are those below.
    Pinned,
    Coherent,
    NonCoherent,
    UncachedHost,
    Unpinned,
}

enum Owner {
    Device(Context),
    Pinned(Context),
    Process { _pages: Mutex<HostBuffer> },
}

struct Allocation {
    address: Address,
    bytes: u64,
    owner: Owner,
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: the address came from the matching allocator, and work that still used it
        // would have a lease.
        let _ = unsafe {
            match self.owner {
                Owner::Device(context) => context.enter().and_then(|api| api.free(self.address)),
                Owner::Pinned(context) => {
                    context.enter().and_then(|api| api.free_host(self.address))
                }
                Owner::Process { .. } => Ok(()),
            }
        };
    }
}

/// An allocation. It outlives this handle for as long as unfinished work may use it.
pub struct Block {
    allocation: Arc<Allocation>,
    view: Option<SharedBuffer>,
}

/// What a piece of GPU work holds: the memory stays allocated, and host threads stay off it.
pub(super) struct Lease {
    _allocation: Arc<Allocation>,
    _loan: Option<Loan>,
}

/// A range of a block.
#[derive(Clone, Copy)]
pub struct Span<'a> {
    pub(super) address: Address,
    pub(super) bytes: u64,
    block: &'a Block,
}

impl Block {
    /// # Panics
    /// If the range is not whole words within the block.
    pub fn span(&self, offset: u64, bytes: u64) -> Span<'_> {
        assert!(
            (offset | bytes).is_multiple_of(4)
                && offset.checked_add(bytes).is_some_and(|end| end <= self.allocation.bytes)
        );
        Span { address: self.allocation.address + offset, bytes, block: self }
    }

    /// The processor's view of the memory, where there is one.
    pub fn view(&self) -> Option<SharedBuffer> {
        self.view.clone()
    }

    /// The memory as an adapter needs it.
    pub fn expose(&self) -> Exposed {
        let Allocation { address, bytes, ref owner } = *self.allocation;
        let export = |context: Context| Box::new(move || context.export(address, bytes)) as Export;
        let dma_buf =
            if let Owner::Device(context) = owner { Some(export(*context)) } else { None };
        Exposed {
            address,
            bytes,
            view: self.view(),
            dma_buf,
            _owner: Some(self.allocation.clone()),
        }
    }
}

impl Span<'_> {
    pub(super) fn lease(self) -> Result<Lease, Error> {
        let in_use = || Error::new(Cause::Other, "a host thread is using the memory");
        let loan = self.block.view.as_ref().map(|view| view.lend().ok_or_else(in_use));
        Ok(Lease { _allocation: self.block.allocation.clone(), _loan: loan.transpose()? })
    }
}

impl Context {
    pub fn allocate(self, placement: Placement, bytes: u64) -> Result<Block, Error> {
        let (address, owner) = self.reserve(placement, bytes as usize)?;
        let start = ptr::with_exposed_provenance_mut::<c_void>(address as usize);
        let mapped = match (&owner, &self.api.specific) {
            (Owner::Device(_), _) if placement == Placement::Managed => true,
            (Owner::Device(_), Specific::Hip(_)) => is_readable(start),
            (Owner::Device(_), Specific::Cuda(_)) => false,
            _ => true,
        };
        let allocation = Arc::new(Allocation { address, bytes, owner });
        // SAFETY: the memory is mapped for as long as the view holds the allocation, and this is
        // its only view. Runtimes align to 256 bytes at least. A GPU gets the address only with a
        // lease, during which the `SharedBuffer` gives out no reference.
        let view = mapped
            .then(|| unsafe { HostBuffer::borrowed(start, bytes as usize, allocation.clone()) });
        Ok(Block { allocation, view: view.map(SharedBuffer::new) })
    }

    /// A dma-buf that holds some of the GPU's memory, and where in it that starts.
    fn export(self, address: Address, bytes: u64) -> Result<(OwnedFd, u64), String> {
        let api = self.enter().map_err(|error| error.to_string())?;
        let (mut file, mut offset) = (-1, 0);
        // SAFETY: the range is allocated, in whole pages at that, and the answers go to numbers of ours.
        let exported = unsafe {
            match api.export.as_ref()? {
                Exporter::Hsa(hsa) => hsa.export(address, bytes as usize, &mut file, &mut offset),
                Exporter::Cuda(cuda) => {
                    let page = rustix::param::page_size();
                    offset = address as usize % page;
                    let (start, size) =
                        (address - offset as u64, (offset + bytes as usize).next_multiple_of(page));
                    cuda.export(Handle((&raw mut file).cast()), start, size, DMA_BUF_FILE, 0)
                }
            }
        };
        exported.map_err(|error| error.to_string())?;
        // SAFETY: the runtime has opened the file for us.
        Ok((unsafe { OwnedFd::from_raw_fd(file) }, offset as u64))
    }

    fn reserve(self, placement: Placement, bytes: usize) -> Result<(Address, Owner), Error> {
        let api = self.enter()?;
        let mut address = 0;
        let to = &raw mut address;
        let pinned = |flags| {
            // SAFETY: the address goes to a variable of ours.
            unsafe { api.allocate_host(to, bytes, HOST_PORTABLE | HOST_MAPPED | flags) }?;
            Ok(Owner::Pinned(self))
        };
        let device = |result: Result<(), Error>| result.map(|()| Owner::Device(self));
        let owner = match (placement, &api.specific) {
            (Placement::Unpinned, _) => {
                let refused =
                    |error| Error::new(Cause::Busy, format!("cannot map {bytes} bytes: {error}"));
                let mut pages = HostBuffer::new(bytes as u64).map_err(refused)?;
                let address = pages.as_mut_ptr().expose_provenance() as Address;
                return Ok((address, Owner::Process { _pages: Mutex::new(pages) }));
            }
            // SAFETY: the address goes to a variable of ours.
            (Placement::Device, _) => device(unsafe { api.allocate(to, bytes) }),
            (Placement::Managed, _) => {
                // SAFETY: as above.
                device(unsafe { api.allocate_managed(to, bytes, ATTACH_GLOBAL) })
            }
            (Placement::FineGrainedDevice | Placement::UncachedDevice, Specific::Hip(hip)) => {
                let flags = if placement == Placement::UncachedDevice {
                    DEVICE_UNCACHED
                } else {
                    DEVICE_FINE_GRAINED
                };
                // SAFETY: as above.
                device(unsafe { hip.allocate_with(to, bytes, flags) })
            }
            (Placement::Pinned, Specific::Hip(_)) => pinned(HOST_BY_POLICY),
            (Placement::Coherent, Specific::Hip(_)) => pinned(HOST_BY_POLICY | HOST_COHERENT),
            (Placement::NonCoherent, Specific::Hip(_)) => {
                pinned(HOST_BY_POLICY | HOST_NON_COHERENT)
            }
            (Placement::UncachedHost, Specific::Hip(_)) => pinned(HOST_BY_POLICY | HOST_UNCACHED),
            (Placement::Pinned | Placement::Coherent, Specific::Cuda(_)) => pinned(0),
            (_, Specific::Cuda(_)) => {
                Err(Error::new(Cause::Unsupported, "CUDA has no such memory"))
            }
        }?;
        if address == 0 {
            // HIP does this for fine-grained memory on a GPU that has none.
            return Err(Error::new(Cause::Unsupported, "the runtime has no such memory"));
        }
        Ok((address, owner))
    }
}

/// Whether the processor can read an address, which for a GPU's memory takes a large PCI window.
fn is_readable(address: *const c_void) -> bool {
    std::io::pipe().is_ok_and(|(_reader, writer)| {
        // SAFETY: the kernel checks the address, and fails the call where we would fault.
        unsafe { libc::write(writer.as_raw_fd(), address, 4) == 4 }
    })
}
