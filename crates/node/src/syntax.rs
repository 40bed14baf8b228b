//! Errors in text that point at the place.

use std::borrow::Cow;
use std::fmt;
use std::io::{self, Read};

/// How many characters of a long line are shown on each side of the place.
const CONTEXT: usize = 36;

/// A fault in some text. It displays as the cause, the line, and a caret under the place.
///
/// ```
/// # use topobind_node as topobind;
/// let error = "0-3,x".parse::<topobind::idset::IdSet>().unwrap_err();
/// assert_eq!((error.line(), error.column()), (1, 5));
/// assert!(error.to_string().ends_with("  0-3,x\n      ^"));
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SyntaxError {
    message: String,
    line: usize,
    column: usize,
    /// The part of the line before the place, and the part from it on.
    excerpt: (String, String),
}

impl SyntaxError {
    /// A fault at a byte offset of `text`.
    #[doc(hidden)]
    pub fn new(text: &str, offset: usize, message: impl Into<String>) -> Self {
        let offset = (0..=offset.min(text.len())).rfind(|at| text.is_char_boundary(*at));
        let (before, after) = text.split_at(offset.unwrap_or(0));
        let head = before.rsplit('\n').next().unwrap_or_default();
        let tail = after.lines().next().unwrap_or_default();
        let width = head.chars().count();
        let shown = |c: char| if c.is_control() { ' ' } else { c };

        let mut left = String::from(if width > CONTEXT { "..." } else { "" });
        left.extend(head.chars().skip(width.saturating_sub(CONTEXT)).map(shown));
        let mut right: String = tail.chars().take(CONTEXT).map(shown).collect();
        if tail.chars().nth(CONTEXT).is_some() {
            right.push_str("...");
        }
        Self {
            // A library's message may quote the input, escape sequences and all.
            message: message.into().replace(char::is_control, " "),
            line: before.bytes().filter(|byte| *byte == b'\n').count() + 1,
            column: width + 1,
            excerpt: (left, right),
        }
    }

    /// A fault at the start of `part`, which is a slice of `text`.
    #[doc(hidden)]
    pub fn at(text: &str, part: &str, message: impl Into<String>) -> Self {
        let offset = part.as_ptr().addr().wrapping_sub(text.as_ptr().addr());
        Self::new(text, offset, message)
    }

    /// The cause, on one line and without the place.
    pub fn message(&self) -> &str {
        &self.message
    }

    /// The line of the fault, from 1.
    pub fn line(&self) -> usize {
        self.line
    }

    /// The column of the fault in characters, from 1.
    pub fn column(&self) -> usize {
        self.column
    }
}

impl fmt::Display for SyntaxError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (left, right) = &self.excerpt;
        writeln!(f, "line {}, column {}: {}", self.line, self.column, self.message)?;
        write!(f, "  {left}{right}\n  {:1$}^", "", left.chars().count())
    }
}

impl std::error::Error for SyntaxError {}

/// Bytes as text: UTF-8, or UTF-16 if a byte-order mark says so. The mark is dropped.
#[doc(hidden)]
pub fn decode(bytes: &[u8]) -> Cow<'_, str> {
    encoding_rs::UTF_8.decode(bytes).0
}

/// All of `reader`, or an error as soon as it gives more than `limit` bytes.
#[doc(hidden)]
pub fn read_limited(reader: impl Read, limit: usize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    reader.take(limit as u64 + 1).read_to_end(&mut bytes)?;
    if bytes.len() > limit {
        let size = if limit >= 1 << 20 {
            format!("{} MiB", limit >> 20)
        } else {
            format!("{limit} bytes")
        };
        return Err(io::Error::new(
            io::ErrorKind::FileTooLarge,
            format!("larger than the limit of {size}"),
        ));
    }
    Ok(bytes)
}

/// Someone else's text, made fit for a one-line message: in quotes, escaped, and cut if long.
#[doc(hidden)]
pub fn quoted(text: &str) -> String {
    const MOST: usize = 80;
    let head: String = text.chars().take(MOST).collect();
    format!("{head:?}{}", if head.len() < text.len() { "..." } else { "" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_caret_stands_under_the_place() {
        let text = "first\r\n\té = x\r\nlast";
        let error = SyntaxError::at(text, &text[13..], "expected a number");
        assert_eq!(error.to_string(), "line 2, column 6: expected a number\n   é = x\n       ^");
    }

    #[test]
    fn a_long_line_is_cut_around_the_place() {
        let text = format!("{}!{}", "a".repeat(5000), "b".repeat(5000));
        let shown = SyntaxError::new(&text, 5000, "no").to_string();
        let lines: Vec<&str> = shown.lines().collect();
        assert_eq!(lines[1].find('!'), lines[2].find('^'));
        assert!(lines[1].len() < 100);
    }

    #[test]
    fn byte_order_marks_are_obeyed_and_dropped() {
        assert_eq!(decode(b"\xef\xbb\xbf0-3"), "0-3");
        assert_eq!(decode(b"\xfe\xff\x000\0-\x003"), "0-3");
        assert_eq!(decode(b"\xff\xfe0\0-\x003\0"), "0-3");
    }

    #[test]
    fn endless_input_stops_at_the_limit() {
        let error = read_limited(io::repeat(0), 1 << 20).unwrap_err();
        assert_eq!(error.to_string(), "larger than the limit of 1 MiB");
        assert_eq!(read_limited(&b"abc"[..], 3).unwrap(), b"abc");
    }

    #[test]
    fn quoted_text_is_one_short_line() {
        assert_eq!(quoted("a\n%n"), r#""a\n%n""#);
        assert_eq!(quoted(&"x".repeat(100_000)).len(), 85);
    }
}
