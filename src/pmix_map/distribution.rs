//! The layouts that `srun --distribution` makes from each node's task count.

use topobind_node::syntax::SyntaxError;

use super::block::Block;
use super::builder::Builder;
use super::cursor::Cursor;
use super::{LayoutError, MAX_NODES, MAX_TASKS, ProcessMap};

impl ProcessMap {
    /// Each node in turn takes all of its ranks. `counts` has an entry for each node.
    pub fn block(counts: &[u32]) -> Result<Self, LayoutError> {
        Self::plane(counts, u32::MAX)
    }

    /// The nodes take one rank in turn, each until it has its count.
    ///
    /// Slurm lays out a cyclic step this way unless it overcommits nodes of unequal size.
    pub fn cyclic(counts: &[u32]) -> Result<Self, LayoutError> {
        Self::plane(counts, 1)
    }

    /// The nodes take `size` ranks in turn, each until it has its count.
    pub fn plane(counts: &[u32], size: u32) -> Result<Self, LayoutError> {
        if size == 0 {
            return Err(LayoutError::EmptyPlane);
        }
        let mut waiting = spans(counts)?;
        let mut builder = Builder::default();
        // Rounds are alike until some node runs short, so they are added many at a time.
        while let Some(least) = waiting.iter().map(|span| span.depth).min() {
            let rounds = (least / size).max(1);
            let first_rank = builder.tasks();
            for span in &mut waiting {
                let depth = span.depth.min(size);
                builder.push(Block { depth, ..*span })?;
                span.depth -= depth * rounds;
            }
            let round = u64::from(builder.tasks() - first_rank);
            builder.repeat_from(first_rank, round * u64::from(rounds - 1))?;
            waiting.retain(|span| span.depth > 0);
        }
        builder.finish()
    }
}

/// Neighbouring nodes with equal counts, each as a block of that depth.
fn spans(counts: &[u32]) -> Result<Vec<Block>, LayoutError> {
    if counts.len() > MAX_NODES as usize {
        return Err(LayoutError::TooManyNodes);
    }
    if counts.iter().copied().map(u64::from).sum::<u64>() > MAX_TASKS.into() {
        return Err(LayoutError::TooManyTasks);
    }
    let mut node = 0;
    let span = |equal: &[u32]| {
        let count = equal.len() as u32;
        node += count;
        Block::once(node - count, count, equal[0])
    };
    Ok(counts.chunk_by(u32::eq).map(span).filter(|span| span.depth > 0).collect())
}

/// Reads each node's task count, as Slurm writes them in `SLURM_STEP_TASKS_PER_NODE`.
///
/// ```
/// assert_eq!(topobind::pmix_map::parse_task_counts("2(x3),1")?, [2, 2, 2, 1]);
/// # Ok::<(), topobind_node::syntax::SyntaxError>(())
/// ```
pub fn parse_task_counts(text: &str) -> Result<Vec<u32>, SyntaxError> {
    let mut at = Cursor::pasted(text)?;
    let mut counts = Vec::new();
    loop {
        let place = at;
        let count = at.number("a task count")?;
        let mut nodes = 1;
        if at.eat('(') {
            if !at.eat_word("x") {
                return Err(at.expected("\"x\" and a node count"));
            }
            nodes = at.positive("the node count")?;
            at.expect(')')?;
        }
        if nodes > MAX_NODES - counts.len() as u32 {
            return Err(place.error(LayoutError::TooManyNodes));
        }
        counts.resize(counts.len() + nodes as usize, count);
        if !at.eat(',') || at.rest.is_empty() {
            return at.finish().map(|()| counts);
        }
    }
}
