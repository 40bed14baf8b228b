//! All that loads a vendor's library: the drivers, the sweep of transfers, the health check and
//! the test of the network.
//!
//! Only the command uses this crate. It is never part of the plugin.

pub mod check;
pub mod discovery;
pub mod driver;
pub mod preflight;
pub mod sweep;
