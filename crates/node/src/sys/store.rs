//! The state directory: versioned JSON files, each replaced whole or not at all.

use std::fs::{self, DirBuilder, File, OpenOptions, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::fs::{Access, FlockOperation};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::trust;
use crate::syntax::read_limited;

/// Where state is kept unless the site says otherwise.
pub const DEFAULT_DIR: &str = "/var/lib/topobind";

const SIZE_LIMIT: usize = 32 << 20;

/// What can be kept in the state directory. It serializes as an object, to which `version` is added.
pub trait Record: Serialize + DeserializeOwned {
    /// The file's name.
    const FILE: &'static str;
    /// The format that this release writes, and the newest that it reads.
    const VERSION: u32;
}

#[derive(Serialize)]
struct Versioned<'a, T> {
    version: u32,
    #[serde(flatten)]
    record: &'a T,
}

#[derive(Deserialize)]
struct Version {
    version: u32,
}

/// A state directory, which need not exist yet.
#[derive(Clone, Debug)]
pub struct Store {
    dir: PathBuf,
}

/// An exclusive lock. It ends when every process that holds its file has closed it or died.
#[derive(Debug)]
pub struct Lock {
    _file: File,
}

impl Store {
    pub fn new(dir: impl Into<PathBuf>) -> Self {
        Self { dir: dir.into() }
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// Whether this user can store here, if need be by making the directory.
    pub fn writable(&self) -> bool {
        let nearest = self.dir.ancestors().find(|dir| dir.exists()).unwrap_or(Path::new("."));
        rustix::fs::access(nearest, Access::WRITE_OK | Access::EXEC_OK).is_ok()
            && self.check_owner().is_ok()
    }

    /// Refuses a directory in which another user could plant files for root to trust or overwrite.
    pub fn check_owner(&self) -> io::Result<()> {
        if self.dir.exists() { trust::check(&self.dir) } else { Ok(()) }
    }

    /// The stored record, if there is a usable one. A damaged file is set aside with a warning.
    pub fn load<T: Record>(&self) -> Option<T> {
        let path = self.dir.join(T::FILE);
        let mut options = OpenOptions::new();
        let read = options.read(true).custom_flags(libc::O_NONBLOCK).open(&path).and_then(|file| {
            trust::check(&self.dir)?;
            trust::check_opened(&path, &file)?;
            read_limited(file, SIZE_LIMIT)
        });
        let parsed = match read {
            Ok(bytes) => parse(&bytes),
            Err(error) if error.kind() == io::ErrorKind::NotFound => return None,
            Err(error) if error.kind() == io::ErrorKind::FileTooLarge => Err(error.to_string()),
            Err(error) => {
                log::warn!("cannot read {}: {error}", path.display());
                return None;
            }
        };
        parsed.map_err(|cause| self.set_aside::<T>(&cause)).ok()
    }

    /// Renames the record's file to `NAME.old`, where this user may, and warns with the cause.
    pub fn set_aside<T: Record>(&self, cause: &str) {
        let path = self.dir.join(T::FILE);
        let aside = format!("{}.old", T::FILE);
        let fate = match fs::rename(&path, self.dir.join(&aside)) {
            Ok(()) => format!("set aside as {aside}"),
            Err(_) => "ignored".to_owned(),
        };
        log::warn!("{} is {fate}: {cause}", path.display());
    }

    /// Replaces the record's file. On an error the old file is as it was.
    pub fn save<T: Record>(&self, record: &T) -> io::Result<()> {
        let mut text = serde_json::to_vec(&Versioned { version: T::VERSION, record })?;
        text.push(b'\n');
        self.create()?;
        replace_file(&self.dir.join(T::FILE), &text)
    }

    /// Takes the lock of this name, waiting at most `patience`. `None` if another still holds it.
    pub fn lock(&self, name: &str, patience: Duration) -> io::Result<Option<Lock>> {
        self.create()?;
        // Mode 600: whoever can open the file can hold the lock against root.
        let mut options = OpenOptions::new();
        let file = options
            .write(true)
            .create(true)
            .mode(0o600)
            .open(self.dir.join(format!("{name}.lock")))?;
        Ok(acquire(&file, patience)?.then_some(Lock { _file: file }))
    }

    fn create(&self) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o755).create(&self.dir)?;
        self.check_owner()
    }
}

fn parse<T: Record>(bytes: &[u8]) -> Result<T, String> {
    let damaged = |error| format!("it is damaged ({error})");
    let Version { version } = serde_json::from_slice(bytes).map_err(damaged)?;
    if version > T::VERSION {
        return Err(format!("its format {version} is newer than this release's {}", T::VERSION));
    }
    serde_json::from_slice(bytes).map_err(damaged)
}

fn acquire(file: &File, patience: Duration) -> io::Result<bool> {
    let start = Instant::now();
    loop {
        match rustix::fs::flock(file, FlockOperation::NonBlockingLockExclusive) {
            Ok(()) => return Ok(true),
            Err(rustix::io::Errno::WOULDBLOCK) if start.elapsed() >= patience => return Ok(false),
            Err(rustix::io::Errno::WOULDBLOCK) => std::thread::sleep(Duration::from_millis(2)),
            Err(error) => return Err(error.into()),
        }
    }
}

/// Replaces a file with one that all can read, so that a reader sees the old or the new content.
pub fn replace_file(path: &Path, content: &[u8]) -> io::Result<()> {
    let directory = path.parent().unwrap_or(path);
    let mut file = tempfile::Builder::new().prefix(".topobind-").tempfile_in(directory)?;
    file.write_all(content)?;
    file.as_file().sync_data()?;
    file.as_file().set_permissions(Permissions::from_mode(0o644))?;
    Ok(file.persist(path).map(drop)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Note {
        text: String,
    }

    impl Record for Note {
        const FILE: &'static str = "note.json";
        const VERSION: u32 = 1;
    }

    fn scratch() -> (tempfile::TempDir, Store) {
        let dir = tempfile::tempdir().unwrap();
        let store = Store::new(dir.path().join("state"));
        (dir, store)
    }

    #[test]
    fn a_record_is_stored_with_its_version() {
        let (_dir, store) = scratch();
        assert_eq!(store.load::<Note>(), None);
        store.save(&Note { text: "a".into() }).unwrap();
        let text = fs::read_to_string(store.dir().join("note.json")).unwrap();
        assert_eq!(text, "{\"version\":1,\"text\":\"a\"}\n");
        assert_eq!(store.load(), Some(Note { text: "a".into() }));
    }

    #[test]
    fn a_damaged_or_newer_file_is_kept_aside() {
        for content in ["{\"version\":1,\"te", "", "{\"version\":2,\"text\":\"a\"}"] {
            let (_dir, store) = scratch();
            store.create().unwrap();
            fs::write(store.dir().join("note.json"), content).unwrap();
            assert_eq!(store.load::<Note>(), None);
            assert_eq!(fs::read_to_string(store.dir().join("note.json.old")).unwrap(), content);
        }
    }

    #[test]
    fn writers_at_once_never_show_a_mixed_file() {
        let (_dir, store) = scratch();
        std::thread::scope(|scope| {
            for letter in ["a", "b", "c"] {
                let store = &store;
                scope.spawn(move || {
                    for _ in 0..10 {
                        store.save(&Note { text: letter.repeat(9000) }).unwrap();
                        let text = store.load::<Note>().unwrap().text;
                        assert_eq!(text, text[..1].repeat(9000));
                    }
                });
            }
        });
        assert_eq!(fs::read_dir(store.dir()).unwrap().count(), 1);
    }

    #[test]
    fn a_lock_has_one_holder() {
        let (_dir, store) = scratch();
        let held = store.lock("x", Duration::ZERO).unwrap().unwrap();
        assert!(store.lock("x", Duration::ZERO).unwrap().is_none());
        drop(held);
        assert!(store.lock("x", Duration::from_secs(10)).unwrap().is_some());
    }

    #[test]
    fn root_does_not_trust_a_file_that_others_can_write() {
        let (_dir, store) = scratch();
        store.save(&Note { text: "a".into() }).unwrap();
        fs::set_permissions(store.dir().join(Note::FILE), Permissions::from_mode(0o666)).unwrap();
        assert_eq!(store.load::<Note>().is_none(), rustix::process::geteuid().is_root());
    }

    #[test]
    fn root_does_not_trust_a_directory_that_others_can_write() {
        let (_dir, store) = scratch();
        store.save(&Note { text: "a".into() }).unwrap();
        fs::set_permissions(store.dir(), Permissions::from_mode(0o777)).unwrap();
        let root = rustix::process::geteuid().is_root();
        assert_eq!(store.load::<Note>().is_none(), root);
        assert_eq!(store.save(&Note { text: "b".into() }).is_err(), root);
    }
}
