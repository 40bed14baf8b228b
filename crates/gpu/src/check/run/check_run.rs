//! A check of one node, from the choice of its GPUs to the report.

mod report;

use std::collections::BTreeSet;
use std::io;
use std::time::Instant;

use topobind_node::slurm::controller;
use topobind_node::state;
use topobind_node::topology::identity::Identity;
use topobind_node::topology::visibility::{Visibility, package};
use topobind_node::topology::{GpuIndex, Topology};
use topobind_node::verdict::Verdict;
use topobind_node::weak_links::WeakLinks;

use super::loopback::Plan;
use super::scope::{Scope, Site, Trigger};
use super::transfers::Transfers;
use super::{BaselineUse, Check, Monitor};
use crate::check::evidence::{Evidence, StandingError};
use crate::check::judge::criteria::{Basis, Criteria};
use crate::check::judge::{self, Judgement};
use crate::check::process::Process;
use crate::check::reading::{Readings, Severity};
use crate::check::records::baseline::{ApplicableBaseline, Baseline};
use crate::check::records::fleet_baseline::FleetBaseline;
use crate::check::records::health::Health;
use crate::check::records::results::{Look, Results};
use crate::check::records::unfinished::{PendingTransfers, StuckWorker, between_packages};
use crate::check::records::weak_links;
use crate::check::report::{Finding, Kind, Origin};
use crate::check::subject::Subject;
use crate::sweep::{BackendKind, links};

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

/// Where a check's topology comes from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Described {
    ByFiles,
    /// The monitor has read it from the driver just now.
    ByDriver,
    /// It is empty, for this cause. The log and the ports are read all the same.
    Not(String),
}

/// A check that has run. It has stored only the node's record, and a worker that it had to abandon.
pub struct CheckRun<'a> {
    check: &'a Check,
    criteria: Criteria<'a>,
    scope: Scope,
    backend: BackendKind,
    evidence: Evidence,
    judgement: Judgement,
    health: Option<Health>,
    /// What the record has of all parts, whether or not they are this check's.
    standing: Vec<StandingError>,
    /// Whether every source answered.
    has_read: bool,
    /// Whether a GPU that the topology lacks is gone, and not just hidden or left out of a file.
    sees_all: bool,
}

impl<'a> CheckRun<'a> {
    pub fn run(
        mut monitor: Monitor<'a>,
        check: &'a Check,
        topology: &'a Topology,
        described: Described,
    ) -> Self {
        let visible = Visibility::here(topology);
        let granted = visible.granted_here();
        let confined = granted.len() < topology.gpus().len();
        let program = &check.launcher.program;
        let site = Site::new(topology, &granted, &check.node, program, patience(check));

        let scope = match &described {
            Described::Not(cause) => Scope::nothing(cause),
            _ => site.scope(&check.trigger, check.gpus.as_deref(), patience(check)),
        };
        // Another job's prolog leaves no trace in slurmd's directory, but needs a GPU that we lack.
        let by_hand = matches!(check.trigger, Trigger::Command);
        let (other_jobs, discovered) =
            (!site.no_other_job(check.job), described == Described::ByDriver);
        let results: Results = check.load();
        let criteria = Criteria {
            slow_before: match check.baseline {
                BaselineUse::Replace => Default::default(),
                _ => results.slow_transfers(topology),
            },
            topology,
            baseline: baseline(check, topology, discovered),
            floor: check.floor,
            policy: check.policy.clone(),
            slurm_count: site.count(),
            jobs: None,
            may_be_confined: by_hand,
            contended: site.contended(&scope, check.job),
            alone: (scope.whole_node || by_hand) && !other_jobs,
            other_jobs,
            whole_node: scope.whole_node,
            discovered,
            simulated: check.simulated(),
        };
        let backend = check.setup.kind.resolve(topology, &scope.gpus);
        let evidence = Evidence { unread: scope.untested.clone(), ..Evidence::default() };
        let (judgement, health, standing) = Default::default();
        let sees_all = described != Described::ByFiles && !(by_hand && check.job.is_some());
        let mut this = Self {
            check,
            criteria,
            scope,
            backend,
            evidence,
            judgement,
            health,
            standing,
            has_read: true,
            sees_all,
        };

        let due = links::packages(topology, &this.scope.gpus);
        let mut watched = due.clone();
        watched.extend(
            links::packages(topology, &this.scope.held)
                .into_iter()
                .filter(|gpu| !due.iter().any(|it| topology.same_package(*it, *gpu))),
        );
        let (mut gpus, mut still_stuck) = this.free_of_stuck_workers(&due);
        let mut abandoned = None;
        this.evidence.before = this.read(&mut monitor, &watched, true);
        if check.clear {
            this.clear();
        }
        if check.moves_data() && !due.is_empty() {
            let before = |gpu: &GpuIndex| {
                let known = results
                    .gpus
                    .iter()
                    .find(|it| it.gpu.find(topology) == Some(package(topology, *gpu)));
                (*gpu, known.map_or(0, |it| it.untested_in_a_row))
            };
            this.evidence.untested_before = due.iter().map(before).collect();
        }
        let is_blind = check.moves_data() && this.scope.is_blind && !by_hand;
        this.evidence.blind_before = is_blind.then_some(results.blind_in_a_row);
        let loopback = this.plan_loopback(by_hand && check.gpus.is_none() || this.scope.whole_node);
        if check.moves_data() && (!due.is_empty() || loopback.is_some()) && this.has_read {
            this.spare_exclusive_gpus(&mut gpus);
            let mut transfers = Transfers {
                check,
                criteria: &this.criteria,
                visible: &visible,
                monitor: &mut monitor,
                backend,
                scope: &this.scope.gpus,
                confined,
                loopback,
                by_number: !by_hand && !this.scope.whole_node,
            };
            abandoned = transfers.run(&gpus, &mut this.evidence);
            this.evidence.after = this.read(&mut monitor, &watched, false);
        }
        drop(monitor);
        this.judge(&site);

        if let Some(process) = abandoned {
            this.abandon(process, &gpus);
        }
        still_stuck.retain_mut(|finding| this.criteria.follow_site(finding));
        this.judgement.findings.extend(still_stuck);
        if this.criteria.baseline.outdated {
            let note = "part of the baseline is for other GPUs or partitions; save it again";
            this.judgement.notes.push(note.to_owned());
        }
        this.judgement.sort();
        this
    }

    /// Any job on the node may use any adapter, so it is left out beside one.
    fn plan_loopback(&mut self, all: bool) -> Option<Plan> {
        let (check, topology) = (self.check, self.criteria.topology);
        if !check.moves_data() || check.policy.for_code("loopback") == Some(Verdict::Pass) {
            return None;
        }
        let plan = Plan::new(check, topology, &self.scope.gpus, all)?;
        if self.criteria.other_jobs {
            self.evidence.notes.insert(
                "not looked at: the adapters' loopback, as another job may use them".to_owned(),
            );
            return None;
        }
        Some(plan)
    }

    /// Reads all sources, and enters in the node's record what they and the transfers have shown.
    fn read(&mut self, monitor: &mut Monitor<'_>, gpus: &[GpuIndex], is_first: bool) -> Readings {
        let (check, topology) = (self.check, self.criteria.topology);
        let (readings, untested) = monitor.read(topology, gpus);
        self.has_read &= untested.is_empty();
        self.evidence.unread.extend(untested);
        // A drill ends when its fault is taken away.
        let met =
            if check.simulated() { Vec::new() } else { judge::met_by_transfers(&self.evidence) };
        let job = check.trigger.holder();
        self.revise(&readings, |health| {
            health.enter_boot(&readings, || check.store.as_ref()?.load());
            health.accept(&check.accepted);
            // What an epilog finds is its own job's, and what a prolog finds is the one's before.
            let hand_over = |health: &mut Health| {
                job.iter().for_each(|job| health.hand_over(topology, &readings, *job))
            };
            if !check.trigger.moves_data() {
                hand_over(health);
            }
            health.enter(topology, &readings, is_first);
            hand_over(health);
            met.iter()
                .for_each(|(subject, fault)| health.enter_found(topology, *subject, fault.clone()));
        });
        readings
    }

    fn revise(&mut self, readings: &Readings, change: impl FnMut(&mut Health)) {
        let topology = self.criteria.topology;
        let health = self.check.revise(self.health.take(), change);
        self.standing = health.standing(topology, readings, self.sees_all);
        let read = |gpu: GpuIndex| {
            readings.gpus.keys().copied().find(|read| topology.same_package(*read, gpu))
        };
        let ours = |error: &StandingError| {
            let subject = match error.subject {
                Subject::Gpu(gpu) => Subject::Gpu(read(gpu)?),
                Subject::HostLink(gpu) => Subject::HostLink(read(gpu)?),
                Subject::Link(a, b) => read(a)
                    .or(read(b))
                    .map(|_| Subject::Link(read(a).unwrap_or(a), read(b).unwrap_or(b)))?,
                subject => subject,
            };
            Some(StandingError { subject, ..error.clone() })
        };
        self.evidence.errors = self.standing.iter().filter_map(ours).collect();
        self.evidence.ports_once_up = health.ports_once_up();
        self.evidence.ports_lost_before = health.ports_lost_before();
        self.health = Some(health);
    }

    /// Accepts what stands on the GPUs that were named. With none named, it accepts all.
    fn clear(&mut self) {
        let (topology, before, is_all) =
            (self.criteria.topology, self.evidence.before.clone(), self.check.gpus.is_none());
        let mut errors = self.evidence.errors.clone();
        errors.retain(|error| is_all || !error.subject.gpus().is_empty());
        let numbers: BTreeSet<u32> = errors.iter().filter_map(|error| error.number).collect();
        self.revise(&before, |health| {
            health.accept(&numbers);
            health.restart_rates(topology, &before, is_all);
        });
        errors.retain(|error| error.fault.severity > Severity::Harmless);
        let accepted = judge::findings_of(&self.criteria, &errors, &before);
        self.evidence
            .notes
            .extend(accepted.iter().map(|finding| format!("accepted: {}", finding.text)));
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
        self.criteria.jobs = site.jobs();
        match (&mut self.criteria.jobs, &check.trigger) {
            (Some(jobs), Trigger::Epilog(_)) => jobs.retain(|job| Some(*job) != check.job),
            (Some(jobs), _) => jobs.extend(check.job),
            (None, _) => {}
        }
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
                    self.evidence
                        .unread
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
            source: None,
        });
    }

    /// Whether every GPU that jobs can get was tested, and nothing is wrong that a drain could have
    /// been for. An old error that only warns must not keep the node out of service for ever.
    pub fn is_fit_to_resume(&self) -> bool {
        let is_past = |it: &Finding| matches!(it.origin, Origin::Event(_));
        self.scope.whole_node
            && self.judgement.verdict() <= Verdict::Warn
            && self.judgement.findings.iter().all(is_past)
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

    /// What it has seen, for the node's results.
    pub fn look(&self) -> Look<'a> {
        let Self { criteria, evidence, judgement, .. } = self;
        let is_seen =
            |finding: &&Finding| matches!(finding.origin, Origin::Reading | Origin::Transfer);
        let mut findings = judge::findings_of(criteria, &self.standing, &evidence.before);
        findings.extend(judgement.findings.iter().filter(is_seen).cloned());
        let trials = evidence.trials.iter().zip(&judgement.expected);
        let judged = trials.filter_map(|(trial, expected)| {
            let (expected, link) = ((*expected)?, trial.route.link());
            let is_slow = judgement.weak.contains_key(&link);
            let key = (between_packages(criteria.topology, trial.route), trial.executor);
            (is_slow || judgement.well.contains(&link)).then_some((
                key,
                (is_slow && expected.basis == Basis::LikeLinks).then_some(expected.gbps),
            ))
        });
        Look {
            is_blind: evidence.blind_before.is_some(),
            unsettled: judgement.unsettled.clone(),
            judged: judged.collect(),
            topology: criteria.topology,
            findings,
            read: self.has_read.then(|| evidence.before.gpus.keys().copied().collect()),
            due: evidence
                .untested_before
                .keys()
                .map(|gpu| (*gpu, evidence.has_tested(*gpu, &judgement.left)))
                .collect(),
        }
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
        if afresh {
            self.check.revise(self.health.clone(), Health::forget_lost_ports);
        }
        let is_slow = |link| self.judgement.weak.contains_key(&link);
        Ok(state::update(store, |baseline: &mut Baseline| {
            baseline.record(topology, &self.evidence, discovered, afresh, is_slow)
        })?)
    }
}

/// The node's own baseline, or else that of its kind.
fn baseline(check: &Check, topology: &Topology, discovered: bool) -> ApplicableBaseline {
    if check.baseline == BaselineUse::Replace {
        return ApplicableBaseline::default();
    }
    let own = check.load::<Baseline>().known(topology);
    match check
        .fleet_baseline
        .as_ref()
        .filter(|_| own.packages.is_empty() && !topology.gpus().is_empty())
    {
        Some(path) => FleetBaseline::load(path, topology, check.simulated(), discovered)
            .unwrap_or_else(|cause| {
                log::warn!("the baseline {} is left out: {cause}", path.display());
                own
            }),
        None => own,
    }
}

fn patience(check: &Check) -> Instant {
    check.end().min(Instant::now() + controller::PATIENCE)
}
