//! Starting a worker, and never waiting for it longer than the deadline.

use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread;
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use topobind_node::deadlines::STALL;
use topobind_node::sys::child::{self, End};
use topobind_node::topology::GpuIndex;
use topobind_node::verdict::one_line;

use super::{ACTIVITY, REPLY, Request};
use crate::check::evidence::Looped;
use crate::check::probe::{Locked, Opening, Probe, ProbeConfig, Round, Stop};
use crate::check::process::{Process, Usage};
use crate::check::run::loopback;
use crate::check::run::tester::Activity;
use crate::check::subject::Route;
use crate::sweep::watchdog::{TICK, Watchdog};

/// The longest line that is read whole: a snapshot of the largest node fits.
const LINE_LIMIT: u64 = 32 << 20;
/// How long a worker that has failed gets to say why.
const LAST_WORDS: Duration = Duration::from_millis(200);
/// How long a worker may take to give its GPUs back before it is killed.
const TEARDOWN: Duration = Duration::from_secs(3);

/// The command that calls [`super::serve`].
#[derive(Clone, Debug)]
pub struct Launcher {
    pub program: PathBuf,
    pub args: Vec<OsString>,
}

/// A running worker. Only threads of its own touch its pipes, so none of them can block the caller.
pub struct Worker {
    child: Child,
    requests: Option<Sender<String>>,
    lines: Receiver<String>,
    last_words: Receiver<String>,
    /// When the next answer is due.
    pub(in crate::check::run) deadline: Instant,
    config: Option<ProbeConfig>,
    /// Whether it can be expected to end by itself.
    pub(super) sound: bool,
    /// What it last said that it was about to do.
    activity: Activity,
}

fn each_line(pipe: Option<impl Read>, mut each: impl FnMut(String)) {
    let Some(mut reader) = pipe.map(BufReader::new) else { return };
    let mut line = Vec::new();
    while matches!(reader.by_ref().take(LINE_LIMIT).read_until(b'\n', &mut line), Ok(1..)) {
        if !line.trim_ascii().is_empty() {
            each(String::from_utf8_lossy(&line).into_owned());
        }
        line.clear();
    }
}

impl Launcher {
    /// Starts a worker with this process's environment, changed as given. `None` unsets.
    pub fn start(
        &self,
        variables: &[(&str, Option<String>)],
        deadline: Instant,
    ) -> Result<Worker, Stop> {
        let mut command = Command::new(&self.program);
        for (name, value) in variables {
            match value {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
        // It shares no pipe with our caller, who would otherwise wait for it once it is abandoned.
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let started = command.args(&self.args).process_group(0).spawn();
        started
            .and_then(|child| Worker::watch(child, deadline))
            .map_err(|error| Stop::Broken(format!("cannot start a worker: {error}")))
    }
}

impl Worker {
    fn watch(mut child: Child, deadline: Instant) -> io::Result<Self> {
        let (stdin, stdout, stderr) =
            (child.stdin.take(), child.stdout.take(), child.stderr.take());
        let (requests, unsent) = mpsc::channel::<String>();
        let (heard, lines) = mpsc::channel();
        let (said, last_words) = mpsc::channel();
        thread::Builder::new().spawn(move || {
            let mut stdin = stdin?;
            unsent.iter().try_for_each(|request| stdin.write_all(request.as_bytes())).ok()
        })?;
        thread::Builder::new().spawn(move || {
            each_line(stdout, |line| {
                if line.starts_with(REPLY) || line.starts_with(ACTIVITY) {
                    heard.send(line).ok();
                }
            });
        })?;
        thread::Builder::new().spawn(move || {
            let mut last = String::new();
            each_line(stderr, |line| {
                // A message of ours may go on with a quotation and a caret.
                if !line.starts_with("note: run with") && !line.starts_with(' ') {
                    last = line;
                }
            });
            said.send(last)
        })?;
        let requests = Some(requests);
        let (config, sound, activity) = (None, true, Activity::Preparing);
        Ok(Self { child, requests, lines, last_words, deadline, config, sound, activity })
    }

    /// Makes it a probe.
    pub(crate) fn with_config(self, config: ProbeConfig) -> Self {
        Self { config: Some(config), ..self }
    }

    /// The reading that it was taking when it last spoke.
    pub fn reading(&self) -> Option<&str> {
        if let Activity::Reading(name) = &self.activity { Some(name) } else { None }
    }

    /// Ends it. If it cannot be killed it is abandoned, and returned.
    pub fn finish(mut self) -> Option<Process> {
        self.requests = None;
        // The job should find its GPUs' memory free, so a sound worker gets time to give it back.
        let patience = if self.sound { TEARDOWN } else { Duration::ZERO };
        let process = Process::of(self.child.id());
        let ended = self.wait(self.deadline.min(Instant::now() + patience)).is_some();
        if !ended && child::kill(&mut self.child) == End::Abandoned { process } else { None }
    }

    fn wait(&mut self, until: Instant) -> Option<ExitStatus> {
        loop {
            match self.child.try_wait() {
                Ok(None) if Instant::now() < until => thread::sleep(Duration::from_micros(500)),
                status => return status.ok().flatten(),
            }
        }
    }

    pub(in crate::check::run) fn ask<T: DeserializeOwned>(
        &mut self,
        request: &Request,
    ) -> Result<T, Stop> {
        let broken = |error| Stop::Broken(format!("cannot talk to the worker: {error}"));
        if Instant::now() >= self.deadline {
            return Err(Stop::Deadline);
        }
        let line = serde_json::to_string(request).map_err(broken)? + "\n";
        // If the worker has gone, the end of its output tells.
        self.requests.iter().for_each(|requests| drop(requests.send(line.clone())));
        let reply = self.await_reply().inspect_err(|_| self.sound = false)?;
        serde_json::from_str(&reply).map_err(broken)
    }

    fn await_reply(&mut self) -> Result<String, Stop> {
        self.activity = Activity::Preparing;
        loop {
            let line = self.next_line()?;
            if let Some(reply) = line.strip_prefix(REPLY) {
                return Ok(reply.to_owned());
            } else if let Some(Ok(next)) = line.strip_prefix(ACTIVITY).map(serde_json::from_str) {
                self.activity = next;
            }
        }
    }

    /// Only while it drives GPUs, and the host lets it run, is the worker's silence their fault.
    fn next_line(&mut self) -> Result<String, Stop> {
        let (pid, mut watchdog) = (self.child.id(), Watchdog::new(Instant::now()));
        let mut usage: Option<Usage> = None;
        loop {
            if let Some(line) = self.line_within(TICK)? {
                return Ok(line);
            }
            let Activity::Driving(gpus) = &self.activity else { continue };
            if usage.is_none_or(|usage| usage.shows_host_delay(pid)) {
                watchdog.skip(Instant::now());
            } else if watchdog.look(Instant::now()) >= STALL {
                return Err(Stop::Blocked(gpus.clone()));
            }
            usage = Some(Usage::of(pid));
        }
    }

    fn line_within(&mut self, patience: Duration) -> Result<Option<String>, Stop> {
        let left = self.deadline.checked_duration_since(Instant::now()).ok_or(Stop::Deadline)?;
        match self.lines.recv_timeout(patience.min(left)) {
            Ok(line) => Ok(Some(line)),
            Err(RecvTimeoutError::Disconnected) => Err(self.post_mortem()),
            Err(RecvTimeoutError::Timeout) if left <= patience => Err(Stop::Deadline),
            Err(RecvTimeoutError::Timeout) => Ok(None),
        }
    }

    fn post_mortem(&mut self) -> Stop {
        let until = self.deadline.min(Instant::now() + LAST_WORDS);
        let end = self
            .wait(until)
            .map_or("fell silent".to_owned(), |status| format!("ended with {status}"));
        let said = self.last_words.recv_timeout(until.saturating_duration_since(Instant::now()));
        let said = one_line(said.unwrap_or_default().trim_start_matches("topobind: "), 160);
        Stop::Broken(format!("the worker {end}{}{said}", if said.is_empty() { "" } else { ": " }))
    }

    /// Has the adapters write to themselves. The inner error says why they cannot.
    pub(in crate::check::run) fn loopback(
        &mut self,
        plan: loopback::Plan,
    ) -> Result<Result<Vec<Looped>, String>, Stop> {
        let deadline = self.deadline;
        self.deadline = deadline.min(Instant::now() + loopback::BUDGET);
        let answer = self.ask(&Request::Loopback(plan));
        self.deadline = deadline;
        answer
    }

    fn round(&mut self, request: &Request) -> Result<Round, Stop> {
        self.ask(request).inspect(|round: &Round| self.sound &= !round.stuck)
    }
}

impl Probe for Worker {
    fn lock(&mut self) -> Result<Locked, Stop> {
        let config = self.config.take().ok_or(Stop::Broken("the worker is no probe".to_owned()))?;
        self.ask(&Request::Lock(Box::new(config)))
    }

    fn open(&mut self, gpus: &[GpuIndex]) -> Result<Opening, Stop> {
        self.ask(&Request::Open(gpus.to_vec()))
    }

    fn self_test(&mut self) -> Result<Round, Stop> {
        self.round(&Request::SelfTest)
    }

    fn run(&mut self, routes: &[Route]) -> Result<Round, Stop> {
        self.round(&Request::Run(routes.to_vec()))
    }
}
