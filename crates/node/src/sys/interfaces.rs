//! This machine's network interfaces.
#![allow(unsafe_code, reason = "libc gives the addresses only as a linked list")]

use std::ffi::CStr;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::path::Path;
use std::ptr;

/// The interfaces over which UCX offers TCP, by name: those that run and have an IP address, but
/// for bridges. UCX warns of any other name in its list. Before 1.17 it used bridges too, so they stay
/// on a node that has nothing else.
pub fn for_tcp() -> Vec<String> {
    let mut first = ptr::null_mut();
    // SAFETY: the call only writes the head of a new list to `first`.
    if unsafe { libc::getifaddrs(&raw mut first) } != 0 {
        return Vec::new();
    }
    let (mut names, mut next) = (Vec::new(), first);
    // SAFETY: each link is null or points to an entry, and the list lives until it is freed below.
    while let Some(entry) = unsafe { next.as_ref() } {
        let running = (libc::IFF_UP | libc::IFF_RUNNING) as u32;
        // SAFETY: an entry's address is null or whole.
        if entry.ifa_flags & running == running && unsafe { is_routable(entry.ifa_addr) } {
            // SAFETY: every entry has a name that ends with a zero.
            names.extend(unsafe { CStr::from_ptr(entry.ifa_name) }.to_str().map(str::to_owned));
        }
        next = entry.ifa_next;
    }
    // SAFETY: the list came from `getifaddrs`, and nothing refers to it any more.
    unsafe { libc::freeifaddrs(first) };

    names.sort();
    names.dedup();
    // A name such as eth0:1 is the label of a further address.
    let is_bridge = |name: &str| Path::new("/sys/class/net").join(name).join("bridge").exists();
    names.retain(|name| !name.contains([':', ',']));
    if names.iter().any(|name| name != "lo" && !is_bridge(name)) {
        names.retain(|name| !is_bridge(name));
    }
    names
}

/// Whether it is an IP address, and not just one for the local link.
///
/// # Safety
/// `address` is null, or points to a whole address of the family that it names.
unsafe fn is_routable(address: *const libc::sockaddr) -> bool {
    // SAFETY: the caller's promise.
    match unsafe { address.as_ref() }.map(|address| i32::from(address.sa_family)) {
        Some(libc::AF_INET) => {
            // SAFETY: the family says that it is of this type.
            let whole = unsafe { address.cast::<libc::sockaddr_in>().read_unaligned() };
            !Ipv4Addr::from(whole.sin_addr.s_addr.to_ne_bytes()).is_link_local()
        }
        Some(libc::AF_INET6) => {
            // SAFETY: the family says that it is of this type.
            let whole = unsafe { address.cast::<libc::sockaddr_in6>().read_unaligned() };
            !Ipv6Addr::from(whole.sin6_addr.s6_addr).is_unicast_link_local()
        }
        _ => false,
    }
}
