//! A layout as a picture: the grid's ranks in rows, each with the name of its node and the colour of
//! its leaf switch.

use std::collections::BTreeSet;

use topobind_node::slurm::switches::Levels;

use super::layout::MARGIN;
use super::svg::{Area, Svg};
use super::{FAINT, NAME, SMALL, TITLE, colour};
use crate::pmix_map::grid::Shape;

/// The most ranks that are drawn.
pub const MOST_RANKS: u32 = 1 << 14;
const MOST_COLUMNS: usize = 64;
const MOST_KEYS: usize = 32;
const ROW: f64 = 20.0;
const LINE: f64 = 15.0;
/// Between two slabs of the grid.
const GAP: f64 = 5.0;
const LEAST_WIDTH: f64 = 320.0;

/// Our layout and the block layout side by side, each as its ranks' nodes. `shares` has for each level
/// its name, and the share of the traffic that leaves it in either layout.
pub fn draw(
    sides: Shape,
    layouts: &[Vec<u32>; 2],
    hosts: Option<&[String]>,
    above: &Levels,
    shares: &[(String, [f64; 2])],
) -> String {
    let ranks = layouts[0].len();
    let (columns, slab) = fold(sides.numbers(), ranks);
    let name = |node: u32| hosts.map_or(node.to_string(), |hosts| hosts[node as usize].clone());
    let leaves = above.groups.first();
    let used = Vec::from_iter(BTreeSet::from_iter(leaves.into_iter().flatten().copied()));
    let hue = |node: u32| match leaves {
        Some(leaves) => used.partition_point(|leaf| *leaf < leaves[node as usize]),
        None => node as usize,
    };
    let runs =
        || layouts.iter().flat_map(|it| it.chunks(columns)).flat_map(|it| it.chunk_by(u32::eq));
    let needed = runs().map(|run| (SMALL.width(&name(run[0])) + 6.0) / run.len() as f64);
    let cell = needed.fold(LEAST_WIDTH / columns as f64, f64::max).min(LEAST_WIDTH.max(90.0));
    let panel = cell * columns as f64;

    let (mut svg, title) = (Svg::default(), format!("A grid of {sides} ranks"));
    svg.text((MARGIN, 28.0), TITLE, &title);
    let colours = if leaves.is_none() {
        "node"
    } else if above.are_blocks {
        "block"
    } else {
        "leaf switch"
    };
    svg.text(
        (MARGIN, 46.0),
        FAINT,
        &format!("{columns} ranks a row, with their nodes; a colour for each {colours}"),
    );
    let top = 82.0 + LINE * shares.len() as f64;
    let row_at = |row: usize| top + ROW * row as f64 + GAP * (row / slab) as f64;
    for (side, (heading, nodes)) in ["topobind", "Block order"].into_iter().zip(layouts).enumerate()
    {
        let left = MARGIN + (panel + MARGIN) * side as f64;
        svg.text((left, 72.0), NAME, heading);
        for (line, (place, shares)) in shares.iter().enumerate() {
            let text = format!("{:.1}% of the traffic leaves its {place}", 100.0 * shares[side]);
            svg.text((left, 72.0 + LINE * (line + 1) as f64), FAINT, &text);
        }
        for (row, nodes) in nodes.chunks(columns).enumerate() {
            let mut x = left;
            for run in nodes.chunk_by(u32::eq) {
                let area = Area { x, y: row_at(row), width: cell * run.len() as f64, height: ROW };
                svg.rect(area, 2, &colour(hue(run[0]), 80), "#fff");
                svg.centred(
                    (area.middle(), area.y + 14.0),
                    SMALL,
                    &SMALL.fit(&name(run[0]), area.width),
                );
                x += area.width;
            }
        }
    }

    let width = 2.0 * panel + 3.0 * MARGIN;
    let (mut x, mut y) = (MARGIN, row_at(ranks.div_ceil(columns) - 1) + ROW + 12.0);
    for (hue, leaf) in used.iter().enumerate().take(MOST_KEYS) {
        let text = SMALL.fit(above.names.get(*leaf as usize).map_or("", String::as_str), 200.0);
        if x + SMALL.width(&text) + 16.0 > width - MARGIN {
            (x, y) = (MARGIN, y + ROW);
        }
        svg.rect(Area { x, y, width: 12.0, height: 12.0 }, 2, &colour(hue, 80), "#fff");
        svg.text((x + 16.0, y + 10.0), SMALL, &text);
        x += SMALL.width(&text) + 30.0;
    }
    svg.finish(width, y + ROW + 4.0, &title)
}

/// The ranks in a row, which are those of the last dimensions, and the rows in a slab of the grid.
fn fold(sides: &[u32], ranks: usize) -> (usize, usize) {
    let mut sides =
        Vec::from_iter(sides.iter().map(|side| *side as usize).filter(|side| *side > 1));
    let mut columns = sides.pop().unwrap_or(1);
    // A cell is wider than high.
    while sides.len() > 1
        && 4 * columns * columns < ranks
        && columns * sides[sides.len() - 1] <= MOST_COLUMNS
    {
        columns *= sides.pop().unwrap_or(1);
    }
    let rows = if sides.len() > 1 { sides[sides.len() - 1] } else { ranks };
    (columns.min(MOST_COLUMNS), rows * columns.div_ceil(MOST_COLUMNS))
}
