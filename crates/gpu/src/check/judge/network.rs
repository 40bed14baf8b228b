//! Network ports that are down or slow, and adapters whose PCIe link holds them back.

use topobind_node::topology::GpuIndex;

use super::Judge;
use super::criteria::SLOW;
use crate::check::evidence::{LoopEnd, median};
use crate::check::probe::Stop;
use crate::check::reading::{DOWNS, Fault, PortReading, Severity};
use crate::check::records::baseline::ExpectedPort;
use crate::check::report::{Kind, rate, rounded};
use crate::check::subject::Subject;

impl Judge<'_> {
    pub(super) fn network(&mut self) {
        let (before, recorded) = (&self.evidence.before, &self.criteria.baseline.ports);
        // An earlier release took a bridge's ports into its baselines.
        let counts = |known: &&ExpectedPort| {
            known.id.is_none_or(|id| !before.management_ports.contains(&id)) && before.has_all_ports
        };
        for gone in recorded
            .iter()
            .filter(counts)
            .filter(|known| !before.ports.iter().any(|port| known.is(port)))
        {
            if let Some(id) = gone.id {
                self.find_down(
                    Subject::Port(id),
                    &format!("({}) is gone", gone.name),
                    before.is_starting(),
                );
            } else {
                // The fleet's baseline may be for the same GPUs on another board.
                let what = format!("lacks the port {} of the fleet's baseline", gone.name);
                self.find_fault(
                    Subject::Node,
                    &Fault::new(Kind::Network, "port-down", Severity::Warn, what),
                );
            }
        }
        for id in self.evidence.ports_once_up.iter().filter(|_| before.has_all_ports) {
            let is_named = recorded.iter().any(|known| known.id == Some(*id))
                || before.management_ports.contains(id);
            if !is_named && before.ports.iter().all(|port| port.id != *id) {
                self.find_down(Subject::Port(*id), "is gone", before.is_starting());
            }
        }
        for port in &before.ports {
            let known = recorded.iter().find(|known| known.is(port));
            if port.up {
                self.port_rate(port, known.and_then(|known| known.mbits));
                self.adapter_link(port);
            } else if known.is_some() || self.evidence.ports_once_up.contains(&port.id) {
                self.find_down(
                    Subject::Port(port.id),
                    &format!("({}) is down", port.name),
                    before.is_starting(),
                );
            } else if self.evidence.ports_lost_before.contains(&port.id) {
                self.find_port(port, "port-down", false, 0.0, "is down, as it was before the boot");
            } else if port.is_infiniband
                && port.errors.get(DOWNS) > Some(&0)
                && !before.is_starting()
            {
                // The adapter may remember a cable that was taken out before the boot.
                self.find_port(
                    port,
                    "port-down",
                    false,
                    0.0,
                    "is down, and has been up at some time",
                );
            }
        }
    }

    /// Its wrong data is among the errors. The rest only warns: a sound adapter may be set up so.
    pub(super) fn loopback(&mut self) {
        let warn = |judge: &mut Self, code: &str, what: String| {
            judge.find(Kind::Network, Subject::Node, false, &what).code = code.to_owned();
        };
        for looped in &self.evidence.loopback {
            let name = &looped.name;
            match &looped.end {
                LoopEnd::Rate(gbps) => {
                    let like = looped.of_like(&self.evidence.loopback);
                    self.result.notes.extend(
                        like.is_none()
                            .then(|| format!("speed not judged, with no like adapter: {name}")),
                    );
                    let is_gpus_fault =
                        looped.gpu.is_some_and(|gpu| self.has_slower_host_link(gpu));
                    if let Some(like) = like.filter(|like| *gbps < SLOW * like && !is_gpus_fault) {
                        let what = format!(
                            "has a slow adapter: {name} loops back at {} GB/s, like ones at {}",
                            rate(*gbps),
                            rate(like)
                        );
                        warn(self, "loopback-slow", what);
                    }
                    let cause = looped.without_gpu.iter();
                    self.result.notes.extend(cause.map(|cause| {
                        format!("not looked at: the way from {name} to its GPU ({cause})")
                    }));
                }
                LoopEnd::Failed(cause) => warn(
                    self,
                    "loopback",
                    format!("has an adapter that cannot write to itself: {name} ({cause})"),
                ),
                LoopEnd::NotRun(cause) => self
                    .result
                    .notes
                    .push(format!("not looked at: the loopback of {name} ({cause})")),
                LoopEnd::Corrupt(_) => {}
            }
        }
        match &self.evidence.loopback_stop {
            Some(Stop::Broken(cause)) => {
                warn(self, "loopback", format!("could not finish its adapters' loopback: {cause}"))
            }
            Some(_) => {
                warn(self, "loopback", "did not finish its adapters' loopback in time".to_owned())
            }
            None => {}
        }
    }

    /// Whether by a fault or by design.
    fn has_slower_host_link(&self, gpu: GpuIndex) -> bool {
        let best = |is_wanted: &dyn Fn(GpuIndex) -> bool| {
            let trials = self.evidence.trials.iter();
            let own = trials
                .filter(|it| matches!(it.route.link(), Subject::HostLink(gpu) if is_wanted(gpu)));
            own.filter_map(|trial| trial.best()).fold(0.0, f64::max)
        };
        best(&|other| other == gpu) < SLOW * best(&|_| true)
    }

    fn find_down(&mut self, subject: Subject, what: &str, is_early: bool) {
        if is_early {
            return self.too_early(subject, what);
        }
        let severity =
            if self.criteria.is_below_floor(0.0) { Severity::Fail } else { Severity::Warn };
        self.find_fault(subject, &Fault::new(Kind::Network, "port-down", severity, what)).share =
            Some(0.0);
    }

    /// A node may have slower ports for its storage, so only a baseline fails one.
    fn port_rate(&mut self, port: &PortReading, recorded: Option<u32>) {
        let ports = self.evidence.before.ports.iter();
        let like =
            ports.filter(|other| other.up && other.id != port.id && other.class == port.class);
        let usual = || median(like.filter_map(|other| other.mbits.map(f64::from)).collect());
        if let Some((mbits, expected)) =
            port.mbits.map(f64::from).zip(recorded.map(f64::from).or_else(usual))
            && self.criteria.is_slow(mbits / expected)
        {
            let what = format!("runs at {} Gb/s, expected {}", mbits / 1e3, expected / 1e3);
            let fails = recorded.is_some() && self.criteria.is_below_floor(mbits / expected);
            self.find_port(port, "port-slow", fails, mbits / expected, &what);
        }
    }

    /// Firmware may hold all links to a lower speed on purpose, so only lost lanes fail.
    fn adapter_link(&mut self, port: &PortReading) {
        let Some((link, best)) = port.pcie else { return };
        let needed =
            port.mbits.map_or(best.gbps(), |mbits| (f64::from(mbits) / 8e3).min(best.gbps()));
        if self.criteria.is_slow(link.gbps() / needed) {
            let fails = self.criteria.is_below_floor(f64::from(link.lanes) / f64::from(best.lanes));
            let what = format!(
                "is held back by its PCIe link at {link}, of which both ends support {best}"
            );
            self.find_port(port, "adapter-pcie", fails, link.gbps() / needed, &what);
        }
    }

    fn find_port(&mut self, port: &PortReading, code: &str, fails: bool, share: f64, what: &str) {
        let severity = if fails { Severity::Fail } else { Severity::Warn };
        let fault = Fault::new(Kind::Network, code, severity, format!("({}) {what}", port.name));
        self.find_fault(Subject::Port(port.id), &fault).share = Some(rounded(share));
    }
}
