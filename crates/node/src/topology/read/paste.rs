//! Text as it comes out of terminals, mail and web pages.

use std::borrow::Cow;

use nom::Parser;
use nom::branch::alt;
use nom::bytes::complete::{tag, take_while_m_n};
use nom::character::complete::{char, one_of, satisfy};
use nom::combinator::{opt, recognize};

/// A terminal's control sequence, also as editors and browsers show it.
fn control_sequence(input: &str) -> nom::IResult<&str, &str> {
    let escape = || alt((tag("\u{1b}"), tag("^["), tag("\u{241b}"), tag("\u{fffd}")));
    let parameters = take_while_m_n(0, 32, |c: char| c.is_ascii_digit() || c == ';' || c == '?');
    let style = (escape(), char('['), parameters, satisfy(|c| c.is_ascii_alphabetic()));
    let title =
        (tag("\u{1b}]"), take_while_m_n(0, 256, |c: char| !c.is_control()), opt(char('\u{7}')));
    let character_set = tag("\u{1b}(B");
    // nvidia-smi underlines its header, and the escape character is often lost on the way.
    let underline = (char('['), one_of("04"), char('m'));
    alt((recognize(style), recognize(title), character_set, recognize(underline))).parse(input)
}

/// The text without colours, and with plain blanks and line ends. Lines keep their numbers.
pub(super) fn clean(text: &str) -> Cow<'_, str> {
    let odd = |byte: u8| byte == 0x1b || byte == b'\r' || byte == b'^' || !byte.is_ascii();
    if !text.bytes().fold(false, |found, byte| found | odd(byte))
        && !text.contains("[0m")
        && !text.contains("[4m")
    {
        return Cow::Borrowed(text);
    }
    let mut plain = String::with_capacity(text.len());
    let mut rest = text;
    while let Some(next) = rest.chars().next() {
        let after = &rest[next.len_utf8()..];
        // The grammar is tried only where its second character stands, which keeps junk cheap.
        let may_be_control = match next {
            '[' => matches!(after.as_bytes(), [b'0' | b'4', b'm', ..]),
            '^' => after.starts_with("[["),
            '\u{1b}' | '\u{241b}' | '\u{fffd}' => after.starts_with(['[', ']', '(']),
            _ => false,
        };
        if may_be_control && let Ok((after, _)) = control_sequence(rest) {
            rest = after;
            continue;
        }
        rest = after;
        match next {
            '\r' if rest.starts_with(['\r', '\n']) => {}
            '\r' => plain.push('\n'),
            '\u{feff}' | '\u{200b}' => {}
            '\u{a0}' | '\u{2002}'..='\u{200a}' | '\u{202f}' | '\u{3000}' => plain.push(' '),
            _ => plain.push(next),
        }
    }
    Cow::Owned(plain)
}

/// The lines that hold something, without their indentation or a mail's quote marks.
pub(super) fn lines(text: &str) -> Lines<'_> {
    Lines(text)
}

/// It looks at bytes itself: `str::lines` takes several times as long over short lines.
#[derive(Clone)]
pub(super) struct Lines<'a>(&'a str);

fn is_margin(byte: u8) -> bool {
    matches!(byte, b' ' | b'\t' | b'>' | b'\n')
}

impl<'a> Iterator for Lines<'a> {
    type Item = &'a str;

    fn next(&mut self) -> Option<&'a str> {
        let text = std::mem::take(&mut self.0);
        let text = &text[text.bytes().position(|byte| !is_margin(byte))?..];
        let line;
        (line, self.0) =
            text.split_at(text.bytes().position(|byte| byte == b'\n').unwrap_or(text.len()));
        Some(line)
    }
}

impl DoubleEndedIterator for Lines<'_> {
    fn next_back(&mut self) -> Option<Self::Item> {
        let text = std::mem::take(&mut self.0);
        let last = text.bytes().rposition(|byte| !is_margin(byte))?;
        let start = text.as_bytes()[..last].iter().rposition(|byte| *byte == b'\n').unwrap_or(0);
        self.0 = &text[..start];
        Lines(&text[start..]).next()
    }
}

/// Where `part`, a slice of `text`, begins in it.
pub(super) fn offset(text: &str, part: &str) -> usize {
    part.as_ptr().addr() - text.as_ptr().addr()
}

/// The empty slice at the end of `part`, to point at what is missing there.
pub(super) fn end_of(part: &str) -> &str {
    let part = part.trim_end();
    &part[part.len()..]
}
