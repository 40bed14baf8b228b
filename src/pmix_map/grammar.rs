//! The grammar of all dialects: text in, a stream of items out.
//!
//! ```text
//! map    = "(" "vector" "," items ")"  |  rows  |  "{" "version": 1 "," "map": rows "}"
//! items  = item { "," item }
//! item   = "(" node "," count "," depth ")"  |  node  |  "[" items "]" "x" times
//! rows   = "[" [ row { "," row } ] "]"
//! row    = "[" node "," count "," depth "," times "]"
//! ```

use topobind_node::syntax::SyntaxError;

use super::MAX_NESTING;
use super::block::Block;
use super::cursor::Cursor;

/// A piece of a map as it was written.
#[derive(Clone, Copy)]
pub(super) enum Item {
    /// `(node,count,depth)`.
    Triple(Block),
    /// A node on its own, for one rank.
    Bare(u32),
    /// The `[` of a group.
    Open,
    /// The `]xN` of a group.
    Close { times: u32 },
    /// Flux's `[node,count,depth,times]`.
    Row(Block),
}

/// What the items go to.
pub(super) trait Sink<'a> {
    /// Takes an item, with the place where it starts.
    fn item(&mut self, item: Item, place: Cursor<'a>) -> Result<(), SyntaxError>;

    /// May take many items `(node,1,1)` at once, and then says so. Otherwise they come one by one.
    fn singles(&mut self, _nodes: &[u32]) -> bool {
        false
    }
}

impl<'a, F: FnMut(Item, Cursor<'a>) -> Result<(), SyntaxError>> Sink<'a> for F {
    fn item(&mut self, item: Item, place: Cursor<'a>) -> Result<(), SyntaxError> {
        self(item, place)
    }
}

/// Reads a map, and gives what follows it. One that says "unknown" has no items.
pub(super) fn items<'a>(
    mut at: Cursor<'a>,
    sink: &mut impl Sink<'a>,
) -> Result<Cursor<'a>, SyntaxError> {
    match at.rest.chars().next() {
        None => {}
        Some('(') => vector(&mut at, sink)?,
        Some('[') => rows(&mut at, sink)?,
        Some('{') => wrapped_rows(&mut at, sink)?,
        Some(_) => return Err(at.expected("a map such as (vector,(0,4,2)) or [[0,4,2,1]]")),
    }
    Ok(at)
}

fn vector<'a>(at: &mut Cursor<'a>, sink: &mut impl Sink<'a>) -> Result<(), SyntaxError> {
    at.expect('(')?;
    if !at.eat_word("vector") {
        return Err(at.expected("\"vector\""));
    }
    at.expect(',')?;
    list(at, sink, 0)
}

/// The items inside `nesting` groups, and the bracket after them.
fn list<'a>(
    at: &mut Cursor<'a>,
    sink: &mut impl Sink<'a>,
    nesting: usize,
) -> Result<(), SyntaxError> {
    loop {
        plain_triples(at, sink)?;
        let place = *at;
        if at.eat('(') {
            let block = triple(at)?;
            at.expect(')')?;
            sink.item(Item::Triple(block), place)?;
        } else if at.eat('[') {
            if nesting == MAX_NESTING {
                return Err(place.error(format_args!("groups nest at most {MAX_NESTING} deep")));
            }
            sink.item(Item::Open, place)?;
            list(at, sink, nesting + 1)?;
            if !at.eat_word("x") {
                return Err(at.expected("\"x\" and a repeat count"));
            }
            let place = *at;
            sink.item(Item::Close { times: at.positive("the repeat count")? }, place)?;
        } else if at.at_digit() || at.rest.starts_with('-') {
            sink.item(Item::Bare(at.number("the node")?), place)?;
        } else {
            return Err(at.expected("a block such as (0,4,2)"));
        }
        if at.list_ends(if nesting == 0 { ')' } else { ']' })? {
            return Ok(());
        }
    }
}

/// A short cut through `(node,count,depth),` as launchers write it, which is nearly all of a long
/// map. It stops before anything else, so the parser above still finds every fault.
fn plain_triples<'a>(at: &mut Cursor<'a>, sink: &mut impl Sink<'a>) -> Result<(), SyntaxError> {
    let (mut place, mut nodes) = (*at, [0; 64]);
    loop {
        let (mut count, mut rest) = (0, place.rest.as_bytes());
        while count < nodes.len()
            && let Some((node, len)) = single_rank(rest)
        {
            (nodes[count], rest) = (node, &rest[len..]);
            count += 1;
        }
        if count > 0 && sink.singles(&nodes[..count]) {
            place.rest = &place.rest[place.rest.len() - rest.len()..];
            continue;
        }
        for _ in 0..count.max(1) {
            let Some((block, len)) = plain_triple(place.rest.as_bytes()) else {
                *at = place;
                return Ok(());
            };
            sink.item(Item::Triple(block), place)?;
            place.rest = &place.rest[len..];
        }
    }
}

/// The triple at the start and the distance to the next, if there is a next.
#[inline]
fn plain_triple(bytes: &[u8]) -> Option<(Block, usize)> {
    // Room for three of the longest numbers, so that no read below needs a check of its own.
    let bytes = bytes.first_chunk::<32>().filter(|bytes| bytes[0] == b'(')?;
    let mut len = 1;
    let mut number = |end: u8| {
        let (mut value, digits) = (0, &bytes[len..len + 8]);
        for (index, &byte) in digits.iter().enumerate() {
            if !byte.is_ascii_digit() {
                len += index + 1;
                return (byte == end && index > 0).then_some(value);
            }
            value = value * 10 + u32::from(byte - b'0');
        }
        None
    };
    let block = Block::once(number(b',')?, number(b',')?, number(b')')?);
    (block.count > 0 && block.depth > 0 && bytes[len..].starts_with(b",("))
        .then_some((block, len + 1))
}

/// The same for `(node,1,1),`, of which a shuffled map is made. It takes the digits as one word,
/// because a branch on their number would often be mispredicted.
#[inline(always)]
fn single_rank(bytes: &[u8]) -> Option<(u32, usize)> {
    const EACH: u64 = 0x0101_0101_0101_0101;
    let bytes = bytes.first_chunk::<16>().filter(|bytes| bytes[0] == b'(')?;
    let word = u64::from_le_bytes(*bytes[1..].first_chunk()?) ^ (EACH * u64::from(b'0'));
    // A digit is now 0 to 9. In any other byte, this sets the top bit.
    let others = (((word & (EACH * 0x7f)) + EACH * 0x76) | word) & (EACH * 0x80);
    let digits = others.trailing_zeros() as usize / 8;
    if !(1..8).contains(&digits) || bytes[digits + 1..][..7] != *b",1,1),(" {
        return None;
    }
    // With the digits at the top, neighbours are joined into 2, 4 and then 8 digits.
    let word = word << (64 - 8 * digits);
    let word = (word.wrapping_mul(10) + (word >> 8)) & 0x00ff_00ff_00ff_00ff;
    let word = (word.wrapping_mul(100) + (word >> 16)) & 0x0000_ffff_0000_ffff;
    Some(((word.wrapping_mul(10_000) + (word >> 32)) as u32, digits + "(,1,1),".len()))
}

fn triple(at: &mut Cursor<'_>) -> Result<Block, SyntaxError> {
    let node = at.number("the first node")?;
    at.expect(',')?;
    let count = at.positive("the node count")?;
    at.expect(',')?;
    Ok(Block::once(node, count, at.positive("the number of ranks a node")?))
}

fn rows<'a>(at: &mut Cursor<'a>, sink: &mut impl Sink<'a>) -> Result<(), SyntaxError> {
    at.expect('[')?;
    let mut ended = at.eat(']');
    while !ended {
        let place = *at;
        at.expect('[')?;
        let block = triple(at)?;
        at.expect(',')?;
        let repeat = at.positive("the repeat count")?;
        at.expect(']')?;
        sink.item(Item::Row(Block { repeat, ..block }), place)?;
        ended = at.list_ends(']')?;
    }
    Ok(())
}

fn wrapped_rows<'a>(at: &mut Cursor<'a>, sink: &mut impl Sink<'a>) -> Result<(), SyntaxError> {
    let start = *at;
    at.expect('{')?;
    let mut has_map = false;
    loop {
        if at.eat_word("\"version\"") {
            at.expect(':')?;
            let place = *at;
            if at.number("the version")? != 1 {
                return Err(place.error("only version 1 of the task map is known"));
            }
        } else if !has_map && at.eat_word("\"map\"") {
            at.expect(':')?;
            rows(at, sink)?;
            has_map = true;
        } else {
            return Err(at.expected("the key \"version\" or one key \"map\""));
        }
        if at.list_ends('}')? {
            return if has_map { Ok(()) } else { Err(start.error("the object has no \"map\"")) };
        }
    }
}
