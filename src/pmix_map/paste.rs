//! Finding a map in a log's lines, a command line or a shell's variables.

use nom::Parser;
use nom::branch::alt;
use nom::bytes::complete::{tag, tag_no_case};
use nom::character::complete::{char, digit1, multispace0, one_of};
use nom::combinator::{opt, recognize};
use topobind_node::syntax::SyntaxError;

use super::cursor::Cursor;
use super::grammar::{self, Sink};

/// The most bytes of other text on either side of a map.
const MAX_AROUND: usize = 16 << 20;

type Parsed<'a> = nom::IResult<&'a str, &'a str, ()>;

/// Reads the map in `text`, and gives the part of the text that it is.
pub(super) fn read<'a>(text: &'a str, sink: &mut impl Sink<'a>) -> Result<Cursor<'a>, SyntaxError> {
    let whole = Cursor::new(text)?;
    let Some(start) = find(text) else {
        // What is left is "unknown" or malformed, and then stands alone or after a name.
        let start = Cursor::pasted(text)?;
        let end = grammar::items(start, sink)?;
        end.finish()?;
        return Ok(start.within(&start.rest[..start.rest.len() - end.rest.len()]));
    };
    let from_start = whole.within(&text[start..]);
    let end = grammar::items(from_start, sink)?;
    let map = from_start.within(&from_start.rest[..from_start.rest.len() - end.rest.len()]);
    let after = &text[start + map.rest.len()..];
    if after.len() > MAX_AROUND {
        let limit = MAX_AROUND >> 20;
        return Err(end.error(format_args!("more than the limit of {limit} MiB after the map")));
    } else if belongs_to_map(&text[..start], after) {
        return Err(whole.within(after.trim_start_matches(',')).error("text after the end"));
    }
    // A launcher logs the map once for each node.
    let mut rest = after;
    while let Some(next) = find(rest) {
        let Some(later) = rest[next..].strip_prefix(map.rest) else {
            let word = rest[..next].rsplit(char::is_whitespace).next().unwrap_or_default();
            let place = whole.within(&rest[next - word.len()..]);
            return Err(place.error("text after the end holds another map; give only one"));
        };
        rest = later;
    }
    Ok(map)
}

/// Where the first map starts.
fn find(text: &str) -> Option<usize> {
    let brackets = text.match_indices(['(', '[', '{']).map(|(at, _)| at);
    brackets.take_while(|at| *at < MAX_AROUND).find(|at| start(&text[*at..]).is_ok())
}

/// As much of a map as tells it from other text. Open MPI's `[[42,1],0]` is a process's name.
fn start(input: &str) -> Parsed<'_> {
    let blanks = |input| -> Parsed<'_> { Ok((str::trim_start(input), "")) };
    let sign = |sign| (char(sign), blanks);
    let field = || (digit1, blanks, sign(','));
    let vector = (sign('('), tag_no_case("vector"), blanks, char(','));
    let rows = (sign('['), sign('['), field(), field(), field());
    let key = alt((tag("\"version\""), tag("\"map\"")));
    let wrapped = (sign('{'), key, blanks, sign(':'), one_of("0123456789["));
    alt((recognize(vector), recognize(rows), recognize(wrapped))).parse(input)
}

/// Whether the text `after` a map shows that a stray bracket ended the map too soon.
fn belongs_to_map(before: &str, after: &str) -> bool {
    let block = (multispace0, opt(char(',')), multispace0, one_of("(["), digit1, char(','));
    let mut more = alt((recognize(block), recognize((opt(one_of(",xX")), digit1))));
    let parsed: Parsed<'_> = more.parse(after);
    if parsed.is_ok() {
        return true;
    }
    // Its line may close only the brackets that the text before it has opened.
    let nest = |depth: usize, byte: u8| match byte {
        b'(' | b'[' => Some(depth + 1),
        b')' | b']' => depth.checked_sub(1),
        _ => Some(depth),
    };
    let open = before.bytes().fold(0, |depth, byte| nest(depth, byte).unwrap_or(0));
    after.bytes().take_while(|byte| *byte != b'\n').try_fold(open, nest).is_none()
}
