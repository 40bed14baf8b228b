//! How each vendor's runtime reads its list. In all of them a bad entry ends the list in silence.

use crate::topology::vendor::ListSyntax;
use crate::topology::{Gpu, Vendor};

/// What the variables leave of the GPUs that a runtime counts, in the order that it shows them.
pub(super) fn filter(
    vendor: Vendor,
    mut gpus: Vec<&Gpu>,
    var: impl Fn(&str) -> Option<String>,
) -> Vec<&Gpu> {
    for filter in vendor.info().runtime.filters {
        let Some(list) = filter.variables.iter().find_map(|name| var(name)) else { continue };
        gpus = match filter.syntax {
            ListSyntax::Rocr => rocr(&gpus, &list),
            ListSyntax::Hip => hip(&gpus, &list),
            ListSyntax::Cuda => cuda(&gpus, &list),
        };
    }
    gpus
}

/// ROCr trims its entries, reads numbers as C does, and stops at a repeat or after as many entries
/// as it has GPUs. If it comes to an empty entry it does not start.
fn rocr<'a>(gpus: &[&'a Gpu], list: &str) -> Vec<&'a Gpu> {
    let mut left = Vec::new();
    for entry in list.split_terminator(',').map(str::trim_ascii).take(gpus.len()) {
        if entry.is_empty() {
            return Vec::new();
        }
        let named = match c_number(entry) {
            Some(ordinal) => gpus.get(ordinal).copied(),
            None => by_uuid(gpus, entry),
        };
        match named {
            Some(gpu) if !holds(&left, gpu) => left.push(gpu),
            _ => break,
        }
    }
    left
}

/// HIP trims nothing, takes only plain decimal numbers, and skips a repeat. The start of a UUID
/// names the first GPU that has it, and its case counts.
fn hip<'a>(gpus: &[&'a Gpu], list: &str) -> Vec<&'a Gpu> {
    let named = |entry: &str| match entry.parse::<usize>() {
        Ok(ordinal) if ordinal.to_string() == entry => gpus.get(ordinal).copied(),
        _ if entry.starts_with("GPU-") => gpus
            .iter()
            .copied()
            .find(|gpu| gpu.uuid.as_deref().unwrap_or("GPU-").starts_with(entry)),
        _ => None,
    };
    let mut left = Vec::new();
    for gpu in list.split(',').map_while(named) {
        if !holds(&left, gpu) {
            left.push(gpu);
        }
    }
    left
}

/// CUDA does not start at all if the list names a GPU twice.
fn cuda<'a>(gpus: &[&'a Gpu], list: &str) -> Vec<&'a Gpu> {
    let named = |entry: &str| match entry.parse::<usize>() {
        Ok(ordinal) => gpus.get(ordinal).copied(),
        Err(_) => by_uuid(gpus, entry),
    };
    let mut left = Vec::new();
    for gpu in list.split(',').map_while(|entry| named(entry.trim())) {
        if holds(&left, gpu) {
            return Vec::new();
        }
        left.push(gpu);
    }
    left
}

fn holds(gpus: &[&Gpu], gpu: &Gpu) -> bool {
    gpus.iter().any(|other| other.index == gpu.index)
}

/// The one GPU whose UUID begins with this text, in either case.
pub(super) fn by_uuid<'a>(gpus: &[&'a Gpu], entry: &str) -> Option<&'a Gpu> {
    if entry.len() <= "GPU-".len() {
        return None;
    }
    let begins = |gpu: &&&Gpu| {
        let head = gpu.uuid.as_ref().and_then(|uuid| uuid.get(..entry.len()));
        head.is_some_and(|head| head.eq_ignore_ascii_case(entry))
    };
    let mut matches = gpus.iter().filter(begins);
    match (matches.next(), matches.next()) {
        (Some(gpu), None) => Some(gpu),
        _ => None,
    }
}

/// A number as `strtol` reads it in base 0, and an `int` then holds it: `0x10` is 16 and `010` is 8.
fn c_number(text: &str) -> Option<usize> {
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
    let (digits, radix) = match unsigned.as_bytes() {
        [b'0', b'x' | b'X', ..] => (&unsigned[2..], 16),
        [b'0', ..] => (unsigned, 8),
        _ => (unsigned, 10),
    };
    if digits.starts_with(['+', '-']) {
        return None;
    }
    let size = i64::from_str_radix(digits, radix).ok()?;
    let value = if text.starts_with('-') { -size } else { size };
    usize::try_from(value as i32).ok()
}
