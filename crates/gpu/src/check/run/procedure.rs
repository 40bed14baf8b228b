//! The course of a check: what is run in which order.

use std::collections::BTreeMap;
use std::time::Duration;

use topobind_node::topology::GpuIndex;

use super::tester::route;
use crate::check::evidence::{Evidence, TRIES, Trial};
use crate::check::judge::criteria::Criteria;
use crate::check::probe::{Opening, Probe, Round, Sample, Stop};
use crate::check::records::unfinished::between_packages;
use crate::check::subject::Route;
use crate::sweep::Transfer;
use crate::sweep::links::Links;

/// How a check proceeds.
#[derive(Clone, Debug)]
pub struct Procedure {
    /// The size of each transfer, as the probe was told.
    pub bytes: u64,
    /// Routes between packages that an earlier check had no time for. Their rounds go first.
    pub queue: Vec<Route>,
    /// How often every round runs.
    pub passes: usize,
    /// The pause before each further try, so that one disturbance does not spoil them all.
    pub pause: Duration,
}

impl Default for Procedure {
    fn default() -> Self {
        Self { bytes: Links::default().bytes, queue: Vec::new(), passes: 1, pause: Duration::ZERO }
    }
}

impl Evidence {
    /// Tests the GPUs that a probe has opened, and adds what it sees.
    pub fn gather(
        &mut self,
        probe: &mut dyn Probe,
        opening: Opening,
        criteria: &Criteria<'_>,
        procedure: &Procedure,
    ) {
        let Opening { ready, absent, skipped, broken, .. } = opening;
        self.ready.extend(&ready);
        self.absent.extend(absent);
        self.skipped.extend(skipped);
        let broken = broken.into_iter().map(|(gpu, cause)| (gpu, Sample::Hardware(cause)));
        self.failed_self_test.extend(broken);
        if ready.is_empty() {
            return;
        }
        let first = self.trials.len();
        self.plan(&ready, criteria, procedure);
        self.stop = self.conduct(probe, &ready, first, criteria, procedure).err();
        // Whether GPUs on PCIe have peer access is up to the board, and no fault.
        self.trials.retain(|trial| {
            let is_optional = trial.route.is_over_pcie(criteria.topology);
            let is_refused = is_optional && matches!(trial.trouble, Some(Sample::NoPeerAccess(_)));
            self.without_peer_access.extend(is_refused.then(|| trial.route.link()));
            !is_refused
        });
    }

    fn plan(&mut self, gpus: &[GpuIndex], criteria: &Criteria<'_>, procedure: &Procedure) {
        let topology = criteria.topology;
        let places: BTreeMap<Route, usize> = procedure.queue.iter().copied().zip(0..).collect();
        let place = |transfer: &Transfer| places.get(&between_packages(topology, route(transfer)?));
        let links = Links { bytes: procedure.bytes, ..Links::default() };
        let mut rounds = links.rounds(topology, gpus);
        rounds.extend(links.pcie_rounds(topology, gpus));
        rounds.sort_by_cached_key(|round| {
            round.iter().filter_map(place).min().map_or(usize::MAX, |at| *at)
        });
        let first = self.trials.last().map_or(0, |trial| trial.round + 1);
        for (round, transfers) in (first..).zip(rounds) {
            let routed = transfers.into_iter().filter_map(|it| Some((route(&it)?, it)));
            self.trials.extend(routed.map(|(route, transfer)| Trial {
                route,
                executor: transfer.executor.kind.letter(),
                transfer,
                round,
                together: Vec::new(),
                alone: Vec::new(),
                trouble: None,
            }));
        }
    }

    /// Runs the trials from number `first` on, which are those of these GPUs.
    fn conduct(
        &mut self,
        probe: &mut dyn Probe,
        gpus: &[GpuIndex],
        first: usize,
        criteria: &Criteria<'_>,
        procedure: &Procedure,
    ) -> Result<(), Stop> {
        let local = probe.self_test()?;
        for (gpu, (sample, _)) in gpus.iter().zip(&local.samples) {
            if !matches!(sample, Sample::Rate(_) | Sample::Unfinished) {
                self.failed_self_test.push((*gpu, sample.clone()));
            }
        }
        self.take_in(local)?;

        let own: Vec<usize> = (first..self.trials.len()).collect();
        let rounds = own.chunk_by(|a, b| self.trials[*a].round == self.trials[*b].round);
        let rounds: Vec<&[usize]> = rounds.collect();
        for round in (0..procedure.passes).flat_map(|_| &rounds) {
            let mut members = round.to_vec();
            members.retain(|at| self.can_run(&self.trials[*at]));
            self.run(probe, &members, |trial| &mut trial.together)?;
        }
        // A better run can raise what is expected of like links, so the suspects are found anew.
        loop {
            let mut suspects = criteria.suspects(self);
            suspects.retain(|at| {
                *at >= first
                    && self.trials[*at].alone.len() < TRIES
                    && self.can_run(&self.trials[*at])
            });
            if suspects.is_empty() {
                return Ok(());
            }
            std::thread::sleep(procedure.pause);
            for suspect in suspects {
                self.run(probe, &[suspect], |trial| &mut trial.alone)?;
            }
        }
    }

    /// A GPU that failed its self-test would make sound links look bad.
    fn can_run(&self, trial: &Trial) -> bool {
        trial.trouble.is_none() && !self.is_excused(trial.route.link())
    }

    fn run(
        &mut self,
        probe: &mut dyn Probe,
        members: &[usize],
        rates: fn(&mut Trial) -> &mut Vec<f64>,
    ) -> Result<(), Stop> {
        if members.is_empty() {
            return Ok(());
        }
        let routes: Vec<Route> = members.iter().map(|at| self.trials[*at].route).collect();
        let round = probe.run(&routes)?;
        let mut samples = round.samples.iter().cloned();
        for at in members {
            let trial = &mut self.trials[*at];
            let (sample, executor) = samples.next().unwrap_or((Sample::Unfinished, trial.executor));
            trial.executor = executor;
            match sample {
                Sample::Rate(gbps) => rates(trial).push(gbps),
                trouble => trial.trouble = Some(trouble),
            }
        }
        self.take_in(round)
    }

    fn take_in(&mut self, round: Round) -> Result<(), Stop> {
        for (gpu, link) in round.pcie {
            self.pcie.entry(gpu).and_modify(|best| *best = best.faster(link)).or_insert(link);
        }
        self.notes.extend(round.notes);
        if round.stuck { Err(Stop::Stalled) } else { Ok(()) }
    }
}
