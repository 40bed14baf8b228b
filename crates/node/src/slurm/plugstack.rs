//! plugstack.conf, read exactly as Slurm reads it, since what Slurm would misread is a finding.

use std::fs::File;
use std::path::{Path, PathBuf};

use super::conf::SlurmConf;
use crate::syntax::{quoted, read_limited};

/// For a file and all that it includes.
const SIZE_LIMIT: usize = 1 << 20;
/// It is also what ends a cycle of includes, which crashes Slurm.
const MOST_FILES: usize = 256;

/// A line that loads a plugin.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    /// `FILE:LINE`.
    pub place: String,
    pub required: bool,
    pub library: PathBuf,
    pub words: Vec<String>,
}

/// The plugins in the order in which Slurm loads them.
#[derive(Debug, Default)]
pub struct Stack {
    pub path: PathBuf,
    pub entries: Vec<Entry>,
    /// What Slurm would stumble over, and what to do.
    pub faults: Vec<(String, &'static str)>,
    files: usize,
    bytes: usize,
}

impl Stack {
    pub fn load(path: &Path) -> Self {
        let mut stack = Self { path: path.to_owned(), ..Self::default() };
        stack.include(path);
        stack
    }

    /// The file that Slurm reads.
    pub fn in_force(conf: &SlurmConf) -> Self {
        let name = conf.get("PlugStackConfig").unwrap_or("plugstack.conf");
        Self::load(&conf.path().with_file_name(name))
    }

    /// Reads text without following its includes.
    pub fn parse(text: &str) -> Self {
        let mut stack = Self::default();
        stack.read(Path::new("plugstack.conf"), text, |_, _| ());
        stack
    }

    fn include(&mut self, path: &Path) {
        self.files += 1;
        match File::open(path).and_then(|file| read_limited(file, SIZE_LIMIT)) {
            Ok(bytes) if self.bytes + bytes.len() > SIZE_LIMIT => {
                let message = format!("with {}, the files pass the limit of 1 MiB", path.display());
                self.faults.push((message, "break the cycle of includes"));
                self.files = MOST_FILES + 1;
            }
            Ok(bytes) => {
                self.bytes += bytes.len();
                self.read(path, &String::from_utf8_lossy(&bytes), Self::include_all);
            }
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => {}
            Err(error) => {
                let fix = "make it a file that every user can read; srun reads it too";
                self.faults.push((format!("cannot read {}: {error}", path.display()), fix));
            }
        }
    }

    fn include_all(&mut self, pattern: &Path) {
        if self.files > MOST_FILES {
            return;
        }
        for path in glob::glob(&pattern.to_string_lossy()).into_iter().flatten().flatten() {
            if self.files == MOST_FILES {
                self.files += 1;
                self.faults.push((
                    format!("{} is included over and over", path.display()),
                    "break the cycle",
                ));
            }
            if self.files < MOST_FILES {
                self.include(&path);
            }
        }
    }

    fn read(&mut self, path: &Path, text: &str, mut include: impl FnMut(&mut Self, &Path)) {
        if text.starts_with('\u{feff}') || text.contains('\r') {
            let message = format!(
                "{} has a byte-order mark or CRLF line ends, which Slurm takes for text",
                path.display()
            );
            self.faults.push((message, "save it as plain text with Unix line ends"));
        }
        for (line, number) in text.trim_start_matches('\u{feff}').lines().zip(1..) {
            let place = format!("{}:{number}", path.display());
            let mut words = line.split('#').next().unwrap_or_default().split_ascii_whitespace();
            match (words.next(), words.next()) {
                (None, _) => {}
                (Some("include"), Some(pattern)) => include(self, &path.with_file_name(pattern)),
                (Some(kind @ ("required" | "optional")), Some(library)) => {
                    self.entries.push(Entry {
                        place,
                        required: kind == "required",
                        library: library.into(),
                        words: words.map(str::to_owned).collect(),
                    })
                }
                _ => self.faults.push((
                    format!("{place}: Slurm cannot read {}", quoted(line.trim())),
                    "write required PATH [key=value]..., all on one line",
                )),
            }
        }
    }
}

impl Entry {
    pub fn is_ours(&self) -> bool {
        self.library.file_name().is_some_and(|name| name.to_string_lossy().contains("topobind"))
    }

    /// Slurm looks for a relative path in the directories of `PluginDir`.
    pub fn find(&self, conf: &SlurmConf) -> Option<PathBuf> {
        if self.library.is_absolute() {
            self.library.is_file().then(|| self.library.clone())
        } else {
            conf.find_plugin(&self.library)
        }
    }
}
