//! The HIP runtime and the CUDA driver, loaded at run time, behind one set of types.
//!
//! Every call first makes its own device current, so no caller has to track that.

pub mod api;
mod in_flight;
mod kernels;
mod memory;
mod stream;

use std::ffi::{CStr, c_int};
use std::path::PathBuf;
use std::ptr;

use serde::{Deserialize, Serialize};

use api::{Api, Handle, Specific, constants};
pub use api::{Cause, Error, Flavor};
pub use kernels::{Kernels, Launch, MOST_BUFFERS, VerifyResults};
pub use memory::{Block, Placement, Span};
pub use stream::{Event, Stream};

/// A started runtime. It stays loaded for the life of the process.
#[derive(Clone, Copy)]
pub struct Runtime {
    api: &'static Api,
}

/// A device's number among those that the runtime shows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ordinal(c_int);

/// A device that the runtime shows. Listing it opens nothing.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Listed {
    pub ordinal: Ordinal,
    /// Its PCI address. The function of an AMD partition may be the partition's number.
    pub pci: String,
    /// On CUDA, its UUID as 32 hexadecimal digits, which tells MIG instances apart.
    pub uuid: Option<String>,
}

/// A runtime's library.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Installed {
    /// With its version, such as `CUDA 12.4` or `HIP 6.3.42134`.
    pub name: String,
    pub file: Option<PathBuf>,
}

/// An open device.
#[derive(Clone, Copy)]
pub struct Context {
    api: &'static Api,
    /// HIP's ordinal, or CUDA's `CUdevice`.
    device: c_int,
    /// CUDA's primary context.
    handle: Handle,
}

impl Runtime {
    /// Tells which library is installed, even if it would not start.
    pub fn installed(flavor: Flavor) -> Result<Installed, Error> {
        let api = Api::load(flavor).map_err(|cause| Error::new(Cause::NoLibrary, cause))?;
        let mut number = 0;
        let about =
            api.about.as_ref().map_err(|cause| Error::new(Cause::NoLibrary, cause.clone()))?;
        // SAFETY: the version goes to an int of ours.
        unsafe { about.version(&mut number) }?;
        let version = match flavor {
            Flavor::Hip => {
                format!("{}.{}.{}", number / 10_000_000, number / 100_000 % 100, number % 100_000)
            }
            Flavor::Cuda => format!("{}.{}", number / 1000, number % 1000 / 10),
        };
        Ok(Installed { name: format!("{flavor} {version}"), file: api.file() })
    }

    /// Loads and starts a runtime, and lists its devices. To have none is an error.
    pub fn start(flavor: Flavor) -> Result<(Self, Vec<Listed>), Error> {
        let api = Api::load(flavor).map_err(|cause| Error::new(Cause::NoLibrary, cause))?;
        let api: &'static Api = Box::leak(Box::new(api));
        let mut count = 0;
        // SAFETY: the flags must be 0, and the count goes to an int of ours.
        let started = unsafe { api.init(0).and_then(|()| api.device_count(&mut count)) };
        let no_device = format!("{flavor} finds no device");
        match started {
            Err(error) if error.cause == Cause::NoDevice => {
                return Err(Error::new(error.cause, format!("{no_device} ({error})")));
            }
            Err(error) => return Err(error.during(format_args!("{flavor} does not start"))),
            Ok(()) if count <= 0 => return Err(Error::new(Cause::NoDevice, no_device)),
            Ok(()) => {}
        }
        let runtime = Self { api };
        let listed: Result<_, _> =
            (0..count).map(|ordinal| runtime.describe(Ordinal(ordinal))).collect();
        let unlisted =
            |error: Error| error.during(format_args!("{flavor} cannot list its devices"));
        Ok((runtime, listed.map_err(unlisted)?))
    }

    fn device(self, ordinal: Ordinal) -> Result<c_int, Error> {
        let mut device = 0;
        // SAFETY: the device goes to an int of ours.
        unsafe { self.api.device_get(&mut device, ordinal.0) }?;
        Ok(device)
    }

    fn describe(self, ordinal: Ordinal) -> Result<Listed, Error> {
        let device = self.device(ordinal)?;
        let mut text = [0_u8; 64];
        // SAFETY: the buffer is longer than the call is told, so it also stays terminated.
        unsafe { self.api.pci_bus_id(text.as_mut_ptr().cast(), 63, device) }?;
        let pci =
            CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy().into_owned();
        let mut bytes = [0_u8; 16];
        let uuid = match &self.api.specific {
            // SAFETY: a `CUuuid` is 16 bytes.
            Specific::Cuda(cuda) => match unsafe { cuda.device_uuid(&mut bytes, device) } {
                Err(error) if error.cause == Cause::Hardware => return Err(error),
                answer => answer.ok(),
            },
            Specific::Hip(_) => None,
        };
        let uuid = uuid.map(|()| format!("{:032x}", u128::from_be_bytes(bytes)));
        Ok(Listed { ordinal, pci, uuid })
    }

    pub fn open(self, ordinal: Ordinal) -> Result<Context, Error> {
        let mut context =
            Context { api: self.api, device: self.device(ordinal)?, handle: Handle::NULL };
        if let Specific::Cuda(cuda) = &self.api.specific {
            // SAFETY: the device is the driver's, and the context goes to a handle of ours.
            unsafe { cuda.context_retain(&mut context.handle, context.device) }?;
        }
        context.enter()?;
        Ok(context)
    }
}

impl Context {
    /// Makes the device this thread's current one.
    fn enter(self) -> Result<&'static Api, Error> {
        // SAFETY: the device and the context are the runtime's own, and are never released.
        unsafe {
            match &self.api.specific {
                Specific::Hip(hip) => hip.set_device(self.device),
                Specific::Cuda(cuda) => cuda.context_set(self.handle),
            }
        }?;
        Ok(self.api)
    }

    pub fn free_bytes(self) -> Result<u64, Error> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: both go to sizes of ours.
        unsafe { self.enter()?.memory_info(&mut free, &mut total) }?;
        Ok(free as u64)
    }

    /// Keeps the cause "busy" only if the device's memory really is taken. HIP also says "out of
    /// memory" when it cannot create a queue or a temporary file.
    pub fn explain(self, mut error: Error) -> Error {
        const AMPLE_BYTES: u64 = 2 << 30;
        let has_room = || self.free_bytes().is_ok_and(|free| free >= AMPLE_BYTES);
        if error.code == constants::OUT_OF_MEMORY && has_room() {
            error.cause = Cause::Other;
        }
        error
    }

    /// How many compute units or multiprocessors it has.
    pub(crate) fn processors(self) -> Result<u32, Error> {
        let attribute = match self.api.specific {
            Specific::Hip(_) => constants::HIP_PROCESSOR_COUNT,
            Specific::Cuda(_) => constants::CUDA_PROCESSOR_COUNT,
        };
        let mut count = 0;
        // SAFETY: the value goes to an int of ours.
        unsafe { self.api.attribute(&mut count, attribute, self.device) }?;
        Ok(count.max(1) as u32)
    }

    /// Lets this device use another's memory, and tells whether it can.
    pub(crate) fn enable_peer(self, peer: Self) -> Result<bool, Error> {
        let mut possible = 0;
        // SAFETY: the answer goes to an int of ours.
        unsafe { self.api.can_access_peer(&mut possible, self.device, peer.device) }?;
        if possible == 0 {
            return Ok(false);
        }
        // SAFETY: the peer is an open device of the same runtime, and the flags must be 0.
        let enabled = unsafe {
            match &self.enter()?.specific {
                Specific::Hip(hip) => hip.enable_peer(peer.device, 0),
                Specific::Cuda(cuda) => cuda.enable_peer(peer.handle, 0),
            }
        };
        match enabled {
            Err(error) if error.code != constants::PEER_ALREADY_ENABLED => Err(error),
            _ => Ok(true),
        }
    }
}

impl Handle {
    const NULL: Self = Self(ptr::null_mut());
}

/// Ends the process without its exit handlers, in which a runtime would wait for a hung GPU.
pub fn exit_at_once(status: u8) -> ! {
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(status.into()) }
}
