//! The text that the vendors' SMI tools print. All of them draw tables of GPUs against GPUs.
//!
//! A table is found by its own words and not by its place in a line, so a log's prefix and the
//! text around it do not matter. Its cells are read by the vocabulary in [`grammar`], so the blanks,
//! tabs or bars between them may be missing.

mod affinity;
mod amd;
mod grammar;
mod nvidia;

use super::paste;
use crate::syntax::quoted;
use crate::topology::{Error, Facts};

/// `None` if the text holds no row of these tools' output.
pub(super) fn read(text: &str) -> Result<Option<Facts>, Error> {
    if let Some(row) = intel_row(text) {
        let cause = "this is the matrix of xpu-smi, and Intel GPUs are not supported";
        return Err(Error::at(text, row, cause));
    }
    match nvidia::read(text)? {
        None => amd::read(text),
        facts => Ok(facts),
    }
}

/// The first row of `xpu-smi topology -m`, which starts `GPU 0/0 S`.
fn intel_row(text: &str) -> Option<&str> {
    const NAME: &str = "GPU 0/0";
    let mut rows = text.match_indices(NAME).map(|(at, _)| &text[at..]);
    rows.find(|row| grammar::word(grammar::skip_gap(&row[NAME.len()..])) == "S")
}

/// The refusal of a text that ends with a table's first line.
pub(super) fn lone_header(text: &str) -> Option<Error> {
    let header = grammar::from_first_column(paste::lines(text).next_back()?)?;
    Some(Error::at(text, header, "the table is cut off: it has no rows"))
}

const NO_HEADER: &str = "the table's first line, which names the columns, is missing";
const NO_COLUMN: &str = "this cell has no column; is the first line cut off?";

/// Checks that these columns are named `GPU0`, `GPU1` and so on.
fn check_gpu_columns(text: &str, names: &[&str]) -> Result<(), Error> {
    match names.iter().enumerate().find(|(at, name)| name["GPU".len()..].parse() != Ok(*at)) {
        Some((at, name)) => Err(Error::at(text, name, format!("expected the column GPU{at}"))),
        None => Ok(()),
    }
}

/// A row of a table.
#[derive(Clone, Copy)]
struct Row<'a> {
    name: &'a str,
    /// The rest of its line.
    cells: &'a str,
}

impl<'a> Row<'a> {
    /// The row called `name`, if `line` is that.
    fn named(name: &str, line: &'a str) -> Option<Self> {
        let start = grammar::from_row_name(line)?;
        let (found, cells) = start.split_at_checked(name.len())?;
        found.eq_ignore_ascii_case(name).then_some(Self { name: found, cells })
    }

    fn cut_off(self, text: &str, found: usize, wanted: usize) -> Error {
        let name = self.name;
        let cause =
            format!("the row of {name} is cut off or wrapped: it has {found} of {wanted} cells");
        Error::at(text, paste::end_of(self.cells), cause)
    }
}

/// The rows with these names, from the lines after `header`. Rules, and a log's other lines, may
/// stand between them.
fn rows<'a>(
    text: &str,
    header: &'a str,
    lines: &mut impl Iterator<Item = &'a str>,
    names: &[&str],
) -> Result<Vec<Row<'a>>, Error> {
    let mut rows: Vec<Row<'a>> = Vec::new();
    for name in names {
        let last = rows.last().map_or(header, |row| row.cells);
        let Some(line) = lines.find(|line| grammar::may_belong_to_table(line)) else {
            let cause = format!("the table is cut off before the row of {name}");
            return Err(Error::at(text, paste::end_of(last), cause));
        };
        let Some(start) = grammar::from_row_name(line) else {
            let cause = "this line is cut off or wrapped: the next one holds cells, but is no row";
            return Err(Error::at(text, paste::end_of(last), cause));
        };
        let Some(row) = Row::named(name, line) else {
            let cause = format!(
                "expected the row of {name}, not {}: the table is cut off or wrapped, or mixed \
                 with another",
                quoted(grammar::word(start))
            );
            return Err(Error::at(text, start, cause));
        };
        rows.push(row);
    }
    Ok(rows)
}
