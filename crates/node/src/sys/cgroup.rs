//! Looking at files from inside another process's device cgroup, and leaving our own.

use std::ffi::{CStr, CString};
use std::io;
use std::time::Duration;

use rustix::fs::{Access, Mode, OFlags};
use rustix::io::Errno;

use super::fork;

const MOUNT: &str = "/sys/fs/cgroup";
/// Joining a cgroup takes milliseconds, but one that is frozen holds its members for ever.
const PATIENCE: Duration = Duration::from_secs(3);

/// The directory of the cgroup that governs a process's devices, under version 1 or 2.
fn device_cgroup(process: &str) -> io::Result<Option<String>> {
    let text = std::fs::read_to_string(format!("/proc/{process}/cgroup"))?;
    let v1 = text.lines().find_map(|line| line.split_once(":devices:"));
    Ok(match v1 {
        Some((_, path)) => Some(format!("{MOUNT}/devices{path}")),
        None => text.strip_prefix("0::").map(|path| format!("{MOUNT}{}", path.trim_end())),
    })
}

/// The `cgroup.procs` of a process's device cgroup, unless that is ours too.
pub fn other_device_cgroup(pid: u32) -> io::Result<Option<CString>> {
    match device_cgroup(&pid.to_string())? {
        Some(theirs) if Some(&theirs) != device_cgroup("self")?.as_ref() => {
            Ok(Some(CString::new(format!("{theirs}/cgroup.procs"))?))
        }
        _ => Ok(None),
    }
}

/// Moves this process to the root of its device hierarchy, where no job's filter applies.
pub fn leave_device_cgroup() -> io::Result<()> {
    let v1 =
        device_cgroup("self")?.is_some_and(|own| own.starts_with(&format!("{MOUNT}/devices/")));
    let root = if v1 { "/devices" } else { "" };
    Ok(join(&CString::new(format!("{MOUNT}{root}/cgroup.procs"))?)?)
}

fn join(members: &CStr) -> Result<(), Errno> {
    let file = rustix::fs::open(members, OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?;
    rustix::io::write(file, b"0").map(drop)
}

/// What `access` says of each file to a short-lived child that joins the cgroup of `members`.
pub fn access_from(
    members: &CStr,
    files: &[Option<CString>],
    mode: Access,
) -> io::Result<Vec<Option<Result<(), Errno>>>> {
    // One error number for the joining, then one for each file. All of Linux's fit in a byte.
    let code =
        |result: Result<(), Errno>| result.err().map_or(0, |error| error.raw_os_error() as u8);
    let result = |code: u8| match code {
        0 => Ok(()),
        code => Err(Errno::from_raw_os_error(code.into())),
    };
    let codes = fork::ask(1 + files.len(), PATIENCE, &|codes| {
        codes[0] = code(join(members));
        for (file, slot) in files.iter().zip(&mut codes[1..]) {
            if let Some(file) = file {
                *slot = code(rustix::fs::access(file.as_c_str(), mode));
            }
        }
    })?;
    result(codes[0])?;
    let answers = files.iter().zip(&codes[1..]);
    Ok(answers.map(|(file, code)| file.as_ref().map(|_| result(*code))).collect())
}
