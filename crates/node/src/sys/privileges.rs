//! Giving up all of root's powers, in a forked child that only computes.

use std::ffi::CStr;
use std::io;

use rustix::process::{self, DumpableBehavior, Gid, Resource, Rlimit, Signal, Uid};
use rustix::thread::{self, CapabilitySet, CapabilitySets};

/// The kernel's id for a user or group that owns nothing.
const NOBODY: u32 = 65_534;
/// What the child may add to its memory. It shares a cgroup with its parent, and perhaps with the job.
const MOST_BYTES: u64 = 1 << 30;

/// Makes this process, which must have one thread, a user other than root and `user` with no
/// capabilities and no way to gain any. Nobody but root can trace it, and it dies with its parent.
pub fn drop_all(name: &CStr, user: u32) -> io::Result<()> {
    thread::set_name(name)?;
    let mapped = mapped_bytes()? + MOST_BYTES;
    let limit = Some(process::getrlimit(Resource::As).current.map_or(mapped, |it| it.min(mapped)));
    process::setrlimit(Resource::As, Rlimit { current: limit, maximum: limit })?;
    thread::set_no_new_privs(true)?;
    // A daemon that is not root, or is root of a namespace with one user, can change no id. It runs
    // only its own user's jobs, so the child has nothing that the job lacks.
    let is_own_job = process::geteuid().as_raw() == user;
    if let Err(error) = change_ids(if user == NOBODY { NOBODY - 1 } else { NOBODY })
        && !is_own_job
    {
        return Err(error);
    }
    // A change of ids resets both. Until the capabilities go, they keep tracers out.
    process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    process::set_parent_process_death_signal(Some(Signal::KILL))?;
    let none = CapabilitySet::empty();
    let sets = CapabilitySets { effective: none, permitted: none, inheritable: none };
    Ok(thread::set_capabilities(None, sets)?)
}

fn change_ids(id: u32) -> io::Result<()> {
    let (uid, gid) = (Uid::from_raw(id), Gid::from_raw(id));
    // The kernel refuses the first capability that it does not know.
    let mut each = (0..u64::BITS).map(|bit| CapabilitySet::from_bits_retain(1 << bit));
    let _ = each.try_for_each(thread::remove_capability_from_bounding_set);
    thread::set_keep_capabilities(true)?;
    thread::set_thread_groups(&[])?;
    thread::set_thread_res_gid(gid, gid, gid)?;
    Ok(thread::set_thread_res_uid(uid, uid, uid)?)
}

fn mapped_bytes() -> io::Result<u64> {
    let sizes = std::fs::read_to_string("/proc/self/statm")?;
    let pages: u64 =
        sizes.split(' ').next().unwrap_or_default().parse().map_err(io::Error::other)?;
    Ok(pages * rustix::param::page_size() as u64)
}
