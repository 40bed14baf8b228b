//! A node as a picture: NUMA nodes, GPUs, links by their width and tasks by their colour.

pub mod grid;
mod layout;
mod svg;
pub mod words;

use layout::{Card, GAP, HOST_HEIGHT, Host, Layout, MARGIN};
use svg::{Area, Font, Svg};
use topobind_node::idset::IdSet;
use topobind_node::topology::{Gpu, Link, LinkKind, Topology};
use words::Package;

use crate::gpu_bind::{Memory, Plan, TaskPlan};

const INK: &str = "#1f2933";
const FAINT_INK: &str = "#5f6b76";
const EDGE: &str = "#b8c2cc";
const WIRE: &str = "#8d99a6";
const UNUSED: &str = "#e4e8ec";
const TITLE: Font = Font { size: 16.0, colour: INK, bold: true };
const NAME: Font = Font { size: 13.0, colour: INK, bold: true };
const SMALL: Font = Font { size: 11.0, colour: INK, bold: false };
const FAINT: Font = Font { size: 11.0, colour: FAINT_INK, bold: false };
/// The most colours in one GPU, tasks in the key, and sorts of link in the key.
const MOST_STRIPES: usize = 8;
const MOST_TASK_KEYS: usize = 32;
const MOST_LINK_KEYS: usize = 8;
/// It fits the narrowest picture.
const LONGEST_TASK_KEY: f64 = 440.0;

/// The SVG of a node, with the tasks of a plan if one is given, and a caption under the title.
pub fn draw(node: &Topology, plan: Option<&Plan>, caption: &str) -> String {
    let mut owners = vec![Vec::new(); node.gpus().len()];
    for (task, planned) in plan.iter().flat_map(|plan| plan.tasks.iter().enumerate()) {
        for gpu in &planned.gpus {
            owners[gpu.0].push(task);
        }
    }
    let packages = Package::all(node);
    let wires = wires(node, &packages.iter().collect::<Vec<_>>());
    let band = match wires.iter().filter(|wire| wire.link.kind != LinkKind::Nvswitch).count() {
        _ if wires.is_empty() => GAP,
        0 => 110.0,
        count => (100.0 + 4.0 * count as f64).min(220.0),
    };
    let layout = Layout::new(node, band);
    let mut picture = Picture { node, plan, owners, layout: &layout, svg: Svg::default() };

    let model = node.gpus().first().and_then(|gpu| gpu.model.as_ref());
    let model =
        model.filter(|model| node.gpus().iter().all(|gpu| gpu.model.as_ref() == Some(*model)));
    let summary = words::summary(node);
    let title = model.unwrap_or(&summary);
    let below = [if model.is_some() { &summary } else { "" }, caption];
    let below = below.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("; ");
    let room = layout.width - 2.0 * MARGIN;
    picture.svg.text((MARGIN, 28.0), TITLE, &TITLE.fit(title, room));
    picture.svg.text((MARGIN, 46.0), FAINT, &FAINT.fit(&below, room));
    layout.hosts.iter().for_each(|host| picture.host(host));
    let sorts = picture.links();
    layout.cards.iter().for_each(|card| picture.card(card));
    let height = picture.key(&sorts);
    picture.svg.finish(layout.width, height, &format!("{title}. {below}"))
}

/// Two packages that are wired together or to one switch.
struct Wire<'a> {
    ends: [usize; 2],
    link: &'a Link,
}

fn wires<'a>(node: &'a Topology, packages: &[&Package<'_>]) -> Vec<Wire<'a>> {
    let pairs = (0..packages.len()).flat_map(|a| (a + 1..packages.len()).map(move |b| [a, b]));
    let wire = |ends: [usize; 2]| {
        Some(Wire { ends, link: packages[ends[0]].link(node, packages[ends[1]])? })
    };
    pairs.filter_map(wire).filter(|wire| wire.link.direct).collect()
}

/// A task's colour. Neighbouring ranks have hues far apart.
fn colour(task: usize, lightness: u8) -> String {
    const HUES: [usize; 8] = [207, 33, 158, 322, 54, 262, 6, 184];
    format!("hsl({},66%,{lightness}%)", (HUES[task % 8] + task / 8 * 77) % 360)
}

fn fill(task: usize) -> String {
    colour(task, 76)
}

struct Picture<'a> {
    node: &'a Topology,
    plan: Option<&'a Plan>,
    /// The tasks of each GPU.
    owners: Vec<Vec<usize>>,
    layout: &'a Layout<'a>,
    svg: Svg,
}

impl Picture<'_> {
    fn host(&mut self, host: &Host) {
        let Area { x, y, width, height } = host.area;
        self.svg.rect(host.area, 8, "#f6f8fa", EDGE);
        let top = if host.on_top { y } else { y + height - HOST_HEIGHT - 4.0 };
        let name = host.id.map_or_else(|| "NUMA unknown".to_owned(), |id| format!("NUMA {id}"));
        self.svg.text((x + GAP, top + 20.0), NAME, &name);
        if !host.cpus.is_empty() {
            let indent = GAP + NAME.width(&name) + 6.0;
            let cpus = FAINT.fit(&format!("CPUs {}", host.cpus), width - indent);
            self.svg.text((x + indent, top + 20.0), FAINT, &cpus);
            self.cores(
                &host.cpus,
                Area { x: x + GAP, y: top + 29.0, width: width - 2.0 * GAP, height: 12.0 },
            );
        }
    }

    /// A bar of a NUMA node's cores, each in the colour of the one task that runs there.
    fn cores(&mut self, cpus: &IdSet, bar: Area) {
        let mut cores: Vec<IdSet> =
            self.node.cores().iter().filter(|core| core.overlap(cpus) > 0).cloned().collect();
        if cores.is_empty() {
            cores = cpus.iter().map(|cpu| IdSet::from_iter([cpu])).collect();
        }
        let tasks = self.plan.map_or(&[][..], |plan| &plan.tasks);
        let here: Vec<usize> =
            (0..tasks.len()).filter(|task| tasks[*task].cpus.overlap(cpus) > 0).collect();
        let only_task = |core: &IdSet| {
            let mut there = here.iter().filter(|task| tasks[**task].cpus.overlap(core) > 0);
            match (there.next(), there.next()) {
                (Some(task), None) => Some(*task),
                _ => None,
            }
        };
        let users: Vec<Option<usize>> = cores.iter().map(only_task).collect();
        // Cores are drawn one by one while each has room.
        let apart = bar.width / users.len() as f64 >= 4.0;
        let mut from = 0;
        for run in users.chunk_by(|a, b| a == b && !apart) {
            let paint = run[0].map_or_else(|| UNUSED.to_owned(), |task| colour(task, 66));
            self.svg.rect(bar.slice(from, from + run.len(), users.len()), 1, &paint, "#fff");
            from += run.len();
        }
    }

    fn card(&mut self, card: &Card<'_>) {
        let Card { package, area, on_top } = card;
        if let Some(pci) = package.gpus[0].pci {
            let y = if *on_top { area.y - 6.0 } else { area.y + area.height + 14.0 };
            self.svg.centred((area.middle(), y), FAINT, &pci.to_string());
        }
        for (at, gpu) in package.gpus.iter().enumerate() {
            self.gpu(gpu, card.cell(at), package.gpus.len() == 1);
        }
    }

    fn gpu(&mut self, gpu: &Gpu, cell: Area, whole: bool) {
        let owners = &self.owners[gpu.index.0];
        self.svg.rect(cell, 0, if self.plan.is_some() { UNUSED } else { "#fff" }, "none");
        let stripes = owners.len().min(MOST_STRIPES);
        for (at, task) in owners[..stripes].iter().enumerate() {
            self.svg.rect(cell.slice(at, at + 1, stripes), 0, &fill(*task), "none");
        }
        self.svg.rect(cell, 0, "none", FAINT_INK);

        let ranks = self
            .plan
            .iter()
            .flat_map(|plan| owners.iter().map(|task| plan.tasks[*task].rank.to_string()));
        let ranks = ranks.collect::<Vec<_>>().join(",");
        let (name, detail) = match (whole, owners.len()) {
            (true, 0) => (
                format!("GPU {}", gpu.index),
                if self.plan.is_none() {
                    gpu.nic.clone().unwrap_or_default()
                } else {
                    String::new()
                },
            ),
            (true, count) => (
                format!("GPU {}", gpu.index),
                format!("rank{} {ranks}", if count > 1 { "s" } else { "" }),
            ),
            (false, 0) => (gpu.index.to_string(), String::new()),
            (false, _) => (gpu.index.to_string(), format!("r{ranks}")),
        };
        let centre = cell.y + cell.height / 2.0;
        self.svg.centred(
            (cell.middle(), centre + if detail.is_empty() { 4.5 } else { -2.0 }),
            NAME,
            &name,
        );
        if !detail.is_empty() {
            self.svg.centred(
                (cell.middle(), centre + 12.0),
                SMALL,
                &SMALL.fit(&detail, cell.width),
            );
        }
    }

    /// Draws the links. Gives each sort, the fastest first, with the thickness of its line.
    fn links(&mut self) -> Vec<(Link, f64)> {
        let Layout { cards, band, .. } = self.layout;
        let mut wires =
            wires(self.node, &cards.iter().map(|card| &card.package).collect::<Vec<_>>());
        wires.sort_by(|a, b| b.link.gbps.total_cmp(&a.link.gbps));
        let rates = || wires.iter().map(|wire| wire.link.gbps);
        let (fastest, slowest) = (rates().fold(0.0, f64::max), rates().fold(f64::MAX, f64::min));
        let thickness = |link: &Link| (link.gbps * (2.0 / slowest).min(9.0 / fastest)).max(0.7);
        let mut sorts: Vec<Link> = wires.iter().map(|wire| *wire.link).collect();
        sorts.dedup();
        let sorts = sorts.into_iter().map(|link| (link, thickness(&link))).collect();

        let (switched, direct): (Vec<_>, Vec<_>) =
            wires.iter().partition(|wire| wire.link.kind == LinkKind::Nvswitch);
        let mut ports: Vec<Vec<usize>> = vec![Vec::new(); cards.len()];
        for [a, b] in direct.iter().map(|wire| wire.ends) {
            ports[a].push(b);
            ports[b].push(a);
        }
        for (card, peers) in cards.iter().zip(&mut ports) {
            peers.sort_by(|a, b| bearing(card, &cards[*a]).total_cmp(&bearing(card, &cards[*b])));
        }
        let port = |from: usize, to: usize| {
            let at = ports[from].iter().position(|peer| *peer == to).unwrap_or(0);
            (cards[from].area.slice(at, at + 1, ports[from].len()).middle(), edge(&cards[from]))
        };
        // The links within tasks go last, on top.
        let mut direct: Vec<_> =
            direct.into_iter().map(|wire| (self.task_across(wire.ends), wire)).collect();
        direct.sort_by_key(|(task, _)| task.is_some());
        for (task, &Wire { ends: [a, b], link }) in direct {
            let ends = [port(a, b), port(b, a)];
            let reach = match cards[a].on_top == cards[b].on_top {
                true => (24.0 + 0.2 * (ends[0].0 - ends[1].0).abs()).min(0.7 * band.height),
                false => 0.3 * band.height,
            };
            let via = |card: usize| {
                if cards[card].on_top { band.y + reach } else { band.y + band.height - reach }
            };
            let paint = task.map_or_else(|| WIRE.to_owned(), |task| colour(task, 48));
            self.svg.curve(ends, [via(a), via(b)], thickness(link), &paint);
        }

        let switch = Area { y: band.y + band.height / 2.0 - 13.0, height: 26.0, ..*band };
        for (at, card) in cards.iter().enumerate() {
            if let Some(wire) = switched.iter().find(|wire| wire.ends.contains(&at)) {
                let ends =
                    [(card.area.middle(), edge(card)), (card.area.middle(), switch.y + 13.0)];
                self.svg.curve(ends, [ends[0].1, ends[1].1], thickness(wire.link), WIRE);
            }
        }
        if !switched.is_empty() {
            self.svg.rect(switch, 6, UNUSED, WIRE);
            self.svg.centred((switch.middle(), switch.y + 17.5), NAME, "NVSwitch");
        }
        sorts
    }

    /// A task that has GPUs on both of two cards.
    fn task_across(&self, ends: [usize; 2]) -> Option<usize> {
        let tasks = |card: usize| {
            self.layout.cards[card]
                .package
                .gpus
                .iter()
                .filter_map(|gpu| self.owners[gpu.index.0].first())
        };
        tasks(ends[0]).find(|task| tasks(ends[1]).any(|other| other == *task)).copied()
    }

    /// Draws the key below everything, and gives the picture's height.
    fn key(&mut self, sorts: &[(Link, f64)]) -> f64 {
        let mut lines: Vec<Vec<(String, f64, String)>> = vec![Vec::new(); 2];
        for (link, thickness) in sorts.iter().take(MOST_LINK_KEYS) {
            let label = format!("{}, {} GB/s", words::link(link), words::number(link.gbps));
            lines[0].push((WIRE.to_owned(), *thickness, label));
        }
        if sorts.is_empty() && self.layout.cards.len() > 1 {
            lines[0].push((
                "none".to_owned(),
                0.0,
                "No direct link between GPUs is recorded".to_owned(),
            ));
        }
        let tasks = self.plan.map_or(&[][..], |plan| &plan.tasks);
        if tasks.len() <= MOST_TASK_KEYS {
            lines[1].extend((0..).zip(tasks).map(|(task, it)| (fill(task), 12.0, task_key(it))));
        }

        let mut y = self.layout.bottom + 4.0;
        for line in lines {
            let mut x = f64::INFINITY;
            for (paint, height, label) in line {
                let width = 26.0 + SMALL.width(&label);
                if x + width > self.layout.width - MARGIN {
                    (x, y) = (MARGIN, y + 20.0);
                }
                self.svg.rect(
                    Area { x, y: y - 4.0 - height / 2.0, width: 20.0, height },
                    0,
                    &paint,
                    "none",
                );
                self.svg.text((x + 26.0, y), SMALL, &label);
                x += width + GAP;
            }
        }
        y + 16.0
    }
}

/// A task's entry in the key, with its memory policy and adapter where the plan sets them.
fn task_key(task: &TaskPlan) -> String {
    let mut label = format!("rank {}", task.rank);
    if task.memory != Memory::Keep {
        let nodes = IdSet::from_iter(task.numa.clone());
        label += &format!(", memory {} on NUMA {nodes}", task.memory);
    }
    if !task.ports.is_empty() {
        label += &format!(", {}", task.ports.join(","));
    }
    SMALL.fit(&label, LONGEST_TASK_KEY)
}

/// The side of a card that faces the band.
fn edge(card: &Card<'_>) -> f64 {
    if card.on_top { card.area.y + card.area.height } else { card.area.y }
}

/// Orders a card's links along its edge so that they do not cross there: those to the left in its
/// own row (the nearest outermost), those across the band, and those to the right.
fn bearing(card: &Card<'_>, peer: &Card<'_>) -> f64 {
    let offset = peer.area.middle() - card.area.middle();
    if peer.on_top == card.on_top { offset.signum() * 1e6 - offset } else { offset }
}
