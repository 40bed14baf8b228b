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

    /// The address by which Slurm reaches a node of this line, where that is not just its name.
    pub fn address(&self, node: &str) -> Option<String> {
        let line = self.0.last()?;
        let expand = |key| Lists::new().expand(line.get(key)?).ok();
        let place = expand("NodeName")?.iter().position(|name| name == node)?;
        // One address may serve all names, as with several slurmd on one host.
        let addresses = expand("NodeAddr").or_else(|| expand("NodeHostname"))?;
        addresses.get(place).or(addresses.last()).cloned()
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
