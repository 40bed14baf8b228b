//! How the checked answers reach the tasks, which were forked before there were any: through a file
//! in memory that they inherit.
//!
//! The file is sealed before any task runs, and root never reads it. It starts with the offsets of
//! its records, so that a task reads only its own. Each het component has one record for its answer
//! without the tasks, and then one for each task.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use rustix::fs::{MemfdFlags, SealFlags};
use serde::de::DeserializeOwned;

use super::answer::{Answer, Placement};

const OFFSET_BYTES: usize = size_of::<u64>();

pub(crate) struct SharedFile(File);

impl SharedFile {
    pub(crate) fn new() -> io::Result<Self> {
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        Ok(Self(rustix::fs::memfd_create(c"topobind", flags)?.into()))
    }

    /// The node has so many `tasks`.
    pub(crate) fn write(&self, answers: &[Answer], tasks: usize) -> io::Result<()> {
        let mut records = Vec::new();
        for mut answer in answers.iter().cloned() {
            let placed = match &mut answer {
                Answer::Placed(placement) => std::mem::take(&mut placement.tasks),
                _ => Vec::new(),
            };
            records.push(serde_json::to_vec(&answer)?);
            for local_rank in 0..tasks {
                records.push(serde_json::to_vec(&placed.get(local_rank))?);
            }
        }
        let mut offset = OFFSET_BYTES * (records.len() + 1);
        let mut bytes = (offset as u64).to_ne_bytes().to_vec();
        for record in &records {
            offset += record.len();
            bytes.extend((offset as u64).to_ne_bytes());
        }
        bytes.extend(records.concat());
        self.0.write_all_at(&bytes, 0)?;
        Ok(rustix::fs::fcntl_add_seals(&self.0, SealFlags::WRITE | SealFlags::SHRINK)?)
    }

    /// A component's answer, with this one of the node's tasks as its only one.
    pub(crate) fn read(&self, component: usize, tasks: usize, local: usize) -> io::Result<Answer> {
        let first = component * (tasks + 1);
        Ok(match self.record(first)? {
            Answer::Placed(placement) => {
                let tasks = vec![self.record(first + 1 + local)?];
                Answer::Placed(Placement { tasks, ..placement })
            }
            other => other,
        })
    }

    fn record<T: DeserializeOwned>(&self, number: usize) -> io::Result<T> {
        let mut offsets = [[0; OFFSET_BYTES]; 2];
        self.0.read_exact_at(offsets.as_flattened_mut(), (OFFSET_BYTES * number) as u64)?;
        let [start, end] = offsets.map(u64::from_ne_bytes);
        let mut bytes = vec![0; end.saturating_sub(start) as usize];
        self.0.read_exact_at(&mut bytes, start)?;
        Ok(serde_json::from_slice(&bytes)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plugin::node::answer::PlacedTask;

    #[test]
    fn each_task_reads_its_own_part_and_none_can_change_it() {
        let task =
            |name: &str| PlacedTask { assignment: <_>::default(), summary: Some(name.into()) };
        let placed = |tasks| Answer::Placed(Placement { tasks, ..<_>::default() });
        let file = SharedFile::new().unwrap();
        assert!(file.read(0, 2, 0).is_err());
        file.write(&[Answer::NotApplicable, placed(vec![task("a"), task("b")])], 2).unwrap();
        assert_eq!(file.read(0, 2, 1).unwrap(), Answer::NotApplicable);
        assert_eq!(file.read(1, 2, 1).unwrap(), placed(vec![task("b")]));
        assert!(file.0.write_all_at(b"x", 0).is_err());
    }
}
