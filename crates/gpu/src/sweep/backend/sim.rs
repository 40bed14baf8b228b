//! The simulator. It moves and verifies real, small buffers; only its clock and faults are made up.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use topobind_node::topology::{Adapter, AdapterKind, GpuIndex, LinkKind, Topology};

use super::{
    Allocation, Backend, BackendKind, Completion, Done, Error, Fault, Operation, Setup, Started,
    Unusable, require_adapters, require_gpus,
};
use crate::driver::host::portable;
use crate::sweep::random::Random;
use crate::sweep::{Device, Memory, Observer, Transfer};

/// The words that stand for a buffer.
const WORDS: usize = 16;
/// The share of a link's peak that a healthy copy reaches.
const EFFICIENCY: f64 = 0.75;
/// Peak rates in GB/s that no topology records.
const GPU_MEMORY_GBPS: f64 = 1600.0;
const HOST_MEMORY_GBPS: f64 = 100.0;
const SOCKET_LINK_GBPS: f64 = 50.0;
const UNKNOWN_SLOT_GBPS: f64 = 16.0;
/// What each device has free.
const DEVICE_BYTES: u64 = 64 << 30;

/// One direction of the way between two devices.
type Leg = (Device, Device);

struct Simulator {
    topology: Topology,
    faults: Vec<Fault>,
    noise: Random,
    /// How far simulated pauses have put its clock ahead.
    paused: Duration,
    open: Vec<GpuIndex>,
    /// Each allocation's device and content. A released one is `None`, and its place is used again.
    memory: Vec<Option<(Device, [u32; WORDS])>>,
    /// How many transfers of the round share each channel.
    crowds: BTreeMap<Leg, u32>,
    queue: Vec<(Operation, Vec<usize>)>,
}

/// The ways that data takes: from each source to the executor, and on to each destination.
fn legs(
    sources: impl Iterator<Item = Device>,
    (executor, far_adapter): (Device, Option<u32>),
    destinations: impl Iterator<Item = Device>,
) -> Vec<Leg> {
    let last = far_adapter.map_or(executor, Device::Adapter);
    sources.map(|from| (from, executor)).chain(destinations.map(|to| (last, to))).collect()
}

pub(super) fn start(
    setup: &Setup,
    topology: &Topology,
    gpus: &[GpuIndex],
    observer: &mut dyn Observer,
) -> Started {
    let (mut open, mut unusable) = (Vec::new(), Vec::new());
    for &gpu in gpus {
        observer.preparing(Device::Gpu(gpu));
        if setup.faults.contains(&Fault::Missing(gpu)) {
            unusable.push((gpu, Unusable::Missing));
        } else if setup.faults.contains(&Fault::Busy(gpu)) {
            unusable.push((gpu, Unusable::Busy("a simulated process holds it".to_owned())));
        } else {
            open.push(gpu);
        }
    }
    let lacking =
        setup.also_listed.iter().filter(|&&gpu| setup.faults.contains(&Fault::Missing(gpu)));
    unusable.extend(lacking.map(|&gpu| (gpu, Unusable::Missing)));
    let (topology, faults, noise) = (topology.clone(), setup.faults.clone(), Random(setup.seed));
    let (memory, crowds, queue, paused) = Default::default();
    let backend =
        Box::new(Simulator { topology, faults, noise, paused, open, memory, crowds, queue });
    Started { backend, unusable, unknown_devices: Vec::new() }
}

impl Simulator {
    fn rdma_adapters(&self) -> impl Iterator<Item = &Adapter> {
        self.topology.adapters().iter().filter(|adapter| adapter.kind == AdapterKind::Rdma)
    }

    fn buffer(&mut self, allocation: Allocation) -> &mut (Device, [u32; WORDS]) {
        self.memory[allocation.0].as_mut().expect("the runner uses no released allocation")
    }

    fn legs_of(&self, operation: &Operation) -> Vec<Leg> {
        let home = |allocation: &Allocation| self.memory[allocation.0].map(|(home, _)| home);
        let Operation { sources, destinations, stream, .. } = operation;
        legs(
            sources.iter().filter_map(home),
            (stream.device, operation.far_adapter),
            destinations.iter().filter_map(home),
        )
    }

    /// What a leg shares with others: a GPU has one slot for all NUMA nodes, and one port to a switch.
    fn channel(&self, leg: Leg) -> Leg {
        let any = Device::Numa(u32::MAX);
        match leg {
            (_, Device::Adapter(_)) => (any, leg.1),
            (Device::Adapter(_), _) => (leg.0, any),
            (Device::Numa(_), Device::Gpu(_)) => (any, leg.1),
            (Device::Gpu(_), Device::Numa(_)) => (leg.0, any),
            (Device::Gpu(a), Device::Gpu(b))
                if self.topology.link(a, b).kind == LinkKind::Nvswitch =>
            {
                (leg.0, Device::Gpu(GpuIndex(usize::MAX)))
            }
            _ => leg,
        }
    }

    /// Whether a leg runs between the packages of two GPUs, or between those two of one package.
    fn joins(&self, leg: Leg, a: GpuIndex, b: GpuIndex) -> bool {
        let (Some(from), Some(to)) = (leg.0.gpu(), leg.1.gpu()) else { return false };
        let count = self.topology.gpus().len();
        let apart = a.0 < count && b.0 < count && !self.topology.same_package(a, b);
        let is = |end, named| end == named || apart && self.topology.same_package(end, named);
        is(from, a) && is(to, b) || is(from, b) && is(to, a)
    }

    fn gbps(&self, leg: Leg) -> f64 {
        let peak = match leg {
            (Device::Adapter(index), _) | (_, Device::Adapter(index)) => {
                let port = self.rdma_adapters().nth(index as usize).and_then(|it| it.ports.first());
                port.and_then(|port| port.mbits)
                    .map_or(UNKNOWN_SLOT_GBPS, |mbits| f64::from(mbits) / 8e3)
            }
            (Device::Gpu(a), Device::Gpu(b)) if a == b => GPU_MEMORY_GBPS,
            (Device::Gpu(a), Device::Gpu(b)) => self.topology.link(a, b).gbps,
            (Device::Gpu(gpu), _) | (_, Device::Gpu(gpu)) => {
                self.topology.gpu(gpu).host_gbps.unwrap_or(UNKNOWN_SLOT_GBPS)
            }
            (a, b) if a == b => HOST_MEMORY_GBPS,
            _ => SOCKET_LINK_GBPS,
        };
        let left = self.faults.iter().map(|fault| match *fault {
            Fault::SlowLink(a, b, factor) if self.joins(leg, a, b) => factor,
            Fault::SlowGpu(gpu, factor) if touches(leg, gpu) && leg.0 != leg.1 => factor,
            Fault::SlowAdapter(index, factor)
                if [leg.0, leg.1].contains(&Device::Adapter(index)) =>
            {
                factor
            }
            _ => 1.0,
        });
        let crowd = self.crowds.get(&self.channel(leg)).copied().unwrap_or(1);
        peak * EFFICIENCY * left.product::<f64>() / f64::from(crowd)
    }

    fn hangs(&self, operation: &Operation) -> bool {
        self.faults.iter().any(|fault| match *fault {
            Fault::Hang(gpu) => self.legs_of(operation).into_iter().any(|leg| touches(leg, gpu)),
            _ => false,
        })
    }

    fn execute(&mut self, operation: &Operation) -> Done {
        let words = WORDS.min((operation.bytes / 4) as usize).max(1);
        let mut read: Vec<[u32; WORDS]> =
            operation.sources.iter().map(|&at| self.buffer(at).1).collect();
        let legs = if operation.timed { self.legs_of(operation) } else { Vec::new() };
        let corrupts = |leg: &Leg| {
            self.faults.iter().any(|fault| match *fault {
                Fault::Corrupt(a, b) => self.joins(*leg, a, b),
                Fault::CorruptAdapter(index) => [leg.0, leg.1].contains(&Device::Adapter(index)),
                _ => false,
            })
        };
        let damaged: Vec<bool> = legs.iter().map(corrupts).collect();
        let (inbound, outbound) = damaged.split_at(read.len().min(damaged.len()));
        if let Some(source) = inbound.iter().position(|&damaged| damaged) {
            read[source][words / 2] ^= 1 << 3;
        }

        let mut sum = [0; WORDS];
        let sources: Vec<&[u32]> = read.iter().map(|buffer| &buffer[..words]).collect();
        let results = &mut [&mut sum[..words]][..operation.destinations.len().min(1)];
        let mismatch = portable::execute(&sources, results, operation.pattern, 0);
        for (number, &destination) in operation.destinations.iter().enumerate() {
            let content = &mut self.buffer(destination).1;
            *content = sum;
            content[words / 2] ^= u32::from(outbound.get(number) == Some(&true)) << 7;
        }

        let mut gbps = legs.into_iter().map(|leg| self.gbps(leg)).fold(f64::INFINITY, f64::min);
        for fault in &self.faults {
            match *fault {
                _ if !operation.timed => {}
                Fault::Noise(share) => gbps *= 1.0 + share * self.noise.signed_unit(),
                Fault::Jitter(share) if self.noise.unit() < share => {
                    gbps /= 2.0 + 8.0 * self.noise.unit();
                }
                _ => {}
            }
        }
        Done {
            seconds: operation.bytes as f64 * f64::from(operation.repeats) / gbps / 1e9,
            delay: 0.0,
            mismatch,
        }
    }
}

fn touches(leg: Leg, gpu: GpuIndex) -> bool {
    leg.0 == Device::Gpu(gpu) || leg.1 == Device::Gpu(gpu)
}

impl Backend for Simulator {
    fn kind(&self) -> BackendKind {
        BackendKind::Sim
    }

    fn free_memory(&self, device: Option<Device>) -> u64 {
        device.map_or(u64::MAX, |_| DEVICE_BYTES)
    }

    fn admit(&mut self, transfer: &Transfer) -> Result<(), Error> {
        require_adapters(transfer, self)?;
        require_gpus(transfer, |gpu| self.open.contains(&gpu))
    }

    fn adapters(&self) -> Result<Vec<String>, Error> {
        let names = Vec::from_iter(self.rdma_adapters().map(|adapter| adapter.name.clone()));
        let none = Error::Unsupported("the topology has no RDMA adapter".to_owned());
        if names.is_empty() { Err(none) } else { Ok(names) }
    }

    fn allocate(&mut self, memory: Memory, _bytes: u64) -> Result<Allocation, Error> {
        let place = self.memory.iter().position(Option::is_none).unwrap_or_else(|| {
            self.memory.push(None);
            self.memory.len() - 1
        });
        self.memory[place] = Some((memory.home(&self.topology), [0; WORDS]));
        Ok(Allocation(place))
    }

    fn release(&mut self, allocation: Allocation) {
        self.memory[allocation.0] = None;
    }

    fn begin(&mut self, round: &[Transfer]) {
        self.crowds.clear();
        for Transfer { sources, executor, destinations, .. } in round {
            let home = |memory: &Memory| memory.home(&self.topology);
            let ends = (executor.device(), executor.far_adapter());
            for leg in legs(sources.iter().map(home), ends, destinations.iter().map(home)) {
                *self.crowds.entry(self.channel(leg)).or_default() += 1;
            }
        }
    }

    fn issue(&mut self, operation: &Operation, waits: &[usize]) -> Result<(), Error> {
        self.queue.push((operation.clone(), waits.to_vec()));
        Ok(())
    }

    fn now(&self) -> Instant {
        Instant::now() + self.paused
    }

    /// Runs what nothing holds back, latest first, so that a missing wait shows as wrong data.
    fn poll(&mut self, patience: Duration) -> Vec<Completion> {
        for fault in &self.faults {
            if matches!(*fault, Fault::Pause(share) if self.noise.unit() < share) {
                // The worst moment: after a look that found nothing, and before the clock is read.
                self.paused += Duration::from_secs(1 + self.noise.below(60));
                return Vec::new();
            }
        }
        let mut queued = vec![false; self.queue.iter().map(|(op, _)| op.id + 1).max().unwrap_or(0)];
        let mut busy_streams = Vec::new();
        let (mut ready, mut held) = (Vec::new(), Vec::new());
        // A step is issued after those that it waits for, so they are marked by the time it is seen.
        for (operation, waits) in std::mem::take(&mut self.queue) {
            queued[operation.id] = true;
            let first = !busy_streams.contains(&operation.stream);
            if first {
                busy_streams.push(operation.stream);
            }
            let waiting = || waits.iter().any(|&id| queued.get(id) == Some(&true));
            if first && !waiting() && !self.hangs(&operation) {
                ready.push(operation);
            } else {
                held.push((operation, waits));
            }
        }
        self.queue = held;
        if ready.is_empty() {
            std::thread::sleep(patience);
        }
        ready.iter().rev().map(|operation| (operation.id, Ok(self.execute(operation)))).collect()
    }
}
