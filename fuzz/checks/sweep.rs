//! The sweep's config files, and the simulator's faults.

use topobind_gpu::sweep::backend::Fault;
use topobind_gpu::sweep::config::{self, Entry, MOST_AT_ONCE};

use super::{MI250X, accepted, assert_round_trip, text};

pub fn config(input: &[u8]) -> bool {
    let text = text(input);
    let fault = accepted(text.parse::<Fault>()).inspect(assert_round_trip);
    let Some(entries) = accepted(config::parse(&text, 4096, None)) else { return fault.is_some() };
    if let Some(on_node) = accepted(config::parse(&text, 4096, Some(&MI250X))) {
        assert_eq!(on_node, entries);
    }
    for entry in entries {
        match &entry {
            Entry::Echo(comment) => assert!(!comment.contains(char::is_control)),
            Entry::Test(transfers) => {
                assert!((1..=MOST_AT_ONCE).contains(&transfers.len()));
                assert_eq!(config::parse(&config::line(transfers), 8192, None).unwrap(), [entry]);
            }
        }
    }
    true
}
