//! The host files of MPICH's Hydra and of Open MPI, filled slot by slot.
//!
//! ```text
//! n1:4 ifhn=n1-ib          n1 slots=4 max_slots=8
//! n2                       me@n2 max_slots=1
//! ```

use topobind_node::syntax::{SyntaxError, quoted};

use super::{Names, host, is_sign, word};
use crate::pmix_map::block::Block;
use crate::pmix_map::builder::Builder;
use crate::pmix_map::cursor::Cursor;

/// Open MPI's names for a host's number of slots.
const SLOTS: [&str; 3] = ["slots", "count", "cpu"];
/// Its names for the most slots, which are also the host's slots where those are not given.
const MAX_SLOTS: [&str; 4] = ["max_slots", "max-slots", "slots_max", "slots-max"];
/// The keys of both launchers that have no bearing on the layout.
const OTHER_KEYS: [&str; 5] = ["username", "port", "ifhn", "binding", "user"];

/// A host, and what the file says of its ranks.
struct Entry<'a> {
    host: Cursor<'a>,
    /// Hydra's `:4`.
    ranks: Option<u32>,
    /// Open MPI's `slots=4`.
    slots: Option<u32>,
}

/// Reads the next host of a line. There are several in a list such as `n1:2,n2:3`.
fn entry<'a>(line: &mut Cursor<'a>) -> Result<Entry<'a>, SyntaxError> {
    let mut entry = Entry { host: host(line), ranks: None, slots: None };
    let mut most = None;
    if line.eat(':') {
        entry.ranks = Some(line.positive("the number of ranks")?);
    }
    while !line.rest.is_empty() && !line.eat(',') {
        let key = word(line, is_sign);
        if !line.eat('=') {
            return Err(key.error("expected KEY=VALUE, or the next host on a line of its own"));
        } else if SLOTS.contains(&key.rest) && entry.slots.or(entry.ranks).is_some() {
            return Err(key.error("this host's number of ranks is given twice"));
        } else if SLOTS.contains(&key.rest) {
            entry.slots = Some(line.number("the number of slots")?);
        } else if MAX_SLOTS.contains(&key.rest) {
            most = Some((key, line.number("the most slots")?));
        } else if OTHER_KEYS.contains(&key.rest) {
            word(line, |_| false);
        } else {
            let cause = "is no key of a host file (keys: slots, max_slots, ifhn, binding, user)";
            return Err(key.error(format_args!("{} {cause}", quoted(key.rest))));
        }
    }
    if let Some((key, most)) = most
        && *entry.slots.get_or_insert(entry.ranks.unwrap_or(most)) > most
    {
        return Err(key.error("this host has more slots than its max_slots"));
    }
    Ok(entry)
}

pub(super) fn read<'a>(
    lines: impl Iterator<Item = Cursor<'a>>,
    names: &mut Names<'a>,
) -> Result<Builder, SyntaxError> {
    let entries = lines.flat_map(|mut line| {
        std::iter::from_fn(move || (!line.rest.is_empty()).then(|| entry(&mut line)))
    });
    let mut builder = Builder::default();
    // Whether the file is Open MPI's, and its first host that has no slots.
    let (mut has_slots, mut without_slots) = (false, None);
    for found in entries {
        let Entry { host, ranks, slots } = found?;
        has_slots |= slots.is_some();
        if slots.is_none() {
            without_slots = without_slots.or(Some(host));
        }
        if let (true, Some(host)) = (has_slots, without_slots) {
            return Err(host.error(
                "this host lacks slots=, and Open MPI would count its cores, which are unknown here",
            ));
        } else if host.rest.bytes().all(|byte| byte.is_ascii_digit()) {
            return Err(host.error("expected a host name"));
        } else if slots == Some(0) {
            continue;
        } else if has_slots && !names.given && names.numbers.contains_key(host.rest) {
            return Err(host.error("this host's slots are given twice"));
        }
        let node = names.number(host.rest.into(), host)?;
        let block = Block::once(node, 1, slots.or(ranks).unwrap_or(1));
        builder.push(block).map_err(|error| host.error(error))?;
    }
    Ok(builder)
}
