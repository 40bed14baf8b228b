//! The tokens of the map notations, and errors at their places.

use std::fmt::Display;

use nom::Parser;
use nom::bytes::complete::tag_no_case;
use nom::character::complete::digit1;
use topobind_node::syntax::SyntaxError;

use super::MAX_TEXT;

type Failed<'a> = nom::error::Error<&'a str>;

/// A place in some text, always past any blanks.
#[derive(Clone, Copy)]
pub(super) struct Cursor<'a> {
    whole: &'a str,
    pub rest: &'a str,
}

impl<'a> Cursor<'a> {
    /// The start of `text`, if that is within the limit.
    pub(super) fn new(text: &'a str) -> Result<Self, SyntaxError> {
        if text.len() > MAX_TEXT {
            let message = format!("the text is longer than the limit of {} MiB", MAX_TEXT >> 20);
            return Err(SyntaxError::new(text, 0, message));
        }
        Ok(Self { whole: text, rest: text.trim() })
    }

    /// The start of `part`, a slice of the same text, which then ends where the part does.
    pub(super) fn within(self, part: &'a str) -> Self {
        Self { rest: part.trim(), ..self }
    }

    /// The value in `text`, without what pasting from a shell or a log puts around it.
    pub(super) fn pasted(text: &'a str) -> Result<Self, SyntaxError> {
        let start = Self::new(text)?;
        let wrapping = |c: char| c.is_whitespace() || "'\"`\u{feff}\0".contains(c);
        let line = start.rest.trim_start_matches(wrapping);
        // A log's time stamp has brackets too, so it is a comma that shows a Flux map has begun.
        let head = line.bytes().take_while(|byte| !b"({,\n".contains(byte)).count();
        let name = line[..head].rfind('=').map_or(0, |equals| equals + 1);
        Ok(start.within(line[name..].trim_matches(wrapping)))
    }

    fn advance(&mut self, rest: &'a str) {
        // Most maps have no blanks at all.
        let plain = rest.as_bytes().first().is_some_and(u8::is_ascii_graphic);
        self.rest = if plain { rest } else { rest.trim_start() };
    }

    pub(super) fn at_digit(&self) -> bool {
        self.rest.starts_with(|c: char| c.is_ascii_digit())
    }

    /// Passes a character if it comes next.
    pub(super) fn eat(&mut self, token: char) -> bool {
        self.rest.strip_prefix(token).map(|rest| self.advance(rest)).is_some()
    }

    /// Passes a word, in any letter case, if it comes next.
    pub(super) fn eat_word(&mut self, word: &str) -> bool {
        let found = tag_no_case::<_, _, Failed>(word).parse(self.rest);
        found.map(|(rest, _)| self.advance(rest)).is_ok()
    }

    pub(super) fn expect(&mut self, token: char) -> Result<(), SyntaxError> {
        if self.eat(token) { Ok(()) } else { Err(self.expected(format_args!("\"{token}\""))) }
    }

    /// After an element of a list: passes a comma, `close` or both, and says whether the list ended.
    pub(super) fn list_ends(&mut self, close: char) -> Result<bool, SyntaxError> {
        match (self.eat(','), self.eat(close)) {
            (false, false) => Err(self.expected(format_args!("\",\" or \"{close}\""))),
            (_, closed) => Ok(closed),
        }
    }

    /// A decimal number. `what` names it in an error.
    pub(super) fn number(&mut self, what: &str) -> Result<u32, SyntaxError> {
        match digit1::<_, Failed>(self.rest) {
            Ok((rest, digits)) => {
                let number =
                    digits.parse().map_err(|_| self.error(format_args!("{what} is too large")))?;
                self.advance(rest);
                Ok(number)
            }
            Err(_) if self.rest.starts_with('-') => {
                Err(self.error(format_args!("{what} cannot be negative")))
            }
            Err(_) => Err(self.expected(what)),
        }
    }

    /// A number above 0.
    pub(super) fn positive(&mut self, what: &str) -> Result<u32, SyntaxError> {
        let place = *self;
        match self.number(what)? {
            0 => Err(place.error(format_args!("{what} must be at least 1"))),
            number => Ok(number),
        }
    }

    /// Accepts only the end of the text, or the punctuation that ends a value in a log.
    pub(super) fn finish(&self) -> Result<(), SyntaxError> {
        let rest = self.rest.trim_start_matches(|c: char| c.is_whitespace() || ",;'\"".contains(c));
        if rest.is_empty() { Ok(()) } else { Err(self.within(rest).error("text after the end")) }
    }

    #[cold]
    pub(super) fn expected(&self, what: impl Display) -> SyntaxError {
        let cut = if self.rest.is_empty() { "the text is cut off: " } else { "" };
        self.error(format_args!("{cut}expected {what}"))
    }

    #[cold]
    pub(super) fn error(&self, message: impl Display) -> SyntaxError {
        self.error_at(self.offset(), message)
    }

    /// The place in bytes. The limit on the text keeps it small.
    pub(super) fn offset(&self) -> u32 {
        self.rest.as_ptr().addr().wrapping_sub(self.whole.as_ptr().addr()) as u32
    }

    /// An error at an earlier [`offset`](Self::offset).
    #[cold]
    pub(super) fn error_at(&self, offset: u32, message: impl Display) -> SyntaxError {
        SyntaxError::new(self.whole, offset as usize, message.to_string())
    }
}
