//! This machine's network interfaces.
#![allow(unsafe_code, reason = "libc gives the addresses only as a linked list")]

use std::ffi::CStr;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::Path;
use std::ptr;

/// The interfaces over which UCX offers TCP, by name: those that run and have an IP address, but
/// for bridges. UCX warns of any other name in its list. Before 1.17 it used bridges too, so they stay
/// on a node that has nothing else.
pub fn for_tcp() -> Vec<String> {
    let mut names = Vec::from_iter(addresses().into_iter().map(|(name, _)| name));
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

/// The IP addresses of the interfaces that run, but for those of the local link.
pub fn addresses() -> Vec<(String, IpAddr)> {
    let mut first = ptr::null_mut();
    // SAFETY: the call only writes the head of a new list to `first`.
    if unsafe { libc::getifaddrs(&raw mut first) } != 0 {
        return Vec::new();
    }
    let (mut found, mut next) = (Vec::new(), first);
    // SAFETY: each link is null or points to an entry, and the list lives until it is freed below.
    while let Some(entry) = unsafe { next.as_ref() } {
        let running = (libc::IFF_UP | libc::IFF_RUNNING) as u32;
        if entry.ifa_flags & running == running {
            // SAFETY: every entry has a name that ends with a zero, and its address is null or whole.
            let (name, address) =
                unsafe { (CStr::from_ptr(entry.ifa_name), routable(entry.ifa_addr)) };
            found.extend(name.to_str().ok().map(str::to_owned).zip(address));
        }
        next = entry.ifa_next;
    }
    // SAFETY: the list came from `getifaddrs`, and nothing refers to it any more.
    unsafe { libc::freeifaddrs(first) };
    found
}

/// # Safety
/// `address` is null, or points to a whole address of the family that it names.
unsafe fn routable(address: *const libc::sockaddr) -> Option<IpAddr> {
    // SAFETY: the caller's promise.
    match i32::from(unsafe { address.as_ref() }?.sa_family) {
        libc::AF_INET => {
            // SAFETY: the family says that it is of this type.
            let whole = unsafe { address.cast::<libc::sockaddr_in>().read_unaligned() };
            let address = Ipv4Addr::from(whole.sin_addr.s_addr.to_ne_bytes());
            (!address.is_link_local()).then_some(address.into())
        }
        libc::AF_INET6 => {
            // SAFETY: the family says that it is of this type.
            let whole = unsafe { address.cast::<libc::sockaddr_in6>().read_unaligned() };
            let address = Ipv6Addr::from(whole.sin6_addr.s6_addr);
            (!address.is_unicast_link_local()).then_some(address.into())
        }
        _ => None,
    }
}
