//! One node's line in slurm.conf.

use super::Error;
use super::file::{ConfFile, Line};
use super::lists::Lists;

/// A node's line, after the `NodeName=DEFAULT` lines above it.
#[derive(Debug)]
pub struct NodeLine<'a>(Vec<&'a Line>);

impl<'a> NodeLine<'a> {
    /// `None` if the node has no line, as a dynamic node has not.
    pub(super) fn find(
        node: &str,
        main: &'a ConfFile,
        lists: &mut Lists,
    ) -> Result<Option<Self>, Error> {
        let mut lines = Vec::new();
        for line in main.lines() {
            let Some(nodes) = line.get("NodeName") else { continue };
            if nodes.eq_ignore_ascii_case("DEFAULT") {
                lines.push(line);
            } else if lists.holds(nodes, node)? {
                lines.push(line);
                return Ok(Some(Self(lines)));
            }
        }
        Ok(None)
    }

    pub fn get(&self, key: &str) -> Option<&'a str> {
        self.0.iter().rev().find_map(|line| line.get(key))
    }

    pub fn number(&self, key: &str) -> Option<u32> {
        self.get(key)?.parse().ok()
    }

    /// How many sockets the line gives the node, and how many cores each.
    pub fn sockets(&self) -> Option<(u32, u32)> {
        let cores = self.number("CoresPerSocket")?;
        let on_boards =
            || self.number("SocketsPerBoard")?.checked_mul(self.number("Boards").unwrap_or(1));
        Some((on_boards().or_else(|| self.number("Sockets"))?, cores))
    }
}
