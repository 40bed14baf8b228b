//! The lists of nodes and device files in Slurm's files.

use super::Error;
use crate::slurm::hostlist;
use crate::syntax::quoted;

/// The most node names and device files that the lists of one look-up may expand to.
const NAME_LIMIT: usize = 1_000_000;

/// Expands lists such as `n[1-4]`, within a budget for all of them together.
pub(super) struct Lists {
    left: usize,
}

impl Lists {
    pub(super) fn new() -> Self {
        Self { left: NAME_LIMIT }
    }

    pub(super) fn expand(&mut self, list: &str) -> Result<Vec<String>, Error> {
        let fault = |cause: &str| Error::Value(format!("the list {}: {cause}", quoted(list)));
        let names = hostlist::expand(list).map_err(|error| fault(error.message()))?;
        let left = self.left.checked_sub(names.len());
        self.left = left.ok_or_else(|| fault("the lists hold more than 1000000 names in all"))?;
        Ok(names)
    }

    pub(super) fn holds(&mut self, list: &str, node: &str) -> Result<bool, Error> {
        Ok(self.expand(list)?.iter().any(|name| name == node))
    }
}
