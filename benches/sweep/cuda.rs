//! The peer on an NVIDIA GPU: plain copies by the driver call that `cudaMemcpyAsync` makes.
//!
//! It has declarations of its own, so that it shares no code with what it is compared to.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_uint};

use libloading::Library;
use topobind_gpu::driver::host::with_memory_on;
use topobind_node::topology::{GpuIndex, Topology};

pub const BYTES: usize = 256 << 20;
const NOT_READY: c_int = 600;

/// Calls a function of the driver, and gives its status.
macro_rules! call {
    ($library:expr, $name:literal $(, $argument:expr => $type:ty)*) => {{
        type Function = unsafe extern "C" fn($($type),*) -> c_int;
        // SAFETY: each use gives the types of cuda.h, and pointers to its own variables.
        unsafe { $library.get::<Function>($name).unwrap()($($argument),*) }
    }};
}

pub struct Peer {
    library: Library,
    /// The node's index of CUDA's first device.
    pub gpu: GpuIndex,
    host: usize,
    device: [usize; 2],
    stream: usize,
    events: [usize; 2],
}

impl Peer {
    /// `None` where there is no NVIDIA GPU.
    pub fn open() -> Option<Self> {
        // SAFETY: loading the driver runs only its own initialisers.
        let library = unsafe { Library::new("libcuda.so.1") }.ok()?;
        let (mut device, mut context, mut name) = (0, 0, [0_u8; 32]);
        if call!(library, "cuInit", 0 => c_uint) != 0 {
            return None;
        }
        succeed(call!(library, "cuDeviceGet", &mut device => *mut c_int, 0 => c_int));
        succeed(
            call!(library, "cuDeviceGetPCIBusId", name.as_mut_ptr().cast() => *mut c_char, 31 => c_int, device => c_int),
        );
        succeed(
            call!(library, "cuDevicePrimaryCtxRetain", &mut context => *mut usize, device => c_int),
        );
        succeed(call!(library, "cuCtxSetCurrent", context => usize));
        let pci = CStr::from_bytes_until_nul(&name).ok()?.to_str().ok()?.parse().ok();
        let node: Topology =
            serde_json::from_str(&crate::output(crate::common::PROGRAM, &["topo", "--json"])?)
                .ok()?;
        let gpu = node.gpus().iter().find(|gpu| gpu.pci == pci)?;

        let (mut host, mut device, mut stream, mut events) = (0, [0; 2], 0, [0; 2]);
        let pin = || call!(library, "cuMemHostAlloc", &mut host => *mut usize, BYTES => usize, 3 => c_uint);
        succeed(with_memory_on(gpu.numa.unwrap_or(0), pin).0);
        succeed(call!(library, "cuStreamCreate", &mut stream => *mut usize, 1 => c_uint));
        for (address, event) in device.iter_mut().zip(&mut events) {
            succeed(call!(library, "cuMemAlloc_v2", address => *mut usize, BYTES => usize));
            succeed(call!(library, "cuEventCreate", event => *mut usize, 0 => c_uint));
        }
        Some(Self { library, gpu: gpu.index, host, device, stream, events })
    }

    pub fn to_device(&self) -> f64 {
        self.gbps(self.device[0], self.host)
    }

    pub fn to_host(&self) -> f64 {
        self.gbps(self.host, self.device[0])
    }

    pub fn within_device(&self) -> f64 {
        self.gbps(self.device[1], self.device[0])
    }

    /// The rate of the median copy, by events.
    fn gbps(&self, to: usize, from: usize) -> f64 {
        let Self { library, stream, events: [start, stop], .. } = self;
        let once = |_| {
            let mut milliseconds = 0.0;
            succeed(call!(library, "cuEventRecord", *start => usize, *stream => usize));
            succeed(
                call!(library, "cuMemcpyAsync", to => usize, from => usize, BYTES => usize, *stream => usize),
            );
            succeed(call!(library, "cuEventRecord", *stop => usize, *stream => usize));
            while call!(library, "cuEventQuery", *stop => usize) == NOT_READY {}
            succeed(
                call!(library, "cuEventElapsedTime", &mut milliseconds => *mut f32, *start => usize, *stop => usize),
            );
            f64::from(milliseconds)
        };
        let mut times: Vec<f64> = (0..11).map(once).collect();
        times.sort_by(f64::total_cmp);
        BYTES as f64 / times[times.len() / 2] / 1e6
    }
}

#[track_caller]
fn succeed(status: c_int) {
    assert_eq!(status, 0, "a CUDA call failed");
}
