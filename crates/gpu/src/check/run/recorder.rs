//! Takes single readings for the sensors, and on request keeps each one's answer.
//!
//! The check passes over what it cannot read. `doctor --hardware` shows every reading, and gets
//! them from here so that its list is the check's own.

use std::io::{self, ErrorKind};
use std::path::Path;

use topobind_node::sys::tree::Entry;
use topobind_node::topology::GpuIndex;

use crate::check::reading::{Answer, Item, Source};
use crate::driver::nvml;

/// By default it keeps nothing.
#[derive(Default)]
pub(super) struct Recorder {
    /// It hears each reading's name beforehand, in case the reading never returns.
    announce: Option<fn(&str)>,
    /// The GPU that is being read.
    pub gpu: Option<GpuIndex>,
    pub items: Vec<Item>,
}

impl Recorder {
    pub(super) fn keeping(announce: fn(&str)) -> Self {
        Self { announce: Some(announce), ..Self::default() }
    }

    pub(super) fn is_keeping(&self) -> bool {
        self.announce.is_some()
    }

    fn begin(&self, name: &str) {
        if let Some(announce) = self.announce {
            announce(&self.gpu.map_or(name.to_owned(), |gpu| format!("{name} of GPU {gpu}")));
        }
    }

    pub(super) fn keep(&mut self, source: Source, name: &str, answer: impl FnOnce() -> Answer) {
        if self.is_keeping() {
            self.items.push(Item {
                source,
                name: name.to_owned(),
                gpu: self.gpu,
                answer: answer(),
            });
        }
    }

    /// The text of a file, which is empty if it cannot be read. `show` gives what counts in that
    /// text, or `None` if it makes no sense.
    pub(super) fn file(
        &mut self,
        (source, name): (Source, &str),
        path: &Path,
        show: impl FnOnce(&str) -> Option<String>,
    ) -> String {
        self.begin(name);
        let text = Entry::root(&path.parent().unwrap_or(path))
            .join(&path.file_name().unwrap_or_default().to_string_lossy())
            .read();
        self.keep(source, name, || match &text {
            Ok(text) => show(text).map(Answer::Value).unwrap_or_else(|| {
                Answer::Error(format!(
                    "it says {:?}",
                    text.trim().chars().take(80).collect::<String>()
                ))
            }),
            Err(error) => of_io(error),
        });
        text.unwrap_or_default()
    }

    /// A file that holds one number.
    pub(super) fn number(&mut self, name: (Source, &str), path: &Path) -> Option<u64> {
        let parse = |text: &str| text.trim().parse::<u64>().ok();
        parse(&self.file(name, path, |text| Some(parse(text)?.to_string())))
    }

    /// Asks NVML. `show` gives `None` for an answer by which the driver says that it cannot tell.
    pub(super) fn nvml<T>(
        &mut self,
        name: &str,
        call: impl FnOnce() -> nvml::Result<T>,
        show: impl FnOnce(&T) -> Option<String>,
    ) -> nvml::Result<T> {
        self.begin(name);
        let result = call();
        self.keep(Source::Nvml, name, || match &result {
            Ok(value) => show(value).map_or(Answer::Unsupported, Answer::Value),
            Err(error) if error.is_unsupported() => Answer::Unsupported,
            Err(error) if error.is_denied() => Answer::Denied(error.to_string()),
            Err(error) => Answer::Error(error.to_string()),
        });
        result
    }
}

/// A driver refuses a file that its device cannot fill, or that a sleeping one would have to.
pub(super) fn of_io(error: &io::Error) -> Answer {
    const REFUSALS: [i32; 5] =
        [libc::ENOENT, libc::EINVAL, libc::EOPNOTSUPP, libc::ENODATA, libc::EBUSY];
    match error.raw_os_error() {
        Some(code) if REFUSALS.contains(&code) => Answer::Unsupported,
        _ if error.kind() == ErrorKind::PermissionDenied => Answer::Denied(error.to_string()),
        _ => Answer::Error(error.to_string()),
    }
}
