//! Open MPI's rank file: a line for each rank, in any order.
//!
//! ```text
//! rank 0=n1 slot=0:0-3     rank 0=+n0 slot=0
//! rank 1=me@n2 slot=4      rank 1=+n1 slot=0
//! ```

use topobind_node::syntax::SyntaxError;

use super::{Names, Runs, host, word};
use crate::pmix_map::cursor::Cursor;

/// Passes `rank N=`. A host may be called `rank` or `rank1`, but no `=` follows a number then.
fn rank(line: &mut Cursor<'_>) -> Result<u32, SyntaxError> {
    let place = *line;
    if !word(line, |_| false).rest.eq_ignore_ascii_case("rank") {
        return Err(place.error("expected rank N=HOST, as on the first line"));
    }
    let rank = line.number("a rank")?;
    line.expect('=').map(|()| rank)
}

pub(super) fn is_entry(mut line: Cursor<'_>) -> bool {
    rank(&mut line).is_ok()
}

pub(super) fn read<'a>(
    lines: impl Iterator<Item = Cursor<'a>>,
    names: &mut Names<'a>,
) -> Result<Runs, SyntaxError> {
    let is_number = |text: &str| text.bytes().all(|byte| byte.is_ascii_digit());
    let mut runs = Runs::default();
    for mut line in lines {
        let place = line;
        let rank = rank(&mut line)?;
        let host = host(&mut line);
        // `+n2` is the allocation's node 2, counted from 0.
        let mut name = host;
        if name.eat_word("+n") != is_number(name.rest)
            || name.rest.is_empty()
            || name.rest.starts_with('+')
        {
            return Err(host.error("expected a host name, or a node of the job such as +n0"));
        }
        // The slots are the rank's cores, which a map does not hold.
        let rest = line;
        let has_slots = (line.eat_word("slots") || line.eat_word("slot")) && line.eat('=');
        if !rest.rest.is_empty() && (!has_slots || line.rest.contains('=')) {
            return Err(rest.error("expected slot=LIST, and the next rank on a line of its own"));
        }
        runs.add(names.number(name.rest.into(), host)?, rank, rank, place)?;
    }
    Ok(runs)
}
