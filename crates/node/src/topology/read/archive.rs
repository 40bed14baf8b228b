//! Trees in tar archives, and files that gzip has packed. Only the command links this.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::path::{Component, Path};

use flate2::read::MultiGzDecoder;

use super::source::{is_gzip, is_tar};
use crate::syntax::read_limited;
use crate::sys::tree::Tree;
use crate::topology::{Error, Facts, limits};

enum Member {
    Directory,
    File(Vec<u8>),
    TooLarge,
    Link(String),
}

/// The members by path. Nothing is ever written to a disk.
struct Archive(BTreeMap<String, Member>);

/// Like [`Facts::from_bytes`], but also reads a tar archive, and anything packed with gzip.
pub fn read(bytes: &[u8]) -> Result<Facts, Error> {
    if is_tar(bytes) {
        return Facts::from_tree(&Archive::read(bytes)?);
    } else if !is_gzip(bytes) {
        return Facts::from_bytes(bytes);
    }
    let mut unpacked = MultiGzDecoder::new(bytes);
    let mut head = Vec::new();
    unpacked.by_ref().take(512).read_to_end(&mut head).map_err(damaged)?;
    let whole = head.chain(unpacked);
    if is_tar(&head) {
        Facts::from_tree(&Archive::read(whole)?)
    } else {
        Facts::from_bytes(&read_limited(whole, limits::FILE_BYTES).map_err(damaged)?)
    }
}

fn damaged(error: io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::FileTooLarge => Error::new(format_args!("unpacked, it is {error}")),
        // The message may quote the archive's bytes.
        _ => Error::new(format_args!(
            "the archive is damaged or cut off: {}",
            crate::syntax::quoted(&error.to_string())
        )),
    }
}

fn plain(path: &Path) -> String {
    let names = path.components().filter_map(|part| match part {
        Component::Normal(name) => name.to_str(),
        _ => None,
    });
    names.collect::<Vec<_>>().join("/")
}

impl Archive {
    fn read(reader: impl Read) -> Result<Self, Error> {
        let mut archive = tar::Archive::new(reader.take(limits::ARCHIVE_BYTES as u64 + 1));
        let members = Self::members(&mut archive);
        // The rest holds gzip's checksum.
        let mut rest = archive.into_inner();
        let members =
            members.and_then(|members| io::copy(&mut rest, &mut io::sink()).map(|_| members));
        if rest.limit() == 0 {
            return Err(Error::too_many(
                "MiB in the unpacked archive",
                limits::ARCHIVE_BYTES >> 20,
            ));
        }
        members.map(Self).map_err(damaged)
    }

    fn members(archive: &mut tar::Archive<impl Read>) -> io::Result<BTreeMap<String, Member>> {
        const LONGEST_PATH: usize = 4096;
        let mut members = BTreeMap::new();
        for (count, entry) in archive.entries()?.enumerate() {
            if count == limits::ARCHIVE_MEMBERS {
                let cause = Error::too_many("members", count).to_string();
                return Err(io::Error::new(io::ErrorKind::FileTooLarge, cause));
            }
            let mut entry = entry?;
            if entry.path_bytes().len().max(entry.link_name_bytes().map_or(0, |name| name.len()))
                > LONGEST_PATH
            {
                return Err(io::Error::other("a name is too long"));
            }
            let (path, kind) = (plain(&entry.path()?), entry.header().entry_type());
            let member = match entry.link_name()? {
                _ if kind.is_dir() => Member::Directory,
                Some(target) if kind.is_symlink() => {
                    Member::Link(target.to_string_lossy().into_owned())
                }
                _ if !kind.is_file() => continue,
                _ if entry.size() > limits::TREE_FILE_BYTES as u64 => Member::TooLarge,
                _ => {
                    let mut bytes = Vec::with_capacity(entry.size() as usize);
                    entry.read_to_end(&mut bytes)?;
                    Member::File(bytes)
                }
            };
            members.insert(path, member);
        }
        members.remove("");
        Ok(members)
    }
}

impl Tree for Archive {
    fn read(&self, path: &str) -> io::Result<Vec<u8>> {
        match self.0.get(path) {
            Some(Member::File(bytes)) => Ok(bytes.clone()),
            Some(Member::TooLarge) => read_limited(io::repeat(0), limits::TREE_FILE_BYTES),
            _ => Err(io::ErrorKind::NotFound.into()),
        }
    }

    fn list(&self, path: &str) -> Vec<String> {
        let prefix = if path.is_empty() { String::new() } else { format!("{path}/") };
        let (mut names, mut from) = (Vec::new(), prefix.clone());
        while let Some(rest) =
            self.0.range(from.clone()..).next().and_then(|(key, _)| key.strip_prefix(&prefix))
        {
            // Steps over all that a directory holds: '0' is the character after '/'.
            let (name, step) =
                rest.split_once('/').map_or((rest, '\0'), |(directory, _)| (directory, '0'));
            from = format!("{prefix}{name}{step}");
            if step == '\0' || !self.0.contains_key(&from[..from.len() - 1]) {
                names.push(name.to_owned());
            }
            if names.len() > limits::FOLDER_ENTRIES {
                break;
            }
        }
        names
    }

    fn target(&self, path: &str) -> Option<String> {
        match self.0.get(path)? {
            Member::Link(target) => Some(target.clone()),
            _ => None,
        }
    }
}
