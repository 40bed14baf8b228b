//! The reports that `compare` reads, and the sensors' text that a check reads.

use std::io::BufReader;

use topobind_gpu::check::compare::Fleet;
use topobind_gpu::check::run::sysfs;

use super::{accepted, text};

pub fn reports(input: &[u8]) -> bool {
    let text = text(input);
    let (speed, width) = text.split_once('\n').unwrap_or_default();
    let sensor = sysfs::counter(&text, "ue").is_some() | sysfs::link(speed, width).is_some();

    let mut fleet = Fleet::default();
    let Some(contents) = accepted(fleet.read(input)) else { return sensor };
    let comparison = fleet.compare(0.75);
    let count = contents.whole;
    assert!(comparison.reports <= count && (comparison.reports == 0) == (count == 0));
    assert!(comparison.odd.len() <= count && comparison.uncompared.len() <= count);
    // Each of these is printed as a part of one line.
    for odd in &comparison.odd {
        let findings = odd.findings.iter().map(|finding| &finding.text);
        for text in [&odd.node, &odd.reason].into_iter().chain(&odd.whole).chain(findings) {
            assert!(!text.contains(char::is_control), "{text:?}");
        }
    }

    // A pipe may deliver the same bytes in any pieces.
    let mut trickled = Fleet::default();
    trickled.read(BufReader::with_capacity(7, input)).unwrap();
    let json = |fleet: &Fleet| serde_json::to_string(&fleet.compare(0.75)).unwrap();
    assert_eq!(json(&trickled), json(&fleet));
    true
}
