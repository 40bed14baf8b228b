//! GPU errors in the kernel's log.
//!
//! Only the kernel's own records count, and only from their first word, so no process can forge
//! one through its name or a logger.

use std::fs::{File, OpenOptions};
use std::io::{self, BufRead, BufReader};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use topobind_node::topology::Vendor;
use topobind_node::topology::vendor::LoggedError;
use topobind_node::verdict::Kind;

use crate::check::reading::{Fault, Logged};

/// A read of `/dev/kmsg` gives one record, and fails if the buffer is too small for it.
const RECORD_BYTES: usize = 8192;

/// The error in a record such as `4,1802,73000000,-;NVRM: Xid (PCI:0000:3b:00): 79, pid=1`.
pub fn parse(record: &str) -> Option<Logged> {
    let (head, message) = record.split_once(';')?;
    let mut numbers = head.split(',').map(|field| field.parse::<u64>().ok());
    let (priority, sequence) = (numbers.next()??, numbers.next()??);
    // The facility is in the bits above the level, and the kernel's is 0.
    if priority >> 3 != 0 {
        return None;
    }
    let LoggedError { gpu, code, impact, text } =
        Vendor::ALL.into_iter().find_map(|vendor| (vendor.info().driver.logged_error)(message))?;
    Some(Logged {
        sequence,
        gpu,
        fault: Fault { kind: Kind::Errors, code, severity: impact.into(), text },
    })
}

/// The log, read from its oldest record on. Reading takes nothing away from other readers.
pub(super) struct KernelLog {
    reader: BufReader<File>,
    /// The latest of each kind, for each GPU.
    pub latest: Vec<Logged>,
}

impl KernelLog {
    pub(super) fn open(root: &Path) -> io::Result<Self> {
        let mut options = OpenOptions::new();
        let file = options.read(true).custom_flags(libc::O_NONBLOCK).open(root.join("dev/kmsg"))?;
        Ok(Self { reader: BufReader::with_capacity(RECORD_BYTES, file), latest: Vec::new() })
    }

    /// Reads the records that have come since the last call.
    pub(super) fn catch_up(&mut self) -> io::Result<()> {
        let mut line = Vec::new();
        loop {
            line.clear();
            match self.reader.read_until(b'\n', &mut line) {
                Ok(0) => return Ok(()),
                Ok(_) => {}
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(()),
                // The record that was next has been overwritten.
                Err(error) if error.kind() == io::ErrorKind::BrokenPipe => continue,
                Err(error) => return Err(error),
            }
            if let Some(logged) = parse(&String::from_utf8_lossy(&line)) {
                self.latest
                    .retain(|known| (known.gpu, &known.fault) != (logged.gpu, &logged.fault));
                self.latest.push(logged);
            }
        }
    }
}
