//! What slurmstepd tells its tasks to do, in a file in memory that they inherit.
//!
//! The file is sealed before any task runs, and root never reads it. It starts with the offsets of
//! its pages, so that a task reads only its own.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use rustix::fs::{MemfdFlags, SealFlags};
use topobind_node::idset::IdSet;
use topobind_node::sys::placement::MemoryPolicy;

const OFFSET_BYTES: usize = size_of::<u64>();

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Order<'a> {
    Set(&'a str, &'a str),
    Unset(&'a str),
    Cpus(IdSet),
    Memory(MemoryPolicy),
    /// Set this variable to the name of rank 0's node, which only `srun` can tell.
    FindRankZero(&'a str),
    /// The line of `verbose`, from after the rank's number.
    Report(&'a str),
    /// A warning, and a topic under which it is printed once a step.
    Warn(&'a str, &'a str),
    /// The step cannot be planned, for this cause.
    Unbound(&'a str),
    /// The request cannot be met, for this cause, and the task fails.
    Unmet(&'a str),
    /// The site's default does not apply after all.
    StandAside,
}

/// The orders for one task, or for all. Each is a letter and two texts, all ended by zero bytes.
#[derive(Clone, Debug, Default)]
pub(crate) struct Page(String);

impl Page {
    pub(crate) fn of(order: &Order<'_>) -> Self {
        let mut page = Self::default();
        page.push(order);
        page
    }

    pub(crate) fn push(&mut self, order: &Order<'_>) {
        let mut write = |letter: &str, first: &str, second: &str| {
            for field in [letter, first, second] {
                self.0.extend(field.split('\0'));
                self.0.push('\0');
            }
        };
        match order {
            Order::Set(name, value) => write("=", name, value),
            Order::Unset(name) => write("-", name, ""),
            Order::Cpus(cpus) => write("c", &cpus.to_string(), ""),
            Order::Memory(MemoryPolicy::Preferred(nodes)) => write("p", &nodes.to_string(), ""),
            Order::Memory(MemoryPolicy::Bind(nodes)) => write("b", &nodes.to_string(), ""),
            Order::Memory(_) => {}
            Order::FindRankZero(name) => write("0", name, ""),
            Order::Report(text) => write("v", text, ""),
            Order::Warn(topic, text) => write("w", topic, text),
            Order::Unbound(cause) => write("u", cause, ""),
            Order::Unmet(cause) => write("f", cause, ""),
            Order::StandAside => write("s", "", ""),
        }
    }

    pub(crate) fn assign(&mut self, name: &str, value: Option<&str>) {
        self.push(&value.map_or(Order::Unset(name), |value| Order::Set(name, value)));
    }

    pub(crate) fn orders(&self) -> impl Iterator<Item = Order<'_>> {
        let mut fields = self.0.split('\0');
        std::iter::from_fn(move || {
            let (letter, first, second) = (fields.next()?, fields.next()?, fields.next()?);
            Some(match letter {
                "=" => Order::Set(first, second),
                "-" => Order::Unset(first),
                "c" => Order::Cpus(first.parse().ok()?),
                "p" => Order::Memory(MemoryPolicy::Preferred(first.parse().ok()?)),
                "b" => Order::Memory(MemoryPolicy::Bind(first.parse().ok()?)),
                "0" => Order::FindRankZero(first),
                "v" => Order::Report(first),
                "w" => Order::Warn(first, second),
                "u" => Order::Unbound(first),
                "f" => Order::Unmet(first),
                _ => Order::StandAside,
            })
        })
    }
}

pub(crate) struct OrderFile(File);

impl OrderFile {
    pub(crate) fn new() -> io::Result<Self> {
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        Ok(Self(rustix::fs::memfd_create(c"topobind", flags)?.into()))
    }

    pub(crate) fn write(&self, pages: &[Page]) -> io::Result<()> {
        let mut offset = OFFSET_BYTES * (pages.len() + 1);
        let mut bytes = (offset as u64).to_ne_bytes().to_vec();
        for page in pages {
            offset += page.0.len();
            bytes.extend((offset as u64).to_ne_bytes());
        }
        pages.iter().for_each(|page| bytes.extend(page.0.as_bytes()));
        self.0.write_all_at(&bytes, 0)?;
        Ok(rustix::fs::fcntl_add_seals(&self.0, SealFlags::WRITE | SealFlags::SHRINK)?)
    }

    pub(crate) fn read(&self, page: usize) -> io::Result<Page> {
        let mut offsets = [[0; OFFSET_BYTES]; 2];
        self.0.read_exact_at(offsets.as_flattened_mut(), (OFFSET_BYTES * page) as u64)?;
        let [start, end] = offsets.map(u64::from_ne_bytes);
        let mut bytes = vec![0; end.saturating_sub(start) as usize];
        self.0.read_exact_at(&mut bytes, start)?;
        String::from_utf8(bytes).map(Page).map_err(io::Error::other)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_page_comes_back_and_none_can_be_changed() {
        let orders = [
            Order::Set("A", "1=2\n"),
            Order::Unset("B"),
            Order::Cpus("0-3,8".parse().unwrap()),
            Order::Memory(MemoryPolicy::Bind("1".parse().unwrap())),
            Order::Warn("remote", ""),
            Order::StandAside,
        ];
        let mut page = Page::default();
        orders.iter().for_each(|order| page.push(order));
        let file = OrderFile::new().unwrap();
        assert!(file.read(0).is_err());
        file.write(&[Page::default(), page]).unwrap();
        assert_eq!(file.read(0).unwrap().orders().count(), 0);
        assert_eq!(file.read(1).unwrap().orders().collect::<Vec<_>>(), orders);
        assert!(file.0.write_all_at(b"x", 0).is_err());
    }
}
