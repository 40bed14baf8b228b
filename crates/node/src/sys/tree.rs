//! A tree of small files, such as sysfs, whether it lies on a disk or in an archive.

use std::fs::{self, OpenOptions};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::str::FromStr;

use crate::syntax::{decode, read_limited};

/// The most bytes that are read of one file.
pub const FILE_BYTES: usize = 64 << 10;
/// The most entries that are listed of one directory.
pub const FOLDER_ENTRIES: usize = 16_384;

/// Paths are relative to the tree's root, and the root itself is the empty path.
pub trait Tree {
    fn read(&self, path: &str) -> io::Result<Vec<u8>>;
    /// The names in a directory, but no more than one past [`FOLDER_ENTRIES`].
    fn list(&self, path: &str) -> Vec<String>;
    /// Where a symbolic link points.
    fn target(&self, path: &str) -> Option<String>;
}

impl Tree for &Path {
    fn read(&self, path: &str) -> io::Result<Vec<u8>> {
        // A pipe in a copied tree must not hold up the reader.
        let file =
            OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK).open(self.join(path))?;
        read_limited(file, FILE_BYTES)
    }

    fn list(&self, path: &str) -> Vec<String> {
        let entries = fs::read_dir(self.join(path)).into_iter().flatten().take(FOLDER_ENTRIES + 1);
        entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok()).collect()
    }

    fn target(&self, path: &str) -> Option<String> {
        fs::read_link(self.join(path)).ok()?.into_os_string().into_string().ok()
    }
}

/// A path in a tree. It need not exist.
#[derive(Clone)]
pub struct Entry<'a> {
    tree: &'a dyn Tree,
    pub path: String,
}

impl<'a> Entry<'a> {
    pub fn root(tree: &'a dyn Tree) -> Self {
        Self { tree, path: String::new() }
    }

    pub fn join(&self, name: &str) -> Self {
        let path =
            if self.path.is_empty() { name.to_owned() } else { format!("{}/{name}", self.path) };
        Self { tree: self.tree, path }
    }

    pub fn bytes(&self) -> io::Result<Vec<u8>> {
        self.tree.read(&self.path)
    }

    pub fn read(&self) -> io::Result<String> {
        // An archive of sysfs pads each file with zeros to the size that sysfs claims for it.
        Ok(decode(&self.bytes()?).trim_end_matches('\0').to_owned())
    }

    /// The value in a file of this directory. Sysfs has many that a given machine lacks.
    pub fn value<T: FromStr>(&self, name: &str) -> Option<T> {
        self.join(name).read().ok()?.trim().parse().ok()
    }

    pub fn hex(&self, name: &str) -> Option<u32> {
        u32::from_str_radix(self.value::<String>(name)?.trim_start_matches("0x"), 16).ok()
    }

    /// The names in this directory, sorted.
    pub fn names(&self) -> Vec<String> {
        let mut names = self.tree.list(&self.path);
        names.sort();
        names
    }

    /// The entries named by `prefix` and a number, by rising number.
    pub fn numbered(&self, prefix: &str) -> Vec<(u32, Self)> {
        let entry =
            |name: String| Some((name.strip_prefix(prefix)?.parse().ok()?, self.join(&name)));
        let mut entries: Vec<(u32, Self)> =
            self.tree.list(&self.path).into_iter().filter_map(entry).collect();
        entries.sort_by_key(|(number, _)| *number);
        entries
    }

    pub fn target(&self) -> Option<String> {
        self.tree.target(&self.path)
    }
}
