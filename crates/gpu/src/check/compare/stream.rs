//! Cutting a stream into reports, although `srun` mixes the lines of many nodes.

use std::collections::HashMap;
use std::io::{BufRead, Read};

use anstream::adapter::StripBytes;
use topobind_node::syntax::quoted;
use topobind_node::verdict::one_line;

use super::CompareError;

/// The most bytes in one report.
const REPORT_LIMIT: usize = 16 << 20;
/// The most bytes in all reports that have begun and not ended.
const OPEN_LIMIT: usize = 128 << 20;
/// The most bytes of blanks and messages in a row.
const GAP_LIMIT: usize = 8 << 20;
/// A longer line is read in parts.
const PART: u64 = 64 << 10;
const DEPTH_LIMIT: u32 = 32;
/// How many writers may be amid a report at once.
const WRITER_LIMIT: usize = 100_000;

/// How `check` begins a report. Within one, JSON would escape the quotes.
const HEAD: &[u8] = b"{\"version\":1,\"node\":";

/// The first line of a report that is cut off, and its node.
type Cut = (usize, Option<String>);

/// The report that one writer is amid.
#[derive(Default)]
struct Open {
    text: Vec<u8>,
    first_line: usize,
    depth: u32,
    in_string: bool,
    escaped: bool,
}

impl Open {
    fn into_cut(self) -> Cut {
        let name = node(&self.text, HEAD).map(|name| String::from_utf8_lossy(&name[1..]));
        (self.first_line, name.map(|name| one_line(&name, 128)))
    }

    /// Takes bytes up to the end of the report, and tells how many.
    fn take(&mut self, bytes: &[u8]) -> usize {
        let mut ends = |byte: &u8| {
            match (self.in_string, byte) {
                (true, _) if self.escaped => self.escaped = false,
                (true, b'\\') => self.escaped = true,
                (_, b'"') => self.in_string = !self.in_string,
                (false, b'{' | b'[') => self.depth += 1,
                (false, b'}' | b']') => self.depth -= 1,
                _ => {}
            }
            self.depth == 0 || self.depth > DEPTH_LIMIT
        };
        let count = bytes.iter().position(&mut ends).map_or(bytes.len(), |last| last + 1);
        self.text.extend_from_slice(&bytes[..count]);
        count
    }
}

/// The label that `srun --label`, pdsh or clush puts before a line, and the rest of it.
fn label(line: &[u8]) -> Option<(&[u8], &[u8])> {
    let line = line.trim_ascii_start();
    let length = line.iter().position(|x| !x.is_ascii_alphanumeric() && !b"._-".contains(x))?;
    let rest = line[length..].strip_prefix(b": ")?;
    (length > 0).then_some((&line[..length], rest))
}

/// The node's name, with its opening quote, in a line that starts with `key`.
fn node<'a>(line: &'a [u8], key: &[u8]) -> Option<&'a [u8]> {
    let name = line.strip_prefix(key)?;
    Some(&name[..=name.get(1..)?.iter().position(|byte| *byte == b'"')?])
}

#[derive(Default)]
struct Splitter {
    open: HashMap<Vec<u8>, Open>,
    open_bytes: usize,
    /// The bytes read since the last that belonged to a report.
    gap: usize,
    /// Who wrote the current line: a label, or a node's name after a quote.
    writer: Vec<u8>,
    /// Whether the rest of the line is a message, not JSON.
    skipping: bool,
    line: usize,
    cut: Vec<Cut>,
}

impl Splitter {
    /// Finds out whose line this is, and gives its content.
    fn start_line<'a>(&mut self, line: &'a [u8]) -> &'a [u8] {
        self.line += 1;
        let line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line);
        let (writer, content) = match label(line) {
            Some((name, rest)) => {
                let json =
                    self.open.contains_key(name) || rest.trim_ascii_start().starts_with(b"{");
                self.skipping = !json || label(rest).is_some();
                (if self.skipping { None } else { Some(name) }, rest)
            }
            None => {
                self.skipping = false;
                let entry = node(line, b"{\"node\":").filter(|name| self.open.contains_key(*name));
                (entry.or_else(|| node(line, HEAD)), line)
            }
        };
        if let Some(writer) = writer {
            writer.clone_into(&mut self.writer);
        }
        content
    }

    fn feed(
        &mut self,
        mut bytes: &[u8],
        each: &mut impl FnMut(&[u8], usize) -> Result<(), CompareError>,
    ) -> Result<(), CompareError> {
        let fault = |line, cause: &str| Err(CompareError::at(line, cause));
        while !bytes.is_empty() {
            let Some(open) = self.open.get_mut(&self.writer) else {
                // Reports may stand in an array, as `jq --slurp` writes them.
                let between = |byte: &u8| byte.is_ascii_whitespace() || b"[,]".contains(byte);
                bytes = &bytes[bytes.iter().take_while(|byte| between(byte)).count()..];
                match bytes.first() {
                    None => {}
                    Some(b'{') if self.open.len() < WRITER_LIMIT => {
                        let open = Open { first_line: self.line, ..Open::default() };
                        self.open.insert(self.writer.clone(), open);
                    }
                    Some(b'{') => {
                        return fault(self.line, "more than 100000 reports are unfinished");
                    }
                    Some(_) => {
                        let found = quoted(String::from_utf8_lossy(bytes).trim_end());
                        return fault(
                            self.line,
                            &format!("expected a report of `topobind check --json`, found {found}"),
                        );
                    }
                }
                continue;
            };
            // Where the writer begins another report, the open one was cut off.
            let from = usize::from(open.text.is_empty());
            let is_head = |at: &usize| bytes[*at] == b'{' && bytes[*at..].starts_with(HEAD);
            let next_head = (from..bytes.len()).find(is_head);
            if next_head == Some(0) {
                self.open_bytes -= open.text.len();
                self.cut.extend(self.open.remove(&self.writer).map(Open::into_cut));
                if self.cut.len() > WRITER_LIMIT {
                    return fault(self.line, "more than 100000 reports are unfinished");
                }
                if self.writer.starts_with(b"\"")
                    && let Some(name) = node(bytes, HEAD)
                {
                    name.clone_into(&mut self.writer);
                }
                continue;
            }
            let count = open.take(&bytes[..next_head.unwrap_or(bytes.len())]);
            bytes = &bytes[count..];
            (self.open_bytes, self.gap) = (self.open_bytes + count, 0);
            if open.depth > DEPTH_LIMIT {
                return fault(self.line, "the report nests deeper than the limit of 32");
            } else if open.text.len() > REPORT_LIMIT {
                return fault(open.first_line, "the report is larger than the limit of 16 MiB");
            } else if self.open_bytes > OPEN_LIMIT {
                return fault(self.line, "the unfinished reports pass the limit of 128 MiB");
            } else if open.depth == 0 {
                each(&open.text, open.first_line)?;
                self.open_bytes -= open.text.len();
                self.open.remove(&self.writer);
            }
        }
        Ok(())
    }
}

/// Calls `each` with the text of every report and the line on which it starts. Returns those that
/// are cut off.
pub(super) fn split(
    mut reader: impl BufRead,
    mut each: impl FnMut(&[u8], usize) -> Result<(), CompareError>,
) -> Result<Vec<Cut>, CompareError> {
    let mut splitter = Splitter::default();
    let (mut part, mut plain) = (Vec::new(), Vec::new());
    // Set from a line's first colour code on, as `jq -C` and grep write them.
    let mut colours = None;
    loop {
        let starts_line = part.last().is_none_or(|last| *last == b'\n');
        part.clear();
        if reader.by_ref().take(PART).read_until(b'\n', &mut part)? == 0 {
            break;
        }
        if starts_line {
            colours = None;
        }
        let mut content = &part[..];
        if colours.is_some() || part.contains(&0x1b) {
            plain.clear();
            plain.extend(colours.get_or_insert_with(StripBytes::new).strip_next(&part).flatten());
            content = &plain;
        }
        if starts_line {
            content = splitter.start_line(content);
        }
        splitter.gap += part.len();
        if !splitter.skipping {
            splitter.feed(content, &mut each)?;
        }
        if splitter.gap > GAP_LIMIT {
            return Err(CompareError::at(
                splitter.line,
                "more than the limit of 8 MiB without a report",
            ));
        }
    }
    splitter.cut.extend(splitter.open.into_values().map(Open::into_cut));
    splitter.cut.sort();
    Ok(splitter.cut)
}
