//! A few system calls made in a forked child, because they may block or change the process.
#![allow(unsafe_code)]

use std::io::{self, Read};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};

/// How long a child gets to end after it has answered or been killed.
const GRACE: Duration = Duration::from_millis(300);

/// Has a child fill `size` zeroed bytes, and waits at most `limit` for them.
///
/// The caller may have threads, so `work` must neither allocate nor take a lock.
pub(super) fn ask(size: usize, limit: Duration, work: &dyn Fn(&mut [u8])) -> io::Result<Vec<u8>> {
    let mut answer = vec![0; size];
    let (mut reader, writer) = io::pipe()?;
    // SAFETY: with no flags this is a `fork` that runs none of the host's fork handlers, and whose
    // child sends no SIGCHLD and is invisible to the host's own `wait`.
    let pid = unsafe { libc::syscall(libc::SYS_clone, 0, 0, 0, 0, 0) } as libc::pid_t;
    if pid < 0 {
        return Err(io::Error::last_os_error());
    }
    if pid == 0 {
        // A panic must not unwind into a copy of the caller.
        if std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| work(&mut answer))).is_ok() {
            let _ = rustix::io::write(&writer, &answer);
        }
        // SAFETY: `_exit` runs no handler, which is right in the child of a threaded process.
        unsafe { libc::_exit(0) }
    }
    drop(writer);

    let timeout = Timespec::try_from(limit).ok();
    let wait = || rustix::event::poll(&mut [PollFd::new(&reader, PollFlags::IN)], timeout.as_ref());
    let outcome = match rustix::io::retry_on_intr(wait) {
        Ok(0) => Err(io::ErrorKind::TimedOut.into()),
        Ok(_) => reader.read_exact(&mut answer),
        Err(error) => Err(error.into()),
    };
    end(pid);
    outcome.map(|()| answer)
}

/// Kills and reaps the child. One that is stuck in the kernel is left behind.
fn end(pid: libc::pid_t) {
    // SAFETY: the id is that of our child, which nobody else can have reaped.
    unsafe { libc::kill(pid, libc::SIGKILL) };
    // SAFETY: the status may be null.
    let lives =
        || unsafe { libc::waitpid(pid, std::ptr::null_mut(), libc::WNOHANG | libc::__WALL) } == 0;
    let start = Instant::now();
    while lives() && start.elapsed() < GRACE {
        std::thread::sleep(Duration::from_micros(200));
    }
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
}
