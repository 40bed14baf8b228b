//! The vocabulary of the SMI tools' tables.
//!
//! ```text
//! nvidia-smi  header = gpu+ adapter* [ "CPU Affinity" [ "NUMA Affinity" [ "GPU NUMA ID" ] ] ]
//!             row    = gpu link+ value*
//!             link   = "X" | "NV" digits | "PIX" | "PXB" | "PHB" | "NODE" | "SYS" | "SOC"
//!             value  = "N/A" | list
//! AMD's tools header = gpu+ | address+
//!             row    = ( gpu | address ) ( "N/A" | "SELF" | "XGMI" | "PCIE" | figure )+
//! ```
//!
//! Any gap may stand before a token, or none. Only numbers that ran together are left in doubt,
//! and the tables' readers part those.

use nom::Parser;
use nom::branch::alt;
use nom::bytes::complete::{tag, take_while, take_while_m_n, take_while1};
use nom::character::complete::{anychar, char, digit1, one_of, satisfy, space0, usize as index};
use nom::combinator::{eof, not, opt, peek, recognize, verify};
use nom::multi::{fold_many_m_n, many0_count};
use nom::sequence::{delimited, preceded};

use crate::topology::limits;

pub(super) type Parsed<'a, T = &'a str> = nom::IResult<&'a str, T, ()>;

pub(super) const NOT_AVAILABLE: &str = "N/A";
const ADDRESS_BYTES: usize = "0000:c1:00.0".len();

/// What may stand between cells: blanks, and the bars and marks of Markdown and of drawn boxes.
pub(super) fn is_gap(c: char) -> bool {
    matches!(c, ' ' | '\t' | '`' | '*') || is_bar(c)
}

pub(super) fn is_bar(c: char) -> bool {
    matches!(c, '|' | '│' | '┃')
}

pub(super) fn skip_gap(input: &str) -> &str {
    input.trim_start_matches(is_gap)
}

/// The text up to the next gap.
pub(super) fn word(input: &str) -> &str {
    input.split(is_gap).next().unwrap_or(input)
}

/// As many tokens as follow, but no more than `most`, and the rest from the gap after the last.
pub(super) fn tokens<'a>(
    mut input: &'a str,
    most: usize,
    token: impl Fn(&'a str) -> Parsed<'a>,
) -> (Vec<&'a str>, &'a str) {
    let mut found = Vec::new();
    while found.len() < most
        && let Ok((rest, next)) = token(skip_gap(input))
    {
        found.push(next);
        input = rest;
    }
    (found, input)
}

/// `GPU3`.
pub(super) fn gpu(input: &str) -> Parsed<'_> {
    recognize((tag("GPU"), digit1)).parse(input)
}

/// `NIC3`, as newer drivers call an adapter.
fn nic(input: &str) -> Parsed<'_> {
    recognize((tag("NIC"), digit1)).parse(input)
}

/// `NIC3`, or a device's own name such as `mlx5_0`.
pub(super) fn adapter(input: &str) -> Parsed<'_> {
    let mellanox = || recognize((tag("mlx"), one_of("45"), char('_')));
    let next_column = alt((nic, tag("CPU"), mellanox()));
    let more = (not(next_column), verify(anychar, |c| !is_gap(*c) && !c.is_control()));
    let first = (not(tag("CPU")), not(gpu), satisfy(|c| c.is_ascii_alphabetic()));
    // Linux allows 64 bytes.
    let name = recognize((first, fold_many_m_n(0, 64, more, || (), |(), _| ())));
    alt((nic, name)).parse(input)
}

/// The title of a column of affinities.
pub(super) fn title(input: &str) -> Parsed<'_> {
    let affinity = recognize((alt((tag("CPU"), tag("NUMA"))), space0, tag("Affinity")));
    alt((affinity, recognize((tag("GPU"), space0, tag("NUMA"), space0, tag("ID"))))).parse(input)
}

/// A line of the legend, `NIC0: mlx5_0`, as the column and the device.
pub(super) fn legend_entry(input: &str) -> Parsed<'_, (&str, &str)> {
    let end = (take_while(is_gap), alt((eof, nic)));
    let (rest, (column, _, name, _)) =
        (nic, (space0, char(':'), space0), adapter, peek(end)).parse(input)?;
    Ok((rest, (column, name)))
}

/// A cell of `nvidia-smi topo -m`.
pub(super) fn link(input: &str) -> Parsed<'_> {
    let levels = alt((tag("SYS"), tag("NODE"), tag("PIX"), tag("PXB"), tag("PHB"), tag("SOC")));
    alt((recognize((tag("NV"), digit1)), levels, tag("X"))).parse(input)
}

/// A cell of `nvidia-smi topo -p2p`, but for `X`.
pub(super) fn peer_status(input: &str) -> Parsed<'_> {
    alt((tag("OK"), tag("NS"), tag("CNS"), tag("GNS"), tag("TNS"), tag("DR"), tag("U")))
        .parse(input)
}

/// A cell under an affinity's title. It may be two lists that ran together, or half of one.
pub(super) fn value(input: &str) -> Parsed<'_> {
    let list = (digit1, take_while(|c: char| c.is_ascii_digit() || matches!(c, ',' | '-' | '.')));
    alt((tag(NOT_AVAILABLE), recognize(list))).parse(input)
}

/// Whether a list is as the tool writes one: rising, and without leading zeros.
pub(super) fn is_plain_list(list: &str) -> bool {
    let mut least = 0;
    list.split(',').all(|range| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        match (plain_number(first), plain_number(last)) {
            (Some(first), Some(last)) if least <= first && first <= last => {
                least = last.saturating_add(1);
                true
            }
            _ => false,
        }
    })
}

/// A number without leading zeros.
pub(super) fn plain_number(digits: &str) -> Option<u64> {
    if digits.len() > 1 && digits.starts_with('0') { None } else { digits.parse().ok() }
}

/// `0000:c1:00.0`.
pub(super) fn address(input: &str) -> Parsed<'_> {
    let hex = |count| take_while_m_n(count, count, |c: char| c.is_ascii_hexdigit());
    recognize((hex(4), char(':'), hex(2), char(':'), hex(2), char('.'), hex(1))).parse(input)
}

/// A cell of AMD's tables of weights, link types and bandwidths, or several figures that ran
/// together.
pub(super) fn amd_cell(input: &str) -> Parsed<'_> {
    let figures = recognize((digit1, many0_count((char('-'), digit1))));
    alt((figures, tag(NOT_AVAILABLE), tag("XGMI"), tag("PCIE"), tag("SELF"))).parse(input)
}

/// The start of a line such as `GPU[3] : (Topology) Numa Node: 1`, as the GPU and the key.
fn property(input: &str) -> Parsed<'_, (usize, &str)> {
    let gpu = delimited(tag("GPU["), index, (char(']'), take_while(is_gap), char(':')));
    let numa = (tag("Numa"), space0, alt((tag("Node"), tag("Affinity"))));
    let key = alt((recognize(numa), recognize((tag("PCI"), space0, tag("Bus")))));
    let key = preceded((take_while(is_gap), opt(tag("(Topology)")), space0), key);
    let (rest, (gpu, key, _)) = (gpu, key, (space0, alt((tag(":"), eof)))).parse(input)?;
    Ok((rest, (gpu, key)))
}

/// The first property in a line, with the rest of the line.
pub(super) fn find_property(line: &str) -> Option<(&str, (usize, &str))> {
    let mut starts = line.as_bytes().windows(4).enumerate().filter(|(_, start)| *start == b"GPU[");
    starts.find_map(|(at, _)| property(&line[at..]).ok())
}

/// The line from its last `GPU` and number on. Whatever comes earlier is a prefix.
pub(super) fn from_last_gpu(line: &str) -> Option<&str> {
    let is_name = |bytes: &[u8]| matches!(bytes, [b'G', b'P', b'U', b'0'..=b'9']);
    Some(&line[line.as_bytes().windows(4).rposition(is_name)?..])
}

fn from_last_address(line: &str) -> Option<&str> {
    let bytes = line.as_bytes();
    let is_address = |at: &usize| {
        (bytes[at + 10], bytes[at + 7], bytes[at + 4]) == (b'.', b':', b':')
            && line.get(*at..).is_some_and(|rest| address(rest).is_ok())
    };
    Some(&line[(0..bytes.len().saturating_sub(ADDRESS_BYTES - 1)).rfind(is_address)?..])
}

/// The line from where a row's name would stand: its last GPU or address.
pub(super) fn from_row_name(line: &str) -> Option<&str> {
    let from_gpu = from_last_gpu(line);
    from_last_address(from_gpu.unwrap_or(line)).or(from_gpu)
}

/// The line from where a header's first column would stand: its last `GPU0`, or the first of the
/// addresses that end it.
pub(super) fn from_first_column(line: &str) -> Option<&str> {
    let (mut before, mut addresses) = (line, 0);
    while addresses <= limits::GPUS
        && let trimmed = before.trim_end_matches(is_gap)
        && let Some(start) = trimmed.len().checked_sub(ADDRESS_BYTES)
        && trimmed.get(start..).is_some_and(|last| address(last).is_ok())
    {
        (before, addresses) = (&trimmed[..start], addresses + 1);
    }
    if addresses > 0 {
        return Some(&line[before.len()..]);
    }
    Some(&line[line.as_bytes().windows(4).rposition(|name| name == b"GPU0")?..])
}

/// Whether a line ends in cells, as the second half of a wrapped row does.
fn ends_in_cell(line: &str) -> bool {
    let last = line.trim_end_matches(is_gap).rsplit(is_gap).next().unwrap_or_default();
    let list = take_while1(|c: char| c.is_ascii_digit() || c == ',' || c == '-');
    last.contains(|c: char| c.is_ascii_alphanumeric())
        && (many0_count(alt((link, list, amd_cell))), eof).parse(last).is_ok()
}

/// False for a rule, and for a log's line that has nothing of a table.
pub(super) fn may_belong_to_table(line: &str) -> bool {
    from_row_name(line).is_some() || ends_in_cell(line)
}
