//! A check of one node, from the choice of its GPUs to the report.

use std::collections::BTreeSet;
use std::io;
use std::time::Instant;

use topobind_node::slurm::controller;
use topobind_node::state;
use topobind_node::topology::identity::Identity;
use topobind_node::topology::visibility::{Visibility, package};
use topobind_node::topology::{GpuIndex, Topology};
use topobind_node::verdict::{Verdict, one_line};
use topobind_node::weak_links::WeakLinks;

use super::scope::{Scope, Site, Trigger};
use super::transfers::Transfers;
use super::{BaselineUse, Check, Monitor};
use crate::check::evidence::{Evidence, Trial};
use crate::check::judge::Judgement;
use crate::check::judge::criteria::Criteria;
use crate::check::process::Process;
use crate::check::reading::Readings;
use crate::check::records::baseline::Baseline;
use crate::check::records::ledger::{Ledger, Period, Reporter};
use crate::check::records::results::GpuOutcome;
use crate::check::records::unfinished::{PendingTransfers, StuckWorker};
use crate::check::records::weak_links;
use crate::check::report::{Finding, GpuEntry, Kind, Report, TransferEntry, rounded};
use crate::check::subject::Subject;
use crate::sweep::{self, BackendKind, ExecutorKind, links};

/// Why a healthy run did not become the baseline.
#[derive(Debug, thiserror::Error)]
pub enum SaveError {
    #[error("others may be using the same links; test whole, idle GPUs")]
    Contended,
    #[error("{0} has no like link to show that it is healthy; test more GPUs, or add --force")]
    Unjudged(String),
    #[error("{0} is on record as weak; if it is meant to be as it is, add --force")]
    Weak(String),
    #[error(transparent)]
    Store(#[from] io::Error),
}

/// A check that has run. It has stored only the counters, and a worker that it had to abandon.
pub struct CheckRun<'a> {
    check: &'a Check,
    criteria: Criteria<'a>,
    scope: Scope,
    backend: BackendKind,
    evidence: Evidence,
    judgement: Judgement,
    reporter: Reporter<'a>,
    ledger: Option<Ledger>,
    /// The GPUs of the baseline that the node has lost. Their indices are now those of others.
    vanished: Vec<(Identity, Finding)>,
}

impl<'a> CheckRun<'a> {
    /// `discovered` says that the monitor read the topology from the driver just now.
    pub fn run(
        mut monitor: Monitor<'a>,
        check: &'a Check,
        topology: &'a Topology,
        discovered: bool,
    ) -> Self {
        let visible = Visibility::here(topology);
        let granted = visible.granted_here();
        let confined = granted.len() < topology.gpus().len();
        let program = &check.launcher.program;
        let site = Site::new(topology, &granted, &check.node, program, patience(check));

        let scope = site.scope(&check.trigger, check.gpus.as_deref(), patience(check));
        // Another job's prolog leaves no trace in slurmd's directory, but needs a GPU that we lack.
        let by_hand = matches!(check.trigger, Trigger::Command);
        let other_jobs = !site.no_other_job(check.job);
        let baseline =
            if check.baseline == BaselineUse::Replace { Baseline::default() } else { check.load() };
        let criteria = Criteria {
            topology,
            baseline: baseline.known(topology),
            floor: check.floor,
            contended: site.contended(&scope, check.job),
            alone: (scope.whole_node || by_hand) && !other_jobs,
            other_jobs,
            whole_node: scope.whole_node,
            discovered,
            simulated: check.simulated(),
        };
        let backend = check.setup.kind.resolve(topology, &scope.gpus);
        let reporter = Reporter { topology, process: Process::of(std::process::id()) };
        let (evidence, judgement, ledger, vanished) = Default::default();
        let mut this = Self {
            check,
            criteria,
            scope,
            backend,
            evidence,
            judgement,
            reporter,
            ledger,
            vanished,
        };

        let all = links::packages(topology, &this.scope.gpus);
        let (mut gpus, still_stuck) = this.free_of_stuck_workers(&all);
        let mut abandoned = None;
        if !all.is_empty()
            && this.read(&mut monitor, &all, Period::BetweenChecks)
            && check.trigger.moves_data()
        {
            this.spare_exclusive_gpus(&mut gpus);
            let mut transfers = Transfers {
                check,
                criteria: &this.criteria,
                visible: &visible,
                monitor: &mut monitor,
                backend,
                scope: &this.scope.gpus,
                confined,
                by_number: !by_hand && !this.scope.whole_node,
            };
            abandoned = transfers.run(&gpus, &mut this.evidence);
            this.read(&mut monitor, &all, Period::DuringCheck);
        }
        drop(monitor);
        this.judge(&site);

        if let Some(process) = abandoned {
            this.abandon(process, &gpus);
        }
        this.judgement.findings.extend(still_stuck);
        this.judgement.untested.splice(0..0, this.scope.untested.iter().cloned());
        this.hold_against_baseline(confined);
        this.judgement.sort();
        this
    }

    /// Reads the counters and carries them into the ledger. Tells whether the driver answered.
    fn read(&mut self, monitor: &mut Monitor<'_>, gpus: &[GpuIndex], period: Period) -> bool {
        let readings = match monitor.read(self.criteria.topology, gpus) {
            Ok(Some(readings)) => readings,
            Ok(None) => {
                let blank = gpus.iter().map(|gpu| (*gpu, Default::default())).collect();
                self.evidence.before = Readings { gpus: blank, ..Readings::default() };
                return true;
            }
            Err(cause) => {
                self.scope.untested.push(cause);
                return false;
            }
        };
        let job = self.check.trigger.holder();
        let (reporter, has_ended) = (&self.reporter, !self.check.trigger.moves_data());
        let ledger = self.check.revise(self.ledger.take(), |ledger: &mut Ledger| {
            // What an epilog finds is its own job's, and what a prolog finds is the one's before.
            if has_ended && let Some(job) = job {
                reporter.hand_over(ledger, &readings, job);
            }
            reporter.take(ledger, &readings, period);
            if let Some(job) = job {
                reporter.hand_over(ledger, &readings, job);
            }
        });
        self.evidence.errors = reporter.errors(&ledger, &readings);
        self.evidence.ports_once_up = ledger.ports_once_up();
        self.ledger = Some(ledger);
        match period {
            Period::BetweenChecks => self.evidence.before = readings,
            Period::DuringCheck => self.evidence.after = readings,
        }
        true
    }

    /// Between jobs, one may start at any moment and would find a GPU in exclusive-process mode
    /// taken. None starts on a drained node.
    fn spare_exclusive_gpus(&mut self, gpus: &mut Vec<GpuIndex>) {
        let Trigger::Periodic(controller) = &self.check.trigger else { return };
        let readings = &self.evidence.before.gpus;
        let is_exclusive = |gpu: &GpuIndex| readings.get(gpu).is_some_and(|it| it.exclusive);
        let is_drained = || controller.status(patience(self.check)).is_ok_and(|it| it.is("DRAIN"));
        if gpus.iter().any(is_exclusive) && !is_drained() {
            let cause = "it is in exclusive-process mode, and a job may need it at any moment";
            let spared = gpus.extract_if(.., |gpu| is_exclusive(gpu));
            self.evidence.skipped.extend(spared.map(|gpu| (gpu, cause.to_owned())));
        }
    }

    /// A job that started during the check would explain a slow link or a hang, so that is asked
    /// again.
    fn judge(&mut self, site: &Site<'_>) {
        let check = self.check;
        self.criteria.other_jobs |= !site.no_other_job(check.job);
        self.criteria.alone &= !self.criteria.other_jobs;
        self.criteria.contended.extend(site.contended(&self.scope, check.job));
        self.judgement = Judgement::of(&self.criteria, &self.evidence);
        let has_hung = self.judgement.findings.iter().any(|finding| finding.kind == Kind::Hung);
        if let Trigger::Periodic(controller) = &check.trigger
            && (has_hung || !self.judgement.weak.is_empty())
        {
            let taken = site.taken_meanwhile(controller, &self.scope, patience(check));
            self.criteria.other_jobs |= !taken.is_empty();
            self.criteria.alone &= taken.is_empty();
            self.criteria.contended.extend(taken);
            self.judgement = Judgement::of(&self.criteria, &self.evidence);
        }
        if self.criteria.discovered {
            self.judgement.notes.extend_from_slice(site.topology.notes());
        }
    }

    /// Those of the GPUs that no abandoned worker holds, and the findings for those that hung.
    fn free_of_stuck_workers(&mut self, gpus: &[GpuIndex]) -> (Vec<GpuIndex>, Vec<Finding>) {
        let (topology, stuck) = (self.criteria.topology, self.check.stuck_workers());
        let (mut free, mut findings) = (Vec::new(), Vec::new());
        for &gpu in gpus {
            let name = Subject::Gpu(gpu).name(|gpu| topology.gpu(gpu).pci);
            match stuck.holder(topology, gpu) {
                None => free.push(gpu),
                Some((Process { pid, .. }, true)) => {
                    let text = format!(
                        "{name} hung: process {pid} of an earlier check is still stuck on it"
                    );
                    findings.push(Finding::new(Kind::Hung, Subject::Gpu(gpu), true, &text));
                }
                Some((Process { pid, .. }, false)) => {
                    self.scope
                        .untested
                        .push(format!("{name}: process {pid} of an earlier check still holds it"));
                }
            }
        }
        (free, findings)
    }

    fn abandon(&self, process: Process, gpus: &[GpuIndex]) {
        let identity = |gpu: GpuIndex| Identity::of(self.criteria.topology, gpu);
        let hung = self.judgement.findings.iter().filter(|finding| finding.kind == Kind::Hung);
        let hung = hung.flat_map(|finding| finding.subject.gpus()).map(identity).collect();
        self.check.abandon(StuckWorker {
            process,
            gpus: gpus.iter().copied().map(identity).collect(),
            hung,
        });
    }

    /// A GPU that has dropped out is in no topology read since. Only the baseline remembers it.
    fn hold_against_baseline(&mut self, confined: bool) {
        let (check, known) = (self.check, &self.criteria.baseline);
        if known.outdated {
            let note = "part of the baseline is for other GPUs or partitions; save it again";
            self.judgement.notes.push(note.to_owned());
        }
        if confined {
            return;
        }
        // NVML omits what a cgroup hides. The PCI bus does not, and Slurm's own hooks have no
        // cgroup.
        let really_gone = |gpu: &&Identity| {
            let on_bus = |(root, pci): (&std::path::PathBuf, _)| {
                root.join(format!("sys/bus/pci/devices/{pci}")).exists()
            };
            let in_no_job = !matches!(check.trigger, Trigger::Command);
            check.simulated()
                || self.criteria.discovered
                    && (in_no_job || !check.sysroot.as_ref().zip(gpu.pci).is_none_or(on_bus))
        };
        for gpu in known.vanished.iter().filter(really_gone) {
            let subject = Subject::Gpu(gpu.index);
            let text = format!(
                "{} is missing: it is in the baseline, and not on the node",
                subject.name(|_| gpu.pci)
            );
            if self.scope.whole_node || self.scope.too_many {
                let finding = Finding::new(Kind::Missing, subject, true, &text);
                self.judgement.findings.push(finding.clone());
                self.vanished.push((gpu.clone(), finding));
            } else {
                self.judgement.notes.push(text);
            }
        }
    }

    /// Whether every GPU that jobs can get was to be tested.
    pub fn whole_node(&self) -> bool {
        self.scope.whole_node
    }

    pub fn report(&self) -> Report {
        let topology = self.criteria.topology;
        let short = |text: &Option<String>| text.as_ref().map(|text| one_line(text, 80));
        let gpus = self.scope.gpus.iter().map(|gpu| topology.gpu(*gpu)).map(|gpu| GpuEntry {
            index: gpu.index,
            pci: gpu.pci,
            uuid: short(&gpu.uuid),
            model: short(&gpu.model),
            pcie: self.evidence.pcie.get(&gpu.index).map(ToString::to_string),
            pcie_gbps: self.evidence.pcie.get(&gpu.index).map(|link| link.gbps()),
        });
        let trials = self.evidence.trials.iter().zip(&self.judgement.expected);
        Report {
            backend: Some(self.backend.name().to_owned()),
            node_gpus: topology.gpus().len(),
            gpus: gpus.collect(),
            transfers: trials
                .map(|(trial, expected)| entry(topology, trial, expected.map(|x| x.gbps)))
                .collect(),
            ..self.check.report(&self.judgement, &self.evidence)
        }
    }

    /// Stores the weak links for placement, and the work that goes first next time.
    pub fn remember(&self) {
        let Self { check, criteria, evidence, judgement, .. } = self;
        if evidence.trials.is_empty() {
            return;
        }
        check.update(|weak| weak_links::revise(weak, criteria, evidence, judgement));
        check.update(|queue: &mut PendingTransfers| {
            queue.revise(criteria.topology, &evidence.trials, &judgement.left)
        });
    }

    /// Lets go of the errors that it found, once they have been reported. Until then, the next
    /// check would report them.
    pub fn settle(&self) {
        if !self.evidence.errors.is_empty() {
            self.check.update(|ledger| self.reporter.settle(ledger));
        }
    }

    /// What became of each GPU of the node.
    pub fn outcomes(&self) -> Vec<GpuOutcome> {
        let (topology, evidence) = (self.criteria.topology, &self.evidence);
        let is_of_vanished = |finding: &Finding| self.vanished.iter().any(|(_, it)| it == finding);
        let brief = |finding: &Finding| (finding.verdict, finding.text.clone());
        let mut incomplete = BTreeSet::new();
        incomplete.extend(evidence.failed_self_test.iter().map(|(gpu, _)| *gpu));
        let troubled = evidence.trials.iter().filter(|trial| trial.trouble.is_some());
        for route in troubled.map(|trial| &trial.route).chain(&self.judgement.left) {
            incomplete.extend(route.link().gpus());
        }
        let outcome = |gpu: GpuIndex| {
            let concerns = |finding: &&Finding| {
                let is_own = |end: &GpuIndex| topology.same_package(*end, gpu);
                !is_of_vanished(finding)
                    && (finding.subject == Subject::Node
                        || finding.subject.gpus().iter().any(is_own))
            };
            let is_own = |other: &GpuIndex| topology.same_package(*other, gpu);
            let tested = evidence.ready.iter().any(is_own) && !incomplete.iter().any(is_own);
            let was_due = self.check.trigger.moves_data() && self.scope.gpus.iter().any(is_own);
            GpuOutcome {
                gpu: Identity::of(topology, gpu),
                finding: self.judgement.findings.iter().find(concerns).map(brief),
                tested: was_due.then_some(tested),
            }
        };
        let vanished = self.vanished.iter().map(|(gpu, finding)| GpuOutcome {
            gpu: gpu.clone(),
            finding: Some((Verdict::Fail, finding.text.clone())),
            tested: None,
        });
        let all: Vec<GpuIndex> = topology.gpus().iter().map(|gpu| gpu.index).collect();
        links::packages(topology, &all).into_iter().map(outcome).chain(vanished).collect()
    }

    /// Records what was measured as the baseline. The caller has found the node healthy.
    pub fn save_baseline(&self) -> Result<(), SaveError> {
        let store =
            self.check.store.as_ref().ok_or(io::Error::other("there is no state directory"))?;
        let Criteria { topology, discovered, ref contended, .. } = self.criteria;
        if !contended.is_empty() {
            return Err(SaveError::Contended);
        }
        let afresh = self.check.baseline == BaselineUse::Replace;
        if !afresh {
            let name = |link: Subject| link.name(|gpu| topology.gpu(gpu).pci);
            let is_tested = |end: &GpuIndex| {
                self.evidence.ready.iter().any(|gpu| package(topology, *gpu) == *end)
            };
            let weak = self.check.load::<WeakLinks>().links;
            let mut weak = weak.iter().filter_map(|link| link.ends(topology));
            if let Some([a, b]) = weak.find(|ends| ends.iter().all(is_tested)) {
                return Err(SaveError::Weak(name(Subject::Link(a, b))));
            }
            if let Some(link) = self.judgement.unjudged.first() {
                return Err(SaveError::Unjudged(name(*link)));
            }
        }
        let is_slow = |link| self.judgement.weak.contains_key(&link);
        Ok(state::update(store, |baseline: &mut Baseline| {
            baseline.record(topology, &self.evidence, discovered, afresh, is_slow)
        })?)
    }
}

fn patience(check: &Check) -> Instant {
    check.end().min(Instant::now() + controller::PATIENCE)
}

fn entry(topology: &Topology, trial: &Trial, expected: Option<f64>) -> TransferEntry {
    let mut transfer = trial.transfer.clone();
    if trial.executor == ExecutorKind::Dma.letter() {
        transfer.executor.kind = ExecutorKind::Dma;
    }
    TransferEntry {
        src: transfer.source_text(),
        exe: transfer.executor.to_string(),
        dst: transfer.destination_text(),
        round: trial.round,
        gbps: if trial.trouble.is_none() { trial.best().map(rounded) } else { None },
        expected: expected.map(rounded),
        runs: trial.together.len() + trial.alone.len() + usize::from(trial.trouble.is_some()),
        over_pcie: trial.route.is_over_pcie(topology),
        link: trial.route.link(),
        replay: sweep::config::line(&[transfer]),
    }
}
