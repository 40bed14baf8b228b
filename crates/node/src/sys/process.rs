//! Knowing a process again later, although its id may have gone to another.

use std::fs;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Process {
    pub pid: u32,
    /// In clock ticks since the boot.
    started: u64,
    boot: String,
}

/// A field of `/proc/PID/stat`, by its number in proc(5). The name before it can hold anything.
fn stat(pid: u32, field: usize) -> Option<String> {
    let text = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    Some(text.rsplit_once(')')?.1.split_whitespace().nth(field - 3)?.to_owned())
}

const STATE: usize = 3;
const PAGE_FAULTS: [usize; 2] = [10, 12];
const CPU_TIMES: [usize; 2] = [14, 15];
const THREADS: usize = 20;
const START_TIME: usize = 22;

/// A runtime's idle threads may cause this many page faults while another is stuck.
const STRAY_FAULTS: u64 = 32;

impl Process {
    pub fn of(pid: u32) -> Option<Self> {
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        Some(Self { pid, started: stat(pid, START_TIME)?.parse().ok()?, boot: boot.trim().into() })
    }

    /// A zombie lives on while another of its threads is stuck.
    pub fn lives(&self) -> bool {
        let is = |field, value| stat(self.pid, field).as_deref() == Some(value);
        Self::of(self.pid).as_ref() == Some(self) && !(is(STATE, "Z") && is(THREADS, "1"))
    }
}

/// How much a process has done, by the kernel's count.
#[derive(Clone, Copy, Debug)]
pub struct Effort {
    page_faults: u64,
    ticks: u64,
}

impl Effort {
    pub fn of(pid: u32) -> Self {
        let sum = |fields: [usize; 2]| {
            fields.iter().filter_map(|field| stat(pid, *field)?.parse::<u64>().ok()).sum()
        };
        Self { page_faults: sum(PAGE_FAULTS), ticks: sum(CPU_TIMES) }
    }

    /// Whether the host, rather than a GPU, has held the process up since: it is stopped, traced or
    /// writing its core, it is paging, or it wants a CPU and gets none.
    pub fn shows_host_delay(self, pid: u32) -> bool {
        let now = Self::of(pid);
        let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
        let held = match stat(pid, STATE).as_deref() {
            Some("T" | "t") => true,
            Some("R") => now.ticks == self.ticks,
            _ => false,
        };
        held || status.contains("CoreDumping:\t1")
            || now.page_faults > self.page_faults + STRAY_FAULTS
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn paging_is_a_delay_of_the_host_and_sleeping_is_not() {
        let own = Effort::of(std::process::id());
        std::hint::black_box(vec![1u8; 128 << 20]);
        assert!(own.shows_host_delay(std::process::id()));

        let mut sleeper = Command::new("sleep").arg("600").spawn().unwrap();
        // It is asleep once it has done nothing for a while.
        let start = std::time::Instant::now();
        let is_quiet = || {
            let effort = Effort::of(sleeper.id());
            std::thread::sleep(std::time::Duration::from_millis(50));
            stat(sleeper.id(), STATE).as_deref() == Some("S")
                && effort.page_faults == Effort::of(sleeper.id()).page_faults
        };
        while !is_quiet() && start.elapsed().as_secs() < 60 {}
        let delayed = Effort::of(sleeper.id()).shows_host_delay(sleeper.id());
        let process = Process::of(sleeper.id()).unwrap();
        let lived = process.lives();
        sleeper.kill().unwrap();
        sleeper.wait().unwrap();
        assert_eq!((delayed, lived, process.lives()), (false, true, false));
    }
}
