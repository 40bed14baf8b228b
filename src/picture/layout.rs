//! Where things go: two rows of NUMA nodes that face each other across a band of links.

use topobind_node::idset::IdSet;
use topobind_node::topology::Topology;

use super::svg::Area;
use super::words::Package;

pub(super) const MARGIN: f64 = 20.0;
/// The room around a package, and between NUMA nodes.
pub(super) const GAP: f64 = 12.0;
/// The height of a NUMA node's name, list of CPUs and bar.
pub(super) const HOST_HEIGHT: f64 = 48.0;
/// The height of a package's address.
const LABEL_HEIGHT: f64 = 20.0;
const TITLE_HEIGHT: f64 = 60.0;
const LEAST_WIDTH: f64 = 520.0;
const LEAST_HOST_WIDTH: f64 = 220.0;
/// The width and height of a whole GPU, and of a partition.
const WHOLE: (f64, f64) = (100.0, 46.0);
const PARTITION: (f64, f64) = (34.0, 34.0);
const PARTITIONS_ACROSS: usize = 4;
/// NUMA nodes that have no GPU are drawn only on a machine with no more than this many.
const MOST_HOSTS: usize = 16;

/// A NUMA node, or the place for GPUs whose node is unknown.
pub(super) struct Host {
    pub id: Option<u32>,
    pub cpus: IdSet,
    pub area: Area,
    pub on_top: bool,
}

pub(super) struct Card<'a> {
    pub package: Package<'a>,
    /// Its GPUs, without the label.
    pub area: Area,
    pub on_top: bool,
}

pub(super) struct Layout<'a> {
    pub hosts: Vec<Host>,
    pub cards: Vec<Card<'a>>,
    /// The space between the rows.
    pub band: Area,
    pub width: f64,
    /// Where the second row ends.
    pub bottom: f64,
}

type Group<'a> = (Option<u32>, Vec<Package<'a>>);

impl Card<'_> {
    /// The area of its `at`-th GPU.
    pub(super) fn cell(&self, at: usize) -> Area {
        let (across, down) = grid(&self.package);
        let height = self.area.height / down as f64;
        let y = self.area.y + height * (at / across) as f64;
        Area { y, height, ..self.area.slice(at % across, at % across + 1, across) }
    }
}

fn grid(package: &Package<'_>) -> (usize, usize) {
    let count = package.gpus.len();
    (count.min(PARTITIONS_ACROSS), count.div_ceil(PARTITIONS_ACROSS))
}

fn size(package: &Package<'_>) -> (f64, f64) {
    let (across, down) = grid(package);
    ((across as f64 * PARTITION.0).max(WHOLE.0), (down as f64 * PARTITION.1).max(WHOLE.1))
}

fn cards_width(packages: &[Package<'_>]) -> f64 {
    packages.iter().map(|package| size(package).0 + GAP).sum::<f64>() + GAP
}

fn host_width((_, packages): &Group<'_>) -> f64 {
    cards_width(packages).max(LEAST_HOST_WIDTH)
}

fn row_width(row: &[Group<'_>]) -> f64 {
    row.iter().map(|group| host_width(group) + GAP).sum::<f64>() - GAP
}

/// The packages by NUMA node, in two rows that are as even as can be.
fn rows(node: &Topology) -> [Vec<Group<'_>>; 2] {
    let with_cpus = node.numa().iter().filter(|numa| !numa.cpus.is_empty());
    let mut groups: Vec<Group<'_>> = with_cpus.map(|numa| (Some(numa.id), Vec::new())).collect();
    if groups.len() > MOST_HOSTS {
        groups.clear();
    }
    for package in Package::all(node) {
        match groups.iter_mut().find(|(id, _)| *id == package.gpus[0].numa) {
            Some((_, packages)) => packages.push(package),
            None => groups.push((package.gpus[0].numa, vec![package])),
        }
    }
    groups.sort_by_key(|(id, _)| (id.is_none(), *id));
    if let [(id, packages)] = groups.as_mut_slice()
        && packages.len() > 4
    {
        let second = (*id, packages.split_off(packages.len().div_ceil(2)));
        groups.push(second);
    }
    let wider = |cut: &usize| row_width(&groups[..*cut]).max(row_width(&groups[*cut..])) as u64;
    let second = groups.split_off((1..=groups.len()).rev().min_by_key(wider).unwrap_or(0));
    [groups, second]
}

impl<'a> Layout<'a> {
    /// `band` is the height to leave for links.
    pub(super) fn new(node: &'a Topology, band: f64) -> Self {
        let [top, bottom] = rows(node);
        let width = (row_width(&top).max(row_width(&bottom)) + 2.0 * MARGIN).max(LEAST_WIDTH);
        let band = Area { x: MARGIN, y: 0.0, width: width - 2.0 * MARGIN, height: band };
        let mut layout = Self { hosts: Vec::new(), cards: Vec::new(), band, width, bottom: 0.0 };
        layout.band.y = layout.place(node, top, TITLE_HEIGHT, true);
        layout.bottom = layout.place(node, bottom, layout.band.y + band.height, false);
        layout
    }

    /// Places a row, centred, with its cards towards the band. Gives the row's lower edge.
    fn place(&mut self, node: &Topology, row: Vec<Group<'a>>, y: f64, on_top: bool) -> f64 {
        if row.is_empty() {
            return y;
        }
        let packages = row.iter().flat_map(|(_, packages)| packages);
        let tallest = packages.map(|package| size(package).1).fold(WHOLE.1, f64::max);
        let height = HOST_HEIGHT + LABEL_HEIGHT + tallest + GAP;
        let mut x = (self.width - row_width(&row)) / 2.0;
        for group in row {
            let area = Area { x, y, width: host_width(&group), height };
            let (id, packages) = group;
            let numa = node.numa().iter().find(|numa| Some(numa.id) == id);
            let cpus = numa.map(|numa| numa.cpus.clone()).unwrap_or_default();
            self.hosts.push(Host { id, cpus, area, on_top });

            let mut card_x = area.middle() - cards_width(&packages) / 2.0 + GAP;
            for package in packages {
                let (width, tall) = size(&package);
                let card_y = if on_top { y + height - GAP - tall } else { y + GAP };
                self.cards.push(Card {
                    package,
                    area: Area { x: card_x, y: card_y, width, height: tall },
                    on_top,
                });
                card_x += width + GAP;
            }
            x += area.width + GAP;
        }
        y + height
    }
}
