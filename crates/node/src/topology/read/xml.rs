//! What the two XML formats share: limits, and errors that point at an element.

use std::str::FromStr;

use roxmltree::{Document, Node, ParsingOptions};

use super::paste;
use crate::idset::IdSet;
use crate::syntax::{SyntaxError, quoted};
use crate::topology::{Error, Facts, limits};

/// Reads the document that starts `xml`. That is a slice of `text`, in which faults are placed.
/// Also gives the document's length.
pub(super) fn read(
    text: &str,
    xml: &str,
    root: fn(Element<'_>) -> Result<Facts, Error>,
) -> Result<(Facts, usize), Error> {
    let xml = &xml[..measure(text, xml)?];
    let options = ParsingOptions { allow_dtd: true, ..ParsingOptions::default() };
    let document = Document::parse_with_options(xml, options).map_err(|error| {
        let place = error.pos();
        let line = xml.split('\n').nth((place.row as usize).saturating_sub(1)).unwrap_or(xml);
        let column =
            line.char_indices().nth((place.col as usize).saturating_sub(1)).map_or(0, |(at, _)| at);
        let cause: String =
            error.to_string().replace(&format!(" at {place}"), "").chars().take(200).collect();
        Error::at(text, &line[column..], format!("malformed XML: {cause}"))
    })?;
    Ok((root(Element { text, node: document.root_element() })?, xml.len()))
}

/// The length of the document, after which a shell's prompt may follow. Checks the limits first,
/// since the parser recurses, and compares each attribute of an element with all the others.
fn measure(text: &str, xml: &str) -> Result<usize, Error> {
    let cut_off = || Error::at(text, paste::end_of(xml), "the XML is cut off");
    let (mut depth, mut tags, mut rest) = (0usize, 0, xml);
    loop {
        rest = &rest[rest.find('<').ok_or_else(cut_off)?..];
        let here = rest;
        let refuse =
            |things, limit| Err(Error::at(text, here, Error::too_many(things, limit).to_string()));
        tags += usize::from(!rest.starts_with("</"));
        if tags > limits::XML_ELEMENTS {
            return refuse("XML elements", limits::XML_ELEMENTS);
        }
        if let Some((start, end)) =
            [("<!--", "-->"), ("<?", "?>")].into_iter().find(|(start, _)| rest.starts_with(start))
        {
            rest = rest[start.len()..].split_once(end).ok_or_else(cut_off)?.1;
            continue;
        }
        let (tag, attributes) = tag(rest).ok_or_else(cut_off)?;
        rest = &rest[tag.len()..];
        if tag.len() > limits::XML_TAG_BYTES {
            return refuse("bytes in a tag", limits::XML_TAG_BYTES);
        } else if attributes > limits::XML_ATTRIBUTES {
            return refuse("attributes", limits::XML_ATTRIBUTES);
        } else if tag.starts_with("<!") && tag.contains('[') || depth > 0 && tag.contains("xmlns") {
            return Err(Error::at(
                text,
                tag,
                "entities, CDATA and namespaces have no place in a topology",
            ));
        } else if tag.starts_with("<!") {
            continue;
        }
        depth = if tag.starts_with("</") {
            depth.saturating_sub(1)
        } else {
            depth + usize::from(!tag.ends_with("/>"))
        };
        if depth > limits::DEPTH {
            return refuse("levels of nesting", limits::DEPTH);
        } else if depth == 0 {
            return Ok(xml.len() - rest.len());
        }
    }
}

/// The tag that starts `xml`, and how many quoted values it has.
fn tag(xml: &str) -> Option<(&str, usize)> {
    let (mut quote, mut values) = (None, 0);
    for (at, byte) in xml.bytes().enumerate() {
        match (quote, byte) {
            (None, b'>') => return Some((&xml[..=at], values)),
            (None, b'"' | b'\'') => (quote, values) = (Some(byte), values + 1),
            (Some(open), _) if open == byte => quote = None,
            _ => {}
        }
    }
    None
}

#[derive(Clone, Copy)]
pub(super) struct Element<'a> {
    text: &'a str,
    node: Node<'a, 'a>,
}

impl<'a> Element<'a> {
    pub(super) fn name(self) -> &'a str {
        self.node.tag_name().name()
    }

    /// An attribute, or nothing.
    pub(super) fn get(self, name: &str) -> &'a str {
        self.node.attribute(name).unwrap_or_default()
    }

    pub(super) fn content(self) -> &'a str {
        self.node.text().unwrap_or_default()
    }

    /// The children with this name.
    pub(super) fn all(self, name: &'static str) -> impl Iterator<Item = Self> {
        self.node
            .children()
            .filter(move |node| node.has_tag_name(name))
            .map(move |node| Self { node, ..self })
    }

    /// An attribute that must be there and well formed. `kind` says what that means.
    pub(super) fn parse<T: FromStr>(self, name: &str, kind: &str) -> Result<T, Error> {
        let value = self.get(name);
        value
            .trim()
            .parse()
            .map_err(|_| self.error(format!("expected {kind} in {name}, not {}", quoted(value))))
    }

    pub(super) fn mask(self, name: &str) -> Result<IdSet, Error> {
        if self.get(name).is_empty() {
            return Ok(IdSet::new());
        }
        IdSet::from_mask(self.get(name))
            .map_err(|error| self.error(format!("{name}: {}", error.message())))
    }

    pub(super) fn error(self, cause: impl ToString) -> Error {
        let start = paste::offset(self.text, self.node.document().input_text());
        SyntaxError::new(self.text, start + self.node.range().start, cause.to_string()).into()
    }

    /// Refuses one more of something, if `count` has reached its limit.
    pub(super) fn room(self, count: usize, things: &str, limit: usize) -> Result<(), Error> {
        if count < limit { Ok(()) } else { Err(self.error(Error::too_many(things, limit))) }
    }
}

/// A hexadecimal number, with or without `0x`.
pub(super) fn hex(text: &str) -> Option<u32> {
    u32::from_str_radix(text.trim().trim_start_matches("0x"), 16).ok()
}
