//! Knowing a process again later, although its id may have gone to another, and telling whether
//! the host holds it up.

use procfs::process::Stat;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Process {
    pub pid: u32,
    /// In clock ticks since the boot.
    started: u64,
    boot: String,
}

fn open(pid: u32) -> Option<procfs::process::Process> {
    procfs::process::Process::new(pid.try_into().ok()?).ok()
}

fn stat(pid: u32) -> Option<Stat> {
    open(pid)?.stat().ok()
}

/// A runtime's idle threads may cause this many page faults while another is stuck.
const STRAY_FAULTS: u64 = 32;

impl Process {
    pub fn of(pid: u32) -> Option<Self> {
        let boot = procfs::sys::kernel::random::boot_id().unwrap_or_default();
        Some(Self { pid, started: stat(pid)?.starttime, boot })
    }

    /// A zombie lives on while another of its threads is stuck.
    pub fn lives(&self) -> bool {
        let has_threads = |stat: Stat| stat.state != 'Z' || stat.num_threads > 1;
        Self::of(self.pid).as_ref() == Some(self) && stat(self.pid).is_some_and(has_threads)
    }
}

/// How much a process has done, by the kernel's count.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    page_faults: u64,
    ticks: u64,
}

impl Usage {
    pub fn of(pid: u32) -> Self {
        let of = |stat: Stat| Self {
            page_faults: stat.minflt + stat.majflt,
            ticks: stat.utime + stat.stime,
        };
        stat(pid).map(of).unwrap_or_default()
    }

    /// Whether the host, rather than a GPU, has held the process up since: it is stopped, traced or
    /// writing its core, it is paging, or it wants a CPU and gets none.
    pub fn shows_host_delay(self, pid: u32) -> bool {
        let now = Self::of(pid);
        let status = open(pid).and_then(|process| process.status().ok());
        let held = match stat(pid).map(|stat| stat.state) {
            Some('T' | 't') => true,
            Some('R') => now.ticks == self.ticks,
            _ => false,
        };
        held || status.is_some_and(|status| status.core_dumping == Some(true))
            || now.page_faults > self.page_faults + STRAY_FAULTS
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn paging_is_a_delay_of_the_host_and_sleeping_is_not() {
        let own = Usage::of(std::process::id());
        std::hint::black_box(vec![1u8; 128 << 20]);
        assert!(own.shows_host_delay(std::process::id()));

        let mut sleeper = Command::new("sleep").arg("600").spawn().unwrap();
        // It is asleep once it has done nothing for a while.
        let start = std::time::Instant::now();
        let is_quiet = || {
            let usage = Usage::of(sleeper.id());
            std::thread::sleep(std::time::Duration::from_millis(50));
            stat(sleeper.id()).is_some_and(|stat| stat.state == 'S')
                && usage.page_faults == Usage::of(sleeper.id()).page_faults
        };
        while !is_quiet() && start.elapsed().as_secs() < 60 {}
        let delayed = Usage::of(sleeper.id()).shows_host_delay(sleeper.id());
        let process = Process::of(sleeper.id()).unwrap();
        let lived = process.lives();
        sleeper.kill().unwrap();
        sleeper.wait().unwrap();
        assert_eq!((delayed, lived, process.lives()), (false, true, false));
    }
}
