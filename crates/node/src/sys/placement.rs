//! A process's CPU affinity and memory policy.
//!
//! Nothing here takes a lock or starts a thread, so it may run between `fork` and `exec`. Both
//! settings outlive `exec`, and pass to the threads and children that come later.
#![allow(unsafe_code, reason = "libc has these calls only with raw pointers")]

use std::io;

use serde::{Deserialize, Serialize};

use crate::idset::IdSet;

/// Enough for the 8,192 CPUs and 1,024 NUMA nodes that Linux can have.
const CPU_WORDS: usize = 128;
const NODE_WORDS: usize = 16;

/// The modes of `set_mempolicy(2)`, and the bits beside them that are flags.
const DEFAULT: i32 = 0;
const PREFERRED: i32 = 1;
const BIND: i32 = 2;
const INTERLEAVE: i32 = 3;
const LOCAL: i32 = 4;
const PREFERRED_MANY: i32 = 5;
const WEIGHTED_INTERLEAVE: i32 = 6;
const MODE_FLAGS: i32 = 0b111 << 13;

/// Where a process's new pages come from.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum MemoryPolicy {
    /// The node of the CPU that first touches them.
    Default,
    /// These nodes, while they have memory.
    Preferred(IdSet),
    /// These nodes alone.
    Bind(IdSet),
    /// These nodes in turn.
    Interleave(IdSet),
}

fn words<const N: usize>(set: &IdSet) -> [u64; N] {
    let mut words = [0; N];
    for id in set.iter().map(|id| id as usize).filter(|id| *id < 64 * N) {
        words[id / 64] |= 1 << (id % 64);
    }
    words
}

fn checked(status: impl Into<i64>) -> io::Result<()> {
    if status.into() == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// The CPUs that a process may run on. 0 is this process.
pub fn affinity(pid: libc::pid_t) -> io::Result<IdSet> {
    let mut mask = [0u64; CPU_WORDS];
    // SAFETY: the buffer has the size given, and the alignment of a `cpu_set_t`.
    checked(unsafe { libc::sched_getaffinity(pid, size_of_val(&mask), mask.as_mut_ptr().cast()) })?;
    Ok(IdSet::from_words(mask.to_vec()))
}

/// Binds this process to those of the CPUs that its cpuset allows.
pub fn set_affinity(cpus: &IdSet) -> io::Result<()> {
    set_affinity_of(0, cpus)
}

fn set_affinity_of(pid: libc::pid_t, cpus: &IdSet) -> io::Result<()> {
    let mask: [u64; CPU_WORDS] = words(cpus);
    // SAFETY: the buffer has the size given, and the alignment of a `cpu_set_t`.
    checked(unsafe { libc::sched_setaffinity(pid, size_of_val(&mask), mask.as_ptr().cast()) })
}

/// Those of the CPUs that a waiting process's cpuset allows. The kernel itself is asked, by binding
/// the process to them for a moment, so the version and layout of the cgroups do not matter.
pub fn allowed_of(pid: libc::pid_t, cpus: &IdSet) -> io::Result<IdSet> {
    let before = affinity(pid)?;
    set_affinity_of(pid, cpus)?;
    let allowed = affinity(pid);
    set_affinity_of(pid, &before)?;
    allowed
}

/// This process's memory policy.
pub fn memory_policy() -> io::Result<MemoryPolicy> {
    let (mut mode, mut mask) = (0i32, [0u64; NODE_WORDS]);
    let bits = 64 * NODE_WORDS + 1;
    // SAFETY: the kernel writes one `int`, and `bits - 1` bits, which is the size of the mask.
    checked(unsafe {
        libc::syscall(
            libc::SYS_get_mempolicy,
            &raw mut mode,
            mask.as_mut_ptr(),
            bits,
            0usize,
            0usize,
        )
    })?;
    let nodes = IdSet::from_words(mask.to_vec());
    match mode & !MODE_FLAGS {
        DEFAULT | LOCAL => Ok(MemoryPolicy::Default),
        // Before Linux 5.14 the local policy was a preference for no node.
        PREFERRED if nodes.is_empty() => Ok(MemoryPolicy::Default),
        PREFERRED | PREFERRED_MANY => Ok(MemoryPolicy::Preferred(nodes)),
        BIND => Ok(MemoryPolicy::Bind(nodes)),
        INTERLEAVE | WEIGHTED_INTERLEAVE => Ok(MemoryPolicy::Interleave(nodes)),
        other => Err(io::Error::other(format!("unknown memory policy {other}"))),
    }
}

/// Sets this process's memory policy. A preference for several nodes needs Linux 5.15.
pub fn set_memory_policy(policy: &MemoryPolicy) -> io::Result<()> {
    let (mode, mask): (i32, [u64; NODE_WORDS]) = match policy {
        MemoryPolicy::Default => (DEFAULT, [0; NODE_WORDS]),
        MemoryPolicy::Preferred(nodes) if nodes.len() == 1 => (PREFERRED, words(nodes)),
        MemoryPolicy::Preferred(nodes) => (PREFERRED_MANY, words(nodes)),
        MemoryPolicy::Bind(nodes) => (BIND, words(nodes)),
        MemoryPolicy::Interleave(nodes) => (INTERLEAVE, words(nodes)),
    };
    let bits = 64 * NODE_WORDS + 1;
    // SAFETY: the kernel reads `bits - 1` bits, which is the size of the mask.
    checked(unsafe { libc::syscall(libc::SYS_set_mempolicy, mode, mask.as_ptr(), bits) })
}
