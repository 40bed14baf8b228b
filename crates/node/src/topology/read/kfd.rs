//! The topology tree of KFD, AMD's compute driver.

use std::io;

use nom::Parser;
use nom::bytes::complete::take_till1;
use nom::character::complete::{space1, u64 as number};
use nom::combinator::all_consuming;
use nom::sequence::separated_pair;

use crate::sys::tree::Entry;
use crate::topology::facts::{Claim, Facts, GpuFacts, pairs};
use crate::topology::{Error, LinkKind, PciAddress, Vendor, limits};

const XGMI: u64 = 11;
/// The weights that the driver gives: within a package, to one XGMI hop, and between the
/// partitions of two packages.
const PACKAGE_WEIGHT: u64 = 13;
const HOP_WEIGHT: u64 = 15;
const PARTITION_WEIGHT: u64 = 41;

/// What an XGMI link's weight and rates say, as KFD and the SMI tools give them. Any may be unknown.
pub(super) fn xgmi(weight: Option<u64>, mbps: Option<(u64, u64)>) -> Claim {
    match (weight, mbps) {
        (Some(PACKAGE_WEIGHT), _) => Claim::of(LinkKind::Package),
        (_, Some((least, most))) if most > 0 => Claim::xgmi_between(least, most),
        (Some(weight), _) if weight > HOP_WEIGHT && weight != PARTITION_WEIGHT => Claim::ROUTED,
        (Some(_), Some(_)) | (Some(PARTITION_WEIGHT), None) => Claim::wired(LinkKind::Xgmi, None),
        (None, Some(_)) => Claim::ROUTED,
        (_, None) => Claim::of(LinkKind::Xgmi),
    }
}

/// A `properties` file: lines of a key and a number.
struct Properties {
    path: String,
    text: String,
}

impl Properties {
    /// `None` if a device cgroup hides it. In a copy made from inside one, the file is empty.
    fn read(directory: &Entry<'_>) -> Result<Option<Self>, Error> {
        let file = directory.join("properties");
        match file.read() {
            Ok(text) => Ok((!text.trim().is_empty()).then_some(Self { path: file.path, text })),
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Ok(None),
            Err(error) => Err(Error::unreadable(file.path, &error)),
        }
    }

    /// The values of these keys, of which the first `required` must be there. Others default to 0.
    fn values<const N: usize>(&self, keys: [&str; N], required: usize) -> Result<[u64; N], Error> {
        let mut values = [None; N];
        for line in self.text.lines().map(str::trim) {
            // Keys come and go with the kernel's version, so the unknown ones may hold anything.
            let key = line.split_ascii_whitespace().next().unwrap_or_default();
            let Some(at) = keys.iter().position(|wanted| *wanted == key) else { continue };
            let mut property =
                all_consuming(separated_pair(take_till1(char::is_whitespace), space1, number));
            let (_, (_, value)) = property.parse(line).map_err(|_: nom::Err<()>| {
                Error::at(&self.text, line, format!("expected a number after {key}"))
                    .within(&self.path)
            })?;
            values[at] = Some(value);
        }
        match values[..required].iter().position(Option::is_none) {
            Some(at) => Err(Error::new(format_args!("{} is missing", keys[at])).within(&self.path)),
            None => Ok(values.map(Option::unwrap_or_default)),
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
struct KfdLink {
    to: u64,
    /// Whether it is an XGMI link proper. A derived one only borrows that type.
    xgmi: bool,
    weight: u64,
    mbps: (u64, u64),
}

impl KfdLink {
    /// `None` if it is hidden.
    fn read(entry: &Entry<'_>, direct: bool) -> Result<Option<Self>, Error> {
        let Some(properties) = Properties::read(entry)? else { return Ok(None) };
        let keys = ["node_to", "type", "weight", "min_bandwidth", "max_bandwidth"];
        let [to, kind, weight, least, most] = properties.values(keys, 2)?;
        Ok(Some(Self { to, xgmi: kind == XGMI && direct, weight, mbps: (least, most) }))
    }

    /// Whether the driver gives such a link to each partition of a package alike.
    fn may_join_partitions(&self) -> bool {
        !self.xgmi || matches!(self.weight, PACKAGE_WEIGHT | PARTITION_WEIGHT)
    }
}

/// The links in one of a node's directories.
///
/// Those to one package's partitions follow one another. If the first and the last are alike, the
/// ones between are not read. `partitions_after` counts the partitions behind a KFD node.
fn links(
    node: &Entry<'_>,
    directory: &str,
    partitions_after: impl Fn(u64) -> usize,
) -> Result<Vec<KfdLink>, Error> {
    let entries = node.join(directory).numbered("");
    if entries.len() > limits::KFD_LINKS {
        return Err(Error::too_many("links", limits::KFD_LINKS).within(&node.path));
    }
    let direct = directory == "io_links";
    let (mut links, mut rest) = (Vec::new(), &entries[..]);
    while let [(_, entry), later @ ..] = rest {
        rest = later;
        let Some(link) = KfdLink::read(entry, direct)? else { continue };
        links.push(link);
        let more = partitions_after(link.to);
        if more < 2 || more > rest.len() || !link.may_join_partitions() {
            continue;
        }
        let to_later = |step: usize| KfdLink { to: link.to + step as u64, ..link };
        if KfdLink::read(&rest[more - 1].1, direct)? == Some(to_later(more)) {
            links.extend((1..=more).map(to_later));
            rest = &rest[more..];
        }
    }
    Ok(links)
}

/// `None` for a node that is only a CPU.
fn gpu(properties: &Properties) -> Result<Option<GpuFacts>, Error> {
    let keys = [
        "simd_count",
        "device_id",
        "location_id",
        "domain",
        "drm_render_minor",
        "unique_id",
        "gfx_target_version",
    ];
    let [simds, device_id, location, domain, minor, unique_id, target] =
        properties.values(keys, 1)?;
    if simds == 0 {
        return Ok(None);
    }
    let mut facts = GpuFacts::of_product(Vendor::Amd, device_id as u32);
    let [.., bus, slot] = location.to_be_bytes();
    let address = PciAddress { domain: domain as u32, bus, device: slot >> 3, function: slot & 7 };
    facts.gpu.pci = (location != 0 || domain != 0).then_some(address);
    facts.gpu.device = (minor != 0).then(|| Vendor::Amd.info().driver.device_file(minor));
    facts.gpu.uuid = (unique_id != 0).then(|| format!("GPU-{unique_id:016x}"));
    if target != 0 {
        facts.gpu.arch =
            Some(format!("gfx{}{:x}{:x}", target / 10000, target / 100 % 100, target % 100));
    }
    Ok(Some(facts))
}

/// Reads the tree in `topology`, the directory that holds `nodes`.
pub(in crate::topology) fn read(topology: &Entry<'_>) -> Result<Facts, Error> {
    // The driver rebuilds the tree when a GPU changes its partitions.
    let generation = || topology.value::<u64>("generation_id");
    for _ in 0..3 {
        let before = generation();
        let facts = scan(topology);
        if generation() == before {
            return facts;
        }
    }
    Err(Error::new("the KFD tree keeps changing while it is read"))
}

fn scan(topology: &Entry<'_>) -> Result<Facts, Error> {
    let (mut cpu_nodes, mut gpu_nodes, mut gpus) = (Vec::new(), Vec::new(), Vec::new());
    let nodes = topology.join("nodes").numbered("");
    if let Some(pair) = nodes.windows(2).find(|pair| pair[1].0 - pair[0].0 > 1) {
        let missing = pair[0].0 + 1;
        return Err(Error::new(format_args!(
            "KFD node {missing} is missing, so the GPUs cannot be numbered"
        )));
    }
    for (id, node) in nodes {
        let found = match Properties::read(&node)? {
            Some(properties) => gpu(&properties)?,
            // Only GPUs are ever hidden.
            None => Some(GpuFacts::hidden(Vendor::Amd)),
        };
        match found {
            Some(gpu) => {
                gpus.push(gpu);
                gpu_nodes.push((u64::from(id), node));
                Facts::check_count(gpus.len())?;
            }
            None => cpu_nodes.push(id),
        }
    }
    let mut facts = Facts::new(gpus)?;
    for id in cpu_nodes {
        facts.numa_node(id)?;
    }
    for gpu in 0..gpu_nodes.len() {
        if !facts.gpus[gpu].gpu.hidden && !follow_first_partition(&mut facts, &gpu_nodes, gpu)? {
            connect(&mut facts, &gpu_nodes, gpu)?;
        }
    }
    facts.speak_for_hidden();
    join_partitions(&mut facts);
    facts.drop_shared_uuids();
    Ok(facts)
}

/// A GPU's id in KFD, and its directory.
type GpuNode<'a> = (u64, Entry<'a>);

/// Whether two GPUs are functions of one PCI device, as KFD shows partitions.
fn share_slot(facts: &Facts, a: usize, b: usize) -> bool {
    let slot = |gpu: usize| Some(PciAddress { function: 0, ..facts.gpus.get(gpu)?.gpu.pci? });
    slot(a).is_some() && slot(a) == slot(b)
}

/// Gives a GPU the links of its package's first partition, if it is a later one. A node of 64
/// partitions has 4,000 files of links, and the driver derives them all from the packages' links.
fn follow_first_partition(
    facts: &mut Facts,
    nodes: &[GpuNode<'_>],
    gpu: usize,
) -> Result<bool, Error> {
    let within = Some(Claim::of(LinkKind::Package));
    let is_first =
        |first: &usize| facts.claim(*first, gpu) == within && share_slot(facts, *first, gpu);
    let Some(first) = (0..gpu).find(is_first) else { return Ok(false) };
    let host = nodes[gpu].1.join("io_links/0");
    // Its NUMA node is its own. Whatever is odd about that link is left to the full reading.
    let Ok(Some(host)) = KfdLink::read(&host, true) else { return Ok(false) };
    if nodes.binary_search_by_key(&host.to, |(id, _)| *id).is_ok() {
        return Ok(false);
    }
    attach(&mut facts.gpus[gpu], &host);
    for peer in (0..nodes.len()).filter(|peer| *peer != gpu) {
        facts.set(gpu, peer, if peer == first { within } else { facts.claim(first, peer) });
    }
    Ok(true)
}

/// Reads a GPU's links to its host and to the other GPUs.
fn connect(facts: &mut Facts, nodes: &[GpuNode<'_>], from: usize) -> Result<(), Error> {
    let position = |id: u64| nodes.binary_search_by_key(&id, |(id, _)| *id).ok();
    let partitions_after = |id| match position(id) {
        Some(gpu) => (gpu + 1..).take_while(|next| share_slot(facts, gpu, *next)).count(),
        None => 0,
    };
    let mut direct = links(&nodes[from].1, "io_links", partitions_after)?;
    let derived = links(&nodes[from].1, "p2p_links", partitions_after)?;
    // The first link goes to the host. It holds a NUMA id, which may equal a GPU's node id.
    let is_peer = |first: &KfdLink| {
        let alone = direct.iter().filter(|link| link.to == first.to).count() == 1;
        first.xgmi && alone && position(first.to).is_some_and(|to| to != from)
    };
    if direct.first().is_some_and(|first| !is_peer(first)) {
        attach(&mut facts.gpus[from], &direct.remove(0));
    }
    for link in derived.into_iter().chain(direct) {
        let Some(to) = position(link.to).filter(|to| *to != from) else { continue };
        let claim = if link.xgmi {
            xgmi(Some(link.weight), Some(link.mbps))
        } else {
            Claim::of(LinkKind::Pcie)
        };
        facts.set(from, to, Some(claim));
    }
    Ok(())
}

fn attach(facts: &mut GpuFacts, host: &KfdLink) {
    facts.gpu.numa = u32::try_from(host.to).ok();
    let gbps = (host.mbps.1 > 0).then_some(host.mbps.1 as f64 / 1000.0);
    if host.xgmi {
        facts.gpu.host_gbps = facts.gpu.host_gbps.or(gbps);
    } else {
        facts.slot_gbps = gbps;
    }
}

/// Gives partitions their package's address. The driver puts their number where the PCI function
/// belongs; but a virtual machine may have whole GPUs there, which their link gives away.
pub(super) fn join_partitions(facts: &mut Facts) {
    for (a, b) in pairs(facts.gpus.len()) {
        let (Some(x), Some(y)) = (facts.gpus[a].gpu.pci, facts.gpus[b].gpu.pci) else { continue };
        let package = PciAddress { function: 0, ..x };
        let apart = facts.claim(a, b).is_some_and(|claim| claim.kind != LinkKind::Package);
        if package == (PciAddress { function: 0, ..y }) && !apart {
            (facts.gpus[a].gpu.pci, facts.gpus[b].gpu.pci) = (Some(package), Some(package));
        }
    }
}
