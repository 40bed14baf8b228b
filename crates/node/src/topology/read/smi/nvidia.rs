//! The output of `nvidia-smi topo -m`.

use super::affinity::{Tail, Titles};
use super::grammar::{self, NOT_AVAILABLE, skip_gap};
use super::{NO_HEADER, Row, check_gpu_columns, rows};
use crate::syntax::quoted;
use crate::topology::facts::{Claim, GpuFacts, pairs};
use crate::topology::pcie::Distance;
use crate::topology::read::paste::{self, end_of, offset};
use crate::topology::{Adapter, AdapterKind, Error, Facts, LinkKind, Vendor, limits};

/// The most NVLinks of any GPU that can be wired straight to others.
const MOST_DIRECT_LINKS: u32 = 18;

#[derive(Clone, Copy, PartialEq)]
enum Cell {
    Itself,
    Nvlinks(u32),
    Pcie(Distance),
}

fn cell(link: &str) -> Option<Cell> {
    Some(match link {
        "X" => Cell::Itself,
        "PIX" => Cell::Pcie(Distance::Switch),
        "PXB" => Cell::Pcie(Distance::Switches),
        "PHB" => Cell::Pcie(Distance::HostBridge),
        "NODE" => Cell::Pcie(Distance::HostBridges),
        "SYS" | "SOC" => Cell::Pcie(Distance::NumaNodes),
        _ => match link.strip_prefix("NV")?.parse().ok()? {
            links @ 1..=limits::LINK_WIDTH => Cell::Nvlinks(links),
            _ => return None,
        },
    })
}

/// `None` if the text has no row of this table.
pub(super) fn read(text: &str) -> Result<Option<Facts>, Error> {
    let Some(first_row) = find_first_row(text)? else { return Ok(None) };
    let header =
        header_above(text, first_row).ok_or_else(|| Error::at(text, first_row, NO_HEADER))?;
    let columns = Columns::read(text, header)?;
    let mut lines = paste::lines(&text[offset(text, first_row)..]);
    let rows = rows(text, header, &mut lines, &columns.devices[..columns.gpus])?;
    let Body { cells, tails } = Body::read(text, &columns, &rows)?;
    check_end(text, &columns, &rows, &tails, lines.clone().next())?;

    let mut facts = Facts::new(vec![GpuFacts::new(Vendor::Nvidia); columns.gpus])?;
    columns.affinities.locate(text, &tails, &mut facts)?;
    connect(&mut facts, &cells);
    let names = adapter_names(&columns.devices[columns.gpus..], lines);
    for (name, column) in names.into_iter().zip(columns.gpus..) {
        let distances = cells.iter().map(|row| match row[column] {
            Cell::Pcie(distance) => Some(distance),
            _ => None,
        });
        if !facts.adapters.iter().any(|known| known.name == name) {
            let adapter = Adapter::new(name, AdapterKind::Rdma);
            facts.adapters.push(Adapter { distances: distances.collect(), ..adapter });
        }
    }
    Ok(Some(facts))
}

/// The header that stands above a first row, from its first column on.
fn header_above<'a>(text: &'a str, row: &str) -> Option<&'a str> {
    let (above, _) = text[..offset(text, row)].rsplit_once('\n')?;
    grammar::from_first_column(
        paste::lines(above).rfind(|line| grammar::may_belong_to_table(line))?,
    )
}

/// The row that starts `GPU0 X`, from its name on. The tables of `topo -p2p` are passed over.
fn find_first_row(text: &str) -> Result<Option<&str>, Error> {
    // The first row that goes on as this table's does, the first that does not, and any other row.
    let (mut first, mut doubtful, mut other) = (None, None, None);
    for row in paste::lines(text).filter_map(grammar::from_last_gpu) {
        let Ok((cells, name)) = grammar::gpu(row) else { continue };
        let Ok((rest, link)) = grammar::link(skip_gap(cells)) else { continue };
        let next = skip_gap(rest);
        let goes_on = grammar::link(next).is_ok() || grammar::value(next).is_ok();
        if (name, link) != ("GPU0", "X") {
            other = other.or(goes_on.then_some(row));
        } else if goes_on {
            if first.replace(row).is_some() {
                let start = header_above(text, row).unwrap_or(row);
                return Err(Error::at(text, start, "a second table begins here; give one node's"));
            }
        } else if grammar::word(rest).is_empty() && grammar::peer_status(next).is_err() {
            doubtful = doubtful.or(Some(row));
        }
    }
    match (first.or(doubtful), other) {
        (None, Some(row)) => Err(Error::at(text, row, "the table's first lines are missing")),
        (row, _) => Ok(row),
    }
}

struct Columns<'a> {
    gpus: usize,
    /// The GPUs, then the network adapters.
    devices: Vec<&'a str>,
    affinities: Titles<'a>,
}

impl<'a> Columns<'a> {
    fn read(text: &str, header: &'a str) -> Result<Self, Error> {
        let refuse = |error: Error| Error::at(text, header, error.to_string());
        let (mut devices, rest) = grammar::tokens(header, limits::GPUS + 1, grammar::gpu);
        let gpus = devices.len();
        Facts::check_count(gpus).map_err(refuse)?;
        check_gpu_columns(text, &devices)?;
        let (adapters, rest) = grammar::tokens(rest, limits::COLUMNS, grammar::adapter);
        devices.extend(adapters);
        if devices.len() > limits::COLUMNS {
            return Err(refuse(Error::too_many("columns", limits::COLUMNS)));
        }
        let Some(&last_device) = devices.last() else {
            return Err(Error::at(text, header, "expected the column GPU0"));
        };
        let (titles, end) = grammar::tokens(rest, 3, grammar::title);
        let in_order = titles.iter().zip(["CPU", "NUMA", "GPU"]).all(|(a, b)| a.starts_with(b));
        if !in_order || !skip_gap(end).is_empty() {
            let cause = "expected the columns CPU Affinity, NUMA Affinity and GPU NUMA ID; is the \
                line cut off?";
            return Err(Error::at(text, skip_gap(rest), cause));
        }
        Ok(Self { gpus, devices, affinities: Titles { last_device, titles } })
    }

    fn bad_cell(&self, text: &str, (gpu, column): (usize, usize), found: &str) -> Error {
        let wanted = if column == gpu { "X" } else { "NV#, PIX, PXB, PHB, NODE or SYS" };
        let (name, word) = (quoted(self.devices[column]), quoted(grammar::word(found)));
        Error::at(text, found, format!("expected {wanted} in the column {name}, not {word}"))
    }
}

/// The rows of the GPUs.
struct Body<'a> {
    cells: Vec<Vec<Cell>>,
    tails: Vec<Tail<'a>>,
}

impl<'a> Body<'a> {
    fn read(text: &str, columns: &Columns<'a>, rows: &[Row<'a>]) -> Result<Self, Error> {
        let (width, titles) = (columns.devices.len(), columns.affinities.titles.len());
        let mut links = Vec::new();
        for (gpu, row) in rows.iter().enumerate() {
            let (found, rest) = grammar::tokens(row.cells, width, grammar::link);
            match skip_gap(rest) {
                _ if found.len() == width => links.push(found),
                "" => return Err(row.cut_off(text, found.len(), width)),
                next => return Err(columns.bad_cell(text, (gpu, found.len()), next)),
            }
        }
        let mut body = Self { cells: Vec::new(), tails: Vec::new() };
        for (gpu, row) in rows.iter().enumerate() {
            let tail_after = |link: &'a str| {
                Tail::read(text, link, &row.cells[offset(row.cells, link) + link.len()..], titles)
            };
            // NV12 and the CPUs 0-23 may have become NV120-23. The pair's other cell tells.
            let last = links[gpu][width - 1];
            let mirror = links.get(width - 1).map_or(last, |row| row[gpu]);
            if titles > 0 && last.len() > mirror.len() && last.starts_with(mirror) {
                match tail_after(last) {
                    Ok(tail) if tail.values().len() == titles => {}
                    Ok(_) => {
                        let cause = format!("{} may be two cells run together", quoted(last));
                        return Err(Error::at(text, last, cause));
                    }
                    Err(_) => links[gpu][width - 1] = &last[..mirror.len()],
                }
            }
            body.tails.push(tail_after(links[gpu][width - 1])?);
            let read = |(column, link): (usize, &&str)| match cell(link) {
                Some(cell) if (cell == Cell::Itself) == (column == gpu) => Ok(cell),
                _ => Err(columns.bad_cell(text, (gpu, column), link)),
            };
            body.cells.push(links[gpu].iter().enumerate().map(read).collect::<Result<_, _>>()?);
        }
        Ok(body)
    }
}

/// Refuses a last row that lacks cells because the text ends, or that goes on in the `next` line.
fn check_end(
    text: &str,
    columns: &Columns<'_>,
    rows: &[Row<'_>],
    tails: &[Tail<'_>],
    next: Option<&str>,
) -> Result<(), Error> {
    let (Some(row), [earlier @ .., last]) = (rows.last(), tails) else { return Ok(()) };
    let values = last.values();
    if values.len() == columns.affinities.titles.len() || values.last() == Some(&NOT_AVAILABLE) {
        return Ok(());
    }
    let shorter = earlier.iter().all(|tail| tail.values().len() > values.len());
    let broken = match next {
        Some(line) => {
            let last_word = line.trim_end_matches(grammar::is_gap).rsplit(grammar::is_gap).next();
            shorter && matches!(last_word.map(grammar::value), Some(Ok(("", _))))
        }
        None => shorter && !earlier.is_empty() && !text[offset(text, row.cells)..].contains('\n'),
    };
    if broken {
        return Err(Error::at(text, end_of(row.cells), "the last row is cut off or wrapped"));
    }
    Ok(())
}

/// Newer drivers call the adapters NIC0 and so on, and name them in a legend.
fn adapter_names<'a>(columns: &[&'a str], below: impl Iterator<Item = &'a str>) -> Vec<&'a str> {
    let mut names = columns.to_vec();
    let starts = below
        .filter(|line| line.len() > "NIC0:".len())
        .flat_map(|line| line.match_indices("NIC").map(move |(at, _)| &line[at..]));
    // Anything else after the colon is someone's remark.
    let is_device = |name: &str| {
        name.starts_with(|c: char| c.is_ascii_lowercase())
            && name.contains(|c: char| c.is_ascii_digit() || c == '_')
    };
    for start in starts.take(4 * limits::COLUMNS) {
        if let Ok((_, (column, name))) = grammar::legend_entry(start)
            && is_device(name)
            && let Some(unnamed) = names.iter_mut().find(|known| **known == column)
        {
            *unnamed = name;
        }
    }
    names
}

fn connect(facts: &mut Facts, cells: &[Vec<Cell>]) {
    let count = cells.len();
    // On a switch each cell shows the GPU's total, so that a row adds up to more than a GPU has.
    let switched = cells.iter().any(|row| {
        let links = row[..count]
            .iter()
            .map(|cell| if let Cell::Nvlinks(links) = cell { *links } else { 0 });
        links.sum::<u32>() > MOST_DIRECT_LINKS
    });
    let kind = if switched { LinkKind::Nvswitch } else { LinkKind::Nvlink };
    for (a, b) in pairs(count).flat_map(|(a, b)| [(a, b), (b, a)]) {
        let (x, y) = (&facts.gpus[a].gpu, &facts.gpus[b].gpu);
        // Some drivers say SYS of every pair that shares no host bridge.
        let together = x.numa.is_some() && x.numa == y.numa;
        let claim = match cells[a][b] {
            Cell::Nvlinks(links) => Claim::wired(kind, Some(links)),
            Cell::Pcie(Distance::NumaNodes) if together => Claim::pcie(Distance::HostBridges),
            Cell::Pcie(level) => Claim::pcie(level),
            Cell::Itself => continue,
        };
        facts.set(a, b, Some(claim));
    }
}
