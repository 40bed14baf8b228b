//! What must hold for any input to each parser. The fuzz targets and `tests/limits` both run this.
//!
//! A check panics if a property fails, and otherwise tells whether the parser accepted the input.

mod binding;
mod counters;
mod lists;
mod maps;
mod reports;
mod site;
pub mod svg;
mod sweep;
mod topology;

use std::borrow::Cow;
use std::fmt::Display;
use std::sync::LazyLock;

use topobind_node::topology::Topology;

/// A check of some bytes.
pub type Check = fn(&[u8]) -> bool;

/// Each check under the name of its fuzz target and of its directory of seeds.
pub const TARGETS: [(&str, Check); 15] = [
    ("binding", binding::request),
    ("client_arguments", binding::client_arguments),
    ("counters", counters::definitions),
    ("lists", lists::lists),
    ("map_listing", maps::listing),
    ("plugstack", site::plugstack),
    ("process_map", maps::process_map),
    ("reports", reports::reports),
    ("slurm_conf", site::slurm_conf),
    ("step_variables", binding::step_variables),
    ("sweep_config", sweep::config),
    ("topology_smi", topology::files),
    ("topology_snapshot", topology::files),
    ("topology_tree", topology::tree),
    ("topology_xml", topology::files),
];

/// Runs the check of a target.
pub fn run(target: &str, input: &[u8]) -> bool {
    let (_, check) = TARGETS.iter().find(|(name, _)| *name == target).expect("a known target");
    check(input)
}

static MI250X: LazyLock<Topology> = LazyLock::new(|| Topology::builtin("mi250x").unwrap());

/// The input as the command reads text.
fn text(input: &[u8]) -> Cow<'_, str> {
    topobind_node::syntax::decode(input)
}

/// Where a check needs two texts, a line of `%%` parts them.
fn halves(text: &str) -> (&str, Option<&str>) {
    text.split_once("\n%%\n").map_or((text, None), |(first, second)| (first, Some(second)))
}

/// The value of a result. An error must be fit to show.
#[track_caller]
fn accepted<T>(result: Result<T, impl Display>) -> Option<T> {
    result.map_err(|error| assert_message(&error.to_string())).ok()
}

/// A message says something, and passes none of the input's control characters to a terminal.
#[track_caller]
fn assert_message(message: &str) {
    assert!(!message.trim().is_empty(), "an empty message");
    let is_raw = |c: char| c.is_control() && c != '\n';
    assert!(!message.contains(is_raw), "a control character in the message {message:?}");
}

#[track_caller]
fn assert_one_line(message: &str) {
    assert_message(message);
    assert!(!message.contains('\n'), "more than one line in {message:?}");
}

/// What a value displays as reads back as that value.
#[track_caller]
fn assert_round_trip<T>(value: &T)
where
    T: std::str::FromStr<Err: std::fmt::Debug> + Display + PartialEq + std::fmt::Debug,
{
    assert_eq!(&value.to_string().parse::<T>().unwrap(), value);
}

#[track_caller]
fn assert_distinct<T: Ord + std::fmt::Debug>(items: impl IntoIterator<Item = T>) {
    let mut items = Vec::from_iter(items);
    items.sort();
    assert!(items.windows(2).all(|pair| pair[0] != pair[1]), "one is repeated in {items:?}");
}
