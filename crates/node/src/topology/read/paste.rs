//! Text as it comes out of terminals, mail and web pages.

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
pub(super) fn clean(text: &str) -> String {
    let mut plain = String::with_capacity(text.len());
    let mut rest = text;
    while let Some(next) = rest.chars().next() {
        if matches!(next, '[' | '^' | '\u{1b}' | '\u{241b}' | '\u{fffd}')
            && let Ok((after, _)) = control_sequence(rest)
        {
            rest = after;
            continue;
        }
        rest = &rest[next.len_utf8()..];
        match next {
            '\r' if rest.starts_with(['\r', '\n']) => {}
            '\r' => plain.push('\n'),
            '\u{feff}' | '\u{200b}' => {}
            '\u{a0}' | '\u{2002}'..='\u{200a}' | '\u{202f}' | '\u{3000}' => plain.push(' '),
            _ => plain.push(next),
        }
    }
    plain
}

/// The lines that hold something, without their indentation or a mail's quote marks.
pub(super) fn lines(text: &str) -> impl DoubleEndedIterator<Item = &str> + Clone {
    let lines = text.split('\n').map(|line| line.trim_start_matches([' ', '\t', '>']));
    lines.filter(|line| !line.is_empty())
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
