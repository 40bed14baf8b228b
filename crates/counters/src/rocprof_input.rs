//! rocprof's input file: `pmc:` lines, and the filters that apply to all of them.

use nom::Parser;
use nom::character::complete::{alpha1, char, space0};
use nom::sequence::terminated;
use topobind_node::syntax::SyntaxError;

use super::{MAX_METRICS, check_size};

/// The lines, other than `pmc:`, that rocprof knows. The first three are its filters.
const KEPT: [&str; 4] = ["range", "gpu", "kernel", "hsa"];

/// What an input file asks for.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Input {
    /// The names on all `pmc:` lines, in order.
    pub metrics: Vec<String>,
    /// The other lines in order, as keys and values.
    pub filters: Vec<(&'static str, String)>,
}

/// Reads a file. Blanks or commas separate names, and `#` starts a comment.
pub fn parse(text: &str) -> Result<Input, SyntaxError> {
    check_size(text)?;
    let mut input = Input::default();
    let mut has_pmc = false;
    let lines = text.trim_start_matches('\u{feff}').split(['\n', '\r']);
    for line in lines
        .map(|line| line.split('#').next().unwrap_or(line).trim())
        .filter(|line| !line.is_empty())
    {
        let unknown = || {
            SyntaxError::at(
                text,
                line,
                format!("expected a line that starts with pmc:, {}:", KEPT.join(":, ")),
            )
        };
        let (value, key) = key(line).map_err(|_| unknown())?;
        if key.eq_ignore_ascii_case("pmc") {
            has_pmc = true;
            input.metrics.extend(names(value).take(MAX_METRICS + 1).map(str::to_owned));
        } else {
            let key =
                KEPT.into_iter().find(|kept| key.eq_ignore_ascii_case(kept)).ok_or_else(unknown)?;
            input.filters.push((key, value.trim_start().to_owned()));
        }
        if input.metrics.len() + input.filters.len() > MAX_METRICS {
            return Err(SyntaxError::at(
                text,
                line,
                format!("more than the limit of {MAX_METRICS} names and filters"),
            ));
        }
    }
    if has_pmc { Ok(input) } else { Err(SyntaxError::new(text, 0, "there is no pmc: line")) }
}

fn key(line: &str) -> nom::IResult<&str, &str> {
    terminated(alpha1, (space0, char(':'))).parse(line)
}

/// The names in a list that blanks or commas separate.
pub fn names(list: &str) -> impl Iterator<Item = &str> {
    list.split(|c: char| c == ',' || c.is_whitespace()).filter(|name| !name.is_empty())
}
