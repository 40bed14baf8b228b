//! The JSON snapshot: topobind's own format, which holds all of a node.

mod adapters;

use std::fmt;
use std::marker::PhantomData;
use std::path::PathBuf;

use serde::de::{self, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use self::adapters::AdapterEntry;
use crate::idset::IdSet;
use crate::syntax::quoted;
use crate::topology::facts::{Claim, Facts, GpuFacts, pairs};
use crate::topology::{Error, Gpu, GpuIndex, Link, LinkKind, PciAddress, Topology, Vendor, limits};

const VERSION: u32 = 1;
const MOST_LINKS: usize = limits::GPUS * limits::GPUS;
const MOST_NOTES: usize = 256;

#[derive(Serialize, Deserialize)]
#[serde(expecting = "a snapshot")]
struct Snapshot {
    #[serde(deserialize_with = "known_version")]
    version: u32,
    #[serde(default, deserialize_with = "at_most::<_, _, { limits::NUMA_NODES }>")]
    numa: Vec<NumaEntry>,
    #[serde(default, deserialize_with = "at_most::<_, _, { limits::CORES }>")]
    #[serde(skip_serializing_if = "Vec::is_empty")]
    cores: Vec<IdSet>,
    #[serde(default, deserialize_with = "at_most::<_, _, { limits::CORES }>")]
    #[serde(skip_serializing_if = "Vec::is_empty")]
    l3: Vec<IdSet>,
    #[serde(default, skip_serializing_if = "IdSet::is_empty")]
    slow_cpus: IdSet,
    #[serde(deserialize_with = "at_most::<_, _, { limits::GPUS }>")]
    gpus: Vec<GpuEntry>,
    #[serde(default, deserialize_with = "at_most::<_, _, { limits::NICS }>")]
    #[serde(skip_serializing_if = "Vec::is_empty")]
    adapters: Vec<AdapterEntry>,
    #[serde(default, deserialize_with = "at_most::<_, _, MOST_LINKS>")]
    links: Vec<LinkEntry>,
    #[serde(default, deserialize_with = "at_most::<_, _, MOST_LINKS>")]
    #[serde(skip_serializing)]
    runs: Vec<Run>,
    #[serde(default, deserialize_with = "at_most::<_, _, MOST_NOTES>")]
    #[serde(skip_serializing_if = "Vec::is_empty")]
    notes: Vec<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(expecting = "a NUMA node")]
struct NumaEntry {
    id: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    cpus: Option<IdSet>,
    #[serde(skip_serializing_if = "Option::is_none")]
    socket: Option<u32>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    memory_only: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    memoryless: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    nearest_memory: Option<u32>,
}

#[derive(Serialize, Deserialize)]
#[serde(expecting = "a GPU")]
struct GpuEntry {
    index: usize,
    vendor: Vendor,
    #[serde(skip_serializing_if = "Option::is_none")]
    pci: Option<PciAddress>,
    #[serde(skip_serializing_if = "Option::is_none")]
    numa: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    cpus: Option<IdSet>,
    #[serde(skip_serializing_if = "Option::is_none")]
    device: Option<PathBuf>,
    #[serde(skip_serializing_if = "Option::is_none")]
    uuid: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    model: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    arch: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    nic: Option<String>,
    #[serde(default, deserialize_with = "rate", skip_serializing_if = "Option::is_none")]
    host_gbps: Option<f64>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    hidden: bool,
}

/// So many pairs in a row, in the order 0-1, 0-2 and so on, have this kind, directness, rate and
/// width. Earlier releases stored the links so.
#[derive(Deserialize)]
#[serde(expecting = "a run of links")]
struct Run(usize, LinkKind, bool, #[serde(deserialize_with = "rate")] Option<f64>, Option<u32>);

#[derive(Serialize, Deserialize)]
#[serde(expecting = "a link")]
struct LinkEntry {
    a: usize,
    b: usize,
    kind: Option<LinkKind>,
    direct: Option<bool>,
    #[serde(default, deserialize_with = "rate")]
    gbps: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    width: Option<u32>,
}

fn known_version<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u32, D::Error> {
    match u32::deserialize(deserializer)? {
        VERSION => Ok(VERSION),
        other => Err(de::Error::custom(format_args!(
            "this is a snapshot of version {other}, and only {VERSION} is known"
        ))),
    }
}

fn rate<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<f64>, D::Error> {
    let (least, most) = (limits::LEAST_GBPS, limits::MOST_GBPS);
    match Option::<f64>::deserialize(deserializer)? {
        Some(gbps) if !(least..=most).contains(&gbps) => Err(de::Error::custom(format_args!(
            "a bandwidth is from {least} to {most} GB/s; leave it out if it is unknown"
        ))),
        gbps => Ok(gbps),
    }
}

/// A list that is refused as soon as it is too long, before it takes much memory.
fn at_most<'de, D: Deserializer<'de>, T: Deserialize<'de>, const MOST: usize>(
    deserializer: D,
) -> Result<Vec<T>, D::Error> {
    struct List<T>(usize, PhantomData<T>);

    impl<'de, T: Deserialize<'de>> Visitor<'de> for List<T> {
        type Value = Vec<T>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("a list")
        }

        fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Vec<T>, A::Error> {
            let mut list = Vec::new();
            while let Some(item) = items.next_element()? {
                if list.len() == self.0 {
                    return Err(de::Error::custom(Error::too_many("entries in this list", self.0)));
                }
                list.push(item);
            }
            Ok(list)
        }
    }

    deserializer.deserialize_seq(List(MOST, PhantomData))
}

impl GpuEntry {
    fn of(gpu: Gpu) -> Self {
        let Gpu {
            index,
            vendor,
            pci,
            numa,
            cpus,
            device,
            uuid,
            model,
            arch,
            nic,
            host_gbps,
            hidden,
        } = gpu;
        let cpus = Some(cpus).filter(|cpus| !cpus.is_empty());
        Self {
            index: index.0,
            vendor,
            pci,
            numa,
            cpus,
            device,
            uuid,
            model,
            arch,
            nic,
            host_gbps,
            hidden,
        }
    }

    fn into_facts(self) -> GpuFacts {
        let Self {
            index,
            vendor,
            pci,
            numa,
            cpus,
            device,
            uuid,
            model,
            arch,
            nic,
            host_gbps,
            hidden,
        } = self;
        let (index, cpus) = (GpuIndex(index), cpus.unwrap_or_default());
        let gpu = Gpu {
            index,
            vendor,
            pci,
            numa,
            cpus,
            device,
            uuid,
            model,
            arch,
            nic,
            host_gbps,
            hidden,
        };
        GpuFacts { gpu, place: None, slot_gbps: host_gbps }
    }
}

impl LinkEntry {
    fn claim(&self, count: usize) -> Result<Claim, Error> {
        let &Self { a, b, kind, direct, gbps, width } = self;
        let refuse = |why: fmt::Arguments<'_>| Err(Error::new(format_args!("link {a}-{b}: {why}")));
        if a.max(b) >= count {
            return refuse(format_args!("there is no GPU {}", a.max(b)));
        } else if a == b {
            return refuse(format_args!("it joins a GPU to itself"));
        } else if width.is_some_and(|width| !(1..=limits::LINK_WIDTH).contains(&width)) {
            return refuse(format_args!("a width is from 1 to {}", limits::LINK_WIDTH));
        }
        let kind = kind.unwrap_or(LinkKind::Unknown);
        // Whoever writes "xgmi" and no more means a wire.
        let direct = direct.or((kind == LinkKind::Xgmi).then_some(true));
        Ok(Claim { direct, width, gbps, ..Claim::of(kind) })
    }
}

impl Snapshot {
    fn into_facts(mut self) -> Result<Facts, Error> {
        self.gpus.sort_by_key(|gpu| gpu.index);
        if let Some((at, gpu)) = self.gpus.iter().enumerate().find(|(at, gpu)| gpu.index != *at) {
            return Err(Error::new(if gpu.index < at {
                format!("GPU {} is listed twice", gpu.index)
            } else {
                format!("GPU {at} is missing: the indices must run from 0 without a gap")
            }));
        }
        let mut facts = Facts::new(self.gpus.into_iter().map(GpuEntry::into_facts).collect())?;
        for entry in self.numa {
            let known = facts.numa.len();
            let node = facts.numa_node(entry.id)?;
            (node.cpus, node.socket) = (entry.cpus.unwrap_or_default(), entry.socket);
            node.memory_only = entry.memory_only && node.cpus.is_empty();
            node.memoryless = entry.memoryless && !node.memory_only;
            node.nearest_memory = entry.nearest_memory;
            if facts.numa.len() == known {
                return Err(Error::new(format_args!("NUMA node {} is listed twice", entry.id)));
            }
        }
        let count = facts.gpus.len();
        let mut ends = pairs(count);
        for Run(length, kind, direct, gbps, width) in self.runs {
            for _ in 0..length {
                let (a, b) = ends
                    .next()
                    .ok_or_else(|| Error::new("the runs cover more pairs than there are"))?;
                let link = LinkEntry { a, b, kind: Some(kind), direct: Some(direct), gbps, width };
                facts.set_both(a, b, Some(link.claim(count)?));
            }
        }
        for link in &self.links {
            let claim = Some(link.claim(count)?);
            if facts.claim(link.a, link.b).is_some_and(|known| Some(known) != claim) {
                return Err(Error::new(format_args!(
                    "link {}-{} is listed twice, with different values",
                    link.a, link.b
                )));
            }
            facts.set(link.a, link.b, claim);
        }
        // One entry speaks for both directions, unless the other has its own.
        for link in &self.links {
            facts.set(link.b, link.a, facts.claim(link.b, link.a).or(facts.claim(link.a, link.b)));
        }
        for entry in self.adapters {
            let adapter = entry.into_adapter(count)?;
            if facts.adapters.iter().any(|known| known.name == adapter.name) {
                let name = quoted(&adapter.name);
                return Err(Error::new(format_args!("adapter {name} is listed twice")));
            }
            facts.adapters.push(adapter);
        }
        (facts.cores, facts.l3_caches) = (self.cores, self.l3);
        facts.slow_cpus = self.slow_cpus;
        facts.notes = self.notes.iter().map(crate::topology::error::plain).collect();
        Ok(facts)
    }
}

/// Reads the snapshot that starts `json`. That is a slice of `text`, in which faults are placed.
/// Also gives the snapshot's length.
#[cfg(feature = "readers")]
pub(super) fn read(text: &str, json: &str) -> Result<(Facts, usize), Error> {
    let mut values = serde_json::Deserializer::from_str(json).into_iter::<Snapshot>();
    let snapshot = values.next().ok_or_else(|| Error::new("it is empty"))?.map_err(|error| {
        let line = json
            .split_inclusive('\n')
            .nth(error.line().saturating_sub(1))
            .unwrap_or(&json[json.len()..]);
        let offset = super::paste::offset(text, line) + error.column().saturating_sub(1);
        let message = error.to_string();
        let cause = message.rsplit_once(" at line ").map_or(&*message, |(cause, _)| cause);
        let cause = if error.is_eof() { "the snapshot is cut off" } else { cause };
        crate::syntax::SyntaxError::new(text, offset, cause.chars().take(200).collect::<String>())
    })?;
    Ok((snapshot.into_facts()?, values.byte_offset()))
}

impl Serialize for Topology {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let numa = self.numa.iter().map(|node| NumaEntry {
            id: node.id,
            cpus: Some(node.cpus.clone()).filter(|cpus| !cpus.is_empty()),
            socket: node.socket,
            memory_only: node.memory_only,
            memoryless: node.memoryless,
            nearest_memory: node.nearest_memory,
        });
        let links = pairs(self.gpus.len()).map(|(a, b)| {
            let &Link { kind, direct, gbps, width } = self.link(GpuIndex(a), GpuIndex(b));
            LinkEntry { a, b, kind: Some(kind), direct: Some(direct), gbps: Some(gbps), width }
        });
        let snapshot = Snapshot {
            version: VERSION,
            numa: numa.collect(),
            cores: self.cores.clone(),
            l3: self.l3_caches.clone(),
            slow_cpus: self.slow_cpus.clone(),
            adapters: self.adapters.iter().cloned().map(AdapterEntry::of).collect(),
            gpus: self.gpus.iter().cloned().map(GpuEntry::of).collect(),
            links: links.collect(),
            runs: Vec::new(),
            notes: self.notes.clone(),
        };
        snapshot.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Topology {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let facts = Snapshot::deserialize(deserializer)?.into_facts();
        facts.and_then(Facts::resolve).map_err(de::Error::custom)
    }
}
