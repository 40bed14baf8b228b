//! Results to stdout, messages to stderr.

use std::fmt::{self, Display};
use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::path::Path;
use std::sync::Mutex;

use serde::Serialize;

use crate::failure::Failure;

/// Lets `write` fill a buffered stdout. A reader that has gone, as `head` does, is no error.
pub fn stream(write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<(), Failure> {
    let mut out = BufWriter::with_capacity(1 << 16, io::stdout().lock());
    match write(&mut out).and_then(|()| out.flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(Failure::usage(format!("cannot write the result: {error}")))
        }
        _ => Ok(()),
    }
}

/// Prints text and a newline.
pub fn line(text: impl Display) -> Result<(), Failure> {
    stream(|out| writeln!(out, "{text}"))
}

/// Prints indented JSON.
pub fn json(value: &impl Serialize) -> Result<(), Failure> {
    stream(|out| {
        serde_json::to_writer_pretty(&mut *out, value)?;
        writeln!(out)
    })
}

/// How the replay files of the sweep and of the check start.
pub const REPLAY_MARKS: [&str; 2] = ["# topobind sweep\n", "# topobind check of "];

/// Refuses to overwrite a file that holds anything but an earlier output, which starts with one
/// of the `marks`.
pub fn spare_unless_ours(option: &str, path: &Path, marks: &[&str]) -> Result<(), Failure> {
    let mut start = Vec::new();
    if path.is_file() {
        File::open(path).and_then(|file| file.take(256).read_to_end(&mut start)).map_err(
            |error| Failure::usage(format!("{option}: cannot read {}: {error}", path.display())),
        )?;
    }
    if start.is_empty() || marks.iter().any(|mark| start.starts_with(mark.as_bytes())) {
        return Ok(());
    }
    Err(Failure::usage(format!(
        "{option} names a file to write, and {} holds something else; remove it, or name another",
        path.display()
    )))
}

/// Rows under a header, in columns as wide as their content. It displays without a last newline.
pub struct Table {
    rows: Vec<Vec<String>>,
}

impl Table {
    pub fn new(header: impl IntoIterator<Item = impl Display>) -> Self {
        let mut table = Self { rows: Vec::new() };
        table.row(header);
        table
    }

    pub fn row(&mut self, cells: impl IntoIterator<Item = impl Display>) {
        self.rows.push(cells.into_iter().map(|cell| cell.to_string()).collect());
    }
}

impl Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Rows(self.rows.iter()).fmt(f)
    }
}

/// A table whose rows are made as they are needed, and so twice.
pub struct Rows<I>(pub I);

impl<I: Iterator<Item: AsRef<[String]>> + Clone> Display for Rows<I> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut widths = Vec::new();
        for row in self.0.clone() {
            widths.resize(widths.len().max(row.as_ref().len()), 0);
            for (cell, width) in row.as_ref().iter().zip(&mut widths) {
                *width = cell.chars().count().max(*width);
            }
        }
        for (number, row) in self.0.clone().enumerate() {
            let mut line = String::new();
            for (cell, width) in row.as_ref().iter().zip(&widths) {
                line.push_str(cell);
                line.extend(std::iter::repeat_n(' ', width + 2 - cell.chars().count()));
            }
            write!(f, "{}{}", if number == 0 { "" } else { "\n" }, line.trim_end())?;
        }
        Ok(())
    }
}

static WARNINGS: Mutex<Vec<String>> = Mutex::new(Vec::new());
/// How many warnings are kept for a report.
const MOST_WARNINGS: usize = 32;

/// The warnings that have been logged since the last call.
pub fn take_warnings() -> Vec<String> {
    WARNINGS.lock().map(|mut kept| std::mem::take(&mut *kept)).unwrap_or_default()
}

struct Stderr;

impl log::Log for Stderr {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        let level = if record.level() == log::Level::Warn { "warning: " } else { "" };
        // One write, so that lines from many nodes under srun do not mix.
        let _ = io::stderr().write_all(format!("topobind: {level}{}\n", record.args()).as_bytes());
        if record.level() == log::Level::Warn
            && let Ok(mut kept) = WARNINGS.lock()
            && kept.len() < MOST_WARNINGS
        {
            kept.push(record.args().to_string());
        }
    }

    fn flush(&self) {}
}

/// Sends the messages of `log`, down to `info`, to stderr.
pub fn log_to_stderr() {
    if log::set_logger(&Stderr).is_ok() {
        log::set_max_level(log::LevelFilter::Info);
    }
}
