//! Telling whether files have changed, without hanging on a file system that has.

use std::ffi::CString;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;

use rustix::fs::FileType;

use super::fork;

/// The inode, the size, and the time of the last change in seconds and nanoseconds.
const STAMP_BYTES: usize = 4 * size_of::<u64>();

/// A text that changes when one of the files does. `None` unless all are regular files.
pub fn of_files(paths: &[&Path], limit: Duration) -> io::Result<Option<String>> {
    let names = paths.iter().map(|path| CString::new(path.as_os_str().as_bytes()));
    let names: Vec<CString> = names.collect::<Result<_, _>>()?;
    let stamps = fork::ask(STAMP_BYTES * names.len(), limit, &|stamps| {
        for (name, stamp) in names.iter().zip(stamps.chunks_mut(STAMP_BYTES)) {
            if let Ok(stat) = rustix::fs::stat(name.as_c_str())
                && FileType::from_raw_mode(stat.st_mode).is_file()
            {
                #[allow(clippy::unnecessary_cast, reason = "the types differ between processors")]
                let numbers = [
                    stat.st_ino as u64,
                    stat.st_size as u64,
                    stat.st_ctime as u64,
                    stat.st_ctime_nsec as u64,
                ];
                stamp.copy_from_slice(numbers.map(u64::to_be_bytes).as_flattened());
            }
        }
    })?;
    let all_regular = stamps.chunks(STAMP_BYTES).all(|stamp| stamp != [0; STAMP_BYTES]);
    Ok(all_regular.then(|| stamps.iter().map(|byte| format!("{byte:02x}")).collect()))
}
