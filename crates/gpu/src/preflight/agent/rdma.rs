//! A transfer by RDMA writes. The sender writes one buffer again and again, and the receiver verifies
//! what it then holds.

use std::hash::{BuildHasher, RandomState};
use std::path::Path;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};
use std::{fs, io};

use topobind_node::topology::{AdapterKind, Fabric, live};
use topobind_node::verdict::one_line;

use super::Way;
use super::peer::{PATIENCE, Peer};
use crate::driver::host::{self, HostBuffer, Pattern, SharedBuffer};
use crate::driver::verbs::{self, Adapter, Channel, Endpoint, Error, Region, Target};
use crate::preflight::messages::{self, Host, Link, Medium, Sample, TEXT_LIMIT};

/// Writes of this size fill any port, and eight ports lock only 4 MiB.
const BUFFER_BYTES: u64 = 256 << 10;
/// Each takes only one link of a bond, by chance.
const QUEUE_PAIRS: usize = 8;
/// A slow port must not be given more than it can send in the time.
const FIRST_BURST: u64 = 16 << 10;

struct Buffer {
    region: Region,
    words: SharedBuffer,
}

pub(super) struct Port {
    port: verbs::Port,
    outgoing: Mutex<Buffer>,
    incoming: Mutex<Buffer>,
}

/// Every port that may lead to another node. What is in the way of all of them goes into `host`.
/// Unless RDMA `is_asked_for`, a port for storage does not stand in for a faster fabric without it.
pub(super) fn open_all(host: &mut Host, is_asked_for: bool) -> Vec<(messages::Port, Way)> {
    let short = |error: &Error| one_line(&error.to_string(), TEXT_LIMIT);
    let topology = live::discover(Path::new("/")).unwrap_or_default();
    let fabric = topology.job_network(|_, _| true).fabric();
    if !is_asked_for && matches!(fabric, Some(Fabric::Slingshot | Fabric::OtherRdma)) {
        host.no_rdma = Some("the nodes' fastest network has no reliable connections".to_owned());
        return Vec::new();
    }
    let is_bridge = |name: &str| {
        topology.adapters().iter().any(|it| it.name == name && it.kind == AdapterKind::Management)
    };
    let names = verbs::adapters().inspect_err(|error| host.no_rdma = Some(short(error)));
    let mut found = Vec::new();
    for name in names.unwrap_or_default().iter().filter(|name| !is_bridge(name)) {
        let ports = Adapter::open(name).and_then(|adapter| adapter.ports());
        for port in ports.inspect_err(|error| host.no_rdma = Some(short(error))).unwrap_or_default()
        {
            let (way, trouble) = match port.is_up.then(|| Port::new(&port)) {
                None if port.has_link => {
                    (Way::Unusable, Some("waits for a subnet manager".to_owned()))
                }
                None => (Way::Unusable, Some("is down".to_owned())),
                Some(Ok(open)) => (Way::Rdma(Box::new(open)), None),
                Some(Err(error)) => {
                    let known = if matches!(error, Error::Memlock(_)) {
                        &mut host.memlock
                    } else {
                        &mut host.no_rdma
                    };
                    *known = Some(short(&error));
                    (Way::Unusable, Some(format!("cannot be used: {}", short(&error))))
                }
            };
            let gbits: Option<f64> = first_word(&port, &format!("ports/{}/rate", port.number));
            let medium = if port.is_ethernet { Medium::Roce } else { Medium::Infiniband };
            let mbits = gbits.map(|gbits| (gbits * 1e3) as u32);
            let downs: Option<u64> =
                first_word(&port, &format!("ports/{}/counters/link_downed", port.number));
            let link = match (port.has_link, downs) {
                (true, _) => Link::Present,
                (false, Some(1..)) => Link::Lost,
                (false, _) => Link::Never,
            };
            found.push((messages::Port { name: port.name(), medium, mbits, trouble, link }, way));
        }
    }
    host.memlock.take_if(|_| found.iter().any(|(port, _)| port.trouble.is_none()));
    found
}

/// That of one of the adapter's files in sysfs.
fn first_word<T: std::str::FromStr>(port: &verbs::Port, file: &str) -> Option<T> {
    let text =
        fs::read_to_string(format!("/sys/class/infiniband/{}/{file}", port.adapter.name)).ok()?;
    text.split_whitespace().next()?.parse().ok()
}

fn in_use() -> io::Error {
    io::Error::other("an earlier transfer still has the buffer")
}

impl Port {
    fn new(port: &verbs::Port) -> Result<Self, Error> {
        Channel::new(port, QUEUE_PAIRS)?;
        let buffer = || {
            let allocate = || HostBuffer::new(BUFFER_BYTES);
            let near = first_word(port, "device/numa_node")
                .map(|node| host::with_memory_on(node, allocate).0);
            let words = SharedBuffer::new(
                near.unwrap_or_else(allocate).map_err(|error| Error::Failed(error.to_string()))?,
            );
            Ok(Mutex::new(Buffer { region: port.adapter.register(words.clone().into())?, words }))
        };
        Ok(Self { port: port.clone(), outgoing: buffer()?, incoming: buffer()? })
    }

    pub(super) fn receive(&self, peer: &mut Peer, duration: Duration) -> io::Result<Sample> {
        let buffer = self.incoming.lock().unwrap_or_else(PoisonError::into_inner);
        let key = RandomState::new().hash_one(());
        let mut channel = Channel::new(&self.port, QUEUE_PAIRS).map_err(io::Error::other)?;
        let target = channel.offer(&buffer.region).map_err(io::Error::other)?;
        peer.say(&(channel.endpoint(), target, key))?;
        let sender = peer.hear::<Result<Endpoint, String>>()?.map_err(io::Error::other)?;
        channel.connect(&sender).map_err(io::Error::other)?;
        peer.say(&())?;
        peer.stream().set_read_timeout(Some(2 * duration + 2 * PATIENCE))?;
        let (gbps, bytes) = peer.hear::<Result<(f64, u64), String>>()?.map_err(io::Error::other)?;
        drop(channel);
        let words = buffer.words.lock().ok_or_else(in_use)?;
        let written = &words[..(bytes.min(BUFFER_BYTES) / 4) as usize];
        let mismatch = host::execute(&[written], &mut [], Pattern::new(key), 0);
        Ok(mismatch.map_or(Sample::Rate(gbps), |mismatch| Sample::Corrupt(mismatch.to_string())))
    }

    pub(super) fn send(&self, peer: &mut Peer, duration: Duration) -> io::Result<()> {
        let (receiver, target, key): (Endpoint, Target, u64) = peer.hear()?;
        let buffer = self.outgoing.lock().unwrap_or_else(PoisonError::into_inner);
        host::execute(
            &[],
            &mut [&mut buffer.words.lock().ok_or_else(in_use)?],
            Pattern::new(key),
            0,
        );
        let connect = |mut channel: Channel| channel.connect(&receiver).map(|()| channel);
        let channel = Channel::new(&self.port, QUEUE_PAIRS).and_then(connect);
        peer.say(&channel.as_ref().map(Channel::endpoint).map_err(Error::to_string))?;
        let mut channel = channel.map_err(io::Error::other)?;
        peer.hear::<()>()?;
        peer.say(
            &write_for(duration, &mut channel, &buffer.region, target)
                .map_err(|error| error.to_string()),
        )
    }
}

/// Writes in bursts that grow to an eighth of the time. Gives the rate after the first quarter of
/// that, and the bytes of the last burst.
fn write_for(
    duration: Duration,
    channel: &mut Channel,
    from: &Region,
    to: Target,
) -> Result<(f64, u64), Error> {
    let (start, mut burst) = (Instant::now(), FIRST_BURST);
    let (mut counted, mut time) = (0, Duration::ZERO);
    loop {
        let began = Instant::now();
        channel.write(
            (from, 0..burst.min(BUFFER_BYTES)),
            to,
            burst.div_ceil(BUFFER_BYTES),
            PATIENCE,
        )?;
        let took = began.elapsed();
        if began - start >= duration / 4 {
            (counted, time) = (counted + burst, time + took);
        }
        if counted > 0 && start.elapsed() >= duration {
            return Ok((counted as f64 / time.as_secs_f64() / 1e9, burst));
        }
        burst *= if took < duration / 16 { 2 } else { 1 };
    }
}
