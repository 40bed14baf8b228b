//! Runs every kind of transfer through the sweep, which verifies each, and counts the outcomes.
//!
//! Each GPU is first tried alone, in a worker of its own. Only those that pass are tried together.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use topobind_gpu::sweep::links::packages;
use topobind_gpu::sweep::{
    Error, ExecutorKind, Measurement, MemoryKind, Options, Outcome, Transfer,
};
use topobind_node::topology::visibility::is_mig;
use topobind_node::topology::{GpuIndex, Topology};

use super::kinds::{self, Rounds};
use super::session::{Session, Trouble};
use super::{Node, REPORT_IT, Report, names, rates};
use crate::doctor::findings::{Findings, Topic};

/// So many causes are shown for a group on the same GPUs.
const MOST_CAUSES: usize = 3;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Group {
    Local,
    Memories,
    Sums,
    Unaligned,
    Links,
    Peers,
    Random,
}

impl Group {
    fn title(self) -> &'static str {
        match self {
            Self::Local => "a copy within each GPU",
            Self::Memories => "every kind of memory with every executor",
            Self::Sums => "sums, broadcasts and odd sizes",
            Self::Unaligned => "the same unaligned, repeated and in small blocks",
            Self::Links => "every link by kernels and copy engines",
            Self::Peers => "reads and writes of a peer's memory",
            Self::Random => "random rounds that share streams and buffers",
        }
    }
}

/// What became of a group's transfers.
#[derive(Default, Serialize)]
struct Counts {
    verified: usize,
    unsupported: usize,
    failed: usize,
    /// Those that did not run, since a GPU was busy or has no kernels, or the worker broke.
    untested: usize,
    /// Why some are not supported.
    #[serde(skip)]
    limits: BTreeSet<String>,
}

impl Counts {
    fn add(&mut self, other: &Self) {
        self.verified += other.verified;
        self.unsupported += other.unsupported;
        self.failed += other.failed;
        self.untested += other.untested;
        self.limits.extend(other.limits.iter().cloned());
    }
}

/// A group on all GPUs together.
#[derive(Default, Serialize)]
pub struct Total {
    #[serde(flatten)]
    all: Counts,
    /// The GPUs on which nothing of it went wrong, and their part of the counts.
    #[serde(skip)]
    sound: (Vec<GpuIndex>, Counts),
}

pub type Totals = BTreeMap<Group, Total>;

/// `narrowed` says that the visible-device variables can be relied on.
pub(super) fn examine(node: &Node<'_>, gpus: &[GpuIndex], narrowed: bool, report: &mut Report) {
    let mut sound = packages(node.topology, gpus);
    let later: Vec<GpuIndex> = gpus.iter().copied().filter(|gpu| !sound.contains(gpu)).collect();
    sound.retain(|gpu| alone(&mut Session::new(node, &[*gpu], narrowed), report));
    // Partitions share their package's links, but each has processors and memory of its own.
    for gpu in later {
        local(&mut Session::new(node, &[gpu], narrowed), report);
    }
    // A MIG instance has no peers.
    sound.retain(|gpu| !is_mig(node.topology.gpu(*gpu)));
    if !sound.is_empty() {
        together(&mut Session::new(node, &sound, narrowed), report);
    }
    for (group, total) in report.transfers.iter().filter(|(_, total)| !total.sound.0.is_empty()) {
        let (gpus, Counts { verified, unsupported, limits, .. }) = &total.sound;
        let mut message = format!("{}: {verified} verified on {}", group.title(), names(gpus));
        if *unsupported > 0 {
            let limits: Vec<&str> = limits.iter().map(String::as_str).collect();
            message += &format!("; {unsupported} not supported ({})", limits.join("; "));
        }
        report.findings.ok(Topic::Transfers, message);
    }
    rates::conclude(report);
}

/// The sizes for many kinds and for few. A CPU reads a GPU's memory very slowly, so the first is
/// small. Neither is a multiple of 16, so the ends of the kernels' loops run too.
fn sizes(node: &Node<'_>) -> [u64; 2] {
    [64, 8].map(|divisor| node.settings.bytes / divisor + 4)
}

fn once() -> Options {
    Options { warmups: 0, iterations: 1, ..Options::default() }
}

/// Tells whether the GPU can copy within its own memory.
fn local(session: &mut Session<'_>, report: &mut Report) -> bool {
    let (gpu, [_, large]) = (session.gpus[0], sizes(session.node));
    let mut kind = ExecutorKind::Kernel;
    if let Some(arch) = session.node.arch_without_kernels(gpu) {
        let name = session.node.name(gpu);
        let message = format!("no kernels are built for {arch}, so {name} ran none");
        let fix = "nothing needs doing; topobind uses this GPU's copy engines";
        report.findings.untested(Topic::Transfers, message, fix);
        kind = ExecutorKind::Dma;
    }
    run(session, Group::Local, kinds::local(gpu, kind, large), once(), report)
}

/// Tells whether the GPU passed [`local`]. If not, nothing else is tried on it.
fn alone(session: &mut Session<'_>, report: &mut Report) -> bool {
    let (topology, gpu, [small, large]) =
        (session.node.topology, session.gpus[0], sizes(session.node));
    if !local(session, report) {
        return false;
    }
    run(session, Group::Memories, kinds::memories(topology, gpu, small), once(), report);
    run(session, Group::Sums, kinds::sums(gpu, large), once(), report);
    rates::of_gpu(session, report);
    session.set_block_size(64);
    let unaligned = Options { offset: 4, repeats: 3, iterations: 2, ..once() };
    run(session, Group::Unaligned, kinds::sums(gpu, large), unaligned, report);
    true
}

fn together(session: &mut Session<'_>, report: &mut Report) {
    let (topology, gpus, [small, large]) =
        (session.node.topology, session.gpus.clone(), sizes(session.node));
    run(session, Group::Links, kinds::links(topology, &gpus, large), once(), report);
    let pairs = kinds::pairs(topology, &gpus);
    let peers = pairs.iter().flat_map(|pair| kinds::peers(*pair, small)).collect();
    run(session, Group::Peers, peers, once(), report);
    run(session, Group::Random, kinds::random(topology, &gpus, large), once(), report);
    for (from, to) in pairs.into_iter().filter(|(a, b)| topology.link(*a, *b).direct) {
        rates::of_link(session, from, to, report);
    }
}

/// Runs a group's rounds and reports what went wrong. Tells whether nothing did.
fn run(
    session: &mut Session<'_>,
    group: Group,
    mut rounds: Rounds,
    options: Options,
    report: &mut Report,
) -> bool {
    let (mut counts, mut problems) = (Counts::default(), Vec::new());
    let lacks_kernel = |transfer: &mut Transfer| {
        let gpu = transfer.executor.device().gpu();
        transfer.executor.kind == ExecutorKind::Kernel
            && gpu.is_some_and(|gpu| session.node.arch_without_kernels(gpu).is_some())
    };
    for round in &mut rounds {
        counts.untested += round.extract_if(.., lacks_kernel).count();
    }
    rounds.retain(|round| !round.is_empty());
    for (at, round) in rounds.iter().enumerate() {
        match session.run(round, options) {
            Ok(measurements) => {
                for (asked, measurement) in round.iter().zip(measurements) {
                    problems.extend(count(session, asked, measurement, &mut counts));
                }
            }
            Err(trouble) => {
                counts.untested += rounds[at..].iter().map(Vec::len).sum::<usize>();
                problems.insert(0, trouble);
                break;
            }
        }
    }
    let total = report.transfers.entry(group).or_default();
    total.all.add(&counts);
    if problems.is_empty() {
        total.sound.1.add(&counts);
        total.sound.0.extend(rounds.iter().flatten().flat_map(Transfer::gpus));
        return true;
    }
    // Some errors stay with a process, and would fail the next group too.
    session.close();
    describe(session, group, &problems, &mut report.findings);
    false
}

fn count(
    session: &Session<'_>,
    asked: &Transfer,
    measured: Measurement,
    counts: &mut Counts,
) -> Option<Trouble> {
    let topology = session.node.topology;
    let cause = match measured.outcome {
        Outcome::Verified(_) if measured.transfer == *asked => {
            counts.verified += 1;
            return None;
        }
        Outcome::Verified(_) => format!("a copy engine ran it: {}", session.notes.join("; ")),
        Outcome::Failed(Error::Unsupported(cause) | Error::NoPeerAccess(cause))
            if is_optional(topology, asked) =>
        {
            counts.unsupported += 1;
            counts.limits.insert(limit(topology, asked, &cause));
            return None;
        }
        Outcome::Failed(Error::Busy(cause)) => {
            counts.untested += 1;
            return Some(Trouble::Busy(format!("{asked}: {cause}")));
        }
        outcome => outcome.to_string(),
    };
    counts.failed += 1;
    Some(Trouble::Failed(format!("{asked}: {cause}")))
}

fn has_unlinked_peer(topology: &Topology, transfer: &Transfer) -> bool {
    let Some(executor) = transfer.executor.device().gpu() else { return false };
    transfer.gpus().into_iter().any(|gpu| gpu != executor && !topology.link(executor, gpu).direct)
}

/// Whether a sound machine may refuse it.
fn is_optional(topology: &Topology, transfer: &Transfer) -> bool {
    use MemoryKind::{Global, NearGpu, Pinned, Unpinned};
    transfer.memories().any(|memory| ![Global, NearGpu, Pinned, Unpinned].contains(&memory.kind))
        || transfer.executor.kind == ExecutorKind::Cpu && !transfer.gpus().is_empty()
        || has_unlinked_peer(topology, transfer)
}

/// The cause of a refusal without the GPUs that it names, so that each is said once.
fn limit(topology: &Topology, transfer: &Transfer, cause: &str) -> String {
    match cause.rsplit_once(": ") {
        Some((_, cause)) => cause.to_owned(),
        None if has_unlinked_peer(topology, transfer) => "no peer access without a link".to_owned(),
        None => cause.to_owned(),
    }
}

fn describe(session: &Session<'_>, group: Group, problems: &[Trouble], findings: &mut Findings) {
    let who = match session.gpus[..] {
        [gpu] => session.node.name(gpu),
        _ => names(&session.gpus),
    };
    let (failed, busy): (Vec<_>, Vec<_>) =
        problems.iter().partition(|it| matches!(it, Trouble::Failed(_)));
    for same_kind in [failed, busy] {
        let left_out = same_kind.len().saturating_sub(MOST_CAUSES);
        for (at, problem) in same_kind.into_iter().take(MOST_CAUSES).enumerate() {
            let is_last = left_out > 0 && at + 1 == MOST_CAUSES;
            let more = if is_last { format!(" (and {left_out} more)") } else { String::new() };
            problem.report(Topic::Transfers, &format!("{who}, {}", group.title()), &more, findings);
        }
    }
}

impl Trouble {
    pub(super) fn report(&self, topic: Topic, subject: &str, more: &str, findings: &mut Findings) {
        let message = |cause| format!("{subject}: {cause}{more}");
        match self {
            Self::Busy(cause) => {
                findings.untested(topic, message(cause), "run this on an idle node")
            }
            Self::Failed(cause) => findings.error(topic, message(cause), REPORT_IT),
        }
    }
}
