//! Each adapter writes to itself, between the host and its GPU. That tests no cable.

use std::fs;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use topobind_node::topology::{AdapterKind, GpuIndex, Topology};

use super::Check;
use crate::check::evidence::{LoopEnd, Looped, TRIES};
use crate::check::judge::criteria::SLOW;
use crate::sweep::{Device, Error, Options, Outcome, Runner, Transfer};

/// All of it takes no longer than this.
pub(super) const BUDGET: Duration = Duration::from_millis(1800);
const STALL: Duration = Duration::from_millis(400);
/// At 400 Gb/s so much takes a third of a millisecond.
const MOST_BYTES: u64 = 16 << 20;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Plan {
    /// Each adapter's name, with a GPU that it serves.
    adapters: Vec<(String, Option<GpuIndex>)>,
    bytes: u64,
}

impl Plan {
    /// For the adapters of these GPUs, or with `all` for every RDMA adapter. `None` if there is none.
    pub(super) fn new(
        check: &Check,
        topology: &Topology,
        gpus: &[GpuIndex],
        all: bool,
    ) -> Option<Self> {
        let known = topology.adapters();
        let served = |at: usize| {
            let has_it = |gpu: &GpuIndex| {
                topology.candidate_ports(*gpu, |_, _| true).iter().any(|it| it.adapter == at)
            };
            let own =
                gpus.iter().find(|gpu| topology.gpu(**gpu).nic.as_ref() == Some(&known[at].name));
            own.copied().or_else(|| gpus.iter().copied().find(has_it))
        };
        let rdma = (0..known.len())
            .filter(|at| known[*at].kind == AdapterKind::Rdma && !known[*at].is_down());
        let mut adapters = Vec::from_iter(rdma.map(|at| (known[at].name.clone(), served(at))));
        adapters.retain(|(_, gpu)| all || gpu.is_some());
        // An adapter in software has no place in the PCI tree.
        let virtual_ones = check.sysroot.iter().filter(|_| all && !check.simulated());
        for entry in virtual_ones
            .flat_map(|root| fs::read_dir(root.join("sys/class/infiniband")))
            .flatten()
            .flatten()
        {
            let name = entry.file_name().to_string_lossy().into_owned();
            if !entry.path().join("device").exists() && known.iter().all(|it| it.name != name) {
                adapters.push((name, None));
            }
        }
        (!adapters.is_empty()).then_some(Self { adapters, bytes: check.bytes.min(MOST_BYTES) })
    }

    /// Runs it in a worker, whose `runner` has the `ready` GPUs open. An error says why it cannot.
    pub(super) fn run(
        &self,
        runner: &mut Runner,
        topology: &Topology,
        ready: &[GpuIndex],
    ) -> Result<Vec<Looped>, String> {
        let names = runner.adapters().map_err(|error| error.to_string())?;
        let mut tester = Tester { runner, topology, names, bytes: self.bytes };
        // What has been seen must get out, whatever the next adapter does.
        let until = Instant::now() + BUDGET - STALL - STALL / 2;
        let is_over = |looped: &[Looped]| {
            Instant::now() > until || looped.iter().any(|it| matches!(it.end, LoopEnd::Corrupt(_)))
        };
        let mut looped = Vec::new();
        for (name, gpu) in &self.adapters {
            looped.push(if is_over(&looped) {
                let end = LoopEnd::NotRun("the test ended before its turn".to_owned());
                Looped {
                    name: name.clone(),
                    gpu: None,
                    without_gpu: None,
                    class: String::new(),
                    end,
                }
            } else {
                tester.test(name, gpu.filter(|gpu| ready.contains(gpu)))
            });
        }
        for at in 0..looped.len() {
            for _ in 0..TRIES {
                let is_slow = |(own, like): (f64, f64)| own < SLOW * like;
                if is_over(&looped)
                    || !looped[at].gbps().zip(looped[at].of_like(&looped)).is_some_and(is_slow)
                {
                    break;
                }
                let again = tester.test(&looped[at].name, looped[at].gpu);
                if again.gbps().is_none() || again.gbps() > looped[at].gbps() {
                    looped[at] = again;
                }
            }
        }
        Ok(looped)
    }
}

struct Tester<'a> {
    runner: &'a mut Runner,
    topology: &'a Topology,
    names: Vec<String>,
    bytes: u64,
}

impl Tester<'_> {
    /// Adapters take turns, since several may share a slot. Where one cannot reach its GPU, the host's
    /// memory serves.
    fn test(&mut self, name: &str, gpu: Option<GpuIndex>) -> Looped {
        let adapter = self.topology.adapters().iter().find(|adapter| adapter.name == name);
        let class = adapter.map(|it| {
            format!(
                "{:?} {:?}",
                it.ports.first().map(|port| (port.mbits, port.link_layer)),
                it.slot_gbps
            )
        });
        let distance = gpu.and_then(|gpu| adapter?.distance(gpu));
        let numa = adapter
            .and_then(|adapter| adapter.numa)
            .filter(|id| self.topology.numa().iter().any(|it| it.id == *id));
        let host =
            numa.map_or(Device::near(self.topology, gpu.unwrap_or(GpuIndex(0))), Device::Numa);
        let end = match self.names.iter().position(|known| known == name) {
            None => LoopEnd::NotRun(format!("libibverbs has no driver for {name}")),
            Some(index) => {
                self.both_ways(Device::Adapter(index as u32), host, gpu.map_or(host, Device::Gpu))
            }
        };
        match end {
            LoopEnd::NotRun(cause) if gpu.is_some() => {
                Looped { without_gpu: Some(cause), ..self.test(name, None) }
            }
            end => {
                let class = format!("{} {distance:?} {}", class.unwrap_or_default(), gpu.is_some());
                Looped { name: name.to_owned(), gpu, without_gpu: None, class, end }
            }
        }
    }

    fn both_ways(&mut self, adapter: Device, host: Device, far: Device) -> LoopEnd {
        let options = Options { warmups: 0, iterations: 2, stall: STALL, ..Options::default() };
        let mut slowest = f64::INFINITY;
        for (from, to) in
            [(host, far), (far, host)].into_iter().take(if host == far { 1 } else { 2 })
        {
            let transfer =
                Transfer::copy(from.memory(), adapter.executor(), to.memory(), self.bytes);
            match self
                .runner
                .run(&[transfer], &options, &mut ())
                .map(|mut all| all.remove(0).outcome)
            {
                Ok(Outcome::Verified(timing)) => {
                    slowest = timing.best_gbps().map_or(slowest, |gbps| gbps.min(slowest))
                }
                Ok(Outcome::Corrupt(mismatch)) => return LoopEnd::Corrupt(mismatch.to_string()),
                Ok(Outcome::Failed(Error::Runtime(cause))) => return LoopEnd::Failed(cause),
                Ok(Outcome::Hung(Device::Adapter(_))) => {
                    return LoopEnd::Failed("it finished no write".to_owned());
                }
                Ok(other) => return LoopEnd::NotRun(other.to_string()),
                Err(no_room) => return LoopEnd::NotRun(format!("it {no_room}")),
            }
        }
        if slowest.is_finite() {
            LoopEnd::Rate(slowest)
        } else {
            LoopEnd::NotRun("the clock gave no time".to_owned())
        }
    }
}
