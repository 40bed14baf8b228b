//! From a name or some bytes to the reader that they need.

use std::fs::File;
use std::io;
use std::path::Path;

use super::{hwloc, kfd, nccl, paste, smi, snapshot, xml};
use crate::syntax::{decode, read_limited};
use crate::sys::tree::{Entry, Tree};
use crate::topology::{BUILTIN_NAMES, Error, Facts, Topology, builtin, limits, live};

/// Reads a node from its sources, or the running node if there are none.
///
/// A source is the name of a built-in machine, or a file or directory in any supported format. Later
/// sources fill what earlier ones lack. No GPU library is loaded, so a running NVIDIA node shows
/// only its PCI tree.
pub fn load(sources: &[impl AsRef<Path>]) -> Result<Topology, Error> {
    if sources.is_empty() {
        return live::discover(Path::new("/"));
    }
    let named =
        sources.iter().map(AsRef::as_ref).map(|path| Ok((path.display(), Facts::open(path)?)));
    Facts::merge_all(named)
}

impl Topology {
    /// Reads the content of a file in any supported format.
    ///
    /// ```
    /// # use topobind_node as topobind;
    /// use topobind::topology::Topology;
    ///
    /// let node = Topology::from_bytes(br#"{"version": 1, "gpus": [{"index": 0, "vendor": "amd"}]}"#)?;
    /// assert_eq!(node.gpus().len(), 1);
    /// # Ok::<(), topobind::topology::Error>(())
    /// ```
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, Error> {
        Facts::from_bytes(bytes)?.resolve()
    }
}

impl Facts {
    /// The node that some named sources describe together.
    pub fn merge_all<Name: std::fmt::Display, E: From<Error>>(
        sources: impl Iterator<Item = Result<(Name, Self), E>>,
    ) -> Result<Topology, E> {
        Ok(Self::merged(sources)?.resolve()?)
    }

    /// The same for sources that describe the running node, whose runtime gives the GPUs' order.
    #[cfg(feature = "cli")]
    pub fn merge_all_on<Name: std::fmt::Display, E: From<Error>>(
        root: &Path,
        sources: impl Iterator<Item = Result<(Name, Self), E>>,
    ) -> Result<Topology, E> {
        Ok(Self::merged(sources)?.joined_with_live(root)?.resolve()?)
    }

    fn merged<Name: std::fmt::Display, E: From<Error>>(
        sources: impl Iterator<Item = Result<(Name, Self), E>>,
    ) -> Result<Self, E> {
        let mut merged: Option<Self> = None;
        for source in sources {
            let (name, facts) = source?;
            merged = Some(match merged {
                Some(earlier) => earlier.merge(facts).map_err(|error| error.within(name))?,
                None => facts,
            });
        }
        Ok(merged.unwrap_or_default())
    }

    /// Reads a built-in machine, a directory or a file.
    pub fn open(source: &Path) -> Result<Self, Error> {
        Self::open_with(source, Self::from_bytes)
    }

    /// The same, with another reader for a file's content.
    pub fn open_with(source: &Path, read: fn(&[u8]) -> Result<Self, Error>) -> Result<Self, Error> {
        // A built-in name wins, so that what it means does not depend on the working directory.
        if let Some(facts) = source.to_str().and_then(builtin::facts) {
            return Ok(facts);
        }
        let name = source.display();
        if source.is_dir() {
            return Self::from_tree(&source).map_err(|error| error.within(name));
        }
        match File::open(source).and_then(|file| read_limited(file, limits::FILE_BYTES)) {
            Ok(bytes) => read(&bytes).map_err(|error| error.within(name)),
            Err(error)
                if error.kind() == io::ErrorKind::NotFound && source.components().count() == 1 =>
            {
                let names = BUILTIN_NAMES.join(", ");
                Err(Error::new(format_args!(
                    "{name} is neither a file nor a built-in machine ({names})"
                )))
            }
            Err(error) => Err(Error::unreadable(name, &error)),
        }
    }

    /// Reads a KFD tree or a copy of a node's root, which may lie some directories down.
    pub(super) fn from_tree(tree: &dyn Tree) -> Result<Self, Error> {
        let mut directory = Entry::root(tree);
        for _ in 0..limits::DEPTH {
            let mut names = directory.names();
            names.retain(|name| !name.starts_with('.'));
            let has = |wanted: &str| names.iter().any(|name| name == wanted);
            if has("nodes") && !directory.join("nodes").names().is_empty() {
                return kfd::read(&directory);
            } else if has("sys") {
                return live::read(&directory);
            }
            directory = match &names[..] {
                _ if has("topology") => directory.join("topology"),
                [only] => directory.join(only),
                _ => break,
            };
        }
        Err(Error::new("it holds neither a KFD tree (topology/nodes/) nor a copy of a node's sys/"))
    }

    /// Reads the content of a file.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, Error> {
        if bytes.len() > limits::FILE_BYTES {
            return Err(Error::too_many("MiB", limits::FILE_BYTES >> 20));
        } else if is_gzip(bytes) || is_tar(bytes) {
            return Err(Error::new(
                "only the topobind command reads archives; unpack it, or make a snapshot with topobind topo --json",
            ));
        }
        let text = &paste::clean(&decode(bytes));
        let Some(start) = document(text) else {
            return smi::read(text)?.ok_or_else(|| match paste::lines(text).next() {
                None => Error::new("it is empty"),
                Some(line) => {
                    smi::lone_header(text).unwrap_or_else(|| Error::at(text, line, UNKNOWN_FORMAT))
                }
            });
        };
        let read = if start.starts_with('<') {
            xml::read(text, start, xml_root)
        } else {
            snapshot::read(text, start)
        };
        let (facts, length) = match read {
            Ok(read) => read,
            // It may be some program's JSON, or a web page's comment, beside a table.
            Err(error) => return smi::read(text)?.ok_or(error),
        };
        let (before, after) = (&text[..paste::offset(text, start)], &start[length..]);
        let advice = "give each as a source of its own";
        if let Some(second) = document(after)
            && !second.starts_with("<!--")
        {
            return Err(Error::at(
                text,
                second,
                format!("a second document begins here; {advice}"),
            ));
        } else if [before, after].iter().any(|part| matches!(smi::read(part), Ok(Some(_)))) {
            let cause = format!("there is a table of GPUs beside this document; {advice}");
            return Err(Error::at(text, start, cause));
        }
        Ok(facts)
    }
}

fn xml_root(root: xml::Element<'_>) -> Result<Facts, Error> {
    match root.name() {
        "topology" => hwloc::read(root),
        "system" => nccl::read(root),
        _ => Err(root.error("expected hwloc's <topology> or NCCL's <system>")),
    }
}

/// The text from where XML or JSON begins. A shell's prompt, or other talk, may come first.
fn document(text: &str) -> Option<&str> {
    let is_xml = |line: &str| {
        ["<?xml", "<!", "<topology", "<system"].iter().any(|start| line.starts_with(start))
    };
    let is_json = |line: &str| {
        line.strip_prefix('{')
            .map(str::trim)
            .is_some_and(|rest| rest.is_empty() || rest.starts_with(['"', '}']))
    };
    let first =
        paste::lines(text).find(|line| is_json(line) || line.starts_with('<') && is_xml(line))?;
    Some(&text[paste::offset(text, first)..])
}

const UNKNOWN_FORMAT: &str = "expected a snapshot, the XML of hwloc, NCCL or RCCL, or the output of \
    nvidia-smi topo -m, rocm-smi --showtopo or amd-smi topology";

pub(super) fn is_gzip(bytes: &[u8]) -> bool {
    bytes.starts_with(&[0x1f, 0x8b])
}

pub(super) fn is_tar(bytes: &[u8]) -> bool {
    bytes.get(257..262) == Some(b"ustar") && bytes[..257].contains(&0)
}
