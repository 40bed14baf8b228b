//! GPU errors in the kernel's log.
//!
//! Only the kernel's own records count, and only from their first word, so no process can forge
//! one through its name or a logger.

use std::collections::BTreeMap;
use std::fs::{File, OpenOptions};
use std::io::{self, BufRead, BufReader};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use topobind_node::topology::PciAddress;

use crate::check::reading::{Event, Severity};

/// A read of `/dev/kmsg` gives one record, and fails if the buffer is too small for it.
const RECORD_BYTES: usize = 8192;

/// The Xids that count. For those that fail, NVIDIA's Xid catalog prescribes a reset or a restart.
/// Those that warn are recovered from, or a program can cause them. All others are ignored.
const XIDS: &[(u32, Severity, &str)] = &[
    (46, Severity::Fail, "the GPU stopped processing"),
    (48, Severity::Fail, "double-bit ECC error"),
    (54, Severity::Warn, "no auxiliary power"),
    (62, Severity::Fail, "a microcontroller halted"),
    (63, Severity::Warn, "a row was marked for remapping"),
    (64, Severity::Fail, "row remapping failed"),
    (74, Severity::Warn, "NVLink error"),
    (79, Severity::Fail, "fallen off the bus"),
    (92, Severity::Warn, "many single-bit ECC errors"),
    (94, Severity::Warn, "contained memory error"),
    (95, Severity::Fail, "uncontained memory error"),
    (109, Severity::Warn, "a context switch timed out"),
    (110, Severity::Fail, "security fault"),
    (119, Severity::Fail, "the GSP did not answer"),
    (120, Severity::Fail, "GSP error"),
    (136, Severity::Fail, "link training failed"),
    (140, Severity::Fail, "unrecovered ECC error"),
    (143, Severity::Fail, "initialization error"),
    (155, Severity::Warn, "NVLink error"),
    (156, Severity::Warn, "a resource was retired"),
    (158, Severity::Fail, "fatal timeout"),
];
/// NVLink 5's errors, of which many are corrected.
const NVLINK_XIDS: std::ops::RangeInclusive<u32> = 144..=150;

/// How amdgpu's messages begin. A program that hangs can cause a reset, so only a failed one fails.
const AMDGPU: &[(&str, Severity, &str)] = &[
    ("GPU reset begin", Severity::Warn, "was reset"),
    ("GPU reset end with ret = -", Severity::Fail, "failed to reset"),
    ("GPU Recovery Failed", Severity::Fail, "failed to reset"),
    ("device lost from bus", Severity::Fail, "was lost from the bus"),
];

fn xid(message: &str) -> Option<(PciAddress, Event)> {
    // Older drivers leave out `PCI:`, and none gives the function.
    let (slot, rest) = message.strip_prefix("NVRM: Xid (")?.split_once("): ")?;
    let slot = slot.strip_prefix("PCI:").unwrap_or(slot).split([' ', '.']).next()?;
    let number: u32 = rest.split(',').next()?.trim().parse().ok()?;
    let listed = if NVLINK_XIDS.contains(&number) { 74 } else { number };
    let (_, severity, meaning) = XIDS.iter().find(|(known, ..)| *known == listed)?;
    let event = Event { severity: *severity, text: format!("logged Xid {number} ({meaning})") };
    Some((format!("{slot}.0").parse().ok()?, event))
}

fn amdgpu(message: &str) -> Option<(PciAddress, Event)> {
    let (address, rest) = message.strip_prefix("amdgpu ")?.split_once(": ")?;
    let rest = rest.strip_prefix("amdgpu: ").unwrap_or(rest);
    let (_, severity, text) = AMDGPU.iter().find(|(start, ..)| rest.starts_with(start))?;
    Some((address.parse().ok()?, Event { severity: *severity, text: (*text).to_owned() }))
}

/// The event in a record such as `4,1802,73000000,-;NVRM: Xid (PCI:0000:3b:00): 79, pid=1`.
pub fn parse(record: &str) -> Option<(u64, PciAddress, Event)> {
    let (head, message) = record.split_once(';')?;
    let mut numbers = head.split(',').map(|field| field.parse::<u64>().ok());
    let (priority, sequence) = (numbers.next()??, numbers.next()??);
    // The facility is in the bits above the level, and the kernel's is 0.
    if priority >> 3 != 0 {
        return None;
    }
    let (gpu, event) = xid(message).or_else(|| amdgpu(message))?;
    Some((sequence, gpu, event))
}

/// The log, read from its oldest record on. Reading takes nothing away from other readers.
pub(super) struct KernelLog {
    reader: BufReader<File>,
    /// The latest of each kind, for each GPU.
    events: BTreeMap<PciAddress, Vec<(u64, Event)>>,
}

impl KernelLog {
    pub(super) fn open(root: &Path) -> io::Result<Self> {
        let mut options = OpenOptions::new();
        let file = options.read(true).custom_flags(libc::O_NONBLOCK).open(root.join("dev/kmsg"))?;
        Ok(Self { reader: BufReader::with_capacity(RECORD_BYTES, file), events: BTreeMap::new() })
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
            if let Some((sequence, gpu, event)) = parse(&String::from_utf8_lossy(&line)) {
                let events = self.events.entry(gpu).or_default();
                events.retain(|(_, known)| *known != event);
                events.push((sequence, event));
            }
        }
    }

    pub(super) fn events(&self, gpu: PciAddress) -> Vec<(u64, Event)> {
        self.events.get(&gpu).cloned().unwrap_or_default()
    }
}
