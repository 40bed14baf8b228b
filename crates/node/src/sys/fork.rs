//! Work in a forked child under a deadline, because it may block, crash or change the process.
#![allow(unsafe_code)]

use std::io::{self, PipeReader, Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::process::ExitStatusExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};

/// How long a child gets to end after it has answered or been killed.
const GRACE: Duration = Duration::from_millis(300);

/// Has a child fill `size` zeroed bytes, and waits at most `limit` for them.
///
/// The caller may have threads, so `work` must neither allocate nor take a lock.
pub(super) fn ask(size: usize, limit: Duration, work: &dyn Fn(&mut [u8])) -> io::Result<Vec<u8>> {
    let mut answer = vec![0; size];
    let (reader, writer) = io::pipe()?;
    // SAFETY: with no flags this is a `fork` that runs none of the host's fork handlers, and whose
    // child sends no SIGCHLD and is invisible to the host's own `wait`, even if it never ends.
    let pid = unsafe { libc::syscall(libc::SYS_clone, 0, 0, 0, 0, 0) } as libc::pid_t;
    if pid == 0 {
        run_and_exit(|| {
            work(&mut answer);
            (&writer).write_all(&answer)
        });
    }
    let answer = collect(checked(pid)?, (reader, writer), size, limit)?;
    if answer.len() == size { Ok(answer) } else { Err(io::ErrorKind::UnexpectedEof.into()) }
}

/// Has a child compute at most `most` bytes within `limit`. It has none of the caller's open files.
///
/// `work` may allocate, since the C library makes its allocator ready for a fork. It must take no
/// other lock that one of the caller's threads may hold.
pub fn compute(
    most: usize,
    limit: Duration,
    work: impl FnOnce() -> Vec<u8>,
) -> io::Result<Vec<u8>> {
    let (reader, writer) = io::pipe()?;
    // SAFETY: the child runs only `work`, and never returns to the caller.
    let pid = unsafe { libc::fork() };
    if pid == 0 {
        run_and_exit(|| {
            close_all_but(writer.as_raw_fd())?;
            (&writer).write_all(&work())
        });
    }
    collect(checked(pid)?, (reader, writer), most, limit)
}

fn checked(pid: libc::pid_t) -> io::Result<libc::pid_t> {
    if pid < 0 { Err(io::Error::last_os_error()) } else { Ok(pid) }
}

/// A panic must not unwind into a copy of the caller.
fn run_and_exit(work: impl FnOnce() -> io::Result<()>) -> ! {
    let failed = !matches!(catch_unwind(AssertUnwindSafe(work)), Ok(Ok(())));
    // SAFETY: `_exit` runs no handler, which is right in the child of a threaded process.
    unsafe { libc::_exit(failed.into()) }
}

/// `close_range` would need Linux 5.9, which RHEL 8 lacks.
fn close_all_but(kept: RawFd) -> io::Result<()> {
    let entries: Vec<_> = std::fs::read_dir("/proc/self/fd")?.flatten().collect();
    let open = entries.into_iter().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    for fd in Vec::<RawFd>::from_iter(open).into_iter().filter(|fd| *fd != kept) {
        // SAFETY: the child never returns to the owners of these descriptors.
        unsafe { libc::close(fd) };
    }
    Ok(())
}

/// All that the child writes before it ends. It is gone afterwards, however this turns out.
fn collect(
    pid: libc::pid_t,
    (reader, writer): (PipeReader, io::PipeWriter),
    most: usize,
    limit: Duration,
) -> io::Result<Vec<u8>> {
    drop(writer);
    let answer = read(reader, most, Instant::now() + limit);
    match (answer, end(pid)) {
        (Ok(_), Some(status)) if !status.success() => {
            Err(io::Error::other(format!("it ended with {status}")))
        }
        (answer, _) => answer,
    }
}

fn read(mut reader: PipeReader, most: usize, deadline: Instant) -> io::Result<Vec<u8>> {
    let (mut answer, mut buffer) = (Vec::new(), [0; 16 << 10]);
    loop {
        let wait = || {
            let left = Timespec::try_from(deadline.saturating_duration_since(Instant::now()));
            rustix::event::poll(&mut [PollFd::new(&reader, PollFlags::IN)], left.ok().as_ref())
        };
        if rustix::io::retry_on_intr(wait)? == 0 {
            return Err(io::Error::new(io::ErrorKind::TimedOut, "it did not end in time"));
        }
        match reader.read(&mut buffer)? {
            0 => return Ok(answer),
            count if answer.len() + count > most => {
                return Err(io::Error::other(format!("its answer is longer than {most} bytes")));
            }
            count => answer.extend(&buffer[..count]),
        }
    }
}

/// Kills and reaps the child. One that has begun to exit keeps its status, and one that is stuck in
/// the kernel is left behind.
fn end(pid: libc::pid_t) -> Option<ExitStatus> {
    let (start, mut status) = (Instant::now(), 0);
    let mut is_killed = false;
    while start.elapsed() < GRACE {
        // SAFETY: it writes one `int`.
        match unsafe { libc::waitpid(pid, &raw mut status, libc::WNOHANG | libc::__WALL) } {
            0 if is_killed => std::thread::sleep(Duration::from_micros(100)),
            0 => {
                // SAFETY: the id is still that of our child, since it has not been reaped.
                unsafe { libc::kill(pid, libc::SIGKILL) };
                is_killed = true;
            }
            reaped => return (reaped == pid).then(|| ExitStatus::from_raw(status)),
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_child_answers_and_changes_nothing_here() {
        let before = std::env::current_dir().unwrap();
        let work = |answer: &mut [u8]| answer[1] = u8::from(rustix::process::chdir(c"/").is_ok());
        assert_eq!(ask(2, Duration::from_secs(600), &work).unwrap(), [0, 1]);
        assert_eq!(std::env::current_dir().unwrap(), before);
    }

    #[test]
    fn a_child_that_blocks_is_given_up() {
        let blocked = ask(1, Duration::from_millis(20), &|_| std::thread::sleep(Duration::MAX));
        assert_eq!(blocked.unwrap_err().kind(), io::ErrorKind::TimedOut);
    }

    #[test]
    fn an_answer_comes_back_whole_up_to_its_limit() {
        let compute = |size| compute(300_000, Duration::from_secs(600), || vec![7; size]);
        assert_eq!(compute(300_000).unwrap(), vec![7; 300_000]);
        assert!(compute(300_001).unwrap_err().to_string().contains("longer than 300000 bytes"));
    }
}
