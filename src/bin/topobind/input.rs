//! Reading the files that a user names.

use std::fs::File;
use std::io;
use std::path::Path;

use topobind_node::syntax::{decode, read_limited};

use crate::failure::Failure;

/// What to call a file in a message. `-` is standard input.
pub fn name(path: &Path) -> String {
    if path == Path::new("-") { "standard input".to_owned() } else { path.display().to_string() }
}

/// The content of a file, or of standard input for `-`, if it has at most `limit` bytes.
pub fn bytes(path: &Path, limit: usize) -> Result<Vec<u8>, Failure> {
    let read = if path == Path::new("-") {
        read_limited(io::stdin().lock(), limit)
    } else {
        File::open(path).and_then(|file| read_limited(file, limit))
    };
    read.map_err(|error| Failure::usage(format!("cannot read {}: {error}", name(path))))
}

/// The same as text, without a byte-order mark.
pub fn text(path: &Path, limit: usize) -> Result<String, Failure> {
    Ok(decode(&bytes(path, limit)?).into_owned())
}
