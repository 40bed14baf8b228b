//! Why a source could not be read.

use std::{fmt, io};

use crate::syntax::SyntaxError;

/// A source that cannot be read, is malformed, or does not fit the others.
///
/// It displays as the source's name, the place if there is one, and the cause.
#[derive(Clone, Debug)]
pub struct Error {
    name: Option<String>,
    cause: Box<Cause>,
}

#[derive(Clone, Debug)]
enum Cause {
    Syntax(SyntaxError),
    Other(String),
}

impl Error {
    pub(super) fn new(cause: impl fmt::Display) -> Self {
        Self { name: None, cause: Box::new(Cause::Other(plain(cause))) }
    }

    /// A fault at `part`, which is a slice of `text`.
    pub(super) fn at(text: &str, part: &str, cause: impl Into<String>) -> Self {
        SyntaxError::at(text, part, cause).into()
    }

    pub(super) fn unreadable(path: impl fmt::Display, cause: &io::Error) -> Self {
        Self::new(format_args!("cannot read {path}: {cause}"))
    }

    pub(super) fn too_many(things: &str, limit: usize) -> Self {
        Self::new(format_args!("more than the limit of {limit} {things}"))
    }

    /// Says which source the fault is in. Names add up, the outermost first.
    #[doc(hidden)]
    pub fn within(mut self, name: impl fmt::Display) -> Self {
        self.name = Some(match self.name {
            Some(inner) => format!("{}: {inner}", plain(name)),
            None => plain(name),
        });
        self
    }

    /// The place of the fault, if it has one in some text.
    pub fn syntax(&self) -> Option<&SyntaxError> {
        match &*self.cause {
            Cause::Syntax(error) => Some(error),
            Cause::Other(_) => None,
        }
    }
}

/// Text without control characters, which the paths in an archive and a snapshot's notes may hold.
pub(super) fn plain(text: impl fmt::Display) -> String {
    text.to_string().replace(char::is_control, " ")
}

impl From<SyntaxError> for Error {
    fn from(error: SyntaxError) -> Self {
        Self { name: None, cause: Box::new(Cause::Syntax(error)) }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(name) = &self.name {
            write!(f, "{name}: ")?;
        }
        match &*self.cause {
            Cause::Syntax(error) => error.fmt(f),
            Cause::Other(cause) => f.write_str(cause),
        }
    }
}

impl std::error::Error for Error {}
