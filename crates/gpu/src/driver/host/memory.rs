//! Host memory on a chosen NUMA node, and how much of it is free.

use std::any::Any;
use std::ffi::{c_int, c_ulong, c_void};
use std::ops::{Deref, DerefMut};
use std::path::Path;
use std::{fs, io, ptr, slice};

use procfs::{FromRead, ProcessCGroup, ProcessCGroups};
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous, munmap};

const HUGE_PAGE: usize = 2 << 20;
/// Linux's limit on NUMA nodes.
const NODES: usize = 1024;
type NodeMask = [c_ulong; NODES / c_ulong::BITS as usize];

/// Words that the processor can read and write: our own pages, or those of a GPU runtime.
pub struct HostBuffer {
    start: *mut u32,
    words: usize,
    _owner: Box<dyn Any + Send>,
}

// SAFETY: the buffer is the only way to its memory from Rust, and its owner is `Send`.
unsafe impl Send for HostBuffer {}

struct Mapping {
    address: usize,
    bytes: usize,
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is a whole mapping of ours, and the buffer that used it is gone.
        let _ = unsafe { munmap(ptr::with_exposed_provenance_mut(self.address), self.bytes) };
    }
}

impl HostBuffer {
    /// Maps zeroed memory and touches every page, so that no copy pays for a first touch. If the
    /// thread's memory is bound to a NUMA node, the buffer stays there for good.
    pub fn new(bytes: u64) -> io::Result<Self> {
        let bytes = usize::try_from(bytes).map_err(|_| io::ErrorKind::OutOfMemory)?;
        let alignment = if bytes >= HUGE_PAGE { HUGE_PAGE } else { 1 };
        let mapped = bytes.saturating_add(alignment);
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new anonymous mapping at an address of the kernel's choice.
        let base = unsafe { mmap_anonymous(ptr::null_mut(), mapped, access, MapFlags::PRIVATE) }?;
        // SAFETY: the advice covers our own mapping and leaves its content alone. It may be refused.
        let _ = unsafe { madvise(base, mapped, Advice::LinuxHugepage) };
        if let Ok(policy @ Policy { mode: libc::MPOL_BIND, .. }) = Policy::current() {
            policy.pin(base, mapped);
        }
        let start = base.map_addr(|address| address.next_multiple_of(alignment));
        let owner = Mapping { address: base.expose_provenance(), bytes: mapped };
        // SAFETY: the mapping holds `bytes` from `start` on, until its owner is dropped.
        let mut buffer = unsafe { Self::borrowed(start, bytes, owner) };
        for word in buffer.iter_mut().step_by(rustix::param::page_size() / 4) {
            *word = std::hint::black_box(0);
        }
        Ok(buffer)
    }

    /// # Safety
    /// `start` must be aligned for words, and readable and writable for `bytes` while `owner`
    /// lives. Nothing else may use the memory while the buffer is dereferenced.
    pub(in crate::driver) unsafe fn borrowed(
        start: *mut c_void,
        bytes: usize,
        owner: impl Any + Send,
    ) -> Self {
        Self { start: start.cast(), words: bytes / 4, _owner: Box::new(owner) }
    }
}

impl Deref for HostBuffer {
    type Target = [u32];

    fn deref(&self) -> &[u32] {
        // SAFETY: by the contract of `borrowed`.
        unsafe { slice::from_raw_parts(self.start, self.words) }
    }
}

impl DerefMut for HostBuffer {
    fn deref_mut(&mut self) -> &mut [u32] {
        // SAFETY: by the contract of `borrowed`.
        unsafe { slice::from_raw_parts_mut(self.start, self.words) }
    }
}

/// The calling thread's memory policy.
struct Policy {
    mode: c_int,
    nodes: NodeMask,
}

impl Policy {
    fn current() -> io::Result<Self> {
        let mut policy = Self { mode: 0, nodes: NodeMask::default() };
        let (mode, nodes) = (&raw mut policy.mode, policy.nodes.as_mut_ptr());
        // SAFETY: the kernel writes one int, and a mask of `NODES` bits.
        let status =
            unsafe { libc::syscall(libc::SYS_get_mempolicy, mode, nodes, NODES, 0_usize, 0_usize) };
        if status == 0 { Ok(policy) } else { Err(io::Error::last_os_error()) }
    }

    fn bound_to(node: u32) -> io::Result<Self> {
        let mut nodes = NodeMask::default();
        let word = nodes.get_mut((node / c_ulong::BITS) as usize);
        *word.ok_or(io::ErrorKind::InvalidInput)? = 1 << (node % c_ulong::BITS);
        Ok(Self { mode: libc::MPOL_BIND, nodes })
    }

    /// Gives a mapping this policy. Without one of its own, the kernel's NUMA balancing moves its
    /// pages to whichever CPUs use them. The thread already has the policy, so it is allowed.
    fn pin(&self, start: *mut c_void, bytes: usize) {
        let nodes = self.nodes.as_ptr();
        // SAFETY: it changes no content, and reads the mask as `set_mempolicy` does.
        unsafe { libc::syscall(libc::SYS_mbind, start, bytes, self.mode, nodes, NODES + 1, 0) };
    }

    fn set(&self) -> io::Result<()> {
        // SAFETY: the kernel reads one bit fewer than it is told, which is the whole mask.
        let status = unsafe {
            libc::syscall(libc::SYS_set_mempolicy, self.mode, self.nodes.as_ptr(), NODES + 1)
        };
        if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
    }
}

/// Runs `allocate` with the thread's new pages bound to a NUMA node, and tells whether they were.
///
/// Binding fails in a container that forbids it, and for a node outside the job's cpuset.
pub fn with_memory_on<T>(node: u32, allocate: impl FnOnce() -> T) -> (T, io::Result<()>) {
    let before =
        Policy::current().and_then(|before| Policy::bound_to(node)?.set().map(|()| before));
    let result = allocate();
    (result, before.and_then(|policy| policy.set()))
}

/// The bytes that this process can take without swapping or being killed, on one NUMA node or on
/// all. `root` is `/`, or a copy of its `proc` and `sys`.
pub fn free_bytes(root: &Path, node: Option<u32>) -> u64 {
    let read = |path: &str| fs::read_to_string(root.join(path)).unwrap_or_default();
    let machine = field(&read("proc/meminfo"), "MemAvailable:").map(|kib| kib.saturating_mul(1024));
    let local = node.and_then(|node| {
        let text = read(&format!("sys/devices/system/node/node{node}/meminfo"));
        let reclaimable = ["Active(file):", "Inactive(file):", "SReclaimable:"];
        let cached = reclaimable.iter().filter_map(|name| field(&text, name));
        Some(cached.fold(field(&text, "MemFree:")?, u64::saturating_add).saturating_mul(1024))
    });
    let cgroups = ProcessCGroups::from_file(root.join("proc/self/cgroup"));
    let cgroup = cgroups.into_iter().flatten().filter_map(|it| cgroup_room(root, &it)).min();
    [machine, local, cgroup].into_iter().flatten().min().unwrap_or(u64::MAX)
}

/// The number that follows a word.
fn field(text: &str, name: &str) -> Option<u64> {
    text.split_whitespace().skip_while(|word| *word != name).nth(1)?.parse().ok()
}

/// The least room under the memory limits of a cgroup and its parents.
fn cgroup_room(root: &Path, cgroup: &ProcessCGroup) -> Option<u64> {
    let (mount, limit, usage, cache) = match &cgroup.controllers[..] {
        [] => ("", "memory.max", "memory.current", "inactive_file"),
        [only] if only == "memory" => {
            ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")
        }
        _ => return None,
    };
    let room = |group: &Path| {
        let directory = root.join("sys/fs/cgroup").join(mount).join(group);
        let read = |name| fs::read_to_string(directory.join(name)).unwrap_or_default();
        let number = |name| read(name).trim().parse::<u64>().ok();
        let used = number(usage)?.saturating_sub(field(&read("memory.stat"), cache).unwrap_or(0));
        Some(number(limit)?.saturating_sub(used))
    };
    Path::new(cgroup.pathname.trim_start_matches('/')).ancestors().filter_map(room).min()
}
