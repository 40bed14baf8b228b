//! Running a program that may hang: a clean environment, a deadline, and no wait for the unkillable.

use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{Pid, Signal};

use super::trust;

/// The search path of a [`clean_command`].
pub const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// Output past this is dropped.
const OUTPUT_LIMIT: usize = 32 << 20;
/// How long a killed child gets to die before it is abandoned.
pub const GRACE: Duration = Duration::from_millis(300);
/// How often to look whether the child has ended while something else holds its pipes open.
const TICK: Duration = Duration::from_millis(20);

/// A command for `program` with no environment but a system `PATH`, in the root directory.
pub fn clean_command(program: &Path) -> Command {
    let mut command = Command::new(program);
    command.env_clear().env("PATH", PATH);
    command.current_dir("/").stdin(Stdio::null());
    command
}

/// How a child's run ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    /// By itself. The status is unknown if the host process reaps children on its own.
    Exited(Option<ExitStatus>),
    /// It was killed at the deadline.
    Killed,
    /// It outlived the deadline and SIGKILL, as a process stuck in a driver does.
    Abandoned,
}

/// What a child wrote, and how it ended.
#[derive(Debug)]
pub struct Outcome {
    pub end: End,
    pub stdout: Vec<u8>,
    pub stderr: Vec<u8>,
}

impl Outcome {
    /// Whether the child ended by itself, and not with a known failure.
    pub fn succeeded(&self) -> bool {
        matches!(self.end, End::Exited(status) if status.is_none_or(|status| status.success()))
    }

    /// One line on how it ended, with the last thing that it said.
    pub fn describe(&self) -> String {
        let end = match self.end {
            End::Exited(Some(status)) => format!("ended with {status}"),
            End::Exited(None) => "ended".to_owned(),
            End::Killed => "did not end in time".to_owned(),
            End::Abandoned => "did not end in time and cannot be killed".to_owned(),
        };
        let said = String::from_utf8_lossy(&self.stderr);
        // An error of the command may go on with a quotation and a caret, which are indented.
        match said.lines().rfind(|line| !line.trim().is_empty() && !line.starts_with(' ')) {
            Some(line) => format!("{end}: {}", line.chars().take(300).collect::<String>()),
            None => end,
        }
    }
}

/// Runs the command in a process group of its own, for at most `limit` and a short grace.
pub fn run(command: &mut Command, limit: Duration) -> io::Result<Outcome> {
    let deadline = Instant::now() + limit;
    let mut child =
        command.stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0).spawn()?;
    let mut pipes = [Pipe::new(child.stdout.take()), Pipe::new(child.stderr.take())];
    let end = loop {
        match child.try_wait() {
            Ok(None) => {}
            Ok(status) => break End::Exited(status),
            Err(_) => break End::Exited(None),
        }
        let left = deadline.saturating_duration_since(Instant::now());
        if left.is_zero() {
            break kill(&mut child);
        }
        pump(&mut pipes, left.min(TICK));
    };
    let cutoff = Instant::now() + GRACE;
    while pump(&mut pipes, Duration::ZERO) && Instant::now() < cutoff {}
    let [stdout, stderr] = pipes.map(|pipe| pipe.bytes);
    Ok(Outcome { end, stdout, stderr })
}

/// The stdout of a program that succeeds within `limit` in a clean environment, or one line on why not.
/// Root runs no program that another user could have replaced.
pub fn ask(program: &Path, arguments: &[&str], limit: Duration) -> Result<Vec<u8>, String> {
    match trust::check(program).and_then(|()| run(clean_command(program).args(arguments), limit)) {
        Ok(outcome) if outcome.succeeded() => Ok(outcome.stdout),
        Ok(outcome) => Err(format!("{} {}", program.display(), outcome.describe())),
        Err(error) => Err(format!("{}: {error}", program.display())),
    }
}

/// Kills a child that leads its own process group, with that group, and never waits long.
pub fn kill(child: &mut Child) -> End {
    let _ = rustix::process::kill_process_group(Pid::from_child(child), Signal::KILL);
    let start = Instant::now();
    while matches!(child.try_wait(), Ok(None)) {
        if start.elapsed() > GRACE {
            return End::Abandoned;
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    End::Killed
}

struct Pipe {
    file: Option<std::fs::File>,
    bytes: Vec<u8>,
}

impl Pipe {
    fn new(end: Option<impl Into<OwnedFd>>) -> Self {
        Self { file: end.map(|end| end.into().into()), bytes: Vec::new() }
    }
}

/// Waits up to `wait` for output and reads what is there. Tells whether there was any.
fn pump(pipes: &mut [Pipe; 2], wait: Duration) -> bool {
    let open = pipes.iter().filter_map(|pipe| pipe.file.as_ref());
    let mut polled: Vec<PollFd<'_>> = open.map(|file| PollFd::new(file, PollFlags::IN)).collect();
    // With both pipes closed the child is about to end.
    let wait = if polled.is_empty() { wait.min(Duration::from_millis(1)) } else { wait };
    let _ = rustix::event::poll(&mut polled, Timespec::try_from(wait).ok().as_ref());
    let ready: Vec<bool> = polled.iter().map(|fd| !fd.revents().is_empty()).collect();

    let mut buffer = [0; 16 << 10];
    let open = pipes.iter_mut().filter(|pipe| pipe.file.is_some());
    for (pipe, _) in open.zip(&ready).filter(|(_, ready)| **ready) {
        match pipe.file.as_mut().map(|file| file.read(&mut buffer)) {
            Some(Ok(count @ 1..)) if pipe.bytes.len() < OUTPUT_LIMIT => {
                pipe.bytes.extend(&buffer[..count])
            }
            Some(Ok(1..)) => {}
            Some(Err(error)) if error.kind() == io::ErrorKind::Interrupted => {}
            _ => pipe.file = None,
        }
    }
    ready.contains(&true)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shell(script: &str, limit: Duration) -> Outcome {
        run(clean_command(Path::new("/bin/sh")).args(["-c", script]), limit).unwrap()
    }

    #[test]
    fn output_and_status_come_back_and_the_environment_stays_behind() {
        let outcome = shell(
            "echo \"[$HOME]\"; head -c 300000 /dev/zero; echo why >&2; exit 3",
            Duration::from_secs(60),
        );
        assert_eq!((&outcome.stdout[..3], outcome.stdout.len()), (&b"[]\n"[..], 300_003));
        assert_eq!(outcome.describe(), "ended with exit status: 3: why");
    }

    #[test]
    fn a_child_past_the_deadline_is_killed() {
        let outcome = shell("exec sleep 600", Duration::from_millis(50));
        assert!(matches!(outcome.end, End::Killed | End::Abandoned));
        assert!(!outcome.succeeded());
    }

    #[test]
    fn a_grandchild_that_keeps_the_pipe_does_not_hold_us() {
        let outcome = shell("sleep 600 & echo $!", Duration::from_secs(300));
        let pid = String::from_utf8_lossy(&outcome.stdout).trim().parse().unwrap();
        rustix::process::kill_process(Pid::from_raw(pid).unwrap(), Signal::KILL).unwrap();
        assert!(outcome.succeeded());
    }
}
