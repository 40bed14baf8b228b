//! The ports of RDMA adapters, from a synthetic sysfs tree.

use crate::machines::Nvidia;
use crate::support::{outcome, reason};

/// A DGX-1, whose four adapters have a port each.
struct Ports(Nvidia);

impl Ports {
    fn all_up() -> Self {
        let node = Nvidia::dgx1(&[]);
        node.ports_up();
        Self(node)
    }

    fn set(&self, adapter: usize, file: &str, text: &str) -> &Self {
        self.0.port(adapter, file, text);
        self
    }

    fn outcome(&self, options: &str) -> String {
        outcome(&self.0.check(&format!("--gpus 0 {options}")))
    }
}

/// <https://github.com/NVIDIA/NVSentinel/issues/1236>
#[test]
fn a_port_that_goes_down_fails_and_a_slow_one_does_against_a_baseline() {
    for (file, text, words, without_baseline) in [
        ("state", "1: DOWN", "is down", "fail"),
        ("rate", "25 Gb/sec (1X EDR)", "runs at 25 Gb/s, expected 100", "warn"),
    ] {
        for (first, second, verdict) in [
            ("", "", without_baseline),
            ("--save-baseline --force", "--floor off", "warn"),
            ("--save-baseline --force", "", "fail"),
        ] {
            let ports = Ports::all_up();
            assert_eq!(ports.outcome(first), "pass");
            let run = ports.set(1, file, text).0.check(&format!("--gpus 0 {second}"));
            assert_eq!(outcome(&run), format!("{verdict} network[]"), "{file}: {first} {second}");
            assert_eq!(reason(&run), format!("port 1 of 0000:09:00.0 (mlx5_1:1) {words}"));
        }
    }
}

#[test]
fn a_port_that_was_never_up_or_went_down_once_or_is_still_starting_is_no_fault() {
    let ports = Ports::all_up();
    assert_eq!(ports.set(3, "state", "1: DOWN").outcome("--save-baseline --force"), "pass");
    assert_eq!(ports.set(1, "counters/link_downed", "1").outcome("--floor 60"), "pass");
    ports.0.tree.write("proc/uptime", "30.00 100.00");
    assert_eq!(ports.set(0, "state", "2: INIT").outcome("--floor 60"), "untested");
}

#[test]
fn a_port_whose_state_cannot_be_read_is_not_gone() {
    let ports = Ports::all_up();
    assert_eq!(ports.outcome("--save-baseline --force"), "pass");
    let run = ports.set(1, "state", "").0.check("--gpus 0 --floor 60");
    assert_eq!(outcome(&run), "pass");
    assert!(run.stdout.contains("the state of some network ports"), "{run:?}");
}
