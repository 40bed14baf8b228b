//! Where the check's records are kept, and how checks that run at once change them.

use std::io;
use std::path::Path;
use std::time::{Duration, SystemTime};

use crate::sys::store::{Record, Store};
use crate::sys::tree::Entry;

/// A holder only rewrites one small file, so a longer wait means that it is stuck.
const PATIENCE: Duration = Duration::from_secs(2);

/// What tells this boot from others. `root` stands for `/`.
pub fn boot_id(root: &Path) -> String {
    Entry::root(&root).value("proc/sys/kernel/random/boot_id").unwrap_or_default()
}

/// The time since 1970.
pub fn now() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

/// The directory for real or for simulated results, which never mix.
pub fn directory(store: &Store, simulated: bool) -> io::Result<Store> {
    if !simulated {
        return Ok(store.clone());
    }
    // Whoever can write the outer directory can point the inner one anywhere.
    store.check_owner()?;
    Ok(Store::new(store.dir().join("simulated")))
}

/// Changes a record without losing what another check changes meanwhile.
pub fn update<T>(store: &Store, change: impl FnOnce(&mut T)) -> io::Result<()>
where
    T: Record + Clone + Default + PartialEq,
{
    let path = store.dir().join(T::FILE);
    let named = |error: io::Error| {
        io::Error::new(error.kind(), format!("cannot store {}: {error}", path.display()))
    };
    let lock = store.lock("health", PATIENCE).map_err(named)?;
    let _held = lock.ok_or_else(|| named(io::Error::other("another check is writing it")))?;
    let old: T = store.load().unwrap_or_default();
    let mut new = old.clone();
    change(&mut new);
    if new == old { Ok(()) } else { store.save(&new).map_err(named) }
}
