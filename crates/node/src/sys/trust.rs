//! Whether someone else could replace a file that root runs or believes.

use std::fs::Metadata;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// A file or directory that another user controls.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Exposure {
    #[error("{} belongs to user {}, and slurmd trusts it", .0.display(), .1)]
    Owner(PathBuf, u32),
    #[error("others can write {}, and slurmd trusts it", .0.display())]
    Mode(PathBuf),
}

impl Exposure {
    /// What an administrator does about it.
    pub fn cure(&self) -> String {
        match self {
            Self::Owner(path, _) => format!("chown root {}", path.display()),
            Self::Mode(path) => format!("chmod go-w {}, or choose another place", path.display()),
        }
    }
}

impl From<Exposure> for io::Error {
    fn from(exposure: Exposure) -> Self {
        Self::new(io::ErrorKind::PermissionDenied, format!("{exposure}: {}", exposure.cure()))
    }
}

/// How anyone but root and `owner` could replace a file: through itself or any directory on the way
/// to it, before or after symbolic links are followed.
pub fn exposure(path: &Path, owner: u32) -> Option<Exposure> {
    let real = path.canonicalize().ok().filter(|real| real != path);
    real.as_deref().into_iter().chain([path]).find_map(|path| {
        let mut next_exists = false;
        path.ancestors().find_map(|part| {
            let meta = part.metadata().ok();
            let holds_next = std::mem::replace(&mut next_exists, meta.is_some());
            let meta = meta?;
            // In a sticky directory such as /tmp, others can add names but not replace ours.
            let shielded = holds_next && meta.mode() & 0o1000 != 0;
            of_entry(part, &meta, owner).filter(|it| !(shielded && matches!(it, Exposure::Mode(_))))
        })
    })
}

fn of_entry(path: &Path, meta: &Metadata, owner: u32) -> Option<Exposure> {
    if ![0, owner].contains(&meta.uid()) {
        Some(Exposure::Owner(path.to_owned(), meta.uid()))
    } else if meta.mode() & 0o022 != 0 {
        Some(Exposure::Mode(path.to_owned()))
    } else {
        None
    }
}

/// Refuses a path that others control, if this process is root. Other users may trust what they like.
pub fn check(path: &Path) -> io::Result<()> {
    as_root(|| exposure(path, 0))
}

/// The same for a file that was opened at `path`, whose directory has been checked.
pub fn check_opened(path: &Path, file: &std::fs::File) -> io::Result<()> {
    let meta = file.metadata()?;
    as_root(|| of_entry(path, &meta, 0))
}

fn as_root(find: impl FnOnce() -> Option<Exposure>) -> io::Result<()> {
    if !rustix::process::geteuid().is_root() {
        return Ok(());
    }
    find().map_or(Ok(()), |exposure| Err(exposure.into()))
}

#[cfg(test)]
mod tests {
    use std::fs::{self, Permissions};
    use std::os::unix::fs::{PermissionsExt, symlink};

    use super::*;

    #[test]
    fn a_directory_on_the_way_to_a_links_target_counts() {
        let top = tempfile::tempdir_in("/tmp").unwrap();
        let (open, link) = (top.path().join("open"), top.path().join("link"));
        fs::create_dir(&open).unwrap();
        fs::write(open.join("program"), "").unwrap();
        symlink(open.join("program"), &link).unwrap();
        let with_mode = |mode| {
            for (path, mode) in [(top.path(), 0o755), (&open.join("program"), 0o755), (&open, mode)]
            {
                fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
            }
            exposure(&link, rustix::process::geteuid().as_raw())
        };
        assert_eq!(with_mode(0o755), None);
        assert_eq!(with_mode(0o1777), None);
        assert_eq!(with_mode(0o775), Some(Exposure::Mode(open.clone())));
    }
}
