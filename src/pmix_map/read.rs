//! From a map's text to the map.

use topobind_node::syntax::SyntaxError;

use super::block::Block;
use super::builder::Builder;
use super::cursor::Cursor;
use super::grammar::{self, Item};
use super::{LayoutError, MAX_NODES, MAX_TASKS, MAX_TEXT, ProcessMap, paste};

impl ProcessMap {
    /// Reads a map in any [dialect](super::Dialect). `None` is a launcher's way of saying that it
    /// does not know the layout: an empty string, or Flux's `[]`.
    ///
    /// Blanks, letter case and a trailing comma change nothing, nor does a log's text around it.
    ///
    /// Given `tasks`, the result has that many ranks, as in MPICH: a `(vector,...)` with more is
    /// cut, and one with fewer repeats from its first block that starts at node 0, or from its
    /// start if there is none. A Flux map must have exactly that many. To have neither happen,
    /// use [`parse_exact`](Self::parse_exact).
    ///
    /// ```
    /// use topobind::pmix_map::ProcessMap;
    ///
    /// let map = ProcessMap::parse("(vector,(1,2,1),(0,3,1))", Some(8))?.expect("not empty");
    /// assert_eq!(map.to_nodes(), [1, 2, 0, 1, 2, 0, 1, 2]);
    /// assert_eq!(ProcessMap::parse("", None)?, None);
    /// # Ok::<(), topobind_node::syntax::SyntaxError>(())
    /// ```
    pub fn parse(text: &str, tasks: Option<u32>) -> Result<Option<Self>, SyntaxError> {
        Self::parse_within(text, tasks, MAX_NODES)
    }

    /// As [`parse`](Self::parse), for a job of `nodes` nodes: a rank beyond them is an error.
    pub fn parse_within(
        text: &str,
        tasks: Option<u32>,
        nodes: u32,
    ) -> Result<Option<Self>, SyntaxError> {
        Self::read(text, tasks, nodes, false)
    }

    /// As [`parse`](Self::parse), but a map of other than `tasks` ranks is an error.
    ///
    /// Whatever the text says, the memory used is at most linear in `tasks`.
    pub fn parse_exact(text: &str, tasks: u32) -> Result<Option<Self>, SyntaxError> {
        Self::read(text, Some(tasks), MAX_NODES, true)
    }

    fn read(
        text: &str,
        tasks: Option<u32>,
        nodes: u32,
        exact: bool,
    ) -> Result<Option<Self>, SyntaxError> {
        let mut assembler = Assembler::new(tasks);
        let triples = text.len().min(MAX_TEXT) / "(100,1,1),".len();
        assembler.builder.expect(tasks.map_or(triples, |tasks| triples.min(tasks as usize)));
        let mut reader = Reader { assembler, nodes, exact };
        let start = paste::read(text, &mut reader)?;
        let Reader { assembler, exact, .. } = reader;
        match (assembler.written, tasks) {
            (0, _) => Ok(None),
            (written, Some(tasks)) if exact && written != tasks => {
                Err(start.error(format_args!("the map has {written} ranks, not {tasks}")))
            }
            _ => assembler.finish().map(Some).map_err(|error| start.error(error)),
        }
    }
}

/// Feeds an [`Assembler`], for a job of `nodes` nodes.
struct Reader {
    assembler: Assembler,
    nodes: u32,
    /// Whether the map must have the wanted size, as a Flux map must.
    exact: bool,
}

impl<'a> grammar::Sink<'a> for Reader {
    #[inline(always)]
    fn item(&mut self, item: Item, place: Cursor<'a>) -> Result<(), SyntaxError> {
        self.exact |= matches!(item, Item::Row(_));
        self.assembler.take(item).map_err(|error| place.error(error))?;
        match self.assembler.builder.nodes() {
            used if used > self.nodes => Err(place.error(beyond(used - 1, self.nodes))),
            _ => Ok(()),
        }
    }

    /// Declines whatever comes near a limit, so that an error points at its own item.
    fn singles(&mut self, nodes: &[u32]) -> bool {
        let Assembler { builder, wanted, written, restart, .. } = &mut self.assembler;
        let end = *written + nodes.len() as u32;
        let highest = nodes.iter().copied().fold(0, u32::max);
        if end > wanted.unwrap_or(MAX_TASKS).min(MAX_TASKS)
            || highest >= self.nodes.min(MAX_NODES)
            || builder.check_room(nodes.len()).is_err()
        {
            return false;
        }
        if restart.is_none() {
            *restart = nodes.iter().position(|node| *node == 0).map(|at| *written + at as u32);
        }
        *written = end;
        builder.push_scattered(nodes).is_ok()
    }
}

pub(super) fn beyond(node: u32, nodes: u32) -> String {
    let plural = if nodes == 1 { "" } else { "s" };
    format!("node {node} is beyond the job's {nodes} node{plural}, which count from 0")
}

/// Turns items into a map of a wanted size.
pub(super) struct Assembler {
    builder: Builder,
    wanted: Option<u32>,
    /// The ranks that the items so far stand for, wanted or not.
    pub written: u32,
    /// The first rank of each open group.
    groups: Vec<u32>,
    /// The first rank of the first block that starts at node 0.
    pub restart: Option<u32>,
}

impl Assembler {
    pub(super) fn new(wanted: Option<u32>) -> Self {
        Self { builder: Builder::default(), wanted, written: 0, groups: Vec::new(), restart: None }
    }

    #[inline(always)]
    pub(super) fn take(&mut self, item: Item) -> Result<(), LayoutError> {
        match item {
            Item::Triple(block) | Item::Row(block) => self.take_block(block),
            Item::Bare(node) => self.take_block(Block::once(node, 1, 1)),
            Item::Open => {
                self.groups.push(self.written);
                Ok(())
            }
            Item::Close { times } => {
                let first = self.groups.pop().unwrap_or(0);
                let kept = self.count(u64::from(self.written - first) * u64::from(times - 1))?;
                self.builder.repeat_from(first, kept.into())
            }
        }
    }

    #[inline(always)]
    fn take_block(&mut self, block: Block) -> Result<(), LayoutError> {
        if block.node == 0 {
            self.restart.get_or_insert(self.written);
        }
        let kept = self.count(block.tasks())?;
        if block.node.saturating_add(block.count) > MAX_NODES {
            Err(LayoutError::TooManyNodes)
        } else if u64::from(kept) == block.tasks() {
            self.builder.push(block)
        } else {
            self.take_head(block, kept)
        }
    }

    #[cold]
    fn take_head(&mut self, block: Block, tasks: u32) -> Result<(), LayoutError> {
        block.head(tasks).try_for_each(|part| self.builder.push(part))
    }

    /// Counts more written ranks, and says how many of them are wanted.
    #[inline(always)]
    fn count(&mut self, tasks: u64) -> Result<u32, LayoutError> {
        let tasks = u32::try_from(tasks).ok().filter(|tasks| *tasks <= MAX_TASKS - self.written);
        let tasks = tasks.ok_or(LayoutError::TooManyTasks)?;
        self.written += tasks;
        Ok(self.wanted.map_or(tasks, |wanted| tasks.min(wanted - self.builder.tasks())))
    }

    /// The map, repeated if it is short of the wanted ranks.
    pub(super) fn finish(mut self) -> Result<ProcessMap, LayoutError> {
        let missing = self.wanted.map_or(0, |wanted| wanted - self.builder.tasks());
        self.builder.repeat_from(self.restart.unwrap_or(0), missing.into())?;
        self.finish_as_written()
    }

    /// The map, however short.
    pub(super) fn finish_as_written(self) -> Result<ProcessMap, LayoutError> {
        self.builder.finish()
    }
}
