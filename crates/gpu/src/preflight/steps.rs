//! The `srun`s that carry the agents. No node can hold up the others, whatever becomes of it.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::Ordering;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};
use std::{env, thread};

use rustix::rand::{GetRandomFlags, getrandom};
use topobind_node::slurm::hostlist;
use topobind_node::slurm::job::Job;
use topobind_node::slurm::scontrol::{ControllerError, Scontrol};
use topobind_node::verdict::{Verdict, one_line};

use super::messages::{ALL, Host, News, Order, Pull, STEP_NODES, Sample, TEXT_LIMIT};
use super::survey::Agents;
use super::{Error, Settings};

/// How long the first agent may take to start, as behind a prolog, and the next after any other.
const FIRST_START: Duration = Duration::from_secs(45);
const NEXT_START: Duration = Duration::from_secs(8);
/// An agent gives up on its peers well within this.
const TO_ANSWER: Duration = Duration::from_secs(8);
/// A site's deadline for the check may be longer than the usual 12 s.
const TO_CHECK: Duration = Duration::from_secs(90);
const TO_END: Duration = Duration::from_secs(2);
const TICK: Duration = Duration::from_millis(50);
/// Silent nodes are divided among further steps so many times, into about so many steps each time.
const LAUNCHES: usize = 4;
const PARTS: usize = 32;
/// The other variables of Slurm are the job's own options, which `srun` would take for ours.
const KEPT: [&str; 5] =
    ["SLURM_JOB_ID", "SLURM_CONF", "SLURM_CLUSTER_NAME", "SLURM_JWT", "SLURM_SACK"];

enum Event {
    Line(String),
    Complaint(String),
    Ended,
}

/// An event with the number of its step.
type OfStep = (usize, Event);

struct Step {
    srun: Child,
    nodes: Vec<usize>,
    input: Option<Sender<String>>,
    has_ended: bool,
    /// The first error of `srun` or of an agent.
    complaint: Option<String>,
}

pub(super) struct Steps<'a> {
    settings: &'a Settings,
    numbers: HashMap<&'a str, usize>,
    /// How many the job has on each node that it still holds.
    gpus: Vec<Option<usize>>,
    steps: Vec<Step>,
    /// The step of each node whose agent runs.
    running: BTreeMap<usize, usize>,
    /// The other nodes, with what became of each.
    silent: BTreeMap<usize, String>,
    events: (Sender<OfStep>, Receiver<OfStep>),
}

fn gpus_of_job(settings: &Settings) -> Result<Vec<Option<usize>>, ControllerError> {
    let job = Job::ask(&Scontrol::of_user()?, &settings.job, Instant::now() + FIRST_START)?;
    let counts =
        HashMap::<_, _>::from_iter(job.shares.iter().map(|share| (&share.node, share.gpus)));
    Ok(settings.nodes.iter().map(|node| counts.get(node).copied()).collect())
}

impl<'a> Steps<'a> {
    /// Starts an agent on every node that answers, and gives their accounts in the job's order.
    ///
    /// One node that is down costs its whole step, at once or when `srun` gives up. So those that have
    /// answered are started again without it.
    pub(super) fn launch(settings: &'a Settings) -> Result<(Self, Vec<Host>), Error> {
        let mut token = [0; 16];
        getrandom(&mut token, GetRandomFlags::empty())
            .map_err(|error| Error::NoAnswer(error.to_string()))?;
        let numbers = settings.nodes.iter().map(String::as_str).zip(0..).collect();
        let (steps, running, silent) = Default::default();
        let (token, events) = (u128::from_ne_bytes(token), mpsc::channel());
        let gpus = gpus_of_job(settings).map_err(|error| Error::NoAnswer(error.to_string()))?;
        let mut this = Self { settings, numbers, gpus, steps, running, silent, events };

        let mut hosts = BTreeMap::new();
        let mut groups = this.first_groups();
        let mut has_heard = false;
        for launch in 1..=LAUNCHES {
            let first = this.steps.len();
            let started = groups.drain(..).try_for_each(|nodes| this.start(nodes));
            started.map_err(|error| Error::NoAnswer(format!("cannot run srun: {error}")))?;
            let mut heard =
                this.await_agents(first, if launch == 1 { FIRST_START } else { NEXT_START })?;
            has_heard |= !heard.is_empty();
            let is_whole = |step: &Step| {
                !step.has_ended && step.nodes.iter().all(|node| heard.contains_key(node))
            };
            let (whole, broken): (Vec<_>, Vec<_>) =
                (first..this.steps.len()).partition(|at| is_whole(&this.steps[*at]));
            for at in whole {
                for node in &this.steps[at].nodes {
                    this.running.insert(*node, at);
                    hosts.extend(heard.remove_entry(node));
                }
            }
            let parts = (PARTS / broken.len().max(1)).max(2);
            for at in broken {
                let step = &mut this.steps[at];
                step.end(Instant::now());
                let (answered, silent): (Vec<usize>, Vec<usize>) =
                    step.nodes.iter().partition(|node| heard.contains_key(node));
                if step.nodes.len() == 1 || launch == LAUNCHES || launch > 1 && !has_heard {
                    let cause = step.complaint.as_deref().unwrap_or("srun has said nothing");
                    this.silent.extend(
                        step.nodes.iter().map(|node| (*node, format!("starts no task ({cause})"))),
                    );
                } else {
                    groups.extend(
                        silent.chunks(silent.len().div_ceil(parts).max(1)).map(<[_]>::to_vec),
                    );
                    groups.extend(Some(answered).filter(|nodes| !nodes.is_empty()));
                }
            }
        }
        if hosts.is_empty() {
            let cause = this.steps.iter().find_map(|step| step.complaint.clone());
            return Err(Error::NoAnswer(
                cause.unwrap_or_else(|| "srun started no task in time".to_owned()),
            ));
        }
        this.tell_all(&Order::Token(token));
        // A peer must not ask for data before the other has the token.
        this.call_roll()?;
        hosts.retain(|node, _| this.running.contains_key(node));
        Ok((this, hosts.into_values().collect()))
    }

    /// A step takes as many GPUs on each of its nodes.
    fn first_groups(&mut self) -> Vec<Vec<usize>> {
        let mut alike: BTreeMap<usize, Vec<usize>> = BTreeMap::new();
        for (node, gpus) in self.gpus.iter().enumerate() {
            match gpus {
                Some(count) => alike.entry(*count).or_default().push(node),
                None => {
                    _ = self.silent.insert(node, "Slurm has taken it out of the job".to_owned())
                }
            }
        }
        alike.values().flat_map(|nodes| nodes.chunks(STEP_NODES)).map(<[_]>::to_vec).collect()
    }

    fn srun(&self, nodes: &[usize]) -> Command {
        let mut srun = Command::new("srun");
        let is_option = |name: &str| {
            ["SLURM_", "SRUN_"].iter().any(|start| name.starts_with(start))
                && !KEPT.iter().any(|kept| name.starts_with(kept))
        };
        for (name, _) in env::vars_os().filter(|(name, _)| name.to_str().is_some_and(is_option)) {
            srun.env_remove(name);
        }
        let names = Vec::from_iter(nodes.iter().map(|node| self.settings.nodes[*node].as_str()));
        srun.args([
            format!("--nodelist={}", hostlist::compress(&names)),
            format!("--nodes={}", nodes.len()),
        ]);
        srun.args([
            &format!("--ntasks={}", nodes.len()),
            "--ntasks-per-node=1",
            "--overlap",
            "--whole",
        ]);
        // The job's own request, which a step inherits, may be for each task or for all nodes together.
        // Slurm 22.05 refuses --gpus-per-node in an uneven job, and may wait for ever for --gpus.
        let is_even = |count: usize| self.gpus.iter().flatten().all(|held| *held == count);
        let request = |count: usize| match is_even(count) {
            true => format!("--gpus-per-node={count}"),
            false => format!("--gpus={}", count * nodes.len()),
        };
        srun.args(self.gpus[nodes[0]].filter(|count| *count > 0).map(request));
        // Whatever the site's KillOnBadExit and WaitTime, the others outlive a task that ends.
        srun.args(["--kill-on-bad-exit=0", "--wait=0", "--no-kill", "--input=all", "--quiet"]);
        srun.args(["--cpu-bind=none", "--mpi=none", "--job-name=topobind-preflight"]);
        srun.arg(&self.settings.program).args(["preflight", "--agent"]);
        srun.args(self.settings.transport.map(|transport| format!("--transport={transport}")));
        // Ctrl-C is ours to follow, and srun would wait for a second one.
        srun.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0);
        srun
    }

    /// Only threads of their own touch the pipes, so none of them can block the caller.
    fn start(&mut self, nodes: Vec<usize>) -> io::Result<()> {
        let (mut srun, number) = (self.srun(&nodes).spawn()?, self.steps.len());
        let pipes = (srun.stdin.take(), srun.stdout.take(), srun.stderr.take());
        let (Some(mut stdin), Some(stdout), Some(stderr)) = pipes else {
            unreachable!("all three are piped")
        };
        let (input, unsent) = mpsc::channel::<String>();
        self.steps.push(Step {
            srun,
            nodes,
            input: Some(input),
            has_ended: false,
            complaint: None,
        });
        let lines = |pipe: Box<dyn io::Read + Send>| {
            BufReader::new(pipe)
                .split(b'\n')
                .map_while(Result::ok)
                .map(|line| String::from_utf8_lossy(&line).into_owned())
        };
        let (news, complaints) = (self.events.0.clone(), self.events.0.clone());
        thread::Builder::new()
            .spawn(move || unsent.iter().try_for_each(|text| stdin.write_all(text.as_bytes())))?;
        thread::Builder::new().spawn(move || {
            lines(Box::new(stdout)).try_for_each(|line| news.send((number, Event::Line(line))).ok())
        })?;
        thread::Builder::new().spawn(move || {
            let mut events = lines(Box::new(stderr)).map(Event::Complaint).chain([Event::Ended]);
            events.try_for_each(|event| complaints.send((number, event)).ok())
        })?;
        Ok(())
    }

    /// The next news, with the step and the node that it comes from, if there is any within a tick.
    fn listen(&mut self) -> Result<Option<(usize, usize, News)>, Error> {
        if self.settings.interrupted.load(Ordering::Relaxed) {
            return Err(Error::Interrupted);
        }
        let Ok((at, event)) = self.events.1.recv_timeout(TICK) else { return Ok(None) };
        match event {
            // A site's task prolog may print lines of its own.
            Event::Line(line) => {
                let read = |(node, news)| {
                    Some((at, *self.numbers.get(node)?, serde_json::from_str(news).ok()?))
                };
                return Ok(line.split_once(' ').and_then(read));
            }
            Event::Complaint(line)
                if line.starts_with("srun: ")
                    && !line.contains("error")
                    && !line.contains("fatal") => {}
            Event::Complaint(line) => {
                _ = self.steps[at].complaint.get_or_insert(one_line(&line, TEXT_LIMIT))
            }
            Event::Ended => self.steps[at].has_ended = true,
        }
        Ok(None)
    }

    /// The accounts of the agents of the steps from number `first` on.
    fn await_agents(
        &mut self,
        first: usize,
        patience: Duration,
    ) -> Result<BTreeMap<usize, Host>, Error> {
        let (mut hosts, mut ports) = (BTreeMap::new(), BTreeMap::<usize, Vec<_>>::new());
        let mut lacking = Vec::from_iter(self.steps.iter().map(|step| step.nodes.len()));
        let mut until = Instant::now() + patience;
        while Instant::now() < until
            && (first..lacking.len()).any(|at| lacking[at] > 0 && !self.steps[at].has_ended)
        {
            match self.listen()?.filter(|(at, ..)| *at >= first) {
                Some((_, node, News::Port(port))) => ports.entry(node).or_default().push(port),
                Some((at, node, News::Ready(host))) => {
                    let (name, ports) = (
                        self.settings.nodes[node].clone(),
                        ports.remove(&node).unwrap_or_default(),
                    );
                    hosts.insert(node, Host { name, ports, ..host });
                    (lacking[at], until) =
                        (lacking[at].saturating_sub(1), Instant::now() + NEXT_START);
                }
                _ => {}
            }
        }
        Ok(hosts)
    }

    fn tell_all(&self, order: &Order) {
        self.steps.iter().for_each(|step| step.tell(order.line(ALL)));
    }

    /// Hands news to `take`, which tells whether the node has said all, until these nodes have.
    fn gather(
        &mut self,
        mut awaited: BTreeSet<usize>,
        (patience, during): (Duration, &str),
        mut take: impl FnMut(usize, News) -> bool,
    ) -> Result<(), Error> {
        let mut until = Instant::now() + patience;
        while Instant::now() < until
            && awaited.iter().any(|node| !self.steps[self.running[node]].has_ended)
        {
            let asked = Instant::now();
            if let Some((_, node, news)) = self.listen()?
                && awaited.contains(&node)
                && take(node, news)
            {
                awaited.remove(&node);
            }
            // The time for which this process was stopped is no node's fault.
            until += asked.elapsed().saturating_sub(2 * TICK);
        }
        for node in awaited {
            self.running.remove(&node);
            self.silent.insert(node, format!("stopped answering during {during}"));
        }
        Ok(())
    }

    fn call_roll(&mut self) -> Result<(), Error> {
        self.tell_all(&Order::Answer);
        self.gather(self.running.keys().copied().collect(), (TO_ANSWER, "the test"), |_, news| {
            matches!(news, News::Here)
        })
    }

    /// The verdict and its reason for each node on which the job has GPUs.
    pub(super) fn check_gpus(&mut self) -> Result<Vec<(usize, Verdict, String)>, Error> {
        let mut checks = Vec::new();
        self.tell_all(&Order::CheckGpus);
        self.gather(
            self.running.keys().copied().collect(),
            (TO_CHECK, "the check of its GPUs"),
            |node, news| {
                let News::Checked(result) = news else { return false };
                checks.extend(result.map(|(verdict, reason)| (node, verdict, reason)));
                true
            },
        )?;
        checks.sort();
        Ok(checks)
    }

    /// Ends the agents, and gives the nodes that did not last until now, with the cause.
    pub(super) fn finish(mut self) -> Result<BTreeMap<usize, String>, Error> {
        self.call_roll()?;
        if self.running.is_empty() {
            let cause = self.steps.iter().find_map(|step| step.complaint.clone());
            return Err(Error::NoAnswer(
                cause.unwrap_or_else(|| "all have fallen silent".to_owned()),
            ));
        }
        Ok(std::mem::take(&mut self.silent))
    }
}

impl Agents for Steps<'_> {
    fn transfer(
        &mut self,
        pulls: Vec<(&Host, Vec<Pull>)>,
    ) -> Result<HashMap<usize, Sample>, Error> {
        let (duration, mut due, mut samples) =
            (self.settings.duration, HashMap::new(), HashMap::new());
        // One write to each step, so that its transfers start together.
        let mut texts = vec![String::new(); self.steps.len()];
        for (host, pulls) in pulls {
            let node = self.numbers[host.name.as_str()];
            if let Some(step) = self.running.get(&node) {
                due.insert(node, pulls.len());
                texts[*step] += &Order::Pull(duration, pulls).line(&host.name);
            }
        }
        self.steps.iter().zip(texts).for_each(|(step, text)| step.tell(text));
        self.gather(
            due.keys().copied().collect(),
            (2 * duration + TO_ANSWER, "a transfer"),
            |node, news| {
                let (News::Received(id, sample), Some(left)) = (news, due.get_mut(&node)) else {
                    return false;
                };
                samples.insert(id, sample);
                *left -= 1;
                *left == 0
            },
        )?;
        Ok(samples)
    }
}

impl Step {
    fn tell(&self, text: String) {
        // If srun has gone, the end of its output tells.
        self.input.iter().for_each(|input| _ = input.send(text.clone()));
    }

    /// The agents end with their input. A killed `srun` leaves a child that has Slurm kill the rest.
    fn end(&mut self, until: Instant) {
        self.input = None;
        while matches!(self.srun.try_wait(), Ok(None)) {
            if Instant::now() >= until {
                self.srun.kill().and_then(|()| self.srun.wait()).ok();
                return;
            }
            thread::sleep(Duration::from_millis(5));
        }
    }
}

impl Drop for Steps<'_> {
    fn drop(&mut self) {
        self.steps.iter_mut().for_each(|step| step.input = None);
        let until = Instant::now() + TO_END;
        self.steps.iter_mut().for_each(|step| step.end(until));
    }
}
