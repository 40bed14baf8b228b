//! The kernels of `kernels/transfer.c`, as `make kernels` built them.

use std::ffi::{CStr, c_void};
use std::ptr;

use super::api::{Address, Handle, Specific};
use super::{Block, Cause, Context, Error, Placement, Span, Stream};
use crate::driver::host::{Mismatch, Pattern};

/// The most sources, and the most destinations, of one launch.
pub const MOST_BUFFERS: usize = 8;
/// The 16-byte loads that a thread of the copy kernel keeps in flight.
const UNROLL: u64 = 4;
/// Enough blocks on each processor to hide the latency of memory.
const BLOCKS_A_PROCESSOR: u32 = 8;

/// HIP reads an ELF object in place, so it has to be aligned like one.
#[repr(C, align(16))]
struct Aligned<T: ?Sized>(T);

static CODE_OBJECTS: [(&str, &Aligned<[u8]>); 4] = [
    ("gfx942", &Aligned(*include_bytes!("../../../../../kernels/built/gfx942.hsaco"))),
    ("gfx90a", &Aligned(*include_bytes!("../../../../../kernels/built/gfx90a.hsaco"))),
    ("gfx950", &Aligned(*include_bytes!("../../../../../kernels/built/gfx950.hsaco"))),
    ("gfx908", &Aligned(*include_bytes!("../../../../../kernels/built/gfx908.hsaco"))),
];
/// The driver compiles the PTX for this compute capability and all later ones.
const PTX_CAPABILITY: u32 = 70;
static PTX: &str = concat!(include_str!("../../../../../kernels/built/sm_70.ptx"), "\0");

/// `struct work`.
#[repr(C)]
struct Arguments {
    sources: [Address; MOST_BUFFERS],
    destinations: [Address; MOST_BUFFERS],
    report: Address,
    words: u64,
    quads: u64,
    key: u64,
    index_mask: u64,
    source_count: u32,
    destination_count: u32,
    terms: u32,
    block_size: u32,
    threads: u64,
}

/// `struct report`.
#[derive(Default)]
#[repr(C)]
struct VerifyResult {
    high: u64,
    low: u64,
    blocks: u64,
}

const REPORT_BYTES: u64 = size_of::<VerifyResult>() as u64;

/// The kernels, loaded on one device for the life of the process.
pub struct Kernels {
    fill: Handle,
    copy: Handle,
    verify: Handle,
    processors: u32,
}

/// Work for a kernel: a fill if it has no source, and a check if it has no destination.
pub struct Launch<'a> {
    pub sources: &'a [Span<'a>],
    pub destinations: &'a [Span<'a>],
    pub pattern: Pattern,
    /// 0 is as many as fill the device.
    pub blocks: u32,
    pub block_size: u32,
    /// Where a check puts what it finds.
    pub report: Span<'a>,
}

impl Kernels {
    /// Whether there are kernels for an instruction set such as `sm_90` or `gfx90a:xnack-`.
    pub fn are_built_for(arch: &str) -> bool {
        match arch.strip_prefix("sm_").and_then(|number| number.parse::<u32>().ok()) {
            Some(capability) => capability >= PTX_CAPABILITY,
            None => CODE_OBJECTS.iter().any(|(name, _)| arch.split(':').next() == Some(name)),
        }
    }

    /// Loads the kernels. With no `arch` to go by, HIP is offered each object in turn.
    pub fn load(context: Context, arch: Option<&str>) -> Result<Self, Error> {
        let api = context.enter()?;
        let arch = arch.and_then(|arch| arch.split(':').next());
        let images: Vec<&[u8]> = match api.specific {
            Specific::Cuda(_) => vec![PTX.as_bytes()],
            Specific::Hip(_) => {
                let suited =
                    CODE_OBJECTS.iter().filter(|(name, _)| arch.is_none_or(|arch| arch == *name));
                suited.map(|(_, object)| &object.0).collect()
            }
        };
        let mut module = Handle::NULL;
        let mut loaded = Err(Error::new(
            Cause::Unsupported,
            format!("none are built for {}", arch.unwrap_or("it")),
        ));
        for image in images {
            // SAFETY: the image is a whole code object, or PTX that ends in a zero, and is static.
            loaded = unsafe { api.module_load(&mut module, image.as_ptr().cast()) };
            if !matches!(&loaded, Err(error) if error.cause != Cause::Hardware) {
                break;
            }
        }
        loaded?;
        let function = |name: &CStr| {
            let mut function = Handle::NULL;
            // SAFETY: the module is loaded, and the function goes to a handle of ours.
            unsafe { api.module_function(&mut function, module, name.as_ptr()) }.map(|()| function)
        };
        Ok(Self {
            fill: function(c"topobind_fill")?,
            copy: function(c"topobind_copy")?,
            verify: function(c"topobind_verify")?,
            processors: context.processors()?,
        })
    }

    /// Launches on a stream of the same device, and tells how many blocks it started.
    pub fn launch(&self, stream: &Stream, launch: &Launch<'_>) -> Result<u32, Error> {
        let Launch { sources, destinations, pattern, block_size, .. } = *launch;
        let spans = || sources.iter().chain(destinations);
        let words = spans().map(|span| span.bytes / 4).min();
        let (Some(words), ..=MOST_BUFFERS) = (words, sources.len().max(destinations.len())) else {
            return Err(Error::new(
                Cause::Unsupported,
                "a kernel takes at most 8 sources and 8 destinations",
            ));
        };
        assert_eq!(launch.report.bytes, REPORT_BYTES);
        let useful = words.div_ceil(4 * UNROLL * u64::from(block_size)).max(1);
        let blocks = match launch.blocks {
            0 => useful.min((self.processors * BLOCKS_A_PROCESSOR).into()) as u32,
            blocks => blocks,
        };
        let addresses = |spans: &[Span<'_>]| {
            std::array::from_fn(|at| spans.get(at).map_or(0, |span| span.address))
        };
        let mut arguments = Arguments {
            sources: addresses(sources),
            destinations: addresses(destinations),
            report: launch.report.address,
            words,
            quads: if spans().all(|span| span.address % 16 == 0) { words / 4 } else { 0 },
            key: pattern.key,
            index_mask: if pattern.constant { 0 } else { u64::MAX },
            source_count: sources.len() as u32,
            destination_count: destinations.len() as u32,
            terms: pattern.terms,
            block_size,
            threads: u64::from(blocks) * u64::from(block_size),
        };
        let function = match (sources, destinations) {
            ([], _) => self.fill,
            (_, []) => self.verify,
            _ => self.copy,
        };
        let mut list = [(&raw mut arguments).cast::<c_void>()];
        stream.hold(spans().copied().chain([launch.report]))?;
        let api = stream.context.enter()?;
        // SAFETY: each kernel takes one `struct work`, which the call copies, and stays within
        // `words` of each span. The spans are held.
        unsafe {
            api.launch(
                function,
                blocks,
                1,
                1,
                block_size,
                1,
                1,
                0,
                stream.handle,
                list.as_mut_ptr(),
                ptr::null_mut(),
            )
        }?;
        Ok(blocks)
    }
}

/// Places for the findings of checks: on the device, and on the host to which they are fetched.
pub struct VerifyResults {
    device: Block,
    host: Block,
}

impl VerifyResults {
    pub fn new(context: Context, count: usize) -> Result<Self, Error> {
        let block = |placement| context.allocate(placement, count as u64 * REPORT_BYTES);
        Ok(Self { device: block(Placement::Device)?, host: block(Placement::Coherent)? })
    }

    /// What a launch is given.
    pub fn span(&self, number: usize) -> Span<'_> {
        self.device.span(number as u64 * REPORT_BYTES, REPORT_BYTES)
    }

    fn fetched(&self, number: usize) -> Span<'_> {
        self.host.span(number as u64 * REPORT_BYTES, REPORT_BYTES)
    }

    fn pointer(&self, number: usize) -> *mut VerifyResult {
        ptr::with_exposed_provenance_mut(self.fetched(number).address as usize)
    }

    /// Goes before a check. The place's last check must be over.
    pub fn clear(&self, stream: &Stream, number: usize) -> Result<(), Error> {
        // SAFETY: the place is aligned host memory of ours, to which Rust holds no reference.
        unsafe { self.pointer(number).write_volatile(VerifyResult::default()) };
        stream.set(self.span(number), 0)
    }

    /// Goes after a check.
    pub(crate) fn fetch(&self, stream: &Stream, number: usize) -> Result<(), Error> {
        stream.copy(self.fetched(number), self.span(number))
    }

    /// What a check of so many blocks found, once its fetch is over.
    pub fn read(
        &self,
        number: usize,
        blocks: u64,
        pattern: Pattern,
    ) -> Result<Option<Mismatch>, Error> {
        // SAFETY: as in `clear`.
        let report = unsafe { self.pointer(number).read_volatile() };
        if report.blocks != blocks {
            let message =
                format!("{} of the verify kernel's {blocks} blocks reported back", report.blocks);
            return Err(Error::new(Cause::Other, message));
        }
        let (high, low) = (!report.high, !report.low);
        let (index, found) = (high >> 16, u32::from(high as u16) << 16 | u32::from(low as u16));
        Ok((report.high != 0).then(|| Mismatch {
            offset: index * 4,
            expected: pattern.word(index),
            found,
        }))
    }
}
