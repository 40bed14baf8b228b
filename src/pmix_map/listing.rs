//! Layouts as people and tools list them: a node for each rank, or the ranks of each node.

mod host_file;
mod rank_file;

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};

use std::io;

use topobind_node::slurm::hostlist;
use topobind_node::syntax::{SyntaxError, quoted};

use super::block::Block;
use super::builder::Builder;
use super::cursor::Cursor;
use super::{LayoutError, MAX_BLOCKS, MAX_NODES, MAX_TASKS, ProcessMap};

/// A layout, and the name of each node if it was given by names.
#[derive(Debug)]
pub struct Listing {
    pub map: ProcessMap,
    pub hosts: Option<Vec<String>>,
}

/// Reads each rank's node, as numbers or as host names, between blanks or commas.
///
/// As in Slurm's host files, `#` starts a comment, `n[1-4]` is four hosts and `n1*4` is one host
/// four times. Lines may instead be `RANK: NODE` in any order, as `srun --label` prints them,
/// those of a host file for Hydra (`n1:4`) or Open MPI (`n1 slots=4`), or those of Open MPI's rank
/// file (`rank 0=n1 slot=0`).
///
/// A host's number is its place in `hosts`. Without those, it is its place among the sorted names,
/// which is how Slurm numbers the nodes of a step, or its place in a host file of those launchers.
/// The hosts of a rank file are numbered in the order of their lowest ranks.
pub fn parse_nodes(text: &str, hosts: Option<&[String]>) -> Result<Listing, SyntaxError> {
    let start = Cursor::new(text)?;
    let mut lines = lines(start).peekable();
    let labelled = lines.peek().is_some_and(|&(mut line)| line.number("").is_ok() && line.eat(':'));
    if text.contains('[') {
        check_host_lists(lines.clone())?;
    }
    let mut names = Names::new(hosts, start)?;
    let builder = if labelled {
        by_label(lines, &mut names)?.join(start)?
    } else if lines.peek().is_some_and(|line| rank_file::is_entry(*line)) {
        names.order = Order::LowestRank;
        rank_file::read(lines, &mut names)?.join(start)?
    } else if lines.clone().any(|line| line.rest.contains([':', '='])) {
        names.order = Order::Listed;
        host_file::read(lines, &mut names)?
    } else {
        in_order(lines, &mut names)?
    };
    builder.finish().and_then(|map| names.listing(map)).map_err(|error| start.error(error))
}

/// The lines that hold something, without their comments.
fn lines(text: Cursor<'_>) -> impl Iterator<Item = Cursor<'_>> + Clone {
    let uncommented = move |line| text.within(str::split(line, '#').next().unwrap_or(line));
    text.rest.split(['\n', '\r']).map(uncommented).filter(|line| !line.rest.is_empty())
}

/// Refuses host lists that together stand for too many names, before any of them is expanded.
fn check_host_lists<'a>(lines: impl Iterator<Item = Cursor<'a>>) -> Result<(), SyntaxError> {
    let (mut seen, mut names) = (HashSet::new(), 0);
    for word in lines.flat_map(words).filter(|word| word.rest.contains('[')) {
        if seen.insert(word.rest.split('*').next()) {
            names += hostlist::count(word.rest).map_err(|error| word.error(error.message()))?;
        }
        if names > hostlist::MAX_NAMES {
            let limit = hostlist::MAX_NAMES;
            return Err(
                word.error(format_args!("brackets stand for more than the limit of {limit} names"))
            );
        }
    }
    Ok(())
}

fn in_order<'a>(
    lines: impl Iterator<Item = Cursor<'a>>,
    names: &mut Names<'a>,
) -> Result<Builder, SyntaxError> {
    let mut builder = Builder::default();
    // A cyclic host file may give one long list many times.
    let mut lists: HashMap<&str, Vec<u32>> = HashMap::new();
    for mut word in lines.flat_map(words) {
        let place = word;
        let mut times = 1;
        if let Some((host, count)) = word.rest.split_once('*') {
            let mut count = word.within(count);
            times = count.positive("the number of ranks")?;
            count.finish()?;
            word = word.within(host);
        }
        let pushed = if word.rest.contains('[') {
            if !lists.contains_key(word.rest) {
                lists.insert(word.rest, names.expand(word)?);
            }
            match (times, &lists[word.rest]) {
                (1, nodes) => builder.push_nodes(nodes),
                (_, nodes) => {
                    nodes.iter().try_for_each(|&node| builder.push(Block::once(node, 1, times)))
                }
            }
        } else {
            builder.push(Block::once(names.number(word.rest.into(), word)?, 1, times))
        };
        pushed.map_err(|error| place.error(error))?;
    }
    Ok(builder)
}

/// The entries of a line. Blanks and commas inside brackets belong to a host list.
fn words(line: Cursor<'_>) -> impl Iterator<Item = Cursor<'_>> {
    let mut bracketed = false;
    let separates = move |c: char| {
        bracketed = c == '[' || bracketed && c != ']';
        !bracketed && (c == ',' || c == '"' || c.is_whitespace())
    };
    line.rest.split(separates).filter(|word| !word.is_empty()).map(move |word| line.within(word))
}

/// Passes the text up to a blank or to a character that `ends` it.
fn word<'a>(at: &mut Cursor<'a>, ends: impl Fn(char) -> bool) -> Cursor<'a> {
    let (word, rest) = at
        .rest
        .split_at(at.rest.find(|c: char| c.is_whitespace() || ends(c)).unwrap_or(at.rest.len()));
    *at = at.within(rest);
    at.within(word)
}

/// Passes a host of an MPI's file, and the `user@` that may stand before it.
fn host<'a>(line: &mut Cursor<'a>) -> Cursor<'a> {
    let first = word(line, is_sign);
    if line.eat('@') { word(line, is_sign) } else { first }
}

fn is_sign(c: char) -> bool {
    matches!(c, ':' | ',' | '=' | '@')
}

fn by_label<'a>(
    lines: impl Iterator<Item = Cursor<'a>>,
    names: &mut Names<'a>,
) -> Result<Runs, SyntaxError> {
    let mut runs = Runs::default();
    for mut line in lines {
        let place = line;
        let rank = line.number("a rank")?;
        line.expect(':')?;
        runs.add(names.number(line.rest.into(), line)?, rank, rank, place)?;
    }
    Ok(runs)
}

/// Reads the ranks of each node, as `0-1,4;2-3`: Flux's raw task map. A new line also starts a node.
pub fn parse_rank_lists(text: &str) -> Result<ProcessMap, SyntaxError> {
    let start = Cursor::pasted(text)?;
    let lists = start.rest.split(['\n', '\r']).flat_map(|line| line.trim().split_terminator(';'));
    let mut runs = Runs::default();
    for (node, list) in (0..).zip(lists) {
        let mut at = start.within(list);
        if node == MAX_NODES {
            return Err(at.error(LayoutError::TooManyNodes));
        }
        let mut least = 0;
        while !at.rest.is_empty() {
            let place = at;
            let first = at.number("a rank")?;
            let last = if at.eat('-') { at.number("a rank")? } else { first };
            if first < least || last < first {
                return Err(place.error(LayoutError::Unordered { node, rank: first.min(last) }));
            }
            runs.add(node, first, last, place)?;
            least = last;
            at.eat(',');
        }
    }
    runs.join(start)?.finish().map_err(|error| start.error(error))
}

/// Writes rising ranks as `0-1,4`.
pub fn write_ranks(
    out: &mut dyn io::Write,
    ranks: impl IntoIterator<Item = u32>,
) -> io::Result<()> {
    let mut ranks = ranks.into_iter().peekable();
    while let Some(first) = ranks.next() {
        let mut last = first;
        while let Some(next) = ranks.next_if_eq(&(last + 1)) {
            last = next;
        }
        let comma = if ranks.peek().is_some() { "," } else { "" };
        if last == first {
            write!(out, "{first}{comma}")?
        } else {
            write!(out, "{first}-{last}{comma}")?
        }
    }
    Ok(())
}

/// Ranges of ranks with their nodes, in any order.
#[derive(Default)]
struct Runs(Vec<Run>);

struct Run {
    first: u32,
    last: u32,
    node: u32,
    offset: u32,
}

impl Runs {
    fn add(
        &mut self,
        node: u32,
        first: u32,
        last: u32,
        place: Cursor<'_>,
    ) -> Result<(), SyntaxError> {
        if last >= MAX_TASKS {
            return Err(place.error(LayoutError::TooManyTasks));
        }
        if self.0.len() == MAX_BLOCKS {
            return Err(place.error(format_args!("more than the limit of {MAX_BLOCKS} entries")));
        }
        self.0.push(Run { first, last, node, offset: place.offset() });
        Ok(())
    }

    /// The ranks in order, if each from 0 to the last is there once.
    fn join(mut self, text: Cursor<'_>) -> Result<Builder, SyntaxError> {
        self.0.sort_unstable_by_key(|run| (run.first, run.offset));
        let mut builder = Builder::default();
        for Run { first, last, node, offset } in self.0 {
            let next = builder.tasks();
            if first < next {
                return Err(text.error_at(offset, LayoutError::Repeated { node, rank: first }));
            } else if first > next {
                return Err(text.error_at(
                    offset,
                    format_args!("rank {first} is listed, but rank {next} is not"),
                ));
            }
            builder
                .push(Block::once(node, 1, last - first + 1))
                .map_err(|error| text.error_at(offset, error))?;
        }
        Ok(builder)
    }
}

/// How hosts are numbered if the caller gave no list of them.
#[derive(PartialEq)]
enum Order {
    Name,
    Listed,
    LowestRank,
}

/// Numbers the nodes of a listing, which gives either numbers or names throughout.
struct Names<'a> {
    numbers: HashMap<Cow<'a, str>, u32>,
    /// Whether the numbers came from the caller, so that no other name is allowed.
    given: bool,
    order: Order,
    /// Whether the first entry was a number.
    numeric: Option<bool>,
}

impl<'a> Names<'a> {
    fn new(hosts: Option<&'a [String]>, place: Cursor<'_>) -> Result<Self, SyntaxError> {
        let mut numbers = HashMap::new();
        for (name, node) in hosts.into_iter().flatten().zip(0..) {
            if numbers.insert(name.into(), node).is_some() {
                return Err(place.error(format_args!("{} is among the hosts twice", quoted(name))));
            }
        }
        Ok(Self { numbers, given: hosts.is_some(), order: Order::Name, numeric: None })
    }

    fn expand(&mut self, word: Cursor<'_>) -> Result<Vec<u32>, SyntaxError> {
        let names = hostlist::expand(word.rest).map_err(|error| word.error(error.message()))?;
        names.into_iter().map(|name| self.number(name.into(), word)).collect()
    }

    fn number(&mut self, name: Cow<'a, str>, place: Cursor<'_>) -> Result<u32, SyntaxError> {
        let numeric = !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_digit());

        if !numeric && !is_host_name(&name) {
            let ranges =
                name.starts_with(|c: char| c.is_ascii_digit()) && name.contains(['-', ';']);
            let hint = if ranges { " (the ranks of each node need --by-node)" } else { "" };
            return Err(place.error(format_args!("expected a node number or a host name{hint}")));
        }
        if *self.numeric.get_or_insert(numeric) != numeric {
            return Err(place.error("node numbers and host names are mixed"));
        }
        let known = self.numbers.len() as u32;
        let node = match self.numbers.get(&name) {
            _ if numeric => name.parse().unwrap_or(MAX_NODES),
            Some(&node) => node,
            None if self.given => {
                return Err(place.error(format_args!("{} is not among the hosts", quoted(&name))));
            }
            None => {
                self.numbers.insert(name, known);
                known
            }
        };
        match node {
            MAX_NODES.. => Err(place.error(LayoutError::TooManyNodes)),
            _ if self.given && node >= known => Err(place.error(super::read::beyond(node, known))),
            _ => Ok(node),
        }
    }

    /// Gives the names their final numbers, and the map with them.
    fn listing(self, map: ProcessMap) -> Result<Listing, LayoutError> {
        if self.numbers.is_empty() {
            return Ok(Listing { map, hosts: None });
        }
        let mut hosts = Vec::from_iter(self.numbers);
        hosts.sort_unstable_by_key(|(_, node)| *node);
        if self.given || self.order == Order::Listed {
            return Ok(Listing {
                map,
                hosts: Some(hosts.into_iter().map(|(name, _)| name.into_owned()).collect()),
            });
        }
        if self.order == Order::LowestRank {
            let mut first_run = vec![usize::MAX; hosts.len()];
            for (run, (node, _)) in map.runs().enumerate() {
                first_run[node as usize] = first_run[node as usize].min(run);
            }
            hosts.sort_unstable_by_key(|(_, node)| first_run[*node as usize]);
        } else {
            hosts.sort_unstable_by(|(a, _), (b, _)| sort_key(a).cmp(sort_key(b)));
        }
        let mut renumbered =
            vec![0; hosts.iter().map(|(_, old)| *old as usize + 1).max().unwrap_or(0)];
        (0..).zip(&hosts).for_each(|(new, (_, old))| renumbered[*old as usize] = new);
        let hosts = Some(hosts.into_iter().map(|(name, _)| name.into_owned()).collect());
        let mut builder = Builder::default();
        map.runs().try_for_each(|(old, len)| {
            builder.push(Block::once(renumbered[old as usize], 1, len))
        })?;
        Ok(Listing { map: builder.finish()?, hosts })
    }
}

/// Whether a word can be a host's name or address.
pub fn is_host_name(name: &str) -> bool {
    name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
        && !name.bytes().all(|byte| byte.is_ascii_digit() || byte == b'-')
}

/// A name in parts that sort as Slurm sorts hosts: `n9` before `n10`.
fn sort_key(name: &str) -> impl Iterator<Item = (usize, &[u8])> {
    let parts = name.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
    parts.map(|part| (if part[0].is_ascii_digit() { part.len() } else { usize::MAX }, part))
}
