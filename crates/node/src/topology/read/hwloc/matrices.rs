//! hwloc's distance matrices for XGMI and NVLink.

use super::Found;
use crate::topology::facts::{Claim, Facts, pairs};
use crate::topology::read::xml::Element;
use crate::topology::{Error, LinkKind, limits, link_rates};

/// What hwloc's ROCm SMI back end gives every XGMI pair, whatever its links.
const MADE_UP_MBPS: u64 = 100_000;

struct Matrix<'a> {
    /// Each row's object: its type, where the matrix mixes types, and the GPU that it is.
    rows: Vec<(&'a str, Option<usize>)>,
    values: Vec<u64>,
}

impl<'a> Matrix<'a> {
    fn find(topology: Element<'a>, name: &str, gpus: &[Found<'_>]) -> Result<Option<Self>, Error> {
        let mut all = topology.all("distances2").chain(topology.all("distances2hetero"));
        let Some(element) = all.find(|element| element.get("name") == name) else {
            return Ok(None);
        };
        let words =
            |child| element.all(child).flat_map(|child| child.content().split_ascii_whitespace());
        let mut rows = Vec::new();
        for word in words("indexes") {
            element.room(rows.len(), "rows in a matrix", limits::COLUMNS)?;
            let (kind, id) = word.split_once(':').unwrap_or(("", word));
            rows.push((kind, gpus.iter().position(|gpu| gpu.ids.contains(&id))));
        }
        let cells = rows.len() * rows.len();
        let values: Result<Vec<u64>, _> =
            words("u64values").take(cells + 1).map(str::parse).collect();
        match values {
            Ok(values) if values.len() == cells => Ok(Some(Self { rows, values })),
            _ => Err(element.error(format!("expected {cells} numbers in the matrix {name}"))),
        }
    }

    /// Each cell in a GPU's row: that GPU, the column's type and GPU, and the value.
    fn cells(&self) -> impl Iterator<Item = (usize, &'a str, Option<usize>, u64)> {
        let rows = self.rows.iter().zip(self.values.chunks(self.rows.len().max(1)));
        rows.filter_map(|((_, gpu), values)| Some(((*gpu)?, values))).flat_map(|(from, values)| {
            let cells = self
                .rows
                .iter()
                .zip(values)
                .map(move |((kind, to), value)| (from, *kind, *to, *value));
            cells.filter(|(from, _, to, _)| Some(*from) != *to)
        })
    }

    /// The cells between two GPUs that are not zero.
    fn links(&self) -> impl Iterator<Item = (usize, usize, u64)> {
        let between_gpus = self.cells().filter_map(|(from, _, to, value)| Some((from, to?, value)));
        between_gpus.filter(|(_, _, value)| *value > 0)
    }
}

pub(super) fn connect(
    facts: &mut Facts,
    topology: Element<'_>,
    gpus: &[Found<'_>],
) -> Result<(), Error> {
    let nvlink = Matrix::find(topology, "NVLinkBandwidth", gpus)?;
    if let Some(matrix) = &nvlink {
        connect_nvlink(facts, matrix);
    }
    let xgmi = Matrix::find(topology, "XGMIBandwidth", gpus)?;
    if let Some(matrix) = &xgmi {
        connect_xgmi(facts, matrix, Matrix::find(topology, "XGMIHops", gpus)?.as_ref());
    }
    for (a, b) in pairs(gpus.len()) {
        let has_matrix = match gpus[a].facts.gpu.vendor.info().link {
            LinkKind::Xgmi => xgmi.is_some(),
            _ => nvlink.is_some(),
        };
        if !gpus[a].hive.is_empty() && gpus[a].hive == gpus[b].hive {
            facts.default_to(a, b, Claim::of(LinkKind::Xgmi));
        } else if has_matrix {
            facts.default_to(a, b, Claim::of(LinkKind::Pcie));
        }
    }
    Ok(())
}

/// Direct links of this total rate, and as many as that takes on this model.
fn wires(facts: &Facts, gpu: usize, kind: LinkKind, mbps: u64) -> Claim {
    let links = (mbps as f64 / 1000.0 / link_rates::link_gbps(kind, &facts.gpus[gpu].gpu)).round();
    let width = (1.0..=f64::from(limits::LINK_WIDTH)).contains(&links).then_some(links as u32);
    Claim::wired(kind, width).at_mbps(mbps)
}

fn connect_nvlink(facts: &mut Facts, matrix: &Matrix<'_>) {
    let (mut to_switches, mut to_cpus) =
        (vec![0u64; facts.gpus.len()], vec![0u64; facts.gpus.len()]);
    for (from, kind, _, mbps) in matrix.cells().filter(|(_, _, to, _)| to.is_none()) {
        match kind {
            "PCIDev" => to_switches[from] = to_switches[from].saturating_add(mbps),
            "Package" => to_cpus[from] = to_cpus[from].max(mbps),
            _ => {}
        }
    }
    let uplink = |(gpu, mbps): (usize, &u64)| {
        (*mbps > 0).then(|| wires(facts, gpu, LinkKind::Nvswitch, *mbps))
    };
    let uplinks: Vec<Option<Claim>> = to_switches.iter().enumerate().map(uplink).collect();
    facts.join_by_switches(&uplinks);
    for (from, to, mbps) in matrix.links() {
        facts.set(from, to, Some(wires(facts, from, LinkKind::Nvlink, mbps)));
    }
    for (gpu, mbps) in facts.gpus.iter_mut().zip(to_cpus).filter(|(_, mbps)| *mbps > 0) {
        gpu.gpu.host_gbps = Some(mbps as f64 / 1000.0);
    }
}

fn connect_xgmi(facts: &mut Facts, matrix: &Matrix<'_>, hops: Option<&Matrix<'_>>) {
    let made_up = matrix.links().all(|(_, _, mbps)| mbps == MADE_UP_MBPS);
    for (from, to, mbps) in matrix.links() {
        let (x, y) = (facts.gpus[from].gpu.pci, facts.gpus[to].gpu.pci);
        let claim = match made_up {
            _ if x.is_some() && x == y => Claim::of(LinkKind::Package),
            true => Claim::of(LinkKind::Xgmi),
            false => wires(facts, from, LinkKind::Xgmi, mbps),
        };
        facts.set(from, to, Some(claim));
    }
    if !made_up {
        for (from, to, _) in
            hops.iter().flat_map(|hops| hops.links()).filter(|(_, _, hops)| *hops > 1)
        {
            facts.set(from, to, Some(Claim::ROUTED));
        }
        facts.route_within_hives();
    }
}
