//! The words of the config grammar: memory, executors and sizes.

use std::str::FromStr;

use nom::Parser;
use nom::branch::alt;
use nom::bytes::complete::tag_no_case;
use nom::character::complete::{char, digit0, digit1, one_of, satisfy, u16 as index};
use nom::combinator::{all_consuming, opt};
use nom::sequence::preceded;
use topobind_node::syntax::{SyntaxError, quoted};

use crate::driver::gpu::MOST_BUFFERS;
use crate::sweep::{Executor, ExecutorKind, Memory, MemoryKind, Size};

/// The place of a fault, as a slice of the text, and its cause.
pub(super) type Refusal<'a> = (&'a str, String);

/// The largest size: a word's index has to fit the 48 bits that the verify kernel reports.
const MOST_BYTES: u64 = 1 << 50;

/// The kind of memory that a letter stands for; `None` for `N`.
pub fn memory_kind(letter: char) -> Result<Option<MemoryKind>, String> {
    let known =
        MemoryKind::ALL.into_iter().find(|kind| kind.letter().eq_ignore_ascii_case(&letter));
    match letter.to_ascii_uppercase() {
        _ if known.is_some() => Ok(known),
        'N' => Ok(None),
        'S' => Err("memory S (storage) is not supported".to_owned()),
        'R' => Err("ranks (R) are not supported: a sweep runs on one node".to_owned()),
        _ => Err(format!("unknown memory {letter:?} (letters: C, B, D, K, H, P, G, F, U, M, N)")),
    }
}

/// The executor that a letter stands for.
pub fn executor_kind(letter: char) -> Result<ExecutorKind, String> {
    let known =
        ExecutorKind::ALL.into_iter().find(|kind| kind.letter().eq_ignore_ascii_case(&letter));
    known.ok_or_else(|| {
        let upper = letter.to_ascii_uppercase();
        let what = match upper {
            'B' => " (batched DMA)",
            'R' => " (a rank)",
            'T' | 'F' => "",
            _ => return format!("unknown executor {letter:?} (executors: C, G, D, I, N)"),
        };
        format!("executor {upper}{what} is not supported (executors: C, G, D, I, N)")
    })
}

fn letter(input: &str) -> nom::IResult<&str, char> {
    satisfy(|_| true).parse(input)
}

/// The index after a letter.
fn device_index(input: &str) -> Result<(&str, u32), Refusal<'_>> {
    let parsed: nom::IResult<&str, u16> = index(input);
    parsed.map(|(rest, number)| (rest, number.into())).map_err(|_| {
        let wildcard = input.starts_with(['*', '[']);
        let cause = if wildcard {
            "wildcards are not supported"
        } else {
            "expected an index from 0 to 65535"
        };
        (input, cause.to_owned())
    })
}

/// `G0`, `G0G1` or `N0`: each memory, with the place where it stands.
pub(super) fn memories(word: &str) -> Result<Vec<(Memory, &str)>, Refusal<'_>> {
    let mut found = Vec::new();
    let mut rest = word;
    while let Ok((after, letter)) = letter(rest) {
        let place = rest;
        let Some(kind) = memory_kind(letter).map_err(|cause| (place, cause))? else {
            rest = after.trim_start_matches(|c: char| c.is_ascii_digit());
            continue;
        };
        if found.len() == MOST_BUFFERS {
            return Err((
                place,
                format!("more than the limit of {MOST_BUFFERS} sources or destinations"),
            ));
        }
        let (after, index) = device_index(after)?;
        found.push((Memory { kind, index }, place));
        rest = after;
    }
    Ok(found)
}

/// `G0`, `D0.1`, `I0.2` or `N`.
pub(super) fn executor(word: &str) -> Result<Executor, Refusal<'_>> {
    let (rest, letter) = letter(word).map_err(|_| (word, "expected an executor".to_owned()))?;
    let kind = executor_kind(letter).map_err(|cause| (word, cause))?;
    if kind == ExecutorKind::NearAdapter && rest.is_empty() {
        return Ok(Executor::NEAREST);
    }
    let (rest, index) = device_index(rest)?;
    let (rest, part) = match rest.strip_prefix('.') {
        Some(digits) => device_index(digits).map(|(rest, part)| (rest, Some(part)))?,
        None => (rest, None),
    };
    if kind.is_adapter() && !rest.is_empty() {
        return Err((rest, "slots are not supported; name both adapters, as in I0.2".to_owned()));
    } else if kind == ExecutorKind::Adapter && part.is_none() {
        return Err((word, format!("name the far adapter too, as in I{index}.{index}")));
    } else if !rest.is_empty() {
        return Err((rest, "a transfer has one executor, such as G0".to_owned()));
    }
    Ok(Executor { kind, index, part })
}

/// `4096`, `64M`, `1.5G` or `2MiB`, in powers of 1,024. It may be 0.
pub(super) fn size(word: &str) -> Result<u64, String> {
    let unit = (one_of("KMGTkmgt"), opt(alt((tag_no_case("iB"), tag_no_case("B")))));
    let mut grammar = all_consuming((digit1, opt(preceded(char('.'), digit0)), opt(unit)));
    let parsed: Option<nom::IResult<&str, _>> = word.is_ascii().then(|| grammar.parse(word));
    let Some(Ok((_, (whole, fraction, unit)))) = parsed else {
        return Err(format!("expected a size such as 4096, 64K or 1.5G, not {}", quoted(word)));
    };
    let too_large = || format!("{} is more memory than the limit of 1024T", quoted(word));
    let uneven = || format!("{} is not a multiple of 4 bytes", quoted(word));
    let fraction = fraction.unwrap_or_default().trim_end_matches('0');
    let scale = u32::try_from(fraction.len())
        .ok()
        .and_then(|digits| 10_u128.checked_pow(digits))
        .ok_or_else(uneven)?;
    let shift = unit
        .and_then(|(letter, _)| "KMGT".find(letter.to_ascii_uppercase()))
        .map_or(0, |at| 10 * (at + 1));
    let digits: Option<u128> = format!("{whole}{fraction}").parse().ok();
    let scaled = digits.and_then(|digits| digits.checked_mul(1 << shift)).ok_or_else(too_large)?;
    match u64::try_from(scaled / scale) {
        Ok(bytes) if bytes <= MOST_BYTES && scaled % scale == 0 && bytes % 4 == 0 => Ok(bytes),
        Ok(..=MOST_BYTES) => Err(uneven()),
        _ => Err(too_large()),
    }
}

impl FromStr for Size {
    type Err = SyntaxError;

    fn from_str(text: &str) -> Result<Self, SyntaxError> {
        size(text.trim()).map(Self).map_err(|cause| SyntaxError::new(text, 0, cause))
    }
}
