//! RDMA adapters, through libibverbs: their ports, and the memory that they may use.

pub mod api;
mod channel;

use std::any::Any;
use std::ffi::{CStr, c_int};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::{Arc, OnceLock};

use api::*;
pub use channel::{Channel, Endpoint, Loop, Target};
use libloading::Library;

use super::host::{Loan, SharedBuffer};

/// Either names the entry of a RoCE port's table of addresses, for TransferBench and for NCCL.
const GID_VARIABLES: [&str; 2] = ["IB_GID_INDEX", "NCCL_IB_GID_INDEX"];

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// This machine or adapter cannot do it, which says nothing of its health.
    #[error("{0}")]
    Unsupported(String),
    #[error(
        "cannot lock memory for {0}; raise ulimit -l, which Slurm copies from the submitting shell"
    )]
    Memlock(String),
    #[error("{0}")]
    Failed(String),
}

struct Verbs {
    api: Api,
    /// By name. The list that they come from is never freed.
    devices: Vec<(String, *mut ibv_device)>,
}

// SAFETY: libibverbs lets any thread use its objects.
unsafe impl Send for Verbs {}
// SAFETY: as above.
unsafe impl Sync for Verbs {}

impl Verbs {
    fn get() -> Result<&'static Self, Error> {
        static LOADED: OnceLock<Result<Verbs, String>> = OnceLock::new();
        LOADED.get_or_init(Self::load).as_ref().map_err(|cause| Error::Unsupported(cause.clone()))
    }

    fn load() -> Result<Self, String> {
        // SAFETY: loading runs the library's initialisers, which is what it is for.
        let library = unsafe { Library::new("libibverbs.so.1") };
        let library = library.map_err(|_| "libibverbs.so.1 is not installed")?;
        let api = Api::of(Box::leak(Box::new(library)))?;
        let mut count = 0;
        // SAFETY: the count goes to an int of ours. Without a list it stays 0.
        let list = unsafe { (api.ibv_get_device_list)(&mut count) };
        let named = |at| {
            // SAFETY: the list has so many devices, and each a name that ends with a zero.
            unsafe {
                let device = *list.add(at as usize);
                (CStr::from_ptr((*device).name.as_ptr()).to_string_lossy().into_owned(), device)
            }
        };
        let mut devices: Vec<_> = (0..count).map(named).collect();
        devices.sort_by(|a, b| (a.0.len(), &a.0).cmp(&(b.0.len(), &b.0)));
        Ok(Self { api, devices })
    }
}

/// The adapters that libibverbs has a driver for, with `mlx5_2` before `mlx5_10`.
pub fn adapters() -> Result<Vec<String>, Error> {
    let names = Vec::from_iter(Verbs::get()?.devices.iter().map(|(name, _)| name.clone()));
    if names.is_empty() {
        return Err(Error::Unsupported("libibverbs finds no RDMA adapter".to_owned()));
    }
    Ok(names)
}

/// A number that a variable gives.
fn setting<T: std::str::FromStr>(variable: &str) -> Option<T> {
    std::env::var(variable).ok()?.parse().ok()
}

/// What a call has made, or the error that it has left in `errno`.
fn made<T>(object: *mut T) -> io::Result<*mut T> {
    if object.is_null() { Err(io::Error::last_os_error()) } else { Ok(object) }
}

/// Most calls return an error's number.
fn checked(status: c_int) -> io::Result<()> {
    if status == 0 { Ok(()) } else { Err(io::Error::from_raw_os_error(status.abs())) }
}

/// An open adapter.
pub struct Adapter {
    api: &'static Api,
    pub name: String,
    context: *mut ibv_context,
    domain: Handle,
}

// SAFETY: libibverbs lets any thread use its objects.
unsafe impl Send for Adapter {}
// SAFETY: as above.
unsafe impl Sync for Adapter {}

/// A port, as it was when it was asked for.
#[derive(Clone)]
pub struct Port {
    pub adapter: Arc<Adapter>,
    pub number: u8,
    pub is_up: bool,
    pub has_link: bool,
    pub is_ethernet: bool,
    attributes: ibv_port_attr,
}

impl Adapter {
    pub fn open(name: &str) -> Result<Arc<Self>, Error> {
        let Verbs { api, devices } = Verbs::get()?;
        let found = devices.iter().find(|(known, _)| known == name);
        let unknown = || Error::Unsupported(format!("libibverbs has no driver for {name}"));
        let device = found.ok_or_else(unknown)?.1;
        // SAFETY: the device is from the library's list.
        if unsafe { (*device).transport_type } != IBV_TRANSPORT_IB {
            return Err(Error::Unsupported(format!("{name} speaks neither InfiniBand nor RoCE")));
        }
        let refused = |error| Error::Unsupported(format!("cannot open {name}: {error}"));
        // SAFETY: as above.
        let context = made(unsafe { (api.ibv_open_device)(device) }).map_err(refused)?;
        let mut adapter =
            Self { api, name: name.to_owned(), context, domain: std::ptr::null_mut() };
        // SAFETY: the context is open.
        adapter.domain = made(unsafe { (api.ibv_alloc_pd)(context) }).map_err(refused)?;
        Ok(Arc::new(adapter))
    }

    pub fn ports(self: &Arc<Self>) -> Result<Vec<Port>, Error> {
        // SAFETY: it holds only numbers.
        let mut device: ibv_device_attr = unsafe { zeroed() };
        // SAFETY: the context is open, and the answer goes to a structure of ours.
        let asked = checked(unsafe { (self.api.ibv_query_device)(self.context, &mut device) });
        let port = |number| {
            // SAFETY: it holds only numbers.
            let mut attributes: ibv_port_attr = unsafe { zeroed() };
            let answer = (&raw mut attributes).cast();
            // SAFETY: as for the device.
            checked(unsafe { (self.api.ibv_query_port)(self.context, number, answer) })?;
            let is_up = attributes.state == IBV_PORT_ACTIVE;
            let is_ethernet = attributes.link_layer == IBV_LINK_LAYER_ETHERNET;
            Ok(Port {
                adapter: self.clone(),
                number,
                is_up,
                has_link: attributes.state > IBV_PORT_DOWN,
                is_ethernet,
                attributes,
            })
        };
        let ports = asked.and_then(|()| (1..=device.phys_port_cnt).map(port).collect());
        ports.map_err(|error| Error::Failed(format!("{} does not answer: {error}", self.name)))
    }

    /// The first of its ports that is up.
    pub fn first_port(self: &Arc<Self>) -> Result<Port, Error> {
        let up = self.ports()?.into_iter().find(|port| port.is_up);
        up.ok_or_else(|| Error::Unsupported(format!("no port of {} is up", self.name)))
    }

    /// Lets the adapter use some memory. A GPU's goes through a peer memory module, or else as a dma-buf.
    pub fn register(self: &Arc<Self>, memory: Exposed) -> Result<Region, Error> {
        let access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_RELAXED_ORDERING;
        let (api, address, bytes) = (self.api, memory.address, memory.bytes as usize);
        let start = std::ptr::with_exposed_provenance_mut(address as usize);
        // SAFETY: the region keeps the memory allocated until it has been deregistered.
        let plain =
            made(unsafe { (api.ibv_reg_mr_iova2)(self.domain, start, bytes, address, access) });
        let region = match (plain, &memory.dma_buf) {
            (Ok(region), _) => region,
            (Err(error), None) => return Err(self.refusal("use the memory", &error)),
            (Err(_), Some(export)) => {
                let exported = export().and_then(|(file, offset)| {
                    let file = file.as_raw_fd();
                    // SAFETY: as above. The kernel takes its own hold of the file.
                    made(unsafe {
                        (api.ibv_reg_dmabuf_mr)(self.domain, offset, bytes, address, file, access)
                    })
                    .map_err(|error| error.to_string())
                });
                exported.map_err(|cause| {
                    Error::Unsupported(format!(
                        "{} reaches the GPU's memory neither as peer memory nor as a dma-buf ({cause})",
                        self.name
                    ))
                })?
            }
        };
        Ok(Region { adapter: self.clone(), region, memory })
    }

    fn refusal(&self, what: &str, error: &io::Error) -> Error {
        match error.raw_os_error() {
            Some(libc::ENOMEM | libc::EPERM) => Error::Memlock(self.name.clone()),
            _ => Error::Unsupported(format!("{} cannot {what}: {error}", self.name)),
        }
    }
}

impl Drop for Adapter {
    fn drop(&mut self) {
        // SAFETY: all that was made in them held this adapter, and so is gone.
        unsafe {
            if !self.domain.is_null() {
                (self.api.ibv_dealloc_pd)(self.domain);
            }
            (self.api.ibv_close_device)(self.context);
        }
    }
}

impl Port {
    /// As in `mlx5_0:1`.
    pub fn name(&self) -> String {
        format!("{}:{}", self.adapter.name, self.number)
    }

    /// Its address. On RoCE that is version 2 before 1, and IPv4 before IPv6 before the local link.
    fn gid(&self) -> Result<ibv_gid_entry, Error> {
        let entry = |index: u32| {
            // SAFETY: it holds only numbers.
            let mut entry: ibv_gid_entry = unsafe { zeroed() };
            let (Adapter { api, context, .. }, size) = (&*self.adapter, size_of_val(&entry));
            // SAFETY: the context is open, and the answer goes to a structure of this size.
            let status = unsafe {
                (api._ibv_query_gid_ex)(*context, self.number.into(), index, &mut entry, 0, size)
            };
            (status == 0).then_some(entry)
        };
        let merit = |entry: &ibv_gid_entry| {
            let [high, low] = entry.gid.map(|half| u128::from(u64::from_be(half)));
            let address = std::net::Ipv6Addr::from(high << 64 | low);
            let is_routed = !address.is_unicast_link_local();
            (entry.gid_type == IBV_GID_TYPE_ROCE_V2, address.to_ipv4_mapped().is_some(), is_routed)
        };
        let named = GID_VARIABLES.iter().find_map(|name| setting(name));
        let found = match named {
            _ if !self.is_ethernet => entry(0),
            Some(index) => entry(index),
            // Of equals, the last in this order is the first in the table.
            None => (0..self.attributes.gid_tbl_len.clamp(0, 256) as u32)
                .rev()
                .filter_map(entry)
                .max_by_key(merit),
        };
        found
            .ok_or_else(|| Error::Unsupported(format!("{} has no such address (GID)", self.name())))
    }
}

/// Makes a dma-buf that holds some memory, and tells where in it that starts.
pub(super) type Export = Box<dyn Fn() -> Result<(OwnedFd, u64), String> + Send + Sync>;

/// Memory that can be registered. It stays allocated for as long as this lives.
pub struct Exposed {
    pub(super) address: u64,
    pub(super) bytes: u64,
    /// The host's threads are kept off it while an adapter is at work.
    pub(super) view: Option<SharedBuffer>,
    /// For a GPU's memory.
    pub(super) dma_buf: Option<Export>,
    pub(super) _owner: Option<Arc<dyn Any + Send + Sync>>,
}

impl From<SharedBuffer> for Exposed {
    fn from(buffer: SharedBuffer) -> Self {
        let (address, bytes) = buffer.extent();
        Self { address, bytes, view: Some(buffer), dma_buf: None, _owner: None }
    }
}

/// Memory that an adapter may use.
pub struct Region {
    adapter: Arc<Adapter>,
    region: *mut ibv_mr,
    memory: Exposed,
}

// SAFETY: libibverbs lets any thread use its objects.
unsafe impl Send for Region {}
// SAFETY: as above.
unsafe impl Sync for Region {}

impl Region {
    fn keys(&self) -> ibv_mr {
        // SAFETY: it is registered, and the library never changes it.
        unsafe { *self.region }
    }

    fn lend(&self) -> Result<Option<Loan>, Error> {
        let in_use = || Error::Failed("a host thread is using the memory".to_owned());
        self.memory.view.as_ref().map(|view| view.lend().ok_or_else(in_use)).transpose()
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: it is registered, and no adapter uses it after this.
        unsafe { (self.adapter.api.ibv_dereg_mr)(self.region) };
    }
}
